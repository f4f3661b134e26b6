"""The command line. Its modules import heavy things only inside a command, so that `--help` is instant."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec

import typer

from waypost.cli.common import App, Db
from waypost.errors import WaypostError

_MODULES: tuple[str, ...] = ("evaluate", "serve", "worker", "doctor")
"""Each has `register(app)`."""


def build() -> typer.Typer:
    cli = typer.Typer(
        rich_markup_mode=None, pretty_exceptions_enable=False, add_completion=False, no_args_is_help=True
    )

    @cli.callback()
    def root(app: App = None, db: Db = None) -> None:
        """Run LangGraph agents that pay, send or delete: never twice, never unapproved."""

    for name in _MODULES:
        if find_spec(f"waypost.cli.{name}"):
            import_module(f"waypost.cli.{name}").register(cli)
    return cli


def main(args: Sequence[str] | None = None) -> None:
    try:
        build()(args, prog_name="waypost")
    except WaypostError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
