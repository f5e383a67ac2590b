"""Text to token ids."""

from __future__ import annotations

from collections.abc import Callable, Set
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from plait.core.context import Context
from plait.core.step import Columns, RowWise, Step, Traits
from plait.errors import ConfigError, RowError
from plait.order.grouping import offsets_of
from plait.rows.columns import Column, column_of, concat, to_list
from plait.rows.spans import SpanColumn
from plait.rows.table import Rows

if TYPE_CHECKING:
    from plait.tokenizers.tokenizer import Tokenizer

TOKENS = pa.large_list(pa.int32())
_THREADS = 3  # enough to keep the tokenizer's own threads busy
_PIECE = 4 * 2**20  # bytes of text in one call: it bounds the memory in flight and each hold of the GIL
_TEXT = (pa.string(), pa.large_string(), pa.string_view())


@dataclass(frozen=True, eq=False)
class Tokenize(RowWise):
    tokenizer: Tokenizer
    text: str

    def __post_init__(self) -> None:
        self.need_columns([self.text])
        kind = (self.upstream.traits.columns or {}).get(self.text)
        if kind is not None and getattr(kind, "value_type", kind) not in (*_TEXT, pa.null()):
            raise ConfigError(f"tokenize needs text, but column {self.text!r} holds {kind}.")

    def columns(self) -> Columns | None:
        known = self.upstream.traits.columns
        return None if known is None else {**known, "input_ids": TOKENS}

    def derive(self) -> Traits:
        traits = super().derive()
        return replace(traits, lane_threads=traits.lane_threads and max(traits.lane_threads, _THREADS))

    def describe(self) -> str:
        return f"tokenize({self.text}, {self.tokenizer.fingerprint})"

    def explain(self) -> str:
        return f"tokenize({self.tokenizer.name})"

    def project(self, names: Set[str]) -> Step:
        return replace(self, upstream=self.upstream.project((names - {"input_ids"}) | {self.text}))

    def change(self, context: Context) -> Callable[[Rows], Rows]:
        def tokenize(rows: Rows) -> Rows:
            with context.locate_errors(rows):
                texts = self._texts(self.column(rows, self.text))
            offsets, copier, parts = offsets_of(texts.lengths()), texts.copier(), []
            cuts = offsets.searchsorted(np.arange(_PIECE, offsets[-1], _PIECE))
            with context.turns.aside():
                for start, stop in pairwise(sorted({0, *cuts.tolist(), len(rows)})):
                    with context.locate_errors(rows, start):
                        parts.append(column_of(self.tokenizer.encode(copier.copy(start, stop, wide=True))))
            return rows.with_columns({"input_ids": concat(parts)})

        return tokenize

    def _texts(self, column: Column) -> SpanColumn:
        if isinstance(column, SpanColumn) and column.type in _TEXT:
            return column
        texts = to_list(column)
        for index, text in enumerate(texts):
            if not isinstance(text, str):
                got = "missing" if text is None else f"{type(text).__name__}, not text"
                raise RowError(index, f"cannot tokenize: {self.text!r} is {got}. Filter out or fix such rows.")
        try:
            spans = SpanColumn.of(pa.array(texts, pa.large_string()))
        except UnicodeEncodeError as error:
            raise RowError(texts.index(error.object), f"cannot tokenize: {error}") from None
        assert spans is not None
        return spans
