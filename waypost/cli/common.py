"""What commands share: their options, and a runner with the user's code."""

import getpass
import inspect
import os
import shlex
import sys
import threading
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from waypost.cli.lazy import apps, output
from waypost.errors import InvalidInput, NotFound

if TYPE_CHECKING:
    from waypost.cli.apps import Code
    from waypost.graphs.definition import Definition
    from waypost.runs.runner import AsyncRunner
    from waypost.settings import Settings

T = TypeVar("T")
LINGER_SECONDS = 3


class Exit(IntEnum):
    """Exit codes. A command that stays with a run gives the run's status as one."""

    OK = 0
    FAILED = 1
    BAD_INPUT = 2
    WAITING = 3
    UNFINISHED = 4
    INTERRUPTED = 130
    TERMINATED = 143


def _or_from_before(ctx: typer.Context, param: typer.CallbackParam, value: str | None) -> str | None:
    """Let the option also come before the command's name, as in `waypost --db FILE runs`."""
    while value is None and ctx.parent is not None:
        ctx = ctx.parent  # type: ignore[assignment]
        value = ctx.params.get(param.opts[0].lstrip("-"))
    return value


def _or_os_user(value: str | None) -> str | None:
    try:
        return getpass.getuser() if value is None else value
    except (KeyError, OSError):  # A container's user may have no name.
        return None


