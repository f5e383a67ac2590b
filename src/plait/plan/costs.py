"""Measuring the columns that a loader's batches go by, into an index of their own for each source."""

from __future__ import annotations

from collections.abc import Collection, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from plait.core import Context, Op, RowWise, SourcePath, name_of
from plait.errors import ConfigError, RowError, StateError, suggest, wrong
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
from plait.ops.sizes import costs_of_column, is_texts, keys_of_column
from plait.order.hashing import Ints, permutation
from plait.plan.form import Form
from plait.plan.measurements import Measurement, Measuring
from plait.prepare.gauge import Measure
from plait.prepare.measuring import measure
from plait.rows import Rows
from plait.rows.buffers import TEXT_TYPES, is_list
from plait.runtime.runtime import Runtime
from plait.sources.index import DROPPED, LENGTH, RowIndex
from plait.sources.row_set import NOTHING, RowSet

_SAMPLE = 16  # rows, which show what columns a user's function gives
_WIDE_SAMPLE = 256  # rows at most, and one in 16, which show whether a function after a decoder changes a column
_MOST_TEXTS = 64  # in one list


def measured(
    form: Form, path: SourcePath, rules: Rules, record: Measurement | None, by: Measuring
) -> tuple[SourceMeasures, Measurement]:
    """A run that has begun has a `record`, and must measure the same again."""
    read, way = form.reads[path], Way(form, path)
    passed_over = read.excluded if record is None else RowSet.parse(record.passed_over)
    wanted = way.measures(rules) if read.stop > read.start else []
    if all(way.is_known(each) for each in wanted):
        columns = {each.name: each.column for each in wanted}
        return SourceMeasures(read, columns, lambda block: _known(read, columns, block)), Measurement("")
    if not by.allowed:
        names = sorted({each.column for each in wanted})
        raise wrong("measure", f"These batches go by {names}, so measure cannot be False.")

    def index_of(wanted: list[Measure]) -> RowIndex:
        found = measure(way.up_to(wanted), wanted, passed_over=passed_over, rank=by.rank, world_size=by.world_size)
        if found is None:
            raise way.varies(wanted)
        return found

    if lists := [each for each in wanted if each.items > 1]:  # each text gets a key of its own
        counts = index_of([each._replace(kind="items") for each in lists])
        wanted = [each for each in wanted if each not in lists]
        for each in lists:
            most = max(int(counts.records(block)[each.name].max()) for block in read.extent.blocks)
            items = min(max(1, most), _MOST_TEXTS)
            wanted += [each._replace(name=f"{each.name}.{item}", item=item, items=items) for item in range(items)]
    index, columns = index_of(wanted), {each.name: each.column for each in wanted}
    if record and rules.chooses_rows and record.fingerprint != index.fingerprint:
        raise StateError(
            f"The rows of {name_of(path)!r} have other values in {sorted(set(columns.values()))} than when this run "
            "began, so it would repeat some and skip others. Restore the functions, and whatever they use."
        )

    def of_block(block: int) -> tuple[Ints, Values]:
        records = index.records(block)
        return np.flatnonzero(records[LENGTH] != DROPPED), {name: records[name] for name in columns}

    assumed = [each for each in wanted if each.column in way.assumed]
    found = SourceMeasures(read, columns, of_block, partial(_check_assumed, assumed) if assumed else None)
    return found, Measurement(index.fingerprint, passed_over=str(passed_over))


