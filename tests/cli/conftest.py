import io
import sys

import pytest

from tests.cli.support import DESK, Result
from waypost.cli import main


@pytest.fixture
def waypost(capsys, monkeypatch, tmp_path):
    """Call the command line in this process, and undo what a program may do to one."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)

    def call(*args, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as stopped:
            main(args)
        return Result(stopped.value.code or 0, *capsys.readouterr())

    yield call
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def desk(waypost, monkeypatch):
    """The same, with desk.py as the app."""
    monkeypatch.setenv("WAYPOST_APP", DESK)
    return waypost


@pytest.fixture
def waiting(desk):
    """Start a run that stops at a request, and return the ids of both."""

    def start(*args):
        result = desk("run", *args, "--json")
        assert result.code == 3, result
        return result.json["id"], result.json["pending"][0]["id"]

    return start
