"""A model call as a step: asked once, and after that read from the record."""

import asyncio
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

from langchain_core.messages import AIMessage

from waypost import payloads
from waypost.engine import failures
from waypost.engine.control_flow import as_halt
from waypost.engine.fingerprints import Prompts
from waypost.engine.scope import Scope, current
from waypost.engine.tasks import Step
from waypost.errors import InvalidInput, ModelFailed
from waypost.models.choice import Models
from waypost.models.contract import Prompt, Reply
from waypost.plain import dumps, plain
from waypost.records import Usage
from waypost.storage import blobs, replies, steps
from waypost.storage.replies import Exchange
from waypost.storage.steps import Entry, Identity

SLOW_SECONDS = 0.3


class OutOfTime(Exception):
    """The run's time limit came before the reply."""


@dataclass(frozen=True)
class Thought:
    """A reply, and with `Prompt.output` its parsed value."""

    message: AIMessage
    parsed: Any


@dataclass
class Conversation:
    """What one agent or graph remembers between its calls, so that each costs only what it adds."""

    prompts: Prompts = field(default_factory=Prompts)
    last: tuple[str, list[str]] | None = None
    """The key of its last turn, and the references of that prompt."""
    setup: tuple[Any, Any, str] | None = None
    bound: tuple[Any, tuple[dict[str, Any], ...]] | None = None
    """The tools that were last bound to a model called directly, and their descriptions."""
    left_record_in: int | None = None
    """The attempt's pass in which an agent came to the end of its recorded calls."""


def conversation_of(scope: Scope) -> Conversation:
    return scope.attempt.local(Conversation, scope.place)


def may_be_recorded(scope: Scope) -> bool:
    """Whether an agent's next model call could be on the record. Once one is missing, all later ones are."""
    attempt = scope.attempt
    return attempt.has_past and (attempt.is_copy or conversation_of(scope).left_record_in != attempt.passes)


async def think(
    scope: Scope,
    models: Models,
    prompt: Prompt,
    key: str,
    *,
    stream: bool = False,
    mend: Callable[[AIMessage], AIMessage] = lambda message: message,
    goes_on_from: Collection[str] = (),
) -> Thought:
    """An agent's model call. `mend` may correct the reply before it is recorded.

    `goes_on_from` are the kinds of `ModelFailed` that the agent catches, and so must meet again when it runs again.
    """
    step = scope.fixed(key, "model", prompt.purpose)
    if thought := await recall(scope, step, await scope.recorded(key) if may_be_recorded(scope) else None, prompt):
        return thought
    conversation_of(scope).left_record_in = scope.attempt.passes
    scope.attempt.meter.check_budget()
    try:
        return await ask(scope, step, models, prompt, stream=stream, mend=mend)
    except ModelFailed as error:
        if error.kind in goes_on_from:
            record_failure(scope, step, error)
        raise


async def recall(scope: Scope, step: Identity, entry: Entry | None, prompt: Prompt) -> Thought | None:
    """The recorded reply or failure. None means that the model must be asked, and that it may be."""
    attempt = scope.attempt
    if error := failures.recorded(entry):
        raise error
    if entry is None or entry.state != "done":
        if not scope.is_in_write:
            attempt.before_new(step.key, f"a model call ({prompt.purpose})")
        return None
    if attempt.replayed:
        attempt.replayed.compare(step.key, prompt)
    found = await attempt.services.store.db.read(lambda tx: replies.reply_of(tx, entry))
    message = cast(AIMessage, attempt.journal.message_refs.load(found.ref, found.data, lenient=True))
    return Thought(message, prompt.output.model_validate_json(dumps(found.parsed)) if prompt.output else found.parsed)


async def admit(scope: Scope, step: Step) -> None:
    """Let a new model call of a user's own code begin, once the limits allow it."""
    assert step.task is not None
    turn = step.task.turn
    if not step.task.is_write:
        await scope.inside(step).within_limits(turns=not turn.is_counted)
        scope.attempt.meter.check_budget()
    if not turn.is_counted:
        turn.is_counted = True
        scope.charge(Usage(turns=1))
    if step.is_concurrent:  # Recorded now, so that after a kill it is not confused with a parallel call.
        scope.attempt.journal.stage(lambda run: steps.begin(run, step.id))


