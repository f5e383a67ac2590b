"""One schema for many files, and fitting each file's rows to it.

Of narrow and wide numbers, and of dictionary-encoded, plain and large strings, the wider wins. Types that cannot be
joined matter only if their column is read. Parquet and Arrow values are not scanned, so an integer there that is too
large for a column that another file made float64 is an error when its block is read.
"""

from __future__ import annotations

import json
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import lru_cache

import pyarrow as pa

from plait.errors import ConfigError, DataError, RowError, suggest
from plait.formats.inference import InferredType, arrow_type, declared, in_file, join
from plait.rows.arrays import ArrayType, joint_array_type, rows_of, to_varying
from plait.rows.buffers import without_view_dictionaries
from plait.rows.column import ArrowColumn
from plait.rows.json_values import JSON, fits_json, holds, json_array

_CLASH = "{cause} Fix the files, or leave {column!r} out with columns=."
_Seen = list[tuple[str, pa.DataType | InferredType]]  # each file that has a column, and its type there


@lru_cache(maxsize=256)
def read_schema(serialized: bytes) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(serialized))


def unite(
    files: Iterable[tuple[str, bytes | InferredType]], columns: Sequence[str] | None, message: str = _CLASH
) -> pa.Schema:
    """The schema that holds these columns of every file, each given by a serialized schema or an inferred type.

    `message` is the template of the error for a column that no type can hold.
    """
    seen: dict[str, _Seen] = {}
    schemas: set[bytes] = set()
    for file, types in files:
        if isinstance(types, InferredType):
            for name, inferred in types.children.items():
                seen.setdefault(name, []).append((file, inferred))
        elif types not in schemas:
            schemas.add(types)
            schema = read_schema(types)
            for field in schema:
                if field.name in (columns or schema.names) and schema.get_field_index(field.name) < 0:
                    raise DataError(f"{file} has two columns named {field.name!r}. Leave it out with columns=.")
                seen.setdefault(field.name, []).append((file, without_view_dictionaries(field.type)))
    for name in columns or ():
        if seen and name not in seen:  # files that are all empty may have any columns
            raise ConfigError(f"There is no column {name!r}. {suggest(name, seen)}")
    fields, clashes = [], {}
    for name in columns or seen:
        try:
            fields.append((name, _column_type(name, seen.get(name, []))))
        except TypeError as error:
            clashes[name] = error
    if clashes:
        name, cause = next(iter(clashes.items()))
        raise DataError(message.format(cause=cause, column=name) + _offer_json(name, clashes, seen))
    return pa.schema(fields)


def _offer_json(name: str, clashes: Container[str], seen: Mapping[str, _Seen]) -> str:
    """If a column clashes within JSON files, the option that reads it and all others like it."""
    names = [
        key
        for key, found in seen.items()
        if all(isinstance(dtype, InferredType) and _may_be_json(dtype) for _, dtype in found)
        and (key in clashes or any(_has_json(dtype) for _, dtype in found))
    ]
    option = json.dumps({"json": names}, ensure_ascii=False)
    return f" To get its values as they are, pass format_options={option}." if name in names else ""


def _column_type(name: str, seen: _Seen) -> pa.DataType:
    """Raises TypeError if no type holds the column. A clash within its lists or objects makes it JSON-valued."""
    dtypes = [dtype for _, dtype in seen if isinstance(dtype, InferredType) or dtype != pa.null()]
    if dtypes and all(not isinstance(dtype, InferredType) and dtype == dtypes[0] for dtype in dtypes):
        return dtypes[0]
    if ArrayType in map(type, dtypes) and (arrays := joint_array_type(dtypes)) is not None:
        return arrays
    may_be_json = all(map(_may_be_json, dtypes))
    if may_be_json and any(map(_has_json, dtypes)):
        return JSON
    inferred = InferredType()
    for file, dtype in seen:
        inferred = join(inferred, in_file(dtype, file) if isinstance(dtype, InferredType) else declared(dtype, file))
    try:
        return arrow_type(inferred, name)
    except TypeError:
        if may_be_json and inferred.kind in ("struct", "list", "crowd"):
            return JSON
        raise


def _may_be_json(dtype: pa.DataType | InferredType) -> bool:
    if isinstance(dtype, InferredType):
        return dtype.kind == "null" or not dtype.cell  # a table's cell does not say whether it is text or a number
    return fits_json(dtype)


def _has_json(dtype: pa.DataType | InferredType) -> bool:
    return dtype.kind == "json" if isinstance(dtype, InferredType) else holds(dtype, pa.JsonType)


def conform(batch: pa.RecordBatch, schema: pa.Schema, file: str) -> pa.RecordBatch:
    """The same values with exactly `schema`; a column that the batch lacks is null."""
    if batch.schema.equals(schema, check_metadata=True):
        return batch
    if not schema.names:
        return batch.select([]).replace_schema_metadata()
    arrays = []
    for field in schema:
        index = batch.schema.get_field_index(field.name)
        array = batch.column(index) if index >= 0 else pa.nulls(batch.num_rows, field.type)
        try:
            if array.type != field.type == JSON:
                array = json_array(ArrowColumn(array).original())
            arrays.append(array if array.type == field.type else _cast(array, field.type))
        except (pa.ArrowException, RowError) as error:
            raise DataError(
                f"{file}: column {field.name!r} is {array.type} here, and cannot become the other files' "
                f"{field.type} without loss ({error}). Fix the files, or leave it out with columns=."
            ) from None
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def batch_of(arrays: Sequence[pa.Array], schema: pa.Schema, rows: int) -> pa.RecordBatch:
    """Unlike `from_arrays`, it keeps its row count when there is no column."""
    return (
        pa.RecordBatch.from_arrays(arrays, schema=schema)
        if arrays
        else pa.record_batch({"": pa.nulls(rows)}).select([])
    )


def _cast(array: pa.Array, dtype: pa.DataType) -> pa.Array:
    if array.null_count == len(array):
        return pa.nulls(len(array), dtype)
    if isinstance(dtype, ArrayType):
        return to_varying(rows_of(array))
    return array.cast(without_view_dictionaries(array.type)).cast(dtype)


def validate(batch: pa.RecordBatch) -> None:
    """Raises if a batch's offsets point outside its buffers: rows are later gathered by address."""
    batch.validate()
    for array in batch.columns:
        # Checking text for UTF-8 would read every byte of a mapped file.
        raw = _RAW.get(array.type.id)
        (array if raw is None else array.view(raw)).validate(full=True)


_RAW = {pa.string().id: pa.binary(), pa.large_string().id: pa.large_binary()}
