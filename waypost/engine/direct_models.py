"""Records, limits and streams the LangChain chat models that a user's own code calls without the gateway."""

import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, cast

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.constants import TAG_NOSTREAM

from waypost import payloads
from waypost.engine import model_steps
from waypost.engine.scope import Scope, current, in_tool
from waypost.engine.strands import strand, users_calls
from waypost.errors import InvalidInput, ModelFailed
from waypost.models.contract import Prompt, Reply
from waypost.models.prices import Pricer, Tokens, listed_pricer, own_pricer
from waypost.models.replies import is_cut_off
from waypost.plain import digest, shown, storable
from waypost.records import Usage
from waypost.storage import blobs
from waypost.storage.replies import event_of

_listed_pricer = lru_cache(maxsize=64)(listed_pricer)
_FORM_OPTIONS = ("response_format", "output_config", "response_json_schema", "response_schema", "format", "tool_choice")
"""How the providers are told the form of a reply. One prompt with two forms is two steps."""
_SAMPLING = ("ls_temperature", "ls_max_tokens", "ls_stop", "top_p", "top_k", "seed", "reasoning_effort")
"""These tell apart parallel calls with one prompt. A deploy may change them, so they are not part of the digest."""
_ASIDE = "aside"
"""The signature of a call that a middleware of `create_agent` makes for itself, which is never one of its turns."""


def calling_scope() -> Scope | None:
    """Where a model is being called from, if that is a user's code in a run."""
    scope = current.get()
    if scope is None:
        return in_tool.get()
    return scope if scope.task and (scope.task.halt or not scope.task.has_ended) else None


