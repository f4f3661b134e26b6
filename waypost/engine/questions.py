"""`interrupt()` as a step: its value becomes a request, and the decision becomes what it returns."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from waypost.approvals import Approval
from waypost.engine.control_flow import Failed, Parked
from waypost.engine.fingerprints import of_text
from waypost.engine.scope import Scope
from waypost.engine.tasks import Step, question_keys
from waypost.errors import InvalidInput, ToolError
from waypost.plain import as_text, digest, dumps, loads, plain, shown
from waypost.records import Request
from waypost.storage import requests, steps, votes
from waypost.storage.requests import DECISIONS, Ask
from waypost.storage.runs import RunTx

_ALL_DECISIONS = ["approve", "edit", "reject"]
_ASKED_OTHERWISE = (
    "(An earlier answer was given to other words, so it does not apply. If that keeps happening, the node makes an id "
    "or a random value each time that it runs: take it from the graph's state.)"
)


def answer_to(scope: Scope, asked: Any, schema: Any, fits: Callable[[Any], bool] = lambda _: True) -> Any:
    """What `interrupt(asked)` returns, or `Parked`. It does not wait for the database, so any code may call it."""
    assert scope.task is not None
    task, attempt = scope.task, scope.attempt
    value, schema = _plain(asked), shown(schema)
    step = scope.reach("question", "interrupt", of_text(dumps(value), digest(value, size=6)))
    asks = _asks(scope, step, value, schema)
    if not step.recorded and task.has_unused_answer(step):
        asks = [replace(ask, reason=f"{ask.reason} {_ASKED_OTHERWISE}") for ask in asks]
    decided, waiting = [], []
    for ask in asks:
        row = task.requests.get(ask.key)
        # A validator of the user's can refuse an answer that fitted the schema.
        is_refused = row and row["state"] == "answered" and ask.kind == "question" and not fits(loads(row["value"]))
        if row and is_refused:
            attempt.journal.stage(partial(requests.spend, request=requests.as_request(row)))
        if row and not (row["spent"] or is_refused) and row["state"] not in ("open", "edited"):
            decided.append(requests.as_request(row))
        elif row and row["state"] == "open":
            waiting.append(row["id"])
        else:
            waiting.append(requests.request_id(attempt.run_id, ask.key, ask.kind, row["attempt"] + 1 if row else 0))
    error: Exception | None = None
    if waiting:
        attempt.journal.stage(partial(_open, step=step, asks=asks, is_batch=_is_batch(value)))
        attempt.flush_soon()
        error = Parked(waiting)
    elif decided[0].kind == "question" and decided[0].state != "answered" and schema is not None:
        why = f"{decided[0].decided_by or 'A person'} declined a question that needs an answer: {decided[0].reason}"
        if task.tool:
            raise ToolError(why)
        attempt.journal.stage(lambda run: requests.spend(run, decided[0]))  # A resume asks again.
        error = Failed(why)
    if error:
        task.note(step, error)
        raise error
    if decided[0].kind == "question":
        return decided[0].value if decided[0].state == "answered" else None
    decisions = [_decision(request, ask) for request, ask in zip(decided, asks, strict=True)]
    return {"decisions": decisions} if _is_batch(value) else decisions[0]


def _open(run: RunTx, step: Step, asks: list[Ask], is_batch: bool) -> None:
    steps.begin(run, step.id, detail=str(len(asks)) if is_batch else None)
    for ask in asks:
        votes.ask(run, ask)


def _plain(value: Any) -> Any:
    try:
        return plain(value)
    except InvalidInput:
        return shown(value)


def _asks(scope: Scope, step: Step, value: Any, schema: Any) -> list[Ask]:
    assert scope.task is not None
    question = replace(requests.interruption(step.key, scope.worker, value, schema), tool=scope.task.tool)
    if _is_batch(value):
        configs = {config.get("action_name"): config for config in value.get("review_configs", ())}
        actions = value["action_requests"]
        return [
            _approval(scope, replace(question, key=key), action, configs.get(action["name"], {}))
            for key, action in zip(question_keys(step.key, len(actions)), actions, strict=True)
        ]
    if isinstance(value, dict) and value.get("type") == "tool_approval":
        allowed = schema.get("discriminator", {}).get("mapping") if schema else None
        return [_approval(scope, question, value, {"allowed_decisions": list(allowed)} if allowed else {})]
    return [with_approvers(scope, question)]


def with_approvers(scope: Scope, asked: Ask) -> Ask:
    """Address a graph's question or breakpoint to the approvers that its workflow names."""
    rule = scope.rules.approvers
    about = asked.args if asked.kind == "question" or asked.tool is None else {"name": asked.tool, "args": asked.args}
    try:
        approval = rule(about) if callable(rule) else rule
        if approval and not isinstance(approval, Approval | bool):
            raise InvalidInput(f"The workflow's approvers= returned {approval!r}. Return Approval(by=...) or None.")
    except Exception as error:
        raise Failed(error) from error  # Without the rule's answer, nobody may be asked.
    if not isinstance(approval, Approval):
        # A call that needs no seats as it is may need them once it is edited, so the rule must be asked then.
        is_editable = callable(rule) and asked.kind == "approval" and asked.tool and isinstance(asked.args, dict)
        return replace(asked, approval=Approval(editable=list(asked.args))) if is_editable else asked
    return replace(asked, approval=approval, reason=approval.reason or asked.reason)


def _is_batch(value: Any) -> bool:
    """Whether this is the pause of `create_agent`'s human-in-the-loop middleware, which lists several calls."""
    actions = value.get("action_requests") if isinstance(value, dict) else None
    return bool(actions) and isinstance(actions, list) and all(isinstance(a, dict) and "name" in a for a in actions)


def _approval(scope: Scope, base: Ask, action: dict[str, Any], config: dict[str, Any]) -> Ask:
    assert scope.task is not None
    schema = (config.get("args_schema") or {"type": "object"}) | {
        DECISIONS: config.get("allowed_decisions", _ALL_DECISIONS)
    }
    reason = action.get("description") or f"{action['name']} needs approval."
    asked = replace(
        base, kind="approval", reason=reason, tool=action["name"], args=action.get("args", {}), schema=schema
    )
    # The rule is asked about the call as it was last edited.
    row = scope.task.requests.get(asked.key)
    edited = requests.as_request(row).value if row and row["state"] == "edited" else None
    return replace(with_approvers(scope, replace(asked, args=edited or asked.args)), args=asked.args)


def _decision(request: Request, asked: Ask) -> dict[str, Any]:
    if request.state == "answered":
        return {"type": "respond", "message": as_text(request.value)}
    if request.state != "approved":
        return {"type": "reject"} | ({"message": request.value} if request.value else {})
    if (edited := votes.edited_args(request, asked.args)) is None:
        return {"type": "approve"}
    return {"type": "edit", "edited_action": {"name": request.tool, "args": edited}}
