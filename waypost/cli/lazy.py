"""Modules that are imported only when a command first uses them, so that `waypost --help` is instant."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["apps", "attending", "listing", "output", "prompt", "scores", "text", "values"]


class _Module:
    def __init__(self, name: str) -> None:
        self._name = f"waypost.cli.{name}"

    def __getattr__(self, attribute: str) -> Any:
        return getattr(import_module(self._name), attribute)


if TYPE_CHECKING:
    from waypost.cli import apps, attending, listing, output, prompt, scores, text, values
else:
    globals().update({name: _Module(name) for name in __all__})
