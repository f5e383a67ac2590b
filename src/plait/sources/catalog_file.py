"""A saved catalog's file. This is a stored format: tests/samples/reading has one of each version.

Version 2 lets a rank fetch the head, and then only the scans of the files that it reads:

    "plait catalog 2\\n"
    the head's size and its checksum, each a uint64
    the head     a `_Head` in MessagePack
    the scans    a `Scan` in MessagePack for each file. The head has the size and the checksum of each.

Version 1 is one piece, which is read whole and summarized. The disk cache keeps scans in that form too, since a rank
must compare each of those with its file:

    "plait catalog 1\\n"
    the body's checksum, a uint64
    the body     a `_Whole` in MessagePack

Checksums are XXH3 of 64 bits, and big-endian like the size. The numbers in the head's columns are little-endian.
"""

from __future__ import annotations

import os
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any, TypeVar

import msgspec
import numpy as np
import xxhash

from plait.errors import ConfigError, DataError
from plait.formats.base import ScanOptions
from plait.io.file import MIB, BufferedRange, File
from plait.io.remote import StorageOptions
from plait.io.store import base_name, open_store
from plait.order.grouping import offsets_of
from plait.order.hashing import Ints
from plait.sources import listing
from plait.sources.catalog import Catalog, Scan, Summary

T = TypeVar("T")

_SIGNATURE = b"plait catalog "
MAGIC_1, MAGIC_2 = _SIGNATURE + b"1\n", _SIGNATURE + b"2\n"
_PREFIX = struct.Struct(f">{len(MAGIC_2)}sQQ")
# A catalog of up to this size is read whole. That costs less than the later requests would, and frees its file.
SMALL_BYTES = 8 * MIB


class _Whole(msgspec.Struct):
    options: ScanOptions = msgspec.field(name="rules")
    scans: list[Scan]


@dataclass(frozen=True, eq=False)
class _Head(Summary):
    scan_sizes: Ints
    scan_checksums: bytes  # eight for each file


def _stored(values: Ints) -> tuple[int, bytes]:
    """An array's width in bytes and its data, as the narrowest signed integers that hold it."""
    most = int(np.abs(values).max(initial=0))
    width = next(width for width in (1, 2, 4, 8) if most < 2 ** (8 * width - 1))
    return width, values.astype(f"<i{width}").tobytes()


def _array(_: type, stored: tuple[int, bytes]) -> Ints:
    return np.frombuffer(stored[1], f"<i{stored[0]}")


def _summary(whole: Summary) -> dict[str, Any]:
    return {field.name: getattr(whole, field.name) for field in fields(Summary)}


def is_catalog(file: File) -> bool:
    return file.read(0, len(_SIGNATURE)) == _SIGNATURE


def save(given: str | os.PathLike[str], catalog: Catalog, storage_options: StorageOptions) -> None:
    path = listing.one_path("path", given)
    store = open_store(path, storage_options)
    with suppress(DataError):  # another rank is saving it too, or the place can only be written to
        if (node := store.stat(store.root)) and not node.file:
            raise ConfigError(f"The catalog cannot be saved as {path}: it is a folder. Give a file's name.")
        if node and node.file and node.file.size and not is_catalog(node.file):
            raise ConfigError(f"The catalog cannot be saved as {path}: that would replace a file that is no catalog.")
    # Only the files' names are saved: the data may move, and a URL may hold a secret.
    data = encode(catalog.options, [msgspec.structs.replace(scan, url=base_name(scan.url)) for scan in catalog.scans])
    try:
        store.write(store.root, data)
    except OSError as error:
        raise ConfigError(f"The catalog cannot be saved as {path}: {error.strerror or 'no such place'}.") from error


def encode(options: ScanOptions, scans: Sequence[Scan]) -> bytes:
    encoded = list(map(msgspec.msgpack.encode, scans))
    sizes, checksums = np.array(list(map(len, encoded)), np.int64), b"".join(map(xxhash.xxh3_64_digest, encoded))
    head = _Head(**_summary(Catalog.of(options, scans)), scan_sizes=sizes, scan_checksums=checksums)
    data = msgspec.msgpack.encode(head, enc_hook=_stored)
    return b"".join([_PREFIX.pack(MAGIC_2, len(data), xxhash.xxh3_64_intdigest(data)), data, *encoded])


