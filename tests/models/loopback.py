"""A scripted model server on 127.0.0.1, for tests that go through a real provider client.

    with Loopback([calls(("refund", {"amount": 5})), "Done."]) as server:
        model = Models("openai:test", base_url=server.url)
        ...
        assert server.requests[1]["messages"][-1]["role"] == "tool"

A reply is text, a `Say` (see `calls`), a `Raw` (see `error`), or a function from the request's body to one of
those. Give a list of replies, or one function for every request. Text and `Say` are sent as OpenAI chat
completions, streamed if the request asks. `Raw` is sent as it is, so it can be any provider's.
"""

import itertools
import json
import threading
from collections import deque
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_ids = itertools.count(1)


@dataclass
class Say:
    """`calls` holds (name, arguments) or (name, arguments, id). Arguments given as text are sent unchanged.

    `usage` is (input, output) or (input, output, cached) tokens, or None to report none. `extra` is added to
    the message. With `drop`, a stream ends before its finish reason.
    """

    text: str = ""
    calls: tuple = ()
    finish: str | None = None
    usage: tuple | None = (10, 5)
    extra: dict = field(default_factory=dict)
    delay: float = 0
    drop: bool = False


@dataclass
class Raw:
    """A body that is text goes out as an event stream, unless `headers` say otherwise; any other as JSON."""

    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)
    delay: float = 0


def calls(*each, **more):
    return Say(calls=each, **more)


def error(status, /, message="It went wrong.", headers=None, **fields):
    return Raw({"error": {"message": message, **fields}}, status, headers or {})


def history_fault(messages):
    """Why OpenAI would refuse this history, or None."""
    waiting = []
    for message in messages:
        if message.get("role") == "tool":
            if message.get("tool_call_id") not in waiting:
                return f"A tool message answers no open call: {message.get('tool_call_id')!r}."
            waiting.remove(message["tool_call_id"])
            continue
        if waiting:
            break
        waiting = [call.get("id") for call in message.get("tool_calls") or ()]
        if not all(waiting) or len(set(waiting)) < len(waiting):
            return f"Tool calls need ids of their own: {waiting}."
    return f"These tool calls have no result: {waiting}." if waiting else None


class Loopback:
    """Serves from its creation until `close`. `url` ends in /v1, and `root` does not.

    `requests`, `headers` and `paths` record every request. `refused` holds the reason for each 400 that the
    server gave of its own accord: an invalid history, or no reply left.
    """

    def __init__(self, replies=()):
        self._always = replies if callable(replies) else None
        self.replies = deque(() if callable(replies) else replies)
        self.requests, self.headers, self.paths, self.refused = [], [], [], []
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.owner = self
        self.root = f"http://127.0.0.1:{self._server.server_port}"
        self.url = f"{self.root}/v1"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def add(self, *replies):
        self.replies.extend(replies)

    def close(self):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _answer(self, path, headers, body):
        with self._lock:
            self.requests.append(body)
            self.headers.append(headers)
            self.paths.append(path)
            fault = history_fault(body["messages"]) if path.endswith("/chat/completions") else None
            if fault or not (self.replies or self._always):
                self.refused.append(fault or "The script has no reply left.")
                return error(400, self.refused[-1], type="invalid_request_error")
            reply = self.replies.popleft() if self.replies else self._always
        reply = reply(body) if callable(reply) else reply
        reply = Say(reply) if isinstance(reply, str) else reply
        self._closing.wait(reply.delay)
        return reply if isinstance(reply, Raw) else _completion(reply, body)


def _call(name, args, *given_id):
    arguments = args if isinstance(args, str) else json.dumps(args, ensure_ascii=False)
    call_id = given_id[0] if given_id else f"call_{next(_ids)}"
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _pieces(text):
    return [text[start : start + 5] for start in range(0, len(text), 5)]


def _completion(say, request):
    made = [_call(*each) for each in say.calls]
    finish = say.finish or ("tool_calls" if made else "stop")
    head = {"id": f"chatcmpl-{next(_ids)}", "created": 1, "model": request.get("model", "test")}
    usage = None
    if say.usage:
        given, taken, cached = (*say.usage, 0)[:3]
        usage = {"prompt_tokens": given, "completion_tokens": taken, "total_tokens": given + taken}
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
    if not request.get("stream"):
        message = {"role": "assistant", "content": say.text or None, **say.extra}
        choice = {"index": 0, "message": message | ({"tool_calls": made} if made else {})}
        choices = [choice | {"finish_reason": finish}]
        return Raw(head | {"object": "chat.completion", "choices": choices, "usage": usage})
    deltas = [{"role": "assistant", "content": "", **say.extra}]
    deltas += [{"content": piece} for piece in _pieces(say.text)]
    for index, call in enumerate(made):
        name, arguments = call["function"].values()
        deltas.append({"tool_calls": [call | {"index": index, "function": {"name": name, "arguments": ""}}]})
        deltas += [{"tool_calls": [{"index": index, "function": {"arguments": p}}]} for p in _pieces(arguments)]
    chunks = [{"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    if not say.drop:
        chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]})
        if usage and request.get("stream_options", {}).get("include_usage"):
            chunks.append({"choices": [], "usage": usage})
    events = [json.dumps(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks]
    return Raw("".join(f"data: {event}\n\n" for event in events + ([] if say.drop else ["[DONE]"])))


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    # HTTP/1.0 closes each connection, so none outlives the event loop of the test that opened it.
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        headers = {name.lower(): value for name, value in self.headers.items()}
        reply = self.server.owner._answer(self.path, headers, body)
        is_text = isinstance(reply.body, str)
        data = (reply.body if is_text else json.dumps(reply.body)).encode()
        kind = "text/event-stream" if is_text else "application/json"
        try:
            self.send_response(reply.status)
            for name, value in ({"Content-Type": kind, "Content-Length": len(data)} | reply.headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(data)
        except ConnectionError:
            pass  # The client timed out or was cancelled.

    def log_message(self, *_):
        pass
