"""Setting up, routing, caching, limits and cost."""

import asyncio
import sys
from dataclasses import replace

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tracers.langchain import LangChainTracer
from pydantic import SecretStr

from tests.models.loopback import Say, error
from tests.models.support import NAMES, SDK_WARNINGS, TOOLS, City, Run, Scripted, at, claude, says
from waypost.errors import InvalidInput, ModelFailed
from waypost.models.choice import Models

pytestmark = SDK_WARNINGS


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("nonsense", "provider:model"),
        ("antropic:sonnet", "anthropic"),
        ("openai:", "provider:model"),
        ("openai:gpt-4o", "OPENAI_API_KEY"),
        ("claude-sonnet-4-6", "ANTHROPIC_API_KEY"),
        ("gemini-2.5-flash", "GOOGLE_API_KEY"),
        (Models(Scripted(replies=[]), fallbacks=["groq:test"]), "GROQ_API_KEY"),
        ("upstage:solar", "pip install langchain-upstage"),
        (Models("openai:test", api_key="sk-secret", options={"n": 0}), "n must be"),
    ],
)
def test_what_is_missing_is_said_in_one_line(model, words, monkeypatch):
    monkeypatch.setitem(sys.modules, "langchain_upstage", None)
    for name in ("OPENAI_BASE_URL", "OPENAI_API_BASE", "ANTHROPIC_BASE_URL", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(InvalidInput, match=words) as caught:
        Run().gateway.check(Models.of(model), needs_price=False)
    assert "\n" not in str(caught.value)
    assert "sk-secret" not in str(caught.value)


@pytest.mark.parametrize(
    "given",
    [
        {"main": None},
        {"main": Scripted(replies=[]).bind(stop=["x"])},
        {"main": Scripted(replies=[]), "base_url": "http://127.0.0.1/v1"},
        {"base_url": "localhost:8000"},
        {"mode": "actions"},
        {"retries": -1},
        {"api_key": b"key"},
        {"options": None},
        {"timeout": "30"},
        {"cache": True},
        {"prices": {"test": {"input": 1}}},
        {"fallbacks": [Models("a", fallbacks=["b"])]},
    ],
)
def test_a_choice_that_cannot_work_is_refused_when_it_is_made(given):
    with pytest.raises(InvalidInput):
        Models(**{"main": "openai:test", **given})


@pytest.mark.parametrize("as_option", [False, True])
async def test_a_key_may_be_one_of_pydantics_secrets_and_each_gets_its_own_client(serve, as_option):
    server, run = serve(always="Hi."), Run()
    for key in ("sk-ann", "sk-bo"):
        given = {"api_key": SecretStr(key)}
        await run.ask(at(server, options=given) if as_option else at(server, **given))
    assert [each["authorization"] for each in server.headers] == ["Bearer sk-ann", "Bearer sk-bo"]


def test_a_description_is_stable_and_holds_no_credentials():
    from langchain_openai import ChatOpenAI

    def made(secret):
        spare = ChatOpenAI(model="gpt-4o", api_key=secret, temperature=0.5)
        url, options = f"https://me:{secret}@example.test/v1?key={secret}", {"default_headers": {"x": secret}}
        return Models("openai:a", Scripted(replies=[]), [spare], base_url=url, api_key=secret, options=options)

    one = made("secret-1")
    assert one.describe() == made("secret-2").describe() != replace(one, temperature=1).describe()
    assert "secret-1" not in f"{one.describe()} {one!r}"


@pytest.mark.parametrize("provider", NAMES)
async def test_a_key_from_the_environment_is_not_sent_to_a_base_url(serve, provider, monkeypatch):
    for name in ("OPENAI", "ANTHROPIC", "GOOGLE", "DEEPSEEK", "GROQ", "OLLAMA"):
        monkeypatch.setenv(f"{name}_API_KEY", "from-the-environment")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "from-the-environment")
    server = serve(always=says(provider, "Hi."))
    await Run().ask(at(server, provider))
    reply = await Run().ask(at(server, provider, api_key="given-key"))
    assert "from-the-environment" not in f"{server.headers} {server.paths}"
    assert "given-key" in str(server.headers[1])
    assert "given-key" not in str(reply)


