"""Asking a tool's approval rule about a call, and holding the call for as long as the rule raises."""

import re
from copy import deepcopy
from typing import Any, SupportsInt

from waypost.approvals import Approval
from waypost.engine.control_flow import Failed
from waypost.engine.scope import Scope
from waypost.errors import InvalidInput, describe
from waypost.plain import digest, plain, shorten
from waypost.storage import requests, steps
from waypost.storage.requests import Ask
from waypost.storage.runs import RunTx
from waypost.storage.steps import Identity
from waypost.telemetry.masking import mask_secrets
from waypost.tools import made_defaults
from waypost.tools.admission import Arguments, Call, Gate, Held
from waypost.tools.context import ToolContext
from waypost.tools.definition import Tool
from waypost.tools.invoking import consult

RULE_SECONDS = 30


async def judged(scope: Scope, tool: Tool, args: dict[str, Any], step: Identity) -> Arguments:
    """The arguments with what the rule says about them. It raises `InvalidInput` if they do not fit."""
    checked, reason, needs = made_defaults.check(tool, args), f"{tool.name} needs approval.", tool.approval
    try:
        if callable(needs):
            context = ToolContext.of(scope.attempt, step)
            needs = await consult(scope.attempt.services, needs, RULE_SECONDS, deepcopy(checked.values), context)
        if isinstance(needs, Approval):
            return Arguments(args, checked, Gate(needs.reason or reason, needs))
        if needs and not isinstance(needs, SupportsInt | re.Match):  # As True, a group's name would let anyone decide.
            raise InvalidInput(
                f"It returned {shorten(repr(needs), 80)}. Return Approval(by=...) to name who approves, or a bool."
            )
        return Arguments(args, checked, Gate(reason) if needs else None)
    except Exception as error:
        what = mask_secrets(shorten(plain(describe(error)), 300)).rstrip(".")
        why = f"Nobody can approve {tool.name}, because its approval rule failed: {what}."
        return Arguments(args, checked, Gate(why, has_raised=True))


def hold_while_broken(run: RunTx, call: Call) -> Held | Failed | None:
    """A call whose approvers are not known does not reach the gate. Its run is stuck, and going on asks the rule again.

    A rule that raises about a call whose approvers are on the record changes nothing.
    """
    if not callable(call.tool.approval) or isinstance(call.edit, str):
        return None
    key, arguments = f"{call.key}:rule{':edit' if call.edit else ''}", call.edit or call.proposed
    if (request := requests.standing(run, key, "stuck")) and request.state != "open":
        requests.spend(run, request)
        if request.state == "rejected":
            return Failed(f"{request.reason} {request.decided_by or 'A person'} ended the run.")
    if (gate := arguments.gate) and gate.has_raised and _needs_its_rule(run, call):
        reason = f"{gate.reason} Once the rule is mended, go on to ask it again."
        return Held([requests.ask(run, Ask(key, "stuck", "rule", reason, call.step.worker)).id])
    if request and request.state == "open":
        requests.settle(run, request, "closed")
    return None


def _needs_its_rule(run: RunTx, call: Call) -> bool:
    entry = steps.find(run.tx, run.id, call.key)
    if entry is None or entry.may_retry:
        return True
    return isinstance(call.edit, Arguments) and digest(call.edit.given) != digest(entry.args)
