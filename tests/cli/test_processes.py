"""Real processes, terminals and signals."""

import json
import os
import re
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.support import COMMAND, PATIENCE, REFUND, effects, finish, heed_ctrl_c, say, script, terminal, until

HEAVY = {"langchain", "langchain_core", "langgraph", "langsmith", "sqlalchemy", "alembic", "chromadb", "desk"}
LIST_MODULES = """
import json, sys
from waypost.cli import main
for args in json.loads(sys.argv[1]):
    try:
        main(args)
    except SystemExit as stop:
        assert not stop.code, args
    print(json.dumps(sorted({name.partition(".")[0] for name in sys.modules})), file=sys.stderr)
"""


def spawn(*args, **options):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*COMMAND, *args], text=True, **(pipes | options))


def test_help_and_listings_import_nothing_heavy(desk, waiting):
    done = desk("run", "support", script(["look", {}]), "--json").json["id"]
    held, _ = waiting("support", script(REFUND))
    commands = [["--help"], ["inbox"], ["inbox", "--json"], ["runs"], ["runs", "--json"], ["show", done]]
    commands += [["show", held], ["show", held, "--json"], ["--version"]]
    found = subprocess.run([sys.executable, "-c", LIST_MODULES, json.dumps(commands)], capture_output=True, text=True)
    assert found.returncode == 0, found.stderr
    loaded = [set(json.loads(line)) for line in found.stderr.splitlines()]
    assert not loaded[0] & {"pydantic", "pydantic_core", "rich"}
    assert not loaded[-1] & HEAVY
    assert re.search(r"waypost \d+\.\d+", found.stdout)


def test_every_kind_of_request_is_decided_at_the_prompt(desk):
    long = {"order_id": "1", "amount": 100, "note": "长" * 300 + "\x1b[2J" + "END"}
    turns = [
        ["update_plan", {"steps": ["Pay back"]}],
        ["refund", long],
        ["refund", {"order_id": "2", "amount": 2}],
    ]
    turns += [["ask_user", {"question": "Where to?"}], ["ship", {"how": "and raise"}], REFUND]
    child = terminal("run", "support", script(*turns), "--by", "maria", columns=60)
    child.expect_exact("[l]ater?")
    shown = child.before[child.before.index("Approval: refund") :]
    assert shown.count("长") == 300 and r"\u001b[2JEND" in re.sub(r"\s|\x1b\[\d*m", "", shown)
    child.sendline("")
    say(child, "[l]ater?", "e")
    for question, reply in [("order_id [", ""), ("amount [100]", "10"), ("note [", "")]:
        say(child, question, reply)
    say(child, "[y/N]", "y\na")  # The stray "a" must not approve the next refund.
    say(child, "[l]ater?", "r")
    say(child, "Reason", "太多了")
    say(child, "[d]ecline", "a")
    say(child, "Your answer", "北京")
    say(child, "abandon, later?", "a")
    say(child, "abandon, later?", "happened")
    say(child, "Its result", "7")
    say(child, "[l]ater?", "l")
    assert finish(child) == 3
    assert "waypost approve" in child.before and effects() == ["refund 1 10", "ship"]
    requests = desk("show", desk("runs", "--json").json[0]["id"], "--json").json["requests"]
    assert [(each["state"], each["value"], each["decided_by"]) for each in requests[1:]] == [
        ("rejected", "太多了", "maria"),
        ("answered", "北京", "maria"),
        ("happened", 7, "maria"),
        ("open", None, None),
    ]


def test_ctrl_c_lets_a_write_finish_and_pauses_the_run(desk):
    turns = script(["update_plan", {"steps": ["Send it"]}], ["ship", {"how": "slowly"}], ["ship", {"how": "now"}])
    child = terminal("run", "support", turns)
    child.expect_exact("… ship")
    child.expect_exact("Ctrl-C pauses")
    until(Path("shipped.waiting").exists)
    child.sendintr()
    child.expect_exact("Waiting for a write")
    Path("shipped").touch()
    child.expect(r"is paused.*To go on: waypost (resume \w+)")
    command = child.match[1].split()
    assert (finish(child), effects()) == (130, ["ship"])
    assert (desk(*command).code, effects()) == (0, ["ship", "ship"])


@pytest.mark.parametrize(("sent", "code", "status"), [(signal.SIGINT, 130, "paused"), (signal.SIGTERM, 143, "queued")])
def test_a_signal_cuts_a_slow_model_call_short(desk, sent, code, status):
    desk("run", "support", "hello")
    child = spawn(
        *("run", "slow", "hello", "--json"),
        env=os.environ | {"DESK_DELAY": "1000"},
        preexec_fn=heed_ctrl_c,
    )
    until(lambda: desk("runs", "--status", "running", "--json").json)
    child.send_signal(sent)
    out, err = child.communicate(timeout=PATIENCE)
    run = json.loads(out)
    assert (child.returncode, run["status"]) == (code, status)
    assert f"waypost resume {run['id']}" in err and "Traceback" not in err
    assert desk("resume", run["id"]).out == "You said: hello\n"


def test_ctrl_c_does_not_wait_for_a_blocking_node(desk):
    child = terminal("run", "flow", '{"order": -1}')
    until(Path("freed.waiting").exists)
    child.sendintr()
    assert finish(child) == 130 and "is paused" in child.before


def test_a_reader_that_goes_away_does_not_stop_the_run(desk):
    reading, writing = os.pipe()
    os.close(reading)
    child = spawn("run", "support", script(["ship", {"how": "now"}], "Sent."), stdout=writing, stderr=writing)
    os.close(writing)
    assert child.wait(PATIENCE) == 0
    assert [run["status"] for run in desk("runs", "--json").json] == ["completed"]


def test_a_full_disk_is_one_line_and_the_run_goes_on_afterwards(desk):
    reads = [["look", {"echo": letter * 9000}] for letter in "xyz"]
    turns = script(["ship", {"how": "now"}], *reads, "Sent.")
    desk("run", "support", "hello")
    room = 350_000  # Enough for the write-ahead log to take the run's first turn, and not its last.
    child = spawn(
        *("run", "support", turns, "--quiet"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
    )
    out, err = child.communicate(timeout=PATIENCE)
    (line,) = [each for each in err.splitlines() if each != "noise from a tool"]
    assert (child.returncode, out) == (2, "") and "space" in line
    assert desk("resume", re.search(r"waypost resume (\w+)", line)[1]).out == "Sent.\n"
    assert effects() == ["ship"]


def test_the_prompt_approves_retries_only_when_sure_and_gives_way_to_another_decision(desk):
    both = [["refund", {"order_id": "2", "amount": 2}], ["pay", {"account": "acme", "amount": 5}]]
    turns = script(REFUND, ["ship", {"how": "and raise"}], REFUND, both)
    child = terminal("run", "support", turns, "--by", "maria", "--group", "manager")
    say(child, "[l]ater?", "a")
    for is_sure in ("", "y"):
        say(child, "abandon, later?", "retry")
        say(child, "[y/N]", is_sure)
    say(child, "abandon, later?", "abandon")
    child.expect_exact("[l]ater?")
    desk("reject", desk("inbox", "--json").json[0]["id"], "--by", "li", "--no-wait")
    child.sendline("a")
    child.expect_exact("already rejected by li")
    child.expect_exact("[l]ater?")
    child.sendeof()
    say(child, "[l]ater?", "a")
    assert finish(child) == 3
    assert "Approved by maria" in child.before and effects() == ["refund 1042 100", "ship", "ship"]
    assert [each["tool"] for each in desk("inbox", "--json").json] == ["refund", "pay"]
