"""What every HTTP request passes first: who calls, then the limits on rate and size.

It is middleware, so a new route is closed until it is listed here, and no body is read for a stranger.
"""

import secrets
from collections.abc import Callable
from dataclasses import replace
from inspect import isawaitable, iscoroutinefunction

from starlette._utils import get_route_path
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from waypost.errors import Forbidden, WaypostError
from waypost.models.controls import Throttled
from waypost.plain import digest
from waypost.server.access import Authenticate, Caller
from waypost.server.credentials import caller_of, form_key
from waypost.server.errors import Unauthorized
from waypost.server.service import Service

COOKIE = "waypost_session"
PUBLIC = ("/", "/health/live", "/health/ready", "/console/login", "/console/login/provider", "/console/login/callback")
PUBLIC_BODY_BYTES = 16_000

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
}


def is_console(request: Request) -> bool:
    return f"{get_route_path(request.scope)}/".startswith("/console/")


def is_from_here(request: Request) -> bool:
    """False if a browser says that another site's page sent the request."""
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if site:  # Browsers send it only to https and to loopback.
        return site in ("same-origin", "none")
    return origin is None or origin.partition("://")[2] == request.headers.get("host")


def set_cookie(request: Request, response: Response, name: str, value: str, seconds: float | None = None) -> None:
    """Set a cookie that only the console's pages get, and no script can read."""
    addresses = (str(request.url), request.headers.get("origin"), request.app.state.service.settings.public_url)
    is_secure = any(address and address.startswith("https:") for address in addresses)
    path, age = f"{request.scope.get('root_path', '')}/console", None if seconds is None else int(seconds)
    response.set_cookie(name, value, age, path=path, secure=is_secure, httponly=True)


def _secret_of(request: Request) -> str:
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    # LangGraph's clients fill x-api-key from LANGSMITH_API_KEY by themselves, so a bearer token wins.
    return (bearer if scheme.lower() == "bearer" else request.headers.get("x-api-key", "")).strip()


class Guard:
    """The middleware. It puts `caller` and `form_key` in the request's state."""

    def __init__(
        self,
        app: ASGIApp,
        service: Service,
        authenticate: Authenticate | None,
        refuse: Callable[[Request, Exception], Response],
    ) -> None:
        self._authenticate = authenticate
        self._app = app
        self._service = service
        self._refuse = refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, path = Request(scope), get_route_path(scope)
        is_static = path.startswith("/console/static/")
        is_public = is_static or path in PUBLIC
        limit = PUBLIC_BODY_BYTES if is_public else self._service.settings.max_body_bytes
        received, added = 0, Response()
        request.state.form_key = ""

        def check_size(size: int) -> None:
            if size > limit:
                raise HTTPException(413, f"The body is over the limit of {limit:,} bytes. Send less.")

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            check_size(received)
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                headers["Cache-Control"] = "no-cache" if is_static else "no-store"
                for cookie in added.headers.getlist("set-cookie"):
                    headers.append("set-cookie", cookie)
            await send(message)

        try:
            if not is_public:
                request.state.caller = caller = await self._identify(request)
                if is_console(request):
                    # A host's user has no session here, so a cookie is made for the form key alone.
                    if not (cookie := request.cookies.get(COOKIE)):
                        set_cookie(request, added, COOKIE, cookie := secrets.token_urlsafe(32))
                    request.state.form_key = form_key(cookie)
                caller.need_to_call(request.method, path)
                await self._limit_rate(caller)
            check_size(int(request.headers.get("content-length", 0)))
        except (WaypostError, HTTPException) as error:
            return await self._refuse(request, error)(scope, receive, send_with_headers)
        return await self._app(scope, receive_within_limit, send_with_headers)

    async def _identify(self, request: Request) -> Caller:
        """Waypost's own credentials come first, since a host's function may raise for a token that it does not know."""
        caller = await self._by_credentials(request) or await self._by_host(request)
        if caller is None and self._service.provider and not is_console(request):
            caller = await self._service.provider.by_bearer(_secret_of(request))
        if caller is None:
            raise Unauthorized(
                "This needs a valid token, as `x-api-key` or `Authorization: Bearer`. `waypost token create` makes one."
            )
        return replace(caller, user_interrupts=self._service.settings.user_interrupts)

    async def _by_credentials(self, request: Request) -> Caller | None:
        credentials = self._service.credentials
        # A browser sends its cookie unasked, so the API, which has no form keys, never takes it.
        if is_console(request):
            cookie = request.cookies.get(COOKIE)
            token = await credentials.by_cookie(cookie) if cookie else None
        else:
            token = await credentials.by_secret(_secret_of(request))
        return caller_of(token) if token else None

    async def _by_host(self, request: Request) -> Caller | None:
        if (authenticate := self._authenticate) is None:
            return None
        is_async = iscoroutinefunction(authenticate)
        found = authenticate(request) if is_async else await run_in_threadpool(authenticate, request)
        caller = await found if isawaitable(found) else found
        if caller is None:
            return None
        if not isinstance(caller, Caller):
            raise TypeError(f"authenticate= returned a {type(caller).__name__}. Return a Caller, or None.")
        # The host may know its users by a cookie, which their browsers also send for another site's page.
        origins = self._service.settings.cors_origins
        is_listed = request.headers.get("origin") in origins or ("*" in origins and not request.cookies)
        if request.method not in ("GET", "HEAD") and not (is_listed or is_from_here(request)):
            raise Forbidden("This was sent from a site that is not in `cors_origins`, so nothing was done.")
        return caller

    async def _limit_rate(self, caller: Caller) -> None:
        settings = self._service.settings
        rate = settings.admin_rate if caller.is_admin else settings.rate
        try:
            async with self._service.runner.services.controls.slot(f"http:{digest(caller.name)}", rate, wait=0):
                pass
        except Throttled as error:
            raise Throttled(f"You are over the limit of {rate}. Slow down.", error.retry_after) from None
