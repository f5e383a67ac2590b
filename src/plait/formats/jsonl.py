"""JSON Lines. Arrow's parser does the work; Python's judges whatever Arrow refuses or might get wrong."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from plait.formats.base import Ints, ScanOptions
from plait.formats.inference import EXACT, MAX_KEYS, InferredType, capped, integers, join
from plait.formats.records import BOM, CR, LF, Checked, Details, Mask, Records, TextFormat, encoding_fault

SPACE = b" \t\r\n"
STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"?', re.DOTALL)
SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
SAFE_DEPTH = 1_000  # Arrow's recursion overflows the stack at several times this


class Doubt(Exception):
    """Arrow's reading of a run cannot be trusted."""


class JsonLines(TextFormat):
    name = "jsonl"
    suffixes = (".jsonl", ".ndjson", ".jsonlines", ".ldjson")

    def blanks(self, run: Records, details: Details) -> Mask:
        return run.made_of(SPACE)

    def check(self, run: Records, lines: Ints, seen: InferredType, details: Details, rules: ScanOptions) -> Checked:
        if not seen.has_crowd():  # Arrow would make a column of the run's length for every key
            with suppress(Doubt, pa.ArrowException, UnicodeDecodeError):
                return _check_with_arrow(run, lines, rules.max_depth), {}
        shape, faults = InferredType("struct"), {}
        for index, line in enumerate(lines.tolist()):
            try:
                row = load(run.record(index), rules.max_depth)
            except ValueError as error:
                faults[index] = str(error)
            else:
                shape = _widen(shape, row, line)
        return shape, faults

    def parse(self, data: bytes | memoryview, details: Details, schema: pa.Schema) -> pa.Table:
        try:
            return read_with_arrow(data, schema)
        except pa.ArrowException:
            lines = bytes(data).split(b"\n")
            return from_python([json.loads(line.removeprefix(BOM)) for line in lines if line], schema)


def read_with_arrow(data: bytes | memoryview, schema: pa.Schema | None = None) -> pa.Table:
    from pyarrow import json as arrow_json

    table = arrow_json.read_json(
        pa.BufferReader(data),
        arrow_json.ReadOptions(use_threads=False, block_size=len(data) + 1),
        arrow_json.ParseOptions(schema, unexpected_field_behavior="infer" if schema is None else "ignore"),
    )
    table.validate()  # some versions miscount the items of lists that start with a null
    return table


def from_python(rows: list[dict[str, Any]], schema: pa.Schema) -> pa.Table:
    return pa.Table.from_batches([pa.RecordBatch.from_struct_array(pa.array(rows, pa.struct(schema)))])


def _check_with_arrow(run: Records, lines: Ints, max_depth: int) -> InferredType:
    # Arrow ignores line breaks. But if every line is {...}, no object can span two, and equal counts
    # then mean one object a line.
    codes, last = run.codes, run.ends - 1
    for terminator in LF, CR:
        last = last - (codes[last] == terminator)
    for index in np.flatnonzero((codes[run.starts] != ord("{")) | (codes[last] != ord("}"))):
        record = run.record(index).strip(SPACE)
        if record[:1] + record[-1:] != b"{}":
            raise Doubt
    for index in np.flatnonzero(run.ends - run.starts > 16 * SAFE_DEPTH):
        if _is_deeper(run.record(index), SAFE_DEPTH):
            raise Doubt
    table = read_with_arrow(run.data)
    if table.num_rows != len(lines):
        raise Doubt
    table.validate(full=True)
    columns = zip(table.column_names, table.columns, strict=True)
    shapes = {name: _shape(column.chunk(0), lambda i: int(lines[i]), max_depth - 1) for name, column in columns}
    return InferredType("struct", int(lines[0]), shapes)


