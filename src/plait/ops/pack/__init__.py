"""Packing documents into rows of one length."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from plait.core import (
    Bound,
    Columns,
    Context,
    Entries,
    Late,
    Meaning,
    Op,
    Reader,
    RowWise,
    StarvationGuard,
    Traits,
    Transform,
    in_groups,
    name_of,
    sifted,
)
from plait.core.schedule import format_schedule
from plait.errors import ConfigError, StateError, wrong
from plait.ops.mix import Mix
from plait.ops.mix.meaning import refuse_partly_labelled
from plait.ops.pack.assembly import Assembly
from plait.ops.pack.best_fit import GROUP_ROWS, SIDE_BY_SIDE, BestFit, BestFitCursor, GrownCursor
from plait.ops.pack.carry import carried_type
from plait.ops.pack.concat import Concat, ConcatCursor
from plait.ops.pack.defaults import Asked
from plait.ops.pack.indexed import IndexedPacking
from plait.ops.pack.packer import Packer
from plait.ops.pack.skipping import skipping
from plait.ops.pack.totals import Totals, totals_of
from plait.ops.per_token import label_dtype
from plait.ops.read import Read, first_late_exclusion
from plait.rows.buffers import is_list, numpy_dtype
from plait.rows.conventions import BOUNDARIES


@dataclass(frozen=True, eq=False)
class Pack(Transform):
    method: str
    packer: Packer
    lengths: Entries | None = None  # a Schedule's. The loader then binds a copy of this op for each length
    asked: Asked = Asked()  # noqa: RUF009

    @staticmethod
    def of(upstream: Op, asked: Asked, packer: Packer, lengths: Entries | None) -> Pack:
        return Pack(upstream, *asked.decided(packer, upstream.traits), lengths, asked)

    def in_order_1(self, with_targets: bool) -> Pack:
        """With the defaults of a run or a cache that 0.1 or 0.2 began."""
        asked = self.asked.in_order_1(with_targets)
        packer = replace(self.packer, names=asked.columns or (), if_present=(), as_given=not with_targets)
        return Pack.of(self.upstream, asked, packer, self.lengths)

    def __post_init__(self) -> None:
        self.need_columns(self.packer.names + self.packer.carry)
        self.refuse_after_schedule()
        self.refuse_after_batches()
        if any(isinstance(op, Pack) for _, chain in self.upstream.walk() for op in chain):
            raise ConfigError("These rows are packed already. Pack once, or cache() them in between.")
        if self.packer.boundaries and (taken := set(BOUNDARIES) & set(self.packer.names)):
            raise ConfigError(f"boundaries=True makes {sorted(taken)} itself, so leave them out of `columns`.")
        if self.packer.labels and "labels" in self.packer.names and self.upstream.traits.meaning.labels == "next":
            raise ConfigError('These labels are shifted already, so leave out labels="next".')
        if "labels" in self.packer.names and self.upstream.traits.columns is not None:
            for op in self.upstream.chain():
                refuse_partly_labelled(op.branches())
        if self.packer.carry:
            self._check_carry()
        if (longest := max(each for _, each in self.lengths.values) if self.lengths else self.packer.length) > 2**26:
            raise wrong("length", f"A packed row can have {2**26:,} tokens at most, not {longest:,}.")
        for name in self.packer.names:
            dtype = self._item_dtype(name)
            if dtype is not None and (self.method == "best_fit" or self.packer.pad_id is not None):
                self.packer.padding(name, dtype)
        if self.lengths:
            self.check_schedule([length for _, length in self.lengths.values])

    def _check_carry(self) -> None:
        packer = self.packer
        if self.method != "best_fit" or packer.overflow == "split":
            raise wrong(
                "carry",
                'carry needs each document in one row. Pass method="best_fit", and an overflow other than "split".',
            )
        made = {*packer.names, *(BOUNDARIES if packer.boundaries else ()), *(["labels"] if packer.labels else ())}
        if twice := made.intersection(packer.carry):
            raise wrong("carry", f"The rows get {min(twice)!r} token by token, so leave it out of carry.")

    def check_schedule(self, lengths: list[int]) -> None:
        splits = self.packer.overflow == "split"
        if lengths != sorted(lengths) and not (splits and self.method == "concat"):
            raise ConfigError(
                'Documents in hand may not fit a shorter row, so the length can shrink only with method="concat" and '
                'overflow="split".'
            )
        if self.by_index and not splits:
            raise ConfigError(
                'After an index, the length can change only with overflow="split". Leave that, or leave out index().'
            )

    def _item_dtype(self, name: str) -> np.dtype[Any] | None:
        """The type of a column's tokens, where that is known in advance."""
        dtype = (self.upstream.traits.columns or {}).get(name)
        if dtype is None or (is_list(dtype) and dtype.value_type == pa.null()):
            return None
        if name in dict(self.packer.mix_labels) and name != self.packer.tokens:
            return np.dtype(np.int32)
        if not is_list(dtype) or numpy_dtype(dtype.value_type) is None:
            raise ConfigError(f"pack needs lists of numbers, but column {name!r} holds {dtype}.")
        items = numpy_dtype(dtype.value_type)
        return label_dtype(items) if name == "labels" and items and items.kind == "u" else items

    @property
    def planned(self) -> bool:
        return self.packer.measure is not None or self.by_index is not None

    def derive(self) -> Traits:
        length, dtypes = self.packer.length, {name: self._item_dtype(name) for name in self.packer.names}
        if self.packer.labels:
            dtypes["labels"] = (tokens := dtypes.get("labels", dtypes[self.packer.tokens])) and label_dtype(tokens)
        columns = {
            name: None if dtype is None else pa.list_(pa.from_numpy_dtype(dtype), length)
            for name, dtype in dtypes.items()
        }
        if self.packer.boundaries:
            columns |= dict.fromkeys(BOUNDARIES, pa.list_(pa.int32(), length))
        columns |= {name: carried_type((self.upstream.traits.columns or {}).get(name)) for name in self.packer.carry}
        lengths = self.lengths or Entries("steps", [(0, length)])
        known = None if self.packer.if_present else columns
        traits = replace(self.upstream.traits, columns=known, meaning=self._meaning(known), lengths=lengths)
        traits = replace(traits, packed=True, length_column=None, gaps=False)
        if not (totals := self.by_index):
            return replace(traits, size=None, indexed=False)
        # Excluded tokens count, so that excluding does not change the default weights of a mix.
        rows = -(-(totals.tokens + totals.excluded) // length) if totals.rows is None else totals.rows
        is_steered = first_late_exclusion(self) is not None
        size = None if is_steered or self.lengths else totals.rows
        return replace(traits, size=size, source_rows=rows, indexed=not (is_steered and traits.endless))

    def _meaning(self, columns: Columns | None) -> Meaning:
        packer, documents = self.packer, self.upstream.traits
        has_padding = self.method == "best_fit" or (packer.pad_id is not None and not documents.endless)
        labels = "next" if packer.labels else documents.meaning.labels
        meaning = Meaning(documents.meaning.maker, labels, packer.boundaries, has_padding)
        return meaning if columns is None else meaning.within(columns)

    @property
    def by_index(self) -> Totals | None:
        """None unless the index decides the order."""
        return self.totals if self.method == "concat" else None

    @cached_property
    def totals(self) -> Totals | None:
        """None unless the documents' lengths are known."""
        known = self.upstream.traits.indexed and self.upstream.traits.length_column in self.packer.names
        return totals_of(self.upstream, self.packer) if known else None

    def losses(self) -> Mapping[str, int]:
        return totals.losses if (totals := self.by_index) else {}

    def describe(self) -> str:
        """It has only the first length, so that a Schedule can be added to a run that has begun."""
        return self._text(self.lengths.values[0][1] if self.lengths else self.packer.length)

    def explain(self) -> str:
        return self._text(format_schedule(self.lengths) if self.lengths else self.packer.length)

    def _text(self, length: object) -> str:
        packer = self.packer
        names = [*packer.names, *(f"{name}?" for name in packer.if_present)]
        options = {
            "method": self.method != "concat" and self.method,
            "columns": names != ["input_ids"] and "+".join(names),
            "boundaries": packer.boundaries,
            "pad_id": packer.pad_id is not None and str(packer.pad_id),
            "overflow": packer.overflow != "split" and packer.overflow,
            "labels": packer.labels and "next",
            "carry": "+".join(packer.carry),
        }
        return f"pack({length}{''.join(f', {name}={value}' for name, value in options.items() if value)})"

    @cached_property
    def _input(self) -> Op:
        return self.upstream.project({*self.packer.names, *self.packer.if_present, *self.packer.carry})

    @cached_property
    def _is_costly(self) -> bool:
        """Whether an op makes the tokens. Otherwise they are only looked up."""
        ops = (op for _, chain in self.upstream.walk() for op in chain)
        return any(isinstance(op, RowWise) and op.source_of(self.packer.tokens) is None for op in ops)

    def bind(self, context: Context) -> Bound:
        if totals := self.by_index:
            return self._indexed(totals, context)
        packer = self.packer
        inner = replace(context.timed_by(None), measures=()).looking_at(packer.measure)
        if self.method == "best_fit":
            inner = replace(inner, drop_after_grouping={})
        documents, make, late = self._input.bind(inner), packer.rows, Late()
        slots = 1
        if packer.measure is None:
            documents = documents.then(partial(packer.documents, self, context))
        else:
            cuts = self.method == "best_fit" and packer.overflow == "split" and self._is_costly
            if cuts and context.lanes == 1 and not context.path and context.order > 1 and self.traits.shuffled:
                slots = context.batches.size(context.first_step)
            groups = SIDE_BY_SIDE if slots > 1 else context.lanes if cuts else 0
            rows_in_hand = GROUP_ROWS * min(SIDE_BY_SIDE, -(-2 * groups // context.runtime.world_size))
            assembly = Assembly(self, packer, documents.late, context, self._is_costly, rows_in_hand)
            make, late = assembly.references, Late((assembly.fetch,))
        stream = documents.stream(inner)

        def concat(upstream: Reader, own: Any, lane: int, pass_: int) -> Reader:
            return Concat(upstream, own, packer, make, StarvationGuard(self, context, lane), inner)

        def best_fit(upstream: Reader, own: Any, lane: int, pass_: int) -> BestFit:
            key = context.key("fit", lane, pass_) if context.order > 1 and self.traits.shuffled else None
            return BestFit(upstream, own, packer, make, StarvationGuard(self, context, lane), inner, key, slots)

        if self.method == "concat":
            return replace(stream.behind(context, ConcatCursor, concat), late=late)
        grown = len(context.lengths) > 1
        rows = replace(in_groups(stream, context, GrownCursor if grown else BestFitCursor, best_fit), late=late)
        has_empty_rows = grown or inner.drop_after_grouping
        return sifted(rows, lambda each: each.origins.counts(), self, context) if has_empty_rows else rows

    def _indexed(self, totals: Totals, context: Context) -> Bound:
        if self.lengths and context.clock is None:
            raise ConfigError(
                f"The length of {name_of(context.path)!r} has a Schedule, but the step at which it gives each row "
                "depends on the data. Filter before index(), repeat() before pack, and mix by rows with sources that "
                "are endless."
            )
        packing, read = (
            IndexedPacking(self, self._input, self.packer, totals, context, self._is_costly),
            self.chain()[0],
        )
        assert isinstance(read, Read)
        if totals.times is None:
            return skipping(packing, context) if read.excluded_later else packing.bound()
        if read.excluded_later and (context.path or context.clock is None):
            raise StateError(
                f"The tokens of {name_of(context.path)!r} have been cut into a fixed number of rows, so none can be "
                "excluded before the next epoch. Pass over the batches with Loader.skip. In a new run, repeat() "
                "before pack."
            )
        packing.follow(dict(read.excluded_later))
        return packing.bound()


def mix_labels(upstream: Op, names: Sequence[str]) -> tuple[tuple[str, tuple[str, ...]], ...]:
    """Those of these columns that are the label of a mix, each with the names that it can hold."""
    found: dict[str, set[str]] = {}
    for _, (first, *_) in upstream.walk():
        if isinstance(first, Mix) and first.label and first.label in names:
            found.setdefault(first.label, set()).update(first.sources)
    return tuple((label, tuple(sorted(sources))) for label, sources in found.items())
