"""How much of each source a run of any length uses. It follows from positions, so no row is read or planned."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from plait.analysis.sampling import Sample, live_share
from plait.analysis.stand_in import stand_in
from plait.core import SourcePath, from_step
from plait.errors import ConfigError
from plait.loader.epoch import Epoch
from plait.loader.history import History
from plait.loader.position import next_epoch
from plait.loader.stats import Passes, passes_in
from plait.ops.pack import Pack
from plait.order.mixer import NEVER

UNITS = ("rows", "documents", "tokens")

Figures = dict[str, float]  # "passes" and each of the UNITS


class Leg(NamedTuple):
    """Ticks over which nothing changes."""

    start: int
    stop: int
    is_served: bool  # or else skipped
    size: int
    growth: float  # the length of its rows, divided by the length at the start of the run


class Pace(NamedTuple):
    """A run whose batches go by cost or content, as one in which each tick is a single row."""

    history: History
    ticks: list[int]  # at which the first leg starts, and each one stops
    served: list[float]  # the share of each leg's rows that last="drop" leaves


def legs_of(history: History, steps: int, parts: int = 1) -> list[Leg]:
    """The run, in so many parts, and cut again at each change."""
    end, lengths = history.tick_at(steps), history.lengths or [(0, 1)]
    ticks = {history.tick_at(steps * part // parts) for part in range(parts + 1)} | {*history.stages()}
    ticks |= {history.tick_at(step) + each for step, count in history.skips for each in (0, count)}
    ticks |= {*dict(history.batch_sizes), *dict(history.jumps), *(at for c in history.chains for at, _ in c.weights)}
    legs = []
    for start, stop in pairwise(sorted(tick for tick in ticks if tick <= end)):
        size, length = (from_step(phases, start)[0][1] for phases in (history.batch_sizes, lengths))
        legs.append(Leg(start, stop, history.after_skip(start) == start, size, length / lengths[0][1]))
    return legs


def is_by_position(epoch: Epoch) -> bool:
    """Whether the run itself is indexed throughout, and so needs no stand-in."""
    traits, chains = epoch.stages.plan.form.root.traits, epoch.history.chains
    return traits.indexed and not traits.gaps and not any(tick for chain in chains for tick, _ in chain.excluded)


def forecast(
    epoch: Epoch, samples: Mapping[SourcePath, Sample], legs: list[Leg], pace: Pace | None
) -> list[dict[SourcePath, Figures]]:
    """What each leg uses of each source. `epoch` is the run's first."""
    reads, used = epoch.stages.plan.form.reads, []
    history, ticks, shares = pace or (epoch.history, [0, *(leg.stop for leg in legs)], [1.0] * len(legs))
    passes = _passes_at(epoch if is_by_position(epoch) else stand_in(epoch, history, samples), ticks)
    for leg, served, (before, after) in zip(legs, shares, pairwise(passes), strict=True):
        reads_then = epoch.stages.at(epoch.history, leg.start, leg.start).reads
        used.append(dict[SourcePath, Figures]())
        for path, sample in samples.items():
            made = after[path] - before[path]
            figures = {unit: made * served * leg.is_served * sample.flows[0].get(unit, 0) for unit in UNITS}
            if made and path in reads:  # the sample has none of the rows that were excluded later
                made *= live_share(reads[path]) / live_share(reads_then[path])
            used[-1][path] = figures | {"rows": figures["rows"] / leg.growth, "passes": made}
    return used


def exact_keys(epoch: Epoch, path: SourcePath, steps: int) -> set[str]:
    """Those of a source's figures that the forecast does not just estimate."""
    form, history = epoch.stages.plan.form, epoch.history
    # One epoch stands for all that are like it, and one pass for all of a repeated mix.
    by_chance = [at for at, mix in form.mixes.items() if mix.options.method == "random" or mix.options.per == "batch"]
    is_repeated = any(not form.mixes[at].traits.endless and form.lineage(at)[-1].traits.endless for at in by_chance)
    ends_early = epoch.last == "drop" and history.tick_at(steps) > (epoch.end or NEVER)
    if not is_by_position(epoch) or is_repeated or (by_chance and ends_early):
        return set()
    chain, lineage = form.chains[path], form.lineage(path)
    totals = next((op.by_index for op in chain if isinstance(op, Pack)), None)
    is_full = not totals.losses["padded_tokens"] if totals else form.root.traits.lengths
    # Rows of many lengths have known tokens only in whole passes.
    is_whole = epoch.end and steps % epoch.end == 0 and len(legs_of(history, steps)) == 1 and epoch.last != "drop"
    is_whole = is_whole and all(mix.options.until == "all" for mix in form.mixes.values())
    is_known = totals or (chain[-1].traits.length_column == "input_ids" and len(lineage) == len(chain) + len(path))
    tokens = ["tokens"] if is_full or (is_whole and is_known) else []
    return {"passes", "rows", *tokens, *([] if totals else ["documents"])}


def _passes_at(epoch: Epoch, ticks: list[int]) -> Iterator[Passes]:
    """The ticks must include every change. Between two of them, all whole epochs are then equally long."""
    earlier = dict.fromkeys((path for path, _ in epoch.context.sources), 0.0)

    def total(tick: int, times: int = 1) -> Passes:
        now = passes_in(epoch, tick, epoch.first_cursors())
        return {path: passes + times * now[path] for path, passes in earlier.items()}

    for previous, tick in pairwise([0, *ticks]):
        while (end := min(NEVER if epoch.end is None else epoch.end, epoch.jump[0] if epoch.jump else NEVER)) <= tick:
            if end == epoch.start:
                raise ConfigError(
                    "The recipe gives no batches, or too few rows to show in a sample. Check its filters."
                )
            times = (tick - epoch.start) // (end - epoch.start) if epoch.start >= previous else 1
            earlier = total(end, times)
            epoch = next_epoch(epoch, epoch.start + times * (end - epoch.start))
        yield total(tick)
        if epoch.next_stage == tick:
            epoch = replace(epoch, since=tick)
