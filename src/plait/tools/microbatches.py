"""`microbatches`: cuts a batch of any type into consecutive slices, and weighs each by its target tokens."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from plait.errors import ConfigError, DataError, column_names, flag, suggest, warn, whole_number
from plait.rows.conventions import IGNORED, SHIFTED, VALID
from plait.tools.documents import VARLEN, varlen_arguments

B = TypeVar("B")
ColumnsByPath = dict[str, Any]  # by path, such as "chosen.input_ids"


class Microbatches(Sequence[B]):
    """The micro-batches of one batch, in order, and what each one's loss should weigh."""

    def __init__(self, parts: list[B], count_targets: Callable[[], list[int]]) -> None:
        self._parts = parts
        self._count_targets = count_targets

    def __len__(self) -> int:
        return len(self._parts)

    def __getitem__(self, index: Any) -> Any:
        return self._parts[index]

    def __repr__(self) -> str:
        return f"Microbatches({self._parts!r})"

    @cached_property  # counted on first use, because counting waits for the device
    def targets(self) -> list[int]:
        """Each micro-batch's number of target tokens. Fillers, and rows whose `_valid` is false, have none.

        Example:
            >>> plait.microbatches({"labels": [[-100, 2], [3, 4]]}, 1).targets
            [1, 2]
        """
        return self._count_targets()

    def weights(self, *, total: int | None = None, world_size: int | None = None) -> list[float]:
        """What to multiply each micro-batch's mean loss by, for the gradient of the whole batch's mean loss.

        Args:
            total: On several ranks, the sum of every rank's `targets`. By default it is this batch's.
            world_size: Given with `total`: the number of ranks that gradients are averaged over, as DDP and FSDP do, or
                1 if they are summed.

        Example:
            >>> plait.microbatches({"labels": [[1], [2, 3, 4]]}, 1).weights()
            [0.25, 0.75]
        """
        if (total is None) != (world_size is None):
            raise ConfigError("Pass total and world_size together; world_size=1 if gradients are summed.")
        own = sum(self.targets)
        total = own if total is None else whole_number("total, the target tokens of all ranks,", total, own)
        scale = 1 if world_size is None else whole_number("world_size", world_size)
        return [scale * targets / max(total, 1) for targets in self.targets]


