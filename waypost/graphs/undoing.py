"""What a run executes if it undoes another. It has a record, requests and a lease of its own, as any run has."""

from collections.abc import Mapping
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.pregel import Pregel

from waypost.engine.scope import Scope
from waypost.engine.services import Services
from waypost.graphs.definition import Definition
from waypost.nodes.spec import Finished
from waypost.records import Limits
from waypost.tools.undo import reverse


class Undoing(Definition):
    """Its input names the run to undo. Its output lists the calls that were undone, and those that were left."""

    kind = "undoing"

    def __init__(self, original: Definition) -> None:
        self.name, self.description, self.limits = original.name, "", Limits(seconds=86_400)
        self._original = original

    @property
    def compiled(self) -> Pregel[Any, Any, Any, Any]:
        return self._original.compiled

    @property
    def has_own_nodes(self) -> bool:
        return False

    def accept(self, input: Any) -> Any:
        return input

    def briefed(self, task: str, history: list[BaseMessage]) -> Any:
        raise TypeError("An undo is no worker.")

    def check(self, services: Services, user: str | None, context: Mapping[str, Any], needs_price: bool) -> None:
        """There is nothing to check, since an undo calls no model."""

    def pin(self, user: str | None, version: str | None) -> tuple[str | None, None]:
        return version, None

    async def advance(self, scope: Scope, input: Any) -> Finished:
        output: dict[str, list[Any]] = {"undone": [], "left": []}
        for each in await reverse(scope, input["undo"]):
            output["undone" if each.action == "none" else "left"].append(
                {"tool": each.call.tool, "args": each.call.args}
            )
        scope.attempt.keep_output(self.codec, output, is_state=False)
        return Finished(output, [], lambda: output)
