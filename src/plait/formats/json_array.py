"""One JSON array of objects or strings, of any size. A record is an element with the comma or bracket after it."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow as pa

from plait.errors import ConfigError, DataError, suggest
from plait.formats.base import FileLayout, ScanOptions
from plait.formats.inference import InferredType
from plait.formats.json_decoder import from_python, raw_fields, read_with_arrow, with_texts
from plait.formats.json_structure import COMMA, arrays_in, structure
from plait.formats.jsonl import SPACE, JsonFormat, JsonLines
from plait.formats.options import field_option
from plait.formats.records import BOM, LF, Checked, Details, Mask, Records, positions
from plait.io.file import KIB, File
from plait.order.hashing import Ints
from plait.rows.json_values import JSON

LEADING_SPACE = re.compile(rb"[ \t\r\n]*")
NOTHING = re.compile(rb"[ \t\r\n]*[,\]][ \t\r\n]*\Z")


class _HasObjects(Exception):
    """An array that begins with a string holds objects too, and those are its rows."""


class JsonArray(JsonFormat):
    name = "json"
    suffixes = (".json",)
    option_names = ("field", *JsonFormat.option_names)

    def scan(self, file: File, options: ScanOptions) -> FileLayout:
        key = field_option(options.format_options)
        details = self.begin(file) if key is None else _field(file, key)
        start = file.head()[details["offset"] :] if key is None else file.read(details["offset"], 4 * KIB)
        if re.match(rb'(\s*null\s*,)*\s*"', start):
            with suppress(_HasObjects):
                return self.scan_from(file, {**details, "strings": True}, options)
        return self.scan_from(file, details, options)

    def begin(self, file: File) -> Details:
        before, bracket, _ = file.head().partition(b"[")
        if not bracket or before.removeprefix(BOM).strip(SPACE):
            raise DataError(f"{file.name} is not a JSON array.")
        return {"offset": len(before) + 1, "line": before.count(b"\n") + 1}

    def ends(self, data: bytes, details: Details) -> Ints:
        found = []
        for where, codes, depths in structure(data):
            inside = np.minimum.accumulate(depths) >= 0
            found.append(where[(codes == COMMA) & (depths == 0) & inside] + 1)
            if not inside.all():
                break
        return np.concatenate([np.empty(0, np.int64), *found])

    def finish(self, rest: bytes, details: Details) -> None:
        for where, codes, depths in structure(rest):
            if (depths < 0).any():
                index = (depths < 0).argmax()
                if codes[index] != ord("]"):
                    raise ValueError("the brackets of this element do not match. Fix it.")
                if rest[where[index] + 1 :].strip(SPACE):
                    raise ValueError("there is extra data after the array. Save one array, or one object a line.")
                return
        raise ValueError("the array is never closed, so the file is cut short or this element is broken.")

    def record_lines(self, records: Records) -> tuple[Ints, int]:
        breaks = positions(records.data, LF)
        starts = [match.end() for at in records.starts.tolist() if (match := LEADING_SPACE.match(records.data, at))]
        return records.line + breaks.searchsorted(starts), records.line + len(breaks)

    def lines_before(self, data: bytes, record: int) -> int:
        space = LEADING_SPACE.match(data, record)
        return data.count(b"\n", 0, space.end() if space else record)

    def blanks(self, records: Records, details: Details) -> Mask:
        spans = zip(records.starts.tolist(), records.ends.tolist(), strict=True)
        return np.array([bool(NOTHING.match(records.data, start, end)) for start, end in spans], bool)

    def check(self, records: Records, lines: Ints, seen: InferredType, details: Details, max_depth: int) -> Checked:
        if details.get("strings"):
            objects, others = _as_objects(records)
            inferred, faults = JsonLines().check(objects, lines, seen, details, max_depth)
            return inferred, faults | others
        # One element a line. A tab, like a line break, is space between values and an error within a string.
        codes = np.where(records.codes == LF, np.uint8(ord("\t")), records.codes)
        codes[records.starts[-1] + len(records.record(-1).rstrip(SPACE)) - 1] = ord(" ")
        codes[records.ends - 1] = LF
        return JsonLines().check(Records(codes.data, records.ends, records.line), lines, seen, details, max_depth)

    def parse(self, data: bytes | memoryview, details: Details, schema: pa.Schema) -> pa.Table:
        elements = bytes(data).rstrip(SPACE)[:-1]
        if details.get("strings"):
            rows = [{"text": text} for text in json.loads(b"[%b]" % elements)]
            return self.parse(json.dumps(rows).encode()[1:], {}, schema)
        if JSON in schema.types:
            raw = raw_fields(b"[%b]" % elements)
            return with_texts(
                lambda name: (row.get(name, b"null") for row in raw), schema, partial(self.parse, data, details)
            )
        document = b'{"rows":[%b]}' % elements
        try:
            table = read_with_arrow(document, pa.schema([("rows", pa.list_(pa.struct(schema)))]))
            return pa.Table.from_batches([pa.RecordBatch.from_struct_array(table.column(0).chunk(0).values)])
        except pa.ArrowException:
            return from_python(json.loads(document)["rows"], schema)


def _field(file: File, key: str) -> Details:
    try:
        arrays = arrays_in(file)
    except ValueError as error:
        raise DataError(f'{file.name} has no field {key!r}: {error}. Fix it, or leave "field" out.') from None
    if key not in arrays:
        raise ConfigError(f"{file.name} has no array under the key {key!r}. {suggest(key, arrays)}")
    return arrays[key]._asdict()


def _as_objects(records: Records) -> tuple[Records, dict[int, str]]:
    """Each string as a line of JSONL, and the fault of each element that is no string."""
    lines, faults = [], {}
    for index in range(len(records.ends)):
        element = records.record(index).strip(SPACE)[:-1].rstrip(SPACE)
        if element.startswith(b"{"):
            raise _HasObjects
        if not element.startswith(b'"') and element != b"null":
            faults[index] = f"an array of strings cannot hold {element[:40].decode(errors='ignore')!r}"
        lines.append(b'{"text":%b}\n' % (b"null" if index in faults else element.replace(b"\n", b"\t")))
    return Records(memoryview(b"".join(lines)), np.cumsum(list(map(len, lines))), records.line), faults
