"""Reading a pipeline without a loader: one lane, seed 0, from the start."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from plait.core.context import Context
from plait.core.gaps import without_gaps
from plait.core.step import Step
from plait.errors import ConfigError
from plait.order.mixer import NEVER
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
        count, total, stop = 1, 0, min(NEVER if limit is None else limit, _rows_of_first_length(step))
        while len(rows := reader.read(min(count, stop - total))[0]):
            yield context, rows
            total += len(rows)
            # Rows may have been far larger on their way, as when pictures are decoded, mixed and then made small.
            size, runtime.made_bytes = max(1, rows.nbytes, runtime.made_bytes), 0
            count = max(1, min(2 * count, _MOST_ROWS, count * _MOST_BYTES // size))
        if total == stop != limit and len(reader.peek(1)):
            raise ConfigError(f"The length of these rows changes after {total:,}. Only a Loader follows its Schedule.")


def _rows_of_first_length(step: Step) -> int:
    if not (step.traits.lengths and step.traits.resized):
        return NEVER
    unit, ((_, length), (count, _), *_) = step.traits.lengths
    return int(-(-count // length) if unit == "tokens" else count)


def size_of(step: Step, runtime: Runtime | None = None) -> int | None:
    """The number of rows, where it can be known without reading them."""
    if not step.traits.gaps:
        return positions_in(step, runtime)
    if step.traits.endless or step.traits.scheduled:
        return None
    with closing(Runtime()) as runtime:
        context = Context(runtime)
        return without_gaps(step.bind(context), context).size


def positions_in(step: Step, runtime: Runtime | None = None) -> int | None:
    """The same with the excluded rows. Binding alone starts nothing in a runtime."""
    if step.traits.size is not None or step.traits.scheduled:
        return step.traits.size
    return step.bind(Context(runtime or Runtime()).timed_by(None if step.traits.gaps else lambda _, at: at)).size
