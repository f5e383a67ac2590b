"""A run's history: all that decides its order, as it was served and as it is planned.

It is the part of a state that stays the same from step to step, stored under the key "setup".
"""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import TypeVar

import msgspec
import xxhash

from plait.core import Context, Field, Retired, SourcePath, Step, WeightPhases, from_step, name_of
from plait.core.context import BatchSchedule
from plait.core.iterate import size_of
from plait.errors import StateError
from plait.runtime.runtime import Runtime
from plait.steps.group_by_length import GroupByLength
from plait.steps.mix import Mix
from plait.steps.read import Read
from plait.steps.shuffle_buffer import BufferedShuffle

T = TypeVar("T")


class Chain(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A source or a mix, with the steps that follow it."""

    path: SourcePath
    steps: str
    data: str = ""  # a source's files, rows and fingerprint
    size: int | None = None
    weights: WeightPhases = []  # a mix's, as served and as planned
    asked: str = ""  # a hash of the weights that the pipeline gave, to tell when they change


class History(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    seed: int
    lanes: int
    batch_sizes: list[tuple[int, int]]  # (first step, size)
    chains: list[Chain]  # retired ones too
    drop_last: bool = False
    jumps: list[tuple[int, int]] = []  # (step, epoch) where set_epoch or a change pinned an epoch's start
    fields: str = ""  # a cursor's values, each as "<index of its chain>.<name>"

    def cursor_fields(self) -> list[tuple[SourcePath, str]]:
        pairs = (field.split(".") for field in self.fields.split())
        return [(self.chains[int(index)].path, name) for index, name in pairs]

    def with_fields(self, fields: Sequence[Field]) -> History:
        indices = {chain.path: index for index, chain in enumerate(self.chains)}
        return msgspec.structs.replace(self, fields=" ".join(f"{indices[each.path]}.{each.name}" for each in fields))

    def next_jump(self, start: int) -> tuple[int, int] | None:
        """Where the epoch that began at `start` was left for another. Only after a seek back is there such a step."""
        return next((jump for jump in self.jumps if jump[0] > start), None)

    def with_jump(self, step: int, epoch: int) -> History:
        return msgspec.structs.replace(self, jumps=[*(jump for jump in self.jumps if jump[0] < step), (step, epoch)])

    def context(self, pipeline: Step, epoch: int, start: int, runtime: Runtime) -> Context:
        """For binding the epoch that begins at step `start`. Changes made in later epochs must not reach into it."""

        def past(phases: list[tuple[int, T]]) -> list[tuple[int, T]]:
            return [phase for phase in phases if jump is None or phase[0] < jump[0]]

        jump, present, fields = self.next_jump(start), {path for path, _ in pipeline.walk()}, self.cursor_fields()
        retired = {
            chain.path: Retired(chain.size, tuple(each for each in fields if each[0][: len(chain.path)] == chain.path))
            for chain in self.chains
            if chain.path not in present
        }
        weights = {chain.path: past(chain.weights) for chain in self.chains if chain.weights}
        batches = BatchSchedule(past(self.batch_sizes), start)
        context = Context(runtime, self.seed, self.lanes, epoch, batches, weights, retired, self.drop_last)
        return context.timed_by(lambda lane, step: batches.position(step) // self.lanes)


def new_history(pipeline: Step, seed: int, lanes: int, batch_size: int, drop_last: bool, runtime: Runtime) -> History:
    chains = []
    for path, steps in pipeline.walk():
        first, traits = steps[0], steps[-1].traits
        data = first.data() if isinstance(first, Read) else ""
        # A mix goes on counting a retired source's rows up to its size.
        size = size_of(steps[-1], runtime) if path and not traits.endless else None
        weights = first.phases if isinstance(first, Mix) else []
        asked = xxhash.xxh32_hexdigest(json.dumps(weights).encode()) if weights else ""
        chains.append(Chain(path, " ".join(step.describe() for step in steps), data, size, weights, asked))
    return History(seed, lanes, [(0, batch_size)], chains, drop_last)


def resumed_history(pipeline: Step, saved: History, ours: History, step: int, epoch: tuple[int, int]) -> History:
    """The saved history up to a step, then our weights and batch size. `epoch` is its first step and number."""
    for name in ("seed", "lanes"):
        if getattr(saved, name) != getattr(ours, name):
            then, now = getattr(saved, name), getattr(ours, name)
            raise StateError(f"This state was saved with {name}={then}, but this loader has {name}={now}.")
    old, new = ({chain.path: chain for chain in history.chains} for history in (saved, ours))
    _check_sources(old, new)
    if step > epoch[0]:
        _check_retired(pipeline, old, step)
    chains = []
    for path, chain in new.items():
        before = old.get(path, chain)
        weights = before.weights if before.asked == chain.asked else _changed(before.weights, chain.weights, step)
        chains.append(msgspec.structs.replace(chain, weights=weights))
    chains += [chain for path, chain in old.items() if path not in new]
    sizes = saved.batch_sizes
    if sizes[-1][1] != ours.batch_sizes[0][1]:
        sizes = _changed(sizes, ours.batch_sizes, step)
    jumps = saved.jumps
    changed = any(chain.weights != old.get(chain.path, chain).weights for chain in chains)
    if changed or (sizes, ours.drop_last) != (saved.batch_sizes, saved.drop_last):
        # Record where this epoch began. Otherwise, after a seek back, the change could lengthen the epoch before it.
        jumps = [jump for jump in jumps if jump[0] < epoch[0]] + [epoch] * any(epoch)
    resumed = msgspec.structs.replace(ours, batch_sizes=sizes, chains=chains, jumps=jumps)
    return resumed.with_fields([Field(*each) for each in saved.cursor_fields()])


def _changed(before: list[tuple[int, T]], after: list[tuple[int, T]], step: int) -> list[tuple[int, T]]:
    """The phases of `before` up to a step, and then those of `after`."""
    past, future = [phase for phase in before if phase[0] < step], from_step(after, step)
    return past + future[bool(past) and _in_effect(past[-1][1]) == _in_effect(future[0][1]) :]


def _in_effect(value: object) -> object:
    """What matters of a batch size or of weights: 1:1 is the same as 2:2."""
    if not isinstance(value, dict):
        return value
    total = math.fsum(value.values())  # the last digit of `sum` depends on the version of Python
    return {name: weight / total for name, weight in value.items() if weight}


def _check_sources(old: dict[SourcePath, Chain], new: dict[SourcePath, Chain]) -> None:
    then, now = ([path for path, chain in chains.items() if not chain.weights] for chains in (old, new))
    if not set(then) & set(now):
        then_names, now_names = (
            [name_of(path) if path else "one unnamed source" for path in each] for each in (then, now)
        )
        raise StateError(f"This state shares no source with the pipeline: it has {then_names}, not {now_names}.")
    retired = {old[path].data: path for path in then if path not in new and old[path].data}
    for path, chain in new.items():
        what = f'{"mix" if chain.weights else "source"} "{name_of(path)}"' if path else "the pipeline"
        before = old.get(path)
        if before is None and chain.data in retired:
            raise StateError(
                f'{what} has the data of the retired source "{name_of(retired[chain.data])}", and would repeat '
                "its rows from the start. Give it its old name."
            )
        if before is not None and before.steps != chain.steps:
            raise StateError(
                f"The steps of {what} have changed since this state was saved.\n"
                f"  then: {before.steps}\n  now:  {chain.steps}"
            )
        if before is not None and before.data != chain.data:
            raise StateError(
                f"The data of {what} has changed since this state was saved ({before.data} then; {chain.data} "
                "now). Restore the files, or add the new ones as a source of their own."
            )


def _check_retired(pipeline: Step, old: dict[SourcePath, Chain], step: int) -> None:
    chains = dict(pipeline.walk())
    for path in old:
        if path in chains or path[:-1] not in chains:
            continue
        after = [each for depth in range(len(path)) for each in chains[path[:depth]]]
        drawn = from_step(old[path[:-1]].weights, step - 1)[0][1].get(path[-1])
        if drawn and any(isinstance(each, BufferedShuffle | GroupByLength) for each in after):
            raise StateError(
                f'The rows that are being rearranged include some of "{name_of(path)}", so it cannot be retired yet. '
                "Keep it with a weight of 0."
            )
