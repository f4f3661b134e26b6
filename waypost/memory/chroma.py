"""Chroma, embedded or as a server, holding ids and vectors and never text.

Each user and each knowledge base has its own collection, so a search costs the same however many there are.
Every method blocks.
"""

import logging
import shutil
import sqlite3
import threading
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar
from weakref import WeakValueDictionary

from filelock import FileLock

from waypost.errors import describe
from waypost.plain import digest, dumps, loads
from waypost.settings.memory import MemorySettings

if TYPE_CHECKING:
    from chromadb.api import ClientAPI
    from chromadb.api.models.Collection import Collection as Shelf

    from waypost.memory.embedder import Vector

T = TypeVar("T")

BATCH = 2000
SERVER_SECONDS = 20
WAIT_SECONDS = 60
# Chroma keeps four files open for each collection that it has touched, until the client closes.
MAX_OPEN_COLLECTIONS = 32
# A hosted model's answers vary a little from call to call.
_DRIFT = 0.01
_BUSY = "busy"

log = logging.getLogger("waypost.memory")


class Chroma:
    """Vectors by scope and id. `model` is an embedder's fingerprint: another model's vectors are dropped."""

    def __init__(self, folder: Path, settings: MemorySettings) -> None:
        self._prefix = settings.chroma_prefix
        self._home: _Home = _Server(settings) if settings.chroma_url else _Embedded.at(folder / "chroma")

    def get(self, scope: str, model: list[float], ids: Collection[str]) -> dict[str, "Vector"]:
        """The vectors that are stored for `ids`, which are all of the scope's: any others are removed."""

        def work(client: "ClientAPI", name: str) -> dict[str, "Vector"]:
            shelf = _shelf(client, name, model)
            found: dict[str, Any] = {}
            for offset in range(0, shelf.count(), BATCH):
                page: Any = shelf.get(include=["embeddings"], limit=BATCH, offset=offset)
                found.update(zip(page["ids"], page["embeddings"].astype("float32"), strict=True))
            _delete(shelf, [id for id in found if id not in ids])
            return {id: vector for id, vector in found.items() if id in ids}

        return self._use(scope, work)

    def pick(self, scope: str, model: list[float], ids: Collection[str]) -> dict[str, "Vector"]:
        """The vectors that are stored for a few ids."""

        def work(client: "ClientAPI", name: str) -> dict[str, "Vector"]:
            page: Any = _shelf(client, name, model).get(list(ids), include=["embeddings"])
            return dict(zip(page["ids"], page["embeddings"].astype("float32"), strict=True))

        return self._use(scope, work)

    def put(self, scope: str, model: list[float], vectors: Mapping[str, "Vector"]) -> None:
        def work(client: "ClientAPI", name: str) -> None:
            rows: list[Any] = list(vectors.values())
            _shelf(client, name, model).upsert(list(vectors), rows)

        self._use(scope, work)

    def delete(self, scope: str, ids: Collection[str]) -> None:
        def work(client: "ClientAPI", name: str) -> None:
            from chromadb.errors import NotFoundError

            with suppress(NotFoundError):
                _delete(client.get_collection(name, embedding_function=None), ids)

        if self._home.exists():
            self._use(scope, work)

    def drop(self, scope: str) -> bool:
        """Remove the scope's collection, if it has one. Its vectors leave the files at the next `scrub`."""
        return self._home.exists() and self._use(scope, _drop)

    def scrub(self) -> None:
        self._home.scrub()

    def close(self) -> None:
        self._home.close()

    def _use(self, scope: str, work: Callable[["ClientAPI", str], T]) -> T:
        name = f"{self._prefix}-{digest('vectors', scope)}"
        return self._home.use(name, lambda client: work(client, name))


def _shelf(client: "ClientAPI", name: str, model: list[float]) -> "Shelf":
    options: dict[str, Any] = {
        "metadata": {"model": dumps(model)},
        "embedding_function": None,
        # Until they are synced, vectors wait in one log for all collections, which opening any of them scans.
        # At the default of 1,000, that log would grow with the number of users.
        "configuration": {"hnsw": {"sync_threshold": 2}},
    }
    shelf = client.get_or_create_collection(name, **options)
    theirs = loads((shelf.metadata or {}).get("model", "[]"))
    if len(theirs) == len(model) and all(abs(a - b) < _DRIFT for a, b in zip(theirs, model, strict=True)):
        return shelf
    _drop(client, name)
    return client.create_collection(name, **options)


def _drop(client: "ClientAPI", name: str) -> bool:
    from chromadb.errors import NotFoundError

    with suppress(NotFoundError):
        client.delete_collection(name)
        return True
    return False


def _delete(shelf: "Shelf", ids: Collection[str]) -> None:
    rest = iter(ids)
    while batch := list(islice(rest, BATCH)):
        shelf.delete(batch)


