"""execute: validate the turn's calls, and run those that may run now. It never calls a model."""

import asyncio
from typing import Any

from langgraph.types import Command, Send

from waypost.errors import InvalidInput
from waypost.nodes import builtins, delegate
from waypost.nodes.builtins import ANSWER, BUILTINS, PLAN
from waypost.nodes.delegate import Assignment
from waypost.nodes.prompt import builtins_on_offer
from waypost.nodes.spec import Spec, Step
from waypost.nodes.state import AgentState, Proposal, Report
from waypost.tools.admission import Call, Held, Outcome
from waypost.tools.execution import hold, known_by, perform, propose, stored_outcome
from waypost.tools.langchain_calls import EXTRAS, AgentsCall
from waypost.tools.toolbox import Toolbox, unknown_tool


async def execute(agent: Spec, state: AgentState) -> dict[str, Any]:
    step = Step(agent, state, "execute")
    await _Turn(step).run()
    return step.update()


async def execute_or_delegate(agent: Spec, state: AgentState) -> Command[str]:
    step = Step(agent, state, "execute")
    tasks = await _Turn(step).run()
    return Command(update=step.update(), goto=[Send("delegate", task) for task in tasks] or "observe")


class _Turn:
    """Calls go in the order proposed: neighbouring reads together, and each write alone.

    One that must wait holds up all after it. Their requests open at once, so that people see the whole turn.
    """

    def __init__(self, step: Step) -> None:
        self.step = step
        self.reports: dict[str, Report] = {}
        self.waiting: list[str] = []
        self.reads: list[Call] = []
        self.tasks: list[Assignment] = []

    async def run(self) -> list[Assignment]:
        step, progress = self.step, self.step.progress
        if progress["calls"]:
            toolbox = await step.toolbox()
            for proposal in progress["calls"]:
                if not await self._take(proposal, toolbox):
                    break
            await self._finish_reads()
        progress["reports"], progress["waiting"] = self.reports, self.waiting
        return self.tasks

    async def _take(self, proposal: Proposal, toolbox: Toolbox) -> bool:
        """Deal with one call. False means that the rest are for a later pass."""
        step, key = self.step, proposal["key"]
        tool = toolbox.find(proposal["name"])
        is_worker = bool(step.agent.crew and proposal["name"] in step.agent.crew.workers)
        if self.tasks and not is_worker:
            return False
        is_read = tool is not None and tool.effect == "read"
        found = self._refusal(proposal, acts=is_worker or (tool is not None and not is_read))
        if tool and not found:
            try:
                call = step.scope.fixed(key, "tool", tool.name, known_by(tool.name, proposal["args"]))
                found = await propose(step.scope, tool, proposal["args"], call)
            except InvalidInput as error:
                found = Outcome("invalid", f"The arguments do not fit {proposal['name']}: {error}.")
        if not (isinstance(found, Call) or is_worker or (tool is None and proposal["name"] in BUILTINS)):
            found = await stored_outcome(step.scope, key) or found
        if isinstance(found, Call) and is_read and not (found.proposed.gate or self.waiting):
            self.reads.append(found)
            return True
        await self._finish_reads()

        if self.waiting:
            if isinstance(found, Call) and (held := await hold(step.scope, found)):
                self.waiting += held.wait_ids
            return True
        outcome: Outcome | Held | None
        if isinstance(found, Call):
            outcome = await self._perform(found, skip=step.progress["broken"])
        elif is_worker and not found:
            outcome = self._assign(proposal)
        else:
            outcome = found or await self._builtin(proposal, toolbox)
        if outcome:
            self._record(key, outcome, is_read=is_read)
        return not (isinstance(outcome, Held) and proposal["name"] == PLAN)

    def _refusal(self, proposal: Proposal, *, acts: bool) -> Outcome | Call | None:
        if proposal["error"]:
            return Outcome("invalid", f"The call was not run. {proposal['error']} Send it again as valid JSON.")
        if self._needs_plan(proposal["name"], acts=acts):
            return Outcome("invalid", f"The call was not run. Make a plan with {PLAN} first.")
        return None

    def _needs_plan(self, name: str, *, acts: bool) -> bool:
        """Whether this call must wait for a plan.

        Where plans are reviewed, a write or a worker's task always must. A run of release 0.1.0 need not.
        """
        step = self.step
        if step.progress["needs_plan"]:
            return name not in (PLAN, builtins.ASK, ANSWER)
        is_reviewed = "plan" in step.agent.review and not step.attempt.is_from_first_release
        return acts and is_reviewed and not step.progress["plan"]

    def _assign(self, proposal: Proposal) -> Outcome | None:
        if self.step.progress["broken"]:
            return Outcome("skipped")
        try:
            if task := delegate.assign(self.step, proposal, self.reports):
                self.tasks.append(task)
        except InvalidInput as error:
            return Outcome("invalid", str(error))
        return None

    async def _builtin(self, proposal: Proposal, toolbox: Toolbox) -> Outcome | Held:
        step, name = self.step, proposal["name"]
        if name == ANSWER and step.agent.output:
            is_alone = proposal["key"].endswith(".0") and len(step.progress["calls"]) == 1
            return builtins.final_answer(step, proposal["args"], is_alone=is_alone)
        own = builtins_on_offer(step)
        if name not in (*own, builtins.NOTE, builtins.READ):
            offered = step.progress["offered"] or toolbox.specs
            workers = step.agent.crew.workers if step.agent.crew else ()
            return Outcome(
                "invalid", unknown_tool(name, [*offered, *workers, *own, *[ANSWER] * bool(step.agent.output)])
            )
        try:
            args = BUILTINS[name].parameters.parse(proposal["args"])
        except InvalidInput as error:
            return Outcome("invalid", f"The arguments do not fit {name}: {error}.")
        return await BUILTINS[name].run(step, args, proposal["key"])

    async def _perform(self, call: Call, *, skip: bool = False) -> Outcome | Held:
        step, progress = self.step, self.step.progress
        if call.tool.original is None:
            return await perform(step.scope, call, skip=skip)
        id = next(proposal["id"] for proposal in progress["calls"] if proposal["key"] == call.key)
        made = AgentsCall(id, {**progress.get("tool_state", {}), "messages": step.messages[:]})
        return await perform(step.scope, call, skip=skip, invoker=made.invoke)

    async def _finish_reads(self) -> None:
        calls, self.reads = self.reads, []
        if not calls:
            return
        # Every read ends before an error leaves, so that none is still writing once the run is released.
        results = await asyncio.gather(*(self._perform(call) for call in calls), return_exceptions=True)
        for call, result in zip(calls, results, strict=True):
            if isinstance(result, BaseException):
                raise result
            # Results reach the model in the order proposed, so those after a wait are read again from the record.
            if isinstance(result, Held) or not self.waiting:
                self._record(call.key, result, is_read=True)

    def _record(self, key: str, outcome: Outcome | Held, *, is_read: bool) -> None:
        if isinstance(outcome, Held):
            self.waiting += outcome.wait_ids
            return
        self.reports[key] = Report(state=outcome.state, result=outcome.result, note=outcome.note)
        if extras := outcome.detail.get(EXTRAS):
            self.reports[key]["extras"] = extras
        if outcome.state != "done" and not is_read:
            self.step.progress["broken"] = True
