"""A loopback stand-in for LangSmith and for an OTLP collector. It keeps all that it is sent.

with Receiver() as receiver, receiver.tracing():
    ...
    flush()
    assert receiver.tree() == ...
"""

import json
import os
import threading
from contextlib import contextmanager
from email.parser import BytesParser
from email.policy import HTTP
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch
from urllib.parse import parse_qs, urlsplit

import langsmith
from langsmith import utils

API_KEY = "lsv2_pt_loopback0123456789"
PROJECT = "shop"
TENANT_ID = "11111111-1111-4111-8111-111111111111"
PROJECT_ID = "22222222-2222-4222-8222-222222222222"


class Receiver:
    """`mode` is "up", "error" (it answers 500), "hang" (it never answers) or "down" (it hangs up at once)."""

    def __init__(self, mode="up"):
        self.mode = mode
        self.requests = []
        """Each as (method, path, body)."""
        self._spans = {}
        self._lock = threading.Lock()
        self._closing = threading.Event()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def answer(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                receiver.requests.append((self.command, self.path, body))
                if receiver.mode == "hang":
                    receiver._closing.wait()
                if receiver.mode in ("hang", "down"):
                    return
                is_up = receiver.mode == "up"
                reply = json.dumps(receiver._take(self.path, self.headers, body) if is_up else {}).encode()
                self.send_response(200 if is_up else 500)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(reply)))
                self.end_headers()
                self.wfile.write(reply)

            do_GET = do_POST = do_PATCH = answer

            def log_message(self, *args):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *error):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()

    def recover(self):
        self.mode = "up"
        self._closing.set()

    @property
    def variables(self):
        """The environment that switches tracing on, towards this receiver."""
        return {
            "LANGSMITH_ENDPOINT": self.url,
            "LANGSMITH_API_KEY": API_KEY,
            "LANGSMITH_PROJECT": PROJECT,
            "LANGSMITH_TRACING": "true",
        }

    @contextmanager
    def tracing(self, **more):
        """Switch tracing on in this process and its children. LangSmith remembers variables, and a client."""
        try:
            with patch.dict(os.environ, self.variables | more):
                _forget()
                yield self
        finally:
            _forget()

    @property
    def sent(self):
        """Every path and body, as text."""
        return "\n".join(f"{path}\n{body.decode(errors='replace')}" for _, path, body in self.requests)

    @property
    def spans(self):
        """Each span with its updates applied, parents first."""
        with self._lock:
            return sorted(self._spans.values(), key=lambda span: span["dotted_order"])

    @property
    def roots(self):
        return [span for span in self.spans if not span.get("parent_run_id")]

    def named(self, name):
        return [span for span in self.spans if span["name"] == name]

    def path(self, span):
        """The names from the root down, as "support/execute/refund"."""
        parent = span.get("parent_run_id")
        return f"{self.path(self._spans[parent])}/{span['name']}" if parent else span["name"]

    def tree(self):
        return [self.path(span) for span in self.spans]

    def posted(self, path):
        """The bodies that were posted to a path."""
        return [body for method, to, body in self.requests if (method, to) == ("POST", path)]

    def _take(self, path, headers, body):
        address = urlsplit(path)
        if address.path == "/sessions":
            name = parse_qs(address.query).get("name", [PROJECT])[0]
            return [{"id": PROJECT_ID, "tenant_id": TENANT_ID, "name": name, "reference_dataset_id": None}]
        if address.path == "/runs/multipart":
            head = f"Content-Type: {headers['Content-Type']}\r\n\r\n".encode()
            with self._lock:
                for part in BytesParser(policy=HTTP).parsebytes(head + body).iter_parts():
                    verb, span_id, *field = part.get_param("name", header="content-disposition").split(".")
                    if verb in ("post", "patch"):
                        value = json.loads(part.get_payload(decode=True))
                        self._spans.setdefault(span_id, {}).update({field[0]: value} if field else value)
        return {}


def _forget():
    utils.get_env_var.cache_clear()
    utils.get_tracer_project.cache_clear()
    langsmith.configure(client=None)
