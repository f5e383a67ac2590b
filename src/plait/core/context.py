"""A context: what the ops of a pipeline are told when they are bound for one epoch."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from plait.errors import DataError, PlaitError, RowError, located
from plait.order.grouping import offsets_of
from plait.order.hashing import Ints, key_of
from plait.rows import Origins, Rows
from plait.runtime.runtime import Runtime
from plait.sources.base import Place
from plait.sources.row_set import Mask, RowSet

T = TypeVar("T")

ORDER = 2  # the version of all that decides which row comes when

SourcePath = tuple[str, ...]  # a source's names through the mixes
WeightPhases = list[tuple[int, dict[str, float]]]  # (first step, weights by name)
Clock = Callable[[int, int], int]  # (lane, step) -> how many of this op's rows the lane has served by then
Share = Callable[[int, int], int]  # (lane, offset in a mix) -> how many of those rows came from this source


class Retired(NamedTuple):
    """A source that a saved state knew and the pipeline no longer has."""

    size: int | None
    fields: tuple[tuple[SourcePath, str], ...]  # of its cursor, if it is streaming
    excludes: bool  # so it needs its cursor, even if that is only an offset
    endless: bool


def from_step(phases: Sequence[tuple[int, T]], step: int) -> list[tuple[int, T]]:
    """The phases that hold from a step on, the first one starting there."""
    current = bisect_right(phases, step, key=lambda phase: phase[0]) - 1
    return [(step, phases[current][1]), *phases[current + 1 :]]


class BatchSchedule:
    """Where each step of an epoch starts. Positions count the slots of all lanes from the epoch's start."""

    def __init__(self, sizes: Sequence[tuple[int, int]], first_step: int) -> None:
        self.first_step = first_step
        self.phases = from_step(sizes, first_step)
        self._steps, self._sizes = np.array(self.phases, np.int64).T
        self._starts = offsets_of(np.diff(self._steps) * self._sizes[:-1])

    def size(self, step: int) -> int:
        return from_step(self.phases, step)[0][1]

    def position(self, step: int) -> int:
        phase = self._steps.searchsorted(step, "right") - 1
        return int(self._starts[phase]) + (step - int(self._steps[phase])) * int(self._sizes[phase])

    def step_at(self, position: int) -> int:
        return int(self.locate(np.array([position]))[0][0])

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        """Each position's step, and how far into that step it lies."""
        phase = self._starts.searchsorted(positions, "right") - 1
        steps, within = np.divmod(positions - self._starts[phase], self._sizes[phase])
        return steps + self._steps[phase], within


class Places(Protocol):
    def places(self, rows: Sequence[int]) -> list[Place]: ...


@dataclass(frozen=True)
class Context:
    """The defaults are those of reading without a loader: one lane, seed 0, a row at a time."""

    runtime: Runtime
    seed: int = 0
    lanes: int = 1
    epoch: int = 0
    batches: BatchSchedule = field(default_factory=lambda: BatchSchedule([(0, 1)], 0))
    weights: Mapping[SourcePath, WeightPhases] = field(default_factory=dict)  # a mix that is left out has its own
    retired: Mapping[SourcePath, Retired] = field(default_factory=dict)
    drop_last: bool = False
    decode_late: bool = True
    order: int = ORDER  # 1 for a run or a cache that began in 0.1 or 0.2, and goes on in the order of those
    # A mix needs a clock to turn "new weights from step t" into an offset in each lane. An op whose row count
    # depends on the data, such as a filter, binds its input with none.
    clock: Clock | None = lambda lane, step: step
    path: SourcePath = ()
    share: Share | None = None  # of the mix that this is a source of
    sources: list[tuple[SourcePath, Places]] = field(default_factory=list)  # one list for the whole pipeline
    lengths: Sequence[tuple[int, int]] = ()  # (first step, length) of packed rows in this epoch so far, if they change
    since: int = 0  # the step at which the stage began
    # An op that holds a group of rows must find the same group on resume. So the sources below it go on reading the
    # rows that were excluded during the epoch, and note them here, and that op leaves them out.
    drop_after_grouping: dict[SourcePath, RowSet] | None = None
    # The rows that the next stage excludes. A reader that is opened with them lets go of any that it has in hand.
    newly_excluded: Mapping[SourcePath, RowSet] = field(default_factory=dict)
    references: bool = False  # whoever reads these rows wants references
    measures: tuple[str, ...] = ()  # the columns that those references must have
    own_columns: bool = False  # a mix by batch is fetched from one source at a time, and so need not unite their types
    dry: bool = False  # only the cursors are wanted, so nothing will be fetched. It implies `references`

    @property
    def first_step(self) -> int:
        return self.batches.first_step

    def key(self, *purpose: int | str) -> int:
        """A random key that differs with the seed, the epoch, the source and the purpose."""
        return key_of(self.seed, self.epoch, key_of(*self.path), *purpose)

    def timed_by(self, clock: Clock | None) -> Context:
        return replace(self, clock=clock)

    def looking_at(self, measure: str | None) -> Context:
        """For the input of an op that looks at its rows: at this measure of references, or with None at values."""
        if measure is None:
            return replace(self, references=False, measures=(), dry=False)
        return replace(self, references=True, measures=(*self.measures, measure))

    def add_source(self, source: Places) -> int:
        """Gives the number by which origins name the source."""
        self.sources.append((self.path, source))
        return len(self.sources) - 1

    def among(self, rows: Mapping[SourcePath, RowSet], origins: Origins) -> Mask:
        """Which pieces come from these rows of the sources."""
        found = np.zeros(len(origins.row), bool)
        for number, (path, _) in enumerate(self.sources):
            if path in rows:
                found |= (origins.source == number) & rows[path].holds(origins.row)
        return found

    @contextmanager
    def locate_errors(self, rows: Rows, first: int = 0) -> Iterator[None]:
        """Turns a RowError into an error with the row's file and line. Its index counts from row `first`."""
        try:
            yield
        except RowError as error:
            origins, index = rows.origins.firsts(), first + error.index
            (place,) = self.sources[origins.source[index]][1].places([int(origins.row[index])])
            where = place if rows.origins.bounds is None else f"the packed row that starts in {place}"
            cause = error.__cause__
            raise located(DataError if cause is None else PlaitError, where, error.reason) from cause


def name_of(path: SourcePath) -> str:
    """A source's name for people. A lone source is called "data"."""
    return "/".join(path) or "data"
