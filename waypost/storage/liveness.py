"""Proves that a run's owner is gone, by a file lock that it held for its whole life. A pid could have been reused."""

import os
import secrets
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from filelock import FileLock, Timeout

from waypost.errors import StorageError
from waypost.forking import PerProcess

GATE_SECONDS = 2.0
"""A process that is frozen in the middle of a probe must not hold up the others on its host."""


class Owner:
    """A runner's identity in one process: a forked child is another owner, with a lock of its own.

    Its id starts with a mark of the folder that holds its lock, and so of its host.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder / "owners"
        self._lock = PerProcess(self._new_lock)

    @property
    def id(self) -> str:
        """Reading this takes the lock, which is held until `release` or the end of the process."""
        return os.path.basename(self._lock.get().lock_file)

    def take_lock(self) -> str:
        """Call this before any row names this owner, or another process could take it for dead."""
        return self.id

    def is_local(self, owner: str) -> bool:
        return owner.startswith(f"{self._host}-")

    def is_gone(self, owner: str | None) -> bool:
        """True only if the owner provably has nothing running."""
        if owner is None or not self.is_local(owner):
            return False
        with suppress(Timeout), self._gate(GATE_SECONDS):
            return self._is_free(owner)
        return False

    def release(self) -> None:
        if lock := self._lock.peek():
            lock.release()
            self.is_gone(self.id)

    def _new_lock(self) -> FileLock:
        lock = FileLock(self._folder / f"{self._host}-{secrets.token_hex(6)}", thread_local=False)
        with suppress(Timeout), self._gate(GATE_SECONDS):
            for stale in self._folder.glob(f"{self._host}-*"):
                self._is_free(stale.name)
            lock.acquire()
        if not lock.is_locked:
            lock.acquire()
        return lock

    def _is_free(self, owner: str) -> bool:
        path = self._folder / owner
        try:
            with FileLock(path, timeout=0):
                pass
        except Timeout:
            return False
        path.unlink(missing_ok=True)
        return True

    def _gate(self, timeout: float = -1) -> FileLock:
        """One process tests the locks at a time. A test takes a lock, so to another it would look like the owner."""
        return FileLock(self._folder / "gate", timeout=timeout)

    @cached_property
    def _host(self) -> str:
        mark = self._folder / "host"
        try:
            self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            if not (mark.exists() and mark.read_text()):
                with self._gate():
                    if not (mark.exists() and mark.read_text()):
                        mark.write_text(secrets.token_hex(6))
            return mark.read_text()
        except OSError as error:
            raise StorageError(
                f"Cannot write to {self._folder}: {error.strerror}. Check its space and permissions."
            ) from None
