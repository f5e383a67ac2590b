"""The pipeline as it was at some point of a run: with the length and the excluded rows of that time.

A stage lasts from one such change to the next. Each stage is bound anew, and takes over the last one's cursors.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from plait.core import Op, SourcePath, Transform, from_step
from plait.errors import ConfigError, StateError
from plait.loader.history import History
from plait.ops.mix import Mix
from plait.ops.pack import Pack
from plait.ops.read import Read
from plait.sources.row_set import RowSet


class _Excluded(NamedTuple):
    first: tuple[str, ...]  # when the epoch began
    later: tuple[tuple[int, str], ...]


class Stages:
    def __init__(self, pipeline: Op) -> None:
        self.pipeline = pipeline  # as the user gave it
        self._made = lru_cache(4)(self._make)  # the runtime knows blocks by the objects in a pipeline

    def at(self, history: History, start: int, since: int) -> Op:
        """In the epoch that begins at `start`, with the changes up to `since`."""
        excluded = tuple(
            (
                chain.path,
                _Excluded(
                    tuple(rows for tick, rows in chain.excluded if tick <= start),
                    tuple(each for each in chain.excluded if start < each[0] <= since),
                ),
            )
            for chain in history.chains
            if chain.excluded
        )
        length = from_step(history.lengths, since)[0][1] if history.lengths else None
        return self._made(length, excluded) if length or excluded else self.pipeline

    def _make(self, length: int | None, excluded: tuple[tuple[SourcePath, _Excluded], ...]) -> Op:
        try:
            return _rebuilt(self.pipeline, (), length, dict(excluded))
        except ConfigError as error:
            raise StateError(f"With rows excluded during an epoch, this pipeline is streaming. {error}") from None


def _rebuilt(op: Op, path: SourcePath, length: int | None, excluded: Mapping[SourcePath, _Excluded]) -> Op:
    """Steps that stay the same are kept as they are."""
    if isinstance(op, Mix):
        sources = {name: _rebuilt(each, (*path, name), length, excluded) for name, each in op.sources.items()}
        return op if sources == op.sources else replace(op, sources=sources)
    if isinstance(op, Read) and path in excluded:
        first = RowSet.union(map(RowSet.parse, excluded[path].first))
        later = tuple((tick, RowSet.parse(rows)) for tick, rows in excluded[path].later)
        return op if first == op.excluded else replace(op, excluded=first, excluded_later=later)
    if not isinstance(op, Transform):
        return op
    upstream = _rebuilt(op.upstream, path, length, excluded)
    if isinstance(op, Pack) and length not in (None, op.packer.length):
        return replace(op, upstream=upstream, packer=replace(op.packer, length=length))
    return op if upstream is op.upstream else replace(op, upstream=upstream)
