"""Working out a table's separator and header from the head of its file."""

from __future__ import annotations

import csv
import re
from collections import Counter
from typing import NamedTuple

from plait.formats.base import HEAD_BYTES
from plait.formats.records import BOM

SEPARATORS = "\t,;|"
_NUMBER = re.compile(r"[-+]?[0-9]+([.,][0-9]+)?")
_NAME = re.compile(r"[^\W\d][\w./()%#-]*( [\w./()%#-]+){0,3}|")


class Row(NamedTuple):
    cells: list[str]
    last_line: int  # 1-based

    @property
    def is_title(self) -> bool:
        return not any(cell.strip() for cell in self.cells[1:])


class Reading(NamedTuple):
    """The head, read with one separator."""

    separator: str
    titles: list[Row]
    header: Row
    rows: list[Row]

    @property
    def fit(self) -> float:
        """The share of rows that are as wide as the header."""
        widths = [len(row.cells) == len(self.header.cells) for row in self.rows]
        return sum(widths) / len(widths) if widths else 1.0

    @property
    def has_names(self) -> bool:
        return all(_NAME.fullmatch(cell) for cell in self.header.cells)


class Dialect(NamedTuple):
    separator: str
    names: list[str]
    offset: int  # of the first record
    line: int


def looks_like_table(head: bytes) -> bool:
    """Strong evidence only, since prose has commas too."""
    readings = [_read(_lines(head), separator, 0) for separator in SEPARATORS]
    return any(
        r and r.rows and not r.titles and r.fit >= 0.9 and r.has_names and len(r.header.cells) > 1
        for r in readings
    )


def sniff(head: bytes, usual: str, insist: bool) -> Dialect:
    """Raises ValueError on an ambiguity. `insist` settles those that it can, in favour of the plain reading."""
    lines = _lines(head)
    told = re.fullmatch(rb'"?sep=([^"\w\r\n])"?\s*', lines[0].removeprefix(BOM)) if lines else None
    separators = told[1].decode("latin-1") if told else usual + SEPARATORS.replace(usual, "")
    readings = [each for separator in separators if (each := _read(lines, separator, bool(told)))]
    if not readings:
        if len(head) >= HEAD_BYTES:
            raise ValueError(f"it has no header row in its first {HEAD_BYTES:,} bytes.")
        return Dialect(usual, [], len(head), len(lines) + 1)
    wide = [each for each in readings if len(each.header.cells) > 1]
    # A title is believed only above a header that looks like one and fits the rows.
    wide = [each for each in wide if not each.titles or (each.fit >= 0.8 and each.rows and _is_header(each))]
    best = [each for each in wide if each.fit == max(other.fit for other in wide)]
    if len(best) > 1 and not insist and all(each.separator != "\t" for each in best):
        best = [each for each in best if each.has_names] or best
        if len(best) > 1:
            both = " and ".join(repr(each.separator) for each in best)
            raise ValueError(
                f"{both} both fit as its separator. Put a line such as sep={best[-1].separator} above the "
                'header, or pass format="csv" for commas.'
            )
    chosen = next((each for each in best if each.separator == "\t"), best[0] if best else readings[0])
    if not best and chosen.titles:  # one column
        rows = [*chosen.titles, chosen.header, *chosen.rows]
        chosen = Reading(chosen.separator, [], rows[0], rows[1:])
    _check_header(chosen, insist)
    names = [cell.strip() for cell in chosen.header.cells]
    return Dialect(
        chosen.separator, names, sum(map(len, lines[: chosen.header.last_line])), chosen.header.last_line + 1
    )


def _lines(head: bytes) -> list[bytes]:
    lines = re.findall(rb"[^\n]*\n|[^\n]+", head)
    return lines[:-1] if len(head) >= HEAD_BYTES and not head.endswith(b"\n") else lines


def _read(lines: list[bytes], separator: str, skip: int) -> Reading | None:
    # csv takes a bare CR for a line break, and Python 3.10's refuses NUL.
    texts = (
        re.sub(rb"\0|\r(?!\n)", b" ", line.removeprefix(BOM)).decode(errors="surrogateescape")
        for line in lines[skip:500]
    )
    reader = csv.reader(texts, delimiter=separator)
    rows = [Row(cells, reader.line_num + skip) for cells in reader if any(cell.strip() for cell in cells)]
    if not rows:
        return None
    # What stands above the header: lines with one cell, or a few of another width that an empty line sets off.
    width = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    first = next((i for i, row in enumerate(rows[:20]) if not row.is_title), 0)
    fitting = next(
        i for i, row in enumerate(rows) if (len(row.cells) == width and i >= first) or i == len(rows) - 1
    )
    if first < fitting < 10 and not lines[rows[fitting].last_line - 2].strip(b" \r\n" + separator.encode()):
        first = fitting
    return Reading(separator, rows[:first], rows[first], rows[first + 1 :])


def _is_header(reading: Reading) -> bool:
    cells = reading.header.cells
    plain = all(len(cell) <= 64 and cell == cell.lstrip() and not _NUMBER.fullmatch(cell) for cell in cells)
    return plain and len(set(cells)) == len(cells)


def _check_header(reading: Reading, insist: bool) -> None:
    names, line = [cell.strip() for cell in reading.header.cells], reading.header.last_line
    if any("\udc80" <= letter <= "\udcff" for name in names for letter in name):
        raise ValueError(f"its header on line {line} is not valid UTF-8. Save the file as UTF-8.")
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise ValueError(f"its header on line {line} has {count} columns named {name!r}. Rename them.")
    if reading.fit < 0.2 and len(reading.rows) > 2:
        width = Counter(len(row.cells) for row in reading.rows).most_common(1)[0][0]
        raise ValueError(
            f"line {line} has {len(names)} cells but the rows below have {width}, so it could be a title or the "
            "header. Remove a title, complete the header, or quote cells that hold the separator."
        )
    rows = [row.cells for row in reading.rows if len(row.cells) == len(names)]
    numbers = [all(_NUMBER.fullmatch(cells[i]) for cells in rows) for i in range(len(names))]
    if rows and any(numbers) and numbers == [bool(_NUMBER.fullmatch(name)) for name in names] and not insist:
        raise ValueError(
            f'line {line} looks like data, not like a header. Add a header, or pass format="csv" if it is one.'
        )
