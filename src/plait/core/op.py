"""An op: an immutable description of one operation of a pipeline, and what is known of it before it runs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import pyarrow as pa

from plait.core.context import Context, SourcePath, name_of
from plait.core.meaning import Meaning
from plait.core.protocols import STARVED_PASSES, Bound
from plait.core.schedule import Entries
from plait.errors import ConfigError, DataError, suggest
from plait.rows import Column, Rows

Columns = Mapping[str, "pa.DataType | None"]  # None for a type that a user's function decides


class Shuffling(NamedTuple):
    """The arguments of `shuffle`."""

    window: int | str | None
    by_file: bool


@dataclass(frozen=True)
class Traits:
    columns: Columns | None  # None after a user's function
    source_rows: int | None  # in one pass over the sources below; None for an iterable
    size: int | None = None  # the rows that it gives, if finite and known
    endless: bool = False
    indexed: bool = True
    shuffled: bool = False
    packed: bool = False
    length_column: str | None = None  # the column whose length is known for each row, as long as the rows are indexed
    lengths: Entries | None = None  # of its rows in tokens, if all of one step are equally long
    gaps: bool = False  # as long as it is indexed, some of its positions are excluded; `size` counts those too
    scheduled: bool = False  # it has weights that change by step
    by_batch: str | None = None  # the op that arranges whole batches, if any
    meaning: Meaning = field(default_factory=Meaning)
    # These two decide only how many lanes are read at once. Lanes of pure Python would just contend for the GIL.
    releases_gil: bool = False  # much of its work is in native code
    remote: bool = False  # it waits for a network

    @property
    def resized(self) -> bool:
        """Whether the length of its rows has a Schedule."""
        return self.lengths is not None and len(self.lengths.values) > 1

    @property
    def typed(self) -> bool:
        return self.columns is not None and all(dtype is not None for dtype in self.columns.values())


class Op(ABC):
    """Subclasses are frozen dataclasses that check their arguments in `__post_init__`."""

    @cached_property
    def traits(self) -> Traits:
        return self.derive()

    @abstractmethod
    def derive(self) -> Traits:
        """Works out `traits`."""

    @property
    def planned(self) -> bool:
        """Whether it can give references, and so say which rows come without reading any."""
        return False

    @abstractmethod
    def describe(self) -> str:
        """All that decides this op's rows. Saved states hold this text, so it must never change."""

    def explain(self) -> str:
        """The same for people."""
        return self.describe()

    @abstractmethod
    def bind(self, context: Context) -> Bound:
        """Makes the op ready to give one epoch's rows. It reads nothing and starts nothing."""

    def shuffled(self, how: Shuffling) -> Op:
        """The same pipeline with its sources shuffled. An op that allows this passes the call to its input."""
        raise ConfigError(f"shuffle cannot come after {self.explain()}. Use shuffle_buffer(size) here.")

    def sliced(self, start: int, stop: int | None) -> Op:
        raise ConfigError(
            f"take and skip choose a range of a source in file order, so they cannot come after {self.explain()}. "
            "Put them straight after the source, or end the run with Loader(steps=)."
        )

    def project(self, names: Set[str]) -> Op:
        """The same rows, with perhaps only these columns, so that the others need not be fetched or decoded.

        The caller keeps the result, because the runtime knows blocks by their source object.
        """
        return self

    def chain(self) -> list[Op]:
        """The ops from the source or mix that this one follows, up to itself."""
        return [self]

    def passes(self, path: SourcePath, times: float) -> dict[SourcePath, float]:
        """About how often each source is gone over when this op's rows are read to their end so many times."""
        return {path: times}

    def losses(self) -> Mapping[str, int]:
        """By counter: what this op is known in advance to leave out or add. No cursor counts it again."""
        return {}

    def all_losses(self) -> Counter[str]:
        """The `losses` of the whole pipeline."""
        return sum((Counter(op.losses()) for _, chain in self.walk() for op in chain), Counter())

    @cached_property
    def depth(self) -> int:
        """About how deeply the calls that read it are nested."""
        return max((2 + branch.depth for branch in self.branches().values()), default=0)

    def branches(self) -> Mapping[str, Op]:
        return {}

    def sides(self) -> Sequence[Op]:
        """The pipelines whose columns it adds to its rows. They are not its sources, so `walk` leaves them out."""
        return ()

    def all_sides(self) -> list[Op]:
        """The `sides` of every op in the pipeline, and those of the sides in turn."""
        sides = [side for _, chain in self.walk() for op in chain for side in op.sides()]
        return [each for side in sides for each in (side, *side.all_sides())]

    def at_most(self, rows: int) -> int:
        """So many of its rows or, if they end sooner, about as many as there are."""
        if self.traits.endless or self.traits.source_rows is None:  # an iterable may never end
            return rows
        return min(rows, self.traits.size or max(op.traits.size or 0 for _, chain in self.walk() for op in chain))

    def check_buffer(self, name: str, rows: int) -> None:
        """Refuses an op that would hold too many of its rows at once."""
        if self.at_most(rows) > 2**27 or rows > 2**63 - 1:
            raise ConfigError(f"{name} would hold over {2**27:,} rows at a time. Lower that number.")

    def walk(self, path: SourcePath = ()) -> Iterator[tuple[SourcePath, list[Op]]]:
        """Every chain of the pipeline with its path, a mix before its sources."""
        chain = self.chain()
        yield path, chain
        for name, branch in chain[0].branches().items():
            yield from branch.walk((*path, name))


