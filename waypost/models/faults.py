"""What went wrong with one try, in the same terms for every provider."""

import re
import time
from collections.abc import Iterator, Mapping
from email.utils import mktime_tz, parsedate_tz
from json import JSONDecodeError
from typing import Any

from httpx import HTTPStatusError
from langchain_core import exceptions as core

from waypost.errors import ModelFailed, describe
from waypost.models.sdks import is_instance
from waypost.plain import shorten

ADVICE = {
    "auth": "Check the API key and what it may use.",
    "not_found": "Check the model's name and the server's address.",
    "bad_request": "Check the model's options and tools.",
    "rate_limit": "Resume the run later, or check the quota.",
    "unavailable": "Resume the run when the model is back, or give it fallbacks.",
    "timeout": "Resume the run, or raise Models(timeout=).",
    "overflow": "Shorten the prompt, or set Models(context_window=).",
    "filtered": "Reword the request.",
    "empty": "Resume the run, or use another model.",
    "cut_off": "Raise Models(max_tokens=), or ask for less.",
    "invalid_output": "Simplify the schema, or use a stronger model.",
}
# The kinds of fault that are temporary. They are retried, and count towards a breaker.
PASSING = ("rate_limit", "unavailable", "timeout")

_BY_TYPE: tuple[tuple[Any, str], ...] = (
    ((core.ModelAuthenticationError, core.ModelPermissionDeniedError), "auth"),
    (core.ModelNotFoundError, "not_found"),
    (core.ModelRateLimitError, "rate_limit"),
    (core.ModelInvalidRequestError, "bad_request"),
    (core.ModelRefusalError, "filtered"),
    (core.OutputParserException, "invalid_output"),
    ((core.ModelTimeoutError, TimeoutError), "timeout"),
    ((core.ModelAPIError, core.ModelConnectionError, core.IncompleteStreamError), "unavailable"),
    ((ConnectionError, JSONDecodeError), "unavailable"),
)
# The errors that LangChain passes on as a provider's library raised them. The first kind that fits counts.
_BY_SDK_CLASS = {
    "timeout": (
        "openai.APITimeoutError", "anthropic.APITimeoutError", "groq.APITimeoutError", "httpx.TimeoutException",
        "httpx2.TimeoutException", "botocore.exceptions.ReadTimeoutError", "urllib3.exceptions.ReadTimeoutError",
    ),
    "auth": ("botocore.exceptions.NoCredentialsError",),
    "bad_request": ("botocore.exceptions.ParamValidationError",),
    "unavailable": (
        "openai.APIError", "anthropic.APIError", "groq.APIError", "google.genai.errors.APIError",
        "ollama.ResponseError", "httpx.TransportError", "httpx2.TransportError", "aiohttp.ClientError",
        "google.auth.exceptions.TransportError", "botocore.exceptions.ClientError",
        "botocore.exceptions.HTTPClientError", "botocore.exceptions.ConnectionError",
    ),
}  # fmt: skip
_BY_STATUS = {401: "auth", 402: "auth", 403: "auth", 404: "not_found", 408: "timeout", 409: "unavailable"}
_BY_STATUS |= {413: "overflow", 429: "rate_limit", 501: "bad_request", 504: "timeout"}
_BY_AWS_NAME = {"throttlingexception": 429, "validationexception": 400, "modeltimeoutexception": 408}
_BY_AWS_NAME |= {"modelerrorexception": 500, "modelstreamerrorexception": 500, "modelnotreadyexception": 503}
# Servers answer most faults with the same status and no code, so only their words tell these apart.
_OVERFLOW = re.compile(
    r"exceed_context_size|context_length_exceeded|maximum context length|prompt is too long|input is too long"
    r"|exceeds? (?:the )?(?:available |max(?:imum)? )?context|exceeds the maximum number of tokens"
    r"|range of input length|maximum model length|reduce the length of the messages",
    re.I,
)
_MALFORMED = re.compile(
    r"tool_use_failed|json_validate_failed|error parsing tool call|Failed to parse tool call|for AIMessage"
)
# What a client says, before any request, of a message that it cannot write in its provider's format.
_UNSENDABLE = re.compile(r"not support|unsupported|unrecognized|only support|malformed|base64|padding", re.I)
_NO_MEDIA = re.compile(r"support (image|audio|file) input|(image|audio) input is not supported", re.I)
_BAD_KEY = re.compile(r"API_KEY_INVALID|API key not valid")
_FILTERED = re.compile(r"content_filter|content_policy|data_?inspection_?failed|Content Exists Risk", re.I)
_UNSUPPORTED = re.compile(r"response_format|json.schema|tool_choice|grammar", re.I)
_WAIT = re.compile(r"(?:try again in|retry in|retry after|retryDelay\W+)\s*((?:\d+(?:\.\d+)?\s*(?:ms|h|m|s))+)", re.I)
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
# An error quotes the prompt if it shares this many characters with it. That is tested at every fourth position.
_ECHO, _ECHO_STEP = 20, 4


class Fault(ModelFailed):
    """One failed try. `again` says that another may succeed, and `wait` is the delay the server asked for."""

    def __init__(
        self, message: str, kind: str, *, again: bool = False, wait: float | None = None, body: Any = None
    ) -> None:
        super().__init__(message, kind)
        self.again = again
        self.wait = wait
        self.body: Mapping[str, Any] = body or {}


