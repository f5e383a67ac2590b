"""A cache's record of a sample of its documents, as they were before they were packed, mixed or moved.

One row of such a cache depends on all the documents before it, so only its first rows can be computed again. A document
depends on its source's row alone, wherever that lies.

The file NAME is a stored format, which tests/samples/cache-v3-packed pins: a `_Record` in MessagePack, and then the 8
bytes of its XXH3 hash.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import numpy as np
import xxhash

from plait.core import Context, Indexed, Op, RowWise, Slots
from plait.errors import DataError, PlaitError
from plait.ops.filter import Filter
from plait.ops.mix import Mix
from plait.ops.pack import Pack
from plait.ops.read import Read
from plait.ops.select_columns import as_run
from plait.prepare.comparing import VERDICT, Differences, not_computed
from plait.prepare.folder import Folder
from plait.prepare.functions import function_of
from plait.prepare.manifest import sealed, unsealed
from plait.prepare.samples import ROWS, in_windows, places_to_sample
from plait.rows import Rows

FORMAT = 1
NAME = "_documents"
_AT_ONCE = 32  # rows
_MOST_ROWS = 16 * ROWS  # that are read to find those that a strict filter keeps


class _Sample(msgspec.Struct):
    positions: list[int]  # in the source, in file order
    digests: dict[int, dict[str, int]]  # by a kept row's number in the source, and by column
    stand_ins: int


class _Record(msgspec.Struct):
    format: int
    samples: list[_Sample]  # one for each route


class _Route:
    """The row-wise ops and filters that one source's rows go through, up to the first `pack`."""

    def __init__(self, read: Read, context: Context) -> None:
        self.read, self._context = replace(read, shuffle=False, by_file=False), context
        self.changes: list[Callable[[Rows], Rows]] = []
        self.has_function = self.is_packed = False

    def sample(self, positions: list[int]) -> _Sample:
        bound, sample = self.read.bind(self._context), _Sample(positions, {}, 0)
        assert isinstance(bound, Indexed)
        for start in range(0, len(positions), _AT_ONCE):
            some = np.array(positions[start : start + _AT_ONCE])
            rows, stand_ins = bound.fetch(Slots(0 * some, some)), 0
            rows = rows.take(np.flatnonzero(~self.read.excluded.holds(rows.origins.row)))
            for change in self.changes:
                rows = change(rows) if len(rows) else rows
                stand_ins = max(stand_ins, int(rows.origins.replaced.sum()))
            sample.stand_ins += stand_ins
            rows = rows.decoded().take(np.flatnonzero(rows.origins.replaced == 0))
            for number, row in zip(rows.origins.row.tolist(), rows.dicts(), strict=True):
                sample.digests[number] = {name: _digest(value) for name, value in row.items() if value is not None}
        return sample


def _routes(op: Op, context: Context) -> Iterator[_Route]:
    first, *ops = as_run(op)
    routes = [_Route(first, context)] if isinstance(first, Read) else []
    if isinstance(first, Mix):
        for name, source in first.sources.items():
            for route in _routes(source, replace(context, path=(*context.path, name))):
                route.changes += [] if route.is_packed else [first.conformer(own_columns=False).of(name)]
                routes.append(route)
    for route in routes:
        for each in ops:
            if isinstance(each, RowWise | Filter) and not route.is_packed:
                route.changes.append(each.change(context))
                route.has_function |= bool(function_of(each) or each.sides())
            elif isinstance(each, Pack):
                route.changes.append(partial(each.packer.documents, each, context))
                route.is_packed = True
        yield route


class Documents:
    def __init__(self, op: Op, folder: Folder, context: Context) -> None:
        self._routes, self._folder = [route for route in _routes(op, context) if route.has_function], folder

    def save(self, filtered: int) -> None:
        """`filtered` is how many rows the filters dropped."""
        reads = [route.read for route in self._routes]
        if not (total := sum(read.stop - read.start for read in reads)):
            return
        count, samples = min(_MOST_ROWS, ROWS * total // max(1, total - filtered)), []
        for route in self._routes:
            size, width = route.read.stop - route.read.start, int(route.read.source.block_rows.max(initial=1))
            share = max(size / total, 1 / len(reads))
            windows = 1 + int(share * places_to_sample([route.read], ROWS))
            samples.append(route.sample(in_windows(1 + int(share * count), size, windows, width).tolist()))
        self._folder.write(NAME, sealed(_Record(FORMAT, samples)))

    def differences(self, again: int) -> Differences:
        """By a document's place, whether it is kept now, or else a digest of its value."""
        found: Differences = defaultdict(dict)
        if (data := self._folder.read(NAME)) is None:
            return found
        if (record := unsealed(data, _Record)) is None or record.format != FORMAT:
            raise DataError(f"{self._folder.path}/{NAME} is damaged, or is from a later plait. Restore or delete it.")
        for index, (route, then) in enumerate(zip(self._routes, record.samples, strict=False)):
            try:
                now = route.sample(then.positions)
            except PlaitError as error:
                raise not_computed(error, self._folder.path) from error
            one_sided = sorted(then.digests.keys() ^ now.digests.keys())
            if len(one_sided) > then.stand_ins + now.stand_ins:  # a row that failed then need not fail now
                found[VERDICT] |= {(index, row): row in now.digests for row in one_sided}
            for row in sorted(then.digests.keys() & now.digests.keys()):
                for name, _ in sorted(then.digests[row].items() ^ now.digests[row].items()):
                    found[name][index, row] = now.digests[row].get(name)
        return found

    def in_words(self, found: Differences) -> str:
        name = VERDICT if VERDICT in found else next(iter(found))
        (index, row), value = next(iter(found[name].items()))
        now = f"has another {name!r}" if name != VERDICT else "is kept" if value else "is dropped"
        place = self._routes[index].read.source.places([row])[0]
        return f"{place}: this row {now} now, unlike when the cache {self._folder.path} was made."


def _digest(value: Any) -> int:
    return xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(_exact(value)))


def _exact(value: Any) -> Any:
    """What is the same on every machine. The last bits of floats are not, so only their number counts."""
    if isinstance(value, dict):
        return sorted((str(key), _digest(each)) for key, each in value.items() if each is not None)
    if isinstance(value, list | tuple):
        if {*map(type, value)} != {int} or max(map(abs, value)) >> 63:
            return list(map(_exact, value))
        value = np.array(value)
    if isinstance(value, np.ndarray):
        return value.shape, value.astype("<i8").tobytes() if value.dtype.kind in "biu" else None
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, bytes) else ascii(value) if isinstance(value, str | int) else None
