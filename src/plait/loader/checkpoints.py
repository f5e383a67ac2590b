"""Keeping a loader's own state from being damaged by torch.distributed.checkpoint.

That library takes a dict apart. Of a key that several ranks have, it saves any one rank's value, and it loads only the
keys that a fresh state has. A state is plain JSON and can object to neither, so plait wraps one method of each default
planner. The wrappers do nothing to a checkpoint that holds no such state.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from functools import cache, wraps
from typing import Any

from plait.errors import StateError

Paths = Mapping[str, tuple[Any, ...]]  # from a flat key, such as "data.setup.seed", to the nested keys


def guard_checkpoints() -> None:
    # Looked up and never imported: a library that is not imported saves nothing.
    if hasattr(planners := sys.modules.get("torch.distributed.checkpoint.default_planner"), "DefaultLoadPlanner"):
        _wrap(planners)


@cache
def _wrap(planners: Any) -> None:
    plan_saving = planners.DefaultSavePlanner.create_global_plan
    set_up_loading = planners.DefaultLoadPlanner.set_up_planner

    @wraps(plan_saving)
    def create_global_plan(self: Any, all_plans: Sequence[Any]) -> Any:
        _refuse_parts(self, all_plans)
        return plan_saving(self, all_plans)

    @wraps(set_up_loading)
    def set_up_planner(self: Any, *args: Any, **options: Any) -> None:
        set_up_loading(self, *args, **options)
        _ask_for_saved_history(self, planners.set_element)

    planners.DefaultSavePlanner.create_global_plan = create_global_plan
    planners.DefaultLoadPlanner.set_up_planner = set_up_planner


def _refuse_parts(planner: Any, plans: Sequence[Any]) -> None:
    """Ranks may save their parts under keys of their own, but not all under the same one."""
    for prefix in _states_in(getattr(planner, "mappings", {})):
        cursors, lanes = (planner.state_dict[prefix + key] for key in ("cursors", "setup.lanes"))
        shared = len(plans) > 1 and all(f"{prefix}cursors" in (plan.planner_data or ()) for plan in plans)
        if shared and 0 < len(cursors) < lanes:
            raise StateError(
                f"Each rank's loader state holds only its own lanes ({len(cursors)} of {lanes} here), and this "
                f"checkpoint would keep one rank's {prefix}cursors. Save plait.torch.WholeState(loader) in its place."
            )


def _ask_for_saved_history(planner: Any, set_element: Any) -> None:
    """The saved history has other keys than a fresh one after `set_epoch`, or a change of weights or sources."""
    saved: Paths = getattr(planner.metadata, "planner_data", None) or {}
    for prefix in _states_in(getattr(planner, "mappings", {})):
        if f"{prefix}setup.seed" in saved:
            set_element(planner.original_state_dict, saved[f"{prefix}setup.seed"][:-1], {})
            for key in [key for key in planner.mappings if key.startswith(f"{prefix}setup.")]:
                del planner.mappings[key], planner.state_dict[key]
            for key in [key for key in saved if key.startswith(f"{prefix}setup.")]:
                planner.mappings[key], planner.state_dict[key] = saved[key], None


def _states_in(paths: Paths) -> list[str]:
    """What the flat keys of each loader state begin with."""
    prefixes = [key.removesuffix("first_lane") for key in paths if key.endswith("first_lane")]
    return [prefix for prefix in prefixes if f"{prefix}setup.lanes" in paths and f"{prefix}cursors" in paths]
