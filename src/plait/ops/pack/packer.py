"""What both ways of packing share: which tokens of a document count, and rows made from pieces of them."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from plait.core import Context, Transform
from plait.errors import ConfigError, DataError, RowError
from plait.ops.overflow import Overflow
from plait.ops.pack.carry import carried
from plait.ops.pack.layout import Following, Layout
from plait.order.grouping import offsets_of, ranges, sizes_of
from plait.order.hashing import Ints
from plait.rows import Column, Rows, SpanColumn, column_of
from plait.rows.conventions import IGNORED
from plait.rows.objects import UNTYPED
from plait.rows.ragged import RaggedArray
from plait.rows.spans import Copier

BOUNDARIES = ("position_ids", "segment_ids")


@dataclass(frozen=True)
class Packer:
    length: int
    names: tuple[str, ...]
    boundaries: bool
    pad_id: int | None
    overflow: str
    labels: bool = False  # labels="next"
    mix_labels: tuple[tuple[str, tuple[str, ...]], ...] = ()  # columns that name a mix's source, with the sorted names
    carry: tuple[str, ...] = ()
    measure: str | None = None  # a plan sets it, if the documents are references that have their lengths

    @property
    def tokens(self) -> str:
        """The column that holds the tokens."""
        others = (name for name in self.names if name not in dict(self.mix_labels))
        return "input_ids" if "input_ids" in self.names else next(others, self.names[0])

    @property
    def counting(self) -> Overflow:
        return Overflow(self.overflow, self.length)

    def documents(self, op: Transform, context: Context, rows: Rows) -> Rows:
        """The columns to pack, checked."""
        rows = rows.decoded()
        with context.locate_errors(rows):
            tokens = _numbers(self.tokens, op.column(rows, self.tokens))
            given = {name: op.column(rows, name) for name in self.names} | {self.tokens: tokens}
            given |= {name: _for_each_token(name, given[name], names, tokens) for name, names in self.mix_labels}
            columns: dict[str, Column] = {name: _numbers(name, column) for name, column in given.items()}
            first, *others = self.names
            for name in others:
                ours, theirs = columns[first].lengths(), columns[name].lengths()
                if (ours != theirs).any():
                    row = int(np.argmax(ours != theirs))
                    raise RowError(
                        row,
                        f"{first!r} has {ours[row]} values and {name!r} has {theirs[row]}. "
                        "Columns that are packed side by side need one value for each token.",
                    )
            columns |= {name: op.column(rows, name) for name in self.carry}
        return Rows(columns, rows.origins)

    def lengths(self, documents: Rows) -> tuple[Ints, Ints]:
        """How many of each document's tokens are packed, and how many it loses to `overflow`."""
        lengths = documents.columns[self.measure or self.tokens].lengths() if len(documents) else np.empty(0, np.int64)
        return (kept := self.kept(lengths)), lengths - kept

    def kept(self, lengths: Ints) -> Ints:
        return self.counting.kept(lengths)

    def rows_in(self, tokens: int, length: int) -> int:
        """The rows that method="concat" makes of so many tokens."""
        return tokens // length if self.pad_id is None else -(-tokens // length)

    def padding(self, name: str, dtype: np.dtype[Any]) -> npt.NDArray[Any]:
        value = (self.pad_id or 0) if name == self.tokens else IGNORED if name == "labels" else 0
        try:
            return np.full(self.length, dtype.type(value))
        except OverflowError:
            raise ConfigError(f"pack pads {name!r} with {value}, which its type {dtype} cannot hold.") from None

    def rows(self, layout: Layout) -> Rows:
        documents, which, starts, sizes, bounds, following = layout
        room = self.length - sizes_of(offsets_of(sizes)[bounds])
        padded = np.flatnonzero(room)
        pad_at, pad_sizes = bounds[padded + 1], room[padded]  # a piece of padding ends each row with room
        padded_bounds = bounds + offsets_of(np.sign(room))
        columns: dict[str, Column] = {}
        for name in self.names:
            spans = _numbers(name, documents.columns[name])
            fields = spans.parts(which, starts, sizes)
            if len(padded):
                pads = _prefixes(spans.dtype, self.padding(name, spans.item_dtype), pad_sizes)
                fields = [np.insert(old, pad_at, new) for old, new in zip(fields, pads, strict=True)]
            columns[name] = SpanColumn(
                pa.list_(spans.dtype.value_type, self.length), RaggedArray(fields, padded_bounds)
            )
        if self.labels:
            labels = self._next_tokens(
                columns[self.tokens], _numbers(self.tokens, documents.columns[self.tokens]), following
            )
            if self.boundaries:
                # The last token of each piece, unless its row ends there and its document goes on in the next.
                last = bounds[following.rows + 1] - 1
                goes_on = last[(which[last] == following.which) & ((starts + sizes)[last] == following.starts)]
                ends = sizes.cumsum() + offsets_of(room)[:-1].repeat(sizes_of(bounds)) - 1
                labels.put(np.delete(ends, goes_on), IGNORED)
            labels[padded] = np.where(np.arange(self.length, 0, -1) > pad_sizes[:, None] + 1, labels[padded], IGNORED)
            columns["labels"] = self._matrix(labels)
        if self.boundaries:
            segments = np.insert(ranges(np.ones_like(room), sizes_of(bounds)), pad_at, 0)
            sizes = np.insert(sizes, pad_at, pad_sizes)
            dtype = pa.list_(pa.int32(), self.length)
            positions = _prefixes(dtype, np.arange(self.length, dtype=np.int32), sizes)
            columns["position_ids"] = SpanColumn(dtype, RaggedArray(positions, padded_bounds))
            columns["segment_ids"] = self._matrix(segments.astype(np.int32).repeat(sizes))
        columns |= {name: carried(documents.columns[name], which, bounds) for name in self.carry}
        return Rows(columns, layout.origins())

    def _next_tokens(self, packed: Column, documents: SpanColumn, following: Following) -> npt.NDArray[Any]:
        """[rows, length]"""
        assert isinstance(packed, SpanColumn)
        labels = np.empty((len(packed), self.length), label_dtype(packed.item_dtype))
        labels[:, :-1], labels[:, -1] = _values(packed).reshape(labels.shape)[:, 1:], IGNORED
        pieces = documents.parts(following.which, following.starts, np.ones_like(following.starts))
        labels[following.rows, -1] = _values(SpanColumn(documents.dtype, RaggedArray(pieces)))
        return labels

    def _matrix(self, values: npt.NDArray[Any]) -> SpanColumn:
        dtype = pa.list_(pa.from_numpy_dtype(values.dtype), self.length)
        return SpanColumn.over(dtype, values.reshape(-1), np.arange(0, values.size + 1, self.length))


