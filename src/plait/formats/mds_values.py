"""The encodings of MDS as Arrow arrays. One that is not named here gives its bytes, as `pkl` and `jpeg` do."""

from __future__ import annotations

import io
import math
import re
import struct
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from plait.errors import RowError, first_bad_row, import_extra
from plait.formats.options import option_hint
from plait.formats.records import Mask
from plait.order.grouping import groups, offsets_of
from plait.order.hashing import Ints
from plait.rows.arrays import ArrayType, stacked_type
from plait.rows.buffers import to_arrow
from plait.rows.json_values import JSON
from plait.rows.spans import Copier, SpanColumn

# What `kinds_in` finds in a column's values, beside the names of dtypes.
MANY_AXES, _HUGE = "many axes", "past int64"
# By the byte that stands for each: its bits, plus 1 if it is signed and 2 if it is a float.
_DTYPES = {
    bits + mark: f"{kind}{bits}"
    for mark, kind in enumerate(["uint", "int", "float"])
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("float", 8)
}
_NUMBER = "|".join(_DTYPES.values())
_FIXED = re.compile(rf"(int|{_NUMBER})|ndarray:({_NUMBER}):( *[1-9]\d{{0,9}} *(?:, *[1-9]\d{{0,9}} *){{0,31}})")
_OPEN = re.compile(rf"ndarray:?|ndarray:({_NUMBER})")
_TYPES = {"str": pa.string(), "str_decimal": pa.string(), "str_float": pa.float64(), "json": JSON}
# Lists of pictures, and the bytes before their count.
_LISTS = {"list[jpeg]": 4, "list[png]": 4, "list[pil]": 4, "jpeg_array": 0, "jpegarray": 0}
_WRITE_AGAIN = "Copy the shard again, or write it anew"


class Cells(NamedTuple):
    """Row i is data[starts[i]:stops[i]]."""

    data: npt.NDArray[np.uint8]
    starts: Ints
    stops: Ints

    def take(self, rows: Ints) -> Cells:
        return Cells(self.data, self.starts[rows], self.stops[rows])

    def spans(self, dtype: pa.DataType) -> SpanColumn:
        edges = np.stack([self.starts, self.stops], axis=1).ravel()
        return SpanColumn.over(dtype, self.data, edges).take(np.arange(0, len(edges), 2))

    def joined(self, dtype: str) -> npt.NDArray[Any]:
        """All their bytes, end to end, as numbers."""
        return Copier(self.spans(pa.binary())).flat(0, len(self.starts))[0].view(dtype)

    def numbers(self, dtype: str, count: int) -> tuple[npt.NDArray[Any], Cells]:
        """The `count` numbers that each cell begins with, and the rest of the cells."""
        ends = self.starts + count * np.dtype(dtype).itemsize
        require((self.starts >= 0) & (ends <= self.stops) & (self.stops <= len(self.data)), "it is too short")
        numbers = Cells(self.data, self.starts, ends).joined(dtype).reshape(len(ends), count)
        return numbers, Cells(self.data, ends, self.stops)


def require(sound: Mask, cause: str, fix: str = _WRITE_AGAIN) -> None:
    if not sound.all():
        raise RowError(int(sound.argmin()), f"{cause}. {fix}.")


def _fixed(encoding: str) -> tuple[str, tuple[int, ...]] | None:
    """The dtype and shape of a number, or of an array whose encoding states both."""
    if not (match := _FIXED.fullmatch(encoding)):
        return None
    dtype = "int64" if encoding == "int" else match[1] or match[2]
    return dtype, tuple(map(int, match[3].split(","))) if match[3] else ()


def may_have_size(encoding: str, size: int | None) -> bool:
    if fixed := _fixed(encoding):
        return size == math.prod(fixed[1]) * np.dtype(fixed[0]).itemsize < 2**31
    return size is None or 0 < size < 2**31


def has_open_shape(encoding: str) -> bool:
    return bool(_OPEN.fullmatch(encoding))


def needs_every_value(encoding: str) -> bool:
    """Whether no one type holds all the values that the encoding allows, and is fit for the usual ones too."""
    return encoding in ("ndarray", "ndarray:", "str_int")


