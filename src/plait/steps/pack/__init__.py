"""Packing documents into rows of one length."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from plait.core import Bound, Context, Reader, StarvationGuard, Step, Traits, Transform
from plait.errors import ConfigError
from plait.rows.buffers import is_list, numpy_dtype
from plait.steps.chat import ApplyChat
from plait.steps.index import Index
from plait.steps.pack.best_fit import BestFit, BestFitCursor
from plait.steps.pack.concat import Concat, ConcatCursor
from plait.steps.pack.indexed import IndexedPacking
from plait.steps.pack.packer import BOUNDARIES, Packer, label_dtype
from plait.steps.pack.totals import Totals, totals_of


@dataclass(frozen=True, eq=False)
class Pack(Transform):
    method: str
    packer: Packer

    def __post_init__(self) -> None:
        self.need_columns(self.packer.names)
        self.refuse_after_schedule()
        self.refuse_after_batches()
        if any(isinstance(step, Pack) for _, chain in self.upstream.walk() for step in chain):
            raise ConfigError("These rows are packed already. Pack once, or cache() them in between.")
        if self.packer.boundaries and (taken := set(BOUNDARIES) & set(self.packer.names)):
            raise ConfigError(f"boundaries=True makes {sorted(taken)} itself, so leave them out of `columns`.")
        if self.packer.labels and "labels" in self.packer.names:
            raise ConfigError('labels="next" makes "labels" itself, so leave them out of `columns`.')
        for name in self.packer.names:
            dtype = self._item_dtype(name)
            if dtype is not None and (self.method == "best_fit" or self.packer.pad_id is not None):
                self.packer.padding(name, dtype)
        steps = self.upstream.upstream if isinstance(self.upstream, Index) else self.upstream
        if isinstance(steps, ApplyChat) and "labels" not in self.packer.names:
            warnings.warn(
                'pack leaves out the labels of chat. To keep them, pass columns=("input_ids", "labels").', stacklevel=4
            )

    def _item_dtype(self, name: str) -> np.dtype[Any] | None:
        """The type of a column's tokens, where that is known in advance."""
        dtype = (self.upstream.traits.columns or {}).get(name)
        if dtype is None or (is_list(dtype) and dtype.value_type == pa.null()):
            return None
        if not is_list(dtype) or numpy_dtype(dtype.value_type) is None:
            raise ConfigError(f"pack needs lists of numbers, but column {name!r} holds {dtype}.")
        return numpy_dtype(dtype.value_type)

    def derive(self) -> Traits:
        length, dtypes = self.packer.length, {name: self._item_dtype(name) for name in self.packer.names}
        if self.packer.labels:
            dtypes["labels"] = (tokens := dtypes[self.packer.tokens]) and label_dtype(tokens)
        columns = {
            name: None if dtype is None else pa.list_(pa.from_numpy_dtype(dtype), length)
            for name, dtype in dtypes.items()
        }
        if self.packer.boundaries:
            columns |= dict.fromkeys(BOUNDARIES, pa.list_(pa.int32(), length))
        traits = replace(self.upstream.traits, columns=columns, size=None, indexed=False, packed=True, measured=None)
        if self.method != "concat" or (totals := self.totals) is None:
            return traits
        rows = -(-totals.tokens // length) if totals.rows is None else totals.rows
        return replace(traits, size=totals.rows, source_rows=rows, indexed=True)

    @cached_property
    def totals(self) -> Totals | None:
        """None unless the documents' lengths are known."""
        known = self.upstream.traits.indexed and self.upstream.traits.measured in self.packer.names
        return totals_of(self.upstream, self.packer) if known else None

    def losses(self) -> Mapping[str, int]:
        return self.totals.losses if self.traits.indexed and self.totals else {}

    def describe(self) -> str:
        packer = self.packer
        options = {
            "method": self.method != "concat" and self.method,
            "columns": packer.names != ("input_ids",) and "+".join(packer.names),
            "boundaries": packer.boundaries,
            "pad_id": packer.pad_id is not None and str(packer.pad_id),
            "overflow": packer.overflow != "split" and packer.overflow,
            "labels": packer.labels and "next",
        }
        return f"pack({packer.length}{''.join(f', {name}={value}' for name, value in options.items() if value)})"

    @cached_property
    def _input(self) -> Step:
        return self.upstream.project(set(self.packer.names))

    def bind(self, context: Context) -> Bound:
        if self.traits.indexed and self.totals:
            return IndexedPacking(self, self._input, self.packer, self.totals, context).bound()
        inner = context.timed_by(None)
        documents = self._input.bind(inner).then(partial(self.packer.documents, self, context)).stream(inner)
        reader = Concat if self.method == "concat" else BestFit

        def open_lane(upstream: Reader, own: Any, lane: int, pass_: int) -> Reader:
            return reader(upstream, own, self.packer, StarvationGuard(self, context, lane))

        return documents.behind(context, ConcatCursor if reader is Concat else BestFitCursor, open_lane)
