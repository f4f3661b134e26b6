"""A knowledge base: documents, read as passages that can be cited."""

import logging
import math
import os
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from waypost.errors import InvalidInput
from waypost.memory.documents import reading
from waypost.memory.documents.content import Content, Section
from waypost.memory.inputs import check_name, check_roles, clean
from waypost.plain import digest, shorten
from waypost.spelling import checks_options

Roles = frozenset[str]

RETRY_SECONDS = 60
"""The wait before a file whose reader timed out or crashed is tried again. Each try delays a search, so it grows."""

_DOCUMENTS = {*reading.TEXT, *reading.FORMATS, *reading.SAVE_AS}

log = logging.getLogger("waypost.memory")


@dataclass(frozen=True, slots=True)
class Passage:
    """A part of a document, with the path of headings that leads to it. A workbook's sheet counts as a heading.

    `page` counts a PDF's pages from 1. If there are `roles`, only someone who has one of them may find it.
    """

    text: str
    source: str
    headings: tuple[str, ...] = ()
    page: int | None = None
    roles: Roles = frozenset()

    @property
    def citation(self) -> str:
        return " > ".join((self.source, *([f"page {self.page}"] if self.page else []), *self.headings))


@dataclass(frozen=True, slots=True)
class _Document:
    """A text or a file. `stamp` changes when the file does, so two equal documents have the same passages."""

    source: str
    roles: Roles
    text: str = ""
    path: str | None = None
    stamp: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class _Reading:
    """A document's passages. `retry_at` is on the monotonic clock, and `failures` counts the tries that gave none."""

    passages: list[Passage]
    retry_at: float = math.inf
    failures: int = 0


@checks_options
class Knowledge:
    """Documents for an agent to search and cite. Nothing is read until they are first needed.

    The documents are the truth, so a change to them is picked up at the next search. `name` keeps the stored
    vectors when the paths move. `roles` limits these paths, as in `add`.
    """

    def __init__(self, *paths: str | os.PathLike[str], name: str | None = None, roles: Iterable[str] = ()) -> None:
        self._name = None if name is None else check_name("name", name)
        self._roots: dict[Path, Roles] = {}
        self._texts: dict[str, _Document] = {}
        self._read: dict[_Document, _Reading] = {}
        self._listed: tuple[_Document, ...] | None = None
        self._retry_at = math.inf
        self._version: tuple[object, ...] = ()
        self._passages: list[Passage] = []
        self._warned: set[str] = set()
        self._lock = threading.Lock()
        if (limited := check_roles(roles)) and not paths:
            raise InvalidInput("roles= limits the paths that are given with it, and there are none. Give it to add.")
        for path in paths:
            self.add(path, roles=limited)

    def __repr__(self) -> str:
        return f"Knowledge({', '.join(map(repr, [*map(str, self._roots), *self._texts]))})"

    @cached_property
    def name(self) -> str:
        """As given, or else derived from the paths and the texts' sources that it has when it is first searched."""
        return self._name or digest(*sorted(clean(str(each)) for each in [*self._roots, *self._texts]), size=8)

    def add(self, path: str | os.PathLike[str], *, roles: Iterable[str] = ()) -> "Knowledge":
        """Add a file, or a folder's documents at any depth.

        With `roles`, only a run that has one of them finds it, even if it lies in a folder that is open to all.
        A path that is added again without `roles` keeps those that it had.
        """
        root = _absolute(path)
        if not os.path.exists(root):
            raise InvalidInput(f"There is no file or folder {root!s:.200}. Check the path; for text, use add_text.")
        if root.is_file():
            reading.check_format(str(root))
        self._roots = {**self._roots, root: check_roles(roles) or self._roots.get(root, check_roles(()))}
        return self

    def add_text(self, text: str, source: str | None = None, *, roles: Iterable[str] = ()) -> "Knowledge":
        """Add text or Markdown, cited as `source`. It replaces an earlier text of that source."""
        if not isinstance(text, str) or len(text) > reading.MAX_TEXT_BYTES:
            raise InvalidInput(
                f"add_text takes text of up to {reading.MAX_TEXT_BYTES:,} characters. Decode or split it."
            )
        text = clean(text)
        source = f"text-{digest(text, size=4)}" if source is None else check_name("source", source)
        self._texts = {**self._texts, source: _Document(source, check_roles(roles), text)}
        return self

    def remove(self, what: str | os.PathLike[str]) -> "Knowledge":
        """Take out a path that was added, or the text of a source."""
        root = _absolute(what)
        if what not in self._texts and root not in self._roots:
            raise InvalidInput(f"{what} was not added to {self!r}. Give a path or source as it was added.")
        around = next((each for each in root.parents if each in self._roots), None)
        if around and self._roots.get(root) and os.path.exists(root):
            raise InvalidInput(
                f"{what} is limited to roles, and lies in {around}, so without its limit others would find it. "
                "Move it out of that folder first."
            )
        self._texts = {source: text for source, text in self._texts.items() if source != what}
        self._roots = {each: roles for each, roles in self._roots.items() if each != root}
        return self

    def passages(self) -> tuple[tuple[object, ...], list[Passage]]:
        """A version of the documents, and all their passages. This blocks, and reads only what changed."""
        with self._lock:
            warnings: list[str] = []
            documents = tuple(self._documents(warnings))
            for warning in set(warnings) - self._warned:
                log.warning("%s", warning)
            self._warned = set(warnings)
            if documents != self._listed or time.monotonic() >= self._retry_at:
                with reading.Reader() as reader:
                    self._read = {each: _read(each, reader, self._read.get(each)) for each in documents}
                self._listed = documents
                self._retry_at = min((each.retry_at for each in self._read.values()), default=math.inf)
                self._version = tuple(document for document, each in self._read.items() if not each.failures)
                self._passages = [passage for each in self._read.values() for passage in each.passages]
                if self._roots and not self._passages:
                    log.warning("%r holds no text. Check its paths, and the warnings above.", self)
            return self._version, self._passages

    def _documents(self, warnings: list[str]) -> Iterator[_Document]:
        """This runs at every search, so it works on strings, which are several times faster than `Path`s."""
        texts, roots = self._texts, self._roots
        yield from texts.values()
        sources, seen, others = set(texts), set(), []
        # A file gets the roles of the innermost restricted path around it. Links are resolved, so none can avoid that.
        limits = [(_as_prefix(os.path.realpath(root)), roles) for root, roles in roots.items() if roles]
        limits.sort(key=lambda limit: -len(limit[0]))
        for root in roots:
            bases = [os.path.join(base, "") for base in root.parents]
            for path, real in self._safe_files(root, warnings):
                if reading.suffix_of(path) not in _DOCUMENTS and path != str(root):
                    others.append(path)
                    continue
                try:
                    status = os.stat(path)
                except OSError:
                    continue  # Removed since it was listed.
                if path not in seen:
                    seen.add(path)
                    # A citation goes to the model and the user, so it shows no more of the path than it must.
                    names = (clean(path.removeprefix(base).replace(os.sep, "/")) for base in bases)
                    source = next((name for name in names if name not in sources), None) or clean(path)
                    sources.add(source)
                    roles = next((roles for inside, roles in limits if _as_prefix(real).startswith(inside)), Roles())
                    stamp = (status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino)
                    yield _Document(source, roles, path=path, stamp=stamp)
        if others := [path for path in others if path not in seen]:
            warnings.append(
                f"Files of other kinds are not searched ({len(others)}): {shorten(', '.join(others[:50]), 1000)}. "
                "To have one read as text, give its own path to Knowledge."
            )

    def _safe_files(self, root: Path, warnings: list[str]) -> Iterable[tuple[str, str]]:
        """If a restricted path in this folder is gone, any new file could be one of its own under another name."""
        files = list(_files(str(root), warnings))
        inside = (each for each, roles in self._roots.items() if roles and root in each.parents)
        if (gone := next((each for each in inside if not os.path.exists(each)), None)) is None:
            return files
        warnings.append(
            f"Not searched: new files in {root}, since {gone} is limited to roles, and is gone. "
            "If it was renamed, add its new path with those roles. Then remove the old one."
        )
        known = {each.path for each in self._listed or ()}
        return [each for each in files if each[0] in known]


