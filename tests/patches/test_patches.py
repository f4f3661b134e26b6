"""What Waypost replaces or borrows in a library is as it expects, and outside a run no patch does anything."""

import asyncio
import dataclasses
import inspect
from asyncio import BaseEventLoop, SelectorEventLoop
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from pathlib import Path
from threading import Thread

import pytest
from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.language_models._utils import _normalize_messages
from langchain_core.tools import BaseTool, StructuredTool, base
from langgraph._internal._runnable import RunnableCallable
from langgraph._internal._scratchpad import PregelScratchpad
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import task
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.pregel import _algo, _runner
from langgraph.pregel._loop import AsyncPregelLoop, PregelLoop, SyncPregelLoop
from langgraph.types import Command, _interrupt_id, interrupt
from langgraph_sdk.runtime import _ExecutionRuntime

import waypost.patches
from tests.foreign.graphs import Found, one_node, paying
from waypost import AsyncRunner, Workflow
from waypost.patches import chat_models, loops, nodes, threads, tool_calls
from waypost.testing import ScriptedModel

RUN = "self tool_input verbose start_color color callbacks * tags metadata run_name run_id config tool_call_id **kwargs"
GENERATE = "self messages stop run_manager **kwargs"
STREAM = "self input config * stop **kwargs"
LOOP = (
    "self input * stream config store cache checkpointer nodes specs input_keys output_keys stream_keys "
    "trigger_to_nodes durability interrupt_after interrupt_before manager migrate_checkpoint retry_policy "
    "cache_policy has_graph_lifecycle_callbacks"
)
PREPARE = (
    "task_path task_id_checksum * checkpoint checkpoint_id_bytes checkpoint_null_version pending_writes processes "
    "channels managed config step stop for_execution store checkpointer manager input_cache cache_policy "
    "retry_policy"
)
REPLACED = [
    (BaseTool, "run", tool_calls._run, RUN),
    (BaseTool, "arun", tool_calls._arun, RUN),
    (StructuredTool, "ainvoke", tool_calls._ainvoke, "self input config **kwargs"),
    (BaseTool, "_parse_input", tool_calls._parse_input, "self tool_input tool_call_id"),
    (base, "_format_output", tool_calls._format_output, "content artifact tool_call_id name status"),
    (BaseChatModel, "_generate_with_cache", chat_models._generate, GENERATE),
    (BaseChatModel, "_agenerate_with_cache", chat_models._agenerate, GENERATE),
    (
        BaseChatModel,
        "agenerate",
        chat_models._agenerate_all,
        "self messages stop callbacks * tags metadata run_name run_id **kwargs",
    ),
    (BaseChatModel, "stream", chat_models._stream, STREAM),
    (BaseChatModel, "astream", chat_models._astream, STREAM),
    (PregelLoop, "__init__", loops._init, LOOP),
    (PregelLoop, "_first", loops._first, "self * input_keys updated_channels"),
    (PregelLoop, "tick", loops._tick, "self"),
    (PregelLoop, "after_tick", loops._after_tick, "self"),
    (PregelLoop, "accept_push", loops._accept_push, "self task write_idx call"),
    (PregelLoop, "_suppress_interrupt", loops._on_exit, "self exc_type exc_value traceback"),
    (_algo, "prepare_single_task", loops._prepare_single_task, PREPARE),
    (_runner, "run_with_retry", nodes._run, "task retry_policy configurable"),
    (_runner, "arun_with_retry", nodes._arun, "task retry_policy stream configurable"),
    (ThreadPoolExecutor, "submit", threads._submit, "self fn / *args **kwargs"),
    (Thread, "start", threads._start, "self"),
    (SelectorEventLoop, "run_in_executor", BaseEventLoop.run_in_executor, "self executor func *args"),
]
BORROWED = [
    (ToolNode._inject_tool_args, "self tool_call tool_runtime tool"),
    (BaseTool._to_args_and_kwargs, "self tool_input tool_call_id"),
    (BaseTool._filter_injected_args, "self tool_input"),
    (BaseChatModel._get_ls_params, "self stop **kwargs"),
    (BaseChatModel._should_stream, "self * async_api run_manager **kwargs"),
    (_normalize_messages, "messages"),
    (BaseChatModel._convert_input, "self model_input"),
    (_interrupt_id, "ns answered"),
    (_ExecutionRuntime, "* access_context user store context"),
    (RunnableCallable, "func afunc * name tags trace recurse explode_args **kwargs"),
]


def parameters(function):
    bare = [
        each.replace(annotation=each.empty, default=each.empty)
        for each in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(bare)).strip("()").replace(",", "")


@pytest.fixture(autouse=True)
async def installed():
    one_node(lambda: None)
    threads.install(asyncio.get_running_loop())


