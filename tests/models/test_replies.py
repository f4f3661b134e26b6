"""Replies that are broken, cut off, empty or filtered."""

import json

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage

from tests.models.loopback import Raw, Say, calls
from tests.models.support import NAMES, SDK_WARNINGS, TOOLS, Run, Scripted, at, claude, gemini, llama, says
from waypost.errors import ModelFailed
from waypost.models.text import answer_text

pytestmark = SDK_WARNINGS
both_ways = pytest.mark.parametrize("listen", [False, True], ids=["whole", "streamed"])


@both_ways
@pytest.mark.parametrize("provider", ["openai", "groq"])
async def test_broken_arguments_are_never_repaired(serve, provider, listen):
    server, run = serve(), Run(listen=listen)
    for arguments, finish in [
        ('{"amount": 10', "tool_calls"),
        ('{"amount": 10', "length"),
        ('{"amount": 10}', "length"),
        ("", "length"),
        ("amount=10", "tool_calls"),
        # Groq's server refuses these two itself.
        *([("[10]", "tool_calls"), ('{"amount": NaN}', "tool_calls")] if provider == "openai" else []),
    ]:
        server.add(calls(("refund", {"amount": 1}), ("refund", arguments), finish=finish))
        message = (await run.ask(at(server, provider), tools=TOOLS)).message
        assert [call["args"] for call in message.tool_calls] == [{"amount": 1}], arguments
        (invalid,) = message.invalid_tool_calls
        assert ("token limit" if finish == "length" else "JSON") in invalid["error"]


async def test_a_graphs_own_streaming_does_not_repair_arguments_either(serve):
    from langgraph.graph import MessagesState, StateGraph

    server, got = serve(calls(("refund", '{"amount": 10'))), []

    async def node(state):
        got.append((await Run().ask(at(server), tools=TOOLS)).message)

    graph = StateGraph(MessagesState).add_node(node).set_entry_point("node").compile()
    async for _ in graph.astream({"messages": []}, stream_mode="messages"):
        pass
    assert (len(got[0].tool_calls), len(got[0].invalid_tool_calls)) == (0, 1)


def claude_stream(partial, stop):
    use = {"type": "tool_use", "id": "toolu_1", "name": "refund", "input": {}}
    events = [
        {"type": "message_start", "message": claude(stop=None).body},
        {"type": "content_block_start", "index": 0, "content_block": use},
        {
            "type": "content_block_delta",
            "index": 0,
            "delta": {"type": "input_json_delta", "partial_json": partial},
        },
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 5}},
        {"type": "message_stop"},
    ]
    return Raw("".join(f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in events))


@pytest.mark.parametrize(
    ("provider", "reply"),
    [
        (
            "anthropic",
            claude({"type": "tool_use", "id": "t", "name": "refund", "input": {}}, stop="max_tokens"),
        ),
        ("anthropic", claude_stream('{"amount": 10', "max_tokens")),
        ("google", gemini({"functionCall": {"name": "refund", "args": {"amount": 1}}}, stop="MAX_TOKENS")),
        ("ollama", llama(stop="length", tool_calls=[{"function": {"name": "refund", "arguments": {}}}])),
        ("openai", calls(("refund", '{"amount": 10'), finish="length")),
        ("groq", calls(("refund", '{"amount": 10'), finish="length")),
    ],
)
async def test_a_cut_off_call_is_invalid_and_can_be_answered(serve, provider, reply):
    server = serve(reply, says(provider, "Sorry."))
    streamed = isinstance(getattr(reply, "body", None), str)
    message = (await Run(listen=streamed).ask(at(server, provider), tools=TOOLS)).message
    assert not message.tool_calls
    (invalid,) = message.invalid_tool_calls
    history = [HumanMessage("Hello"), message, ToolMessage("It was cut.", tool_call_id=invalid["id"])]
    await Run().ask(at(server, provider), history, tools=TOOLS)
    _, call, result = server.requests[1].get("messages") or server.requests[1]["contents"]
    assert "refund" in str(call)
    assert "amount" not in str(call)
    assert "It was cut." in str(result)
    assert message.invalid_tool_calls == [invalid]


@both_ways
@pytest.mark.parametrize("call_id", [None, "", "same"])
async def test_call_ids_pass_through(serve, listen, call_id):
    server = serve(calls(("refund", {"amount": 1}, call_id), ("refund", {"amount": 2}, call_id)))
    message = (await Run(listen=listen).ask(at(server), tools=TOOLS)).message
    assert [(c["args"]["amount"], c["id"]) for c in message.tool_calls] == [(1, call_id), (2, call_id)]


@both_ways
async def test_an_empty_reply_is_tried_again_and_every_try_is_charged(serve, listen):
    server, run = serve(" ", "<think>Hm.</think>", "Hi.", "", "", ""), Run(listen=listen)
    reply = await run.ask(at(server))
    assert (reply.message.content, reply.usage.model_calls, reply.usage.input_tokens) == ("Hi.", 3, 30)
    with pytest.raises(ModelFailed) as caught:
        await run.ask(at(server))
    assert (caught.value.kind, run.usage.model_calls) == ("empty", 6)


