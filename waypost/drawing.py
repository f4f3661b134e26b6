"""Pictures of graphs, runs and requests: inline SVG and HTML with no script, style or network.

Everything is drawn in the colour of the text around it, so it suits light and dark pages alike.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from html import escape
from itertools import pairwise
from statistics import fmean
from typing import TYPE_CHECKING, Any

from waypost.plain import as_text, plain, shorten

if TYPE_CHECKING:
    from langchain_core.messages import BaseMessage
    from langchain_core.runnables.graph import Edge, Graph

    from waypost.records import Request, Run

START, END = "__start__", "__end__"
BOX, BEND, GAP, MARGIN, LOOP, ARROW = 32, 18, 16, 6, 24, 7
NAME_SIZE, LABEL_SIZE, MAX_NAME = 14, 11, 28
ACCENT = "#2f81f7"
SWEEPS = 8

MAX_MESSAGES, MAX_TEXT = 30, 2_000
STEP_MARKS = {"pending": "○", "running": "◐", "done": "●", "failed": "✕"}
DECISIONS = {
    "approval": ("approve({id})", 'reject({id}, reason="…")'),
    "question": ('answer({id}, "…")', "reject({id})"),
    "stuck": ("approve({id})", 'answer({id}, "…")', "reject({id})"),
    "unknown_outcome": (
        'resolve({id}, "happened", result="…")',
        'resolve({id}, "retry")',
        'resolve({id}, "abandon")',
    ),
}
_JOINERS = "\u200c\u200d"


def _is_hidden(character: str) -> bool:
    """XML cannot hold most controls, and a mark that draws nothing can hide text or make an amount read backwards."""
    is_control = unicodedata.category(character) in ("Cc", "Cf", "Cs") or character in "\ufffe\uffff"
    return is_control and character not in f"\t\n\r{_JOINERS}"


def _text(text: str) -> str:
    return escape("".join(ascii(each)[1:-1] if _is_hidden(each) else each for each in text))


# Layout, after Sugiyama: put nodes in rows, order each row so that few edges cross, then straighten.


@dataclass(eq=False)
class _Spot:
    """A place in a row: a node's box, or a point that an edge passes through."""

    row: int
    width: float = 0
    height: float = 0
    label: str = ""
    loop: float = 0
    """The room kept on its right for an edge to itself."""
    x: float = 0
    y: float = 0
    above: "list[_Spot]" = field(default_factory=list)
    below: "list[_Spot]" = field(default_factory=list)


def _width(text: str, size: int) -> float:
    """Room for text in any sans-serif font. No font is at hand to measure, so this errs on the wide side."""
    wide = (unicodedata.east_asian_width(each) in "WF" or each in "mwMW…" for each in text)
    return size * sum(
        1 if is_wide else 0.74 if each.isupper() else 0.6 for each, is_wide in zip(text, wide, strict=True)
    )


def _edge_label(edge: "Edge") -> str:
    return "" if edge.data is None else shorten(str(edge.data), MAX_NAME)


def _ranks(diagram: "Graph") -> dict[str, int]:
    """Each node's longest distance from the start, leaving out the edges that close a cycle."""
    targets: dict[str, list[str]] = {name: [] for name in diagram.nodes}
    # Edges that are always taken come first, so that the main path is the one that runs downward.
    for edge in sorted(diagram.edges, key=lambda each: each.conditional):
        targets[edge.source].append(edge.target)
    seen: set[str] = set()
    finished: dict[str, int] = {}
    stack = [("", iter(sorted(targets, key=lambda name: name != START)))]
    while stack:
        name, rest = stack[-1]
        if (target := next((each for each in rest if each not in seen), None)) is not None:
            seen.add(target)
            stack.append((target, iter(targets[target])))
        else:
            stack.pop()
            if stack:
                finished[name] = len(finished)
    ranks = dict.fromkeys(targets, 0)
    for name in reversed(finished):
        for target in targets[name]:
            if finished[target] < finished[name]:
                ranks[target] = max(ranks[target], ranks[name] + 1)
    if END in ranks and not targets[END]:
        ranks[END] = max(ranks.values())
    return ranks


def _route(edge: "Edge", boxes: dict[str, _Spot]) -> list[_Spot]:
    """The spots of an edge, from the top down. Boxes are in even rows, which leaves odd rows for labels."""
    top, bottom = sorted((boxes[edge.source], boxes[edge.target]), key=lambda box: box.row)
    route = [top, *(_Spot(row) for row in range(top.row + 1, bottom.row)), bottom]
    if label := _edge_label(edge):
        near = route[1] if top is boxes[edge.source] else route[-2]
        near.label, near.width, near.height = label, _width(label, LABEL_SIZE) + 4, LABEL_SIZE + 5
    for upper, lower in pairwise(route):
        upper.below.append(lower)
        lower.above.append(upper)
    return route


