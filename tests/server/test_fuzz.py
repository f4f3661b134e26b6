"""Schemathesis against the OpenAPI description, with real ids mixed in so that it gets past the 404s."""

import asyncio
import sys
from pathlib import Path

from tests.server.support import ADMIN

CONFIG = """
[parameters]
"path.run_id" = "{run.id}"
"path.thread_id" = "{run.thread}"
"path.request_id" = "{run.pending[0].id}"
"path.assistant_id" = "support"
"query.wait" = 0
"""


async def test_schemathesis_finds_no_server_error(server, caplog):
    run = await server.run("admin", "refund")
    Path("schemathesis.toml").write_text(CONFIG.format(run=run))
    fuzzer = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"),
        *(
            "--header",
            f"x-api-key: {ADMIN}",
            "--checks",
            "not_a_server_error",
            "--phases",
            "examples,fuzzing",
        ),
        *("--max-examples", "5", "--seed", "1", "--generation-database", "none", "--no-color"),
        *("--suppress-health-check", "all"),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    said = (await fuzzer.communicate())[0].decode()
    assert fuzzer.returncode == 0, said
    operations = sum(map(len, server.app.openapi()["paths"].values()))
    assert f"Tested: {operations}" in said, said
    # A stream that breaks has sent its 200 already.
    assert "Exception in ASGI application" not in caplog.text
