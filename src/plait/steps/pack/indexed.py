"""Packing documents whose lengths are known. Any row follows from its position, so no lane needs a cursor."""

from __future__ import annotations

import weakref
from functools import cached_property
from typing import NamedTuple

import numpy as np

from plait.core import Context, Indexed, RowWise, Slots, Step, Transform, name_of
from plait.errors import DataError
from plait.order.grouping import groups, offsets_of, ranges
from plait.order.hashing import Ints
from plait.order.tokens import LaneCuts, Stretches, TokenOrder, Window
from plait.rows import Rows
from plait.steps.fetcher import Fetcher
from plait.steps.index import Index
from plait.steps.pack.packer import Following, Packer
from plait.steps.pack.totals import Totals
from plait.steps.read import Read
from plait.steps.repeat import ENDLESS_PASSES


class _Documents(NamedTuple):
    """Documents in the order of the stream."""

    passes: Ints
    rows: Ints  # their numbers in the source
    lengths: Ints  # before `overflow`
    ends: Ints  # the place after the last token of each


class _OpenWindow:
    """Holds a window's blocks, which start loading when it is made."""

    def __init__(self, window: Window, order: TokenOrder, fetcher: Fetcher, packer: Packer) -> None:
        self.window, self._order, self._fetcher, self._packer = window, order, fetcher, packer
        self._numbers = (order.blocks(window) + fetcher.extent.blocks.start).tolist()
        self.blocks = fetcher.open(self._numbers)

    @cached_property
    def _table(self) -> Ints:
        """[the fields of _Documents, the documents that have tokens to pack]"""
        extent, loaded = self._fetcher.extent, [(number, self._fetcher.listing(number)) for number in self._numbers]
        lengths = np.concatenate([extent.lengths_in(*each) for each in loaded])
        order = self._order.documents(self.window, len(lengths))
        rows, lengths = np.concatenate([extent.rows(*each) for each in loaded])[order], lengths[order]
        kept = self._packer.kept(lengths)
        table = np.array([np.full(len(rows), self.window.pass_), rows, lengths, self.window.start + kept.cumsum()])
        if table[3, -1] != self.window.stop:
            raise DataError(
                f"The documents of {extent.source.name} no longer have the tokens that were counted. Restore its "
                "files, or run `plait cache clear` and open it again."
            )
        return table if kept.all() else table.compress(kept > 0, axis=1)

    def documents(self, start: int, stop: int) -> Ints:
        """Those that have tokens in a range of the stream."""
        first, last = self._table[3].searchsorted((start, stop - 1), "right").tolist()
        return self._table[:, first : last + 1]


class _Hold(NamedTuple):
    tokens_read: int
    windows: list[_OpenWindow]