class _Home(ABC):
    """Where Chroma runs."""

    @abstractmethod
    def use(self, name: str, work: Callable[["ClientAPI"], T]) -> T: ...

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def scrub(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


class _Server(_Home):
    def __init__(self, settings: MemorySettings) -> None:
        self._url = str(settings.chroma_url).rstrip("/")
        token = settings.chroma_token
        self._headers = {"Authorization": f"Bearer {token.get_secret_value()}"} if token else {}
        self._lock = threading.Lock()
        self._client: Any = None

    def use(self, name: str, work: Callable[["ClientAPI"], T]) -> T:
        with self._lock:
            client = self._client = self._client or self._connect()
        return work(client)

    def exists(self) -> bool:
        return True

    def scrub(self) -> None:
        """A server's files are its own."""

    def close(self) -> None:
        with self._lock:
            if self._client is not None:
                self._client.close()
            self._client = None

    def _connect(self) -> Any:
        import chromadb
        import httpx

        # Chroma's client has no time-out and no setting for one, so a silent server would hang a run.
        httpx.get(f"{self._url}/api/v2/heartbeat", headers=self._headers, timeout=SERVER_SECONDS)
        client: Any = chromadb.HttpClient(
            self._url,
            ssl=self._url.startswith("https"),
            headers=self._headers,
            settings=chromadb.config.Settings(anonymized_telemetry=False),
        )
        client._server._session.timeout = SERVER_SECONDS
        return client


class _Embedded(_Home):
    """A folder that processes take turns in.

    An open client does not see another process's writes, and damages them with its own. So each use holds a
    file lock, and a stamp names the client that came last: any other opens afresh. A stamp that still says
    "busy" was left by a crash, and then the folder is discarded, for SQL to fill again.
    """

    # Chroma shares one engine among a process's clients of a folder, and only the last to close stops it.
    _all: ClassVar["WeakValueDictionary[Path, _Embedded]"] = WeakValueDictionary()
    _all_lock = threading.Lock()

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamp = path.with_suffix(".stamp")
        self._threads = threading.Lock()
        self._client: Any = None
        self._token = ""
        self._touched: set[str] = set()

    @classmethod
    def at(cls, path: Path) -> "_Embedded":
        with cls._all_lock:
            return cls._all.setdefault(path, cls(path))

    def use(self, name: str, work: Callable[["ClientAPI"], T]) -> T:
        import chromadb  # noqa: F401 (slow, so not under the lock)

        with self._threads, self._processes():
            self._begin()
            if len(self._touched | {name}) > MAX_OPEN_COLLECTIONS:
                self._shut()
            try:
                result = work(self._open(name))
            except BaseException as error:
                if not _is_damage(error):
                    self._write_stamp(self._token)
                    raise
                log.warning("The vector index is damaged (%s). It is being built again.", describe(error))
                self._discard()
                result = work(self._open(name))
            self._write_stamp(self._token)
            return result

    def exists(self) -> bool:
        return self._path.exists()

    def scrub(self) -> None:
        """Chroma keeps a dropped collection's log and folder, and a vector gives away much of its text."""
        if not self.exists():
            return
        with self._threads, self._processes():
            self._begin()
            self._shut()
            try:
                with closing(sqlite3.connect(self._path / "chroma.sqlite3", isolation_level=None)) as file:
                    live = "SELECT id FROM collections"
                    file.execute(f"DELETE FROM embeddings_queue WHERE substr(topic, -36) NOT IN ({live})")
                    file.execute("VACUUM")
                    segments = {id for (id,) in file.execute("SELECT id FROM segments")}
            except sqlite3.Error:
                self._discard()
            else:
                for folder in self._path.iterdir():
                    if folder.is_dir() and folder.name not in segments:
                        shutil.rmtree(folder)
            self._write_stamp("")

    def close(self) -> None:
        with self._threads:
            self._shut()

    def _processes(self) -> FileLock:
        self._path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        return FileLock(self._path.with_suffix(".lock"), timeout=WAIT_SECONDS, poll_interval=0.005)

    def _begin(self) -> None:
        self._stamp.touch()
        last = self._stamp.read_text("latin-1").strip()
        if last == _BUSY:
            self._discard()
        elif last != self._token or not self.exists():
            self._shut()
        self._write_stamp(_BUSY)

    def _write_stamp(self, text: str) -> None:
        # In place and at one length: truncating would flush, and leave a moment with no stamp.
        with self._stamp.open("r+") as file:
            file.write(text.ljust(32))

    def _open(self, name: str) -> Any:
        import chromadb

        if self._client is None:
            self._client = chromadb.PersistentClient(self._path, chromadb.config.Settings(anonymized_telemetry=False))
            self._token = uuid.uuid4().hex
        self._touched.add(name)
        return self._client

    def _shut(self) -> None:
        client, self._client = self._client, None
        self._touched.clear()
        if client is not None:
            client.close()

    def _discard(self) -> None:
        from chromadb.api.shared_system_client import SharedSystemClient

        self._shut()
        # An engine that failed to start stays registered, and would be handed out again.
        SharedSystemClient._identifier_to_system.pop(str(self._path), None)
        SharedSystemClient._identifier_to_refcount.pop(str(self._path), None)
        shutil.rmtree(self._path, ignore_errors=True)


def _is_damage(error: BaseException) -> bool:
    from chromadb.errors import InternalError

    # A panic in Chroma's Rust core is no `Exception`, and has no class that can be imported.
    return isinstance(error, InternalError) or type(error).__name__ == "PanicException"
