"""Merging the parts' items against a checklist.

The model only says which numbers of the checklist belong together. Code does the merging, and an item that
the model forgets stays as it is. So no reply can drop an item, from the end of the meeting or anywhere else.
"""

from collections.abc import Iterable, Sequence
from typing import get_args

from examples.meeting_minutes.records import Item, Kind, Merge
from examples.meeting_minutes.text import words
from waypost.models.tokens import count_text

Checklist = dict[int, Item]


def checklist(items: Iterable[Item]) -> Checklist:
    """Every item under a number, in the order of the meeting."""
    return dict(enumerate(sorted(items, key=lambda item: item.sources[0].turn), 1))


def pages(items: Checklist, tokens: int) -> list[str]:
    """The checklist as prompts that fit the model, each of one kind. A lone item needs none."""
    found: list[list[str]] = []
    for kind in get_args(Kind):
        used = tokens
        for number, item in items.items():
            if item.kind == kind:
                line = " | ".join(filter(None, [f"{number}. {kind}: {item.text}", item.owner, item.due]))
                if used + count_text(line) > tokens:
                    found.append([])
                    used = 0
                found[-1].append(line)
                used += count_text(line)
    return ["\n".join(page) for page in found if len(page) > 1]


def merged(items: Checklist, merges: Sequence[Merge]) -> list[Item]:
    """The items with repeats joined, and with those that were overturned marked."""
    left = dict(items)
    for change in (change for merge in merges for change in merge.changed):
        old, new = left.get(change.earlier), left.get(change.later)
        if old and new and old.kind == new.kind != "topic" and old.sources[0].turn < new.sources[0].turn:
            left[change.earlier] = old.model_copy(update={"changed_at": new.sources[0]})
    alike: dict[tuple[str, str], list[int]] = {}
    for number, item in items.items():
        alike.setdefault((item.kind, words(item.text)), []).append(number)
    for group in [*(group for merge in merges for group in merge.same), *alike.values()]:
        first, *others = sorted(left.keys() & group) or [0]
        for number in others:
            if _can_join(left[first], left[number]):
                left[first] = _joined(left[first], left.pop(number))
    return list(left.values())


def _can_join(one: Item, other: Item) -> bool:
    """Two owners or two dates make two items, whatever the model thinks."""
    pairs = [(one.owner or one.outsider, other.owner or other.outsider), (one.due, other.due)]
    differ = any(a and b and words(a) != words(b) for a, b in pairs)
    return one.kind == other.kind and not (differ or one.changed_at or other.changed_at)


def _joined(earlier: Item, later: Item) -> Item:
    return Item(
        kind=later.kind,
        text=later.text,
        sources=[*earlier.sources, *(each for each in later.sources if each not in earlier.sources)],
        owner=later.owner or earlier.owner,
        owner_confirmed=later.owner_confirmed or earlier.owner_confirmed,
        outsider=later.outsider or earlier.outsider,
        due=later.due or earlier.due,
        due_confirmed=later.due_confirmed or earlier.due_confirmed,
    )
