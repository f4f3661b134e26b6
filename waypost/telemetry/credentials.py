"""Finding keys, tokens and passwords: by their shape, by the name before them, or from the environment."""

import os
import re
from collections.abc import Iterator
from functools import lru_cache

from waypost.telemetry.personal import Finding

_SHORTEST = 8
_VARIABLE = re.compile(r"(?:^|_)(?:(?:API|ACCESS|SECRET|PRIVATE)_?KEY|TOKEN|SECRET|PASSWORD|PASSWD)$|_KEY$")

# Quantifiers are possessive or bounded, so that no text takes more than linear time.
_SHAPED = re.compile(
    r"(?<![A-Za-z0-9])(?:"
    r"(?:sk-|[sr]k_(?:live|test)_|lsv2_|ls__|gsk_|xai-|pplx-|tvly-|whsec_|gh[pousr]_|github_pat_"
    r"|glpat-|xox[a-z]-|xapp-|AIza|ya29\.|pypi-AgE)(?![a-z_-]{0,19}+(?![\w-]))[\w-]{12,}+"
    r"|(?:hf|npm|r8)_[A-Za-z0-9]{30,}+|(?:AKIA|ASIA)[A-Z0-9]{16}|(?:LTAI|AKID)[A-Za-z0-9]{12,}+"
    r"|(?<![_-])eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*+|SG\.[\w-]{16,64}+\.[\w-]{16,}+"
    r"|hooks\.slack\.com/services/[\w/]++)"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,8}-----"
    r"(?:[\w\s+/=:,]|-(?!-))*+(?:-----END [A-Z ]{0,40}-----)?",
    re.ASCII,
)
_IN_URL = re.compile(r"://[^\s:/@]{0,256}+:(?!\d{1,5}[/?\"',])([^\s/\"]{1,512})@|://([\w-]{20,256}+)@", re.ASCII)
_PASSWORD = r"password|passwd|passphrase|(?<![a-z])pwd|密码|密碼|口令"
_KEY = r"(?:api|access|secret|private|subscription)[ _-]?key|secret|(?:access|auth|api|refresh)_?token|密钥"
_NAMED = re.compile(
    r"(?=[abckprst密口令])(?:"  # The first letters of what follows: most places are passed over at once.
    rf"(?:(?P<sure>{_PASSWORD}|{_KEY})|token|令牌|(?<=[?&-])signature|(?<=[?&])(?:key|sig))"
    r"(?P<link>\\?[\"']? {0,3}[:=] {0,3}| is:? | ?[是为]:? ?)"
    r"(?:\\?\"(?P<double>[^\"\n]{1,512}?)\\?\"|'(?P<single>[^'\n]{1,512}+)'"
    r"|(?P<bare>(?![\[{])[!#-%(*+\--:<-\[\]-|~]++))"
    r"|(?:authorization\\?[\"']? ?[:=] ?\\?[\"']?(?:basic|token)|bearer) {1,3}(?P<bearer>[\w.~+/=-]{6,}+)"
    r"|cookie\\?[\"']?: ?\\?[\"']?(?P<cookie>[\w.-]{1,64}+=[^\n\"']++))",
    re.ASCII | re.IGNORECASE,
)
_HINTS = re.compile("pass|pwd|key|secret|token|sig|bearer|basic|cookie|密|令")
_SECRET_NAME = re.compile(rf"(?:(?P<sure>{_PASSWORD}|{_KEY}|authorization|cookie|cvv|cvc)|token|令牌)\Z")
_MARKER_NAME = re.compile(r"(?:next|page|resume|continuation|sync|client|request|idempotency)[_-]?token\Z")
"""These tokens mark a place in a list, or name a request. They open nothing."""
_NOT_SECRET = {"none", "null", "true", "false", "[secret]"}


def in_environment() -> tuple[str, ...]:
    """The values of variables such as OPENAI_API_KEY, read now, since a notebook sets them late."""
    values = (os.environ.get(name, "").strip() for name in _secret_names(tuple(os.environ)))
    # A plain word, such as the password "postgres", would be masked wherever it is written.
    return tuple(each for each in values if len(each) >= (2 * _SHORTEST if each.isalpha() else _SHORTEST))


@lru_cache(maxsize=4)
def _secret_names(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if _VARIABLE.search(name.upper())]


def find(text: str, known: tuple[str, ...]) -> Iterator[Finding]:
    """The credentials in `text`, the `known` ones included."""
    for secret in known:
        at = text.find(secret)
        while at >= 0:
            yield at, at + len(secret), "secret"
            at = text.find(secret, at + len(secret))
    for found in _SHAPED.finditer(text):
        yield *found.span(), "secret"
    if "@" in text:
        for found in _IN_URL.finditer(text):
            if found[found.lastindex or 0] != "[secret]":
                yield *found.span(found.lastindex or 0), "secret"
    if _HINTS.search(text.lower()):
        for found in _NAMED.finditer(text):
            if _is_value(found):
                yield *found.span(found.lastgroup or 0), "secret"


def is_named_secret(key: str, value: str) -> bool:
    """Whether a mapping's key says that its value is a credential."""
    sure = _is_sure(key)
    return sure is not None and bool(value) and (sure or _looks_random(value))


@lru_cache(maxsize=1024)
def _is_sure(key: str) -> bool | None:
    name = _SECRET_NAME.search(key.lower())
    return bool(name["sure"]) if name and not _MARKER_NAME.search(key.lower()) else None


def _is_value(found: re.Match[str]) -> bool:
    """Tell "password: hunter2" from "my password is wrong" and "unexpected token: else"."""
    value = found[found.lastgroup or 0]
    if value.lower() in _NOT_SECRET:
        return False
    if found["cookie"]:
        return True
    if found["bearer"]:
        return not (value.rstrip(".").isalpha() and value[1:].islower() and len(value) < 16)
    if not found["sure"]:
        return _looks_random(value)
    if not found["bare"] or "=" in found["link"] or not value.rstrip(".!?").isalpha():
        return True
    return "is" not in found["link"] and found.string[found.end() : found.end() + 1] != " "


def _looks_random(value: str) -> bool:
    return len(value) >= _SHORTEST and " " not in value and (len(value) >= 20 or not value.isalpha())
