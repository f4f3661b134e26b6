"""Deciding a request: once, with a verb that fits its kind, and with a value that fits its schema."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from waypost import payloads
from waypost.errors import AlreadyDecided, Expired, Forbidden, InvalidInput
from waypost.plain import dumps
from waypost.records import Request
from waypost.runs.lifecycle import check_code, successor
from waypost.storage import calls, requests, steps, votes
from waypost.storage.database import Row, Tx
from waypost.storage.requests import DECISIONS
from waypost.storage.runs import RunStore, RunTx, stored_events

if TYPE_CHECKING:
    from waypost.graphs.definition import Definition

T = TypeVar("T")

OUTCOMES = ("happened", "retry", "abandon")
_VERBS = {
    "approval": ("approve", "reject"),
    "question": ("answer", "reject"),
    "stuck": ("approve", "answer", "reject"),
    "unknown_outcome": ("resolve",),
}
_SAID = {
    "happened": "settled as having happened",
    "did_not_happen": "settled by the call's own error",
    "retry": "settled with a retry",
    "abandon": "abandoned",
    "closed": "closed, because its run no longer needs it,",
    "edited": "replaced by a request for the arguments as edited",
}


@dataclass(frozen=True)
class Decision:
    """`state` is what the request becomes. `value` is the edited arguments, reason, answer or result."""

    verb: str
    state: str
    value: Any
    by: str | None
    groups: tuple[str, ...] = ()


@dataclass
class _Overdue(Exception):
    """A request's time has run out, and that is not stored yet."""

    request: Request


@dataclass
class _Refused(Exception):
    """A decision was forbidden, and that is not stored yet."""

    request: Request
    decision: Decision
    error: Forbidden


def check(request: Request, decision: Decision, definition: "Definition | None") -> None:
    """Raise if the decision cannot be taken. This may run the user's validators, so not in a transaction."""
    _check_open(request)
    allowed = (request.schema or {}).get(DECISIONS) or ()
    is_response = request.kind == "approval" and decision.verb == "answer" and "respond" in allowed
    if decision.verb == "answer" and decision.value is None and (is_response or request.kind == "stuck"):
        # Votes are told apart by their values, and an approval has none.
        raise InvalidInput(f"The answer is empty, so request {request.id} stays open. Give one, or approve it.")
    if is_response:  # A person answers in the tool's place.
        return
    verbs = _VERBS[request.kind]
    if decision.verb not in verbs:
        how = ' with "happened", "retry" or "abandon"' if verbs == ("resolve",) else ""
        raise InvalidInput(
            f"Request {request.id} is of kind {request.kind}, which {decision.verb} does not fit. "
            f"Use {' or '.join(verbs)}{how}."
        )
    edited = decision.verb == "approve" and decision.value is not None
    if allowed and ("edit" if edited else decision.verb) not in allowed:
        raise InvalidInput(f"Request {request.id} allows only: {', '.join(allowed)}.")
    if edited and (request.schema is None or not isinstance(decision.value, dict)):
        raise InvalidInput(f"Request {request.id} takes {'no args' if request.schema is None else 'args as a dict'}.")
    if request.schema is not None and (edited or decision.verb == "answer"):
        try:
            _check_value(request, decision.value, definition)
        except InvalidInput as error:
            raise InvalidInput(f"That does not fit request {request.id}, which stays open: {error}.") from error


async def commit(store: RunStore, run: str | Callable[[Tx], Row], work: Callable[[RunTx], T]) -> T:
    """Commit `work`, which calls `apply`.

    An expiry is stored before anyone is told of it, since a vote that was cast in time may still be on its way.
    """
    while True:
        try:
            return await store.change(run, work, "decision")
        except _Overdue as overdue:
            request = overdue.request
            await store.change(request.run_id, partial(_expire, request_id=request.id), "wake")
        except _Refused as refused:
            decision = refused.decision
            verb = "edit" if decision.verb == "approve" and decision.value is not None else decision.verb
            await note_refusal(store, refused.request, verb, decision.by, decision.groups, refused.error)
            raise refused.error from None


