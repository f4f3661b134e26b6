"""`waypost demo`."""

from typing import Annotated

import typer

from waypost.cli.common import By, NoInput, set_up_logging
from waypost.errors import InvalidInput


def register(app: typer.Typer) -> None:
    app.command()(demo)


def demo(
    model: Annotated[
        str | None, typer.Option(help="Such as openai:gpt-4.1. Default: WAYPOST_MODEL, or else a script.")
    ] = None,
    keep: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Keep the demo's databases in this new folder.")
    ] = None,
    by: By = None,
    no_input: NoInput = False,
) -> None:
    """Watch a refund survive a crash, and get paid once."""
    import asyncio
    import signal
    from contextlib import nullcontext
    from pathlib import Path
    from tempfile import TemporaryDirectory

    from waypost.cli.story import Story
    from waypost.settings import load_settings

    settings = load_settings(model=model)
    set_up_logging(settings)
    if keep:
        if any((Path(keep) / name).exists() for name in ("shop.db", "waypost.db")):
            raise InvalidInput(f"{keep} has a database already. Give --keep a new folder.")
        Path(keep).mkdir(parents=True, exist_ok=True)
    with nullcontext(keep) if keep else TemporaryDirectory(prefix="waypost-demo-") as folder:
        story = Story(Path(folder), settings.model, by, may_ask=not no_input, is_kept=bool(keep))
        # Being terminated, like Ctrl-C, must still remove the folder and end the child.
        before = signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
        try:
            code = asyncio.run(story.tell())
        finally:
            signal.signal(signal.SIGTERM, before)
    raise typer.Exit(code)
