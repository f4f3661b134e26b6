"""For `waypost --app examples.meeting_minutes.app`. The settings come from `MINUTES_*` variables."""

from examples.meeting_minutes.options import Options
from examples.meeting_minutes.pipeline import build

workflows = [build(Options.load())]
