"""Telling approvers, in their chat or by email, that a request waits for them.

A notification is a chore, so it is stored with its event, tried again through restarts, and holds up no run.
"""

import asyncio
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from requests import RequestException, post

from waypost import payloads
from waypost.approvals import USER
from waypost.engine.services import Services
from waypost.engine.threads import Threads
from waypost.errors import InvalidInput, NotFound, WaypostError
from waypost.plain import as_text, loads, shorten
from waypost.records import Request
from waypost.runs.chores import Chores
from waypost.settings.server import ServerSettings
from waypost.storage import requests
from waypost.storage.database import Tx
from waypost.storage.runs import RunStore, RunTx
from waypost.telemetry.masking import mask, mask_data

if TYPE_CHECKING:
    from apprise import Apprise

logger = logging.getLogger("waypost")

DEFAULT = "default"
"""In `[server.notify]`, where a request goes if it names no group, or a group that has no address."""
TIMEOUT_SECONDS = 30
SENDING_AT_ONCE = 16
MAX_ARGUMENTS = 5

_PREFIXES = {"request": "", "reminder": "Reminder: ", "escalated": "Escalated: "}
_WANTS = {
    "approval": "needs an approval",
    "question": "has a question",
    "stuck": "is stuck",
    "unknown_outcome": "does not know the outcome",
}
# Chat services read mentions, tags and links even in plain text, and several have no way to escape them.
_LOOK_ALIKES = str.maketrans("<>@", "‹›＠")
_LINK_SIGNS = re.compile(r":(?=//)|(?<=\w)\.(?=[^\W\d]{2})|(?<=\])\(")


class Undelivered(WaypostError):
    """A service did not take a notification. The message omits its address, which holds a secret."""


@dataclass(frozen=True)
class Channel:
    """One address of a group: the `number`th of its list in the settings."""

    group: str
    number: int
    url: str = field(repr=False)

    def open(self) -> "Apprise":
        try:
            from apprise import Apprise
        except ModuleNotFoundError:
            raise InvalidInput("[server.notify] needs Apprise. Run: pip install 'waypost[notify]'") from None
        if not (service := Apprise.instantiate(self.url)):
            raise InvalidInput(
                f"Setting server.notify.{self.group}: address {self.number} is not one that Apprise knows. "
                "Write it like slack://A/B/C, feishu://TOKEN or mailtos://USER:PASSWORD@HOST?to=ADDRESS."
            )
        if service.secure_protocol in ("dingtalk", "wecombot"):
            vars(service)["send"] = partial(_send_to_robot, service)
        return Apprise(service)

    def send(self, title: str, body: str) -> bool:
        return bool(self.open().notify(body, title, body_format="text", timeout=TIMEOUT_SECONDS))


def _send_to_robot(service: Any, body: str, title: str = "", **_: Any) -> bool:
    """DingTalk and WeCom refuse a message with HTTP 200 and an `errcode`, which Apprise's own `send` does not read."""
    message: dict[str, Any] = {"msgtype": "text", "text": {"content": f"{title}\n{body}" if title else body}}
    signature = {}
    if service.secure_protocol == "dingtalk":
        url, message["at"] = service.notify_url.format(token=service.token), {"atMobiles": service.targets}
        if service.secret:
            timestamp, sign = service.get_signature()  # Some versions of Apprise quote it, as `post` will.
            signature = {"timestamp": timestamp, "sign": unquote(sign)}
    else:
        url = service.api_url
    try:
        options = {"timeout": service.request_timeout, "verify": service.verify_certificate}
        reply = post(url, params=signature, json=message, **options).json()
    except RequestException:  # Its text quotes the address, which holds a secret.
        return False
    if is_refused := reply.get("errcode") != 0:
        logger.warning("%s refused a notification: %s", service.service_name, shorten(as_text(reply), 300))
    return not is_refused


def channels(settings: ServerSettings) -> Iterator[Channel]:
    for group, urls in settings.notify.items():
        yield from (Channel(group, number, url.get_secret_value().strip()) for number, url in enumerate(urls, 1))


def install(services: Services, chores: Chores) -> None:
    """Have a notification sent after each event that calls for a person."""
    threads = Threads(SENDING_AT_ONCE)  # Its own, so that a service which hangs takes none that runs need.
    services.closing.callback(threads.close)
    chores.handlers["notify"] = partial(_notify, services.store, services.settings.server, threads)
    services.store.owe_after(_PREFIXES, "notify")