def _crossings(rows: list[list[_Spot]]) -> int:
    count = 0
    for upper, lower in pairwise(rows):
        place = {spot: number for number, spot in enumerate(lower)}
        ends = [end for spot in upper for end in sorted(place[each] for each in spot.below)]
        count += sum(later < end for at, end in enumerate(ends) for later in ends[at + 1 :])
    return count


def _untangled(rows: list[list[_Spot]]) -> list[list[_Spot]]:
    """The order with the fewest crossings, of those met while sorting each row by its neighbours."""
    tried = []
    for sweep in range(SWEEPS):
        downward = sweep % 2 == 0
        for settled, row in pairwise(rows if downward else rows[::-1]):
            place = {spot: (number + 0.5) / len(settled) for number, spot in enumerate(settled)}
            for number, spot in enumerate(row):
                near = [place[each] for each in (spot.above if downward else spot.below)]
                spot.x = fmean(near) if near else (number + 0.5) / len(row)
            row.sort(key=lambda spot: spot.x)
        tried.append([row[:] for row in rows])
    return min(tried, key=_crossings)


def _columns(rows: list[list[_Spot]], routes: list[list[_Spot]]) -> dict[_Spot, _Spot]:
    """Stack the spots that go in a straight line, and name each stack by its top. No two stacks cross."""
    place = {spot: number for row in rows for number, spot in enumerate(row)}
    long = [[link] for route in routes for link in pairwise(route[1:-1])]
    # A short edge that leads on to more is on the main path, rather than a branch off it.
    short = sorted((route for route in routes if len(route) == 3), key=lambda route: not route[-1].below)
    links: dict[int, list[tuple[_Spot, _Spot]]] = defaultdict(list)
    for wanted in [*long, *(list(pairwise(each)) for each in short)]:
        if all(
            (place[upper] - place[other]) * (place[lower] - place[under]) > 0
            for upper, lower in wanted
            for other, under in links[upper.row]
        ):
            for upper, lower in wanted:
                links[upper.row].append((upper, lower))
    tops = {spot: spot for spot in place}
    for number in sorted(links):
        tops |= {lower: tops[upper] for upper, lower in links[number]}
    return tops


def _spread(rows: list[list[_Spot]], tops: dict[_Spot, _Spot]) -> None:
    """Pack the columns to the left, then let each drift toward what it is joined to, if there is room."""
    before: dict[_Spot, dict[_Spot, float]] = {top: {} for top in tops.values()}
    after: dict[_Spot, dict[_Spot, float]] = {top: {} for top in before}
    for left, right in (pair for row in rows for pair in pairwise(row)):
        one, other = tops[left], tops[right]
        apart = max((left.width + right.width) / 2 + left.loop + GAP, after[one].get(other, 0))
        after[one][other] = before[other][one] = apart
    joined: dict[_Spot, list[_Spot]] = defaultdict(list)
    for spot, top in tops.items():
        joined[top] += [tops[each] for each in spot.above + spot.below if tops[each] is not top]
    order = list(TopologicalSorter(before).static_order())
    for top in order:
        top.x = max((other.x + apart for other, apart in before[top].items()), default=0)
    for sweep in range(4 * SWEEPS):
        for top in order[:: 1 if sweep % 2 else -1]:
            wanted = fmean([other.x for other in joined[top]] or [top.x])
            wanted = min([wanted, *(other.x - apart for other, apart in after[top].items())])
            top.x = max([wanted, *(other.x + apart for other, apart in before[top].items())])
    for spot, top in tops.items():
        spot.x = top.x


def _arrange(boxes: Iterable[_Spot], routes: list[list[_Spot]]) -> tuple[float, float]:
    """Give every spot its centre, and return the size of the picture."""
    spots = [*boxes, *(spot for route in routes for spot in route[1:-1])]
    by_row: dict[int, list[_Spot]] = defaultdict(list)
    for spot in spots:
        by_row[spot.row].append(spot)
    rows = _untangled([by_row[number] for number in sorted(by_row)])
    _spread(rows, _columns(rows, routes))
    left = min((spot.x - spot.width / 2 for spot in spots), default=0) - MARGIN
    y: float = MARGIN
    for row in rows:
        height = max(spot.height for spot in row)
        for spot in row:
            spot.x, spot.y, spot.height = spot.x - left, y + height / 2, height
        y += height + BEND + min(len(row), 12)
    width = max((spot.x + spot.width / 2 + spot.loop for spot in spots), default=0)
    return width + MARGIN, max((spot.y + spot.height / 2 for spot in spots), default=0) + MARGIN


