"""Options that a workflow or the settings give a tool by its name."""

import difflib
import gc
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from langchain_core.tools import BaseTool

from waypost.approvals import Approval
from waypost.engine.scope import Scope
from waypost.errors import InvalidInput
from waypost.settings import Settings
from waypost.spelling import check_options
from waypost.tools.definition import Options, Tool, as_fields
from waypost.tools.schemas import SchemaParameters

ByName = Mapping[str, Mapping[str, Any]]

_loaded_names: set[str] = set()


class _Applied(dict[tuple[Tool, int], tuple[ByName, Tool]]):
    """Tools with their options, by the tool and the rules that it was called under."""


def applied(scope: Scope, tool: Tool) -> Tool:
    """The tool with its options in this run. The settings win over a workflow, and a workflow over the tool's own."""
    attempt, rules = scope.attempt, scope.rules.tools
    if tool.name not in rules and tool.name not in attempt.services.settings.tools:
        made = tool
    elif found := attempt.local(_Applied).get((tool, id(rules))):
        made = found[1]
    else:
        made = replace(tool, **of(tool.name, rules, attempt.services.settings))
        attempt.local(_Applied)[tool, id(rules)] = (rules, made)
    if made.undo_name and not made.is_made_in_a_run:
        attempt.services.undoable[attempt.app, made.undo_name] = made
    return made


def of(name: str, rules: ByName, settings: Settings) -> dict[str, Any]:
    in_settings = settings.tools[name].model_dump(exclude_unset=True) if name in settings.tools else {}
    return _read({**rules.get(name, {}), **in_settings})


def checked(owner: str, given: ByName | None) -> ByName:
    """Refuse options that no tool has. Returns them as fields of a `Tool`."""
    if not isinstance(given or {}, Mapping) or not all(isinstance(each, Mapping) for each in (given or {}).values()):
        raise InvalidInput(f'The tools= of {owner} gives options by name, as in {{"send": {{"approval": True}}}}.')
    for name, options in (given or {}).items():
        check_options(f"Tool {name}", options, Options.__annotations__)
    return {name: as_fields(options) for name, options in (given or {}).items()}


def stand_ins(given: ByName) -> dict[str, Tool]:
    """A tool with its options for each name. Making it refuses values that no tool could have."""
    return {
        name: Tool(name, "", print, SchemaParameters({}, name), is_foreign=True, **_read(dict(options)))
        for name, options in given.items()
    }


def refuse_unknown(where: str, names: Collection[str], known: Collection[str] | None) -> None:
    """A mistyped name must not drop a gate. `known` are the tools that a graph lists, or None if it lists none."""
    if known is not None and (problem := next(unknown(where, names, known), None)):
        raise InvalidInput(problem)


def unknown(where: str, names: Collection[str], known: Collection[str]) -> Iterator[str]:
    """A message for each name that is not `known`. Any tool in this process counts, since a node could call it."""
    if not _loaded_names.issuperset(missing := [name for name in names if name not in known]):
        _look_for_tools()
    for name in missing:
        if name not in _loaded_names:
            close = difflib.get_close_matches(name, list(known), n=1) or difflib.get_close_matches(name, _loaded_names)
            advice = f"Did you mean {close[0]}?" if close else f"There are: {', '.join(sorted(known)) or 'none'}."
            yield f"{where} names a tool {name!r}, and there is no such tool. {advice}"


def _look_for_tools() -> None:
    """Tools may have been made before Waypost was imported, so only the garbage collector knows them all."""
    was_frozen = gc.get_freeze_count() > 0
    if was_frozen:  # It lists no frozen object.
        gc.unfreeze()
    everything = gc.get_objects()
    if was_frozen:
        gc.freeze()
    kinds = _subclasses(Tool) | _subclasses(BaseTool)
    tools = [vars(each) for each in everything if id(type(each)) in kinds]
    _loaded_names.update(each.get("name", "") for each in tools if not each.get("is_foreign"))


def _subclasses(kind: type) -> set[int]:
    return {id(kind)}.union(*map(_subclasses, kind.__subclasses__()))


def _read(options: dict[str, Any]) -> dict[str, Any]:
    if isinstance(approval := options.get("approval"), Mapping):
        options["approval"] = Approval(**approval)
    return options
