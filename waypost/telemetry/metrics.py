"""Prometheus metrics, counted from runs' events. Importing this loads prometheus_client."""

import threading
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, get_args

from prometheus_client import (
    CONTENT_TYPE_PLAIN_0_0_4,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    generate_latest,
)

from waypost import payloads
from waypost.payloads import Emitted
from waypost.plain import loads, shorten, storable
from waypost.records import ENDED, RequestKind, Usage
from waypost.telemetry.masking import mask

MAX_VALUES = 200
"""How many values one label may take. Later ones are counted as "other"."""

REGISTRY = CollectorRegistry()
"""Waypost's own, so that it cannot clash with its host's."""

_SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 30, 60, 120, 300, 900)


def _counter(name: str, about: str, labels: str) -> Counter:
    return Counter(f"waypost_{name}_total", about, labels.split(), registry=REGISTRY)


def _histogram(name: str, about: str, label: str) -> Histogram:
    return Histogram(f"waypost_{name}_seconds", about, [label], buckets=_SECONDS, registry=REGISTRY)


RUNS = _counter("runs", "Times that a run entered a status.", "workflow version status")
ERRORS = _counter("errors", "Failed runs, failed tries of models, and failed tool calls.", "source kind")
TOOL_CALLS = _counter("tool_calls", "Tool calls, by how they ended.", "tool state")
TOKENS = _counter("tokens", "Tokens of recorded model calls.", "workflow model type")
COST = _counter("cost_dollars", "The cost of recorded model calls whose price is known.", "workflow model")
CACHE_HITS = _counter("cache_hits", "Replies and results that came from the cache.", "source")
REQUESTS = _counter("requests", "Requests put to people.", "kind")
DECISIONS = _counter("decisions", "Requests settled, by how.", "kind state")
RUN_SECONDS = _histogram("run", "A run's working time when it ends, without waiting for people.", "workflow")
MODEL_SECONDS = _histogram("model", "A model call's time, retries included.", "model")
TOOL_SECONDS = _histogram("tool", "A tool call's time.", "tool")
BREAKERS = Gauge("waypost_open_breakers", "Open circuit breakers.", registry=REGISTRY)
WAITING = Gauge("waypost_waiting_requests", "Open requests in the database.", ["kind"], registry=REGISTRY)

_seen: dict[str, set[str]] = {}
_lock = threading.Lock()


def _bounded(label: str, value: object) -> str:
    text = shorten(mask(storable(str(value or ""))), 100)
    with _lock:
        seen = _seen.setdefault(label, set())
        if len(seen) < MAX_VALUES:
            seen.add(text)
        return text if text in seen else "other"


@lru_cache(maxsize=4096)
def _series(metric: Counter | Histogram, *values: object) -> Any:
    labelled = [_bounded(label, value) for label, value in zip(metric._labelnames, values, strict=True)]
    if metric is RUNS:
        # Prometheus sees no increase in a series that begins at 1, and would miss the first failure.
        for status in ENDED:
            metric.labels(*labelled[:-1], status)
    return metric.labels(*labelled)


def count(run: Any, events: list[Emitted]) -> None:
    for event in events:
        match event.payload:
            case payloads.Model() as call:
                _model(run["workflow"], call)
            case payloads.ToolFinished() as finished:
                _tool(finished)
            case payloads.Moved() as moved:
                _status(run, moved)
            case payloads.Asked(kind=kind):
                _series(REQUESTS, kind).inc()
            case payloads.Decided(kind=kind, state=state):
                _series(DECISIONS, kind, state).inc()
            case payloads.CacheHit(tool=tool):
                _series(CACHE_HITS, "tool" if tool else "model").inc()
            case payloads.Retry(kind="thinking"):
                pass  # It is no error: it only withdraws streamed text that was thinking.
            case payloads.Retry(tool=None, kind=why) | payloads.Fallback(tool=None, kind=why):
                _series(ERRORS, "model", why or "error").inc()
            case payloads.Retry():
                _series(ERRORS, "tool", "retried").inc()
            case payloads.ToolError():
                _series(ERRORS, "tool", "raised").inc()
            case payloads.TaskError():
                _series(ERRORS, "worker", "raised").inc()


def _status(run: Any, moved: payloads.Moved) -> None:
    _series(RUNS, run["workflow"], run["version"], moved.type).inc()
    if moved.type in ENDED:
        _series(RUN_SECONDS, run["workflow"]).observe(Usage(*loads(run["usage"])).seconds)
    if isinstance(moved, payloads.Failed):
        _series(ERRORS, "run", moved.kind).inc()


def _model(workflow: str, call: payloads.Model) -> None:
    _series(MODEL_SECONDS, call.model).observe(call.seconds)
    _series(TOKENS, workflow, call.model, "input").inc(call.input_tokens)
    _series(TOKENS, workflow, call.model, "output").inc(call.output_tokens)
    _series(COST, workflow, call.model).inc(call.cost)


def _tool(call: payloads.ToolFinished) -> None:
    _series(TOOL_CALLS, call.tool, call.state).inc()
    if call.seconds is not None:
        _series(TOOL_SECONDS, call.tool).observe(call.seconds)
    if call.state == "failed":
        _series(ERRORS, "tool", "failed").inc()


def render(open_breakers: list[str], waiting: Mapping[str, int]) -> tuple[bytes, str]:
    """The body and content type of a scrape. `waiting` counts the open requests by kind."""
    BREAKERS.set(len(open_breakers))
    for kind in get_args(RequestKind):
        WAITING.labels(kind).set(waiting.get(kind, 0))
    return generate_latest(REGISTRY), CONTENT_TYPE_PLAIN_0_0_4
