from pathlib import Path

import pytest

VERSIONS = """live = "v1"
canary = { version = "v2", share = 0.1 }
[versions.v1]
[versions.v2]
instructions = "Be brief."
[versions.v3]
"""
REMEMBERING = """
from langchain_core.embeddings import DeterministicFakeEmbedding
from waypost import Agent
from waypost.testing import ScriptedModel

embeddings = DeterministicFakeEmbedding(size=8)
agent = Agent("helper", model=ScriptedModel(lambda prompt: "Hello."))
"""


def test_versions_are_compared_and_rolled_back(desk, monkeypatch):
    desk("graph", "support")
    Path("versions.toml").write_text(VERSIONS)
    Path("shop.py").write_text("import desk\nagent = desk.support.replace(versions='versions.toml')")
    monkeypatch.setenv("WAYPOST_APP", "shop.py")
    for version, said, score in [("v1", "hi", "1"), ("v2", "hi", "0"), ("v2", '["fail"]', "-1")]:
        run = desk("run", said, "--version", version, "--json").json["id"]
        assert desk("feedback", run, score).code == 0
    rows = desk("versions", "support", "--json").json
    assert [(r["version"], r["role"], r["runs"], r["completion"], r["feedback"]) for r in rows] == [
        ("v1", "live", 1, 1, 1),
        ("v2", "canary, 10%", 2, 0.5, -0.5),
        ("v3", None, 0, None, None),
    ]
    table = desk("versions").out
    assert "50%" in table and "$" not in table, "A model with no known price is not shown as free."
    assert "canary v2 is stopped" in desk("versions", "rollback", "support").out
    assert "share = 0 " in Path("versions.toml").read_text()
    desk("versions", "rollback", "support").refused("none to go back to")


def test_prune_deletes_only_what_is_old_enough(desk):
    desk("run", "support", "hello")
    desk("prune", "--older-than", "30").refused("30d")
    assert desk("prune", "--older-than", "30d").out == "Deleted 0 runs.\n"
    assert desk("prune", "--older-than", "0s").out == "Deleted 1 run.\n"


@pytest.fixture
def remembering(waypost, monkeypatch):
    Path("helper.py").write_text(REMEMBERING)
    monkeypatch.setenv("WAYPOST_APP", "helper.py")
    return waypost


def test_memories_are_added_found_exported_and_erased(remembering):
    def texts(*args):
        return [item["text"] for item in remembering("memory", *args, "--json").json]

    allergy = remembering("memory", "add", "ann", "我对花生过敏").out.strip()
    remembering("memory", "add", "ann", "Lives in Oslo", "--key", "home")
    remembering("memory", "add", "ann", "Lives in Rome", "--key", "home")
    remembering("memory", "add", "bo", "Likes tea")
    assert remembering("memory", "rebuild").out == "Embedded 3 memories.\n"
    assert texts("search", "ann", "花生")[0] == "我对花生过敏"
    assert texts("history", "ann", "--key", "home") == ["Lives in Oslo", "Lives in Rome"]
    assert len(texts("export", "ann")) == 3
    assert "Lives in Rome" in remembering("memory", "list", "ann").out
    remembering("memory", "delete", "bo", allergy).refused("no memory")
    assert "Missing argument" in remembering("memory", "add", "ann").err
    remembering("memory", "delete", "ann", allergy)
    assert texts("list", "ann") == ["Lives in Rome"]
    assert remembering("memory", "prune", "--older-than", "1d").out == "Deleted 0 memories.\n"
    remembering("memory", "forget", "ann")
    assert (texts("export", "ann"), texts("list", "bo")) == ([], ["Likes tea"])


def test_erasing_a_user_leaves_the_others(remembering):
    for user in ("ann", "anna"):
        remembering("run", "hello", "--user", user, "--db", "x.db")
        remembering("--db", "x.db", "memory", "add", user, "Likes tea")
    assert remembering("erase-user", "ann", "--db", "x.db", "--json").json == {"erased": 1}
    assert [run["user"] for run in remembering("runs", "--db", "x.db", "--json").json] == ["anna"]
    kept = [len(remembering("memory", "--db", "x.db", "list", u, "--json").json) for u in ("ann", "anna")]
    assert kept == [0, 1]
