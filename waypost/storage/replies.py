"""The record of model calls. A prompt is stored as what it adds to the one before."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from waypost.plain import dumps, loads
from waypost.records import ModelCall, Usage, moment
from waypost.storage import blobs
from waypost.storage.database import Row, Tx
from waypost.storage.runs import RunTx


@dataclass(frozen=True)
class Exchange:
    """A model call as references to blobs. Its prompt is that of the call `base`, followed by `added`."""

    key: str
    worker: str | None
    purpose: str
    model: str
    setup: str
    base: str | None
    added: Sequence[str]
    digest: str
    message: str
    parsed: Any
    usage: Usage
    seconds: float


def record(run: RunTx, call: Exchange) -> None:
    usage = call.usage
    seq = run.emit(
        "model",
        call.worker,
        key=call.key,
        purpose=call.purpose,
        model=call.model,
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cost=usage.cost,
        seconds=call.seconds,
    )
    run.tx.run(
        "INSERT INTO replies (run_id, key, worker, purpose, model, setup, prompt, digest, message, parsed, usage, "
        "seq, started_at, seconds) VALUES (:run_id, :key, :worker, :purpose, :model, :setup, :prompt, :digest, "
        ":message, :parsed, :usage, :seq, :started_at, :seconds) ON CONFLICT DO NOTHING",
        **(vars(call) | {"parsed": dumps(call.parsed), "usage": dumps(usage.values())}),
        run_id=run.id,
        prompt=dumps([call.base, call.added]),
        seq=seq,
        started_at=run.tx.now - call.seconds,
    )


def find(tx: Tx, run_id: str, thread_id: str, key: str) -> Row | None:
    """A recorded call, with the bytes of its reply as `data`."""
    return tx.one(
        "SELECT replies.*, blobs.data FROM replies JOIN blobs ON blobs.thread_id = :thread "
        "AND blobs.ref = replies.message WHERE run_id = :run_id AND key = :key",
        run_id=run_id,
        thread=thread_id,
        key=key,
    )


def rebuild(tx: Tx, run: Row, key: str | None = None) -> list[ModelCall]:
    """A run's model calls in order, or just the one with `key`."""
    rows = {row["key"]: row for row in tx.all("SELECT * FROM replies WHERE run_id = :id ORDER BY seq", id=run["id"])}

    def prompt_of(link: str | None) -> list[str]:
        parts = []
        while link is not None:
            link, added = loads(rows[link]["prompt"])
            parts.append(added)
        return [ref for part in reversed(parts) for ref in part]

    prompts = {each: prompt_of(each) for each in rows if key in (None, each)}
    said = {ref for each, refs in prompts.items() for ref in (*refs, rows[each]["message"])}
    found = blobs.read(tx, run["thread_id"], said | {rows[each]["setup"] for each in prompts})
    messages = {ref: blobs.decode_message(found[ref]) for ref in said}
    calls = []
    for each, refs in prompts.items():
        row = rows[each]
        setup = blobs.unpack(found[row["setup"]])
        calls.append(
            ModelCall(
                key=each,
                worker=row["worker"],
                purpose=row["purpose"],
                model=row["model"],
                params=setup["params"],
                messages=[messages[ref] for ref in refs],
                tools=setup["tools"],
                reply=messages[row["message"]],
                usage=Usage(*loads(row["usage"])),
                started_at=moment(row["started_at"]),
                seconds=row["seconds"],
            )
        )
    return calls
