"""`map` as a step: it makes a run of each input, and waits until all have ended or failed."""

import asyncio
from collections.abc import Awaitable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from waypost.engine import fingerprints
from waypost.engine.scope import Scope, node_scope
from waypost.engine.tasks import Step
from waypost.errors import InvalidInput
from waypost.plain import dumps
from waypost.records import UNFINISHED, Run
from waypost.storage import items, requests, steps, waits
from waypost.storage.runs import RunTx
from waypost.storage.steps import Entry

MAX_ITEMS = 100_000
ITEMS_PER_COMMIT = 200


def run_items(definition: Any, inputs: Iterable[Any], concurrency: int) -> Awaitable[list[Run]]:
    scope, task = node_scope(f"{definition.name}.map")
    if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable):
        raise InvalidInput(f"{definition.name}.map takes a list of inputs, not a {type(inputs).__name__}.")
    if type(concurrency) is not int or concurrency < 1:
        raise InvalidInput(f"{definition.name}.map has concurrency={concurrency!r}. Give a whole number, 1 or more.")
    if len(given := list(islice(inputs, MAX_ITEMS + 1))) > MAX_ITEMS:
        raise InvalidInput(f"{definition.name}.map takes up to {MAX_ITEMS:,} inputs. Split them over several runs.")
    step = scope.reach("map", definition.name, fingerprints.of_value(given))
    step.definition = definition
    return task.run(step, _runs(scope.inside(step), step, definition, given, concurrency))


async def _runs(scope: Scope, step: Step, definition: Any, inputs: list[Any], concurrency: int) -> list[Run]:
    attempt, entry = scope.attempt, step.recorded
    attempt.services.of_runs.keep(attempt.run_id, step.key, definition)
    if entry is None or entry.is_open:
        if attempt.replayed:
            raise attempt.replayed.missing(step.key, f"a map over {definition.name}")
        await scope.before_write(step.key, f"{definition.name}.map")
        await _create(scope, step, definition, inputs, concurrency)
        while isinstance(seen := await attempt.commit(partial(_look, scope=scope, step=step), "items"), str):
            await (scope.wait([seen]) if seen else scope.within_limits(turns=False))
        entry = seen
    ended = entry.result
    runs = await attempt.services.items.get_all([id for id, _, _ in ended])
    if not (attempt.replayed or definition.learns or any(status == "failed" for _, status, _ in ended)):
        attempt.services.of_runs.pop((attempt.run_id, step.key), None)
    # A failed item may have been resumed since, and the node must see what it saw before.
    return [replace(run, status=status, error=error) for run, (_, status, error) in zip(runs, ended, strict=True)]


async def _create(scope: Scope, step: Step, definition: Any, inputs: list[Any], concurrency: int) -> None:
    """Create the items' runs. None is made unless every input is valid, and none begins before all are made."""
    attempt = scope.attempt
    made = len(await attempt.read(lambda tx: items.of(tx, attempt.run_id, step.key))) if step.recorded else 0
    prepare = partial(attempt.services.items.prepare_items, definition, attempt.row, step.key, scope.needs_price)
    creators = await asyncio.to_thread(prepare, list(enumerate(inputs))[made:])
    # A map that `is_own` has an agent or a workflow that only its node can give, so no process may go by the name.
    is_own = not await asyncio.to_thread(attempt.services.items.finds_by_name, attempt.app, definition)

    def create(run: RunTx, start: int) -> None:
        steps.flag(run, [each.key for each in scope.steps], "is_owed", True)
        steps.begin(run, step.id, input=dumps({"concurrency": concurrency, "is_own": is_own}), is_owed=1)
        for creator in creators[start : start + ITEMS_PER_COMMIT]:
            creator(run)

    for start in (
        range(0, len(creators), ITEMS_PER_COMMIT) if step.recorded else range(0, len(creators) or 1, ITEMS_PER_COMMIT)
    ):
        await attempt.commit(partial(create, start=start), "items")


def _look(run: RunTx, scope: Scope, step: Step) -> Entry | str:
    """The map's step if it has ended, or else the id of the wait for its items; "" at the run's cost limit."""
    if not items.has_any(run.tx, run.id, UNFINISHED, step.key):
        ended = [[row["id"], row["status"], row["error"]] for row in items.of(run.tx, run.id, step.key)]
        entry = steps.get(run, step.key)
        return steps.settle(run, entry, "done", ended) if entry.is_open else entry
    run.set(cost_ceiling=(ceiling := scope.attempt.meter.cost_ceiling))
    if ceiling is not None and items.total_usage(run).cost >= ceiling:
        return ""
    wait = waits.wait(step.key, "items", f"It waits for the items that {step.id.name} works on.", scope.worker, None)
    if (armed := requests.ask(run, wait)).state != "armed":
        requests.spend(run, armed)
        armed = requests.ask(run, wait)
    items.fill(run, step.key, has_money=True)
    return armed.id
