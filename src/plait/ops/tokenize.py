"""Text to token ids."""

from __future__ import annotations

from collections.abc import Callable, Set
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING

import pyarrow as pa

from plait.core import Columns, Context, Meaning, Op, RowWise, Traits
from plait.errors import ConfigError, RowError
from plait.rows import Column, Rows, SpanColumn, column_of
from plait.rows.buffers import TEXT_TYPES
from plait.rows.spans import Copier
from plait.rows.table import concat

if TYPE_CHECKING:
    from plait.tokenizers.tokenizer import Tokenizer

TOKENS = pa.large_list(pa.int32())
_PIECE = 4 * 2**20  # bytes of text in one call: it bounds the memory in flight and each hold of the GIL


@dataclass(frozen=True, eq=False)
class Tokenize(RowWise):
    tokenizer: Tokenizer
    text: str

    def __post_init__(self) -> None:
        self.need_columns([self.text])
        dtype = (self.upstream.traits.columns or {}).get(self.text)
        if dtype is not None and getattr(dtype, "value_type", dtype) not in (*TEXT_TYPES, pa.null()):
            raise ConfigError(f"tokenize needs text, but column {self.text!r} holds {dtype}.")

    def columns(self) -> Columns | None:
        known = self.upstream.traits.columns
        return None if known is None else {**known, "input_ids": TOKENS}

    def meaning(self) -> Meaning:
        return Meaning(self.tokenizer, "before")

    def derive(self) -> Traits:
        return replace(super().derive(), releases_gil=True)

    def source_of(self, name: str) -> str | None:
        return None if name == "input_ids" else name

    def describe(self) -> str:
        return f"tokenize({self.text}, {self.tokenizer.fingerprint})"

    def explain(self) -> str:
        return f"tokenize({self.tokenizer.name})"

    def advice_for_missing(self, name: str) -> str:
        return "Name the column of text with column=."

    def project(self, names: Set[str]) -> Op:
        return replace(self, upstream=self.upstream.project((names - {"input_ids"}) | {self.text}))

    def change(self, context: Context) -> Callable[[Rows], Rows]:
        def tokenize(rows: Rows) -> Rows:
            rows, parts = rows.decoded(), []
            with context.locate_errors(rows):
                copier = Copier(self._texts(self.column(rows, self.text)))
            for start, stop in pairwise(copier.cuts(_PIECE)):
                with context.locate_errors(rows, start):
                    parts.append(column_of(self.tokenizer.encode(copier.copy(start, stop, wide=True))))
            return rows.with_columns({"input_ids": concat(parts)})

        return tokenize

    def _texts(self, column: Column) -> SpanColumn:
        if isinstance(column, SpanColumn) and column.dtype in TEXT_TYPES:
            return column
        texts = column.to_list()
        for index, text in enumerate(texts):
            if not isinstance(text, str):
                got = "missing" if text is None else f"{type(text).__name__}, not text"
                raise RowError(index, f"cannot tokenize: {self.text!r} is {got}. Filter out or fix such rows.")
        try:
            spans = column_of(pa.array(texts, pa.large_string()))
        except UnicodeEncodeError as error:
            raise RowError(texts.index(error.object), f"cannot tokenize: {error}") from None
        assert isinstance(spans, SpanColumn)
        return spans
