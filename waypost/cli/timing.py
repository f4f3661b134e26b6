"""Commands for signals and schedules: send, schedule, schedules and unschedule."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from waypost.cli.common import By, Json, Setup, choose, with_runner
from waypost.cli.lazy import output, text, values
from waypost.cli.running import As, Context, Form, Roles, input_for
from waypost.errors import InvalidInput

if TYPE_CHECKING:
    from waypost.records import Schedule
    from waypost.runs.runner import AsyncRunner

Name = Annotated[str, typer.Argument(metavar="NAME", help="The schedule's name.")]
File = Annotated[str | None, typer.Option("--file", "-f", metavar="PATH", help="Read the value or input here.")]


def send(
    setup: Setup,
    topic: Annotated[str, typer.Argument(metavar="TOPIC", help="The topic that a run gives to receive().")],
    value: Annotated[str | None, typer.Argument(metavar="VALUE", help="JSON, text, or - for standard input.")] = None,
    file: File = None,
    form: Annotated[
        Form, typer.Option("--as", help='How to read it. auto: JSON if true, false, or it starts with {, [ or ".')
    ] = "auto",
    user: Annotated[str | None, typer.Option(help="The user whose run receives it.")] = None,
    key: Annotated[str | None, typer.Option(help="The same key gives one signal, however often it is sent.")] = None,
    by: By = None,
) -> None:
    """Store a signal for a run that waits for it, now or later."""
    from waypost.plain import from_json, searchable, text_or_boolean
    from waypost.runs.runner import MAX_SIGNAL_BYTES
    from waypost.storage import waits

    if (said := values.text_or_file(value, file, MAX_SIGNAL_BYTES)) is None:
        raise InvalidInput("There is no value. Give JSON or text in quotes, --file PATH, or - for standard input.")
    is_json = form == "json" or (form == "auto" and said.lstrip().startswith(("{", "[", '"')))
    signal = from_json(said, "The value") if is_json else said if form == "text" else text_or_boolean(said)

    async def store(runner: "AsyncRunner") -> list[str]:
        waiting = await runner.services.store.db.read(lambda tx: waits.receivers(tx, searchable(topic)))
        await runner.send(topic, signal, user=user, key=key, by=by)
        return waiting

    def whose(name: str | None) -> str:
        return f"a run of {text.word(name)}" if name else "a run that has no user"

    waiting = setup.on_database(store)
    if (user or "") in waiting:
        then = f"A server or worker wakes that, or: {setup.command('recover')}"
    else:
        then = "No such run waits on this topic now, so the next one that does will take it."
        if waiting:
            how = f"with --user {text.word(waiting[0])}" if waiting[0] else "without --user"
            then += f" To reach {whose(waiting[0])}, which does wait on it, send it {how}."
    output.note(f"It is stored for {whose(user)}. {then}")


def schedule(
    setup: Setup,
    name: Name,
    cron: Annotated[str, typer.Argument(metavar="CRON", help='A cron line in quotes, such as "30 2 * * MON-FRI".')],
    input: Annotated[
        str | None, typer.Argument(metavar="[INPUT]", help="Text, a state as JSON, or - for standard input.")
    ] = None,
    workflow: Annotated[str | None, typer.Option(help="The workflow, if there are several.")] = None,
    timezone: Annotated[str, typer.Option(metavar="ZONE", help="The cron line's zone, as in Asia/Shanghai.")] = "UTC",
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Start no run after this time.")] = None,
    file: File = None,
    form: As = "auto",
    user: Annotated[str | None, typer.Option(help="Whose runs these are.")] = None,
    thread: Annotated[str | None, typer.Option(help="Put every run on this thread, one after another.")] = None,
    context: Context = None,
    role: Roles = None,
    by: By = None,
    as_json: Json = False,
) -> None:
    """Start a run at each tick of a cron line. The same name replaces a schedule."""
    given, end = values.json_object(context, "--context"), values.moment(until, "--until")

    async def work(runner: "AsyncRunner") -> "Schedule":
        definition = choose(runner.workflows.values(), workflow)
        said = values.text_or_file(input, file, runner.settings.max_input_bytes)
        return await runner.schedule(
            name,
            definition.name,
            cron,
            input=None if said is None else input_for(definition, said, form),
            timezone=timezone,
            until=end,
            user=user,
            thread=thread,
            context=given,
            roles=role or (),
            by=by,
        )

    made = with_runner(setup.runner(need_code=True), work)
    if as_json:
        return output.write_json(_data(made))
    then = f"Its next tick is at {_next(made)} {made.timezone}" if made.next_at else "It has no tick before its end"
    output.write(f"Schedule {text.word(name)} is stored. {then}.")
    return output.note("Its runs start while a server or a worker has this code, or at `waypost recover`.")


def schedules(
    setup: Setup,
    user: Annotated[str | None, typer.Option(help="Only this user's schedules.")] = None,
    as_json: Json = False,
) -> None:
    """List the schedules."""
    found = setup.listing(lambda r: r.schedules(user))
    if as_json:
        return output.write_json([_data(each) for each in found])
    head = ("NAME", "WORKFLOW", "USER", "CRON", "ZONE", "NEXT", "LAST RUN")
    return output.write_table(head, map(_row, found), "There are no schedules.")


def unschedule(setup: Setup, name: Name) -> None:
    """Delete a schedule. The runs that it has started go on."""
    setup.on_database(lambda r: r.unschedule(name))
    output.write(f"Schedule {text.word(name)} is deleted.")


def _row(schedule: "Schedule") -> tuple[str, ...]:
    name, user = text.line(schedule.name, 40), text.line(schedule.user or "-", 24)
    last_run = f"not started: {schedule.error}" if schedule.error else schedule.last_run or "-"
    return name, schedule.workflow, user, schedule.cron, schedule.timezone, _next(schedule), last_run


def _next(schedule: "Schedule") -> str:
    """In the schedule's own zone, so that it can be compared with the cron line."""
    from zoneinfo import ZoneInfo

    return f"{schedule.next_at.astimezone(ZoneInfo(schedule.timezone)):%Y-%m-%d %H:%M}" if schedule.next_at else "-"


def _data(schedule: "Schedule") -> dict[str, Any]:
    return vars(schedule) | {"options": {name: each for name, each in schedule.options.items() if name != "values"}}
