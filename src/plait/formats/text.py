"""Plain text: each line, blank or not, is a row of the column `text`."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from plait.formats.inference import InferredType
from plait.formats.records import LF, Checked, Details, Records, TextFormat, positions
from plait.order.hashing import Ints


class Text(TextFormat):
    name = "text"
    suffixes = (".txt", ".text", ".md", ".log")

    def check(self, records: Records, lines: Ints, seen: InferredType, details: Details, max_depth: int) -> Checked:
        line = int(lines[0])
        return InferredType("struct", line, {"text": InferredType("string", line)}), records.encoding_faults()

    def parse(self, data: bytes | memoryview, details: Details, schema: pa.Schema) -> pa.Table:
        text = bytes(data) if data[-1] == LF else bytes(data) + b"\n"
        text = text.replace(b"\r\n", b"\n")
        breaks = positions(text, LF)
        bare = Records(memoryview(text.replace(b"\n", b"")), breaks - np.arange(len(breaks)), 1)
        return pa.Table.from_arrays([bare.strings()], ["text"])
