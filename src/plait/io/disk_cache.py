"""The cache folder: catalogs, indexes, unpacked files and spilled blocks, under one size limit.

Entries are written under a temporary name and renamed, so a reader sees a whole entry or none. Removing one
is always safe: whoever has it open or mapped keeps its bytes, and the next reader builds it again.
"""

from __future__ import annotations

import errno
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

import xxhash

from plait.errors import PlaitError, byte_count
from plait.io.atomic import atomic_write, discard

T = TypeVar("T")

KINDS = ("catalog", "index", "unpacked", "decoded", "spill")
# Only files with such a name are ever counted or removed.
_OWN = re.compile(rf"({'|'.join(KINDS)})-[0-9a-f]{{32}}\.plait(\.part|\.lock|\.work)?")


class CacheError(PlaitError):
    """The cache cannot be written."""


class CacheEntry(NamedTuple):
    path: Path
    kind: str
    size: int  # bytes
    used: float  # seconds since 1970


def folder() -> Path:
    if chosen := os.environ.get("PLAIT_CACHE"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("plait")


def limit() -> int:
    """In bytes: PLAIT_CACHE_LIMIT, else half of what the disk would have free with an empty cache."""
    if chosen := os.environ.get("PLAIT_CACHE_LIMIT"):
        return byte_count("PLAIT_CACHE_LIMIT", chosen)
    nearest = next(path for path in (folder().absolute(), *folder().absolute().parents) if path.exists())
    return (shutil.disk_usage(nearest).free + sum(entry.size for entry in contents())) // 2


def contents() -> list[CacheEntry]:
    """The cache's entries, least recently used first."""
    return sorted((entry for entry in _own_files() if entry.path.suffix == ".plait"), key=lambda entry: entry.used)


def clear() -> int:
    """Removes every entry, and says how many bytes that freed."""
    return _shrink(0)


def path_of(kind: str, *key: object) -> Path:
    return folder() / f"{kind}-{xxhash.xxh3_128_hexdigest(ascii(key).encode())}.plait"


def touch(path: Path) -> bool:
    """Marks an entry as just used, and says whether it is there."""
    try:
        os.utime(path)
    except OSError:
        return os.path.exists(path)  # it may be another user's
    return True


def use(path: Path, write: Callable[[BinaryIO], None], read: Callable[[Path], T]) -> T:
    """Reads an entry. If it is missing it is written first: once, however many threads and processes ask."""
    with suppress(FileNotFoundError):
        if touch(path):
            return read(path)
    with locked(path):  # eviction leaves a locked entry alone
        if not path.exists():
            with writing(path) as file:
                write(file)
        return read(path)


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Holds an entry's lock, which the system releases if the holder is killed."""
    from filelock import FileLock

    lock = FileLock(f"{path}.lock", thread_local=False)
    with _explained():
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=-1 if wait else 0, poll_interval=0.01)
    try:
        yield
    finally:
        lock.release()


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """A file that becomes the entry if the block ends well. Hold the entry's lock."""
    # The draft's name is fixed, so the next writer truncates what a killed one left.
    with _explained(), atomic_write(Path(f"{path}.part"), path) as draft, open(draft, "wb") as file:
        yield file
    _make_room(path)


def work_folder(path: Path) -> Path:
    """Where the parts of an entry that takes long to make are kept, so that the next writer goes on from them."""
    return Path(f"{path}.work")


def adopt(file: Path, path: Path) -> None:
    """Moves a file from the entry's `work_folder` into its place. Hold the entry's lock."""
    with _explained():
        file.replace(path)
    _make_room(path)


@contextmanager
def scratch() -> Iterator[Path]:
    """A name for a file that is to be mapped and then removed, so that its space lasts as long as the map."""
    path = path_of("spill", uuid.uuid4())
    try:
        with _explained():
            path.parent.mkdir(parents=True, exist_ok=True)
            yield path
    finally:
        discard(path)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = "Free some space there, or set PLAIT_CACHE to another folder."
        if error.errno == errno.ENOLCK:  # as on NFS without its lock service
            advice = "Set PLAIT_CACHE to a folder on a local disk."
        raise CacheError(f"Cannot write to the cache in {folder()} ({error.strerror or error}). {advice}") from error


def _own_files() -> Iterator[CacheEntry]:
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder()) as found:
        for each in found:
            if match := _OWN.fullmatch(each.name):
                with suppress(FileNotFoundError):
                    status = each.stat(follow_symlinks=False)
                    yield CacheEntry(Path(each.path), match[1], status.st_size, status.st_mtime)


# For each (folder, limit): the bytes that this process may add, and until when, before it looks again.
# Listing the folder after every write would be quadratic over thousands of shards.
_credit: dict[tuple[Path, str | None], tuple[int, float]] = {}


def _make_room(newest: Path) -> None:
    key = newest.parent, os.environ.get("PLAIT_CACHE_LIMIT")
    room, until = _credit.get(key, (0, 0.0))
    with suppress(OSError):
        room -= newest.stat().st_size
    if room <= 0 or time.monotonic() > until:
        most = limit()
        _shrink(most, keep=newest)
        room = (most - sum(entry.size for entry in contents())) // 16  # other ranks write here too
        until = time.monotonic() + 10
    _credit[key] = room, until


def _shrink(most: int, keep: Path | None = None) -> int:
    # Catalogs and indexes go last: they are small, and cost a pass over the whole source.
    files = sorted(_own_files(), key=lambda each: (each.path.suffix == ".plait", each.kind in KINDS[:2], each.used))
    entries = {each.path for each in files if each.path.suffix == ".plait"}
    total = before = sum(each.size for each in files)
    for each in files:
        entry = each.path if each.path in entries else each.path.with_suffix("")
        if each.path in entries:
            being_mapped = each.kind == "spill" and each.used > time.time() - 600
            unwanted = total > most and entry != keep and not being_mapped
        elif each.path.suffix == ".work":
            unwanted = not most
        else:  # what a writer left behind, if it no longer holds the lock
            unwanted = entry not in entries or each.path.suffix == ".part"
        if unwanted:
            with suppress(CacheError), locked(entry, wait=False):
                shutil.rmtree(each.path, ignore_errors=True) if each.path.is_dir() else discard(each.path)
                discard(Path(f"{entry}.lock"))
                total -= each.size
    return before - total
