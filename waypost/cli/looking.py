"""Commands that look at runs and code: runs, show, audit, replay and graph."""

import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from waypost.cli.common import Exit, Json, RunId, Setup, choose, code_of, with_runner
from waypost.cli.lazy import attending, listing, output, prompt, text
from waypost.cli.running import AllowNodes
from waypost.errors import InvalidInput, NotFound

if TYPE_CHECKING:
    from waypost.runs.replay import Replay
    from waypost.runs.runner import AsyncRunner

User = Annotated[str | None, typer.Option(help="Only this user's runs.")]
Name = Annotated[str | None, typer.Option("--workflow", help="Only this workflow's runs.")]


def runs(
    setup: Setup,
    status: Annotated[str | None, typer.Option(help="Only those waiting, failed, completed, and so on.")] = None,
    user: User = None,
    thread: Annotated[str | None, typer.Option(help="Only this thread's runs.")] = None,
    workflow: Name = None,
    root: Annotated[str | None, typer.Option(metavar="RUN", help="List the items of this run's map.")] = None,
    limit: Annotated[int, typer.Option(min=0, max=2**30, help="How many. 0 lists all.")] = 50,
    before: Annotated[str | None, typer.Option(metavar="RUN", help="Only those older than this run.")] = None,
    as_json: Json = False,
) -> None:
    """List runs, newest first."""
    most = limit + 1 if limit else None
    found = setup.listing(
        lambda r: r.runs(status, user, thread, workflow=workflow, root=root, limit=most, before=before)
    )
    listing.write_runs(found[: limit or None], as_json, "There are no such runs.")
    if len(found) == most:
        output.note(f"There are older runs. Add --before {found[-2].id}, or --limit 0 for all.")


def show(
    setup: Setup,
    run_id: RunId,
    call: Annotated[int | None, typer.Option(metavar="N", help="Rebuild the timeline's model call #N exactly.")] = None,
    result: Annotated[bool, typer.Option("--output", help="Print only the run's output.")] = False,
    full: Annotated[bool, typer.Option("--full", help="Do not shorten long values.")] = False,
    as_json: Json = False,
) -> None:
    """Show a run's timeline, its team's tree, and its requests."""
    from waypost.drawing.timeline import Reading

    async def work(runner: "AsyncRunner") -> None:
        run, screen = await runner.get(run_id), output.stdout()
        if result:
            run.result()
            return output.write_json(run.output) if as_json else attending.write_result(run)
        events = await runner.events(run.id)
        if call is not None:
            keys = [entry.ref for entry in Reading(events).entries if entry.kind == "model" and entry.ref]
            if not 1 <= call <= len(keys):
                raise NotFound(
                    f"Run {run.id} has no model call {call}: it made {len(keys)}. "
                    f"`{setup.command(f'show {run.id}')}` numbers them."
                )
            (made,) = await runner.model_calls(run.id, keys[call - 1])
            return output.write_json(made) if as_json else listing.model_call(screen, call, made)
        calls, trace = await runner.tool_calls(run.id), await runner.trace_url(run.id)
        if as_json:
            more = {"trace_url": trace, "requests": await runner.requests(run.id), "calls": calls}
            return output.write_json(output.run_data(run, with_output=True) | more | {"events": events})
        listing.summary(screen, run, trace)
        listing.tree(screen, run, calls)
        listing.timeline(screen, events, full)
        for request in run.pending:
            prompt.describe(screen, request)
            attending.suggest(screen, request, setup)
        return None

    setup.on_database(work)


def audit(
    setup: Setup,
    run_ids: Annotated[list[str] | None, typer.Argument(metavar="[RUN]...", help="By default, all runs.")] = None,
    user: User = None,
    workflow: Name = None,
    form: Annotated[Literal["jsonl", "csv"], typer.Option("--format", help="CSV is for spreadsheets.")] = "jsonl",
    as_json: Json = False,
) -> None:
    """Export who asked, what was proposed, who decided, what ran."""
    from waypost.runs import audit as trail

    if as_json and form == "csv":
        raise InvalidInput("There is both --json and --format csv. Give one.")
    if run_ids and (user or workflow):
        raise InvalidInput("There are both runs and filters. Give one or the other.")

    def shown(value: Any) -> Any:
        return text.prose(value) if isinstance(value, str) else None if value is None else text.literal(value)

    async def work(runner: "AsyncRunner") -> None:
        found = [await runner.get(each) for each in run_ids or ()]
        whole = []
        if form == "csv":  # Without the mark, Excel misreads all but ASCII.
            output.write(("" if sys.stdout.isatty() else "\ufeff") + trail.as_csv([]), end="")
        for run in found or reversed(await runner.runs(user=user)):
            rows = await trail.audit_of(runner, run, workflow)
            if form == "csv":
                safe = ({name: shown(value) for name, value in row.items()} for row in rows)
                output.write(trail.as_csv(safe).partition("\n")[2], end="")
            elif as_json:
                whole += rows
            else:
                for row in rows:
                    output.write_json(row, None)
        if as_json:
            output.write_json(whole)

    setup.on_database(work)


def replay(setup: Setup, run_id: RunId, allow_nodes: AllowNodes = False, as_json: Json = False) -> None:
    """Run today's code against a run's record, with no effects.

    No model is called. The exit code is 1 if there is a difference.
    """

    async def work(runner: "AsyncRunner") -> "Replay":
        await code_of(runner, run_id)
        return await runner.replay(run_id, allow_nodes=allow_nodes)

    with redirect_stdout(sys.stderr):
        found = with_runner(setup.runner(need_code=True, create=False), work)
    if as_json:
        output.write_json(vars(found) | {"ok": found.ok})
    else:
        output.write(text.prose(str(found)))
    raise typer.Exit(Exit.OK if found.ok else Exit.FAILED)


def graph(
    setup: Setup, name: Annotated[str | None, typer.Argument(help="The workflow, if there are several.")] = None
) -> None:
    """Print a workflow's graph as Mermaid."""
    output.write(text.prose(choose(setup.code().workflows, name).mermaid().rstrip()))
