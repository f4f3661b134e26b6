"""`waypost serve` and `waypost token`, as an operator uses them."""

import asyncio
import json
import re
import signal
import socket
from pathlib import Path

import httpx
import pytest
from langgraph_sdk import get_client

from configs.services import free_port
from tests.server import shop
from tests.server.shop import effects
from tests.server.support import ADMIN, process, until
from waypost import AsyncRunner, InvalidInput
from waypost.cli import main
from waypost.server.process import serve


@pytest.mark.filterwarnings("ignore:Request failed, attempting reconnect")
async def test_runs_and_their_clients_outlive_a_stop_and_a_kill(tmp_path):
    async def is_held(count):
        runs = (await http.get("/api/runs", params={"status": "running"})).json()
        return sum(run["usage"]["model_calls"] > 0 for run in runs) == count

    async def last_of_stream():
        return [part async for part in client.runs.stream(None, "support", input="hold go", on_disconnect="cancel")][
            -1
        ].data

    port = free_port()
    with process(tmp_path, port=port, token=None, WAYPOST_SERVER__GRACE="0.1") as first:
        assert first.url.startswith("http://127.0.0.1:")
        token = re.search(r"Admin token: (\S+)", first.said)[1]
        client = get_client(url=first.url, api_key=token)
        http = httpx.AsyncClient(base_url=first.url, headers={"x-api-key": token}, timeout=30)
        streaming = asyncio.create_task(last_of_stream())
        waiting = asyncio.create_task(client.runs.wait(None, "support", input="hold go"))
        await until(lambda: is_held(2))
        # Neither may a node that blocks its thread keep the server from stopping.
        await client.runs.wait("t", "transfer", input="pay", if_not_exists="create")
        blocked = await client.runs.create("t", "transfer", command={"resume": "slowly"})
        await until(effects)
        await client.runs.cancel("t", blocked["run_id"])
        Path("effects.log").unlink()
        # This holds the loop until a server is back, or a slow machine would use up the clients' retries.
        first.send_signal(signal.SIGTERM)
        assert first.wait(30) == 0
    log = (tmp_path / "server.log").read_text()
    assert "Traceback" not in log
    assert '"level":"error"' not in log
    assert "graceful shutdown exceeded" not in log
    assert token not in log
    assert sum('"event":"queued"' in line and "support" in line for line in log.splitlines()) == 2

    with process(tmp_path, port=port, token=token) as second:
        assert token not in second.said
        await until(lambda: is_held(2))
        paid = (await http.post("/api/runs", json={"workflow": "support", "input": "mail hello"})).json()["id"]
        (request,) = (await http.get(f"/api/runs/{paid}", params={"wait": 30})).json()["pending"]

    with process(tmp_path, port=port, token=token):
        Path("go").touch()
        for result in await asyncio.gather(streaming, waiting):
            assert result["messages"][-1]["content"] == "Done: There."
        await http.post(f"/api/requests/{request['id']}/approve")
        done = (await http.get(f"/api/runs/{paid}", params={"wait": 30})).json()
        assert (done["status"], done["usage"]["model_calls"], effects()) == ("completed", 2, ["mail hello"])
        await http.aclose()


async def test_a_taken_port_and_an_unusable_token_are_explained(db):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for host, port, token, said in [
            ("127.0.0.1", taken.getsockname()[1], ADMIN, "Cannot listen"),
            ("0.0.0.0", 0, "secret", "too short"),
            ("127.0.0.1", 0, "密码", "ASCII"),
        ]:
            async with AsyncRunner(shop.support, db=db) as runner:
                with pytest.raises(InvalidInput, match=said):
                    await serve(runner, host, port, token, True, print)


def test_tokens_are_made_listed_and_revoked(db, capsys, monkeypatch):
    monkeypatch.setattr("waypost.telemetry.logs.configure_logging", lambda *_: None)

    def run(*args):
        with pytest.raises(SystemExit) as ending:
            main(["token", *args, "--db", db])
        return ending.value.code, capsys.readouterr().out

    _, secret = run("create", "玛丽亚", "--role", "approver", "--run-role", "finance", "--days", "30")
    assert re.fullmatch(r"wp_[\w-]{43}\n", secret)
    (token,) = json.loads(run("list", "--json")[1])
    assert (token["name"], token["role"], token["roles"]) == ("玛丽亚", "approver", ["finance"])
    assert token["id"] in (listing := run("list")[1])
    assert secret.strip() not in listing
    assert [run("revoke", token["id"])[0] for _ in range(2)] == [0, 2]
    assert run("create", "ann", "--context", "[1]")[0] == 2
