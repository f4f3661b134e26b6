"""Schedules: each tick of a cron line starts one run, in the commit that moves the schedule on."""

import base64
import logging
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from waypost.engine.services import Services
from waypost.errors import InvalidInput, NotFound, StorageError, describe
from waypost.plain import check_name, dumps, loads, plain, shorten
from waypost.records import Schedule, moment
from waypost.runs import starting
from waypost.runs.registry import Registry
from waypost.storage.database import Row, Tx, insert_into
from waypost.storage.runs import app_name, searchable
from waypost.telemetry.masking import mask_secrets

if TYPE_CHECKING:
    from waypost.graphs.definition import Definition

logger = logging.getLogger("waypost")

TICKS_AT_ONCE = 200
MAX_CRON_CHARACTERS = 500
_SHORT_FORMS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}
_AS_IT_WAS_READ = "name = :name AND next_at = :next_at AND updated_at = :updated_at"


class _MovedOnError(Exception):
    """Another process has taken the tick, or the schedule has been changed."""


def next_tick(cron: str, timezone: str, after: float, until: float | None = None) -> float | None:
    try:
        zone = ZoneInfo(timezone)
    except (ZoneInfoNotFoundError, ValueError, TypeError, OSError):
        raise InvalidInput(
            f'There is no time zone {shorten(repr(timezone), 80)}. Use a name such as "Asia/Shanghai".'
        ) from None
    try:
        if not isinstance(cron, str) or len(cron) > MAX_CRON_CHARACTERS:
            raise CronSimError(f"It must be text of at most {MAX_CRON_CHARACTERS} characters")
        line = _SHORT_FORMS.get(cron.strip().lower(), cron)
        if len(line.split()) != 5:  # The library would take a sixth for seconds, and one star too many for a minute.
            raise CronSimError("Wrong number of fields")
        # In the hour that a clock change repeats, the next time on the wall can be one that has passed.
        ticks = (tick.timestamp() for tick in CronSim(line, datetime.fromtimestamp(after, zone)))
        tick = next((tick for tick in ticks if tick > after), None)
        if tick is None:
            raise CronSimError("No date matches it")
    except CronSimError as error:
        raise InvalidInput(
            f"Cannot read the cron line {shorten(repr(cron), 80)}. {error}. "
            'Write the minute, hour, day, month and weekday, as in "30 2 * * MON-FRI".'
        ) from None
    return tick if until is None or tick <= until else None


def check(
    services: Services,
    definition: "Definition",
    name: str,
    cron: str,
    input: Any,
    timezone: str | ZoneInfo,
    until: datetime | None,
    options: Mapping[str, Any],
) -> dict[str, Any]:
    """A schedule's columns. Its run is prepared from them once now, so that a mistake is not found at night."""
    check_name("name", name)
    if until is not None and not (isinstance(until, datetime) and until.utcoffset() is not None):
        raise InvalidInput(f"until={until!r} is not a time with a zone. Give a datetime with a tzinfo.")
    timezone = timezone.key if isinstance(timezone, ZoneInfo) else timezone
    next_tick(cron, timezone, 0)
    kept = {"if_busy": "queue", **options}
    for listed in kept.keys() & {"roles", "stream_mode"}:
        kept[listed] = [kept[listed]] if isinstance(kept[listed], str) else list(kept[listed] or ())
    kept["values"] = {key: base64.b64encode(data).decode() for key, data in kept.get("values", {}).items()}
    columns: dict[str, Any] = {
        "name": name,
        # Only a process that has the version which it names may take its ticks.
        "workflow": app_name(definition.name, definition.pinned_version if options.get("version") else None),
        "cron": cron,
        "timezone": timezone,
        "input": dumps(plain({} if input is None else input)),
        "options": dumps(plain(kept)),
        "ends_at": until and until.timestamp(),
    }
    new = starting.prepare(services, definition, loads(columns["input"]), **_options(columns))
    return columns | {"user_id": new.user}


