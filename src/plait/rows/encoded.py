"""Columns that are still stored records, such as JSON lines. They are shuffled, mixed and dealt to ranks as they are,
and decoded only when an op or a batch needs their values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

import pyarrow as pa

from plait.order.hashing import Ints
from plait.rows.column import Column, FilledKeys
from plait.rows.json_values import has_objects


class Decoder(Protocol):
    """Decoders that compare equal can decode each other's records, so a mix can join those without decoding them."""

    def decode(self, records: Column, schema: pa.Schema, for_python: bool) -> list[Column]:
        """A column for each field. `for_python` says that the values are about to become Python objects."""

    def nbytes(self, records: Column) -> int:
        """About how many bytes the records stand for. Reading ahead goes by this."""


@dataclass(eq=False, slots=True)
class EncodedColumn(Column):
    """One field of some records. The other fields of the same rows share `records`, so that one decoding serves all."""

    records: Column  # their bytes, or whatever tells the decoder where those lie
    decoder: Decoder
    field: str
    dtype: pa.DataType

    def __len__(self) -> int:
        return len(self.records)

    @property
    def nbytes(self) -> int:
        return self.decoder.nbytes(self.records)

    def over(self, records: Column) -> EncodedColumn:
        return EncodedColumn(records, self.decoder, self.field, self.dtype)

    def take(self, rows: Ints) -> Column:
        return self.over(self.records.take(rows))

    def slice(self, start: int, stop: int) -> Column:
        return self.over(self.records.slice(start, stop))

    def arrow(self) -> pa.Array:
        return self._decoded().arrow()

    def to_list(self) -> list[Any]:
        return self._decoded(for_python=True).to_list()

    def filled_keys(self) -> FilledKeys | None:
        return self._decoded().filled_keys() if has_objects(self.dtype) else None

    def compact(self) -> Column:
        return self._decoded().compact() if len(self) else self.over(self.records.compact())

    def _decoded(self, for_python: bool = False) -> Column:
        return self.decoder.decode(self.records, pa.schema({self.field: self.dtype}), for_python)[0]
