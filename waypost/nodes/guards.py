"""Guards: the user's own checks on what goes into an agent and what comes out."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from waypost import payloads
from waypost.engine.scope import Scope
from waypost.engine.services import Services
from waypost.errors import InvalidInput
from waypost.plain import storable
from waypost.spelling import checks_options
from waypost.telemetry.masking import mask
from waypost.tools.context import ToolContext
from waypost.tools.invoking import consult

Side = Literal["input", "answer"]
GUARD_SECONDS = 60


@checks_options
@dataclass(frozen=True)
class Guard:
    """A check on the text of an agent's input or answer.

    Attributes:
        check: `check(text)` or `check(text, ctx)` returns True or None to pass the text, other text to replace it, or
            False to refuse it. If it raises, the run fails, and can be resumed.
        on: Which text it reads.
        reply: What the user gets after a refusal.
    """

    check: Callable[..., Any]
    on: Literal["input", "answer", "both"] = "both"
    reply: str = "Sorry, I can't help with that."

    def __post_init__(self) -> None:
        if not callable(self.check) or self.on not in ("input", "answer", "both"):
            raise InvalidInput('Guard takes a function of the text, and on="input", "answer" or "both".')

    @classmethod
    def masking(cls, on: Literal["input", "answer", "both"] = "both") -> "Guard":
        """Mask emails, phone numbers, card numbers, national ids and keys."""
        return cls(mask, on)


class Refused(Exception):
    """A guard refused. The message is its safe reply."""


def guarding(guards: Iterable[Guard], side: Side) -> list[Guard]:
    return [guard for guard in guards if guard.on in (side, "both")]


async def screen(scope: Scope, guards: Iterable[Guard], side: Side, value: Any) -> Any:
    """Pass each text in plain data through the guards, or raise `Refused`."""
    if isinstance(value, list):
        return [await screen(scope, guards, side, item) for item in value]
    if isinstance(value, dict):
        if "type" in value and side == "input":  # A content block: an image's data is not text.
            return value | {"text": await screen(scope, guards, side, value["text"])} if "text" in value else value
        return {key: await screen(scope, guards, side, item) for key, item in value.items()}
    for guard in guarding(guards, side) if isinstance(value, str) else ():
        found = await check(scope.attempt.services, guard, value, ToolContext.of(scope.attempt))
        if found != value:
            name = getattr(guard.check, "__name__", type(guard.check).__name__)
            scope.emit(payloads.Guard(guard=name, on=side, action="refused" if found is None else "changed"))
        if found is None:
            raise Refused(guard.reply)
        value = found
    return value


async def check(services: Services, guard: Guard, text: str, context: ToolContext) -> str | None:
    """The text as one guard lets it pass, or None if it refuses."""
    found = await consult(services, guard.check, GUARD_SECONDS, text, context)
    if isinstance(found, str):
        return storable(found)
    return text if found is None or found else None
