"""Sorting a buffer of rows into batches of similar length, and shuffling those batches."""

from __future__ import annotations

from collections.abc import Iterator, Set
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt

from plait.core import Bound, Context, Op, Shuffling, Streaming, Traits, Transform
from plait.core.passes import PassStarts
from plait.core.references import values_of, without_measure
from plait.errors import StateError
from plait.ops.buffers import in_buffers
from plait.ops.read import reads_in
from plait.ops.sizes import sizes_of_column
from plait.order.batching import by_cost
from plait.order.hashing import Ints, hashes, key_of, permutation
from plait.rows import Rows


@dataclass(frozen=True, eq=False)
class GroupByLength(Transform):
    batches: int
    name: str
    measure: str | None = None  # a plan sets it, if references have the sizes

    def __post_init__(self) -> None:
        self.need_columns([self.name])
        self.refuse_after_batches()
        self.refuse_after_lengths()

    @property
    def planned(self) -> bool:
        return self.measure is not None

    def derive(self) -> Traits:
        return replace(self.upstream.traits, indexed=False, by_batch="group_by_length")

    def describe(self) -> str:
        return f"group_by_length({self.name}, batches={self.batches})"

    def shuffled(self, how: Shuffling) -> Op:
        return replace(self, upstream=self.upstream.shuffled(how))

    def project(self, names: Set[str]) -> Op:
        return replace(self, upstream=self.upstream.project(names | {self.name}))

    def bind(self, context: Context) -> Streaming:
        if len(context.batches.phases) > 1:
            raise StateError("group_by_length has sorted rows into batches, so their size cannot change mid-epoch.")
        width = context.batches.size(context.first_step) // context.lanes
        size = self.batches * width
        by_reference = any(read.source.by_reference for read in reads_in(self).values())

        def bind(inner: Context) -> Bound:
            upstream = self.upstream.bind(inner)
            return upstream if self.measure else upstream.then(self._decoded if by_reference else Rows.decoded)

        def arrange(rows: Rows, first: int, lane: int, pass_: int) -> Ints:
            sizes, passes, arranged = self._sizes(rows, context), PassStarts(rows.origins), []
            for number, start in enumerate(range(0, len(rows), size), first):
                stop = min(len(rows), start + size)
                # The key leaves out the lane, so that all lanes give their long rows at the same step.
                key = context.key("lengths", pass_, number)
                cuts = [] if context.order == 1 else passes.cuts(start, stop).tolist()
                order = np.concatenate(list(_batches(sizes, start, stop, cuts, width, key)))
                if context.order > 1:  # or the first rank would always get a batch's longest rows
                    keys = hashes(context.key("slots", lane, pass_, number), np.arange(len(order) // width))
                    whole = order[: len(keys) * width].reshape(-1, width)
                    whole[:] = np.take_along_axis(whole, permutation(keys[:, None], width), axis=1)
                arranged.append(order)
            return np.concatenate(arranged)

        grouped = in_buffers(self, bind, context.looking_at(self.measure), size, arrange)
        return grouped if self.measure is None else grouped.changed_now(partial(without_measure, self.measure))

    def _decoded(self, rows: Rows) -> Rows:
        """The other columns are left for the rank that serves the row to read."""
        return rows.with_columns(Rows({self.name: self.column(rows, self.name)}, rows.origins).decoded().columns)

    def _sizes(self, rows: Rows, context: Context) -> npt.NDArray[Any]:
        if self.measure is not None:
            return values_of(rows, self.measure).astype(float)
        with context.locate_errors(rows):
            return sizes_of_column(self.name, rows.columns[self.name])


def _batches(sizes: npt.NDArray[Any], start: int, stop: int, cuts: list[int], width: int, key: int) -> Iterator[Ints]:
    """The rows up to each cut, as batches in a random order. Their shortest share a batch with the next rows."""
    for cut in [*cuts, stop]:
        if cut > start:
            whole, _, rest = by_cost(sizes[start:cut], lambda _: width, key)
            yield start + np.append(whole, rest)
            start = min(stop, cut + -len(rest) % width)
            yield np.arange(cut, start)
            key = key_of(key, cut - stop)
