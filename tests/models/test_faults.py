"""Servers that fail, and what the gateway does about it."""

import asyncio
import json
import time
from email.utils import formatdate
from pkgutil import resolve_name

import pytest
from langchain_core.messages import HumanMessage, SystemMessage

from tests.models.loopback import Raw, Say, error
from tests.models.support import NAMES, SDK_WARNINGS, Run, Scripted, at, says
from waypost.errors import ModelFailed
from waypost.models import faults
from waypost.models.choice import Models
from waypost.models.text import answer_text

pytestmark = SDK_WARNINGS


def failure(provider, status, message="It went wrong.", headers=None):
    if provider == "ollama":
        return Raw({"error": message}, status)
    return error(status, message, headers, **({"code": status} if provider == "google" else {}))


async def fails(run, models, *args, **prompt):
    with pytest.raises(ModelFailed) as caught:
        await run.ask(models, *args, **prompt)
    return caught.value


@pytest.mark.parametrize("provider", NAMES)
async def test_only_passing_faults_are_retried_and_only_by_the_gateway(serve, provider):
    server, run = serve(), Run()
    models = at(server, provider)
    for status, kind, requests in [(401, "auth", 1), (404, "not_found", 1), (503, "unavailable", 3)]:
        server.requests.clear()
        server.add(*[failure(provider, status)] * requests)
        assert (await fails(run, models)).kind == kind
        assert len(server.requests) == requests
    assert run.usage.model_calls == 0
    server.add(failure(provider, 429), says(provider, "Hi."))
    assert answer_text((await run.ask(models)).message) == "Hi."
    assert (run.usage.input_tokens, run.usage.output_tokens) == (10, 5)


@pytest.mark.parametrize("provider", NAMES)
async def test_a_model_object_is_tried_once_a_try_and_left_as_it_was(serve, provider):
    from langchain.chat_models import init_chat_model

    server = serve(always=failure(provider, 500))
    model = init_chat_model(NAMES[provider], base_url=at(server, provider).base_url, api_key="k")
    before, kind = dict(vars(model)), type(model)
    await fails(Run(), Models(model, retries=1, temperature=0.3, max_tokens=77))
    assert len(server.requests) == 2
    assert "0.3" in str(server.requests[0])
    assert "77" in str(server.requests[0])
    assert type(model) is kind
    assert {name: vars(model)[name] for name in before} == before
    assert vars(model).keys() - before.keys() <= {"_serialized"}  # LangChain's own note of any model it calls.


RETRY_INFO = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "0.05s"}


@pytest.mark.parametrize(
    ("provider", "refusal"),
    [
        ("openai", error(429, headers={"retry-after-ms": "50"})),
        ("anthropic", error(429, headers={"Retry-After": "0.05"})),
        ("groq", error(429, "Rate limit reached. Please try again in 50ms.")),
        ("google", error(429, code=429, status="RESOURCE_EXHAUSTED", details=[RETRY_INFO])),
    ],
)
async def test_the_wait_that_a_server_asks_for_is_kept(serve, provider, refusal):
    times = []
    replies = [refusal, says(provider, "Hi.")]
    server = serve(*[lambda _, reply=reply: times.append(time.monotonic()) or reply for reply in replies])
    run = Run()
    await run.ask(at(server, provider))
    assert [(each["kind"], each["wait"]) for each in run.seen("retry")] == [("rate_limit", 0.05)]
    assert times[1] - times[0] >= 0.05


