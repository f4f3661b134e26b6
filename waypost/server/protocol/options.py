"""A run's `configurable` and `context`: what a caller may put there, and what the graph gets."""

from collections.abc import Mapping
from typing import Any

from waypost.errors import Forbidden
from waypost.graphs.auth_user import AUTH_USER
from waypost.graphs.definition import Definition
from waypost.graphs.workflow import Workflow
from waypost.plain import plain, shorten
from waypost.server.protocol.bodies import NewRun
from waypost.server.protocol.client import Client
from waypost.storage.assistants import SHARED, Assistant
from waypost.storage.threads import Thread

_RESERVED = ("thread_id", "run_id", "assistant_id", "graph_id")
_RESERVED_PREFIXES = ("__", "checkpoint_", "langgraph_")


def options_in(config: Mapping[str, Any] | None, context: Mapping[str, Any] | None) -> dict[str, Any]:
    """LangGraph's server shows a graph the same values both ways. Keys that the server sets are left out."""
    given = {**((config or {}).get("configurable") or {}), **(context or {})}
    return {k: plain(v) for k, v in given.items() if k not in _RESERVED and not k.startswith(_RESERVED_PREFIXES)}


def check_options(client: Client, options: Mapping[str, Any]) -> None:
    """Graphs and tools trust these values, so the operator lists those that a user may choose."""
    caller, listed = client.caller, client.service.settings.user_options
    for name, value in options.items() if not caller.is_admin else ():
        if name in caller.context and value != caller.context[name]:
            raise Forbidden(f"Your token sets {shorten(name, 60)!r}, so a run cannot. Send the run without it.")
        if name not in (*listed, *caller.context) and (name, value) != ("user_id", caller.name):
            raise Forbidden(
                f"Only an admin may set {shorten(name, 60)!r} in a run's configurable or context. "
                "To let users choose it, list it in the setting server.user_options."
            )


def for_run(client: Client, assistant: Assistant, own: Mapping[str, Any]) -> dict[str, Any]:
    """The assistant's options under the run's own."""
    stored = options_in(assistant.fields["config"], assistant.fields["context"])
    check_options(client, {**({} if assistant.owner == SHARED else stored), **own})
    tokens = client.caller.context if client.user == client.caller.name else {}
    return {**stored, **tokens, **own}


def config_of(client: Client, assistant: Assistant, body: NewRun, sent: Mapping[str, Any]) -> dict[str, Any]:
    """The rest of a graph's config. `sent` is the run's metadata before the project's handler saw it.

    A graph may trust its metadata, so of a user's it gets only what she could also set as an option.
    """
    stored, own = assistant.fields["config"], body.config.model_dump(exclude_none=True) if body.config else {}
    listed = client.service.settings.user_options

    def trusted(given: Mapping[str, Any], is_trusted: bool) -> dict[str, Any]:
        return {name: value for name, value in given.items() if is_trusted or name in listed}

    is_admin = client.caller.is_admin
    metadata = trusted(assistant.metadata, is_admin or assistant.owner == SHARED)
    metadata |= trusted({**own.get("metadata", {}), **sent}, is_admin)
    metadata |= {name: value for name, value in (body.metadata or {}).items() if sent.get(name, ...) != value}
    rest = {name: own.get(name) or stored.get(name) for name in ("tags", "recursion_limit")}
    return {"metadata": options_in(None, metadata)} | {name: value for name, value in rest.items() if value}


def context_of(definition: Definition, options: Mapping[str, Any], named: Mapping[str, Any]) -> dict[str, Any]:
    """A graph's context is what was `named` so. Its schema then takes its other fields from `configurable`."""
    return {name: value for name, value in options.items() if name in named or not isinstance(definition, Workflow)}


def configurable_of(
    client: Client, assistant: Assistant, thread: Thread | None, options: Mapping[str, Any]
) -> dict[str, Any]:
    """A graph may name a sandbox or a folder after its thread, so only one user's thread gets each name."""
    given = {**options, "assistant_id": assistant.id, "graph_id": assistant.graph_id}
    if thread and thread.holds_name:
        given["thread_id"] = thread.name
    if client.project_user:
        user = plain(client.project_user.user)
        given.setdefault("user_id", client.user)
        given |= {AUTH_USER: user, f"{AUTH_USER}_id": client.user, "langgraph_auth_permissions": user["permissions"]}
    return given
