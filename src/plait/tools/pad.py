"""`Pad`: turns a batch's ragged columns into rectangles, in whichever format the batch has."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from plait.errors import ConfigError, DataError, flag, one_of, suggest, whole_number
from plait.loader.feed import PaddingCollate
from plait.rows.conventions import BOUNDARIES, IGNORED, SHIFTED, USE_CACHE, are_unshifted
from plait.tools.documents import is_packed, varlen_arguments
from plait.tools.names import COMPANIONS, companion, followed_by, holds_amounts, leader_of, mask_of
from plait.tools.ragged import Array, RaggedArrays, RaggedColumn, arrays_in, as_ragged, columns_of

T = TypeVar("T")


class _Column(NamedTuple):
    """A column to pad, with its settings."""

    rows: RaggedColumn
    is_masked: bool
    side: str
    length: int | None
    multiple: int | None
    truncate: str | None


@dataclass(frozen=True)
class Pad(PaddingCollate):
    """A `collate` that pads every column whose rows are lists of numbers, and passes the others through.

    `side`, `length`, `multiple`, `truncate` and `axis` take one setting or a dict by column. A column follows the one
    that it is named after, as labels and masks do their `input_ids`, unless it is named itself. Arrays with further
    axes are padded only if they are named, and so are rectangles such as embeddings. The axes other than `axis` are
    filled at their ends. The arguments are read-only attributes.

    It also takes a dict of columns from anywhere else, unless its tensors require a gradient. Dtypes are kept, but
    become int64 where the pad value does not fit. `Loader.stats` counts the tokens padded and cut.

    Args:
        pad_id: Pads token ids, and may be the EOS id. Labels get -100; floats, masks, position ids, rewards and the
            like get 0, but `special_tokens_mask` gets 1. These names may have a prefix, as in `chosen_labels`. Any
            other integers are taken for token ids.
        values: Other values to pad with, by column, such as `{"rewards": -1.0}`. None leaves a column as it is.
        side: Where the padding goes: "right", or "left" for generation.
        length: A fixed length, at most 2**26. By default a column is as long as its longest row on this rank.
        multiple: Rounds the longest row's length up to a multiple of this.
        truncate: The end, "right" or "left", to cut from a row over `length`. By default such a row is a DataError.
        axis: The axis of an array that these settings and the mask apply to. By default it is the first that varies, or
            else the first, so give it if a batch's rows can all have one shape.
        mask: Adds `attention_mask` for `input_ids`, `x_attention_mask` for `x_input_ids`, and `x_mask` for other token
            ids, waveforms and arrays `x`. A mask that the batch has is kept. Packed rows with boundaries get no
            `attention_mask`.

    Example:
        >>> plait.Pad(0)({"input_ids": [[5, 6], [7]]})
        {'input_ids': [[5, 6], [7, 0]], 'attention_mask': [[1, 1], [1, 0]]}
    """

    pad_id: int | None = None
    _: KW_ONLY
    values: Mapping[str, float | None] | None = None
    side: str | Mapping[str, str] = "right"
    length: int | Mapping[str, int] | None = None
    multiple: int | Mapping[str, int] | None = None
    truncate: str | Mapping[str, str] | None = None
    axis: int | Mapping[str, int] | None = None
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
            names = [name, leader_of(name, self._named())]
            length, multiple = _setting(self.length, names), _setting(self.multiple, names)
            if length and multiple and length % multiple:
                raise ConfigError(f"length {length} is not a multiple of {multiple}. Pass only one of them.")
            if isinstance(self.truncate, Mapping) and name in self.truncate and not length:
                raise ConfigError(f"truncate names {name!r}, which has no length to be cut to.")

    def __call__(self, batch: T) -> T:
        """The padded batch. Arrow columns come out as lists of a fixed size."""
        columns = columns_of(batch, "Pad")
        ragged = self._ragged(columns)
        # A model that gets a mask lets the documents of a row see each other. Their positions keep padding apart too.
        has_boundaries = "position_ids" in ragged and is_packed(columns)
        arrays = {name: self._padded(name, column) for name, column in ragged.items()}
        if has_boundaries and SHIFTED not in columns:
            _keep_labels_within({name: padded for name, (padded, _) in arrays.items()})
        for name, column in ragged.items():
            _check_one_rate(name, columns)
            padded, real = arrays[name]
            columns[name] = column.rows.restore(padded)
            is_masked = self.mask and column.is_masked and not (has_boundaries and name == "input_ids")
            if is_masked and mask_of(name) not in columns:
                columns[mask_of(name)] = column.rows.restore(real.astype(np.int64))
        if SHIFTED in columns and "labels" in columns:
            columns[SHIFTED] = columns["labels"]
        if has_boundaries:
            columns.pop("attention_mask", None)
        if isinstance(batch, pa.Table):
            return pa.table(columns)  # type: ignore[no-any-return]
        if has_boundaries:
            positions = columns["position_ids"]
            columns.setdefault(USE_CACHE, positions.new_zeros(()).bool() if hasattr(positions, "new_zeros") else False)
            columns |= varlen_arguments(positions)
        return columns  # type: ignore[return-value]

    def counts(self, batch: Any) -> tuple[int, int]:
        """How many tokens padding a batch would add, and how many it would cut.

        Args:
            batch: A dict of columns or an Arrow table, not yet padded.

        Example:
            >>> plait.Pad(0, length=3, truncate="right").counts({"input_ids": [[1, 2, 3, 4], [5]]})
            (2, 1)
        """
        ragged = self._ragged(columns_of(batch, "Pad"))
        tokens = {name: each.rows.lengths for name, each in ragged.items() if _holds_tokens(name, each.rows)}
        added = cut = 0
        for name, column in ragged.items():
            # A column with the lengths of a token column, such as its labels, is not counted a second time.
            if name in tokens or not any(np.array_equal(column.rows.lengths, each) for each in tokens.values()):
                room = _width(name, column) - column.rows.lengths
                added += int(room[room > 0].sum())
                cut -= int(room[room < 0].sum())
        return added, cut

    def _padded(self, name: str, column: _Column) -> tuple[Array, Array]:
        """The column and its mask."""
        lengths, width, flat = column.rows.lengths, _width(name, column), column.rows.flat()
        if column.truncate and lengths.max(initial=0) > width:
            flat = flat[_uncut(lengths, width, column.truncate)]
        real = np.arange(width) < lengths[:, None]  # [rows, width]
        if column.side == "left":
            real = real[:, ::-1]
        padded = _filled(name, (*real.shape, *flat.shape[1:]), self._value(name, column.rows), flat.dtype)
        padded[real] = flat
        if isinstance(column.rows, RaggedArrays):
            padded = np.ascontiguousarray(np.moveaxis(padded, 1, 1 + column.rows.axis))
        return padded, real

    def _named(self) -> list[str]:
        settings = (getattr(self, argument) for argument in _CHECKS)
        return [name for setting in settings if isinstance(setting, Mapping) for name in setting]

    def _ragged(self, columns: dict[str, Any]) -> dict[str, _Column]:
        named, found = self._named(), dict[str, RaggedColumn]()
        for name in named:
            if name not in columns:
                raise ConfigError(f"Pad names {name!r}, which the batch lacks. {suggest(name, columns)}")
        for name, column in columns.items():
            if (self.values or {}).get(name, 0) is None or (name == SHIFTED and "labels" in columns):
                continue
            expected = name in named or name.endswith("input_ids") or leader_of(name, columns) is not None
            if rows := as_ragged(name, column, expected, columns):
                found[name] = rows
            elif name in named:
                found[name] = self._with_further_axes(name, column)
        if not found and all(len(each) for each in columns.values() if isinstance(each, list)):
            raise ConfigError(
                f"Pad found no lists of numbers in {list(columns)}. Tokenize first. "
                "To pad arrays with further axes, name their column, as in values={name: 0}."
            )
        return {name: self._with_settings(name, found, columns) for name in found}

    def _with_settings(self, name: str, found: dict[str, RaggedColumn], columns: dict[str, Any]) -> _Column:
        """It takes the side of the column that it follows, and its other settings if the two go token by token."""
        rows, sides, others = found[name], [name], [name]
        while leader := followed_by(sides[-1], columns, found):
            if others == sides and (companion(sides[-1]) or np.array_equal(rows.lengths, found[leader].lengths)):
                others.append(leader)
            sides.append(leader)
        is_signal = not (len(sides) > 1 or companion(name) or holds_amounts(name))
        is_masked = _holds_tokens(name, rows) or is_signal or isinstance(rows, RaggedArrays)
        settings = (_setting(each, others) for each in (self.length, self.multiple, self.truncate))
        return _Column(rows, is_masked, _setting(self.side, sides) or "right", *settings)

    def _with_further_axes(self, name: str, column: Any) -> RaggedArrays:
        """One axis is padded like a list. Each other one is filled up to the largest in the batch."""
        arrays, restore = arrays_in(name, column)
        shapes = np.array([each.shape for each in arrays])
        varying = np.flatnonzero(np.ptp(shapes, axis=0)).tolist()
        if (axis := _setting(self.axis, [name])) is not None:
            if not -shapes.shape[1] <= axis < shapes.shape[1]:
                raise ConfigError(f"axis={axis} is no axis of {name!r}, whose rows have {shapes.shape[1]}.")
            varying = [axis % shapes.shape[1]]
        elif not varying:
            self._check_first_axis(name, shapes[0])
        first = min(varying, default=0)
        arrays = [np.moveaxis(each, first, 0) for each in arrays]
        dtype = np.result_type(*{each.dtype for each in arrays})

        def flat() -> Array:
            shape = shapes[:, first].sum(), *np.delete(shapes.max(0), first)
            whole = _filled(name, shape, self._value(name, rows), dtype)
            for array, part in zip(arrays, np.split(whole, shapes[:, first].cumsum()), strict=False):
                part[tuple(map(slice, array.shape))] = array
            return whole

        rows = RaggedArrays(shapes[:, first], dtype.kind in "iu", flat, restore, first)
        return rows

    def _check_first_axis(self, name: str, shape: Array) -> None:
        """Where no axis varies, the first is padded, unless a longer one may be what `length` is for."""
        if (length := _setting(self.length, [name])) and any(shape[0] < size <= length for size in shape[1:]):
            raise ConfigError(
                f"All rows of {name!r} have the shape {tuple(shape.tolist())} here, which does not show the axis to "
                f"pad. Name it, as in axis={{{name!r}: 0}} or -1."
            )

    def _value(self, name: str, rows: RaggedColumn) -> Any:
        if self.values and name in self.values:
            return self.values[name]
        if not _holds_tokens(name, rows):
            return COMPANIONS.get(companion(name), 0) if rows.integers else 0
        if self.pad_id is None:
            raise ConfigError(
                f"Pad needs a pad_id for {name!r}. If that column does not hold token ids, give it a value "
                f"of its own with values={{{name!r}: 0}}, or None to leave it as it is."
            )
        return self.pad_id


def _keep_labels_within(arrays: dict[str, Array]) -> None:
    """Labels that were copied from the tokens after `pack` know nothing of its boundaries."""
    ids, labels = arrays.get("input_ids"), arrays.get("labels")
    if ids is None or labels is None or ids.shape != labels.shape or labels.dtype.kind != "i":
        return
    if are_unshifted(ids, labels):
        for marker in arrays.keys() & BOUNDARIES:  # each is 0 at some tokens that are no targets
            labels[arrays[marker] == 0] = IGNORED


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
    "axis": lambda name, value: whole_number(name, value, -64),
}


def _check_one_rate(name: str, columns: Mapping[str, Any]) -> None:
    """`decode_audio` gives each recording's rate, unless it was told one."""
    if (column := columns.get(f"{name}_sample_rate")) is None:
        return
    rates = column.to_pylist() if isinstance(column, pa.ChunkedArray) else column
    if len(found := sorted({int(rate) for each in rates if each is not None for rate in np.ravel(each)})) > 1:
        raise DataError(
            f"The recordings in {name!r} are at {found[0]:,} Hz and at {found[-1]:,} Hz, so they cannot be one array. "
            "Pass sample_rate to decode_audio."
        )


def _holds_tokens(name: str, rows: RaggedColumn) -> bool:
    return rows.integers and not companion(name) and not holds_amounts(name)


def _setting(setting: Any, names: Sequence[str | None]) -> Any:
    """That of the first of these columns which has one."""
    if not isinstance(setting, Mapping):
        return setting
    return next((setting[name] for name in names if name in setting), None)


def _width(name: str, column: _Column) -> int:
    longest = int(column.rows.lengths.max(initial=0))
    if column.length is None:
        return longest + -longest % (column.multiple or 1)
    if longest > column.length and not column.truncate:
        raise DataError(
            f"Row {column.rows.lengths.argmax()} of the batch has {longest} values in {name!r}, more than "
            f'Pad\'s length of {column.length}. Raise the length, or pass truncate="right" or "left".'
        )
    return column.length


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
