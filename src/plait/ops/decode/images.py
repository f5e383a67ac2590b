"""`decode_images`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from plait.core import Columns, Context
from plait.errors import import_extra, wrong
from plait.media import crops
from plait.media.crops import Sides, View
from plait.ops.calls import row_keys
from plait.ops.decode.base import Decode
from plait.ops.replace import Failed, Fallible, without_failures
from plait.order.hashing import hashes
from plait.rows import ObjectColumn, Rows
from plait.rows.arrays import ArrayType, stacked_type
from plait.rows.objects import StackedColumn

_DRAWS = 1 + crops.DRAWS  # for each row; the first decides the flip


@dataclass(frozen=True, eq=False)
class DecodeImages(Decode):
    """`given` is the first column. It keys the draws and picks among the sizes, and the others follow it."""

    sizes: tuple[Sides, ...]  # that it may resize a picture to
    crop: str | None
    flip: bool
    max_pixels: int
    scale: tuple[float, float]
    others: tuple[str, ...]  # further columns of pictures
    masks: tuple[str, ...]
    kind = "images"

    def __post_init__(self) -> None:
        super().__post_init__()
        import_extra("plait.media.images", "images")
        if twice := min((name for name in self.inputs if self.inputs.count(name) > 1), default=None):
            raise wrong("masks" if self.masks else "column", f"decode_images is given the column {twice!r} twice.")
        _ = self._parts  # each of which checks its column

    @cached_property
    def inputs(self) -> list[str]:
        known, given = self.upstream.traits.columns or (), (*self.others, *self.masks)
        return [*self.names, *(name for each in given for name in ([each] if each in known else each.split(";")))]

    @cached_property
    def _parts(self) -> list[DecodeImages]:
        """For each column that it gives, an op that finds that column's cells and names it in errors."""
        if not (self.others or self.masks):
            return [self]
        alone = partial(
            replace, self, others=(), masks=(), unread=tuple(n for n in self.unread if n not in self.inputs)
        )
        return [alone(given=given) for given in (self.given, *self.others, *self.masks)]

    @property
    def with_rng(self) -> bool:
        return self.flip or self.crop == "random"

    def describe(self) -> str:
        parts = [self.given, *self.others]
        if self.masks:
            parts.append(f"masks={'+'.join(self.masks)}")
        if self.sizes:
            parts += ["size=" + "+".join(f"{height}x{width}" for height, width in self.sizes), f"crop={self.crop}"]
        if self.scale != crops.SCALE:
            parts.append(f"scale={self.scale[0]}-{self.scale[1]}")
        return f"decode_images({', '.join(parts)}{', flip' if self.flip else ''})"

    def added(self, lists: bool) -> dict[str, pa.DataType | None]:
        return {self.name: self._dtype(lists, is_mask=False)}

    def _dtype(self, lists: bool, is_mask: bool) -> pa.DataType | None:
        """None where the files decide the shape, as they do a mask's channels."""
        items = pa.int64() if is_mask else pa.uint8()
        if not self.sizes or lists:
            return pa.large_list(ArrayType(items)) if lists else ArrayType(items)
        return stacked_type(items, (*self.sizes[0], 3)) if len(self.sizes) == 1 and not is_mask else None

    def columns(self) -> Columns | None:
        if (columns := super().columns()) is None:
            return None
        for part in self._parts[1:]:
            is_known = all(dtype is not None for dtype in part._dtypes)
            dtype = self._dtype(part._lists, part.given in self.masks) if is_known else None
            columns = {part._renamed(name): each for name, each in columns.items()} | {part.name: dtype}
        return columns

    def source_of(self, name: str) -> str | None:
        return None if name in self.inputs else super().source_of(name)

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
        return [crops.nearest(self.sizes, *each) if type(each) is tuple else self.sizes[0] for each in found]

    def decode(self, context: Context, rows: Rows, cells: list[Any], lists: bool) -> tuple[Rows, dict[int, str]]:
        sizes = self._nearest(context, rows, cells) if len(self.sizes) > 1 else [*self.sizes] * len(rows)
        views, found = self._views(context, rows, lists or len(self._parts) > 1), dict[str, ObjectColumn]()
        for part in self._parts:
            is_mask = part.given in self.masks
            if found:
                cells = part.cells(rows)
                lists = part._lists or list in map(type, cells)
                for view in views:
                    view.next_column(is_mask)
            # An error must not offer a mask in place of a missing picture, so each part sees no other's columns.
            seen = {name: each for name, each in rows.columns.items() if name in part.names or name not in self.inputs}
            decode = part._masks if is_mask else part._pictures
            found[part.name] = decode(context, Rows(seen, rows.origins), cells, lists, sizes, views)
            rows = Rows({part._renamed(name): column for name, column in rows.columns.items()}, rows.origins)

        failed: list[Any] = [None] * len(rows)
        for column in found.values():
            if Failed in map(type, results := column.to_list()):
                failed = [old if type(old) is Failed else new for old, new in zip(failed, results, strict=True)]
        rows, _, failures = without_failures(rows.with_columns(found), failed)
        return rows, failures

    def _pictures(
        self, context: Context, rows: Rows, cells: list[Any], lists: bool, sizes: list[Sides], views: list[View]
    ) -> ObjectColumn:
        """With a `Failed` for each bad row."""
        from plait.media import images

        is_stacked = len(set(sizes)) == 1 and not lists
        batch = np.empty((len(rows), *sizes[0], 3) if is_stacked else 0, np.uint8)

        def decode(file: Any, row: int, _: int) -> Any:
            if not sizes:
                return images.decode(file, self.max_pixels, views[row])
            out = batch[row] if is_stacked else np.empty((*sizes[row], 3), np.uint8)
            images.decode_into(file, self.max_pixels, views[row], out)
            return out

        results = self.each_file(context, rows, cells, decode)
        dtype = stacked_type(pa.uint8(), batch.shape[1:]) if is_stacked else self._dtype(lists, is_mask=False)
        return StackedColumn(batch, dtype) if is_stacked and _all_arrays(results) else ObjectColumn.of(results, dtype)

    def _masks(
        self, context: Context, rows: Rows, cells: list[Any], lists: bool, sizes: list[Sides], views: list[View]
    ) -> ObjectColumn:
        from plait.media import images

        def decode(file: Any, row: int, _: int) -> Any:
            return images.decode_mask(file, self.max_pixels, views[row], sizes[row] if sizes else None)

        results = self.each_file(context, rows, cells, decode)
        shapes = {each.shape for each in results if type(each) is np.ndarray}
        if not sizes or lists or len(shapes) != 1:
            return ObjectColumn.of(results, self._dtype(lists, is_mask=True))
        dtype = stacked_type(pa.int64(), *shapes)
        return StackedColumn(np.stack(results), dtype) if _all_arrays(results) else ObjectColumn.of(results, dtype)

    def _views(self, context: Context, rows: Rows, is_shared: bool) -> list[View]:
        earlier = sum(isinstance(each, DecodeImages) and each.name == self.name for each in self.upstream.chain())
        keys = np.array(row_keys(context.key("images", self.name, earlier), rows, context), np.uint64)
        draws = ((hashes(keys[:, None], np.arange(_DRAWS)) >> 11) * 2.0**-53).tolist()  # in [0, 1)
        crop = self.crop if self.sizes else None
        return [View(crop, self.scale, self.flip and each[0] < 0.5, each[1:], is_shared) for each in draws]


def _all_arrays(results: Sequence[Any]) -> bool:
    """Whether no row has failed, and none is without a file."""
    return set(map(type, results)) == {np.ndarray}