def microbatches(
    batch: B,
    size: int | None = None,
    *,
    max_tokens: int | None = None,
    count: int | None = None,
    tokens: str | Iterable[str] | None = None,
    targets: str | Iterable[str] | None = None,
    shift: bool = False,
    padding: bool | None = None,
) -> Microbatches[B]:
    """A sequence of consecutive slices of a batch, in its own type, with `targets` and `weights()` for their losses.

    Give one or more of `size`, `max_tokens` and `count`. A mask's tokens are its true entries, and any other column's
    those that are not -100.

    Args:
        batch: Columns of equal length in a mapping, dataclass, tuple or Arrow table, nested at will, or a DataLoader's
            list of tensors. Scalars, strings and None go to every slice.
        size: The most rows in a micro-batch.
        max_tokens: The most tokens in a micro-batch. A longer row goes alone, with a warning.
        count: Exactly this many micro-batches; a batch that needs more is an error. If rows run out, copies of the
            first fill up, weighing 0, with `_valid` false if the batch has that column. It cuts the rows evenly or,
            with `max_tokens`, halves the largest slices.
        tokens: The columns that `max_tokens` counts: by default `attention_mask`, else `input_ids`.
        targets: The columns that weights count: by default `labels`, else the tokens, else the rows.
        shift: Whether the loss skips each row's first label, as Hugging Face's causal models do. It has no effect
            beside `shift_labels`.
        padding: What `max_tokens` counts beside the tokens. By default the padding that the rows have. With True, also
            that up to each micro-batch's longest row, for those that are padded later, but not what Pad's `multiple` or
            `length` would add. With False, none.

    Example:
        >>> list(plait.microbatches({"input_ids": [[1, 2], [3], [4, 5, 6]]}, max_tokens=3))
        [{'input_ids': [[1, 2], [3]]}, {'input_ids': [[4, 5, 6]]}]
    """
    if size is None and max_tokens is None and count is None:
        raise ConfigError("Say how to cut the batch: pass size, max_tokens or count.")
    size, max_tokens, count = (
        None if value is None else whole_number(name, value)
        for name, value in (("size", size), ("max_tokens", max_tokens), ("count", count))
    )
    flag("shift", shift)
    padding = None if padding is None else flag("padding", padding)
    is_padded_pack = isinstance(batch, dict) and VARLEN[0] in batch and len(batch.get("position_ids", ())) > 1
    if is_padded_pack:  # each part gets these for its own rows
        batch = {name: value for name, value in batch.items() if name not in VARLEN}  # type: ignore[attr-defined, assignment]
    columns = _columns(batch)
    rows = _row_count(columns)
    token_paths = _given_paths("tokens", tokens, columns) or _token_paths(columns)
    target_paths = _given_paths("targets", targets, columns) or _paths_named("labels", columns) or token_paths
    shift = shift and SHIFTED not in columns
    if shift and not target_paths:
        raise ConfigError(f"shift=True needs tokens to count: pass targets=, one of {list(columns)}.")
    for path in token_paths if rows and (tokens or max_tokens) else ():
        if not _holds_sequences(columns[path]):
            raise ConfigError(f"{path!r} has one value a row, not tokens to count. Name token ids or their mask.")

    if max_tokens is None and count and (size is None or count * size >= rows):
        edges = sorted({rows * part // count for part in range(count + 1)})
    elif max_tokens is None:
        edges = [*range(0, rows, size or 1), rows]
    elif token_paths:
        lengths = [
            _counts(columns, [path], rows).tolist() if padding is False else _widths(columns[path])
            for path in token_paths
        ]
        edges = _edges_by_tokens(list(zip(*lengths, strict=True)), max_tokens, size, bool(padding))
    else:
        raise ConfigError(f"max_tokens needs to know what to count: pass tokens=, one of {list(columns)}.")
    if count is not None:
        edges = _edges_by_count(edges, count)
    spans = list(pairwise(edges))
    fillers = count - len(spans) if count else 0

    def count_targets() -> list[int]:
        counts = _counts(columns, target_paths, rows, shift) if target_paths else np.ones(rows, np.int64)
        if VALID in columns:
            counts = counts * _counts(columns, [VALID], rows)
        return [int(counts[start:stop].sum()) for start, stop in spans] + [0] * fillers

    parts: list[Any] = [_slice(batch, start, stop) for start, stop in spans]
    if is_padded_pack:
        parts = [part | varlen_arguments(part["position_ids"]) for part in parts]
    return Microbatches(parts + [_filler(batch) for _ in range(fillers)], count_targets)


def _edges_by_tokens(lengths: list[tuple[int, ...]], max_tokens: int, size: int | None, pad: bool) -> list[int]:
    """Each row has a length for each column. With `pad`, it counts as much as the longest of its part there."""
    if max(map(sum, lengths), default=0) > max_tokens:
        warn(f"A row is longer than max_tokens={max_tokens}, so it gets a micro-batch of its own.", stacklevel=3)
    edges: list[int] = []
    held, longest = 0, tuple[int, ...]()
    for row, own in enumerate(lengths):
        if edges:
            longest = tuple(map(max, longest, own))
            held = (row + 1 - edges[-1]) * sum(longest) if pad else held + sum(own)
        if not edges or held > max_tokens or row - edges[-1] == size:
            edges.append(row)
            held, longest = sum(own), own
    return [*edges, len(lengths)]


def _edges_by_count(edges: list[int], count: int) -> list[int]:
    """Halves the largest parts until there are `count`. A filler would cost a forward pass and train nothing."""
    if len(edges) - 1 > count:
        raise ConfigError(
            f"This batch needs {len(edges) - 1} micro-batches, more than count={count}. "
            "Raise count, or the limit on size or tokens."
        )
    while len(edges) - 1 < min(count, edges[-1]):
        start, stop = max(pairwise(edges), key=lambda span: span[1] - span[0])
        edges = sorted([*edges, (start + stop + 1) // 2])
    return edges


def _map(node: Any, visit: Callable[[str, Any], Any], path: str = "") -> Any:
    """A copy of `node` with each column replaced by `visit(its path, it)`."""

    def child(key: object, value: Any) -> Any:
        return _map(value, visit, f"{path}.{key}" if path else str(key))

    if isinstance(node, pa.Table | pa.RecordBatch):
        arrays = [child(name, column) for name, column in zip(node.column_names, node.columns, strict=True)]
        return type(node).from_arrays(arrays, schema=node.schema)
    if _is_array(node):
        return visit(path, node)
    if isinstance(node, Mapping):
        items = {key: child(key, value) for key, value in node.items()}
        if not isinstance(node, MutableMapping):
            return type(node)(items)  # type: ignore[call-arg]
        clone: Any = copy.copy(node) if isinstance(node, dict) or hasattr(node, "__copy__") else type(node)()
        for key, value in items.items():
            clone[key] = value
        if getattr(node, "_encodings", None):  # a BatchEncoding's offsets and word ids, one a row
            clone._encodings = child("encodings", node._encodings)  # type: ignore[attr-defined]
        return clone
    if _is_dataclass(node):
        clone = copy.copy(node)  # not `replace`, which would run __post_init__ on its own results
        for field in dataclasses.fields(node):
            object.__setattr__(clone, field.name, child(field.name, getattr(node, field.name)))
        return clone
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return type(node)._make(map(child, node._fields, node))  # type: ignore[attr-defined]
    if not isinstance(node, list | tuple | range):
        return node
    # A tuple is a group of columns, and a list is one column. The exception is a list of arrays at the top, since
    # a DataLoader gives its batch as [inputs, labels].
    grouping = isinstance(node, tuple) and any(map(_holds_rows, node))
    if grouping or (not path and any(map(_is_array, node))):
        return type(node)(child(index, each) for index, each in enumerate(node))  # type: ignore[call-overload]
    return visit(path, node)


def _is_array(node: Any) -> bool:
    return bool(getattr(node, "shape", ())) or isinstance(node, pa.Array | pa.ChunkedArray)


def _is_dataclass(node: Any) -> bool:
    return dataclasses.is_dataclass(node) and not isinstance(node, type)


def _holds_rows(node: Any) -> bool:
    return _is_array(node) or _is_dataclass(node) or isinstance(node, Mapping | list | tuple)


def _holds_sequences(column: Any) -> bool:
    return _holds_rows(column[0].as_py() if isinstance(column, pa.Array | pa.ChunkedArray) else column[0])


def _columns(batch: Any) -> ColumnsByPath:
    columns: ColumnsByPath = {}

    def note(path: str, column: Any) -> Any:
        while path in columns:  # the keys 1 and "1", or "a.b" beside a nested "a"
            path += "'"
        columns[path] = column
        return column

    _map(batch, note)
    return columns


def _row_count(columns: ColumnsByPath) -> int:
    lengths = {path: len(column) for path, column in columns.items()}
    if not lengths:
        raise ConfigError("The batch has no column to cut: no array, tensor or list.")
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{path!r} has {length}" for path, length in lengths.items())
        flattened = "cu_seq_lens_q" in lengths
        advice = "Cut it first, and then flatten each part." if flattened else "Take out those that are not per row."
        raise DataError(f"The batch's columns differ in rows: {listed}. {advice}")
    return max(lengths.values())


def _slice(batch: B, start: int, stop: int) -> B:
    part: B = _map(batch, lambda _, column: column[start:stop])
    return part


def _filler(batch: B) -> B:
    """A copy of the first row, marked as not valid. A real row has a finite loss, which reaches every parameter."""

    def first(path: str, column: Any) -> Any:
        head = column[:1]
        if path != VALID:
            return head
        if isinstance(head, pa.Array | pa.ChunkedArray):
            return pa.array([False] * len(head))
        return head & False if _is_array(head) else [False] * len(head)

    part: B = _map(batch, first)
    return part


def _given_paths(argument: str, names: str | Iterable[str] | None, columns: ColumnsByPath) -> list[str]:
    paths = [] if names is None else list(column_names(argument, names))
    for path in paths:
        if path not in columns:
            raise ConfigError(f"{argument} names {path!r}, which the batch lacks. {suggest(path, columns)}")
    return paths


def _paths_named(name: str, columns: ColumnsByPath) -> list[str]:
    """The column of that name, or else the likes of chosen_labels and rejected.labels."""
    return [name] if name in columns else [path for path in columns if path.endswith((f"_{name}", f".{name}"))]


def _token_paths(columns: ColumnsByPath) -> list[str]:
    """Each column of input_ids or, where there is one, its mask, which tells padding from tokens."""
    masks = [path for path in _paths_named("attention_mask", columns) if getattr(columns[path], "ndim", 2) == 2]
    ids = _paths_named("input_ids", columns)
    return masks + [path for path in ids if path.removesuffix("input_ids") + "attention_mask" not in masks]


def _widths(column: Any) -> list[int]:
    """Per row, all its entries, be they tokens or padding."""
    if isinstance(column, pa.Array | pa.ChunkedArray):
        column = column.to_numpy(zero_copy_only=False)
    if _is_array(column) and str(column.dtype) != "object":
        return [math.prod(column.shape[1:])] * len(column)
    return [math.prod(row.shape if hasattr(row, "shape") else np.shape(row)) for row in column]


def _counts(columns: ColumnsByPath, paths: list[str], rows: int, shift: bool = False) -> npt.NDArray[np.int64]:
    """Per row, the entries that are true in a mask, or not -100 in any other column."""
    total = np.zeros(rows, np.int64)
    for path in paths if rows else ():
        column = columns[path]
        if isinstance(column, pa.Array | pa.ChunkedArray):
            column = column.to_numpy(zero_copy_only=False)
        if _is_array(column) and str(column.dtype) != "object":
            total += _count_rectangle(path, column, shift)
        else:
            rectangles = (row[None] if hasattr(row, "shape") else np.asarray([row]) for row in column)
            total += [_count_rectangle(path, row, shift)[0] for row in rectangles]
    return total


def _count_rectangle(path: str, values: Any, shift: bool) -> list[int]:
    if shift and values.ndim < 2:
        raise ConfigError(f"shift=True skips each row's first token, but {path!r} has one value a row.")
    values = values[:, 1:] if shift else values
    dtype = str(values.dtype)
    if path.endswith(("mask", "masks", VALID)) or "bool" in dtype:
        counted = values != 0
    else:
        counted = values != IGNORED if "uint" not in dtype else values == values  # -100 would wrap round
    if counted.ndim > 1:
        counted = counted.sum(tuple(range(1, counted.ndim)))
    return list(map(int, counted.tolist()))
