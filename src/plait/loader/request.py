"""What a loader was asked for, as far as that decides the order."""

from __future__ import annotations

from dataclasses import dataclass

from plait.core import Entries, Op
from plait.loader.changes import new_history
from plait.loader.history import History
from plait.loader.limits import check_batch_size
from plait.loader.ranks import Rank
from plait.plan.lanes import choose_lanes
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

    def __post_init__(self) -> None:
        check_batch_size(self.pipeline, max(self.batch_sizes), self.last)

    @property
    def batch_sizes(self) -> list[int]:
        return [size for _, size in self.sizes.values]

    @property
    def measuring(self) -> Measuring:
        return Measuring(self.rank.rank, self.rank.world_size, self.measure)

    def draft(self, lanes: int) -> Plan:
        """A new run's plan, as far as it can be made without reading a row."""
        return plan_of(self.pipeline, Decided(lanes, self.lanes is not None))

    def begin(self, lanes: int, runtime: Runtime) -> tuple[Plan, History]:
        """A new run's plan and history. A finite pack that has become indexed can have lanes after all."""
        plan = plan_of(self.pipeline, Decided(lanes, self.lanes is not None), self.measuring)
        if self.lanes is None and () in plan.measurements and plan.measurements[()].indexed_pack:
            lanes = choose_lanes(plan.form, self.batch_sizes, None)
        return plan, self.history(plan, lanes, runtime)

    def history(self, plan: Plan, lanes: int, runtime: Runtime) -> History:
        """That of a run which begins with this plan."""
        return new_history(plan, self.seed, lanes, self.sizes, self.last == "drop", runtime)
