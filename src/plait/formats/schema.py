"""One schema for many files, and fitting each file's rows to it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache

import pyarrow as pa

from plait.errors import ConfigError, DataError, suggest
from plait.formats.inference import InferredType, arrow_type, declared, in_file, join


@lru_cache(maxsize=256)
def read_schema(serialized: bytes) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(serialized))


def unite(files: Iterable[tuple[str, bytes | InferredType]], columns: Sequence[str] | None) -> pa.Schema:
    """The schema that holds these columns of every file, each given by a serialized schema or a shape."""
    seen: dict[str, list[tuple[str, pa.DataType | InferredType]]] = {}
    schemas: set[bytes] = set()
    for file, types in files:
        if isinstance(types, InferredType):
            for name, shape in types.children.items():
                seen.setdefault(name, []).append((file, shape))
        elif types not in schemas:
            schemas.add(types)
            schema = read_schema(types)
            for field in schema:
                if field.name in (columns or schema.names) and schema.get_field_index(field.name) < 0:
                    raise DataError(f"{file} has two columns named {field.name!r}. Leave it out with columns=.")
                seen.setdefault(field.name, []).append((file, field.type))
    for name in columns or ():
        if seen and name not in seen:  # files that are all empty may have any columns
            raise ConfigError(f"There is no column {name!r}. {suggest(name, seen)}")
    return pa.schema([(name, _column_type(name, seen.get(name, []))) for name in columns or seen])


def _column_type(name: str, seen: list[tuple[str, pa.DataType | InferredType]]) -> pa.DataType:
    kinds = [kind for _, kind in seen if isinstance(kind, InferredType) or kind != pa.null()]
    if kinds and all(not isinstance(kind, InferredType) and kind == kinds[0] for kind in kinds):
        return kinds[0]
    shape = InferredType()
    for file, kind in seen:
        shape = join(shape, in_file(kind, file) if isinstance(kind, InferredType) else declared(kind, file))
    try:
        return arrow_type(shape, name)
    except TypeError as error:
        raise DataError(f"{error} Fix the files, or leave {name!r} out with columns=.") from None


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
            arrays.append(array if array.type == field.type else _cast(array, field.type))
        except pa.ArrowException as error:
            raise DataError(
                f"{file}: column {field.name!r} is {array.type} here, and cannot become the other files' "
                f"{field.type} without loss ({error}). Fix the files, or leave it out with columns=."
            ) from None
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def _cast(array: pa.Array, type: pa.DataType) -> pa.Array:
    if array.null_count == len(array):
        return pa.nulls(len(array), type)
    return array.cast(type)


def validate(batch: pa.RecordBatch) -> None:
    """Raises if a batch's offsets point outside its buffers: rows are later gathered by address."""
    batch.validate()
    for array in batch.columns:
        # Checking text for UTF-8 would read every byte of a mapped file.
        raw = _RAW.get(array.type.id)
        (array if raw is None else array.view(raw)).validate(full=True)


_RAW = {pa.string().id: pa.binary(), pa.large_string().id: pa.large_binary()}
