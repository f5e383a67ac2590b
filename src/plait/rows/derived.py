"""The originals of Python objects that were made from a typed view, such as those that a user's function returns.

A function may change such objects in place, or run in another process. So they are matched with the view by value, and
only when `original` is called. A list or dict that equals one of the same row's view is written like that one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from plait.order.hashing import Ints
from plait.rows.column import Column
from plait.rows.json_values import fits_json, holds, text_if_possible
from plait.rows.objects import ObjectColumn
from plait.rows.originals import ColumnWithOriginals, has_originals


def with_originals(name: str, result: ObjectColumn, inputs: Mapping[str, Column]) -> Column:
    """A column that a function made from `inputs`. Whatever it has passed on unchanged keeps its original."""
    if not any(map(has_originals, inputs.values())) or not _has_dicts(result):
        return result
    sources = [
        column
        for key, column in sorted(inputs.items(), key=lambda item: item[0] != name)
        # Another column that holds bytes, such as images, is too large to keep for this.
        if _has_dicts(column.bare()) and (key == name or column.dtype is None or fits_json(column.dtype))
    ]
    return ColumnWithOriginals.of(result, Derived(result, sources)) if sources else result


def _has_dicts(column: Column) -> bool:
    if isinstance(column, ObjectColumn):
        return any(map(_is_nested, column.values))
    return holds(column.dtype, pa.StructType | pa.JsonType)


def _is_nested(value: Any) -> bool:
    """Goes by a list's first item, since it may be a long list of tokens."""
    while isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, dict)


@dataclass(eq=False, slots=True)
class Derived(Column):
    objects: ObjectColumn
    inputs: Sequence[Column]  # the likeliest comes first

    def __len__(self) -> int:
        return len(self.objects)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.inputs)

    def take(self, rows: Ints) -> Derived:
        return Derived(self.objects.take(rows), [each.take(rows) for each in self.inputs])

    def slice(self, start: int, stop: int) -> Derived:
        return self.take(np.arange(start, stop))

    def arrow(self) -> pa.Array:
        return self.objects.arrow()

    def compact(self) -> Derived:
        return Derived(self.objects, [each.compact() for each in self.inputs])

    def original(self) -> list[Any]:
        values, originals = self.objects.to_list(), self.inputs[0].original()
        texts, views = map(text_if_possible, values), map(text_if_possible, self.inputs[0].to_list())
        changed = [row for row, (text, view) in enumerate(zip(texts, views, strict=True)) if not text or text != view]
        if changed:
            inputs = [each.take(np.array(changed)) for each in self.inputs]
            pairs = zip(*(zip(each.to_list(), each.original(), strict=True) for each in inputs), strict=True)
            for row, cells in zip(changed, pairs, strict=True):
                originals[row] = _Parts(cells).restored(values[row])
        return originals


class _Parts:
    """Every list and dict of one row, as a function saw it and as it was written."""

    def __init__(self, cells: Iterable[tuple[Any, Any]]) -> None:
        self._originals: list[Any] = []  # each comes after the parts within it
        self._places: dict[bytes | None, list[int]] = defaultdict(list)  # in `_originals`, by the view's JSON text
        self._added: set[str] = set()  # the keys that the schema filled with nulls
        self._last = -1
        for view, original in cells:
            self._note(view, original)

    def _note(self, view: Any, original: Any) -> None:
        if isinstance(view, dict) and isinstance(original, dict):
            self._added |= view.keys() - original.keys()
            for key, each in view.items():
                self._note(each, original.get(key))
        elif isinstance(view, list) and isinstance(original, list):
            for each, part in zip(view, original, strict=True):
                self._note(each, part)
        else:
            return
        self._places[text_if_possible(view)].append(len(self._originals))
        self._originals.append(original)

    def restored(self, value: Any) -> Any:
        if not isinstance(value, dict | list):
            return value
        if (text := text_if_possible(value)) and (places := self._places.get(text)):
            # `{}` and `{"city": null}` have one view. Such twins are matched in the order in which they came.
            self._last = next((place for place in places if place > self._last), places[0])
            return self._originals[self._last]
        if isinstance(value, list):
            return list(map(self.restored, value))
        return {key: self.restored(each) for key, each in value.items() if each is not None or key not in self._added}
