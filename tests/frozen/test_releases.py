"""The database of each release opens whole, and its runs go on. Its .log is what the world had seen by then."""

import gzip
from collections import Counter
from pathlib import Path

import pytest

from tests.frozen import lasting
from tests.promises.world import EXPECTED, World
from waypost import Runner

CLERKS = ("completed", "waiting", "unknown", "verified")


def thawed(release, folder):
    here, db, world = Path(__file__).parent, folder / "old.db", World(folder)
    db.write_bytes(gzip.decompress((here / f"{release}.db.gz").read_bytes()))
    world.path.write_text((here / f"{release}.log").read_text())
    return db, world


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_a_releases_database_opens_and_its_runs_resume(tmp_path, release):
    db, world = thawed(release, tmp_path)
    with Runner(*map(world.clerk, CLERKS), world.team(), world.workflow(), db=db) as runner:
        runs = {run.workflow: run for run in runner.runs(user="ann")}
        assert Counter(run.status for run in runs.values()) == {"completed": 1, "waiting": 3, "running": 2}
        assert (runs["completed"].messages[0].text, runs["completed"].output) == ("请退款。", "completed done")
        assert runs["waiting"].context == {"shop": "北京"} and len(runner.model_calls(runs["completed"].id)) == 4

        recovered = {run.workflow: run for run in runner.recover()}
        assert (recovered["unknown"].pending[0].kind, recovered["verified"].status) == ("unknown_outcome", "completed")
        for run in runner.runs(user="ann"):
            world.operate(runner, run)
        clerks = [line.replace("clerk", name) for name in CLERKS for line in EXPECTED["clerk"]]
        assert sorted(world.effects) == sorted(clerks + EXPECTED["team"] + EXPECTED["workflow"])
        assert len(world.lines("think")) == len(set(world.lines("think")))

        assert {item.text for item in runner.memory.list("ann")} == {"Lives in Rome", "我对花生过敏"}
        assert "Lives in Oslo" in [item.text for item in runner.memory.history("ann", key="home")]
        assert runner.memory.search("ann", "花生")[0].pinned


def test_timers_signals_votes_maps_and_schedules_of_a_release_go_on(tmp_path):
    db, world = thawed("0.2.0", tmp_path)
    with Runner(*lasting.workflows(world), db=db) as runner:
        runs = {run.workflow: run for run in runner.runs(user=lasting.USER)}
        assert world.lines("book", "pay", "tick") == ["book before", "book held"]
        assert runs["spread"].progress == {"completed": 1, "waiting": 1}

        (half_voted,) = runs["vote"].pending
        assert [vote.by for vote in half_voted.votes] == ["maria"]
        runner.approve(half_voted.id, by="li", groups=["finance"])
        runner.approve(runs["spread"].pending[0].id, by="li")
        runner.send("late", "晚", user=lasting.USER)
        runner.recover()
        ended = {run.workflow: runner.wait(run.id) for run in runner.runs(user=lasting.USER)}

    assert ended.pop("listen").error == "早 and 晚" and {run.status for run in ended.values()} == {"completed"}
    assert ended["spread"].output["held"] == ["item done"] * 2 and len(world.lines("order")) == 2
    effects = ["book after", "book before", "book held", "pay 1", "tick", "unbook held"]
    assert sorted(world.lines("book", "unbook", "pay", "tick")) == effects
