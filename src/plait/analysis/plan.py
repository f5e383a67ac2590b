"""How much of each source a run uses, and what each rank needs for it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from plait.analysis.batches import WHOLE, batches, needs_no_reading, planning, token_measure
from plait.analysis.forecast import UNITS, Figures, exact_keys, forecast, legs_of
from plait.analysis.sampling import Sample, sample_of
from plait.analysis.trials import costs_of, pace_of
from plait.core import SourcePath, name_of
from plait.errors import ConfigError, StateError, counted
from plait.io.progress import progress
from plait.loader.epoch import Epoch
from plait.loader.loader import Loader
from plait.loader.ranks import Rank
from plait.ops.batches.rules import Budget, Rules
from plait.ops.decode import Decode
from plait.plan.form import Form
from plait.plan.plan import Plan
from plait.recipe.parse import Recipe
from plait.runtime.runtime import Runtime
from plait.sources.tokens import TokenSource

MANY_PASSES, MOST_STEPS = 4, 10**12
_FORMATS = {"documents": ",", "passes": ",.2f", "rows": ",", "share": ".1%", "tokens": ",", "token_share": ".1%"}
_FASTEST = "fastest_lane_passes"
_DRIFT = 1.01  # the fastest lane's passes over the mean's, from which they are worth showing
# A run within these limits takes only seconds to go through. The second line applies only if its rows must be read.
_CHEAP_STEPS, _CHEAP_PLANNED_ROWS = 20_000, 2_000_000
_CHEAP_ROWS, _CHEAP_TOKENS, _CHEAP_DECODED, _CHEAP_BYTES = 200_000, 10_000_000, 2000, 10**9


class Outlook(NamedTuple):
    summary: dict[str, Any]
    heading: str
    form: Form  # as the user wrote it
    samples: dict[SourcePath, Sample]
    legs: list[tuple[int, dict[SourcePath, Figures]]]  # the step at which each ends, and what it uses
    read_steps: int  # how many of the run's steps take only seconds to read
    planned_steps: int  # the same for counting them, which may need no reading


def source_table(summary: dict[str, Any]) -> tuple[list[str], list[list[str | None]]]:
    """The headings and the rows."""
    sources = summary["sources"]
    has_drifted = any((each[_FASTEST] or 0) > _DRIFT * (each["passes"] or math.inf) for each in sources.values())
    formats = _FORMATS | ({_FASTEST: ",.2f"} if has_drifted else {})

    def cell(source: dict[str, Any], key: str) -> str | None:
        mark = "~" if key in source["estimated"] else ""
        return None if source[key] is None else f"{mark}{source[key]:{formats[key]}}"

    headings = ["source", *(f">{key.replace('_', ' ')}" for key in formats)]
    return headings, [[name, *(cell(source, key) for key in formats)] for name, source in sources.items()]


def cost_figures(summary: dict[str, Any]) -> dict[str, float]:
    costs = summary["costs"].items()
    return {name.replace("_", " "): value for name, value in costs if name != "steps" and value is not None}


def steps_for(recipe: Recipe, tokens: float) -> int:
    """The most steps that hold no more than so many tokens, padding included. A Budget's counts as full."""
    if (budget := recipe.rules.budget) and budget.by == "input_ids":
        return _within_reach(int(tokens // budget.amount), tokens, budget.amount)
    if recipe.rules.chooses_rows or not (lengths := recipe.dataset._op.traits.lengths):
        raise ConfigError(
            "The tokens in a step are not known, since the rows may differ in length or in number. Pass --steps, or "
            "pack every source to one length."
        )
    with recipe.loader(**WHOLE) as loader:
        epoch, length, steps, left = loader._begun().epoch, lengths.values[0][1], 0, int(tokens)
    for leg in (leg for leg in legs_of(epoch.history, MOST_STEPS + 1) if leg.is_served):
        each = leg.size * round(length * leg.growth)
        taken = min(leg.stop - leg.start, left // each)
        steps, left = steps + taken, left - taken * each
        if taken < leg.stop - leg.start:
            break
    if epoch.end and epoch.bound.size and epoch.last != "drop" and len(epoch.history.batch_sizes) == 1:
        epochs, rest = divmod(steps * leg.size + left // length, epoch.bound.size)  # each may end in a short batch
        steps = epochs * epoch.end + rest // leg.size
    return _within_reach(steps, tokens, each)


def _within_reach(steps: int, tokens: float, each: float) -> int:
    if not 0 < steps <= MOST_STEPS:
        raise ConfigError(
            f"{tokens:,.0f} tokens make {counted(steps, 'step')} of {each:,.0f} tokens, and a run has from "
            f"1 to {MOST_STEPS:,}."
        )
    return steps


def outlook_of(recipe: Recipe, steps: int, world_size: int = 1, parts: int = 1) -> Outlook:
    """It has at least so many `parts` as legs."""
    with recipe.resumed(**{**WHOLE, "world_size": world_size, "steps": steps}) as job, recipe.locate_errors():
        job._request.check_ranks(job._position.epoch.history)  # both raise what the job would
    with recipe.loader(**WHOLE) as loader:
        epoch = loader._begun().epoch
        plan, history, samples = epoch.stages.plan, epoch.history, {}
        _refuse_missing_sources(epoch, steps)
        with progress("Sampling the sources", len(plan.form.sources)) as advance:
            for path in plan.form.sources:
                samples[path] = sample_of(plan, path)
                advance(1)
        legs = legs_of(history, steps, parts)
        rules = plan.rules if plan.rules and plan.rules.chooses_rows else None
        used = forecast(epoch, samples, legs, pace_of(recipe, rules, history, legs) if rules else None)
        totals = {path: {key: sum(each[path][key] for each in used) for key in ("passes", *UNITS)} for path in samples}
        sources = {name_of(path): _estimate(epoch, path, steps, samples[path], totals[path]) for path in samples}

        reading_cost, planning_cost = _costs(plan, steps, samples, totals)
        if min(reading_cost, planning_cost) <= 1:
            _count(loader, steps, sources, may_read=reading_cost <= 1)
    _add_shares(sources)
    read_steps, planned_steps = (max(1, int(steps / max(1, cost))) for cost in (reading_cost, planning_cost))

    lanes, served = history.parts or history.lanes, [leg for leg in legs if leg.is_served]
    overhead = world_size if plan.rules else (lanes + world_size - math.gcd(lanes, world_size)) / lanes
    for path, sample in samples.items():
        memory, reads = _needs(epoch, path, sample, world_size, overhead) if sources[name_of(path)]["rows"] else (0, 0)
        sources[name_of(path)] |= {"memory_bytes": round(memory), "read_overhead": reads}
    lengths, size = plan.form.root.traits.lengths, rules.size if rules else served[-1].size
    length = round(lengths.values[0][1] * served[-1].growth) if lengths else None
    has_costs = plan.rules and (plan.rules.budget or plan.rules.balance)
    summary = {
        "steps": steps,
        "global_batch_size": {"budget": size.amount, "by": size.by} if isinstance(size, Budget) else size,
        "tokens_per_step": size * length if length and isinstance(size, int) else None,
        "world_size": world_size,
        "lanes": lanes,
        "sources": sources,
        "memory_bytes": sum(source["memory_bytes"] for source in sources.values()),
        "memory_budget_bytes": Runtime(recipe.options.get("memory"), world_size).blocks.memory,
        "lane_overhead": overhead,
        "costs": costs_of(recipe, planned_steps, world_size) if has_costs else None,
    }
    summary["warnings"] = _warnings(summary)
    smallest, largest = min(leg.size for leg in served), max(leg.size for leg in served)
    in_a_step = (f"{smallest:,} to " if smallest < largest else "") + counted(largest, "row")
    in_a_step = _in_words(rules, sum(each["rows"] for each in sources.values()) / steps) if rules else in_a_step
    heading = f"{counted(steps, 'step')} of {in_a_step} in {counted(lanes, 'lane')}"
    by_step = [(history.step_at(leg.stop), each) for leg, each in zip(legs, used, strict=True) if leg.is_served]
    return Outlook(summary, heading, plan.given, samples, by_step, read_steps, planned_steps)


def _in_words(rules: Rules, mean_rows: float) -> str:
    size, mean = rules.size, f"{mean_rows:,.1f} rows on average"
    if isinstance(size, Budget):
        return f"a budget of {size.amount:,.10g} by {size.by} ({mean})"
    if isinstance(size, Mapping):
        return f"each source's own size ({mean})"
    return counted(size, "row")


def _count(loader: Loader, steps: int, sources: dict[str, dict[str, Any]], may_read: bool) -> None:
    """Puts the loader's own counts in place of the estimates. Tokens that nothing has measured take reading."""
    plan = loader._position.epoch.stages.plan
    lacks_tokens = (
        plan.rules and not token_measure(plan) and any(each["tokens"] is not None for each in sources.values())
    )
    is_read = not needs_no_reading(plan) or (lacks_tokens and may_read)
    with progress("Counting", steps) as advance:
        for _ in batches(loader if is_read else planning(loader), steps):
            advance(1)
    for name, counts in loader.stats()["sources"].items():
        source, estimated = sources[name], []
        if lacks_tokens and not is_read and source["tokens"] is not None:
            counts["tokens"], estimated = round(source["tokens"] * counts["rows"] / max(1, source["rows"])), ["tokens"]
        known = [key for key in ("passes", *UNITS) if source[key] is not None]
        source |= {key: counts[key] for key in known} | {"estimated": estimated}
        source[_FASTEST] = counts[_FASTEST] if "passes" in known else None


def _refuse_missing_sources(epoch: Epoch, steps: int) -> None:
    for chain in (chain for chain in epoch.history.chains if chain.path in epoch.form.mixes):
        phases = (weights for tick, weights in chain.phases() if tick < epoch.history.tick_at(steps))
        drawn = {(*chain.path, name) for weights in phases for name in weights if weights[name]}
        if missing := drawn - epoch.form.chains.keys():
            name = name_of(min(missing))
            raise StateError(f"This run had rows of {name!r}. Put it back in the recipe, with weight 0.")


def _estimate(epoch: Epoch, path: SourcePath, steps: int, sample: Sample, total: Figures) -> dict[str, Any]:
    plan, exact = epoch.stages.plan, exact_keys(epoch, path, steps)
    stored = plan.given.sources[path].traits.size
    figures = {
        **{unit: round(total[unit]) for unit in UNITS},
        **({} if "tokens" in sample.flows[0] else {"tokens": None}),
        "passes": None if stored is None else round(total["passes"], 9),
    }
    return {
        "stored_rows": stored,
        "measured": path in plan.measurements or (path in plan.costs and bool(plan.costs[path].fingerprint)),
        **figures,
        _FASTEST: figures["passes"] if "passes" in exact else None,
        "estimated": [key for key, value in figures.items() if value is not None and key not in exact],
    }


def _costs(
    plan: Plan, steps: int, samples: dict[SourcePath, Sample], totals: dict[SourcePath, Figures]
) -> tuple[float, float]:
    """Of reading the run, and of counting it in the quickest way. At 1, that takes a few seconds."""
    form = plan.form
    gone_over = {path: totals[path]["passes"] * (head.traits.size or 0) for path, head in form.sources.items()}
    rows = sum(max(gone_over[path], each["rows"], each["documents"]) for path, each in totals.items())
    decoded = sum(gone_over[path] for path in totals if any(isinstance(op, Decode) for op in form.lineage(path)))
    stored = sum(gone_over[path] * sample.row_bytes for path, sample in samples.items())
    tokens = sum(each["tokens"] for each in totals.values())
    reading = max(rows / _CHEAP_ROWS, tokens / _CHEAP_TOKENS, decoded / _CHEAP_DECODED, stored / _CHEAP_BYTES)
    counting = rows / _CHEAP_PLANNED_ROWS if needs_no_reading(plan) else reading
    return max(reading, steps / _CHEAP_STEPS), max(counting, steps / _CHEAP_STEPS)


def _add_shares(sources: dict[str, dict[str, Any]]) -> None:
    for key, unit in (("share", "rows"), ("token_share", "tokens")):
        whole = sum(source[unit] or 0 for source in sources.values())
        for source in sources.values():
            source[key] = None if source[unit] is None else source[unit] / max(1, whole)
            source["estimated"] += [key] if unit in source["estimated"] else []


def _needs(epoch: Epoch, path: SourcePath, sample: Sample, world_size: int, overhead: float) -> tuple[float, float]:
    """The bytes that a rank keeps decoded, and how many times its fair share it reads."""
    if (read := epoch.form.reads.get(path)) is None:
        return 0, world_size
    source, lanes = read.source, epoch.history.lanes
    rows, block = read.stop - read.start, float(source.block_rows.mean())
    if read.index:  # a block is decoded whole, however few of its rows are kept
        rows = rows * read.index.stored_rows // max(1, read.index.rows)
    window, reads = (read.window or rows) if read.shuffle else 0, float(world_size)
    if window < rows:  # a lane holds its window and the next one, and shares a block with its neighbour
        readers = 1 if epoch.plans_whole else world_size  # that share out the lanes
        held = max(len(Rank(rank, readers, True).lanes(lanes)) for rank in range(readers))
        reads = min(world_size, overhead + (world_size - 1) * block / rows)
        rows = min(rows, round(held * (2 * max(window / lanes, block) + block)))
    if isinstance(source, TokenSource):
        return rows * sample.row_bytes if source.remote else 0, reads  # local ones are mapped
    if source.by_reference:  # a rank reads the files of its own rows, or else of its own lanes
        return rows * source.load(0).nbytes / source.block_rows[0], 1.0 if epoch.pipeline.planned else overhead
    return rows * sample.row_bytes, reads


def _warnings(summary: dict[str, Any]) -> list[str]:
    found = []
    for name, source in summary["sources"].items():
        if round(source["passes"] or 0, 2) > MANY_PASSES:
            found.append(f"{name!r} is repeated heavily: {source['passes']:,.1f} passes over it in this run.")
        elif not source["rows"]:
            found.append(f"{name!r} gives no rows in this run.")
    if summary["memory_bytes"] > summary["memory_budget_bytes"]:
        found.append("Decoded blocks may spill to the cache. Use a smaller shuffle window, or raise `memory`.")
    return found
