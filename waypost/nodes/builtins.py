"""The tools that every agent may have. They change only its own progress, and so are not recorded as steps."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field

from waypost import payloads
from waypost.errors import InvalidInput
from waypost.memory.window import head
from waypost.models import media
from waypost.nodes import guards
from waypost.nodes.spec import Step
from waypost.nodes.state import Answer, PlanStep
from waypost.plain import as_text, dumps, plain
from waypost.records import StepState
from waypost.storage import steps, votes
from waypost.storage.database import Tx
from waypost.storage.requests import Ask
from waypost.storage.runs import searchable
from waypost.tools.admission import Held, Outcome
from waypost.tools.schemas import ModelParameters
from waypost.tools.toolbox import spec

PLAN, ASK, ANSWER, NOTE, READ, SEARCH = (
    "update_plan", "ask_user", "final_answer", "take_note", "read_result", "search_tools",
)  # fmt: skip
MAX_NOTES = 30
FOUND_TOOLS = 5
MAX_OFFERED = 30


class Builtin:
    def __init__(
        self,
        name: str,
        description: str,
        arguments: type[BaseModel],
        run: Callable[[Step, Any, str], Awaitable[Outcome | Held]],
    ) -> None:
        self.name, self.run = name, run
        self.parameters = ModelParameters(arguments)
        self.spec = spec(name, description, self.parameters.schema)


class _Step(BaseModel):
    title: str = Field(min_length=1, max_length=300)
    state: StepState = "pending"


class _Plan(BaseModel):
    steps: list[Annotated[_Step, BeforeValidator(lambda s: {"title": s} if isinstance(s, str) else s)]] = Field(
        min_length=1, max_length=50
    )


_EDITED_PLAN = {
    "type": "object",
    "properties": {"steps": {"type": "array", "items": {"type": "string", "minLength": 1}, "minItems": 1}},
    "required": ["steps"],
}


def set_plan(step: Step, plan: list[PlanStep]) -> None:
    if plan != step.progress["plan"]:
        step.report(payloads.Plan(steps=plan), step.progress["plan"])
        step.progress["plan"] = plan
        if step.scope.worker is None:
            step.attempt.journal.stage(lambda run: run.set(plan=dumps(plan)))


async def _update_plan(step: Step, args: _Plan, key: str) -> Outcome | Held:
    plan = [PlanStep(title=each.title, state=each.state) for each in args.steps]
    titles, said = [each["title"] for each in plan], "The plan is recorded."
    if "plan" in step.agent.review and titles != [each["title"] for each in step.progress["plan"]]:
        reason = f"{step.agent.name} asks to follow this plan."
        asked = Ask(
            key,
            "approval",
            "plan",
            reason,
            step.scope.worker,
            None,
            {"steps": titles},
            _EDITED_PLAN,
            approval=step.agent.approvers,
        )
        request = await step.scope.ask(asked)
        if request.state == "open":
            return Held([request.id])
        if request.state != "approved":
            step.progress["needs_plan"] = True
            why = f" Their reason: {request.value}" if request.value else ""
            return Outcome("rejected", f"A person rejected this plan.{why} Propose another, or explain why not.")
        said = "A person approved the plan."
        if (edited := votes.edited_args(request, asked.args)) and edited["steps"] != titles:
            states = {each["title"]: each["state"] for each in plan}
            plan = [PlanStep(title=title, state=states.get(title, "pending")) for title in edited["steps"]]
            said = f"A person changed the plan. Follow theirs: {dumps(edited['steps'])}"
    set_plan(step, plan)
    step.progress["needs_plan"] = False
    return Outcome("done", said)


class _Question(BaseModel):
    question: str = Field(min_length=1)


async def _ask_user(step: Step, args: _Question, key: str) -> Outcome | Held:
    asked = Ask(key, "question", "question", args.question, step.scope.worker, None, {"question": args.question})
    request = await step.scope.ask(asked)
    if request.state == "open":
        return Held([request.id])
    if request.state != "answered":
        why = f" Their reason: {request.value}" if request.value else ""
        return Outcome("rejected", f"The user declined to answer.{why}")
    try:
        return Outcome("done", await guards.screen(step.scope, step.agent.guards, "input", as_text(request.value)))
    except guards.Refused as refusal:
        return Outcome("rejected", f"The user's reply was refused by a guard: {refusal}")


class _Note(BaseModel):
    key: str = Field(min_length=1, max_length=60)
    value: str = Field(max_length=500)


async def _take_note(step: Step, args: _Note, key: str) -> Outcome:
    notes = {name: value for name, value in (step.progress["notes"] | {args.key: args.value}).items() if value}
    if len(notes) > MAX_NOTES:
        return Outcome("invalid", f"You have {MAX_NOTES} notes. Delete one first, by giving it an empty value.")
    step.progress["notes"] = notes
    return Outcome("done", "Noted.")


class _Page(BaseModel):
    ref: str
    offset: int = Field(default=0, ge=0)
    attachment: int = Field(default=0, ge=0)


async def _read_result(step: Step, args: _Page, key: str) -> Outcome:
    position, _, call = searchable(args.ref).partition("/")
    thread = step.attempt.journal.thread_id
    number = int(position) if position.isdecimal() and len(position) < 9 else -1

    def find(tx: Tx) -> steps.Entry | None:
        run = tx.one(
            "SELECT id FROM runs WHERE thread_id = :thread AND position = :number", thread=thread, number=number
        )
        return steps.find(tx, run["id"], call) if run else None

    entry = await step.attempt.services.store.db.read(find)
    if entry is None or entry.kind not in ("tool", "task"):
        return Outcome("invalid", f"There is no result {args.ref!r}. Use a ref exactly as it was given to you.")
    text, attached = media.split(entry.result)
    if args.attachment > len(attached):
        return Outcome("invalid", f"Result {args.ref!r} has {len(attached)} attachments.")
    if args.attachment:
        return Outcome("done", attached[args.attachment - 1])
    page = head(text[args.offset :], step.result_room - 100)
    end = args.offset + len(page)
    more = f'For more, call read_result(ref="{args.ref}", offset={end}).' if end < len(text) else "That is the end."
    return Outcome("done", page, f"Characters {args.offset} to {end} of {len(text)}. {more}")


class _Search(BaseModel):
    query: str = Field(min_length=1)


async def _search_tools(step: Step, args: _Search, key: str) -> Outcome:
    toolbox = await step.toolbox()
    found = toolbox.index.best(args.query, FOUND_TOOLS)
    offered = step.progress["offered"] or []
    if not set(found) <= set(offered):  # To the provider's cache, even a new order is a change of tools.
        step.progress["offered"] = [*(name for name in offered if name not in found), *found][-MAX_OFFERED:]
    return Outcome("done", {name: toolbox.by_wire_name[name].description[:200] for name in found})


def accept_answer(step: Step, value: Any, message: str | None) -> None:
    """Take an answer as a draft, or raise `InvalidInput` if it does not fit `output=`."""
    if output := step.agent.output:
        _output_parameters(step, output).parse(value, strict_fields=False)
    step.progress["answer"] = Answer(value=plain(value), message=message, stage="draft", is_changed=False)


def answer_spec(step: Step, output: type[BaseModel]) -> dict[str, Any]:
    schema = _output_parameters(step, output).schema
    return spec(ANSWER, f"Give your final answer, as a {output.__name__}. Call it alone.", schema)


def final_answer(step: Step, args: Any, *, is_alone: bool) -> Outcome:
    if not is_alone:
        return Outcome("invalid", f"Call {ANSWER} alone, once you have seen the results of the other calls.")
    try:
        accept_answer(step, args, None)
    except InvalidInput as error:
        return Outcome("invalid", f"The answer does not fit: {error}. Correct it and call {ANSWER} again.")
    return Outcome("done", "The answer is received.")


def _output_parameters(step: Step, output: type[BaseModel]) -> ModelParameters:
    cache = step.agent.cache
    found: ModelParameters = cache.get(output) or cache.setdefault(output, ModelParameters(output))
    return found


BUILTINS = {
    each.name: each
    for each in (
        Builtin(
            PLAN,
            "Only for a task of many steps: set the plan, and call again as steps end or the plan changes.",
            _Plan,
            _update_plan,
        ),
        Builtin(ASK, "Ask the user for something that you need and cannot look up.", _Question, _ask_user),
        Builtin(
            NOTE,
            "Keep a short note that stays when old messages are dropped. An empty value deletes it.",
            _Note,
            _take_note,
        ),
        Builtin(
            READ,
            "Read more of a result that was cut or cleared. Only with a ref that you were given.",
            _Page,
            _read_result,
        ),
        Builtin(SEARCH, "You have more tools than are listed. Find them by what they do.", _Search, _search_tools),
    )
}
