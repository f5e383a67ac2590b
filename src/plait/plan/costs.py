"""Measuring the columns that a loader's batches go by, into an index of their own for each source."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from plait.core import Context, Op, RowWise, SourcePath, name_of
from plait.errors import ConfigError, StateError, suggest, wrong
from plait.ops.batches.measures import COST, KEY, SHAPE, WEIGHT, SourceMeasures, Values
from plait.ops.batches.rules import Rules
from plait.ops.decode import Decode, DecodeImages
from plait.ops.filter import Filter
from plait.ops.load_files import LoadFiles
from plait.ops.map import Map
from plait.ops.mix import Mix
from plait.ops.mix.conform import Conform
from plait.ops.read import Read
from plait.ops.replace import Fallible
from plait.order.hashing import Ints
from plait.plan.form import Form
from plait.plan.measurements import Measurement, Measuring
from plait.prepare.gauge import Measure
from plait.prepare.measuring import measure
from plait.rows import Rows
from plait.runtime.runtime import Runtime
from plait.sources.index import DROPPED, LENGTH
from plait.sources.row_set import NOTHING, RowSet

_TEXT = (pa.string(), pa.large_string(), pa.string_view())
_SAMPLE = 16  # rows, which show what a user's function does to the columns


def measured(
    form: Form, path: SourcePath, rules: Rules, record: Measurement | None, by: Measuring
) -> tuple[SourceMeasures, Measurement]:
    """A run that has begun has a `record`, and must measure the same again."""
    read, way = form.reads[path], Way(form, path)
    passed_over = read.excluded if record is None else RowSet.parse(record.passed_over)
    wanted = way.measures(rules) if read.stop > read.start else []
    columns = {each.name: each.column for each in wanted}
    if all(way.is_known(each) for each in wanted):
        return SourceMeasures(read, columns, lambda block: _known(read, columns, block)), Measurement("")
    if not by.allowed:
        raise wrong("measure", f"These batches go by {sorted(set(columns.values()))}, so measure cannot be False.")
    pipeline = way.up_to(wanted)
    if (index := measure(pipeline, wanted, passed_over=passed_over, rank=by.rank, world_size=by.world_size)) is None:
        raise way.varies(wanted)
    if record and rules.chooses_rows and record.fingerprint != index.fingerprint:
        raise StateError(
            f"The rows of {name_of(path)!r} have other values in {sorted(set(columns.values()))} than when this run "
            "began, so it would repeat some and skip others. Restore the functions, and whatever they use."
        )

    def of_block(block: int) -> tuple[Ints, Values]:
        records = index.records(block)
        return np.flatnonzero(records[LENGTH] != DROPPED), {name: records[name] for name in columns}

    return SourceMeasures(read, columns, of_block), Measurement(index.fingerprint, passed_over=str(passed_over))


def _known(read: Read, names: Collection[str], block: int) -> tuple[Ints, Values]:
    """The lengths that an index or token files have."""
    extent = read.extent
    kept = extent.rows(block, extent.index and extent.index.load(block)) - extent.starts[block]
    lengths = np.zeros(extent.source.block_rows[block], np.int64)
    if names:
        lengths[kept] = extent.lengths(block)
    return kept, dict.fromkeys(names, lengths)


class Way:
    """A source in file order, and the ops that its rows go through one by one. A place counts them all."""

    def __init__(self, form: Form, path: SourcePath) -> None:
        read, names = form.reads[path], iter(reversed(path))
        self._path, self._read = path, read
        self._shape: tuple[Measure, Op] | None = None
        self._labels = {op.label for op in form.lineage(path) if isinstance(op, Mix)}
        self.ops: list[Op] = [replace(read, shuffle=False, window=None, by_file=False, excluded=NOTHING)]
        for op in form.lineage(path)[1:]:
            if isinstance(op, DecodeImages) and len(op.sizes) > 1:
                self._shape = Measure(SHAPE, len(self.ops), "header", op.name), replace(op, upstream=self.ops[-1])
            if isinstance(op, Fallible) and op.replaces:  # its stand-ins are drawn at random
                break
            if isinstance(op, Mix):
                self.ops.append(Conform(self.ops[-1], op, next(names)))
            elif isinstance(op, RowWise | Filter):
                self.ops.append(replace(op, upstream=self.ops[-1]))
        self.last_filter = max((at for at, op in enumerate(self.ops, 1) if isinstance(op, Filter)), default=1)

    def measures(self, rules: Rules) -> list[Measure]:
        """A column of `distinct` that it lacks is left out, since another source may have it."""
        costs = {COST: rules.budget.by if rules.budget else None, WEIGHT: rules.balance}
        found = [self._shape[0]] if self._shape else []
        for name, column in costs.items():
            if column is not None and (place := self._place_of(column)):
                found.append(Measure(name, place, "cost", column))
            elif column is not None:
                advice = (
                    "Call tokenize first." if column == "input_ids" else suggest(column, self._columns(len(self.ops)))
                )
                option = "global_batch_size" if name == COST else "balance"
                raise wrong(option, f"The batches go by {column!r}, which {name_of(self._path)!r} lacks. {advice}")
        for number, column in enumerate(self._texts() if rules.distinct is True else sorted(rules.distinct)):
            if place := self._before_decoding(column) or self._place_of(column):
                found.append(Measure(f"{KEY} {number}", place, "key", column))
        return found

    def up_to(self, wanted: list[Measure]) -> Op:
        """The pipeline as far as these need it. That of a header ends with its decoder, which is never run."""
        place = max(self.last_filter, *(each.after for each in wanted))
        return self._shape[1] if self._shape and self._shape[0].after == place else self.ops[place - 1]

    def is_known(self, wanted: Measure) -> bool:
        return wanted.kind == "cost" and self._has_lengths(wanted.column)

    def _has_lengths(self, column: str | None) -> bool:
        """Whether the source's own index, or its token files, have this column's lengths."""
        for op in reversed(self.ops):
            if column is None or isinstance(op, Filter):
                return False
            if op.traits.length_column == column:
                return True
            column = op.source_of(column) if isinstance(op, RowWise) else None
        return False

    def varies(self, wanted: list[Measure]) -> ConfigError:
        ops = self.ops[: max(each.after for each in wanted)]
        maps = [op for op in ops if getattr(op, "with_rng", False)] or [op for op in ops if isinstance(op, Map)]
        columns = " or ".join(sorted({repr(each.column) for each in wanted}))
        return ConfigError(
            f"{columns} of {name_of(self._path)!r} comes out differently each time, after "
            f"{(maps or self.ops)[-1].explain()}, so the batches cannot be planned by it. Go by a column that is made "
            "without chance."
        )

    def _before_decoding(self, column: str) -> int | None:
        """Pictures and recordings are told apart by their files. A segment is only a part of its file."""
        for place, op in enumerate(self.ops):
            if isinstance(op, Decode) and column in op.inputs and op.source_of(column) is None:
                is_whole = op.reads_whole_files and column in self._columns(place) and op.names == [op.name]
                return place if is_whole else None
        return None

    def _place_of(self, column: str) -> int | None:
        """The last at which the rows have it. If that would take decoding, an earlier one at which it is the same."""
        if self._has_lengths(column):
            return len(self.ops)
        decoders = [
            at for at, op in enumerate(self.ops) if isinstance(op, Decode | LoadFiles) and at >= self.last_filter
        ]
        place = next((at for at in range(len(self.ops), 0, -1) if column in self._columns(at)), None)
        if place and decoders and decoders[0] < place and column in self._columns(decoders[0]):
            ops = self.ops[decoders[0] : place]
            if any(isinstance(op, Map) for op in ops) and self._is_same(column, decoders[0], place):
                return decoders[0]
        return place

    def _columns(self, place: int) -> Sequence[str]:
        known = self.ops[place - 1].traits.columns
        return list(self._sample[place - 1].columns if known is None else known)

    def _texts(self) -> list[str]:
        """The columns of text that the last rows with any have. Those after `tokenize` may have none left."""
        for place in range(len(self.ops), 0, -1):
            traits, names = self.ops[place - 1].traits, []
            for name in self._columns(place):
                if (dtype := (traits.columns or {}).get(name)) is None:
                    is_text = any(isinstance(each, str) for each in self._sample[place - 1].columns[name].to_list())
                else:
                    is_text = getattr(dtype, "value_type", dtype) in _TEXT
                names += [name] if is_text and self._first_name(name, place) not in self._labels else []
            if names:
                return names
        return []

    def _first_name(self, column: str, place: int) -> str:
        """The name that a column had before it was renamed."""
        for op in reversed(self.ops[:place]):
            if column not in self._labels and isinstance(op, RowWise):
                column = op.source_of(column) or column
        return column

    def _is_same(self, column: str, *places: int) -> bool:
        before, after = (self._sample[place - 1].columns[column].to_list() for place in places)
        return all(map(np.array_equal, before, after))

    @cached_property
    def _sample(self) -> list[Rows]:
        """Some rows after each op: the first that the filters keep."""
        read, extent = self._read, self._read.extent
        with closing(Runtime()) as runtime:
            fetcher = read.fetcher(context := Context(runtime))
            changes = [op.change(context) for op in self.ops if isinstance(op, RowWise | Filter)]
            for block in extent.blocks:
                numbers = extent.rows(block, extent.index and extent.index.load(block))
                numbers, held = numbers[~read.excluded.holds(numbers)], fetcher.open([block])
                for start in range(0, len(numbers), _SAMPLE):
                    found = [fetcher.rows(0 * (some := numbers[start : start + _SAMPLE]), some).decoded()]
                    for change in changes:
                        found.append(change(found[-1]).decoded() if len(found[-1]) else found[-1])
                    if len(found[-1]):
                        return found
                del held
        raise ConfigError(f"{name_of(self._path)!r} has no rows. Check its filters, or leave it out.")
