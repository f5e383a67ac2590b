"""Columns with one value in all of a file's rows, which its folders or a table's log give in place of the file."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any

import pyarrow as pa

from plait.errors import DataError
from plait.formats.schema import batch_of, read_schema
from plait.io.file import File
from plait.sources import hive
from plait.sources.catalog import Catalog
from plait.sources.listing import TableFile


class Constants:
    """Those of each file of a source. A file that stores a column keeps its own values, whatever its folder says."""

    def __init__(
        self,
        files: Sequence[File],
        catalog: Catalog,
        folders: Mapping[str, hive.Texts],
        tables: Mapping[str, TableFile],
    ) -> None:
        names_in_table = cache(lambda schema: read_schema(schema).names)
        of_types = [each.column_names() if each.has_rows else [] for each in catalog.types] if folders else []
        self._values: dict[int, dict[str, Any]] = {}  # by the file's number
        self._texts: dict[int, hive.Texts] = {}
        stored: set[str] = set()
        for index in catalog.where(lambda each: each.has_rows) if folders or tables else ():
            table = tables.get(files[index].url)
            self._values[index] = dict(table.partition or {}) if table else {}
            if folders:
                names = names_in_table(table.schema) if table else of_types[catalog.type_numbers[index]]
                stored.update(names)
                self._texts[index] = {key: text for key, text in folders[files[index].url].items() if key not in names}
        added = hive.typed_columns(list(self._texts.values()), stored)
        for name, array in added.items():
            for index, value in zip(self._texts, array.to_pylist(), strict=True):
                self._values[index][name] = value
        self.added = pa.schema((name, array.type) for name, array in added.items())  # those that no file stores
        self.digests = hive.digests(added)

    def fill_gaps(self, files: Sequence[File], schema: pa.Schema) -> None:
        """Where only some files store a column, the others take their folder's value, in that column's type."""
        for index, texts in self._texts.items():
            for name in (texts.keys() - self.digests.keys()).intersection(schema.names):
                dtype = schema.field(name).type
                try:
                    self._values[index][name] = pa.array([texts[name]], pa.string()).cast(dtype)[0].as_py()
                except pa.ArrowException:
                    raise DataError(
                        f"{files[index].name} lies in a folder that gives {name!r} the value {texts[name]!r}, but "
                        f"other files store that column as {dtype}. Rename the folder, or leave it out with columns=."
                    ) from None
        self._texts = {}

    def of(self, index: int, names: Collection[str]) -> dict[str, Any]:
        """A file's values in these columns."""
        return {name: value for name, value in self._values.get(index, {}).items() if name in names}


def without(schema: pa.Schema, values: Mapping[str, Any]) -> pa.Schema:
    return pa.schema(field for field in schema if field.name not in values) if values else schema


def in_batch(stored: pa.RecordBatch | None, values: Mapping[str, Any], schema: pa.Schema, rows: int) -> pa.RecordBatch:
    """So many rows of `schema`. The columns that have no value here come from `stored`."""
    arrays = [
        pa.repeat(pa.scalar(values[name], dtype), rows) if stored is None or name in values else stored[name]
        for name, dtype in zip(schema.names, schema.types, strict=True)
    ]
    return batch_of(arrays, schema, rows)


def in_json_lines(lines: pa.Array, values: Mapping[str, Any]) -> pa.Array:
    """Each object with these fields before its own, so that it can still be parsed late and alone."""
    import pyarrow.compute as pc

    fields = json.dumps(values, ensure_ascii=False, separators=(",", ":")).encode()[:-1]
    lines = lines.view(pa.binary())
    longer = pc.replace_substring(lines, b"{", fields + b",", max_replacements=1)
    is_empty = pc.match_substring_regex(lines, rb"^[^{]*\{\s*\}")
    if is_empty.true_count:
        longer = pc.if_else(is_empty, fields + b"}\n", longer)
    return longer.view(pa.string())
