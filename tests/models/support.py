"""What the gateway's tests share."""

from typing import Any

import pytest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from pydantic import BaseModel, Field

from tests.models.loopback import Raw
from waypost.models.choice import Models
from waypost.models.contract import Prompt
from waypost.models.controls import Controls
from waypost.models.gateway import Gateway
from waypost.records import Usage
from waypost.settings.gateway import GatewaySettings

# Anthropic's and Google's clients raise these on their own.
SDK_WARNINGS = pytest.mark.filterwarnings(
    "ignore:Pydantic serializer", "ignore:Inheritance class Aiohttp", "ignore:coroutine 'ClientResponse.json'"
)


def function(name, description="", **properties):
    typed = {key: {"type": kind} for key, kind in properties.items()}
    parameters = {"type": "object", "properties": typed, "required": list(typed)}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


TOOLS = (function("refund", "Pay an amount back.", amount="number"),)
NAMES = {
    "openai": "openai:test",
    "anthropic": "anthropic:claude-sonnet-4-6",
    "google": "google_genai:gemini-2.0-flash",
    "deepseek": "deepseek:deepseek-chat",
    "groq": "groq:test",
    "ollama": "ollama:test",
}


class City(BaseModel):
    name: str
    people: int


class Run:
    """A caller with a gateway, which keeps all that it is told."""

    def __init__(self, user="ann", listen=False, gateway=None, **settings):
        self.gateway = gateway or Gateway(GatewaySettings(**{"backoff": 0, **settings}), Controls())
        self.user, self.events, self.usage, self.tokens = user, [], Usage(), []
        self.on_token = self.tokens.append if listen else None

    def emit(self, payload):
        self.events.append((payload.type, vars(payload)))
        if payload.type == "retry":
            self.tokens.clear()

    def charge(self, usage):
        self.usage += usage

    def seen(self, type):
        return [data for each, data in self.events if each == type]

    async def ask(self, models, messages="Hello", **prompt):
        messages = [HumanMessage(messages)] if isinstance(messages, str) else messages
        return await self.gateway.ask(Models.of(models), Prompt(messages, **prompt), self)


class Scripted(BaseChatModel):
    """The least that a chat model can be. It gives its replies in turn, and then the last for ever."""

    replies: list[Any]
    asked: list[Any] = Field(default_factory=list)
    _llm_type = "scripted"

    async def _agenerate(self, messages, stop=None, run_manager=None, **kwargs):
        reply = self.replies[min(len(self.asked), len(self.replies) - 1)]
        self.asked.append((messages, run_manager.metadata))
        if isinstance(reply, Exception):
            raise reply
        message = AIMessage(reply) if isinstance(reply, str) else reply
        return ChatResult(generations=[ChatGeneration(message=message)])

    def _generate(self, *args, **kwargs):
        raise NotImplementedError

    def bind_tools(self, tools, **kwargs):
        return self


def at(server, provider="openai", **more):
    url = server.url if provider in ("openai", "deepseek") else server.root
    return Models(NAMES[provider], base_url=url, **more)


def claude(*content, stop="end_turn", **usage):
    body = {"id": "msg_1", "type": "message", "role": "assistant", "model": "claude-sonnet-4-6"}
    usage = {"input_tokens": 10, "output_tokens": 5, **usage}
    return Raw(body | {"content": list(content), "stop_reason": stop, "usage": usage})


def gemini(*parts, stop="STOP"):
    usage = {"promptTokenCount": 10, "candidatesTokenCount": 5, "totalTokenCount": 15}
    candidate = {"content": {"role": "model", "parts": list(parts)}, "finishReason": stop}
    return Raw({"candidates": [candidate], "usageMetadata": usage})


def llama(text="", stop="stop", **message):
    message = {"role": "assistant", "content": text, **message}
    counts = {"prompt_eval_count": 10, "eval_count": 5}
    return Raw({"model": "test", "message": message, "done": True, "done_reason": stop, **counts})


def says(provider, text):
    """A plain answer in a provider's format."""
    made = {"anthropic": claude({"type": "text", "text": text}), "google": gemini({"text": text})}
    return (made | {"ollama": llama(text)}).get(provider, text)
