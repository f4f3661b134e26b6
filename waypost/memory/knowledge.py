"""A knowledge base: text and Markdown files, read as passages that can be cited."""

import logging
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from waypost.errors import InvalidInput
from waypost.memory.inputs import check_name, clean
from waypost.plain import digest

SUFFIXES = (".md", ".markdown", ".mdx", ".txt", ".text", ".rst")
# These can be valid UTF-8 without being plain text.
_DOCUMENTS = (".pdf", ".rtf", ".doc")
MAX_FILE_BYTES = 20_000_000

log = logging.getLogger("waypost.memory")


@dataclass(frozen=True, slots=True)
class Passage:
    """A part of a document, with the path of headings that leads to it."""

    text: str
    source: str
    headings: tuple[str, ...] = ()

    @property
    def citation(self) -> str:
        return " > ".join((self.source, *self.headings))


class Knowledge:
    """Documents for an agent to search and cite. Nothing is read until they are first needed.

    The documents are the truth, so a change to them is picked up at the next search. `name` keeps the stored
    vectors when the paths move.
    """

    def __init__(self, *paths: str | os.PathLike[str], name: str | None = None) -> None:
        self._name = None if name is None else check_name("name", name)
        self._roots: dict[Path, None] = {}
        self._texts: dict[str, str] = {}
        self._read: dict[str, tuple[object, list[Passage]]] | None = None
        self._lock = threading.Lock()
        for path in paths:
            self.add(path)

    def __repr__(self) -> str:
        return f"Knowledge({', '.join(map(repr, [*map(str, self._roots), *self._texts]))})"

    @property
    def name(self) -> str:
        """As given, or else derived from the first path or text."""
        return self._name or digest(clean(str(next(iter([*self._roots, *self._texts]), ""))), size=8)

    def add(self, path: str | os.PathLike[str]) -> "Knowledge":
        """Add a file, or a folder's text and Markdown files at any depth."""
        root = _absolute(path)
        if not os.path.exists(root):
            raise InvalidInput(f"There is no file or folder {root!s:.200}. Check the path; for text, use add_text.")
        if root.suffix.lower() in _DOCUMENTS and root.is_file():
            raise InvalidInput(f"{root} is a formatted document. Save it as UTF-8 text or Markdown.")
        self._roots = {**self._roots, root: None}
        return self

    def add_text(self, text: str, source: str | None = None) -> "Knowledge":
        """Add text or Markdown, cited as `source`. It replaces an earlier text of that source."""
        if not isinstance(text, str) or len(text) > MAX_FILE_BYTES:
            raise InvalidInput(f"add_text takes text of up to {MAX_FILE_BYTES:,} characters. Decode or split it.")
        text = clean(text)
        source = f"text-{digest(text, size=4)}" if source is None else check_name("source", source)
        self._texts = {**self._texts, source: text}
        return self

    def remove(self, what: str | os.PathLike[str]) -> "Knowledge":
        """Take out a path that was added, or the text of a source."""
        root = _absolute(what)
        if what not in self._texts and root not in self._roots:
            raise InvalidInput(f"{what} was not added to {self!r}. Give a path or source as it was added.")
        self._texts = {source: text for source, text in self._texts.items() if source != what}
        self._roots = {each: None for each in self._roots if each != root}
        return self

    def passages(self) -> tuple[tuple[object, ...], list[Passage]]:
        """A version of the documents, and all their passages. This blocks, and reads only what changed."""
        from waypost.memory.splitting import split

        with self._lock:
            read: dict[str, tuple[object, list[Passage]]] = {}
            for source, origin, stamp in self._documents():
                if (known := (self._read or {}).get(source)) is None or known[0] != stamp:
                    text = origin if isinstance(origin, str) else _read_file(origin)
                    known = stamp, [Passage(part, source, headings) for headings, part in split(text)]
                read[source] = known
            if self._roots and read != self._read and not any(passages for _, passages in read.values()):
                log.warning("%r holds no text. In a folder, only %s files are read.", self, ", ".join(SUFFIXES))
            self._read = read
        version = tuple((source, stamp) for source, (stamp, _) in read.items())
        return version, [passage for _, passages in read.values() for passage in passages]

    def _documents(self) -> Iterator[tuple[str, str | Path, object]]:
        yield from ((source, text, text) for source, text in self._texts.items())
        sources = set(self._texts)
        seen: set[Path] = set()
        for root in self._roots:
            for file in _files(root):
                try:
                    status = file.stat()
                except OSError:
                    continue  # Removed since it was listed.
                if file not in seen:
                    seen.add(file)
                    # A citation goes to the model and the user, so it shows no more of the path than it must.
                    names = (clean(file.relative_to(base).as_posix()) for base in root.parents)
                    source = next((name for name in names if name not in sources), clean(str(file)))
                    sources.add(source)
                    yield (
                        source,
                        file,
                        (status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino),
                    )


def _absolute(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InvalidInput(f"{path!r:.60} is not a path. Give each file or folder as one argument.")
    return Path(os.path.abspath(os.path.expanduser(path)))


def _files(root: Path) -> Iterator[Path]:
    if root.is_file():
        yield root
        return
    for folder, inner, names in os.walk(root, onerror=_unreadable):
        inner[:] = sorted(name for name in inner if not name.startswith(".") and name != "__MACOSX")
        for name in sorted(names):
            file = Path(folder, name)
            # A link must not lead the agent to files outside the folder that it was given.
            wanted = name.lower().endswith(SUFFIXES) and not name.startswith((".", "~$")) and file.is_file()
            if wanted and (not file.is_symlink() or file.resolve().is_relative_to(root.resolve())):
                yield file


def _unreadable(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise InvalidInput(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from None


def _read_file(file: Path) -> str:
    from charset_normalizer import from_bytes

    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        _unreadable(error)
        return ""
    if len(data) > MAX_FILE_BYTES:
        raise InvalidInput(f"{file} is larger than {MAX_FILE_BYTES // 10**6} MB. Split it into smaller files.")
    # Unicode only: a guess among legacy code pages can be wrong with no sign of it.
    text = from_bytes(data, cp_isolation=["utf_8", "utf_16", "utf_32"], threshold=1e9).best()
    if text is None or "\0" in str(text):
        raise InvalidInput(
            f"{file} is not UTF-8 text: it has another encoding (such as GBK, Windows-1252, or UTF-16 with "
            "no byte-order mark) or holds NUL bytes. Save it as UTF-8 text or Markdown."
        )
    return str(text)