async def ask(
    scope: Scope,
    step: Identity,
    models: Models,
    prompt: Prompt,
    *,
    stream: bool = False,
    mend: Callable[[AIMessage], AIMessage] = lambda message: message,
) -> Thought:
    """Ask through the gateway, and stage the reply for the next commit."""
    attempt, journal = scope.attempt, scope.attempt.journal
    if (checked := (models, scope.needs_price)) not in (ready := attempt.local(_CheckedModels)):
        attempt.services.gateway.check(models, needs_price=scope.needs_price)
        ready.append(checked)
    message_id = f"{attempt.run_id}:{step.key}"
    followed = stream and await is_followed(scope)
    if journal.holds_reply or (followed and journal.is_dirty):
        await journal.flush("reply")
        if scope.task is None:
            attempt.check()
    on_token = (lambda text: scope.publish(payloads.Token(id=message_id, text=text))) if followed else None
    began = time.monotonic()
    reply = await _from_gateway(scope, models, prompt, _Caller(scope, on_token))
    # Providers' message ids can repeat, and LangGraph would take a repeat for an edit.
    message = mend(reply.message.model_copy(update={"id": message_id}))
    parsed = reply.parsed and plain(reply.parsed.model_dump(mode="json", by_alias=True, round_trip=True))
    record(scope, step, prompt, reply, message, parsed, time.monotonic() - began)
    return Thought(message, reply.parsed)


async def is_followed(scope: Scope) -> bool:
    return not scope.is_quiet and await scope.attempt.services.live.wants_tokens(scope.attempt.run_id)


def record(
    scope: Scope, step: Identity, prompt: Prompt, reply: Reply, message: AIMessage, parsed: Any, seconds: float
) -> None:
    journal, conversation = scope.attempt.journal, conversation_of(scope)
    try:
        refs = journal.message_refs.refs(prompt.messages)
    except InvalidInput:  # An artifact may be any object, and the model was not shown it.
        sent = [each.model_copy(update={"artifact": None}) if each.type == "tool" else each for each in prompt.messages]
        refs = journal.message_refs.refs(sent)
    base, earlier = conversation.last or (None, [])
    if not earlier or refs[: len(earlier)] != earlier:
        base, earlier = None, []
    setup = conversation.setup
    if not (setup and setup[0] is prompt.tools and setup[1] == reply.params):
        stored = journal.message_refs.put(blobs.pack({"params": dict(reply.params), "tools": list(prompt.tools)}))
        setup = conversation.setup = (prompt.tools, reply.params, stored)
    exchange = Exchange(
        purpose=prompt.purpose,
        model=reply.model,
        setup=setup[2],
        base=base,
        added=refs[len(earlier) :] if earlier else journal.message_refs.fold(refs),
        message=journal.message_refs.ref(message),
        parsed=parsed,
        usage=reply.usage,
        seconds=round(seconds, 4),
    )
    if replies.is_turn(prompt.purpose) and base != step.key:
        conversation.last = (step.key, refs)
    journal.stage(lambda run: replies.record(run, step, exchange))
    journal.holds_reply = True


def record_failure(scope: Scope, step: Identity, error: BaseException) -> None:
    if isinstance(error, Exception) and not as_halt(error):
        scope.attempt.journal.stage(partial(failures.record, step=step, error=failures.stored(error)))


class _CheckedModels(list[tuple[Models, bool]]):
    """The models that this attempt has found to have keys, and prices where a cost limit needs them."""


@dataclass(frozen=True)
class _Caller:
    scope: Scope
    on_token: Callable[[str], None] | None

    @property
    def user(self) -> str | None:
        return self.scope.attempt.user

    def emit(self, payload: payloads.Payload) -> None:
        self.scope.emit(payload)
        if self.on_token and isinstance(payload, payloads.Retry | payloads.Fallback):
            self.scope.publish(payloads.TokenReset())

    def charge(self, usage: Usage) -> None:
        self.scope.charge(usage)


async def _from_gateway(scope: Scope, models: Models, prompt: Prompt, caller: _Caller) -> Reply:
    attempt = scope.attempt
    # While a slow model thinks, let others see how far the run has come.
    timer = asyncio.get_running_loop().call_later(
        SLOW_SECONDS, lambda: attempt.journal.is_dirty and attempt.services.spawn(attempt.journal.flush())
    )
    token = current.set(None)  # The gateway's own calls to LangChain are not steps.
    try:
        async with asyncio.timeout(scope.seconds_left) as limit:
            return await attempt.services.gateway.ask(models, prompt, caller)
    except TimeoutError:
        if limit.expired():
            raise OutOfTime from None
        raise
    finally:
        current.reset(token)
        timer.cancel()
