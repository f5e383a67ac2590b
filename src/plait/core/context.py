"""A run: what the steps of a pipeline share while one epoch of it is read."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from plait.errors import DataError, PlaitError, RowError, located
from plait.order.grouping import offsets_of
from plait.order.hashing import Ints, key_of
from plait.rows.table import ROW, SOURCE, Rows
from plait.runtime.blocks import BlockStore
from plait.runtime.turns import Turns
from plait.sources.base import Place

T = TypeVar("T")

SourcePath = tuple[str, ...]  # a source's names through the mixes
WeightPhases = list[tuple[int, dict[str, float]]]  # (first step, weights by name)
Clock = Callable[[int, int], int]  # (lane, step) -> the rows that the lane has taken from here by that step
Share = Callable[[int, int], int]  # (lane, a mix's offset) -> the rows that it has taken from this source


class Retired(NamedTuple):
    """A source that a saved state knew and the pipeline no longer has."""

    size: int | None
    fields: tuple[tuple[SourcePath, str], ...]  # of its cursor, if it is streaming


@dataclass(frozen=True)
class History:
    """All that decides the order, besides the pipeline."""

    seed: int = 0
    lanes: int = 1
    batch_sizes: Sequence[tuple[int, int]] = ((0, 1),)  # (first step, size)
    weights: Mapping[SourcePath, WeightPhases] = field(default_factory=dict)  # a mix left out has its own
    retired: Mapping[SourcePath, Retired] = field(default_factory=dict)
    drop_last: bool = False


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


class Stopped(Exception):
    """Unwinds a background thread whose loader has been closed."""


@dataclass(frozen=True)
class Context:
    history: History
    store: BlockStore
    epoch: int
    batches: BatchSchedule
    path: SourcePath = ()
    clock: Clock | None = None  # None where a later step makes it depend on the data
    share: Share | None = None  # of the mix that this is a source of
    sources: list[tuple[SourcePath, Places]] = field(default_factory=list)  # origins name a source by its index
    stopping: threading.Event = field(default_factory=threading.Event)
    turns: Turns = field(default_factory=Turns)
    resources: ExitStack = field(default_factory=ExitStack)

    @staticmethod
    def start(history: History, epoch: int = 0, first_step: int = 0, memory: int | None = None) -> Context:
        batches = BatchSchedule(history.batch_sizes, first_step)
        context = Context(history, BlockStore(memory), epoch, batches)
        context.resources.callback(context.store.close)
        return context.timed_by(lambda _, step: batches.position(step) // history.lanes)

    @property
    def lanes(self) -> int:
        return self.history.lanes

    @property
    def first_step(self) -> int:
        return self.batches.first_step

    def key(self, *purpose: int | str) -> int:
        return key_of(self.history.seed, self.epoch, key_of(*self.path), *purpose)

    def timed_by(self, clock: Clock | None) -> Context:
        return replace(self, clock=clock)

    def add_source(self, source: Places) -> int:
        self.sources.append((self.path, source))
        return len(self.sources) - 1

    def close(self) -> None:
        self.stopping.set()
        self.resources.close()

    @contextmanager
    def locate_errors(self, rows: Rows, first: int = 0) -> Iterator[None]:
        """Gives a failed row's error its file and line. The error counts from row `first`."""
        try:
            yield
        except RowError as error:
            origin = rows.origins.firsts(0)[first + error.index]
            (place,) = self.sources[origin[SOURCE]][1].places([int(origin[ROW])])
            where = str(place) if rows.origins.bounds is None else f"the packed row that starts in {place}"
            kind = DataError if error.__cause__ is None else PlaitError
            raise located(kind, where, error.reason) from error.__cause__


def name_of(path: SourcePath) -> str:
    """A source's name for people. A lone source is called "data"."""
    return "/".join(path) or "data"
