"""Which of a table's columns are numbers: those whose cells lose nothing by it.

Between semicolons `0,25` is a number, but `1,234` only if other numbers show the comma to be the decimal mark.
"""

from __future__ import annotations

import re

import pyarrow as pa

from plait.errors import DataError
from plait.formats.inference import CELL_TYPES, InferredType, integers
from plait.formats.records import Details

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,19}")
_NON_FINITE = ("NaN", "Infinity", "-Infinity")
# Names such as 1e5 and 12E3 have neither a point nor a signed exponent.
_SCIENTIFIC = re.compile(r"(-?[0-9](?:\.([0-9]{1,30})(?=[eE][-+]?[0-9])|(?=[eE][-+])))[eE][-+]?[0-9]{1,3}")
_WITH_COMMA = re.compile(r"-?(?=.{3,16}\Z)(0|[1-9][0-9]*),[0-9]+")  # a float holds any 15 digits
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}[.,][0-9]{3}")

FLOATS = pa.float32(), pa.float64()
Marks = dict[str, bool]  # whether a column has "." and ",", and for each whether some number shows it to be decimal


def infer(column: pa.ChunkedArray, line: int, commas: bool) -> tuple[InferredType, Marks]:
    """The type of some cells and, if `commas` may be decimal marks, the marks that its numbers have."""
    is_number = _is_number_with_either_mark if commas else _is_number
    if not all(is_number(cell) for cell in column.slice(0, 4).to_pylist() if cell):  # most text stops here
        return InferredType("string", line, cell=True), {}
    cells = set(column.to_pylist()) - {""}
    if not cells:
        return InferredType(cell=True), {}
    whole = list(map(int, filter(_INTEGER.fullmatch, cells)))
    inferred = integers(min(whole, default=0), max(whole, default=0), line, cell=True)
    if len(whole) == len(cells) and max(-inferred.low, inferred.high) <= 2:
        return inferred, {}
    if inferred.is_wide() or not all(map(is_number, cells)):
        return InferredType("string", line, cell=True), {}
    return InferredType("float", line, cell=True), _marks(cells) if commas else {}


def _marks(cells: set[str]) -> Marks:
    text = "".join(cells)
    return {
        mark: any(mark in cell and not _THOUSANDS.fullmatch(cell) for cell in cells) for mark in ".," if mark in text
    }


def _is_number(cell: str) -> bool:
    try:
        if _INTEGER.fullmatch(cell) or cell in _NON_FINITE or repr(float(cell)) == cell:
            return True
    except ValueError:
        return False
    match = _SCIENTIFIC.fullmatch(cell)
    return bool(match and f"{float(cell):.{len(match[2] or '')}e}".startswith(f"{match[1]}e"))


def _is_number_with_either_mark(cell: str) -> bool:
    return bool(_WITH_COMMA.fullmatch(cell) or _is_number(cell.replace(",", "."))) if "," in cell else _is_number(cell)


def floats(column: pa.ChunkedArray, dtype: pa.DataType) -> pa.ChunkedArray:
    """From text with decimal commas."""
    import pyarrow.compute as pc

    texts = pc.replace_substring(pc.ascii_trim_whitespace(column), ",", ".")
    return pc.if_else(pc.equal(texts, ""), None, texts).cast(dtype)


def settle_commas(file: str, details: Details, found: dict[str, InferredType], is_given: bool) -> None:
    """A column whose mark may group thousands, as in 1,234, is text unless its file shows which mark is decimal."""
    marks, types = details.pop("marks"), details["types"]
    shown = {","} if is_given else {mark for seen in marks.values() for mark in seen if seen[mark]} or {"."}
    for name, seen in marks.items():
        if not seen or (len(seen) == 1 and (shown == seen.keys() or (not is_given and all(seen.values())))):
            continue
        if CELL_TYPES.get(types.get(name)) in FLOATS:
            raise DataError(
                f"{file}: in column {name!r}, a comma or a point could mark thousands. If all its commas are decimal "
                f'marks and it has no points, add "decimal": "," to format_options. If not, read it as "string".'
            )
        found[name] = InferredType("string", found[name].line, cell=True)
    details["commas"] = [name for name in details["commas"] if "," in marks[name] or name in types]