async def _notify(store: RunStore, settings: ServerSettings, threads: Threads, run_id: str, seq: int) -> None:
    """Each delivery is an event, so that a retry goes only to the channels that have not had it."""

    def read(tx: Tx) -> tuple[str, Request, set[tuple[str, int]]]:
        sql = "SELECT type, data FROM events WHERE run_id = :id AND (seq = :seq OR seq > :seq AND type = 'notified')"
        if not (events := tx.all(f"{sql} ORDER BY seq", id=run_id, seq=seq)):
            raise NotFound(f"Run {run_id} was erased.")
        cause = payloads.OfRequest(**loads(events[0]["data"]))
        later = [payloads.Notified(**loads(event["data"])) for event in events[1:]]
        sent = {(each.group, each.number) for each in later if each.event == seq}
        return events[0]["type"], requests.find(tx, cause.request), sent

    type, request, sent = await store.db.read(read)
    if request.state != "open":
        return
    due = [each for each in _channels_for(type, request, settings) if (each.group, each.number) not in sent]
    title, body = await threads.run(partial(_wording, type, request, settings.public_url or ""))

    async def deliver(channel: Channel) -> bool:
        def record(run: RunTx) -> None:
            run.emit(payloads.Notified(request=request.id, event=seq, group=channel.group, number=channel.number))

        is_sent: bool = await threads.run(partial(channel.send, title, body))
        if is_sent:
            await store.change(run_id, record, "notified")
        return is_sent

    outcomes = await asyncio.gather(*map(deliver, due))
    if failed := [each for each, is_sent in zip(due, outcomes, strict=True) if not is_sent]:
        raise Undelivered(", ".join(f"Address {each.number} of {each.group}" for each in failed) + " did not take it.")


def _channels_for(type: str, request: Request, settings: ServerSettings) -> list[Channel]:
    approval = request.approval
    if approval and approval.escalate and type == "escalated":
        groups = [approval.escalate[1]]
    elif approval and approval.by:
        groups = [seat for seat in request.open_seats if seat != USER]
    else:
        groups = [] if request.is_for_its_user(settings.user_interrupts) else [DEFAULT]
    # Whatever its case, because a name from a WAYPOST_* variable arrives in lower case.
    known = {group.lower() for group in settings.notify}
    wanted = {group.lower() if group.lower() in known else DEFAULT for group in groups}
    return list({each.url: each for each in channels(settings) if each.group.lower() in wanted}.values())


def _wording(type: str, request: Request, public_url: str) -> tuple[str, str]:
    """A title and a body. The link comes first, since some services cut a long message."""
    of_tool = f": {_inert(request.tool, 60)}" if request.tool else ""
    lines = [f"{public_url.rstrip('/')}/console/requests/{request.id}", _inert(mask(request.reason), 160)]
    # An answer under review is not for everyone in a channel, where the run's own user may be.
    if request.about == "call" and isinstance(request.args, Mapping):
        shown = list(mask_data(request.args).items())
        lines += [f"- {_inert(name, 20)} = {_inert(value, 50)}" for name, value in shown[:MAX_ARGUMENTS]]
        lines += [f"- and {len(shown) - MAX_ARGUMENTS} more"] if len(shown) > MAX_ARGUMENTS else []
    if request.user:
        lines.append(f"For: {_inert(mask(request.user), 40)}")
    if request.open_seats:
        lines.append(f"Waits for: {_inert(', '.join(request.open_seats), 60)}")
    if request.expires_at:
        lines.append(f"Expires: {request.expires_at:%Y-%m-%d %H:%M} UTC")
    return f"{_PREFIXES[type]}{_inert(request.workflow, 60)} {_WANTS[request.kind]}{of_tool}", "\n".join(lines)


def _inert(value: object, length: int) -> str:
    """A value as one short line, in which no service finds a mention, a tag or a link."""
    text = "".join(each if each.isprintable() else " " for each in shorten(as_text(value), length))
    return _LINK_SIGNS.sub(lambda sign: {":": "：", ".": "．", "(": "（"}[sign[0]], text.translate(_LOOK_ALIKES))
