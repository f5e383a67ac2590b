"""How `pack` packs where it was not told, which follows from what its input's columns mean."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from plait.core import Traits
from plait.ops.pack.packer import Packer
from plait.rows.buffers import is_list, numpy_dtype
from plait.rows.conventions import BOUNDARIES, refuse_other_masks


class Asked(NamedTuple):
    """The arguments that have such a default. Each is None unless it was given."""

    method: str | None = None
    columns: tuple[str, ...] | None = None
    boundaries: bool | None = None
    overflow: str | None = None

    def decided(self, packer: Packer, documents: Traits) -> tuple[str, Packer]:
        """The method, and the packer with these arguments."""
        are_chats = documents.meaning.labels == "chat" and not documents.packed
        method = self.method or ("best_fit" if are_chats else "concat")
        if self.columns is None:
            refuse_other_masks({*(documents.columns or ())} - {*packer.carry})
            targets, dtypes = _targets(documents, packer), documents.columns or {}
            if_present = tuple(name for name in targets if dtypes.get(name) is None)
            names = (name for name in targets if name not in if_present)
            packer = replace(packer, names=("input_ids", *names), if_present=if_present)
        is_whole = method == "best_fit"
        boundaries = is_whole and set(BOUNDARIES).isdisjoint(packer.names + packer.carry)
        return method, replace(
            packer,
            boundaries=boundaries if self.boundaries is None else self.boundaries,
            overflow=self.overflow or ("raise" if are_chats and is_whole else "split"),
        )

    def in_order_1(self, with_targets: bool) -> Asked:
        """As 0.1 and 0.2 decided them. Their states go on `with_targets`, which changes no row's place."""
        columns = self.columns or (None if with_targets else ("input_ids",))
        return Asked(self.method or "concat", columns, bool(self.boundaries), self.overflow or "split")


def _targets(documents: Traits, packer: Packer) -> tuple[str, ...]:
    """Those of `labels` and `loss_mask` that have a number for each token, or may have."""
    is_older = documents.meaning.labels == "before"
    if documents.columns is None:
        names = [] if is_older else ["labels", "loss_mask"]
    else:
        wanted = ["loss_mask"] if is_older else ["labels", "loss_mask"]
        names = [name for name in wanted if name in documents.columns and _may_be_numbers(documents.columns[name])]
    return tuple(name for name in names if name not in packer.carry)


def _may_be_numbers(dtype: pa.DataType | None) -> bool:
    return dtype is None or (is_list(dtype) and numpy_dtype(dtype.value_type) is not None)
