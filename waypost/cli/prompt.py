"""Showing a request in full, and deciding it at the terminal."""

import asyncio
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from rich.cells import cell_len
from rich.text import Text

from waypost.approvals import USER
from waypost.cli import text, values
from waypost.cli.output import STYLES, Screen
from waypost.errors import AlreadyDecided, Expired, Forbidden, InvalidInput
from waypost.records import Request
from waypost.storage.requests import DECISIONS

if TYPE_CHECKING:
    from waypost.runs.runner import AsyncRunner

_TITLES = {
    "approval": "Approval",
    "question": "Question",
    "stuck": "Stuck",
    "unknown_outcome": "Unknown outcome",
}
# A bare Enter decides nothing.
_CHOICES = {
    "approval": ("approve", "edit", "reject"),
    "question": ("answer", "decline"),
    "stuck": ("continue", "guide", "end"),
    "unknown_outcome": ("happened", "retry", "abandon"),
}


def is_interactive(screen: Screen) -> bool:
    return bool(sys.stdin and sys.stdin.isatty() and screen.file.isatty())


def describe(screen: Screen, request: Request, *, with_run: bool = False, spaced: bool = True) -> None:
    """All that a person needs in order to decide. Nothing is cut."""
    style = STYLES[request.kind]
    title = _TITLES[request.kind] + (f": {text.word(request.tool)}" if request.tool else "")
    about = [
        f"request {request.id}",
        *([f"run {request.run_id} of {text.word(request.workflow)}"] if with_run else []),
        *([f"worker {text.word(request.worker)}"] if request.worker else []),
        *([f"user {text.word(request.user)}"] if request.user else []),
        *([f"expires {text.when(request.expires_at)}"] if request.expires_at else []),
    ]
    if spaced:
        screen.say()
    screen.hang(Text("  "), Text.assemble((title, f"bold {style}"), (f"  ({', '.join(about)})", "dim")))
    screen.hang(Text("  "), Text(_quoted(text.prose(request.reason.strip()))))
    if request.about != "limit" and request.args not in (request.reason, {"question": request.reason}):
        _show_values(screen, request.args)
    if request.open_seats:
        seats = ", ".join("its own user" if seat == USER else text.word(seat) for seat in request.open_seats)
        voters = f"Approved by {', '.join(text.word(vote.by) for vote in request.votes)}. " if request.votes else ""
        screen.hang(Text("  "), Text(f"{voters}It waits for: {seats}."))


def _quoted(said: str) -> str:
    """Several lines get a margin, so that none can pass for an argument."""
    return "\n".join(f"│ {each}" for each in said.split("\n")) if "\n" in said else said


def _show_values(screen: Screen, args: Any) -> None:
    if not isinstance(args, Mapping):
        args = {} if args is None else {"value": args}
    width = min(max((cell_len(text.word(name)) for name in args), default=0), 24)
    for name, value in args.items():
        if isinstance(value, str) and "\n" in value:
            shown = _quoted(text.exact(value))
        else:
            shown = text.literal(value, 2 if len(text.literal(value)) > 60 else None)
        head = Text(f"    {text.word(name)}{' ' * (width - cell_len(text.word(name)))} = ", "dim")
        if head.cell_len > screen.width // 2:
            screen.say(head)
            head = Text(" " * 8)
        screen.hang(head, Text(shown, "bold"))


async def decide(
    runner: "AsyncRunner",
    request: Request,
    by: str | None,
    screen: Screen,
    *,
    groups: Sequence[str] = (),
    spaced: bool = True,
) -> bool:
    """Ask until the person has decided or left the request, and say whether they decided."""
    describe(screen, request, spaced=spaced)
    choices = [each for each in _CHOICES[request.kind] if allows(request, each)]
    while True:
        try:
            choice = await _choose(screen, [*choices, "later"])
            if choice == "later":
                return False
            if await _carry_out(runner, request, choice, screen, by=by, groups=groups, wait=False):
                return True
        except EOFError:
            screen.say()
            return False
        except (InvalidInput, Forbidden) as error:
            screen.say("  ", (text.line(str(error)), "red"))
        except (AlreadyDecided, Expired) as error:
            screen.say("  ", (text.line(str(error)), "yellow"))
            await runner.pending(limit=1)  # This stores an expiry, which lets the run go on.
            return True


