"""Lanes that are dealt equal documents and spend equal tokens drift apart. One with short documents repeats early."""

from __future__ import annotations

from collections.abc import Iterator, Set
from typing import NamedTuple

import numpy as np

from plait.core import Op, SourcePath, name_of
from plait.loader.chunks import ChunkMetadata
from plait.loader.epoch import Epoch
from plait.ops.mix import Mix
from plait.ops.pack import Pack
from plait.ops.read import Read

# A rank cannot see other ranks' lanes. With this many documents in each, their tokens differ by about 1%.
_ENOUGH_DOCUMENTS = 10_000
_BY_DOCUMENTS = (
    "Its {:,} documents are dealt evenly to {:,} lanes, which spend equal tokens, so some documents are repeated "
    "early, before others have been seen. See fastest_lane_passes in stats(). In a new run, index() before shuffle, "
    'repeat and pack(method="concat") removes this; mix after packing. So does a cache() of the packed rows.'
)
_AFTER_EXCLUDING = (
    "Rows were excluded after its tokens had been dealt to the lanes, so the lanes that lose most of them end each "
    "pass early. See fastest_lane_passes in stats(). In a new run, the same exclude() from the start removes this."
)


class EarlyRepeat(NamedTuple):
    """A warning, which the feed sends ahead of the batch that it is about."""

    path: SourcePath
    message: str


class DriftWatch:
    """Goes by the passes in the rows' origins. Cursors would not do: they can lead or lag the rows served."""

    def __init__(self, epoch: Epoch, warned: Set[SourcePath]) -> None:
        lanes = epoch.context.lanes
        causes = dict(_spent_by_tokens(epoch.pipeline, (), False, lanes)) if lanes > 1 else {}
        self._watched = {
            number: (path, causes[path])
            for number, (path, _) in enumerate(epoch.context.sources)
            if path in causes and path not in warned
        }

    def check(self, chunk: ChunkMetadata) -> dict[int, list[EarlyRepeat]]:
        """The warnings that are due, by the index of their step in the chunk."""
        due: dict[int, list[EarlyRepeat]] = {}
        if not self._watched or not len(again := np.flatnonzero(chunk.origins.pass_)):
            return due
        edges = np.array(chunk.bounds) if chunk.origins.bounds is None else chunk.origins.bounds[chunk.bounds]
        numbers, firsts = np.unique(chunk.origins.source[again], return_index=True)
        indices = edges.searchsorted(again[firsts], "right") - 1
        for number, index in zip(numbers.tolist(), indices.tolist(), strict=True):
            if number in self._watched:
                path, cause = self._watched.pop(number)
                step = chunk.epoch.history.step_at(chunk.first_tick + index)
                message = f"By step {step:,}, a lane has begun another pass over {name_of(path)!r}. {cause}"
                due.setdefault(index, []).append(EarlyRepeat(path, message))
        return due


def _spent_by_tokens(op: Op, path: SourcePath, by_tokens: bool, lanes: int) -> Iterator[tuple[SourcePath, str]]:
    """The sources whose lanes drift, each with the cause. `by_tokens` says that a later step spends equal tokens."""
    for each in reversed(op.chain()):
        if isinstance(each, Mix):
            for name, source in each.sources.items():
                yield from _spent_by_tokens(source, (*path, name), by_tokens or each.options.by == "tokens", lanes)
        elif each.traits.packed and each.traits.indexed:
            return  # its rows are equally long, and are dealt evenly
        elif isinstance(each, Pack) and each.by_index:
            yield path, _AFTER_EXCLUDING
            return
        elif isinstance(each, Pack):
            by_tokens = True
        elif isinstance(each, Read) and by_tokens and each.stop - each.start < _ENOUGH_DOCUMENTS * lanes:
            yield path, _BY_DOCUMENTS.format(each.stop - each.start, lanes)
