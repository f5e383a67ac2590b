"""Conversations to token ids and labels, through a chat template."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from plait.core import Columns, Context, Meaning, RowWise
from plait.errors import warn
from plait.ops.tokenize import TOKENS
from plait.rows import Rows, column_of

if TYPE_CHECKING:
    from plait.tokenizers.chat import Chat

_CUT_OFF = "max_length cuts off all its labels. Raise max_length, change truncate=, or filter such chats out."


@dataclass(frozen=True, eq=False)
class ApplyChat(RowWise):
    tokenizer: Chat

    def __post_init__(self) -> None:
        self.need_columns(self.tokenizer.columns(self.upstream.traits.columns or ()))

    def columns(self) -> Columns | None:
        known = self.upstream.traits.columns
        return None if known is None else {**known, "input_ids": TOKENS, "labels": TOKENS}

    def meaning(self) -> Meaning:
        return Meaning(self.tokenizer, "chat")

    def source_of(self, name: str) -> str | None:
        return None if name in ("input_ids", "labels") else name

    def describe(self) -> str:
        return f"chat({self.tokenizer.describe(self.upstream.traits.columns or ())})"

    def explain(self) -> str:
        return f"chat({self.tokenizer.name})"

    def advice_for_missing(self, name: str) -> str:
        return "Name the columns with messages=, or with prompt= and response=."

    def change(self, context: Context) -> Callable[[Rows], Rows]:
        warned = False
        threads = min(2, context.runtime.cores)  # so that the tokenizer works on while one waits for the GIL

        def apply(rows: Rows) -> Rows:
            nonlocal warned
            rows = rows.decoded()
            with context.locate_errors(rows):
                inputs = {name: self.column(rows, name).original() for name in self.tokenizer.columns(rows.columns)}
                chats = self.tokenizer.encode(inputs, threads)
            if not warned and any(chats.unlabeled):
                warned, origins, index = True, rows.origins.firsts(), chats.unlabeled.index(True)
                (place,) = context.sources[origins.source[index]][1].places([int(origins.row[index])])
                warn(f"{place}: {_CUT_OFF} Other such chats are not named.", stacklevel=1)
            origins = rows.origins.copy()
            origins.cut[:] += np.repeat(chats.cut, origins.counts())
            origins.unlabeled[:] = np.repeat(chats.unlabeled, origins.counts())
            added = {"input_ids": column_of(chats.ids), "labels": column_of(chats.labels)}
            return Rows({**rows.columns, **added}, origins)

        return apply
