"""Signals, later starts, schedules, undo, items and versions on the command line."""

import time
from pathlib import Path

import pytest
from langgraph.func import entrypoint

from tests.cli.support import effects
from waypost import Runner, Workflow

APP = """
import os
from langgraph.func import entrypoint
from langgraph.types import interrupt
from waypost import Workflow, receive, tool

def log(line):
    with open("effects.txt", "a", encoding="utf-8") as file:
        file.write(line + "\\n")

@tool(undo=lambda args, result: log("unpay"))
def pay(to: str) -> None:
    log("pay")

@tool
def mail(to: str) -> None:
    log("mail")

def listening(version):
    return Workflow("listen", entrypoint()(lambda _: receive("回复", timeout=3600)), version=version.strip("_") or None)

item = Workflow("item", entrypoint()(lambda n: n * 2 if n < 3 else interrupt("And?")))
workflows = [
    *map(listening, os.environ["VERSIONS"]),
    Workflow("order", entrypoint()(lambda _: [mail("li"), pay("li")])),
    Workflow("batch", entrypoint()(lambda _: [run.output for run in item.map([1, 2, 3])])),
]
"""


@pytest.fixture
def deploy(monkeypatch):
    def with_versions(versions):
        monkeypatch.setenv("VERSIONS", versions)
        Path(name := f"app_{versions}.py").write_text(APP, encoding="utf-8")
        monkeypatch.setenv("WAYPOST_APP", name)

    with_versions("1")
    return with_versions


@pytest.mark.parametrize(("said", "sent"), [('{"ok": true}', {"ok": True}), ("0042", "0042"), ("False", False)])
def test_a_sleeping_run_says_when_it_wakes_and_takes_a_signal(waypost, deploy, said, sent):
    result = waypost("run", "listen", "{}", "--user", "li")
    assert result.code == 4 and "is sleeping until 20" in result.err and "[wakes 20" in waypost("runs").out
    assert waypost("send", "回复", said, "--user", "li").code == 0
    (run,) = waypost("recover", "--json").json
    assert waypost("show", run["id"], "--output", "--json").json == sent


def test_a_signal_for_the_wrong_user_names_the_one_whose_run_waits(waypost, deploy):
    waypost("run", "listen", "{}", "--user", "li")
    said = waypost("send", "回复", "yes").err
    assert "No such run waits" in said and "with --user li" in said and "recover" not in said
    said = waypost("send", "回复?", "yes", "--user", "li").err
    assert "No such run waits" in said and "--user" not in said
    assert "waypost recover" in waypost("send", "回复", "yes", "--user", "li").err


def test_the_doctor_names_a_version_that_unfinished_runs_need_and_passes_their_items(waypost, deploy):
    def warnings():
        return [each["says"] for each in waypost("doctor", "--json").json if each["part"] == "runs"]

    assert [waypost("run", name, "{}").code for name in ("listen", "batch")] == [4, 3]
    deploy("12")
    assert warnings() == []
    deploy("2")
    (said,) = warnings()
    assert "only with version 1 of listen" in said


def test_bad_times_signals_and_schedules_change_nothing(waypost, deploy):
    later = waypost("run", "order", "{}", "--at", "2h", "--json").json
    assert later["status"] == "sleeping" and later["wakes_at"] > later["created_at"] and effects() == []
    here = f"2030-01-31T09:00:00{time.strftime('%z', time.localtime(1896080400))[:3]}:"
    waypost("run", "order", "{}", "--at", "2030-01-31 09:00").refused("no time zone", here)
    waypost("run", "order", "{}", "--at=-5m").refused("cannot read")
    waypost("send", "t", '{"a": ').refused("not valid JSON")
    waypost("send", "t").refused("no value")
    waypost("send", "t", "-", stdin=b"x" * 1_000_001).refused("1,000,000")
    waypost("schedule", "n", "61 * * * *", "--workflow", "order").refused("cron line")
    waypost("schedule", "n", "@daily", "--workflow", "order", "--timezone", "Peking").refused("no time zone")
    waypost("unschedule", "n").refused("no schedule")
    assert len(waypost("runs", "--json").json) == 1 and waypost("schedules", "--json").json == []


def test_a_schedule_is_stored_listed_in_its_own_zone_and_deleted(waypost, deploy):
    made = waypost("schedule", "夜间", "30 2 * * *", '{"a": 1}', "--workflow", "order", "--timezone", "Asia/Shanghai")
    assert "02:30 Asia/Shanghai" in made.out and " 02:30 " in waypost("schedules").out
    assert [(each["name"], each["input"]) for each in waypost("schedules", "--json").json] == [("夜间", {"a": 1})]
    assert waypost("unschedule", "夜间").code == 0 and waypost("schedules", "--json").json == []