def _check_assumed(measures: list[Measure], rows: Rows, planned: Values) -> None:
    for each in measures:
        if (column := rows.columns.get(each.column)) is None:
            continue
        is_key = each.kind == "key"
        now = (
            keys_of_column(each.column, column, each.item, each.items)
            if is_key
            else costs_of_column(each.column, column)
        )
        if len(changed := np.flatnonzero(now != planned[each.name])):
            raise RowError(
                int(changed[0]),
                f"a function after decoding changes its {each.column!r}, by which the batches were planned. In a "
                "sample it did not. Give that column another name until the function, and begin a new run; or exclude "
                "the row.",
            )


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
        self._replacing: Op | None = None  # the op before which it ends
        self.assumed: set[str] = set()  # the columns that a function is taken to leave alone
        self._labels = {op.label for op in form.lineage(path) if isinstance(op, Mix)}
        self.ops: list[Op] = [replace(read, shuffle=False, window=None, by_file=False, excluded=NOTHING)]
        for op in form.lineage(path)[1:]:
            if isinstance(op, DecodeImages) and len(op.sizes) > 1:
                self._shape = Measure(SHAPE, len(self.ops), "header", op.name), replace(op, upstream=self.ops[-1])
            if isinstance(op, Fallible) and op.replaces:  # its stand-ins are drawn at random
                self._replacing = op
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
            if column is not None and (op := self._replacing) and not self._outlasts(column, op):
                raise wrong(
                    "balance",
                    f'balance cannot go by {column!r}, which comes after on_error="replace" in {op.explain()}. Go by a '
                    "column from before that.",
                )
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
                items = _MOST_TEXTS if self._kind_of(column, place) == "texts" else 1
                found.append(Measure(f"{KEY} {number}", place, "key", column, items=items))
        return found

    def _outlasts(self, column: str, op: Op) -> bool:
        return column in self._columns(len(self.ops)) and not (isinstance(op, Decode) and column == op.name)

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
                self.assumed.add(column)
                return decoders[0]
        return place

    def _columns(self, place: int) -> Sequence[str]:
        known = self.ops[place - 1].traits.columns
        return list(self._sample[place - 1].columns if known is None else known)

    def _texts(self) -> list[str]:
        """The columns of text that the last rows with any have. Those after `tokenize` may have none left."""
        for place in range(len(self.ops), 0, -1):
            names = [name for name in self._columns(place) if self._kind_of(name, place)]
            if names := [name for name in names if self._first_name(name, place) not in self._labels]:
                return names
        return []

    def _kind_of(self, column: str, place: int) -> str | None:
        """Gives "text", "texts" for lists of them, or None. For a sample of nulls, it goes by an earlier place."""
        if (dtype := (self.ops[place - 1].traits.columns or {}).get(column)) is not None:
            items = dtype.value_type if is_list(dtype) else dtype
            if getattr(items, "value_type", items) not in TEXT_TYPES:
                return None
            return "texts" if is_list(dtype) else "text"
        values = self._sample[place - 1].columns[column].to_list()
        if any(map(is_texts, values)):
            return "texts"
        if any(isinstance(each, str) for each in values):
            return "text"
        is_blank = all(each is None or (isinstance(each, list) and not each) for each in values)
        has_earlier = place > 1 and column in self._columns(place - 1)
        return self._kind_of(column, place - 1) if is_blank and has_earlier else None

    def _first_name(self, column: str, place: int) -> str:
        """The name that a column had before it was renamed."""
        for op in reversed(self.ops[:place]):
            if column not in self._labels and isinstance(op, RowWise):
                column = op.source_of(column) or column
        return column

    def _is_same(self, column: str, *places: int) -> bool:
        extent = self._read.extent
        blocks = extent.blocks[:: 1 + len(extent.blocks) // _SAMPLE]
        count = min(_WIDE_SAMPLE, max(_SAMPLE, (self._read.stop - self._read.start) // 16))
        for found in self._computed(blocks, -(-count // max(1, len(blocks)))):
            before, after = (found[place - 1].columns[column].to_list() for place in places)
            if len(before) != len(after) or not all(map(np.array_equal, before, after)):
                return False
        return True

    @cached_property
    def _sample(self) -> list[Rows]:
        """Some rows after each op: the first that the filters keep."""
        with closing(self._computed(self._read.extent.blocks, None)) as found:
            if (first := next(found, None)) is None:
                raise ConfigError(f"{name_of(self._path)!r} has no rows. Check its filters, or leave it out.")
        return first

    def _computed(self, blocks: range, most: int | None) -> Generator[list[Rows], None, None]:
        """A few rows at a time, after each op, if the filters keep any. It takes `most` rows of each block, spread."""
        read, extent = self._read, self._read.extent
        with closing(Runtime()) as runtime:
            fetcher = read.fetcher(context := Context(runtime))
            changes = [op.change(context) for op in self.ops if isinstance(op, RowWise | Filter)]
            for block in blocks:
                numbers = extent.rows(block, extent.index and extent.index.load(block))
                numbers, held = numbers[~read.excluded.holds(numbers)], fetcher.open([block])
                numbers = numbers if most is None else np.sort(numbers[permutation(block, len(numbers))[:most]])
                for start in range(0, len(numbers), _SAMPLE):
                    found = [fetcher.rows(0 * (some := numbers[start : start + _SAMPLE]), some).decoded()]
                    for change in changes:
                        found.append(change(found[-1]).decoded() if len(found[-1]) else found[-1])
                    if len(found[-1]):
                        yield found
                del held
