"""Making a history, and changing it from some tick on: by a resume, by new weights, or by a skip."""

from __future__ import annotations

import json
import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, NoReturn, TypeVar

import xxhash
from msgspec.structs import replace

from plait.core import Entries, Field, SourcePath, from_step
from plait.core.iterate import positions_in
from plait.core.schedule import NO_TOKEN_COUNT, Schedule, format_schedule
from plait.errors import ConfigError, StateError
from plait.loader.history import Chain, History, as_text
from plait.loader.overlap import noted_files, noted_rows
from plait.loader.timing import LENGTHS, SIZES, Entry, entries_from, steps_of
from plait.ops.mix.mixing import runs_forever
from plait.ops.mix.weights import phases_of, unit_of
from plait.ops.pack import Pack
from plait.ops.reads import column_digests
from plait.plan.form import Form
from plait.plan.plan import Plan
from plait.runtime.runtime import Runtime
from plait.sources.row_set import RowSet

T = TypeVar("T")
Phases = list[tuple[int, T]]


class Moment(NamedTuple):
    """Where a change is made."""

    tick: int
    epoch_start: int
    epoch: int


def new_history(plan: Plan, seed: int, lanes: int, sizes: Entries, drop_last: bool, runtime: Runtime) -> History:
    chains, lengths = [], plan.form.root.traits.lengths
    for path, (*_, last) in plan.form.chains.items():
        # A mix goes on counting a retired source's rows up to its size.
        size = positions_in(last, runtime) if path and not last.traits.endless else None
        chain = Chain(path, plan.describe(path), size=size, measured=plan.measurements.get(path))
        if plan.rules and plan.rules.chooses_rows:
            own = plan.rules.size[path[0]] if isinstance(plan.rules.size, Mapping) and len(path) == 1 else 0
            chain = replace(chain, costs=plan.costs.get(path), batch_size=own)
        if read := plan.given.reads.get(path):
            chain = replace(chain, data=read.data(), excluded=[(0, str(read.excluded))] if read.excluded else [])
            chain = replace(chain, columns=column_digests(plan.given.chains[path][-1]))
            chain = replace(chain, files=noted_files(read), rows=noted_rows(read)) if path else chain
        if mix := plan.given.mixes.get(path):
            asked = json.dumps(mix.phases) + ("" if mix.unit == "steps" else mix.unit)
            chain = replace(chain, asked=xxhash.xxh32_hexdigest(asked.encode()))
            chain = replace(chain, repeats_sources=path in plan.repeats_sources)
        chains.append(chain)
    history = History(seed, 1 if plan.one_stream else lanes, [], chains, drop_last, order=plan.order)
    first_length = lengths.values[0][1] if lengths and plan.form.every(Pack) else None
    history = replace(history, first_length=first_length, one_stream=plan.one_stream, is_draft=plan.is_draft)
    history = replace(history, batches=plan.rules.describe() if plan.rules else "", parts=plan.parts)
    return _planned(history, plan.form, 0, sizes, _weights_of(plan.form))


def resumed_history(form: Form, saved: History, ours: History, moment: Moment) -> History:
    """The saved history up to a moment, and then what has changed in ours."""
    if saved.is_draft:  # all that it can have recorded is the epoch to begin with
        return replace(ours, jumps=saved.jumps)
    tick = saved.after_skip(moment.tick)
    old = {chain.path: chain for chain in saved.chains}
    chains = [_continued(old.get(chain.path), chain, tick) for chain in ours.chains]
    asked = {chain.path: chain.asked for chain in ours.chains}
    chains += [replace(chain, plan=None) for path, chain in old.items() if path not in asked]
    same = {path for path, chain in old.items() if chain.asked == asked.get(path)}
    weights = {path: plan for path, plan in _weights_of(form).items() if path not in same}
    sizes = None if _sizes_of(ours) == _sizes_of(saved) else _sizes_of(ours)
    history = replace(saved, chains=chains, drop_last=ours.drop_last, first_length=ours.first_length, parts=ours.parts)
    history = _planned(history, form, tick, sizes, weights)
    return _pinned(saved, history, moment).with_fields([Field(*each) for each in saved.cursor_fields()])


