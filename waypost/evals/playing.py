"""Playing a case once: its turns, the people that it scripts, and the tools that it stands in for."""

import asyncio
import time
from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import Any
from uuid import uuid4

from waypost.approvals import USER
from waypost.errors import Expired, Forbidden, InvalidInput, ToolError
from waypost.evals import checks
from waypost.evals.cases import Case, Decision, Expect, StandIn, Turn
from waypost.evals.checks import Outcome, Scorer
from waypost.evals.judging import Bill, judge
from waypost.evals.reports import Check, Trial
from waypost.evals.values import Bare, as_data, fits
from waypost.graphs.definition import Definition
from waypost.models.choice import Models
from waypost.payloads import Emitted
from waypost.plain import loads, plain
from waypost.records import Request, Run, ToolCall
from waypost.runs.runner import AsyncRunner
from waypost.storage.database import Row
from waypost.tools.context import ToolContext
from waypost.tools.definition import Tool

BY = "eval"
MAX_REQUESTS = 1000

Decide = Callable[..., Awaitable[Run]]
"""One of the runner's deciding methods, with what was decided filled in."""


@dataclass
class Stage:
    """What all the trials of one eval share. `real` is True, or the names of the writes that really run."""

    runner: AsyncRunner
    scorers: Mapping[str, Scorer]
    judge: Models | None
    real: bool | Collection[str]
    plays: "dict[str, Play]" = field(default_factory=dict)
    """The trial that each thread's name, and each run's id, belongs to."""
    users: dict[str, asyncio.Lock] = field(default_factory=lambda: defaultdict(asyncio.Lock))

    def on_events(self, run: Row, events: list[Emitted]) -> None:
        """Note which trial a run belongs to. Its first commit comes before its first call."""
        self.plays.setdefault(run["id"], self.plays[run["root"] or loads(run["thread"])])

    async def intercept(
        self, tool: Tool, args: dict[str, Any], ctx: ToolContext, proceed: Callable[[], Awaitable[Any]]
    ) -> Any:
        """Called in place of each tool. A write runs only if the eval allows it, and otherwise gives no result."""
        if stand_in := self.plays[ctx.run_id].stand_in(tool, plain(args)):
            if stand_in.error is not None:
                raise ToolError(stand_in.error)
            return stand_in.result
        if tool.effect == "read" or self.real is True or tool.name in (self.real or ()):
            return await proceed()
        return None


