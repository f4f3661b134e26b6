"""What every HTTP request passes first: a token, then the limits on rate and size.

It is middleware, so a new route is closed until it is listed here, and no body is read for a stranger.
"""

from collections.abc import Callable

from starlette._utils import get_route_path
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from waypost.errors import WaypostError
from waypost.models.controls import Throttled
from waypost.plain import digest
from waypost.server.access import Caller
from waypost.server.errors import Unauthorized
from waypost.server.service import Service

COOKIE = "waypost_session"
PUBLIC = ("/", "/health/live", "/health/ready", "/console/login")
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


class Guard:
    def __init__(self, app: ASGIApp, service: Service, refuse: Callable[[Request, Exception], Response]) -> None:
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
        received = 0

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
            await send(message)

        try:
            if not is_public:
                request.state.caller = await self._identify(request)
                await self._pace(request.state.caller)
            check_size(int(request.headers.get("content-length", 0)))
        except (WaypostError, HTTPException) as error:
            return await self._refuse(request, error)(scope, receive, send_with_headers)
        return await self._app(scope, receive_within_limit, send_with_headers)

    async def _identify(self, request: Request) -> Caller:
        credentials = self._service.credentials
        # A browser sends its cookie unasked, so the API, which has no form keys, never takes it.
        if is_console(request):
            cookie = request.cookies.get(COOKIE)
            token = await credentials.by_cookie(cookie) if cookie else None
        else:
            scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
            # LangGraph's clients fill x-api-key from LANGSMITH_API_KEY by themselves, so a bearer token wins.
            secret = bearer if scheme.lower() == "bearer" else request.headers.get("x-api-key")
            token = await credentials.by_secret(secret) if secret else None
        if token is None:
            raise Unauthorized(
                "This needs a valid token, as `x-api-key` or `Authorization: Bearer`. `waypost token create` makes one."
            )
        return Caller(token, self._service.settings.user_interrupts)

    async def _pace(self, caller: Caller) -> None:
        settings = self._service.settings
        rate = settings.admin_rate if caller.is_admin else settings.rate
        try:
            async with self._service.runner.services.controls.slot(f"http:{digest(caller.name)}", rate, wait=0):
                pass
        except Throttled as error:
            raise Throttled(f"You are over the limit of {rate}. Slow down.", error.retry_after) from None
