"""Replay, fork and versions."""

import pytest
from langgraph.graph import START, MessagesState, StateGraph

from tests.models.loopback import Loopback
from tests.promises.world import EXPECTED
from waypost import Agent, Incompatible, InvalidInput, Limits, Models, Runner, Team, Workflow, tool
from waypost.testing import ScriptedModel, call

VERSIONS = """live = "v1"  # what everyone gets
[canary]
version = "v2"
share = {share}
[versions.v1]
instructions = "第一版"
[versions.v2]
instructions = "Second."
tools = ["look"]
limits = {{ turns = 3 }}
"""


def finished(runner, world, definition, **options):
    return world.operate(runner, runner.run(definition, "Go.", **options))


@pytest.mark.parametrize("kind", EXPECTED)
def test_a_replay_calls_no_model_and_has_no_effect(runner, world, kind):
    run = finished(runner, world, getattr(world, kind)())
    before = world.lines(), runner.events(run.id)
    replay = runner.replay(run.id, allow_nodes=kind == "workflow")
    assert (replay.difference, replay.model_calls) == (None, run.usage.model_calls)
    assert (world.lines(), runner.events(run.id)) == before


def test_a_waiting_run_and_a_later_run_of_a_thread_replay_too(runner, world):
    agent = world.agent("hello", call("refund", order="1"), "done")
    runner.run(agent, "Hi.", thread="t")
    run = runner.run(agent, "Refund.", thread="t")
    assert runner.replay(run.id).ok
    assert runner.replay(runner.approve(run.pending[0].id).id).model_calls == 2


def test_a_replay_reports_the_first_difference(db, runner, world):
    team = world.team()
    run = finished(runner, world, team)
    inner, other = team.workers
    changes = {
        "instructions differ": (1, team.replace(instructions="Be brief.")),
        "order was removed": (
            2,
            team.replace(workers=[inner, other.replace(tools=[*other.tools[:3], tool(lambda id: 1, name="charge")])]),
        ),
    }
    for words, (turn, changed) in changes.items():
        with Runner(changed, db=db) as today:
            difference = today.replay(run.id).difference
        assert words in difference.what and difference.key == {1: "1", 2: "1.1/1"}[turn]


def test_a_replay_reports_a_gate_that_came_or_went(db, runner, world):
    lines = call("mail", to="x"), call("refund", order="1"), "done"
    run = finished(runner, world, world.agent(*lines, tools=[world.mail, world.refund]))
    for gated, words in ((True, "mail now needs"), (False, "refund no longer needs")):
        with Runner(
            world.agent(*lines, tools=[tool(t, approval=gated) for t in (world.mail, world.refund)]), db=db
        ) as today:
            assert words in today.replay(run.id).difference.what


def test_a_fork_repeats_no_earlier_write_and_asks_again_at_later_gates(runner, world):
    agent = world.agent(call("mail", to="x"), call("refund", order="1"), "done")
    run = finished(runner, world, agent)
    fork = runner.fork(run.id, at=1)
    assert (fork.parent, fork.thread != run.thread, len(world.effects)) == (run.id, True, 2)
    assert "already succeeded" in fork.pending[0].reason and world.lines("think").count("think clerk 1") == 1
    fork = runner.reject(fork.pending[0].id)
    assert [m.text for m in fork.messages][:3] == ["Go.", "", "sent"] and runner.replay(fork.id).ok
    assert runner.fork(fork.id, at=0).pending[0].tool == "mail"
    assert runner.get(run.id) == run


def test_a_fork_takes_another_input_or_model_and_keeps_the_threads_past(runner, world):
    agent = world.agent("hello", call("look", order="1"), "done")
    runner.run(agent, "Hi.", thread="t")
    run = runner.run(agent, "Go.", thread="t")
    other = ScriptedModel(lambda prompt: f"heard {prompt[-1].text}")
    assert [m.text for m in runner.fork(run.id, input="Stop.", model=other).messages] == [
        "Hi.",
        "hello",
        "Stop.",
        "heard Stop.",
    ]
    assert runner.fork(run.id, at=1, input="Instead.", model=other).output == "heard Instead."
    assert [m.text for m in other.prompts[-1][1:4]] == ["Hi.", "hello", "Go."] and world.lines("look") == ["look 1"]
    with pytest.raises(InvalidInput, match="0 to 2"):
        runner.fork(run.id, at=3)


def test_a_fork_of_a_team_redoes_no_finished_task(runner, world):
    run = finished(runner, world, world.team())
    before = world.lines()
    assert runner.fork(run.id, at=1).output == "clerk done"
    assert world.lines() == [*before, "think lead 2"]


def test_replay_and_fork_refuse_the_users_own_nodes(runner, world):
    graph = StateGraph(dict).add_node("own", lambda state: world.log("charge x")).add_edge(START, "own")
    run = runner.run(Workflow("flow", graph), {})
    for verb in (runner.replay, runner.fork):
        with pytest.raises(InvalidInput, match="allow_nodes"):
            verb(run.id)
    assert world.effects == ["charge x"]


