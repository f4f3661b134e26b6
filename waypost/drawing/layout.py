"""Where a graph's nodes and edges go.

After Sugiyama: put nodes in rows, order each row so that few edges cross, then straighten.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from itertools import pairwise
from statistics import fmean
from typing import TYPE_CHECKING

from waypost.plain import shorten

if TYPE_CHECKING:
    from langchain_core.runnables.graph import Edge, Graph

START, END = "__start__", "__end__"
BEND, GAP, MARGIN = 18, 16, 6
LABEL_SIZE, MAX_NAME = 11, 28
SWEEPS = 8


@dataclass(eq=False)
class Spot:
    """A place in a row: a node's box, or a point that an edge passes through."""

    row: int
    width: float = 0
    height: float = 0
    label: str = ""
    loop: float = 0
    """The room kept on its right for an edge to itself."""
    x: float = 0
    y: float = 0
    above: "list[Spot]" = field(default_factory=list)
    below: "list[Spot]" = field(default_factory=list)


def text_width(text: str, size: int) -> float:
    """Room for text in any sans-serif font. No font is at hand to measure, so this errs on the wide side."""
    wide = (unicodedata.east_asian_width(each) in "WF" or each in "mwMW…" for each in text)
    return size * sum(
        1 if is_wide else 0.74 if each.isupper() else 0.6 for each, is_wide in zip(text, wide, strict=True)
    )


def edge_label(edge: "Edge") -> str:
    return "" if edge.data is None else shorten(str(edge.data), MAX_NAME)


def ranked(diagram: "Graph") -> dict[str, int]:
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


def routed(edge: "Edge", boxes: dict[str, Spot]) -> list[Spot]:
    """The spots of an edge, from the top down. Boxes are in even rows, which leaves odd rows for labels."""
    top, bottom = sorted((boxes[edge.source], boxes[edge.target]), key=lambda box: box.row)
    route = [top, *(Spot(row) for row in range(top.row + 1, bottom.row)), bottom]
    if label := edge_label(edge):
        near = route[1] if top is boxes[edge.source] else route[-2]
        near.label, near.width, near.height = label, text_width(label, LABEL_SIZE) + 4, LABEL_SIZE + 5
    for upper, lower in pairwise(route):
        upper.below.append(lower)
        lower.above.append(upper)
    return route


def _crossings(rows: list[list[Spot]]) -> int:
    count = 0
    for upper, lower in pairwise(rows):
        place = {spot: number for number, spot in enumerate(lower)}
        ends = [end for spot in upper for end in sorted(place[each] for each in spot.below)]
        count += sum(later < end for at, end in enumerate(ends) for later in ends[at + 1 :])
    return count


def _untangled(rows: list[list[Spot]]) -> list[list[Spot]]:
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


def _columns(rows: list[list[Spot]], routes: list[list[Spot]]) -> dict[Spot, Spot]:
    """Stack the spots that go in a straight line, and name each stack by its top. No two stacks cross."""
    place = {spot: number for row in rows for number, spot in enumerate(row)}
    long = [[link] for route in routes for link in pairwise(route[1:-1])]
    # A short edge that leads on to more is on the main path, rather than a branch off it.
    short = sorted((route for route in routes if len(route) == 3), key=lambda route: not route[-1].below)
    links: dict[int, list[tuple[Spot, Spot]]] = defaultdict(list)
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


def _spread(rows: list[list[Spot]], tops: dict[Spot, Spot]) -> None:
    """Pack the columns to the left, then let each drift toward what it is joined to, if there is room."""
    before: dict[Spot, dict[Spot, float]] = {top: {} for top in tops.values()}
    after: dict[Spot, dict[Spot, float]] = {top: {} for top in before}
    for left, right in (pair for row in rows for pair in pairwise(row)):
        one, other = tops[left], tops[right]
        apart = max((left.width + right.width) / 2 + left.loop + GAP, after[one].get(other, 0))
        after[one][other] = before[other][one] = apart
    joined: dict[Spot, list[Spot]] = defaultdict(list)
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


def arrange(boxes: Iterable[Spot], routes: list[list[Spot]]) -> tuple[float, float]:
    """Give every spot its centre, and return the size of the picture."""
    spots = [*boxes, *(spot for route in routes for spot in route[1:-1])]
    by_row: dict[int, list[Spot]] = defaultdict(list)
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
