"""What a loader refuses as soon as it is asked for, because it would go wrong later."""

from __future__ import annotations

from dataclasses import replace

from plait.core import Op, from_step
from plait.core.protocols import MOST_POSITIONS
from plait.errors import ConfigError, DataError, StateError, with_commas, wrong
from plait.loader.epoch import Epoch
from plait.loader.history import History
from plait.ops.group_by_length import GroupByLength
from plait.plan.form import Form

MOST_BATCH_ROWS, MOST_BATCH_TOKENS = 2**24, 2**30


def check_batch_size(pipeline: Op, size: int, last: str | None) -> None:
    """A batch must fit in memory. Only the rows that it gets count, so a huge size may ask for all of small data."""
    name = "global_batch_size"
    rows = size if last == "pad" else pipeline.at_most(size)
    if rows > MOST_BATCH_ROWS or size > 2**63 - 1:
        raise wrong(name, f"{name} can be {MOST_BATCH_ROWS:,} at most, not {with_commas(size)}. It counts rows.")
    lengths = pipeline.traits.lengths
    # Where the length has a Schedule, the batch size may shrink as it grows.
    length = min(each for _, each in lengths.values) if lengths else 1
    if rows * length > MOST_BATCH_TOKENS and (pipeline.traits.endless or pipeline.traits.size or last == "pad"):
        raise wrong(
            name,
            f"A global batch can have {MOST_BATCH_TOKENS:,} tokens at most, not {rows:,} rows of {length:,}. "
            f"{name} counts rows.",
        )
    for op in Form(pipeline).every(GroupByLength):
        op.upstream.check_buffer(f"group_by_length(batches={with_commas(op.batches)})", op.batches * size)


def check_reach(history: History, form: Form, step: int) -> None:
    """Every step up to this one must be within the range of the arithmetic."""
    lengths = [op.traits.lengths for chain in form.chains.values() for op in chain]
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


def check_lanes_have_rows(epoch: Epoch) -> None:
    """In file order, a lane reads the same range in every pass. So excluding a few files can leave it nothing."""
    epoch = epoch.last_stage
    context, form = epoch.context, epoch.form
    for path, read in form.reads.items():
        if read.shuffle or not read.traits.gaps or context.lanes == 1:
            continue
        shares = (from_step(context.weights[path[:depth]], epoch.since) for depth in range(len(path)))
        if not all(any(each.get(name) for _, each in phases) for name, phases in zip(path, shares, strict=True)):
            continue
        chains = ((path[:depth], form.chains[path[:depth]]) for depth in range(len(path), -1, -1))
        where, chain = next((each for each in chains if each[1][-1].traits.endless), ((), []))
        for op in [op for op in chain if op.traits.endless and op.planned][-1:]:
            alone = replace(context, path=where, sources=[], references=True, dry=True).timed_by(lambda *_: 0)
            stream = op.bind(alone).stream(alone)
            try:
                for lane in range(context.lanes):
                    stream.open(lane, 0, stream.start()).peek(1)
            except DataError as error:
                raise StateError(*error.args) from None