async def test_a_key_stays_with_its_provider(serve, monkeypatch):
    main, spare = serve(error(401)), serve("Hi.")
    monkeypatch.setenv("GROQ_API_BASE", spare.root)
    monkeypatch.setenv("GROQ_API_KEY", "groq-key")
    await Run().ask(at(main, api_key="main-key", fallbacks=["groq:test"]))
    assert spare.headers[0]["authorization"] == "Bearer groq-key"


def test_the_prompt_budget_is_the_smallest_window_less_room_for_the_reply():
    budget = Run().gateway.prompt_budget
    small = Scripted(replies=[], profile={"max_input_tokens": 8000})
    assert budget(Models(Scripted(replies=[]))) is None
    assert budget(Models(Scripted(replies=[]), context_window=2048, max_tokens=256)) == 1792
    assert 100_000 < budget(Models("openai:gpt-4o", api_key="k")) < 128_000
    assert budget(Models("openai:gpt-4o", api_key="k", fallbacks=[small])) == 7000


async def test_light_work_goes_to_the_light_model_at_temperature_zero(serve):
    server, run = serve("Sum.", "Turn.", error(400, code="context_length_exceeded"), "Sum."), Run(listen=True)
    models = at(server, light="openai:small", temperature=0.7, max_tokens=50)
    for purpose in ("summary", "turn", "extract"):
        await run.ask(models, purpose=purpose)
    sent = [(each["model"], each["temperature"], each["max_tokens"]) for each in server.requests]
    assert sent == [("small", 0, 50), ("test", 0.7, 50), ("small", 0, 50), ("test", 0, 50)]
    assert [each["model"] for each in run.seen("route")] == ["openai:small"] * 2
    assert "".join(run.tokens) == "Turn."


@pytest.mark.parametrize(
    ("rating", "escalate", "chosen", "reason"),
    [
        ('{"level": 1, "confidence": 0.9}', 0, "small", "rated"),
        ('{"level": 1, "confidence": 0.3}', 0, "medium", "low confidence"),
        ('{"level": 1, "confidence": 0.9}', 1, "medium", "invalid output"),
        ('{"level": 3, "confidence": 0.1}', 5, "test", "invalid output"),
        (error(401), 0, "test", "not rated"),
    ],
)
async def test_a_request_goes_to_the_cheapest_tier_that_should_manage(serve, rating, escalate, chosen, reason):
    server, run = serve(rating, "Hi."), Run()
    reply = await run.ask(at(server, tiers=["small", "medium"]), escalate=escalate)
    assert [each["model"] for each in server.requests] == ["small", chosen]
    assert [(each["model"], each["reason"]) for each in run.seen("route")] == [(f"openai:{chosen}", reason)]
    assert reply.usage == run.usage


async def test_a_request_is_rated_once_and_moves_up_when_a_tier_fails(serve):
    server, run = serve('{"level": 1, "confidence": 1}', "Hi.", error(404), "Hi."), Run()
    for _ in range(2):
        await run.ask(at(server, tiers=["small"]))
    assert [each["model"] for each in server.requests] == ["small", "small", "small", "test"]


async def test_what_is_extracted_into_memory_is_never_cached(serve):
    run, models = Run(), at(serve("One", "Two"), cache=60)
    assert [(await run.ask(models, purpose="extract")).message.text for _ in range(2)] == ["One", "Two"]


async def test_a_cached_reply_is_reused_only_for_the_same_user_and_prompt(serve):
    server, ann = serve(always='{"name": "Oslo", "people": 1}'), Run(listen=True)
    models = at(server, cache=60)
    first, again = await ann.ask(models), await ann.ask(models, [HumanMessage("Hello", id="other")])
    assert (again.message.content, again.usage.tokens, len(server.requests)) == (first.message.content, 0, 1)
    assert ("".join(ann.tokens), len(ann.seen("cache_hit"))) == (first.message.content * 2, 1)
    different = [
        Run("bob", gateway=ann.gateway).ask(models),
        Run(None, gateway=ann.gateway).ask(models),
        ann.ask(models, "Hello!"),
        ann.ask(models, [AIMessage("Hello")]),
        ann.ask(models, tools=TOOLS),
        ann.ask(models, tools=TOOLS, must_call="refund"),
        ann.ask(models, output=City),
        ann.ask(replace(models, temperature=1)),
        ann.ask(replace(models, options={"extra_body": {"top_k": 3}})),
    ]
    assert all([(await asking).usage.model_calls for asking in different])
    assert (await ann.ask(models, output=City)).parsed == City(name="Oslo", people=1)
    assert len(server.requests) == 10
    await ann.gateway.controls.cache_forget("ann")
    assert (await ann.ask(models)).usage.model_calls == 1
    assert (await Run("bob", gateway=ann.gateway).ask(models)).usage.model_calls == 0


