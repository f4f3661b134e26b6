"""The inbox, and the commands that decide its requests."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from waypost.cli.common import FollowOptions, Json, Setup
from waypost.cli.lazy import attending, output, prompt, values
from waypost.errors import Forbidden, InvalidInput

if TYPE_CHECKING:
    from waypost.records import Request, Run
    from waypost.runs.runner import AsyncRunner

RequestId = Annotated[str, typer.Argument(metavar="ID", help="A request's id, as `waypost inbox` lists it.")]


def inbox(
    setup: Setup,
    user: Annotated[str | None, typer.Option(help="Only this user's.")] = None,
    by: Annotated[str | None, typer.Option(metavar="NAME", help="Only those that this person can decide.")] = None,
    groups: Annotated[
        list[str] | None,
        typer.Option("--group", metavar="NAME", help="Only those that this group can decide. May be repeated."),
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Only so many, oldest first.")] = None,
    as_json: Json = False,
) -> None:
    """List the requests that wait for a person."""
    is_for_one = by is not None or bool(groups)
    found = setup.listing(lambda runner: runner.pending(user, limit=None if is_for_one else limit))
    if is_for_one:
        found = [request for request in found if request.may_decide(by or "", groups or ())][:limit]
    if as_json:
        return output.write_json(found)
    if not found:
        return output.note("The inbox is empty.")
    screen = output.stdout()
    for request in found:
        prompt.describe(screen, request, with_run=True)
        attending.suggest(screen, request, setup, by, groups or ())
    return screen.say()


def approve(
    options: FollowOptions,
    request_id: RequestId,
    args: Annotated[str | None, typer.Option(metavar="JSON", help="Use these arguments in place of all.")] = None,
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="Change one argument. May be repeated."),
    ] = None,
) -> None:
    """Approve a call, a plan or an answer, or let a stuck run go on. With several seats, this is one vote."""
    given = values.json_object(args, "--args")

    def edits(request: "Request") -> dict[str, Any]:
        edited = given
        for change in changes or ():
            name, sign, value = change.partition("=")
            if not sign:
                raise InvalidInput(f"--set {change} has no value. Write it like --set amount=10.")
            proposed = request.args if isinstance(request.args, dict) else {}
            edited = values.with_argument(request, proposed if edited is None else edited, name, value)
        return {"args": edited}

    _decide(options, request_id, "approve", edits)


def reject(
    options: FollowOptions,
    request_id: RequestId,
    reason: Annotated[str | None, typer.Option(help="Why. The model is told.")] = None,
) -> None:
    """Reject a call, decline a question, or end a stuck run."""
    _decide(options, request_id, "reject", lambda _: {"reason": reason})


def answer(
    options: FollowOptions,
    request_id: RequestId,
    value: Annotated[str, typer.Argument(help="Text. For a workflow's interrupt(), JSON is read as JSON.")],
) -> None:
    """Answer a question, or guide a stuck run."""
    _decide(options, request_id, "answer", lambda request: {"value": values.answer_for(request, value)})


def resolve(
    options: FollowOptions,
    request_id: RequestId,
    outcome: Annotated[
        Literal["happened", "retry", "abandon"],
        typer.Argument(help="It happened; make it again; or tell the model that it may have happened."),
    ],
    result: Annotated[str | None, typer.Option(help="What it returned, if it happened: JSON or text.")] = None,
) -> None:
    """Settle a write whose outcome is unknown."""
    value = None if result is None else values.json_or_text(result)
    _decide(options, request_id, "resolve", lambda _: {"outcome": outcome, "result": value})


def _decide(
    options: FollowOptions, request_id: str, verb: str, arguments: "Callable[[Request], dict[str, Any]]"
) -> None:
    """Store a decision by the runner's method `verb`. If the user's code is named, the run then goes on here."""

    async def known(runner: "AsyncRunner") -> str:
        return (await runner.request(request_id)).run_id

    async def begin(runner: "AsyncRunner") -> "Run":
        request, groups = await runner.request(request_id), options.groups or ()
        decide: Callable[..., Awaitable[Run]] = getattr(runner, verb)
        try:
            return await decide(request_id, by=options.by, groups=groups, wait=False, **arguments(request))
        except Forbidden as error:
            if request.may_decide(options.by or "", groups):
                raise
            advice = "Give the person with --by NAME, and each of their groups with --group NAME."
            raise Forbidden(f"{error} {advice}") from error

    # The code also checks that a decision fits, which a rejection always does.
    need_code = bool(options.named_app) and not (verb == "reject" and options.no_wait)
    attending.attend(options.runner(need_code=need_code, create=False), begin, options, known=known)
