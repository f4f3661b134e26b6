"""Chooses a file's reader, and runs it in a process of its own.

A small file can unpack to gigabytes, loop for ever or crash a parser. In another process that costs only the file.
"""

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from importlib.util import find_spec
from typing import Self

from waypost.errors import InvalidInput
from waypost.memory.documents.content import Content, Section
from waypost.text_files import read_text

MAX_TEXT_BYTES = 20_000_000
MAX_DOCUMENT_BYTES = 200_000_000
MAX_MEMORY_BYTES = 1_000_000_000
MAX_SECONDS = 60

MARKDOWN = (".md", ".markdown", ".mdx")
TEXT = (*MARKDOWN, ".txt", ".text", ".rst")
FORMATS = {
    ".pdf": "PDF",
    **dict.fromkeys((".docx", ".docm"), "Word"),
    **dict.fromkeys((".html", ".htm", ".xhtml"), "HTML"),
    **dict.fromkeys((".csv", ".tsv"), "CSV"),
    **dict.fromkeys((".xlsx", ".xlsm"), "Excel"),
}
SAVE_AS = {
    **dict.fromkeys((".doc", ".rtf", ".odt", ".wps", ".pages"), ".docx"),
    **dict.fromkeys((".xls", ".xlsb", ".ods", ".et", ".numbers"), ".xlsx"),
    **dict.fromkeys((".ppt", ".pptx", ".odp", ".epub"), ".pdf"),
}
"""Documents that no reader takes, and the format to save each in."""
_IN_THE_EXTRA = {"PDF": "pypdfium2", "Word": "mammoth", "Excel": "openpyxl"}


def suffix_of(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def check_format(path: str) -> None:
    if other := SAVE_AS.get(suffix_of(path)):
        raise InvalidInput(f"{path} is a formatted document of a kind that Waypost does not read. Save it as {other}.")
    if (library := _IN_THE_EXTRA.get(FORMATS.get(suffix_of(path), ""))) and not find_spec(library):
        raise InvalidInput(f"Reading {path} needs the documents extra. Run: pip install 'waypost[documents]'")


class Reader:
    """Reads one file after another. Its process starts with the first that needs it, and ends with the block."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def read(self, path: str) -> Content:
        """Whatever is wrong with the file is reported in the result, and never raised."""
        try:
            check_format(path)
            if suffix_of(path) in FORMATS:
                return self._read_in_process(path)
            return Content([Section(read_text(path, MAX_TEXT_BYTES))])
        except InvalidInput as error:
            return Content(problem=str(error))
        except OSError as error:
            return Content(problem=f"No process could be started to read {path}: {error.strerror}.", is_temporary=True)

    def _read_in_process(self, path: str) -> Content:
        process = self._process = self._process or subprocess.Popen(
            [sys.executable, "-P", "-m", "waypost.memory.documents.process", str(MAX_MEMORY_BYTES)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        assert process.stdin is not None and process.stdout is not None
        timed_out = threading.Event()

        def give_up() -> None:
            timed_out.set()
            process.kill()

        timer = threading.Timer(MAX_SECONDS, give_up)
        timer.daemon = True
        timer.start()
        try:
            process.stdin.write(json.dumps(path).encode() + b"\n")
            process.stdin.flush()
            reply = json.loads(process.stdout.readline())
        except (OSError, ValueError):
            self._stop()
            cause = f"takes more than {MAX_SECONDS} s to read" if timed_out.is_set() else "crashed its reader"
            advice = "It will be tried again. If this goes on, split it or export it again."
            return Content(problem=f"{path} {cause}. {advice}", is_temporary=True)
        finally:
            timer.cancel()
        if reply["problem"]:  # A parser that has failed may hold on to its memory.
            self._stop()
        return Content([Section(**section) for section in reply["sections"]], reply["problem"])

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with suppress(OSError), process:
                process.kill()
