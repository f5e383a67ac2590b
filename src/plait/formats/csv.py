"""CSV and TSV. Unless it is given a type, a column is a number only if writing the number gives back the cell."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable
from contextlib import suppress
from functools import cache

import numpy as np
import pyarrow as pa

from plait.errors import DataError
from plait.formats.base import FileLayout, ScanOptions
from plait.formats.dialect import Given, sniff
from plait.formats.inference import CELL_TYPES, InferredType, integers
from plait.formats.options import (
    PLAIN_QUOTES,
    names_option,
    option_hint,
    quoting_option,
    separator_option,
    types_option,
)
from plait.formats.records import BOM, LF, Checked, Details, Mask, Records, TextFormat, positions
from plait.io.file import File
from plait.order.hashing import Ints

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,19}")
_NON_FINITE = ("NaN", "Infinity", "-Infinity")


class _Unquoted(Exception):
    """A tab-separated file uses quotes as plain characters."""


@cache
def _quoted(separator: str) -> re.Pattern[bytes]:
    """A quoted cell, to its closing quote or to the end. A quote opens one only at the start of a cell."""
    return re.compile(rb'"(?<![^\n%b]")[^"]*(?:""[^"]*)*("|\Z)' % re.escape(separator.encode()))


class Csv(TextFormat):
    option_names = ("names", "separator", "quoting", "types", "encoding")

    def __init__(self, name: str, separator: str, suffixes: tuple[str, ...]) -> None:
        self.name, self.separator, self.suffixes = name, separator, suffixes

    def scan(self, file: File, options: ScanOptions) -> FileLayout:
        chosen = options.format_options
        quoting, types = quoting_option(chosen), types_option(chosen)
        said = Given(options.format is not None, separator_option(chosen), names_option(chosen), quoting is not False)
        try:
            dialect = sniff(file.head(), self.separator, said)
        except ValueError as error:
            raise DataError(f"{file.name}: {error}") from None
        names = [name or f"column_{number}" for number, name in enumerate(dialect.names, 1)]
        details = {**dialect._asdict(), "names": names, "quotes": said.quotes, "types": types}
        # Tables with tabs or bars often have quotes as plain characters. Those with commas or semicolons seldom do.
        details |= {"has_header": not said.names, "quotes_in_doubt": quoting is None and dialect.separator not in ",;"}
        try:
            layout = self.scan_from(file, details, options)
        except _Unquoted:
            layout = self.scan_from(file, {**details, "quotes": False, "warning": dialect.warning}, options)
        layout.warning = layout.details.pop("warning")
        found = layout.inferred.children if layout.inferred else {}
        # A file with no rows still has its columns; a separator at the end of each line makes none.
        children = {name: found.get(name, InferredType(cell=True)) for name in names}
        children |= {name: InferredType(types[name], dialect.line, cell=True) for name in names if name in types}
        kept = {name: child for name, child in children.items() if name in dialect.names or child.kind != "null"}
        layout.inferred = InferredType("struct", dialect.line, kept)
        return layout

    def ends(self, data: bytes, details: Details) -> Ints:
        breaks = positions(data, LF)
        if details["quotes"]:
            edges = [edge for cell in _quoted(details["separator"]).finditer(data) for edge in cell.span()]
            breaks = breaks[np.searchsorted(edges, breaks, "right") % 2 == 0]
        return breaks + 1

    def finish(self, rest: bytes, details: Details) -> None:
        if details["quotes"] and any(not cell[1] for cell in _quoted(details["separator"]).finditer(rest)):
            if details["separator"] == "\t" and details["quotes_in_doubt"]:
                raise _Unquoted
            if b"\n" in rest.rstrip():  # skipping it would lose an unknown number of rows
                raise ValueError(f"a quote opens here and never closes. {PLAIN_QUOTES} If not, fix it.")

    def record_lines(self, records: Records) -> tuple[Ints, int]:
        breaks = positions(records.data, LF)
        return records.line + breaks.searchsorted(records.starts), records.line + len(breaks)

    def blanks(self, records: Records, details: Details) -> Mask:
        return records.made_of(b" \t\r\n" + details["separator"].encode())

    def check(self, records: Records, lines: Ints, seen: InferredType, details: Details, max_depth: int) -> Checked:
        faults = _faults(records, details) | records.encoding_faults()
        if details["quotes"] and details["quotes_in_doubt"] and not details["warning"]:
            details["warning"] = _warning_of_joined_lines(records, lines, details)
        if details["types"]:
            faults |= self._type_faults(records, details, faults)
        good = np.ones(len(lines), bool)
        good[list(faults)] = False
        if not good.any():
            return InferredType("struct"), faults
        texts = pa.schema([(name, pa.string()) for name in details["names"]])
        table = self.parse(records.only(good).data if faults else records.data, details, texts)
        line = int(lines[good][0])
        return InferredType("struct", line, {name: _infer(table[name], line) for name in texts.names}), faults

    def _type_faults(self, records: Records, details: Details, known: Container[int]) -> dict[int, str]:
        """The records, other than those `known` to be bad, with a cell that cannot have its column's given type."""
        types = {name: dtype for name, dtype in details["types"].items() if name in details["names"]}

        def fits(data: bytes | memoryview, names: Iterable[str]) -> bool:
            with suppress(pa.ArrowInvalid):
                self.parse(data, details, pa.schema({name: CELL_TYPES[types[name]] for name in names}))
                return True
            return False

        faults = {}
        for index in () if fits(records.data, types) else range(len(records.ends)):
            if index not in known and not fits(record := records.record(index), types):
                name = next(name for name in types if not fits(record, [name]))
                cell = self.parse(record, details, pa.schema({name: pa.string()}))[name][0].as_py()
                faults[index] = f"the cell {cell!r:.40} in column {name!r} is not of type {types[name]}"
        return faults

    def parse(self, data: bytes | memoryview, details: Details, schema: pa.Schema) -> pa.Table:
        from pyarrow import csv

        names = details["names"]
        flat = (f for f in schema if not (pa.types.is_nested(f.type) or isinstance(f.type, pa.JsonType)))
        types = {f.name: f.type for f in flat if f.name in names}
        data = b"\n" + data if data[: len(BOM)] == BOM else data  # or Arrow would drop it from the cell
        quote = '"' if details["quotes"] else False
        return csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            csv.ParseOptions(delimiter=details["separator"], quote_char=quote, newlines_in_values=True),
            csv.ConvertOptions(column_types=types, include_columns=list(types), null_values=[""]),
        )


