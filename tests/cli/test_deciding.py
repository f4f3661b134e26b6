import getpass
import shlex

import pytest

from tests.cli.support import CHATS, DESK, REFUND, effects, script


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


def test_a_typed_number_keeps_every_digit(desk, waiting):
    _, request = waiting("support", script(REFUND))
    desk("approve", request, "--args", '{"order_id": "7", "amount": NaN}').refused("not a number")
    desk("approve", request, "--set", "amount=10.000000000000000000001")
    assert "10.000000000000000000001" in desk("audit").out


def test_the_model_hears_why_a_call_was_rejected(desk, waiting):
    _, request = waiting("support", script(REFUND))
    assert "太多了" in desk("reject", request, "--reason", "太多了").out
    assert effects() == []


def test_an_agents_question_is_answered_in_text(desk, waiting):
    run, request = waiting("support", script(["ask_user", {"question": "Which order?"}]))
    assert desk("answer", request, "1042").code == 0
    assert decision(desk, run)["value"] == "1042"


def test_a_no_to_a_graph_is_never_sent_as_text_that_counts_as_true(desk, waiting):
    _, request = waiting("flow", '{"order": 1}')
    desk("answer", request, "{'approved': False}").refused("not valid JSON")
    assert desk("answer", request, "False").json["reply"] is False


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


def test_each_seat_is_filled_by_the_command_that_the_inbox_suggests(desk, waiting):
    def inbox(*whose):
        return [each["id"] for each in desk("inbox", *whose, "--json").json]

    run, first = waiting("support", script(["pay", {"account": "A", "amount": 600}]), "--user", "ann", "--by", "sam")
    assert (inbox("--group", "manager"), inbox("--group", "hr")) == ([first], [])
    desk("approve", first, "--by", "helen", "--group", "hr").refused("has no seat", "manager", "--group")
    desk("approve", first, "--by", "mo", "--group", "manager", "--set", "account=B").refused("only amount")
    assert desk("approve", first, "--by", "mo", "--group", "manager", "--set", "amount=500").code == 3
    assert inbox("--by", "mo", "--group", "manager", "--group", "财务 部") == []

    listed = desk("inbox").out
    assert "Approved by mo. It waits for:" in listed and effects() == []
    suggested = shlex.split(next(line for line in listed.splitlines() if "waypost approve" in line))
    assert desk(*suggested[1:], "--by", "li").code == 0
    assert effects() == ["pay A 500"]

    rows = [row for row in desk("audit", run, "--json").json if row["action"] not in ("proposed", "finished", "ended")]
    assert [(row["action"], row["actor"], (row["args"] or {}).get("amount"), row["groups"]) for row in rows] == [
        ("asked", "sam", None, None),
        ("requested", None, 600, ["manager", "财务 部"]),
        ("refused", "helen", 600, ["hr"]),
        ("refused", "mo", 600, ["manager"]),
        ("voted", "mo", 500, ["manager"]),
        ("decided", "mo", 500, None),
        ("requested", None, 500, ["manager", "财务 部"]),
        ("voted", "mo", 500, ["manager"]),
        ("voted", "li", 500, ["财务 部"]),
        ("decided", "li", 500, None),
        ("started", None, 500, None),
    ]


def test_a_token_has_groups_only_if_its_role_can_decide(waypost):
    waypost("token", "create", "li", "--group", "finance").refused("role approver")
    waypost("token", "create", "li", "--role", "approver", "--group", "finance", "--group", "财务")
    assert "li (finance, 财务)" in waypost("token", "list").out


def test_the_inbox_names_the_arguments_that_can_be_edited(desk, waiting):
    _, request = waiting("support", script(REFUND), "--user", "ann")
    waiting("support", script(["pay", {"account": "A", "amount": 600}]), "--user", "bo")
    listed = desk("inbox", "--user", "ann").out
    assert "Editable: order_id, amount, note\n" in listed and f"waypost approve {request} --set NAME=VALUE\n" in listed
    assert "Editable: amount\n" in desk("inbox", "--user", "bo").out


@pytest.mark.parametrize(
    ("workflow", "commands"),
    [
        ("approve_or_reject", ["approve ID", "reject ID --reason TEXT"]),
        ("edit_or_respond", ["approve ID --set NAME=VALUE", "answer ID TEXT"]),
    ],
)
def test_the_inbox_suggests_only_the_decisions_that_a_graph_allows(waypost, workflow, commands):
    request = waypost("run", workflow, "Mail Ann.", "--app", CHATS, "--json").json["pending"][0]["id"]
    listed = waypost("inbox").out.replace(request, "ID")
    assert [line.removeprefix("  waypost ") for line in listed.splitlines() if "  waypost " in line] == commands
    assert ("Editable" in listed) == ("edit" in workflow)


def test_someone_with_a_seat_whose_edit_is_refused_is_not_told_to_name_a_group(desk, waiting):
    _, request = waiting("support", script(["pay", {"account": "A", "amount": 600}]))
    result = desk("approve", request, "--by", "mo", "--group", "manager", "--set", "account=B")
    result.refused("only amount")
    assert "--group" not in result.err


def test_the_inbox_of_a_group_suggests_commands_for_that_group(desk, waiting):
    _, request = waiting("support", script(["pay", {"account": "A", "amount": 600}]))
    assert f"waypost approve {request} --group manager\n" in desk("inbox").out
    listed = desk("inbox", "--by", "li", "--group", "财务 部").out
    assert f"waypost approve {request} --by li --group '财务 部'\n" in listed
