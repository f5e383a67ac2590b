"""Files that each hold one JSON object. That may be a row, a wrapper around many rows, or a note on the data."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from plait.errors import ConfigError, DataError
from plait.formats.inference import InferredType
from plait.formats.jsonl import has_lines_suffix, object_advice
from plait.formats.registry import BUILT_IN
from plait.io.file import File
from plait.io.store import base_name
from plait.sources.catalog import Catalog

_MESSAGE_KEYS = {"role", "content"}, {"from", "value"}
_NOTE = re.compile(r"(manifest|meta|metadata|config|index|info|stats|summary)\.json", re.IGNORECASE)
_MOST_COLUMNS = 50  # of one type, in a row that shares none with any other


def refuse_doubtful_objects(files: Sequence[File], catalog: Catalog, is_listed: bool) -> None:
    """`is_listed` says that the user has named each file. It goes by the catalog, so that old scans are judged too."""
    if catalog.options.format == "jsonl":
        return
    rows = catalog.file_rows()
    single = (
        catalog.mask(lambda each: each.file_format() is BUILT_IN["jsonl"]) & (rows == 1) & (catalog.bad_counts == 0)
    )
    if not (doubtful := [index for index in np.flatnonzero(single).tolist() if not has_lines_suffix(files[index])]):
        return
    others = rows > 0
    others[doubtful] = False
    types = map(catalog.types.__getitem__, set(catalog.type_numbers[others].tolist()))
    known = {name for each in types for name in each.column_names()}
    holders = Counter(key for index in doubtful for key in catalog.type_of(index).column_names())
    usual = {key for key, count in holders.items() if 2 * count > len(doubtful) > 1}
    for index in doubtful:
        name, inferred = files[index].name, catalog.type_of(index).inferred
        if not inferred or not (new := {key: each for key, each in inferred.children.items() if key not in known}):
            continue
        own = [key for key in new if holders[key] == 1]
        is_note = (usual and usual.isdisjoint(new)) or (own and doubtful[1:] and _NOTE.fullmatch(base_name(name)))
        if (known or is_note) and not is_listed:
            key = (own or list(new))[0]
            raise ConfigError(
                f"{name} is one JSON object, and has the key {key!r}, which the other files' rows lack. "
                "Choose the data files with a glob, or list the files one by one to read it as a row."
            )
        keys = [key for key, each in new.items() if _may_hold_rows(each, is_alone=rows.sum() == 1)]
        # pandas writes a table as an object of columns, or of rows, each of which is an object or a list.
        is_table = not known and all(each.kind in ("list", "struct", "crowd") for each in new.values())
        if keys or (is_table and not any(map(_is_chat, new.values()))):
            rename = " If other files are of another format, give this one the suffix .jsonl instead." if known else ""
            raise DataError(f"{name} is one JSON object, which may hold many rows. {object_advice(keys)}{rename}")
        is_deep = rows.sum() == 1 and any(map(_wraps_rows, new.values()))
        if is_deep or (not (known or is_table) and own == list(new) and _is_map(new)):
            raise DataError(
                f"{name} is one JSON object, which may hold many rows {'deep within' if is_deep else 'by their keys'}. "
                'Save those as JSON Lines. If the object is one row, pass format="jsonl".'
            )


def _may_hold_rows(value: InferredType, is_alone: bool) -> bool:
    """A list of strings in one of many rows is an ordinary column, such as tags."""
    item = value.children["item"].kind if value.kind == "list" else ""
    return (item in ("struct", "crowd") and not _is_chat(value)) or (item == "string" and is_alone)


def _wraps_rows(value: InferredType) -> bool:
    inner = value.children.values() if value.kind == "struct" else ()
    return any(_may_hold_rows(each, is_alone=False) or _wraps_rows(each) for each in inner)


def _is_map(values: dict[str, InferredType]) -> bool:
    """Whether they are all of one type, under keys such as file names, ids or the words of a vocabulary."""
    kinds = {each.kind.replace("int", "float") for each in values.values()} - {"null"}
    odd = sum(not key.replace("_", "").replace("-", "").isalpha() for key in values)
    return len(kinds) == 1 < len(values) and (2 * odd > len(values) or len(values) > _MOST_COLUMNS)


def _is_chat(value: InferredType) -> bool:
    return value.kind == "list" and any(keys <= value.children["item"].children.keys() for keys in _MESSAGE_KEYS)
