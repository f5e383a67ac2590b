"""Telling a model where the documents of a row begin."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from plait.tools.ragged import Array, as_ragged

# Flash attention's arguments. Without them it finds documents only in a batch of one row.
VARLEN = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def starts_in(lengths: Array, position_ids: Array | None) -> Array:
    """For rows of these lengths laid end to end, whether each token begins a document."""
    starts = np.zeros(lengths.sum(), bool)
    starts[(lengths.cumsum() - lengths)[lengths > 0]] = True
    if position_ids is not None:
        starts[1:] |= np.diff(position_ids) != 1
    return starts


def edges_of(starts: Array) -> tuple[Array, int]:
    """Where each document begins and the last one ends, and the length of the longest."""
    edges = np.append(np.flatnonzero(starts), len(starts)).astype(np.int32)
    return edges, int(np.diff(edges).max(initial=0))


def is_packed(batch: Mapping[str, Any]) -> bool:
    """Whether its rows are documents with boundaries: `pack` has numbered them, or the positions begin anew."""
    if (positions := _values("position_ids", batch)) is None:
        return False
    lengths, values = positions
    if (segments := _values("segment_ids", batch)) and segments[1][:1].tolist() == [1]:
        return True
    restarts = (values == 0) & ~starts_in(lengths, None)
    if restarts.any() and (mask := _values("attention_mask", batch)) and len(mask[1]) == len(values):
        restarts &= (mask[1] != 0) & np.roll(mask[1] != 0, 1)  # or it is only where padding begins or ends
    return bool(restarts.any())


def varlen_arguments(position_ids: Any) -> dict[str, Any]:
    """For a rectangle of packed tensors. They are all tensors, so that the batch can be moved value by value."""
    if not hasattr(position_ids, "new_tensor") or len(position_ids) < 2:
        return {}
    values = position_ids.numpy(force=True)
    edges, longest = edges_of(starts_in(np.full(len(values), values.shape[1]), values.ravel()))
    edges, longest = position_ids.new_tensor(edges).int(), position_ids.new_tensor(longest)
    return dict(zip(VARLEN, (edges, edges, longest, longest), strict=True))


def _values(name: str, batch: Mapping[str, Any]) -> tuple[Array, Array] | None:
    """The lengths of a column's rows, and all its values."""
    rows = as_ragged(name, batch.get(name), True, batch)
    return None if rows is None else (rows.lengths, rows.flat())
