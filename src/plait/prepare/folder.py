"""A folder on disk or behind fsspec: files that appear whole or not at all, and one writer at a time."""

from __future__ import annotations

import os
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from plait.errors import ConfigError, DataError, PlaitError
from plait.io import disk_cache, remote
from plait.io.local import File
from plait.sources import listing

T = TypeVar("T")
Entries = Mapping[str, File | None]  # by name; None for a folder

WORK = "_work"  # holds all that only an unfinished cache needs
LOCK = ".lock"
LEASE_SECONDS = 60.0  # how long a remote lock outlives a holder on another machine


@dataclass(frozen=True)
class Folder:
    path: str  # absolute, or a URL
    options: Mapping[str, Any]

    @staticmethod
    def at(path: Any, storage_options: Any) -> Folder:
        name = listing.absolute(listing.one_path("folder", path))
        return Folder(name.rstrip("/") or name, listing.checked_options(storage_options))

    def __truediv__(self, name: str) -> Folder:
        return Folder(f"{self.path}/{name}", self.options)

    @property
    def is_remote(self) -> bool:
        return remote.is_url(self.path)

    def exists(self) -> bool:
        tree = listing.tree_of(self.path, self.options)
        node = tree.node(tree.start)
        return node is not None and node.file is None

    def entries(self) -> Entries:
        """What it holds, but for names that start with _ or a dot."""
        tree = listing.tree_of(self.path, self.options)
        return {node.base: node.file for node in tree.children(tree.start)}

    def read(self, name: str) -> bytes | None:
        try:
            if self.is_remote:
                return bytes(self._ask(name, lambda fs, path: fs.cat_file(path)))
            return Path(self.path, name).read_bytes()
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
        draft = os.path.join(tempfile.gettempdir() if self.is_remote else self.path, f".{uuid.uuid4().hex}.part")
        try:
            with self._explained():
                yield draft
                if self.is_remote:
                    self._ask(name, lambda fs, path: fs.put_file(draft, path))
                else:
                    os.replace(draft, os.path.join(self.path, name))
        finally:
            disk_cache.discard(Path(draft))

    def make(self) -> None:
        if not self.is_remote:
            with self._explained():
                os.makedirs(self.path, exist_ok=True)

    def remove(self, name: str) -> None:
        """Removes a file, or a folder and all in it, if it is there."""
        with self._explained(), suppress(FileNotFoundError):
            if self.is_remote:
                self._ask(name, lambda fs, path: (found := fs.find(path)) and fs.rm(found))
            else:
                path = os.path.join(self.path, name)
                shutil.rmtree(path) if os.path.isdir(path) else os.unlink(path)

    def remove_drafts(self) -> None:
        """What killed writers have left."""
        for draft in () if self.is_remote else Path(self.path).glob(f".{'[0-9a-f]' * 32}.part"):
            disk_cache.discard(draft)

    @contextmanager
    def locked(self, is_done: Callable[[], bool]) -> Iterator[None]:
        """Waits for the folder's lock, or until `is_done`. The lock of a killed holder frees itself."""
        if self.is_remote:
            name = disk_cache.path_of("catalog", "lock", self.path)  # holds a name for all who share this cache
            with disk_cache.locked(name):
                if not name.exists():
                    with disk_cache.writing(name) as file:
                        file.write(uuid.uuid4().hex.encode())
                with self._leased(name.read_bytes() + b"\n", is_done):
                    yield
            return
        from filelock import FileLock

        self.make()
        lock = FileLock(os.path.join(self.path, LOCK), thread_local=False)
        with self._explained():
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def _leased(self, machine: bytes, is_done: Callable[[], bool]) -> Iterator[None]:
        """Object stores have no locks, so the holder creates an object and keeps changing it.

        Should two machines ever hold it at once, they write the same bytes under the same names.
        """

        def put(mode: str) -> bool:
            def action(fs: Any, path: str) -> bool:
                with suppress(FileExistsError):
                    fs.pipe_file(path, machine + uuid.uuid4().hex.encode(), mode=mode)
                    return True
                return False

            return self._ask(LOCK, action)

        seen, since = None, 0.0
        with self._explained():
            while not put("create"):
                if is_done():
                    yield
                    return
                if (lease := self.read(LOCK)) != seen:
                    seen, since = lease, time.monotonic()
                # We hold this machine's lock, so a lease from here is a dead process's.
                if lease and (lease.startswith(machine) or time.monotonic() - since > LEASE_SECONDS):
                    self.remove(LOCK)
                else:
                    time.sleep(LEASE_SECONDS / 30)

        def renew() -> None:
            while not released.wait(LEASE_SECONDS / 6):
                with suppress(PlaitError, OSError):  # the writer meets the same failure, and reports it
                    put("overwrite")

        released, renewer = threading.Event(), threading.Thread(target=renew, name="plait-lease", daemon=True)
        renewer.start()
        try:
            yield
        finally:
            released.set()
            renewer.join()
            self.remove(LOCK)

    def _ask(self, name: str, action: Callable[[Any, str], T]) -> T:
        url = f"{self.path}/{name}"
        return remote.retrying(url, self.options, lambda fs: action(fs, remote.filesystem(url, self.options)[1]))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno else "no such place"
            raise ConfigError(
                f"Cannot write to {self.path} ({reason}). It must be a folder with room in it that every worker "
                "can write to. Finished shards are kept."
            ) from error
