"""Hooks around each try of each node in a workflow, which give its code a scope and see how it ended."""

import copy
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import run_in_executor
from langgraph._internal._constants import CONFIG_KEY_CHECKPOINT_MAP, CONFIG_KEY_SCRATCHPAD, CONFIG_KEY_SEND
from langgraph._internal._runnable import RunnableCallable, RunnableSeq
from langgraph.pregel import Pregel, _runner
from langgraph.types import _interrupt_id

from waypost.engine.bridge import Caller
from waypost.engine.graph_runs import GraphRun, Node, NodeRun
from waypost.engine.scope import Scope, current
from waypost.engine.strands import strand
from waypost.engine.tasks import Task
from waypost.patches.interrupts import Answers
from waypost.patches.own_nodes import OwnNode
from waypost.patches.shared_commits import is_model_node
from waypost.patches.sync_middleware import is_sync_only

GRAPH, NODE = "__waypost_graph", "__waypost_node"
"""In `configurable`: the `GraphRun`, and the `NodeRun` whose code is running."""
OLD_QUESTIONS_PER_NODE = 100

_Runner: Any = _runner
_run, _arun = _Runner.run_with_retry, _Runner.arun_with_retry


def install() -> None:
    _Runner.run_with_retry, _Runner.arun_with_retry = _run_node, _arun_node


def is_node_itself(node: NodeRun, nodes: Any, scope: Scope) -> bool:
    """Whether the graph with these nodes was added as the node, and is not something that its code invokes."""
    bound = node.bound
    return scope.task is node.scope.task and isinstance(bound, Pregel) and bound.nodes is nodes


async def _arun_node(task: Any, *args: Any, **kwargs: Any) -> Any:
    if (node := _follow(task)) is None:
        return await _arun(task, *args, **kwargs)
    with _entered(node):
        try:
            return await _arun(replace(task, proc=_Tries(task, node)), *args, **kwargs)
        except Exception as error:
            await node.linger(error)
            raise


def _run_node(task: Any, *args: Any, **kwargs: Any) -> Any:
    if (node := _follow(task)) is None:
        return _run(task, *args, **kwargs)
    with _entered(node):
        try:
            return _run(replace(task, proc=_Tries(task, node)), *args, **kwargs)
        except Exception as error:
            Caller(node.scope.attempt).wait_for(node.linger(error))
            raise


def _follow(task: Any) -> NodeRun | None:
    conf, metadata = task.config["configurable"], task.config["metadata"]
    graph: GraphRun | None = conf.get(GRAPH)
    if graph is None:
        return None
    bound = task.proc.steps[0] if isinstance(task.proc, RunnableSeq) else task.proc
    old_ids = range(OLD_QUESTIONS_PER_NODE if graph.scope.attempt.is_from_first_release else 0)
    node = Node(
        id=task.id,
        name=task.name,
        step=metadata["langgraph_step"],
        position="".join(f".{part}" for part in _numbers(metadata["langgraph_path"])),
        checkpoint=list(conf[CONFIG_KEY_CHECKPOINT_MAP].values())[-1],
        is_own=isinstance(bound, OwnNode),
        old_question_ids={_interrupt_id(conf["checkpoint_ns"], count) for count in old_ids},
    )
    return NodeRun(graph, node, bound)


@contextmanager
def _entered(node: NodeRun) -> Iterator[None]:
    node.enter()
    try:
        yield
    except BaseException as error:
        node.leave(error)
        raise
    node.leave(None)


class _Tries:
    """Stands in for a task's runnable, which LangGraph calls once for each try."""

    def __init__(self, task: Any, node: NodeRun) -> None:
        self._task, self._node = task, node

    async def ainvoke(self, input: Any, config: RunnableConfig) -> Any:
        try:
            with self._running(await self._node.begin(), config) as (proc, config):
                result = await proc.ainvoke(input, config)
        except BaseException as error:
            await self._end(error)
            raise
        await self._end(None)
        return result

    async def astream(self, input: Any, config: RunnableConfig) -> AsyncIterator[Any]:
        try:
            with self._running(await self._node.begin(), config) as (proc, config):
                async for chunk in proc.astream(input, config):
                    yield chunk
        except BaseException as error:
            await self._end(error)
            raise
        await self._end(None)

    def invoke(self, input: Any, config: RunnableConfig) -> Any:
        wait_for = Caller(self._node.scope.attempt).wait_for
        try:
            with self._running(wait_for(self._node.begin()), config) as (proc, config):
                result = proc.invoke(input, config)
        except BaseException as error:
            wait_for(self._end(error))
            raise
        wait_for(self._end(None))
        return result

    async def _end(self, error: BaseException | None) -> None:
        try:
            await self._node.end(error)
        except BaseException:
            self._task.writes.clear()
            raise

    @contextmanager
    def _running(self, scope: Scope, config: RunnableConfig) -> Iterator[tuple[Any, RunnableConfig]]:
        conf: dict[str, Any] = config["configurable"] | {NODE: self._node}
        proc = self._task.proc
        if scope.task:
            proc = _on_own_strand(proc, scope.task)
            scope.task.send, conf[CONFIG_KEY_SEND] = conf[CONFIG_KEY_SEND], partial(_send, conf[CONFIG_KEY_SEND])
            scope.task.is_library_code = self._node.graph.is_checkpointed and is_model_node(self._node.bound)
            if not self._node.graph.keeps_own_pauses:
                answers = Answers(scope)
                conf[CONFIG_KEY_SCRATCHPAD] = replace(
                    conf[CONFIG_KEY_SCRATCHPAD], resume=answers.resume, interrupt_counter=answers.interrupt_counter
                )
        token = current.set(scope)
        try:
            yield proc, {**config, "configurable": conf}
        finally:
            current.reset(token)


def _send(to_node: Any, writes: Any) -> None:
    """What a tool adds to the state goes by way of its call, which records it."""
    task = (scope := current.get()) and scope.task
    (task.send if task and task.tool and task.send else to_node)(writes)


def _on_own_strand(proc: Any, task: Task) -> Any:
    """The node's runnable, made to tell its task which coroutine or thread is the node's own.

    A sync node gets a thread of Waypost's. In the loop's own pool, a wide fan-out of nodes that wait for the engine
    would leave no thread for what the engine waits for, if only DNS.
    """
    if not (isinstance(proc, RunnableSeq) and isinstance(proc.steps[0], RunnableCallable)):
        return proc
    bound: Any = copy.copy(original := proc.steps[0])
    func, afunc = bound.func, bound.afunc

    def call(*args: Any, **kwargs: Any) -> Any:
        task.own_strand = strand()
        return func(*args, **kwargs)

    async def acall(*args: Any, **kwargs: Any) -> Any:
        if (isinstance(afunc, partial) and afunc.func is run_in_executor) or is_sync_only(original):
            return await task.attempt.services.node_threads.run(partial(call, *args, **kwargs))
        task.own_strand = strand()
        return await afunc(*args, **kwargs)

    bound.func, bound.afunc = func and call, afunc and acall
    proc = copy.copy(proc)
    proc.steps = [bound, *proc.steps[1:]]
    return proc


def _numbers(path: Any) -> Iterator[int]:
    for part in path:
        if isinstance(part, tuple | list):
            yield from _numbers(part)
        elif type(part) is int:
            yield part
