"""One JSON array of objects, of any size. A record is an element with the comma or bracket after it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from plait.errors import DataError
from plait.formats.inference import InferredType
from plait.formats.json_decoder import from_python, raw_fields, read_with_arrow, with_texts
from plait.formats.jsonl import SPACE, JsonFormat, JsonLines
from plait.formats.records import BOM, LF, Checked, Details, Mask, Records, positions
from plait.io.file import MIB, File
from plait.order.hashing import Ints
from plait.rows.json_values import JSON

COMMA = ord(",")
LEADING_SPACE = re.compile(rb"[ \t\r\n]*")
NOTHING = re.compile(rb"[ \t\r\n]*[,\]][ \t\r\n]*\Z")


class JsonArray(JsonFormat):
    name = "json"
    suffixes = (".json",)

    def begin(self, file: File) -> Details:
        before, bracket, _ = file.head().partition(b"[")
        if not bracket or before.removeprefix(BOM).strip(SPACE):
            raise DataError(f"{file.name} is not a JSON array.")
        return {"offset": len(before) + 1, "line": before.count(b"\n") + 1}

    def ends(self, data: bytes, details: Details) -> Ints:
        found = []
        for where, codes, depths in _structure(data):
            inside = np.minimum.accumulate(depths) >= 0
            found.append(where[(codes == COMMA) & (depths == 0) & inside] + 1)
            if not inside.all():
                break
        return np.concatenate([np.empty(0, np.int64), *found])

    def finish(self, rest: bytes, details: Details) -> None:
        for where, codes, depths in _structure(rest):
            for index in np.flatnonzero(depths < 0)[:1]:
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
        # One element a line. A tab, like a line break, is space between values and an error within a string.
        codes = np.where(records.codes == LF, np.uint8(ord("\t")), records.codes)
        codes[records.starts[-1] + len(records.record(-1).rstrip(SPACE)) - 1] = ord(" ")
        codes[records.ends - 1] = LF
        return JsonLines().check(Records(codes.data, records.ends, records.line), lines, seen, details, max_depth)

    def parse(self, data: bytes | memoryview, details: Details, schema: pa.Schema) -> pa.Table:
        elements = bytes(data).rstrip(SPACE)[:-1]
        if JSON in schema.types:
            return with_texts(raw_fields(b"[%b]" % elements), schema, lambda rest: self.parse(data, details, rest))
        document = b'{"rows":[%b]}' % elements
        try:
            table = read_with_arrow(document, pa.schema([("rows", pa.list_(pa.struct(schema)))]))
            return pa.Table.from_batches([pa.RecordBatch.from_struct_array(table.column(0).chunk(0).values)])
        except pa.ArrowException:
            return from_python(json.loads(document)["rows"], schema)


def _structure(data: bytes) -> Iterator[tuple[Ints, Ints, Ints]]:
    """The brackets and commas outside strings, a window at a time: where, which, and the depth after each."""
    codes = np.frombuffer(data.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
    quotes = depth = 0
    for start in range(0, len(codes), MIB):
        window = codes[start : start + MIB]
        folded = window | 0x20  # "[" becomes "{", and "]" becomes "}"
        where = np.flatnonzero((folded == ord("{")) | (folded == ord("}")) | (window == COMMA) | (window == ord('"')))
        is_quote = window[where] == ord('"')
        seen = quotes + np.cumsum(is_quote)
        quotes += int(is_quote.sum())
        where = where[(seen % 2 == 0) & ~is_quote]
        if len(where):
            kinds = folded[where]
            depths = depth + np.cumsum((kinds == ord("{")).astype(np.int64) - (kinds == ord("}")))
            depth = int(depths[-1])
            yield where + start, window[where].astype(np.int64), depths
