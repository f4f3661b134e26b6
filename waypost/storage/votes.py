"""Deciding a request that has an `Approval`. Seats are checked in the transaction that stores the vote."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from waypost import payloads
from waypost.approvals import USER, Approval, Vote
from waypost.errors import Forbidden
from waypost.plain import digest, dumps
from waypost.records import Request, moment
from waypost.storage import requests
from waypost.storage.requests import Ask
from waypost.storage.runs import RunTx

_NEED_EVERY_SEAT = ("approved", "answered", "retry")
_ABSENT = object()


def decide(run: RunTx, request: Request, state: str, value: Any, by: str | None, groups: Sequence[str]) -> Request:
    """Store one person's decision. The request stays open while a yes has seats left to fill."""
    approval = request.approval
    vote = request.vote(by or "", groups, moment(run.tx.now))
    if approval is None:
        if state == "approved":
            _store(run, request, [vote])
        return requests.settle(run, request, state, value, by)
    if approval.by and not (by and approval.has_seat_for(vote, request.user)):
        raise _no_seat(request, by)
    if state not in _NEED_EVERY_SEAT:
        return requests.settle(run, request, state, value, by)
    if state == "approved" and value is not None and _changes(request, value):
        _cast(run, request, [vote], value, is_edit=True)
        return requests.settle(run, request, "edited", value, by)
    # Those who answer a question must give the same answer. Another one starts the count again.
    value = value if state == "answered" else None
    request = request if dumps(request.value) == dumps(value) else replace(request, votes=())
    if not request.may_decide(vote.by, groups, vote.at):
        raise _no_seat(request, by)
    return _count(run, request, vote, state, value)


def ask(run: RunTx, asked: Ask) -> Request:
    """`requests.ask`, which also follows up an edit. It is for requests with no approval rule to ask about the edit."""
    request = requests.ask(run, asked)
    return succeed(run, request, asked) if request.state == "edited" else request


def succeed(run: RunTx, request: Request, asked: Ask, *, is_gated: bool = True) -> Request:
    """After an edit, a new request takes the old one's place, with only the editor's vote."""
    requests.spend(run, request)
    successor = requests.ask(run, replace(asked, args=request.value))
    editor = request.votes[-1] if request.votes else Vote(request.decided_by or "", (), moment(run.tx.now))
    # A vote by escalation still counts after the edit, unless the edit changed who must approve.
    vote = replace(editor, is_escalated=editor.is_escalated and asked.approval == request.approval)
    approval = successor.approval or Approval()
    if is_gated and not approval.by and request.approval and request.approval.by and vote.by == request.user:
        return successor  # The user could confirm their own call, but an approver must decide their edit.
    return _count(run, successor, vote, "approved", None) if approval.has_seat_for(vote, request.user) else successor


def edited_args(request: Request, proposed: Any) -> Any:
    """The arguments that an approved request stands for, if a person changed them."""
    args = request.args if request.value is None else request.value
    return None if request.value is None and digest(args) == digest(proposed) else args


def _count(run: RunTx, request: Request, vote: Vote, state: str, value: Any) -> Request:
    votes = [*request.votes, vote]
    request = _cast(run, request, votes, value, is_edit=False)
    if request.approval and request.approval.seats_left(votes, request.user):
        run.tx.run("UPDATE requests SET value = :value WHERE id = :id", id=request.id, value=dumps(value))
        requests.list_seats(run, request)
        return replace(request, value=value)
    return requests.settle(run, request, state, value, vote.by or None)


def _cast(run: RunTx, request: Request, votes: list[Vote], value: Any, *, is_edit: bool) -> Request:
    _store(run, request, votes)
    voted = payloads.Voted(
        request=request.id,
        kind=request.kind,
        tool=request.tool,
        by=votes[-1].by or None,
        groups=list(votes[-1].groups),
        is_edit=is_edit,
        args=value if is_edit else None,
        value=None if is_edit else value,
    )
    run.emit(voted, request.worker)
    return replace(request, votes=tuple(votes))


def _store(run: RunTx, request: Request, votes: list[Vote]) -> None:
    run.tx.run("UPDATE requests SET votes = :votes WHERE id = :id", id=request.id, votes=requests.stored_votes(votes))


def _changes(request: Request, args: dict[str, Any]) -> bool:
    """Whether the arguments differ from those that were shown. Changing one that is not editable is refused."""
    assert request.approval is not None
    shown = request.args or {}
    changed = sorted(name for name in {*shown, *args} if shown.get(name, _ABSENT) != args.get(name, _ABSENT))
    if locked := [name for name in changed if name not in request.approval.editable]:
        allowed = f"only {', '.join(request.approval.editable)}" if request.approval.editable else "nothing"
        raise Forbidden(
            f"An approver may change {allowed} in request {request.id}, and this changes {locked[0]}. "
            "Approve it as it is, or reject it with a reason."
        )
    return bool(changed)


def _no_seat(request: Request, by: str | None) -> Forbidden:
    wanted = " or ".join("its own user" if seat == USER else seat for seat in request.open_seats)
    if by is None:
        return Forbidden(f"Request {request.id} needs a decision from {wanted}. Say who decides, with by= and groups=.")
    if any(vote.by == by for vote in request.votes):
        return Forbidden(f"{by} has approved request {request.id} already. It needs another person, from {wanted}.")
    why = "is the run's own user" if by == request.user else "has no seat"
    return Forbidden(f"{by} {why}, so cannot decide request {request.id}. It needs someone from {wanted}.")
