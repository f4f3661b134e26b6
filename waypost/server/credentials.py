"""Making tokens, and finding who holds one: from its secret, or from the console's cookie."""

import hmac
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from waypost.errors import InvalidInput
from waypost.plain import plain
from waypost.server.access import ADMIN_NAME, Caller
from waypost.settings.oidc import Role
from waypost.storage import tokens
from waypost.storage.database import Database, Tx
from waypost.storage.tokens import Token

ADMIN = Token(id="admin", name=ADMIN_NAME, role="admin")
"""The token of the settings. It is never stored."""
MAX_DAYS = 36_500


async def create(
    db: Database,
    name: str,
    role: Role,
    roles: Sequence[str] = (),
    context: Mapping[str, Any] | None = None,
    days: float | None = None,
    groups: Sequence[str] = (),
) -> tuple[Token, str]:
    """A new token and its secret, which cannot be had again."""
    caller = Caller(name, role, groups, roles=roles, context=plain(context or {}))
    if groups and not caller.reviews:
        raise InvalidInput(f"Groups are for deciding requests, which the role {role} may not. Give the role approver.")
    if days is not None and not 0 < days <= MAX_DAYS:
        raise InvalidInput(f"A token cannot last {days:g} days. Give a number above 0, up to {MAX_DAYS:,}.")
    secret, seconds = tokens.new_secret(), days and days * 86400
    return await db.write(lambda tx: tokens.add(tx, secret, _token_for(caller), seconds), "token"), secret


def caller_of(token: Token) -> Caller:
    return Caller(token.name, token.role, token.groups, roles=token.roles, context=token.context)


def _token_for(caller: Caller, issuer: str | None = None) -> Token:
    groups, roles = tuple(caller.groups), tuple(caller.roles)
    return Token(secrets.token_hex(6), caller.name, caller.role, groups, roles, caller.context, issuer=issuer)


class Credentials:
    """Looks up tokens and sessions. Each call reads the database, so a revoked token stops at once in every process."""

    def __init__(self, db: Database, admin_secret: str | None, session_seconds: float) -> None:
        self.session_seconds = session_seconds
        self._db = db
        self._admin = tokens.hashed(admin_secret.strip()) if admin_secret and admin_secret.strip() else None

    async def by_secret(self, secret: str) -> Token | None:
        digest = tokens.hashed(secret := secret.strip())
        if self._is_admin(digest):
            return ADMIN
        return await self._db.read(lambda tx: tokens.find(tx, digest)) if secret.startswith(tokens.PREFIX) else None

    async def sign_in(self, secret: str) -> str | None:
        """The cookie of a new session."""
        if (token := await self.by_secret(secret)) is None:
            return None
        return await self._db.write(lambda tx: self._open_session(tx, token, secret.strip()), "session")

    async def sign_in_as(self, caller: Caller, issuer: str) -> str:
        """The cookie of a session for someone whom a provider vouches for. It is listed and revoked as a token."""
        token, secret = _token_for(caller, issuer), tokens.new_secret()
        return await self._db.write(
            lambda tx: self._open_session(tx, tokens.add(tx, secret, token, self.session_seconds), secret), "session"
        )

    async def by_cookie(self, cookie: str) -> Token | None:
        def find(tx: Tx) -> Token | None:
            digest = self._digest_behind(tx, cookie)
            if digest is None or not tokens.has_session(tx, _session(cookie, digest)):
                return None
            return ADMIN if self._is_admin(digest) else tokens.find(tx, digest)

        return await self._db.read(find)

    async def sign_out(self, cookie: str) -> None:
        await self._db.write(
            lambda tx: tokens.close_session(tx, _session(cookie, self._digest_behind(tx, cookie))), "session"
        )

    def _open_session(self, tx: Tx, token: Token, secret: str) -> str:
        cookie = f"{token.id}.{secrets.token_urlsafe(32)}"
        tokens.open_session(tx, _session(cookie, tokens.hashed(secret)), token.id, self.session_seconds)
        return cookie

    def _is_admin(self, digest: str) -> bool:
        return self._admin is not None and hmac.compare_digest(digest, self._admin)

    def _digest_behind(self, tx: Tx, cookie: str) -> str | None:
        token_id = cookie.partition(".")[0]
        return self._admin if token_id == ADMIN.id else tokens.digest_of(tx, token_id)


def _session(cookie: str, token_digest: str | None) -> str:
    """The token is part of a session's name, so a changed admin token ends its sessions."""
    return tokens.hashed(f"{cookie}:{token_digest}")


def form_key(cookie: str) -> str:
    """What a session's forms carry. Another site can neither read nor guess it."""
    return tokens.hashed(f"form:{cookie}")