async def _carry_out(runner: "AsyncRunner", request: Request, choice: str, screen: Screen, **who: Any) -> bool:
    match choice:
        case "approve" | "continue":
            await runner.approve(request.id, **who)
        case "edit":
            if (args := await _edit(screen, request)) is None:
                return False
            await runner.approve(request.id, args=None if args == request.args else args, **who)
        case "reject" | "decline" | "end":
            reason = await ask(screen, "Reason (optional):")
            await runner.reject(request.id, reason=reason or None, **who)
        case "answer" | "guide":
            if not (said := await ask(screen, "Your answer:" if choice == "answer" else "Your guidance:")):
                return False
            await runner.answer(request.id, values.answer_for(request, said), **who)
        case "happened":
            said = await ask(screen, "Its result (optional):")
            result = values.json_or_text(said) if said else None
            await runner.resolve(request.id, choice, result=result, **who)
        case _:
            if choice == "retry" and not await confirm(screen, "If it did happen, it will happen twice. Retry?"):
                return False
            await runner.resolve(request.id, choice, **who)
    return True


def allows(request: Request, choice: str) -> bool:
    """Whether a request can be decided in this way. A graph's middleware or an `Approval` may rule some out."""
    allowed = (request.schema or {}).get(DECISIONS, _CHOICES[request.kind])
    return choice in allowed and (choice != "edit" or bool(request.schema and editable(request)))


def editable(request: Request) -> list[str]:
    names = values.argument_names(request)
    return [name for name in names if request.approval is None or name in request.approval.editable]


async def _edit(screen: Screen, request: Request) -> dict[str, Any] | None:
    args = dict(request.args or {})
    for name in editable(request):
        now = text.line(text.literal(args[name]), 60) if name in args else "not given"
        if said := await ask(screen, f"{text.word(name)} [{now}]:"):
            args = values.with_argument(request, args, name, said)
    _show_values(screen, args)
    return args if await confirm(screen, "Approve with these arguments?") else None


async def _choose(screen: Screen, choices: list[str]) -> str:
    # An outcome is typed in full, so that the "a" of "approve" cannot abandon a payment out of habit.
    in_full = "abandon" in choices
    menu = ", ".join(each if in_full else f"[{each[0]}]{each[1:]}" for each in choices)
    while True:
        _drop_typed_ahead()
        said = (await ask(screen, f"{menu}?")).lower()
        said = {"y": "approve", "yes": "approve", "n": "reject", "no": "reject"}.get(said, said)
        for choice in choices:
            if said == choice or (said == choice[0] and not in_full):
                return choice


async def confirm(screen: Screen, question: str) -> bool:
    return (await ask(screen, f"{question} [y/N]")).lower() in ("y", "yes")


async def ask(screen: Screen, question: str) -> str:
    """A line from the terminal. The event loop goes on meanwhile, so a late result is still stored."""
    screen.print(Text(f"  {question} ", "bold"), end="", soft_wrap=True)
    typed: Future[bytes] = Future()
    typed.set_running_or_notify_cancel()

    def read() -> None:
        try:
            typed.set_result(os.read(sys.stdin.fileno(), 65_536))
        except OSError:  # The terminal is gone.
            typed.set_result(b"")

    # Not an executor's thread: Python would wait for that one at its exit.
    threading.Thread(target=read, daemon=True).start()
    if not (data := await asyncio.wrap_future(typed)):
        raise EOFError
    try:
        return data.decode().strip()
    except UnicodeDecodeError:
        raise InvalidInput("That is not UTF-8 text. Type it again, or set your terminal to UTF-8.") from None


def _drop_typed_ahead() -> None:
    """A key that was pressed twice must not decide a request that nobody has seen."""
    with suppress(ImportError):
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)
