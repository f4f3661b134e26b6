"""The gateway: the cache, the user's limits and the choice of model, around each prompt's tries."""

from contextlib import suppress
from dataclasses import replace

from waypost import payloads
from waypost.errors import InvalidInput, ModelFailed
from waypost.models import cache, routing
from waypost.models.choice import Models
from waypost.models.client import Client
from waypost.models.contract import Caller, Prompt, Reply
from waypost.models.controls import Controls, Throttled
from waypost.models.lineup import Clients, Lineup
from waypost.models.routes import parse_output
from waypost.models.tries import LIGHT_PURPOSES, Tries
from waypost.plain import digest, plain
from waypost.settings.gateway import GatewaySettings

_RATING_SECONDS = 3600


class Gateway:
    """Every model call of one runner goes through its gateway."""

    def __init__(self, settings: GatewaySettings, controls: Controls) -> None:
        self.settings = settings
        self.controls = controls
        self._clients = Clients(settings)

    def check(self, models: Models, *, needs_price: bool) -> None:
        """Build the clients, with no request sent, or raise `InvalidInput` to say what is missing."""
        for client in self._clients.lineup(models).all:
            if client.pricer is None and needs_price:
                raise InvalidInput(
                    f"Model {client.name} has no known price, so a cost limit cannot hold. Give dollars for "
                    f"a million tokens: Models(prices={{{client.name!r}: {{'input': 1.0, 'output': 4.0}}}})."
                )

    def prompt_budget(self, models: Models) -> int | None:
        """The most prompt tokens that every model which may take a turn accepts, if any is known."""
        lineup = self._clients.lineup(models)
        return min(filter(None, (c.prompt_budget for c in lineup.chain + lineup.tiers)), default=None)

    async def ask(self, models: Models, prompt: Prompt, caller: Caller) -> Reply:
        """A usable reply, or `ModelFailed`."""
        lineup = self._clients.lineup(models)
        tries = Tries(self.settings, self.controls, prompt, caller)
        if models.cache is None or prompt.purpose == "extract":  # A cached memory would outlive `forget`.
            return await self._ask(models, lineup, tries)
        key = cache.reply_key(lineup.all, prompt, caller.user)
        if kept := await self.controls.cache_get(key):
            reply = cache.unpack(kept)
            with suppress(ValueError):  # An output's own validators may have changed since.
                parsed = parse_output(reply.message, prompt.output) if prompt.output else None
                caller.emit(payloads.CacheHit(model=reply.model))
                tries.say(reply.model, reply.message)
                return replace(reply, parsed=parsed)
        reply = await self._ask(models, lineup, tries)
        if not reply.message.invalid_tool_calls:
            await self.controls.cache_put(key, cache.pack(reply), models.cache, user=caller.user)
        return reply

    async def _ask(self, models: Models, lineup: Lineup, tries: Tries) -> Reply:
        settings, purpose, user = self.settings, tries.prompt.purpose, tries.caller.user
        allowed = settings.users.get(user or "", settings.per_user)
        chain = lineup.chain
        try:
            async with self.controls.slot(f"user:{user or ''}", allowed.rate, allowed.concurrency, settings.max_wait):
                if purpose in LIGHT_PURPOSES and lineup.light:
                    tries.caller.emit(payloads.Route(model=lineup.light.name, purpose=purpose, reason="light work"))
                    chain = tuple(dict.fromkeys((lineup.light, *chain)))
                elif lineup.tiers and purpose in ("turn", "call"):
                    chain = await self._tiers(models, lineup, tries)
                return await tries.run(chain, lineup.chain[0])
        except Throttled as error:
            raise ModelFailed(str(error), "rate_limit") from None

    async def _tiers(self, models: Models, lineup: Lineup, tries: Tries) -> tuple[Client, ...]:
        """The models to try, from the cheapest that should manage."""
        top, escalate = len(lineup.tiers), tries.prompt.escalate
        rating = await self._rate(lineup, tries)
        if rating is None:
            tier, reason = top, "not rated"
        elif rating.confidence < models.min_confidence:
            tier, reason = rating.level, "low confidence"
        else:
            tier, reason = rating.level - 1, "rated"
        if escalate:
            tier, reason = tier + escalate, "invalid output"
        chain = lineup.tiers[tier:] + lineup.chain
        rated = rating.model_dump() if rating else {}
        tries.caller.emit(payloads.Route(model=chain[0].name, purpose=tries.prompt.purpose, reason=reason, **rated))
        return chain

    async def _rate(self, lineup: Lineup, tries: Tries) -> routing.Difficulty | None:
        """A request is rated once, however many turns it takes."""
        if (request := routing.request_in(tries.prompt)) is None:
            return None
        user, levels, rater = tries.caller.user, len(lineup.tiers) + 1, lineup.light or lineup.tiers[0]
        key = "rating:" + digest(plain([user, rater.key, levels, request]), size=32)
        if kept := await self.controls.cache_get(key):
            return routing.Difficulty.model_validate_json(kept)
        asking = Tries(self.settings, self.controls, routing.question(request, levels), tries.caller)
        try:
            rating = (await asking.run([rater], rater)).parsed
        except ModelFailed:
            return None
        finally:
            tries.usage = asking.usage
        assert isinstance(rating, routing.Difficulty)
        await self.controls.cache_put(key, rating.model_dump_json().encode(), _RATING_SECONDS, user=user)
        return rating