def _faults(records: Records, details: Details) -> dict[int, str]:
    """Arrow forgives broken quotes, and does not say which of several rows have the wrong width."""
    separator, width, faults = details["separator"], len(details["names"]), {}
    cells = list(_quoted(separator).finditer(records.data)) if details["quotes"] else []
    edges = np.array([edge for cell in cells for edge in cell.span()], np.int64)

    def outside(byte: int) -> tuple[Ints, Ints]:
        where = positions(records.data, byte)
        where = where[edges.searchsorted(where, "right") % 2 == 0]
        return where, records.ends.searchsorted(where, "right")

    counts = np.bincount(outside(ord(separator))[1], minlength=len(records.ends)) + 1
    for index in np.flatnonzero(counts != width).tolist():
        spans = ", with a quoted cell that spans lines" if b"\n" in records.record(index).rstrip() else ""
        faults[index] = f"the table has {width} columns but this row has {counts[index]}{spans}"
    header, lengths = details["header"].encode(), records.ends - records.starts
    for index in np.flatnonzero((lengths >= len(header)) & (lengths <= len(header) + 5) & (width > 1)).tolist():
        if records.record(index).removeprefix(BOM).rstrip(b"\r\n") == header:
            what = "header, as if several files had been joined" if details["has_header"] else "names that were given"
            faults[index] = f"the row repeats the {what}"
    after = np.append(records.codes, np.uint8(LF))
    where, owners = outside(ord("\r"))
    for index in owners[~np.isin(after[where + 1], list(b"\r\n"))].tolist():
        faults[index] = "a cell holds a carriage return but is not quoted"
    closes = edges[1::2]
    broken = closes[~np.isin(after[closes], list(b"\r\n" + separator.encode()))]
    if len(broken) and separator == "\t" and details["quotes_in_doubt"]:
        raise _Unquoted
    for index in records.ends.searchsorted(broken, "right").tolist():
        faults[index] = 'a quoted cell goes on after its closing quote (write a quote inside one as "")'
    if cells and not cells[-1][1]:
        faults[len(records.ends) - 1] = "the line ends inside a quoted cell"
    return faults


def _warning_of_joined_lines(records: Records, lines: Ints, details: Details) -> str:
    """Two stray quotes make one cell of all the rows between them."""
    if b'"' not in bytes(records.data):
        return ""
    breaks = np.bincount(records.ends.searchsorted(positions(records.data, LF), "right"), minlength=len(lines))
    for index in np.flatnonzero(breaks + (records.codes[records.ends - 1] != LF) > 1).tolist():
        parts = [part for part in records.record(index).split(b"\n") if part.strip()]
        if all(part.count(details["separator"].encode()) == len(details["names"]) - 1 for part in parts):
            return (
                f"has quotes that join {len(parts):,} lines into one row at line {lines[index]}, though each is as "
                f"wide as a row. {PLAIN_QUOTES} If not, pass {option_hint(quoting=True)}."
            )
    return ""


def _infer(column: pa.ChunkedArray, line: int) -> InferredType:
    if not all(_is_number(cell) for cell in column.slice(0, 4).to_pylist() if cell):  # most text stops here
        return InferredType("string", line, cell=True)
    cells = set(column.to_pylist()) - {""}
    if not cells:
        return InferredType(cell=True)
    whole = list(map(int, filter(_INTEGER.fullmatch, cells)))
    inferred = integers(min(whole, default=0), max(whole, default=0), line, cell=True)
    if len(whole) == len(cells) and max(-inferred.low, inferred.high) <= 2:
        return inferred
    is_float = not inferred.is_wide() and all(map(_is_number, cells))
    return InferredType("float" if is_float else "string", line, cell=True)


def _is_number(cell: str) -> bool:
    try:
        return bool(_INTEGER.fullmatch(cell)) or cell in _NON_FINITE or repr(float(cell)) == cell
    except ValueError:
        return False
