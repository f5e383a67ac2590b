"""Packing documents whose lengths are known. Any row follows from its position, so no lane needs a cursor."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from plait.core import Context, Indexed, Late, Op, RowWise, Slots, SourcePath, Transform, from_step, name_of
from plait.core.references import references
from plait.errors import DataError
from plait.ops.index import Filtered, Index
from plait.ops.pack.assembly import Assembly
from plait.ops.pack.layout import Following, Layout
from plait.ops.pack.packer import Packer
from plait.ops.pack.totals import Totals
from plait.ops.read import Read
from plait.ops.repeat import ENDLESS_PASSES
from plait.order.grouping import distinct, groups, offsets_of, ranges
from plait.order.hashing import Ints
from plait.order.tokens import LaneCuts, Recut, Stretches, TokenOrder, Window
from plait.rows import Rows
from plait.runtime.weak import WeakValues
from plait.sources.index import LENGTH
from plait.sources.row_set import NOTHING, RowSet


class _Documents(NamedTuple):
    """Documents in the order of the stream."""

    passes: Ints
    rows: Ints  # their numbers in the source
    lengths: Ints  # before `overflow`
    ends: Ints  # the place after the last token of each


class _OpenWindow:
    """Holds a window's blocks, which start loading when it is made."""

    def __init__(self, window: Window, packing: IndexedPacking) -> None:
        self.window, self._order, self._fetcher, self._packer = window, packing.order, packing.fetcher, packing.packer
        self._left_out, extent = packing.left_out, packing.fetcher.extent
        self._numbers = (self._order.blocks(window) + extent.blocks.start).tolist()
        self.blocks = self._fetcher.open(extent.not_covered(self._numbers, packing.skipped))

    @cached_property
    def _table(self) -> Ints:
        """[the fields of _Documents, the documents that have tokens to pack]"""
        extent, loaded = self._fetcher.extent, [(number, self._fetcher.listing(number)) for number in self._numbers]
        lengths = np.concatenate([extent.lengths_in(*each) for each in loaded])
        order = self._order.documents(self.window, len(lengths))
        rows, lengths = np.concatenate([extent.rows(*each) for each in loaded])[order], lengths[order]
        kept = self._packer.kept(lengths)
        kept = np.where(self._left_out.holds(rows), 0, kept) if self._left_out else kept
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
    enough_for: tuple[object, int, int] = (None, 0, 0)  # an order, and a range of the lane's offsets in it


class Requests(NamedTuple):
    """Ranges of lanes' tokens."""

    lanes: Ints
    starts: Ints
    stops: Ints


class Located(NamedTuple):
    """The pieces of documents that answer some requests."""

    documents: _Documents
    which: Ints  # the document of each piece
    starts: Ints  # in that document
    sizes: Ints
    bounds: Ints  # of each request's pieces
    windows: list[_OpenWindow]  # which stay open as long as this is kept


