"""What a call costs: by the user's own prices, else by the table that genai-prices ships."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager, Callbacks
from langchain_core.messages import BaseMessage
from langchain_core.outputs import LLMResult
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tracers.langchain import LangChainTracer
from langsmith.utils import tracing_is_enabled

from waypost.models.tokens import count_message, count_messages
from waypost.settings.gateway import Price

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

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


Terms = tuple[tuple[str, str], ...]
"""What sets a price besides the tokens, such as (("service_tier", "flex"),)."""


def terms_in(*sources: Any) -> Terms:
    """The service tier and the speed that some settings or metadata name. The first to name each counts."""
    said = [source for source in reversed(sources) if isinstance(source, Mapping)]
    found = {name: each[name] for name in ("service_tier", "speed") for each in said if isinstance(each.get(name), str)}
    return tuple((name, value.lower()) for name, value in found.items())


class Tokens(NamedTuple):
    """One reply's tokens. `input` includes those read from and written to the provider's cache.

    `written` includes `kept_an_hour`, which cost more. `terms` are the reply's service tier and speed.
    A reply `is_reused` if it came from LangChain's own cache, and no provider was called.
    """

    input: int
    output: int
    cached: int = 0
    written: int = 0
    kept_an_hour: int = 0
    terms: Terms = ()
    is_reused: bool = False

    @classmethod
    def of(cls, usage: Mapping[str, Any], metadata: Mapping[str, Any] | None = None) -> "Tokens":
        """From a message's `usage_metadata` and `response_metadata`."""
        details = {key: count or 0 for key, count in (usage.get("input_token_details") or {}).items()}

        def total(ending: str) -> int:
            return sum(count for key, count in details.items() if key.endswith(ending))

        # OpenAI's keys are prefixed with the service tier, and Anthropic splits writes by their lifetime.
        cached, hour = total("cache_read"), total("1h_input_tokens")
        written = (total("5m_input_tokens") + hour) or total("cache_creation")
        tier = {"service_tier": next((name for name in ("priority", "flex") if name in details), None)}
        terms = terms_in(metadata, metadata and metadata.get("usage"), tier)
        given, taken = max(usage.get("input_tokens", 0), cached + written), max(usage.get("output_tokens", 0), 0)
        return cls(given, taken, cached, written, hour, terms, is_reused=usage.get("total_cost") == 0)

    @classmethod
    def used_by(cls, reply: BaseMessage, prompt: Sequence[BaseMessage], tool_tokens: int = 0) -> "Tokens":
        """Many servers count no tokens. They are then estimated, so that a run's limits hold all the same."""
        reported = getattr(reply, "usage_metadata", None)
        used = cls.of(reported, reply.response_metadata) if reported else cls(0, 0)
        if used.input:
            return used
        return used._replace(input=count_messages(prompt) + tool_tokens, output=used.output or count_message(reply))

    def cost(self, pricer: "Pricer | None") -> float:
        return pricer(self) if pricer and not self.is_reused else 0.0


Pricer = Callable[[Tokens], float]


def own_pricer(price: Price) -> Pricer:
    """Cost by a price that the user gave."""
    cached = price.input if price.cached is None else price.cached
    written = price.input if price.cache_write is None else price.cache_write
    kept = max(2 * price.input, written) if price.cache_write_1h is None else price.cache_write_1h
    factors = {name.lower(): factor for name, factor in price.service_tiers.items()}

    def cost(used: Tokens) -> float:
        fresh = (used.input - used.cached - used.written) * price.input
        writes = (used.written - used.kept_an_hour) * written + used.kept_an_hour * kept
        factor = prod(factors.get(name, 1) for _, name in used.terms)
        return factor * (fresh + used.cached * cached + writes + used.output * price.output) / 1e6

    return cost


def listed_pricer(provider: str, model: str, url: str | None) -> Pricer | None:
    """Cost by the list price of whoever serves at `url`, else of the provider, else of the model's maker."""
    from genai_prices import Usage, calc_price

    sellers: list[dict[str, Any]] = [{"provider_api_url": url}] if url else []
    for seller in (*sellers, {"provider_id": _PROVIDER_IDS.get(provider, provider)}, {}):
        with suppress(LookupError):
            return partial(list_price, calc_price(Usage(input_tokens=1), model.removeprefix("models/"), **seller).model)
    return None


def list_price(model: "ModelInfo", used: Tokens) -> float:
    """Cost by one entry of the table, at the prices of this moment."""
    from genai_prices import Usage

    usage = Usage(
        input_tokens=used.input,
        output_tokens=used.output,
        cache_read_tokens=used.cached,
        cache_write_tokens=used.written,
        cache_write_1h_tokens=used.kept_an_hour,
    )
    return float(model.get_prices(datetime.now(UTC), dict(used.terms)).calc_price(usage)["total_price"])


class _CostNote(BaseCallbackHandler):
    run_inline = True

    def __init__(self, pricer: Pricer) -> None:
        self._pricer = pricer

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        for generation in response.generations[0]:
            message: Any = getattr(generation, "message", None)
            # With no tokens counted the cost is estimated later, and a 0 here would pass for a reply from the cache.
            if (usage := getattr(message, "usage_metadata", None)) and usage.get("input_tokens"):
                usage["total_cost"] = Tokens.of(usage, message.response_metadata).cost(self._pricer)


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
