"""`Pad`: turns a batch's ragged columns into rectangles, in whichever format the batch has."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from plait.errors import ConfigError, DataError, flag, one_of, suggest, whole_number
from plait.loader.feed import PaddingCollate
from plait.rows.arrays import rows_of, shape_of
from plait.rows.buffers import is_list, numpy_dtype, offsets_in, to_arrow, to_numpy
from plait.rows.conventions import IGNORED

T = TypeVar("T")
Array = npt.NDArray[Any]

# A companion has a value for each token of input_ids. These are the endings of their names, and their pad values.
COMPANIONS = {"labels": IGNORED, "special_tokens_mask": 1} | dict.fromkeys(
    ("mask", "masks", "token_type_ids", "position_ids", "segment_ids"), 0
)


@dataclass(frozen=True)
class Pad(PaddingCollate):
    """A `collate` that pads every column whose rows are lists of numbers, and passes the others through.

    `values`, `side`, `length`, `multiple` and `truncate` take a dict by column; all but `values` also take
    one setting for every column. Labels and masks follow their `input_ids` unless they are named. Arrays with
    further axes are padded only if they are named.

    Args:
        pad_id: Pads token ids. Labels get -100; floats, masks and position ids get 0.
        values: Other values to pad with. None leaves that column as it is.
        side: Where the padding goes: "right" or "left".
        length: A fixed length. Left out, a column is as long as its longest row.
        multiple: Rounds the longest row's length up to a multiple of this.
        truncate: The end, "right" or "left", to cut from a row over `length`. Left out, that is an error.
        mask: Adds `attention_mask` for `input_ids`, and `<name>_mask` for other columns of token ids.
    """

    pad_id: int | None = None
    _: KW_ONLY
    values: Mapping[str, float | None] | None = None
    side: str | Mapping[str, str] = "right"
    length: int | Mapping[str, int] | None = None
    multiple: int | Mapping[str, int] | None = None
    truncate: str | Mapping[str, str] | None = None
    mask: bool = True

    def __post_init__(self) -> None:
        if self.pad_id is not None:
            whole_number("pad_id", self.pad_id, 0)
        flag("mask", self.mask)
        if not isinstance(self.values, Mapping | None):
            raise ConfigError(f"values must be a dict from column to pad value, not {self.values!r}.")
        for argument, check in _CHECKS.items():
            setting = getattr(self, argument)
            if isinstance(setting, Mapping):
                for name, value in setting.items():
                    check(f"{argument}[{name!r}]", value)
                object.__setattr__(self, argument, dict(setting))
            elif setting is not None or argument == "side":
                check(argument, setting)
        if self.truncate is not None and self.length is None:
            raise ConfigError("truncate needs a length to cut to. Pass length= as well.")
        for name in ("", *self._named()):
            leader = _leader(name, self._named())
            length, multiple = _setting(self.length, name, leader), _setting(self.multiple, name, leader)
            if length and multiple and length % multiple:
                raise ConfigError(f"length {length} is not a multiple of {multiple}. Pass only one of them.")
            if isinstance(self.truncate, Mapping) and name in self.truncate and not length:
                raise ConfigError(f"truncate names {name!r}, which has no length to be cut to.")

    def __call__(self, batch: T) -> T:
        """The padded batch. Arrow columns come out as lists of a fixed size."""
        columns = columns_of(batch, "Pad")
        for name, rows in self._ragged(columns).items():
            width = self._width(name, rows)
            flat = rows.flat()
            if rows.lengths.max(initial=0) > width:
                flat = flat[_uncut(rows.lengths, width, _setting(self.truncate, name, rows.leader))]
            real = np.arange(width) < rows.lengths[:, None]  # [rows, width]
            if _setting(self.side, name, rows.leader) == "left":
                real = real[:, ::-1]
            padded = _filled(name, (*real.shape, *flat.shape[1:]), self._value(name, rows), flat.dtype)
            padded[real] = flat
            columns[name] = rows.restore(padded)
            if self.mask and (_holds_tokens(name, rows) or flat.ndim > 1) and _mask_of(name) not in columns:
                columns[_mask_of(name)] = rows.restore(real.astype(np.int64))
        result: T = pa.table(columns) if isinstance(batch, pa.Table) else columns  # type: ignore[assignment]
        return result

    def counts(self, batch: Any) -> tuple[int, int]:
        """How many tokens padding `batch` would add, and how many it would cut."""
        ragged = self._ragged(columns_of(batch, "Pad"))
        tokens = {name: rows.lengths for name, rows in ragged.items() if _holds_tokens(name, rows)}
        added = cut = 0
        for name, rows in ragged.items():
            # A column with the lengths of a token column, such as its labels, is not counted a second time.
            if name in tokens or not any(np.array_equal(rows.lengths, each) for each in tokens.values()):
                room = self._width(name, rows) - rows.lengths
                added += int(room[room > 0].sum())
                cut -= int(room[room < 0].sum())
        return added, cut

    def _named(self) -> list[str]:
        settings = (getattr(self, argument) for argument in _CHECKS)
        return [name for setting in settings if isinstance(setting, Mapping) for name in setting]

    def _ragged(self, columns: dict[str, Any]) -> dict[str, RaggedColumn]:
        named = self._named()
        for name in named:
            if name not in columns:
                raise ConfigError(f"Pad names {name!r}, which the batch lacks. {suggest(name, columns)}")
        ragged = {}
        for name, column in columns.items():
            if (self.values or {}).get(name, 0) is None:
                continue
            leader = _leader(name, columns)
            expected = name in named or name.endswith("input_ids") or leader is not None
            if rows := as_ragged(name, column, expected, columns):
                rows.leader = leader
                ragged[name] = rows
            elif name in named:
                ragged[name] = self._with_further_axes(name, column)
        if not ragged and all(len(each) for each in columns.values() if isinstance(each, list)):
            raise ConfigError(
                f"Pad found no lists of numbers in {list(columns)}. Tokenize first. "
                "To pad arrays with further axes, name their column, as in values={name: 0}."
            )
        return ragged

    def _with_further_axes(self, name: str, column: Any) -> RaggedColumn:
        """Its first axis is padded like a list. Each further one is filled up to the largest in the batch."""
        arrow = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else None
        cells = column if isinstance(column, list | tuple) or np.ndim(column) else []
        if arrow is not None:
            cells = rows_of(arrow) if shape_of(arrow.type) else arrow.to_pylist()
        if any(cell is None for cell in cells):
            raise _missing_value_error(name)
        if any(getattr(cell, "requires_grad", False) for cell in cells):
            raise ConfigError(f"{name!r} would be cut off from its gradient. Detach it, or use torch's pad_sequence.")
        arrays = []
        with suppress(TypeError, ValueError, RuntimeError):
            arrays = [_joined([cell], cell) for cell in cells]
        if len({each.ndim for each in arrays}) != 1 or any(each.dtype.kind not in "biuf" for each in arrays):
            raise ConfigError(f"Pad names {name!r}, but its rows are not flat lists of numbers, or arrays of one rank.")
        shapes, dtype = np.array([each.shape for each in arrays]), np.result_type(*{each.dtype for each in arrays})

        def flat() -> Array:
            joined = _filled(name, (shapes[:, 0].sum(), *shapes[:, 1:].max(0)), self._value(name, rows), dtype)
            for array, part in zip(arrays, np.split(joined, shapes[:, 0].cumsum()), strict=False):
                part[tuple(map(slice, array.shape))] = array
            return joined

        rows = RaggedColumn(shapes[:, 0], dtype.kind in "iu", flat, _restorer(cells[0]) if arrow is None else to_arrow)
        return rows

    def _width(self, name: str, rows: RaggedColumn) -> int:
        longest = int(rows.lengths.max(initial=0))
        length: int | None = _setting(self.length, name, rows.leader)
        if length is None:
            multiple: int = _setting(self.multiple, name, rows.leader) or 1
            return longest + -longest % multiple
        if longest > length and not _setting(self.truncate, name, rows.leader):
            raise DataError(
                f"Row {rows.lengths.argmax()} of the batch has {longest} values in {name!r}, more than "
                f'Pad\'s length of {length}. Raise the length, or pass truncate="right" or "left".'
            )
        return length

    def _value(self, name: str, rows: RaggedColumn) -> Any:
        if self.values and name in self.values:
            return self.values[name]
        if not _holds_tokens(name, rows):
            return COMPANIONS.get(_companion(name), 0) if rows.integers else 0
        if self.pad_id is None:
            raise ConfigError(
                f"Pad needs a pad_id for {name!r}. If that column does not hold token ids, give it a value "
                f"of its own with values={{{name!r}: 0}}, or None to leave it as it is."
            )
        return self.pad_id


def _check_value(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Real | None):
        raise ConfigError(f"{name} must be a number, or None to leave the column as it is, not {value!r}.")


def _check_side(name: str, value: Any) -> None:
    one_of(name, value, ("right", "left"))


_CHECKS: dict[str, Callable[[str, Any], object]] = {
    "values": _check_value,
    "side": _check_side,
    "length": lambda name, value: whole_number(name, value, most=2**26),
    "multiple": lambda name, value: whole_number(name, value, most=2**26),
    "truncate": _check_side,
}


def _companion(name: str) -> str:
    return next((ending for ending in COMPANIONS if name == ending or name.endswith(f"_{ending}")), "")


def _leader(name: str, columns: Collection[str]) -> str | None:
    """The token column whose settings `name` follows, as chosen_labels follows chosen_input_ids."""
    stems = [each.removesuffix("input_ids") for each in columns if each.endswith("input_ids")]
    leaders = [f"{stem}input_ids" for stem in stems if name.startswith(stem) and _companion(name)]
    masked = (each for each in columns if _mask_of(each) == name)
    return next(masked, max(leaders, key=len, default=None))


def _mask_of(name: str) -> str:
    return name.removesuffix("input_ids") + "attention_mask" if name.endswith("input_ids") else f"{name}_mask"


def _holds_tokens(name: str, rows: RaggedColumn) -> bool:
    return rows.integers and not _companion(name)


def _setting(setting: Any, name: str, leader: str | None) -> Any:
    return setting.get(name, setting.get(leader)) if isinstance(setting, Mapping) else setting


def _uncut(lengths: Array, width: int, side: str) -> Array:
    """Which values of the joined rows are left when each row is cut to `width`."""
    kept = np.minimum(lengths, width)
    counts = [kept, lengths - kept] if side == "right" else [lengths - kept, kept]
    return np.repeat(np.tile([side == "right", side == "left"], len(lengths)), np.stack(counts, 1).ravel())


def _filled(name: str, shape: tuple[int, ...], value: Any, dtype: np.dtype[Any]) -> Array:
    if dtype.kind != "f" and not float(value).is_integer():
        raise ConfigError(f"{name!r} holds {dtype} values, so it cannot be padded with {value!r}.")
    if dtype.kind != "f" and np.array(int(value)).astype(dtype) != int(value):
        dtype = np.dtype(np.int64)  # such as -100 among unsigned ids
    return np.full(shape, value, dtype)


def columns_of(batch: Any, collate: str) -> dict[str, Any]:
    if isinstance(batch, pa.Table):
        return dict(zip(batch.column_names, batch.columns, strict=True))
    if not isinstance(batch, Mapping):
        raise ConfigError(f"{collate} takes a dict of columns or an Arrow table, not a {type(batch).__name__}.")
    return dict(batch)


@dataclass
class RaggedColumn:
    """One ragged column, seen through NumPy whatever its format."""

    lengths: Array
    integers: bool
    flat: Callable[[], Array]  # the rows, joined; not called for counting
    restore: Callable[[Array], Any]  # [rows, width], back in the column's format
    leader: str | None = None  # the column whose settings it follows


def as_ragged(name: str, column: Any, expected: bool, columns: Mapping[str, Any]) -> RaggedColumn | None:
    """None for a column to pass through. A rectangular or empty one is padded only if its name made that `expected`."""
    if isinstance(column, pa.ChunkedArray):
        return _arrow_as_ragged(name, column.combine_chunks(), expected)
    if not isinstance(column, list | tuple) and not (expected and getattr(column, "ndim", 0) == 2):
        return None
    if not len(column):
        # An empty list shows neither its dtype nor its format, so it is taken for integers in the others' format.
        like = next((each for each in columns.values() if hasattr(each, "ndim")), None)
        nothing = np.zeros(0, np.int64)
        return RaggedColumn(nothing, True, lambda: nothing, _restorer(like)) if expected else None
    rows = [row for row in column if row is not None]
    if not rows or not all(isinstance(row, list | tuple) or getattr(row, "ndim", 0) == 1 for row in rows):
        return None
    # An empty row says nothing of the type: [], np.array([]) and torch.tensor([]) all count as floats.
    filled = [row for row in rows if len(row)] or [row for row in rows if hasattr(row, "dtype")]
    first: Any = next((row for row in filled if hasattr(row, "dtype")), [])
    if hasattr(first, "detach"):
        if any(getattr(row, "requires_grad", False) for row in filled):
            raise ConfigError(f"{name!r} would be cut off from its gradient. Detach it, or use torch's pad_sequence.")
        dtype_code = "f" if first.is_floating_point() else "b" if str(first.dtype) == "torch.bool" else "i"
    elif hasattr(first, "dtype"):
        dtype_code = first.dtype.kind
    else:
        types = set(map(type, chain.from_iterable(filled)))
        if not all(issubclass(each, numbers.Real | None) for each in types) or not (types or expected):
            return None
        if type(None) in types:
            raise _missing_value_error(name)
        dtype_code = "b" if types == {bool} else "i" if all(issubclass(t, numbers.Integral) for t in types) else "f"
    if dtype_code not in "biuf":
        return None
    if len(rows) < len(column):
        raise _missing_value_error(name)
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    return RaggedColumn(lengths, dtype_code in "iu", lambda: _joined(filled, first), _restorer(first))


def _joined(rows: list[Any], like: Any) -> Array:
    if not hasattr(like, "detach"):
        return np.concatenate(rows or [np.arange(0)])
    torch = sys.modules["torch"]
    joined = torch.cat([row if hasattr(row, "detach") else torch.tensor(row, device=like.device) for row in rows])
    flat: Array = (joined.float() if str(joined.dtype) == "torch.bfloat16" else joined).numpy(force=True)
    return flat


def _restorer(like: Any) -> Callable[[Array], Any]:
    if not hasattr(like, "detach"):
        return lambda array: array if hasattr(like, "dtype") else array.tolist()
    torch = sys.modules["torch"]
    return lambda array: torch.from_numpy(array).to(
        like.device, like.dtype if like.dtype == torch.bfloat16 and array.dtype.kind == "f" else None
    )


def _arrow_as_ragged(name: str, column: Any, expected: bool) -> RaggedColumn | None:
    if not is_list(column.type) or (isinstance(column.type, pa.FixedSizeListType) and not expected):
        return None
    if (dtype := numpy_dtype(column.type.value_type)) is None:
        return None
    values = column.flatten()
    if column.null_count or values.null_count:
        raise _missing_value_error(name)
    return RaggedColumn(np.diff(offsets_in(column)), dtype.kind in "iu", lambda: to_numpy(values), to_arrow)


def _missing_value_error(name: str) -> DataError:
    return DataError(
        f"{name!r} has a missing value, which cannot be padded. Filter out such rows, or leave the column "
        f"as it is with values={{{name!r}: None}}."
    )