@pytest.mark.parametrize(
    "refusal",
    [
        error(429, "Please try again in 7m12.5s."),
        error(429, headers={"Retry-After": formatdate(time.time() + 86_400, usegmt=True)}),
        error(429, "You exceeded your current quota.", code="insufficient_quota"),
    ],
    ids=["body", "date", "quota"],
)
async def test_a_wait_that_is_too_long_fails_at_once(serve, refusal):
    server = serve(refusal)
    assert (await fails(Run(), at(server))).kind == "rate_limit"
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("provider", "refusal"),
    [
        ("openai", error(400, "Too big.", type="exceed_context_size_error", code=400)),
        ("openai", error(400, "Too big.", code="context_length_exceeded")),
        ("anthropic", error(400, "prompt is too long: 210000 tokens > 200000 maximum")),
        (
            "google",
            error(400, "The input token count exceeds the maximum number of tokens allowed", code=400),
        ),
    ],
)
async def test_a_full_context_goes_back_to_the_caller_and_not_to_a_fallback(serve, provider, refusal):
    spare = Scripted(replies=["Hi."])
    assert (await fails(Run(), at(serve(refusal), provider, fallbacks=[spare]))).kind == "overflow"
    assert not spare.asked


async def test_a_silent_server_times_out(serve):
    failed = await fails(Run(), at(serve(Say("Late.", delay=60)), timeout=0.1, retries=0))
    assert failed.kind == "timeout"
    assert "0.1 s" in str(failed)


@pytest.mark.parametrize("provider", NAMES)
async def test_a_body_that_stops_short_is_a_passing_fault(serve, provider):
    server = serve(Raw({"id": "x"}, headers={"Content-Length": 999}), says(provider, "Hi."))
    assert answer_text((await Run().ask(at(server, provider))).message) == "Hi."


async def test_cancelling_stops_the_call_and_frees_its_place(serve):
    server, run = serve(Say("Late.", delay=60), "Hi."), Run(per_model={"concurrency": 1}, max_wait=5)
    asking = asyncio.create_task(run.ask(at(server)))
    while not server.requests:
        await asyncio.sleep(0.01)
    asking.cancel()
    with pytest.raises(asyncio.CancelledError):
        await asking
    assert (await run.ask(at(server))).message.content == "Hi."
    assert not run.events


async def test_a_failing_model_falls_back_and_is_then_spared_until_it_recovers(serve):
    main, spare = serve(error(500), error(500), "Back."), serve(always=says("anthropic", "Spare."))
    run = Run(breaker={"min_calls": 2, "cooldown": 3600})
    models = at(main, retries=1, fallbacks=[at(spare, "anthropic")])
    assert [(await run.ask(models)).model for _ in range(3)] == [NAMES["anthropic"]] * 3
    assert len(main.requests) == 2
    assert [each["to"] for each in run.seen("fallback")] == [NAMES["anthropic"]] * 3
    (key,) = run.gateway.controls.open_breakers()
    breakers = run.gateway.controls._breakers
    breakers[key] = breakers[key]._replace(until=1)
    assert (await run.ask(models)).message.content == "Back."
    assert [each["state"] for each in run.seen("breaker")] == ["opened", "open", "open", "closed"]


async def test_one_users_bad_requests_do_not_open_the_breaker_for_all(serve):
    run, models = Run(breaker={"min_calls": 1}), at(serve(always=error(400)))
    assert [(await fails(run, models)).kind for _ in range(2)] == ["bad_request"] * 2


async def test_when_all_fail_the_error_names_each_and_holds_no_key(serve):
    key = "sk-very-secret-key"
    models = at(serve(error(401, f"Bad key {key}.")), api_key=key, fallbacks=Scripted(replies=[KeyError("x")]))
    run = Run()
    failed = await fails(run, models)
    assert failed.kind == "auth"
    assert "openai:test" in str(failed)
    assert "Scripted failed: KeyError" in str(failed)
    assert key not in f"{failed} {run.events} {models}"


@pytest.mark.parametrize(
    ("message", "refused"),
    [
        ("Unsupported value: 'temperature' does not support 0.2 with this model.", "temperature"),
        ("Unsupported value: 'messages[0].role' does not support 'system' with this model.", "system"),
        ("Unrecognized request argument supplied: stream_options", "stream_options"),
    ],
)
async def test_a_dispensable_parameter_is_dropped_once_refused(serve, message, refused):
    server = serve(*[lambda body: error(400, message) if refused in str(body) else "Hi."] * 3)
    run, models = Run(listen=True), at(server, temperature=0.2)
    for _ in range(2):
        await run.ask(models, [SystemMessage("Be brief."), HumanMessage("Hello")])
    assert [each["without"] for each in run.seen("retry")] == [refused]
    assert "Be brief." in str(server.requests[-1])


