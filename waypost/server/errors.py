"""Errors as HTTP replies, all of one shape."""

import logging
import math
from dataclasses import dataclass, field
from http import HTTPStatus

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from waypost import errors
from waypost.models.controls import Throttled
from waypost.plain import shorten, storable

logger = logging.getLogger("waypost")


class Unauthorized(errors.WaypostError):
    """The call has no valid token."""


class ProviderDown(errors.WaypostError):
    """The identity provider cannot be reached, or gives what cannot be used."""

    def __init__(self) -> None:
        super().__init__("The identity provider cannot be used now. Try again; the server's log has the cause.")


class Unsupported(errors.InvalidInput):
    """The LangGraph Server API has this, and Waypost does not."""


class Conflict(errors.WaypostError):
    """The call does not fit the state that its thread is in."""


_STATUS: dict[type[Exception], int] = {
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.AlreadyDecided: 409,
    errors.Busy: 409,
    errors.Incompatible: 409,
    Conflict: 409,
    errors.Expired: 410,
    errors.InvalidInput: 422,
    ProviderDown: 503,
}


@dataclass(frozen=True)
class Problem:
    status: int
    error: str
    detail: str
    headers: dict[str, str] = field(default_factory=dict)

    def as_json(self) -> JSONResponse:
        return JSONResponse({"error": self.error, "detail": storable(self.detail)}, self.status, self.headers)


def problem_of(error: Exception) -> Problem:
    name = type(error).__name__
    match error:
        case RequestValidationError() if isinstance(error.body, bytes):
            return Problem(422, "InvalidInput", "The body must be JSON, sent with `Content-Type: application/json`.")
        case RequestValidationError():
            first = error.errors()[0]
            where = shorten(".".join(map(str, first["loc"])), 100)
            cause = "this server has no such option" if first["type"] == "extra_forbidden" else first["msg"]
            return Problem(422, "InvalidInput", f"{where}: {cause}. See /openapi.json.")
        case HTTPException(status_code=400, __cause__=ValueError() | RecursionError() as cause):
            why = shorten(str(cause).partition(";")[0], 200)  # What follows is Python's advice to a programmer.
            return Problem(422, "InvalidInput", f"The body cannot be read: {why}. Send plain JSON, in UTF-8.")
        case HTTPException():
            phrase = HTTPStatus(error.status_code).phrase
            unrouted = error.status_code in (404, 405) and error.detail == phrase
            detail = "Waypost does not serve this path with this method. /openapi.json lists what it does."
            headers = dict(error.headers or {})
            return Problem(error.status_code, phrase.replace(" ", ""), detail if unrouted else error.detail, headers)
        case errors.StorageError():
            logger.error("%s", error)  # It names the database, which is no business of the caller's.
            return Problem(503, name, "The database cannot be used now. Try again.", {"Retry-After": "5"})
        case Throttled():
            return Problem(429, name, str(error), {"Retry-After": str(math.ceil(error.retry_after or 1))})
        case Unauthorized():
            return Problem(401, name, str(error), {"WWW-Authenticate": "Bearer"})
    return Problem(next((code for kind, code in _STATUS.items() if isinstance(error, kind)), 400), name, str(error))
