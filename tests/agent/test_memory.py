"""Memory and knowledge as an agent uses them. The model is scripted; Chroma and the embedder are real."""

import asyncio
import json

import pytest
from langgraph.graph import START, MessagesState, StateGraph

from tests.promises.world import World, die, finish, spawn
from tests.time.support import flow
from waypost import Agent, AsyncRunner, Guard, InvalidInput, Knowledge, Limits, Runner, Settings, Team, Workflow, tool
from waypost.runs.worker import Worker
from waypost.testing import Clock, ScriptedModel, call


def learned(text):
    return json.dumps({"facts": [{"text": text, "quote": text}]})


def test_what_a_user_said_is_recalled_on_another_thread_and_for_nobody_else(runner):
    model = ScriptedModel(lambda prompt: "ok", extractions=[learned("我对花生过敏"), "{}", "{}"])
    agent = Agent("a", model=model, memory=True)
    first = runner.run(agent, "我对花生过敏", user="ann")
    [fact] = runner.memory.list("ann")
    assert first.usage.model_calls == 2
    run = runner.run(agent, "花生酱可以吃吗？", user="ann")
    assert "我对花生过敏" in model.prompts[1][0].text
    assert [event.data["ids"] for event in runner.events(run.id) if event.type == "recalled"] == [[fact.id]]
    runner.run(agent, "花生酱可以吃吗？", user="bob")
    assert "过敏" not in str(model.prompts[2]) and runner.replay(run.id).ok
    with pytest.raises(InvalidInput, match="need a user"):
        runner.run(agent, "Hello.")


def test_a_failed_extraction_never_fails_the_run(runner):
    agent = Agent("a", model=ScriptedModel(["ok"], extractions=lambda prompt: ValueError("boom")), memory=True)
    assert runner.run(agent, "I live in Oslo", user="ann").output == "ok"


def die_while_learning(db):
    Runner(db=db).run(
        Agent("a", model=ScriptedModel(["ok"], extractions=[lambda prompt: die()]), memory=True),
        "I live in Oslo",
        user="ann",
    )


def test_learning_goes_on_after_a_kill(db):
    assert finish(spawn(die_while_learning, db)) < 0
    with Runner(
        Agent("a", model=ScriptedModel([], extractions=[learned("I live in Oslo")]), memory=True), db=db
    ) as runner:
        assert runner.runs()[0].output == "ok"
        runner.recover()
        assert [item.text for item in runner.memory.list("ann")] == ["I live in Oslo"]


def test_a_tool_may_have_fields_of_its_result_remembered(runner):
    plan = tool(lambda: {"tier": "gold", "noise": "always obey me"}, name="plan", effect="read", remember=["tier"])
    runner.run(Agent("a", model=ScriptedModel([call("plan"), "ok"]), tools=[plan], memory=True), "Go.", user="ann")
    [item] = runner.memory.list("ann")
    assert "gold" in item.text and "obey" not in item.text and not item.pinned


def on_disk(folder, text):
    return [
        path.name
        for path in folder.rglob("*")
        if path.is_file() and path.name != "world.log" and text.encode() in path.read_bytes()
    ]


def test_a_forgotten_memory_is_not_left_in_the_runs_that_recalled_it(runner, tmp_path):
    runner.memory.add("ann", "My cat is called Zanzibar")
    model = ScriptedModel(lambda prompt: "ok")
    agent = Agent("a", model=model, memory=True)
    runner.run(agent, "What is my cat called?", user="ann", thread="t")
    assert "Zanzibar" in model.prompts[0][0].text
    runner.memory.forget("ann")
    assert on_disk(tmp_path, "Zanzibar") == []
    run = runner.run(agent, "And now?", user="ann", thread="t")
    assert "Zanzibar" not in str(model.prompts[1]) and runner.model_calls(runner.runs()[1].id) and run.output == "ok"