@both_ways
async def test_a_cut_off_answer_is_asked_for_again_and_never_returned(serve, listen):
    cut = Say("The first half of", finish="length")
    server, run = serve(cut, "Short.", cut, cut), Run(listen=listen)
    assert (await run.ask(at(server))).message.content == "Short."
    assert "shorter" in server.requests[1]["messages"][-1]["content"]
    assert "".join(run.tokens) == ("Short." if listen else "")
    with pytest.raises(ModelFailed, match="max_tokens") as caught:
        await run.ask(at(server))
    assert (caught.value.kind, run.tokens) == ("cut_off", [])


@pytest.mark.parametrize(
    ("provider", "reply"),
    [
        ("openai", Say("Some", finish="content_filter")),
        ("openai", Say(extra={"refusal": "I cannot."})),
        ("anthropic", claude({"type": "text", "text": "Some"}, stop="refusal")),
        ("google", gemini(stop="SAFETY")),
        ("google", Raw({"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}})),
    ],
)
async def test_a_filtered_reply_is_an_error_and_is_not_asked_for_again(serve, provider, reply):
    server = serve(reply)
    with pytest.raises(ModelFailed) as caught:
        await Run().ask(at(server, provider))
    assert (caught.value.kind, len(server.requests)) == ("filtered", 1)


async def test_a_stream_that_breaks_off_is_discarded_and_charged(serve):
    run = Run(listen=True)
    reply = await run.ask(at(serve(Say("The first half of", drop=True), "All of it.")))
    assert reply.message.content == "".join(run.tokens) == "All of it."
    assert run.usage.model_calls == 2
    assert run.usage.input_tokens > 10


@pytest.mark.parametrize("text", ["<think>A secret plan.</think>\n\n你好，世界。", "A plan.\n</think>\n你好，世界。"])
async def test_thinking_is_not_part_of_the_answer(serve, text):
    run = Run(listen=True)
    reply = await run.ask(at(serve(text)))
    assert answer_text(reply.message) == "".join(run.tokens) == "你好，世界。"
    assert bool(run.seen("retry")) != text.startswith("<think>")


async def test_streamed_reasoning_goes_back_to_a_compatible_server(serve):
    server = serve(calls(("refund", {"amount": 1}, "a"), extra={"reasoning_content": "Because."}), "Done.")
    run = Run(listen=True)
    for provider in ("openai", "deepseek"):
        message = (await run.ask(at(server, provider), tools=TOOLS)).message
        await run.ask(at(server, provider), [HumanMessage("Hi"), message, ToolMessage("ok", tool_call_id="a")])
        assert server.requests[-1]["messages"][1]["reasoning_content"] == "Because."
        server.add(calls(("refund", {"amount": 1}, "a"), extra={"reasoning_content": "Because."}), "Done.")


@pytest.mark.parametrize("provider", NAMES)
async def test_one_providers_history_works_on_any_other(serve, provider):
    thinking = {"type": "thinking", "thinking": "A secret.", "signature": "c2ln"}
    use = {"type": "tool_use", "id": "toolu_1", "name": "refund", "input": {"amount": 7}}
    run, server = Run(), serve(says(provider, "Done."))
    message = (await run.ask(at(serve(claude(thinking, use)), "anthropic"), tools=TOOLS)).message
    result = ToolMessage("Paid.", tool_call_id="toolu_1")
    history = [SystemMessage("Rules."), HumanMessage("Hi"), message, result, SystemMessage("Hurry.")]
    await run.ask(at(server, provider), history, tools=TOOLS)
    sent = str(server.requests[0])
    assert "A secret." not in sent
    assert all(part in sent for part in ("Rules.", "Paid.", "Hurry."))


async def test_the_least_chat_model_works_with_one_call_and_a_counted_prompt():
    model, run = Scripted(replies=[AIMessage("Hi.")]), Run(listen=True)
    reply = await run.ask(model, "word " * 1000, tools=TOOLS, must_call="refund")
    assert [metadata["waypost_purpose"] for _, metadata in model.asked] == ["turn"]
    assert (run.tokens, run.events, reply.model) == (["Hi."], [], "Scripted")
    assert 1000 < reply.usage.input_tokens < 1400


def response(*output, **more):
    usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
    body = {"id": "resp_1", "object": "response", "model": "test", "status": "completed", "usage": usage}
    return Raw(body | {"output": list(output), **more})


async def test_openais_responses_api_gets_its_reasoning_back_and_its_cut_off_text_is_seen(serve):
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"}
    call = {"type": "function_call", "id": "fc_1", "call_id": "a", "name": "refund", "arguments": "{}"}
    text = {
        "type": "message",
        "id": "msg_1",
        "content": [{"type": "output_text", "text": "Ha", "annotations": []}],
    }
    cut = response(text, status="incomplete", incomplete_details={"reason": "max_output_tokens"})
    server, run = serve(response(reasoning, call), cut), Run()
    models = at(server, options={"use_responses_api": True}, retries=0)
    message = (await run.ask(models, tools=TOOLS)).message
    message.tool_calls[0]["id"] = "own"
    with pytest.raises(ModelFailed, match="cut off"):
        await run.ask(models, [HumanMessage("Hi"), message, ToolMessage("ok", tool_call_id="own")], tools=TOOLS)
    _, thought, *pair = server.requests[1]["input"]
    assert (thought["encrypted_content"], [each["call_id"] for each in pair]) == ("sealed", ["own", "own"])
