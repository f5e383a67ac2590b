"""One set of columns for all the sources of a mix."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa

from plait.core import Columns, Op
from plait.errors import ConfigError, DataError, wrong
from plait.formats.schema import unite
from plait.ops.mix.meaning import completed, shared_columns, shift_checks
from plait.ops.reads import folder_columns
from plait.rows import ArrowColumn, Column, ObjectColumn, Rows, SpanColumn, column_of
from plait.rows.json_values import JSON, json_array
from plait.rows.objects import as_before
from plait.rows.written import unchanged


def joint_columns(sources: Mapping[str, Op], label: str | None, may_differ: bool) -> Columns | None:
    """Every source's columns, widened. None if a user's function decides some of them.

    If the sources' types `may_differ`, a column whose types do not go together has none.
    """
    joint: dict[str, pa.DataType | None] = {}
    owners: dict[str, str] = {}
    of_folders: set[str] = set()
    for source, op in sources.items():
        of_folders |= (own := folder_columns(op))
        for name, dtype in (op.traits.columns or {}).items():
            if name == label and name not in own:
                raise wrong("label", f"label={label!r} would overwrite that column of {source!r}.")
            owner, before = owners.setdefault(name, source), joint.get(name, dtype)
            joint[name] = None if dtype is None or before is None else _widened(before, dtype)
            clashes = dtype is not None and before is not None and joint[name] is None
            if clashes and not (may_differ or name in of_folders):
                raise ConfigError(
                    f"Column {name!r} holds {before} in {owner!r} and {dtype} in {source!r}, which do not go "
                    "together. Leave it out with select_columns, or rename it."
                )
    if any(op.traits.columns is None for op in sources.values()):
        return None
    return joint if label is None else {**joint, label: pa.string()}


def _widened(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    if a == b:
        return a
    if isinstance(a, pa.FixedSizeListType) and isinstance(b, pa.FixedSizeListType):
        items = _widened(a.value_type, b.value_type) if a.list_size == b.list_size else None
        return items if items in (None, JSON) else pa.list_(items, a.list_size)
    try:
        return unite([("", pa.schema({"column": dtype}).serialize().to_pybytes()) for dtype in (a, b)], None).types[0]
    except DataError:
        return None


class Conformer:
    """Gives each source's rows the mix's columns, and its label."""

    def __init__(
        self, sources: Mapping[str, Op], columns: Columns | None, label: str | None, may_differ: bool, keeps_own: bool
    ) -> None:
        """If it `keeps_own`, a source's columns come first and as they are."""
        self._columns, self._label, self._may_differ, self._keeps_own = columns, label, may_differ, keeps_own
        # Where functions decide some sources' types, those take the others' type if their values fit it.
        typed = {name: op for name, op in sources.items() if op.traits.typed}
        self._hints = joint_columns(typed, None, may_differ) or {}
        self._hints = {name: dtype for name, dtype in self._hints.items() if name != label}
        self._of_folders = {name: folder_columns(op) for name, op in sources.items()}
        self._shared, self._checks = shared_columns(sources), shift_checks(sources)
        self._orders: dict[str, list[str]] = {}  # each source's columns, once it has shown them

    def of(self, source: str) -> Callable[[Rows], Rows]:
        text = np.frombuffer(source.encode(), np.uint8)
        label = SpanColumn.over(pa.string(), text, np.array([0, len(text)]))

        def conform(rows: Rows) -> Rows:
            if self._label in rows.columns and self._label not in self._of_folders[source]:
                raise wrong("label", f"label={self._label!r} would overwrite that column of {source!r}.")
            if source in self._checks:
                self._checks[source](rows)
            rows = completed(rows, self._shared[source])
            if self._label is not None:
                rows = rows.with_columns({self._label: label.take(np.zeros(len(rows), np.int64))})
            if self._keeps_own:  # the ops after the mix may look for the others
                lacking = (name for name in self._columns or () if name not in rows.columns)
                return rows.with_columns({name: _conformed(source, rows, name, None, True) for name in lacking})
            dtypes = self._columns or dict.fromkeys(
                rows.columns if self._may_differ else self._same_names(source, rows)
            )
            wanted = {name: self._hints.get(name) if dtype is None else dtype for name, dtype in dtypes.items()}
            if any(wanted[name] not in (None, column.dtype) for name, column in rows.encoded().items()):
                rows = rows.decoded()  # all at once, and not column by column as they are cast
            columns = {name: _conformed(source, rows, name, wanted[name], dtypes[name] is None) for name in dtypes}
            return Rows(columns, rows.origins)

        return conform

    def _same_names(self, source: str, rows: Rows) -> list[str]:
        """In the order that they have in the first source by name, as they do where the types are known."""
        names = self._orders[source] = list(rows.columns)
        orders = self._orders.copy()
        for other, others in orders.items():
            if set(others) != set(names):
                raise ConfigError(
                    f"{source!r} has the columns {names} and {other!r} has {others}. After a map or an "
                    "iterable, the sources of a mix need the same columns; end each with select_columns."
                )
        return orders[min(orders)]


def with_same_columns(parts: list[Rows]) -> list[Rows]:
    """Of a mix by batch, whose sources' functions may give different ones."""
    names = dict.fromkeys(name for part in parts for name in part.columns)
    if all(len(part.columns) == len(names) for part in parts):
        return parts
    return [Rows({name: _conformed("", part, name, None, True) for name in names}, part.origins) for part in parts]


def _conformed(source: str, rows: Rows, name: str, dtype: pa.DataType | None, hint: bool) -> Column:
    """A column in the mix's type. If that type is only a `hint`, values that do not fit it stay as they are."""
    column = rows.columns.get(name)
    if column is None:
        return ObjectColumn.of([None] * len(rows)) if dtype is None else ArrowColumn(pa.nulls(len(rows), dtype))
    if dtype is None or column.dtype == dtype:
        return column
    if isinstance(column, ObjectColumn):
        return ObjectColumn(column.values, dtype, column.stack, column.filled)
    if dtype == JSON:
        return ArrowColumn(json_array(column.original()))
    widened = column_of(as_before(column.arrow(), dtype)) if hint else _cast(source, name, column, dtype)
    return unchanged(column, widened)


def _cast(source: str, name: str, column: Column, dtype: pa.DataType) -> Column:
    if isinstance(column, SpanColumn) and _same_bytes(column.dtype, dtype):
        return SpanColumn(dtype, column.pieces)
    try:
        return column_of(column.arrow().cast(dtype))
    except pa.ArrowException as error:
        raise DataError(f"Column {name!r} of {source!r} would change if widened to {dtype}: {error}") from error


def _same_bytes(old: pa.DataType, new: pa.DataType) -> bool:
    if new in (pa.large_string(), pa.large_binary()):
        return True
    return isinstance(new, pa.ListType | pa.LargeListType) and bool(old.value_type == new.value_type)
