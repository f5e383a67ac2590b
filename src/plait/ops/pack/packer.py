"""What both ways of packing share: which tokens of a document count, and rows made from pieces of them."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa

from plait.core import Context, Transform
from plait.errors import ConfigError, RowError
from plait.ops.overflow import Overflow
from plait.ops.pack.carry import carried
from plait.ops.pack.layout import Following, Layout
from plait.ops.per_token import Array, holds_lists, label_dtype, lists_of, numbers_in, values_in
from plait.order.grouping import offsets_of, ranges, sizes_of
from plait.order.hashing import Ints
from plait.rows import Column, Rows, SpanColumn
from plait.rows.conventions import IGNORED, refuse_other_masks
from plait.rows.ragged import RaggedArray

_TARGETS = ("labels", "loss_mask")  # the columns that say what is trained
_LEAVE_OUT = ' To pack without it, name the others, as in columns=["input_ids"].'


@dataclass(frozen=True)
class Packer:
    length: int
    names: tuple[str, ...]
    boundaries: bool = False
    pad_id: int | None = None
    overflow: str = "split"
    labels: bool = False  # labels="next"
    mix_labels: tuple[tuple[str, tuple[str, ...]], ...] = ()  # columns that name a mix's source, with the sorted names
    carry: tuple[str, ...] = ()
    if_present: tuple[str, ...] = ()  # more `names`, in case a user's function has made them
    as_given: bool = False  # it changes no label and shifts no mask. A cache that 0.2 began was made so.
    measure: str | None = None  # a plan sets it, if the documents are references that have their lengths

    @property
    def tokens(self) -> str:
        """The column that holds the tokens."""
        others = (name for name in self.names if name not in dict(self.mix_labels))
        return "input_ids" if "input_ids" in self.names else next(others, self.names[0])

    @property
    def counting(self) -> Overflow:
        return Overflow("split" if self.overflow == "raise" else self.overflow, self.length)

    def too_long(self, tokens: int) -> str:
        return (
            f"its {tokens:,} tokens do not fit in a packed row of {self.length:,}. Make the rows longer, cut chats "
            f'with chat(max_length={self.length}), or give pack overflow="drop", "truncate" or "split".'
        )

    def documents(self, op: Transform, context: Context, rows: Rows) -> Rows:
        """The columns to pack, checked."""
        rows = rows.decoded()
        if self.if_present:  # a function made these columns
            refuse_other_masks(rows.columns.keys() - self.carry)
        found = [name for name in self.if_present if name in rows.columns and holds_lists(rows.columns[name])]
        with context.locate_errors(rows):
            lengths = (tokens := numbers_in(self.tokens, op.column(rows, self.tokens))).lengths()
            given = {name: op.column(rows, name) for name in (*self.names, *found)} | {self.tokens: tokens}
            given |= {name: _for_each_token(name, given[name], names, lengths) for name, names in self.mix_labels}
            columns = {name: _beside(self.tokens, lengths, name, column) for name, column in given.items()}
            if self.overflow == "raise" and lengths.max(initial=0) > self.length:
                row = int(np.argmax(lengths > self.length))
                raise RowError(row, self.too_long(int(lengths[row])))
            return Rows(columns | {name: op.column(rows, name) for name in self.carry}, rows.origins)

    def lengths(self, documents: Rows) -> tuple[Ints, Ints]:
        """How many of each document's tokens are packed, and how many it loses to `overflow`."""
        lengths = documents.columns[self.measure or self.tokens].lengths() if len(documents) else np.empty(0, np.int64)
        return (kept := self.kept(lengths)), lengths - kept

    def kept(self, lengths: Ints) -> Ints:
        return self.counting.kept(lengths)

    def rows_in(self, tokens: int, length: int) -> int:
        """The rows that method="concat" makes of so many tokens."""
        return tokens // length if self.pad_id is None else -(-tokens // length)

    def padding(self, name: str, dtype: np.dtype[Any]) -> Array:
        value = (self.pad_id or 0) if name == self.tokens else IGNORED if name == "labels" else 0
        try:
            return np.full(self.length, dtype.type(value))
        except OverflowError:
            raise ConfigError(f"pack pads {name!r} with {value}, which its type {dtype} cannot hold.") from None

    def rows(self, layout: Layout) -> Rows:
        documents, which, starts, sizes, bounds, _ = layout
        room = self.length - sizes_of(offsets_of(sizes)[bounds])
        padded = np.flatnonzero(room)
        pad_at, pad_sizes = bounds[padded + 1], room[padded]  # a piece of padding ends each row with room
        padded_bounds = bounds + offsets_of(np.sign(room))
        names = [name for name in (*self.names, *self.if_present) if name in documents.columns]
        given, packed = {name: numbers_in(name, documents.columns[name]) for name in names}, dict[str, SpanColumn]()
        for name, spans in given.items():
            fields = spans.parts(which, starts, sizes)
            if len(padded):
                pads = _prefixes(spans.dtype, self.padding(name, spans.item_dtype), pad_sizes)
                fields = [np.insert(old, pad_at, new) for old, new in zip(fields, pads, strict=True)]
            packed[name] = SpanColumn(pa.list_(spans.dtype.value_type, self.length), RaggedArray(fields, padded_bounds))
        if self.labels:
            packed |= self._next_targets(packed, given, layout, room)
        elif self.boundaries and "labels" in packed and self.tokens != "labels" and not self.as_given:
            packed["labels"] = self._within_pieces(packed, layout, room)
        columns: dict[str, Column] = dict(packed)
        if self.boundaries:
            segments = np.insert(ranges(np.ones_like(room), sizes_of(bounds)), pad_at, 0)
            sizes = np.insert(sizes, pad_at, pad_sizes)
            dtype = pa.list_(pa.int32(), self.length)
            positions = _prefixes(dtype, np.arange(self.length, dtype=np.int32), sizes)
            columns["position_ids"] = SpanColumn(dtype, RaggedArray(positions, padded_bounds))
            columns["segment_ids"] = self._matrix(segments.astype(np.int32).repeat(sizes))
        columns |= {name: carried(documents.columns[name], which, bounds) for name in self.carry}
        return Rows(columns, layout.origins())

    def _within_pieces(self, packed: dict[str, SpanColumn], layout: Layout, room: Ints) -> SpanColumn:
        """The labels without each piece's first, which the document before it would be trained to predict."""
        labels, tokens, firsts = values_in(packed["labels"]), values_in(packed[self.tokens]), _places(layout, room)
        # Labels that were shifted before they came are predicted from within their own document.
        is_shifted = (labels[firsts] != tokens[firsts]) & (labels[firsts] == tokens[firsts + (layout.sizes > 1)])
        labels[firsts[~is_shifted]] = IGNORED
        return self._matrix(labels)

    def _next_targets(
        self, packed: dict[str, SpanColumn], given: dict[str, SpanColumn], layout: Layout, room: Ints
    ) -> dict[str, SpanColumn]:
        """`labels` and any `loss_mask`, each with the value of the token that follows."""
        _, which, starts, sizes, bounds, following = layout
        name = "labels" if "labels" in given else self.tokens
        labels = self._shifted(packed[name], given[name], following, label_dtype(given[name].item_dtype), IGNORED)
        if self.boundaries:
            # The last token of each piece, unless its row ends there and its document goes on in the next.
            last = bounds[following.rows + 1] - 1
            goes_on = last[(which[last] == following.which) & ((starts + sizes)[last] == following.starts)]
            labels.put(np.delete(_places(layout, room) + sizes - 1, goes_on), IGNORED)
        padded = np.flatnonzero(room)
        labels[padded] = np.where(np.arange(self.length, 0, -1) > room[padded, None] + 1, labels[padded], IGNORED)
        if "loss_mask" not in given or self.as_given:
            return {"labels": self._matrix(labels)}
        mask = self._shifted(packed["loss_mask"], given["loss_mask"], following, given["loss_mask"].item_dtype, 0)
        labels[mask == 0] = IGNORED
        mask[labels == IGNORED] = 0
        return {"labels": self._matrix(labels), "loss_mask": self._matrix(mask)}

    def _shifted(
        self, packed: SpanColumn, documents: SpanColumn, following: Following, dtype: np.dtype[Any], last: int
    ) -> Array:
        """[rows, length]. A row that nothing follows ends in `last`."""
        values = np.empty((len(packed), self.length), dtype)
        values[:, :-1], values[:, -1] = values_in(packed).reshape(values.shape)[:, 1:], last
        pieces = documents.parts(following.which, following.starts, np.ones_like(following.starts))
        values[following.rows, -1] = values_in(SpanColumn(documents.dtype, RaggedArray(pieces)))
        return values

    def _matrix(self, values: Array) -> SpanColumn:
        dtype = pa.list_(pa.from_numpy_dtype(values.dtype), self.length)
        return SpanColumn.over(dtype, values.reshape(-1), np.arange(0, values.size + 1, self.length))


