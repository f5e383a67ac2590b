"""Working out a table's separator and header from the head of its file.

A first line such as `sep=:` names the separator. A table is refused if two separators fit, if a space follows each, or
if a title could be the header of a single column. `format="csv"` or "tsv" takes it as it stands.
"""

from __future__ import annotations

import csv
import re
from collections import Counter
from typing import NamedTuple

from plait.formats.header_row import NAME, looks_like_data
from plait.formats.options import EITHER_QUOTES, OTHER_ENCODING, option_hint
from plait.formats.records import BOM
from plait.io.file import HEAD_BYTES

SEPARATORS = "\t,;|"
_SEP_LINE = re.compile(rb'"?sep=([\t !#-/:-@^|~])"?\s*')  # Excel's way to name the separator
_NUMBER = re.compile(r"[-+]?[0-9]+([.,][0-9]+)?")
_STRAY = re.compile(rb"\0|\r(?!\r*\n|\Z)")  # csv takes a bare CR for a line break; 3.10's refuses NUL


class Dialect(NamedTuple):
    separator: str
    names: list[str]
    header: str  # as written; of one with quoted line breaks, the last line
    offset: int  # of the first record
    line: int


class Given(NamedTuple):
    """What the user has said of a table."""

    format: bool  # whether `format=` names it
    separator: str | None
    names: list[str] | None
    quoting: bool | None
    header: bool | None = None
    skip_spaces: bool | None = None


class _Row(NamedTuple):
    cells: list[str]
    last_line: int  # 1-based

    @property
    def is_title(self) -> bool:
        return not any(cell.strip() for cell in self.cells[1:])

    @property
    def has_names(self) -> bool:
        return all(NAME.fullmatch(cell) for cell in self.cells)


class _Reading(NamedTuple):
    """The head, read with one separator."""

    separator: str
    titles: list[_Row]
    header: _Row
    rows: list[_Row]

    @property
    def fit(self) -> float:
        """The share of rows that are as wide as the header."""
        fits = [len(row.cells) == len(self.header.cells) for row in self.rows]
        return sum(fits) / len(fits) if fits else 1.0

    @property
    def may_be_one_column(self) -> bool:
        """Whether the title could as well be a column's name."""
        return bool(self.titles and len(cells := self.titles[0].cells) == 1 and re.fullmatch("[a-z_]+", cells[0]))

    @property
    def may_hide_rows(self) -> bool:
        """Whether a stray quote may have drawn rows into a title or the header."""
        cells = (cell for row in (*self.titles, self.header) for cell in row.cells)
        is_joined = any("\n" in cell and self.separator in cell for cell in cells)
        return is_joined and (self.separator not in ",;" or not self.rows)

    def has_doubtful_title(self, usual: str) -> bool:
        """Whether the file is as good a table of one column under the usual separator, with the title as its header."""
        if self.separator == usual or len(self.titles) != 1 or len(self.titles[0].cells) > 1:
            return False
        rows = [*self.titles, self.header, *self.rows]
        columns = zip(*(row.cells for row in self.rows), strict=False)
        return (
            self.header.last_line == self.titles[0].last_line + 1
            and not any(usual in cell for row in rows for cell in row.cells)
            and not any(any(cells) and all(map(_NUMBER.fullmatch, filter(None, cells))) for cells in columns)
        )

    @property
    def is_table(self) -> bool:
        """Several columns. A title is believed only above a header that looks like one and fits the rows."""
        cells = self.header.cells
        if len(cells) < 2 or not self.titles:
            return len(cells) > 1
        named = all(len(cell) <= 64 and cell == cell.lstrip() and not _NUMBER.fullmatch(cell) for cell in cells)
        return named and bool(self.rows) and self.fit >= 0.8


def looks_like_table(head: bytes) -> bool:
    """It asks for strong evidence, since prose has commas too."""
    readings = (_read(_lines(head), separator, 0, Given(False, None, None, True)) for separator in SEPARATORS)
    tables = (each for each in readings if each and each.is_table and each.rows and not each.titles)
    return any(each.fit >= 0.9 and each.header.has_names for each in tables)