async def test_a_users_rate_limit_spares_other_users_and_no_fallback_evades_it():
    models = Models(Scripted(replies=["Hi."]), fallbacks=[Scripted(replies=["Spare."])])
    ann = Run(per_user={"rate": "1/hour"}, users={"vip": {}})
    for user in ("ann", "bob", "vip", "vip"):
        await Run(user, gateway=ann.gateway).ask(models)
    with pytest.raises(ModelFailed, match="1/hour") as caught:
        await ann.ask(models)
    assert caught.value.kind == "rate_limit"


async def test_a_model_at_its_rate_limit_hands_over_to_its_fallback(serve):
    run, models = Run(models={"test": {"rate": "2/hour"}}), at(serve(always="Hi."), fallbacks=["spare"])
    replies = await asyncio.gather(*[run.ask(models) for _ in range(3)])
    assert sorted(reply.model for reply in replies) == ["openai:spare", "openai:test", "openai:test"]


@pytest.mark.parametrize("listen", [False, True])
async def test_cost_counts_cached_tokens_at_their_own_price(serve, listen):
    server, run = serve(always=Say("Hi.", usage=(1000, 100, 600))), Run(listen=listen)
    listed = await run.ask(Models("openai:gpt-4o", base_url=server.url))
    assert listed.usage.cached_tokens == 600
    assert listed.usage.cost == pytest.approx((400 * 2.5 + 600 * 1.25 + 100 * 10) / 1e6)
    own = await run.ask(at(server, prices={"test": {"input": 2, "output": 8, "cached": 0.5}}))
    assert own.usage.cost == pytest.approx((400 * 2 + 600 * 0.5 + 100 * 8) / 1e6)


async def test_anthropic_is_asked_to_cache_and_its_reads_and_writes_are_priced(serve):
    used = {"cache_read_input_tokens": 2000, "cache_creation_input_tokens": 400}
    used["cache_creation"] = {"ephemeral_5m_input_tokens": 400, "ephemeral_1h_input_tokens": 0}
    server = serve(claude({"type": "text", "text": "Hi."}, **used))
    usage = (await Run().ask(at(server, "anthropic"))).usage
    assert server.requests[0]["cache_control"] == {"type": "ephemeral"}
    assert (usage.input_tokens, usage.cached_tokens) == (2410, 2000)
    assert usage.cost == pytest.approx((10 * 3 + 2000 * 0.3 + 400 * 3.75 + 5 * 15) / 1e6)


async def test_a_cost_limit_needs_a_price_for_every_model(serve):
    models = Models("openai:gpt-4o", fallbacks=["home-made"], base_url=serve().url)
    with pytest.raises(InvalidInput, match="openai:home-made has no known price"):
        Run().gateway.check(models, needs_price=True)
    Run(prices={"home-made": {"input": 0, "output": 0}}).gateway.check(models, needs_price=True)


async def test_a_trace_gets_the_cost_and_the_purpose(serve):
    class Collector:
        """Stands in for LangSmith's client."""

        def create_run(self, **run):
            pass

        def update_run(self, **run):
            ended.append(run)

    async def node(_):
        return (await Run().ask(models, purpose="check")).usage.cost

    ended, models = [], at(serve("Hi."), prices={"test": {"input": 1, "output": 2}})
    config = {"callbacks": [LangChainTracer(client=Collector())], "metadata": {"thread_id": "t"}}
    cost = await RunnableLambda(node).ainvoke(None, config)
    metadata = ended[0]["extra"]["metadata"]
    assert (metadata["waypost_purpose"], metadata["thread_id"]) == ("check", "t")
    assert metadata["usage_metadata"]["total_cost"] == cost > 0
