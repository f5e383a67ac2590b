"""JSON-valued columns. They are stored in Arrow's JSON type, and rows give them as Python objects."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from decimal import Decimal
from typing import Any

import pyarrow as pa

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
    plain = pa.null(), pa.bool_(), pa.string(), pa.large_string(), pa.string_view(), pa.decimal128(38, 0)
    return dtype in plain or isinstance(dtype, pa.JsonType) or pa.types.is_integer(dtype) or pa.types.is_floating(dtype)


def parser_of(dtype: pa.DataType, keep_nulls: bool) -> Callable[[Any], Any]:
    """A function that parses the JSON texts within a value of this type. Nulls inside those texts always stay."""
    parse: Callable[[Any], Any]
    if not holds(dtype, pa.JsonType):
        return (lambda value: value) if keep_nulls else _without_nulls
    if isinstance(dtype, pa.JsonType):
        parse = json.loads
    elif pa.types.is_struct(dtype):
        fields = {field.name: parser_of(field.type, keep_nulls) for field in dtype}

        def parse(value: Any) -> Any:
            return {key: fields[key](each) for key, each in value.items() if keep_nulls or each is not None}
    else:
        is_map = pa.types.is_map(dtype)
        item = parser_of(dtype.item_type if is_map else dtype.field(0).type, keep_nulls)

        def parse(value: Any) -> Any:
            return [(key, item(each)) for key, each in value] if is_map else list(map(item, value))

    return lambda value: None if value is None else parse(value)


def _without_nulls(value: Any) -> Any:
    """Drops keys whose value is None: a schema adds them to give all messages, or all tool calls, the same keys."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value


def json_array(values: Iterable[Any]) -> pa.Array:
    """Python values in Arrow's JSON type. Raises TypeError or ValueError if JSON cannot hold one."""
    return text_array([None if value is None else _dumped(value) for value in values])


def text_if_possible(value: Any) -> bytes | None:
    with suppress(TypeError, ValueError):
        return None if value is None else _dumped(value)
    return None


def text_array(texts: list[bytes | None]) -> pa.Array:
    return JSON.wrap_array(pa.array(texts, pa.string()))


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
