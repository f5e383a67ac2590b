"""Folders named `key=value`, as Hive, Spark, DuckDB and pyarrow write them. Each key is a column of the files below."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from itertools import dropwhile, takewhile
from urllib.parse import unquote_to_bytes

import numpy as np
import pyarrow as pa
import xxhash

from plait.io.file import File
from plait.io.remote import is_url
from plait.order.hashing import Ints

Texts = Mapping[str, "str | None"]  # one file's values by key, as its folders spell them

_PAIR = re.compile(r"([^=]+)=([^=]*)")  # writers escape any further =
_PATTERN = re.compile(r"[*?[{]")
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,18}")
_NULL = "__HIVE_DEFAULT_PARTITION__"


def folder_texts(paths: Sequence[str], files: Sequence[File]) -> dict[str, Texts]:
    """What the folders say of each of the files that were listed for these paths, by its URL. Empty if nothing.

    The folders in and below a path count, and so do those that it ends in. One further up, such as the lr=0.1 of
    runs/lr=0.1/data, counts only if it tells the files apart.
    """
    if not any("=" in file.name for file in files):
        return {}
    names = {file.name for file in files}
    further_up = {name for path in paths for name in _further_up(path, path in names)}
    parts_of = cache(_parts)
    folders = {file.url: parts_of(_without_query(file.name).rpartition("/")[0]) for file in files}
    every = {parts: dict(_pairs(parts)) for parts in folders.values()}
    first = next(iter(every.values()))
    telling = {key for key in first if all(key in each for each in every.values())}
    telling = {key for key in telling if any(each[key] != first[key] for each in every.values())}
    # A name that only ends in =, as one in base64 may, is no key.
    keys = {key for each in every.values() for key, text in each.items() if text != ""}

    @cache
    def texts(parts: tuple[str, ...]) -> Texts:
        last = list(takewhile(_PAIR.fullmatch, reversed(parts)))
        near = dict(_pairs(name for name in parts if name in last or name not in further_up))
        return {key: text for key, text in every[parts].items() if key in keys and (key in near or key in telling)}

    found = {url: texts(parts) for url, parts in folders.items()}
    return found if any(found.values()) else {}


def typed_columns(texts: Sequence[Texts], taken: Collection[str]) -> dict[str, pa.Array]:
    """A column for each key that is not `taken`, with one value for each file."""
    keys = dict.fromkeys(key for each in texts for key in each if key not in taken)
    return {key: _typed([each.get(key) for each in texts]) for key in keys}


def with_columns(
    table: pa.RecordBatch, paths: Sequence[str], rows: tuple[Sequence[File], Ints | int], taken: Collection[str]
) -> tuple[pa.RecordBatch, dict[str, str]]:
    """For a source that holds a table of its rows, given their files and each file's count. It gives `digests` too."""
    files, counts = rows
    found = folder_texts(paths, files)
    columns = typed_columns([found[file.url] for file in files] if found else [], {*table.schema.names, *taken})
    for name, array in columns.items():
        table = table.append_column(name, array.take(np.arange(len(files)).repeat(counts)))
    return table, digests(columns)


def digests(columns: Mapping[str, pa.Array]) -> dict[str, str]:
    """See `Source.folder_columns`."""
    return {name: xxhash.xxh3_64_hexdigest(ascii(array.to_pylist()).encode()) for name, array in columns.items()}


def _typed(texts: Sequence[str | None]) -> pa.Array:
    """Whole numbers and booleans get their type if that loses nothing, so 007 stays text."""
    given = {text for text in texts if text is not None}
    spelled = given - {"NULL"}  # DuckDB has written a missing value so
    values: dict[str | None, int]
    if spelled and all(_WHOLE_NUMBER.fullmatch(text) and abs(int(text)) < 2**63 for text in spelled):
        values, dtype = {text: int(text) for text in spelled}, pa.int64()
    elif spelled and spelled <= {"true", "false"}:
        values, dtype = {"true": True, "false": False}, pa.bool_()
    else:
        return pa.array(texts, pa.string() if given else pa.null())
    return pa.array(list(map(values.get, texts)), dtype)


def _further_up(path: str, is_file: bool) -> Iterable[str]:
    """The folders that a path names in full, but for the `key=value` folders that those end in."""
    parts = _parts(_without_query(path))
    named = parts[:-1] if is_file else tuple(takewhile(lambda name: not _PATTERN.search(name), parts))
    return dropwhile(_PAIR.fullmatch, reversed(named))


def _without_query(path: str) -> str:
    """A chained URL names the file within its archive first."""
    if is_url(path):
        path = path.partition("::")[0].partition("?")[0].partition("://")[2]
    return path.replace(os.sep, "/")


def _parts(path: str) -> tuple[str, ...]:
    return tuple(name for name in path.split("/") if name not in ("", "."))


def _pairs(names: Iterable[str]) -> Iterable[tuple[str, str | None]]:
    for match in filter(None, map(_PAIR.fullmatch, names)):
        yield _unescaped(match[1]), None if match[2] == _NULL else _unescaped(match[2])


def _unescaped(text: str) -> str:
    return unquote_to_bytes(os.fsencode(text)).decode(errors="backslashreplace")