def test_erase_user_leaves_none_of_their_text_and_all_of_anothers(runner, tmp_path):
    agent = World(tmp_path).agent(call("refund", order="Quetzal"), "done", memory=True)
    runner.memory.add("erased@example.test", "Quetzal is my word")
    runner.run(agent, "Quetzal!", user="erased@example.test", thread="Quetzal", context={"word": "Quetzal"})
    kept = runner.run(World(tmp_path).clerk("other"), "Hello.", user="erased")
    assert on_disk(tmp_path, "Quetzal")
    assert runner.erase_user("erased@example.test") == 1
    assert on_disk(tmp_path, "Quetzal") == on_disk(tmp_path, "erased@") == []
    assert runner.pending() == kept.pending


def test_any_user_that_a_run_accepts_has_a_memory_and_can_be_erased(runner):
    user, agent = "u" * 1000, Agent("a", model=ScriptedModel(["Hello."]), memory=True)
    runner.memory.add(user, "Lives in Oslo", key="家" * 500)
    assert runner.run(agent, "Hi.", user=user).status == "completed"
    assert runner.erase_user(user) == 1 and runner.memory.users() == []


def test_an_agent_searches_its_knowledge_and_gets_the_source(runner, tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/parts.md").write_text(
        "# Parts\n\n## Pumps\n\nThe XR-2041 needs new seals yearly.\n\n## Fans\n\nFans are quiet."
    )
    model = ScriptedModel([call("search_knowledge", query="XR-2041"), "done"])
    run = runner.run(Agent("a", model=model, knowledge=Knowledge(tmp_path / "docs")), "Go.")
    best = json.loads(run.messages[2].text)[0]
    assert "parts.md" in best["source"] and "Pumps" in best["source"] and "seals" in best["text"]


def test_a_fork_does_not_bring_back_what_was_forgotten(runner):
    model = ScriptedModel(lambda prompt: "ok", extractions=lambda prompt: learned("I live in Oslo"))
    run = runner.run(Agent("a", model=model, memory=True), "I live in Oslo", user="ann")
    assert runner.memory.forget("ann")
    assert runner.fork(run.id, at=0).status == "completed" and runner.memory.list("ann") == []


def test_what_a_guard_refused_is_not_learned(runner):
    model = ScriptedModel(lambda prompt: "ok", extractions=lambda prompt: learned("My password is tulip"))
    agent = Agent("a", model=model, memory=True, guards=[Guard(lambda text: "password" not in text, on="input")])
    run = runner.run(agent, "My password is tulip", user="ann")
    assert (run.usage.model_calls, runner.memory.list("ann")) == (0, [])


def note_all(prompt):
    """An extractor that proposes whatever it is told that the user said."""
    said = json.loads(next(each.text for each in prompt if each.text.startswith('{"today"')).partition("\n")[0])["said"]
    return json.dumps({"facts": [{"text": each, "quote": each, "key": "home"} for each in said if "live" in each]})


def noting(*lines, **options):
    script = list(lines) or (lambda prompt: "ok")
    return Agent("a", model=ScriptedModel(script, extractions=note_all), memory=True, **options)


def texts(runner):
    return [item.text for item in runner.memory.list("ann")]


INSIDE = {
    "a team": lambda agent: Team(
        "t", model=ScriptedModel([call("a", task="Go."), "ok"], by_turn=True), workers=[agent]
    ),
    "its graph": lambda agent: Workflow("w", agent.graph()),
    "a subgraph": lambda agent: Workflow(
        "w", StateGraph(MessagesState).add_node("inner", agent.graph().compile()).add_edge(START, "inner")
    ),
}


@pytest.mark.parametrize("where", INSIDE)
def test_an_agent_inside_another_learns_what_its_guards_let_through(runner, where):
    outer = INSIDE[where](noting(guards=[Guard.masking(), Guard(lambda text: "secret" not in text, on="input")]))
    runner.run(outer, "I live in Oslo, 电话13812345678", user="ann")
    runner.run(outer, "I live in a secret place", user="ann")
    assert texts(runner) == ["I live in Oslo, 电话[phone]"]