class DirectCall:
    """One call. In a Waypost tool, a guard or a rule it is only counted, since their record is their own outcome.

    `metadata` and `tags` are LangChain's for the call, and `options` what was bound to the model. `is_aside` says
    that a middleware makes it.
    """

    def __init__(
        self,
        scope: Scope,
        model: BaseChatModel,
        messages: Sequence[BaseMessage],
        options: Mapping[str, Any],
        metadata: Mapping[str, Any],
        tags: Sequence[str],
        *,
        is_aside: bool,
    ) -> None:
        self.scope = scope
        self._provider, self._model = metadata.get("ls_provider", ""), metadata.get("ls_model_name", "")
        self._name = f"{self._provider}:{self._model}"
        self._token = partial(
            payloads.Token,
            node=metadata.get("langgraph_node"),
            namespace=metadata.get("langgraph_checkpoint_ns"),
            tags=[tag for tag in tags if not tag.startswith("seq:step")],
        )
        self._is_spoken = TAG_NOSTREAM not in tags
        self._prompt = Prompt(list(messages), "direct", _specs(scope, options.get("tools")))
        self._params = {name: value for name, value in options.items() if isinstance(value, str | int | float)}
        self._began = time.monotonic()
        self.is_new = self.is_followed = False
        self.step = None
        task = scope.task
        self._goes_to_library = task and task.is_library_code and strand() == task.own_strand and not users_calls()
        """Only LangChain's own code gets the reply, so it may wait for the commit that comes before any other code."""
        if current.get() is not None:
            offered = [spec["function"]["name"] for spec in self._prompt.tools]
            forms = [_form(options[name]) for name in _FORM_OPTIONS if options.get(name)]
            known_by = model_steps.conversation_of(scope).prompts.of(messages, offered, *forms)
            if is_aside:
                known_by = replace(known_by, signature=_ASIDE)
            elif task and not task.is_library_code and strand() != task.own_strand:
                given = vars(model) | dict(options) | dict(metadata)
                known_by = replace(known_by, signature=digest([shown(given.get(name)) for name in _SAMPLING], size=4))
            self.step = scope.reach("model", f"{type(model).__name__}:{self._model}", known_by)

    async def make(self, ask: Callable[[], Awaitable[list[BaseMessage]]]) -> list[BaseMessage]:
        """The replies on the record, or else those that `ask` gets."""

        async def work() -> list[BaseMessage]:
            if recorded := await self.begin():
                return recorded
            try:
                replies = await ask()
            except Exception as error:
                self.fail(error)
                raise
            await self.end(replies)
            return replies

        return await (self.step.task.run(self.step, work()) if self.step and self.step.task else work())

    async def begin(self) -> list[BaseMessage] | None:
        """The recorded replies. None means that the call is new, and may be made."""
        scope, step = self.scope, self.step
        if step is None:
            return None
        if thought := await model_steps.recall(scope, step.id, step.recorded, self._prompt):
            db, thread = scope.attempt.services.store.db, scope.attempt.journal.thread_id
            more = thought.parsed and await db.read(lambda tx: blobs.read(tx, thread, thought.parsed))
            scope.attempt.journal.message_refs.forget(thought.message)
            return [thought.message, *(blobs.decode_message(more[ref]) for ref in thought.parsed or ())]
        if scope.needs_price and self._pricer() is None:
            raise InvalidInput(
                f"Model {self._name} has no known price, so a cost limit cannot hold. Give dollars for a million "
                f'tokens in the settings: gateway.prices."{self._name}" = {{ input = 1.0, output = 4.0 }}.'
            )
        await model_steps.admit(scope, step)
        self.is_followed = self._is_spoken and await model_steps.is_followed(scope)
        if self.is_followed and scope.attempt.journal.is_dirty:  # Tokens must not overtake the events before them.
            await scope.attempt.journal.flush()
        self.is_new, self._began = True, time.monotonic()
        return None

    def say(self, chunk: BaseMessage) -> None:
        """Pass a streamed chunk on to the run's followers. Any thread may call this."""
        if self.is_followed and self.step and (text := chunk.text):
            id = chunk.id or f"{self.scope.attempt.run_id}:{self.step.key}"
            self.scope.attempt.on_loop(partial(self.scope.publish, self._token(id=id, text=storable(str(text)))))

    def fail(self, error: BaseException) -> None:
        if self.step:
            model_steps.record_failure(self.scope, self.step.id, error)

    async def end(self, replies: list[BaseMessage]) -> None:
        """Count the call, and record it before the code can act on it."""
        if self.note(replies) and not self._goes_to_library:
            await self.scope.attempt.journal.flush("reply")

    def note(self, replies: list[BaseMessage]) -> bool:
        """Count the call, and stage its record. Returns whether it has one."""
        scope, reply, seconds = self.scope, cast(AIMessage, replies[0]), time.monotonic() - self._began
        tokens = Tokens.used_by(reply, self._prompt.messages)
        usage = Usage(1, 0, tokens.input, tokens.output, tokens.cached, tokens.cost(self._pricer()))
        scope.charge(usage)
        is_cut = bool(getattr(reply, "tool_calls", None)) and is_cut_off(reply)
        if self.step is None or is_cut:
            scope.emit(event_of(usage, "direct", self._name, seconds))
        if is_cut:
            # LangChain completes the arguments by guess, which would pay 10 where the model was writing 1000.
            error = ModelFailed(
                f"The reply of {self._name} reached its token limit in a call to {reply.tool_calls[-1]['name']}, "
                "which was not run. Raise the model's max_tokens, then resume.",
                "cut_off",
            )
            self.fail(error)
            raise error
        if self.step is None:
            return False
        refs = scope.attempt.journal.message_refs
        answer = Reply(message=reply, parsed=None, model=self._name, params=self._params, usage=usage)
        model_steps.record(scope, self.step.id, self._prompt, answer, reply, refs.refs(replies[1:]) or None, seconds)
        refs.forget(reply)  # The caller may change the message in place.
        return True

    def _pricer(self) -> Pricer | None:
        prices = self.scope.attempt.services.settings.gateway.prices
        if own := prices.get(self._name) or prices.get(self._model):
            return own_pricer(own)
        return _listed_pricer(self._provider, self._model, None) if self._model else None


def _form(option: Any) -> Any:
    return option.__name__ if isinstance(option, type) else shown(option)


def _specs(scope: Scope, tools: Any) -> tuple[dict[str, Any], ...]:
    """The tools that were bound to the model, in OpenAI's format. A provider's built-in ones have no such form."""
    conversation = model_steps.conversation_of(scope)
    if conversation.bound and conversation.bound[0] == tools:
        return conversation.bound[1]
    specs = []
    for each in tools or ():
        with suppress(Exception):
            function = shown(convert_to_openai_tool(each))["function"]
            specs.append({"type": "function", "function": {"description": "", "parameters": {}} | function})
    conversation.bound = (copy(tools), tuple(specs))
    return conversation.bound[1]
