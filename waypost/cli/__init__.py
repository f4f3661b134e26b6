"""The command line. Its modules import heavy things only inside a command, so that `--help` is instant."""

import sys
from importlib import import_module

import typer

from waypost.errors import WaypostError

_MODULES: tuple[str, ...] = ()
"""Each has `register(app)`."""


def main() -> None:
    app = typer.Typer(
        rich_markup_mode=None, pretty_exceptions_enable=False, add_completion=False, no_args_is_help=True
    )
    for name in _MODULES:
        import_module(f"waypost.cli.{name}").register(app)
    try:
        app()
    except WaypostError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
