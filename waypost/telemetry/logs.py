"""Logs: three streams made from a run's events, and masking for whatever else is logged."""

import logging
import re
import sys
import traceback
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from typing import Any

from waypost import payloads
from waypost.payloads import Emitted
from waypost.plain import dumps, plain
from waypost.settings.telemetry import TelemetrySettings
from waypost.telemetry.masking import mask, mask_data
from waypost.telemetry.pseudonyms import pseudonym

MODEL, TOOL, RUN = STREAMS = [logging.getLogger(f"waypost.{name}") for name in ("model", "tool", "run")]

_LEVELS: dict[type[payloads.Payload], int] = {
    **dict.fromkeys((payloads.Failed, payloads.ToolError, payloads.TaskError, payloads.BudgetWarning), logging.WARNING),
    **dict.fromkeys((payloads.Retry, payloads.Fallback, payloads.Breaker), logging.WARNING),
    **dict.fromkeys((payloads.Node, payloads.Trace, payloads.Message, payloads.Recalled), logging.DEBUG),
    payloads.ToolsOffered: logging.DEBUG,
    # These hold a graph's own data, which like messages and results is never logged.
    **dict.fromkeys((payloads.Updates, payloads.Custom, payloads.Stream, payloads.Checkpoint), logging.NOTSET),
}
_BARE = re.compile(r"[\w.:/@#\[\]-]+")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def mask_record(record: logging.LogRecord) -> bool:
    """Mask a record in place. Its exception becomes text, so that no handler can print the original."""
    try:
        message = record.getMessage()
    except Exception:
        # logging would report the mistake by printing the arguments as they are.
        message = f"{record.msg} {record.args!r}"
        record.msg, record.args = message, ()
    if (masked := mask(message)) != message:
        args, record.args = record.args, ()
        # Some formatters, uvicorn's among them, read the arguments. They stay if masking each one is enough.
        with suppress(TypeError, ValueError):
            each = tuple(mask(arg) if isinstance(arg, str) else arg for arg in args or ())
            if each and str(record.msg) % each == masked:
                record.args = each
        if not record.args:
            record.msg = masked
    if record.exc_info and record.exc_info[1] is not None:
        record.exc_text = "".join(traceback.format_exception(record.exc_info[1])).rstrip()
        record.exc_info = None
    record.exc_text = record.exc_text and mask(record.exc_text)
    record.stack_info = record.stack_info and mask(record.stack_info)
    return True


# A filter holds for one logger and not for its children. These are Waypost's own, not the host's.
for _name in ("waypost", "waypost.memory"):
    logging.getLogger(_name).addFilter(mask_record)
for _stream in STREAMS:
    _stream.addHandler(logging.NullHandler())


def log_events(settings: TelemetrySettings, run: Any, events: list[Emitted]) -> None:
    """One record for each event, with the attributes `run_id`, `event` and `fields`."""
    lowest = logging.DEBUG if any(each.isEnabledFor(logging.INFO) for each in STREAMS) else logging.WARNING
    for event in events:
        payload = event.payload
        level = _LEVELS.get(type(payload), logging.INFO)
        if level < lowest or not (stream := _stream_of(payload)).isEnabledFor(level):
            continue
        about = {
            "workflow": run["workflow"],
            "version": run["version"],
            "worker": event.worker,
            "seq": event.seq,
        }
        if stream is RUN and run["user_id"]:
            about["user"] = pseudonym(settings, run["user_id"])
        if by := vars(payload).get("by"):
            about["by"] = pseudonym(settings, str(by))
        given = {key: value for key, value in (vars(payload) | about).items() if value is not None}
        fields = {"run_id": run["id"]} | plain(mask_data(given))
        line = " ".join([payload.type, *(f"{key}={_quoted(value)}" for key, value in fields.items())])
        stream.log(level, line, extra={"run_id": run["id"], "event": payload.type, "fields": fields})


def _stream_of(payload: payloads.Payload) -> logging.Logger:
    match payload:
        case payloads.Model() | payloads.Choice(model=str()):
            return MODEL
        case payloads.TaskStarted() | payloads.TaskFinished() | payloads.TaskError() | payloads.TaskSentBack():
            return RUN
        case payloads.OfCall() | payloads.Choice():
            return TOOL
    return RUN


def _quoted(value: Any) -> str:
    return value if isinstance(value, str) and _BARE.fullmatch(value) else _inert(dumps(value))


def _inert(text: str) -> str:
    """Text that can neither begin a line of its own nor drive a terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


class _Stderr(logging.Handler):
    """Writes to whatever `sys.stderr` is now: a progress bar swaps it."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record) + "\n", end="", file=sys.stderr, flush=True)
        except Exception:
            self.handleError(record)


class _MaskedRecords:
    """A record factory, so that a logger with a handler of its own is masked too."""

    def __init__(self) -> None:
        self._make = logging.getLogRecordFactory()

    def __call__(self, *args: Any, **kwargs: Any) -> logging.LogRecord:
        record = self._make(*args, **kwargs)
        if logging.getLogger(record.name) not in STREAMS:
            mask_record(record)
        return record


def configure_logging(settings: TelemetrySettings, level: str = "info") -> None:
    """For a program, never a library: log to stderr, masked. The setting `log_level` wins over `level`."""
    import structlog

    is_terminal = sys.stderr.isatty()
    is_console = is_terminal if settings.log_format == "auto" else settings.log_format == "console"
    console = structlog.dev.ConsoleRenderer(
        colors=is_terminal, sort_keys=False, exception_formatter=structlog.dev.plain_traceback
    )
    render: list[Any] = [_for_terminal, console] if is_console else [structlog.processors.JSONRenderer(_json)]
    handler = _Stderr()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[
                structlog.processors.TimeStamper("iso"),
                structlog.stdlib.add_log_level,
                structlog.stdlib.add_logger_name,
                _unpack,
            ],
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *render],
        )
    )
    if not isinstance(logging.getLogRecordFactory(), _MaskedRecords):
        logging.setLogRecordFactory(_MaskedRecords())
    root = logging.getLogger()
    root.handlers[:] = [*(each for each in root.handlers if not isinstance(each, _Stderr)), handler]
    logging.getLogger("waypost").setLevel((settings.log_level or level).upper())
    logging.captureWarnings(True)


def _unpack(logger: object, method: str, entry: MutableMapping[str, Any]) -> Mapping[str, Any]:
    record = entry["_record"]
    if record.exc_text:
        entry["exception"] = record.exc_text
    if logging.getLogger(record.name) in STREAMS and hasattr(record, "fields"):
        return {**entry, **record.fields, **entry, "event": record.event}
    return entry


def _json(entry: Mapping[str, Any], **options: Any) -> str:
    return dumps(plain(entry))


def _for_terminal(logger: object, method: str, entry: MutableMapping[str, Any]) -> Mapping[str, Any]:
    for key, value in entry.items():
        if isinstance(value, str):
            lines = value.split("\n") if key in ("exception", "stack_info") else [value]
            entry[key] = "\n  ".join(map(_inert, lines))
    return entry