def save(tx: Tx, columns: Mapping[str, Any]) -> Schedule:
    """A program may set its schedules each time that it starts, so a tick that is due stays due."""
    tx.lock(f"schedule:{columns['name']}")
    old = tx.one("SELECT * FROM schedules WHERE name = :name FOR UPDATE", name=columns["name"])
    next_at = next_tick(columns["cron"], columns["timezone"], tx.now, columns["ends_at"])
    if old and all(old[each] == columns[each] for each in ("cron", "timezone", "ends_at")):
        next_at = min(filter(None, [old["next_at"], next_at]), default=None)
    row = {
        **columns,
        "next_at": next_at,
        "last_run": old["last_run"] if old else None,
        "created_at": old["created_at"] if old else tx.now,
        "updated_at": tx.now,
        "error": None,
    }
    tx.run("DELETE FROM schedules WHERE name = :name", name=row["name"])
    tx.run(insert_into("schedules", *row), **row)
    return _as_schedule(row)


def listed(tx: Tx, user: str | None) -> list[Schedule]:
    where = "" if user is None else "WHERE user_id = :user"
    rows = tx.all(f"SELECT * FROM schedules {where} ORDER BY name", user=user and searchable(user))
    return [_as_schedule(row) for row in rows]


def delete(tx: Tx, name: str) -> None:
    if not tx.run("DELETE FROM schedules WHERE name = :name", name=name):
        raise NotFound(f"There is no schedule {name!r}. See `waypost schedules`.")


async def tick(services: Services, registry: Registry) -> list[str]:
    """Start a run for each due schedule of these workflows. Returns their ids."""

    def due(tx: Tx) -> list[Row]:
        sql = "SELECT * FROM schedules WHERE next_at <= :now AND workflow IN :names ORDER BY next_at LIMIT :limit"
        return tx.all(sql, now=tx.now, names=[*registry.by_name, *registry.by_app], limit=TICKS_AT_ONCE)

    started = []
    while rows := await services.store.db.read(due):
        for row in rows:
            try:
                started.append(await _start(services, registry, row))
            except _MovedOnError:
                continue
            except StorageError:
                raise  # The tick stays due.
            except Exception as error:  # Or one schedule would stop every worker that looks at it.
                why = mask_secrets(shorten(plain(describe(error)), 4000))
                logger.error("The schedule %r started no run: %s", row["name"], why)
                await services.store.db.write(partial(_move_on, row=row, error=why), "tick")
        if len(rows) < TICKS_AT_ONCE:
            break
    return started


async def _start(services: Services, registry: Registry, row: Row) -> str:
    options = _options(row)
    definition = registry.named(row["workflow"].partition("/")[0], options.get("version"))
    # By its key, a tick that a restore has lost gives the same idempotency keys again.
    key = f"tick of {row['name']} at {row['next_at']:.0f}"
    prepare = partial(starting.prepare, services, definition, loads(row["input"]), key=key, **options)
    new = await registry.first_in_thread(definition, prepare)
    new = replace(new, columns=new.columns | {"dates_from": row["next_at"]})

    def insert(tx: Tx) -> Row:
        if not _move_on(tx, row, run_id=new.id):
            raise _MovedOnError
        return starting.insert(tx, new)

    return await services.store.change(insert, partial(starting.fill, new=new), "tick")


def _move_on(tx: Tx, row: Row, run_id: str | None = None, error: str | None = None) -> bool:
    """The next tick is counted from now, so that those missed in an outage start one run."""
    changed = tx.run(
        f"UPDATE schedules SET next_at = :next, last_run = :run, error = :error WHERE {_AS_IT_WAS_READ}",
        next=next_tick(row["cron"], row["timezone"], tx.now, row["ends_at"]),
        run=run_id or row["last_run"],
        error=error and searchable(error),
        **{name: row[name] for name in ("name", "next_at", "updated_at")},
    )
    return changed > 0


def _options(row: Row) -> dict[str, Any]:
    options = dict(loads(row["options"]))
    return options | {"values": {key: base64.b64decode(data) for key, data in options["values"].items()}}


def _as_schedule(row: Row) -> Schedule:
    return Schedule(
        name=row["name"],
        workflow=row["workflow"].partition("/")[0],
        cron=row["cron"],
        timezone=row["timezone"],
        input=loads(row["input"]),
        user=row["user_id"] or None,
        next_at=moment(row["next_at"]) if row["next_at"] else None,
        until=moment(row["ends_at"]) if row["ends_at"] else None,
        last_run=row["last_run"],
        error=row["error"],
        created_at=moment(row["created_at"]),
        updated_at=moment(row["updated_at"]),
        options=_options(row),
    )
