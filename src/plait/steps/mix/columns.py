"""One set of columns for all the sources of a mix."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa

from plait.errors import ConfigError, DataError
from plait.rows.columns import Column, Values, column_of
from plait.rows.objects import Objects
from plait.rows.spans import Spans
from plait.rows.table import Rows
from plait.steps.step import Columns, Step


def joint_columns(sources: Mapping[str, Step], label: str | None) -> Columns | None:
    """Every source's columns, widened. None if a user's function decides some of them."""
    joint: dict[str, pa.DataType | None] = {}
    owners: dict[str, str] = {}
    for source, step in sources.items():
        for name, kind in (step.traits.columns or {}).items():
            if name == label:
                raise ConfigError(f"label={label!r} would overwrite that column of {source!r}.")
            owner, before = owners.setdefault(name, source), joint.get(name, kind)
            joint[name] = None if kind is None or before is None else _widened(before, kind)
            if kind is not None and before is not None and joint[name] is None:
                raise ConfigError(
                    f"Column {name!r} holds {before} in {owner!r} and {kind} in {source!r}, which do not go "
                    "together. Leave it out with select_columns, or rename it."
                )
    if any(step.traits.columns is None for step in sources.values()):
        return None
    return joint if label is None else {**joint, label: pa.string()}


def _widened(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    if a == b:
        return a
    kinds = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in (a, b)]
    kinds = [pa.large_string() if kind == pa.string_view() else kind for kind in kinds]
    if sum(isinstance(kind, pa.FixedSizeListType) for kind in kinds) == 2 and a.list_size != b.list_size:
        return None
    if pa.types.is_binary(a) != pa.types.is_binary(b) and pa.null() not in kinds and pa.large_binary() not in kinds:
        return None
    try:
        schemas = [pa.schema({"column": kind}) for kind in kinds]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return None


class Conformer:
    """Gives each source's rows the mix's columns, and its label."""

    def __init__(self, columns: Columns | None, label: str | None) -> None:
        self._columns, self._label = columns, label
        self._first: tuple[str, list[str]] | None = None

    def of(self, source: str) -> Callable[[Rows], Rows]:
        text = np.frombuffer(source.encode(), np.uint8)
        label = Spans.over(pa.string(), text, np.array([0, len(text)]))

        def conform(rows: Rows) -> Rows:
            if self._label in rows.columns:
                raise ConfigError(f"label={self._label!r} would overwrite that column of {source!r}.")
            if self._label is not None:
                rows = rows.with_columns({self._label: label.take(np.zeros(len(rows), np.int64))})
            if self._columns is None:
                return self._same_names(source, rows)
            columns = {name: _conformed(source, rows, name, kind) for name, kind in self._columns.items()}
            return Rows(columns, rows.origins)

        return conform

    def _same_names(self, source: str, rows: Rows) -> Rows:
        # Sorted, since which source comes first depends on the rank and the step.
        names = sorted(rows.columns)
        self._first = self._first or (source, names)
        if names != self._first[1]:
            raise ConfigError(
                f"{source!r} has the columns {names} and {self._first[0]!r} has {self._first[1]}. After a map or an iterable, "
                "the sources of a mix need the same columns; end each with select_columns."
            )
        return Rows({name: rows.columns[name] for name in names}, rows.origins)


def _conformed(source: str, rows: Rows, name: str, kind: pa.DataType | None) -> Column:
    column = rows.columns.get(name)
    if column is None:
        return Objects.of([None] * len(rows)) if kind is None else Values(pa.nulls(len(rows), kind))
    if kind is None or isinstance(column, Objects) or column.type == kind:
        return column
    if isinstance(column, Spans) and _same_bytes(column.type, kind):
        return Spans(kind, column.pieces)
    try:
        return column_of(column.arrow().cast(kind))
    except pa.ArrowException as error:
        raise DataError(f"Column {name!r} of {source!r} would change if widened to {kind}: {error}") from error


def _same_bytes(old: pa.DataType, new: pa.DataType) -> bool:
    if new in (pa.large_string(), pa.large_binary()):
        return True
    return isinstance(new, pa.ListType | pa.LargeListType) and bool(old.value_type == new.value_type)
