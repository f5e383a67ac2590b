"""The column that `load_files` gives. It says which files its rows have, and reads them only when asked for values.

So its rows are shuffled, mixed, filtered and measured without a file being read, and a decoder can take the files
themselves, to read a header or a segment alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, BinaryIO, Protocol

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from plait.errors import DataError, PlaitError, located
from plait.io.roots import Address, NoFile, Root
from plait.order.hashing import Ints
from plait.rows.column import Column
from plait.rows.objects import ObjectColumn

CELL = pa.struct({"bytes": pa.binary(), "path": pa.string()})
_WAY_ON = 'To go on, pass on_error="replace" to the first decoder or map after load_files.'


class Finder(Protocol):
    """Knows where the paths of one column lead."""

    column: str
    file_bytes: int  # about the size of one file, going by those that were read

    def locate(self, file: ListedFile) -> tuple[Root, Address]:
        """Raises NoFile for a path that leads outside."""

    def place(self, file: ListedFile) -> object:
        """Where the row lies that names it."""

    def read_all(self, files: Sequence[ListedFile]) -> list[bytes | NoFile]:
        """Reads them side by side."""


@dataclass(eq=False, slots=True)
class ListedFile:
    """A file that a row names. NoFile says that the row is a bad one, and a DataError that reading failed this time."""

    finder: Finder
    path: str  # as the row has it
    origins: tuple[tuple[int, int], ...]  # the source and number of its row, or of each document in a packed row

    @property
    def remote(self) -> bool:
        try:
            return self.finder.locate(self)[0].remote
        except NoFile:
            return False

    def open(self) -> BinaryIO:
        root, address = self.finder.locate(self)
        return root.open(address)

    def read(self) -> bytes:
        root, address = self.finder.locate(self)
        try:
            return root.read(address)
        except DataError as error:
            raise self.error(error) from None

    def reason(self, cause: object) -> str:
        return f"cannot load {self.finder.column!r}: {self.path!r}: {cause}"

    def error(self, cause: object) -> PlaitError:
        advice = f" {_WAY_ON}" if isinstance(cause, NoFile) else ""
        return located(DataError, self.finder.place(self), self.reason(cause) + advice)


class _OnDemand(Mapping[str, Any]):
    """`{bytes, path}` for a function that may never look at the bytes."""

    def __init__(self, file: ListedFile) -> None:
        self._file = file

    @cached_property
    def _bytes(self) -> bytes:
        try:
            return self._file.read()
        except NoFile as error:
            raise DataError(self._file.reason(error)) from None

    def __getitem__(self, key: str) -> Any:
        return self._bytes if key == "bytes" else {"path": self._file.path}[key]

    def __iter__(self) -> Iterator[str]:
        return iter(("bytes", "path"))

    def __len__(self) -> int:
        return 2


class FileColumn(Column):
    """A cell is a `ListedFile`, a list of them, or a value that needs no loading, as another source's in a mix."""

    __slots__ = ("cells", "dtype")

    def __init__(self, cells: npt.NDArray[np.object_], dtype: pa.DataType | None) -> None:
        self.cells, self.dtype = cells, dtype

    @staticmethod
    def of(cells: Sequence[Any], dtype: pa.DataType | None) -> FileColumn:
        return FileColumn(np.fromiter(cells, object, len(cells)), dtype)

    @staticmethod
    def concat(parts: Sequence[Column]) -> FileColumn:
        dtypes = {part.dtype for part in parts} - {None}
        cells = [cell for part in parts for cell in (part.cells if isinstance(part, FileColumn) else part.to_list())]
        return FileColumn.of(cells, dtypes.pop() if len(dtypes) == 1 else None)

    def __len__(self) -> int:
        return len(self.cells)

    @property
    def nbytes(self) -> int:
        """About what it will hold once it is read, since reading ahead goes by this."""
        sample = self.cells[:: len(self) // 16 + 1]
        unread = sum(file.finder.file_bytes for cell in sample for file in files_in(cell))
        return (unread + ObjectColumn(sample, None, False).nbytes) * len(self) // max(1, len(sample))

    def take(self, rows: Ints) -> FileColumn:
        return FileColumn(self.cells[rows], self.dtype)

    def slice(self, start: int, stop: int) -> FileColumn:
        return FileColumn(self.cells[start:stop], self.dtype)

    def filled_keys(self) -> None:
        return None

    def lengths(self) -> Ints:
        return ObjectColumn(self.cells, None, False).lengths()

    def arrow(self) -> pa.Array:
        return ObjectColumn.of(self.to_list(), self.dtype).arrow()

    def to_list(self) -> list[Any]:
        loaded, failed = self.loaded(self.files())
        if failed:
            file = next(iter(failed))
            raise file.error(failed[file])
        return list(loaded.cells)

    def files(self) -> list[ListedFile]:
        return [file for cell in self.cells for file in files_in(cell)]

    def loaded(self, files: Sequence[ListedFile]) -> tuple[FileColumn, dict[ListedFile, NoFile]]:
        """The column with `{bytes, path}` in place of these files, and those of them that cannot be had."""
        read = dict(zip(files, files[0].finder.read_all(files) if files else (), strict=True))

        def cell_of(file: ListedFile) -> Any:
            return {"bytes": data, "path": file.path} if isinstance(data := read.get(file), bytes) else file

        failed = {file: each for file, each in read.items() if isinstance(each, NoFile)}
        return FileColumn.of(self._changed(cell_of), self.dtype), failed

    def on_demand(self) -> ObjectColumn:
        return ObjectColumn.of(self._changed(_OnDemand))

    def _changed(self, change: Callable[[ListedFile], Any]) -> list[Any]:
        def changed(cell: Any) -> Any:
            return (
                change(cell) if type(cell) is ListedFile else list(map(changed, cell)) if type(cell) is list else cell
            )

        return list(map(changed, self.cells))


def files_in(cell: Any) -> list[ListedFile]:
    return [each for each in (cell if type(cell) is list else [cell]) if type(each) is ListedFile]


def file_columns(columns: Mapping[str, Column]) -> dict[str, FileColumn]:
    return {name: column for name, column in columns.items() if isinstance(column, FileColumn)}
