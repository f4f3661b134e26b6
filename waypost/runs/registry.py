"""The code that a runner has. Stored data names a workflow, never a module to import."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakSet

from waypost.errors import Incompatible, InvalidInput, NotFound
from waypost.plain import loads
from waypost.storage.database import Row, Tx
from waypost.storage.runs import read_value

if TYPE_CHECKING:
    from waypost.graphs.definition import Definition

T = TypeVar("T")


class Registry:
    def __init__(self) -> None:
        self.by_name: dict[str, Definition] = {}
        self.models: dict[str, Any] = {}
        """Model objects that forks were given, by run. They cannot be stored."""
        self._used: WeakSet[Definition] = WeakSet()

    async def first_in_thread(self, definition: "Definition", work: Callable[[], T]) -> T:
        """A definition's first use imports its providers, which takes long enough to stall other runs' leases."""
        if definition in self._used:
            return work()
        result = await asyncio.to_thread(work)
        self._used.add(definition)
        return result

    def add(self, definition: "Definition") -> "Definition":
        from waypost.graphs.definition import Definition

        if not isinstance(definition, Definition):
            raise InvalidInput(
                f"A {type(definition).__name__} cannot be run. Give an Agent or a Team, "
                "or wrap a LangGraph graph in Workflow(name, graph)."
            )
        self.by_name[definition.name] = definition
        return definition

    def named(self, name: str) -> "Definition":
        if name not in self.by_name:
            has = f"It has: {', '.join(self.by_name)}." if self.by_name else "It has none."
            raise NotFound(f"This runner has no workflow {name!r}. {has} Pass it to Runner(...), or give --app.")
        return self.by_name[name]

    def for_run(self, tx: Tx, row: Row) -> "Definition":
        """The run's code, at the version that the run started with."""
        definition = self.named(row["workflow"]).at(loads(read_value(tx, row["id"], "version")))
        return definition.with_model(self.models[row["id"]]) if row["id"] in self.models else definition

    def check_model(self, run: Row) -> None:
        """A fork must not go on with the model that it replaced."""
        is_over = run["status"] in ("completed", "cancelled")
        if run["fork"] and not is_over and run["id"] not in self.models and loads(run["fork"]).get("has_own_model"):
            raise Incompatible(
                f"Run {run['id']} was forked with a model object, which only the runner that forked it has. "
                "Go on in that runner, or cancel it and fork again. A model's name lasts."
            )
