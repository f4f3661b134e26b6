"""The usage of a model that a user's node called directly, past the gateway."""

from functools import lru_cache

from langchain_core.outputs import LLMResult

from waypost.models.prices import Tokens, listed_pricer, own_pricer
from waypost.models.tokens import count_text
from waypost.records import Usage
from waypost.settings.gateway import GatewaySettings

_listed_pricer = lru_cache(maxsize=64)(listed_pricer)


def usage_of(response: LLMResult, provider: str, model: str, settings: GatewaySettings) -> Usage:
    generation = response.generations[0][0]
    reported = getattr(getattr(generation, "message", None), "usage_metadata", None)
    tokens = Tokens.of(reported) if reported else Tokens(0, count_text(generation.text))
    own = settings.prices.get(f"{provider}:{model}") or settings.prices.get(model)
    pricer = own_pricer(own) if own else model and _listed_pricer(provider, model, None)
    return Usage(1, 0, tokens.input, tokens.output, tokens.cached, pricer(tokens) if pricer else 0.0)
