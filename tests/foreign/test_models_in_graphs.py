"""A LangChain chat model that a graph calls by itself is recorded, limited, replayed and streamed."""

from functools import partial

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelRetryMiddleware, wrap_model_call
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableLambda
from langchain_openai import ChatOpenAI
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from pydantic import BaseModel

from tests.foreign.graphs import Found, one_node, paying
from tests.models.loopback import Loopback
from waypost import Limits, Workflow
from waypost.testing import ScriptedModel, call

pytestmark = pytest.mark.soak_on_postgres


async def by_astream(model):
    return "".join([chunk.text async for chunk in model.astream("Hi")])


async def by_ainvoke(model):
    return (await model.ainvoke("Hi")).text


async def by_abatch(model):
    return (await model.abatch(["Hi"]))[0].text


SYNC = {
    "invoke": lambda model: model.invoke("Hi").text,
    "stream": lambda model: "".join(chunk.text for chunk in model.stream("Hi")),
    "batch": lambda model: model.batch(["Hi"])[0].text,
}
ASYNC = {"ainvoke": by_ainvoke, "astream": by_astream, "abatch": by_abatch}


@pytest.fixture(scope="module")
def server():
    with Loopback(lambda body: '{"cents": 5}' if "response_format" in body else "你好 there") as opened:
        yield opened


@pytest.fixture
def openai(server):
    server.requests.clear()
    return ChatOpenAI(model="test", base_url=server.url, api_key="none")


@pytest.mark.parametrize("way", [*SYNC, *ASYNC])
def test_a_call_streams_its_tokens_and_is_not_made_again_after_a_pause(runner, server, openai, way):
    async def node(state):
        return {"found": [await ASYNC[way](openai), interrupt("More?")]}

    flow = Workflow("w", StateGraph(Found).add_node(node).add_edge(START, "node"))
    flow = flow if way in ASYNC else one_node(lambda: [SYNC[way](openai), interrupt("More?")])
    events = list(runner.stream(flow, {}))
    assert "".join(each.data["text"] for each in events if each.type == "token") == "你好 there"
    run = runner.answer(runner.pending()[0].id, "No.")
    assert (run.result(), len(server.requests), run.usage.model_calls) == ({"found": ["你好 there", "No."]}, 1, 1)


@pytest.mark.parametrize("way", [*SYNC, *ASYNC])
def test_a_call_may_name_another_model(runner, server, openai, way):
    other = openai.bind(model="other")

    async def node(state):
        return {"found": [await ASYNC[way](other)]}

    flow = Workflow("w", StateGraph(Found).add_node(node).add_edge(START, "node"))
    runner.run(flow if way in ASYNC else one_node(lambda: SYNC[way](other)), {}).result()
    assert [each["model"] for each in server.requests] == ["other"]


def test_structured_output_comes_back_from_the_record(runner, server, openai):
    class Quote(BaseModel):
        cents: int

    flow = one_node(lambda: [openai.with_structured_output(Quote).invoke("Hi").cents, interrupt("More?")])
    run = runner.answer(runner.run(flow, {}).pending[0].id, "No.")
    assert (run.result(), len(server.requests)) == ({"found": [5, "No."]}, 1)


def test_a_call_tagged_nostream_gives_no_tokens(runner):
    model = ScriptedModel(["A secret."]).with_config(tags=["nostream"])
    types = [each.type for each in runner.stream(one_node(lambda: model.invoke("Hi").text), {})]
    assert "completed" in types and "token" not in types


@pytest.mark.parametrize("limits", [Limits(turns=3), Limits(tokens=250)], ids=["turns", "tokens"])
def test_a_limit_stops_a_loop_before_its_next_call(runner, limits):
    usage = {"input_tokens": 90, "output_tokens": 10, "total_tokens": 100}
    model = ScriptedModel(
        lambda prompt: AIMessage("", tool_calls=[call("pay", to="a") | {"id": str(len(prompt))}], usage_metadata=usage)
    )
    run = runner.run(Workflow("w", create_agent(model, [paying(id)]), limits=limits), "Go.")
    assert ([each.kind for each in run.pending], len(model.prompts)) == (["stuck"], 3)
    runner.approve(run.pending[0].id)
    assert 3 < len(model.prompts) <= 6


def test_the_default_limits_let_three_researchers_take_a_dozen_turns_each(runner):
    model = ScriptedModel([*(call("pay", to=str(n)) for n in range(11)), "Done."], by_turn=True)
    researcher = create_agent(model, [paying(id)])
    run = runner.run(one_node(lambda: len(researcher.batch([{"messages": topic} for topic in "abc"]))), {})
    assert (run.result(), run.usage.model_calls) == ({"found": 3}, 36)


