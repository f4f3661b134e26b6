import json
import runpy
from contextlib import closing

import pytest

from configs.services import free_port
from tests.fleet.parts import talker, until
from waypost import AsyncRunner
from waypost.cli import checks, main
from waypost.storage.database import open_database

APP = """
from waypost import Agent
from waypost.testing import ScriptedModel
agent = Agent("talker", model={model})
"""


@pytest.fixture
def app(tmp_path):
    def write(model="ScriptedModel()"):
        (path := tmp_path / f"app_{tmp_path.name[-12:]}.py").write_text(APP.format(model=model))
        return str(path)

    return write


async def findings(app=None, db=None):
    return [(each.state, each.part, each.says) async for each in checks.examine(app, db)]


def said(found, state, part):
    return " ".join(says for *which, says in found if which == [state, part])


async def test_the_embedder_of_an_agent_with_memory_is_tried(app, monkeypatch):
    path = app("ScriptedModel(), memory=True")
    monkeypatch.setenv("WAYPOST_MEMORY__EMBEDDER", "none")
    assert "keywords" in said(await findings(path), "ok", "memory")
    monkeypatch.setenv("WAYPOST_MEMORY__EMBEDDER", ".")
    assert "memory.embedder" in said(await findings(path), "fail", "memory")


def test_a_new_project_is_healthy_and_gets_no_files(tmp_path, capsys):
    with pytest.raises(SystemExit) as ended:
        main(["doctor", "--json"])
    assert not ended.value.code
    assert {each["part"] for each in json.loads(capsys.readouterr().out)} >= {"settings", "database", "redis"}
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
async def test_the_database_of_an_earlier_release_is_named_and_not_upgraded(kind, request):
    address = request.getfixturevalue("postgres_db") if kind == "postgres" else "old.db"
    with closing(open_database(address)) as db:
        await db.write(lambda tx: tx.run("UPDATE waypost_version SET version_num = '0003'"))
        assert "from an earlier Waypost" in said(await findings(db=address), "warn", "database")
        assert db.read_now(lambda tx: tx.one("SELECT version_num FROM waypost_version"))["version_num"] == "0003"


def test_every_fault_is_named_at_once_with_no_password(app, monkeypatch, capsys):
    closed = f"ann:hunter2@127.0.0.1:{free_port()}"
    monkeypatch.setenv("WAYPOST_DB", f"postgresql://{closed}/runs")
    monkeypatch.setenv("WAYPOST_REDIS", f"redis://{closed}")
    monkeypatch.setenv("WAYPOST_MEMORY__CHROMA_URL", f"http://{closed}")
    monkeypatch.setenv("WAYPOST_MCP__FILES__COMMAND", '["no-such-program"]')
    monkeypatch.setenv("WAYPOST_REDIS_URL", "x")
    with pytest.raises(SystemExit) as ended:
        main(["doctor", "--app", app("'openai:gpt-4.1'")])
    assert ended.value.code == 1
    out, err = capsys.readouterr()
    failed = {line.split()[1]: line for line in out.splitlines() if line.startswith("fail")}
    fixes = {
        "models": "OPENAI_API_KEY", "database": "WAYPOST_DB", "redis": "WAYPOST_REDIS",
        "memory": "chroma_url", "mcp": "no-such-program",
    }  # fmt: skip
    assert failed.keys() == fixes.keys()
    assert all(fix in failed[part] for part, fix in fixes.items())
    assert "The nearest is WAYPOST_REDIS." in out
    assert "hunter2" not in out + err


async def test_a_bad_setting_is_the_one_finding(monkeypatch):
    monkeypatch.setenv("WAYPOST_LEASE", "soon")
    [(state, part, says)] = await findings()
    assert (state, part) == ("fail", "settings") and "WAYPOST_LEASE" in says


async def test_it_sees_whether_a_workflow_has_a_worker(app, fleet, postgres_db, redis_url, monkeypatch):
    monkeypatch.setenv("WAYPOST_REDIS", redis_url)
    monkeypatch.setattr(checks, "STALLED_SECONDS", 0)
    await (await fleet.runner(talker())).start("talker", "hello")
    found = await findings(path := app(), postgres_db)
    assert "No worker has talker" in said(found, "warn", "redis")
    assert "talker" in said(found, "warn", "runs")
    assert "PostgreSQL" in said(found, "ok", "database")

    worker = await fleet.worker(talker())
    await until(lambda: worker.runner.queue.workers("talker"))
    assert "Workers for talker: 1" in said(await findings(path, postgres_db), "ok", "redis")


SHOP = """
from waypost import Agent, tool
from waypost.testing import ScriptedModel, call

@tool(approval=True)
def refund(cents: int) -> str:
    return "Refunded."

agent = Agent("support", model=ScriptedModel([call("refund", cents=40), "Done."], by_turn=True), tools=[refund])
"""


@pytest.mark.parametrize(
    ("name", "old", "new", "reason"),
    [
        ("body", "Refunded.", "Paid.", None),
        ("parameter", "cents: int", "cents: int, note: str = ''", "note was added"),
        ("name", "support", "helpdesk", "no such workflow"),
    ],
)
async def test_it_counts_the_waiting_runs_that_new_code_would_refuse(tmp_path, name, old, new, reason):
    (before := tmp_path / "before.py").write_text(SHOP)
    (after := tmp_path / f"shop_with_new_{name}.py").write_text(SHOP.replace(old, new))
    async with AsyncRunner(runpy.run_path(before)["agent"]) as runner:
        ended, *_ = [await runner.run("support", "Refund me.") for _ in range(3)]
        await runner.approve(ended.pending[0].id)

        found = await findings(str(after))
        warning = said(found, "warn", "runs")
        assert not said(found, "fail", "runs")
        if reason:
            assert "support that this code cannot go on with: 2." in warning and reason in warning
        else:
            assert not warning
        assert len(await runner.pending()) == 2