def label_dtype(tokens: np.dtype[Any]) -> np.dtype[Any]:
    """A type for both the tokens and -100."""
    return np.dtype(np.int64) if tokens == np.uint64 else np.promote_types(tokens, np.int32)


def _values(column: SpanColumn) -> npt.NDArray[Any]:
    return Copier(column).flat(0, len(column))[0]


def _prefixes(dtype: pa.DataType, values: npt.NDArray[Any], sizes: Ints) -> list[npt.NDArray[Any]]:
    """Pieces that are each the first so many of the same values."""
    return SpanColumn.over(dtype, values, np.array([0, len(values)])).parts(0 * sizes, 0 * sizes, sizes)


def _for_each_token(name: str, label: Column, sources: tuple[str, ...], tokens: SpanColumn) -> Column:
    """The number of each document's source, once for each of its tokens."""
    numbers, labels = {source: number for number, source in enumerate(sources)}, label.to_list()
    if not isinstance(labels[0], str):  # a function has made lists of them already
        return label
    found = np.fromiter(map(numbers.get, labels, repeat(-1)), np.int32, len(labels))
    if found.min() < 0:
        row = int(found.argmin())
        raise RowError(row, f"cannot pack: {name!r} is {labels[row]!r:.80}, which is no source of its mix.")
    return SpanColumn.over(pa.large_list(pa.int32()), found.repeat(tokens.lengths()), offsets_of(tokens.lengths()))


def _numbers(name: str, column: Column) -> SpanColumn:
    """A column as lists of numbers, or the first row that is not one."""
    if isinstance(column, SpanColumn) and hasattr(column.dtype, "value_type"):
        return column
    try:
        array = column.arrow()
        if getattr(array.type, "value_type", None) == pa.null():
            array = array.cast(pa.list_(pa.int64()))
        spans = column_of(array)
        if not isinstance(spans, SpanColumn):  # its buffers may have nulls outside these rows, which a copy lacks
            spans = column_of(pa.concat_arrays([array]))
        if isinstance(spans, SpanColumn) and hasattr(spans.dtype, "value_type"):
            return spans
    except UNTYPED:
        pass
    for index, value in enumerate(column.to_list()):
        try:
            values = np.asarray(value)
        except ValueError:
            values = np.empty(())
        if values.ndim != 1 or values.dtype.kind not in "biuf":
            raise RowError(index, f"cannot pack: {name!r} must be a list of numbers, not {value!r:.80}.")
    raise DataError(f"Cannot pack {name!r}: its rows hold numbers of types that do not go together.")
