"""JSON Lines. Arrow's parser does the work; Python's decides whatever Arrow refuses or might get wrong."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from plait.errors import DataError
from plait.formats.base import FileLayout, ScanOptions, Unit
from plait.formats.inference import EXACT, MAX_KEYS, InferredType, capped, integers, join
from plait.formats.json_decoder import JsonDecoder, parse_lines, read_with_arrow, trimmed
from plait.formats.json_structure import arrays_in
from plait.formats.options import AS_RECORDS, json_columns, option_hint
from plait.formats.records import BOM, CR, LF, Checked, Details, Mask, Records, TextFormat, encoding_fault
from plait.formats.unpack import suffix_of
from plait.io.file import MIB, File
from plait.io.store import base_name
from plait.order.hashing import Ints

SPACE = b" \t\r\n"
STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"?', re.DOTALL)
SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
INDENTED = re.compile(rb'\{[ \t]*\r?\n\s*"')
_LARGE_OBJECT = 16 * MIB
SAFE_DEPTH = 1_000  # Arrow's recursion overflows the stack at several times this


class _Unreliable(Exception):
    """Arrow's reading of a unit cannot be trusted."""


class JsonFormat(TextFormat):
    """What JSON lines and JSON arrays share."""

    option_names: tuple[str, ...] = ("json", "encoding")

    def scan_from(self, file: File, details: Details, options: ScanOptions) -> FileLayout:
        names, layout = json_columns(options.format_options), super().scan_from(file, details, options)
        assert layout.inferred
        for name in layout.inferred.children.keys() & names:
            layout.inferred.children[name] = InferredType("json")
        return layout


def object_advice(keys: Iterable[str]) -> str:
    """Each way to read a file that is one object, whose rows may be in the arrays under these keys."""
    ways = [f"If the rows are in {key!r}, pass {option_hint(field=key)}." for key in islice(keys, 5)]
    return " ".join([*ways, AS_RECORDS, 'If the object is one row, pass format="jsonl".'])


def has_lines_suffix(file: File) -> bool:
    return suffix_of(base_name(file.url)) in JsonLines.suffixes


class JsonLines(JsonFormat):
    """A file that holds one indented object is a single record, and has "whole" in its details."""

    name = "jsonl"
    suffixes = (".jsonl", ".ndjson", ".jsonlines", ".ldjson")

    def scan(self, file: File, options: ScanOptions) -> FileLayout:
        if not INDENTED.match(file.head().removeprefix(BOM).lstrip(SPACE)):
            return super().scan(file, options)
        try:
            arrays = arrays_in(file)
        except ValueError as error:
            raise DataError(
                f"{file.name} begins with a JSON object that spans several lines, but {error}. Fix it, or save the "
                "rows as an array of objects, or as one object a line."
            ) from None
        # The source judges such objects after the scan, but it trusts this suffix, and a large one parses slowly.
        is_large = any(span.end > _LARGE_OBJECT for span in arrays.values())
        if options.format != self.name and (is_large or has_lines_suffix(file)):
            raise DataError(f"{file.name} is a JSON object that spans several lines. {object_advice(arrays)}")
        return self.scan_from(file, {**self.begin(file), "whole": True}, options)

    def ends(self, data: bytes, details: Details) -> Ints:
        return np.empty(0, np.int64) if details.get("whole") else super().ends(data, details)

    def good_bytes(self, file: File, layout: FileLayout, unit: Unit) -> bytes | memoryview:
        data = super().good_bytes(file, layout, unit)
        return bytes(data).replace(b"\n", b" ") if layout.details.get("whole") else data

    def blanks(self, records: Records, details: Details) -> Mask:
        return records.made_of(SPACE)

    def check(self, records: Records, lines: Ints, seen: InferredType, details: Details, max_depth: int) -> Checked:
        # Of a crowd, Arrow would make a column of the unit's length for every key.
        if not (seen.has_crowd() or details.get("whole")):
            with suppress(_Unreliable, pa.ArrowException, UnicodeDecodeError):
                return _check_with_arrow(records, lines, max_depth), {}
        inferred, faults = InferredType("struct"), {}
        for index, line in enumerate(lines.tolist()):
            try:
                row = load(records.record(index), max_depth)
            except ValueError as error:
                faults[index] = str(error)
            else:
                inferred = _widen(inferred, row, line)
        return inferred, faults

    def parse(self, data: bytes | memoryview, details: Details, schema: pa.Schema) -> pa.Table:
        return parse_lines(data, schema)

    def decoder(self, threads: int) -> JsonDecoder:
        return JsonDecoder(threads)

    def records(self, file: File, layout: FileLayout, unit: Unit, schema: pa.Schema) -> pa.Array:
        # The bytes are read and not mapped: cutting a mapped file short would crash the process, with no error.
        data = bytes(self.good_bytes(file, layout, unit))
        data = data if data.endswith(b"\n") else data + b"\n"  # or it would run into whichever line is put after it
        if layout.inferred and layout.inferred.children.keys() - set(schema.names):  # a window would hold those too
            data = trimmed(data, schema.names)
        # BytesIO finds line breaks three times as fast as NumPy, which makes a mask as large as the text.
        lengths = np.fromiter(map(len, io.BytesIO(data)), np.int64)
        return Records(memoryview(data), lengths.cumsum(), unit.line).strings()


