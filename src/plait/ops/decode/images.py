"""`decode_images`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from plait.core import Context
from plait.errors import import_extra, wrong
from plait.media import crops
from plait.ops.calls import row_keys
from plait.ops.decode.base import Decode
from plait.ops.replace import Failed, Fallible, without_failures
from plait.order.hashing import hashes
from plait.rows import ObjectColumn, Rows
from plait.rows.arrays import ArrayType, stacked_type
from plait.rows.objects import StackedColumn

_DRAWS = 1 + crops.DRAWS  # for each picture; the first decides the flip

Sides = tuple[int, int]  # height, width


@dataclass(frozen=True, eq=False)
class DecodeImages(Decode):
    sizes: tuple[Sides, ...]  # that it may resize a picture to
    crop: str | None
    flip: bool
    max_pixels: int
    kind = "images"

    def __post_init__(self) -> None:
        super().__post_init__()
        import_extra("plait.media.images", "images")

    @property
    def with_rng(self) -> bool:
        return self.flip or self.crop == "random"

    def describe(self) -> str:
        sizes = "+".join(f"{height}x{width}" for height, width in self.sizes)
        resized = f", size={sizes}, crop={self.crop}" if sizes else ""
        return f"decode_images({self.given}{resized}{', flip' if self.flip else ''})"

    def added(self, lists: bool) -> dict[str, pa.DataType | None]:
        if not self.sizes or lists:
            return {self.name: pa.large_list(ArrayType(pa.uint8())) if lists else ArrayType(pa.uint8())}
        return {self.name: stacked_type(pa.uint8(), (*self.sizes[0], 3)) if len(self.sizes) == 1 else None}

    def by_header(self, context: Context, rows: Rows) -> list[int]:
        """Its size, as one number. A picture that cannot be opened, and so will be replaced, has the first."""
        return [height << 20 | width for height, width in self._nearest(context, rows, self.cells(rows))]

    def for_stand_in(self, context: Context, failed: Rows) -> Fallible:
        """A stand-in gets the size of its batch."""
        is_open = len(self.sizes) > 1
        return replace(self, sizes=(*self._nearest(context, failed, self.cells(failed)),)) if is_open else self

    def _nearest(self, context: Context, rows: Rows, cells: list[Any]) -> list[Sides]:
        from plait.media import images

        if self._lists or list in map(type, cells):
            raise wrong("size", f"A list of sizes needs one picture in each row, and {self.given!r} has lists.")
        found = self.each_file(context, rows, cells, lambda file, *_: images.sides_of(file, self.max_pixels))
        return [self.sizes[0] if type(each) is Failed else crops.nearest(self.sizes, *each) for each in found]

    def decode(self, context: Context, rows: Rows, cells: list[Any], lists: bool) -> tuple[Rows, dict[int, str]]:
        from plait.media import images

        sizes = self._nearest(context, rows, cells) if len(self.sizes) > 1 else [*self.sizes] * len(rows)
        is_stacked, draws = len(set(sizes)) == 1 and not lists, self._draws(context, rows, cells)
        batch = np.empty((len(rows), *sizes[0], 3) if is_stacked else 0, np.uint8)

        def decode(file: Any, row: int, place: int) -> Any:
            first, *rest = draws[row][place]
            if not sizes:
                return images.decode(file, self.max_pixels, self.flip and first < 0.5)
            out = batch[row] if is_stacked else np.empty((*sizes[row], 3), np.uint8)
            images.decode_into(file, self.max_pixels, self.flip and first < 0.5, self.crop, rest, out)
            return out

        rows, results, failures = without_failures(rows, self.each_file(context, rows, cells, decode))
        dtype = stacked_type(pa.uint8(), batch.shape[1:]) if is_stacked else self.added(lists)[self.name]
        column = StackedColumn(batch, dtype) if is_stacked and not failures else ObjectColumn.of(results, dtype)
        return rows.with_columns({self.name: column}), failures

    def _draws(self, context: Context, rows: Rows, cells: list[Any]) -> Any:
        """Numbers in [0, 1), by row and by place in the row's list."""
        earlier = sum(isinstance(each, DecodeImages) and each.name == self.name for each in self.upstream.chain())
        keys = np.array(row_keys(context.key("images", self.name, earlier), rows, context), np.uint64)
        most = max(len(cell) if type(cell) is list else 1 for cell in cells)
        bits = hashes(keys[:, None], np.arange(most * _DRAWS)) >> 11
        return (bits * 2.0**-53).reshape(len(rows), most, _DRAWS).tolist()
