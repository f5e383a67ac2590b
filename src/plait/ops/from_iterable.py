"""Rows from any iterable of dicts."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from plait.core import Context, Cursors, Field, Marks, Op, Reader, Streaming, Traits, marks_of
from plait.errors import ConfigError, DataError, PlaitError, RowError, StateError
from plait.io.cancel import Cancelled, shielded
from plait.ops.calls import function_name
from plait.rows import Origins, Rows
from plait.rows.dicts import DictReader
from plait.sources.base import Place

_SAVE_EVERY = 256  # items between two calls of an iterable's own state_dict
_END = object()


class _Cursor(NamedTuple):
    items: int  # taken from the iterable
    saved_at: int  # how many had been when its own state was last saved
    saved: Any  # that state as JSON, or 0


@dataclass(frozen=True, eq=False)
class FromIterable(Op):
    factory: Callable[[], Iterable[Mapping[str, Any]]]
    start: int = 0
    stop: int | None = None
    # The iterable last made and its first state, to notice a factory that hands out one object again.
    latest: list[Any] = field(default_factory=lambda: [None, None])

    def derive(self) -> Traits:
        return Traits(None, None, indexed=False)

    def describe(self) -> str:
        whole = self.start == 0 and self.stop is None
        return "from_iterable" + ("" if whole else f"({self.start}:{'' if self.stop is None else self.stop})")

    def explain(self) -> str:
        return f"from_iterable({function_name(self.factory)})"

    def sliced(self, start: int, stop: int | None) -> Op:
        ends = [end for end in (self.stop, None if stop is None else self.start + stop) if end is not None]
        return replace(self, start=self.start + start, stop=min(ends, default=None))

    def places(self, rows: Sequence[int]) -> list[Place]:
        return [Place(self.explain(), row) for row in rows]

    def bind(self, context: Context) -> Streaming:
        source, dicts = context.add_source(self), DictReader("it")
        fields = tuple(Field(context.path, name) for name in _Cursor._fields)
        return Streaming(fields, lambda *where: _Items(self, context, source, dicts, *where))

    def open(self, saved: str | None, lanes: int) -> tuple[Iterator[Any], Any]:
        """An iterator, at a saved state if one is given, and the object that keeps such states, if any."""
        iterable = self.factory()
        again = iterable is self.latest[0]
        keeper: Any = iterable if _keeps_state(iterable) else None
        if again and (lanes > 1 if keeper is not None else isinstance(iterable, Iterator)):
            raise ConfigError(f"{self.explain()} gave an iterator that is in use or used up. Make a new one in it.")
        if not again:
            self.latest[:] = iterable, None if keeper is None else _saved(keeper)
        if keeper is not None and (saved or again):
            keeper.load_state_dict(json.loads(saved or self.latest[1]))
        iterator = iter(iterable)
        if keeper is None and _keeps_state(iterator):
            keeper = iterator
            if saved:
                keeper.load_state_dict(json.loads(saved))
        if saved and keeper is None:
            raise StateError(f"{self.explain()} had a state_dict when this state was saved, and has none now.")
        return iterator, keeper


class _Items(Reader):
    """Every lane goes through all the items and keeps each lanes-th. A resume replays from the last save."""

    def __init__(
        self,
        op: FromIterable,
        context: Context,
        source: int,
        dicts: DictReader,
        lane: int,
        pass_: int,
        cursor: Cursors,
    ) -> None:
        super().__init__(cursor)
        self._op, self._context, self._source, self._dicts = op, context, source, dicts
        self._lane, self._pass = lane, pass_
        self._resume_at, self._saved_at, self._saved = cursor.tolist()
        self._count: int = self._saved_at
        self._iterator: Iterator[Any] | None = None
        self._keeper: Any = None

    def more(self, wanted: int) -> tuple[Rows, Marks] | None:
        op, first, cursors = self._op, max(self._resume_at, self._op.start), []
        dicts: list[Any] = []
        with shielded() as scope:
            while len(dicts) < wanted and (item := self._next()) is not _END:
                if scope is not None and scope.cancelled:
                    raise Cancelled
                index = self._count - 1
                if index >= first and (index - op.start) % self._context.lanes == self._lane:
                    dicts.append(dict(item) if isinstance(item, Mapping) else item)  # it may reuse its dict
                    cursors.append(_Cursor(self._count, self._saved_at, self._saved))
        if self._count < self._resume_at:
            raise DataError(f"{op.explain()} ends after {self._count} items, but had {self._resume_at} before.")
        if not dicts:
            return None
        rows = Rows({}, Origins.of(self._source, self._pass, np.array([cursor.items - 1 for cursor in cursors])))
        with self._context.locate_errors(rows):
            rows = rows.with_columns(self._dicts.columns(dicts, {}))
        return rows, marks_of(np.array(cursors, object if self._saved else np.int64))

    def at_end(self) -> Cursors:
        return np.array([self._count, self._saved_at, self._saved], object if self._saved else np.int64)

    def _next(self) -> Any:
        if self._op.stop is not None and self._count >= self._op.stop:
            return _END
        try:
            if self._iterator is None:
                self._iterator, self._keeper = self._op.open(self._saved or None, self._context.lanes)
            item = next(self._iterator, _END)
            self._count += item is not _END
            if self._keeper is not None and item is not _END and self._count % _SAVE_EVERY == 0:
                self._saved_at, self._saved = self._count, _saved(self._keeper)
        except PlaitError:
            raise
        except Exception as error:
            with self._context.locate_errors(Rows({}, Origins.of(self._source, 0, np.array([self._count])))):
                raise RowError(0, f"{type(error).__name__}: {error}") from error
        return item


def _keeps_state(candidate: object) -> bool:
    return hasattr(candidate, "state_dict") and hasattr(candidate, "load_state_dict")


def _saved(keeper: Any) -> str:
    state = keeper.state_dict()
    try:
        return json.dumps(state, separators=(",", ":"), default=lambda value: value.tolist())
    except (TypeError, ValueError, AttributeError) as error:
        raise ConfigError(
            f"The state_dict of {type(keeper).__name__} is not plain JSON. To resume by replay instead, "
            "hide it behind a generator: from_iterable(lambda: (row for row in rows))."
        ) from error
