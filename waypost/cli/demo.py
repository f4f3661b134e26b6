"""`waypost demo`."""

import signal
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from waypost.cli.common import By, Exit, NoInput, set_up_logging
from waypost.errors import InvalidInput

if TYPE_CHECKING:
    from waypost.cli.story import Story


def demo(
    model: Annotated[
        str | None, typer.Option(help="Such as openai:gpt-6.1-sol. Default: WAYPOST_MODEL, or else a script.")
    ] = None,
    keep: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Keep the demo's databases in this new folder.")
    ] = None,
    by: By = None,
    no_input: NoInput = False,
) -> None:
    """Watch a refund survive a crash, and get paid once."""
    import asyncio
    from tempfile import TemporaryDirectory

    from waypost.cli.story import Story
    from waypost.settings import load_settings

    settings = load_settings(model=model)
    set_up_logging(settings)
    if keep:
        if any((Path(keep) / name).exists() for name in ("shop.db", "waypost.db", "LangGraph", "Waypost")):
            raise InvalidInput(f"{keep} has a database already. Give --keep a new folder.")
        Path(keep).mkdir(parents=True, exist_ok=True)
    with nullcontext(keep) if keep else TemporaryDirectory(prefix="waypost-demo-") as folder:
        story = Story(Path(folder), settings.model, by, may_ask=not no_input, is_kept=bool(keep))
        code = asyncio.run(_unless_terminated(story))
    raise typer.Exit(code)


async def _unless_terminated(story: "Story") -> int:
    """Being terminated, like Ctrl-C, must still remove the folder and end the child."""
    import asyncio

    telling = asyncio.create_task(story.tell())
    terminated = asyncio.Event()

    def stop() -> None:
        if not terminated.is_set():
            terminated.set()
            telling.cancel()

    with suppress(NotImplementedError):  # On Windows.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop)
    try:
        return await telling
    except asyncio.CancelledError:
        if terminated.is_set():
            return Exit.TERMINATED
        raise
