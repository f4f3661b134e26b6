"""Putting the server together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.security import APIKeyHeader, HTTPBearer
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response

from waypost.errors import WaypostError
from waypost.runs.runner import AsyncRunner
from waypost.server import api, health
from waypost.server.access import Authenticate
from waypost.server.console import pages, rendering, sign_in
from waypost.server.errors import problem_of
from waypost.server.guard import Guard, is_console
from waypost.server.protocol import routes as protocol
from waypost.server.protocol.hosting import Hosting
from waypost.server.service import Service
from waypost.server.shapes import Failure


def build(runner: AsyncRunner, token: str | None, worker: bool, authenticate: Authenticate | None = None) -> FastAPI:
    configured = runner.settings.token
    service = Service(runner, token or (configured.get_secret_value() if configured else None), worker)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with service.background.running():
            yield

    async def handle(request: Request, error: Exception) -> Response:
        return _refuse(request, error)

    app = FastAPI(
        title="Waypost",
        version=version("waypost"),
        lifespan=lifespan,
        # FastAPI's own pages load from a CDN, and its own spans would carry users' ids unmasked.
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False},
        exception_handlers=dict.fromkeys((WaypostError, HTTPException, RequestValidationError), handle),
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service, app.state.runner, app.state.worker = service, runner, service.background.worker
    hosting = Hosting(service, authenticate)
    app.add_middleware(Guard, service=service, authenticate=hosting.authenticate, refuse=_refuse)
    hosting.install(app)
    if origins := service.settings.cors_origins:
        # Without credentials, so no other site's page can read the console with its cookie.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["Location", "Content-Location", "Retry-After"],
        )
    # These only describe, for OpenAPI, what the guard does.
    schemes = [
        Depends(APIKeyHeader(name="x-api-key", auto_error=False)),
        Depends(HTTPBearer(auto_error=False)),
    ]
    refused: dict[int | str, dict[str, Any]] = {"4XX": {"model": Failure, "description": "Refused"}}
    for router in (api.router, *protocol.ROUTERS, health.router):
        app.include_router(router, dependencies=schemes, responses=refused)
    for router in (sign_in.router, *pages.ROUTERS):
        app.include_router(router)
    return app


def _refuse(request: Request, error: Exception) -> Response:
    problem = problem_of(error)
    return rendering.refusal(request, problem) if is_console(request) else problem.as_json()
