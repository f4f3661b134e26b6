"""A run's record and its tokens as parts, from which each of LangGraph's kinds of stream is drawn.

Every part but a token comes from a stored event, so any process can give it again, with the same place.
"""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from waypost import payloads
from waypost.graphs.workflow import Workflow
from waypost.plain import plain
from waypost.records import Event, Run
from waypost.server.protocol import history
from waypost.server.protocol.client import Client
from waypost.server.protocol.history import Snapshot
from waypost.server.protocol.states import GOING, STOPS, state_of
from waypost.server.streams import following

Kind = Literal[
    "began", "token", "token_reset", "message", "tool_start", "tool_end", "task", "task_result",
    "updates", "custom", "values", "checkpoint", "stopped",
]  # fmt: skip
Namespace = tuple[str, ...]
Found = tuple[Kind, Any, Namespace, str | None]

_LEG_BEGINS = (payloads.Running, payloads.Checkpoint, payloads.Message)
STOPPED_RANK = 9999
POLL_SECONDS = 1.0


@dataclass(frozen=True)
class Part:
    """Its place is the number of the event behind it, and its `rank` among that event's parts. A token has none."""

    kind: Kind
    data: Any
    namespace: Namespace
    node: str | None
    seq: int
    rank: int | None
    at: datetime


@dataclass(frozen=True)
class Wanted:
    """What is costly to give: `tokens` makes models stream, and `states` reads each checkpoint."""

    tokens: bool
    states: bool
    subgraphs: bool