App = Annotated[
    str | None,
    typer.Option(
        "--app",
        metavar="FILE|MODULE",
        callback=_or_from_before,
        help="Your code. Default: WAYPOST_APP, `app` in waypost.toml, or a langgraph.json.",
    ),
]
Db = Annotated[
    str | None,
    typer.Option(
        "--db",
        metavar="PATH|URL",
        callback=_or_from_before,
        help="The database. Default: WAYPOST_DB, or .waypost/waypost.db in the project.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]
By = Annotated[
    str | None,
    typer.Option("--by", metavar="NAME", callback=_or_os_user, help="Who acts. Default: your login name."),
]
RunId = Annotated[str, typer.Argument(metavar="RUN", help="A run's id, as `waypost runs` lists it.")]
NoInput = Annotated[bool, typer.Option("--no-input", help="Never prompt: stop when a person is needed.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")]


@dataclass(frozen=True)
class Setup:
    """The options that name the user's code and database, and what they lead to."""

    app: App = None
    db: Db = None

    @property
    def named_app(self) -> str | None:
        return apps.named(self.app)

    def code(self) -> "Code":
        """Import the user's code."""
        if not (named := self.named_app):
            raise InvalidInput(
                "This command needs your code. Give --app FILE.py or --app MODULE, "
                "or set WAYPOST_APP, or `app` in waypost.toml, or change to the folder of a langgraph.json."
            )
        return apps.load(named)

    def settings(self) -> "Settings":
        from waypost.settings import load_settings

        return load_settings(db=self.db, app=self.named_app)

    def runner(self, *, need_code: bool, create: bool = True, log_level: str | None = None) -> "AsyncRunner":
        """A runner that the caller closes, with logging set up. The user's code is imported only if needed.

        Without a `log_level`, warnings are logged, but not a run's events, which commands show in their own way.
        """
        from waypost.runs.runner import AsyncRunner

        # The code comes first, since it may set variables, as `load_dotenv()` does.
        code = self.code() if need_code else None
        settings = self.settings()
        if not create and _is_absent(settings.db):
            raise NotFound(f"There is no database at {settings.db}. Check --db, or change to your project's folder.")
        set_up_logging(settings, log_level)
        if code is None:
            return AsyncRunner(settings=settings)
        return AsyncRunner(
            *code.workflows, deps=code.deps, embeddings=code.embeddings, reranker=code.reranker, settings=settings
        )

    def on_database(self, work: "Callable[[AsyncRunner], Awaitable[T]]") -> T:
        """Do work that needs an existing database, and not the user's code."""
        return with_runner(self.runner(need_code=False, create=False), work)

    def listing(self, read: "Callable[[AsyncRunner], Awaitable[list[T]]]") -> list[T]:
        """A list from the database. Where there is none yet, the list is empty and no database is made."""
        if _is_absent(address := self.settings().db):
            output.note(f"There is no database at {address} yet.")
            return []
        return self.on_database(read)

    def command(self, words: str) -> str:
        """A command to suggest, with these options. A URL is left out, since it may hold a password."""
        options = {"--app": self.app, "--db": "URL" if self.db and "://" in self.db else self.db}
        return " ".join(["waypost", words, *(f"{name} {shlex.quote(v)}" for name, v in options.items() if v)])


@dataclass(frozen=True)
class FollowOptions(Setup):
    """The options of a command that follows a run until it stops, such as `run` or `approve`."""

    by: By = None
    groups: Annotated[
        list[str] | None,
        typer.Option("--group", metavar="NAME", help="A group in whose name you decide. May be repeated."),
    ] = None
    no_wait: Annotated[bool, typer.Option("--no-wait", help="Store this, and leave the run to others.")] = False
    no_input: NoInput = False
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")] = False
    as_json: Json = False


class Commands(typer.Typer):
    """A command whose first parameter is a `Setup` or a `FollowOptions` takes each of its fields as an option."""

    def add(self, *commands: Callable[..., None], **options: Any) -> None:
        for command in commands:
            self.command(**options)(_with_shared_options(command))

    def add_group(self, name: str, help: str) -> "Commands":
        group = Commands(rich_markup_mode=None, no_args_is_help=True)

        @group.callback(help=help)
        def before_the_command(app: App = None, db: Db = None) -> None:
            """It only declares these options, which `_or_from_before` reads."""

        self.add_typer(group, name=name)
        return group


def _with_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    first, *own = inspect.signature(command).parameters.values()
    shared = inspect.signature(first.annotation).parameters

    @wraps(command)
    def with_options(**given: Any) -> None:
        command(first.annotation(**{option: given.pop(option) for option in shared}), **given)

    with_options.__signature__ = inspect.Signature([*own, *shared.values()])  # type: ignore[attr-defined]
    return with_options


def choose(workflows: "Iterable[Definition]", name: str | None) -> "Definition":
    """The workflow with this name, or with none the only one."""
    known = {each.name: each for each in workflows}
    if name is None and len(known) > 1:
        raise InvalidInput(f"Your code has several workflows. Name one of: {', '.join(known)}.")
    if name is not None and name not in known:
        raise NotFound(
            f"Your code has no workflow {name[:100]!r}. It has: {', '.join(known)}. Check the name and --app."
        )
    return next(iter(known.values())) if name is None else known[name]


async def code_of(runner: "AsyncRunner", run_id: str) -> "Definition":
    """The workflow in the user's code that a run needs. For an item of a `map`, that is its outermost parent's."""
    run = await runner.get(run_id)
    return await code_of(runner, run.root) if run.root else choose(runner.workflows.values(), run.workflow)


def set_up_logging(settings: "Settings", level: str | None = None) -> None:
    from waypost.telemetry.logs import STREAMS, configure_logging

    configure_logging(settings.telemetry, level or "warning")
    for stream in STREAMS:
        stream.setLevel("NOTSET" if level or settings.telemetry.log_level else "ERROR")


def _is_absent(db: str) -> bool:
    return "://" not in db and not Path(db).expanduser().exists()


def with_runner(runner: "AsyncRunner", work: "Callable[[AsyncRunner], Awaitable[T]]") -> T:
    """Do async work with a runner, then close it."""
    import asyncio

    async def closing() -> T:
        async with runner:
            return await work(runner)

    return asyncio.run(closing())


def until_stopped(runner: "AsyncRunner", serve: "Callable[[AsyncRunner], Awaitable[None]]") -> None:
    """Serve until a signal, close the runner, and exit even if a graph's blocking node is still running.

    Its run has been handed over by then, but asyncio would wait for its thread without end.
    """
    deadline = threading.Timer(LINGER_SECONDS, os._exit, [0])

    async def work(runner: "AsyncRunner") -> None:
        for each in runner.workflows.values():
            each.check_tool_names(runner.services)  # So that a typo is said at the start, not by the first run.
        await serve(runner)
        await runner.close()
        deadline.start()

    try:
        with_runner(runner, work)
    finally:
        deadline.cancel()


def confirm(question: str, yes: bool) -> None:
    """At a terminal, ask before what cannot be undone."""
    if not yes and sys.stdin.isatty():
        typer.confirm(question, abort=True, err=True)
