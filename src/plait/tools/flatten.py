"""`Flatten`: joins a batch's documents into one row without padding, in whichever format the batch has."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from plait.core import Traits
from plait.errors import ConfigError, DataError, suggest
from plait.loader.feed import PaddingCollate
from plait.rows.buffers import to_arrow
from plait.rows.conventions import IGNORED, SHIFTED, USE_CACHE, VALID, refuse_other_masks
from plait.tools.documents import VARLEN, edges_of, starts_in
from plait.tools.ragged import Array, RaggedColumn, as_ragged, columns_of

T = TypeVar("T")

_PER_TOKEN = ("input_ids", "labels", "position_ids", "attention_mask")


@dataclass(frozen=True)
class Flatten(PaddingCollate):
    """A `collate` that joins a batch's documents into one row, as transformers' DataCollatorWithFlattening does.

    It gives `input_ids`, `labels`, `position_ids`, `cu_seq_lens_q` and `_k`, `max_length_q` and `_k`, and
    `use_cache=False`. Other columns with a number for each token are joined too, and the rest pass through. Packed rows
    need boundaries. In an Arrow table, which has one row, each other column becomes a list.

    Without labels, it makes them from `input_ids`. Labels are -100 on each document's first token, on padding, where
    a `loss_mask` is 0, and in the rows that `last="pad"` adds. An `attention_mask` is dropped with the tokens that it
    masks, since a model that gets one lets the documents see each other.

    Example:
        >>> batch = plait.Flatten()({"input_ids": [[5, 6], [7, 8]]})
        >>> batch["input_ids"], batch["labels"], batch["position_ids"]
        ([[5, 6, 7, 8]], [[-100, 6, -100, 8]], [[0, 1, 0, 1]])
    """

    def __call__(self, batch: T) -> T:
        """The joined batch. An Arrow table comes out with one row, in which a per-row column is a list."""
        columns = columns_of(batch, "Flatten")
        is_shifted = "labels" in columns and columns.pop(SHIFTED, None) is not None
        columns.pop(USE_CACHE, None)
        refuse_other_masks(columns)
        ragged = _per_token(columns)
        ids = ragged["input_ids"]
        flat = {name: column.flat() for name, column in ragged.items()}
        rows = np.repeat(np.arange(len(ids.lengths)), ids.lengths)  # each token's row
        # A mask is applied here and not passed on, since a model that gets one lets the documents see each other.
        if "attention_mask" in flat:
            kept = flat.pop("attention_mask") != 0
            flat, rows = {name: values[kept] for name, values in flat.items()}, rows[kept]
        flat |= {name: flat[name].astype(np.int64) for name in _PER_TOKEN if name in flat}

        starts = starts_in(np.bincount(rows), flat.get("position_ids"))
        edges, longest = edges_of(starts)
        if not is_shifted:
            flat["labels"] = _labels(flat, starts)
        flat.setdefault("position_ids", np.arange(len(rows)) - np.repeat(edges[:-1], np.diff(edges)))
        if VALID in columns:
            valid = columns[VALID]
            flat["labels"][~np.array(valid.tolist() if hasattr(valid, "tolist") else valid, bool)[rows]] = IGNORED

        others = {name: column for name, column in columns.items() if name not in ragged}
        joined = {name: ragged.get(name, ids).restore(values[None]) for name, values in flat.items()}
        if is_shifted:
            joined[SHIFTED] = joined["labels"]
        bounds = ids.restore(edges)
        result: Any = dict(zip(VARLEN, (bounds, bounds, longest, longest), strict=True))
        if not isinstance(batch, pa.Table):
            result = joined | result | {USE_CACHE: False} | others
        else:
            result = pa.table(joined | {name: _one_row(value) for name, value in (result | others).items()})
        return result  # type: ignore[no-any-return]

    def counts(self, batch: Any) -> tuple[int, int]:
        """The tokens added and cut, as in `Pad.counts`: always none.

        Args:
            batch: Any batch.

        Example:
            >>> plait.Flatten().counts({"input_ids": [[5, 6], [7]]})
            (0, 0)
        """
        return 0, 0

    def _check(self, traits: Traits) -> None:
        may_have_them = traits.columns is None and traits.meaning.boundaries is not False
        if traits.packed and not may_have_them and "position_ids" not in (traits.columns or ()):
            raise ConfigError("Flatten cannot tell these packed rows' documents apart. Use pack(boundaries=True).")

    def _emptied(self, collated: Any) -> Any:
        """One row of no tokens, from the result for a single stand-in row."""
        if isinstance(collated, pa.Table):
            inputs = collated.drop_columns(list(VARLEN))
            lists = {name: inputs[name].combine_chunks() for name in inputs.column_names}
            return self(pa.table({name: _rows_of(column)[:0] for name, column in lists.items()}))
        tokens = len(collated["input_ids"][0])
        result = {}
        for name, value in collated.items():
            if name == USE_CACHE:
                result[name] = value
            elif name in VARLEN:
                result[name] = 0 if isinstance(value, int) else value[:1]
            elif getattr(value, "shape", None) == (1, tokens):
                result[name] = value[:, :0]
            else:
                result[name] = [[]] if name in (*_PER_TOKEN, SHIFTED) else value[:0]
        return result


def _labels(flat: dict[str, Array], starts: Array) -> Array:
    """The given ones or else the tokens, without those that no token of their own document predicts."""
    tokens, is_target = flat["input_ids"], flat.get("loss_mask", 1) != 0
    if "labels" not in flat:
        is_padding = "position_ids" in flat and flat.get("segment_ids", 1) == 0
        return np.where(starts | is_padding | ~np.asarray(is_target), IGNORED, tokens)
    labels = flat["labels"]
    if "position_ids" in flat:  # `pack` has seen to its own. Those that a function has made since may be shifted.
        if not np.all((labels == tokens) | (labels == IGNORED)):
            return labels
        is_target = is_target & (flat.get("segment_ids", 1) != 0)
    return np.where(starts | ~np.asarray(is_target), IGNORED, labels)


def _per_token(columns: Mapping[str, Any]) -> dict[str, RaggedColumn]:
    """input_ids, and the columns of numbers whose rows are as long as its rows."""
    if "input_ids" not in columns:
        raise ConfigError(f"Flatten needs 'input_ids'. Tokenize first. {suggest('input_ids', columns)}")
    if taken := [name for name in VARLEN if name in columns]:
        raise ConfigError(f"Flatten adds {taken[0]!r}, but the batch has it already. Flatten a batch only once.")
    found: dict[str, RaggedColumn] = {}
    for name in sorted(columns, key=lambda name: name != "input_ids"):
        try:
            column = as_ragged(name, columns[name], True, columns)
        except DataError:
            raise DataError(
                f"{name!r} has a missing value, which cannot be joined. Filter out such rows, or leave the column "
                "out with select_columns."
            ) from None
        if name in _PER_TOKEN and not (column and (column.integers or name == "attention_mask" or _blank(column))):
            raise ConfigError(f"Flatten needs each row of {name!r} to be a flat list of integers.")
        if column is None or (name not in _PER_TOKEN and isinstance(columns[name], list) and not columns[name]):
            continue  # a list of no rows does not show whether it would hold tokens
        wanted = found.get("input_ids", column).lengths
        if np.array_equal(column.lengths, wanted):
            found[name] = column
        elif name in _PER_TOKEN:
            raise DataError(
                f"Flatten needs one value of {name!r} for each token, but its rows have {column.lengths.tolist()} "
                f"values and those of 'input_ids' {wanted.tolist()}. Cut or extend them together."
            )
    return found


def _blank(column: RaggedColumn) -> bool:
    """Empty arrays are floats unless they were told otherwise, so their type says nothing."""
    return not column.lengths.any()


def _rows_of(column: pa.Array) -> pa.Array:
    """Undoes `_one_row`. A joined column has a fixed size, and stays a column of lists."""
    return column if isinstance(column, pa.FixedSizeListArray) else column.flatten()


def _one_row(value: Any) -> pa.Array:
    if isinstance(value, int):
        return to_arrow(np.array([value]))
    values = value.combine_chunks() if isinstance(value, pa.ChunkedArray) else value
    return pa.LargeListArray.from_arrays(to_arrow(np.array([0, len(values)])), values)