def load(file: File, path: str, storage_options: StorageOptions) -> Catalog:
    """The catalog in `file`. If that is replaced later, it is looked for again at the absolute `path`."""
    if is_small := file.size <= SMALL_BYTES:
        file = BufferedRange(file, 0, file.read(0, file.size))
    prefix = file.read(0, _PREFIX.size)
    if not prefix.startswith(_SIGNATURE):
        raise DataError(f"{file.name} is not a catalog. Make one with Dataset.save_catalog().")
    if prefix.startswith(MAGIC_1):
        whole = decode_whole(file.read(0, file.size), file.name)
        return Catalog.of(whole.options, whole.scans)
    if not MAGIC_2.startswith(prefix[: len(MAGIC_2)]):
        raise DataError(f"{file.name} is a catalog of a newer version of plait. Upgrade, or save it again.")
    _, size, checksum = _PREFIX.unpack(prefix.ljust(_PREFIX.size, b"\0"))
    if file.size < _PREFIX.size + size:
        raise _damaged(file.name, f"it ends within its head, after {file.size:,} bytes")
    head = _checked(file.read(_PREFIX.size, size), checksum.to_bytes(8, "big"), _Head)
    if head is None:
        raise _damaged(file.name, "its head does not match its checksum")
    bounds = _PREFIX.size + size + offsets_of(head.scan_sizes)
    if file.size != bounds[-1]:
        raise _damaged(file.name, f"it has {file.size:,} bytes, and was saved with {bounds[-1]:,}")
    scans = _SavedScans(file, path, storage_options, head.names, bounds, head.scan_checksums)
    return Catalog(**_summary(head), scans=list(scans) if is_small else scans, remote=file.remote)


class _SavedScans:
    """Fetches each file's scan when it is first asked for, and keeps it. It can be pickled for a worker."""

    def __init__(
        self, file: File, path: str, storage_options: StorageOptions, names: list[str], bounds: Ints, checksums: bytes
    ) -> None:
        self._name, self._file, self._path, self._storage_options = file.name, file, path, storage_options
        self._names, self._bounds, self._checksums = names, bounds, checksums
        self._opened_stamp = file.stamp
        self._fetched: dict[int, Scan] = {}

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_fetched": {}}  # a loader's threads may be adding to it

    def __getitem__(self, index: int) -> Scan:
        if index not in self._fetched:
            with _lock(id(self), index, os.getpid()):  # a file's blocks are often wanted together
                if index not in self._fetched:
                    (self._fetched[index],) = self._fetch(index, index + 1)
        return self._fetched[index]

    def __iter__(self) -> Iterator[Scan]:
        return iter(self._fetch(0, len(self._names)))

    def _fetch(self, first: int, stop: int) -> list[Scan]:
        bounds = self._bounds[first : stop + 1].tolist()
        data, scans = memoryview(self._read(bounds[0], bounds[-1] - bounds[0])), []
        for index, start, end in zip(range(first, stop), bounds, bounds[1:], strict=False):
            scan = _checked(data[start - bounds[0] : end - bounds[0]], self._checksums[8 * index : 8 * index + 8], Scan)
            if scan is None and self._file.stamp != self._opened_stamp:
                raise self._lost("has changed")
            if scan is None:
                raise _damaged(self._name, f"its scan of {self._names[index]} does not match its checksum")
            scans.append(scan)
        return scans

    def _read(self, offset: int, length: int) -> bytes:
        """A catalog that was saved again with the same scans still serves, as their checksums will show."""
        file = self._file
        try:
            return file.read(offset, length)
        except DataError as error:
            store = open_store(self._path, self._storage_options)
            node = store.stat(store.root)
            if not (node and node.file):
                raise self._lost("has been removed") from error
            if node.file.stamp == file.stamp:
                raise
            self._file = node.file
            return node.file.read(offset, length)

    def _lost(self, how: str) -> DataError:
        return DataError(
            f"The catalog {self._name} {how} since read() opened it. A large catalog is read in parts as the job "
            "goes, so restore it or call read() again. Save a new catalog under a new name while jobs use the old."
        )


@lru_cache(maxsize=512)
def _lock(owner: int, index: int, process: int) -> threading.Lock:
    """A forked process gets its own, since it may inherit a lock that is held."""
    return threading.Lock()


def encode_whole(scans: list[Scan]) -> bytes:
    body = msgspec.msgpack.encode(_Whole(ScanOptions(), scans))
    return b"".join([MAGIC_1, xxhash.xxh3_64_digest(body), body])


def decode_whole(data: bytes, name: str) -> _Whole:
    start = len(MAGIC_1) + 8
    whole = _checked(memoryview(data)[start:], data[len(MAGIC_1) : start], _Whole)
    if whole is None:
        raise _damaged(name, "it does not match its checksum")
    return whole


def _checked(data: bytes | memoryview, checksum: bytes, form: type[T]) -> T | None:
    """None if these are not the bytes that were saved."""
    with suppress(msgspec.DecodeError):
        if xxhash.xxh3_64_digest(data) == checksum:
            return msgspec.msgpack.decode(data, type=form, dec_hook=_array)
    return None


def _damaged(name: str, cause: str) -> DataError:
    return DataError(f"The catalog {name} is damaged: {cause}. Save it again.")
