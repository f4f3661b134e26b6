"""Asking an OpenID Connect provider who someone is: at the console's sign-in, and for a bearer token."""

import asyncio
import logging
import math
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, get_args

import httpx2
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.starlette_client import OAuth
from joserfc import jwt
from joserfc.errors import InvalidKeyIdError, JoseError
from joserfc.jwk import KeySet
from joserfc.jws import JWSRegistry

from waypost.errors import Forbidden, InvalidInput, describe
from waypost.plain import shorten
from waypost.server.access import Caller
from waypost.server.errors import ProviderDown, Unauthorized
from waypost.settings.oidc import OidcSettings, Role

logger = logging.getLogger("waypost")

TIMEOUT_SECONDS = 10
LEEWAY_SECONDS = 30
KEYS_SECONDS = 600
"""How long the provider's keys are used before they are read again, so that a withdrawn key stops working."""
KEYS_REST_SECONDS = 5
"""The least time between two readings. Anyone can send a token that names an unknown key."""

# Only signatures by a private key: with HS256, whoever knows the key that checks a token can also make one.
_SIGNATURES = JWSRegistry(
    algorithms=["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA", "Ed25519"],
    strict_check_header=False,
)
_JWT = re.compile(r"[\w-]+\.[\w-]+\.[\w-]*", re.ASCII)


class Provider:
    """The provider's client. It connects at the first sign-in, so the server can start while the provider is down."""

    def __init__(self, settings: OidcSettings) -> None:
        self.settings = settings
        self._client: Any = OAuth().register(
            "provider",
            client_id=settings.client_id,
            client_secret=settings.client_secret and settings.client_secret.get_secret_value(),
            issuer=settings.issuer,
            server_metadata_url=f"{settings.issuer.rstrip('/')}/.well-known/openid-configuration",
            client_kwargs={
                "scope": " ".join(dict.fromkeys(("openid", *settings.scopes.split()))),
                "code_challenge_method": "S256",
                "timeout": TIMEOUT_SECONDS,
            },
        )
        self._reading_keys = asyncio.Lock()
        self._keys: KeySet | None = None
        self._keys_read_at = self._keys_tried_at = -math.inf

    async def begin(self, redirect_uri: str) -> dict[str, str]:
        """The `url` to send a browser to, and the `state`, `nonce` and `code_verifier` of that sign-in."""
        with _provider_errors():
            return dict(await self._client.create_authorization_url(redirect_uri))

    async def finish(self, redirect_uri: str, code: str, nonce: str, code_verifier: str) -> Caller:
        """Who signed in, from the code that the browser came back with."""
        with _provider_errors():
            await self._client.load_server_metadata()
        try:
            with _provider_errors(refusals=False):
                token = await self._client.fetch_access_token(redirect_uri, code=code, code_verifier=code_verifier)
                claims = await self._client.parse_id_token(token, nonce, leeway=LEEWAY_SECONDS)
        except AuthlibBaseError as error:
            logger.warning("A sign-in failed: %s", describe(error))
            raise Unauthorized(f"The sign-in was refused ({shorten(str(error.error), 60)}). Try again.") from None
        if not claims:
            raise Unauthorized("The identity provider sent no ID token. Check that it serves OpenID Connect.")
        # Some providers keep the ID token short, and give the other claims only when they are asked.
        is_short = any(_claim(claims, name) is None for name in self._claim_names)
        if is_short and "userinfo_endpoint" in self._client.server_metadata:
            with _provider_errors():
                claims = await self._client.userinfo(token={**token, "userinfo": claims}) | claims
        return self._caller(claims)

    async def by_bearer(self, token: str) -> Caller | None:
        """The holder of a token that the provider signed for this server. None if it is no JWT."""
        if not _JWT.fullmatch(token):
            return None
        keys = await self._current_keys(KEYS_SECONDS)
        try:
            try:
                claims = jwt.decode(token, keys, registry=_SIGNATURES).claims
            except InvalidKeyIdError:  # The provider may have a new key.
                claims = jwt.decode(token, await self._current_keys(0), registry=_SIGNATURES).claims
            jwt.JWTClaimsRegistry(
                leeway=LEEWAY_SECONDS,
                iss={"essential": True, "value": self.settings.issuer},
                aud={"essential": True, "value": self.settings.audience or self.settings.client_id},
                exp={"essential": True},
            ).validate(claims)
        except (JoseError, ValueError, TypeError) as error:
            raise Unauthorized(f"The identity token is refused ({shorten(str(error), 100)}). Get a new one.") from None
        return self._caller(claims)

    async def _current_keys(self, max_age: float) -> KeySet:
        """The provider's keys. While it is down, those last read go on serving."""
        is_due = time.monotonic() - self._keys_read_at >= max_age
        can_go_on = self._keys is not None and max_age > 0 and self._reading_keys.locked()
        if is_due and not can_go_on:
            async with self._reading_keys:
                if time.monotonic() - self._keys_tried_at >= KEYS_REST_SECONDS:
                    try:
                        with suppress(ProviderDown), _provider_errors():
                            self._keys = KeySet.import_key_set(await self._client.fetch_jwk_set(force=True))
                            self._keys_read_at = time.monotonic()
                    finally:
                        self._keys_tried_at = time.monotonic()
        if self._keys is None:
            raise ProviderDown
        return self._keys

    @property
    def _claim_names(self) -> list[str]:
        given = self.settings
        return list(filter(None, (given.name_claim, given.groups_claim, given.roles_claim, given.run_roles_claim)))

    def _caller(self, claims: Mapping[str, Any]) -> Caller:
        settings = self.settings
        # Where people type their own address, anyone could otherwise take a colleague's.
        if "email" in self._claim_names and claims.get("email_verified", True) not in (True, "true"):
            raise Forbidden("Your email address is not verified. Verify it with the identity provider first.")
        if not isinstance(name := _claim(claims, settings.name_claim), str):
            raise Unauthorized(
                f"The identity provider gave no claim {settings.name_claim!r}. Check name_claim and scopes."
            )
        held = _values(claims, settings.roles_claim or settings.groups_claim)
        role = next((role for role in get_args(Role) if _matches(settings.roles.get(role, ()), held)), None)
        if role is None:
            raise Forbidden(f"The account {shorten(name, 100)} has no role on this server. Ask an admin for one.")
        try:
            groups, run_roles = _values(claims, settings.groups_claim), _values(claims, settings.run_roles_claim)
            return Caller(name, role, groups, roles=run_roles)
        except InvalidInput as error:
            raise Forbidden(f"This account cannot be used here. {error}") from None


