"""Making a chat model from a name, with the right key, and taking over the retries and time-outs of any chat model."""

import math
import os
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from langchain_core.language_models import BaseChatModel
from pydantic import ValidationError

from waypost.errors import InvalidInput, describe
from waypost.models.choice import Models
from waypost.models.compatible import carrying_reasoning
from waypost.models.sdks import is_instance
from waypost.plain import shorten

NO_KEY = "no-key"


class _Provider(NamedTuple):
    host: str
    keys: tuple[str, ...]
    urls: tuple[str, ...] = ()


_PROVIDERS = {
    "openai": _Provider("api.openai.com", ("OPENAI_API_KEY",), ("OPENAI_BASE_URL", "OPENAI_API_BASE")),
    "anthropic": _Provider(
        "api.anthropic.com",
        ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL"),
    ),
    "google_genai": _Provider(
        "generativelanguage.googleapis.com", ("GOOGLE_API_KEY", "GEMINI_API_KEY", "GOOGLE_GENAI_USE_VERTEXAI")
    ),
    "deepseek": _Provider("api.deepseek.com", ("DEEPSEEK_API_KEY",), ("DEEPSEEK_API_BASE",)),
    "groq": _Provider("api.groq.com", ("GROQ_API_KEY",), ("GROQ_API_BASE",)),
    "ollama": _Provider("ollama.com", ()),
}
_EXTRAS = {name: name for name in ("openai", "anthropic", "ollama", "deepseek", "groq", "bedrock")}
_EXTRAS |= {"azure_openai": "openai", "google_genai": "google", "bedrock_converse": "bedrock"}
_FAMILIES = {
    "openai": "langchain_openai.chat_models.base.BaseChatOpenAI",
    "anthropic": "langchain_anthropic.chat_models.ChatAnthropic",
    "google": "langchain_google_genai.chat_models.ChatGoogleGenerativeAI",
    "ollama": "langchain_ollama.chat_models.ChatOllama",
    "groq": "langchain_groq.chat_models.ChatGroq",
}


def split_name(name: str, base_url: str | None) -> tuple[str, str]:
    """The provider and the model in a name. Behind a base URL, a bare name is an OpenAI-compatible model."""
    from langchain.chat_models.base import _parse_model

    name = name.strip()
    if name.startswith(("gemini", "google:")):
        return "google_genai", name.removeprefix("google:")
    try:
        model, provider = _parse_model(name, None)
    except ValueError:
        model, provider = name, ""
    if base_url and model == name and provider not in ("anthropic", "deepseek"):
        provider = "openai"
    if not provider or not model.strip():
        raise InvalidInput(
            f"Model {name!r} is not known. Write 'provider:model', with a provider such as "
            f"{', '.join(_PROVIDERS)}, or give Models(base_url=) for a compatible server."
        )
    return provider, model.strip()


def create(provider: str, model: str, spec: Models) -> BaseChatModel:
    """A provider's chat model, or `InvalidInput` that says what is missing."""
    from langchain.chat_models import init_chat_model

    options: dict[str, Any] = {}
    if spec.base_url:
        options["base_url"] = spec.base_url
    key = (spec.api_key or "").strip() or _key(provider, model, spec)
    if provider == "ollama":
        if key:
            options["client_kwargs"] = {"headers": {"authorization": f"Bearer {key}"}}
    elif key:
        options["api_key"] = key
    if provider.startswith("bedrock") and "config" not in spec.options:
        # Its client is built at once, to try five times and wait 60 s, and cannot be changed afterwards.
        options |= {"max_retries": 0, "timeout": _client_timeout(spec.timeout)}
    try:
        made: BaseChatModel = init_chat_model(model, model_provider=provider, **(options | dict(spec.options)))
    except ImportError as error:
        advice = f"Run: pip install 'waypost[{_EXTRAS[provider]}]'" if provider in _EXTRAS else error
        raise InvalidInput(f"Model {provider}:{model} cannot be loaded. {advice}") from None
    except Exception as error:
        # A validation error's own text quotes its input, which holds the key.
        problems = error.errors() if isinstance(error, ValidationError) else []
        cause = "; ".join(" ".join([*map(str, p["loc"]), p["msg"]]) for p in problems) or describe(error)
        raise InvalidInput(
            f"Model {provider}:{model} cannot be set up ({shorten(' '.join(cause.split()), 300)}). "
            "Check its key and options."
        ) from None
    return made


def _key(provider: str, model: str, spec: Models) -> str | None:
    """A stand-in key, or None to let the client read the environment's."""
    known = _PROVIDERS.get(provider)
    if "api_key" in spec.options:
        return None
    if spec.base_url:
        address = urlsplit(spec.base_url)
        if not (known and address.scheme == "https" and address.hostname == known.host):
            # The key in the environment is the provider's, and this server is somebody else's.
            return NO_KEY if provider != "ollama" or os.environ.get("OLLAMA_API_KEY") else None
    if not known or not known.keys or any(map(os.environ.get, (*known.keys, "LANGSMITH_GATEWAY"))):
        return None
    if spec.options.keys() & {"credentials", "vertexai", "project", "auth_token"}:
        return None
    if not spec.base_url and any(map(os.environ.get, known.urls)):
        return NO_KEY
    raise InvalidInput(f"Model {provider}:{model} needs a key. Set {known.keys[0]}, or give Models(api_key=).")


def _client_timeout(timeout: float | None) -> int | None:
    """A client's own time-out is a little longer than ours, so that users get our clearer message."""
    return None if timeout is None or timeout == math.inf else math.ceil(timeout) + 5


def family_of(model: BaseChatModel) -> str:
    """Whose wire format a model speaks: "other" for another provider's package, "custom" for anyone's own."""
    for family, base in _FAMILIES.items():
        if is_instance(model, base):
            return family
    package = type(model).__module__.partition(".")[0]
    return "other" if package.startswith("langchain_") and package != "langchain_core" else "custom"


def under_our_control(model: Any, family: str, timeout: float | None) -> Any:
    """A model that tries once, and does not give up before `timeout` unless it was given a time-out of its own.

    The one given is never changed, and a copy shares its connections.
    """
    fields = type(model).model_fields
    changes: dict[str, Any] = {}
    if "stream_chunk_timeout" in fields and "stream_chunk_timeout" not in model.model_fields_set:
        changes["stream_chunk_timeout"] = None
    own = getattr(model, "request_timeout", None) or getattr(model, "default_request_timeout", None)
    options = {"max_retries": 0} if own else {"max_retries": 0, "timeout": _client_timeout(timeout)}
    if family == "openai":
        root = model.root_async_client and model.root_async_client.with_options(**options)
        clients = {"root_async_client": root, "async_client": root.chat.completions} if root else {}
        model = carrying_reasoning(model.model_copy(update={"max_retries": 0, **clients, **changes}))
    elif family == "groq":
        root = model.async_client._client.with_options(**options)
        model = model.model_copy(update={"max_retries": 0, "async_client": root.chat.completions})
    elif family == "anthropic":
        model = model.model_copy(update={"max_retries": 0, **changes})
        model.__dict__["_async_client"] = model._async_client.with_options(**options)
    elif family == "other" and "max_retries" in fields:
        model = model.model_copy(update={"max_retries": 0, **changes})
    return model  # Google's takes the number of tries with each call, and Ollama's never retries.
