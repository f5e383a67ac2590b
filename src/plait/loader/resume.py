"""Going on from a state. The run that it records is compared with the pipeline, and accepted or refused at once."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise

from plait.core import RowWise, SourcePath, from_step, name_of
from plait.errors import StateError
from plait.loader.catch_up import cursors_from
from plait.loader.changes import Moment, refuse_lengths, resumed_history
from plait.loader.epoch import Epoch
from plait.loader.history import Chain, History
from plait.loader.limits import check_epoch, check_lanes_have_rows
from plait.loader.overlap import check_overlap
from plait.loader.position import Position
from plait.loader.request import Request
from plait.loader.stages import Stages
from plait.loader.state import State
from plait.ops.group_by_length import GroupByLength
from plait.ops.read import Read
from plait.ops.shuffle_buffer import BufferedShuffle
from plait.plan.form import Form
from plait.plan.lanes import check_saved_lanes
from plait.plan.plan import Plan
from plait.runtime.runtime import Runtime


def resumed(here: Position, state: State, request: Request, runtime: Runtime) -> Position:
    saved, start = state.history, state.epoch_start
    # Measuring is the one costly part, so all that can be compared without it comes first.
    _compare_batches(saved, request)
    decided = saved.decided()._replace(parts=request.parts_after(saved))
    plan = request.plan(decided._replace(measurements={}), False)
    _compare(plan, saved, request.history(plan, saved.lanes, runtime), request, state.step)
    if saved.is_draft:
        plan = request.plan(request.anew(saved), False)
    elif not here.epoch.history.is_draft and here.epoch.history.decided() == decided:
        plan = here.epoch.stages.plan  # so that going back within a run checks no measurement again
    else:
        plan = request.plan(decided, True)
    check_saved_lanes(plan, request.batch_sizes, saved.lanes)
    ours = request.history(plan, saved.lanes, runtime)
    _compare_sources(plan.given, saved, ours)

    history = resumed_history(plan.form, saved, ours, Moment(state.tick, start, state.epoch))
    stages, since = here.epoch.stages, max(start, state.tick - 1)
    # With the same stages, the runtime keeps the blocks and workers that it has.
    if stages.plan != plan or here.epoch.history.lanes != history.lanes:
        stages = Stages(plan)
    epoch = Epoch(stages, request.rank, request.last, runtime, history, state.epoch, start, since)
    if epoch.mixes_batches and epoch.short_rows and saved.drop_last != ours.drop_last:
        old, new = ('"drop"' if each.drop_last else '"keep" or "pad"' for each in (saved, ours))
        raise StateError(f'With per="batch", `last` decides the order. It was {old}, and is now {new}.')
    _check_retired(epoch, saved, state.tick)
    check_epoch(epoch, request.stop)
    check_lanes_have_rows(epoch)
    position = here.at(epoch, state.tick, cursors_from(state, epoch))
    if history.batches and not history.is_draft:
        epoch.dry.open(0, 0, position.cursors[0])  # refuses a retired source whose rows are planned already
    elif _has_run_out(position):
        position = position._replace(epoch=replace(epoch, history=history.with_jump(state.tick, state.epoch + 1)))
    if history != saved and not epoch.pipeline.traits.endless:
        _check_after_skip(position, request)
    return position


def _compare_batches(saved: History, request: Request) -> None:
    then, now = saved.batches, request.rules.describe()
    sizes = request.rules.size if isinstance(request.rules.size, Mapping) else {}
    for chain in saved.chains if then == now else ():
        if chain.batch_size and chain.batch_size != (size := sizes.get(chain.path[0], chain.batch_size)):
            then, now = (f"{each} rows of {chain.path[0]!r}" for each in (chain.batch_size, size))
    if then != now:
        raise StateError(
            "A run keeps the way in which its batches are chosen.\n"
            f"  then: {then or 'rows in order'}\n  now:  {now or 'rows in order'}"
        )


def _compare(plan: Plan, saved: History, ours: History, request: Request, step: int) -> None:
    kept = saved.parts if request.rules.budget else saved.lanes
    is_free = (saved.one_stream or (saved.lanes == 1 and (saved.parts or ours.parts))) and not request.rules.budget
    lanes = kept if is_free else request.lanes or kept
    for name, then, now in ("seed", saved.seed, ours.seed), ("lanes", kept, lanes):
        if then != now:
            raise StateError(f"This state was saved with {name}={then}, but this loader has {name}={now}.")
    old = {chain.path: chain for chain in saved.chains}
    old_sources = [chain.path for chain in saved.chains if not chain.weights]
    if plan.given.sources.keys().isdisjoint(old_sources):
        then_names, now_names = (
            [name_of(path) if path else "one unnamed source" for path in each]
            for each in (old_sources, plan.given.sources)
        )
        raise StateError(f"This state shares no source with the pipeline: it has {then_names}, not {now_names}.")
    for chain in ours.chains:
        before = old.get(chain.path, chain)
        if before.steps != chain.steps:
            message = (
                f"The operations of {_called(chain)} have changed since this state was saved.",
                f"  then: {before.steps}",
                f"  now:  {chain.steps}",
            )
            if step and saved.first_length and ours.first_length not in (None, saved.first_length):
                served, planned = (each.lengths or [(0, each.first_length or 0)] for each in (saved, ours))
                refuse_lengths(plan.form, saved, message, served, planned, step)
            raise StateError(*message)
        if before.repeats_sources and not chain.repeats_sources:
            raise StateError(f"When this state was saved, {_called(chain)} was repeated. Put that repeat() back.")
        if read := plan.given.reads.get(chain.path):
            _compare_data(read, before, chain)


def _compare_data(read: Read, before: Chain, chain: Chain) -> None:
    source = read.source
    if before.data != chain.data and not any(
        before.data == chain.data.replace(source.fingerprint, each) for each in source.former_fingerprints()
    ):
        raise StateError(
            f"The data of {_called(chain)} has changed since this state was saved ({before.data} then; "
            f"{chain.data} now). Restore the files. To drop some, keep them in place and name them in "
            "exclude(files=), after any cache(); to add some, make them a source of their own."
            f"{source.advice_on_state()} {source.hint}".rstrip()
        )
    if changed := [name for name, then in before.columns.items() if chain.columns.get(name, then) != then]:
        advice = "Restore the class folders of its other splits." if changed[0] == "label" else "Restore its files."
        raise StateError(
            f"The column {changed[0]!r} of {_called(chain)} has changed since this state was saved. {advice}"
        )
    if back := before.all_excluded() - chain.all_excluded():
        (place,) = read.source.places([back.first()])
        raise StateError(
            f"This state has excluded rows of {_called(chain)} that this pipeline has not: {len(back):,}, of which the "
            f"first is row {place.row} of {place.file}. A run cannot take rows back, so put that exclude() back."
        )


def _compare_sources(given: Form, saved: History, ours: History) -> None:
    old = {chain.path for chain in saved.chains}
    retired = [chain for chain in saved.chains if chain.data and chain.path not in given.chains]
    for chain in ours.chains:
        for each in retired if chain.data and chain.path not in old else ():
            check_overlap(given, chain.path, chain, each)


def _called(chain: Chain) -> str:
    return f'{"mix" if chain.weights else "source"} "{name_of(chain.path)}"' if chain.path else "the pipeline"


def _check_retired(epoch: Epoch, saved: History, tick: int) -> None:
    """No row of a source that is retired now may be in a buffer, or among batches that must be read to be skipped."""
    old, served = {chain.path: chain for chain in saved.chains}, saved.after_skip(tick)
    for path in old:
        if path in epoch.form.chains or path[:-1] not in epoch.form.chains:
            continue
        phases = old[path[:-1]].phases()
        if path[-1] not in phases[-1][1]:  # it was retired before
            continue
        drawn = [
            (at, until) for (at, weights), (until, _) in pairwise([*phases, (served, {})]) if weights.get(path[-1])
        ]
        last_drawn = max((min(until, served) for at, until in drawn if at < served), default=0)
        if last_drawn > tick and not epoch.indexed:
            raise StateError(
                f'The batches that are still to be skipped have rows of "{name_of(path)}", so it cannot be retired '
                "yet. Keep it with a weight of 0, until a batch has been served."
            )
        if last_drawn > epoch.start and (waiting := last_drawn + _buffered_ticks(epoch, path[:-1], tick) - tick) > 0:
            raise StateError(
                f'The rows that are being rearranged may include some of "{name_of(path)}", so it cannot be retired '
                f"yet. Keep it with a weight of 0 for {waiting:,} more steps."
            )


def _buffered_ticks(epoch: Epoch, mix: SourcePath, tick: int) -> int:
    """At most how long a row of a mix waits in the buffers that follow it."""
    context, share, ticks = epoch.context, 1.0, list[float]()
    size = min(size for _, size in context.batches.phases)
    for depth in range(len(mix) + 1):
        for op in epoch.form.chains[mix[:depth]]:
            if isinstance(op, BufferedShuffle):
                ticks.append(-(-op.size // context.lanes) * context.lanes / size / share)
            elif isinstance(op, GroupByLength):
                ticks.append(op.batches)
        if depth < len(mix):
            weights = from_step(context.weights[mix[:depth]], tick)[0][1]
            share *= max(1e-9, weights.get(mix[depth], 0.0) / sum(weights.values())) / 2  # halved, as shares vary
    return math.ceil(sum(ticks) * min(2, len(ticks)))  # a buffer can hold a row that has waited in another


def _has_run_out(position: Position) -> bool:
    """Whether a streaming mix has served its short last batch, and would now ask a retired source for more."""
    epoch = position.epoch
    is_plain_mix = () in epoch.form.mixes and all(isinstance(op, RowWise) for op in epoch.form.chains[()][1:])
    if epoch.indexed or not (is_plain_mix and epoch.context.retired):
        return False
    return int(position.cursors[0, 0]) < epoch.context.batches.position(position.tick) // epoch.context.lanes


def _check_after_skip(position: Position, request: Request) -> None:
    """A change begins after the batches that are still to be skipped, which may be within a later epoch."""
    while position.epoch.history.after_skip(position.tick) > position.tick:
        before = position.tick
        position, _ = position.onward()
        check_epoch(position.epoch, request.stop)
        if position.tick == before == position.epoch.start:  # an epoch without a batch
            return
