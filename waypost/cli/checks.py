"""The doctor's checks. Each gives what it found, and one that fails does not stop the others."""

import asyncio
import difflib
import logging
import os
import shutil
import sqlite3
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal

from waypost.cli.common import Setup
from waypost.errors import WaypostError, describe
from waypost.settings import Settings, load_settings
from waypost.storage.database import Database, Tx, database_file, open_database
from waypost.storage.migrations import Outdated
from waypost.storage.runs import app_name
from waypost.telemetry.masking import mask_secrets
from waypost.telemetry.variables import is_tracing_on, langsmith_variable

if TYPE_CHECKING:
    from waypost.cli.apps import Code

State = Literal["ok", "warn", "fail"]
Result = tuple[State, str]

ANSWER_SECONDS = 5.0
STALLED_SECONDS = 60.0
OLDEST_REDIS = 7


@dataclass(frozen=True)
class Finding:
    part: str
    state: State
    says: str


async def examine(app: str | None, db: str | None) -> AsyncIterator[Finding]:
    # Logging is silenced, since each problem is reported as a finding.
    logger = logging.getLogger("waypost")
    async with AsyncExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        doctor = _Doctor(app, db, stack)
        # The code comes first, since it may set variables.
        for part in ("code", "settings", "tools", "models", "database", "runs", "redis", "memory", "mcp", "tracing"):
            if part in ("code", "settings") or doctor.given is not None:
                try:
                    async for state, says in getattr(doctor, f"check_{part}")():
                        yield Finding(part, state, says)
                except Exception as error:
                    yield Finding(part, "fail", mask_secrets(describe(error)))


