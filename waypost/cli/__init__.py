"""The command line. Its modules import heavy things only inside a command, so that `--help` is instant."""

import io
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated

import typer

from waypost.cli import (
    deciding,
    demo,
    doctor,
    evaluate,
    looking,
    memory,
    running,
    serve,
    timing,
    undoing,
    upkeep,
    worker,
)
from waypost.cli.common import App, Commands, Db, Exit
from waypost.errors import InvalidInput, WaypostError


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"waypost {version('waypost')}")
        raise typer.Exit


Version = Annotated[
    bool, typer.Option("--version", is_eager=True, callback=_print_version, help="Show the version and exit.")
]


def build() -> typer.Typer:
    cli = Commands(
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        add_completion=False,
        no_args_is_help=True,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )

    @cli.callback()
    def root(app: App = None, db: Db = None, version: Version = False) -> None:
        """Run LangGraph agents that pay, send or delete: never twice, never unapproved.

        To see what that means, try `waypost demo`.
        """

    cli.command()(demo.demo)
    cli.add(running.run, running.resume, running.recover, running.pause, running.cancel, running.fork)
    cli.add(deciding.inbox, deciding.approve, deciding.reject, deciding.answer, deciding.resolve)
    cli.add(timing.send, timing.schedule, timing.schedules, timing.unschedule, undoing.undo)
    cli.add(looking.runs, looking.show, looking.audit, looking.replay, looking.graph)
    cli.add(upkeep.feedback, context_settings={"ignore_unknown_options": True})  # A score may be -1.
    cli.add(upkeep.versions, upkeep.prune, upkeep.erase_user, upkeep.restored, upkeep.stand_in)
    cli.add(evaluate.evaluate, name="eval")
    cli.add(evaluate.case, serve.serve, worker.worker, doctor.doctor)

    memories = cli.add_group("memory", "Add, search, export and erase users' memories.")
    memories.add(memory.list_, name="list")
    memories.add(memory.add, memory.search, memory.history, memory.export)
    memories.add(memory.delete, memory.forget, memory.prune, memory.rebuild)

    tokens = cli.add_group("token", "Manage the server's tokens.")
    tokens.add(serve.create_token, name="create")
    tokens.add(serve.list_tokens, name="list")
    tokens.add(serve.revoke_token, name="revoke")
    return cli


def main(args: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _check_text(sys.argv[1:] if args is None else args)
        build()(args, prog_name="waypost")
    except (WaypostError, OSError) as error:
        _report(error)
        sys.exit(Exit.BAD_INPUT)


def _check_text(args: Sequence[str]) -> None:
    """Python lets through bytes that are not text, and they would be stored as question marks."""
    try:
        "".join(args).encode()
    except UnicodeEncodeError:
        raise InvalidInput("An argument is not UTF-8 text. Set your terminal to UTF-8.") from None


def _report(error: WaypostError | OSError) -> None:
    from waypost.cli import output, text

    said = str(error)
    if not isinstance(error, WaypostError):
        where = f"Cannot use {error.filename}" if error.filename else "Cannot read or write"
        said = f"{where}: {error.strerror or error}. Check the path, its permissions and the free space."
        try:
            sys.stdout.flush()
        except OSError:
            output.discard(sys.stdout)
    with suppress(OSError):
        print(f"Error: {text.line(said)}", file=sys.stderr)
