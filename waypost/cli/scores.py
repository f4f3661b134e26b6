"""For `waypost versions`: how each version of a workflow has done, and whether stored runs still need it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import TYPE_CHECKING, Any

from waypost.plain import loads
from waypost.records import ENDED, Usage
from waypost.storage.database import Row, Tx
from waypost.storage.runs import app_name, searchable

if TYPE_CHECKING:
    from waypost.graphs.definition import Definition
    from waypost.graphs.versions import Versions
    from waypost.runs.runner import AsyncRunner

Score = dict[str, Any]


async def by_version(runner: "AsyncRunner", workflow: str | None) -> list[Score]:
    """Forks are left out: they are experiments, which may have had another model or input."""
    where = "parent IS NULL" + ("" if workflow is None else " AND workflow = :name")

    def read(tx: Tx) -> tuple[list[Row], list[Row]]:
        runs = f"SELECT id, workflow, version, status, usage FROM runs WHERE {where} ORDER BY created_at"
        joined = "events JOIN runs ON runs.id = run_id"
        rated = f"SELECT run_id, data FROM {joined} WHERE type = 'feedback' AND {where}"
        return tx.all(runs, name=searchable(workflow)), tx.all(rated, name=searchable(workflow))

    runs, rated = await runner.services.store.db.read(read)
    ratings, groups = defaultdict(list), defaultdict(list)
    for row in rated:
        ratings[row["run_id"]].append(loads(row["data"])["score"])
    for row in runs:
        groups[row["workflow"], row["version"]].append(row)
    return [_score(*key, rows, ratings) for key, rows in groups.items()]


def with_roles(scores: list[Score], files: "Mapping[str, Versions]") -> list[Score]:
    """Mark the live version and the canary, and add the versions that have had no run."""
    found = {(score["workflow"], score["version"]): score for score in scores}
    for name, versions in files.items():
        file = versions.file
        for version in file.versions:
            found.setdefault((name, version), _score(name, version, [], {}))
        if file.canary and file.canary.share:
            found[name, file.canary.version]["role"] = f"canary, {file.canary.share * 100:g}%"
        found[name, file.live]["role"] = "live"
    return sorted(found.values(), key=lambda score: score["workflow"])


async def with_pins(
    runner: "AsyncRunner", scores: list[Score], parts: "list[Definition]", name: str | None
) -> list[Score]:
    """Say of each pinned version whether it is still needed. `parts` is the user's code, if that was given.

    Code without a version counts as one while it is loaded beside a pinned version of its workflow.
    """
    needed, failed, stored = await runner.services.store.db.read(_pinned)
    found = {(score["workflow"], score["version"]): score for score in scores}
    pinned = {each.name for each in parts if each.pinned_version}
    loaded = {app_name(each.name, each.pinned_version) for each in parts if each.name in pinned}
    newest = {each.name: each.pinned_version for each in parts}
    for app in sorted(stored | needed | loaded):
        workflow, _, pin = app.partition("/")
        version = pin or None
        is_adopted = not version and app not in loaded and app in needed and workflow in pinned
        if not (version or app in loaded or is_adopted) or name not in (None, workflow):
            continue
        if newest.get(workflow) == version:
            role = "live"
        elif is_adopted:
            role = f"its runs go on with {newest[workflow]}"
        elif app in needed:
            role = "needed" if app in loaded or not parts else "needed, and missing from your code"
        else:
            role = "needed only to resume failed runs" if app in failed else "can be removed"
        found.setdefault((workflow, version), _score(workflow, version, [], {}))["role"] = role
    return list(found.values())


def _pinned(tx: Tx) -> tuple[set[str], set[str], set[str]]:
    """Three sets of "workflow/version": what unfinished runs or schedules need, what failed runs need, and all."""
    runs = tx.all(
        "SELECT DISTINCT COALESCE(app, workflow) AS app, status FROM runs WHERE root IS NULL OR status <> 'failed'"
    )
    needed = {row["app"] for row in runs if row["status"] not in ENDED}
    # A schedule's column holds the version that it names. One that names none takes the newest.
    schedules = tx.all("SELECT workflow FROM schedules WHERE next_at IS NOT NULL")
    needed |= {row["workflow"] for row in schedules if "/" in row["workflow"]}
    return needed, {row["app"] for row in runs if row["status"] == "failed"}, {row["app"] for row in runs}


def _score(workflow: str, version: str | None, runs: list[Row], ratings: Mapping[str, list[float]]) -> Score:
    ended = [run for run in runs if run["status"] in ENDED]
    used = [Usage(*loads(run["usage"])) for run in ended]
    rated = [fmean(ratings[run["id"]]) for run in runs if run["id"] in ratings]
    return {
        "workflow": workflow,
        "version": version,
        "role": None,
        "runs": len(runs),
        "ended": len(ended),
        "completion": _mean(run["status"] == "completed" for run in ended),
        "turns": _mean(usage.turns for usage in used),
        "cost": _mean(usage.cost for usage in used),
        "feedback": _mean(rated),
        "rated": len(rated),
    }


def _mean(values: Iterable[float]) -> float | None:
    return fmean(found) if (found := list(values)) else None
