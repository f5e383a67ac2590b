"""What a loader was asked for, as far as that decides the order."""

from __future__ import annotations

from dataclasses import dataclass

from plait.core import Entries, Op
from plait.loader.changes import new_history
from plait.loader.history import History
from plait.loader.ranks import Rank
from plait.plan.measurements import Measuring
from plait.plan.plan import Decided, Plan, plan_of
from plait.runtime.runtime import Runtime


@dataclass(frozen=True)
class Request:
    pipeline: Op
    sizes: Entries  # of the global batch
    seed: int
    lanes: int | None
    rank: Rank
    last: str | None
    stop: int | None
    measure: bool

    @property
    def batch_sizes(self) -> list[int]:
        return [size for _, size in self.sizes.values]

    @property
    def measuring(self) -> Measuring:
        return Measuring(self.rank.rank, self.rank.world_size, self.measure)

    def draft(self, lanes: int) -> Plan:
        """A new run's plan, as far as it can be made without reading a row."""
        return plan_of(self.pipeline, Decided(lanes, self.lanes is not None))

    def plan(self, lanes: int) -> Plan:
        return plan_of(self.pipeline, Decided(lanes, self.lanes is not None), self.measuring)

    def history(self, plan: Plan, lanes: int, runtime: Runtime) -> History:
        """That of a run which begins with this plan."""
        return new_history(plan, self.seed, lanes, self.sizes, self.last == "drop", runtime)