def classify(error: Exception, family: str = "") -> Fault:
    """The fault behind an exception from any model client."""
    if isinstance(error, ModelFailed):
        return Fault(str(error), error.kind, again=error.kind in PASSING)
    if family == "google" and is_instance(error, "requests.RequestException"):
        # Its client downloads a message's URLs itself, and uses that library for nothing else.
        return Fault(f"an attachment could not be downloaded ({shorten(describe(error), 300)})", "bad_request")
    if family == "ollama" and isinstance(error, AttributeError) and isinstance(error.__context__, HTTPStatusError):
        # Its client breaks on an error whose JSON is no object, before it has raised anything of its own.
        response = error.__context__.response
        error = RuntimeError({"code": response.status_code, "error": response.json()})
    chain = list(_causes(error))
    body = next(filter(None, map(_body, chain)), {})
    status = next(filter(None, map(_status, (*chain, body))), None)
    text = f"{error} {body}"
    kind = _kind(chain, status, text)
    said = " ".join(str(body.get("message") or "").split()) or describe(error)
    said = shorten(f"HTTP {status}: {said}" if status else said, 400)
    if kind is None and isinstance(error, ValueError) and not body and _UNSENDABLE.search(text):
        kind = "bad_request"
    if kind is None:
        return Fault(said, "unavailable", again=bool(body or getattr(error, "is_retryable", False)))
    again = kind in (*PASSING, "invalid_output") and "insufficient_quota" not in text
    return Fault(said, kind, again=again, wait=_wait(chain, text), body=body)


def without_echo(text: str, sent: str) -> str:
    """An error up to where it starts to quote what was sent, which may hold memories that must be erasable."""
    # Without backslashes, so that a quotation matches however often it was escaped.
    said, sent = (" ".join(each.replace("\\", "").split()) for each in (text, sent))
    for start in range(0, len(said) - _ECHO + 1, _ECHO_STEP):
        if said[start : start + _ECHO] in sent:
            return f"{said[: max(start - _ECHO_STEP, 0)]}… [the server quotes the prompt]"
    return text


def _kind(chain: list[BaseException], status: int | None, text: str) -> str | None:
    if isinstance(chain[0], core.ContextOverflowError) or (status != 429 and _OVERFLOW.search(text)):
        return "overflow"
    if _MALFORMED.search(text):
        return "invalid_output"
    if status in (404, 500) and _NO_MEDIA.search(text):
        return "bad_request"  # As OpenRouter and llama.cpp say it.
    if status:
        if status in _BY_STATUS:
            return _BY_STATUS[status]
        if status >= 500:
            return "bad_request" if status == 500 and _UNSUPPORTED.search(text) else "unavailable"
        return "auth" if _BAD_KEY.search(text) else "filtered" if _FILTERED.search(text) else "bad_request"
    for error in chain:
        kinds = [kind for types, kind in _BY_TYPE if isinstance(error, types)]
        kinds += [kind for kind, classes in _BY_SDK_CLASS.items() if is_instance(error, *classes)]
        if kinds:
            return kinds[0]
    if re.search(r"overloaded_error|No generation|No data received|null value for 'choices'|Unexpected response", text):
        return "unavailable"
    if _FILTERED.search(text):
        return "filtered"
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(5):
        if error is None:
            return
        yield error
        error = error.__cause__


def _body(error: BaseException) -> Mapping[str, Any]:
    """A server's error as a mapping, whether it came as one, in a list, under a key or as a bare text."""
    sources = (getattr(error, name, None) for name in ("body", "details", "response"))
    for body in (*sources, *(each for each in error.args[:1] if isinstance(each, Mapping))):
        if isinstance(body, Mapping | list | str) and body:
            return _innermost(body)
    return {}


def _innermost(body: Any) -> dict[str, Any]:
    if isinstance(body, list):
        return _innermost(body[0]) if body else {}
    if not isinstance(body, Mapping):
        return {"message": body} if body else {}
    match body:
        case {"Error": {"Code": name, "Message": said}}:  # AWS's shape. In a stream it has no status.
            status = _innermost(body.get("ResponseMetadata")).get("HTTPStatusCode")
            return {"message": f"{name}: {said}", "code": _BY_AWS_NAME.get(str(name).lower(), status)}
    inner = next(filter(None, map(body.get, ("error", "errors", "detail", "msg"))), None)
    if isinstance(body.get("message"), str) and not isinstance(inner, Mapping):
        return dict(body)
    return {**body, **_innermost(inner or body.get("message"))}


def _status(source: object) -> int | None:
    if is_instance(source, "aiohttp.http_exceptions.HttpProcessingError"):
        return None  # aiohttp gives the code 400 to a body that broke off, though no server sent that status.
    for name in ("status_code", "code", "status"):
        status = source.get(name) if isinstance(source, Mapping) else getattr(source, name, None)
        if isinstance(status, int | str) and re.fullmatch(r"[45]\d\d", str(status)):
            return int(status)
    return None


def _wait(chain: list[BaseException], text: str) -> float | None:
    for error in chain:
        headers = getattr(getattr(error, "response", None), "headers", None) or {}
        for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
            value = headers.get(name, "").strip()
            if re.fullmatch(r"\d+(\.\d+)?", value):
                return float(value) * unit
            if date := parsedate_tz(value):
                return max(mktime_tz(date) - time.time(), 0.0)
    if said := _WAIT.search(text):
        parts = re.findall(r"([\d.]+)\s*(ms|h|m|s)", said[1].lower())
        return sum(float(number) * _UNITS[unit] for number, unit in parts)
    return None
