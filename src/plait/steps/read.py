"""Reading a source: in file order or shuffled, whole or a range of it, and all its rows or those that an index kept."""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from functools import cached_property

from plait.core import Context, Indexed, Step, Traits
from plait.sources.base import Source
from plait.sources.extent import Extent
from plait.sources.index import RowIndex
from plait.steps.fetcher import Fetcher, RowFetcher


@dataclass(frozen=True, eq=False)
class Read(Step):
    source: Source
    start: int
    stop: int
    shuffle: bool = False
    window: int | None = None
    index: RowIndex | None = None  # with one, `start` and `stop` count the rows that it kept

    @staticmethod
    def whole(source: Source) -> Read:
        return Read(source, 0, int(source.block_rows.sum()))

    @cached_property
    def extent(self) -> Extent:
        return Extent(self.source, self.index, self.start, self.stop)

    def derive(self) -> Traits:
        size = self.stop - self.start
        columns = {field.name: field.type for field in self.source.schema}
        measured = "input_ids" if self.index is None and self.source.block_tokens is not None else None
        return Traits(columns, size, size, shuffled=self.shuffle, remote=self.source.remote, measured=measured)

    def tokens(self) -> int | None:
        """The tokens in a pass, where they are known. With an index, they are those of the rows at its step."""
        return None if self.extent.tokens is None else int(self.extent.tokens.sum())

    def data(self) -> str:
        """What a saved state knows of the rows."""
        return f"{self._size()}, {self.source.fingerprint}" + (
            f", index {self.index.fingerprint}" if self.index else ""
        )

    def describe(self) -> str:
        return f"read{self._shuffling()}"

    def explain(self) -> str:
        return f"read({self.source.name}: {self._size()}){self._shuffling()}"

    def _size(self) -> str:
        stored, count = int(self.source.block_rows.sum()), self.source.file_count
        total = self.index.rows if self.index else stored
        part = "" if self.stop - self.start == total else f"{self.start:,} to {self.stop:,} of "
        files = f"{count:,} file{'s' * (count > 1)}, " if count else ""
        return f"{files}{part}{total:,} rows" + (f" kept of {stored:,}" if total < stored else "")

    def _shuffling(self) -> str:
        return f" shuffle(window={self.window})" if self.shuffle else ""

    def losses(self) -> Mapping[str, int]:
        return {**self.source.losses, "bad_records": self.source.skipped}

    def shuffled(self, window: int | None) -> Step:
        return self if self.shuffle else replace(self, shuffle=True, window=window)

    def sliced(self, start: int, stop: int | None) -> Step:
        if self.shuffle:
            return super().sliced(start, stop)
        end = self.stop if stop is None else min(self.stop, self.start + stop)
        return replace(self, start=min(self.start + start, end), stop=end)

    def project(self, names: Set[str]) -> Step:
        kept = [name for name in self.source.schema.names if name in names]
        return self if len(kept) == len(self.source.schema) else replace(self, source=self.source.select(kept))

    def pool_rows(self) -> int | None:
        """How many of its rows the shuffle pools; None in file order.

        `window` counts stored rows, so that the memory it takes does not grow when an index keeps few of them.
        """
        if not self.shuffle or self.window is None:
            return self.stop - self.start if self.shuffle else None
        return max(1, self.window * self.index.rows // max(1, self.index.stored_rows)) if self.index else self.window

    def bind(self, context: Context) -> Indexed:
        size, fetcher = self.stop - self.start, RowFetcher(Fetcher(self.extent, context), self.pool_rows(), context)
        return Indexed(size, fetcher.fetch, lambda rows: {context.path: rows / size if size else 0.0})