def kinds_in(encoding: str, cells: Cells) -> set[str]:
    """What these values show of their column's type."""
    if has_open_shape(encoding):
        codes, axes, _, _ = _array_parts(encoding, cells)
        return {_DTYPES[code] for code in set(codes.tolist())} | ({MANY_AXES} if (axes != 1).any() else set())
    if encoding == "str_int":
        try:
            cells.spans(pa.string()).arrow().cast(pa.int64())
        except pa.ArrowInvalid:
            return {_HUGE}
    return set()


def type_of(encoding: str, kinds: set[str]) -> pa.DataType:
    if fixed := _fixed(encoding):
        items, shape = pa.from_numpy_dtype(np.dtype(fixed[0])), fixed[1]
        return pa.list_(items, shape[0]) if len(shape) == 1 else stacked_type(items, shape)
    if has_open_shape(encoding):
        if not (dtypes := kinds - {MANY_AXES}):  # the shard has no samples
            return pa.null()
        items = pa.from_numpy_dtype(np.result_type(*sorted(dtypes)))
        return ArrayType(items) if MANY_AXES in kinds else pa.list_(items)
    if encoding == "str_int":
        return JSON if _HUGE in kinds else pa.int64()  # a JSON value is a Python integer of any size
    return pa.list_(pa.binary()) if encoding in _LISTS else _TYPES.get(encoding, pa.binary())


def decoded(encoding: str, cells: Cells, field: pa.Field) -> pa.Array:
    """`field` has the type that `type_of` gave."""
    if fixed := _fixed(encoding):
        return to_arrow(cells.joined(fixed[0]).reshape(-1, *fixed[1])).view(field.type)
    if has_open_shape(encoding):
        return _arrays(encoding, cells, field)
    if encoding == "pil":
        return _binary(_each(cells, _as_tiff))
    if encoding in _LISTS:
        lists = _each(cells, lambda cell: list(_pictures(encoding, cell)))
        bounds = offsets_of(np.array(list(map(len, lists)))).astype(np.int32)
        return pa.ListArray.from_arrays(to_arrow(bounds), _binary([file for each in lists for file in each]))
    values = cells.spans(pa.binary() if field.type == pa.binary() else pa.string()).arrow()
    if field.type == JSON:
        return JSON.wrap_array(values)
    return _cast(values, field.type, np.arange(len(values))) if encoding in ("str_int", "str_float") else values


def _cast(values: pa.Array, dtype: pa.DataType, rows: Ints) -> pa.Array:
    try:
        return values.cast(dtype)
    except (pa.ArrowInvalid, UnicodeError) as failure:
        at, error = first_bad_row(len(values), lambda count: values[:count].cast(dtype)) or (0, failure)
        fix = "Write it anew, or leave the column out with columns="
        raise RowError(int(rows[at]), f"its value cannot become {dtype} ({error}). {fix}.") from None


