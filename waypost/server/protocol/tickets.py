"""When a resume may leave out the id of its interrupt, as chat UIs and most code written for LangGraph do.

Such a resume, sent twice, would also decide the pause that follows. So it needs a ticket, which it uses up.
A caller gets one by starting the run, for its first pause, or by being shown the pause. Repeats come in two ways:

- A program sends a request again at any later time, but does not read the thread first. So the reply to its earlier
  resume is enough only for an answer that it has not given before.
- A page never sends a request again, but `useStream` holds a second click back until the first one's reply has ended,
  and may read the thread in between. Only time tells that click from one that a person made on seeing the new pause.
"""

import time
from collections.abc import Sequence

from waypost.plain import digest, plain
from waypost.records import Request
from waypost.server.protocol.bodies import NewRun
from waypost.server.protocol.client import Client
from waypost.server.protocol.pauses import pauses_of
from waypost.storage import threads
from waypost.storage.database import Tx
from waypost.storage.threads import Thread

READING_SECONDS = 2.0
"""How long a page must have shown a pause. A click that was held back comes after one round trip."""
UNREAD = "Read the thread's state, and resume again."
TOO_SOON = f"It came as soon as a double click would. Wait {READING_SECONDS:g} seconds, and decide again."


def began(tx: Tx, client: Client, thread: Thread, run_id: str) -> None:
    threads.change_ticket(tx, thread, client.caller.name, lambda held: held | {"run": run_id})


async def was_read(client: Client, thread: Thread, pending: Sequence[Request]) -> None:
    """Only the first reading counts, or a page that polls would never have had time.

    A page's reading is kept apart, since it must give nothing to a program that has the same token.
    """
    shown, kind = _ids(pending), "drawn" if "origin" in client.header_names else "read"
    if shown and thread.tickets.get(client.caller.name, {}).get(kind) != shown:
        await stamp(client, thread, shown=shown, **{kind: shown})


async def was_sent(client: Client, name: str, pending: Sequence[Request]) -> None:
    """A run's reply has ended with these requests, and its client is still there."""
    if pending and (thread := await client.find(name)):
        await stamp(client, thread, shown=_ids(pending))


async def stamp(client: Client, thread: Thread, **more: list[str]) -> None:
    """Begin the caller's reading time anew."""

    def write(tx: Tx) -> None:
        threads.change_ticket(tx, thread, client.caller.name, lambda held: held | more | {"at": tx.now})

    await client.service.db.write(write, "ticket")


def why_ambiguous(tx: Tx, client: Client, thread: Thread, body: NewRun, pending: Sequence[Request]) -> str | None:
    """None if a resume without an id can only be meant for what is `pending`. Otherwise, what its sender can do."""
    assert thread.run_id
    if not threads.has_decided(tx, thread.id):
        return None
    ticket = (threads.find(tx, thread.id) or thread).tickets.get(client.caller.name, {})
    if ticket.get("run") == thread.run_id and not threads.has_settled(tx, thread.run_id):
        return None
    if not (pending and set(_ids(pending)) <= set(ticket.get("shown", ()))):
        return UNREAD
    # A page's proxy may drop `Origin`.
    if "origin" in client.header_names or ("sec-fetch-mode" in client.header_names and body.is_from_use_stream):
        arrived_at = tx.now - (time.monotonic() - client.arrived)
        return None if arrived_at - ticket["at"] >= READING_SECONDS else TOO_SOON
    if ticket.get("read") == ticket["shown"]:
        return None
    is_new_answer = pending[0].kind == "question" and _digest(body) not in ticket.get("sent", ())
    return None if is_new_answer else UNREAD


def use_up(tx: Tx, client: Client, thread: Thread, body: NewRun) -> None:
    threads.change_ticket(
        tx, thread, client.caller.name, lambda held: {"sent": sorted({*held.get("sent", ()), _digest(body)})}
    )


def _digest(body: NewRun) -> str:
    return digest(plain(body.command and body.command.resume), size=8)


def _ids(pending: Sequence[Request]) -> list[str]:
    return [pause.id for pause in pauses_of(pending)]
