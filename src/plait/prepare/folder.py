"""A folder on disk or behind fsspec: files that appear whole or not at all, and one writer at a time.

On disk the lock is the file system's, and ends with its holder. On an object store it is an object that the writer
renews: another machine takes it over after a minute of silence, and the writer's own machine at once.

Without the right to delete, `_work` and `.lock` stay in the folder, with a warning. `read` takes such a cache when it
is given that one folder and no `format`, `catalog` or `on_error`.
"""

from __future__ import annotations

import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from plait.errors import ConfigError, DataError, PlaitError, warn
from plait.io import disk_cache, remote
from plait.io.atomic import DRAFTS, discard
from plait.io.cancel import check_cancelled
from plait.io.file import File
from plait.io.store import RemoteStore, Store, open_store
from plait.runtime.executor import Executor, parallel_map
from plait.sources import listing

if TYPE_CHECKING:
    from filelock import BaseFileLock

Entries = Mapping[str, File | None]  # by name; None for a folder

WORK = "_work"  # holds all that only an unfinished cache needs
LOCK = ".lock"
_RELEASED = b"released\n"  # in a remote lock that could not be deleted
LEASE_SECONDS = 60.0  # how long a remote lock outlives a holder on another machine


@dataclass(frozen=True)
class Folder:
    path: str  # absolute, or a URL
    options: Mapping[str, Any]

    @staticmethod
    def at(path: Any, storage_options: Any, argument: str = "folder") -> Folder:
        name = listing.absolute(listing.one_path(argument, path))
        return Folder(name.rstrip("/") or name, remote.options_of(name, listing.checked_options(storage_options)))

    def __truediv__(self, name: str) -> Folder:
        return Folder(f"{self.path}/{name}", self.options)

    @property
    def is_remote(self) -> bool:
        return remote.is_url(self.path)

    def _store(self, name: str = "") -> Store:
        """A store whose root is this folder, or the file `name` in it."""
        return open_store(f"{self.path}/{name}" if name else self.path, self.options)

    def exists(self) -> bool:
        store = self._store()
        node = store.stat(store.root)
        return node is not None and node.file is None

    def entries(self) -> Entries:
        """What it holds, but for names that start with _ or a dot."""
        store = self._store()
        return {node.base: node.file for node in listing.children(store, store.root)}

    def read(self, name: str) -> bytes | None:
        try:
            store = self._store(name)
            return store.read(store.root)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise DataError(f"{self.path}/{name} cannot be read: {error.strerror}.") from error

    def write(self, name: str, data: bytes) -> None:
        with self.writing(name) as draft:
            Path(draft).write_bytes(data)

    @contextmanager
    def writing(self, name: str) -> Iterator[str]:
        """A local path to write at. It becomes the file `name` if the block ends well."""
        with self._changing(name) as store, store.writing(store.root) as draft:
            yield str(draft)

    def make(self) -> None:
        with self._changing() as store:
            store.make(store.root)

    def remove(self, name: str) -> None:
        with self._changing(name) as store:
            store.remove(store.root, partial(parallel_map, threads=store.threads))

    def clear_up(self, name: str) -> bool:
        """Removes what is no longer needed, and says whether it could. Credentials may allow writing alone."""
        try:
            self.remove(name)
        except remote.Denied:
            warn(
                f"{self.path}/{name} is no longer needed, but the credentials do not allow deleting it. "
                "Delete it with other credentials when no job is writing there.",
                stacklevel=1,
            )
            return False
        return True

    def remove_drafts(self) -> None:
        """Removes what killed writers have left. A remote folder's drafts are never inside it."""
        for draft in () if self.is_remote else Path(self.path).glob(DRAFTS):
            discard(draft)

    @contextmanager
    def locked(self, is_done: Callable[[], bool]) -> Iterator[None]:
        """Waits for the folder's lock, or until `is_done`. The lock of a killed holder frees itself."""
        if self.is_remote:
            name = disk_cache.path_of("catalog", "lock", self.path)  # holds a random name for this machine
            with disk_cache.locked(name):
                if not name.exists():
                    with disk_cache.writing(name) as file:
                        file.write(uuid.uuid4().hex.encode())
                with self._leased(name.read_bytes() + b"\n", is_done):
                    yield
            return
        self.make()
        while (lock := self.try_lock(LOCK)) is None:
            check_cancelled()
            time.sleep(0.01)
        try:
            yield
        finally:
            lock.release()

    def try_lock(self, name: str) -> BaseFileLock | None:
        """Takes the lock of this name in a local folder, if nobody holds it."""
        from filelock import FileLock, Timeout  # which would slow every `read`

        lock = FileLock(os.path.join(self.path, name), thread_local=False)
        with self._changing(), suppress(Timeout):
            lock.acquire(timeout=0)
        return lock if lock.is_locked else None

    @contextmanager
    def _leased(self, machine: bytes, is_done: Callable[[], bool]) -> Iterator[None]:
        """Object stores have no locks, so the holder creates an object and keeps changing it.

        Should two machines ever hold it at once, they write the same bytes under the same names.
        """

        def lease() -> bytes:
            return machine + uuid.uuid4().hex.encode()

        store, seen, since = RemoteStore(f"{self.path}/{LOCK}", self.options), None, time.monotonic()
        with self._changing():
            while not store.call(store.root, lambda filesystem: filesystem.create(store.root, lease())):
                if is_done():
                    yield
                    return
                if (held := self.read(LOCK)) != seen:
                    seen, since = held, time.monotonic()
                # We hold this machine's lock, so a lease from here is a dead process's.
                if (held or b"").startswith((machine, _RELEASED)) or time.monotonic() - since > LEASE_SECONDS:
                    store.write(store.root, lease())
                    break
                time.sleep(LEASE_SECONDS / 30)

        def renew() -> None:
            while not released.wait(LEASE_SECONDS / 6):
                with suppress(PlaitError, OSError):  # the writer meets the same failure, and reports it
                    store.write(store.root, lease())

        released, renewer = threading.Event(), Executor(1)
        renewer.submit(renew)
        try:
            yield
        finally:
            released.set()
            renewer.close(LEASE_SECONDS)
            if not self.clear_up(LOCK):
                store.write(store.root, _RELEASED)

    @contextmanager
    def _changing(self, name: str = "") -> Iterator[Store]:
        """Like `_store`, for a block that writes. It explains the block's OSError."""
        try:
            yield self._store(name)
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno else "no such place"
            raise ConfigError(
                f"Cannot write to {self.path} ({reason}). It must be a folder with room in it that every worker "
                "can write to, on a filesystem with locks. Finished shards are kept."
            ) from error