def sniff(head: bytes, usual: str, given: Given) -> Dialect:
    """Raises ValueError on an ambiguity. With `format=` it takes the plainest reading where there is one."""
    lines = _lines(head)
    declared = _SEP_LINE.fullmatch(lines[0].removeprefix(BOM)) if lines else None
    separators = given.separator or (declared[1].decode() if declared else usual + SEPARATORS.replace(usual, ""))
    if given.names:
        return _without_header(head, separators, bool(declared), given.names, given)
    readings = [each for separator in separators if (each := _read(lines, separator, bool(declared), given))]
    if not readings:
        if len(head) >= HEAD_BYTES:
            raise ValueError(f"it has no header row in its first {HEAD_BYTES:,} bytes.")
        return Dialect(usual, [], "", len(head), len(lines) + 1)
    chosen = _choose(readings, given)
    if given.quoting is None and chosen.may_hide_rows:
        raise ValueError(f"quotes join its lines up to line {chosen.header.last_line} into one. {EITHER_QUOTES}")
    if given.header is False:
        return _without_header(head, chosen.separator, bool(declared), _numbered(chosen), given)
    line = chosen.header.last_line
    if _STRAY.search(lines[line - 1]):
        raise ValueError(f"its header on line {line} holds a NUL or a carriage return. Remove it.")
    _check_header(chosen)
    if chosen.may_be_one_column and not (given.format or given.separator):
        raise ValueError(f"line {chosen.titles[0].last_line} {_title_or_header(chosen, usual)}")
    if chosen.has_doubtful_title(separators[0]):
        raise ValueError(f"line {line - 1} {_title_or_header(chosen, usual)}")
    if len(separators) > 1 == len(chosen.header.cells) and (titled := [r for r in readings if _word_title(r, usual)]):
        raise ValueError(f"line {line} {_title_or_header(titled[0], usual)}")
    if not given.header and looks_like_data(chosen.header.cells, [row.cells for row in chosen.rows]):
        is_one = f"If it is the header, pass {option_hint(header=True)}."
        raise ValueError(f"line {line} looks like data, not like a header. {_naming(chosen)} {is_one}")
    if not given.format and (doubt := _doubt(chosen, given)):
        raise ValueError(doubt)
    names = [cell.strip() for cell in chosen.header.cells]
    header = lines[line - 1].removeprefix(BOM).rstrip(b"\r\n").decode()
    return Dialect(chosen.separator, names, header, sum(map(len, lines[:line])), line + 1)


def _without_header(head: bytes, separators: str, skip: int, names: list[str], given: Given) -> Dialect:
    """Every line is a row, and the separator is the usual one unless another gives nearly all a cell for each name."""
    lines = _lines(head)
    separators = separators if len(names) > 1 else separators[0]
    readings = [_Reading(each, [], _Row(names, 0), _rows(lines, each, skip, given)) for each in separators]
    best = max(readings, key=lambda each: each.fit)
    separator = best.separator if best.fit >= 0.8 else separators[0]
    offset = len(lines[0]) if skip else len(head) - len(head.removeprefix(BOM))
    return Dialect(separator, names, separator.join(names), offset, 1 + skip)


def _lines(head: bytes) -> list[bytes]:
    lines = re.findall(rb"[^\n]*\n|[^\n]+", head)
    return lines[:-1] if len(head) >= HEAD_BYTES and not head.endswith(b"\n") else lines


def _rows(lines: list[bytes], separator: str, skip: int, given: Given) -> list[_Row]:
    texts = (_STRAY.sub(b" ", line.removeprefix(BOM)).decode(errors="surrogateescape") for line in lines[skip:500])
    reader = csv.reader(
        texts,
        delimiter=separator,
        quoting=csv.QUOTE_NONE if given.quoting is False else csv.QUOTE_MINIMAL,
        skipinitialspace=bool(given.skip_spaces),
    )
    return [_Row(cells, reader.line_num + skip) for cells in reader if any(cell.strip() for cell in cells)]


def _read(lines: list[bytes], separator: str, skip: int, given: Given) -> _Reading | None:
    if not (rows := _rows(lines, separator, skip, given)):
        return None
    # Above the header may stand lines of one cell, and a few of any other width if an empty line follows.
    first = next((index for index, row in enumerate(rows[:20]) if not row.is_title), 0)
    widths = [len(row.cells) for row in rows[first:]]
    fitting = first + widths.index(Counter(widths).most_common(1)[0][0])
    if first < fitting < 10 and not lines[rows[fitting].last_line - 2].strip(b" \r\n" + separator.encode()):
        first = fitting
    return _Reading(separator, rows[:first], rows[first], rows[first + 1 :])