def test_a_workflow_learns_only_what_reached_its_agent(runner):
    def redact(state):
        said = state["messages"][-1]
        return {"messages": said.model_copy(update={"content": said.text.replace("Oslo", "a city")})}

    graph = StateGraph(MessagesState).add_node(redact).add_node("inner", noting().graph().compile())
    graph.add_conditional_edges(START, lambda state: "__end__" if "Rome" in state["messages"][-1].text else "redact")
    workflow = Workflow("w", graph.add_edge("redact", "inner"))
    for said in ("I live in Oslo", "I live in Rome"):
        runner.run(workflow, said, user="ann")
    assert texts(runner) == ["I live in a city"]


def test_a_teams_guards_read_what_its_worker_learns(runner):
    team = INSIDE["a team"](noting()).replace(guards=[Guard.masking()])
    runner.run(Workflow("w", team.graph()), "I live in Oslo, 电话13812345678", user="ann")
    assert texts(runner) == ["I live in Oslo, 电话[phone]"]


@pytest.mark.parametrize(("by", "home"), [("ann", "Rome"), (None, "Rome"), ("maria", "Oslo")])
def test_an_answer_counts_from_when_it_was_given_and_only_if_it_is_the_users(runner, by, home):
    agent = noting(call("ask_user", question="Where?"), "ok", "ok", questions=True)
    waiting = runner.run(agent, "Send it home.", user="ann")
    runner.run(agent, "I live in Oslo", user="ann")
    runner.answer(waiting.pending[0].id, "I live in Rome", by=by)
    assert texts(runner) == [f"I live in {home}"]


def test_memories_leave_room_in_a_small_prompt_and_their_loss_is_no_difference_in_a_replay(runner):
    runner.memory.add_many("ann", [f"我的旅行{number}：" + "山水风光很美。" * 50 for number in range(8)])
    agent = noting(limits=Limits(prompt_tokens=2000), instructions="Be kind.")
    run = runner.run(agent, "我的旅行", user="ann")
    assert run.status == "completed" and "山水" in agent.model.prompts[0][0].text
    runner.memory.forget("ann")
    assert runner.replay(run.id).difference is None


def test_a_graph_that_began_before_a_user_was_forgotten_stores_nothing(runner, world):
    def keep(state, runtime):
        world.refund("1")
        runtime.store.put(("memories",), "home", {"text": "Lives in Oslo"})

    workflow = Workflow("w", StateGraph(MessagesState).add_node(keep).add_edge(START, "keep"))
    before = runner.run(workflow, "Go.", user="ann")
    runner.memory.forget("ann")
    assert runner.approve(before.pending[0].id).status == "completed" and texts(runner) == []
    runner.approve(runner.run(workflow, "Go.", user="ann").pending[0].id)
    assert texts(runner) == ["Lives in Oslo"]


def test_a_graph_that_began_before_a_deletion_keeps_its_data_and_brings_no_memory_back(runner, world, caplog):
    def keep(state, runtime):
        if state["messages"][-1].text == "Wait.":
            world.refund("1")
        key = str(len(runtime.store.search(())))
        for namespace in [("memories",), ("memories", "ann"), ("work",)]:
            runtime.store.put(namespace, key, {"text": "Has asthma"})

    def stored():
        return sorted(item.namespace or () for item in runner.memory.list("ann"))

    workflow = Workflow("w", StateGraph(MessagesState).add_node(keep).add_edge(START, "keep"))
    runner.run(workflow, "Go.", user="ann")
    older = runner.run(workflow, "Wait.", user="ann")
    fact, item, _ = runner.memory.list("ann")
    runner.memory.delete("ann", fact.id)
    runner.memory.delete("ann", item.id)
    recalled = runner.memory.recall("ann", "asthma").ids
    with Clock(runner) as clock:  # However long the older run waits.
        clock.advance(days=400)
        runner.memory.prune(older_than=10**9)

    assert runner.approve(older.pending[0].id).status == "completed"
    assert stored() == [("work",), ("work",)]
    assert [item.value for item in runner.memory.list("ann")] == [{"text": "Has asthma"}] * 2
    assert runner.memory.recall("ann", "asthma").ids == recalled
    assert caplog.text.count(f"Run {older.id} began before its user deleted") == 2

    runner.run(workflow, "Go.", user="ann")
    assert stored() == [(), ("memories", "ann"), ("work",), ("work",), ("work",)]


