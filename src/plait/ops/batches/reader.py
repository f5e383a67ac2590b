"""Reading batches a window at a time, with the rows that wait for a later one.

The cursor's upstream part stays at the start of the window in hand. A resume makes that window again, from the rows
that waited and the same new ones, and drops the batches that are `used`.

A window is drawn with the weights that hold at its first batch. So the input is bound anew for each change of weights,
with those alone, and every mix in it streams: its cursor then has each source's place, whatever the earlier weights.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import numpy as np

from plait.core import Context, Cursors, Marks, Reader, SourcePath, Streaming, from_step, marks_of, name_of
from plait.core.references import references
from plait.errors import StateError
from plait.ops.batches.windows import Peek, Window
from plait.ops.mix.streaming import NOTE
from plait.order.hashing import Ints
from plait.rows import Origins, Rows
from plait.rows.table import NO_ROWS

Weights = dict[SourcePath, dict[str, float]]


class Cursor(NamedTuple):
    window: int
    used: int
    before: int  # the epoch's batches before this window
    drawn: int  # the same for the window before it
    waiting: Any  # the rows that wait for this window, as JSON; or 0
    last_batch_rows: int  # that last="drop" has left out


class Batch(NamedTuple):
    """The owner of the reference that stands for a batch."""

    rows: Rows  # references
    places: Ints  # which of those it has
    size: int  # that it has if it is full


class Input(NamedTuple):
    bind: Callable[[Weights], Streaming]
    measured: Callable[[Rows], Rows]  # gives references their measures
    arrange: Callable[[Rows, Peek, Cursor], Window]
    by_source: bool  # each batch has the rows of one source
    ahead: list[int]  # the upstream fields of which a copy keeps pace with the batches, for `stats()`


class BatchReader(Reader):
    def __init__(self, source: Input, context: Context, cursor: Cursors) -> None:
        super().__init__(cursor)
        self._input, self._context = source, context
        self._weights: Weights | None = None  # that `_upstream` is bound with
        count = len(Cursor._fields)
        self._own, self._start = Cursor(*cursor[:count].tolist()), cursor[count + len(source.ahead) :].astype(np.int64)
        self._wait(source.measured(self._parsed(self._own.waiting)))
        self._check_retired()
        if context.newly_excluded:
            self._exclude()

    def more(self, wanted: int) -> tuple[Rows, Marks] | None:
        own, start, window = self._own, self._start, self._window()
        taken = len(window.rows) - len(self._waiting)
        _, upstream = self._upstream.read_from(taken or int(window.is_short))  # at the end, that counts what it dropped
        if not len(window.rows):
            self._start = self._upstream.cursor
            return None
        is_dropped = window.is_short and self._context.drop_last
        batches = [] if is_dropped else window.batches
        dropped = sum(map(len, window.batches)) if is_dropped else 0
        self._move_on(window, window.batches, len(batches), dropped, upstream(np.array([taken]))[0])
        if own.used >= len(batches):
            return NO_ROWS, self._marks

        used = np.arange(own.used, len(batches)) + 1
        cursors = np.tile(self._joined(own, start), (len(used), 1))
        cursors[:, 1], count = used, len(Cursor._fields)
        spent = taken * np.cumsum(list(map(len, batches)))[own.used :] // len(window.rows)
        cursors[:, count : count + len(self._input.ahead)] = upstream(spent)[:, self._input.ahead]
        cursors = np.vstack([cursors[:-1], self.at_end()])
        owners = np.empty(len(used), object)
        for at, each in enumerate(zip(batches[own.used :], window.sizes[own.used :], strict=True)):
            owners[at] = Batch(window.rows, *each)
        firsts = np.array([batch[0] for batch in batches[own.used :]])
        return references(window.rows.origins.take(firsts), owners), marks_of(cursors)

    def at_end(self) -> Cursors:
        return self._joined(self._own, self._start)

    def _joined(self, own: Cursor, upstream: Cursors) -> Cursors:
        values = [*own, *upstream[self._input.ahead].tolist(), *upstream.tolist()]
        return np.array(values, object if own.waiting else np.int64)

    def _weights_at(self, batches: int) -> Weights:
        tick = self._context.first_step + batches
        return {path: from_step(phases, tick)[0][1] for path, phases in self._context.weights.items()}

    def _window(self) -> Window:
        before, weights = self._weights_at(self._own.drawn), self._weights_at(self._own.before)
        if weights != self._weights:
            stream, start = self._input.bind(weights), self._start.copy()
            for at, field in enumerate(stream.fields):  # as a mix does by itself when its weights change
                if field.name == NOTE and before.get(field.path[:-1]) != weights.get(field.path[:-1]):
                    start[at] = 0
            self._weights, self._upstream = weights, stream.changed_now(self._input.measured).open(0, 0, start)
        return self._input.arrange(self._waiting, self._upstream.peek, self._own)

    def _move_on(self, window: Window, gone: list[Ints], served: int, dropped: int, start: Cursors) -> None:
        """To the next window, for which all rows wait that are not `gone`."""
        left = np.ones(len(window.rows), bool)
        left[np.concatenate([np.empty(0, np.int64), *gone])] = False
        own, rows = self._own, Rows.concat([self._paused, window.rows.take(np.flatnonzero(left))])
        waiting, self._start = self._as_text(rows.origins) if len(rows) else 0, start
        self._own = Cursor(own.window + 1, 0, own.before + served, own.before, waiting, own.last_batch_rows + dropped)
        self._wait(rows)

    def _wait(self, rows: Rows) -> None:
        """The rows of a source that has had no weight for a whole window stay out of the next, so it can be retired."""
        is_paused = np.array([self._is_paused(path) for path, _ in self._context.sources])[rows.origins.source]
        self._waiting, self._paused = (rows.take(np.flatnonzero(each)) for each in (~is_paused, is_paused))

    def _is_paused(self, path: SourcePath) -> bool:
        return not (self._is_drawn(path, self._own.drawn) or self._is_drawn(path, self._own.before))

    def _is_drawn(self, path: SourcePath, batches: int) -> bool:
        weights = self._weights_at(batches)
        return all(weights.get(path[:depth], {}).get(name) for depth, name in enumerate(path))

    def _exclude(self) -> None:
        """The window in hand is given up. Those of its rows that are neither served nor excluded wait for the next."""
        window, gone, used = Window(self._waiting, [], []), [], self._own.used
        start, drawn = self._start, self._own.drawn
        if used:
            window, drawn = self._window(), self._own.before
            taken = len(window.rows) - len(self._waiting)
            gone, start = window.batches[:used], self._upstream.read_from(taken)[1](np.array([taken]))[0]
        excluded = np.flatnonzero(self._context.among(self._context.newly_excluded, window.rows.origins))
        self._move_on(window, [*gone, excluded], used, 0, start)
        self._own = self._own._replace(drawn=drawn)
        self._wait(self._input.measured(self._parsed(self._own.waiting)))
        self.cursor = self.at_end()

    def _as_text(self, origins: Origins) -> str:
        numbers, sources = np.unique(origins.source, return_inverse=True)
        paths = [self._context.sources[number][0] for number in numbers]
        return msgspec.json.encode([paths, *(each.tolist() for each in (sources, origins.pass_, origins.row))]).decode()

    def _parsed(self, text: Any) -> Rows:
        """The rows of a source that has been retired are left out."""
        if not text:
            return NO_ROWS
        paths, *fields = msgspec.json.decode(text, type=tuple[list[SourcePath], list[int], list[int], list[int]])
        numbers = {path: number for number, (path, _) in enumerate(self._context.sources)}
        sources, passes, rows = np.array(fields, np.int64)
        origins = Origins.of(0, passes, rows)
        origins.source[:] = np.array([numbers.get(path, -1) for path in paths])[sources]
        retired = [path for path in paths if path not in numbers and not self._is_paused(path)]
        if retired and self._own.used and not self._input.by_source:
            raise _still_needed(min(retired))
        return references(origins.take(np.flatnonzero(origins.source >= 0)))

    def _check_retired(self) -> None:
        for path in self._context.retired if self._own.used else ():
            if self._is_drawn(path, self._own.before):
                raise _still_needed(path)


def _still_needed(path: SourcePath) -> StateError:
    return StateError(
        f'The batches that are planned already have rows of "{name_of(path)}", so it cannot be retired yet. Keep it '
        "with a weight of 0 until they have been served, which takes a few hundred steps at most."
    )