class _Doctor:
    def __init__(self, app: str | None, db: str | None, closing: AsyncExitStack) -> None:
        self.given: Settings | None = None
        self._app, self._address, self._closing = app, db, closing
        self._code: Code | None = None
        self._db: Database | None = None

    @property
    def _settings(self) -> Settings:
        assert self.given is not None
        return self.given

    @property
    def _is_postgres(self) -> bool:
        return "://" in self._settings.db

    @property
    def _agents(self) -> list[Any]:
        parts = (part for each in (self._code.workflows if self._code else ()) for part in each.parts())
        return list({id(part): part for part in parts if hasattr(part, "spec")}.values())

    async def check_code(self) -> AsyncIterator[Result]:
        try:
            is_named = Setup(self._app).named_app
        except WaypostError:
            return  # The next check says why.
        if not is_named:
            yield "warn", "Not checked. Give --app, or set WAYPOST_APP, to check your code and its keys."
            return
        # In a thread, since the code may call asyncio.run.
        self._code = await asyncio.to_thread(Setup(self._app).code)
        names = (app_name(each.name, each.pinned_version) for each in self._code.workflows)
        yield "ok", f"It has {', '.join(names)}."

    async def check_settings(self) -> AsyncIterator[Result]:
        self.given = load_settings(db=self._address, app=self._app)
        yield "ok", "They are valid."
        known = [f"WAYPOST_{name.upper()}" for name in (*Settings.model_fields, "config")]
        for name in sorted(os.environ):
            if name.startswith("WAYPOST_") and name.upper().partition("__")[0] not in known:
                nearest = difflib.get_close_matches(name, known, 1, 0)[0]
                yield "warn", f"{name} is no setting, and is ignored. The nearest is {nearest}."

    async def check_tools(self) -> AsyncIterator[Result]:
        """Check that each name in `[tools.NAME]` or in `Workflow(tools=)` is that of a tool."""
        parts = [part for each in (self._code.workflows if self._code else ()) for part in each.parts()]
        given = {f"The tools= of {part.name}": getattr(part, "tool_options", {}) for part in parts}
        given["The settings' [tools]"] = self._settings.tools
        if not (parts and any(given.values())):
            return
        from waypost.tools.named_options import unknown

        for part in parts:
            await asyncio.to_thread(getattr, part, "compiled")  # A factory makes its tools only when it is called.
        known = {name for part in parts for name in part.tool_names() or ()}
        problems = [each for where, names in given.items() for each in unknown(where, names, known)]
        has_sources = any(agent.spec.sources for agent in self._agents)
        for problem in problems:
            if has_sources:
                yield "warn", f"{problem} It may be one that an MCP server gives."
            else:
                yield "fail", problem
        if not problems:
            yield "ok", "Each name that is given options is that of a tool."

    async def check_models(self) -> AsyncIterator[Result]:
        if not self._agents:
            return
        from waypost.models.controls import Controls
        from waypost.models.gateway import Gateway

        gateway = Gateway(self._settings.gateway, Controls())
        has_budget = self._settings.gateway.daily_budget is not None
        for agent in self._agents:
            try:
                gateway.check(agent.spec.models, needs_price=has_budget or agent.limits.cost is not None)
            except WaypostError as error:
                yield "fail", f"{agent.name}: {error}"
            else:
                yield "ok", f"{agent.name}: its models are set up. None was called."

    async def check_database(self) -> AsyncIterator[Result]:
        address = self._settings.db
        if not self._is_postgres and not (path := database_file(address)).exists():
            above = next(folder for folder in path.parents if folder.exists())
            if above.is_dir() and os.access(above, os.W_OK):
                yield "ok", f"{path} will be made by the first run."
            else:
                yield "fail", f"{path} cannot be made in {above}. Set WAYPOST_DB to another file."
            return
        try:
            # The doctor is run before a deploy, while the earlier release still uses the database.
            db = await asyncio.to_thread(open_database, address, may_upgrade=False)
        except Outdated as error:
            yield "warn", f"{error} Its runs were not checked."
            return
        self._closing.callback(db.close)
        await db.write(lambda tx: tx.run("DELETE FROM spending WHERE 1 = 0"))
        self._db = db
        if not self._is_postgres:
            yield "ok", f"{db.name} is writable, on SQLite {sqlite3.sqlite_version}."
            return
        rows = await db.read(lambda tx: tx.all("SELECT name, setting FROM pg_settings"))
        server = {row["name"]: row["setting"] for row in rows}
        yield "ok", f"{db.name} is writable, on PostgreSQL {server['server_version'].split()[0]}."
        for name in ("fsync", "synchronous_commit"):
            if server[name] == "off":
                yield "warn", f"{name} is off, so a crash can lose a write's record and repeat it. Turn it on."
        sql = "SELECT COUNT(*) AS n FROM pg_stat_activity WHERE datname IS NOT NULL"
        free = int(server["max_connections"]) - (await db.read(lambda tx: tx.all(sql)))[0]["n"]
        if free < (needed := self._settings.worker.connections + 1):
            yield (
                "warn",
                f"The server has {free} free connections, and a process uses up to {needed}. "
                "Raise max_connections, or lower worker.connections.",
            )

    async def check_runs(self) -> AsyncIterator[Result]:
        def stalled(tx: Tx) -> list[Any]:
            return tx.all(
                "SELECT workflow, COUNT(*) AS n, MAX(error) AS error FROM runs "
                "WHERE (status = 'queued' AND updated_at < :long_ago) "
                "OR (status = 'running' AND lease_until < :long_ago) GROUP BY workflow ORDER BY workflow",
                long_ago=tx.now - STALLED_SECONDS,
            )

        for row in await self._db.read(stalled) if self._db else ():
            advice = row["error"] or "Start `waypost worker` with that code, or more workers."
            yield "warn", f"Runs of {row['workflow']} with no owner for over a minute: {row['n']:,}. {advice}"
        if self._db and self._code:
            from waypost.cli.deploying import warnings

            for warning in await warnings(self._db, self._code.workflows):
                yield "warn", warning

    async def check_redis(self) -> AsyncIterator[Result]:
        if not self._settings.redis:
            yield "ok", "Not set: each process keeps its own limits and cache, and workers poll."
            return
        from waypost.runs.wiring import open_link

        link = open_link(self._settings, self._db.identity if self._db else "doctor")
        from waypost.runs.queue import RedisQueue
        from waypost.storage.redis import RedisDown

        self._closing.push_async_callback(link.close)
        try:
            info = await link.call(link.client.info)
            write = "return redis.call('SET', KEYS[1], 1, 'EX', 10)"
            if not info.get("cluster_enabled"):
                await link.call(lambda: link.client.eval(write, 1, f"{link.prefix}:probe"))
        except RedisDown as error:
            yield "fail", f"{error} Check that it is up, and the address and password in WAYPOST_REDIS."
            return
        version = str(info["redis_version"])
        if info.get("cluster_enabled") or int(version.partition(".")[0]) < OLDEST_REDIS:
            kind = "a cluster" if info.get("cluster_enabled") else f"Redis {version}"
            yield "fail", f"{link.name} is {kind}. Use a single Redis, version {OLDEST_REDIS} or later."
            return
        yield "ok", f"{link.name} is writable, on Redis {version}."
        if not self._is_postgres:
            yield "warn", "The database is a file, so only this host can take part. Use PostgreSQL."
        queue = RedisQueue(link)
        self._closing.push_async_callback(queue.close)
        for each in self._code.workflows if self._code else ():
            if count := await queue.workers(each.name):
                yield "ok", f"Workers for {each.name}: {count}."
            else:
                yield "warn", f"No worker has {each.name}. Start `waypost worker` or `waypost serve`."

    async def check_memory(self) -> AsyncIterator[Result]:
        settings = self._settings.memory
        if settings.chroma_url:
            yield await self._ask_chroma()
        if self._code is None or not any(agent.spec.memory for agent in self._agents):
            return
        if settings.embedder == "none" and self._code.embeddings is None:
            yield "ok", "It searches by keywords alone."
            return
        if self._is_postgres and not settings.chroma_url:
            yield "warn", "Each host builds its own index. Set WAYPOST_MEMORY__CHROMA_URL to share one."
        from waypost.memory.embedder import Embedder

        try:
            vector = await asyncio.to_thread(Embedder(settings, self._code.embeddings).query, "hello")
        except Exception as error:
            cause = mask_secrets(describe(error))
            yield "fail", f"The embedder does not work ({cause}). Check the setting memory.embedder."
        else:
            yield "ok", f"The embedder gives vectors of {len(vector)} numbers."

    async def _ask_chroma(self) -> Result:
        import httpx

        url, token = httpx.URL(self._settings.memory.chroma_url or ""), self._settings.memory.chroma_token
        headers = {"Authorization": f"Bearer {token.get_secret_value()}"} if token else {}
        name = f"Chroma at {url.netloc.decode()}"
        try:
            async with httpx.AsyncClient(base_url=url, headers=headers, timeout=ANSWER_SECONDS) as client:
                status = (await client.get("/api/v2/auth/identity")).status_code
        except httpx.HTTPError as error:
            return "fail", f"{name} does not answer ({describe(error)}). Check memory.chroma_url."
        if status != httpx.codes.OK:
            return "fail", f"{name} answers {status}. Check memory.chroma_url and memory.chroma_token."
        return "ok", f"{name} answers."

    async def check_mcp(self) -> AsyncIterator[Result]:
        if self._settings.mcp and not find_spec("mcp"):
            yield "fail", "MCP servers are set, which needs a client. Run: pip install 'waypost[mcp]'"
        for name, server in self._settings.mcp.items():
            program = server.command[0] if server.command else ""
            if program and "$" not in program and not server.cwd and not shutil.which(program):
                yield "fail", f"{name}: there is no program {program}. Install it, or correct `command`."

    async def check_tracing(self) -> AsyncIterator[Result]:
        if is_tracing_on() and not (langsmith_variable("API_KEY") or langsmith_variable("ENDPOINT")):
            yield "fail", "LangSmith tracing is on, and has no key. Set LANGSMITH_API_KEY."
        if self._settings.telemetry.otel:
            try:
                import waypost.telemetry.otel  # noqa: F401
            except ImportError:
                yield "fail", "telemetry.otel needs its exporter. Run: pip install 'waypost[otel]'"
