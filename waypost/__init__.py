"""Run LangGraph agents that pay, send or delete: never twice, never unapproved.

Names load on first use, so that the command line starts without LangChain.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

_HOMES = {
    "errors": "AlreadyDecided Busy Expired Forbidden Incompatible InvalidInput ModelFailed NotCompleted "
    "NotFound Rejected StorageError ToolError WaitTimeout WaypostError",
    "records": "Event Limits ModelCall Request Run Step ToolCall Usage",
}
_MODULE_OF = {name: module for module, names in _HOMES.items() for name in names.split()}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'waypost' has no attribute {name!r}")
        return getattr(import_module(f"waypost.{_MODULE_OF[name]}"), name)
