"""`waypost undo`, which lists what it will reverse before it does."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from waypost import payloads
from waypost.cli.common import FollowOptions, RunId, Yes, code_of, confirm
from waypost.cli.lazy import attending, output, text

if TYPE_CHECKING:
    from waypost.cli.output import Screen
    from waypost.records import Reversal, Run
    from waypost.runs.runner import AsyncRunner

_ACTIONS = {"undo": "will be undone", "ask": "needs a person", "none": "already undone"}


def undo(
    options: FollowOptions,
    run_id: RunId,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would be undone.")] = False,
    yes: Yes = False,
) -> None:
    """Reverse a run's writes, newest first. An unfinished run is cancelled."""

    async def look(runner: "AsyncRunner") -> "tuple[Run, list[Reversal], str | None]":
        begun = [each.payload.run for each in await runner.events(run_id) if isinstance(each.payload, payloads.Undo)]
        return await runner.get(run_id), await runner.undo_plan(run_id), next(iter(begun), None)

    run, plan, earlier = options.on_database(look)
    if dry_run:
        output.write_json(plan) if options.as_json else _describe(output.stdout(), run, plan)
        return
    _describe(output.stderr(), run, plan)
    if earlier:
        output.note(f"Run {run.id} has an undo already, which is run {earlier}. No write is reversed twice.")
    else:
        confirm(f"Undo run {run.id}?", yes or options.no_input)

    async def known(runner: "AsyncRunner") -> str | None:
        return earlier

    async def begin(runner: "AsyncRunner") -> "Run":
        if not options.no_wait:
            await code_of(runner, run_id)
        return await runner.undo(run_id, by=options.by, wait=False)

    runner = options.runner(need_code=not options.no_wait, create=False)
    attending.attend(runner, begin, options, known=known)


def _describe(screen: "Screen", run: "Run", plan: "Sequence[Reversal]") -> None:
    rows = [
        (_ACTIONS[each.action], f"{text.call(each.call.tool, each.call.args)} {each.reason * (each.action == 'ask')}")
        for each in plan
    ]
    if rows:
        screen.table(("ACTION", "WRITE, NEWEST FIRST"), rows, clip=False)
    else:
        screen.say(f"Run {run.id} has made no write.")
    if run.status not in ("completed", "cancelled"):
        screen.say(f"Run {run.id} is {run.status}. An undo cancels it, and reverses all that it has written by then.")
