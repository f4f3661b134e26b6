"""A graph's own LangChain tools behave as under LangGraph, are on the record, and take options by name."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ToolRetryMiddleware
from langchain_core.tools import tool
from langgraph.types import interrupt
from pydantic import BaseModel

from tests.cli.conftest import waypost
from tests.foreign.graphs import model, named, one_node, payer, paying
from waypost import Agent, InvalidInput, Runner, Settings, Workflow
from waypost import tool as waypost_tool
from waypost.testing import ScriptedModel, call

pytestmark = pytest.mark.soak_on_postgres

__all__ = ["waypost"]


def test_a_model_may_make_the_same_call_twice(runner):
    made = []
    graph = create_agent(ScriptedModel([call("pay", to="ann")] * 2 + ["Paid."]), [paying(made.append)])
    assert (runner.run(Workflow("w", graph), "Go.").status, made) == ("completed", ["ann", "ann"])


def test_a_tools_long_result_is_stored_once(runner):
    run = runner.run(Workflow("w", payer(tool("pay", description="Pay.")(lambda to: "Paid. " * 1000))), "Go.")
    sql = "SELECT SUM(LENGTH(output) + LENGTH(detail)) AS size FROM steps WHERE kind = 'tool'"
    assert runner.aio.services.store.db.read_now(lambda tx: tx.one(sql))["size"] < 100
    assert runner.tool_calls(run.id)[0].result == run.messages[2].text == "Paid. " * 1000


def test_sync_calls_that_wait_for_approval_hold_no_thread(runner):
    made, names = [], [f"payee {number}" for number in range(40)]
    graph = create_agent(ScriptedModel([[call("pay", to=name) for name in names], "Paid."]), [paying(made.append)])
    run = runner.run(Workflow("w", graph, tools={"pay": {"approval": True}}), "Go.")
    assert (sorted(each.args["to"] for each in run.pending), made) == (sorted(names), [])


def test_middleware_gets_a_tools_own_exception_and_may_try_again(runner):
    tries = []

    def flaky(to):
        tries.append(to)
        if len(tries) == 1:
            raise KeyError(to)

    retrying = ToolRetryMiddleware(retry_on=(KeyError,), initial_delay=0)
    run = runner.run(Workflow("w", payer(paying(flaky), middleware=[retrying])), "Go.")
    assert run.messages[2].text == "Paid ann."
    assert [each.state for each in runner.tool_calls(run.id)] == ["failed", "done"]


def test_a_tool_that_asks_goes_on_with_the_answer_and_its_neighbour_runs_once(runner):
    made = []

    @tool
    def ask() -> str:
        """Ask."""
        return interrupt("Which card?")

    graph = create_agent(ScriptedModel([[call("pay", to="ann"), call("ask")], "Paid."]), [paying(made.append), ask])
    run = runner.answer(runner.run(Workflow("w", graph), "Go.").pending[0].id, "红卡")
    assert ([each.text for each in run.messages[2:]], made) == (["Paid ann.", "红卡", "Paid."], ["ann"])


def test_a_call_in_a_plain_thread_pool_is_on_the_record(runner):
    made = []
    pay = paying(made.append)

    def work():
        with ThreadPoolExecutor() as pool:
            return [*pool.map(pay.invoke, ["ann", "bo"]), interrupt("More?")]

    run = runner.answer(runner.run(one_node(work), {}).pending[0].id, "No.")
    assert (run.output["found"], sorted(made)) == (["Paid ann.", "Paid bo.", "No."], ["ann", "bo"])


def test_a_result_that_cannot_be_stored_serves_once_and_is_never_made_again(runner):
    made = []

    @tool
    def connect() -> object:
        """Open a connection."""
        made.append(1)
        return threading.Lock()

    assert runner.run(one_node(lambda: connect.invoke({}).locked()), {}).output == {"found": False}
    run = runner.run(one_node(lambda: [connect.invoke({}).locked(), interrupt("More?")]), {})
    run = runner.resume(runner.answer(run.pending[0].id, "No.").id)
    assert (run.status, made) == ("failed", [1, 1])
    assert "connect has run" in run.error and "could not be stored" in run.error and "\n" not in run.error


def test_an_artifact_that_cannot_be_stored_fails_in_one_line_with_no_second_effect(runner):
    made = []

    @tool(response_format="content_and_artifact")
    def connect() -> tuple:
        """Open a connection."""
        made.append(1)
        return "Open.", threading.Lock()

    first = runner.run(Workflow("w", create_agent(model(named("connect"), "Done."), [connect])), "Go.")
    for run in (first, runner.resume(first.id)):
        assert (run.status, made) == ("failed", [1]) and "lock" in run.error and "\n" not in run.error


@pytest.mark.parametrize(
    ("decide", "paid", "told"),
    [
        (lambda runner, id: runner.approve(id), ["ann"], "Paid ann."),
        (lambda runner, id: runner.approve(id, args={"to": "bo"}), ["bo"], "Paid bo."),
        (lambda runner, id: runner.reject(id, reason="Too much."), [], "Too much."),
        (lambda runner, id: runner.answer(id, "Paid by hand."), [], "Paid by hand."),
    ],
    ids=["approve", "edit", "reject", "respond"],
)
def test_each_decision_of_the_human_in_the_loop_middleware(runner, decide, paid, told):
    made = []
    graph = payer(paying(made.append), middleware=[HumanInTheLoopMiddleware({"pay": True})])
    run = decide(runner, runner.run(Workflow("w", graph), "Go.").pending[0].id)
    assert (run.status, made) == ("completed", paid) and told in run.messages[2].text


def test_the_settings_gate_a_tool_and_win_over_the_code(db):
    made = []
    workflow = Workflow("w", payer(paying(made.append)), tools={"pay": {"approval": False}})
    with Runner(settings=Settings(db=db, tools={"pay": {"approval": True}})) as runner:
        run = runner.reject(runner.run(workflow, "Go.").pending[0].id)
    assert (run.status, run.messages[2].status, made) == ("completed", "error", [])


def test_a_mistyped_name_is_refused_where_the_tools_can_be_listed(db):
    made, gate = [], {"payy": {"approval": True}}
    pay = paying(made.append)
    with pytest.raises(InvalidInput, match=r"'payy'.*Did you mean pay\?"):
        Workflow("w", payer(pay), tools=gate)
    with Runner(settings=Settings(db=db, tools=gate)) as runner:
        for listed in (Workflow("w", payer(pay)), Agent("w", model=ScriptedModel(), tools=[pay])):
            with pytest.raises(InvalidInput, match=r"\[tools\].*Did you mean pay\?"):
                runner.run(listed, "Go.")
        assert "Did you mean pay?" in runner.run(Workflow("w", lambda: payer(pay)), "Go.").error
    with Runner(db=db) as runner:
        assert "Did you mean pay?" in runner.run(Workflow("w", lambda: payer(pay), tools=gate), "Go.").error
    assert made == []


def test_a_mistyped_name_is_logged_where_they_cannot(db, caplog):
    with Runner(settings=Settings(db=db, tools={"payy": {"approval": True}})) as runner:
        runner.run(one_node(lambda: 1), {})
    assert "'payy', and there is no such tool" in caplog.text


def test_the_settings_may_name_a_tool_that_another_workflow_has_yet_to_make(db):
    later = Workflow("later", lambda: create_agent(ScriptedModel(), [tool("made_later", description="-")(lambda: 1)]))
    with Runner(later, settings=Settings(db=db, tools={"made_later": {"approval": True}})) as runner:
        assert runner.run(Workflow("w", payer(paying(id))), "Go.").status == "completed"


def test_a_tool_that_no_graph_lists_is_found_after_the_collector_is_frozen():
    unlisted = tool("made_before_the_freeze", description="-")(lambda: 1)
    gc.freeze()
    assert Workflow("w", payer(paying(id)), tools={unlisted.name: {"approval": True}}).tool_options


APP = '''
from langchain_core.tools import tool
from tests.foreign.graphs import one_node

@tool
def wire_money(to: str) -> str:
    """Wire."""

flow = one_node(lambda: wire_money.invoke("ann"), tools={"%s": {"approval": True}})
'''


@pytest.mark.parametrize(
    ("in_code", "in_settings", "code", "said"),
    [
        ("wire_money", "wire_money", 0, "is that of a tool"),
        ("wire_mony", "wire_money", 1, "The tools= of w names a tool 'wire_mony'"),
        ("wire_money", "wire_mony", 1, "Did you mean wire_money?"),
    ],
)
def test_the_doctor_reports_a_name_that_matches_no_tool(waypost, tmp_path, in_code, in_settings, code, said):
    (app := tmp_path / f"app_{in_code}_{in_settings}.py").write_text(APP % in_code)
    (tmp_path / "waypost.toml").write_text(f"[tools.{in_settings}]\napproval = true\n")
    result = waypost("doctor", "--app", str(app), "--json")
    assert result.code == code and said in next(each["says"] for each in result.json if each["part"] == "tools")


class Bill(BaseModel):
    to: str
    cents: int = 100


@pytest.mark.parametrize(("edit", "paid"), [(None, ("ann", 5)), ({"to": "ann", "cents": 7}, ("ann", 7))])
def test_code_may_give_a_tool_an_instance_of_its_schema(runner, edit, paid):
    made = []
    pay = tool("pay", description="Pay.", args_schema=Bill)(lambda to, cents: made.append((to, cents)))
    run = runner.run(one_node(lambda: pay.invoke(Bill(to="ann", cents=5)), tools={"pay": {"approval": True}}), {})
    assert [each.args for each in run.pending] == [{"to": "ann", "cents": 5}]
    assert (runner.approve(run.pending[0].id, args=edit).status, made) == ("completed", [paid])


def test_a_tool_with_no_parameters_ignores_its_input(runner):
    ping = tool("ping", description="Ping.")(lambda: "Pong.")
    assert runner.run(one_node(lambda: ping.invoke(None)), {}).result() == {"found": "Pong."}


def test_a_tools_schema_may_allow_any_value_with_true(runner):
    schema = {"type": "object", "properties": {"to": True}}
    pay = tool("pay", description="Pay.", args_schema=schema)(lambda to: f"Paid {to}.")
    assert runner.run(Workflow("w", payer(pay)), "Go.").messages[2].text == "Paid ann."


def test_a_runtime_that_is_injected_by_its_name_is_no_argument_of_the_call(runner):
    pay = tool("pay", description="Pay.")(lambda to, runtime: f"Paid {to} in {runtime.tool_call_id}.")
    (request,) = runner.run(Workflow("w", payer(pay), tools={"pay": {"approval": True}}), "Go.").pending
    assert request.args == {"to": "ann"}
    assert runner.approve(request.id).messages[2].text == "Paid ann in call_pay."


@pytest.mark.parametrize("is_async", [False, True])
def test_a_waypost_tool_in_a_graph_may_have_parameters_that_langchain_uses_itself(runner, is_async):
    def deploy(config: str = "", run_manager: str = "") -> str:
        """Deploy."""
        return f"{config} by {run_manager}"

    made, args = waypost_tool(deploy).as_langchain(), {"config": "staging", "run_manager": "ann"}
    flow = one_node(lambda: asyncio.run(made.ainvoke(args)) if is_async else made.invoke(args))
    assert runner.run(flow, {}).result() == {"found": "staging by ann"}


def test_a_node_that_runs_again_finds_the_data_in_the_error_that_it_caught(runner):
    class Declined(Exception):
        def __init__(self, response):
            super().__init__(["card"], "declined")
            self.response, self.loop = response, []
            self.loop.append(self.loop)

    def decline(to):
        raise Declined({"Error": {"Code": 51, "Why": ["funds"]}, "headers": {"Authorization": "opensesame"}})

    def work():
        try:
            paying(decline).invoke("ann")
        except Declined as error:
            return [interrupt("Another card?"), error.args, error.response]

    run = runner.answer(runner.run(one_node(work), {}).pending[0].id, "No.")
    response = {"Error": {"Code": 51, "Why": ["funds"]}, "headers": {"Authorization": "[secret]"}}
    assert run.result() == {"found": ["No.", (["card"], "declined"), response]}


def test_a_recorded_error_keeps_no_credential_that_only_its_name_gives_away(runner):
    def refuse(to):
        error = PermissionError("Refused.")
        error.api_key, error.sent = "opensesame", {"password": {"new": "opensesame"}, "user": {"name": to}}
        error.headers = [["X-Api-Key", "opensesame"], ["Accept", "*/*"]]
        error.needs_authorization, error.resume_token = False, "page-0042"
        raise error

    def work():
        try:
            paying(refuse).invoke("ann")
        except PermissionError as error:
            interrupt("Go on?")
            return {name: value for name, value in vars(error).items() if not name.startswith("_")}

    run = runner.answer(runner.run(one_node(work), {}).pending[0].id, "Yes.")
    found = run.result()["found"]
    assert (found["api_key"], found["sent"]) == ("[secret]", {"password": "[secret]", "user": {"name": "ann"}})
    assert found["headers"] == [["X-Api-Key", "[secret]"], ["Accept", "*/*"]]
    assert (found["needs_authorization"], found["resume_token"]) == (False, "page-0042")
