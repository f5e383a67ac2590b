"""A cell holds a media file: its bytes, `{bytes, path}` as Hugging Face datasets stores it, or one not yet loaded."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, BinaryIO

from plait.errors import ConfigError, DataError
from plait.io.roots import NoFile
from plait.rows.files import ListedFile


class Undecodable(Exception):
    """Says what is wrong with a cell, in words that follow "cannot decode 'image': "."""


@contextmanager
def opened(cell: Any) -> Iterator[BinaryIO]:
    """The cell's file. Whatever a decoder raises while it is open becomes `Undecodable`."""
    data, path = (cell.get("bytes"), cell.get("path")) if isinstance(cell, Mapping) else (cell, None)
    if isinstance(cell, ListedFile):
        path = cell.path
    try:
        with cell.open() if isinstance(cell, ListedFile) else _open(data, path) as file:
            yield file
    except (MemoryError, ConfigError):  # no fault of the file, so the row must not be replaced for it
        raise
    except Exception as error:
        if isinstance(error, DataError) and isinstance(cell, ListedFile):  # nor for a read that may work later
            raise cell.error(error) from None
        is_own = isinstance(error, Undecodable | NoFile)
        reason = str(error) if is_own else f"{str(error).rstrip('.')} ({type(error).__name__})."
        raise Undecodable(f"{path!r}: {reason}" if path else reason) from None


def only_names_a_file(cell: Any) -> bool:
    """A path that is a `Path` does not count: no stored data can hold one, so the user's program made it."""
    return isinstance(cell, Mapping) and cell.get("bytes") is None and isinstance(cell.get("path"), str)


def _open(data: Any, path: Any) -> BinaryIO:
    if isinstance(data, bytes | bytearray | memoryview):
        if not len(data):
            raise Undecodable("it is empty.")
        return io.BytesIO(data)
    if data is not None:
        raise Undecodable(f'it is {type(data).__name__}, and not bytes or {{"bytes": ..., "path": ...}}.')
    if path is None:
        raise Undecodable("it is missing. In a column of lists, give [] for no files.")
    if not isinstance(path, str | os.PathLike) or not os.path.isfile(path):  # a pipe or a device might never end
        raise Undecodable("the cell has no bytes, and its path is not a local file.")
    return open(path, "rb")