async def note_refusal(
    store: RunStore, request: Request, verb: str, by: str | None, groups: tuple[str, ...], error: Forbidden
) -> None:
    """Each person's attempt with each verb is stored once, so that repeating it cannot fill the database."""

    def note(run: RunTx) -> None:
        earlier = stored_events(run.tx, run.id, payloads.Refused).values()
        if not any((each.request, each.by, each.verb) == (request.id, by, verb) for each in earlier):
            refused = payloads.Refused(request=request.id, by=by, verb=verb, groups=groups, reason=str(error))
            run.emit(refused, request.worker)

    await store.change(request.run_id, note, "refusal")


def apply(run: RunTx, request_id: str, decision: Decision, definition: "Definition | None") -> Request:
    request = requests.find(run.tx, request_id)
    if requests.is_overdue(request, run.tx.now):
        raise _Overdue(request)
    _check_open(request)
    is_over = run["status"] in ("completed", "cancelled") or (run["status"] == "failed" and successor(run))
    if is_over and decision.state == "retry":
        raise InvalidInput(f'Run {run.id} has ended, so the call cannot be tried again. Use "happened" or "abandon".')
    # Saying no must stay possible when the code that the call was made for is gone.
    if definition and decision.state not in ("rejected", "happened", "abandon"):
        check_code(run, definition)
    try:
        decided = votes.decide(run, request, decision.state, decision.value, decision.by, decision.groups)
    except Forbidden as error:
        raise _Refused(request, decision, error) from None
    if request.about == "call" and decided.state != "open":
        _apply_to_call(run, request, decision)
    return decided


def take_back(run: RunTx, approved: Request) -> None:
    """Put a request back in the inbox, if the code that it was approved with could not make the call.

    Only running a workflow or an MCP server shows that a tool has changed, and by then the approval is stored.
    """
    stands = approved.about == "call" and requests.standing(run, approved.key, approved.kind) == approved
    # It is waiting if an approval that came at the same time was taken back first.
    if stands and run["status"] in ("queued", "waiting") and steps.get(run, approved.key).state == "held":
        requests.reopen(run, approved)
        if run["status"] == "queued":
            run.set(error=None)
            run.move(payloads.Waiting())


def _expire(run: RunTx, request_id: str) -> None:
    if requests.is_overdue(request := requests.find(run.tx, request_id), run.tx.now):
        requests.settle(run, request, "expired")


def _apply_to_call(run: RunTx, request: Request, decision: Decision) -> None:
    call = steps.get(run, request.key)
    if request.kind == "unknown_outcome":
        requests.spend(run, request)
    match decision.state:
        case "rejected":
            calls.refuse(run, call, "rejected", decision.value)
        case "happened":
            calls.finish(run, call, "done", decision.value, note="A person confirmed that this call happened.")
        case "abandon":
            calls.finish(run, call, "abandoned", "It may have happened; a person chose not to find out.")
        case "retry":
            steps.update(run, call, state="ready", output=None, detail=dumps(call.details | {"cleared": call.attempt}))


def _check_open(request: Request) -> None:
    see = f"See `waypost show {request.run_id}`."
    if request.state == "expired":
        raise Expired(
            f"Request {request.id} expired at {request.expires_at:%Y-%m-%d %H:%M:%S} UTC, "
            "which counts as rejected. To ask again, resume its run if that has failed, and otherwise tell its agent "
            f"to try again. {see}"
        )
    if request.state != "open":
        by = f" by {request.decided_by}" if request.decided_by else ""
        how = _SAID.get(request.state, request.state)
        raise AlreadyDecided(
            f"Request {request.id} was already {how}{by} at {request.decided_at:%Y-%m-%d %H:%M} UTC. {see}"
        )


def _check_value(request: Request, value: Any, definition: "Definition | None") -> None:
    from waypost.tools import declared, foreign
    from waypost.tools.schemas import check_against, without

    assert request.schema is not None
    tool = None
    if definition and request.kind == "approval" and request.tool:
        try:
            tool = definition.tool_at(request.worker, request.tool)
        except LookupError:
            tool = declared.in_code_of(definition, request.tool)
    checker = tool and foreign.checker_of_edits(tool, request.args)
    is_tools_schema = tool and without(tool.parameters.schema, "description") == without(request.schema, "description")
    if not (checker and is_tools_schema):
        check_against(request.schema, value)
    # Middleware asks with a schema of its own. Any node can ask as it does, about something of the same name.
    is_about_it = tool and request.about != "call" and {*request.args} <= {*tool.parameters.schema["properties"]}
    if checker and (is_tools_schema or is_about_it):
        checker.check(value)
