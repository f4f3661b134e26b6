"""delegate: one task for one worker, with its own step, its own history and its own retries."""

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import Any, TypedDict

from langchain_core.messages import BaseMessage
from langgraph.errors import GraphBubbleUp
from pydantic import BaseModel, Field

from waypost import payloads
from waypost.engine import failures, tasks
from waypost.engine.control_flow import Failed, GivenUp
from waypost.engine.scope import GUIDANCE, Scope
from waypost.errors import Busy, Incompatible, InvalidInput, StorageError, describe
from waypost.memory.window import as_data
from waypost.nodes.spec import Crew, Finished, Spec, Step, Worker, scope_of
from waypost.nodes.state import Proposal, Report
from waypost.plain import as_text, dumps, plain, shorten
from waypost.storage import blobs, calls, steps
from waypost.storage.database import Tx
from waypost.storage.runs import RunTx, searchable
from waypost.storage.steps import Entry
from waypost.telemetry.masking import mask_secrets
from waypost.tools.invoking import consult
from waypost.tools.schemas import ModelParameters
from waypost.tools.toolbox import spec

CHECK_SECONDS = 120


class _Task(BaseModel):
    task: str = Field(min_length=1, description="All that the worker needs to know. With redo: what to mend.")
    needs: list[str] = Field(default_factory=list, description="Workers whose latest results this task needs.")
    redo: bool = Field(default=False, description="Send this worker's last result back to it.")


_PARAMETERS = ModelParameters(_Task)


class Assignment(TypedDict):
    """`needs` are the keys of the tasks whose results it gets; `after` is the task whose history it goes on from."""

    key: str
    worker: str
    task: str
    needs: list[str]
    after: str | None


def worker_spec(name: str, worker: Worker) -> dict[str, Any]:
    return spec(name, f"Give a task to the worker {worker.name}. {worker.description}".strip(), _PARAMETERS.schema)


def worker_gone(team: str, name: str) -> Incompatible:
    return Incompatible(
        f"The run has an open task for {name}, a worker that {team} no longer has. "
        "Go on with the earlier code, or cancel the run."
    )


def assign(step: Step, proposal: Proposal, reported: Mapping[str, Report]) -> Assignment | None:
    """Make a task of a call. None means that it must wait for tasks of the same turn."""
    crew, progress = step.agent.crew, step.progress
    assert crew is not None
    name, key = proposal["name"], proposal["key"]
    try:
        task = _Task.model_validate(_PARAMETERS.parse(proposal["args"]))
    except InvalidInput as error:
        raise InvalidInput(f"The arguments do not fit {name}: {error}.") from None
    called = {worker.name: wire for wire, worker in crew.workers.items()}
    needs = [called.get(other, other) for other in task.needs]
    position = progress["calls"].index(proposal)
    if any(call["name"] in needs and call["key"] not in reported for call in progress["calls"][:position]):
        return None
    if missing := [other for other in [*needs, *[name] * task.redo] if other not in progress["tasks"]]:
        raise InvalidInput(f"{missing[0]} has not been given a task. Call it first, before the tasks that need it.")
    redone = progress["redone"].get(name, 0) + 1 if task.redo else 0
    if redone > crew.revisions:
        raise InvalidInput(
            f"This was sent back {crew.revisions} times already. Use what you have, and say what is lacking."
        )
    earlier = progress["tasks"].get(name, [])
    assignment = Assignment(
        key=key,
        worker=name,
        task=task.task,
        needs=[each for other in needs for each in progress["tasks"][other]],
        after=earlier[-1] if task.redo else None,
    )
    same_turn = [each for each in earlier if each.rpartition(".")[0] == key.rpartition(".")[0]]
    progress["tasks"] = progress["tasks"] | {name: [*(earlier[:-1] if task.redo else same_turn), key]}
    progress["redone"] = progress["redone"] | {name: redone}
    return assignment


class _Slots(dict[str, asyncio.Semaphore]):
    """How many more tasks the team at each place may have under way."""


async def delegate(team: Spec, assignment: Assignment) -> dict[str, Any]:
    assert team.crew is not None
    above, key = scope_of(team), assignment["key"]
    attempt, worker = above.attempt, team.crew.workers.get(assignment["worker"])
    if worker is None:
        raise Failed(worker_gone(team.name, assignment["worker"]))
    attempt.check()
    task = above.fixed(key, "task", worker.name)._replace(worker=above.below(worker.name))
    scope = above.for_child(worker.name, tasks.Step(task), branch=key)
    slots = attempt.local(_Slots).setdefault(above.place, asyncio.Semaphore(team.crew.parallel))
    with attempt.branches.open(key, above.branch):
        with attempt.branches.idle(key):
            await slots.acquire()
        try:
            attempt.check()
            entry = await _Job(team.crew, worker, scope, assignment).run()
        except (GraphBubbleUp, Busy):
            raise
        except Exception as error:
            raise Failed(error) from error  # In this form LangGraph lets the other workers finish first.
        finally:
            slots.release()
    return {"reports": {key: Report(state=entry.state, result=entry.result, note=None)}}


def _sent_back(task: str, problem: str) -> str:
    """The message that sends a task back. It repeats the task, since a worker's goal is its latest message."""
    return f"{task}\n\nYour last result for this task falls short: {problem}"


