"""`Models`: which models an agent uses, and how."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias
from urllib.parse import urlsplit

from langchain_core.language_models import BaseChatModel
from pydantic import SecretStr, ValidationError

from waypost.errors import InvalidInput
from waypost.plain import plain
from waypost.settings.gateway import Price
from waypost.spelling import checks_options

Model: TypeAlias = "str | BaseChatModel | Models"

# An allowlist, because any other option or attribute might be a credential.
_SHAPING = (
    "temperature", "max_tokens", "max_output_tokens", "num_predict", "num_ctx", "top_p", "top_k", "seed",
    "stop", "frequency_penalty", "presence_penalty", "reasoning", "reasoning_effort", "thinking",
    "thinking_budget", "thinking_level", "verbosity", "service_tier",
)  # fmt: skip
_URL_FIELDS = ("openai_api_base", "api_base", "anthropic_api_url", "groq_api_base", "azure_endpoint", "base_url")


@checks_options
@dataclass(frozen=True, eq=False)
class Models:
    """A main model, a light one for summaries, and fallbacks for when a model fails.

    Each is an `init_chat_model` string or a `BaseChatModel`. The light model, a fallback or a tier may also
    be a `Models` of its own, to give it another server, key or mode. `base_url`, `api_key` and `options`
    reach only the strings whose provider is the main model's.

    `tiers` are cheaper models, cheapest first: the light model sorts each request among them and `main`.
    `cache` is how many seconds a reply is reused for the same user and prompt. `timeout` bounds one try.
    """

    main: str | BaseChatModel
    light: "Model | None" = None
    fallbacks: Sequence[Model] = ()
    temperature: float | None = None
    max_tokens: int | None = None
    base_url: str | None = field(default=None, repr=False)
    api_key: str | None = field(default=None, repr=False)
    timeout: float | None = 300.0
    retries: int = 2
    mode: Literal["tools", "action"] = "tools"
    tiers: Sequence[Model] = ()
    min_confidence: float = 0.7
    prices: Mapping[str, Price | Mapping[str, Any]] = field(default_factory=dict)
    cache: float | None = None
    context_window: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        for name in ("fallbacks", "tiers"):
            value = getattr(self, name)
            object.__setattr__(self, name, tuple(value) if isinstance(value, list | tuple) else (value,))
        if isinstance(self.main, Models):
            raise InvalidInput("Models(main=) is a Models. Give a model's name or a chat model.")
        for model in (self.main, *self.others):
            _check_model(model)
        for name in ("max_tokens", "timeout", "cache", "context_window"):
            value = getattr(self, name)
            self._require(name, value is None or (_is_number(value) and value > 0), "a number above 0")
        warmth = self.temperature
        self._require("temperature", warmth is None or (_is_number(warmth) and warmth >= 0), "0 or more")
        self._require("retries", type(self.retries) is int and self.retries >= 0, "a whole number, 0 or more")
        self._require("min_confidence", _is_number(c := self.min_confidence) and 0 <= c <= 1, "0 to 1")
        self._require("mode", self.mode in ("tools", "action"), "'tools' or 'action'")
        if isinstance(self.api_key, SecretStr):
            object.__setattr__(self, "api_key", self.api_key.get_secret_value())
        if not isinstance(self.api_key, str | None) or not isinstance(self.options, Mapping):
            raise InvalidInput("Models(api_key=, options=) cannot be read. Give text, and a dict of arguments.")
        if self.base_url is not None and public_url(self.base_url) is None:
            raise InvalidInput("Models(base_url=) is not a URL. Write one like 'http://localhost:8000/v1'.")
        if not isinstance(self.main, str) and (self.base_url or self.api_key or self.options):
            raise InvalidInput(
                "Models(base_url=, api_key=, options=) cannot change a model object. Set them on the object."
            )
        try:
            prices = {name: Price.model_validate(price) for name, price in self.prices.items()}
        except (ValidationError, AttributeError):
            raise InvalidInput(
                "Models(prices=) cannot be read. Give US dollars for a million tokens, "
                "like {'my-model': {'input': 1.0, 'output': 4.0}}."
            ) from None
        object.__setattr__(self, "prices", prices)

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise InvalidInput(f"Models({name}={getattr(self, name)!r}) cannot be used. Give {wanted}.")

    @classmethod
    def of(cls, value: Model) -> "Models":
        """Whatever `model=` accepts, as a `Models`."""
        return value if isinstance(value, Models) else cls(value)

    @property
    def others(self) -> tuple[Model, ...]:
        """Every model but the main one."""
        return (*(() if self.light is None else (self.light,)), *self.fallbacks, *self.tiers)

    @property
    def has_names(self) -> bool:
        """Whether any of these is given as text."""
        return any(isinstance(each.main if isinstance(each, Models) else each, str) for each in (self, *self.others))

    def describe(self) -> dict[str, Any]:
        """What shapes the replies, as plain data: free of credentials, and the same in every process."""
        described = {
            "main": _describe(self.main),
            "light": None if self.light is None else _describe(self.light),
            "fallbacks": [_describe(each) for each in self.fallbacks] or None,
            "tiers": [_describe(each) for each in self.tiers] or None,
            "temperature": self.temperature,
            "max_tokens": self.max_tokens,
            "base_url": public_url(self.base_url),
            "mode": self.mode,
            "options": {key: self.options[key] for key in _SHAPING if key in self.options} or None,
        }
        return {key: plain(value) for key, value in described.items() if value is not None}


def public_url(url: object) -> str | None:
    """A web address without the parts that may hold a credential. None for anything else."""
    try:
        parts = urlsplit(url if isinstance(url, str) else "")
    except ValueError:
        return None
    if parts.scheme not in ("http", "https") or not parts.hostname:
        return None
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def model_name(model: BaseChatModel) -> str:
    """The name that a model object's server knows it by, else its class's."""
    names = (getattr(model, name, None) for name in ("model_name", "model", "model_id"))
    return next((name for name in names if name and isinstance(name, str)), type(model).__name__)


def model_params(model: BaseChatModel) -> dict[str, Any]:
    """A model object's sampling parameters and server, as plain data."""
    params = {name: getattr(model, name, None) for name in _SHAPING}
    urls = filter(None, (getattr(model, name, None) for name in _URL_FIELDS))
    params["base_url"] = next(filter(None, map(public_url, urls)), None)
    return {k: plain(v) for k, v in params.items() if isinstance(v, str | int | float | list | dict)}


def _describe(model: Model) -> Any:
    if isinstance(model, BaseChatModel):
        return {"class": type(model).__name__, "model": model_name(model), **model_params(model)}
    return model if isinstance(model, str) else model.describe()


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _check_model(model: object) -> None:
    if isinstance(model, Models):
        if model.others:
            raise InvalidInput("A Models inside another names one model only. List the others in the outer.")
    elif not isinstance(model, BaseChatModel) and not (isinstance(model, str) and model.strip()):
        given = repr(model) if model is None or isinstance(model, str) else f"A {type(model).__name__}"
        raise InvalidInput(
            f"{given} is not a model. Give a name like 'anthropic:claude-sonnet-5-6', or a LangChain chat "
            "model with no tools bound."
        )
