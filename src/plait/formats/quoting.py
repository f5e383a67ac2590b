"""A table's quoted cells, and whether its writer meant them as such.

A tab-separated file whose quotes do not pair up has them as plain characters. Between tabs or bars, a table is refused
if quotes join lines that could each be a row, or enclose some cells and stand bare in others.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import cache

import numpy as np

from plait.errors import DataError
from plait.formats.options import EITHER_QUOTES
from plait.formats.records import LF, Details, Records, positions
from plait.order.hashing import Ints


@cache
def _quoted_cell(separator: str, skip_spaces: bool) -> re.Pattern[bytes]:
    start = rb'(?<![^\n%b]) *"' if skip_spaces else rb'"(?<![^\n%b]")'
    return re.compile(start % re.escape(separator.encode()) + rb'[^"]*(?:""[^"]*)*("|\Z)')


def quoted_cells(data: bytes | memoryview, details: Details) -> list[re.Match[bytes]]:
    """Each quoted cell, to its closing quote or to the end. A quote opens one only at the start of a cell."""
    pattern = _quoted_cell(details["separator"], bool(details.get("skip_spaces")))
    return list(pattern.finditer(data)) if details["quotes"] else []


def edges_of(quoted: list[re.Match[bytes]]) -> Ints:
    return np.array([edge for cell in quoted for edge in cell.span()], np.int64)


def without_spaces(data: bytes | memoryview, details: Details) -> bytes:
    """Drops the spaces with which cells begin. Those within quotes stay."""
    quoted = rb'("[^"]*(?:""[^"]*)*")?' if details["quotes"] else b"()"
    return re.sub(rb"(?<![^\n%b]) *%b" % (re.escape(details["separator"].encode()), quoted), rb"\1", bytes(data))


class QuotingSigns:
    """What a file whose quotes pair up shows of whether they enclose cells, or are plain characters."""

    def __init__(self) -> None:
        self.escaped = self.bare = 0  # quotes within quoted cells, and within others
        self.needed = 0  # rows that would not be as wide as the table without their quotes
        self.joined = 0  # rows of several lines, each of which could be a row
        self.doubts: dict[str, int] = {}  # the first line that has each of "joined", "quoted" and "bare"

    def count(self, records: Records, lines: Ints, edges: Ints, bad: Collection[int], details: Details) -> None:
        def note(doubt: str, places: Ints) -> None:
            if len(places):
                self.doubts.setdefault(doubt, int(lines[records.ends.searchsorted(places[0], "right")]))

        quotes = positions(records.data, ord('"'))
        bare = quotes[edges.searchsorted(quotes, "right") % 2 == 0]
        self.bare += len(bare)
        self.escaped += len(quotes) - len(bare) - len(edges)
        note("bare", bare)
        note("quoted", edges)
        if len(edges):
            plain = Records(records.data, np.union1d(positions(records.data, LF) + 1, records.ends), 0)
            separators = positions(records.data, ord(details["separator"])).searchsorted(plain.ends)
            misfits = (np.diff(separators, prepend=0) != len(details["names"]) - 1) & ~plain.made_of(b" \r\n")
            owners = records.ends.searchsorted(plain.ends)
            is_needed = np.bincount(owners, misfits) > 0
            joined = records.starts[(np.bincount(owners) > 1) & ~is_needed]
            is_needed[list(bad)] = False
            self.needed += int(is_needed.sum())
            self.joined += len(joined)
            note("joined", joined)

    def check(self, file: str, header: str) -> None:
        if header.startswith('"') or self.escaped > self.bare or self.needed > self.joined:
            return
        if self.joined:
            doubt = f"line {self.doubts['joined']}: quotes join several lines into one row, though each could be a row"
        elif {"bare", "quoted"} <= self.doubts.keys():
            doubt = "line {quoted}: a cell is in quotes, but line {bare} has a plain one".format(**self.doubts)
        else:
            return
        raise DataError(f"{file}, {doubt}. {EITHER_QUOTES}")
