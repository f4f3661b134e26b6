"""An MCP server on stdio with no SDK: `raw_server.py PAGES`, where PAGES is JSON that maps a cursor to its page.

Under "reply", PAGES may hold the answer to every call.
"""

import json
import sys

pages = json.loads(sys.argv[1])
for line in sys.stdin:
    message = json.loads(line)
    cursor = message.get("params", {}).get("cursor", "first")
    match message["method"]:
        case "initialize":
            about = {"name": "raw", "version": "1"}
            reply = {"result": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": about}}
        case "tools/list" if cursor in pages:
            reply = {"result": pages[cursor]}
        case "tools/call" if "reply" in pages:
            reply = pages["reply"]
        case "tools/call":
            reply = {"result": {"content": [{"type": "text", "text": f"ran {message['params']['name']}"}]}}
        case _:
            reply = {"error": {"code": -32602, "message": "Invalid params"}}
    if "id" in message:
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"]} | reply), flush=True)
