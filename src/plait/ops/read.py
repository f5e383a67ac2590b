"""Reading a source: in file order or shuffled, whole or a range of it, and all its rows or those that an index kept."""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from plait.core import Bound, Context, Entries, Gaps, Indexed, Op, Shuffling, SourcePath, Traits
from plait.errors import ConfigError, byte_count, counted
from plait.ops.fetcher import Fetcher, RowFetcher
from plait.ops.overflow import Overflow
from plait.order.dealing import DealtOrder
from plait.order.hashing import Ints
from plait.order.shuffle import SourceOrder
from plait.sources.base import Source
from plait.sources.extent import Extent
from plait.sources.index import RowIndex
from plait.sources.row_set import NOTHING, RowSet

DEFAULT_WINDOW = 65_536  # rows
_FEW_ROWS = 4096  # in a lane. Of so few, many lie in the blocks that it shares with its neighbours.


@dataclass(frozen=True, eq=False)
class Read(Op):
    source: Source
    start: int
    stop: int
    shuffle: bool = False
    window: int | None = None
    index: RowIndex | None = None  # with one, `start` and `stop` count the rows that it kept
    excluded: RowSet = NOTHING  # by their numbers in the source
    excluded_later: tuple[tuple[int, RowSet], ...] = ()  # more, each from a step within the epoch
    by_file: bool = False  # the shuffle permutes files, and not blocks
    # A plan sets these four. Each of the measures of its references is a column of the index, or a number.
    measures: Mapping[str, str | int] = field(default_factory=dict)
    dealt: Overflow | None = None  # lanes get equal tokens, counted in this way, and not equal rows
    is_measured: bool = False  # by the loader, whose index then lies in the cache
    passed_over: RowSet = NOTHING  # rows that were excluded when it was measured, and so are not in the index

    @staticmethod
    def whole(source: Source) -> Read:
        return Read(source, 0, int(source.block_rows.sum()))

    @cached_property
    def extent(self) -> Extent:
        return Extent(self.source, self.index, self.start, self.stop)

    @property
    def planned(self) -> bool:
        return True

    def derive(self) -> Traits:
        size = self.stop - self.start
        columns = dict(zip(self.source.schema.names, self.source.schema.types, strict=True))
        measured = "input_ids" if self.index is None and self.source.block_tokens is not None else None
        length = getattr(columns.get("input_ids"), "list_size", None)
        return Traits(
            columns,
            size,
            size,
            indexed=self.dealt is None,
            shuffled=self.shuffle,
            length_column=measured,
            lengths=Entries("steps", [(0, length)]) if length else None,
            gaps=bool(self.excluded or self.excluded_later),
            remote=self.source.remote,
        )

    def tokens(self, served: bool = False) -> int | None:
        """The tokens in a pass, where they are known. With an index, they are those of the rows where it was made.

        Those of excluded rows count, unless only the `served` ones are asked for.
        """
        blocks = self.extent.tokens
        return None if blocks is None else int((self.without_excluded(blocks, Overflow()) if served else blocks).sum())

    def without_excluded(self, tokens: Ints, overflow: Overflow) -> Ints:
        """Each block's `tokens`, less those of excluded rows."""
        if not self.excluded:
            return tokens
        extent = self.extent
        edges = extent.starts[extent.blocks.start : extent.blocks.stop + 1]
        excluded = self.excluded.count_in(edges[:-1], edges[1:])
        tokens = np.where(excluded < np.diff(edges), tokens, 0)
        for index in np.flatnonzero((excluded > 0) & (tokens > 0)).tolist():
            tokens[index] = self._spent(overflow, index).sum()
        return tokens

    def _spent(self, overflow: Overflow, index: int) -> Ints:
        """The tokens that count in each row of one of the extent's blocks."""
        extent, block = self.extent, self.extent.blocks[index]
        if extent.kept_starts[block] == extent.kept_starts[block + 1]:
            return np.empty(0, np.int64)
        tokens = overflow.kept(extent.lengths(block))
        if not self.excluded:
            return tokens
        return np.where(self.excluded.holds(extent.rows(block, extent.index and extent.index.load(block))), 0, tokens)

    def data(self) -> str:
        """What a saved state knows of the rows."""
        return f"{self._size()}, {self.source.fingerprint}" + (
            f", index {self.index.fingerprint}" if self.index else ""
        )

    def describe(self) -> str:
        return f"read{self._shuffling()}"

    def explain(self) -> str:
        excluded = f" exclude({counted(len(self.excluded), 'row')})" if self.excluded else ""
        return f"read({self.source.name}: {self._size()}){excluded}{self._shuffling()}"

    def _size(self) -> str:
        stored, count = int(self.source.block_rows.sum()), self.source.file_count
        total = self.index.rows if self.index else stored
        part = "" if self.stop - self.start == total else f"{self.start:,} to {self.stop:,} of "
        files = f"{counted(count, 'file')}, " if count else ""
        return f"{files}{part}{total:,} rows" + (f" kept of {stored:,}" if total < stored else "")

    def _shuffling(self) -> str:
        unit = ", unit=file" if self.by_file else ""
        return f" shuffle(window={self.window}{unit})" if self.shuffle else ""

    def losses(self) -> Mapping[str, int]:
        return {**self.source.losses, "bad_records": self.source.skipped}

    def shuffled(self, how: Shuffling) -> Op:
        if isinstance(window := how.window, str):  # a size. Rows that are in memory anyway are all pooled.
            size, row_bytes = byte_count("window", window), self.source.row_bytes
            window = max(1, size // row_bytes) if row_bytes else None
        if not self.shuffle:
            return replace(self, shuffle=True, window=window, by_file=how.by_file)
        if (how.window != DEFAULT_WINDOW and window != self.window) or (how.by_file and not self.by_file):
            raise ConfigError(
                f"{self.source.name} has a{self._shuffling()} already, and a source is shuffled in one way. Give each "
                "source's shuffle the settings that you want. To resume a run that had both, leave out the later one's."
            )
        return self

    def sliced(self, start: int, stop: int | None) -> Op:
        if self.shuffle:
            return super().sliced(start, stop)
        end = self.stop if stop is None else min(self.stop, self.start + stop)
        return replace(self, start=min(self.start + start, end), stop=end)

    def project(self, names: Set[str]) -> Op:
        kept = [name for name in self.source.schema.names if name in names]
        return self if len(kept) == len(self.source.schema) else replace(self, source=self.source.select(kept))

    def pool_rows(self) -> int | None:
        """How many of its rows the shuffle pools; None in file order.

        `window` counts stored rows, so that the memory it takes does not grow when an index keeps few of them.
        """
        if not self.shuffle or self.window is None:
            return self.stop - self.start if self.shuffle else None
        return max(1, self.window * self.index.rows // max(1, self.index.stored_rows)) if self.index else self.window

    def exclusions(self, context: Context) -> list[tuple[int, RowSet]]:
        """The rows to leave out here, each with the step from which that holds."""
        first = [(0, self.excluded)] if self.excluded else []
        if context.drop_after_grouping is None or not self.excluded_later:
            return [*first, *self.excluded_later]
        context.drop_after_grouping[context.path] = RowSet.union(rows for _, rows in self.excluded_later)
        return first

    @cached_property
    def file_runs(self) -> Ints | None:
        """Where each file starts among the extent's blocks, and last their count, if files are shuffled whole."""
        firsts, blocks = self.source.file_blocks(), self.extent.blocks
        if not self.by_file or firsts is None:
            return None
        return np.unique(np.subtract(firsts.clip(blocks.start, blocks.stop), blocks.start))

    def _serves_whole_blocks(self, context: Context) -> bool:
        """Whether a rank serves nearly every row of each block that it loads."""
        ranks, size = context.runtime.world_size, self.stop - self.start
        is_shared = context.lanes % ranks or context.references or size <= (self.pool_rows() or 0)
        return self.index is None and size > context.lanes * _FEW_ROWS and not (ranks > 1 and is_shared)

    def fetcher(self, context: Context, in_order: bool = False) -> Fetcher:
        source = self.source if context.decode_late else self.source.eager()
        if in_order and source.decodes_on_threads() and self._serves_whole_blocks(context):
            source = context.runtime.remembered((context.path, "eager"), source, source.eager)
        if self.by_file:  # its streams outlast the binding, or every seek and change would begin its files anew
            rows, lanes = int(source.block_rows.sum()), context.lanes
            window = rows if self.window is None or rows <= self.window else self.window // lanes
            made_from = self.source, window, lanes, context.decode_late
            source = context.runtime.remembered(
                (context.path, "streams"), made_from, partial(source.streamed, window, lanes)
            )
        return Fetcher(self.extent, source, context)

    def bind(self, context: Context) -> Bound:
        size, exclusions, fetcher = self.stop - self.start, self.exclusions(context), self.fetcher(context, True)
        made_from = context.lanes, self.pool_rows(), context.key("shuffle")
        identity = self.extent, made_from, self.dealt
        order = context.runtime.remembered((context.path, "rows"), identity, lambda: self._order(*made_from))
        rows = RowFetcher(fetcher, order, exclusions, context)
        gaps = Gaps(rows.excluded_since, [step for step, _ in exclusions], size) if exclusions else None
        bound = Indexed(size, rows.fetch, lambda count: {context.path: count / size if size else 0.0}, gaps=gaps)
        if context.references:
            measures = {key: self.measures[key] for key in context.measures}
            bound = replace(bound, fetch=partial(rows.references, measures)).then(fetcher.fetch)
        return bound if self.dealt is None else bound.in_order(context, order.lane_size)

    def _order(self, lanes: int, window: int | None, key: int) -> SourceOrder:
        arguments = self.extent.bounds(), self.file_runs, lanes, window, key
        if self.dealt is None:
            return SourceOrder(*arguments)
        tokens = self.without_excluded(self.dealt.totals(self.extent, self.data())[0], self.dealt)
        return DealtOrder(*arguments, tokens, partial(self._spent, self.dealt))


def reads_in(pipeline: Op, path: SourcePath = ()) -> dict[SourcePath, Read]:
    """All its sources but iterables."""
    return {at: head for at, (head, *_) in pipeline.walk(path) if isinstance(head, Read)}


def first_late_exclusion(pipeline: Op) -> int | None:
    """The first step within the epoch from which more rows are excluded, if there is one."""
    return min((read.excluded_later[0][0] for read in reads_in(pipeline).values() if read.excluded_later), default=None)
