"""What a loader refuses as soon as it is asked for, because it would go wrong later."""

from __future__ import annotations

from plait.core import Op
from plait.core.protocols import MOST_POSITIONS
from plait.errors import ConfigError
from plait.loader.epoch import Epoch
from plait.loader.history import History


def check_reach(history: History, pipeline: Op, step: int) -> None:
    """Every step up to this one must be within the range of the arithmetic."""
    lengths = [each.traits.lengths for _, chain in pipeline.walk() for each in chain]
    longest = max((length for each in lengths if each for _, length in each.values), default=1)
    most = MOST_POSITIONS // (longest * max(size for _, size in history.batch_sizes))
    if (tick := history.tick_at(step + 1) - 1) > most:
        raise ConfigError(f"A run has at most 2**60 rows or tokens, which here are {most:,} batches, and not {tick:,}.")


def check_epoch(epoch: Epoch, stop: int | None) -> None:
    epoch = epoch.last_stage
    history, traits = epoch.history, epoch.pipeline.traits
    if epoch.last is None and epoch.rank.world_size > 1:
        unknown = (epoch.bound.size is None or traits.scheduled) and not traits.endless
        reached = stop is None or epoch.end is None or epoch.mixes_batches or history.tick_at(stop) >= epoch.end
        if unknown or (epoch.short_rows and reached):
            raise ConfigError(
                'The data can end in a short batch. On several ranks, choose what happens to it: last="keep" '
                '(a rank\'s part may be empty), last="drop", or last="pad" (adds a _valid column).'
            )
    plans = [(history.size_plan, history.batch_sizes), (traits.lengths, history.lengths)]
    plans += [(chain.plan, chain.weights) for chain in history.chains]  # type: ignore[misc]
    last = max((phases[-1][0] for plan, phases in plans if plan and phases and plan.unit != "steps"), default=0)
    if last > epoch.start and not traits.endless and epoch.last != "drop":
        always_full = not epoch.short_rows and len(history.batch_sizes) == 1
        if epoch.end is None or epoch.mixes_batches or not (last < epoch.end or always_full):
            raise ConfigError(
                "A Schedule in rows or tokens takes every batch to be full, and this data can give a short one before "
                'its last entry. Pass last="drop", or repeat() the data.'
            )
