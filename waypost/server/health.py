"""Liveness, readiness and metrics, of a server and of a worker alike. Their app's state has `runner` and `worker`."""

import asyncio
from collections.abc import Awaitable

import httpx
from fastapi import APIRouter, FastAPI, HTTPException, Request, Response
from prometheus_client import CollectorRegistry, Gauge, generate_latest
from starlette.responses import JSONResponse

from waypost.errors import StorageError
from waypost.runs.runner import AsyncRunner
from waypost.runs.worker import Worker
from waypost.server.service import Who
from waypost.settings.memory import MemorySettings
from waypost.storage import listings
from waypost.storage.database import Tx
from waypost.storage.runs import APP
from waypost.telemetry.metrics import render

router = APIRouter(tags=["operations"])

DATABASE_SECONDS = 5


def worker_app(runner: AsyncRunner, worker: Worker) -> FastAPI:
    """These endpoints alone, with no token needed."""
    app = FastAPI(openapi_url=None)
    app.state.runner, app.state.worker = runner, worker
    app.get("/health/live")(live)
    app.get("/health/ready")(ready)
    if runner.settings.telemetry.metrics:
        app.get("/metrics")(_scrape)
    return app


@router.get("/health/live", openapi_extra={"security": []})
async def live() -> dict[str, str]:
    """The process answers. The database is not asked, since a restart would not mend it."""
    return {"status": "live"}


@router.get("/health/ready", openapi_extra={"security": []}, responses={503: {"description": "Not ready"}})
async def ready(request: Request) -> JSONResponse:
    """It can take runs. Without Redis or Chroma it still can, and is "degraded"."""
    runner: AsyncRunner = request.app.state.runner
    settings, db = runner.settings, runner.services.store.db
    probes = {"database": _answers(db.read(lambda tx: tx.one("SELECT 1 FROM runs LIMIT 1")), DATABASE_SECONDS)}
    if settings.redis:
        probes["redis"] = _answers(_ping_redis(settings.redis), 1)
    if settings.memory.chroma_url:
        probes["chroma"] = _answers(_ping_chroma(settings.memory), 1)
    checks = dict(zip(probes, await asyncio.gather(*probes.values()), strict=True))
    checks["background"] = request.app.state.worker.is_serving
    # All processes share Redis and Chroma, so failing for either would take every one of them out of use.
    is_ready = checks["database"] and checks["background"]
    status = "not ready" if not is_ready else "ready" if all(checks.values()) else "degraded"
    return JSONResponse({"status": status, "checks": checks}, 200 if is_ready else 503)


@router.get("/metrics", response_class=Response)
async def metrics(request: Request, caller: Who) -> Response:
    """For Prometheus."""
    caller.need_auditor("read the metrics")
    return await _scrape(request)


async def _scrape(request: Request) -> Response:
    runner, worker = request.app.state.runner, request.app.state.worker

    def count(tx: Tx) -> tuple[dict[str, int], int]:
        sql = f"SELECT COUNT(*) AS n FROM runs WHERE status = 'queued' AND is_held = 0 AND {APP} IN :names"
        return listings.open_by_kind(tx), tx.all(sql, names=runner.apps)[0]["n"]

    try:
        waiting, queued = await asyncio.wait_for(runner.services.store.db.read(count), DATABASE_SECONDS)
    except (StorageError, TimeoutError):
        raise HTTPException(503, "The database cannot be used now. Try again.") from None
    own = CollectorRegistry()
    Gauge("waypost_worker_runs", "Runs that this process drives.", registry=own).set(len(worker.active))
    Gauge("waypost_worker_backlog", "Queued runs of this process's workflows.", registry=own).set(queued)
    body, content_type = render(runner.services.controls.open_breakers(), waiting)
    return Response(body + generate_latest(own), headers={"Content-Type": content_type})


async def _answers(probe: Awaitable[object], seconds: float) -> bool:
    """Whether a probe succeeds in time. Its error is dropped, since anyone may call the endpoint."""
    try:
        await asyncio.wait_for(probe, seconds)
    except Exception:
        return False
    return True


async def _ping_redis(url: str) -> None:
    from redis.asyncio import Redis

    async with Redis.from_url(url) as client:
        await client.ping()


async def _ping_chroma(settings: MemorySettings) -> None:
    token = settings.chroma_token
    headers = {"Authorization": f"Bearer {token.get_secret_value()}"} if token else {}
    async with httpx.AsyncClient(base_url=settings.chroma_url or "", headers=headers) as client:
        (await client.get("/api/v2/heartbeat")).raise_for_status()
