"""One part of a split: the rows whose hash falls into that part's share of all hashes."""

from __future__ import annotations

import datetime
import math
import struct
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from plait.core import Context, Op
from plait.errors import ConfigError, RowError, is_number, wrong
from plait.ops.filter import Filter
from plait.ops.pack import Pack
from plait.order.hashing import Ints, hashes, key_of
from plait.rows import ArrowColumn, Column, Rows
from plait.rows.buffers import to_numpy


class Part(NamedTuple):
    name: str
    fractions: Mapping[str, float]  # sorted by name
    key: str | None
    earlier: int  # splits. A part that is split again needs other hashes, or it would not be split at all.


def checked_fractions(fractions: Any) -> dict[str, float]:
    if not isinstance(fractions, Mapping) or not all(
        isinstance(name, str) and is_number(each) and each >= 0 for name, each in fractions.items()
    ):
        raise wrong("fractions", f'split takes a dict such as {{"train": 0.99, "val": 0.01}}, not {fractions!r:.80}.')
    if abs((total := math.fsum(fractions.values())) - 1) > 1e-6:
        raise wrong("fractions", f"The fractions of split must add up to 1, but they add up to {total:g}.")
    return {name: float(fractions[name]) for name in sorted(fractions)}


@dataclass(frozen=True, eq=False)
class Split(Filter):
    test: Part

    def __post_init__(self) -> None:
        self.refuse_after_schedule()
        self.refuse_after_batches()
        self.need_columns([] if self.test.key is None else [self.test.key])
        if count_of(Pack, self.upstream):
            raise ConfigError("split must come before pack, since each seed packs other rows. Or cache() in between.")

    def describe(self) -> str:
        name, fractions, key, _ = self.test
        shares = ", ".join(f"{part}={fraction!r}" for part, fraction in fractions.items())
        return f"split({name} of {shares}{'' if key is None else f'; key={key}'})"

    def explain(self) -> str:
        return self.describe()

    def kept(self, rows: Rows, context: Context) -> Ints:
        name, fractions, key, earlier = self.test
        with context.locate_errors(rows):
            numbers = rows.origins.firsts().row if key is None else _numbers(self.column(rows, key))
        points = hashes(key_of("split", earlier), numbers) >> 2
        total = sum(map(Fraction, fractions.values()))
        before = sum(Fraction(each) for part, each in fractions.items() if part < name)
        low, high = (int(each * 2**62 / total) for each in (before, before + Fraction(fractions[name])))
        return np.flatnonzero((points >= low) & (points < high))


def count_of(op_class: type, pipeline: Op) -> int:
    """How many such ops a pipeline has, whether or not an index has taken their place."""
    return sum(isinstance(getattr(op, "filter", op), op_class) for _, chain in pipeline.walk() for op in chain)


def _numbers(column: Column) -> Ints:
    """A number for each key. It follows the value, and not the type that a file stores it in."""
    if isinstance(column, ArrowColumn) and pa.types.is_integer(column.dtype) and not column.array.null_count:
        return to_numpy(column.array).astype(np.int64)
    numbers = np.empty(len(column), np.uint64)
    for index, value in enumerate(column.to_list()):
        try:
            numbers[index] = _number(value)
        except TypeError:
            raise RowError(index, f"cannot split by {value!r:.80}. Make the key text or a number.") from None
    return numbers.view(np.int64)


def _number(value: Any) -> int:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str):
        return xxhash.xxh3_64_intdigest(value.encode("utf-8", "surrogatepass"))
    if isinstance(value, bytes):
        return xxhash.xxh3_64_intdigest(value)
    if isinstance(value, int | float | Decimal):
        if math.isfinite(value) and value == int(value):
            return int(value) % 2**64
        return key_of("NaN") if math.isnan(value) else xxhash.xxh3_64_intdigest(struct.pack("<d", value))
    if isinstance(value, datetime.date | uuid.UUID):
        return _number(str(value))
    if isinstance(value, list | tuple):
        return key_of(*map(_number, value))
    if value is None:
        return key_of("null")
    raise TypeError
