"""Commands that start and steer runs: run, resume, recover, pause, cancel and fork."""

import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from waypost.cli.common import By, Exit, FollowOptions, Json, RunId, Setup, choose, code_of, with_runner
from waypost.cli.lazy import attending, listing, output, text, values
from waypost.errors import Busy, InvalidInput

if TYPE_CHECKING:
    from waypost.graphs.definition import Definition
    from waypost.records import Run
    from waypost.runs.runner import AsyncRunner

Form = Literal["auto", "text", "json"]
As = Annotated[
    Form,
    typer.Option("--as", help="How to read the input. auto: JSON if it is a workflow's and starts with {."),
]
Context = Annotated[str | None, typer.Option(metavar="JSON", help="Data for instructions and tools.")]
Roles = Annotated[list[str] | None, typer.Option(metavar="NAME", help="A role of the user. May be repeated.")]
AllowNodes = Annotated[
    bool, typer.Option("--allow-nodes", help="Run your own nodes again, with any effects that bypass tools.")
]


def run(
    options: FollowOptions,
    ctx: typer.Context,
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME] INPUT",
            help="The workflow, if there are several. Then text, a state as JSON, or - for standard input.",
        ),
    ] = None,
    file: Annotated[str | None, typer.Option("--file", "-f", metavar="PATH", help="Read the input here.")] = None,
    form: As = "auto",
    user: Annotated[str | None, typer.Option(help="Whose run this is.")] = None,
    thread: Annotated[str | None, typer.Option(help="Carry on this conversation.")] = None,
    key: Annotated[str | None, typer.Option(help="The same key gives the same run, not a new one.")] = None,
    context: Context = None,
    role: Roles = None,
    version: Annotated[str | None, typer.Option(help="One of the agent's or the workflow's versions.")] = None,
    at: Annotated[
        str | None, typer.Option(metavar="TIME", help="Start later: at 2030-01-31T09:00+08:00, or after 2h.")
    ] = None,
    if_busy: Annotated[
        Literal["reject", "queue", "interrupt"], typer.Option(help="What to do if the thread has an unfinished run.")
    ] = "reject",
) -> None:
    """Start a run, and stay with it until it stops.

    Exit codes: 0 completed, 1 failed, 2 bad input, 3 waiting for a person, 4 paused or asleep, 130 Ctrl-C.
    """
    given, start = values.json_object(context, "--context"), values.moment(at, "--at")
    # --by defaults to the login name, but unless it was typed, a run with --user counts as that user's own request.
    is_named = getattr(ctx.get_parameter_source("by"), "name", "") == "COMMANDLINE"
    runner = options.runner(need_code=True)

    async def begin(runner: "AsyncRunner") -> "Run":
        name, said = _split(words or [], file, runner)
        if (said := values.text_or_file(said, file, runner.settings.max_input_bytes)) is None:
            raise InvalidInput("There is no input. Give text in quotes, --file PATH, or - for standard input.")
        definition = choose(runner.workflows.values(), name)
        if options.no_wait and runner.queue is None:
            runner.queue = _NoQueue()
        return await runner.start(
            definition.name,
            input_for(definition, said, form),
            user=user,
            thread=thread,
            key=key,
            context=given,
            roles=role or (),
            version=version,
            at=start,
            if_busy=if_busy,
            by=options.by if is_named or user is None else None,
        )

    attending.attend(runner, begin, options)


def resume(options: FollowOptions, run_id: RunId) -> None:
    """Go on with a paused, failed or crashed run."""

    async def known(runner: "AsyncRunner") -> str:
        if not options.no_wait:
            await code_of(runner, run_id)
        return (await runner.get(run_id)).id

    async def begin(runner: "AsyncRunner") -> "Run":
        try:
            return await runner.resume(run_id, by=options.by, wait=False)
        except Busy:
            # An owner on another host may be dead all the same. Waiting finds out, when its lease ends.
            return await runner.resume(run_id, by=options.by, wait=not options.no_wait)

    runner = options.runner(need_code=not options.no_wait, create=False)
    attending.attend(runner, begin, options, known=known)


def recover(setup: Setup, as_json: Json = False) -> None:
    """Resume every run that has no live owner."""

    async def work(runner: "AsyncRunner") -> "tuple[list[Run], int]":
        return await runner.recover(), len(await runner.due())

    with redirect_stdout(sys.stderr):
        runs, stranded = with_runner(setup.runner(need_code=True), work)
    listing.write_runs(runs, as_json, "No run was recovered.")
    if stranded:
        output.note(f"{text.count(stranded, 'run')} could not go on with this code. See the warnings above.")
    codes = {attending.exit_code(each) for each in runs} | ({Exit.UNFINISHED} if stranded else set())
    raise typer.Exit(min(codes - {Exit.OK}, default=Exit.OK))


def pause(setup: Setup, run_id: RunId, by: By = None, as_json: Json = False) -> None:
    """Stop a run before its next call."""
    found = setup.on_database(lambda r: r.pause(run_id, by=by))
    if as_json:
        return output.write_json(output.run_data(found))
    state = "will pause before its next call" if found.status == "running" else f"is {found.status}"
    return output.write(f"Run {found.id} {state}. To go on: {setup.command(f'resume {found.id}')}")


def cancel(setup: Setup, run_id: RunId, by: By = None, as_json: Json = False) -> None:
    """End a run for good. What it has done stays done."""
    found = setup.on_database(lambda r: r.cancel(run_id, by=by))
    if as_json:
        return output.write_json(output.run_data(found))
    return output.write(f"Run {found.id} is cancelled.")


def fork(
    options: FollowOptions,
    run_id: RunId,
    at: Annotated[int, typer.Option(metavar="TURN", help="How many turns to keep.")] = 0,
    input: Annotated[
        str | None, typer.Option(help="A new input, or after turn 0 what the user says at that point.")
    ] = None,
    form: As = "auto",
    model: Annotated[str | None, typer.Option(help="Go on with this model.")] = None,
    allow_nodes: AllowNodes = False,
) -> None:
    """Branch a run from a turn, without repeating its writes."""

    async def begin(runner: "AsyncRunner") -> "Run":
        definition = await code_of(runner, run_id)
        given = None if input is None else input_for(definition, input, form)
        return await runner.fork(
            run_id, at, input=given, model=model, allow_nodes=allow_nodes, by=options.by, wait=False
        )

    runner = options.runner(need_code=True, create=False)
    attending.attend(runner, begin, options)


class _NoQueue:
    """Keeps `start` from driving the run in this process. Servers and workers find it in the database."""

    async def put(self, run: object) -> None:
        pass


def _split(words: list[str], file: str | None, runner: "AsyncRunner") -> tuple[str | None, str | None]:
    """The workflow's name and the input, from what was typed. Either may be missing."""
    match words:
        case []:
            return None, None
        case [word]:
            return (word, None) if file or word in runner.workflows else (None, word)
        case [name, said]:
            return name, said
    raise InvalidInput('There are too many arguments. Put the input in quotes: waypost run [NAME] "some text".')


def input_for(definition: "Definition", said: str, form: Form) -> Any:
    from waypost.graphs.workflow import Workflow
    from waypost.plain import from_json

    is_state = form == "auto" and isinstance(definition, Workflow) and said.lstrip().startswith("{")
    return from_json(said, "The input") if form == "json" or is_state else said
