"""YAML without its surprises: `no`, `007`, `12:30` and dates are text, and no tag builds an object."""

import json
import re
from dataclasses import dataclass
from typing import Any

import yaml

from waypost.errors import InvalidInput
from waypost.evals.values import Bare

MAX_VALUES = 1_000_000
MAX_DEPTH = 50
# Only what both JSON and PyYAML's writer take for a number, so that an id such as 12e45 stays text.
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,18})(\.[0-9]+([eE][-+][0-9]{1,3})?)?")
_TYPED = "typed"


class _Loader(yaml.BaseLoader):
    """Marks the scalars that were written with no quotes and no tag."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        is_bare = kind is yaml.ScalarNode and implicit[0]
        return _TYPED if is_bare else super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]


class _Dumper(yaml.SafeDumper):
    """Escapes the next-line character, which would otherwise be read back as a space."""

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, '"' if "\x85" in value else style)


class Located(dict[str, Any]):
    """A mapping that knows its first line."""

    line: int


def write_yaml(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, allow_unicode=True, sort_keys=False, width=100)


def read_yaml(text: str, name: str) -> list[Any]:
    """The documents that are not empty."""
    try:
        reading = _Reading(text, name)
        documents = [reading.value(node, 0) for node in yaml.compose_all(text, _Loader)]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        if odd := re.search(r"(?m)(^ *|^ *-|:)[\xa0\u3000]", "\n".join(text.split("\n")[:line])):
            line = text.count("\n", 0, odd.start()) + 1
            raise InvalidInput(
                f"{name}, line {line}: a no-break or full-width space stands for a plain one. Retype it."
            ) from None
        raise InvalidInput(
            f"{name}, line {line}: not valid YAML ({error.problem}). "
            "Indent with spaces, and put text that holds ': ' or starts with a sign in quotes."
        ) from None
    except yaml.YAMLError as error:
        raise InvalidInput(f"{name} is not valid YAML: {str(error).splitlines()[0]}. Remove that.") from None
    except RecursionError:
        raise InvalidInput(f"{name} is nested more than {MAX_DEPTH} levels deep. Flatten it.") from None
    return [each for each in documents if each is not None]


@dataclass
class _Reading:
    text: str
    name: str
    count: int = 0

    def value(self, node: yaml.Node, depth: int) -> Any:
        self.count += 1
        if depth > MAX_DEPTH or self.count > MAX_VALUES:
            raise self.error(node, f"over {MAX_DEPTH} levels or {MAX_VALUES:,} values. Split or flatten it")
        if node.tag != _TYPED and node.tag.removeprefix("tag:yaml.org,2002:") not in ("str", "seq", "map"):
            raise self.error(node, f"the tag {node.tag} is not allowed. If it is text, put it in quotes")
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self.mapping(node, depth)
        if node.tag == _TYPED:
            return self.bare(node)
        # PyYAML leaves JSON's escape of an emoji as two halves.
        return node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    def mapping(self, node: yaml.MappingNode, depth: int) -> Located:
        own: dict[str, Any] = {}
        for key, item in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self.error(key, "a key must be text. Put text with braces in quotes")
            if node.flow_style and item.value == "" and ":" not in self.text[key.end_mark.index : item.end_mark.index]:
                raise self.error(key, f"{key.value!r} has no value. If it is text with a comma, put it in quotes")
            if key.value in own:
                raise self.error(key, f"{key.value} is given twice. Keep one, with a list if you need several")
            own[key.value] = self.value(item, depth + 1)
        merged = own.pop("<<", [])
        for base in merged if isinstance(merged, list) else [merged]:
            if not isinstance(base, dict):
                raise self.error(node, "<< takes a mapping, or a list of them")
            own = base | own
        located = Located(own)
        located.line = node.start_mark.line + 1
        return located

    def bare(self, node: yaml.Node) -> Any:
        text, end = node.value, node.end_mark.index
        if lost := re.match(r" +(#[^\s#]+)", self.text[end : end + 200]):
            raise self.error(node, f"YAML drops {lost[1]} as a comment. Put the text in quotes, or a space after the #")
        if text[-1:].isdigit() and (rest := re.match(r",[0-9]{3}(?![0-9])", self.text[end : end + 5])):
            raise self.error(node, f"YAML cuts {text}{rest[0]} in two. Put it in quotes, or a space after the comma")
        if text in ("", "~", "null", "Null", "NULL"):
            return None
        if text in ("true", "True", "TRUE", "false", "False", "FALSE") or _NUMBER.fullmatch(text):
            return Bare.of(text, json.loads(text.lower()))
        return text

    def error(self, node: yaml.Node, cause: str) -> InvalidInput:
        return InvalidInput(f"{self.name}, line {node.start_mark.line + 1}: {cause}.")
