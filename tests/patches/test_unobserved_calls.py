"""A call that no callback hears reaches its model as LangChain would have sent it. The model is scripted."""

import ast
import inspect
import subprocess
import sys
import textwrap
from functools import partial

import pytest
from langchain.agents import create_agent
from langchain_core.caches import InMemoryCache
from langchain_core.callbacks import BaseCallbackHandler, get_usage_metadata_callback
from langchain_core.messages import AIMessage
from langchain_core.outputs import LLMResult

from waypost import Agent, AsyncRunner, Workflow
from waypost.patches import chat_models
from waypost.testing import ScriptedModel

PICTURE = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}
OLD_STYLE = {"type": "image", "source_type": "url", "url": "https://example.com/b.png"}
FOR_THE_MODEL = {
    "_normalize_messages", "_agenerate_with_cache", "configure", "on_chat_model_start", "_combine_llm_outputs",
    "LLMResult", "RunInfo",
}  # fmt: skip
FOR_HANDLERS = {
    "pop", "_format_ls_structured_output", "_get_invocation_params", "_get_ls_params_with_defaults",
    "_filter_invocation_params_for_tracing", "_format_for_tracing", "_aend_cancelled_runs",
    "_generate_response_from_error", "on_llm_error", "on_llm_end",
}  # fmt: skip
PLUMBING = {"create_task", "gather", "append", "enumerate", "isinstance", "len", "zip"}


class Ends(BaseCallbackHandler):
    count = 0

    def on_llm_end(self, response, **_):
        self.count += 1


async def ask(db, model, input="Hello."):
    async with AsyncRunner(db=db) as runner:
        return (await runner.run(Agent("a", model=model), input)).result()


def test_langchain_does_nothing_more_around_a_call_than_is_known():
    tree = ast.parse(textwrap.dedent(inspect.getsource(chat_models._agenerate_all)))
    called = {ast.unparse(node.func).rpartition(".")[2] for node in ast.walk(tree) if isinstance(node, ast.Call)}
    assert called <= FOR_THE_MODEL | FOR_HANDLERS | PLUMBING and chat_models._IS_LANGCHAINS_OWN


async def test_the_model_gets_the_same_prompt_whether_or_not_a_handler_listens(db):
    heard = Ends()
    models = ScriptedModel(["Seen."]), ScriptedModel(["Seen."], callbacks=[heard])
    for model in models:
        await ask(db, model, [{"role": "user", "content": [PICTURE, OLD_STYLE], "id": "1"}])
    assert models[0].prompts[0][-1] == models[1].prompts[0][-1] and heard.count == 1


async def test_a_handler_that_the_context_gives_hears_the_call(db):
    usage = {"input_tokens": 3, "output_tokens": 4, "total_tokens": 7}
    model = ScriptedModel([AIMessage("Hi.", usage_metadata=usage, response_metadata={"model_name": "m"})])
    with get_usage_metadata_callback() as counted:
        await ask(db, model)
    assert [each["total_tokens"] for each in counted.usage_metadata.values()] == [7]


@pytest.mark.parametrize("usage", [None, {"input_tokens": 3, "output_tokens": 4, "total_tokens": 7}])
@pytest.mark.parametrize("make", [partial(Agent, "a"), lambda model: Workflow("a", create_agent(model))])
async def test_the_models_own_cache_answers_at_no_cost(db, monkeypatch, make, usage):
    monkeypatch.setenv("WAYPOST_GATEWAY__PRICES", '{"scripted": {"input": 1, "output": 1}}')
    model = ScriptedModel([AIMessage("first", usage_metadata=usage), "second"], cache=InMemoryCache())
    async with AsyncRunner(make(model=model), db=db) as runner:
        runs = [await runner.run("a", "Hello.") for _ in range(2)]
    assert [(run.messages[-1].text, run.usage.cost > 0) for run in runs] == [("first", True), ("first", False)]


async def test_a_model_that_asks_for_several_replies_gets_them_all(db):
    class LastOfThree(ScriptedModel):
        async def agenerate(self, messages, *args, **kwargs):
            result = await super().agenerate(messages * 3, *args, **kwargs)
            return LLMResult(generations=[result.generations[2]])

    model = LastOfThree(lambda prompt: "Hi.")
    assert await ask(db, model) == "Hi." and len(model.prompts) == 3


async def test_a_model_gets_the_same_result_whether_or_not_a_handler_listens(db):
    results = []

    class Looking(ScriptedModel):
        def _combine_llm_outputs(self, outputs):
            return {"combined": len(outputs)}

        async def agenerate(self, *args, **kwargs):
            results.append(await super().agenerate(*args, **kwargs))
            return results[-1]

    for callbacks in (None, [Ends()]):
        await ask(db, Looking(["Hi."], callbacks=callbacks))
    assert [(each.llm_output, len(each.run or ())) for each in results] == [({"combined": 1}, 1)] * 2


def test_a_library_that_wrapped_langchain_first_sees_every_call(tmp_path):
    program = """
        from langchain_core.language_models import BaseChatModel

        async def watched(*args, original=BaseChatModel.agenerate, **kwargs):
            print("seen")
            return await original(*args, **kwargs)

        BaseChatModel.agenerate = watched
        from waypost import Agent, Runner
        from waypost.testing import ScriptedModel

        Runner(db="a.db").run(Agent("a", model=ScriptedModel(["Hi."])), "Hello.").result()
    """
    ran = subprocess.run([sys.executable, "-c", textwrap.dedent(program)], cwd=tmp_path, capture_output=True, text=True)
    assert ran.stdout == "seen\n", ran.stderr
