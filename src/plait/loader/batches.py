"""Rows to batches, in the caller's format. This is where the bytes are copied, once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from operator import methodcaller
from typing import Any

import numpy as np
import pyarrow as pa

from plait.core import Traits
from plait.errors import ConfigError, import_extra
from plait.loader.ranks import Part
from plait.rows import ArrowColumn, ObjectColumn, Rows, SpanColumn
from plait.rows.arrays import each_array, is_narrow_float, varies
from plait.rows.buffers import is_list, numpy_dtype, offsets_in, to_arrow, to_numpy
from plait.rows.column import pylist
from plait.rows.conventions import SHIFTED, USE_CACHE, VALID
from plait.rows.files import FileColumn
from plait.rows.objects import UNTYPED, StackedColumn
from plait.rows.spans import Copier
from plait.rows.written import WrittenColumn

FORMATS = ("numpy", "torch", "python", "arrow")

Edges = Sequence[tuple[int, int]]  # each batch's rows

_TOKEN_NAMES = ("ids", "labels", "tokens")  # how the names of token columns end


class Formatter:
    def __init__(self, format: str, traits: Traits, pad: bool, is_collated: bool) -> None:
        """`is_collated` says that the batches go to a collate of plait's."""
        self._format, self._packed, self._pad = format, traits.packed, pad
        # What the columns mean goes into the batch wherever a model, a collate or the Trainer may be its next reader.
        self._says_shifted = traits.meaning.labels == "next" and (format == "torch" or is_collated)
        self._says_no_cache = traits.meaning.boundaries and format == "torch"
        self._wrap: Callable[[Any], Any] | None = None
        if format == "torch":
            self._wrap = import_extra("torch", "torch").from_numpy

    def nbytes(self, rows: Rows) -> int:
        """About what making these rows' batches takes. Text is copied, and the copy is then made into objects."""
        texts = [each for each in rows.columns.values() if isinstance(each, SpanColumn) and not is_list(each.dtype)]
        return rows.nbytes + sum(each.nbytes for each in texts) * (self._format != "arrow")

    def of(
        self, rows: Rows, parts: Sequence[Part], bounds: Sequence[int], in_memory: bool
    ) -> Callable[[int, int], list[Any]]:
        """Makes the batches of any range of these parts, an empty one with its stand-in row.

        Batches that are made together share their memory. Unless the rows are `in_memory`, they may have to come from
        a disk, so they are copied first, without the GIL.
        """
        if self._pad:
            if VALID in rows.columns:
                raise ConfigError(f'last="pad" adds a column {VALID!r}, but the dataset has one. Rename it.')
            valid = np.concatenate([np.arange(len(part.positions)) < part.real for part in parts])
            rows = rows.with_columns({VALID: ArrowColumn(to_arrow(valid))})
        copiers = {name: Copier(column) for name, column in rows.columns.items() if isinstance(column, SpanColumn)}

        def batches(first: int, last: int) -> list[Any]:
            start, stop = bounds[first], bounds[last]
            edges = list(pairwise(bound - start for bound in bounds[first : last + 1]))
            slab = rows.slice(start, stop).decoded(for_python=self._format != "arrow")
            if self._format == "arrow":
                is_shifted = self._says_shifted and "labels" in slab.columns
                return _tables(slab.with_columns({SHIFTED: slab.columns["labels"]}) if is_shifted else slab, edges)
            made: list[dict[str, Any]] = [{} for _ in edges]
            for name, column in slab.columns.items():
                if varies(column.dtype) or isinstance(column, FileColumn):
                    column = ObjectColumn.of(column.to_list(), column.dtype)
                if isinstance(column, ObjectColumn):
                    each = [self._objects(name, column.slice(*edge)) for edge in edges]
                elif isinstance(column, WrittenColumn):
                    values = column.to_list()
                    each = [values[slice(*edge)] for edge in edges]
                elif in_memory and name in copiers and (texts := copiers[name].long_texts(start, edges)):
                    each = texts
                elif name in copiers:
                    each = self._array(name, copiers[name].copy(start, stop, wide=True), edges, fresh=True)
                else:
                    each = self._array(name, column.arrow(), edges, fresh=False)
                for batch, values in zip(made, each, strict=True):
                    batch[name] = values
            if (self._says_shifted or self._says_no_cache) and "labels" in slab.columns:
                for batch in made:
                    self._add_meaning(batch)
            return made

        return batches

    def _add_meaning(self, batch: dict[str, Any]) -> None:
        """So that `model(**batch)` has the right loss with a Hugging Face model."""
        if self._says_shifted:
            batch.setdefault(SHIFTED, batch["labels"])
        if self._says_no_cache and "position_ids" in batch:
            from plait.loader.flags import Flags

            batch.setdefault(USE_CACHE, Flags.off(len(batch["labels"])))

    def _objects(self, name: str, column: ObjectColumn) -> Any:
        """Only numbers go through Arrow. It would change other values, such as dicts with different keys."""
        if self._format == "python":
            return column.plain()
        if type(column.values[0]) in (str, bytes):
            return column.to_list()
        if isinstance(column, StackedColumn):
            return self._wrap(column.array) if self._wrap else column.array
        if column.is_varying():
            return [each_array(self._tensor, value) for value in column.values]
        with suppress(*UNTYPED):
            array = column.by_value().arrow()
            if _is_numbers(array.type.value_type if is_list(array.type) else array.type):
                return self._narrowed(self._array(name, array, [(0, len(column))], fresh=True)[0], column)
        return column.to_list()

    def _narrowed(self, batch: Any, column: ObjectColumn) -> Any:
        """Arrow has carried bfloat16 as float32. It gets its type back, if the batch's library has that."""
        dtype = getattr(column.values[0], "dtype", None)
        if not is_narrow_float(dtype) or any(getattr(each, "dtype", None) != dtype for each in column.values):
            return batch
        if self._wrap:
            narrow = getattr(import_extra("torch", "torch"), str(dtype).removeprefix("torch."), None)
            return each_array(methodcaller("to", narrow), batch) if narrow else batch
        return each_array(methodcaller("astype", dtype), batch) if isinstance(dtype, np.dtype) else batch

    def _tensor(self, array: Any) -> Any:
        if self._wrap is None or not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
            return array
        shareable = array.flags.writeable and array.dtype.isnative and min(array.strides) >= 0
        return self._wrap(array if shareable else array.astype(array.dtype.newbyteorder("="), order="C"))

    def _array(self, name: str, array: pa.Array, edges: Edges, fresh: bool) -> list[Any]:
        """`fresh` says that nothing else refers to the array's memory, so that the caller may write to it."""
        ragged = is_list(array.type) and not isinstance(array.type, pa.FixedSizeListType)
        if self._format == "python" or not _is_numbers(array.type.value_type if ragged else array.type):
            return [pylist(array[start:stop], start) for start, stop in edges]
        offsets = offsets_in(array).tolist() if ragged else []
        values = None if array.null_count else _numbers(array.values[offsets[0] : offsets[-1]] if ragged else array)
        if values is None:  # NumPy has no missing value, so a batch with one stays a list
            if len(edges) == 1:
                return [array[slice(*edges[0])].to_pylist()]
            return [self._array(name, array[start:stop], [(0, stop - start)], fresh)[0] for start, stop in edges]

        tokens = name.endswith(_TOKEN_NAMES) or (self._packed and values.itemsize > 1)
        if self._wrap and tokens and is_list(array.type) and values.dtype.kind in "iu" and values.itemsize < 8:
            values = values.astype(np.int64)
        elif not (fresh and values.flags.writeable):
            values = values.copy()
        cuts = pairwise(offset - offsets[0] for offset in offsets) if ragged else edges
        pieces = [values[start:stop] for start, stop in cuts]
        pieces = list(map(self._wrap, pieces)) if self._wrap else pieces
        return [pieces[start:stop] for start, stop in edges] if ragged else pieces


def emptied(batch: Any) -> Any:
    """No rows, with a batch's columns, types and widths."""
    return {name: values[:0] for name, values in batch.items()} if isinstance(batch, dict) else batch[:0]


def _tables(rows: Rows, edges: Edges) -> list[pa.Table]:
    if any(isinstance(column, ObjectColumn) for column in rows.columns.values()):
        return [rows.slice(*edge).arrow() for edge in edges]
    table = rows.arrow()
    return [table.slice(start, stop - start) for start, stop in edges]


def _is_numbers(dtype: pa.DataType) -> bool:
    return _is_numbers(dtype.value_type) if isinstance(dtype, pa.FixedSizeListType) else numpy_dtype(dtype) is not None


def _numbers(array: pa.Array) -> Any:
    """An array with an axis for each level of fixed-size lists, or None if any value is missing."""
    if array.null_count:
        return None
    if not isinstance(array.type, pa.FixedSizeListType):
        return to_numpy(array)
    width = array.type.list_size
    inner = _numbers(array.values[array.offset * width : (array.offset + len(array)) * width])
    return None if inner is None else inner.reshape(len(array), width, *inner.shape[1:])