def test_versions_load_without_a_restart_and_a_run_keeps_its_own(runner, world, tmp_path):
    path = tmp_path / "clerk.toml"
    path.write_text(VERSIONS.format(share=0), encoding="utf-8-sig")
    model = ScriptedModel([call("refund", order="1"), "done"], by_turn=True)
    agent = Agent("a", model=model, tools=[world.look, world.refund], versions=path)
    first = runner.run(agent, "Go.", user="ann")
    path.write_text(VERSIONS.format(share=1).replace("第一版", "Edited."))
    assert runner.run(agent, "Go.", user="ann").version == "v2" and "refund" not in model.offered[-1]
    assert runner.approve(first.pending[0].id).version == "v1" and model.prompts[-1][0].text.startswith("第一版")
    for broken in ("live = ", VERSIONS.format(share=0).replace('"look"', '"typo"')):
        path.write_text(broken)
        assert runner.run(agent, "Go.", user="ann").version == "v2"
    with pytest.raises(InvalidInput, match="no tool typo"):
        agent.replace()


def test_a_canary_takes_a_stable_share_and_rolls_back_in_one_step(world, tmp_path):
    path = tmp_path / "clerk.toml"

    def on_canary():
        return {user for user in map(str, range(1000)) if agent.pin(user, None)[0] == "v2"}

    path.write_text(VERSIONS.format(share=0.1))
    agent = Agent("a", model="m", tools=[world.look], versions=path)
    few = on_canary()
    path.write_text(VERSIONS.format(share=0.25))
    assert 70 < len(few) < 130 and few < on_canary()
    agent.versions.roll_back()
    assert on_canary() == set() and "# what everyone gets" in path.read_text()
    path.write_text(path.read_text().replace('live = "v1"', 'live = "v2"'))
    agent.versions.roll_back()
    assert agent.pin("ann", None)[0] == "v1"


@tool(effect="read")
def count(n: int) -> int:
    return n


def counting(name, **options):
    lines = [*(call("count", n=n) for n in range(4)), "ok"]
    return Agent(
        name, model=ScriptedModel(lines, by_turn=True, delay=0.02 * (name == "slow")), tools=[count], **options
    )


def leading(*workers, **options):
    model = ScriptedModel([[call(each.name, task="Count.") for each in workers], "Done."], by_turn=True)
    return Team("team", model=model, workers=workers, **options)


def test_a_team_replays_wherever_its_limit_fell_among_its_workers(runner):
    run = runner.run(leading(counting("slow"), counting("quick"), limits=Limits(turns=5)), "Go.")
    while run.pending:
        assert runner.replay(run.id).ok
        run = runner.answer(run.pending[0].id, "Hurry.")
    assert run.output == "Done." and runner.replay(run.id).ok


def test_a_team_replays_without_the_task_that_was_given_up(runner):
    run = runner.run(leading(counting("extra", limits=Limits(turns=2)), counting("main"), optional=["extra"]), "Go.")
    assert runner.reject(run.pending[0].id).output == "Done."
    assert runner.replay(run.id).difference is None


def test_a_fork_keeps_what_a_subgraph_remembers_of_earlier_runs(runner):
    inner = (
        StateGraph(MessagesState).add_node("noop", lambda _: None).add_edge(START, "noop").compile(checkpointer=True)
    )

    def tally(_):
        return {"messages": ("ai", str(len(inner.invoke({"messages": "One more"})["messages"])))}

    workflow = Workflow("w", StateGraph(MessagesState).add_node(tally).add_edge(START, "tally"))
    *_, run = (runner.run(workflow, "Go.", thread="t") for _ in range(2))
    assert run.messages[-1].text == runner.fork(run.id, allow_nodes=True).messages[-1].text == "2"


@pytest.mark.parametrize("is_worker", [True, False])
def test_an_agent_inside_another_has_its_version_and_keeps_it(runner, world, tmp_path, is_worker):
    path, text = tmp_path / "v.toml", 'live = "v1"\n[versions.v1]\ninstructions = "{}"\ntools = ["refund"]'
    path.write_text(text.format("First."))
    model = ScriptedModel([call("refund", order="1"), "ok"], by_turn=True)
    agent = Agent("a", model=model, tools=[world.refund, world.mail], versions=path)
    run = runner.run(leading(agent) if is_worker else Workflow("w", agent.graph()), "Go.")
    path.write_text(text.format("The second."))
    assert runner.approve(run.pending[0].id).status == "completed"
    assert [prompt[0].text[:6] for prompt in model.prompts] == ["First."] * 2 and "mail" not in model.offered[0]


def test_a_workers_version_is_held_to_the_teams_cost_limit(runner, tmp_path):
    (path := tmp_path / "v.toml").write_text('live = "v1"\n[versions.v1]\nmodel = "openai:my-finetune"')
    prices = {"scripted": {"input": 1, "output": 1}}
    with Loopback(["Hello."]) as server:
        worker = Agent("a", model=Models("openai:gpt-4o", base_url=server.url), versions=path)
        team = leading(worker, limits=Limits(cost=1))
        run = runner.run(team.replace(model=Models(team.model, prices=prices)), "Go.")
    assert "no known price" in run.pending[0].reason and server.requests == []


def test_a_version_with_an_unknown_provider_is_a_broken_file(tmp_path):
    (path := tmp_path / "v.toml").write_text('live = "v1"\n[versions.v1]\nmodel = "antropic:claude"')
    with pytest.raises(InvalidInput, match=r"versions\.v1.*antropic"):
        Agent("a", model=ScriptedModel([]), versions=path)


def test_a_fork_never_falls_back_on_the_model_that_it_replaced(db, runner, world):
    agent = world.agent("No.")
    other = ScriptedModel([call("refund", order="1"), "Paid."])
    (request,) = runner.fork(runner.run(agent, "Go.").id, model=other).pending
    with Runner(agent, db=db) as elsewhere, pytest.raises(Incompatible, match="model object"):
        elsewhere.approve(request.id)
    assert runner.approve(request.id).output == "Paid."
