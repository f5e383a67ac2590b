"""Decoding a column of pictures or recordings, on the rank's share of the cores."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Set
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from plait.core import Columns, Context, Op
from plait.errors import ConfigError, RowError, import_extra
from plait.media import crops
from plait.media.cells import Undecodable
from plait.ops.calls import row_keys
from plait.ops.replace import Attempt, Failed, Fallible, without_failures
from plait.order.hashing import hashes
from plait.rows import Column, ObjectColumn, Rows
from plait.rows.arrays import SAMPLES, ArrayType, stacked_type
from plait.rows.buffers import is_list
from plait.rows.objects import StackedColumn

_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view(), pa.null())
_DRAWS = 1 + crops.DRAWS  # for each picture; the first decides the flip


@dataclass(frozen=True, eq=False)
class Decode(Fallible):
    """A cell is one file or a list of files. A row fails if any of its files does."""

    name: str

    def __post_init__(self) -> None:
        super().__post_init__()
        self.need_columns([self.name])
        if self._dtype is not None and not _holds_files(self._dtype.value_type if self._lists else self._dtype):
            raise ConfigError(
                f"{self.explain()} needs bytes, {{bytes, path}} or a list of them, but {self.name!r} holds "
                f'{self._dtype}. For paths, map each to {{"bytes": None, "path": path}}.'
            )

    @property
    def _dtype(self) -> pa.DataType | None:
        return (self.upstream.traits.columns or {}).get(self.name)

    @property
    def _lists(self) -> bool:
        return is_list(self._dtype)

    @abstractmethod
    def added(self, lists: bool) -> dict[str, pa.DataType]:
        """The columns that it gives, for cells that are lists or are not."""

    @abstractmethod
    def decode(self, context: Context, rows: Rows, cells: list[Any], lists: bool) -> tuple[Rows, dict[int, str]]:
        """Like an `Attempt`."""

    def columns(self) -> Columns | None:
        known, added = self.upstream.traits.columns, self.added(self._lists)
        return None if known is None else {**known, **(dict.fromkeys(added) if self._dtype is None else added)}

    def source_of(self, name: str) -> str | None:
        return None if self.replaces or name in self.added(False) else name

    def project(self, names: Set[str]) -> Op:
        return replace(self, upstream=self.upstream.project(names | {self.name}))

    def thread_count(self, context: Context) -> int:
        return context.runtime.cores

    def attempt(self, context: Context) -> Attempt:
        def attempt(rows: Rows) -> tuple[Rows, dict[int, str]]:
            rows = rows.decoded()
            with context.locate_errors(rows):
                cells = self.column(rows, self.name).to_list()
                return self.decode(context, rows, cells, self._lists or list in map(type, cells))

        return attempt

    def each_file(self, context: Context, cells: list[Any], decode: Callable[[Any, int, int], Any]) -> list[Any]:
        """The cells, with `decode(file, its row, its place in the row's list)` for each file."""

        def decode_cell(row: int) -> Any:
            cell, what = cells[row], repr(self.name)
            try:
                if type(cell) is not list:
                    return None if cell is None and self._lists else decode(cell, row, 0)
                results = []
                for place, file in enumerate(cell):
                    what = f"{self.name!r}[{place}]"
                    results.append(decode(file, row, place))
                return results
            except Undecodable as error:
                if self.replaces:
                    return Failed(f"cannot decode {what}: {error}")
                raise RowError(row, f"cannot decode {what}: {error} {self._way_on()}") from None

        return context.runtime.threads(context.runtime.cores).map(decode_cell, len(cells))

    def _way_on(self) -> str:
        if self.upstream.traits.packed:
            return "It may belong to any document in this packed row. `plait verify` names which; fix or exclude that."
        return "Fix it, or filter the row out." if self.hides_rows() else 'To go on, pass on_error="replace".'


@dataclass(frozen=True, eq=False)
class DecodeImages(Decode):
    size: tuple[int, int] | None  # height, width
    crop: str | None
    flip: bool
    max_pixels: int

    def __post_init__(self) -> None:
        super().__post_init__()
        import_extra("plait.media.images", "images")

    @property
    def with_rng(self) -> bool:
        return self.flip or self.crop == "random"

    def describe(self) -> str:
        resized = "" if self.size is None else f", size={self.size[0]}x{self.size[1]}, crop={self.crop}"
        return f"decode_images({self.name}{resized}{', flip' if self.flip else ''})"

    def added(self, lists: bool) -> dict[str, pa.DataType]:
        if self.size is None or lists:
            return {self.name: pa.large_list(ArrayType(pa.uint8())) if lists else ArrayType(pa.uint8())}
        return {self.name: stacked_type(pa.uint8(), (*self.size, 3))}

    def decode(self, context: Context, rows: Rows, cells: list[Any], lists: bool) -> tuple[Rows, dict[int, str]]:
        from plait.media import images

        shape = (*(self.size or (0, 0)), 3)
        batch = np.empty((0 if lists else len(rows), *shape), np.uint8)
        draws = self._draws(context, rows, cells)

        def decode(file: Any, row: int, place: int) -> Any:
            first, *rest = draws[row][place]
            if self.size is None:
                return images.decode(file, self.max_pixels, self.flip and first < 0.5)
            out = np.empty(shape, np.uint8) if lists else batch[row]
            images.decode_into(file, self.max_pixels, self.flip and first < 0.5, self.crop, rest, out)
            return out

        rows, results, failures = without_failures(rows, self.each_file(context, cells, decode))
        dtype, stacked = self.added(lists)[self.name], self.size and not lists and not failures
        column = StackedColumn(batch, dtype) if stacked else ObjectColumn.of(results, dtype)
        return rows.with_columns({self.name: column}), failures

    def _draws(self, context: Context, rows: Rows, cells: list[Any]) -> Any:
        """Numbers in [0, 1), by row and by place in the row's list."""
        earlier = sum(isinstance(each, DecodeImages) and each.name == self.name for each in self.upstream.chain())
        keys = np.array(row_keys(context.key("images", self.name, earlier), rows, context), np.uint64)
        most = max(len(cell) if type(cell) is list else 1 for cell in cells)
        bits = hashes(keys[:, None], np.arange(most * _DRAWS)) >> 11
        return (bits * 2.0**-53).reshape(len(rows), most, _DRAWS).tolist()


