"""A release's unfinished runs of every shape open whole, and end as that release would have ended them."""

import json
import lzma
import os
import secrets
from collections import Counter
from functools import cache
from pathlib import Path
from typing import get_type_hints

import pytest

from tests.databases import disconnect, schema_url
from tests.frozen.office import WORDING, Office, shown
from tests.frozen.shapes import SHAPES
from waypost import Runner

RELEASE = Path(__file__).with_name("0.1.0")


def unpacked(name):
    return lzma.decompress((RELEASE / f"{name}.xz").read_bytes())


@cache
def described(back_end):
    return json.loads(unpacked(f"{back_end}.json"))


@pytest.fixture(scope="module")
def old_sqlite(tmp_path_factory):
    (path := tmp_path_factory.mktemp("frozen") / "old.db").write_bytes(unpacked("sqlite"))
    return str(path)


@pytest.fixture(scope="module")
def old_postgres(postgres_admin):
    name = f"test_{secrets.token_hex(6)}"
    with postgres_admin.transaction():
        postgres_admin.execute(f"CREATE SCHEMA {name}; SET LOCAL search_path = {name}")
        postgres_admin.execute(unpacked("postgres"))
    yield schema_url(os.environ["TEST_POSTGRES_URL"], name)
    disconnect(postgres_admin, name)
    postgres_admin.execute(f"DROP SCHEMA {name} CASCADE")


def as_far_as(old, new):
    """`new` without the fields that were added since `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: as_far_as(old[key], value) for key, value in new.items() if key in old}
    if isinstance(old, list) and isinstance(new, list):
        return [*map(as_far_as, old, new), *new[len(old) :]]
    return new


@pytest.mark.parametrize("name", SHAPES)
def test_a_run_of_a_release_opens_whole_and_finishes_with_nothing_repeated(back_end, name, tmp_path, request):
    frozen, office = described(back_end)[name], Office(tmp_path / "office.log")
    office.path.write_text(frozen["log"])
    with Runner(SHAPES[name].build(office), db=request.getfixturevalue(f"old_{back_end}")) as runner:
        runs = runner.runs(user=name)
        for run, old in zip(runs, frozen["shown"], strict=True):
            new = shown(runner, run.id)
            for part in old:
                assert as_far_as(old[part], new[part]) == old[part], part

        assert office.finish(runner, runs[0]) == frozen["ending"]
        events = frozen["shown"][0]["events"]
        assert as_far_as(events, shown(runner, runs[0].id)["events"][: len(events)]) == events
        assert runner.pending(user=name) == []
        for event in runner.events(runs[0].id):
            fields = get_type_hints(type(event.payload))
            assert event.data.keys() <= fields.keys() and all(hasattr(event.payload, each) for each in fields), event

    effects = Counter(WORDING.sub("", line) for line in office.lines("mail", "ring", "refund", "charge", "book"))
    assert all(count == 1 for count in effects.values()), effects
    for letter in office.lines("mail"):  # Each holds the words that were written for it, if any.
        assert all(f"think {text}" in office.lines("think") for text in letter.split()[2:])