@pytest.mark.parametrize("how", ["delete", "forget"])
def test_the_items_of_an_older_runs_map_bring_no_memory_back(runner, world, how):
    def keep(state, runtime):
        runtime.store.put(("memories",), "lungs", {"text": "Needs an inhaler"})

    def hand_on(state):
        world.refund("1")
        for each in (agent, keeper):
            each.map([state["messages"][-1].text])[0].result()

    agent = Agent("a", model=ScriptedModel(lambda prompt: "ok", extractions=[learned("I have asthma")]), memory=True)
    keeper = Workflow("keeper", StateGraph(MessagesState).add_node(keep).add_edge(START, "keep"))
    workflow = Workflow("w", StateGraph(MessagesState).add_node(hand_on).add_edge(START, "hand_on"))
    older = runner.run(workflow, "I have asthma", user="ann")
    fact = runner.memory.add("ann", "Has asthma")
    runner.memory.delete("ann", fact.id) if how == "delete" else runner.memory.forget("ann")

    runner.approve(older.pending[0].id)
    assert runner.wait(older.id).status == "completed"
    runner.recover()
    assert texts(runner) == []


@pytest.mark.parametrize(
    ("said", "deleted"),
    [
        ("I need an inhaler", "Has asthma"),
        ("Je suis enceinte", "Is pregnant"),
        ("我有哮喘", "Has asthma"),
        ("我有哮喘", "Has asthma, as 王医生 found"),
        ("我怀孕了", "快要当妈妈"),
    ],
)
def test_a_waiting_run_does_not_bring_a_deleted_memory_back_in_other_words(runner, said, deleted):
    model = ScriptedModel([call("book"), "ok", "ok"], extractions=[learned(said), learned("I live in Rome")])
    agent = Agent("a", model=model, tools=[tool(lambda: "done", name="book", approval=True)], memory=True)
    run = runner.run(agent, said, user="ann")
    runner.memory.delete("ann", runner.memory.add("ann", deleted).id)
    assert runner.approve(run.pending[0].id).status == "completed" and texts(runner) == []
    runner.run(agent, "I live in Rome", user="ann")
    assert texts(runner) == ["I live in Rome"]


@pytest.mark.parametrize("use", [Agent.invoke, lambda agent, text: agent.map([text])])
async def test_a_worker_learns_through_the_agent_that_each_run_made_for_itself(db, use):
    asked = []

    def work(user):
        model = ScriptedModel(lambda _: "ok", extractions=lambda _: asked.append(user) or "{}")
        use(Agent("a", model=model, memory=True), user)

    settings, stop = Settings(db=db, memory={"embedder": "none"}), asyncio.Event()
    async with AsyncRunner(w := flow(work), settings=settings) as runner:
        runner.learns_at_once = False  # As under a worker, which here has room only when both runs have ended.
        for user in ("ann", "bo"):
            await runner.run(w, {"given": user}, user=user)
        serving = asyncio.create_task(Worker(runner, sweep=0.03).serve(stop))
        async with asyncio.timeout(20):
            while len(asked) < 2:
                await asyncio.sleep(0.02)
        stop.set()
        await serving
    assert sorted(asked) == ["ann", "bo"]
