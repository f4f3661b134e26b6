"""Running the command line: in this process, in another, and on a terminal."""

import json
import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pexpect

DESK = str(Path(__file__).with_name("desk.py"))
CHATS = str(Path(__file__).with_name("chats.py"))
COMMAND = [sys.executable, "-m", "waypost"]
REFUND = ["refund", {"order_id": "1042", "amount": 100}]
PATIENCE = 120


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def refused(self, *words):
        """Bad input: one line that has these words, and no result."""
        assert (self.code, self.out) == (2, ""), self
        assert self.err.startswith("Error: ") and self.err.count("\n") == 1, self.err
        assert all(word in self.err for word in words), self.err


def script(*turns):
    return json.dumps(turns)


def effects():
    path = Path("effects.txt")
    return path.read_text(encoding="utf-8").splitlines() if path.exists() else []


def heed_ctrl_c():
    """A suite that was started in the background ignores SIGINT, and its children would too."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def terminal(*args, columns=100, **variables):
    env = os.environ | {"TERM": "xterm-256color", "NO_COLOR": "1"} | variables
    env.pop("COLUMNS", None)
    child = pexpect.spawn(
        COMMAND[0],
        [*COMMAND[1:], *args],
        env=env,
        encoding="utf-8",
        timeout=PATIENCE,
        dimensions=(40, columns),
        preexec_fn=heed_ctrl_c,
    )
    child.delaybeforesend = None
    return child


def say(child, question, reply):
    child.expect_exact(question)
    child.sendline(reply)


def finish(child):
    child.expect(pexpect.EOF)
    child.wait()
    return child.exitstatus


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
