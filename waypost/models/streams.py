"""Joins a stream's chunks into one message, however the server numbers the calls or repeats their parts."""

from dataclasses import dataclass

from langchain_core.messages import AIMessage, AIMessageChunk, ToolCall, ToolCallChunk
from langchain_core.messages.ai import UsageMetadata, add_ai_message_chunks, add_usage, subtract_usage

from waypost.models.replies import arguments, broken

_MIXED_UP = "The pieces of this turn's calls arrived mixed up. Send one call at a time."


class RunningTotal:
    """For servers that report usage as a total so far, in any number of chunks. LangChain would add them up."""

    def __init__(self) -> None:
        self._total: UsageMetadata | None = None

    def take(self, chunk: AIMessage) -> None:
        """Leave only the increase in the chunk. It is changed in place, so that a trace gets the same sum."""
        if chunk.usage_metadata:
            chunk.usage_metadata = subtract_usage(chunk.usage_metadata, self._total)
            self._total = add_usage(self._total, chunk.usage_metadata)


@dataclass
class _Call:
    index: int | None
    id: str | None
    name: str = ""
    args: str = ""
    may_be_echo: bool = False

    @property
    def is_whole(self) -> bool:
        return self.args.rstrip().endswith("}") and isinstance(arguments(self.args), dict)


def assemble(chunks: list[AIMessage]) -> AIMessage:
    """The whole reply. Calls are put together here, as LangChain joins by index alone and completes partial JSON."""
    pieces = [chunk for chunk in chunks if isinstance(chunk, AIMessageChunk)]
    if not pieces:
        return chunks[-1]  # A model that cannot stream yields its whole reply.
    whole = add_ai_message_chunks(*(piece.model_copy(update={"tool_call_chunks": []}) for piece in pieces))
    # The last value of each key counts. LangChain would merge a stop reason that was sent twice into "stopstop".
    said = (pair for piece in pieces for pair in piece.response_metadata.items())
    metadata = whole.response_metadata | {key: each for key, each in said if each and isinstance(each, str)}
    message = AIMessage(whole.content, id=whole.id, response_metadata=metadata, usage_metadata=whole.usage_metadata)
    # Set afterwards, or the message would parse calls of its own out of `additional_kwargs`.
    message.additional_kwargs = whole.additional_kwargs
    calls = _joined([fragment for piece in pieces for fragment in piece.tool_call_chunks])
    parsed = [arguments(call.args) for call in calls]
    suspect = {call.index for call, args in zip(calls, parsed, strict=True) if isinstance(args, str)}
    for call, args in zip(calls, parsed, strict=True):
        if not call.args.strip() and call.index in suspect:
            args = _MIXED_UP  # Its arguments may have gone to the broken call, and it would run with its defaults.
        if isinstance(args, str):
            message.invalid_tool_calls.append(broken(call.name, call.args, call.id, args))
        else:
            message.tool_calls.append(ToolCall(type="tool_call", name=call.name, args=args, id=call.id))
    return message


def _joined(fragments: list[ToolCallChunk]) -> list[_Call]:
    calls: list[_Call] = []
    for fragment in fragments:
        name = fragment["name"] or ""
        call = _owner(fragment, calls)
        if call is None or (name and call.is_whole):
            # Some servers repeat the name after the arguments. With no arguments of its own, that is no new call.
            is_echo = call is not None and name == call.name
            calls.append(call := _Call(fragment["index"], fragment["id"], may_be_echo=is_echo))
        call.id = call.id or fragment["id"] or call.id
        call.name += name if name != call.name else ""
        call.args += fragment["args"] or ""
    return [call for call in calls if call.args or not call.may_be_echo]


def _owner(fragment: ToolCallChunk, calls: list[_Call]) -> _Call | None:
    """The call that a fragment continues: by its id, else its index, else the newest. None if it begins a call."""
    index, call_id, name = fragment["index"], fragment["id"], fragment["name"]
    here = [call for call in reversed(calls) if index is None or call.index == index]
    if call_id and (same := next((call for call in (here if name else calls[::-1]) if call.id == call_id), None)):
        return next((call for call in here if call.id == call_id), same)
    if here:
        return None if name and call_id and here[0].id else here[0]
    return None if name or call_id or not calls else calls[-1]
