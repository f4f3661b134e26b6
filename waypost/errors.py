"""Every error that Waypost raises on purpose. Each message names the thing, the cause and the next step."""


class WaypostError(Exception):
    """The base of all of Waypost's errors."""


class NotFound(WaypostError):
    """No run, request, workflow or memory has that name."""


class InvalidInput(WaypostError):
    """An argument, a setting or a file cannot be used as given."""


class AlreadyDecided(WaypostError):
    """The request is no longer open."""


class Expired(WaypostError):
    """The request ran out of time, which counts as a rejection."""


class Busy(WaypostError):
    """A live owner has the run, or the thread has an unfinished run."""


class Incompatible(WaypostError):
    """The code changed under a paused run, or the database is from a newer release."""


class Forbidden(WaypostError):
    """The caller lacks the role or the approval for this."""


class StorageError(WaypostError):
    """The database cannot be read or written. What was committed before is intact."""


class ModelFailed(WaypostError):
    """No model gave a usable reply.

    `kind` is one of: auth, not_found, bad_request, rate_limit, unavailable, timeout, overflow, filtered,
    empty, cut_off, invalid_output.
    """

    def __init__(self, message: str, kind: str = "unavailable") -> None:
        super().__init__(message)
        self.kind = kind


class NotCompleted(WaypostError):
    """`Run.result()` was called on a run that has no result."""


class WaitTimeout(WaypostError, TimeoutError):
    """`wait` gave up. The run goes on."""


class ToolError(WaypostError):
    """Raised by a tool to say that nothing happened. The message goes to the model."""


class Rejected(ToolError):
    """Raised in a workflow's own node when a person rejected its call, or the request expired."""


class Abandoned(WaypostError):
    """Raised in a workflow's own node when a person abandoned its call, which may have happened."""


def describe(error: BaseException) -> str:
    """One line about any error. Waypost's own speak for themselves; others need their type."""
    text = " ".join(str(error).split())
    if isinstance(error, WaypostError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