@dataclass(frozen=True, eq=False)
class DecodeAudio(Decode):
    sample_rate: int | None
    max_seconds: float

    def __post_init__(self) -> None:
        super().__post_init__()
        import_extra("plait.media.audio", "audio")
        self._refuse_to_overwrite(self.upstream.traits.columns or {})

    def _refuse_to_overwrite(self, columns: Columns | dict[str, Column]) -> None:
        if name := min(self.added(False).keys() - {self.name} & columns.keys(), default=None):
            raise ConfigError(f"{self.explain()} would overwrite the column {name!r}. Rename it, or pass sample_rate.")

    def describe(self) -> str:
        return f"decode_audio({self.name}, sample_rate={self.sample_rate})"

    def added(self, lists: bool) -> dict[str, pa.DataType]:
        samples = {self.name: pa.large_list(ArrayType(pa.float32())) if lists else SAMPLES}
        rates = {f"{self.name}_sample_rate": pa.list_(pa.int64()) if lists else pa.int64()}
        return samples if self.sample_rate else samples | rates

    def decode(self, context: Context, rows: Rows, cells: list[Any], lists: bool) -> tuple[Rows, dict[int, str]]:
        from plait.media import audio

        self._refuse_to_overwrite(rows.columns)
        results = self.each_file(
            context, cells, lambda file, *_: audio.decode(file, self.sample_rate, self.max_seconds)
        )
        rows, pairs, failures = without_failures(rows, results)
        added = {
            name: ObjectColumn.of(list(map(partial(_part, index), pairs)), dtype)
            for index, (name, dtype) in enumerate(self.added(lists).items())
        }
        return rows.with_columns(added), failures


def _part(index: int, result: Any) -> Any:
    """The samples or the rate of a cell's file, or of each of its files."""
    return [pair[index] for pair in result] if type(result) is list else result and result[index]


def _holds_files(dtype: pa.DataType) -> bool:
    if pa.types.is_struct(dtype):
        return any(field.name in ("bytes", "path") for field in dtype)
    if pa.types.is_dictionary(dtype):
        return _holds_files(dtype.value_type)
    return dtype in _BYTES or pa.types.is_fixed_size_binary(dtype)
