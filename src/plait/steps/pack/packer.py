"""What both ways of packing share: which tokens of a document count, and rows made from pieces of them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from plait.core.context import Context
from plait.core.step import Transform
from plait.errors import ConfigError, DataError, RowError
from plait.order.grouping import offsets_of, ranges, sizes_of
from plait.order.hashing import Ints
from plait.rows.columns import Column, lengths_of, to_list
from plait.rows.conventions import IGNORED
from plait.rows.objects import UNTYPED
from plait.rows.ragged import RaggedArray
from plait.rows.spans import SpanColumn
from plait.rows.table import CUT, START, STOP, Rows

LOSSES = ("dropped_documents", "dropped_tokens", "padded_tokens")
BOUNDARIES = ("position_ids", "segment_ids")


@dataclass(frozen=True)
class Packer:
    length: int
    names: tuple[str, ...]
    boundaries: bool
    pad_id: int | None
    overflow: str

    def documents(self, step: Transform, context: Context, rows: Rows) -> Rows:
        """The columns to pack, checked."""
        with context.locate_errors(rows):
            columns: dict[str, Column] = {name: _numbers(name, step.column(rows, name)) for name in self.names}
            first, *others = self.names
            for name in others:
                ours, theirs = lengths_of(columns[first]), lengths_of(columns[name])
                for row in np.flatnonzero(ours != theirs)[:1].tolist():
                    raise RowError(
                        row,
                        f"{first!r} has {ours[row]} values and {name!r} has {theirs[row]}. "
                        "Columns that are packed side by side need one value for each token.",
                    )
        return Rows(columns, rows.origins)

    def lengths(self, documents: Rows) -> tuple[Ints, Ints]:
        """Each document's tokens that are packed, and [documents, LOSSES]: what `overflow` takes from it."""
        lengths = lengths_of(documents.columns[self.names[0]]) if len(documents) else np.empty(0, np.int64)
        losses = np.zeros((len(lengths), len(LOSSES)), np.int64)
        if self.overflow == "split":
            return lengths, losses
        kept = np.where(lengths > self.length, self.length if self.overflow == "truncate" else 0, lengths)
        losses[:, 0], losses[:, 1] = (kept == 0) & (lengths > 0), lengths - kept
        return kept, losses

    def padding(self, name: str, dtype: np.dtype[Any]) -> npt.NDArray[Any]:
        tokens = "input_ids" if "input_ids" in self.names else self.names[0]
        value = (self.pad_id or 0) if name == tokens else IGNORED if name == "labels" else 0
        try:
            return np.full(self.length, dtype.type(value))
        except OverflowError:
            raise ConfigError(f"pack pads {name!r} with {value}, which its type {dtype} cannot hold.") from None

    def rows(self, documents: Rows, which: Ints, starts: Ints, sizes: Ints, bounds: Ints) -> Rows:
        """Piece i is documents[which[i]][starts[i]:][:sizes[i]]; `bounds` deals the pieces to the rows."""
        origins = documents.origins.fields[0].take(which, axis=0)
        origins[:, START], origins[:, STOP] = starts, starts + sizes
        origins[:, CUT] *= starts == 0
        room = self.length - sizes_of(offsets_of(sizes)[bounds])
        padded = np.flatnonzero(room)
        pad_at, pad_sizes = bounds[padded + 1], room[padded]  # a piece of padding ends each row with room
        padded_bounds = bounds + offsets_of(np.sign(room))
        columns: dict[str, Column] = {}
        for name in self.names:
            spans = _numbers(name, documents.columns[name])
            fields = spans.parts(which, starts, sizes)
            if len(padded):
                pads = _prefixes(spans.type, self.padding(name, spans.dtype), pad_sizes)
                fields = [np.insert(old, pad_at, new) for old, new in zip(fields, pads, strict=True)]
            columns[name] = SpanColumn(pa.list_(spans.type.value_type, self.length), RaggedArray(fields, padded_bounds))
        if self.boundaries:
            segments = np.insert(ranges(np.ones_like(room), sizes_of(bounds)), pad_at, 0)
            sizes = np.insert(sizes, pad_at, pad_sizes)
            kind = pa.list_(pa.int32(), self.length)
            positions = _prefixes(kind, np.arange(self.length, dtype=np.int32), sizes)
            columns["position_ids"] = SpanColumn(kind, RaggedArray(positions, padded_bounds))
            numbers = segments.astype(np.int32).repeat(sizes)
            columns["segment_ids"] = SpanColumn.over(kind, numbers, np.arange(0, len(numbers) + 1, self.length))
        return Rows(columns, RaggedArray([origins], bounds))


def _prefixes(kind: pa.DataType, values: npt.NDArray[Any], sizes: Ints) -> list[npt.NDArray[Any]]:
    """Pieces that are each the first so many of the same values."""
    return SpanColumn.over(kind, values, np.array([0, len(values)])).parts(0 * sizes, 0 * sizes, sizes)


def _numbers(name: str, column: Column) -> SpanColumn:
    """A column as lists of numbers, or the first row that is not one."""
    if isinstance(column, SpanColumn) and hasattr(column.type, "value_type"):
        return column
    try:
        array = column.arrow()
        if getattr(array.type, "value_type", None) == pa.null():
            array = array.cast(pa.list_(pa.int64()))
        # Concatenating leaves behind any nulls in rows that are not ours.
        spans = SpanColumn.of(array) or SpanColumn.of(pa.concat_arrays([array]))
        if spans is not None and hasattr(spans.type, "value_type"):
            return spans
    except UNTYPED:
        pass
    for index, value in enumerate(to_list(column)):
        try:
            values = np.asarray(value)
        except ValueError:
            values = np.empty(())
        if values.ndim != 1 or values.dtype.kind not in "biuf":
            raise RowError(index, f"cannot pack: {name!r} must be a list of numbers, not {value!r:.80}.")
    raise DataError(f"Cannot pack {name!r}: its rows hold numbers of types that do not go together.")