def _port(box: _Spot, side: list[_Spot], toward: _Spot) -> float:
    """Where an edge meets a box. Each has its own place, in the order in which they arrive."""
    order = sorted(side, key=lambda spot: spot.x)
    straight = [number for number, spot in enumerate(order) if spot.x == box.x]
    middle = straight[0] if straight else sum(spot.x < box.x for spot in order) - 0.5
    step = min(GAP, (box.width - GAP) / 2 / max(middle, len(side) - 1 - middle, 1))
    return box.x + step * (order.index(toward) - middle)


def _arrow(path: str, tip: str, edge: "Edge") -> str:
    # A marker would need an id, and ids clash when a page holds two pictures.
    dashes = ' stroke-dasharray="4 3"' if edge.conditional else ""
    return f'<path d="{path}" fill="none" stroke="currentColor" stroke-width="1.2"{dashes}/><path d="{tip}z"/>'


def _words(text: str, x: float, y: float, size: int) -> str:
    return f'<text x="{x:.1f}" y="{y + size * 0.35:.1f}" font-size="{size}">{_text(text)}</text>'


def _edge_svg(edge: "Edge", route: list[_Spot], *, downward: bool) -> str:
    top, *between, bottom = route
    points = [
        (_port(top, top.below, route[1]), top.y + BOX / 2),
        *((spot.x, spot.y + side * spot.height / 2) for spot in between for side in (-1, 1)),
        (_port(bottom, bottom.above, route[-2]), bottom.y - BOX / 2),
    ]
    labelled = next((spot for spot in between if spot.label), None)
    if len(between) == 1 and not labelled:
        del points[1:-1]
    if not downward:
        points.reverse()
    (x, y), back = points[-1], -ARROW if downward else ARROW
    points[-1] = (x, y + back)
    path = "M{:.1f} {:.1f}".format(*points[0])
    for (x0, y0), (x1, y1) in pairwise(points):
        middle = (y0 + y1) / 2
        if labelled and abs(middle - labelled.y) < 1:
            path += f"M{x1:.1f} {y1:.1f}"
        elif y0 != y1:
            path += f"C{x0:.1f} {middle:.1f} {x1:.1f} {middle:.1f} {x1:.1f} {y1:.1f}"
    drawn = _arrow(path, f"M{x:.1f} {y:.1f}l-3.5 {back}h7", edge)
    return drawn + _words(labelled.label, labelled.x, labelled.y, LABEL_SIZE) if labelled else drawn


def _loop_svg(edge: "Edge", box: _Spot) -> str:
    x, label = box.x + box.width / 2, _edge_label(edge)
    path = f"M{x:.1f} {box.y - 8:.1f}c{LOOP + 4} -6 {LOOP + 4} 16 {ARROW} 16"
    drawn = _arrow(path, f"M{x:.1f} {box.y + 8:.1f}l{ARROW} -3.5v7", edge)
    return drawn + _words(label, x + (LOOP + box.loop) / 2, box.y, LABEL_SIZE) if label else drawn


def _box_svg(box: _Spot, name: str, *, is_lit: bool) -> str:
    paint = (
        f'fill="{ACCENT}" fill-opacity=".25" stroke="{ACCENT}" stroke-width="2.5"'
        if is_lit
        else 'fill-opacity=".06" stroke="currentColor" stroke-opacity=".6"'
    )
    current = ' aria-current="step"' if is_lit else ""
    return (
        f"<g{current}><title>{_text(name)}</title>"
        f'<rect x="{box.x - box.width / 2:.1f}" y="{box.y - BOX / 2:.1f}" width="{box.width:.1f}" '
        f'height="{BOX}" rx="{BOX // 2 if name in (START, END) else 6}" {paint}/>'
        f"{_words(box.label, box.x, box.y, NAME_SIZE)}</g>"
    )


def graph_svg(diagram: "Graph", lit: str | None = None) -> str:
    """A graph as inline SVG, with conditional edges dashed and the node whose id is `lit` highlighted."""
    boxes = {}
    for name, rank in _ranks(diagram).items():
        label = name.strip("_") if name in (START, END) else shorten(diagram.nodes[name].name, MAX_NAME)
        boxes[name] = _Spot(2 * rank, max(64, _width(label, NAME_SIZE) + 24), BOX, label)
    loops = {edge.source: edge for edge in diagram.edges if edge.source == edge.target}
    for name, edge in loops.items():
        boxes[name].loop = LOOP + 4 + _width(_edge_label(edge), LABEL_SIZE)
    routes = [(edge, _route(edge, boxes)) for edge in diagram.edges if edge.source != edge.target]
    width, height = _arrange(boxes.values(), [route for _, route in routes])
    arrows = [_edge_svg(edge, route, downward=route[0] is boxes[edge.source]) for edge, route in routes]
    arrows += [_loop_svg(edge, boxes[name]) for name, edge in loops.items()]
    nodes = [_box_svg(box, diagram.nodes[name].name, is_lit=name == lit) for name, box in boxes.items()]
    summary = "A graph of " + ", ".join(box.label for box in boxes.values())
    summary += f"; now at {boxes[lit].label}" if lit in boxes else ""
    # With its height fixed and its width free, it shrinks on a narrow page and does not grow on a wide one.
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width:.0f} {height:.0f}" width="100%" '
        f'height="{height:.0f}" preserveAspectRatio="xMidYMin" role="img" aria-label="{_text(summary)}" '
        'fill="currentColor" font-family="system-ui, sans-serif" text-anchor="middle">'
        f'<g opacity=".75">{"".join(arrows)}</g>{"".join(nodes)}</svg>'
    )


