"""An Arrow expression as a test of rows."""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import pyarrow as pa

from plait.errors import RowError, first_bad_row
from plait.formats.options import option_hint
from plait.ops.filter.formula import Formula
from plait.order.hashing import Ints
from plait.rows import ArrowColumn, ObjectColumn, Rows
from plait.rows.buffers import to_arrow, to_numpy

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

    def advice(self, schema: pa.Schema) -> str:
        """How to make it fit, if it takes text for numbers. A table's `3.800` or `0.00001` is read as text."""
        texts = [field.name for field in schema if field.name in self.columns and field.type == pa.string()]
        for names in (each for count in range(len(texts[:8])) for each in combinations(texts[:8], count + 1)):
            if not self.misfit(pa.schema({f.name: pa.float64() if f.name in names else f.type for f in schema})):
                option = option_hint(types=dict.fromkeys(names, "float64"))
                return f". If the text comes from a CSV or TSV file, read it as numbers with {option}."
        return ""

    def kept(self, rows: Rows) -> Ints:
        columns = {name: column for name, column in rows.columns.items() if name in self.columns}
        objects = {name: column.by_value() for name, column in columns.items() if isinstance(column, ObjectColumn)}
        rows, untyped = Rows(columns | objects, rows.origins), [column.values for column in objects.values()]
        numbers = [np.arange(len(rows))]
        if untyped:
            # Rows are tested with those of their own types, or 3 / 2 would depend on a float elsewhere in the read.
            alike = defaultdict(list)
            for index, types in enumerate(zip(*(map(type, values) for values in untyped), strict=True)):
                alike[types].append(index)
            numbers = list(map(np.array, alike.values()))
        return np.sort(np.concatenate([self._kept(rows.take(each) if untyped else rows, each) for each in numbers]))

    def _kept(self, rows: Rows, numbers: Ints) -> Ints:
        table = rows.with_columns({_NUMBER: ArrowColumn(to_arrow(numbers))}).arrow()
        try:
            return np.concatenate([numbers[:0], *map(to_numpy, self._filtered(table)[_NUMBER].chunks)])
        except pa.ArrowException as failure:
            row, error = first_bad_row(len(table), lambda count: self._filtered(table[:count])) or (0, failure)
            raise RowError(int(numbers[row]), str(error)) from error

    def _filtered(self, table: pa.Table) -> pa.Table:
        """A column of nothing but None has no type, so it is tried as each that an expression may expect."""
        errors = []
        for missing in pa.null(), pa.string(), pa.float64(), pa.bool_():
            dtypes = {**_PLAIN, pa.null(): missing}
            schema = pa.schema({field.name: dtypes.get(field.type, field.type) for field in table.schema})
            try:
                return (table if schema == table.schema else table.cast(schema)).filter(self._expression)
            except pa.ArrowException as error:
                errors.append(error)
        raise errors[0]
