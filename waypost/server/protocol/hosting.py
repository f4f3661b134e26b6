"""What a LangGraph project asks of its server: its `auth`, and the `http` table of its langgraph.json."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI
from starlette._utils import get_route_path
from starlette.applications import Starlette
from starlette.types import ASGIApp, Receive, Scope, Send

from waypost.errors import InvalidInput
from waypost.projects.manifest import Http
from waypost.projects.project import Project, ProjectGraph
from waypost.server.access import Authenticate
from waypost.server.errors import Problem
from waypost.server.protocol.project_auth import ProjectAuth
from waypost.server.protocol.routes import ROUTERS
from waypost.server.service import Service

LOCAL_UIS = tuple(f"http://{host}:{port}" for host in ("localhost", "127.0.0.1") for port in (3000, 5173))
"""Where Next.js and Vite serve a chat UI while it is being developed."""


class Hosting:
    """Applies the project's settings to the app. It does nothing if no workflow comes from a project."""

    def __init__(self, service: Service, authenticate: Authenticate | None) -> None:
        self.authenticate = authenticate
        self._http = Http()
        self._own_app: Starlette | None = None
        found = {each.project for each in service.runner.workflows.values() if isinstance(each, ProjectGraph)}
        if len(found) > 1:
            raise InvalidInput("These workflows come from several LangGraph projects. Give each a server of its own.")
        for project in found:
            self._http = http = project.manifest.http
            self._load_auth(project)
            self._load_app(project)
            origins = (*service.settings.cors_origins, *(http.cors.allow_origins if http.cors else ()))
            listed = origins if origins or http.cors else LOCAL_UIS
            service.settings = service.settings.model_copy(update={"cors_origins": listed})

    def _load_auth(self, project: Project) -> None:
        if project.manifest.auth is None:
            return
        if self.authenticate:
            raise InvalidInput(f"{project.name} has an `auth`, which authenticate= would go around. Keep one of them.")
        routes = [route for router in ROUTERS for route in router.routes]
        auth = project.load("auth.path", project.manifest.auth.path)
        self.authenticate = ProjectAuth(auth, f"auth.path in {project.name}", routes).authenticate

    def _load_app(self, project: Project) -> None:
        if (address := self._http.app) is None:
            return
        if self._http.enable_custom_route_auth or self._http.middleware_order == "auth_first":
            raise InvalidInput(
                f"{project.name} asks for `auth` in front of http.app, and Waypost puts that app first. "
                "Check callers in the app, then remove enable_custom_route_auth and middleware_order."
            )
        self._own_app = project.load("http.app", address)
        if not isinstance(self._own_app, Starlette):
            raise InvalidInput(f"http.app in {project.name} is not a Starlette or FastAPI app. Correct the name.")

    def install(self, app: FastAPI) -> None:
        """Put the project's routes, middleware and prefix in front of the guard."""
        closed = tuple(
            name for name in ("assistants", "threads", "runs", "store") if getattr(self._http, f"disable_{name}")
        )
        if closed:
            app.add_middleware(_DisabledRoutes, closed)
        if own := self._own_app:
            lifespan = app.router.lifespan_context

            @asynccontextmanager
            async def both(_: Any) -> AsyncIterator[Any]:
                # The project's comes first, since it may open what its graphs need.
                async with own.router.lifespan_context(own) as state, lifespan(app):
                    yield state

            app.router.lifespan_context = both
            app.add_middleware(_BehindProjectApp, own, app)
        if prefix := self._http.mount_prefix.rstrip("/"):
            app.add_middleware(_UnderPrefix, prefix)


class _DisabledRoutes:
    """Answers 404 for the groups of endpoints that a project has switched off."""

    def __init__(self, app: ASGIApp, closed: tuple[str, ...]) -> None:
        self._app, self._closed = app, closed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        parts = get_route_path(scope).split("/")[1:] if scope["type"] == "http" else [""]
        group = "runs" if parts[0] == "threads" and parts[2:3] in (["runs"], ["commands"]) else parts[0]
        refusal = Problem(404, "NotFound", f"This project has disable_{group} in its langgraph.json.")
        await (refusal.as_json() if group in self._closed else self._app)(scope, receive, send)


class _BehindProjectApp:
    """Sends every request through the project's own app, whose last route leads on to Waypost."""

    def __init__(self, app: ASGIApp, own: Starlette, waypost: FastAPI) -> None:
        self._app, self._own = app, own

        async def go_on(scope: Scope, receive: Receive, send: Send) -> None:
            await app({**scope, "app": waypost, "router": waypost.router}, receive, send)

        own.router.default = go_on

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._app if scope["type"] == "lifespan" else self._own)(scope, receive, send)


class _UnderPrefix:
    """Serves everything below a prefix as well, so that health checks keep their usual paths."""

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app, self._prefix = app, prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and f"{get_route_path(scope)}/".startswith(f"{self._prefix}/"):
            scope = {**scope, "root_path": scope.get("root_path", "") + self._prefix}
        await self._app(scope, receive, send)
