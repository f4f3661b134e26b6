"""plan: the model call. It gives an answer, tool calls, or a plan."""

from functools import partial
from itertools import count
from typing import Any

from langchain_core.messages import AIMessage, RemoveMessage
from langgraph.graph.message import REMOVE_ALL_MESSAGES

from waypost import payloads
from waypost.engine.model_steps import OutOfTime, Thought, may_be_recorded, think
from waypost.errors import InvalidInput, ModelFailed
from waypost.memory.history import calls_of, note, with_unique_ids
from waypost.models.contract import Prompt
from waypost.models.text import answer_text, find_json
from waypost.models.tokens import count_data, count_messages
from waypost.nodes import builtins, drafts, goal, prompt, refusals
from waypost.nodes.spec import Spec, Step
from waypost.nodes.state import AgentState, Proposal
from waypost.plain import plain
from waypost.records import Usage
from waypost.tools.toolbox import Toolbox, wire_name

OVERFLOW_TRIES = 4


async def plan(agent: Spec, state: AgentState) -> dict[str, Any]:
    step = Step(agent, state, "plan")
    before = step.messages[:]
    if not step.progress or step.progress["run"] != step.attempt.run_id or step.progress["done"]:
        await goal.take_up(step)
    if step.progress["calls"]:
        return {}
    if step.attempt.interjections and step.scope.is_whole_run:
        await goal.interject(step)
    if step.progress["answer"] is None and not await step.is_at_limit():
        await _take_turn(step)
    update = step.update()
    if step.messages != before:
        update["messages"] = [RemoveMessage(REMOVE_ALL_MESSAGES), *step.messages, *step.added]
    return update


async def _take_turn(step: Step) -> None:
    progress = step.progress
    try:
        with step.scope.turn():
            thought = await _ask(step)
    except OutOfTime:
        return
    step.scope.charge(Usage(turns=1))
    progress["turn"] += 1
    progress["broken"] = False
    reply = drafts.as_draft(thought.message) if step.agent.screens_answer else thought.message
    step.add(reply, shown=False)  # An answer is shown once it has passed the guards and the review.
    if calls := calls_of(reply):
        _show(step, reply)
        keys = (f"{step.scope.place}{progress['turn']}.{position}" for position in range(len(calls)))
        proposals = list(map(_proposal, keys, calls))
        # A plan is signed off before anything that was proposed with it runs.
        progress["calls"] = sorted(proposals, key=lambda call: call["name"] != builtins.PLAN)
    else:
        _take_answer(step, reply)


async def _ask(step: Step) -> Thought:
    """Ask for this turn. If the prompt proves too long, or holds something that is refused, change it and ask again.

    Each remedy is kept in `mishaps["budgets"]`: a smaller budget, or what to withhold.
    """
    agent, scope, progress = step.agent, step.scope, step.progress
    turn = progress["turn"] + 1
    key = f"{scope.place}{turn}"
    mishaps: dict[str, Any] = {"hints": scope.all_hints, "budgets": []}
    if may_be_recorded(scope) and await scope.recorded(key):  # Rebuild the prompt that was answered.
        mishaps = await scope.kept(f"{turn}:mishaps") or {"hints": {}, "budgets": []}
    present = {message.id for message in step.messages} if mishaps["hints"] else ()
    if hints := [hint for name, text in mishaps["hints"].items() if (hint := note(name, text)).id not in present]:
        step.messages += hints
        scope.keep(f"{turn}:mishaps", mishaps := mishaps | {"hints": dict(mishaps["hints"])})
    toolbox = await step.toolbox()
    for tries in count():
        asked = await prompt.build(step, f"summary{tries}")
        if tries == len(mishaps["budgets"]):
            try:
                used = step.tally.call_ids
                if agent.examples:
                    used = used | {call["id"] for message in agent.examples for call in calls_of(message)}
                mend = partial(_mended, toolbox, used, f"{step.attempt.position}/{key}")
                return await think(scope, agent.models, asked, key, stream=True, mend=mend)
            except ModelFailed as error:
                if (remedy := await _remedy(step, asked, error, mishaps["budgets"])) is None:
                    raise
                scope.keep(f"{turn}:mishaps", mishaps := mishaps | {"budgets": [*mishaps["budgets"], remedy]})
        if isinstance(remedy := mishaps["budgets"][tries], int):
            progress["budget"] = remedy
        else:
            step.messages = refusals.withheld(step.messages, *remedy)
            scope.emit(payloads.Withheld(what=remedy[0], ids=remedy[1]))
    raise AssertionError("The last try returns or raises.")


async def _remedy(step: Step, asked: Prompt, error: ModelFailed, tried: list[Any]) -> int | refusals.Suspects | None:
    if error.kind in refusals.REFUSALS:
        return await refusals.suspects(step, [each[0] for each in tried if not isinstance(each, int)])
    if error.kind == "overflow" and sum(isinstance(each, int) for each in tried) < OVERFLOW_TRIES - 1:
        return (count_messages(asked.messages) + count_data(asked.tools)) * 7 // 10
    return None


def _mended(toolbox: Toolbox, used: set[str], seed: str, reply: AIMessage) -> AIMessage:
    """The reply with call ids and names that providers will take back in the next prompt."""
    if any(wire_name(call["name"] or "") != call["name"] for call in calls_of(reply)):
        renamed = {
            kind: [call | {"name": toolbox.accepted(call["name"] or "")} for call in getattr(reply, kind)]
            for kind in ("tool_calls", "invalid_tool_calls")
        }
        reply = reply.model_copy(update=renamed)
    return with_unique_ids(reply, used, seed)


def _show(step: Step, reply: AIMessage) -> None:
    for message in drafts.visible(reply):
        step.show(message)


def _proposal(key: str, call: Any) -> Proposal:
    error, args = None, {}
    if call.get("type") == "invalid_tool_call" or not isinstance(call["args"], dict):
        error = call.get("error") or "The arguments are not a JSON object."
    else:
        try:
            args = plain(call["args"])
        except InvalidInput as problem:
            error = str(problem)
    return Proposal(key=key, id=call["id"], name=plain(call["name"] or ""), args=args, error=plain(error))


def _take_answer(step: Step, reply: AIMessage) -> None:
    progress, text = step.progress, answer_text(reply)
    if progress["needs_plan"] and progress["turn"] == 1:
        problem = f"Make a plan with {builtins.PLAN} first."
    else:
        try:
            builtins.accept_answer(step, find_json(text) if step.agent.output else text, reply.id)
            progress["invalid"] = 0
            return
        except (InvalidInput, ValueError) as error:
            problem = f"That answer does not fit: {str(error).rstrip('.')}. Correct it and call {builtins.ANSWER}."
    _show(step, reply)
    step.tell("invalid", problem)
    progress["failures"] += 1
    progress["invalid"] += 1
