import re
from dataclasses import replace
from html.parser import HTMLParser
from itertools import combinations
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.runnables.graph import Graph
from langgraph.graph import START, StateGraph

from waypost import Agent, Runner, Team, Workflow, tool
from waypost.drawing import Timeline, graph_html, graph_svg, request_html, run_html
from waypost.drawing.text import unseen
from waypost.drawing.timeline import Reading
from waypost.records import Event, moment
from waypost.testing import ScriptedModel, call

MARKUP = '<img src="x"> & $1 or $2'
NAMES = ["__start__", "__end__", "a", "检索资料", "W" * 60, "b", "c", "d", MARKUP]


def graph(edges):
    made = Graph()
    for name in dict.fromkeys(name for edge in edges for name in edge[:2]):
        made.add_node(None, name)
    for source, target, *label in edges:
        made.add_edge(made.nodes[source], made.nodes[target], *label, conditional=bool(label))
    return made


def boxes(svg):
    """Each node's left, top, width and height, by its name."""
    groups = (each for each in ElementTree.fromstring(svg) if each.find("{*}rect") is not None)
    return {
        each.findtext("{*}title"): [float(each.find("{*}rect").get(k)) for k in ("x", "y", "width", "height")]
        for each in groups
    }


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.names, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.names |= {tag, *dict(attrs)}

    def handle_data(self, data):
        self.text += data


@settings(max_examples=100, deadline=None, database=None)
@given(st.lists(st.tuples(*[st.sampled_from(NAMES)] * 2, st.sampled_from([None, "是", MARKUP])), max_size=25))
def test_any_graph_has_every_node_and_edge_in_the_picture_and_no_boxes_overlap(edges):
    svg = graph_svg(diagram := graph(edges))
    root, drawn = ElementTree.fromstring(svg), boxes(svg)
    _, _, width, height = map(float, root.get("viewBox").split())
    assert drawn.keys() == diagram.nodes.keys()
    assert all(x >= 0 and y >= 0 and x + w <= width and y + h <= height for x, y, w, h in drawn.values())
    for (x, y, w, _), (other_x, other_y, other_w, _) in combinations(drawn.values(), 2):
        assert y != other_y or x + w < other_x or other_x + other_w < x
    loops = [source for source, target, _ in edges if source == target]
    assert len(root.findall(".//{*}path[@fill='none']")) == len(edges) - len(loops) + len(set(loops))


def test_an_agents_loop_runs_straight_down_and_fits_a_phone():
    svg = graph_svg(Agent("support", model=ScriptedModel()).diagram())
    spine = [boxes(svg)[name] for name in ("__start__", "plan", "execute", "observe", "reflect")]
    assert [y for _, y, _, _ in spine] == sorted({y for _, y, _, _ in spine})
    assert len({round(x + w / 2) for x, _, w, _ in spine}) == 1
    assert float(ElementTree.fromstring(svg).get("viewBox").split()[2]) <= 320


def test_a_team_shows_its_workers_by_name():
    team = Team("lead", model=ScriptedModel(), workers=[Agent("撰稿人", model=ScriptedModel())])
    assert "撰稿人" in boxes(graph_svg(team.diagram()))


@pytest.mark.parametrize(("lit", "found"), [("b", ["b"]), (None, []), ("gone", [])])
def test_only_the_lit_node_is_highlighted(lit, found):
    root = ElementTree.fromstring(graph_svg(graph([("a", "b")]), lit))
    assert [each.findtext("{*}title") for each in root.findall("{*}g[@aria-current]")] == found


def test_a_chain_longer_than_the_recursion_limit_is_drawn():
    assert len(boxes(graph_svg(graph([(f"n{n}", f"n{n + 1}") for n in range(1100)])))) == 1101


def test_names_stay_text_and_nothing_is_loaded_or_styled():
    diagram = graph([(MARKUP, "nul\x00", MARKUP)])
    assert boxes(graph_svg(diagram)).keys() == {MARKUP, r"nul\x00"}
    assert Page(graph_html(MARKUP, diagram)).names.isdisjoint({"img", "src", "href", "style", "script", "id"})


@pytest.fixture
def runner(db):
    @tool(approval=True)
    def send(text: str) -> str:
        """Send a message."""
        return MARKUP

    script = [call("update_plan", steps=[MARKUP]), call("send", text="x" * 5000 + MARKUP + "\u202e"), MARKUP]
    with Runner(Agent("clerk", model=ScriptedModel(script), tools=[send]), db=db) as made:
        yield made


