"""JSON-valued columns. They are stored in Arrow's JSON type, and rows give them as Python objects."""

from __future__ import annotations

import json
from collections.abc import Callable, Container, Iterable, Iterator
from decimal import Decimal
from typing import Any

import jiter
import numpy as np
import pyarrow as pa

from plait.order.grouping import offsets_of
from plait.order.hashing import Ints
from plait.rows.buffers import TEXT_TYPES, to_numpy

JSON = pa.json_()


def holds(dtype: pa.DataType | None, kind: Any) -> bool:
    """Whether a type is of this class, or has such a type at any depth."""
    if dtype is None or isinstance(dtype, kind):
        return dtype is not None
    return bool(dtype.num_fields) and any(holds(dtype.field(i).type, kind) for i in range(dtype.num_fields))


def fits_json(dtype: pa.DataType) -> bool:
    """Whether JSON can hold every value of a type."""
    if pa.types.is_dictionary(dtype):
        return fits_json(dtype.value_type)
    if pa.types.is_struct(dtype) or (hasattr(dtype, "value_field") and not pa.types.is_map(dtype)):
        return all(fits_json(dtype.field(i).type) for i in range(dtype.num_fields))
    plain = pa.null(), pa.bool_(), *TEXT_TYPES, pa.decimal128(38, 0)
    return dtype in plain or isinstance(dtype, pa.JsonType) or pa.types.is_integer(dtype) or pa.types.is_floating(dtype)


def has_objects(dtype: pa.DataType | None) -> bool:
    """Whether a type has structs that could be JSON objects. A media cell, which holds bytes, could not."""
    return holds(dtype, pa.StructType) and fits_json(dtype)


def null_fields(array: pa.Array, rows: Ints) -> Iterator[tuple[str, Ints]]:
    """The name of each field of its structs, at any depth, and the rows where it is null. `rows` has each value's."""
    if pa.types.is_struct(array.type):
        present = to_numpy(array.is_valid())
        for field, child in zip(array.type, array.flatten(), strict=True):
            if child.null_count > array.null_count:
                yield field.name, rows[present & to_numpy(child.is_null())]
            yield from null_fields(child, rows)
    elif holds(array.type, pa.StructType):  # some kind of list
        sizes = np.array([size or 0 for size in array.value_lengths().to_pylist()], np.int64)
        yield from null_fields(array.flatten(), rows.repeat(sizes))


def without_nulls(value: Any, keys: Container[str]) -> Any:
    """Drops those of these keys whose value is None, at any depth."""
    if isinstance(value, dict):
        return {key: without_nulls(each, keys) for key, each in value.items() if each is not None or key not in keys}
    return [without_nulls(each, keys) for each in value] if isinstance(value, list) else value


def parser_of(dtype: pa.DataType) -> Callable[[Any], Any]:
    """A function that parses the JSON texts within a value of this type."""
    parse: Callable[[Any], Any]
    if not holds(dtype, pa.JsonType):
        return lambda value: value
    if isinstance(dtype, pa.JsonType):
        return _parsed
    if pa.types.is_struct(dtype):
        fields = {field.name: parser_of(field.type) for field in dtype}

        def parse(value: Any) -> Any:
            return {key: fields[key](each) for key, each in value.items()}
    else:
        is_map = pa.types.is_map(dtype)
        item = parser_of(dtype.item_type if is_map else dtype.field(0).type)

        def parse(value: Any) -> Any:
            return [(key, item(each)) for key, each in value] if is_map else list(map(item, value))

    return lambda value: None if value is None else parse(value)


def _parsed(text: str | None) -> Any:
    if text is None:
        return None
    try:
        return jiter.from_json(text.encode(), cache_mode="keys")
    except ValueError:  # it refuses values that are nested 200 deep
        return json.loads(text)


def json_array(values: Iterable[Any]) -> pa.Array:
    """Python values in Arrow's JSON type. Raises TypeError or ValueError if JSON cannot hold one."""
    return text_array([None if value is None else _dumped(value) for value in values])


def text_array(texts: list[Any]) -> pa.Array:
    """Each is a buffer of JSON text, or None. `pa.array` would import pandas."""
    sizes = np.array([0 if text is None else len(text) for text in texts], np.int64)
    if sizes.sum() >= 2**31:
        raise ValueError("together these values have over 2 GiB of JSON text")
    valid = None if sizes.all() else pa.py_buffer(np.packbits(sizes > 0, bitorder="little"))
    buffers = [valid, pa.py_buffer(offsets_of(sizes).astype(np.int32)), pa.py_buffer(b"".join(filter(None, texts)))]
    return JSON.wrap_array(pa.Array.from_buffers(pa.string(), len(texts), buffers))


def _dumped(value: Any) -> bytes:
    text = _ENCODER.encode(value).encode()
    _check_keys(value)
    return text


def _check_keys(value: Any) -> None:
    """The encoder would turn a key such as 1 into "1"."""
    if isinstance(value, dict):
        if not all(isinstance(key, str) for key in value):
            raise TypeError("the keys of a JSON object must be strings")
        value = value.values()
    elif not isinstance(value, list | tuple):
        return
    for each in value:
        if type(each) not in (str, int, float):
            _check_keys(each)


def _plain(value: Any) -> Any:
    if isinstance(value, Decimal) and value.as_tuple().exponent == 0:  # how a schema holds an integer past 64 bits
        return int(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"JSON has no {type(value).__name__}")


_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_plain)