async def test_calls_that_meet_the_same_refusal_at_once_all_get_through(serve):
    server = serve(*[lambda body: error(400, "No temperature.") if "temperature" in body else "Hi."] * 6)
    run, models = Run(), at(server, temperature=0.2)
    await asyncio.gather(*[run.ask(models) for _ in range(3)])
    assert run.usage.model_calls == 3


async def test_a_parameter_is_kept_if_dropping_it_did_not_help(serve):
    server, run = serve(*[error(400, "Invalid schema: 'temperature' has no type.")] * 2, "Hi."), Run()
    await fails(run, at(server, temperature=0.2))
    await run.ask(at(server, temperature=0.2))
    assert server.requests[-1]["temperature"] == 0.2


async def test_a_model_objects_own_temperature_is_dropped_once_refused(serve):
    from langchain_openai import ChatOpenAI

    server = serve(always=lambda body: error(400, "No temperature.") if "temperature" in body else "Hi.")
    model = ChatOpenAI(model="test", base_url=server.url, api_key="key", temperature=0.2)
    assert "temperature" not in (await Run().ask(model)).params
    assert model.temperature == 0.2


async def test_a_spent_key_does_not_open_the_breaker_of_another_key(serve):
    server = serve(always=lambda _: error(429) if "spent" in server.headers[-1]["authorization"] else "Hi.")
    run, models = Run(), at(server, api_key="spent", fallbacks=[at(server, api_key="spare")])
    for _ in range(6):
        assert answer_text((await run.ask(models)).message) == "Hi."
    assert run.seen("breaker")[0]["state"] == "opened"


async def test_one_azure_region_that_is_down_does_not_shut_out_another(serve):
    from langchain_openai import AzureChatOpenAI

    down, up = (
        AzureChatOpenAI(azure_endpoint=server.root, azure_deployment="chat", api_key="key", api_version="1")
        for server in (serve(always=error(503)), serve(always="Hi."))
    )
    run, models = Run(), Models(down, fallbacks=[up])
    for _ in range(6):
        assert answer_text((await run.ask(models)).message) == "Hi."
    assert run.seen("breaker")[0]["state"] == "opened"


async def test_a_reply_with_no_choices_is_empty_and_is_tried_again(serve):
    run = Run()
    assert answer_text((await run.ask(at(serve(Raw({"choices": []}), "Hi.")))).message) == "Hi."
    assert [each["kind"] for each in run.seen("retry")] == ["empty"]


@pytest.mark.parametrize("quote", [str, repr, json.dumps])
async def test_an_error_that_quotes_the_prompt_is_kept_without_it(serve, quote):
    server = serve(always=lambda body: error(500, f"Bad input: {quote(body['messages'][0]['content'])}"))
    run = Run()
    failed = await fails(run, at(server, retries=1), '{"today":"2026-05-08","known":["Takes insulin"]}')
    assert "HTTP 500: Bad inp" in str(failed)
    assert len(run.events) == 1
    assert "insulin" not in f"{failed} {run.events}"


def test_each_librarys_error_has_its_kind_and_a_namesake_has_none():
    for kind, paths in faults._BY_SDK_CLASS.items():
        for path in paths:
            real = resolve_name(path)
            assert faults._kind([real.__new__(real)], None, "") == kind, path
            assert not faults.classify(type(real.__name__, (Exception,), {})("A bug of one's own.")).again


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
async def test_a_model_may_have_no_time_out(serve, provider):
    reply = await Run().ask(at(serve(says(provider, "Hi.")), provider, timeout=None))
    assert answer_text(reply.message) == "Hi."
