"""What a call costs: by the user's own prices, else by the table that genai-prices ships."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from operator import mul
from typing import TYPE_CHECKING, Any, NamedTuple
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager, Callbacks
from langchain_core.outputs import LLMResult
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tracers.langchain import LangChainTracer
from langsmith.utils import tracing_is_enabled

from waypost.settings.gateway import Price

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice

_PROVIDER_IDS = {
    "google_genai": "google",
    "google_vertexai": "google",
    "azure_openai": "azure",
    "bedrock": "aws",
    "bedrock_converse": "aws",
    "amazon_bedrock": "aws",
    "mistralai": "mistral",
    "xai": "x-ai",
}


class Tokens(NamedTuple):
    """One reply's tokens. `input` includes those read from and written to the provider's cache."""

    input: int
    output: int
    cached: int = 0
    written: int = 0

    @classmethod
    def of(cls, usage: Mapping[str, Any]) -> "Tokens":
        """From LangChain's `usage_metadata`."""
        given, taken = max(usage["input_tokens"], 0), max(usage["output_tokens"], 0)
        if not (details := usage.get("input_token_details")):
            return cls(given, taken)
        # OpenAI's keys are prefixed with the service tier, and Anthropic splits writes by their lifetime.
        cached = sum(count or 0 for key, count in details.items() if key.endswith("cache_read"))
        split = sum(count or 0 for key, count in details.items() if key.startswith("ephemeral_"))
        written = split or details.get("cache_creation") or 0
        return cls(max(given, cached + written), taken, cached, written)


Pricer = Callable[[Tokens], float]


def own_pricer(price: Price) -> Pricer:
    """Cost by a price that the user gave."""
    cached = price.input if price.cached is None else price.cached
    written = price.input if price.cache_write is None else price.cache_write

    def cost(used: Tokens) -> float:
        fresh = (used.input - used.cached - used.written) * price.input
        return (fresh + used.cached * cached + used.written * written + used.output * price.output) / 1e6

    return cost


def listed_pricer(provider: str, model: str, url: str | None) -> Pricer | None:
    """Cost by the list price of whoever serves at `url`, else of the provider, else of the model's maker."""
    from genai_prices import Usage, calc_price

    sellers: list[dict[str, Any]] = [{"provider_api_url": url}] if url else []
    for seller in (*sellers, {"provider_id": _PROVIDER_IDS.get(provider, provider)}, {}):
        with suppress(LookupError):
            return ListPrice(calc_price(Usage(input_tokens=1), model.removeprefix("models/"), **seller).model)
    return None


class ListPrice:
    """Cost by one entry of the table.

    The library checks its whole entry on every call, which is slow. But for one period's prices and one tier
    of prompt size, cost is linear in the tokens, so the library is asked for that line once.
    """

    def __init__(self, model: "ModelInfo") -> None:
        self._model = model
        self._lines: dict[tuple[int, int], tuple[Decimal, list[Decimal]]] = {}

    def __call__(self, used: Tokens) -> float:
        prices = self._model.get_prices(datetime.now(UTC))
        starts = [tier.start for rate in vars(prices).values() for tier in getattr(rate, "tiers", ())]
        floor = max((start for start in starts if start < used.input), default=0)
        if (key := (id(prices), floor)) not in self._lines:
            self._lines[key] = _line(prices, floor + 1)
        fixed, rates = self._lines[key]
        return float(sum(map(mul, rates, used), fixed))


def _line(prices: "ModelPrice", given: int) -> tuple[Decimal, list[Decimal]]:
    """The fixed cost and the rate for each field of `Tokens`, in the tier that starts at `given` tokens."""
    from genai_prices import Usage

    def cost(**counts: int) -> Decimal:
        return prices.calc_price(Usage(**{"input_tokens": given, **counts}))["total_price"]

    base = cost()
    rates = [
        cost(input_tokens=given + 1) - base,
        cost(output_tokens=1) - base,
        cost(cache_read_tokens=1) - base,
        cost(cache_write_tokens=1) - base,
    ]
    return base - rates[0] * given, rates


class _CostNote(BaseCallbackHandler):
    run_inline = True

    def __init__(self, pricer: Pricer) -> None:
        self._pricer = pricer

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        for generation in response.generations[0]:
            if usage := getattr(getattr(generation, "message", None), "usage_metadata", None):
                usage["total_cost"] = self._pricer(Tokens.of(usage))


def noting_cost(pricer: Pricer) -> Callbacks:
    """If LangSmith listens: the current callbacks, led by one that puts the cost where it reads it."""
    current = (var_child_runnable_config.get() or {}).get("callbacks") or []
    handlers = current.handlers if isinstance(current, BaseCallbackManager) else current
    if not (any(isinstance(each, LangChainTracer) for each in handlers) or tracing_is_enabled()):
        return None
    if not isinstance(current, BaseCallbackManager):
        return [_CostNote(pricer), *current]
    manager = current.copy()
    manager.handlers.insert(0, _CostNote(pricer))
    manager.inheritable_handlers.insert(0, manager.handlers[0])
    return manager
