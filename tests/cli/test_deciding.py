import getpass

import pytest

from tests.cli.support import DESK, REFUND, effects, script


def decision(desk, run):
    return desk("show", run, "--json").json["requests"][0]


def test_a_request_is_approved_once_in_the_name_of_the_os_user(desk, waiting):
    run, request = waiting("support", script(REFUND), "--user", "ann")
    assert [each["id"] for each in desk("inbox", "--user", "ann", "--json").json] == [request]
    assert desk("inbox", "--user", "bo", "--json").json == []
    assert desk("approve", request).code == 0
    desk("approve", request, "--by", "maria").refused("already approved")
    assert (decision(desk, run)["decided_by"], effects()) == (getpass.getuser(), ["refund 1042 100"])


@pytest.mark.parametrize(
    "edit",
    [
        ["--set", "amount=10", "--set", "order_id=7"],
        ["--set", "amount=１０．０", "--set", "order_id=7"],
        ["--args", '{"order_id": "7", "amount": 10}'],
    ],
)
def test_edited_arguments_are_what_runs(desk, waiting, edit):
    _, request = waiting("support", script(REFUND))
    assert (desk("approve", request, *edit).code, effects()) == (0, ["refund 7 10"])


def test_a_bad_edit_leaves_the_request_open(desk, waiting):
    _, request = waiting("support", script(REFUND))
    desk("approve", request, "--set", "amont=10").refused("amont", "amount")
    desk("approve", request, "--set", "amount").refused("amount=10")
    desk("approve", request, "--set", "amount=1,5").refused("stays open")
    desk("approve", request, "--args", "{amount: 10}").refused("--args", "JSON")
    desk("approve", request, "--args", '{"amount": 1, "amount": 900}').refused("twice")
    desk("approve", request, "--args", "null").refused("JSON object")
    desk("answer", request, "yes").refused("approve or reject")
    desk("approve", "f00").refused("waypost inbox")
    assert effects() == []
    assert desk("approve", request).code == 0


def test_the_model_hears_why_a_call_was_rejected(desk, waiting):
    _, request = waiting("support", script(REFUND))
    assert "太多了" in desk("reject", request, "--reason", "太多了").out
    assert effects() == []


def test_an_agents_question_is_answered_in_text(desk, waiting):
    run, request = waiting("support", script(["ask_user", {"question": "Which order?"}]))
    assert desk("answer", request, "1042").code == 0
    assert decision(desk, run)["value"] == "1042"


def test_a_stuck_run_is_guided_on(desk, waiting):
    _, request = waiting("hasty", script(["look", {}]))
    assert "Sum it up" in desk("answer", request, "Sum it up").out


def test_an_unknown_outcome_takes_only_resolve(desk, waiting):
    run, request = waiting("support", script(["ship", {"how": "and raise"}]))
    assert f"waypost resolve {request} happened" in desk("inbox").out
    desk("approve", request).refused("resolve")
    assert desk("resolve", request, "happened", "--result", '{"parcel": 5}').code == 0
    assert (decision(desk, run)["value"], effects()) == ({"parcel": 5}, ["ship"])


def test_without_the_code_a_decision_is_stored_and_the_next_step_named(desk, waiting, monkeypatch):
    run, request = waiting("support", script(REFUND))
    monkeypatch.delenv("WAYPOST_APP")
    decided = desk("approve", request, "--by", "maria", "--set", "amount=5")
    assert (decided.code, effects()) == (0, [])
    assert "by maria" in decided.err and f"waypost resume {run} --app" in decided.err
    desk("resume", run).refused("--app")
    assert (desk("resume", run, "--app", DESK).code, effects()) == (0, ["refund 1042 5"])


def test_no_wait_stores_the_decision_and_runs_nothing(desk, waiting):
    _, request = waiting("support", script(REFUND))
    decided = desk("approve", request, "--no-wait", "--json")
    assert (decided.code, decided.json["status"], effects()) == (0, "queued", [])