def test_undo_lists_first_what_it_can_and_cannot_reverse(waypost, deploy):
    run = waypost("run", "order", "{}", "--json").json["id"]
    listed = waypost("undo", run, "--dry-run").out.splitlines()[1:]
    assert listed == ['will be undone  pay(to="li")', 'needs a person  mail(to="li") It has no undo.']
    assert effects() == ["mail", "pay"]
    undo = waypost("undo", run, "--json")
    assert undo.code == 3 and listed[0] in undo.err and effects() == ["mail", "pay", "unpay"]
    assert waypost("approve", undo.json["pending"][0]["id"]).json["left"] == [{"tool": "mail", "args": {"to": "li"}}]


def test_a_second_undo_says_so_and_prints_no_call_as_if_it_were_new(waypost, deploy):
    run = waypost("run", "order", "{}", "--json").json["id"]
    assert "undo_pay" in waypost("undo", run).err
    again = waypost("undo", run).err
    assert "has an undo already" in again and "undo_pay" not in again and effects().count("unpay") == 1


def test_an_item_is_decided_aloud_and_replayed_with_its_parents_code_but_not_undone_or_forked(waypost, deploy):
    (request,) = waypost("run", "batch", "{}", "--json").json["pending"]
    assert "by maria" in waypost("answer", request["id"], "6", "--by", "maria").err
    item = request["run_id"]
    assert waypost("replay", item, "--allow-nodes").code == 0
    waypost("undo", item, "--dry-run").refused("cannot be undone by itself")
    waypost("fork", item, "--allow-nodes").refused("Fork that one")


def test_a_rejection_that_needs_no_code_does_not_say_that_the_code_is_missing(waypost, deploy):
    (request,) = waypost("run", "batch", "{}", "--json").json["pending"]
    said = waypost("reject", request["id"], "--no-wait").err
    assert "is queued" in said and "not loaded" not in said


def test_the_doctor_sees_a_changed_tool_that_a_node_calls(waypost, deploy, monkeypatch):
    gated = APP.replace("@tool\ndef mail(to: str)", "@tool(approval=True)\ndef mail(to: str)")
    for name, code in (("old", gated), ("new", gated.replace("mail(to: str)", "mail(to: str, copy: str = '')"))):
        Path(f"{name}_mailer.py").write_text(code, encoding="utf-8")
    assert waypost("run", "order", "{}", "--app", "old_mailer.py").code == 3
    for app, is_warned in (("old_mailer.py", False), ("new_mailer.py", True)):
        found = waypost("doctor", "--json", "--app", app).json
        assert any("copy was added" in each["says"] for each in found) == is_warned


def test_items_are_counted_on_their_root_and_listed_when_asked_for(waypost, deploy):
    (request,) = waypost("run", "batch", "{}", "--json").json["pending"]
    assert waypost("answer", request["id"], "6").json == [2, 4, 6]
    (run,) = waypost("runs", "--json").json
    assert "3 of 3 items ended" in waypost("runs").out and "--root" in waypost("show", run["id"]).out
    assert len(waypost("runs", "--root", run["id"], "--json").json) == 3


@pytest.fixture
def roles(waypost):
    return lambda: [(each["version"], each["role"]) for each in waypost("versions", "listen", "--json").json]


def test_versions_says_when_the_code_from_before_the_first_version_can_be_removed(waypost, deploy, roles):
    deploy("_")
    run = waypost("run", "listen", "{}", "--json").json["id"]
    assert roles() == [(None, None)]
    deploy("_2")
    assert roles() == [(None, "needed"), ("2", "live")]
    assert "tied to no version" not in " ".join(waypost("doctor").out.split())
    deploy("2")
    assert roles() == [(None, "its runs go on with 2"), ("2", "live")]
    assert "so go on with version 2: 1." in " ".join(waypost("doctor").out.split())
    deploy("_2")
    waypost("cancel", run)
    waypost("schedule", "daily", "@daily", "--workflow", "listen")
    assert roles() == [(None, "can be removed"), ("2", "live")]


def test_a_version_that_a_schedule_names_is_needed(deploy, roles):
    with Runner(Workflow("listen", entrypoint()(lambda _: None), version="1")) as runner:
        runner.schedule("daily", "listen", "@daily", version="1")
    deploy("12")
    assert roles() == [("1", "needed"), ("2", "live")]
    deploy("2")
    assert roles() == [("1", "needed, and missing from your code"), ("2", "live")]


def test_versions_says_when_an_old_one_can_be_removed(waypost, deploy, roles):
    run = waypost("run", "listen", "{}", "--json").json["id"]
    deploy("2")
    assert roles() == [("1", "needed, and missing from your code"), ("2", "live")]
    waypost("send", "回复", "好")
    assert "listen, version 1, is not loaded here" in waypost("resume", run).err
    deploy("12")
    assert roles() == [("1", "needed"), ("2", "live")]
    assert waypost("resume", run).out == "好\n"
    assert roles() == [("1", "can be removed"), ("2", "live")] and "can be removed" in waypost("versions").out
