"""Sorting a buffer of rows into batches of similar length, and shuffling those batches."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt

from plait.core import Context, Op, Shuffling, Streaming, Traits, Transform
from plait.errors import RowError, StateError, is_number
from plait.ops.shuffle_buffer import in_buffers
from plait.order.hashing import Ints, permutation
from plait.rows import Column, ObjectColumn, Rows


@dataclass(frozen=True, eq=False)
class GroupByLength(Transform):
    batches: int
    name: str

    def __post_init__(self) -> None:
        self.need_columns([self.name])
        self.refuse_after_batches()
        self.refuse_after_lengths()

    def derive(self) -> Traits:
        return replace(self.upstream.traits, indexed=False, by_batch="group_by_length", wants_one_lane=True)

    def describe(self) -> str:
        return f"group_by_length({self.name}, batches={self.batches})"

    def shuffled(self, how: Shuffling) -> Op:
        return replace(self, upstream=self.upstream.shuffled(how))

    def bind(self, context: Context) -> Streaming:
        if len(context.batches.phases) > 1:
            raise StateError("group_by_length has sorted rows into batches, so their size cannot change mid-epoch.")
        width = context.batches.size(context.first_step) // context.lanes
        size = self.batches * width

        def arrange(rows: Rows, first: int, lane: int, pass_: int) -> Ints:
            with context.locate_errors(rows):
                lengths = self._lengths(self.column(rows, self.name))
            arranged = []
            for number, start in enumerate(range(0, len(rows), size), first):
                order = start + np.argsort(-lengths[start : start + size], kind="stable")
                whole = len(order) // width
                # The key leaves out the lane, so that all lanes give their long rows at the same step.
                shuffled = permutation(context.key("lengths", pass_, number), whole)
                arranged += [order[: whole * width].reshape(whole, width)[shuffled].ravel(), order[whole * width :]]
            return np.concatenate(arranged)

        return in_buffers(self, lambda inner: self.upstream.bind(inner).then(Rows.decoded), context, size, arrange)

    def _lengths(self, column: Column) -> npt.NDArray[Any]:
        """A list's length, or a number such as a duration."""
        lengths = column.lengths()
        if lengths.min() >= 0:
            return lengths
        values = column.to_list()
        sizes = ObjectColumn.of(values).lengths().astype(float)
        for row in np.flatnonzero(sizes < 0).tolist():
            value = values[row].item() if hasattr(values[row], "item") else values[row]
            if not is_number(value):
                raise RowError(
                    row, f"cannot group by length: {self.name!r} is not a list or a number, but {value!r:.80}."
                )
            sizes[row] = value
        return sizes
