"""Liveness, readiness and metrics."""

import asyncio
from collections.abc import Awaitable

import httpx
from fastapi import APIRouter, Response
from starlette.responses import JSONResponse

from waypost.server.service import Served, Who
from waypost.settings.memory import MemorySettings
from waypost.storage import listings

router = APIRouter(tags=["operations"])

CHECK_SECONDS = 3.0


@router.get("/health/live", openapi_extra={"security": []})
async def live() -> dict[str, str]:
    """The process answers."""
    return {"status": "live"}


@router.get("/health/ready", openapi_extra={"security": []}, responses={503: {"description": "Not ready"}})
async def ready(service: Served) -> JSONResponse:
    """It can take runs, and what it depends on answers. It needs no token, so it gives no causes."""
    settings = service.runner.settings
    probes: dict[str, Awaitable[object]] = {
        "database": service.read(lambda tx: tx.one("SELECT 1 FROM runs LIMIT 1"))
    }
    if settings.redis:
        probes["redis"] = _ping_redis(settings.redis)
    if settings.memory.chroma_url:
        probes["chroma"] = _ping_chroma(settings.memory)
    results = await asyncio.gather(
        *(asyncio.wait_for(probe, CHECK_SECONDS) for probe in probes.values()), return_exceptions=True
    )
    checks = {
        name: not isinstance(result, BaseException) for name, result in zip(probes, results, strict=True)
    }
    checks["background"] = service.background.is_healthy
    is_ready = all(checks.values())
    return JSONResponse(
        {"status": "ready" if is_ready else "not ready", "checks": checks}, 200 if is_ready else 503
    )


@router.get("/metrics", response_class=Response)
async def metrics(service: Served, caller: Who) -> Response:
    """For Prometheus."""
    from waypost.telemetry.metrics import render

    caller.need_admin("read the metrics")
    waiting = await service.read(listings.open_by_kind)
    body, content_type = render(service.runner.services.controls.open_breakers(), waiting)
    return Response(body, headers={"Content-Type": content_type})


async def _ping_redis(url: str) -> None:
    from redis.asyncio import Redis

    async with Redis.from_url(url) as client:
        await client.ping()


async def _ping_chroma(settings: MemorySettings) -> None:
    token = settings.chroma_token
    headers = {"Authorization": f"Bearer {token.get_secret_value()}"} if token else {}
    async with httpx.AsyncClient(base_url=settings.chroma_url or "", headers=headers) as client:
        (await client.get("/api/v2/heartbeat")).raise_for_status()
