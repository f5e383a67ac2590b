"""Reading a pipeline without a loader: one lane, seed 0, from the start."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from plait.core.context import Context
from plait.core.gaps import without_gaps
from plait.core.op import Op
from plait.core.protocols import Indexed
from plait.errors import ConfigError
from plait.order.mixer import NEVER
from plait.rows import Rows
from plait.runtime.runtime import Runtime

_MOST_ROWS = 4096
_MOST_BYTES = 32 * 2**20


def read_whole(op: Op, limit: int | None = None) -> Iterator[Rows]:
    """The rows, a few at first and then many at a time."""
    return (rows for _, rows in _read(op, limit))


def read_dicts(op: Op, limit: int | None = None) -> Iterator[dict[str, Any]]:
    for context, rows in _read(op, limit):
        with context.runtime.blocks.watching(), context.locate_errors(rows):
            dicts = rows.plain_dicts()
        yield from dicts


def _read(op: Op, limit: int | None) -> Iterator[tuple[Context, Rows]]:
    with closing(Runtime()) as runtime:
        stream = op.bind(context := Context(runtime)).stream(context)
        reader = stream.open(0, 0, stream.start())
        count, total, stop = 1, 0, min(NEVER if limit is None else limit, _rows_of_first_length(op))
        while True:
            with runtime.blocks.watching():
                rows = reader.read(min(count, stop - total))[0]
            if not len(rows):
                break
            yield context, rows
            total += len(rows)
            # Rows may have been far larger on their way, as when pictures are decoded, mixed and then made small.
            size, runtime.made_bytes = max(1, rows.nbytes, runtime.made_bytes), 0
            count = max(1, min(2 * count, _MOST_ROWS, count * _MOST_BYTES // size))
        if total == stop != limit and len(reader.peek(1)):
            raise ConfigError(f"The length of these rows changes after {total:,}. Only a Loader follows its Schedule.")


def _rows_of_first_length(op: Op) -> int:
    if not (op.traits.lengths and op.traits.resized):
        return NEVER
    unit, ((_, length), (count, _), *_) = op.traits.lengths
    return int(-(-count // length) if unit == "tokens" else count)


def size_of(op: Op) -> int | None:
    """The number of rows, where it can be known without reading them."""
    if op.traits.size is not None and not op.traits.gaps:
        return op.traits.size
    if op.traits.endless or op.traits.scheduled or op.traits.resized:
        return None
    with closing(Runtime()) as runtime:
        context = Context(runtime, references=True, dry=True)
        bound = without_gaps(op.bind(context), context)
        if bound.size is not None or not op.planned:
            return bound.size
        stream, size = bound.stream(context), 0
        reader = stream.open(0, 0, stream.start())
        while count := len(reader.read(_MOST_ROWS)[0]):
            size += count
        return size


def is_indexed(op: Op) -> bool:
    """Whether any batch follows from its step alone. Only binding can tell for certain, and that starts nothing."""
    if not op.traits.gaps or not op.traits.indexed:
        return op.traits.indexed
    bound = op.bind(Context(Runtime()))
    return isinstance(bound, Indexed) and (bound.gaps is None or bound.size is not None)


def positions_in(op: Op, runtime: Runtime) -> int | None:
    """The number of rows with the excluded ones, where binding tells it."""
    if op.traits.size is not None or op.traits.scheduled:
        return op.traits.size
    return op.bind(Context(runtime).timed_by(None if op.traits.gaps else lambda _, at: at)).size
