"""Reading a pipeline without a loader: one lane, seed 0, from the start."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from plait.core.context import Context
from plait.core.step import Step
from plait.rows import Rows
from plait.runtime.runtime import Runtime

_MOST_ROWS = 4096
_MOST_BYTES = 32 * 2**20


def read_whole(step: Step, limit: int | None = None) -> Iterator[Rows]:
    """The rows, a few at first and then many at a time."""
    return (rows for _, rows in _read(step, limit))


def read_dicts(step: Step, limit: int | None = None) -> Iterator[dict[str, Any]]:
    for context, rows in _read(step, limit):
        with context.locate_errors(rows):
            dicts = rows.plain_dicts()
        yield from dicts


def _read(step: Step, limit: int | None) -> Iterator[tuple[Context, Rows]]:
    with closing(Runtime()) as runtime:
        stream = step.bind(context := Context(runtime)).stream(context)
        reader = stream.open(0, 0, stream.start())
        count, total = 1, 0
        while len(rows := reader.read(count if limit is None else min(count, limit - total))[0]):
            yield context, rows
            total += len(rows)
            count = max(1, min(2 * count, _MOST_ROWS, count * _MOST_BYTES // max(1, rows.nbytes)))


def size_of(step: Step, runtime: Runtime | None = None) -> int | None:
    """The number of rows, where it can be known without reading them. Binding alone starts nothing in a runtime."""
    if step.traits.size is not None or step.traits.scheduled:
        return step.traits.size
    return step.bind(Context(runtime or Runtime())).size
