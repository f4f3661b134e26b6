"""What a request's card shows beside the request: what led to it, and what became of it."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any, Literal

from fastapi import Depends, Query

from waypost.drawing.timeline import Entry, Reading
from waypost.errors import NotFound
from waypost.memory.history import is_note
from waypost.plain import digest
from waypost.records import Request, Run
from waypost.server.access import Caller
from waypost.server.protocol.pauses import allowed_decisions
from waypost.server.service import Service
from waypost.storage import listings
from waypost.storage.listings import Listed
from waypost.storage.views import text_of

if TYPE_CHECKING:
    from langchain_core.messages import BaseMessage

MAX_SAID, MAX_CALLS = 20, 10

_Ids = Annotated[list[str] | None, Query(max_length=500)]


@dataclass(frozen=True)
class Shown:
    """What a page already shows when its script refreshes it.

    The requests in `seen` are sent again even if they were decided, so that the page can say by whom.
    A card or turn whose version is in `has` is sent empty, which saves reading its run.
    """

    seen: Sequence[str] = ()
    has: Sequence[str] = ()


async def _shown(seen: _Ids = None, has: _Ids = None) -> Shown:
    return Shown(seen or (), has or ())


OnPage = Annotated[Shown, Depends(_shown)]


@dataclass(frozen=True)
class Said:
    """One turn of a conversation. `who` is None for the user."""

    who: str | None
    text: Any


@dataclass(frozen=True)
class Card:
    """A request as the console shows it.

    `said` and `done` are the conversation and the calls before the request. `became` is its own call's outcome.
    After an edit under an `Approval` or an expiry, the request `successor` may have taken this one's place.
    Until then, `again` says how the caller can have an expired one asked again.
    """

    asked: Request
    run: Listed
    version: str
    is_on_page: bool = False
    may_read_run: bool = False
    said: Sequence[Said] = ()
    done: Sequence[Entry] = ()
    became: Sequence[Entry] = ()
    successor: str | None = None
    again: Literal["resume", "message"] | None = None

    def is_selectable(self, caller: Caller) -> bool:
        """Whether the caller may approve or reject it along with others."""
        is_plain = self.asked.kind == "approval" and {"approve", "reject"} <= set(allowed_decisions(self.asked))
        return is_plain and self.asked.state == "open" and caller.why_not_decide(self.asked) is None


async def cards_of(service: Service, caller: Caller, found: list[Request], shown: Shown | None = None) -> list[Card]:
    shown = shown or Shown()
    if rest := list(set(shown.seen) - {each.id for each in found}):
        found = found + await service.requests(caller, rest, "inbox")
    runs = await service.read(lambda tx: listings.some_runs(tx, [each.run_id for each in found]))
    cards = [Card(each, run, _version(caller, each, run)) for each in found if (run := runs.get(each.run_id))]
    await service.record_reads(caller, "run", {card.run.id: card.run.user for card in cards})

    async def filled(card: Card) -> Card:
        try:
            return replace(card, is_on_page=True) if card.version in shown.has else await _fill(service, caller, card)
        except NotFound:  # It was erased meanwhile.
            return card

    return await asyncio.gather(*map(filled, cards))


def _version(caller: Caller, asked: Request, run: Listed) -> str:
    """An open card changes only with its request, so that it holds still while someone reads it."""
    standing = [asked.state, asked.reason, [vote.by for vote in asked.votes], caller.why_not_decide(asked)]
    return digest(asked.id, standing, asked.state != "open" and run.updated_at.isoformat(), size=6)


async def _fill(service: Service, caller: Caller, card: Card) -> Card:
    """Whoever may read a request reads what led to it, but not the calls that were for other groups."""
    asked, run = card.asked, await service.runner.get(card.asked.run_id)
    entries = Reading(caller.view_of_event(run, each) for each in await service.runner.events(run.id)).entries
    around = await service.read(lambda tx: listings.requests_around(tx, run.id))
    hidden = {each.tool for each in around if not caller.may_read(each)}
    place = next((n for n, each in enumerate(entries) if each.kind == "request" and each.ref == asked.id), len(entries))
    before, after = entries[:place], entries[place + 1 :]
    if any(each.label == "user" for each in entries):
        said = _spoken(run, run.messages, {each.ref for each in after if each.kind == "said"})
    else:
        said = await _said_to_a_graph(service, run)
    own = [each for each in before if each.worker == asked.worker]
    if asked.worker:
        # A worker may have had other tasks before this one.
        own = own[max((n for n, each in enumerate(own) if each.kind == "task"), default=0) :]
        above = asked.worker.rpartition("/")[0] or run.workflow
        said += [Said(f"{above} to {asked.worker}", each.detail) for each in own if each.kind == "task"]
        said += [Said(asked.worker, each.detail) for each in own if each.label == "says"]
    done = [each for each in own if each.kind in ("call", "result") and each.ref != asked.key]
    same = [each for each in around if (each.run_id, each.key, each.kind) == (run.id, asked.key, asked.kind)]
    successor = next((new for old, new in pairwise(same) if old.id == asked.id), None)
    is_withheld = successor is not None and not caller.may_read(successor)
    return replace(
        card,
        may_read_run=caller.may_read_run(run, around),
        said=said[-MAX_SAID:],
        done=[each for each in done if each.name not in hidden][-2 * MAX_CALLS :],
        became=[] if is_withheld else _became(asked, after),
        successor=successor.id if successor and not is_withheld else None,
        again=_way_to_ask_again(caller, run, entries) if asked.state == "expired" and not successor else None,
    )


def _way_to_ask_again(caller: Caller, run: Run, entries: list[Entry]) -> Literal["resume", "message"] | None:
    if not caller.may_control(run, "resume" if run.status == "failed" else "cancel") or run.root:
        return None
    if run.status == "failed":
        return "resume"
    has_model = any(each.kind == "model" for each in entries) and bool(run.user and run.messages)
    return "message" if run.status == "completed" and has_model else None


def _spoken(run: Run, messages: "Sequence[BaseMessage]", later: set[str | None]) -> list[Said]:
    said = []
    for message in messages:
        if message.id in later:
            break
        if message.type in ("human", "ai") and message.text.strip() and not is_note(message):
            said.append(Said(run.workflow if message.type == "ai" else None, message.text.strip()))
    return said


async def _said_to_a_graph(service: Service, run: Run) -> list[Said]:
    """A graph of the user's own has no events for its messages. They are in the state that its last run left."""
    *earlier, _ = await service.read(lambda tx: listings.turns(tx, run.id, 2, and_later=False))
    messages = (await service.runner.get(earlier[0].id)).messages if earlier else []
    return [*_spoken(run, messages, set()), Said(None, input_of(run))]


def input_of(run: Run) -> Any:
    """What a graph of the user's own was given: the words of its last message or its task, or else all of it."""
    match run.input:
        case {"messages": [*_, {"content": str() | list() as content}]}:
            return text_of(content)
        case {"task": str(task), **rest} if not rest:
            return task
    return run.title if run.input is None else run.input


def _became(asked: Request, after: list[Entry]) -> list[Entry]:
    """The latest that is known of the request's call."""
    calls = [each for each in after if each.kind in ("call", "result") and each.name == asked.tool]
    key: str | None = asked.key
    if asked.about != "call":  # A graph's own approval is not tied to the call that follows it.
        args = asked.args if asked.value is None else asked.value
        key = next((each.ref for each in calls if each.args == args and asked.state != "rejected"), None)
    return [each for each in calls if each.ref == key][-1:]