@contextmanager
def _provider_errors(refusals: bool = True) -> Iterator[None]:
    """Turn errors into `ProviderDown`. The cause names the provider's addresses, so it goes to the log alone."""
    try:
        yield
    except (httpx2.HTTPError, ValueError, RuntimeError, JoseError, AuthlibBaseError) as error:
        if isinstance(error, AuthlibBaseError) and not refusals:
            raise
        logger.error("The identity provider cannot be used: %s", describe(error))
        raise ProviderDown from None


def _claim(claims: Mapping[str, Any], name: str) -> Any:
    """A claim by its whole name, which may be a URL, or else by a path such as `realm_access.roles`."""
    if name in claims:
        return claims[name]
    found: Any = claims
    for part in name.split("."):
        found = found.get(part) if isinstance(found, Mapping) else None
    return found


def _values(claims: Mapping[str, Any], name: str | None) -> list[str]:
    found = _claim(claims, name) if name else None
    return [each for each in (found if isinstance(found, list | dict) else [found]) if isinstance(each, str) and each]


def _matches(patterns: tuple[str, ...], values: list[str]) -> bool:
    """In a pattern, `*` stands for any text. Alone, it also fits someone with no values."""
    expressions = [".*".join(map(re.escape, pattern.split("*"))) for pattern in patterns]
    return "*" in patterns or any(re.fullmatch(each, value) for each in expressions for value in values)
