"""A giant row group or record batch as several blocks: decoded once into the cache, then mapped.

A slice has at most 4,096 rows and about 4 MiB, or about 256 MiB if the source has over 8 GiB of giants.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import xxhash

from plait.errors import DataError
from plait.formats.records import Mask
from plait.io import disk_cache
from plait.io.atomic import discard
from plait.io.cancel import check_cancelled
from plait.io.file import MIB
from plait.io.local import mapped
from plait.order.hashing import Ints

_INDEX_BYTES = 24  # a cached file ends with an index, which has each part's offset, length and checksum as uint64


def count(rows: Ints, lengths: Ints, cut: Mask) -> Ints:
    """Into how many blocks each of a source's units is cut. Part of the state format.

    A shuffle scatters a unit's blocks over the pass, so they are decoded once only while the cache holds all
    cut units. A source with too many for that is cut no finer than memory demands.
    """
    if not cut.any():
        return np.broadcast_to(np.int64(1), len(rows))
    lengths = lengths.astype(np.int64, copy=False)  # a catalog keeps them in a narrower type
    parts = np.maximum(-(-rows // 4_096), -(-lengths // (4 * MIB)))
    if lengths[cut].sum() > 8_192 * MIB:
        parts = -(-lengths // (256 * MIB))
    return np.where(cut, np.clip(parts, 1, rows), 1)


def sizes(rows: Ints, parts: Ints) -> Ints:
    """The rows of each block. Part k of n starts at row `rows * k // n` of its unit."""
    k = np.arange(parts.sum()) - np.repeat(np.cumsum(parts) - parts, parts)
    rows, n = np.repeat(rows, parts), np.repeat(parts, parts)
    counts: Ints = rows * (k + 1) // n - rows * k // n
    return counts


def joined(batches: list[pa.RecordBatch], file: str) -> pa.RecordBatch:
    try:
        return batches[0] if len(batches) == 1 else pa.concat_batches(batches)
    except (pa.ArrowInvalid, pa.ArrowCapacityError) as error:
        raise DataError(
            f"{file} has a block with over 2 GiB in one column ({error}). Write it in smaller row groups."
        ) from error


def read(
    key: object, batches: Callable[[], Iterable[pa.RecordBatch]], rows: int, part: int, parts: int, file: str
) -> pa.RecordBatch:
    """One of `parts` near-equal parts of the `rows` that `batches` gives."""

    def write(out: BinaryIO) -> None:
        index = []
        for batch in cut(batches(), rows, parts, file):
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, batch.schema) as writer:
                writer.write_batch(batch)
            data = sink.getvalue()
            index.append((out.tell(), data.size, xxhash.xxh3_64_intdigest(data)))
            out.write(data)
        out.write(np.array(index, "<u8").tobytes())

    def load(path: Path) -> pa.RecordBatch | None:
        size = path.stat().st_size
        if size >= _INDEX_BYTES * parts:
            entry = mapped(path, size - _INDEX_BYTES * (parts - part), _INDEX_BYTES)
            offset, length, checksum = np.frombuffer(entry, "<u8").tolist()
            if offset + length <= size:
                data = mapped(path, offset, length)
                if xxhash.xxh3_64_intdigest(data) == checksum:
                    return pa.ipc.open_stream(data).read_next_batch()
        return None

    path = disk_cache.path_of("decoded", key)
    for _ in range(2):
        if (batch := disk_cache.use(path, write, load)) is not None:
            return batch
        discard(path)
    raise disk_cache.CacheError(f"{path} is damaged as soon as it is written. Set PLAIT_CACHE to another disk.")


def cut(batches: Iterable[pa.RecordBatch], rows: int, parts: int, file: str) -> Iterator[pa.RecordBatch]:
    """All the parts, in order."""
    wanted, pieces = iter(sizes(np.array([rows]), np.array([parts])).tolist()), []
    need = next(wanted)
    for batch in batches:
        while need and batch.num_rows:
            check_cancelled()
            pieces.append(batch.slice(0, need))
            batch, need = batch.slice(pieces[-1].num_rows), need - pieces[-1].num_rows
            if not need:
                yield joined(pieces, file)
                pieces, need = [], next(wanted, 0)
