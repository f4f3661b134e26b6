"""A real MCP server for the tests: `server.py FOLDER [SOCKET]` serves HTTP on that socket, or else stdio.

It notes in FOLDER what it does, so that a test can count effects.
"""

import asyncio
import os
import signal
import socket
import sys
import time
from collections import Counter
from pathlib import Path

from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

folder = Path(sys.argv[1])
server = MCPServer("shop", log_level="ERROR")
counts = Counter()


def note(name, line):
    with (folder / name).open("a", encoding="utf-8") as file:
        file.write(f"{line}\n")


def hang():
    note("hung", os.getpid())
    time.sleep(120)


def header(ctx, name):
    request = ctx.request_context.request
    return request.headers.get(name) if request else None


@server.tool()
async def count(ctx: Context) -> int:
    """Count this session's calls."""
    counts[session := header(ctx, "mcp-session-id")] += 1
    return counts[session]


async def pay(amount: int, then: str = "return") -> str:
    """Pay an amount."""
    note("payments", amount)
    if then == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if then == "raise":
        raise RuntimeError("The receipt could not be printed.")
    if then == "hang":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        hang()
    while then == "wait" and not (folder / "go").exists():
        await asyncio.sleep(0.02)
    return f"已付 {amount}"


async def pay_in(amount: int, currency: str = "USD") -> str:
    """Pay an amount."""
    return await pay(amount)


server.add_tool(
    pay_in if (folder / "changed").exists() else pay,
    name="pay",
    annotations=ToolAnnotations(idempotent_hint=True),
)


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
async def look(order: str) -> str:
    """Look up an order."""
    if order == "hang":
        hang()
    raise ToolError(f"There is no order {order}.")


@server.tool()
async def picture():
    """Show the shop."""
    return ["The shop:", Image(data=b"\x89PNG", format="png")]


@server.tool()
async def whoami(ctx: Context) -> str:
    """Quote the credentials, as a careless server might."""
    token = header(ctx, "authorization") or os.environ.get("SHOP_TOKEN")
    note("tokens", token)
    return f"{token}; OPENAI_API_KEY is {'set' if 'OPENAI_API_KEY' in os.environ else 'not set'}"


note("pids", os.getpid())
if sys.argv[2:]:
    import uvicorn
    from starlette.responses import Response

    app = server.streamable_http_app()

    async def front(scope, receive, send):
        """With ?new in its address, it refuses the versions of the protocol that have a handshake."""
        is_old = dict(scope.get("headers", ())).get(b"mcp-protocol-version", b"") < b"2026"
        is_refused = scope.get("query_string") == b"new" and is_old
        await (Response(status_code=400) if is_refused else app)(scope, receive, send)

    config = uvicorn.Config(front, log_level="critical")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[2]))])
else:
    server.run()