@pytest.mark.parametrize(("owner", "name", "original", "takes"), REPLACED, ids=[each[1] for each in REPLACED])
def test_what_is_replaced_takes_what_the_patch_passes_on(owner, name, original, takes):
    assert parameters(original) == takes
    assert Path(vars(owner)[name].__code__.co_filename).parent == Path(waypost.patches.__file__).parent


@pytest.mark.parametrize(("borrowed", "takes"), BORROWED, ids=[each[0].__name__ for each in BORROWED])
def test_what_is_borrowed_takes_what_it_is_given(borrowed, takes):
    assert parameters(borrowed) == takes


@pytest.mark.parametrize("loop", [SyncPregelLoop, AsyncPregelLoop])
def test_the_loops_still_go_through_their_base_class(loop):
    for name in [name for owner, name, *_ in REPLACED if owner is PregelLoop and name in vars(loop)]:
        assert f"super().{name}(" in inspect.getsource(vars(loop)[name])


def test_interrupt_still_has_the_locals_and_the_scratchpad_that_answers_are_given_through():
    assert {"value", "response_schema", "adapter"} <= {*interrupt.__code__.co_varnames}
    fields = {each.name for each in dataclasses.fields(PregelScratchpad)}
    assert {"resume", "interrupt_counter", "get_null_resume", "subgraph_counter"} <= fields


def test_create_agent_still_asks_for_its_turns_in_the_functions_that_are_looked_for():
    inner = {each.co_name for each in create_agent.__code__.co_consts if inspect.iscode(each)}
    assert inner >= {*chat_models._TURN_FUNCTIONS}


def test_a_tool_node_still_says_whether_it_has_middleware():
    node = ToolNode([paying(id)], wrap_tool_call=print, awrap_tool_call=repr)
    assert (node._wrap_tool_call, node._awrap_tool_call) == (print, repr)


async def exercise():
    """Use all that is patched, with no runner. Returns what happened, in which plain LangGraph repeats its calls."""
    made, seen, variable = [], [], ContextVar("outer", default="unset")
    pay, model = paying(made.append), ScriptedModel(lambda prompt: f"Reply {len(model.prompts)}")
    inner = StateGraph(Found).add_node("inner", lambda state: {"found": pay.invoke("inner")}).add_edge(START, "inner")

    def node(state):
        variable.set("set")
        with ThreadPoolExecutor() as pool:
            seen.append(pool.submit(variable.get).result())
        seen.extend([pay.invoke("ann"), model.invoke("Hi").text, [chunk.text for chunk in model.stream("Hi")]])
        seen.extend([task(pay.func)("task").result(), inner.compile().invoke({})])
        return {"found": interrupt("More?")}

    async def anode(state):
        seen.extend([await pay.ainvoke("bo"), (await model.ainvoke("Hi")).text])
        seen.append([chunk.text async for chunk in model.astream("Hi")])
        return {"found": interrupt("More?")}

    for work in (node, anode):
        builder = StateGraph(Found).add_node("work", work).add_edge(START, "work")
        graph = builder.compile(InMemorySaver(), interrupt_before=["work"])
        config = {"configurable": {"thread_id": "t"}}
        for input in ({}, None, Command(resume="No.")):
            state = graph.invoke(input, config) if work is node else await graph.ainvoke(input, config)
            seen.append(sorted(state or ()))
        seen.append(len(list(graph.get_state_history(config))))
    return made, seen


@pytest.fixture
async def unpatched():
    with pytest.MonkeyPatch.context() as patch:
        for owner, name, original, _ in REPLACED:
            patch.setattr(owner, name, original)
        return await exercise()


async def test_outside_a_run_all_goes_as_it_does_with_no_patch(unpatched):
    assert unpatched[0].count("ann") == 2
    assert await exercise() == unpatched


async def test_that_holds_while_a_run_is_under_way_in_the_same_process(unpatched, db):
    has_begun, may_end = asyncio.Event(), asyncio.Event()

    async def node(state):
        has_begun.set()
        await may_end.wait()

    async with AsyncRunner(db=db) as runner:
        flow = Workflow("w", StateGraph(Found).add_node(node).add_edge(START, "node"))
        running = asyncio.create_task(runner.run(flow, {}))
        await has_begun.wait()
        assert await exercise() == unpatched
        may_end.set()
        run = await running
        assert (run.usage.model_calls, run.usage.tool_calls) == (0, 0)


def test_nothing_is_replaced_that_is_not_listed_here():
    owners = {owner for owner, *_ in REPLACED}
    ours = {
        (owner, name)
        for owner in owners
        for name, value in vars(owner).items()
        if inspect.isfunction(value) and value.__globals__["__name__"].startswith("waypost.")
    }
    assert ours == {(owner, name) for owner, name, *_ in REPLACED}
