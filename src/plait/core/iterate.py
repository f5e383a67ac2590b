"""Reading a pipeline without a loader: one lane, seed 0, from the start."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from plait.core.context import Context, History
from plait.core.step import Step
from plait.rows.table import Rows

_MOST_ROWS = 4096
_MOST_BYTES = 32 * 2**20


def read_whole(step: Step, limit: int | None = None) -> Iterator[Rows]:
    """The rows, a few at first and then many at a time."""
    return (rows for _, rows in _read(step, limit))


def read_records(step: Step, limit: int | None = None) -> Iterator[dict[str, Any]]:
    for context, rows in _read(step, limit):
        with context.locate_errors(rows):
            records = rows.plain_records()
        yield from records


def _read(step: Step, limit: int | None) -> Iterator[tuple[Context, Rows]]:
    with closing(Context.start(History())) as context:
        stream = step.bind(context).stream(context)
        reader = stream.open(0, 0, np.zeros(len(stream.fields), np.int64))
        count, total = 1, 0
        while len(rows := reader.read(count if limit is None else min(count, limit - total))[0]):
            yield context, rows
            total += len(rows)
            count = max(1, min(2 * count, _MOST_ROWS, count * _MOST_BYTES // max(1, rows.nbytes)))


def size_of(step: Step) -> int | None:
    """The number of rows, where it can be known without reading them."""
    if step.traits.size is not None or step.traits.scheduled:
        return step.traits.size
    with closing(Context.start(History())) as context:
        return step.bind(context).size
