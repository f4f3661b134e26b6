"""Taking up a new goal: mend the history, screen the input, recall memories and choose tools."""

from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage

from waypost import payloads
from waypost.memory.history import is_note, repaired
from waypost.nodes import guards, memories
from waypost.nodes.prompt import briefing
from waypost.nodes.spec import Step
from waypost.nodes.state import Answer, fresh
from waypost.plain import digest, plain
from waypost.storage import steps
from waypost.storage.recalls import RECALLED
from waypost.tools.toolbox import Toolbox

HEARD = "heard"
"""A kind of value: the goal of an agent in a workflow as its guards left it, and the digest of what it was given."""
MANY_TOOLS = 20
OFFERED_TOOLS = 10


async def take_up(step: Step) -> None:
    """Start the progress afresh. If a guard refuses the input, its safe reply becomes the answer."""
    agent, attempt, scope = step.agent, step.attempt, step.scope
    earlier = step.progress or None
    progress = step.progress = fresh(attempt.run_id, earlier)
    step.messages = repaired(step.messages)
    given = {message.id: message for message in step.messages}
    if guards.guarding(agent.guards, "input") and not await _screen(step, earlier and earlier["seen"]):
        return
    said = [message for message in step.messages if isinstance(message, HumanMessage) and not is_note(message)]
    request = said[-1].text if said else ""
    progress["goal"] = said[-1].id if said else None
    progress["seen"] = step.messages[-1].id if step.messages else None
    progress["needs_plan"] = agent.planning == "always"
    if progress["summary"] and not progress["briefing"]:
        progress["briefing"] = briefing(progress)
    name = f"goal{progress['turn']}"
    progress["budget"] = await scope.kept(f"{name}:budget")
    if attempt.replayed is None and (budget := attempt.services.gateway.prompt_budget(agent.models)):
        progress["budget"] = budget
        if budget < agent.limits.prompt_tokens:
            scope.keep(f"{name}:budget", budget)
    if said and scope.within is not None and (agent.memory or agent.crew):
        scope.keep(f"{name}:{HEARD}", plain([said[-1].id, request, digest(plain(given[said[-1].id].text))]))
    if agent.memory:
        progress["recalled"] = f"{name}:{RECALLED}"
        quotes = await scope.once(progress["recalled"], lambda: memories.recall(step, request, progress["quoted"]))
        progress["quoted"] = [(quote.before, list(quote.ids)) for quote in memories.quotes_in(quotes)]
    if len((toolbox := await step.toolbox()).specs) > MANY_TOOLS:
        # A follow-up such as "yes, do it" says little alone.
        recent = " ".join(message.text for message in said[-3:])
        before = [each for each in (earlier and earlier["offered"]) or () if each in toolbox.specs]
        progress["offered"] = await scope.once(f"{name}:tools", lambda: _choose(step, toolbox, recent, before))


async def interject(step: Step) -> None:
    """Add what the user says at this point of a fork."""
    name, last = step.key("said"), step.messages[-1].id
    text = step.attempt.interjections.get(str(step.progress["turn"]))
    if text and last != name:
        step.messages.append(HumanMessage(text, id=name))
        step.show(step.messages[-1])
        await _screen(step, last)


async def _screen(step: Step, seen: str | None) -> bool:
    ids = [message.id for message in step.messages]
    start = ids.index(seen) + 1 if seen in ids else 0
    for index, message in enumerate(step.messages[start:], start):
        if message.type in ("ai", "tool") or is_note(message):
            continue
        try:
            content = await guards.screen(step.scope, step.agent.guards, "input", plain(message.content))
        except guards.Refused as refusal:
            _refuse(step, index, str(refusal))
            return False
        if content != message.content:
            step.messages[index] = message.model_copy(update={"content": content})
            step.show(step.messages[index])
    return True


def _refuse(step: Step, index: int, reply: str) -> None:
    """Answer with the guard's reply. Later turns see neither the refused message nor those that came after it."""
    blank: BaseMessage = step.messages[index].model_copy(update={"content": "[A guard refused this message.]"})
    step.messages[index:] = [blank]
    message = AIMessage(reply, id=f"{step.attempt.run_id}:{step.key('refusal')}")
    step.add(message, shown=False)
    step.progress["seen"] = blank.id
    # A typed agent has no safe answer to give. Its run fails, once this is checkpointed.
    stage: Any = "refused" if step.agent.output else "signed"
    step.progress["answer"] = Answer(value=reply, message=message.id, stage=stage, is_changed=False)


async def _choose(step: Step, toolbox: Toolbox, request: str, before: list[str]) -> Any:
    """The tools that fit best. The previous goal's stay while there is room, so that the offer changes little."""
    rates = await step.attempt.services.store.db.read(steps.success_rates)
    success = {name: rates[tool.name] for name, tool in toolbox.by_wire_name.items() if tool.name in rates}
    chosen = toolbox.index.best(request, OFFERED_TOOLS, success)
    if (both := list(dict.fromkeys([*before, *chosen]))) == before or len(both) <= MANY_TOOLS:
        chosen = both
    step.scope.emit(payloads.ToolsOffered(tools=chosen))
    return chosen
