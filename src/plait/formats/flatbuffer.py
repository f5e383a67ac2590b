"""Just enough of FlatBuffers to read the headers of Arrow's messages."""

from __future__ import annotations

import struct
from typing import NamedTuple


class FlatTable(NamedTuple):
    """The table that starts at offset `at`. The root is `FlatTable(data, 0).follow(0)`."""

    data: bytes
    at: int

    def unpack(self, code: str, at: int) -> int:
        return int(struct.unpack_from("<" + code, self.data, at)[0])

    def field(self, number: int) -> int:
        """Where a field lies; 0 if it is left out."""
        index = self.at - self.unpack("i", self.at)
        offset = self.unpack("H", index + 4 + 2 * number) if 4 + 2 * number < self.unpack("H", index) else 0
        return offset and self.at + offset

    def number(self, number: int, code: str) -> int:
        return (at := self.field(number)) and self.unpack(code, at)

    def follow(self, at: int) -> FlatTable:
        return FlatTable(self.data, at + self.unpack("I", at))
