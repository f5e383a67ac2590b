"""`Dataset.partition`: one pass notes a hash of each row's value in one index, of which each part is a view.

The index lies in the cache; see `measuring`. Beside it lies a summary, which has each part's value and says where its
rows are, so that opening the parts reads none of the index's records.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from typing import Any

import numpy as np
import xxhash

from plait.core import Op, RowWise
from plait.errors import ConfigError, DataError, suggest, wrong
from plait.io import disk_cache
from plait.io.atomic import discard
from plait.io.cancel import check_cancelled
from plait.ops.filter import Filter
from plait.ops.index import Index
from plait.ops.partition import MOST_PARTS, Value, key_of_text, keys_of, part_of, text_of, value_of
from plait.ops.read import Read
from plait.ops.replace import Fallible
from plait.order.grouping import groups, offsets_of
from plait.order.hashing import Ints, hashes
from plait.prepare.build import Engine
from plait.prepare.checks import own_rank
from plait.prepare.gauge import Gauge, Measure
from plait.prepare.index import _unshuffled
from plait.prepare.inputs import Inputs
from plait.prepare.manifest import made_from, sealed, unsealed
from plait.prepare.measuring import in_the_cache
from plait.prepare.samples import Unsteady
from plait.rows import Rows
from plait.sources.files import FileSource
from plait.sources.parts import KEY, PartIndex, Spread, Whole
from plait.sources.row_set import NOTHING

_Summary = dict[str, tuple[bytes, str]]  # by the value's text: the arrays of its Spread, and its fingerprint


def partitioned(op: Op, column: str, engine: Engine | None = None) -> dict[Any, Index]:
    """The parts in the order of their values, with None last. `engine` works like `map`."""
    read = _source_of(op, column)
    has_lengths = op.traits.length_column == "input_ids" and read.extent.tokens is not None
    whole = Whole(read.extent, has_lengths, None)
    if (spreads := _by_files(op, read, column, whole)) is None:
        whole, spreads = _by_rows(op, column, whole, engine)
    values = {text: value_of(text) for text in spreads}
    if len(set(values.values())) < len(values):
        raise DataError(
            f"{column!r} has booleans beside 0 or 1, which one dict cannot hold. Use map to make them alike."
        )
    texts = sorted(values, key=lambda text: (values[text] is None, type(values[text]).__name__, values[text]))
    # A row that was filtered out before has no part. Each takes its share of those, so that a mix counts them once.
    filtered, ends = whole.keys or read.index, offsets_of(np.array([spreads[each].rows.sum() for each in texts], int))
    shares = np.diff(
        [end * (filtered.filtered_rows if filtered else 0) // max(1, int(ends[-1])) for end in ends.tolist()]
    )
    indexes = (PartIndex(whole, key_of_text(each), spreads[each], int(shares[at])) for at, each in enumerate(texts))
    return {
        values[text]: part_of(op, Value(column, text), index, has_lengths)
        for text, index in zip(texts, indexes, strict=True)
    }


def _source_of(op: Op, column: str) -> Read:
    """Refuses a pipeline in which a row's part would not follow from that row alone."""
    first, *rest = op.chain()
    if not isinstance(first, Read):
        advice = "Partition each source, then mix." if first.branches() else "cache() an iterable."
        raise ConfigError(f"partition cannot come after {first.explain()}. {advice}")
    for each in rest:
        if not isinstance(each, RowWise | Filter) or (isinstance(each, Fallible) and each.replaces):
            how = ' with on_error="replace"' if isinstance(each, RowWise) else ""
            raise ConfigError(f"partition cannot come after {each.explain()}{how}. Apply that to each part.")
    if (known := op.traits.columns) is not None and column not in known:
        raise wrong("column", f"partition needs a column {column!r}. {suggest(column, known)}")
    return first


def _refuse_many(column: str, count: int) -> None:
    if count > MOST_PARTS:
        raise wrong(
            "column",
            f"{column!r} has over {MOST_PARTS:,} values, which is the most that partition takes. Use map to put the "
            "rare ones together, or use filter or split.",
        )


def _by_files(op: Op, read: Read, column: str, whole: Whole) -> dict[str, Spread] | None:
    """None unless the column has one value in each file, and no filter has to look at the rows."""
    name: str | None = column
    for each in reversed(op.chain()[1:]):
        name = each.source_of(name) if name is not None and isinstance(each, RowWise) else None
    source, extent = read.source, whole.extent
    if name is None or not isinstance(source, FileSource) or (values := source.values_by_file(name)) is None:
        return None
    numbers: dict[str, int] = {}
    try:
        of_files = np.array([numbers.setdefault(text_of(value), len(numbers)) for value in values], np.int64)
    except ValueError:  # going over the rows will name one
        return None
    rows, texts = np.diff(extent.bounds()), list(numbers)
    of_blocks = of_files.repeat(np.diff(source.file_blocks()))[extent.blocks.start : extent.blocks.stop]
    tokens, filled = extent.tokens if extent.tokens is not None else 0 * rows, np.flatnonzero(rows)
    parts = groups(of_blocks[filled]) if len(filled) else []
    _refuse_many(column, len(parts))
    earlier, spreads = f"{extent.start} {extent.index.fingerprint if extent.index else ''};".encode(), {}
    for number, places in parts:
        at = filled[places]
        table = np.array([at + extent.blocks.start, rows[at], tokens[at]], "<i8")
        spreads[texts[number]] = _spread(table, xxhash.xxh3_64_hexdigest(earlier + table.tobytes()))
    return spreads


