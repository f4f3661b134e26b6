"""Branching a run. The fork gets a copy of the record up to a turn, runs through it, and goes on live."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from waypost import payloads
from waypost.engine.services import Services
from waypost.errors import InvalidInput
from waypost.graphs.agent import Agent
from waypost.graphs.definition import Definition
from waypost.plain import loads, plain, shorten
from waypost.runs import starting
from waypost.runs.registry import Registry
from waypost.storage import copies, replies, rewinds
from waypost.storage.branches import START_VALUE, Start
from waypost.storage.database import Row, Tx
from waypost.storage.runs import RunTx, app_of, find_run, working_values
from waypost.storage.states import Codec


def refuse_own_nodes(definition: Definition, verb: str, allowed: bool) -> None:
    if not allowed and (own := next((part for part in definition.parts() if part.has_own_nodes), None)):
        raise InvalidInput(
            f"{own.name} has nodes of your own, and {verb} would run their code again, with any effects that "
            "bypass Waypost's tools. If that is safe, pass allow_nodes=True (--allow-nodes)."
        )


async def fork(
    services: Services,
    registry: Registry,
    run_id: str,
    at: int,
    input: Any,
    model: Any,
    allow_nodes: bool,
    by: str | None,
) -> str:
    """Create the fork, queued, and return its id."""

    def look(tx: Tx) -> tuple[Row, Definition, dict[str, bytes], list[int]]:
        row = find_run(tx, run_id)
        return row, registry.base_of(row), working_values(tx, run_id), replies.turns(tx, run_id)

    parent, base, values, turns = await services.store.db.read(look)
    settings = loads(values.get("version"))
    if parent["undoes"] or parent["root"]:
        raise InvalidInput(f"Run {run_id} is part of run {parent['undoes'] or parent['root']}. Fork that one.")
    refuse_own_nodes(base, "a fork", allow_nodes)
    if type(at) is not int or not 0 <= at <= len(turns):
        raise InvalidInput(f"Run {run_id} has {len(turns)} turns, so a fork can keep 0 to {len(turns)}, not {at!r}.")
    says = input if at else None
    if says is not None and not (isinstance(base, Agent) and isinstance(says, str) and says.strip()):
        raise InvalidInput(
            "Only an agent takes an input after its first turn, as text. Fork at 0 to replace the input."
        )
    if says is not None and at == len(turns) and parent["status"] == "completed":
        raise InvalidInput(f"Run {run_id} ends with turn {at}. Keep fewer turns, or start a new run on its thread.")
    if isinstance(model, str):
        settings = (settings or {}) | {"model": model}
    definition = base.at(settings)
    if model is not None and not (isinstance(model, str) and isinstance(base, Agent)):
        definition = definition.with_model(model)
    if says is not None:
        definition.accept(says)
    given = input if input is not None and not at else definition.codec.decode(values["input"])
    start, configurable = Start.of(values.get(START_VALUE)), loads(values.get("configurable"))
    new = starting.prepare_like(
        services, definition, given, parent, configurable=configurable, start=start, by=by, pin=False
    )
    earlier = loads(parent["fork"]) or {"ancestors": {}, "says": {}}
    origin: dict[str, Any] = {
        "ancestors": earlier["ancestors"] | {parent["id"]: parent["thread_id"]},
        "says": {turn: text for turn, text in earlier["says"].items() if int(turn) <= at}
        | ({str(at): plain(says)} if says else {}),
    }
    is_object = model is not None and not isinstance(model, str)
    if is_object:
        origin["has_own_model"] = True
    columns = new.columns | {
        "dates_from": rewinds.dates_from(parent),
        "parent": parent["id"],
        "format": parent["format"],
        "position": parent["position"],
        "fork": json.dumps(origin),
    }
    new = replace(new, version=parent["version"], settings=settings, columns=columns)
    cut = 0 if not at else turns[at] if at < len(turns) else parent["events"] + 1

    def fill(run: RunTx) -> None:
        run.set(events=cut)  # The copied rows keep their numbers, and so their order among the new ones.
        starting.begin(run, new)
        run.set(fork=columns["fork"])  # It has left its parent's thread, with that thread's branches.
        run.emit(payloads.Forked(parent=parent["id"], at=at, model=model if isinstance(model, str) else None, by=by))
        copies.fork(run, find_run(run.tx, run_id), cut)

    if is_object:
        registry.models[new.id] = model
    await services.store.change(lambda tx: starting.insert(tx, new), fill, "fork")
    return new.id


async def copy_thread(services: Services, run_id: str, thread: str, by: str, values: Mapping[str, bytes]) -> None:
    """Begin the user's empty `thread` with the state after this run. That takes a run, which ends at once."""
    parent = await services.store.db.read(lambda tx: find_run(tx, run_id))
    new = starting.NewRun(
        workflow=parent["workflow"],
        user=parent["user_id"],
        thread=thread,
        roles=[],
        context={},
        title=shorten(f"Copy: {parent['title']}", 200),
        input=Codec().encode({"copy": run_id}),
        version=parent["version"],
        settings=None,
        id=starting.new_id(),
        by=by,
        values=values,
        start=Start("update"),
        columns={"app": app_of(parent), "parent": run_id},  # This keeps `prune` from deleting the parent.
    )

    def fill(run: RunTx) -> None:
        starting.fill(run, new)
        copies.thread(run, find_run(run.tx, run_id))
        run.move(payloads.Completed())

    await services.store.change(lambda tx: starting.insert(tx, new), fill, "fork")
