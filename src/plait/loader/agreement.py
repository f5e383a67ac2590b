"""Refusing a saved state that a pipeline cannot go on from."""

from __future__ import annotations

import re
from typing import NoReturn

from plait.core import Entries, Op, SourcePath, from_step, name_of
from plait.core.schedule import format_schedule
from plait.errors import ConfigError, StateError
from plait.loader.history import Chain, History
from plait.ops.group_by_length import GroupByLength
from plait.ops.pack import Pack
from plait.ops.read import Read
from plait.ops.shuffle_buffer import BufferedShuffle
from plait.sources.tokens import TokenSource

Lengths = list[tuple[int, int]]
_PACK = re.compile(r"(?<= pack\()\d+")  # a state has a pack's first length only among its steps


def check_agreement(pipeline: Op, saved: History, ours: History, step: int) -> None:
    for name in ("seed", "lanes"):
        if getattr(saved, name) != getattr(ours, name):
            then, now = getattr(saved, name), getattr(ours, name)
            raise StateError(f"This state was saved with {name}={then}, but this loader has {name}={now}.")
    old, new = ({chain.path: chain for chain in history.chains} for history in (saved, ours))
    _check_names(old, new)
    firsts = {path: ops[0] for path, ops in pipeline.walk()}
    for path, chain in new.items():
        before = old.get(path, chain)
        if before.steps != chain.steps:
            message = (
                f"The steps of {_called(chain)} have changed since this state was saved.\n"
                f"  then: {before.steps}\n  now:  {chain.steps}"
            )
            if step and pipeline.traits.lengths and _PACK.sub("", before.steps) == _PACK.sub("", chain.steps):
                served = saved.lengths or [(0, int(_PACK.findall(before.steps)[0]))]
                planned = ours.lengths or pipeline.traits.lengths.values
                _refuse_lengths(pipeline, message, _in_steps(saved, served), planned, step)
            raise StateError(message)
        if isinstance(read := firsts[path], Read):
            _check_data(read, before, chain)


def _check_data(read: Read, before: Chain, chain: Chain) -> None:
    if before.data != chain.data:
        windows = " The length of read_tokens is part of the data; only that of pack can follow a Schedule."
        raise StateError(
            f"The data of {_called(chain)} has changed since this state was saved ({before.data} then; "
            f"{chain.data} now). Restore the files. To drop some, keep them in place and name them in "
            "exclude(files=), after any cache(); to add some, make them a source of their own."
            + windows
            * (isinstance(read.source, TokenSource) and bool(read.traits.lengths))
        )
    if back := before.all_excluded() - chain.all_excluded():
        (place,) = read.source.places([back.first()])
        raise StateError(
            f"This state has excluded rows of {_called(chain)} that this pipeline has not: {len(back):,}, of which the "
            f"first is row {place.row} of {place.file}. A run cannot take rows back, so put that exclude() back."
        )


def check_lengths(pipeline: Op, history: History, served: Lengths, planned: Lengths, step: int) -> None:
    """`served` counts ticks, and `planned` steps."""
    served = _in_steps(history, served)
    for at in sorted({at for at, _ in served + planned if at < step}):
        then, now = (from_step(each, at)[0][1] for each in (served, planned))
        if then != now:
            message = f"At step {at:,} this run had rows of length {then:,}, where this pipeline has {now:,}."
            _refuse_lengths(pipeline, message, served, planned, step)


def check_retired(pipeline: Op, saved: History, tick: int) -> None:
    old, chains = {chain.path: chain for chain in saved.chains}, dict(pipeline.walk())
    for path in old:
        if path in chains or path[:-1] not in chains:
            continue
        after = [each for depth in range(len(path)) for each in chains[path[:depth]]]
        drawn = from_step(old[path[:-1]].phases(), tick - 1)[0][1].get(path[-1])
        if drawn and any(isinstance(each, BufferedShuffle | GroupByLength) for each in after):
            raise StateError(
                f'The rows that are being rearranged include some of "{name_of(path)}", so it cannot be retired yet. '
                "Keep it with a weight of 0."
            )


def _in_steps(history: History, lengths: Lengths) -> Lengths:
    return list({history.step_at(tick): length for tick, length in lengths}.items())


def _refuse_lengths(pipeline: Op, message: str, served: Lengths, planned: Lengths, step: int) -> NoReturn:
    past, future = [phase for phase in served if phase[0] < step], from_step(planned, step)
    lengths = past + future[past[-1][1] == future[0][1] :]
    for pack in (each for _, ops in pipeline.walk() for each in ops if isinstance(each, Pack)):
        try:
            pack.check_schedule([length for _, length in lengths])
        except ConfigError as error:
            raise StateError(f"{message}\nThis run must keep its length. For a new run: {error}") from None
    schedule = format_schedule(Entries("steps", lengths))
    raise StateError(f"{message}\nTo change the length from step {step:,} on, give pack the length plait.{schedule}.")


def _called(chain: Chain) -> str:
    return f'{"mix" if chain.weights else "source"} "{name_of(chain.path)}"' if chain.path else "the pipeline"


def _check_names(old: dict[SourcePath, Chain], new: dict[SourcePath, Chain]) -> None:
    then, now = ([path for path, chain in chains.items() if not chain.weights] for chains in (old, new))
    if not set(then) & set(now):
        then_names, now_names = (
            [name_of(path) if path else "one unnamed source" for path in each] for each in (then, now)
        )
        raise StateError(f"This state shares no source with the pipeline: it has {then_names}, not {now_names}.")
    retired = {old[path].data: path for path in then if path not in new and old[path].data}
    for path, chain in new.items():
        if path not in old and chain.data in retired:
            raise StateError(
                f'{_called(chain)} has the data of the retired source "{name_of(retired[chain.data])}", and would '
                "repeat its rows from the start. Give it its old name."
            )
