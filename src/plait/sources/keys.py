"""Finding rows by their keys, with a few small reads and nothing in memory.

An index holds each row's `hashes` in its column KEY. That makes them a stored format, which tests/samples/keys-v1 pins.
Each machine sorts them into a table in its cache:

    entries    an _ENTRY for each row that has a key, by hash
    buckets    a _BUCKET for each range of hashes
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO
from uuid import UUID

import numpy as np
import numpy.typing as npt
import xxhash

from plait.errors import RowError
from plait.io import disk_cache
from plait.io.atomic import discard
from plait.io.cancel import check_cancelled
from plait.io.progress import progress
from plait.order.grouping import offsets_of, ranges
from plait.order.hashing import Ints
from plait.rows import Column
from plait.sources.index import DROPPED, LENGTH, RowIndex

KEY = "key"
Hashes = npt.NDArray[np.uint64]

_LAYOUT = 1
_ENTRY = np.dtype([("hash", "<u8"), ("row", "<i8")])
_BUCKET = struct.Struct("<QQQ")  # the offset and size of its entries, and their checksum
_BUCKET_ROWS, _SORTED_ROWS = 32, 2**18  # about so many are read for one key, and sorted at a time


def spelled(value: Any) -> bytes | None:
    """A key as text, so that 7 and "7" are the same key. Raises TypeError for what cannot be a key."""
    if isinstance(value, str):
        return value.encode("utf-8", "surrogatepass")
    if value is None or isinstance(value, bytes):
        return value
    value = value.tolist() if hasattr(value, "tolist") else value
    if type(value) is int or (isinstance(value, float) and value.is_integer() and abs(value) < 2**53):
        return b"%d" % value
    if isinstance(value, float) and math.isnan(value):  # as pandas has a missing number
        return None
    if isinstance(value, Decimal) and value.is_finite() and value == int(value):  # as SQL databases export ids
        return b"%d" % int(value)
    if isinstance(value, UUID):
        return str(value).encode()
    raise TypeError


def all_spelled(name: str, values: Sequence[Any], owners: Ints | None = None) -> list[bytes | None]:
    """`owners` has the row of each value, where rows have several."""
    keys = []
    for at, value in enumerate(values):
        try:
            keys.append(spelled(value))
        except TypeError:
            row = at if owners is None else int(owners[at])
            raise RowError(row, f"{name!r} is {value!r:.80}, and a key must be text or a whole number.") from None
    return keys


def hashes(keys: Sequence[bytes | None]) -> Hashes:
    """0 for None. Leading zeros do not count, so that a search for 7 also comes across "007" and can say so."""
    digest = xxhash.xxh3_64_intdigest
    return np.array([0 if key is None else digest(key.lstrip(b"0")) or 1 for key in keys], np.uint64)


def hashes_of_column(name: str, column: Column) -> Hashes:
    return hashes(all_spelled(name, column.to_list()))


class KeyTable:
    """If the cache loses the table, it is sorted again."""

    def __init__(self, index: RowIndex) -> None:
        self.index = index
        self._bits = max(1, (index.rows // _BUCKET_ROWS).bit_length())  # the first of a hash, which name its bucket
        self._name = "keys", _LAYOUT, index.fingerprint, index.source.fingerprint

    def make(self, check: Callable[[list[Ints]], None]) -> None:
        """A new table is kept only if `check` accepts the rows that share a hash. It gets them in groups."""
        disk_cache.use(disk_cache.path_of("catalog", self._name), lambda out: self._write(out, check), Path.stat)

    def find(self, wanted: Hashes) -> Ints:
        """The rows whose keys have any of these hashes, in ascending order."""
        path, buckets = disk_cache.path_of("catalog", self._name), np.unique(self._bucket_of(wanted)).tolist()
        for _ in range(2):
            if (data := disk_cache.use(path, self._write, lambda _: self._read(path, buckets))) is not None:
                entries = np.frombuffer(data, _ENTRY)  # sorted, since the buckets are
                starts, stops = entries["hash"].searchsorted(wanted), entries["hash"].searchsorted(wanted, "right")
                return np.unique(entries["row"][ranges(starts, stops - starts)])
            discard(path)
        raise disk_cache.CacheError(f"{path} is damaged as soon as it is written. Set PLAIT_CACHE to another disk.")

    def _bucket_of(self, of_keys: Hashes) -> Ints:
        return (of_keys >> np.uint64(64 - self._bits)).astype(np.int64)

    def _read(self, path: Path, buckets: list[int]) -> bytes | None:
        """None if the table is damaged. It is not mapped, or in time all of it would count as this process's memory."""
        found = []
        with open(path, "rb", buffering=0) as file:
            if (first := file.seek(0, 2) - (_BUCKET.size << self._bits)) < 0:
                return None
            for bucket in buckets:
                file.seek(first + _BUCKET.size * bucket)
                offset, size, checksum = _BUCKET.unpack(file.read(_BUCKET.size))
                if offset + size > first:
                    return None
                file.seek(offset)
                found.append(file.read(size))
                if xxhash.xxh3_64_intdigest(found[-1], bucket) != checksum:
                    return None
        return b"".join(found)

    def _write(self, out: BinaryIO, check: Callable[[list[Ints]], None] | None = None) -> None:
        """Sorts the rows in runs, and then merges the runs for one range of hashes after another."""
        share = 2 ** (self._bits - (self.index.rows // _SORTED_ROWS).bit_length())  # the buckets of such a range
        firsts, cuts, buckets = np.arange(0, 2**self._bits + 1, share), [], bytearray()
        with (
            progress(f"Sorting the keys of {self.index.source.name}", len(firsts) - 1) as advance,
            disk_cache.scratch() as path,
            open(path, "w+b") as runs,
        ):
            for run in self._runs():
                run = run[run["hash"].argsort()]
                cuts.append(runs.tell() + _ENTRY.itemsize * self._bucket_of(run["hash"]).searchsorted(firsts))
                runs.write(run.data)
            for number, first in enumerate(firsts[:-1].tolist()):
                check_cancelled()
                parts = []
                for start, stop in (each[number : number + 2].tolist() for each in cuts):
                    runs.seek(start)
                    parts.append(runs.read(stop - start))
                entries = np.frombuffer(b"".join(parts), _ENTRY)
                entries = entries[entries["hash"].argsort()]
                if check and (shared := _sharing_a_hash(entries)):
                    check(shared)
                edges = _ENTRY.itemsize * self._bucket_of(entries["hash"]).searchsorted(first + np.arange(share + 1))
                data, offset = entries.tobytes(), out.tell()
                for bucket, (start, stop) in enumerate(pairwise(edges.tolist()), first):
                    checksum = xxhash.xxh3_64_intdigest(data[start:stop], bucket)
                    buckets += _BUCKET.pack(offset + start, stop - start, checksum)
                out.write(data)
                advance(1)
        out.write(buckets)

    def _runs(self) -> Iterator[npt.NDArray[Any]]:
        """The entries in the order of their rows, about _SORTED_ROWS at a time."""
        starts, parts, count = offsets_of(self.index.source.block_rows), [np.empty(0, _ENTRY)], 0
        for block in np.flatnonzero(self.index.block_rows).tolist():
            check_cancelled()
            records = self.index.records(block)
            rows = np.flatnonzero((records[LENGTH] != DROPPED) & (records[KEY] != 0))
            parts.append(entries := np.empty(len(rows), _ENTRY))
            entries["hash"], entries["row"] = records[KEY][rows], rows + starts[block]
            if (count := count + len(rows)) >= _SORTED_ROWS:
                yield np.concatenate(parts)
                parts, count = parts[:1], 0
        yield np.concatenate(parts)


def _sharing_a_hash(entries: npt.NDArray[Any]) -> list[Ints]:
    of_keys = entries["hash"]
    repeated = np.unique(of_keys[1:][of_keys[1:] == of_keys[:-1]])
    starts, stops = of_keys.searchsorted(repeated), of_keys.searchsorted(repeated, "right")
    return [np.sort(entries["row"][start:stop]) for start, stop in zip(starts, stops, strict=True)]
