"""The first op for rows that a program holds: lists, tables and other libraries' datasets."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from plait.core import Op
from plait.errors import wrong
from plait.ops.map import Map
from plait.ops.read import Read
from plait.rows.buffers import to_arrow
from plait.sources.memory import TableSource
from plait.sources.tables import source_of


def op_over(rows: Any, threads: int = 0, processes: int = 0) -> Op:
    if (source := source_of(rows)) is not None:
        if threads or processes:
            name = "threads" if threads else "processes"
            raise wrong(
                name, f"{name} runs a map-style dataset's __getitem__, and these rows are a table. Give it to map."
            )
        return Read.whole(source)
    # A map-style dataset may be large or lazy, so each rank asks it only for the rows it needs.
    indices = TableSource(pa.table([to_arrow(np.arange(len(rows)))], ["index"]), type(rows).__name__)
    return Map(Read.whole(indices), _GetItem(rows), processes=processes, stack=True, threads=threads)


def is_map_style(op: Op) -> bool:
    return any(isinstance(each, Map) and isinstance(each.fn, _GetItem) for each in op.chain())


@dataclass(frozen=True)
class _GetItem:
    dataset: Any
    __name__ = "__getitem__"

    def __call__(self, row: dict[str, int]) -> Any:
        return self.dataset[row["index"]]