class _PartGauge(Gauge):
    """Its one measure is the hash of each row's value. It remembers the values that it has seen."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.column, self.texts = self.measures[0].column, dict[int, str]()
        self.needs_sample = bool(self.ops_run)

    def values(self, measure: Measure, rows: Rows, op: Op) -> Any:
        if self.column not in rows.columns:
            raise wrong("column", f"partition needs a column {self.column!r}. {suggest(self.column, rows.columns)}")
        keys, texts = keys_of(self.column, rows.columns[self.column])
        self.texts.update(texts)
        _refuse_many(self.column, len(self.texts))
        return keys

    def text_at(self, row: int, key: int) -> str:
        """The value of a row that has this hash. It is computed again if another process has measured it."""
        if key not in self.texts:
            self(np.array([row]))
        if key not in self.texts:
            raise Unsteady(
                f"{self.read.source.places([row])[0]}: this row has another value when it is computed again."
            )
        return self.texts[key]


def _by_rows(op: Op, column: str, whole: Whole, engine: Engine | None) -> tuple[Whole, dict[str, Spread]]:
    in_order, (rank, world_size) = _unshuffled(op), own_rank()
    facts = {**made_from(in_order, None), "partition": column}
    with closing(_PartGauge(in_order, [Measure(KEY, len(op.chain()), "key", column)], NOTHING, world_size)) as gauge:
        try:
            # Comparing the files' values would cost as much as this pass, so a file with a new time is read anew.
            keys = in_the_cache(gauge, facts, Inputs(in_order, facts, engine).versions(), rank, world_size, engine)
            whole = whole._replace(keys=keys)
            path = disk_cache.path_of("index", "parts", keys.name, keys.fingerprint, whole.has_lengths)
            for _ in range(2):
                summary = disk_cache.use(
                    path,
                    lambda file: file.writelines([sealed(_summary(gauge, whole))]),
                    lambda path: unsealed(path.read_bytes(), _Summary),
                )
                if summary is not None:
                    tables = {text: np.frombuffer(data, "<i8").reshape(3, -1) for text, (data, _) in summary.items()}
                    return whole, {text: _spread(table, summary[text][1]) for text, table in tables.items()}
                discard(path)
        except Unsteady as error:
            cause = str(error).partition(" An index holds")[0]
            raise ConfigError(
                f"{cause} partition needs the same {column!r} each time. cache() the rows first."
            ) from None
    raise disk_cache.CacheError(f"{path} is damaged as soon as it is written. Set PLAIT_CACHE to another disk.")


def _summary(gauge: _PartGauge, whole: Whole) -> _Summary:
    firsts, sums, entries = dict[int, int](), defaultdict[int, int](int), defaultdict[int, bytearray](bytearray)
    for block in whole.extent.blocks:
        check_cancelled()
        for key, first, total, entry in _parts_in(whole, block):
            firsts.setdefault(key, first)
            sums[key] += total
            entries[key] += entry
        _refuse_many(gauge.column, len(firsts))
    return {
        gauge.text_at(row, key): (
            np.frombuffer(entries[key], "<i8").reshape(-1, 3).T.tobytes(),
            f"{sums[key] % 2**64:016x}",
        )
        for key, row in firsts.items()
    }


def _parts_in(whole: Whole, block: int) -> Iterable[tuple[int, int, int, bytes]]:
    """For each part in a block: its hash, its first row, the sum of its rows' hashes, and the block's entry."""
    assert whole.keys is not None
    keys = whole.keys.records(block)[KEY]
    if not len(rows := np.flatnonzero(keys)):
        return ()
    rows = rows[keys[rows].argsort(kind="stable")]
    found, starts, counts = np.unique(keys[rows], return_index=True, return_counts=True)
    lengths = whole.lengths(block)[rows] if whole.has_lengths else 0 * rows
    rows += whole.extent.starts[block]
    sums = np.add.reduceat(hashes(hashes(0, rows), lengths), starts)
    entries = np.column_stack([np.full(len(found), block), counts, np.add.reduceat(lengths, starts)]).astype("<i8")
    return zip(found.tolist(), rows[starts].tolist(), sums.tolist(), map(np.ndarray.tobytes, entries), strict=True)


def _spread(table: Ints, fingerprint: str) -> Spread:
    return Spread(table[0], table[1], table[2], fingerprint)
