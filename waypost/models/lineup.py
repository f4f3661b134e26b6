"""Builds the clients that a `Models` names, each of them once."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from waypost.models.choice import Model, Models
from waypost.models.client import Client
from waypost.models.providers import split_name
from waypost.settings.gateway import GatewaySettings

_MAX_CLIENTS = 256


@dataclass(frozen=True)
class Lineup:
    """The clients of one `Models`. `chain` is the main model, then its fallbacks."""

    chain: tuple[Client, ...]
    light: Client | None
    tiers: tuple[Client, ...]

    @property
    def all(self) -> tuple[Client, ...]:
        return (*self.chain, *self.tiers, *([self.light] if self.light else []))


class Clients:
    """A bounded cache of clients. Equal choices share one, and with it its connections."""

    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        self._clients: dict[tuple[Any, ...], Client] = {}
        self.lineup = lru_cache(_MAX_CLIENTS)(self._line_up)

    def _line_up(self, models: Models) -> Lineup:
        def client(model: Model) -> Client:
            return self._client(_alone(model, models))

        return Lineup(
            chain=tuple(map(client, (models.main, *models.fallbacks))),
            light=None if models.light is None else client(models.light),
            tiers=tuple(map(client, models.tiers)),
        )

    def _client(self, spec: Models) -> Client:
        rest = repr([_revealed(value) for name, value in vars(spec).items() if name != "main"])
        key = (spec.main if isinstance(spec.main, str) else id(spec.main), rest)
        if key not in self._clients:
            if len(self._clients) >= _MAX_CLIENTS:
                del self._clients[next(iter(self._clients))]
            self._clients[key] = Client(spec, self._settings)
        return self._clients[key]


def _revealed(value: Any) -> Any:
    """All secrets have one `repr`, so two keys would share a client."""
    if isinstance(value, Mapping):
        return {name: _revealed(each) for name, each in value.items()}
    return value.get_secret_value() if hasattr(value, "get_secret_value") else value


def _alone(model: Model, outer: Models) -> Models:
    """One model with the settings that it takes from the `Models` around it."""
    if isinstance(model, Models):
        return replace(model, prices={**outer.prices, **model.prices})
    shared = replace(outer, light=None, fallbacks=(), tiers=())
    if isinstance(model, str) and isinstance(outer.main, str):
        if split_name(model, outer.base_url)[0] == split_name(outer.main, outer.base_url)[0]:
            return replace(shared, main=model)
    elif not isinstance(model, str) and not isinstance(outer.main, str):
        return replace(shared, main=model)
    return replace(shared, main=model, base_url=None, api_key=None, options={}, mode="tools", context_window=None)
