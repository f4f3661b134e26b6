"""Carrying a conversation from one run to the next, however the last one ended."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from langchain_core.messages import BaseMessage

from waypost import payloads
from waypost.engine.scope import Scope
from waypost.errors import InvalidInput
from waypost.memory import history, window
from waypost.models.tokens import count_message
from waypost.nodes.observe import wording
from waypost.nodes.state import Report
from waypost.plain import digest, shown
from waypost.storage import steps
from waypost.storage.steps import Entry

MAY_HAVE_RUN = "The run stopped during this call, so it may have run. Do not repeat it without checking."
_RESULT_TOKENS = 2000


def accept(name: str, input: Any, prompt_tokens: int) -> list[BaseMessage]:
    """An agent's input as messages."""
    if isinstance(input, Mapping) and "messages" in input:
        if extra := sorted(map(str, input.keys() - {"messages"})):
            raise InvalidInput(f"{name} takes messages, and would ignore {extra[0]!r}. Pass other values as context=.")
        input = input["messages"]
    messages = history.as_messages(input, f"The input of {name}")
    if not messages or not (messages[-1].text.strip() or isinstance(messages[-1].content, list)):
        raise InvalidInput(f"The input of {name} is empty. Give it something to do.")
    if (size := count_message(messages[-1])) > prompt_tokens:
        raise InvalidInput(
            f"The input is about {size:,} tokens, and a prompt of {name} may have {prompt_tokens:,}. "
            "Shorten or split it, or raise Limits(prompt_tokens=)."
        )
    return messages


async def opening(scope: Scope, state: Mapping[str, Any], said: list[BaseMessage]) -> list[BaseMessage]:
    """What a new run adds to its thread: results for the calls that the last run left open, then the input."""
    return announced(scope, [*await closings(scope, state), *_as_new(said, state.get("messages", ()), scope)])


def announced(scope: Scope, messages: list[BaseMessage]) -> list[BaseMessage]:
    journal = scope.attempt.journal
    for message in messages:
        journal.emit(payloads.Message(), scope.worker, journal.message_refs.ref(message))
    return messages


def _as_new(said: list[BaseMessage], earlier: Sequence[BaseMessage], scope: Scope) -> list[BaseMessage]:
    """The input without the messages that the thread has already, since a client may send the history again.

    Any other message gets a new id if its own would replace an earlier message, or pass for one of Waypost's notes.
    """
    if scope.place:
        return said  # A worker's own history, with its notes.
    known: dict[str | None, Any] = {message.id: message.content for message in earlier}
    new = []
    for number, message in enumerate(said, 1):
        if known.get(message.id) == message.content and number < len(said):
            continue
        if message.id in known or history.is_note(message):
            message = message.model_copy(update={"id": f"{scope.attempt.run_id}:input{number}"})
        known[message.id] = None
        new.append(message)
    return new


async def closings(scope: Scope, state: Mapping[str, Any], unapproved: Collection[str] = ()) -> list[BaseMessage]:
    """From the record: the call's result, that it was not run, or that it may have run.

    `unapproved` has the digests of a graph's calls, by name and arguments, that nobody allowed.
    """
    earlier = state.get("messages")
    calls = history.unanswered(earlier) if isinstance(earlier, list) else []
    progress = state.get("progress")
    keys = {call["id"]: call["key"] for call in progress.get("calls", ())} if isinstance(progress, dict) else {}
    closed: list[BaseMessage] = []
    for call in calls:
        is_unapproved = digest(call["name"], shown(call["args"])) in unapproved
        # Unless the record knows the call, which is looked up next.
        text, ok = history.NOT_RUN if is_unapproved else MAY_HAVE_RUN, False
        if progress and (key := keys.get(call["id"])):
            db, run_id = scope.attempt.services.store.db, progress["run"]
            text, ok = _as_recorded(await db.read(lambda tx, key=key, id=run_id: steps.entries(tx, id, [key])))  # type: ignore[misc]
        closed.append(history.result(call, text, f"closed:{scope.attempt.position}:{call['id']}", ok=ok))
    return closed


def _as_recorded(entries: list[Entry]) -> tuple[str, bool]:
    call = entries[-1] if entries else None
    if call is None or call.state in ("held", "ready"):
        return history.NOT_RUN, False
    if call.state in steps.UNSETTLED:
        return MAY_HAVE_RUN, False
    text = wording(Report(state=call.state, result=call.result, note=None))
    return window.head(text, _RESULT_TOKENS) + (f"\n\n[{call.note}]" if call.note else ""), call.state == "done"
