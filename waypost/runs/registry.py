"""The code that a runner has. Stored data names a workflow, never a module to import."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast
from weakref import WeakSet

from waypost.engine.services import CodeOfRuns
from waypost.errors import Incompatible, InvalidInput, NotFound
from waypost.plain import loads
from waypost.storage import steps
from waypost.storage.database import Row, Tx
from waypost.storage.runs import app_name, app_of, read_value

if TYPE_CHECKING:
    from waypost.graphs.definition import Definition

T = TypeVar("T")


class UnknownItem(Incompatible):
    """The run is an item of a map, over something that only its root's node can make."""


class Registry:
    def __init__(self) -> None:
        self.by_name: dict[str, Definition] = {}
        """The last given of each name, which new runs take."""
        self.by_app: dict[str, Definition] = {}
        """By "app", which is a workflow's name, followed by "/" and its version if that is pinned."""
        self.nested: dict[tuple[str, str], Definition] = {}
        """The agents and workflows that nodes have invoked or mapped, by their run's app and their own name."""
        self.of_runs = CodeOfRuns()
        self.models: dict[str, Any] = {}
        """Model objects that forks were given, by run. They cannot be stored."""
        self._used: WeakSet[Definition] = WeakSet()

    async def first_in_thread(self, definition: "Definition", work: Callable[[], T]) -> T:
        """Call `work`, in a thread at a definition's first use. That imports providers, and would stall other runs."""
        if definition in self._used or not any(part.names_a_model for part in definition.parts()):
            return work()
        result = await asyncio.to_thread(work)
        self._used.add(definition)
        return result

    def add(self, definition: "Definition", *, may_replace: bool = True) -> "Definition":
        from waypost.graphs.definition import Definition

        if not isinstance(definition, Definition):
            raise InvalidInput(
                f"A {type(definition).__name__} cannot be run. Give each Agent or Team as an argument of its own, "
                "or wrap a LangGraph graph in Workflow(name, graph)."
            )
        name, version = definition.name, definition.pinned_version
        earlier = self.by_app.get(app_name(name, version))
        if not may_replace and earlier not in (None, definition) and earlier and earlier.pinned_version == version:
            raise InvalidInput(f"Two workflows are named {name}. Rename one, or give each its own version=.")
        if version is None or earlier is not definition:  # Running an older version does not make it the newest.
            self.by_name[name] = definition
        self.by_app[app_name(name, version)] = definition
        if name not in self.by_app or self.by_app[name].pinned_version is not None:
            self.by_app[name] = self.by_name[name]
        return definition

    def named(self, name: str, version: str | None = None) -> "Definition":
        if name not in self.by_name:
            has = f"It has: {', '.join(self.by_name)}." if self.by_name else "It has none."
            raise NotFound(f"This runner has no workflow {name!r}. {has} Pass it to Runner(...), or give --app.")
        return self.by_app.get(app_name(name, version)) or self.by_name[name] if version else self.by_name[name]

    def has(self, run: Row) -> bool:
        return app_of(run) in self.by_app

    def base_of(self, run: Row) -> "Definition":
        """The run's code, without the settings that the run keeps."""
        if not self.has(run):
            name, _, version = app_of(run).partition("/")
            self.named(name)
            raise Incompatible(
                f"Run {run['id']} goes on only with version {version} of {name}, which this runner lacks. "
                "Give the runner that version too, or cancel the run."
            )
        if run["root"] is None:
            return self.by_app[app_of(run)]
        item = self.of_runs.get((run["root"], run["root_key"])) or self.used_by(app_of(run), run["workflow"])
        if item is None:
            raise _unknown(run)
        return item

    def used_by(self, app: str, name: str) -> "Definition | None":
        """The agent or workflow that a node of this app uses by this name. The runner need not have been given it."""
        return self.nested.get((app, name)) or self.declared(app, name)

    def invoked_by(self, run: Row, name: str) -> "Definition | None":
        """The same for one run, which never gets what another run made."""
        if own := self.of_runs.get((run["id"], name)):
            return cast("Definition", own)
        if (found := self.used_by(app_of(run), name)) and found.is_made_in_a_run:
            raise Incompatible(f"Its node made {name} in another process. Make that at the top of a module.")
        return found

    def declared(self, app: str, name: str) -> "Definition | None":
        """The agent or workflow of this name that is found without running a node."""
        from waypost.graphs.definition import Definition

        newest, root = self.by_name.get(name) or Definition.loaded.get(name), self.by_app.get(app)
        return root.code_named(Definition, name, newest, self.by_app) if root else newest

    def for_run(self, tx: Tx, row: Row) -> "Definition":
        """The run's code, at the version that the run started with."""
        if row["undoes"]:
            from waypost.graphs.undoing import Undoing

            return Undoing(self.base_of(row))
        base: Definition | None = self.base_of(row)
        if row["root"] and (row["root"], row["root_key"]) not in self.of_runs:
            # What another run's node made under this name may hold another user's data.
            made_by = steps.find(tx, row["root"], row["root_key"])
            is_own = made_by is None or made_by.args.get("is_own")
            base = None if is_own else self.declared(app_of(row), row["workflow"])
        if base is None:
            raise _unknown(row)
        definition = base.at(loads(read_value(tx, row["id"], "version")))
        return definition.with_model(self.models[row["id"]]) if row["id"] in self.models else definition

    def check_model(self, run: Row) -> None:
        """A fork must not go on with the model that it replaced."""
        is_over = run["status"] in ("completed", "cancelled")
        if run["fork"] and not is_over and run["id"] not in self.models and loads(run["fork"]).get("has_own_model"):
            raise Incompatible(
                f"Run {run['id']} was forked with a model object, which only the runner that forked it has. "
                "Go on in that runner, or cancel it and fork again. A model's name lasts."
            )


def _unknown(item: Row) -> UnknownItem:
    return UnknownItem(f"Run {item['id']} is an item for {item['workflow']}, which this process has not made yet.")
