"""Telling the configured address that a run waits or has ended. It is a chore, so it is retried.

The headers and the signature are those of Standard Webhooks (standardwebhooks.com).
"""

import base64
import hmac
import json
import time
from contextlib import suppress
from typing import Any

import httpx

from waypost.errors import InvalidInput, WaypostError
from waypost.plain import dumps, loads, plain
from waypost.records import ENDED, moment
from waypost.storage import views
from waypost.storage.database import Database, Tx
from waypost.storage.runs import find_run

TIMEOUT_SECONDS = 10.0
_BASE64_PREFIX = "whsec_"


class Undelivered(WaypostError):
    """The webhook's receiver did not take it. The message omits the address, which may hold a secret."""


def _keys(secret: str) -> list[bytes]:
    """The standard's libraries decode a secret that is given as text, and use one that is given as bytes as it is."""
    if not secret.startswith(_BASE64_PREFIX):
        return [secret.encode()]
    with suppress(ValueError):
        if decoded := base64.b64decode(secret.removeprefix(_BASE64_PREFIX) + "=="):
            return [decoded, secret.encode()]
    raise InvalidInput(
        f"The webhook_secret begins with {_BASE64_PREFIX}, but the rest is not base64. "
        f"Make one with: echo {_BASE64_PREFIX}$(openssl rand -base64 32)"
    )


def signature(secret: str, id: str, timestamp: str, body: bytes) -> str:
    """The header's value, which has a signature for each key."""
    content = f"{id}.{timestamp}.".encode() + body
    return " ".join(f"v1,{base64.b64encode(hmac.digest(key, content, 'sha256')).decode()}" for key in _keys(secret))


class Webhook:
    def __init__(self, db: Database, url: str, secret: str) -> None:
        self._db = db
        self._url = url
        self._secret = secret
        _keys(secret)  # Refuse a bad secret when the server starts.
        self._client = httpx.AsyncClient(timeout=TIMEOUT_SECONDS, follow_redirects=False)

    async def deliver(self, run_id: str, seq: int) -> None:
        payload = await self._db.read(lambda tx: _payload(tx, run_id, seq))
        if payload["type"] == "run.waiting" and not payload["requests"]:
            return  # It waits for the items of its map, and each of those is announced with its own requests.
        body, now = dumps(payload).encode(), str(int(time.time()))
        headers = {
            "content-type": "application/json",
            "webhook-id": payload["id"],
            "webhook-timestamp": now,
            "webhook-signature": signature(self._secret, payload["id"], now, body),
        }
        try:
            async with self._client.stream("POST", self._url, content=body, headers=headers) as reply:
                if not reply.is_success:
                    raise Undelivered(f"Its receiver answered {reply.status_code}.")
        except httpx.HTTPError as error:
            raise Undelivered(f"Its receiver cannot be reached ({type(error).__name__}).") from None

    async def close(self) -> None:
        await self._client.aclose()


def _payload(tx: Tx, run_id: str, seq: int) -> dict[str, Any]:
    """The stop as it was at event `seq`, so that every try sends the same body."""
    run = find_run(tx, run_id)
    events = tx.all(
        "SELECT type, at, data FROM events WHERE run_id = :id AND seq <= :seq AND type IN :types ORDER BY seq",
        id=run_id,
        seq=seq,
        types=("request", "decision", "waiting", *ENDED),
    )
    said = (loads(event["data"]) for event in events if event["type"] in ("request", "decision"))
    states = {each["request"]: each.get("state", "open") for each in said}
    stop = next(event for event in reversed(events) if event["type"] in ("waiting", *ENDED))
    return {
        "id": f"{run_id}-{seq}",
        "type": f"run.{stop['type']}",
        "at": moment(stop["at"]).isoformat(),
        "run_id": run_id,
        "workflow": run["workflow"],
        "user": run["user_id"] or None,
        "thread": plain(json.loads(run["thread"])),
        "requests": [
            {"id": request.id, "kind": request.kind, "tool": request.tool}
            for request in views.requests_of(tx, run_id)
            if states.get(request.id) in ("open", "reopened")
        ],
    }
