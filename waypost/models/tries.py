"""One prompt's tries: on each model in turn, until a reply is usable."""

import asyncio
import time
from collections.abc import Sequence
from itertools import count
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, HumanMessage
from langchain_core.prompt_values import ChatPromptValue
from langchain_core.runnables import RunnableConfig

from waypost import payloads
from waypost.errors import ModelFailed
from waypost.models import action, history, replies, routes, streams, thinking
from waypost.models.client import ABOUT_ONE_PROMPT, Binding, Call, Client, dispensable
from waypost.models.contract import PURPOSE, Caller, Prompt, Reply
from waypost.models.controls import Controls, Throttled
from waypost.models.faults import ADVICE, PASSING, Fault, classify, without_echo
from waypost.models.prices import Tokens, noting_cost
from waypost.models.text import ThinkFilter, answer_text, raw_text
from waypost.records import Usage
from waypost.settings.gateway import GatewaySettings

LIGHT_PURPOSES = ("summary", "extract", "route")
_SPOKEN_PURPOSES = ("turn", "call")
_CORRECTIONS = 2
_MAX_PAUSES = 10
_REPORT_TOTALS = ("openai", "anthropic", "groq")
_SHORTER = "What you wrote ran past the length limit, and nobody saw it. Give a complete, shorter one."