def with_weights(plan: Plan, history: History, weights: Any, moment: Moment) -> History:
    given, mix = plan.given.mixes.get(()), plan.form.mixes.get(())
    if given is None or mix is None:
        raise ConfigError("set_weights needs a mix, and this pipeline has one source.")
    if not isinstance(weights, Mapping | Schedule):
        raise ConfigError(f"set_weights takes a dict of name: weight, or a Schedule of them, not {weights!r}.")
    asked = Entries(unit_of(weights), phases_of(weights, given.sources, mix.options.by, None, *mix.limits))
    endless = [source.traits.endless for source in mix.sources.values()]
    if mix.traits.endless and not runs_forever(
        [tuple(each.values()) for _, each in asked.values], endless, mix.options
    ):
        raise ConfigError(
            "These weights would make an endless mix end. Keep some weight on a repeated source or, with "
            'until="first", on those alone.'
        )
    for common in plan.common:
        common.check([each for _, each in asked.values])
    tick = history.after_skip(moment.tick)
    changed = _planned(history, plan.form, tick, None, {(): asked})
    root, *others = changed.chains
    if len(root.weights) > 1 and root.weights[-1][0] == tick and isinstance(last := root.weights[-1][1], dict):
        named = next(each for _, each in reversed(root.weights[:-1]) if isinstance(each, dict))
        if named.keys() == last.keys():
            root = replace(root, weights=[*root.weights[:-1], (tick, as_text(last))])
    return _pinned(history, replace(changed, chains=[root, *others]), moment)


def with_skip(history: History, count: int, tick: int) -> History:
    """All that is planned for later steps stays at its step, and so moves to a later tick."""
    step, tick = history.step_at(tick), history.after_skip(tick)

    def moved(phases: Phases[T]) -> Phases[T]:
        return [(at + count * (at > tick), value) for at, value in phases]

    skips = dict(history.skips)
    return replace(
        history,
        batch_sizes=moved(history.batch_sizes),
        lengths=moved(history.lengths),
        chains=[replace(each, weights=moved(each.weights), excluded=moved(each.excluded)) for each in history.chains],
        jumps=[jump for jump in history.jumps if jump[0] <= tick],
        skips=sorted((skips | {step: skips.get(step, 0) + count}).items()),
    )


def _weights_of(form: Form) -> dict[SourcePath, Entries]:
    return {path: Entries(mix.unit, mix.phases) for path, mix in form.mixes.items()}


def _sizes_of(history: History) -> Entries:
    """As they were last asked for."""
    return history.size_plan or Entries("steps", [(0, history.batch_sizes[-1][1])])


def _continued(old: Chain | None, new: Chain, tick: int) -> Chain:
    if old is None:
        return new
    excluded = dict(old.excluded)
    if more := new.all_excluded() - old.all_excluded():
        excluded[tick] = str(RowSet.union([more, RowSet.parse(excluded.get(tick, ""))]))
    return replace(new, weights=old.weights, plan=old.plan, excluded=sorted(excluded.items()))


