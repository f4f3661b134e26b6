"""`waypost doctor`: check the settings and each dependency, and say what to fix."""

import typer

from waypost.cli.common import Json, Setup
from waypost.cli.lazy import output, text

_STYLES = {"ok": "green", "warn": "yellow", "fail": "bold red"}


def doctor(setup: Setup, as_json: Json = False) -> None:
    """Check the settings, your code and each service. It calls no model. The status is 1 if a check fails."""
    import asyncio

    from waypost.cli.checks import Finding, examine

    async def report() -> list[Finding]:
        found, screen = [], output.stdout()
        async for each in examine(setup.app, setup.db):
            found.append(each)
            if not as_json:
                screen.say((f"{each.state:<6}", _STYLES[each.state]), f"{each.part:<10}", text.line(each.says))
        return found

    found = asyncio.run(report())
    if as_json:
        output.write_json(found)
    raise typer.Exit(any(each.state == "fail" for each in found))
