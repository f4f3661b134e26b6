"""The server's tokens and the console's sessions. Only digests of their secrets are stored."""

import hashlib
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from waypost.errors import NotFound
from waypost.plain import dumps, loads, shorten
from waypost.records import moment
from waypost.settings.oidc import Role
from waypost.storage.database import Row, Tx, insert_into
from waypost.storage.runs import searchable

PREFIX = "wp_"
_LIVE = "(expires_at IS NULL OR expires_at > :now)"


@dataclass(frozen=True)
class Token:
    """Who a token stands for. `role` is what it may do here; `roles` and `context` go to its runs.

    A sign-in through an identity provider is a token too, with that `issuer` and a secret that nobody is given.
    """

    id: str
    name: str
    role: Role
    groups: tuple[str, ...] = ()
    roles: tuple[str, ...] = ()
    context: Mapping[str, Any] = field(default_factory=dict, repr=False)
    created_at: datetime | None = None
    expires_at: datetime | None = None
    issuer: str | None = None


def new_secret() -> str:
    return f"{PREFIX}{secrets.token_urlsafe(32)}"


def hashed(secret: str) -> str:
    """A fast hash is enough, since the secrets that are stored are 256 random bits."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def _as_token(row: Row) -> Token:
    return Token(
        id=row["id"],
        name=row["name"],
        role=row["role"],
        groups=tuple(loads(row["groups"])),
        roles=tuple(loads(row["roles"])),
        context=loads(row["context"]),
        created_at=moment(row["created_at"]),
        expires_at=row["expires_at"] and moment(row["expires_at"]),
        issuer=row["issuer"],
    )


def add(tx: Tx, secret: str, token: Token, seconds: float | None) -> Token:
    """Store a token, and return it with its times."""
    row = {
        "id": token.id,
        "digest": hashed(secret),
        "name": token.name,
        "role": token.role,
        "groups": dumps(list(token.groups)),
        "roles": dumps(list(token.roles)),
        "context": dumps(token.context),
        "created_at": tx.now,
        "expires_at": None if seconds is None else tx.now + seconds,
        "issuer": token.issuer,
    }
    tx.run(insert_into("tokens", *row), **row)
    return _as_token(row)


def find(tx: Tx, digest: str) -> Token | None:
    row = tx.one(f"SELECT * FROM tokens WHERE digest = :digest AND {_LIVE}", digest=digest, now=tx.now)
    return None if row is None else _as_token(row)


def digest_of(tx: Tx, token_id: str) -> str | None:
    row = tx.one("SELECT digest FROM tokens WHERE id = :id", id=searchable(token_id))
    return None if row is None else str(row["digest"])


def listed(tx: Tx) -> list[Token]:
    return [_as_token(row) for row in tx.all("SELECT * FROM tokens ORDER BY created_at, id")]


def revoke(tx: Tx, token_id: str) -> None:
    if not tx.run("DELETE FROM tokens WHERE id = :id", id=searchable(token_id)):
        raise NotFound(f"There is no token {shorten(token_id, 12)!r}. `waypost token list` gives their ids.")
    tx.run("DELETE FROM sessions WHERE token_id = :id", id=token_id)


def open_session(tx: Tx, digest: str, token_id: str, seconds: float) -> None:
    tx.run("DELETE FROM sessions WHERE expires_at <= :now", now=tx.now)
    tx.run("DELETE FROM tokens WHERE issuer IS NOT NULL AND expires_at <= :now", now=tx.now)
    tx.run(
        "INSERT INTO sessions (digest, token_id, expires_at) VALUES (:digest, :token, :until)",
        digest=digest,
        token=token_id,
        until=tx.now + seconds,
    )


def has_session(tx: Tx, digest: str) -> bool:
    sql = "SELECT 1 FROM sessions WHERE digest = :digest AND expires_at > :now"
    return tx.one(sql, digest=digest, now=tx.now) is not None


def close_session(tx: Tx, digest: str) -> None:
    sql = "DELETE FROM tokens WHERE issuer IS NOT NULL AND id IN (SELECT token_id FROM sessions WHERE digest = :digest)"
    tx.run(sql, digest=digest)
    tx.run("DELETE FROM sessions WHERE digest = :digest", digest=digest)
