"""The pipeline as it was at some point of a run: with the length and the excluded rows of that time.

A stage lasts from one such change to the next. Each stage is bound anew, and takes over the last one's cursors.
"""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from plait.core import Op, SourcePath, from_step
from plait.errors import ConfigError, StateError
from plait.loader.history import History
from plait.ops.pack import Pack
from plait.ops.read import Read
from plait.ops.shuffle_buffer import BufferedShuffle
from plait.plan.form import Form
from plait.plan.plan import Plan
from plait.sources.row_set import RowSet


class _Excluded(NamedTuple):
    path: SourcePath
    first: tuple[str, ...]  # when the epoch began
    later: tuple[tuple[int, str], ...]


class Stages:
    def __init__(self, plan: Plan) -> None:
        self.plan, form = plan, plan.form
        self._made = lru_cache(4)(self._make)  # the runtime knows blocks by the objects in a pipeline
        self._buffered = {path for path in form.mixes if any(type(op) is BufferedShuffle for op in form.lineage(path))}

    def starts(self, history: History, start: int) -> list[int]:
        """The ticks at which stages begin. New weights begin one too, under a buffer that leaves out excluded rows."""
        excluding = [tick for chain in history.chains for tick, _ in chain.excluded if tick > start]
        mixes = [chain for chain in history.chains if chain.path in self._buffered] if excluding else []
        return sorted({*history.stages(), *(at for mix in mixes for at, _ in mix.weights if at > min(excluding))})

    def at(self, history: History, start: int, since: int) -> Form:
        """In the epoch that begins at `start`, with the changes up to `since`."""
        excluded = tuple(
            _Excluded(
                chain.path,
                tuple(rows for tick, rows in chain.excluded if tick <= start),
                tuple(each for each in chain.excluded if start < each[0] <= since),
            )
            for chain in history.chains
            if chain.excluded
        )
        length = from_step(history.lengths, since)[0][1] if history.lengths else None
        return self._made(length, excluded) if length or excluded else self.plan.form

    def _make(self, length: int | None, excluded: tuple[_Excluded, ...]) -> Form:
        by_path = {each.path: each for each in excluded}

        def change(path: SourcePath, _: Op, op: Op) -> Op:
            if isinstance(op, Read) and path in by_path:
                first = RowSet.union(map(RowSet.parse, by_path[path].first)) - op.passed_over
                later = tuple((tick, RowSet.parse(rows)) for tick, rows in by_path[path].later)
                return op if first == op.excluded else replace(op, excluded=first, excluded_later=later)
            if isinstance(op, Pack) and length not in (None, op.packer.length):
                return replace(op, packer=replace(op.packer, length=length))
            return op

        try:
            return self.plan.form.rebuilt(change)
        except ConfigError as error:
            raise StateError(f"With rows excluded during an epoch, this pipeline is streaming. {error}") from None
