"""Measuring a spread sample of rows: to see that the results are steady, and that stored ones are not stale."""

from __future__ import annotations

import io
from collections.abc import Sequence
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
from plait.ops.read import Read
from plait.order.hashing import Ints, hashes
from plait.prepare.gauge import Gauge
from plait.runtime.executor import parallel_map
from plait.sources.index import DROPPED, LENGTH, UNMEASURED, Records, RowIndex

ROWS = 1000  # in a sample. It misses a change to 1 row in 100 with a chance of 1 in 20,000.
_FEWEST_ROWS = 32
_DRAWS, MOST_PASSES = 16_000, 16  # for ops with a generator, so that one which changes 1 row in 1,000 is caught
# A sample lies in so many places that it finds any run of 1 row in 100, or in fewer if those would cost too many bytes.
_ROWS_A_PLACE, _FEWEST_PLACES, _LOCAL_BYTES, _REMOTE_BYTES = 5, 8, 512 * 2**20, 64 * 2**20
_MOST_COPIED = 16 * 2**20  # bytes
_MOST_LISTED = 2**20  # rows, from which a sample is drawn


class Unsteady(ConfigError):
    """A row came out differently when it was computed again."""


def steady_digest(gauge: Gauge) -> str:
    """A digest of a sample's records, which stands for what the ops do. Raises Unsteady if they vary."""
    rows, digest = spread(gauge, _DRAWS if gauge.draws else ROWS), xxhash.xxh3_64()
    passes = int(np.clip(_DRAWS // max(1, len(rows)), 2, MOST_PASSES)) if gauge.draws else 2
    # A function that remembers rows, say to drop duplicates, will be left to stream. It must not have seen any by then.
    twin = _with_copied_functions(gauge)
    with closing(twin) if twin else nullcontext(gauge) as sampled:
        for some in np.split(rows, range(1, len(rows), ROWS)):  # one row first, in case it could not be copied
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
    return type(gauge)(top, gauge.measures, gauge.passed_over)


def _by_value(function: Any) -> Any:
    """A function that its module does not have is pickled with the globals that it names, and not as a name."""
    if not isinstance(function, FunctionType):
        return function
    twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def staleness(gauge: Gauge, index: RowIndex, shared_by: int = 0) -> str | None:
    """Says how the first row of a sample that no longer agrees with the index differs, if there is one.

    The index was made in pass 0, so a sample that agrees in another pass shows too that the results are steady.
    A loader checks each row that it serves. So for its measurements, which are `shared_by` so many ranks, the sample is
    kept small beside one rank's share.
    """
    extent = gauge.extent
    count = ROWS
    if shared_by > 1:
        count = int(np.clip((extent.stop - extent.start) // (4 * min(shared_by, 8)), _FEWEST_ROWS, ROWS))
    if not len(rows := spread(gauge, count)):
        return None
    blocks = np.unique(extent.starts.searchsorted(rows, "right") - 1).tolist()

    def stored(block: int) -> tuple[Ints, Records]:
        """Its rows of the sample and some that it kept. All the rows of these blocks may be millions."""
        records, (start, stop) = index.records(block), extent.starts[block : block + 2]
        kept = np.flatnonzero(records[LENGTH] != DROPPED)
        at = np.union1d(rows[(rows >= start) & (rows < stop)] - start, kept[_evenly(min(count, len(kept)), len(kept))])
        return at + start, records[at]

    parts = parallel_map(stored, blocks, REQUESTS if index.remote else 1)
    numbers, records = map(np.concatenate, zip(*parts, strict=True))
    if not shared_by:
        rows = with_enough_kept(rows, numbers[records[LENGTH] != DROPPED], count)
    if found := _difference(gauge, rows, records[numbers.searchsorted(rows)], gauge(rows, 1)):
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
    if not ((total := int(sizes.sum())) and gauge.needs_sample):
        return np.empty(0, np.int64)
    chosen = np.flatnonzero(sizes)
    wanted = max(places_to_sample([gauge.read], count), 2 * count * len(chosen) // total)  # blocks may have few rows
    if wanted < len(chosen):
        chosen = np.unique(sizes.cumsum().searchsorted(_evenly(wanted, total), "right"))
    listed = (gauge.rows_in(block) for block in blocks[chosen].tolist())
    if sizes[chosen].sum() > _MOST_LISTED:
        listed = (rows[_evenly(min(len(rows), _MOST_LISTED // len(chosen)), len(rows))] for rows in listed)
    rows: Ints = np.concatenate(list(listed))
    return rows[_evenly(min(count, len(rows)), len(rows))]


def places_to_sample(reads: Sequence[Read], count: int) -> int:
    """In how many places a sample of `count` rows lies, if each costs a block of all these sources."""
    cost = 0.0
    for read in reads:
        rows = max(int(read.source.block_rows.max(initial=0)), read.pool_rows() or 0)
        cost += rows * read.source.row_bytes / (_REMOTE_BYTES if read.source.remote else _LOCAL_BYTES)
    most = min(count, ROWS) // _ROWS_A_PLACE
    return max(_FEWEST_PLACES, int(1 / cost) if cost * most > 1 else most)


def in_windows(count: int, size: int, windows: int, width: int) -> Ints:
    """Up to `count` ascending numbers of range(size), from so many spread windows of about `width`."""
    width = max(width, -(-count // windows))
    if size <= windows * width:
        return _evenly(min(count, size), size)
    window, within = np.divmod(_evenly(count, windows * width), width)
    numbers: Ints = _evenly(windows, size // width)[window] * width + within
    return numbers


def with_enough_kept(sample: Ints, kept: Ints, count: int) -> Ints:
    """Adds to a sample until it has `count` of the `kept` rows, since a strict filter leaves it few."""
    others = kept[~np.isin(kept, sample)]
    missing = count - (len(kept) - len(others))
    return np.union1d(sample, others[_evenly(int(np.clip(missing, 0, len(others))), len(others))])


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
    before, after = in_words(then[first][LENGTH]), in_words(now[first][LENGTH])
    before, after = ("has one value", "has another value") if before == after else (before, after)
    return gauge.read.source.places([int(rows[first])])[0], before, after


def in_words(length: int) -> str:
    return {DROPPED: "is dropped", UNMEASURED: "is kept"}.get(length, f"has {length:,} tokens")
