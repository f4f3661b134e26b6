"""A LangGraph project's own `auth`: who calls, and what its handlers let them do."""

import inspect
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from langgraph_sdk import Auth
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.routing import BaseRoute, Match

from waypost.errors import Forbidden, InvalidInput
from waypost.graphs.auth_user import AuthUser
from waypost.server.access import Caller
from waypost.server.errors import Unauthorized

Filter = Mapping[str, Any]
"""What a handler demands of the metadata of a thread, an assistant or a cron."""

_PARAMETERS: dict[str, Callable[[Request], Any]] = {
    "request": lambda request: request,
    "scope": lambda request: request.scope,
    "path": lambda request: request.url.path,
    "method": lambda request: request.method,
    "path_params": lambda request: request.path_params,
    "query_params": lambda request: request.query_params,
    "headers": lambda request: dict(request.headers.raw),
    "authorization": lambda request: request.headers.get("authorization"),
}


class ProjectAuth:
    """Identifies callers by the project's function, only for `routes`: its handlers do not guard Waypost's API."""

    def __init__(self, auth: Any, where: str, routes: Sequence[BaseRoute]) -> None:
        if not isinstance(auth, Auth):
            raise InvalidInput(f"{where} is a {type(auth).__name__}, not a langgraph_sdk.Auth. Correct the name.")
        # The SDK promises servers these three private names.
        self._handlers = {("*", "*"): auth._global_handlers, **auth._handlers}
        if (identify := auth._authenticate_handler) is None:
            raise InvalidInput(f"{where} does not say who calls. Give it an `@auth.authenticate` function.")
        self._identify: Callable[..., Any] = identify
        parameters = inspect.signature(identify).parameters
        self._wanted = [name for name in parameters if name in _PARAMETERS]
        for name, parameter in parameters.items():
            is_spread = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if name not in _PARAMETERS and parameter.default is parameter.empty and not is_spread:
                raise InvalidInput(
                    f"The `@auth.authenticate` function of {where} takes {name}, which Waypost cannot give it. "
                    f"Choose from: {', '.join(_PARAMETERS)}."
                )
        self._routes = routes

    async def authenticate(self, request: Request) -> Caller | None:
        matches = (route.matches(request.scope) for route in self._routes)
        if (found := next((more for match, more in matches if match is Match.FULL), None)) is None:
            return None
        routed = Request({**request.scope, "path_params": found["path_params"]})
        given = {name: _PARAMETERS[name](routed) for name in self._wanted}
        with _refusals(401):
            is_async = inspect.iscoroutinefunction(self._identify)
            said = self._identify(**given) if is_async else await run_in_threadpool(self._identify, **given)
            user = AuthUser.of(await said if inspect.isawaitable(said) else said)
        if not (user.get("identity") and user.is_authenticated):
            raise Unauthorized("The project's `auth` did not identify you. Sign in, and send its credentials.")
        user["identity"] = str(user.identity)
        request.state.project_user = ProjectUser(user, self._handlers)
        return Caller(user.identity, roles=user.permissions)


@dataclass(frozen=True)
class ProjectUser:
    """A caller whom the project identified, and who is held to its handlers."""

    user: AuthUser
    handlers: Mapping[tuple[str, str], Sequence[Callable[..., Awaitable[Any]]]]

    async def allow(self, resource: Any, action: Any, value: dict[str, Any]) -> Filter:
        """Ask the most specific handler, which may change `value`."""
        keys = ((resource, action), (resource, "*"), ("*", action), ("*", "*"))
        if (handler := next((self.handlers[key][-1] for key in keys if self.handlers.get(key)), None)) is None:
            return {}
        user: Any = self.user
        context = Auth.types.AuthContext(permissions=user.permissions, user=user, resource=resource, action=action)
        with _refusals(403):
            verdict = await handler(ctx=context, value=value)
        if verdict is False:
            raise Forbidden(f"The project's `auth` does not allow you {resource}.{action}, so nothing was done.")
        if not isinstance(verdict, Mapping | bool | None):
            raise TypeError(f"The handler of {resource}.{action} returned a {type(verdict).__name__}, not a filter.")
        return verdict if isinstance(verdict, Mapping) else {}


def passes(metadata: Mapping[str, Any], demanded: Filter) -> bool:
    return all(_holds(metadata, key, wanted) for key, wanted in demanded.items())


def _holds(metadata: Mapping[str, Any], key: str, wanted: Any) -> bool:
    if key in ("$or", "$and"):
        return (any if key == "$or" else all)(passes(metadata, each) for each in wanted)
    if key not in metadata:
        return False
    held = metadata[key]
    match wanted:
        case {"$eq": value, **rest} if not rest:
            return bool(held == value)
        case {"$contains": value, **rest} if not rest:
            return isinstance(held, list) and all(e in held for e in (value if isinstance(value, list) else [value]))
        case dict() if any(name.startswith("$") for name in wanted):
            raise TypeError(f"A handler's filter for {key} is {wanted}. Use $eq or $contains.")
    return bool(held == wanted)


@contextmanager
def _refusals(status: int) -> Iterator[None]:
    """LangGraph's guides refuse with its own exception, or with an `assert`. Any other error is a 500."""
    try:
        yield
    except Auth.exceptions.HTTPException as error:
        raise HTTPException(error.status_code, str(error.detail), error.headers) from None
    except AssertionError as error:
        raise HTTPException(status, str(error) or None) from None