class IndexedPacking:
    def __init__(self, pack: Transform, upstream: Step, packer: Packer, totals: Totals, context: Context) -> None:
        """`upstream` is the pack's input, without the columns that are not packed."""
        read, *steps = upstream.chain()
        assert isinstance(read, Read)
        self._pack, self._packer, self._totals, self._context = pack, packer, totals, context
        self._fetcher, self._measured = Fetcher(read.extent, context), upstream.traits.measured or ""
        self._index = next((step for step in steps if isinstance(step, Index)), None)
        self._changes = [
            step.change(context) for step in steps if isinstance(step, RowWise) and step is not self._index
        ]
        self._cuts = LaneCuts(totals.tokens, totals.times, context.lanes, packer.length, totals.rows)
        self._order = TokenOrder(
            totals.blocks, read.stop - read.start, context.lanes, read.pool_rows(), context.key("tokens")
        )
        self._windows = weakref.WeakValueDictionary[Window, _OpenWindow]()
        self._holds = context.runtime.blocks.holds[context.path]
        # Each lane's last document, by its pass and end. Without it, a long one would be tokenized for every read.
        self._in_hand: dict[int, tuple[int, int, Rows]] = {}

    def bound(self) -> Indexed:
        totals, path = self._totals, self._context.path
        a_pass = totals.tokens / self._packer.length if totals.times is None else (totals.rows or 0) / totals.times
        return Indexed(totals.rows, self._fetch, lambda rows: {path: rows / a_pass if a_pass else 0.0})

    def _fetch(self, slots: Slots) -> Rows:
        if not self._totals.tokens:
            raise DataError(f"{name_of(self._context.path)!r} is repeated, but has no tokens to pack. Leave it out.")
        asked, times = groups(slots.passes), self._totals.times or ENDLESS_PASSES
        parts = [self._rows(pass_ * times, slots.positions[at]) for pass_, at in asked]
        return parts[0] if len(parts) == 1 else Rows.interleave(parts, [at for _, at in asked])

    def _rows(self, first_pass: int, positions: Ints) -> Rows:
        count, length = len(positions), self._packer.length
        offsets, lanes = np.divmod(positions, self._context.lanes)
        starts, stops = offsets * length, (offsets + 1) * length
        if self._packer.labels:  # the token that follows each row is asked for too, after all the rows
            lanes, starts, stops = np.tile(lanes, 2), np.append(starts, stops), np.append(stops, stops + 1)
        stretches = self._cuts.stretches(lanes, starts, stops)
        runs = [(self._open(first_pass, *run), run) for run in _merged(stretches)]
        latest = np.lexsort((stops, lanes))
        latest = latest[np.append(np.diff(lanes[latest]) > 0, True)]  # each lane's last request
        self._hold(first_pass, lanes[latest], stops[latest], count * length // len(latest))

        table = np.concatenate([each.documents(*run) for windows, run in runs for each in windows], axis=1)
        documents = _Documents(*table.compress(np.append(True, np.diff(table[3]) > 0), axis=1))
        first, last = (documents.ends.searchsorted(each, "right") for each in (stretches.starts, stretches.stops - 1))
        counts = last - first + 1
        which = ranges(first, counts)  # the document of each piece
        ends = documents.ends[which]
        begins = ends - self._packer.kept(documents.lengths)[which]
        low, high = (
            np.maximum(stretches.starts.repeat(counts), begins),
            np.minimum(stretches.stops.repeat(counts), ends),
        )
        bounds = offsets_of(counts)[stretches.which.searchsorted(np.arange(len(lanes) + 1))]  # of each request's pieces

        rows, at = self._fetched(first_pass, documents, lanes[latest].tolist(), which[bounds[latest + 1] - 1])
        which, starts, cut = at[which], low - begins, bounds[count]
        following = Following(np.flatnonzero(np.diff(bounds[count:])), which[cut:], starts[cut:])
        return self._packer.rows(rows, which[:cut], starts[:cut], (high - low)[:cut], bounds[: count + 1], following)

    def _open(self, first_pass: int, start: int, stop: int) -> list[_OpenWindow]:
        opened = []
        for window in self._order.windows(first_pass, start, stop):
            if (found := self._windows.get(window)) is None:
                found = self._windows[window] = _OpenWindow(window, self._order, self._fetcher, self._packer)
                if self._order.pooled:
                    self._context.runtime.blocks.kept.update(found.blocks)
            opened.append(found)
        return opened

    def _hold(self, first_pass: int, lanes: Ints, offsets: Ints, tokens: int) -> None:
        """Holds each lane's window, and reads ahead as the lane warms up: by half a window, or more if remote."""
        order, old = self._order, [self._holds.pop(0, lane) or _Hold(0, []) for lane in lanes.tolist()]
        most = max(tokens, order.window_tokens) if self._fetcher.extent.source.remote else order.window_tokens // 2
        ahead = np.minimum([hold.tokens_read for hold in old], 0 if order.pooled else most)
        stops = np.clip(self._cuts.sizes(lanes), offsets, offsets + ahead)
        holds = [_Hold(hold.tokens_read + tokens, []) for hold in old]
        for which, *run in np.column_stack(self._cuts.stretches(lanes, offsets - 1, stops)).tolist():
            holds[which].windows.extend(self._open(first_pass, *run))
        self._holds.current.update(zip([(0, lane) for lane in lanes.tolist()], holds, strict=True))

    def _fetched(self, first_pass: int, documents: _Documents, lanes: list[int], last: Ints) -> tuple[Rows, Ints]:
        """The documents' rows in some order, and where each is among them. `last` has each lane's last document."""
        at, parts = np.full(len(documents.ends), -1), list[Rows]()
        for pass_, end, row in filter(None, map(self._in_hand.get, lanes)):
            number = documents.ends.searchsorted(end)
            if pass_ == first_pass and number < len(at) and documents.ends[number] == end:
                at[number] = len(parts)
                parts.append(row)
        if len(new := np.flatnonzero(at < 0)):
            at[new] = len(parts) + np.arange(len(new))
            parts.append(self._made(*(each[new] for each in documents[:3])))
        rows = Rows.concat(parts)
        for lane, number in zip(lanes, last[:, None], strict=True):
            self._in_hand[lane] = first_pass, documents.ends[number[0]], rows.take(at[number])
        return rows, at

    def _made(self, passes: Ints, numbers: Ints, lengths: Ints) -> Rows:
        rows = self._fetcher.rows(passes, numbers)
        for change in self._changes:
            rows = change(rows)
        rows = self._packer.documents(self._pack, self._context, rows)
        if self._index:
            self._index.check(rows, self._measured, lengths, self._context)
        return rows


def _merged(stretches: Stretches) -> list[list[int]]:
    """The fewest ranges that have the same tokens, in order."""
    order = stretches.starts.argsort()
    starts, stops = stretches.starts[order], np.maximum.accumulate(stretches.stops[order])
    gaps = starts[1:] > stops[:-1]
    runs: list[list[int]] = np.column_stack([starts[np.append(True, gaps)], stops[np.append(gaps, True)]]).tolist()
    return runs
