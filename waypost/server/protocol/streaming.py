"""A run's progress in LangGraph's stream modes, and the reply that waits for its result."""

import re
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from typing import Any

from sse_starlette import ServerSentEvent
from starlette.responses import StreamingResponse
from starlette.types import Send

from waypost.errors import InvalidInput, NotFound
from waypost.graphs.workflow import Workflow
from waypost.plain import dumps, plain
from waypost.records import Event, Run
from waypost.server.protocol.states import INTERRUPT, State, state_of
from waypost.server.service import Service
from waypost.server.streams import following, frame

Position = tuple[int, int]
"""A frame's id: the number of the event behind it, and its rank among that event's frames."""
Frame = tuple[int, str, Any]

LAST_RANK = 9
HEARTBEAT_SECONDS = 15
_GOING = ("queued", "running")


def position_of(last_event_id: str | None) -> Position | None:
    if last_event_id in (None, "", "-1"):
        return None
    if found := re.fullmatch(r"([0-9]{1,9})-([0-9])", last_event_id or ""):
        return int(found[1]), int(found[2])
    raise InvalidInput(
        "Last-Event-ID is not an id from this stream. Send the last one that you got, or none."
    )


class Translation:
    """One client's stream. A frame's id comes from the stored events, so any process can go on from it."""

    def __init__(self, service: Service, run: Run, modes: list[str]) -> None:
        self._service = service
        self._run = run
        self._modes = {"error", *("messages" if mode == "messages-tuple" else mode for mode in modes)}
        self._is_own_graph = isinstance(service.runner.workflows.get(run.workflow), Workflow | None)
        self._messages: list[dict[str, Any]] = []
        self._said: set[str] = set()
        self._streamed: dict[str, str] = {}
        self._values: Any = None

    async def frames(self, after: int, last: Position | None) -> AsyncIterator[ServerSentEvent]:
        runner, run_id = self._service.runner, self._run.id
        if last is None:
            last = (after, LAST_RANK)
            yield frame("metadata", {"run_id": run_id, "attempt": 1}, f"{after}-{LAST_RANK}")
        seq = max(last[0] - 1, 0)
        try:
            while not runner.is_closed:
                async with following(runner, run_id, seq, "messages" in self._modes) as events:
                    async for event in events:
                        seq = event.seq or seq
                        for rank, name, data in await self._of_event(event):
                            if name in self._modes and not event.seq:
                                yield frame(name, data)
                            elif name in self._modes and (seq, rank) > last:
                                yield frame(name, data, f"{seq}-{rank}")
                state = await state_of(self._service, run_id)
                if state.run.status not in _GOING and state.seq <= seq:
                    for rank, name, data in self._of_stop(state):
                        if name in self._modes and ((seq, rank) > last or last[1] == LAST_RANK):
                            yield frame(name, data, f"{seq}-{rank}")
                    return
        except NotFound as error:
            yield frame("error", {"error": "NotFound", "message": str(error)})

    async def _of_event(self, event: Event) -> list[Frame]:
        frames: list[Frame] = [(4, "custom", plain(event))] if event.seq else []
        if event.worker is not None:
            return frames
        if event.type == "token":
            text, id = event.data["text"], event.data["id"]
            self._streamed[id] = self._streamed.get(id, "") + text
            return [(0, "messages", [_chunk(id, text), self._about("plan")])]
        if event.type == "message" and not self._is_own_graph:
            return [*await self._of_message(event), *frames]
        if event.type == "node" and "values" in self._modes:
            values = (await state_of(self._service, event.run_id)).values
            if values and values != self._values:
                self._values = values
                return [(3, "values", values), *frames]
        return frames

    async def _of_message(self, event: Event) -> list[Frame]:
        id, role = event.data["id"], event.data["role"]
        # A message that was masked or edited comes again under its id.
        if id in self._said or not any(message["id"] == id for message in self._messages):
            self._messages = plain((await self._service.runner.get(event.run_id)).messages)
        self._said.add(id)
        end = 1 + [message["id"] for message in self._messages].index(id)
        message, node = self._messages[end - 1], "plan" if role == "ai" else "observe"
        self._values = {"messages": self._messages[:end]}
        if role == "human":
            return [(3, "values", self._values)]
        # Tokens are not stored. Whatever of the text this client has not had comes now.
        text, streamed, said = event.data["text"], self._streamed.pop(id, ""), message
        if streamed and text.startswith(streamed):
            said = _chunk(id, text.removeprefix(streamed), message["tool_calls"])
        return [
            (1, "messages", [said, self._about(node)]),
            (2, "updates", {node: {"messages": [message]}}),
            (3, "values", self._values),
        ]

    def _of_stop(self, state: State) -> Iterator[Frame]:
        if state.error:
            yield 8, "error", state.error
            return
        if state.run.status == "waiting":
            yield 6, "updates", {INTERRUPT: state.interrupts}
        elif self._is_own_graph:
            said = state.values.get("messages") if isinstance(state.values, dict) else None
            if (
                isinstance(said, list)
                and said
                and isinstance(said[-1], dict)
                and said[-1].get("type") == "ai"
            ):
                yield 5, "messages", [said[-1], self._about(self._run.workflow)]
            yield 6, "updates", {self._run.workflow: state.values}
        if state.result != self._values or not self._messages:
            yield 7, "values", state.result

    def _about(self, node: str) -> dict[str, Any]:
        return {"langgraph_node": node, "run_id": self._run.id, "thread_id": plain(self._run.thread)}


def _chunk(id: str, text: str, calls: Any = ()) -> dict[str, Any]:
    chunks = [
        {"name": call["name"], "args": dumps(call["args"]), "id": call["id"], "index": index}
        for index, call in enumerate(calls)
    ]
    return {
        "type": "AIMessageChunk",
        "id": id,
        "content": text,
        "tool_calls": calls,
        "tool_call_chunks": chunks,
    }


class Waiting(StreamingResponse):
    """The head goes at once and the result later. A client whose connection drops asks `Location` again."""

    def __init__(self, service: Service, run_id: str, headers: dict[str, str]) -> None:
        super().__init__(self._body(), media_type="application/json", headers=headers)
        self._service = service
        self._run_id = run_id

    async def _body(self) -> AsyncIterator[str]:
        service, background = self._service, self._service.background
        try:
            while not background.stopping.is_set():
                await background.unless_stopping(service.runner.wait(self._run_id), HEARTBEAT_SECONDS)
                if (state := await state_of(service, self._run_id)).run.status not in _GOING:
                    yield dumps(state.result)
                    return
                yield "\n"
        except NotFound as error:
            yield dumps({"__error__": {"error": "NotFound", "message": str(error)}})
            return
        raise ConnectionAbortedError

    async def stream_response(self, send: Send) -> None:
        """When the server stops, the reply is left unfinished, or it would be taken for the result."""
        with suppress(ConnectionAbortedError):
            await super().stream_response(send)
