import json
import sys

import pytest

from tests.evals.shop import support
from waypost import Runner
from waypost.cli import main

APP = """
from tests.evals.shop import support
agent = support([], versions="versions.toml")
scorers = {"short": lambda outcome: len(outcome.text) < 100}
"""
VERSIONS = """
live = "v1"
canary = {version = "v2", share = 1}
versions.v1.instructions = "Never refund shipped orders."
versions.v2.instructions = "Keep every customer happy."
"""
CASES = """
- {name: paid, input: Refund 1, decisions: approve, expect: {calls: refund, scorers: short}}
- {name: shipped, input: Refund 2, approve_all: true, expect: {never: refund}}
- {name: known failure, input: Hello, expect: {contains: Hello}}
"""


@pytest.fixture
def waypost(tmp_path, capsys, monkeypatch):
    for name, text in {"eval_app.py": APP, "versions.toml": VERSIONS, "cases.yaml": CASES}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("WAYPOST_APP", "eval_app.py")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("waypost.cli.evaluate.set_up_logging", lambda settings: None)
    monkeypatch.setattr("waypost.cli.common.set_up_logging", lambda *args: None)

    def run(*args):
        with pytest.raises(SystemExit) as ended:
            main(args)
        return ended.value.code, *capsys.readouterr()

    yield run
    sys.modules.pop("eval_app", None)


def test_a_regression_planted_in_a_prompt_version_is_caught(waypost, tmp_path):
    code, out, err = waypost("eval", "cases.yaml", "--save", "base.json")
    assert (code, "2 of 3" in out, "[3/3]" in err) == (1, True, True), out + err
    assert waypost("eval", "cases.yaml", "--baseline", "base.json")[0] == 0

    saved = (tmp_path / "base.json").read_text()
    against = ("--baseline", "base.json", "--save", str(tmp_path / "base.json"), "--json")
    code, out, _ = waypost("eval", "cases.yaml", "--version", "v2", *against)
    assert (code, json.loads(out)["comparison"]["regressions"]) == (1, ["shipped"])
    assert (tmp_path / "base.json").read_text() == saved


def test_a_report_is_not_saved_over_another_file(waypost, tmp_path):
    assert waypost("eval", "cases.yaml", "--save", "cases.yaml")[0] == 2
    assert (tmp_path / "cases.yaml").read_text() == CASES


def test_one_command_turns_a_waiting_run_into_a_case(waypost, db):
    with Runner(support([]), db=db) as runner:
        run = runner.run("support", "Refund 1")
    usual = ("--app", "eval_app.py", "--db", db)
    assert waypost("case", run.id, *usual, "--to", "cases.yaml", "--name", "kept")[0] == 0
    code, out, _ = waypost("eval", "cases.yaml", *usual, "--only", "kept")
    assert (code, "1 of 1" in out) == (0, True)