def _shape(array: pa.Array, line_of: Callable[[int], int], depth: int) -> InferredType:
    if array.null_count == len(array):
        return InferredType()
    first = 0
    if array.null_count:
        first = int(np.unpackbits(np.frombuffer(array.buffers()[0], np.uint8), bitorder="little").argmax())
    line, type = line_of(first), array.type
    if pa.types.is_nested(type):
        if depth < 1 or type.num_fields > MAX_KEYS:
            raise Doubt
        if pa.types.is_struct(type):
            fields = {field.name: _shape(array.field(i), line_of, depth - 1) for i, field in enumerate(type)}
            return InferredType("struct", line, fields)
        offsets = np.frombuffer(array.buffers()[1], np.int32, len(array) + 1)
        item = _shape(array.values, lambda i: line_of(int(offsets.searchsorted(i, "right")) - 1), depth - 1)
        return InferredType("list", line, {"item": item})
    if type == pa.int64():
        ints = np.frombuffer(array.buffers()[1], np.int64, len(array))  # a null's slot holds 0
        shape = integers(int(ints.min()), int(ints.max()), line)
        if shape.is_wide():
            shape.line = line_of(int(((ints > EXACT) | (ints < -EXACT)).argmax()))
        return shape
    if type == pa.float64():
        floats = np.frombuffer(array.buffers()[1], np.float64, len(array))
        if (np.abs(floats) >= EXACT).any():  # it may have been written as an integer
            raise Doubt
        return InferredType("float", line)
    return InferredType("bool" if type == pa.bool_() else "string", line)  # Arrow takes some strings for dates


def _is_deeper(record: bytes, limit: int) -> bool:
    if np.count_nonzero(np.frombuffer(record, np.uint8) | 0x20 == ord("{")) <= limit:  # "[" | 0x20 is "{"
        return False
    depth = 0
    codes = np.frombuffer(STRING.sub(b"", record), np.uint8)
    for start in range(0, len(codes), 2**20):
        folded = codes[start : start + 2**20] | 0x20
        depths = depth + np.cumsum((folded == ord("{")).view(np.int8) - (folded == ord("}")).view(np.int8))
        if depths.max() > limit:
            return True
        depth = depths[-1]
    return False


def load(record: bytes, max_depth: int) -> dict[str, Any]:
    """One record's object, or a ValueError that says what is wrong with it."""
    record = record.removeprefix(BOM).rstrip(SPACE)
    if fault := encoding_fault(record):
        raise ValueError(fault)
    if len(record) > max_depth and _is_deeper(record, max_depth):
        raise ValueError(f"values are nested deeper than max_depth={max_depth}")
    try:
        row = json.loads(record.decode())
    except json.JSONDecodeError as error:
        if error.msg.startswith("Unterminated string"):
            raise ValueError("the line ends inside a string") from None
        if error.msg == "Extra data":
            raise ValueError(f"there is extra data after the value, at character {error.pos + 1}") from None
        if error.pos == len(error.doc):
            raise ValueError("the line ends inside an object") from None
        reason = error.msg.removesuffix(" at")
        raise ValueError(f"not valid JSON at character {error.pos + 1} ({reason})") from None
    if not isinstance(row, dict):
        raise ValueError(f"a row must be a JSON object, not {record[:40].decode(errors='ignore')!r}")
    if SURROGATE.search(record):
        try:
            json.dumps(row, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"a string holds the lone surrogate {error.object[error.start]!a}") from None
    return row


_KINDS = {type(None): "null", bool: "bool", float: "float", str: "string", list: "list", dict: "struct"}


def _widen(shape: InferredType, value: Any, line: int) -> InferredType:
    """`shape`, widened to hold a parsed value."""
    if type(value) is int:
        return join(shape, integers(value, value, line))
    kind = _KINDS[type(value)]
    if kind != shape.kind:
        shape = join(shape, InferredType(kind, line, {"item": InferredType()} if kind == "list" else {}))
    if kind == shape.kind == "struct":
        for name, child in value.items():
            shape.children[name] = capped(_widen(shape.children.get(name) or InferredType(), child, line))
    elif kind == shape.kind == "list":
        types = set(map(type, value))
        if types == {int}:
            value = [min(value), max(value)]
        for item in value[:1] if types in ({str}, {float}) else value:
            shape.children["item"] = capped(_widen(shape.children["item"], item, line))
    return shape