def _choose(readings: list[_Reading], given: Given) -> _Reading:
    """The first reading has the separator that the suffix suggests."""

    def is_one_column(reading: _Reading) -> bool:
        is_word = _word_title(reading, readings[0].separator)
        return given.format and not given.separator and (reading.may_be_one_column or is_word)

    tables = [each for each in readings if each.is_table and not is_one_column(each)]
    if not tables:  # one column
        rows = [*readings[0].titles, readings[0].header, *readings[0].rows]
        return _Reading(readings[0].separator, [], rows[0], rows[1:])
    tables = [each for each in tables if each.fit >= 0.5 and not each.titles] or tables
    fit = max(each.fit for each in tables)
    best = [each for each in tables if each.fit == fit]
    best = [each for each in best if each.separator == "\t"] or best
    best = [each for each in best if each.header.has_names] or best
    if len(best) > 1 and not given.format:
        both = " and ".join(repr(each.separator) for each in best)
        ways = " or ".join(option_hint(separator=each.separator) for each in best)
        raise ValueError(f"{both} both fit as its separator. Pass {ways}.")
    return best[0]


def _word_title(reading: _Reading, usual: str) -> bool:
    """Whether it is a table under a title of one word, which is as likely the header of a single column."""
    is_doubtful = reading.is_table and reading.has_doubtful_title(usual) and not reading.may_be_one_column
    return is_doubtful and bool(re.fullmatch(r"\w+", reading.titles[0].cells[0]))


def _check_header(reading: _Reading) -> None:
    names, line = [cell.strip() for cell in reading.header.cells], reading.header.last_line
    if any("\udc80" <= letter <= "\udcff" for name in names for letter in name):
        raise ValueError(f"its header on line {line} is not valid UTF-8. {OTHER_ENCODING}")
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        columns = f"{names.count(repeated[0])} columns named {repeated[0]!r}"
        raise ValueError(f"its header on line {line} has {columns}. Rename them. {_naming(reading)}")


def _doubt(reading: _Reading, given: Given) -> str | None:
    """Why this may not be the table that its writer meant, and what settles it each way."""
    cells, line = reading.header.cells, reading.header.last_line
    insist = 'pass format="tsv"' if reading.separator == "\t" else 'pass format="csv"'
    if given.skip_spaces is None and len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:]):
        return (
            f"a space follows each separator on line {line}, and may or may not belong to the values. To drop such "
            f"spaces, pass {option_hint(skip_spaces=True)}. To keep them, pass {option_hint(skip_spaces=False)}."
        )
    if reading.fit < 0.2 and len(reading.rows) > 1:
        one_column = f" If the file has one column, pass {option_hint(separator=_other(reading.separator))}."
        return (
            f"line {line} is not as wide as the rows below, so it could be a title or the header. Remove a title, "
            f"complete the header, or quote cells that hold the separator.{one_column if len(cells) == 1 else ''}"
        )
    rows = [row for row in reading.rows if len(row.cells) == len(cells)]
    if rows and "" in cells[1:-1] and all(rows[0].cells) and rows[0].has_names:
        return (
            f"lines {line} and {rows[0].last_line} both look like headers. "
            f"Keep one, or {insist} to read the second as a row."
        )
    return None


def _numbered(reading: _Reading) -> list[str]:
    return [f"column_{number + 1}" for number in range(len(reading.header.cells))]


def _naming(reading: _Reading) -> str:
    if len(names := _numbered(reading)) > 8:
        return f"If the file has no header, pass {option_hint(header=False)}."
    return f"If the file has no header, name its columns, as in {option_hint(names=names)}."


def _title_or_header(reading: _Reading, usual: str) -> str:
    return (
        f"could be a title or the header of one column. "
        f"If it is a title, pass {option_hint(separator=reading.separator)}. "
        f"If it is the header, pass {option_hint(separator=_other(reading.separator, usual))}."
    )


def _other(separator: str, usual: str = ",") -> str:
    """A separator under which cells that hold this one stay whole."""
    return next(each for each in (usual, *SEPARATORS) if each != separator)
