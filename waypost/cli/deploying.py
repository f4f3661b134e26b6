"""For the doctor: what a deploy of the user's code would do to the runs that are unfinished. No node runs."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache, partial

from waypost.errors import Incompatible, NotFound
from waypost.graphs.definition import Definition
from waypost.records import UNFINISHED
from waypost.runs import lifecycle
from waypost.runs.registry import Registry, UnknownItem
from waypost.storage import steps
from waypost.storage.database import Database, Row, Tx
from waypost.storage.runs import RunTx, app_of
from waypost.tools import declared, gate


async def warnings(db: Database, workflows: Iterable[Definition]) -> list[str]:
    registry, tool_named = Registry(), cache(declared.in_code_of)
    for each in workflows:
        registry.add(each)

    def why_not(run: Row, tx: Tx) -> str | None:
        try:
            lifecycle.check_code(RunTx(tx, run), definition := registry.for_run(tx, run))
            # A node most likely calls the tool that its code refers to. That is enough to warn, though not to refuse.
            for call in steps.open_call_of_each_tool(tx, run["id"]):
                if call.place and (tool := tool_named(definition, call.name)):
                    gate.check_unchanged(RunTx(tx, run), call, tool)
        except UnknownItem:
            return None  # The code of a map's item may be made only while its root runs.
        except NotFound:
            return f"It has no such workflow. Keep the old one beside the new, or cancel them, such as run {run['id']}."
        except Incompatible as error:
            return str(error)
        return None

    misfits, unpinned = defaultdict(list), Counter[str]()
    sql = "SELECT * FROM runs WHERE status IN :unfinished ORDER BY created_at"
    for run in await db.read(lambda tx: tx.all(sql, unfinished=list(UNFINISHED))):
        if reason := await db.read(partial(why_not, run)):
            misfits[app_of(run)].append(reason)
        elif (code := registry.by_app.get(app := app_of(run))) and app == code.name and code.pinned_version:
            unpinned[app] += 1
    return [
        f"Unfinished runs of {app} that this code cannot go on with: {len(reasons):,}. {reasons[0]}"
        for app, reasons in sorted(misfits.items())
    ] + [
        f"Unfinished runs of {name} that are tied to no version, and so go on with version "
        f"{registry.by_app[name].pinned_version}: {count:,}. If they need the old code, list it too, with no version."
        for name, count in sorted(unpinned.items())
    ]
