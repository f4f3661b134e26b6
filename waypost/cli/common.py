"""What commands share: their options, and a runner with the user's code."""

import getpass
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from waypost.errors import InvalidInput

if TYPE_CHECKING:
    from waypost.cli.apps import Code
    from waypost.graphs.definition import Definition
    from waypost.runs.runner import AsyncRunner

T = TypeVar("T")


def _or_from_before(ctx: typer.Context, param: typer.CallbackParam, value: str | None) -> str | None:
    """The option may also stand before the command's name."""
    if value is None and ctx.parent is not None:
        return ctx.find_root().params.get(param.opts[0].lstrip("-"))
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
        help="Your code. Default: WAYPOST_APP, or `app` in waypost.toml.",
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
    typer.Option("--by", metavar="NAME", callback=_or_os_user, help="Who decides. Default: your login name."),
]
RunId = Annotated[str, typer.Argument(metavar="RUN", help="A run's id, as `waypost runs` lists it.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")]


def load_code(app: str | None) -> "Code":
    """Import the user's code: `app`, or else what WAYPOST_APP or the settings file names."""
    from waypost.cli.apps import load
    from waypost.settings import load_settings

    if not (named := app or load_settings().app):
        raise InvalidInput(
            "This command needs your code. Give --app FILE.py or --app MODULE, "
            "or set WAYPOST_APP, or `app` in waypost.toml."
        )
    return load(named)


def load_workflows(app: str | None) -> "list[Definition]":
    """The agents, teams and workflows of the user's code."""
    return load_code(app).workflows


def open_runner(
    app: str | None, db: str | None, *, need_code: bool, log_level: str = "error"
) -> "AsyncRunner":
    """A runner that the caller closes, with logging set up. The user's code is imported only if needed."""
    from waypost.runs.runner import AsyncRunner
    from waypost.settings import load_settings
    from waypost.telemetry.logs import configure_logging

    # The code comes first, since it may set variables, as `load_dotenv()` does.
    code = load_code(app) if need_code else None
    settings = load_settings(db=db, app=app)
    configure_logging(settings.telemetry, log_level)
    if code is None:
        return AsyncRunner(settings=settings)
    return AsyncRunner(
        *code.workflows, deps=code.deps, embeddings=code.embeddings, reranker=code.reranker, settings=settings
    )


def has_app(app: str | None) -> bool:
    """Whether the user has named their code, here or in the settings."""
    from waypost.settings import load_settings

    return bool(app or load_settings().app)


def with_runner(runner: "AsyncRunner", work: "Callable[[AsyncRunner], Awaitable[T]]") -> T:
    """Do async work with a runner, then close it."""
    import asyncio

    async def closing() -> T:
        async with runner:
            return await work(runner)

    return asyncio.run(closing())