class Tries:
    """The state of one `Gateway.ask`."""

    def __init__(self, settings: GatewaySettings, controls: Controls, prompt: Prompt, caller: Caller) -> None:
        self._settings, self._controls, self.prompt, self.caller = settings, controls, prompt, caller
        spoken = prompt.purpose in _SPOKEN_PURPOSES and prompt.output is None
        self._on_token = caller.on_token if spoken else None
        self._heard: list[str] = []
        self._stream_broke = False
        self._without: frozenset[str] = frozenset()
        self.usage: Usage | None = None

    async def run(self, chain: Sequence[Client], main: Client) -> Reply:
        """The first usable reply from the chain, or `ModelFailed`."""
        failures: list[tuple[Client, Fault]] = []
        for client in chain:
            if failures:
                failed, why = failures[-1]
                error = self._explain(failed, why)
                self.caller.emit(payloads.Fallback(model=failed.name, to=client.name, kind=why.kind, error=error))
            try:
                return await self._ask(client)
            except Fault as fault:
                if self._heard:
                    self._retry(client, fault)
                failures.append((client, fault))
                if fault.kind == "overflow" and main in chain[: len(failures)]:
                    break  # A shorter prompt is the cure, and the caller can make one.
        last = failures[-1][1]
        decisive = last if last.kind == "overflow" else next((f for c, f in failures if c is main), last)
        causes = [f"Model {client.name} failed: {self._explain(client, f).rstrip('.')}." for client, f in failures]
        raise ModelFailed(" ".join([*causes, ADVICE.get(decisive.kind, "")]), decisive.kind)

    async def _ask(self, client: Client) -> Reply:
        prompt = self.prompt
        acting = routes.acts(prompt, client)
        ways = routes.routes_for(prompt, client, acting)
        notes: list[BaseMessage] = []
        way = retries = corrections = 0
        shortened = False
        self._without = client.refused
        while True:
            try:
                call = routes.shape(prompt, client, ways[way], acting, notes)
                message, binding = await self._whole_turn(client, call, live=not acting)
                if way or self._without is not client.refused:
                    # Only now is it known that these were refused, and not something else in the request.
                    client.refused = client.refused.union(self._without - ABOUT_ONE_PROMPT, ways[:way])
                message = replies.usable(action.read(message, is_typed=prompt.is_typed) if acting else message)
            except Fault as fault:
                if dropped := dispensable(fault, self._without, prompt.messages):
                    self._without |= {dropped}
                    self._retry(client, fault, without=dropped)
                elif fault.kind == "bad_request" and way + 1 < len(ways):
                    way += 1
                    self._retry(client, fault, route=ways[way])
                elif not fault.again or retries >= client.spec.retries:
                    raise
                elif fault.kind == "cut_off":
                    if shortened:
                        raise
                    shortened, notes = True, [*notes, HumanMessage(_SHORTER)]
                    self._retry(client, fault)
                else:
                    retries += 1
                    await self._pause(client, fault, retries)
                continue
            try:
                parsed = routes.parse_output(message, prompt.output) if prompt.output else None
            except ValueError as error:
                assert prompt.output is not None
                invalid = Fault(f"its reply is no valid {prompt.output.__name__}: {error}", "invalid_output")
                if corrections == _CORRECTIONS:
                    raise invalid from None
                corrections, notes = corrections + 1, routes.correction(message, prompt.output, str(error))
                self._retry(client, invalid)
                continue
            self.say(client.name, message)
            return Reply(message, client.name, binding.params, self.usage or Usage(), parsed)

    async def _pause(self, client: Client, fault: Fault, retries: int) -> None:
        wait = fault.wait or 0.0
        if wait > self._settings.max_wait:
            raise Fault(f"{str(fault).rstrip('.')}. It asks for a wait of {wait:.0f} s", fault.kind)
        if not wait and fault.kind in PASSING:
            wait = self._settings.backoff_after(retries)
        self._retry(client, fault, wait=round(wait, 3))
        await asyncio.sleep(wait)

    def _retry(self, client: Client, fault: Fault, **change: Any) -> None:
        self._heard.clear()
        self.caller.emit(
            payloads.Retry(model=client.name, kind=fault.kind, error=self._explain(client, fault), **change)
        )

    def _explain(self, client: Client, fault: Fault) -> str:
        return without_echo(client.explain(fault), " ".join(map(raw_text, self.prompt.messages)))

    def say(self, model: str, message: AIMessage) -> None:
        """Make sure that a listener has heard exactly this answer."""
        if self._on_token is None:
            return
        answer = answer_text(message)
        if "".join(self._heard).strip() != answer.strip():
            if self._heard:
                self.caller.emit(payloads.Retry(model=model, kind="thinking", error="the text so far was thinking"))
            self._on_token(answer)

    async def _whole_turn(self, client: Client, call: Call, *, live: bool) -> tuple[AIMessage, Binding]:
        """A reply, sent back for more as often as the server pauses it."""
        messages, stamp = history.adapt(call.messages, client, self._without), None
        if "stale_thinking" in self._without:
            messages, stamp = thinking.still_valid(messages, call.tools)
        message, binding = await self._guarded(client, call._replace(messages=messages), live=live)
        for pauses in count():
            if not replies.is_paused(message):
                break
            if pauses == _MAX_PAUSES:
                raise Fault(f"its turn was still not over after {pauses + 1} requests", "cut_off")
            rest, _ = await self._guarded(client, call._replace(messages=[*messages, message]), live=live)
            message = replies.continued(message, rest)
        if stamp:
            message.response_metadata[thinking.STAMP] = stamp
        return message, binding

    async def _guarded(self, client: Client, call: Call, *, live: bool) -> tuple[AIMessage, Binding]:
        """One try, under the model's breaker and limits."""
        settings, controls = self._settings, self._controls
        live = live and self._on_token is not None
        streamed = not client.never_streams and (client.always_streams or (live and not self._stream_broke))
        binding = client.bind(call, self._without, light=self.prompt.purpose in LIGHT_PURPOSES, streamed=streamed)
        if wait := await controls.breaker_wait(client.breaker_key, settings.breaker):
            self.caller.emit(payloads.Breaker(model=client.name, state="open", wait=round(wait, 3)))
            raise Fault(f"it kept failing, so its breaker is open for {wait:.0f} s more", "unavailable")
        allowed = client.allowance or settings.per_model
        try:
            async with controls.slot(client.key, allowed.rate, allowed.concurrency, settings.max_wait):
                started = time.monotonic()
                outcome = await self._call(client, call, binding, streamed, live)
        except Throttled as error:
            raise Fault(str(error), "rate_limit") from None
        ok = not (isinstance(outcome, Fault) and outcome.kind in PASSING)
        seconds = time.monotonic() - started
        change = await controls.breaker_record(client.breaker_key, settings.breaker, ok=ok, seconds=seconds)
        if change:
            self.caller.emit(payloads.Breaker(model=client.name, state=change))
        if isinstance(outcome, Fault):
            if change == "opened":
                outcome.again = False  # The next try would only meet the breaker, and hide the cause.
            raise outcome
        return outcome, binding

    async def _call(
        self, client: Client, call: Call, binding: Binding, streamed: bool, live: bool
    ) -> AIMessage | Fault:
        """Send one request, and charge for whatever came back."""
        config: RunnableConfig = {"metadata": {PURPOSE: self.prompt.purpose}}
        if client.pricer and (callbacks := noting_cost(client.pricer)):
            config["callbacks"] = callbacks
        chunks: list[AIMessage] = []
        message: AIMessage | None = None
        fault: Fault | None = None
        try:
            async with asyncio.timeout(client.spec.timeout) as limit:
                if streamed:
                    await self._listen(client, binding, call.messages, config, chunks, live)
                else:
                    # Given a list, LangChain would validate every message again on each turn.
                    prompt = ChatPromptValue.model_construct(messages=call.messages)
                    message = await binding.model.ainvoke(prompt, config, **binding.kwargs)
        except Exception as error:
            fault = classify(error, client.family)
            if limit.expired():
                fault = Fault(f"no whole reply came within {client.spec.timeout:g} s", "timeout", again=True)
            if message := replies.salvage(fault) or replies.unfinished(error):
                fault, chunks = None, []
        finally:
            if message is None and chunks:
                message = streams.assemble(chunks)
            if message is not None:
                self._charge(client, call, binding, message)
        if fault or message is None:
            return fault or Fault("the reply was empty", "empty", again=True)
        if client.family == "custom":
            return message
        if not replies.says_why_it_ended(message):
            if chunks and isinstance(chunks[0], AIMessageChunk) and client.always_says_why(streamed=True):
                self._stream_broke = True  # Some servers never say why they stopped, so ask for it whole.
                return Fault("the stream ended before the reply did", "unavailable", again=True)
            if (message.content or message.tool_calls) and client.always_says_why(streamed=False):
                return Fault("the reply did not say that it was whole", "unavailable", again=True)
        message.response_metadata[history.ORIGIN] = client.origin
        return message

    async def _listen(
        self,
        client: Client,
        binding: Binding,
        messages: Sequence[BaseMessage],
        config: RunnableConfig,
        chunks: list[AIMessage],
        live: bool,
    ) -> None:
        answer, total = ThinkFilter(), streams.RunningTotal()
        async for chunk in binding.model.astream(messages, config, **binding.kwargs):
            chunks.append(chunk)
            if client.family in _REPORT_TOTALS:
                total.take(chunk)
            if live and self._on_token and (text := answer.feed(raw_text(chunk))):
                self._heard.append(text)
                self._on_token(text)

    def _charge(self, client: Client, call: Call, binding: Binding, message: AIMessage) -> None:
        used = Tokens.used_by(message, call.messages, binding.tool_tokens)
        used = used if used.terms else used._replace(terms=client.terms)
        cost = used.cost(client.pricer)
        usage = Usage(1, input_tokens=used.input, output_tokens=used.output, cached_tokens=used.cached, cost=cost)
        self.usage = usage if self.usage is None else self.usage + usage
        self.caller.charge(usage)
