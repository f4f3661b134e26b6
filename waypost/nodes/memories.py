"""Recalled memories in a thread's prompt.

The first goal's go in the system prompt. What a later goal adds goes in a note before that goal, so the prompt only
grows. The state holds ids alone: each goal quotes them anew, so a memory that was corrected or forgotten is gone.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage

from waypost import payloads
from waypost.engine.control_flow import Failed
from waypost.memory.history import MEMORIES, note
from waypost.memory.recall import compose
from waypost.nodes.spec import Step


class Quote(NamedTuple):
    """Some memories as text. `before` is the id of the goal that they precede, or None for the system prompt."""

    before: str | None
    ids: Sequence[str]
    text: str


def quotes_in(stored: Any) -> list[Quote]:
    """The quotes in a recorded value. Release 0.1.0 stored one text, and erasure leaves an empty one."""
    if isinstance(stored, list):
        return [Quote(*each) for each in stored]
    return [Quote(None, (), stored)] if stored else []


async def recall(step: Step, request: str, earlier: Sequence[tuple[str | None, Sequence[str]]]) -> list[Any]:
    """The quotes for a new goal, as plain data. `earlier` holds the places and ids of the previous goal's."""
    attempt, room = step.attempt, step.prompt_budget // 4
    if attempt.user is None:
        raise Failed(f"{step.agent.name} has memory=True, so its runs need a user. Pass user= when you start one.")
    if attempt.replayed:
        return []
    found = await attempt.services.memory.recall(attempt.user, request, thread=attempt.thread, room=room)
    quotes = [Quote(None, found.ids, found.text)]
    present = {None, *(message.id for message in step.messages)}
    if earlier and step.progress["goal"] and all(before in present for before, _ in earlier):
        grown = await _quoted(step, attempt.user, [*earlier, (step.progress["goal"], found.ids)], room)
        if sum(len(quote.text) for quote in grown) <= room:
            quotes = grown
    step.scope.emit(payloads.Recalled(ids=[each for quote in quotes for each in quote.ids]))
    return [[quote.before, list(quote.ids), quote.text] for quote in quotes]


async def _quoted(step: Step, user: str, wanted: Sequence[tuple[str | None, Sequence[str]]], room: int) -> list[Quote]:
    services = step.attempt.services
    current = await services.memory.current(user)
    unpinned = [item for item in current if not item.pinned]
    unquoted = {item.id: item for item in unpinned}
    quotes = []
    for before, ids in wanted:
        items = [unquoted[each] for each in ids if each in unquoted]
        block = compose(unpinned if before else current, items, min(room, services.settings.memory.recall_characters))
        for each in block.ids:
            unquoted.pop(each, None)
        if block.text or before is None:
            quotes.append(Quote(before, block.ids, block.text))
    return quotes


def notes_for(quotes: Sequence[Quote]) -> list[tuple[str, BaseMessage]]:
    """The notes for all but the system prompt's quote, each with the id of the message that it precedes."""
    return [(each.before, note(f"{MEMORIES}{number}", each.text)) for number, each in enumerate(quotes) if each.before]


def woven(messages: list[BaseMessage], notes: Sequence[tuple[str, BaseMessage]]) -> list[BaseMessage]:
    """The window with the notes in their places. One whose goal has become part of the summary goes first."""
    if not notes:
        return messages
    places = {message.id: place for place, message in enumerate(messages)}
    result = list(messages)
    for before, message in reversed(notes):
        result.insert(places.get(before, 0), message)
    return result
