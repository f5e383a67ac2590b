"""An Arrow expression in plait's own words. States and caches hold them, so they must never change.

Arrow's words for an expression change between its versions, and leave out most of a long set of values.
These come from its serialized form: a table of the constants, with the calls in prefix order as its metadata.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

import pyarrow as pa
import xxhash

from plait.errors import ConfigError
from plait.formats.flatbuffer import FlatTable
from plait.sources.memory import content

_SIGNS = {"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">="}
_SIGNS |= {"and_kleene": "and", "or_kleene": "or"}
# A closed list: an option that a later Arrow adds must not show up in the text of an expression that has not changed.
_OPTIONS = """
    ambiguous calendar_based_origin ceil_is_strictly_greater characters count_from_zero error_is_null field_names
    field_ref first_week_is_fully_in_year form format ignore_case lean_left_on_odd_padding locale max_replacements
    max_splits multiple nan_is_null ndigits nonexistent null_handling null_matching_behavior null_replacement
    occurrence padding pattern query_key replacement reverse round_mode skip_nulls start step stop timezone to_type
    unit value_set week_start week_starts_monday width
"""
_TYPES = """
    boolean int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 decimal string large_string
    binary large_binary date32 date64 time32 time64 timestamp duration
"""
_PLAIN = ("boolean", "int", "uint", "float32", "float64", "string", "large_string")  # JSON has them
_SHOWN = 80  # characters of a list, beyond which a hash stands for it


class Formula:
    def __init__(self, expression: Any) -> None:
        try:
            self._constants = pa.ipc.open_file(expression.__reduce__()[1][0]).read_all()
        except pa.ArrowNotImplementedError as error:
            raise ConfigError(
                f"A state could not record this filter ({error}). Give its columns by name, and sets of values "
                "as lists or with isin()."
            ) from None

    def columns(self) -> list[str]:
        return list(dict.fromkeys(names[0] for term, names in self._terms() if term == "field_ref"))

    def text(self) -> str:
        calls: list[tuple[str, list[str]]] = [("", [])]  # those begun, each with its arguments so far
        for term, values in self._terms():
            function, arguments = calls[-1]
            if term == "call":
                calls.append((values[0], []))
            elif term == "field_ref":
                arguments.append(".".join(map(_column, values)))
            elif term == "literal":
                arguments += _values(self._constants.column(int(values[0])).chunk(0))
            elif term == "options":
                options = self._constants.column(int(values[0])).chunk(0)
                names = sorted({field.name for field in options.type} & {*_OPTIONS.split()})
                arguments += [f"{name}={_values(options.field(name), function == 'is_in')[0]}" for name in names]
            else:
                calls.pop()
                sign = _SIGNS.get(function)
                calls[-1][1].append(
                    f"({f' {sign} '.join(arguments)})" if sign else f"{function}({', '.join(arguments)})"
                )
        return calls[0][1][0]

    def _terms(self) -> Iterator[tuple[str, list[str]]]:
        entries = _metadata(self._constants.schema)
        for term, value in entries:
            if term == "nested_field_ref":
                yield "field_ref", [name for _, name in islice(entries, int(value))]
            elif term in ("call", "field_ref", "literal", "options", "end"):
                yield term, [value]
            else:
                raise ConfigError(f"This plait cannot record a filter of pyarrow {pa.__version__}. Upgrade plait.")


def _metadata(schema: pa.Schema) -> Iterator[tuple[str, str]]:
    """Every entry. `schema.metadata` is a dict, which keeps one for each key."""

    def string(at: int) -> str:
        start = message.follow(at).at + 4
        return message.data[start : start + message.unpack("I", start - 4)].decode()

    message = FlatTable(pa.ipc.read_message(schema.serialize()).metadata.to_pybytes(), 0).follow(0)
    entries = message.follow(message.follow(message.field(2)).field(2)).at
    for index in range(message.unpack("I", entries)):
        entry = message.follow(entries + 4 + 4 * index)
        yield string(entry.field(0)), string(entry.field(1))


def _column(name: str) -> str:
    return name if re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name) else f"field({json.dumps(name)})"


def _values(array: pa.Array, as_sets: bool = False) -> list[str]:
    """`as_sets` leaves out the order within lists: that of a Python set differs from process to process."""
    dtype = _type(array.type)
    if dtype.startswith(_PLAIN):
        return [f"{dtype}(null)" if value is None else json.dumps(value) for value in array.to_pylist()]
    texts = []
    for index, value in enumerate(array):
        if not value.is_valid:
            texts.append(f"{dtype}(null)")
        elif pa.types.is_list(array.type):
            items = _values(value.values)
            text = ", ".join(sorted(set(items)) if as_sets else items)
            texts.append(f"[{text if len(text) <= _SHOWN else '#' + xxhash.xxh3_64_hexdigest(text.encode())}]")
        else:
            texts.append(f"{dtype}(#{xxhash.xxh3_64_hexdigest(b''.join(content(array.slice(index, 1))))})")
    return texts


def _type(dtype: pa.DataType) -> str:
    name = next((name for name in _TYPES.split() if getattr(pa.types, f"is_{name}")(dtype)), "other")
    return ":".join([name, *(str(part) for each in ("unit", "tz", "scale") if (part := getattr(dtype, each, None)))])