def _array_parts(encoding: str, cells: Cells) -> tuple[Ints, Ints, Ints, Cells]:
    """The dtype's code and the number of axes of each array, all their dimensions end to end, and their items.

    A cell has that code unless the encoding states a dtype; a byte for the axes and a dimension's width; and the shape.
    """
    if stated := [code for code, name in _DTYPES.items() if encoding == f"ndarray:{name}"]:
        codes = np.full(len(cells.starts), stated[0])
    else:
        first, cells = cells.numbers("u1", 1)
        codes = first[:, 0].astype(np.int64)
        require(np.isin(codes, list(_DTYPES)), "it is an array of no known dtype")
    forms, cells = cells.numbers("u1", 1)
    axes, widths = (forms[:, 0] >> 2).astype(np.int64), 1 << (forms[:, 0] & 3).astype(np.int64)
    items = Cells(cells.data, cells.starts + axes * widths, cells.stops)
    require(items.starts <= items.stops, "it ends within its shape")
    firsts, dimensions, counts = offsets_of(axes), np.empty(axes.sum(), np.int64), np.empty(len(axes))
    for form, rows in groups(forms[:, 0].astype(np.int64)):
        shapes, _ = cells.take(rows).numbers(f"<u{1 << (form & 3)}", form >> 2)
        dimensions[firsts[rows, None] + np.arange(form >> 2)] = shapes
        with np.errstate(over="ignore", invalid="ignore"):
            counts[rows] = shapes.prod(axis=1, dtype=np.float64)  # integers could wrap around to the right size
    require((counts > 0) & (counts == (items.stops - items.starts) / (codes // 8)), "its size does not fit its shape")
    return codes, axes, dimensions, items


def _arrays(encoding: str, cells: Cells, field: pa.Field) -> pa.Array:
    codes, axes, dimensions, items = _array_parts(encoding, cells)
    has_shapes = isinstance(field.type, ArrayType)
    if not has_shapes:
        cause = "it has several axes, and the shard's first rows have one"
        require(axes == 1, cause, f"Pass {option_hint(arrays=[field.name])}")
    dtype = field.type.storage_type[0].type if has_shapes else field.type

    def lists(lengths: Ints, values: npt.NDArray[Any]) -> pa.Array:
        return pa.LargeListArray.from_arrays(to_arrow(offsets_of(lengths)), to_arrow(values))

    parts, places = [], []
    for code, rows in groups(codes):
        some = items.take(rows)
        parts.append(_cast(lists((some.stops - some.starts) // (code // 8), some.joined(_DTYPES[code])), dtype, rows))
        places.append(rows)
    data = pa.concat_arrays(parts).take(to_arrow(np.concatenate(places).argsort())) if parts[1:] else parts[0]
    if not has_shapes:
        return data
    return field.type.wrap_array(pa.StructArray.from_arrays([data, lists(axes, dimensions)], ["data", "shape"]))


def _binary(files: list[bytes]) -> pa.Array:
    """`pa.array` would import pandas."""
    offsets = offsets_of(np.array(list(map(len, files)), np.int64))
    return SpanColumn.over(pa.binary(), np.frombuffer(b"".join(files), np.uint8), offsets).arrow()


def _each(cells: Cells, convert: Callable[[bytes], Any]) -> list[Any]:
    values = []
    for row, (start, stop) in enumerate(zip(cells.starts.tolist(), cells.stops.tolist(), strict=True)):
        try:
            values.append(convert(cells.data[start:stop].tobytes()))
        except (ValueError, KeyError, OSError, SystemError, struct.error) as error:
            raise RowError(row, f"it is not what its encoding says ({error}). {_WRITE_AGAIN}.") from None
    return values


def _pictures(encoding: str, cell: bytes) -> Iterator[bytes]:
    """A list has a uint32 count, the uint32 size of each picture, and the pictures."""
    lead = _LISTS[encoding] + 4
    (count,) = struct.unpack_from("<I", cell, lead - 4)
    ends = lead + 4 * count + offsets_of(np.frombuffer(cell, "<u4", count, lead).astype(np.int64))
    if ends[-1] != len(cell):
        raise ValueError("the sizes of its pictures do not add up")
    files = (cell[start:stop] for start, stop in pairwise(ends))
    return map(_as_tiff, files) if encoding == "list[pil]" else files


def _as_tiff(cell: bytes) -> bytes:
    """`pil` is a width, a height, Pillow's mode and bare pixels. As a file, it is a picture like any other."""
    width, height, length = struct.unpack_from("<3I", cell)
    mode, pixels, file = cell[12 : 12 + length].decode(), cell[12 + length :], io.BytesIO()
    if not 0 < width * height <= 8 * len(pixels) or max(width, height) >= 2**31:
        raise ValueError(f"{len(pixels):,} bytes are not {width:,} x {height:,} pixels")
    mode = {"P": "L", "PA": "LA"}.get(mode, mode)  # the writer leaves the palette out, so only the indexes are known
    image = import_extra("PIL.Image", "images").frombytes(mode, (width, height), pixels)
    (image.convert("RGB") if mode in ("HSV", "YCbCr") else image).save(file, "TIFF")
    return file.getvalue()
