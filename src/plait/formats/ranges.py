"""Reading several ranges of a file: side by side, where each costs a request."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import xxhash

from plait.io.file import KIB, File, FileStream
from plait.io.remote import REQUESTS
from plait.runtime.executor import parallel_map

T = TypeVar("T")
R = TypeVar("R")


def read_ranges(file: File, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
    """The bytes of each (offset, length)."""
    return list(parallel_map(lambda each: file.read(*each), ranges, 8 if file.needs_requests() else 1))


def read_each(read: Callable[[T], R], items: Sequence[T], remote: bool, cores: int) -> list[R]:
    """Many small reads. Local ones go to the threads in runs, since a task for each would cost more than the read."""
    size = 1 if remote else max(8, -(-len(items) // cores))
    runs = [items[start : start + size] for start in range(0, len(items), size)]
    done = parallel_map(lambda run: list(map(read, run)), runs, REQUESTS if remote else cores)
    return [each for run in done for each in run]


def open_ranges(file: File, wanted: Iterable[tuple[int, int]]) -> Any:
    """Like `file.open()`, but it first fetches the (offset, length) ranges that are sure to be read."""
    if file.mappable:
        return file.open()
    spans: list[list[int]] = []
    for offset, length in sorted(wanted):
        if spans and offset - spans[-1][1] < 8 * KIB:  # cheaper to read through than to ask twice
            spans[-1][1] = max(spans[-1][1], offset + length)
        else:
            spans.append([offset, offset + length])
    fetched = read_ranges(file, [(start, end - start) for start, end in spans])
    return FileStream(file, [(span[0], data) for span, data in zip(spans, fetched, strict=True)])


def sampled_digest(file: File, footer: bytes, edge: Callable[[File], bytes] = File.tail) -> str:
    """A hash of the size, the footer, one edge of the file and evenly spread samples. Part of the state format."""
    count = min(8, file.size // (256 * KIB))
    samples = read_ranges(file, [(file.size * i // count, 4 * KIB) for i in range(count)])
    return xxhash.xxh3_64_hexdigest(b"".join([b"%d;" % file.size, footer, edge(file), *samples]))


def full_digest(file: File) -> str:
    digest = xxhash.xxh3_64()
    for chunk in file.chunks():
        digest.update(chunk)
    return digest.hexdigest()
