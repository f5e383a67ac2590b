"""CSV and TSV."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Container, Iterable
from contextlib import suppress

import numpy as np
import pyarrow as pa

from plait.errors import ConfigError, DataError
from plait.formats import cells
from plait.formats.base import FileLayout, ScanOptions
from plait.formats.dialect import Given, sniff
from plait.formats.inference import CELL_TYPES, InferredType
from plait.formats.options import (
    PLAIN_QUOTES,
    decimal_option,
    flag_option,
    names_option,
    separator_option,
    types_option,
)
from plait.formats.quoting import QuotingSigns, edges_of, quoted_cells, without_spaces
from plait.formats.records import BOM, LF, Checked, Details, Mask, Records, TextFormat, positions
from plait.io.file import File
from plait.order.hashing import Ints


class _Unquoted(Exception):
    """A tab-separated file uses quotes as plain characters."""


class Csv(TextFormat):
    option_names = ("names", "header", "separator", "quoting", "skip_spaces", "decimal", "types", "encoding")

    def __init__(self, name: str, separator: str, suffixes: tuple[str, ...]) -> None:
        self.name, self.separator, self.suffixes = name, separator, suffixes

    def scan(self, file: File, options: ScanOptions) -> FileLayout:
        chosen = options.format_options
        quoting, header, skip_spaces = (flag_option(chosen, name) for name in ("quoting", "header", "skip_spaces"))
        types, decimal = types_option(chosen), decimal_option(chosen)
        is_named, quotes = options.format is not None, quoting is not False
        said = Given(is_named, separator_option(chosen), names_option(chosen), quoting, header, skip_spaces)
        if said.names and header:
            raise ConfigError('format_options["names"] is for a file without a header. Leave "names" or "header" out.')
        try:
            dialect = sniff(file.head(), self.separator, said)
        except ValueError as error:
            raise DataError(f"{file.name}: {error}") from None
        names = [name or f"column_{number}" for number, name in enumerate(dialect.names, 1)]
        details = {**dialect._asdict(), "names": names, "quotes": quotes, "types": types, "skip_spaces": skip_spaces}
        # Tables with tabs or bars often have quotes as plain characters. Those with commas or semicolons seldom do.
        details["quotes_in_doubt"] = quoting is None and dialect.separator not in ",;"
        details["has_header"] = not said.names and header is not False
        # The columns that may have decimal commas. The scan leaves those that do.
        details["commas"] = names if decimal == "," or (decimal is None and dialect.separator == ";") else []
        try:
            layout = self.scan_from(file, {**details, "signs": QuotingSigns(), "marks": defaultdict(dict)}, options)
        except _Unquoted:
            details |= {"quotes": False, "signs": QuotingSigns(), "marks": defaultdict(dict)}
            layout = self.scan_from(file, details, options)
        layout.details.pop("signs").check(file.name, dialect.header)
        found = layout.inferred.children if layout.inferred else {}
        cells.settle_commas(file.name, layout.details, found, is_given=decimal is not None)
        # A file with no rows still has its columns; a separator at the end of each line makes none.
        children = {name: found.get(name, InferredType(cell=True)) for name in names}
        children |= {name: InferredType(types[name], dialect.line, cell=True) for name in names if name in types}
        kept = {name: child for name, child in children.items() if name in dialect.names or child.kind != "null"}
        layout.inferred = InferredType("struct", dialect.line, kept)
        return layout

    def ends(self, data: bytes, details: Details) -> Ints:
        breaks = positions(data, LF)
        outside: Ints = breaks[edges_of(quoted_cells(data, details)).searchsorted(breaks, "right") % 2 == 0]
        return outside + 1

    def finish(self, rest: bytes, details: Details) -> None:
        if any(not cell[1] for cell in quoted_cells(rest, details)):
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
        quoted = quoted_cells(records.data, details)
        faults = _faults(records, quoted, details) | records.encoding_faults()
        if details["quotes"] and details["quotes_in_doubt"]:
            details["signs"].count(records, lines, edges_of(quoted), faults, details)
        if details["types"]:
            faults |= self._type_faults(records, details, faults)
        good = np.ones(len(lines), bool)
        good[list(faults)] = False
        if not good.any():
            return InferredType("struct"), faults
        texts = pa.schema([(name, pa.string()) for name in details["names"]])
        table = self.parse(records.only(good).data if faults else records.data, details, texts)
        found = InferredType("struct", int(lines[good][0]))
        for name in texts.names:
            found.children[name], marks = cells.infer(table[name], found.line, bool(details["commas"]))
            for mark, is_decimal in marks.items():
                details["marks"][name][mark] = is_decimal or details["marks"][name].get(mark, False)
        return found, faults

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
        with_commas = {name: types[name] for name in details.get("commas", ()) if types.get(name) in cells.FLOATS}
        types |= dict.fromkeys(with_commas, pa.string())
        if details.get("skip_spaces"):
            data = without_spaces(data, details)
        data = b"\n" + data if data[: len(BOM)] == BOM else data  # or Arrow would drop it from the cell
        quote = '"' if details["quotes"] else False
        table = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            csv.ParseOptions(delimiter=details["separator"], quote_char=quote, newlines_in_values=True),
            csv.ConvertOptions(column_types=types, include_columns=list(types), null_values=[""]),
        )
        for name, dtype in with_commas.items():
            table = table.set_column(table.schema.get_field_index(name), name, cells.floats(table[name], dtype))
        return table


def _faults(records: Records, quoted: list[re.Match[bytes]], details: Details) -> dict[int, str]:
    """Arrow forgives broken quotes, and does not say which of several rows have the wrong width."""
    separator, width, faults = details["separator"], len(details["names"]), {}
    edges = edges_of(quoted)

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
    if quoted and not quoted[-1][1]:
        faults[len(records.ends) - 1] = "the line ends inside a quoted cell"
    return faults
