"""Commands for looking after a deployment: feedback, versions, prune, erase-user, restored and stand-in."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from waypost.cli.common import By, Json, RunId, Setup, Yes, choose, confirm
from waypost.cli.lazy import output, scores, text, values
from waypost.errors import InvalidInput

if TYPE_CHECKING:
    from waypost.graphs.versions import Versions
    from waypost.runs.runner import AsyncRunner

Age = Annotated[str, typer.Option("--older-than", metavar="AGE", help="Such as 12h, 30d or 8w.")]


def feedback(
    setup: Setup,
    run_id: RunId,
    score: Annotated[float, typer.Argument(help="Such as 1 for good and 0 for bad.")],
    comment: Annotated[str | None, typer.Option(help="Why.")] = None,
    by: By = None,
) -> None:
    """Rate a run."""
    setup.on_database(lambda runner: runner.feedback(run_id, score, comment=comment, by=by))
    output.write(f"Run {run_id} is rated {score:g}.")


def versions(
    setup: Setup,
    words: Annotated[
        list[str] | None, typer.Argument(metavar="[rollback] [AGENT]", help="By default, every agent.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Compare versions and see which can be removed, or roll an agent's back.

    `rollback` stops the canary, or without one makes the version before the live one live.
    """
    match words or []:
        case ["rollback", *named] if len(named) < 2:
            return _roll_back(setup, next(iter(named), None), as_json)
        case [_, _, *_]:
            raise InvalidInput("That is not understood. Use `versions [AGENT]` or `versions rollback AGENT`.")
    name = words[0] if words else None
    parts = setup.code().workflows if setup.named_app else []
    files: dict[str, Versions] = {
        each.name: file for each in parts if (file := getattr(each, "versions", None)) and name in (None, each.name)
    }

    async def read(runner: "AsyncRunner") -> list[scores.Score]:
        return await scores.with_pins(runner, await scores.by_version(runner, name), parts, name)

    rows = scores.with_roles(setup.listing(read), files)
    if as_json:
        return output.write_json(rows)
    role = "ROLE" if any(row["role"] for row in rows) else ""
    head = ("NAME", "VERSION", "RUNS", "COMPLETED", "TURNS", "COST", "FEEDBACK", role)
    return output.write_table(head, map(_cells, rows), f"There are no runs{f' of {name}' if name else ''} to compare.")


def _roll_back(setup: Setup, name: str | None, as_json: bool) -> None:
    agent = choose(setup.code().workflows, name)
    if (file := getattr(agent, "versions", None)) is None:
        raise InvalidInput(f"{agent.name} has no file of versions. Give it one with versions=PATH.")
    done = file.roll_back()
    output.write_json({"workflow": agent.name, "done": done}) if as_json else output.write(text.line(done))


def _cells(row: dict[str, Any]) -> list[str]:
    forms = {"completion": "{:.0%}", "turns": "{:.1f}"}
    means = ["-" if row[key] is None else form.format(row[key]) for key, form in forms.items()]
    cost = f"${row['cost']:.4f}" if row["cost"] else "-"  # Zero means that no price is known, not that it is free.
    rating = f"{row['feedback']:.2f} ({row['rated']})" if row["rated"] else "-"
    return [row["workflow"], row["version"] or "-", str(row["runs"]), *means, cost, rating, row["role"] or ""]


def prune(setup: Setup, older_than: Age, as_json: Json = False) -> None:
    """Delete old ended runs.

    A thread with a newer or unfinished run stays whole, and so does one with an unsettled write.
    """
    seconds = values.age(older_than)
    count = setup.on_database(lambda r: r.prune(seconds))
    output.write(text.literal({"deleted": count}) if as_json else f"Deleted {text.count(count, 'run')}.")


def erase_user(
    setup: Setup, user: Annotated[str, typer.Argument(help="The user's id.")], yes: Yes = False, as_json: Json = False
) -> None:
    """Cancel and erase all of a user's runs and memories."""
    confirm(f"Erase all runs and memories of {text.word(user)}, for good?", yes)
    count = setup.on_database(lambda r: r.erase_user(user))
    said = f"Erased {text.count(count, 'run')} and all memories of {text.word(user)}."
    output.write(text.literal({"erased": count}) if as_json else said)


def restored(
    setup: Setup,
    nothing_lost: Annotated[
        bool, typer.Option("--nothing-lost", help="Take it back: a failover or a move lost no commit.")
    ] = False,
) -> None:
    """Say that the database was restored from a backup, before any worker starts on it.

    Its runs may have made writes that it no longer records, so each next write is verified or asked about.
    """
    count = setup.on_database(lambda runner: runner.restored(nothing_lost=nothing_lost))
    outcome = "are no longer in doubt" if nothing_lost else "will be verified, or asked about, before they are made"
    output.write(f"Unfinished runs: {count}. Their next writes {outcome}.")


def stand_in(setup: Setup, name: Annotated[str, typer.Argument(help="A user's id, or a thread's name.")]) -> None:
    """Print what logs and traces show in place of a personal name."""
    from waypost.telemetry.pseudonyms import pseudonym

    async def look_up(runner: "AsyncRunner") -> str:
        return pseudonym(runner.services.settings.telemetry, name)

    output.write(text.word(setup.on_database(look_up)))
