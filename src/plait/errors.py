"""plait's errors, and the argument checks that every layer shares."""

from __future__ import annotations

import difflib
import importlib
import math
import operator
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from typing import Any

from plait.redact import message_line

# The most that an argument of this name can be, wherever it stands. The docstrings state them.
MOST = {
    "lanes": 2**16,
    "world_size": 2**20,
    "prefetch": 1024,
    "threads": 4096,
    "processes": 1024,
    "memory": 2**60,
    "sample_rate": 2**20,
}


class PlaitError(Exception):
    """The base of every error that plait raises. An exception in your own function is chained to one.

    Each argument is one line of the message, whatever it quotes.

    Example:
        >>> try:
        ...     plait.from_rows({"n": [0]}).map(lambda row: {"n": 1 / row["n"]}).head()
        ... except plait.PlaitError as error:
        ...     print(type(error.__cause__).__name__)
        ZeroDivisionError
    """

    _reason: str | None = None  # of an error about one row: the message without the place
    _subject: str | None = None  # the argument or the source that is wrong

    def __init__(self, *lines: object) -> None:
        super().__init__(*map(message_line, lines))

    def __str__(self) -> str:
        return "\n".join(self.args)


class ConfigError(PlaitError, ValueError):
    """An argument, or a combination of operations, cannot work.

    Example:
        >>> plait.from_rows({"n": [1]}).take(-1)
        Traceback (most recent call last):
        plait.errors.ConfigError: n must be a whole number of 0 or more, not -1.
    """


class DataError(PlaitError):
    """The data cannot be read as it is.

    Example:
        >>> plait.Pad(0, length=1)({"input_ids": [[5, 6]]})  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        plait.errors.DataError: Row 0 of the batch has 2 values in 'input_ids', more than Pad's length of 1. ...
    """


class StateError(PlaitError):
    """A saved state is damaged, or belongs to another pipeline.

    Example:
        >>> plait.ShuffleBuffer([], 8, seed=1).load_state_dict(plait.ShuffleBuffer([], 8).state_dict())
        Traceback (most recent call last):
        plait.errors.StateError: This state was saved with seed=0, but the buffer has seed=1.
    """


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


def warn(*lines: object, category: type[Warning] = UserWarning, stacklevel: int = 1) -> None:
    """Issues a warning, whose lines are treated like those of an error."""
    warnings.warn("\n".join(map(message_line, lines)), category, stacklevel=stacklevel + 1)


def located(error_class: type[PlaitError], place: object, reason: str) -> PlaitError:
    """An error about one row. `reason_of` gives the reason back without the place."""
    error = error_class(f"{place}: {reason}")
    error._reason = message_line(reason)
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


def whole_number(name: str, value: Any, minimum: int = 1, most: int | None = None) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or number < minimum:
        raise wrong(name, f"{name} must be a whole number of {minimum} or more, not {value!r:.200}.")
    if number > (most := most or MOST.get(name, number)):
        raise wrong(name, f"{name} can be {most:,} at most, not {with_commas(number)}.")
    return number


def with_commas(number: int) -> str:
    """Python refuses to write the digits of a huge number."""
    return f"{number:,}" if number < 10**30 else f"about 10**{math.log10(number):.0f}"


def byte_count(name: str, text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i)?)?b?", text.strip().lower())
    if not match:
        raise wrong(name, f"{name} must be a size such as 500MB or 2TiB, not {text!r}.")
    number, prefix, binary = match.groups()
    return int(Decimal(number) * (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1 if prefix else 0))


def is_number(value: Any) -> bool:
    with suppress(OverflowError):  # of an integer that no float holds
        return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    return False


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
    names, text = list(choices), str(given)[:200]
    listed = ", ".join(map(repr, names[:30])) + (", ..." if len(names) > 30 else "")
    choose = f"Choose from: {listed or 'nothing'}."
    if not (nearest := difflib.get_close_matches(text, names, n=1)):
        return choose
    if nearest[0].isascii() and (odd := re.search(r"[^\x00-\x7f]", text)):  # the two may look alike
        return f"It has {character_name(odd[0])}. Did you mean {nearest[0]!r}? {choose}"
    return f"Did you mean {nearest[0]!r}? {choose}"


def character_name(character: str) -> str:
    return f"the character U+{ord(character):04X} ({unicodedata.name(character, 'invisible').lower()})"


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
