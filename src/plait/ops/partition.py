"""One part of a partition: the rows that have one value in a column. It is a filter whose verdicts an index has."""

from __future__ import annotations

import datetime
import json
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from plait.core import Context, Op
from plait.errors import RowError
from plait.ops.filter import Filter
from plait.ops.index import Index, with_index
from plait.ops.reads import with_reads
from plait.ops.select_columns import Select
from plait.order.hashing import Ints, Keys, key_of
from plait.rows import ArrowColumn, Column, Rows, SpanColumn
from plait.rows.buffers import to_numpy
from plait.sources.parts import PartIndex

MOST_PARTS = 4096


class Value(NamedTuple):
    column: str
    text: str  # as `text_of` gives it


@dataclass(frozen=True, eq=False)
class InPart(Filter):
    test: Value

    def __post_init__(self) -> None:
        self.need_columns([self.test.column])

    def describe(self) -> str:
        return f"partition({self.test.column}={self.test.text})"

    def explain(self) -> str:
        return f"partition({self.test.column}={value_of(self.test.text)!r})"

    def kept(self, rows: Rows, context: Context) -> Ints:
        with context.locate_errors(rows):
            keys, _ = keys_of(self.test.column, self.column(rows, self.test.column))
        return np.flatnonzero(keys == key_of_text(self.test.text))


def part_of(op: Op, value: Value, index: PartIndex, has_lengths: bool) -> Index:
    part = with_index(InPart(op, value), index)
    # `plait verify` computes `made_from` again. If no filter drops any, each row need be computed in its own part only.
    if not any(isinstance(each, Filter) for each in op.chain()):
        op = with_reads(op, lambda _: part.chain()[0])
    if has_lengths:
        return replace(part, made_from=InPart(op, value))
    return replace(part, made_from=InPart(Select(op, (value.column,)), value), tokens=None)


def is_part(op: Op) -> bool:
    return isinstance(op, Index) and isinstance(op.index, PartIndex)


def text_of(value: Any) -> str:
    """A value as JSON, whatever type a file stores it in. States hold this text. Raises ValueError with advice."""
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(value, float | Decimal):  # pandas stores whole numbers so once one is missing
        if not (math.isnan(value) or (math.isfinite(value) and value == int(value))):
            raise ValueError("Use map to round it to a whole number, or to name its range.")
        value = None if math.isnan(value) else int(value)
    if isinstance(value, datetime.date) and not isinstance(value, datetime.datetime):
        return json.dumps({"date": value.isoformat()})
    if value is None or isinstance(value, str | int):
        return json.dumps(value)
    raise ValueError("A row lies in one part, so use map to make that one text, whole number, boolean or date.")


def value_of(text: str) -> Any:
    value = json.loads(text)
    return datetime.date.fromisoformat(value["date"]) if isinstance(value, dict) else value


def key_of_text(text: str) -> int:
    return key_of(text) or 1


def keys_of(name: str, column: Column) -> tuple[Keys, dict[int, str]]:
    """A hash of each row's value, and the text of the value that each hash stands for."""
    values, which = _encoded(column)
    found = []
    for at, value in enumerate(values):
        try:
            found.append(_remembered(value) if isinstance(value, str | int) else _key_and_text(value))
        except ValueError as advice:
            row = int(np.flatnonzero(which == at)[0])
            raise RowError(row, f"cannot partition by {name!r}, which is {value!r:.80}. {advice}") from None
    return np.array([key for key, _ in found], np.uint64)[which], dict(found)


def _key_and_text(value: Any) -> tuple[int, str]:
    return key_of_text(text := text_of(value)), text


_remembered = lru_cache(MOST_PARTS, typed=True)(_key_and_text)


def _encoded(column: Column) -> tuple[list[Any], Ints]:
    """Some values, and which of them each row has. They are distinct wherever Arrow can tell that."""
    if isinstance(column, ArrowColumn | SpanColumn) and not isinstance(column.dtype, pa.BaseExtensionType):
        array = column.arrow()
        with suppress(pa.ArrowException, ValueError, OverflowError):  # `to_list` names the row that is at fault
            array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
            array = array.dictionary_encode(null_encoding="encode")
            if not array.null_count:
                return array.dictionary.to_pylist(), to_numpy(array.indices)
    return column.to_list(), np.arange(len(column))
