"""A scripted note-taker, and small helpers, for the tests of the minutes pipeline."""

import re
from pathlib import Path

from examples.meeting_minutes.options import Options
from examples.meeting_minutes.pipeline import build
from examples.meeting_minutes.records import Merge, Note, Notes
from waypost.testing import ScriptedModel

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "examples/meeting_minutes/samples"
WEEKLY = (SAMPLES / "weekly.txt").read_text()
NO_MERGE = Merge(same=[], changed=[])


def note(kind, turn, quote, text="A note.", **more):
    return Note(kind=kind, turn=turn, quote=quote, text=text, **more)


WEEKLY_NOTES = Notes(
    notes=[
        note("topic", 1, "the pre-order launch", "The pre-order launch."),
        note("decision", 3, "the launch moves to 12 May", "The launch moves to 12 May."),
        note("action", 4, "can you tell the shops", "Tell the shops.", owner="Mia", due="by Friday"),
        note("risk", 6, "nobody has seen the new prices", "The new prices are unknown."),
    ]
)


def lines_in(prompt):
    """The (turn, speaker, words) that a prompt shows the model. A checklist has none."""
    return [(int(n), who, said) for n, who, said in re.findall(r"^\[(\d+)\] (.*?): (.*)$", prompt[-1].text, re.M)]


def first_and_last(prompt):
    """Notes a part's first line as a topic and its last as a decision, and merges nothing."""
    if not (lines := [line for line in lines_in(prompt) if re.search(r"[^\W_]", line[2])]):
        return NO_MERGE
    ends = {"topic": lines[0], "decision": lines[-1]}
    return Notes(notes=[note(kind, n, said, f"Point {n}.") for kind, (n, _, said) in ends.items()])


def pipeline(script, **options):
    model = script if isinstance(script, ScriptedModel) else ScriptedModel(script)
    return build(Options(**options), model)


def approve_all(runner, run):
    while run.status == "waiting":
        run = runner.approve(run.pending[0].id)
    return run.result()
