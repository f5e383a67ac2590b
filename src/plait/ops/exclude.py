"""`Dataset.exclude`: from files and rows, as `trace` names them, to rows of the source."""

from __future__ import annotations

import os
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from plait.core import Op
from plait.errors import ConfigError, suggest, whole_number, wrong
from plait.ops.from_rows import is_map_style
from plait.ops.join import Join
from plait.ops.map import Map
from plait.ops.partition import is_part
from plait.ops.read import Read, reads_in
from plait.ops.reads import with_reads
from plait.order.hashing import Ints
from plait.order.mixer import NEVER
from plait.sources import listing
from plait.sources.base import FileRows, Source
from plait.sources.row_set import RowSet


def excluding(op: Op, files: Any, rows: Any) -> Op:
    if isinstance(op, Join) or (isinstance(op, Map) and isinstance(op.upstream, Read) and is_map_style(op)):
        return replace(op, upstream=excluding(op.upstream, files, rows))
    if is_part(op):
        found = _found(reads_in(op)[()].source, _wanted(files, rows))
        return with_reads(op, lambda read: replace(read, excluded=RowSet.union([read.excluded, found])))
    if not isinstance(op, Read):
        has_files = bool(reads_in(op))
        advice = "Put it straight after the source." if has_files else "Use filter."
        raise ConfigError(f"exclude cannot come after {op.explain()}. {advice}")
    excluded = RowSet.union([op.excluded, _found(op.source, _wanted(files, rows))])
    if op.stop > op.start and not RowSet([(op.start, op.stop)]) - excluded:
        raise ConfigError(f"This excludes every row of {op.source.name}. Leave the source out, or give it weight 0.")
    return replace(op, excluded=excluded)


def _wanted(files: Any, rows: Any) -> list[tuple[str, Ints | None]]:
    """Each file's name as it was given, with its rows, or None for all."""
    if rows is not None and not isinstance(rows, Mapping):
        raise wrong("rows", f"rows must be a dict of file: [row, ...], as trace() names them, not {rows!r:.80}.")
    if isinstance(files, Mapping):
        raise wrong("files", "files takes a list of files. For some rows of a file, use rows={file: [row, ...]}.")
    names = [files] if isinstance(files, str | os.PathLike) or not isinstance(files, Iterable) else files
    wanted: list[tuple[str, Ints | None]] = [(listing.one_path("files", name), None) for name in names]
    for name, numbers in (rows or {}).items():
        if not isinstance(numbers, Iterable) or isinstance(numbers, str):
            raise wrong("rows", f"The rows of {name} must be a list of numbers, not {numbers!r:.80}.")
        checked = [min(whole_number("A row", row, 0), NEVER) for row in numbers]
        wanted.append((listing.one_path("rows", name), np.array(checked, np.int64)))
    return wanted


def _found(source: Source, wanted: list[tuple[str, Ints | None]]) -> RowSet:
    named: dict[str, list[FileRows]] = {posixpath.basename(name): [] for name, _ in wanted}
    files = {}
    for part in source.file_rows() if wanted else ():
        files[part.file] = True
        named.get(posixpath.basename(part.file), []).append(part)
    found = []
    for name, rows in wanted:
        if not (parts := _parts_of(name, named[posixpath.basename(name)])):
            raise wrong(
                "files" if rows is None else "rows", f"{source.name} has no file {name}. {suggest(name, files)}"
            )
        picks = [_picked(part, rows) for part in parts]
        found += [ranges for ranges, _ in picks]
        if rows is not None and len(missing := np.setdiff1d(rows, np.concatenate([seen for _, seen in picks]))):
            raise wrong("rows", f"{source.name} has no row {missing[0]} of {name}. Rows count from 0, as in trace().")
    return RowSet(np.concatenate(found)) if found else RowSet()


def _parts_of(name: str, parts: list[FileRows]) -> list[FileRows]:
    """A file may be named by any path to it, or by the end of its path. So a recipe still holds when the data moves."""
    by_path = defaultdict(list)
    for part in parts:
        by_path[listing.absolute(part.file)].append(part)
    if (path := listing.absolute(name)) in by_path:
        return by_path[path]
    end = "/" + posixpath.normpath(name).replace("../", "")
    paths = [path for path in by_path if path.endswith(end)]
    if len(paths) > 1:
        raise ConfigError(f"{name} could be {paths[0]} or {paths[1]}. Give more of its path.")
    return by_path[paths[0]] if paths else []


def _picked(part: FileRows, rows: Ints | None) -> tuple[Ints, Ints]:
    """The (start, stop) pairs of the source that hold these rows of the file, and those of the rows that it has."""
    if isinstance(part.in_source, range):
        if rows is None:
            return np.array([[part.in_source.start, part.in_source.stop]]), np.empty(0, np.int64)
        seen = rows[rows < len(part.in_source)]
        starts = seen + part.in_source.start
    else:
        where = slice(None) if rows is None else np.isin(part.in_file, rows)
        seen, starts = np.asarray(part.in_file)[where], part.in_source[where]
    return np.column_stack([starts, starts + 1]), seen