class IndexedPacking:
    def __init__(
        self, pack: Transform, upstream: Op, packer: Packer, totals: Totals, context: Context, is_costly: bool
    ) -> None:
        """`upstream` is the pack's input, without the columns that are not packed."""
        read, *ops = upstream.chain()
        assert isinstance(read, Read)
        self.packer, self.totals, self._context = packer, totals, context
        self.fetcher = read.fetcher(context)
        # Rows that are excluded when an epoch begins are no part of its stream. Later ones keep their places in it.
        self.left_out, self.skipped = read.excluded, RowSet.union(rows for _, rows in read.excluded_later)
        ops = [op for op in ops if not isinstance(op, Index | Filtered) or getattr(op, "is_checked", False)]
        changes = [op.change(context) for op in ops if isinstance(op, RowWise)]
        fetch = Late((self.fetcher.fetch, *changes))
        self._assembly = Assembly(pack, replace(packer, measure=LENGTH), fetch, context, is_costly)
        self.late = Late((self._assembly.fetch,) if context.references else ())
        first_length = context.lengths[0][1] if context.lengths else packer.length
        self._size = totals.times and packer.rows_in(totals.tokens * totals.times, first_length)
        self._cuts: LaneCuts | Recut = LaneCuts(totals.tokens, totals.times, context.lanes, first_length, self._size)
        self._first_offset = 0  # of the rows that `_cuts` knows
        self._shift = cache(partial(_shift, context))
        made_from = read.stop - read.start, context.lanes, read.pool_rows(), context.key("tokens")
        self.order, self._windows = context.runtime.remembered(
            (context.path, context.dry, "tokens"),
            (pack, made_from),
            lambda: (
                TokenOrder(totals.blocks, read.file_runs, *made_from),
                WeakValues[Window, _OpenWindow](),
            ),
        )
        self._holds = context.runtime.blocks.holds[context.path, context.dry]

    def follow(self, excluded: Mapping[int, RowSet]) -> None:
        """At each step with another length or more `excluded` rows, cuts what is left of a finite stream anew."""
        context, lanes = self._context, np.arange(self._context.lanes)
        assert self._size is not None and self.totals.times
        lengths = context.lengths or [(context.first_step, self.packer.length)]
        left, length = RowSet([(0, self.totals.tokens * self.totals.times)]), lengths[0][1]
        for step in sorted({*excluded, *dict(lengths[1:])}):
            if (position := context.batches.position(step)) >= self._size:
                return
            offset = position // context.lanes
            _, *served = self._cuts.stretches(lanes, 0 * lanes, 0 * lanes + (offset - self._first_offset) * length)
            left = left - RowSet(np.column_stack(served)) - self._places_of(excluded.get(step, NOTHING))
            length = from_step(lengths, step)[0][1]
            rows = self.packer.rows_in(len(left), length)
            self._cuts, self._first_offset, self._size = (
                Recut(left.ranges(), len(lanes), length, rows),
                offset,
                position + rows,
            )

    def _places_of(self, rows: RowSet) -> RowSet:
        """Where the tokens of these documents lie in the stream. It opens only the windows that have any."""
        extent, found = self.fetcher.extent, []
        for window in self.order.windows(0, 0, self.totals.tokens * (self.totals.times or 0)) if rows else ():
            blocks = self.order.blocks(window) + extent.blocks.start
            if rows.count_in(extent.starts[blocks], extent.starts[blocks + 1]).any():
                documents = _Documents(*_OpenWindow(window, self).documents(window.start, window.stop))
                starts = documents.ends - self.packer.kept(documents.lengths)
                found.append(RowSet(np.column_stack([starts, documents.ends])[rows.holds(documents.rows)]))
        return RowSet.union(found)

    def bound(self) -> Indexed:
        return Indexed(self._size, self._fetch, self.progress, late=self.late)

    def progress(self, rows: float) -> dict[SourcePath, float]:
        totals, lanes = self.totals, self._context.lanes
        a_pass = totals.tokens / self.packer.length if totals.times is None else (self._size or 0) / totals.times
        if len(self._context.lengths) > 1 and totals.times is None:
            # Lanes differ by a row or two, so a few of them tell enough.
            shifts = list(map(self._shift, range(0, lanes, -(-lanes // 16))))
            rows += lanes * sum(shifts) / len(shifts) / self.packer.length
        return {self._context.path: rows / a_pass if a_pass else 0.0}

    def starts(self, lanes: Ints, offsets: Ints) -> Ints:
        """Where these rows begin among their lanes' tokens."""
        if not self.totals.tokens:
            raise DataError(f"{name_of(self._context.path)!r} is repeated, but has no rows with tokens. Leave it out.")
        starts = (offsets - self._first_offset) * self.packer.length
        if len(self._context.lengths) > 1 and self.totals.times is None:
            found, which = distinct(lanes)
            starts += np.array(list(map(self._shift, found.tolist())))[which]
        return starts

    def located(self, pass_: int, requests: Requests) -> Located:
        stretches = self._cuts.stretches(*requests)
        runs = [(self._open(pass_, *run), run) for run in _merged(stretches)]
        table = np.concatenate([each.documents(*run) for windows, run in runs for each in windows], axis=1)
        documents = _Documents(*table.compress(np.append(True, np.diff(table[3]) > 0), axis=1))
        first, last = (documents.ends.searchsorted(each, "right") for each in (stretches.starts, stretches.stops - 1))
        counts = last - first + 1
        which = ranges(first, counts)
        ends = documents.ends[which]
        begins = ends - self.packer.kept(documents.lengths)[which]
        low = np.maximum(stretches.starts.repeat(counts), begins)
        high = np.minimum(stretches.stops.repeat(counts), ends)
        bounds = offsets_of(counts)[stretches.which.searchsorted(np.arange(len(requests.lanes) + 1))]
        return Located(documents, which, low - begins, high - low, bounds, [each for run in runs for each in run[0]])

    def rows(self, pass_: int, requests: Requests, edges: Ints, following: Ints) -> Rows:
        """Row i is made of the requests edges[i]:edges[i + 1]. The token after it is following[i] in its lane."""
        count, (lanes, starts, stops) = len(following), requests
        if self.packer.labels:  # those tokens are asked for too, after all the rows
            lanes = np.append(lanes, lanes[edges[:-1]])
            starts, stops = np.append(starts, following), np.append(stops, following + 1)
        documents, which, starts, sizes, bounds, windows = self.located(pass_, Requests(lanes, starts, stops))
        latest = np.lexsort((stops, lanes))
        latest = latest[np.append(np.diff(lanes[latest]) > 0, True)]  # each lane's last request
        self._hold(pass_, lanes[latest], stops[latest], count * self.packer.length // len(latest))

        cut = bounds[edges[-1]]
        after = Following(np.flatnonzero(np.diff(bounds[edges[-1] :])), which[cut:], starts[cut:])
        # The windows own the documents, so that their blocks stay until those have been fetched.
        wanted = references(
            self.fetcher.origins(documents.passes, documents.rows), windows, {LENGTH: documents.lengths}
        )
        layout = Layout(wanted, which[:cut], starts[:cut], sizes[:cut], bounds[edges], after)
        return self._assembly.references(layout) if self._context.references else self._assembly.rows(layout)

    def _fetch(self, slots: Slots) -> Rows:
        asked, parts = groups(slots.passes), []
        for pass_, at in asked:
            offsets, lanes = np.divmod(slots.positions[at], self._context.lanes)
            starts = self.starts(lanes, offsets)
            stops = starts + self.packer.length
            parts.append(self.rows(pass_, Requests(lanes, starts, stops), np.arange(len(lanes) + 1), stops))
        return parts[0] if len(parts) == 1 else Rows.interleave(parts, [at for _, at in asked])

    def _open(self, pass_: int, start: int, stop: int) -> list[_OpenWindow]:
        opened = []
        for window in self.order.windows(pass_ * (self.totals.times or ENDLESS_PASSES), start, stop):
            if (found := self._windows.get(window)) is None:
                found = self._windows[window] = _OpenWindow(window, self)
                if self.order.pooled:
                    self._context.runtime.blocks.kept.update(found.blocks)
            opened.append(found)
        return opened

    def _hold(self, pass_: int, lanes: Ints, offsets: Ints, tokens: int) -> None:
        """Holds each lane's window, and reads ahead as the lane warms up: by half a window, or more if remote."""
        order, key = self.order, (self.order, pass_, self._first_offset)
        most = max(tokens, order.window_tokens) if self.fetcher.extent.source.remote else order.window_tokens // 2
        renewed = []
        for lane, offset in zip(lanes.tolist(), offsets.tolist(), strict=True):
            read, windows, (held, low, high) = old = self._holds.pop(0, lane) or _Hold(0, [])
            if held != key or not low <= offset <= high:
                ahead, windows = min(read, most), []
                renewed.append((lane, offset, offset + ahead, windows, old))  # the old windows stay open meanwhile
                low, high = offset, offset + ahead // 4
            self._holds.current[0, lane] = _Hold(read + tokens, windows, (key, low, high))
        if renewed:
            lanes, offsets, stops = np.array([each[:3] for each in renewed]).T
            stretches = self._cuts.stretches(lanes, offsets - 1, np.clip(self._cuts.sizes(lanes), offsets, stops))
            for which, *run in np.column_stack(stretches).tolist():
                renewed[which][3].extend(self._open(pass_, *run))


def _shift(context: Context, lane: int) -> int:
    """How many more tokens a lane's earlier rows had than as many rows of the present length."""
    assert context.clock is not None
    return sum(context.clock(lane, step) * (old - new) for (_, old), (step, new) in pairwise(context.lengths))


def _merged(stretches: Stretches) -> list[list[int]]:
    """The fewest ranges that have the same tokens, in order."""
    order = stretches.starts.argsort()
    starts, stops = stretches.starts[order], np.maximum.accumulate(stretches.stops[order])
    gaps = starts[1:] > stops[:-1]
    runs: list[list[int]] = np.column_stack([starts[np.append(True, gaps)], stops[np.append(gaps, True)]]).tolist()
    return runs
