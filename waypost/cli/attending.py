"""Staying with a run until it stops: progress, prompts, Ctrl-C, and what to say at the end."""

import asyncio
import shlex
import signal
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import redirect_stdout, suppress
from typing import TYPE_CHECKING, Any, NoReturn

import typer
from rich.text import Text

from waypost.approvals import USER
from waypost.cli import output, prompt, text
from waypost.cli.common import Exit, FollowOptions, Setup, with_runner
from waypost.cli.output import STYLES, Screen
from waypost.cli.progress import Progress
from waypost.errors import InvalidInput, StorageError
from waypost.records import Request, Run, declared_answer

if TYPE_CHECKING:
    from waypost.runs.runner import AsyncRunner

Begin = Callable[["AsyncRunner"], Awaitable[Run]]

_EXITS = {"completed": Exit.OK, "failed": Exit.FAILED, "cancelled": Exit.FAILED, "waiting": Exit.WAITING}
_APPROVAL_COMMANDS = {
    "approve": "approve {}",
    "edit": "approve {} --set NAME=VALUE",
    "reject": "reject {} --reason TEXT",
    "respond": "answer {} TEXT",
}
_NEXT = {
    "question": ("answer {} TEXT", "reject {}"),
    "stuck": ("approve {}", "answer {} GUIDANCE", "reject {}"),
    "unknown_outcome": ("resolve {} happened --result VALUE", "resolve {} retry", "resolve {} abandon"),
}


def attend(
    runner: "AsyncRunner",
    begin: Begin,
    options: FollowOptions,
    *,
    known: Callable[["AsyncRunner"], Awaitable[str | None]] | None = None,
) -> NoReturn:
    """Call `begin`, which starts, resumes or decides a run. Follow it to its next stop, and exit with its status.

    If the run exists already, `known` gives its id, so that its earlier events are not printed again.
    """
    follower = _Follower(options)

    async def work(runner: "AsyncRunner") -> Run:
        if known and (run_id := await known(runner)):
            await follower.catch_up(runner, run_id, silently=True)
        return await follower.stay(runner, begin)

    with redirect_stdout(sys.stderr):  # What tools print is no part of the result.
        run = with_runner(runner, work)
    if options.as_json:
        output.write_json(output.run_data(run, with_output=True))
    elif run.status == "completed":
        write_result(run)
    if not (options.quiet and run.status == "completed"):
        conclude(output.stderr(), run, options, has_code=follower.has_code, shown=follower.shown)
    raise typer.Exit(follower.exit_code if follower.exit_code is not None else exit_code(run))


def exit_code(run: Run) -> int:
    return _EXITS.get(run.status, Exit.UNFINISHED)


def write_result(run: Run) -> None:
    answer = _answer(run.output)
    if isinstance(answer, str):
        output.write(text.prose(answer))
    else:
        output.write_json(answer)


def _answer(result: Any) -> Any:
    """A state that holds a conversation stands for its answer, as it does when the graph is a team's worker."""
    if not (isinstance(result, dict) and isinstance(messages := result.get("messages"), list) and messages):
        return result
    if (answer := declared_answer(result)) is not None:
        return answer
    # Imported here, because the commands that only list things start without LangChain.
    from waypost.models.text import answer_text

    return (getattr(messages[-1], "type", None) == "ai" and answer_text(messages[-1])) or result


async def follow(runner: "AsyncRunner", run: Run, progress: Progress) -> Run:
    """Show a run's progress until its next stop. It is driven here if its code is here."""
    from waypost.runs.item_progress import watching

    is_mine = runner.queue is not None and await runner.has_code_for(run.id)
    driving = runner.services.spawn(runner.drive(run.id)) if is_mine else None
    async with watching(runner.services.store.db, run.id, progress.count_items):
        with progress.live():
            async for event in runner.follow(
                run.id, after=progress.seen, tokens=progress.screen.is_terminal, here=is_mine
            ):
                progress.add(event)
    if driving:
        await driving
    return await runner.get(run.id)


def conclude(
    screen: Screen, run: Run, options: FollowOptions, *, has_code: bool = True, shown: str | None = None
) -> None:
    """Say where a run stands, and give the commands that take it further."""
    resume = options.command(f"resume {run.id}") + ("" if has_code or options.app else " --app YOUR_CODE")
    for request in run.pending:
        if request.id != shown:
            prompt.describe(screen, request)
        suggest(screen, request, options)
    if run.pending:
        screen.say()
    status = (
        f"Run {run.id} {'' if run.status in ('completed', 'failed') else 'is '}{run.status}",
        STYLES[run.status],
    )
    match run.status:
        case "completed":
            screen.say(status, (f": {text.used(run.usage)}.", "dim"))
        case "failed":
            screen.say(status, f": {text.line(run.error or '')}")
            screen.say(f"To try again: {resume}")
        case "paused":
            screen.say(status, f". To go on: {resume}")
        case "queued":
            code = text.line(run.workflow + (f", version {run.version}," if run.version else ""))
            lacking = "" if has_code else f" The code of {code} is not loaded here."
            screen.say(status, f".{lacking} A server or worker will take it up, or: {resume}")
        case "sleeping":
            until = f" until {text.when(run.wakes_at)}" if run.wakes_at else ""
            screen.say(status, f"{until}. A server or worker will wake it, or when it is due: {resume}")
        case "running":
            screen.say(status, f". To look at it: {options.command(f'show {run.id}')}")
        case _:
            screen.say(status, ".")


