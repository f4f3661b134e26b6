"""Signing in to the console, with a token or through the identity provider, and signing out."""

import re
from typing import TYPE_CHECKING, Annotated
from urllib.parse import parse_qsl, urlencode

from fastapi import APIRouter, Depends, Request, Response
from starlette.responses import RedirectResponse

from waypost.errors import NotFound, WaypostError
from waypost.plain import digest, shorten
from waypost.server.console.rendering import Form, base, form_from_here, go_to, render
from waypost.server.errors import Unauthorized, problem_of
from waypost.server.guard import COOKIE, set_cookie
from waypost.server.service import Served, Service

if TYPE_CHECKING:
    from waypost.server.oidc import Provider

router = APIRouter(include_in_schema=False)

SIGN_IN_SECONDS = 900
"""How long someone may take at the provider."""
_PAGE = re.compile(r"(/[\w-]+)*(\?[\w=&%+.~*-]*)?", re.ASCII)
_MAX_PAGE = 1000


@router.get("/console/login")
async def login(request: Request, service: Served, then: str = "") -> Response:
    return _login_page(request, service, then)


@router.post("/console/login")
async def sign_in(
    request: Request, service: Served, form: Annotated[dict[str, str], Depends(form_from_here)]
) -> Response:
    then = form.get("then", "")
    if (cookie := await service.credentials.sign_in(form.get("token", ""))) is None:
        return _login_page(request, service, then, Unauthorized("That token is wrong, has expired, or was revoked."))
    return _signed_in(request, service, cookie, then)


@router.get("/console/login/provider")
async def go_to_provider(request: Request, service: Served, then: str = "") -> Response:
    provider = _provider(service)
    try:
        begun = await provider.begin(_redirect_uri(request, service))
    except WaypostError as error:
        return _login_page(request, service, then, error)
    response = RedirectResponse(begun["url"], 303)
    kept = {"nonce": begun["nonce"], "verifier": begun["code_verifier"], "then": _page(then)}
    set_cookie(request, response, _cookie_of(begun["state"]), urlencode(kept), SIGN_IN_SECONDS)
    return response


@router.get("/console/login/callback")
async def back_from_provider(
    request: Request, service: Served, state: str = "", code: str = "", error: str = ""
) -> Response:
    provider = _provider(service)
    kept = dict(parse_qsl(request.cookies.get(_cookie_of(state), "")))
    then = kept.get("then", "")
    try:
        if not kept.keys() >= {"nonce", "verifier"}:
            raise Unauthorized("That sign-in took too long, or began in another browser. Sign in again.")
        if error or not code:
            raise Unauthorized(f"The identity provider did not sign you in ({shorten(error, 60) or 'no code'}).")
        caller = await provider.finish(_redirect_uri(request, service), code, kept["nonce"], kept["verifier"])
        cookie = await service.credentials.sign_in_as(caller, provider.settings.issuer)
        response = _signed_in(request, service, cookie, then)
    except WaypostError as failure:
        response = _login_page(request, service, then, failure)
    response.delete_cookie(_cookie_of(state), path=base(request))
    return response


@router.post("/console/logout")
async def sign_out(request: Request, service: Served, form: Form) -> Response:
    await service.credentials.sign_out(request.cookies[COOKIE])
    response = go_to(request, "/login")
    response.delete_cookie(COOKIE, path=base(request))
    return response


def _login_page(request: Request, service: Service, then: str, error: Exception | None = None) -> Response:
    status, said = (problem.status, problem.detail) if (problem := error and problem_of(error)) else (200, None)
    return render(request, "login.html", status, then=then, error=said, has_provider=service.provider is not None)


def _signed_in(request: Request, service: Service, cookie: str, then: str) -> Response:
    response = go_to(request, _page(then))
    set_cookie(request, response, COOKIE, cookie, service.credentials.session_seconds)
    return response


def _page(then: str) -> str:
    """The page to go on to, if it is one of the console's."""
    return then if len(then) <= _MAX_PAGE and _PAGE.fullmatch(then) else ""


def _provider(service: Service) -> "Provider":
    if service.provider is None:
        raise NotFound("This server has no identity provider. Sign in with a token.")
    return service.provider


def _redirect_uri(request: Request, service: Service) -> str:
    root = service.settings.public_url or str(request.url.replace(path=request.scope.get("root_path", ""), query=""))
    return f"{root.rstrip('/')}/console/login/callback"


def _cookie_of(state: str) -> str:
    """Only the browser that began a sign-in has its cookie. Each has its own, so that two tabs can sign in."""
    return f"waypost_sign_in_{digest(state)}"