# Notebooks


def _card(*parts: str) -> str:
    # Without these classes, a notebook typesets whatever stands between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _code(value: Any) -> str:
    return f"<code>{_text(as_text(plain(value)))}</code>"


def _lines(text: str) -> str:
    return "<br>".join(_text(line) for line in text.split("\n"))


def _facts(rows: Iterable[tuple[str, str]]) -> str:
    """A list of terms, each with its HTML. A notebook would align a table's text to the right."""
    return "<dl>" + "".join(f"<dt>{_text(term)}</dt><dd>{html}</dd>" for term, html in rows if html) + "</dl>"


def _request(request: "Request") -> str:
    is_open = request.state == "open"
    title = request.kind.replace("_", " ").capitalize()
    decided = f"{request.state} by {request.decided_by}" if request.decided_by else request.state
    calls = ("runner." + call.format(id=f'"{request.id}"') for call in DECISIONS[request.kind])
    expires = request.expires_at if is_open else None
    facts = [
        ("Worker", _text(request.worker or "")),
        ("Tool", _code(request.tool) if request.tool else ""),
        # Never shortened: this is what a person approves.
        ("Arguments" if request.tool else "Details", "" if request.args is None else _code(request.args)),
        ("Reason", _lines(request.reason)),
        ("Expires", f"{expires:%Y-%m-%d %H:%M:%S %Z}" if expires else ""),
        ("Decide with", "<br>".join(map(_code, calls)) if is_open else ""),
    ]
    return f"<p><b>{title}</b> {_code(request.id)} · {_text(decided)}</p>{_facts(facts)}"


def _message(message: "BaseMessage") -> tuple[str, str]:
    if not hasattr(message, "content"):  # A user's own graph may keep anything under `messages`.
        return "Message", _lines(shorten(as_text(plain(message)), MAX_TEXT))
    speaker = {"human": "User", "ai": "Agent", "tool": message.name or "Tool"}.get(message.type, "System")
    said = [_lines(shorten(message.text, MAX_TEXT))] if message.text else []
    for call in getattr(message, "tool_calls", ()):
        said.append(f"calls {_code(call['name'])} {_code(shorten(as_text(plain(call['args'])), MAX_TEXT))}")
    return speaker, "<br>".join(said)


def _conversation(messages: "Sequence[BaseMessage]", *, unfolded: bool) -> str:
    if not messages:
        return ""
    shown = messages[-MAX_MESSAGES:]
    count = f"the last {len(shown)} of {len(messages)}" if len(shown) < len(messages) else len(shown)
    summary = f"<summary>Conversation ({count})</summary>"
    return f"<details{' open' if unfolded else ''}>{summary}{_facts(map(_message, shown))}</details>"


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def run_html(run: "Run") -> str:
    """A run for a notebook: its status, plan and usage, what it waits for, and its conversation."""
    usage = run.usage
    used = [
        _counted(usage.model_calls, "model call"),
        _counted(usage.tool_calls, "tool call"),
        _counted(usage.tokens, "token"),
        *([f"${usage.cost:.4f}"] if usage.cost else []),
    ]
    output = "" if run.output is None else shorten(as_text(plain(run.output)), MAX_TEXT)
    facts = [
        ("User", _text(run.user or "")),
        ("Plan", "<br>".join(f"{STEP_MARKS[s.state]} {_text(s.title)} <i>{s.state}</i>" for s in run.plan)),
        ("Output", _lines(output)),
        ("Error", _lines(run.error or "")),
        ("Usage", " · ".join(used)),
    ]
    return _card(
        f"<p><b>{_text(run.workflow)}</b> run {_code(run.id)} · <b>{_text(run.status)}</b></p>",
        _facts(facts),
        *(f"<blockquote>{_request(request)}</blockquote>" for request in run.pending),
        _conversation(run.messages, unfolded=not run.pending),
    )


def request_html(request: "Request") -> str:
    """A request for a notebook, with the calls that decide it."""
    return _card(_request(request))


def graph_html(name: str, diagram: "Graph") -> str:
    """An agent, a team or a workflow for a notebook."""
    return _card(f'<p align="center"><b>{_text(name)}</b></p>', graph_svg(diagram))