class Feed:
    """One follower's reading of a run, from the event after number `after`.

    LangGraph starts a new run at each resume, where Waypost goes on with the same. Each such stretch is a leg.
    """

    def __init__(self, client: Client, run: Run, after: int, wanted: Wanted) -> None:
        self.run = run
        self.seq = after
        self.leg: int | None = None
        """The number of the event after which the current leg began, or None before the first."""
        self._client, self._wanted = client, wanted
        self._is_own_graph = isinstance(client.service.runner.workflows.get(run.workflow), Workflow | None)
        self._last_stop: int | None = after
        self._said: set[str] = set()
        self._messages: list[dict[str, Any]] = []
        self._calls: dict[str, tuple[dict[str, Any], Namespace, bool]] = {}
        self._values: dict[Namespace, Any] = {}
        self._updates: dict[tuple[Namespace, str], Any] = {}
        self._writer: str | None = None
        self._step = -1

    async def parts(self) -> AsyncGenerator[Part]:
        """Up to the run's next stop, which is the last part. Asked again, it goes on from there."""
        service, run_id = self._client.service, self.run.id
        while not service.runner.is_closed:
            async with following(service.runner, run_id, self.seq, self._wanted.tokens) as events:
                async for event in events:
                    self.seq = event.seq or self.seq
                    for rank, (kind, data, namespace, node) in enumerate(await self._of_event(event)):
                        yield Part(kind, data, namespace, node, self.seq, rank if event.seq else None, event.at)
            state = await state_of(service, self._client.caller, run_id)
            if state.seq > self.seq:
                continue
            if state.run.status in GOING:
                await self._sleep_through()
                continue
            # A run that no client started has kept no checkpoints, so its replies come now.
            for kind, data, namespace, node in self._of_replies(state.values) if state.is_unkept else ():
                yield Part(kind, data, namespace, node, self.seq, None, state.run.updated_at)
            yield Part("stopped", state, (), None, self.seq, STOPPED_RANK, state.run.updated_at)
            return

    async def _sleep_through(self) -> None:
        """The run sleeps, or waits its turn, and its clients take that for work."""
        async with self._client.service.runner.services.live.follow(self.run.id, tokens=False) as news:
            with suppress(TimeoutError):
                await asyncio.wait_for(news.get(), POLL_SECONDS)

    async def _of_event(self, event: Event) -> list[Found]:
        found: list[Found] = []
        if event.type in STOPS:
            self._last_stop = event.seq
        elif event.seq and self._last_stop is not None and isinstance(event.payload, _LEG_BEGINS):
            self.leg, self._last_stop = self._last_stop, None
            found = [("began", self.leg, (), None), *await self._so_far(event)]
        if event.worker is None:
            found += await (self._of_graph(event) if self._is_own_graph else self._of_agent(event))
        if event.seq and not self._is_own_graph:
            found.append(("custom", plain(self._client.caller.view_of_event(self.run, event)), (), None))
        return [each for each in found if self._wanted.subgraphs or not each[2]]

    async def _so_far(self, event: Event) -> list[Found]:
        """A resumed leg begins with the state at the pause, whose messages the client has had."""
        if not self._wanted.states:
            return []
        if not (held := await history.before(self._client.service, self.run, event.seq)):
            return []
        self._step = held.step
        self._take_as_said(held.values)
        self._values[()] = held.values
        return [("values", held.values, (), None)] if held.values else []

    async def _of_graph(self, event: Event) -> list[Found]:
        match said := event.payload:
            case payloads.Checkpoint() if self._wanted.states:
                return self._of_checkpoint(await history.of_graph(self._client.service, self.run, said.id))
            case payloads.Stream(mode="values") if self._wanted.states and self._wanted.subgraphs:
                values = await history.unpacked(self._client.service, self.run, said)
                self._values[tuple(said.namespace)] = values
                return [("values", values, tuple(said.namespace), None)]
            case payloads.Stream():
                return self._of_streamed(said.mode, tuple(said.namespace), said.value)
            case payloads.Streamed():
                return self._of_streamed(said.type, (), said.value)
        return [*self._of_either(said)]

    def _of_streamed(self, mode: str, namespace: Namespace, value: Any) -> list[Found]:
        match mode:
            case "updates":
                return [part for node, update in value.items() for part in self._of_update(namespace, node, update)]
            case "custom":
                return [("custom", value, namespace, None)]
            case "task":
                task = value | {"input": self._values.get(namespace), "step": self._step + 1}
                return [("task", task, namespace, task["name"])]
            case "task_result":
                task = value | {"step": self._step + 1, "interrupts": []}
                result = self._updates.pop((namespace, task["name"]), None) or {}
                return [("task_result", task | {"result": result}, namespace, task["name"])]
        return []

    async def _of_agent(self, event: Event) -> list[Found]:
        said = event.payload
        if isinstance(said, payloads.Node):
            task = {"id": f"{self.run.id}-{event.seq}", "name": said.node, "triggers": []}
            return [("task", task | {"input": self._values.get(()), "step": self._step + 1}, (), said.node)]
        if not isinstance(said, payloads.Message):
            return [*self._of_either(said)]
        id, role = said.id, said.role
        # A message that was masked or edited comes again under its id.
        if id in self._said or not any(message["id"] == id for message in self._messages):
            self._messages = plain((await self._client.service.runner.get(self.run.id)).messages)
        self._said.discard(id)
        end = 1 + [message["id"] for message in self._messages].index(id)
        node, self._step = "plan" if role == "ai" else "observe", end - 1
        values = self._values[()] = {"messages": self._messages[:end]}
        if role == "human":
            return [("values", values, (), None)]
        return [*self._of_update((), node, {"messages": [self._messages[end - 1]]}), ("values", values, (), None)]

    def _of_either(self, said: payloads.Payload) -> Iterator[Found]:
        if isinstance(said, payloads.Token) and said.id not in self._said:
            # The last name is that of the node which calls the model.
            namespace = tuple((said.namespace or "").split("|")[:-1])
            yield "token", {"id": said.id, "text": said.text, "tags": said.tags}, namespace, said.node or "plan"
        elif isinstance(said, payloads.TokenReset):
            yield "token_reset", None, (), None
        elif isinstance(said, payloads.ToolStarted):
            waiting = (
                id for id, (call, _, has_begun) in self._calls.items() if call["name"] == said.tool and not has_begun
            )
            yield from self._begin_call(next(waiting, None))

    def _of_checkpoint(self, snapshot: Snapshot | None) -> list[Found]:
        if snapshot is None:
            return []
        values, writer, self._writer, self._step = snapshot.values, self._writer, None, snapshot.step
        # A node may return a message in a short form, which gets its id and its type only in the state.
        found = [*self._of_replies(values, writer)] if writer else []
        self._take_as_said(values)
        found.append(("checkpoint", snapshot, (), None))
        if snapshot.source != "input" and values and values != self._values.get(()):
            self._values[()] = values
            found.append(("values", values, (), None))
        return found

    def _of_update(self, namespace: Namespace, node: str, update: Any) -> Iterator[Found]:
        self._updates[namespace, node] = update
        self._writer = self._writer if namespace else node
        for each in update if isinstance(update, list) else [update]:
            for message in _messages_in(each):
                yield from self._of_message(message, namespace, node)
        yield "updates", {node: update}, namespace, node

    def _of_replies(self, values: Any, node: str | None = None) -> Iterator[Found]:
        """The messages behind the user's last."""
        said = _messages_in(values)
        start = max((number for number, each in enumerate(said) if each["type"] == "human"), default=-1) + 1
        for message in said[start:]:
            yield from self._of_message(message, (), node or self.run.workflow)

    def _of_message(self, message: dict[str, Any], namespace: Namespace, node: str) -> Iterator[Found]:
        if message["id"] in self._said or message["type"] not in ("ai", "tool"):
            return
        if namespace and not self._wanted.subgraphs:
            return  # It may yet come with what its subgraph returns.
        self._said.add(message["id"])
        self._expect_calls(message, namespace)
        if (call_id := message.get("tool_call_id")) in self._calls:
            yield from self._begin_call(call_id)
            yield "tool_end", {**self._calls.pop(call_id)[0], "output": message}, namespace, node
        yield "message", message, namespace, node

    def _begin_call(self, id: str | None) -> Iterator[Found]:
        if id is not None and not self._calls[id][2]:
            call, namespace, _ = self._calls[id]
            self._calls[id] = call, namespace, True
            yield "tool_start", call, namespace, None

    def _expect_calls(self, message: dict[str, Any], namespace: Namespace) -> None:
        for call in message.get("tool_calls") or ():
            self._calls.setdefault(call["id"], (call, namespace, False))

    def _take_as_said(self, values: Any) -> None:
        for message in _messages_in(values):
            self._said.add(message["id"])
            self._expect_calls(message, ())
            self._calls.pop(message.get("tool_call_id", ""), None)


def _messages_in(values: Any) -> list[dict[str, Any]]:
    said = values.get("messages") if isinstance(values, dict) else None
    each_one = said if isinstance(said, list) else [said]
    return [each for each in each_one if isinstance(each, dict) and each.get("id") and each.get("type")]