def _planned(
    history: History, form: Form, tick: int, sizes: Entries | None, weights: Mapping[SourcePath, Entries]
) -> History:
    """With these batch sizes, if any, and weights from a tick on. Entries in rows or tokens get their ticks anew."""
    step, lengths = history.step_at(tick), form.root.traits.lengths
    if sizes:
        history = replace(history, size_plan=sizes if len(sizes.values) > 1 else None)
    elif history.size_plan and history.size_plan.unit != "steps":
        sizes = history.size_plan
    plans: dict[Hashable, Entries] = {chain.path: chain.plan for chain in history.chains if chain.plan}
    plans.update([*weights.items(), *([(SIZES, sizes)] if sizes else [])])
    if history.batches and any(plan.unit != "steps" for plan in plans.values()):
        raise ConfigError("With batches by cost or content, a Schedule must count steps.")
    if lengths is None and any(plan.unit == "tokens" for plan in plans.values()):
        raise ConfigError(NO_TOKEN_COUNT)

    schedules = {name: entries_from(step, plan) for name, plan in plans.items()}
    kept = [Entry(0, "steps", history.step_at(at), size) for at, size in history.batch_sizes if at < tick or not sizes]
    schedules[SIZES] = kept + schedules.get(SIZES, [])
    schedules[LENGTHS] = entries_from(0, lengths) if lengths else []
    steps = steps_of(schedules)

    def joined(name: Hashable, before: Phases[Any], decoded: Phases[Any] | None = None) -> Phases[Any]:
        past = [phase for phase in before if phase[0] < tick]
        future = [(max(tick, history.tick_at(at)), value) for at, value in from_step(steps[name], step)]
        same = bool(past) and _in_effect((decoded or past)[len(past) - 1][1]) == _in_effect(future[0][1])
        after = past + future[same:]
        # A change that was made after a skip stays behind it.
        in_steps = ([(history.step_at(at), value) for at, value in each] for each in (before, after))
        return before if len(before) == len(after) and next(in_steps) == next(in_steps) else after

    if lengths and (history.lengths or form.root.traits.resized):
        served = history.lengths or lengths.values[:1]
        _check_lengths(form, history, served, steps[LENGTHS], step)
        phases = joined(LENGTHS, served)
        history = replace(history, lengths=phases if len(phases) > 1 else [])
    chains = [
        replace(chain, weights=joined(chain.path, chain.weights, chain.phases()), plan=_if_counted(plans[chain.path]))
        if chain.path in plans
        else chain
        for chain in history.chains
    ]
    return replace(
        history, chains=chains, batch_sizes=joined(SIZES, history.batch_sizes) if sizes else history.batch_sizes
    )


def _check_lengths(form: Form, history: History, served: Phases[int], planned: Phases[int], step: int) -> None:
    """`served` counts ticks, and `planned` steps."""
    in_steps = _in_steps(history, served)
    for at in sorted({at for at, _ in in_steps + planned if at < step}):
        then, now = (from_step(each, at)[0][1] for each in (in_steps, planned))
        if then != now:
            message = f"At step {at:,} this run had rows of length {then:,}, where this pipeline has {now:,}."
            refuse_lengths(form, history, (message,), served, planned, step)


def refuse_lengths(
    form: Form, history: History, message: tuple[str, ...], served: Phases[int], planned: Phases[int], step: int
) -> NoReturn:
    past, future = [phase for phase in _in_steps(history, served) if phase[0] < step], from_step(planned, step)
    lengths = past + future[past[-1][1] == future[0][1] :]
    for pack in form.every(Pack):
        try:
            pack.check_schedule([length for _, length in lengths])
        except ConfigError as error:
            raise StateError(*message, f"This run must keep its length. For a new run: {error}") from None
    schedule = format_schedule(Entries("steps", lengths))
    raise StateError(*message, f"To change the length from step {step:,} on, give pack the length plait.{schedule}.")


def _in_steps(history: History, lengths: Phases[int]) -> Phases[int]:
    return list({history.step_at(tick): length for tick, length in lengths}.items())


def _if_counted(plan: Entries) -> Entries | None:
    return None if plan.unit == "steps" else plan


def _in_effect(value: object) -> object:
    """What matters of a size, a length or weights: 1:1 is the same as 2:2."""
    if not isinstance(value, dict):
        return value
    total = math.fsum(value.values())  # the last digit of `sum` depends on the version of Python
    return {name: weight / total for name, weight in value.items() if weight}


def _pinned(before: History, after: History, moment: Moment) -> History:
    """Records where a changed epoch began. Otherwise, after a seek back, the change could lengthen the one before."""
    old = {chain.path: chain for chain in before.chains}
    pairs = [(old[chain.path], chain) for chain in after.chains if chain.path in old]
    same = all(getattr(before, name) == getattr(after, name) for name in ("batch_sizes", "drop_last", "lengths"))
    if same and all((then.weights, then.excluded) == (now.weights, now.excluded) for then, now in pairs):
        return after
    jumps, epoch = [jump for jump in before.jumps if jump[0] < moment.epoch_start], (moment.epoch_start, moment.epoch)
    return replace(after, jumps=[*jumps, epoch] if any(epoch) else jumps)
