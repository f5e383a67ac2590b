"""An Arrow expression as a test of rows."""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from plait.errors import RowError
from plait.order.hashing import Ints
from plait.rows.buffers import to_arrow, to_numpy
from plait.rows.columns import ArrowColumn
from plait.rows.objects import ObjectColumn
from plait.rows.table import Rows
from plait.steps.filter.formula import Formula

_NUMBER = "\0row"  # a column name that no file has
_PLAIN = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}  # views lack most kernels


class Expression:
    def __init__(self, expression: Any) -> None:
        self._expression, self.columns = expression, Formula(expression).columns()

    @cached_property
    def text(self) -> str:
        return Formula(self._expression).text()

    def misfit(self, schema: pa.Schema) -> str | None:
        """Arrow's reason why the expression does not fit, if it does not."""
        fields = {field.name: _PLAIN.get(field.type, field.type) for field in schema if field.name in self.columns}
        try:
            pa.Table.from_batches([], pa.schema(fields)).filter(self._expression)
        except pa.ArrowException as error:
            return str(error).partition("\n")[0]
        return None

    def kept(self, rows: Rows) -> Ints:
        rows = Rows({name: column for name, column in rows.columns.items() if name in self.columns}, rows.origins)
        untyped = [column.values for column in rows.columns.values() if isinstance(column, ObjectColumn)]
        if not untyped:
            return self._kept(rows, np.arange(len(rows)))
        # Rows are tested with those of their own types, or 3 / 2 would depend on a float elsewhere in the read.
        alike = defaultdict(list)
        for index, kinds in enumerate(zip(*(map(type, values) for values in untyped), strict=True)):
            alike[kinds].append(index)
        return np.sort(np.concatenate([self._kept(rows.take(at), at) for at in map(np.array, alike.values())]))

    def _kept(self, rows: Rows, numbers: Ints) -> Ints:
        table = rows.with_columns({_NUMBER: ArrowColumn(to_arrow(numbers))}).arrow()
        errors = []
        for missing in pa.null(), pa.string(), pa.float64(), pa.bool_():  # whichever a column of None fits as
            kinds = {**_PLAIN, pa.null(): missing}
            schema = pa.schema({field.name: kinds.get(field.type, field.type) for field in table.schema})
            try:
                chunks = (
                    (table if schema == table.schema else table.cast(schema)).filter(self._expression)[_NUMBER].chunks
                )
                return np.sort(np.concatenate([numbers[:0], *map(to_numpy, chunks)]))
            except pa.ArrowException as error:
                errors.append(error)
        if len(rows) > 1:  # halving finds the row at fault
            half = len(rows) // 2
            self._kept(rows.slice(0, half), numbers[:half])
            self._kept(rows.slice(half, len(rows)), numbers[half:])
        raise RowError(int(numbers[0]), str(errors[0])) from errors[0]