def _read(document: _Document, reader: reading.Reader, last: _Reading | None) -> _Reading:
    if last is not None and time.monotonic() < last.retry_at:
        return last
    content = Content([Section(document.text)]) if document.path is None else reader.read(document.path)
    if content.problem:
        is_partly_read = any(section.text.strip() for section in content.sections)
        log.warning("%s: %s", "Searched only in part" if is_partly_read else "Not searched", content.problem)
    if content.is_temporary:
        failures = last.failures if last else 0
        return _Reading([], time.monotonic() + RETRY_SECONDS * 10**failures, failures + 1)
    return _Reading(list(_passages(document, content)))


def _passages(document: _Document, content: Content) -> Iterator[Passage]:
    from waypost.memory import splitting

    is_markdown = reading.suffix_of(document.path or document.source) in reading.MARKDOWN
    for section in content.sections:
        text, sheet = clean(section.text), () if section.sheet is None else (clean(section.sheet),)
        if section.page is not None:
            parts: Iterable[tuple[tuple[str, ...], str]] = (((), part) for part in splitting.split_plain(text))
        else:
            parts = splitting.split(splitting.as_rendered(text) if is_markdown else text)
        for headings, part in parts:
            yield Passage(part, document.source, (*sheet, *headings), section.page, document.roles)


def _as_prefix(path: str) -> str:
    """In lower case, because on macOS and Windows a limit on "HR" must also cover "hr"."""
    return path.lower().rstrip(os.sep) + os.sep


def _absolute(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InvalidInput(f"{path!r:.60} is not a path. Give each file or folder as one argument.")
    return Path(os.path.abspath(os.path.expanduser(path)))


def _files(root: str, warnings: list[str]) -> Iterator[tuple[str, str]]:
    """Each file that is not hidden: its path under `root`, and its path without links."""
    real_root = os.path.realpath(root)
    if os.path.isfile(root):
        yield root, real_root
        return
    folders = [root]
    while folders:
        try:
            with os.scandir(folders.pop()) as listing:
                entries = [each for each in listing if not each.name.startswith((".", "~$", "__MACOSX"))]
        except OSError as error:
            warnings.append(
                f"Not searched: cannot read {error.filename}: {error.strerror}. Check its path and permissions."
            )
            continue
        entries.sort(key=lambda entry: entry.name)
        folders += (entry.path for entry in reversed(entries) if entry.is_dir(follow_symlinks=False))
        for entry in entries:
            if entry.is_file(follow_symlinks=False):
                yield entry.path, real_root + entry.path.removeprefix(root)
            elif entry.is_symlink():
                # A link must not lead the agent to files outside the folder that it was given.
                if not (real := os.path.realpath(entry.path)).startswith(os.path.join(real_root, "")):
                    warnings.append(f"Not searched: {entry.path} is a link that leads out of {root}. Add it by itself.")
                elif os.path.isfile(real):
                    yield entry.path, real