def test_a_reply_that_counts_zero_tokens_is_estimated_like_one_that_counts_none(runner):
    def tokens(usage):
        model = GenericFakeChatModel(messages=iter([AIMessage("Hello.", usage_metadata=usage)]))
        used = runner.run(one_node(lambda: model.invoke("Hi").text), {}).usage
        return used.input_tokens, used.output_tokens

    assert tokens({"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}) == tokens(None) > (0, 0)


def test_a_cost_limit_refuses_a_model_that_has_no_price(runner):
    model = ScriptedModel(["Hello."])
    run = runner.run(one_node(lambda: model.invoke("Hi").text, limits=Limits(cost=1)), {})
    assert "no known price" in run.error and not model.prompts


def test_a_call_is_priced_at_its_service_tier(runner):
    class Priced(ScriptedModel):
        def _get_ls_params(self, **kwargs):
            return {"ls_provider": "openai", "ls_model_name": "gpt-6.1-sol"}

    def cost(**metadata):
        usage = {"input_tokens": 1000, "output_tokens": 1000, "total_tokens": 2000}
        model = Priced([AIMessage("Hi", usage_metadata=usage, response_metadata=metadata)])
        return runner.run(one_node(lambda: model.invoke("Hi").text), {}).usage.cost

    assert cost(service_tier="priority") > cost() > 0


@pytest.mark.parametrize("middleware", [[], [ModelRetryMiddleware()]])
def test_once_a_prompt_has_changed_a_replay_says_how_and_a_fork_keeps_its_turns(runner, middleware):
    def run_with(prompt, reply):
        graph = create_agent(ScriptedModel([reply]), system_prompt=prompt, middleware=middleware)
        return runner.run(Workflow("w", graph), "Hi")

    run = run_with("Be brief.", "Hello.")
    assert runner.replay(run.id, allow_nodes=True).ok
    run_with("Be curt.", "What?")  # Its model has no reply left.
    assert "curt" in str(runner.replay(run.id, allow_nodes=True).difference)
    assert runner.fork(run.id, at=1, allow_nodes=True).result()["messages"][-1].text == "Hello."


@pytest.mark.parametrize("way", [*SYNC, *ASYNC])
def test_a_node_that_reads_a_calls_events_gets_them_again_after_a_pause(runner, server, openai, way):
    chain, heard = RunnableLambda(lambda _: SYNC[way](openai)), []
    if way in ASYNC:
        chain = RunnableLambda(partial(_awaited, ASYNC[way], openai))

    async def node(state):
        events = [each async for each in chain.astream_events("", include_names=["ChatOpenAI"])]
        text = "".join(each["data"]["chunk"].text for each in events if each["event"] == "on_chat_model_stream")
        heard.append((text, events[-1]["data"]["output"].text) if events else None)
        interrupt("More?")

    run = runner.run(Workflow("w", StateGraph(Found).add_node(node).add_edge(START, "node")), {})
    runner.answer(run.pending[0].id, "No.").result()
    assert (heard, len(server.requests)) == ([("你好 there", "你好 there")] * 2, 1)


def test_a_models_own_event_stream_gives_its_text_again_after_a_pause(runner, openai):
    async def node(state):
        said = [each["data"]["chunk"].text async for each in openai.astream_events("Hi") if "chunk" in each["data"]]
        return {"found": ["".join(said), interrupt("More?")]}

    run = runner.run(Workflow("w", StateGraph(Found).add_node(node).add_edge(START, "node")), {})
    assert runner.answer(run.pending[0].id, "No.").result() == {"found": ["你好 there", "No."]}


async def _awaited(ask, model, _):
    return await ask(model)


def test_a_prompt_may_hold_an_artifact_that_cannot_be_stored(runner):
    model, result = ScriptedModel(["Three."]), ToolMessage("3 rows", tool_call_id="1", artifact=iter("abc"))
    run = runner.run(one_node(lambda: [model.invoke([result]).text, interrupt("More?")]), {})
    assert run.status == "waiting"
    assert runner.answer(run.pending[0].id, "No.").result() == {"found": ["Three.", "No."]}


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("is_added", [False, True])
def test_a_fork_never_takes_a_middlewares_own_call_for_a_turn(runner, is_async, is_added):
    judge, verdicts = ScriptedModel(lambda _: "Safe."), []

    def screen(request, handler):
        verdicts.append(judge.invoke("Is it safe?").text)
        return handler(request)

    async def ascreen(request, handler):
        verdicts.append((await judge.ainvoke("Is it safe?")).text)
        return await handler(request)

    def run_with(prompt, reply, is_screened):
        middleware = [wrap_model_call(ascreen if is_async else screen)] * is_screened
        graph = create_agent(ScriptedModel([reply]), system_prompt=prompt, middleware=middleware)
        return runner.run(Workflow("w", graph), "Hi")

    run = run_with("Be brief.", "Hello.", not is_added)
    run_with("Be curt.", "What?", is_added)  # Its model has no reply left.
    fork = runner.fork(run.id, at=1 if is_added else 2, allow_nodes=True)
    assert (fork.result()["messages"][-1].text, set(verdicts)) == ("Hello.", {"Safe."})
