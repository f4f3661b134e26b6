"""Judges whether a reply is whole and usable. A call's broken arguments are reported, never guessed at."""

from typing import Any

from langchain_core.messages import AIMessage, InvalidToolCall

from waypost.models.faults import Fault
from waypost.models.sdks import is_instance
from waypost.models.text import answer_text, as_blocks, is_commentary, parse_json
from waypost.plain import dumps, plain

CUT_OFF = "The reply reached the token limit inside these arguments. Send the call again, shorter."

_REASON_KEYS = ("finish_reason", "stop_reason", "done_reason", "stopReason", "status")
_CALLING = ("tool_calls", "tool_call", "tool_use", "function_call", "requires_action")
_WHOLE = ("stop", "end_turn", "stop_sequence", "completed", "complete", "eos", "eos_token", "normal", *_CALLING)
_PAUSED = ("pause_turn", "compaction")
# Every stop reason that is not listed above is a fault. This table only chooses the kind of fault.
_FAULTS = {
    **dict.fromkeys(("length", "max_tokens", "max_output_tokens", "model_length", "continuation"), "cut_off"),
    **dict.fromkeys(("content_filter", "content_filtered", "refusal", "safety", "recitation"), "filtered"),
    **dict.fromkeys(("blocklist", "spii", "prohibited_content", "image_safety", "sensitive"), "filtered"),
    **dict.fromkeys(("guardrail_intervened", "model_armor", "language", "escalation"), "filtered"),
    **dict.fromkeys(("error", "failed", "abort", "insufficient_system_resource", "server_timeout"), "unavailable"),
    "model_context_window_exceeded": "overflow",
}


def finish_reason(message: AIMessage) -> str:
    """Why the model stopped, in the provider's own word. Empty if it did not say."""
    metadata = message.response_metadata
    if incomplete := metadata.get("incomplete_details"):
        return str(incomplete.get("reason") or "length")
    for key in _REASON_KEYS:
        if reason := metadata.get(key):
            return str(reason).lower()
    return ""


def is_cut_off(message: AIMessage) -> bool:
    """Whether the model was stopped before it had finished."""
    normalized = message.response_metadata.get("normalized_finish_reason")
    return normalized == "length" or _FAULTS.get(finish_reason(message)) == "cut_off"


def broken(name: str | None, args: Any, id: str | None, error: str) -> InvalidToolCall:
    """An invalid call. It does not run, and the model is told the `error`."""
    text = args if args is None or isinstance(args, str) else dumps(plain(args))
    return InvalidToolCall(type="invalid_tool_call", name=name, args=text, id=id, error=error)


def arguments(text: str | None) -> dict[str, Any] | str:
    """A call's arguments parsed from JSON, or else a sentence that says what is wrong with them."""
    try:
        args = parse_json(text) if text and text.strip() else None
    except ValueError as error:
        return f"The arguments are not valid JSON: {error}."
    return {} if args is None else args if isinstance(args, dict) else "The arguments are not a JSON object."


def salvage(fault: Fault) -> AIMessage | None:
    """The reply inside an error, if there is one. Groq validates replies itself, and reports a bad one that way."""
    text = fault.body.get("failed_generation")
    if not text or not isinstance(text, str):
        return None
    whole = {"finish_reason": "stop"}
    if "did not call a tool" in str(fault):
        return AIMessage(text, response_metadata=whole)
    call = arguments(text)
    if isinstance(call, dict) and isinstance(call.get("name"), str) and "arguments" in call:
        invalid = broken(call["name"], call["arguments"], None, str(fault))
        return AIMessage("", invalid_tool_calls=[invalid], response_metadata=whole)
    return None


def unfinished(error: Exception) -> AIMessage | None:
    """The cut-off or filtered reply that OpenAI's client raised as an error. It is needed to count the cost."""
    if not is_instance(error, "openai.LengthFinishReasonError", "openai.ContentFilterFinishReasonError"):
        return None
    reason = "length" if is_instance(error, "openai.LengthFinishReasonError") else "content_filter"
    completion = getattr(error, "completion", None)
    text = completion.choices[0].message.content if completion else ""
    message = AIMessage(text or "", response_metadata={"finish_reason": reason})
    if completion and (used := completion.usage):
        given, taken = used.prompt_tokens or 0, used.completion_tokens or 0
        message.usage_metadata = {
            "input_tokens": given,
            "output_tokens": taken,
            "total_tokens": given + taken,
        }
    return message


def says_why_it_ended(message: AIMessage) -> bool:
    return bool(finish_reason(message) or _blocked(message))


def is_paused(message: AIMessage) -> bool:
    """Whether the turn goes on when the reply is sent back: the server paused it, or it only says what comes next."""
    if message.tool_calls or message.invalid_tool_calls:
        return False
    return finish_reason(message) in _PAUSED or (finish_reason(message) in _WHOLE and is_commentary(message))


def continued(start: AIMessage, rest: AIMessage) -> AIMessage:
    """A paused reply and what followed it, as the one turn that they are."""
    return rest.model_copy(update={"content": [*as_blocks(start.content), *as_blocks(rest.content)]})


def _blocked(message: AIMessage) -> Any:
    return (message.response_metadata.get("prompt_feedback") or {}).get("block_reason")


def usable(message: AIMessage) -> AIMessage:
    """The message, with any cut-off call marked invalid, or a `Fault` if it cannot be acted on."""
    reason = finish_reason(message)
    kind = _FAULTS.get(reason)
    metadata = message.response_metadata
    refusal = message.additional_kwargs.get("refusal")
    blocked = _blocked(message)
    if refusal or blocked or metadata.get("normalized_finish_reason") == "refusal" or kind == "filtered":
        raise Fault(f"it declined, or a filter stopped it ({refusal or blocked or reason})", "filtered")
    cut_off = is_cut_off(message)
    if reason and reason not in (*_WHOLE, *_PAUSED) and not cut_off:
        raise Fault(f"the reply ended with {reason}", kind or "invalid_output", again=kind != "overflow")
    if not (message.tool_calls or message.invalid_tool_calls):
        if cut_off:
            raise Fault(f"the reply was cut off ({reason})", "cut_off", again=True)
        if reason in _CALLING:
            raise Fault(f"the reply ended with {reason}, and holds no call", "invalid_output", again=True)
        if not answer_text(message).strip():
            raise Fault("the reply was empty", "empty", again=True)
        return message
    if not (cut_off or message.invalid_tool_calls):
        return message
    calls = list(message.tool_calls)
    invalid = [_explained(call) for call in message.invalid_tool_calls]
    if cut_off and calls and not (invalid and calls[-1]["args"]):
        # Some servers close the JSON themselves, so arguments that parse may still be only a part.
        last = calls.pop()
        invalid.append(broken(last["name"], last["args"], last["id"], CUT_OFF))
    elif cut_off:
        invalid[-1]["error"] = CUT_OFF
    return message.model_copy(update={"tool_calls": calls, "invalid_tool_calls": invalid})


def _explained(call: InvalidToolCall) -> InvalidToolCall:
    problem = arguments(call["args"])
    error = problem if isinstance(problem, str) else call.get("error") or "The call could not be read."
    return broken(call["name"], call["args"], call["id"], error)
