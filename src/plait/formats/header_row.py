"""Whether a table's first line may be one of its rows. Taking that for the header would lose it.

It may if it is like the rows below it in its numbers, dates, ids or labels. Years in order are a header.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

NAME = re.compile(r"[^\W\d][\w./()%#-]*( [\w./()%#-]+){0,3}|")
_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?")
_YEAR = re.compile(r"(1[89]|2[01])[0-9]{2}")
_DIGITS = re.compile(r"[0-9]+")
_MISSING = ("", "na", "n/a", "nan", "null", "none", "-", "?")


def looks_like_data(first: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    """It does if one of its cells is like those below it, and none is unlike them as only a name would be."""
    names = [cell.strip() for cell in first]
    rows = [[cell.strip() for cell in row] for row in rows if len(row) == len(first)]
    rows = [row for row in rows if row != names]  # those are headers of files that were joined
    if not rows:
        return any(_NUMBER.fullmatch(name) and not _YEAR.fullmatch(name) for name in names)
    columns = [[cell for cell in column if cell.lower() not in _MISSING] for column in zip(*rows, strict=True)]
    numeric = [index for index, column in enumerate(columns) if column and all(map(_NUMBER.fullmatch, column))]
    for index in numeric:
        is_missing = index and names[index].lower() in _MISSING  # pandas gives its first column no name
        if not (is_missing or _NUMBER.fullmatch(names[index])):
            return False
    if any(_NUMBER.fullmatch(names[index]) for index, column in enumerate(columns) if column and index not in numeric):
        return False
    if numbers := [index for index in numeric if _NUMBER.fullmatch(names[index])]:
        return not _are_years([names[index] for index in numbers], [[row[index] for index in numbers] for row in rows])
    pairs = list(zip(names, columns, strict=True))
    if all(_are_sentences(*pair) for pair in pairs) or any(_differs_in_digits(*pair) for pair in pairs):
        return True
    # What is left is a label that comes again below. A column such as "spam" may be named after one of its labels.
    if not all(map(NAME.fullmatch, names)):
        return any(name in column for name, column in pairs)
    is_prose = any(" " in name and any(" " in cell for cell in column) for name, column in pairs)
    is_label = any(column.count(name) >= max(1 if is_prose else 2, len(column) / 10) for name, column in pairs)
    return is_label and not any(_is_word_above_prose(*pair) for pair in pairs)


def _are_years(names: list[str], rows: list[list[str]]) -> bool:
    """Whether these numbers name their columns: they are years in order, above other numbers."""
    if not all(map(_YEAR.fullmatch, names)) or any(all(map(_YEAR.fullmatch, row)) for row in rows):
        return False
    if len(names) == 1:
        return not any(row[0].isdigit() for row in rows)
    return sorted(set(names)) in (names, names[::-1])


def _is_word_above_prose(name: str, column: list[str]) -> bool:
    return bool(column) and " " not in name and all(" " in cell for cell in column)


def _are_sentences(name: str, column: list[str]) -> bool:
    ends = [cell.endswith((".", "!", "?", "。")) for cell in (name, *column)]
    return ends[0] and 2 * sum(ends[1:]) > len(column)


def _differs_in_digits(name: str, column: list[str]) -> bool:
    """Whether only digits tell it from each cell of the column, as with dates and ids."""
    shape = _DIGITS.sub("0", name)
    return "0" in shape and bool(column) and all(_DIGITS.sub("0", cell) == shape for cell in column)
