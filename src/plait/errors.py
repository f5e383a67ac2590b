"""plait's errors, and the argument checks that every layer shares."""

from __future__ import annotations

import difflib
import importlib
import math
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from typing import Any


class PlaitError(Exception):
    """The base of every error that plait raises."""

    # So that no code needs to take a message apart:
    _reason: str | None = None  # of an error about one row: the message without the place
    _subject: str | None = None  # the argument or the source that is wrong


class ConfigError(PlaitError, ValueError):
    """An argument, or a combination of operations, cannot work."""


class DataError(PlaitError):
    """The data cannot be read as it is."""


class StateError(PlaitError):
    """A saved state is damaged, or belongs to another pipeline."""


class RowError(Exception):
    """Item `index` of one call failed. The op that made the call knows its file and line, and says them.

    Raise it `from` the user's exception, where there is one.
    """

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(index, reason)
        self.index = index
        self.reason = reason


class SkippedRecordsWarning(UserWarning):
    """`on_error="skip"` left records out. Like the next three, it has a class so that a command can silence it."""


class DroppedRowsWarning(UserWarning):
    """A cache was made with fewer rows or tokens than went into it."""


class ReplacedRowsWarning(UserWarning):
    """`on_error="replace"` served one row in place of another."""


class SharedLanesWarning(UserWarning):
    """There are more ranks than lanes."""


def located(error_class: type[PlaitError], place: object, reason: str) -> PlaitError:
    """An error about one row. `reason_of` gives the reason back without the place."""
    error = error_class(f"{place}: {reason}")
    error._reason = reason
    return error


def reason_of(error: PlaitError) -> str:
    return error._reason or str(error)


def wrong(subject: str, message: str) -> ConfigError:
    """An error about one argument or source. A recipe reports it at the line where that one stands."""
    error = ConfigError(message)
    error._subject = subject
    return error


def first_bad_row(count: int, attempt: Callable[[int], object], errors: Any = Exception) -> tuple[int, Any] | None:
    """Finds the row that makes a call on `count` rows fail, with its error. `attempt(n)` tries the first n rows.

    It searches prefixes and not halves, because a row may fail only beside an earlier one, as when their types differ.
    """
    good, bad, found = 0, count + 1, None  # the longest prefix known to pass, and the shortest known to fail
    while bad - good > 1:
        size = (good + bad) // 2 if found else min(count, 2 * good + 1)
        try:
            attempt(size)
            good = size
        except errors as error:
            bad, found = size, (size - 1, error)
    return found


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    with suppress(TypeError):
        if not isinstance(value, bool) and operator.index(value) >= minimum:
            return operator.index(value)
    raise wrong(name, f"{name} must be a whole number of {minimum} or more, not {value!r}.")


def byte_count(name: str, text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i)?)?b?", text.strip().lower())
    if not match:
        raise wrong(name, f"{name} must be a size such as 500MB or 2TiB, not {text!r}.")
    number, prefix, binary = match.groups()
    return int(Decimal(number) * (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1 if prefix else 0))


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise wrong(name, f"{name} must be True or False, not {value!r}.")
    return value


def one_of(name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise wrong(name, f"{name} cannot be {value!r}. {suggest(value, choices)}")
    return value


def column_names(name: str, value: Any) -> tuple[str, ...]:
    """One name or several, as a tuple without repeats."""
    if isinstance(value, set | frozenset):  # it has another order in another process
        value = sorted(value, key=str)
    names = (value,) if isinstance(value, str) or not isinstance(value, Iterable) else tuple(value)
    if not names or not all(isinstance(each, str) for each in names) or len(set(names)) < len(names):
        raise wrong(name, f"{name} must be one or more different column names, not {value!r}.")
    return names


def suggest(given: object, choices: Iterable[str]) -> str:
    """A sentence that lists the right names, led by the nearest one."""
    names = list(choices)
    nearest = difflib.get_close_matches(str(given), names, n=1)
    listed = ", ".join(map(repr, names[:30])) + (", ..." if len(names) > 30 else "")
    return (f"Did you mean {nearest[0]!r}? " if nearest else "") + f"Choose from: {listed or 'nothing'}."


def counted(count: int, noun: str) -> str:
    """Such as "1 row" or "2,000 rows". States hold this text."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def import_extra(module: str, extra: str) -> Any:
    """Imports an optional dependency, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f'This needs {error.name or module}. Install it with: pip install "plait[{extra}]"'
        ) from error