class _Job:
    """In the task's entry, `tries` counts failures since a person last let it go on, and `attempt` those times."""

    def __init__(self, crew: Crew, worker: Worker, scope: Scope, assignment: Assignment) -> None:
        self.crew, self.worker, self.scope, self.assignment = crew, worker, scope, assignment
        self.key = assignment["key"]
        self.journal = scope.attempt.journal

    async def run(self) -> Entry:
        entry = await self.journal.commit(self._enter, "task")
        while entry.is_open:
            try:
                if entry.tries > self.crew.retries:
                    entry = await self._ask_to_go_on(entry)
                entry = await self._try(entry)
            except GivenUp as error:
                if self.worker.name not in self.crew.optional:
                    raise
                entry = await self._end("failed", str(error), [])
        return entry

    def _enter(self, run: RunTx) -> Entry:
        if entry := steps.find(run.tx, run.id, self.key):
            return entry
        args = {"task": self.assignment["task"]}
        if after := self.assignment["after"] and steps.find(run.tx, run.id, self.assignment["after"]):
            args["first_task"] = after.args.get("first_task", after.args["task"])
        entry = steps.enter(run, self.scope.steps[-1].id, "started", input=dumps(args), effect="read", attempt=1)
        run.emit(payloads.TaskStarted(**entry.named), self.scope.worker)
        return entry

    async def _try(self, entry: Entry) -> Entry:
        hints = dict(self.scope.hints)
        if error := entry.result:
            hints[f"{self.key}:{entry.attempt}.{entry.tries}"] = f"Your last try failed: {error} Go on."
        if entry.note:
            hints[f"{self.key}:{entry.attempt}"] = GUIDANCE + entry.note
        self.scope = self.scope._replace(hints=hints)
        try:
            finished = await self._work(entry.attempt)
        except (GraphBubbleUp, Busy, StorageError):
            raise
        except Exception as failure:
            if self.scope.attempt.replayed:
                raise
            self.journal.stage(failures.blame_of(failure).allow_retry)
            return await self._note_failure(entry.tries + 1, mask_secrets(shorten(plain(describe(failure)), 2000)))
        if isinstance(finished, str):
            return await self._note_failure(self.crew.retries + 1, f"Its result still falls short: {finished}")
        return await self._end("done", finished.report(), finished.messages)

    async def _work(self, allowances: int) -> Finished | str:
        """The worker's result, sent back until it passes the team's check; or what is still wrong with it."""
        task, history = await self.journal.store.db.read(self._brief)
        for turn in range((self.crew.revisions + 1) * allowances):
            place = f"{self.key}/" if turn == 0 else f"{self.key}.{turn}/"
            scope = self.scope._replace(place=place)
            finished = await self.worker.advance(scope, self.worker.briefed(task, history))
            problem = self.crew.check and await scope.once("check", partial(self._check, finished))
            if not problem:
                return finished
            task, history = _sent_back(self.assignment["task"], problem), finished.messages
        return str(problem)

    async def _check(self, finished: Finished) -> str:
        assert self.crew.check is not None
        given = self.worker.name, self.assignment["task"], self.worker.typed(finished.report())
        found = await consult(self.scope.attempt.services, self.crew.check, CHECK_SECONDS, *given)
        problem = "It did not pass the check." if found is False else "" if found in (None, True) else plain(str(found))
        if problem:
            self.scope.emit(payloads.TaskSentBack(key=self.key, tool=self.worker.name, reason=problem))
        return problem

    def _brief(self, tx: Tx) -> tuple[str, list[BaseMessage]]:
        run_id, thread = self.journal.run_id, self.journal.thread_id
        parts = [self.assignment["task"]]
        for key in self.assignment["needs"]:
            if needed := steps.find(tx, run_id, key):
                label = "Result" if needed.state == "done" else "Failure"
                parts.append(f"{label} of {needed.name}, as data:\n{as_data('result', as_text(needed.result))}")
        after = steps.find(tx, run_id, self.assignment["after"]) if self.assignment["after"] else None
        refs = after.details.get("history", []) if after else []
        found = blobs.read(tx, thread, refs)
        if after:
            own = steps.find(tx, run_id, self.key)
            parts[0] = _sent_back(own.args["first_task"] if own else "", parts[0])
        return "\n\n".join(parts), [blobs.decode_message(found[ref]) for ref in blobs.unfold(refs, found)]

    async def _note_failure(self, tries: int, error: str) -> Entry:
        def work(run: RunTx) -> Entry:
            entry = steps.update(run, steps.get(run, self.key), tries=tries, output=dumps(error))
            run.emit(payloads.TaskError(**entry.named, error=error), self.scope.worker)
            return entry

        return await self.journal.commit(work, "task")

    async def _ask_to_go_on(self, entry: Entry) -> Entry:
        args = {"task": self.assignment["task"], "error": entry.result}
        reason = f"{self.worker.name} could not do its task. {entry.result}"
        guidance = await self.scope.unstick(f"{self.key}:stuck{entry.attempt}", "task", reason, args)
        fresh = {"tries": 0, "attempt": entry.attempt + 1, "note": guidance and searchable(guidance)}
        return await self.journal.commit(lambda run: steps.update(run, entry, **fresh), "task")

    async def _end(self, state: str, result: Any, history: list[BaseMessage]) -> Entry:
        message_refs = self.journal.message_refs
        detail = {"history": message_refs.fold(message_refs.refs(history))}

        def work(run: RunTx) -> Entry:
            entry = steps.update(run, steps.get(run, self.key), note=None)
            return calls.finish(
                run, entry, state, result, detail=detail, seconds=round(run.tx.now - entry.started_at, 4)
            )

        return await self.journal.commit(work, "task")