@dataclass(frozen=True, eq=False)
class Transform(Op):
    """An op with one input."""

    upstream: Op

    def chain(self) -> list[Op]:
        return [*self.upstream.chain(), self]

    @cached_property
    def depth(self) -> int:
        return self.upstream.depth + (1 if isinstance(self, RowWise) else 2)

    def passes(self, path: SourcePath, times: float) -> dict[SourcePath, float]:
        return self.upstream.passes(path, times)

    def need_columns(self, names: Iterable[str]) -> None:
        known = self.upstream.traits.columns
        for name in names:
            if known is not None and name not in known:
                raise self._missing(name, known)

    def column(self, rows: Rows, name: str) -> Column:
        """For columns that a user's function made, which `need_columns` could not see."""
        if name not in rows.columns:
            raise self._missing(name, rows.columns)
        return rows.columns[name]

    def advice_for_missing(self, name: str) -> str:
        return "Call tokenize first." if name == "input_ids" else ""

    def _missing(self, name: str, known: Iterable[str]) -> ConfigError:
        parts = f"{self.explain()} needs a column {name!r}.", self.advice_for_missing(name), suggest(name, known)
        return ConfigError(" ".join(filter(None, parts)))

    def refuse_after_batches(self) -> None:
        """For an op that moves rows or changes their number."""
        if maker := self.upstream.traits.by_batch:
            raise ConfigError(f"{self.explain()} would break up the batches of {maker}. Put it before that.")

    def refuse_after_lengths(self) -> None:
        """For an op that holds rows back."""
        if self.upstream.traits.resized:
            raise ConfigError(
                f"{self.explain()} would hold rows of one length when the next begins, so it cannot follow a pack with "
                "a Schedule. Put it before pack, or leave it out."
            )

    def refuse_after_schedule(self) -> None:
        """For an op that changes the number of rows."""
        if self.upstream.traits.scheduled:
            raise ConfigError(
                f"A Schedule counts steps, so {self.explain()} cannot change the row count after the mix. "
                "Filter, pack and repeat each source first, then mix."
            )


@dataclass(frozen=True, eq=False)
class RowWise(Transform):
    """One row in, one row out."""

    @abstractmethod
    def change(self, context: Context) -> Callable[[Rows], Rows]:
        """The function to apply. Several lanes may call it at once."""

    @cached_property
    def planned(self) -> bool:
        return self.upstream.planned

    def columns(self) -> Columns | None:
        return None

    def length_column(self) -> str | None:
        """An op that cannot change the lengths of the input's `length_column` gives that column's name."""
        return None

    def source_of(self, name: str) -> str | None:
        """The input column that the op passes on unchanged as `name`, or None if it makes or may change that."""
        return None

    def meaning(self) -> Meaning:
        """An op that makes tokens or labels says so here."""
        return self.upstream.traits.meaning.within(self.columns())

    def derive(self) -> Traits:
        traits, columns = self.upstream.traits, self.columns()
        same = traits.packed or (columns or {}).get("input_ids") == (traits.columns or {}).get("input_ids")
        traits = replace(traits, columns=columns, meaning=self.meaning(), length_column=self.length_column())
        return traits if same else replace(traits, lengths=None)

    def bind(self, context: Context) -> Bound:
        return self.upstream.bind(context).then(self.change(context))

    def shuffled(self, how: Shuffling) -> Op:
        return replace(self, upstream=self.upstream.shuffled(how))

    def sliced(self, start: int, stop: int | None) -> Op:
        return replace(self, upstream=self.upstream.sliced(start, stop))


class StarvationGuard:
    """Stops an op that reads on and on from endless data and gets nothing out of it."""

    def __init__(self, op: Transform, context: Context, lane: int) -> None:
        traits = op.upstream.traits
        self._endless, self._rows = traits.endless, traits.source_rows or 0
        self._what = f"{op.explain()} of {name_of(context.path)!r}, in lane {lane},"

    def check(self, wasted_rows: int, latest: Rows) -> None:
        """Takes how many rows have been read since the last that gave anything, and the latest of them."""
        if not (self._endless and wasted_rows):
            return
        self._rows = max(self._rows, int(latest.origins.row.max(initial=0)))  # the only sign of an iterable's size
        if wasted_rows > max(100_000, STARVED_PASSES * self._rows):
            raise DataError(
                f"{self._what} has given nothing for pass after pass ({wasted_rows:,} rows). Check that it "
                "keeps any rows; if they lie in only a part of the data, shuffle the source."
            )
