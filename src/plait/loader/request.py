"""What a loader was asked for, as far as that decides the order."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from plait.core import Entries, Op
from plait.core.names import by_name
from plait.core.schedule import scheduled_numbers
from plait.errors import column_names, whole_number, wrong
from plait.loader.changes import new_history
from plait.loader.history import History
from plait.loader.limits import check_batch_size
from plait.loader.ranks import Rank
from plait.ops.batches.rules import Budget, Rules
from plait.ops.decode import DecodeImages
from plait.plan.batches import check_rules, plan_with
from plait.plan.form import Form
from plait.plan.lanes import choose_lanes, choose_parts
from plait.plan.measurements import Measuring
from plait.plan.plan import Decided, Plan
from plait.runtime.runtime import Runtime


@dataclass(frozen=True)
class Request:
    pipeline: Op
    sizes: Entries  # of the global batch, in rows of the plan: 1 where each of those stands for a batch
    rules: Rules
    seed: int
    lanes: int | None
    rank: Rank
    last: str | None
    stop: int | None
    measure: bool

    def __post_init__(self) -> None:
        check_batch_size(self.pipeline, max(self.rows, default=1), self.last)

    @property
    def batch_sizes(self) -> list[int]:
        return [size for _, size in self.sizes.values]

    @property
    def rows(self) -> list[int]:
        """Each number of rows that a full global batch can have. Those of a Budget are not known."""
        size = self.rules.size
        if not self.rules.chooses_rows:
            return self.batch_sizes
        return list(size.values()) if isinstance(size, Mapping) else [size] if isinstance(size, int) else []

    @property
    def measuring(self) -> Measuring:
        return Measuring(self.rank.rank, self.rank.world_size, self.measure)

    def decide(self) -> Decided:
        """The lanes of a new run."""
        form = Form(self.pipeline)
        if not (self.rules.chooses_rows or self.rules.balance):
            return Decided(choose_lanes(form, self.batch_sizes, self.lanes), self.lanes is not None)
        lanes, parts = choose_parts(form, self.rows, self.lanes, self.rules.chooses_rows)
        return Decided(lanes, self.lanes is not None, parts=parts)

    def plan(self, decided: Decided, measures: bool) -> Plan:
        """Unless it `measures`, as far as it can be made without reading a row."""
        return plan_with(self.rules, self.pipeline, decided, self.measuring if measures else None)

    def anew(self, draft: History) -> Decided:
        """For a run that has not begun."""
        return Decided(draft.lanes, self.lanes is not None, parts=self.parts_after(draft))

    def parts_after(self, history: History) -> int:
        """A run keeps those that it has. One that had no balance gets them now."""
        if not (self.rules.chooses_rows or self.rules.balance):
            return 0
        if self.rules.budget or (history.parts and math.gcd(*self.rows) % history.parts == 0):
            return history.parts
        return history.lanes if history.lanes > 1 else self.decide().parts

    def begin(self, draft: History, runtime: Runtime) -> tuple[Plan, History]:
        """A new run's plan and history. A finite pack that has become indexed can have lanes after all."""
        self.check_ranks(draft)
        plan, lanes = self.plan(self.anew(draft), True), draft.lanes
        if self.lanes is None and () in plan.measurements and plan.measurements[()].indexed_pack:
            lanes = choose_lanes(plan.form, self.batch_sizes, None)
        return plan, self.history(plan, lanes, runtime)

    def history(self, plan: Plan, lanes: int, runtime: Runtime) -> History:
        """That of a run which begins with this plan."""
        return new_history(plan, self.seed, lanes, self.sizes, self.last == "drop", runtime)

    def check_ranks(self, history: History) -> None:
        """A state may come with the lanes of a Budget, so this cannot be asked when the loader is made."""
        ranks = self.rank.world_size
        if self.rules.budget and history.parts % ranks:
            raise wrong(
                "lanes",
                f"A Budget's batches are multiples of its lanes, here {history.parts}, and so do not divide among "
                f"{ranks} ranks. Begin a run with lanes= a multiple of every number of ranks that it may have, such as "
                f"lanes={math.lcm(ranks, history.parts)}.",
            )


def batches_asked(pipeline: Op, size: Any, distinct: Any, balance: Any) -> tuple[Entries, Rules]:
    """A loader's arguments, checked."""
    if balance is not None and not isinstance(balance, str):
        raise wrong("balance", f"balance must be a column's name, not {balance!r}.")
    is_none = distinct is None or distinct is False or (isinstance(distinct, list | tuple) and not distinct)
    columns: tuple[str, ...] | Literal[True] = (
        () if is_none else True if distinct is True else column_names("distinct", distinct)
    )
    sizes = scheduled_numbers("global_batch_size", 1 if isinstance(size, Budget | Mapping) else size)
    if isinstance(size, Mapping):
        if by_name(size).keys() == pipeline.chain()[0].branches().keys():
            size = by_name(size)
        if not all(isinstance(name, str) for name in size):
            raise wrong("global_batch_size", f"{size!r} must have the sources' names. For steps, use plait.Schedule.")
        size = {name: whole_number(f"The batch size of {name!r}", rows) for name, rows in size.items()}
    form = Form(pipeline)
    by_shape = any(len(op.sizes) > 1 for op in form.every(DecodeImages))
    rules = Rules(size if isinstance(size, Budget | Mapping) else sizes.values[0][1], columns, balance, by_shape)
    check_rules(form, rules)
    if not rules.chooses_rows:
        return sizes, rules
    if len(sizes.values) > 1:
        raise wrong("global_batch_size", "Batches by content have one size for the whole run, and not a Schedule.")
    return Entries("steps", [(0, 1)]), rules
