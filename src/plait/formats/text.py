"""Plain text: each line, blank or not, is a row of the column `text`."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from plait.formats.base import Ints, Rules
from plait.formats.records import LF, Checked, Details, RecordCodec, Run, positions
from plait.formats.shapes import Shape


class Text(RecordCodec):
    name = "text"
    suffixes = (".txt", ".text", ".md", ".log")

    def check(self, run: Run, lines: Ints, seen: Shape, details: Details, rules: Rules) -> Checked:
        line = int(lines[0])
        return Shape("struct", line, {"text": Shape("string", line)}), run.encoding_faults()

    def parse(self, data: bytes | memoryview, details: Details, schema: pa.Schema) -> pa.Table:
        text = bytes(data) if data[-1] == LF else bytes(data) + b"\n"
        text = text.replace(b"\r\n", b"\n")
        breaks = positions(text, LF)
        bare = Run(memoryview(text.replace(b"\n", b"")), breaks - np.arange(len(breaks)), 1)
        return pa.Table.from_arrays([bare.strings()], ["text"])
