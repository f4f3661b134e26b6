"""The ways out of a graph before its end. LangGraph lets parallel nodes finish after any of them."""

from collections.abc import Iterable

from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.types import Interrupt

from waypost.errors import Incompatible, StorageError
from waypost.plain import digest
from waypost.storage.journal import LeaseLost
from waypost.storage.resting import WAITS, waits_in

OPEN_CALL_ADVICE = "Go on with the earlier code, or cancel the run. If the call is in the inbox, you can reject it."


class Parked(GraphInterrupt):
    """Nothing can go on until one of these waits is settled."""

    def __init__(self, wait_ids: Iterable[str]) -> None:
        self.wait_ids = list(dict.fromkeys(wait_ids))
        super().__init__([Interrupt(value={WAITS: self.wait_ids}, id=digest(self.wait_ids))])


class Stopped(GraphBubbleUp):
    """The run is being paused, or handed to another owner."""

    ls_run_status = "interrupted"  # LangSmith's mark for an exception that is no error.


class Failed(GraphBubbleUp):
    """The run ends as failed, and no supervisor should try the task again."""

    def __init__(self, error: Exception | str) -> None:
        super().__init__(str(error))
        self.error = error


class GivenUp(Failed):
    """A person ended a stuck agent or task."""


class Unrepeatable(Incompatible):
    """The same code took another course when it ran again, so no other worker would do better."""


def as_halt(error: BaseException | None) -> Exception | None:
    """The error, if it is a wait, a stop or a fault of the whole run. Code may neither catch nor record one."""
    if isinstance(error, GraphInterrupt):
        return Parked(ids) if error.args and (ids := waits_in(error.args[0])) else None
    return error if isinstance(error, Stopped | Failed | LeaseLost | StorageError) else None


def joined(earlier: Exception | None, later: Exception) -> Exception:
    """Combine two halts into one. A failure wins over a stop, and a stop over a wait."""
    if earlier is None:
        return later
    if isinstance(earlier, Parked) and isinstance(later, Parked):
        return Parked([*earlier.wait_ids, *later.wait_ids])
    return max(
        earlier, later, key=lambda halt: 0 if isinstance(halt, Parked) else 1 if isinstance(halt, Stopped) else 2
    )