def _check_with_arrow(records: Records, lines: Ints, max_depth: int) -> InferredType:
    # Arrow ignores line breaks. But if every line is {...}, no object can span two, and equal counts
    # then mean one object a line.
    codes, last = records.codes, records.ends - 1
    for terminator in LF, CR:
        last = last - (codes[last] == terminator)
    for index in np.flatnonzero((codes[records.starts] != ord("{")) | (codes[last] != ord("}"))):
        record = records.record(index).strip(SPACE)
        if record[:1] + record[-1:] != b"{}":
            raise _Unreliable
    for index in np.flatnonzero(records.ends - records.starts > 16 * SAFE_DEPTH):
        if _is_deeper(records.record(index), SAFE_DEPTH):
            raise _Unreliable
    table = read_with_arrow(records.data)
    if table.num_rows != len(lines):
        raise _Unreliable
    table.validate(full=True)
    columns = zip(table.column_names, table.columns, strict=True)
    children = {name: _infer(column.chunk(0), lambda i: int(lines[i]), max_depth - 1) for name, column in columns}
    return InferredType("struct", int(lines[0]), children)


def _infer(array: pa.Array, line_of: Callable[[int], int], depth: int) -> InferredType:
    if array.null_count == len(array):
        return InferredType()
    first = 0
    if array.null_count:
        first = int(np.unpackbits(np.frombuffer(array.buffers()[0], np.uint8), bitorder="little").argmax())
    line, dtype = line_of(first), array.type
    if pa.types.is_nested(dtype):
        if depth < 1 or dtype.num_fields > MAX_KEYS:
            raise _Unreliable
        if pa.types.is_struct(dtype):
            fields = {field.name: _infer(array.field(i), line_of, depth - 1) for i, field in enumerate(dtype)}
            return InferredType("struct", line, fields)
        offsets = np.frombuffer(array.buffers()[1], np.int32, len(array) + 1)
        item = _infer(array.values, lambda i: line_of(int(offsets.searchsorted(i, "right")) - 1), depth - 1)
        return InferredType("list", line, {"item": item})
    if dtype == pa.int64():
        ints = np.frombuffer(array.buffers()[1], np.int64, len(array))  # a null's slot holds 0
        inferred = integers(int(ints.min()), int(ints.max()), line)
        if inferred.is_wide():
            inferred.line = line_of(int(((ints > EXACT) | (ints < -EXACT)).argmax()))
        return inferred
    if dtype == pa.float64():
        floats = np.frombuffer(array.buffers()[1], np.float64, len(array))
        if (np.abs(floats) >= EXACT).any():  # it may have been written as an integer
            raise _Unreliable
        return InferredType("float", line)
    return InferredType("bool" if dtype == pa.bool_() else "string", line)  # Arrow takes some strings for dates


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
        raise ValueError(_syntax_fault(error)) from None
    if not isinstance(row, dict):
        raise ValueError(f"a row must be a JSON object, not {record[:40].decode(errors='ignore')!r}")
    if SURROGATE.search(record):
        try:
            json.dumps(row, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"a string holds the lone surrogate {error.object[error.start]!a}") from None
    return row


def _syntax_fault(error: json.JSONDecodeError) -> str:
    """What is wrong with a line, going by the text on either side of where the parser stopped."""
    if error.lineno > 1:
        return f"its object is not valid JSON at line {error.lineno}, character {error.colno} ({error.msg})"
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if after.startswith('"') and before[-1:] in ("", "{", "[", ",", ":"):  # a string may start here
        return "the line ends inside a string"
    with suppress(ValueError):
        json.loads(before)
        return f"there is extra data after the value, at character {error.pos + 1}"
    if not after:
        return "the line ends inside an object"
    return f"not valid JSON at character {error.pos + 1} ({error.msg.removesuffix(' at')})"


_KINDS = {type(None): "null", bool: "bool", float: "float", str: "string", list: "list", dict: "struct"}


def _widen(inferred: InferredType, value: Any, line: int) -> InferredType:
    """`inferred`, widened to hold a parsed value."""
    if type(value) is int:
        return join(inferred, integers(value, value, line))
    kind = _KINDS[type(value)]
    if kind != inferred.kind:
        inferred = join(inferred, InferredType(kind, line, {"item": InferredType()} if kind == "list" else {}))
    if kind == inferred.kind == "struct":
        for name, child in value.items():
            inferred.children[name] = capped(_widen(inferred.children.get(name) or InferredType(), child, line))
    elif kind == inferred.kind == "list":
        types = set(map(type, value))
        if types == {int}:
            value = [min(value), max(value)]
        for item in value[:1] if types in ({str}, {float}) else value:
            inferred.children["item"] = capped(_widen(inferred.children["item"], item, line))
    return inferred
