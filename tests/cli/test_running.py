import io
import json
import shlex
from pathlib import Path

import pytest

from tests.cli.support import CHATS, DESK, REFUND, effects, script
from waypost.cli.output import Screen
from waypost.cli.progress import Progress
from waypost.records import Event, moment


def test_the_answer_alone_goes_to_standard_output(desk):
    result = desk("run", "support", script(["look", {}], "All is well."))
    assert (result.code, result.out) == (0, "All is well.\n")
    assert "call  look()" in result.err and "noise from a tool" in result.err
    assert "completed: 2 model calls, 1 tool call" in result.err


def test_tools_get_the_user_roles_context_and_the_apps_deps(desk):
    options = ["--user", "安娜", "--role", "a", "--role", "b", "--context", '{"plan": "pro"}', "--json"]
    run = desk("run", "support", script(["look", {}]), *options).json
    seen = json.loads(run["output"].removeprefix("Last: "))
    assert seen == {
        "echo": "",
        "user": "安娜",
        "roles": ["a", "b"],
        "context": {"plan": "pro"},
        "deps": {"shop": "corner"},
    }


def test_a_key_gives_the_same_run_and_a_thread_waits_for_its_last_run(desk, waiting):
    first = waiting("support", script(REFUND), "--key", "k", "--thread", "t")
    assert waiting("support", script(REFUND), "--key", "k", "--thread", "t") == first
    desk("run", "support", "hello", "--thread", "t").refused(first[1])


def test_a_typed_answer_is_printed_as_json(desk):
    assert desk("run", "typed", script(["final_answer", {"title": "坏了"}])).json == {"title": "坏了"}


def test_a_chat_graph_prints_its_last_reply_and_its_state_only_as_json(waypost):
    first = waypost("run", "chat", "hi", "--thread", "t", "--app", CHATS, "--json").json
    assert [message["content"] for message in first["output"]["messages"]] == ["hi", "You said: hi"]
    assert waypost("run", "chat", "bye", "--thread", "t", "--app", CHATS).out == "You said: bye\n"
    assert waypost("show", first["id"], "--output").out == "You said: hi\n"
    assert waypost("show", first["id"], "--output", "--json").json == first["output"]


def test_a_chat_graph_prints_its_structured_response(waypost):
    assert waypost("run", "typed", "It broke.", "--app", CHATS).json == {"title": "Broken"}


def test_a_chat_graph_that_gave_no_reply_prints_its_state(waypost):
    assert waypost("run", "silent", "hi", "--app", CHATS).json["messages"][0]["content"] == "hi"


@pytest.mark.parametrize("data", ["你好\nthere\n".encode(), "\ufeff你好\r\nthere\r\n".encode()])
def test_input_comes_from_a_file_or_standard_input(desk, data):
    Path("in.txt").write_bytes(data)
    assert desk("run", "support", "-f", "in.txt").out == "You said: 你好\nthere\n"
    assert desk("run", "support", "-", stdin=data).out == "You said: 你好\nthere\n"


def test_json_is_a_state_to_a_workflow_and_text_to_an_agent(desk, waiting):
    _, request = waiting("flow", '{"order": 7}')
    assert desk("answer", request, "false").json == {"order": 7, "reply": False}
    assert desk("run", "support", '{"order": 7}').out == 'You said: {"order": 7}\n'
    messages = '[{"role": "user", "content": "hi"}]'
    assert desk("run", "support", messages, "--as", "json").out == "You said: hi\n"


def test_the_command_that_a_waiting_run_suggests_works_as_printed(waypost):
    result = waypost("--db", "my runs.db", "run", "support", script(REFUND), "--app", DESK)
    assert (result.code, result.out, effects()) == (3, "", [])
    suggested = next(line for line in result.err.splitlines() if "waypost approve" in line)
    assert waypost(*shlex.split(suggested)[1:]).code == 0
    assert effects() == ["refund 1042 100"]


def test_a_failed_run_exits_with_1_and_can_be_resumed(desk):
    failed = desk("run", "support", script("fail"), "--json")
    assert failed.code == 1 and f"waypost resume {failed.json['id']}" in failed.err
    Path("mended").touch()
    assert desk("resume", failed.json["id"]).code == 0


def test_runs_that_were_only_stored_are_driven_by_recover(desk):
    stored = desk("run", "support", "hello", "--no-wait", "--json")
    assert (stored.code, stored.json["status"]) == (0, "queued")
    desk("run", "support", script(REFUND), "--no-wait")
    recovered = desk("recover", "--json")
    assert (recovered.code, [run["status"] for run in recovered.json]) == (3, ["completed", "waiting"])


def test_a_paused_run_keeps_its_decision_until_it_is_resumed(desk, waiting):
    run, request = waiting("support", script(REFUND))
    assert desk("pause", run, "--json").json["status"] == "paused"
    decided = desk("approve", request)
    assert (decided.code, effects()) == (4, []) and f"waypost resume {run}" in decided.err
    assert (desk("resume", run).code, effects()) == (0, ["refund 1042 100"])


def test_a_cancelled_run_leaves_the_inbox(desk, waiting):
    run, request = waiting("support", script(REFUND))
    assert desk("cancel", run).code == 0
    assert desk("inbox", "--json").json == []
    desk("approve", request).refused("closed")


def test_a_fork_and_a_replay_repeat_no_write(desk):
    run = desk("run", "support", script(["ship", {"how": "now"}], ["look", {}], "Sent."), "--json").json["id"]
    forked = desk("fork", run, "--at", "1", "--input", "Never mind", "--json").json
    assert (forked["parent"], forked["status"]) == (run, "completed")
    replayed = desk("replay", run)
    assert (replayed.code, replayed.out) == (0, "No difference in 3 model calls.\n")
    assert effects() == ["ship"]


def test_a_replay_with_changed_code_exits_with_1(desk):
    run = desk("run", "support", "hello", "--json").json["id"]
    Path("changed.py").write_text("import desk\nagent = desk.support.replace(instructions='Be brief.')")
    replayed = desk("replay", run, "--app", "changed.py", "--json")
    assert (replayed.code, replayed.json["ok"], replayed.json["difference"]["turn"]) == (1, False, 1)


def test_with_postgres_and_redis_a_run_is_still_driven_here(desk, waiting, postgres_db, redis_url, monkeypatch):
    monkeypatch.setenv("WAYPOST_DB", postgres_db)
    monkeypatch.setenv("WAYPOST_REDIS", redis_url)
    run, request = waiting("support", script(REFUND))
    assert (desk("approve", request).code, effects()) == (0, ["refund 1042 100"])
    desk("feedback", run, "1")
    assert [(row["completion"], row["feedback"]) for row in desk("versions", "support", "--json").json] == [(1, 1)]


def test_a_terminal_shows_tokens_as_they_come_and_drops_those_taken_back(monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)

    def frame(*events):
        progress = Progress(Screen(drawn := io.StringIO()))
        for kind, data in events:
            progress.add(Event("r", 0, moment(0), kind, None, data))
        with progress.live():
            pass
        return drawn.getvalue()

    tokens = [("token", {"text": text}) for text in ("你", "好 \x1b", "[2J")]
    assert r"你好 \u001b[2J" in frame(*tokens)
    assert "你" not in frame(*tokens, ("token_reset", {}))