class Play:
    """One trial of a case."""

    def __init__(self, stage: Stage, case: Case, definition: Definition, version: str | None) -> None:
        self.stage, self.case, self.definition, self.version = stage, case, definition, version
        self.runner = stage.runner
        self.used: Counter[tuple[str, str]] = Counter()
        self.user = user_of(case, definition)
        self.bill = Bill()
        self.checks: list[Check] = []
        self.outcomes: list[Outcome] = []
        self.seconds = 0.0

    def stand_in(self, tool: Tool, args: dict[str, Any]) -> StandIn | None:
        """The stand-in whose `when` matches most arguments. Equal ones are used in order, and the last repeats."""
        fitting = [each for each in self.case.tools.get(tool.name, ()) if _is_when(tool, each.when, args)]
        if not fitting:
            return None
        when = max((each.when for each in fitting), key=len)
        series, key = [each for each in fitting if each.when == when], (tool.name, repr(when))
        self.used[key] += 1
        return series[min(self.used[key], len(series)) - 1]

    async def trial(self, repeat: int) -> Trial:
        async with AsyncExitStack() as stack:
            if self.user and self.definition.learns:
                # Memories belong to a user, so one user's trials take turns, and each starts with none.
                await stack.enter_async_context(self.stage.users[self.user])
                await self.runner.memory.forget(self.user, scrub=False)
                for text in self.case.memories:
                    await self.runner.memory.add(self.user, text)
            began = datetime.now(UTC)
            await self._play()
        whole = self._whole()
        fields = ("tool", "worker", "args", "state")
        return Trial(
            case=self.case.name,
            repeat=repeat,
            digest=self.case.digest,
            tags=self.case.tags,
            checks=self.checks,
            answers=[outcome.text for outcome in self.outcomes],
            calls=[{name: getattr(call, name) for name in fields} for call in whole.calls],
            usage=whole.usage,
            overhead=self.bill.usage,
            started_at=began,
            seconds=round(self.seconds, 4),
        )

    async def _play(self) -> None:
        case, runner, thread = self.case, self.runner, uuid4().hex
        for number, turn in enumerate(case.script, 1):
            label, is_last = f"turn {number} " * bool(case.turns), number == len(case.script)
            if turn.new_thread:
                thread = uuid4().hex
                await self._learn()
            self.stage.plays[thread] = self
            began = time.monotonic()
            run = await runner.run(
                self.definition.name,
                turn.input,
                user=self.user,
                roles=case.roles,
                context=case.context,
                thread=thread,
                version=self.version,
            )
            run, found = await self._attend(run, turn)
            self.seconds += time.monotonic() - began
            outcome = Outcome(case, [run], *await calls_and_requests(runner, run))
            self.outcomes.append(outcome)
            wanted = turn.expect.status or (is_last and case.expect.status) or "completed"
            status = checks.check_status(wanted, run)
            found = [status, *found, *await self._check(turn.expect, outcome, status)]
            self.checks += [each.model_copy(update={"name": label + each.name}) for each in found]
            if status.problem:
                break
        self.checks += await self._check(case.expect, self._whole(), status)

    async def _attend(self, run: Run, turn: Turn) -> tuple[Run, list[Check]]:
        """Play the people, until the run ends or asks for something that the case does not script."""
        decisions, answers = list(turn.decisions), list(turn.answers)
        for _ in range(MAX_REQUESTS):
            for request in run.pending if run.status == "waiting" else ():
                if decide := self._scripted(request, decisions, answers):
                    break
            else:
                break
            try:
                run = await self._fill_seats(run, request, decide)
            except (InvalidInput, Forbidden) as error:
                return run, [Check(name="script", problem=str(error))]
        # Without this check, a case would still pass after its tool had lost `approval=`.
        unused = [f"to {each.do} {each.tool or 'anything'}" for each in decisions]
        unused += [f"the question for {plain(each)!r}" for each in answers]
        problem = f"Nobody was asked {', or '.join(unused)}." if unused else None
        return run, [Check(name="script", problem=problem)] if turn.decisions or turn.answers else []

    def _scripted(self, request: Request, decisions: list[Decision], answers: list[Any]) -> Decide | None:
        """What the case says to do with a request, if anything. That line of the script is used up."""
        runner = self.runner
        if request.kind == "question" and answers:
            answer = answers.pop(0)
            is_text = request.about == "question" or (request.schema or {}).get("type") == "string"
            as_typed = is_text and isinstance(answer, Bare)
            return partial(runner.answer, value=str(answer) if as_typed else as_data(answer))
        decision = next((each for each in decisions if _is_for(each, request)), None)
        if decision is None:
            is_open = self.case.approve_all and request.kind == "approval"
            return runner.approve if is_open else None
        decisions.remove(decision)
        if decision.do == "reject":
            return partial(runner.reject, reason=decision.reason)
        return partial(runner.approve, args=decision.args)

    async def _fill_seats(self, run: Run, request: Request | None, decide: Decide) -> Run:
        """One line of the script speaks for all who must agree, also on the request that follows an edit."""
        while request:
            seats, about = request.open_seats[:1], (request.run_id, request.key)
            by = request.user if seats == [USER] else f"{BY} {len(request.votes) + 1}" if seats else BY
            with suppress(Expired):
                await decide(request.id, by=by, groups=seats, wait=False)
            async for _ in self.runner.follow(run.id, tokens=False):  # This drives the run and its items.
                pass
            run = await self.runner.get(run.id)
            request = next((each for each in run.pending if each.votes and (each.run_id, each.key) == about), None)
        return run

    async def _check(self, expect: Expect, outcome: Outcome, status: Check) -> list[Check]:
        found = [*checks.check_calls(expect, outcome.calls), *checks.check_usage(expect, outcome.usage)]
        if status.problem:  # It has failed already, and there may be no answer to pay a judge for.
            return found
        found += checks.check_answer(expect, outcome)
        for name in expect.scorers:
            found.append(await checks.check_with(name, self.stage.scorers[name], outcome))
        for criterion in expect.judge:
            assert self.stage.judge is not None
            found.append(await judge(self.runner.services.gateway, self.stage.judge, criterion, outcome, self.bill))
        return found

    async def _learn(self) -> None:
        for outcome in self.outcomes:
            for chore in await self.runner.chores.due(["learn"], outcome.run.id):
                await self.runner.chores.do(chore)

    def _whole(self) -> Outcome:
        return Outcome(
            self.case,
            [each.run for each in self.outcomes],
            [call for each in self.outcomes for call in each.calls],
            [request for each in self.outcomes for request in each.requests],
        )


async def calls_and_requests(runner: AsyncRunner, run: Run) -> tuple[list[ToolCall], list[Request]]:
    """The run's own, followed by those of the items of its `map`."""
    calls, requests = await runner.tool_calls(run.id), await runner.requests(run.id)
    for stopped in list(_stopped_calls(requests, calls)):
        insort(calls, stopped, key=lambda call: call.started_at)
    for item in reversed(await runner.runs(root=run.id)) if run.progress else ():
        more_calls, more_requests = await calls_and_requests(runner, item)
        calls += more_calls
        requests += more_requests
    return calls, requests


def _stopped_calls(requests: list[Request], calls: list[ToolCall]) -> Iterator[ToolCall]:
    """The calls that a graph's own middleware holds or turned down. They reached no tool, so only a request tells."""
    is_waiting = any(request.state == "open" for request in requests)
    for each in requests:
        if (each.kind, each.about) != ("approval", "interrupt") or each.tool is None or each.state == "edited":
            continue
        # An approved call is still held while another of its batch is undecided.
        has_begun = any(call.tool == each.tool and call.started_at >= each.created_at for call in calls)
        if each.state != "approved" or (is_waiting and not has_begun):
            state = "held" if each.state in ("open", "approved") else "rejected"
            yield ToolCall(
                each.key, "tool", each.worker, each.tool, "write", each.args, state, None, 0, each.created_at, None
            )


def user_of(case: Case, definition: Definition) -> str | None:
    """An agent with memory needs a user."""
    return case.user or (f"eval-{uuid4().hex[:8]}" if definition.learns else None)


def _is_when(tool: Tool, when: dict[str, Any], args: dict[str, Any]) -> bool:
    """`args` have been parsed, so a date or a Decimal in `when` is compared as the tool would read it."""
    unlike = {name: as_data(value) for name, value in when.items() if not fits({name: value}, args)}
    try:
        return not unlike or tool.parameters.check(args | unlike).canonical == tool.parameters.check(args).canonical
    except InvalidInput:
        return False


def _is_for(decision: Decision, request: Request) -> bool:
    """Whether a scripted decision is for this request. Its `tool` may also name a kind: "question" or "stuck"."""
    if request.kind == "approval":
        return decision.tool in (None, request.tool or request.about)
    return request.kind != "unknown_outcome" and decision.tool == request.kind