def suggest(screen: Screen, request: Request, setup: Setup, by: str | None = None, groups: Sequence[str] = ()) -> None:
    """Give the commands for this person, or else for the first open seat."""
    seat = f" --by {shlex.quote(by)}" if by else ""
    seat += "".join(f" --group {shlex.quote(each)}" for each in groups)
    if not seat and (seats := request.open_seats):
        seat = f" --by {shlex.quote(request.user or '')}" if seats[0] == USER else f" --group {shlex.quote(seats[0])}"
    commands: Sequence[str]
    if request.kind == "approval":
        commands = [words for name, words in _APPROVAL_COMMANDS.items() if prompt.allows(request, name)]
    else:
        commands = _NEXT[request.kind]
    if prompt.allows(request, "edit"):
        screen.hang(Text("  Editable: "), Text(", ".join(map(text.word, prompt.editable(request)))))
    for words in commands:
        screen.say("  ", (setup.command(words.format(request.id) + text.exact(seat)), "cyan"))


class _Follower:
    """Follows a run for one command: it prints progress, prompts for decisions, and handles Ctrl-C and SIGTERM."""

    def __init__(self, options: FollowOptions) -> None:
        self.options = options
        self.progress = Progress(output.stderr(), quiet=options.quiet)
        self.exit_code: int | None = None
        self.has_code = True
        self.shown: str | None = None
        """The request that the person saw last."""

    async def stay(self, runner: "AsyncRunner", begin: Begin) -> Run:
        self._stop_on_termination()
        beginning = asyncio.ensure_future(begin(runner))
        try:
            # Shielded, so that if Ctrl-C comes while the run is being created, we still get its id and pause it.
            run = await asyncio.shield(beginning)
            was_not_needed = self.options.no_wait and self.options.named_app and not runner.workflows
            self.has_code = bool(was_not_needed) or await runner.has_code_for(run.id)
            if self.has_code and not self.options.no_wait:
                # After a decision for an item of a `map`, follow its parent, which may now be able to end.
                while run.root and (root := await runner.get(run.root)).status in ("queued", "running", "sleeping"):
                    await self.catch_up(runner, run.id)
                    run = root
                    self.progress = Progress(self.progress.screen, quiet=self.options.quiet)
                    await self.catch_up(runner, run.id, silently=True)
                return await self._follow_and_prompt(runner, run)
            await self.catch_up(runner, run.id)
            self.exit_code = Exit.OK
            return run
        except asyncio.CancelledError:
            return await self._stop(runner, await beginning)
        except StorageError as error:
            if not beginning.done() or beginning.exception():
                raise
            resume = self.options.command(f"resume {beginning.result().id}")
            raise StorageError(f"{error} Then: {resume}") from error

    async def catch_up(self, runner: "AsyncRunner", run_id: str, *, silently: bool = False) -> None:
        for event in await runner.events(run_id, after=self.progress.seen):
            self.progress.add(event, silently=silently)

    async def _follow_and_prompt(self, runner: "AsyncRunner", run: Run) -> Run:
        screen, left = self.progress.screen, set()
        while True:
            run = await follow(runner, run, self.progress)
            if run.status in ("queued", "running"):
                continue  # Someone decided just as it stopped.
            asks = not (self.options.no_input or self.options.as_json) and prompt.is_interactive(screen)
            for request in run.pending if asks and run.status == "waiting" else ():
                by, groups = self.options.by, self.options.groups or ()
                if request.id not in left and request.may_decide(by or "", groups):
                    self.shown = request.id
                    if await prompt.decide(runner, request, by, screen, groups=groups):
                        self.shown = None  # After a vote it is still open, and its seats have changed.
                        screen.say()
                        break
                    left.add(request.id)
            else:
                return await runner.get(run.id)

    async def _stop(self, runner: "AsyncRunner", run: Run) -> Run:
        """Ctrl-C pauses the run. A termination hands it over, for `recover` or a worker to take up."""
        is_ctrl_c, screen = self.exit_code is None, self.progress.screen
        self.exit_code = self.exit_code or Exit.INTERRUPTED
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        screen.say()
        if (await runner.get(run.id)).status not in ("queued", "running"):
            return await runner.get(run.id)
        if is_ctrl_c:
            with suppress(InvalidInput):  # It ended meanwhile.
                await runner.pause(run.id)
        if drive := runner.driver.drives.get(run.id):
            if runner.services.calls:
                screen.say(
                    "Waiting for a write that has begun. Ctrl-C again leaves its outcome unknown; "
                    f"then go on with: {self.options.command(f'resume {run.id}')}"
                )
            drive.stop("paused" if is_ctrl_c else "queued", 0)
            await asyncio.wait([drive.task])
        await self.catch_up(runner, run.id)
        return await runner.get(run.id)

    def _stop_on_termination(self) -> None:
        task = asyncio.current_task()

        def stop() -> None:
            if task and self.exit_code is None:
                self.exit_code = Exit.TERMINATED
                task.cancel()

        with suppress(NotImplementedError, RuntimeError):  # On Windows, and outside the main thread.
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop)
