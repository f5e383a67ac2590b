"""`load_files`: the paths in a column become the files that they name.

Indexes, batching and filters before the decoder read no file that they do not look at.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from plait.core import Columns, Context, Op, RowWise
from plait.errors import ConfigError, RowError
from plait.ops.join import Join, joins_behind
from plait.ops.load_files.finder import NO_FOLDER, PathFinder
from plait.ops.read import reads_in
from plait.ops.replace import Attempt
from plait.rows import Rows
from plait.rows.buffers import is_list
from plait.rows.files import CELL, FileColumn, ListedFile, file_columns, files_in
from plait.rows.json_values import JSON

_PATHS = (pa.string(), pa.large_string(), pa.string_view(), pa.null(), JSON)


@dataclass(frozen=True, eq=False)
class LoadFiles(RowWise):
    """It reads nothing itself: see `FileColumn`. Its roots are no part of `describe`, so that the files can move."""

    name: str
    roots: tuple[str, ...]  # absolute. With none, each row has the folder of its own file.
    options: Mapping[str, Any] | None = field(repr=False)

    def __post_init__(self) -> None:
        self.need_columns([self.name])
        dtype = (self.upstream.traits.columns or {}).get(self.name)
        if dtype is not None and not _holds_paths(dtype.value_type if is_list(dtype) else dtype):
            raise ConfigError(f"{self.explain()} needs paths or lists of them, but {self.name!r} holds {dtype}.")

    def check_root(self) -> LoadFiles:
        """For the op as the user gave it. A command may put other sources under it."""
        if not self.roots and not any(read.source.file_count for read in reads_in(self).values()):
            raise ConfigError(f"{self.explain()} {NO_FOLDER}")
        joins = [join for join, is_sure in joins_behind(self.upstream, self.name) if is_sure]
        if not self.roots and any(map(_joins_other_folders, joins)):
            raise ConfigError(
                f"{self.explain()} would look beside this side's files for paths that a join brings from elsewhere. "
                "Call load_files on the other dataset before the join, or pass root=."
            )
        return self

    def describe(self) -> str:
        return f"load_files({self.name})"

    def explain(self) -> str:
        return f"load_files({self.name}, root={' + '.join(self.roots)})" if self.roots else self.describe()

    def columns(self) -> Columns | None:
        known = self.upstream.traits.columns
        return known and {**known, self.name: _loaded_type(known[self.name])}

    def length_column(self) -> str | None:
        return self.upstream.traits.length_column

    def source_of(self, name: str) -> str | None:
        return None if name == self.name else name

    def project(self, names: Set[str]) -> Op:
        return replace(self, upstream=self.upstream.project(names | {self.name}))

    def change(self, context: Context) -> Callable[[Rows], Rows]:
        finder, declared = PathFinder(self.name, self.roots, self.options, context), self.traits.columns or {}

        def listed(value: Any, row: int, origins: tuple[tuple[int, int], ...]) -> Any:
            if isinstance(value, Mapping) and value.keys() & {"bytes", "path"}:  # as Hugging Face datasets stores it
                if value.get("bytes") is not None:
                    return {"bytes": value["bytes"], "path": value.get("path")}
                value = value.get("path")
            path = os.fspath(value) if isinstance(value, os.PathLike) else value
            if not isinstance(path, str | None):
                raise RowError(row, f"{self.name!r} must hold a path or a list of them, not {value!r:.80}.")
            return ListedFile(finder, path, origins) if path else None  # a table's empty cell names no file

        def change(rows: Rows) -> Rows:
            rows, cells = rows.decoded(), []
            pieces = list(zip(rows.origins.source.tolist(), rows.origins.row.tolist(), strict=True))
            bounds = range(len(rows) + 1) if rows.origins.bounds is None else rows.origins.bounds.tolist()
            with context.locate_errors(rows):
                for row, value in enumerate(self.column(rows, self.name).to_list()):
                    origins = tuple(pieces[bounds[row] : bounds[row + 1]])
                    is_many = isinstance(value, list | tuple | np.ndarray)
                    cells.append(
                        [listed(each, row, origins) for each in value] if is_many else listed(value, row, origins)
                    )
            return rows.with_columns({self.name: FileColumn.of(cells, declared.get(self.name) or _type_of(cells))})

        return change


def without_bad_files(attempt: Attempt) -> Attempt:
    """For an op that needs the bytes and replaces rows: one that names a missing file fails before it gets there."""

    def with_files(rows: Rows) -> tuple[Rows, dict[int, str]]:
        failures = {}
        for name, column in file_columns(rows.columns).items():
            loaded, failed = column.loaded(column.files())
            rows = rows.with_columns({name: loaded})
            for row, cell in enumerate(loaded.cells):
                if left := files_in(cell):
                    failures[row] = left[0].reason(failed[left[0]])
        if not failures:
            return attempt(rows)
        rest = np.delete(np.arange(len(rows)), list(failures))
        done, later = attempt(rows.take(rest)) if len(rest) else (rows.take(rest), {})
        return done, dict(sorted((failures | {int(rest[row]): reason for row, reason in later.items()}).items()))

    return with_files


def check_files(rows: Rows) -> None:
    """Raises as serving these rows would, if a file of theirs has not been read yet and cannot be."""
    for column in file_columns(rows.columns).values():
        column.to_list()


def _joins_other_folders(join: Join) -> bool:
    """Whether a row and its partner may lie in different folders."""
    ours, theirs = (
        {os.path.dirname(file.url) for read in reads_in(each).values() for file in read.source._files}
        for each in (join.upstream, join.side)
    )
    return ours != theirs or (len(ours) > 1 and not isinstance(join.by, int))


def _holds_paths(dtype: pa.DataType) -> bool:
    if pa.types.is_struct(dtype):
        return "path" in dtype.names
    return (dtype.value_type if pa.types.is_dictionary(dtype) else dtype) in _PATHS


def _loaded_type(paths: pa.DataType | None) -> pa.DataType | None:
    """None where some rows may have one path and others a list."""
    if paths is None or paths == JSON:
        return None
    return pa.list_(CELL) if is_list(paths) else CELL


def _type_of(cells: list[Any]) -> pa.DataType | None:
    are_lists = {type(cell) is list for cell in cells if cell is not None}
    return None if len(are_lists) != 1 else pa.list_(CELL) if True in are_lists else CELL
