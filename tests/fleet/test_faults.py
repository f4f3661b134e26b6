from types import SimpleNamespace

import pytest

from benchmarks import fleet
from configs import services


@pytest.mark.skipif(not services.program("initdb") or not services.program("redis-server"), reason="needs servers")
async def test_the_promises_hold_through_every_kind_of_fault():
    for _ in range(3):  # On a busy machine, the kill and the freeze can both come after their runs have ended.
        report = await fleet.faults(runs=60, seed=1, lease=2)
        assert report.violations == []
        if report.takeovers:
            break
    assert report.faults.keys() == set(fleet.FAULTS)
    assert report.takeovers and report.effects["refund"] > 20


IN_DOUBT = [SimpleNamespace(kind="unknown_outcome", tool="mail")]


@pytest.mark.parametrize(
    ("log", "status", "pending", "verdict"),
    [
        ("mail 1, mail 1, reject 1", "completed", [], "2 times"),
        ("mail 1, reject 1, refund 1", "completed", [], "unapproved"),
        ("mail 1, refund 1, approve 1", "completed", [], "unapproved"),
        ("mail 1, approve 1", "completed", [], "without its effects"),
        ("mail 1", "waiting", IN_DOUBT, "never died"),
        ("mail 1", "waiting", [], "is waiting"),
        ("mail 1", "failed", [], "is failed"),
    ],
)
def test_the_judge_catches_each_broken_promise(log, status, pending, verdict):
    report, run = fleet.Report(1), SimpleNamespace(id="r", status=status, pending=pending, error=None)
    fleet.judge(log.split(", "), {"1": run}, set(), report)
    assert [verdict in each for each in report.violations] == [True]