def test_a_run_shows_the_call_that_decides_it_and_all_of_its_text_stays_text(runner):
    run = runner.run("clerk", MARKUP, user=MARKUP)
    waiting = Page(run_html(run))
    assert "waiting" in waiting.text
    assert f"○ {MARKUP}" in waiting.text

    run = runner.approve(re.search(r'runner\.approve\("(\w+)"\)', waiting.text)[1], by=MARKUP)
    done = Page(run_html(run))
    assert f"Output{MARKUP}" in done.text
    assert f"{run.usage.model_calls} model calls, 1 tool call," in done.text
    decided = Page(request_html(runner.requests(run.id)[0]))
    assert f"approved by {MARKUP}" in decided.text
    assert "runner." not in done.text + decided.text
    assert "img" not in waiting.names | done.names | decided.names


def test_a_request_shows_all_of_its_arguments_and_only_the_verbs_that_fit(runner):
    [request] = runner.run("clerk", "Send it").pending
    text = Page(request_html(request)).text
    assert "x" * 5000 in text
    assert r"$2\u202e" in text
    unknown = Page(request_html(replace(request, kind="unknown_outcome"))).text
    assert set(re.findall(r"runner\.(\w+)", unknown)) == {"resolve"}


def test_a_request_shows_the_characters_that_draw_nothing(runner):
    [request] = runner.run("clerk", "Send it").pending
    html = request_html(replace(request, args={"to": "an\u200bn\u200f\U000e0041"}))
    assert r"an\u200bn\u200f\U000e0041" in Page(html).text


def test_a_workflow_whose_messages_are_plain_data_is_shown(db):
    nodes = StateGraph(dict)
    nodes.add_node("talk", lambda state: {"messages": [MARKUP, {"role": "user", "content": "你好"}]})
    nodes.add_edge(START, "talk")
    with Runner(Workflow("plain", nodes.compile()), db=db) as runner:
        page = Page(run_html(runner.run("plain", {"messages": []})))
    conversation = page.text.partition("Conversation (2)")[2]
    assert MARKUP in conversation and "你好" in conversation and "img" not in page.names


def test_a_picture_in_a_result_is_told_by_its_size():
    data = {
        "key": "k",
        "tool": "look",
        "state": "done",
        "seconds": 1,
        "result": [{"type": "image", "base64": "A" * 4000}],
    }
    (entry,) = Reading([Event("r", 1, moment(0), "tool_finished", None, data)]).entries
    assert entry.detail == [{"type": "image", "base64": "(3,000 bytes)"}]


def test_a_timeline_tells_a_run_in_order_and_knows_what_is_under_way(runner):
    [request] = runner.run("clerk", MARKUP).pending
    events = runner.events(runner.approve(request.id, by="maria", args={"text": "hi"}).id)
    told = [each for each in Reading(events).entries if each.kind not in ("model", "other")]
    labels = ["user", "plan", "approval", "approved", "call", "result", "answer", "completed"]
    assert [each.label for each in told if each.label != "step"] == labels
    decision, call = (next(each for each in told if each.kind == kind) for kind in ("decision", "call"))
    assert (decision.ref, decision.notes, call.args) == (request.id, ("by maria", "changed to"), {"text": "hi"})
    assert list(Reading(events[: call.seq]).busy.values()) == [call]
    assert Reading(events).busy == {}

    page = Page(Timeline(events)._repr_html_())
    assert re.findall(rf"\d\d:\d\d:\d\d ({'|'.join(labels)})", page.text) == labels
    assert MARKUP in page.text and "img" not in page.names


@pytest.mark.parametrize(
    "emoji",
    ["❤️", "⭐️", "👨‍👩‍👧", "👩🏽‍💻", "1️⃣", "🇨🇳", "🩷", "🏴\U000e0067\U000e0062\U000e0065\U000e006e\U000e0067\U000e007f"],
)
def test_an_emoji_is_not_a_hidden_character_and_cannot_carry_one(emoji):
    assert unseen(f"谢谢{emoji}!") == set()
    for hidden in ("\ufe0f\ufe0f", "\u200d", "\U000e0041", "\u202e"):
        assert len(emoji + hidden) - 1 in unseen(f"{emoji}{hidden}a")
