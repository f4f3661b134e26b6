"""The steps that are model calls. A prompt is stored as what it adds to the one before."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from waypost import payloads
from waypost.plain import dumps
from waypost.records import ModelCall, Usage, moment
from waypost.storage import blobs, steps
from waypost.storage.database import Row, Tx
from waypost.storage.runs import RunTx
from waypost.storage.steps import Entry, Identity


@dataclass(frozen=True)
class Exchange:
    """A model call as references to blobs. Its prompt is that of the call `base`, followed by `added`."""

    purpose: str
    model: str
    setup: str
    base: str | None
    added: Sequence[str]
    message: str
    parsed: Any
    usage: Usage
    seconds: float


@dataclass(frozen=True)
class Recorded:
    """A reply as it is stored: the reference and the bytes of its message, and what was parsed from it."""

    ref: str
    data: bytes
    parsed: Any


def event_of(usage: Usage, purpose: str, model: str, seconds: float, key: str | None = None) -> payloads.Model:
    return payloads.Model(
        key=key,
        purpose=purpose,
        model=model,
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cost=usage.cost,
        seconds=seconds,
    )


def record(run: RunTx, step: Identity, call: Exchange) -> None:
    usage = call.usage
    earlier = steps.find(run.tx, run.id, step.key)
    run.emit(event_of(usage, call.purpose, call.model, call.seconds, step.key), step.worker)
    if earlier and earlier.state == "done":  # A node that timed out, and its retry, both asked.
        return
    columns: dict[str, Any] = {
        "input": dumps([call.purpose, call.setup, call.base, call.added]),
        "output": dumps([call.model, call.message, call.parsed, usage.values()]),
        "seq": run["events"],
        "seconds": call.seconds,
    }
    if earlier is None:
        steps.enter(run, step, "done", started_at=run.tx.now - call.seconds, **columns)
    elif earlier.is_open:
        steps.update(run, earlier, state="done", settled_seq=run["events"], **columns)
    else:
        steps.follow(run, earlier, "done", settled_seq=run["events"], **columns)


def reply_of(tx: Tx, entry: Entry) -> Recorded:
    _, ref, parsed, _ = entry.result
    return Recorded(ref, blobs.read(tx, entry.thread_id, [ref])[ref], parsed)


def answered(tx: Tx, run_id: str) -> list[Entry]:
    sql = f"{steps.SELECT} WHERE run_id = :id AND kind = 'model' AND state = 'done' ORDER BY seq"
    return [steps.as_entry(row) for row in tx.all(sql, id=run_id)]


def turns(tx: Tx, run_id: str) -> list[int]:
    """The event number of each of the run's own turns."""
    return [each.seq for each in answered(tx, run_id) if each.worker is None and is_turn(each.args[0])]


def is_turn(purpose: str) -> bool:
    return purpose in ("turn", "call", "direct")


def rebuild(tx: Tx, run: Row, key: str | None = None) -> list[ModelCall]:
    """A run's model calls in order, or just the one with `key`."""
    made = {entry.key: entry for entry in answered(tx, run["id"])}
    asked = {each: entry.args for each, entry in made.items()}

    def prompt_of(link: str | None) -> list[str]:
        parts = []
        while link is not None:
            _, _, link, added = asked[link]
            parts.append(added)
        return [ref for part in reversed(parts) for ref in part]

    prompts = {each: prompt_of(each) for each in made if key in (None, each)}
    wanted = {ref for each, refs in prompts.items() for ref in (*refs, made[each].result[1], asked[each][1])}
    found = blobs.read(tx, run["thread_id"], wanted)
    prompts = {each: blobs.unfold(refs, found) for each, refs in prompts.items()}
    said = {ref for each, refs in prompts.items() for ref in (*refs, made[each].result[1])}
    messages = {ref: blobs.decode_message(found[ref]) for ref in said}
    calls = []
    for each, refs in prompts.items():
        entry, (purpose, setup, _, _) = made[each], asked[each]
        (model, reply, _, usage), given = entry.result, blobs.unpack(found[setup])
        calls.append(
            ModelCall(
                key=each,
                worker=entry.worker,
                purpose=purpose,
                model=model,
                params=given["params"],
                messages=[messages[ref] for ref in refs],
                tools=given["tools"],
                reply=messages[reply],
                usage=Usage(*usage),
                started_at=moment(entry.started_at),
                seconds=entry.seconds or 0.0,
            )
        )
    return calls
