"""Measuring a spread sample of rows: to see that the results are steady, and that stored ones are not stale."""

from __future__ import annotations

import io
from contextlib import closing, nullcontext
from dataclasses import replace
from types import FunctionType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
import xxhash

from plait.core import Transform
from plait.errors import ConfigError
from plait.io.remote import REQUESTS
from plait.ops.filter import Filter
from plait.order.grouping import groups
from plait.order.hashing import Ints, hashes
from plait.prepare.gauge import Gauge
from plait.runtime.executor import parallel_map
from plait.sources.index import DROPPED, LENGTH, UNMEASURED, Records, RowIndex

_ROWS, _FEWEST_ROWS = 1000, 32
_DRAWS, _MOST_PASSES = 16_000, 16  # for ops with a generator, so that one which changes 1 row in 1,000 is caught
# A sample lies in a few blocks, or in more of a local source if those are small. Blocks of few rows take more still.
_FEW_BLOCKS, _MORE_BLOCKS, _LOCAL_BYTES = 8, 64, 64 * 2**20
_MOST_COPIED = 16 * 2**20  # bytes


class Unsteady(ConfigError):
    """A row came out differently when it was computed again."""


def steady_digest(gauge: Gauge) -> str:
    """A digest of a sample's records, which stands for what the ops do. Raises Unsteady if they vary."""
    rows, digest = spread(gauge, _DRAWS if gauge.draws else _ROWS), xxhash.xxh3_64()
    passes = int(np.clip(_DRAWS // max(1, len(rows)), 2, _MOST_PASSES)) if gauge.draws else 2
    # A function that remembers rows, say to drop duplicates, will be left to stream. It must not have seen any by then.
    twin = _with_copied_functions(gauge)
    with closing(twin) if twin else nullcontext(gauge) as sampled:
        for some in np.split(rows, range(1, len(rows), _ROWS)):  # one row first, in case it could not be copied
            digest.update(steady(sampled, some, passes).tobytes())
    return digest.hexdigest()


def steady(gauge: Gauge, rows: Ints, passes: int) -> Records:
    """The rows' records. Raises Unsteady unless they are the same in so many passes."""
    first = gauge(rows) if len(rows) else gauge.dropped(0)
    for pass_ in range(1, passes if len(rows) else 0):
        if found := _difference(gauge, rows, first, gauge(rows, pass_)):
            place, then, now = found
            raise Unsteady(
                f"{place}: this row {then}, and when it is computed again it {now}. An index holds one verdict and one "
                "length for each row, so no operation before index() may change them at random, or by the rows that "
                "came before. Put that operation after index(), or store its results with cache()."
            )
    return first


def _with_copied_functions(gauge: Gauge) -> Gauge | None:
    """None if no function decides which rows are kept, or if one is too large or too odd to copy."""

    def write(data: Any) -> None:
        if pickled.tell() + memoryview(data).nbytes > _MOST_COPIED:
            raise MemoryError
        pickled.write(data)

    top, *ops = gauge.op.chain()
    last = max((at for at, op in enumerate(ops) if type(op) is Filter), default=-1)
    fields = {op: name for op in ops[: last + 1] for name in ("test", "fn") if callable(getattr(op, name, None))}
    if not fields:
        return None
    try:
        pickled = io.BytesIO()
        cloudpickle.dump([_by_value(getattr(*each)) for each in fields.items()], SimpleNamespace(write=write))
        copies = dict(zip(fields, cloudpickle.loads(pickled.getvalue()), strict=True))
    except Exception:
        return None
    for op in ops:
        assert isinstance(op, Transform)
        top = replace(op, upstream=top, **({fields[op]: copies[op]} if op in fields else {}))
    return Gauge(top, gauge.measures, gauge.passed_over)


def _by_value(function: Any) -> Any:
    """A function that its module does not have is pickled with the globals that it names, and not as a name."""
    if not isinstance(function, FunctionType):
        return function
    twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def staleness(gauge: Gauge, index: RowIndex, world_size: int) -> str | None:
    """Says how the first row of a sample that no longer agrees with the index differs, if there is one.

    The index was made in pass 0, so a sample that agrees in another pass shows too that the results are steady.
    """
    extent = gauge.extent
    share = (extent.stop - extent.start) // (4 * min(world_size, 8))  # the rank that checks is to do little more work
    rows = spread(gauge, _ROWS if world_size == 1 else min(_ROWS, max(_FEWEST_ROWS, share)))
    if not len(rows):
        return None

    def stored(part: tuple[int, Ints]) -> Records:
        block, where = part
        within: Ints = rows[where] - extent.starts[block]
        return index.records(block)[within]

    parts = groups(extent.starts.searchsorted(rows, "right") - 1)
    records = np.concatenate(list(parallel_map(stored, parts, REQUESTS if index.remote else 1)))
    if found := _difference(gauge, rows, records, gauge(rows, 1)):
        place, then, now = found
        return f"{place}: this row now {now}, but the index {index.name} says that it {then}."
    return None


def spread(gauge: Gauge, count: int) -> Ints:
    """Up to `count` of the rows to be measured, ascending, from few blocks all over the source."""
    extent, source, bounds = gauge.extent, gauge.extent.source, gauge.extent.bounds()
    blocks = np.arange(extent.blocks.start, extent.blocks.stop)
    passed_over = gauge.passed_over.count_in(extent.starts[blocks], extent.starts[blocks + 1])
    # After an index this is an estimate, since it may have dropped those rows already.
    sizes = np.minimum(np.diff(bounds), source.block_rows[blocks] - passed_over)
    if not (total := int(sizes.sum())):
        return np.empty(0, np.int64)
    chosen = np.flatnonzero(sizes)
    affordable = 0 if source.remote else _LOCAL_BYTES // max(1, source.row_bytes * int(source.block_rows.max()))
    wanted = max(_FEW_BLOCKS, min(affordable, _MORE_BLOCKS), 2 * count * len(chosen) // total)
    if wanted < len(chosen):
        chosen = np.unique(sizes.cumsum().searchsorted(_evenly(wanted, total), "right"))
    rows: Ints = np.concatenate([gauge.rows_in(block) for block in blocks[chosen].tolist()])
    return rows[_evenly(min(count, len(rows)), len(rows))]


def _evenly(count: int, size: int) -> Ints:
    """One number from each of `count` equal parts of range(size). A fixed stride would miss a pattern in the rows."""
    edges = np.arange(count + 1) * size // max(1, count)
    numbers: Ints = edges[:-1] + (hashes(0, np.arange(count)) >> 1).astype(np.int64) % np.diff(edges)
    return numbers


def _difference(gauge: Gauge, rows: Ints, then: Records, now: Records) -> tuple[object, str, str] | None:
    """The place of the first row whose records differ, and both of them in words."""
    if not len(differing := np.flatnonzero(then != now)):
        return None
    first = differing[0]
    return gauge.read.source.places([int(rows[first])])[0], in_words(then[first][LENGTH]), in_words(now[first][LENGTH])


def in_words(length: int) -> str:
    return {DROPPED: "is dropped", UNMEASURED: "is kept"}.get(length, f"has {length:,} tokens")
