"""Finding the brackets and commas of JSON text without parsing it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import tee
from typing import NamedTuple

import numpy as np

from plait.formats.records import BOM
from plait.io.file import MIB, File
from plait.order.hashing import Ints

COMMA = ord(",")
_KEY = re.compile(rb'\s*("(?:[^"\\]|\\.)*")\s*:\s*')

Marks = tuple[Ints, Ints, Ints]  # the brackets and commas outside strings: where, which, and the depth after each


class Span(NamedTuple):
    """Where an array lies in a file."""

    offset: int  # past its opening bracket
    line: int  # of that bracket
    end: int = 0  # past its closing bracket


def structure(data: bytes) -> Iterator[Marks]:
    """The marks of `data`, a window at a time."""
    view = memoryview(_without_escapes(data))
    return (marks for marks in _marks(view[at : at + MIB] for at in range(0, len(view), MIB)) if len(marks[0]))


def arrays_in(file: File) -> dict[str, Span]:
    """The arrays in the object that the file holds, by their keys. Raises ValueError unless it holds one object."""
    if not file.head().removeprefix(BOM).lstrip().startswith(b"{"):
        raise ValueError("it is not a JSON object")
    arrays: dict[str, Span] = {}
    key, text, start, line, closed = None, b"", 0, 1, False  # `text` runs from the last mark of the object's own
    with closing(file.chunks()) as chunks:
        plain, masked = tee(_keeping_escapes_whole(chunks))
        for chunk, (where, codes, depths) in zip(plain, _marks(map(_without_escapes, masked)), strict=True):
            opens = codes | 0x20 == ord("{")
            own, passed = depths - opens <= 1, 0
            for at, code, depth in np.transpose([where - start, codes, depths])[own].tolist():
                if closed:
                    raise ValueError("there is more data after its first object")
                line += chunk.count(b"\n", passed, at)
                if code == ord("[") and (match := _KEY.fullmatch(text + chunk[passed:at])):
                    arrays[key := json.loads(match[1])] = Span(start + at + 1, line)
                elif key is not None:
                    arrays[key], key = arrays[key]._replace(end=start + at + 1), None
                text, passed, closed = b"", at + 1, depth == 0
            line += chunk.count(b"\n", passed)
            text, start = (text + chunk[passed:])[-MIB:] if key is None else b"", start + len(chunk)
    if not closed:
        raise ValueError("its object is never closed, so the file is cut short or broken")
    return arrays


def _without_escapes(data: bytes) -> bytes:
    return data.replace(b"\\\\", b"__").replace(b'\\"', b"__")


def _keeping_escapes_whole(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes, with no chunk ending between a backslash and what it escapes."""
    held = b""
    for chunk in chunks:
        chunk = held + chunk
        held = b"\\" if (len(chunk) - len(chunk.rstrip(b"\\"))) % 2 else b""
        yield chunk[: len(chunk) - len(held)]


def _marks(windows: Iterable[bytes | memoryview]) -> Iterator[Marks]:
    start = quotes = depth = 0
    for data in windows:
        window = np.frombuffer(data, np.uint8)
        folded = window | 0x20  # "[" becomes "{", and "]" becomes "}"
        where = np.flatnonzero((folded == ord("{")) | (folded == ord("}")) | (window == COMMA) | (window == ord('"')))
        is_quote = window[where] == ord('"')
        seen = quotes + np.cumsum(is_quote)
        quotes += int(is_quote.sum())
        where = where[(seen % 2 == 0) & ~is_quote]
        kinds = folded[where]
        depths = depth + np.cumsum((kinds == ord("{")).astype(np.int64) - (kinds == ord("}")))
        yield where + start, window[where].astype(np.int64), depths
        start, depth = start + len(window), int(depths[-1]) if len(depths) else depth