def _places(layout: Layout, room: Ints) -> Ints:
    """Where each piece begins, in the padded rows laid end to end."""
    return offsets_of(layout.sizes)[:-1] + offsets_of(room)[:-1].repeat(sizes_of(layout.bounds))


def _prefixes(dtype: pa.DataType, values: Array, sizes: Ints) -> list[Array]:
    """Pieces that are each the first so many of the same values."""
    return SpanColumn.over(dtype, values, np.array([0, len(values)])).parts(0 * sizes, 0 * sizes, sizes)


def _beside(tokens: str, lengths: Ints, name: str, column: Column) -> Column:
    """A column with one number for each of the tokens, of which the documents have these `lengths`."""
    advice = _LEAVE_OUT if name in _TARGETS and name != tokens else ""
    spans = numbers_in(name, column, advice)
    if (differ := (own := spans.lengths()) != lengths).any():
        row = int(differ.argmax())
        raise RowError(
            row,
            f"{tokens!r} has {lengths[row]} values and {name!r} has {own[row]}. "
            f"Columns that are packed side by side need one value for each token.{advice}",
        )
    if name == "labels" and spans.item_dtype.kind == "u":
        return lists_of(values_in(spans).astype(label_dtype(spans.item_dtype)), lengths)
    return spans


def _for_each_token(name: str, label: Column, sources: tuple[str, ...], lengths: Ints) -> Column:
    """The number of each document's source, once for each of its tokens."""
    numbers, labels = {source: number for number, source in enumerate(sources)}, label.to_list()
    if not isinstance(labels[0], str):  # a function has made lists of them already
        return label
    found = np.fromiter(map(numbers.get, labels, repeat(-1)), np.int32, len(labels))
    if found.min() < 0:
        row = int(found.argmin())
        raise RowError(row, f"cannot pack: {name!r} is {labels[row]!r:.80}, which is no source of its mix.")
    return lists_of(found.repeat(lengths), lengths)
