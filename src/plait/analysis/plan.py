"""How much of each source a run uses, and what each rank needs for it."""

from __future__ import annotations

import math
from bisect import bisect_right
from dataclasses import dataclass
from typing import Any

from plait.analysis.batches import WHOLE, batches
from plait.analysis.drift import leads, spends_tokens
from plait.analysis.exact import exact_figures
from plait.analysis.forecast import Interval, forecast, total
from plait.analysis.legs import Leg, legs_of
from plait.analysis.lengths import row_length, tokens_in_a_pass
from plait.analysis.probes import lineages
from plait.analysis.sampling import SAMPLE_ROWS, Sample, sample_of
from plait.core import Op, SourcePath, name_of
from plait.core.iterate import size_of
from plait.errors import ConfigError, counted
from plait.io.progress import progress
from plait.loader.ranks import Rank
from plait.ops.decode import Decode
from plait.ops.group_by_length import GroupByLength
from plait.ops.pack import Pack
from plait.ops.read import Read
from plait.ops.shuffle_buffer import BufferedShuffle
from plait.recipe.parse import Recipe
from plait.runtime.runtime import Runtime
from plait.sources.folders import FolderSource
from plait.sources.shards import ShardSource
from plait.sources.tokens import TokenSource

MANY_PASSES, MOST_STEPS = 4, 10**12
_FORMATS = {"documents": ",", "passes": ",.2f", "rows": ",", "share": ".1%", "tokens": ",", "token_share": ".1%"}
_FASTEST = "fastest_lane_passes"
_DRIFT = 1.01  # the fastest lane's passes over the mean's, from which they are worth showing
_CHEAP_ROWS, _CHEAP_TOKENS, _CHEAP_STEPS = 200_000, 10_000_000, 20_000  # a run within these is read, not estimated
_CHEAP_DECODED, _CHEAP_BYTES = 2000, 10**9  # and these: rows of pictures or recordings, and bytes of any rows


@dataclass(frozen=True)
class Plan:
    summary: dict[str, Any]
    heading: str
    samples: dict[SourcePath, Sample]
    intervals: list[Interval]
    cheap_steps: int  # how many of the run's steps take only seconds to read


def source_table(summary: dict[str, Any]) -> tuple[list[str], list[list[str | None]]]:
    """The headings and the rows."""
    sources = summary["sources"]
    formats = _FORMATS | ({_FASTEST: ",.2f"} if any(map(_has_drifted, sources.values())) else {})

    def cell(source: dict[str, Any], key: str) -> str | None:
        return None if source[key] is None else f"{'~' * (key in source['estimated'])}{source[key]:{formats[key]}}"

    headings = ["source", *(f">{key.replace('_', ' ')}" for key in formats)]
    return headings, [[name, *(cell(source, key) for key in formats)] for name, source in sources.items()]


def steps_for(recipe: Recipe, tokens: float) -> int:
    """The most steps that hold no more than so many tokens, padding included."""
    root = recipe.dataset._op
    if not (length := _common_length(root)):
        raise ConfigError(
            "The tokens in a step are not known, since the rows may differ in length. Pass --steps, or pack every "
            "source to one length."
        )
    steps, left = 0, int(tokens)
    for leg in (leg for leg in legs_of(recipe, MOST_STEPS + 1) if not leg.skipped):
        batch_size, each = leg.size, leg.size * round(length * leg.growth)
        taken = min(leg.batches, left // each)
        steps, left = steps + taken, left - taken * each
        if taken < leg.batches:
            break
    if recipe.options.get("last") != "drop" and (size := size_of(root)):  # an epoch may end in a short batch
        epochs, rest = divmod(steps * batch_size + left // length, size)
        with recipe.loader(**WHOLE) as loader:
            steady = len(loader._position.epoch.history.batch_sizes) == 1
            steps = epochs * len(loader) + rest // batch_size if steady else steps
    if not 0 < steps <= MOST_STEPS:
        raise ConfigError(
            f"{tokens:,.0f} tokens make {counted(steps, 'step')} of {each:,} tokens, and a run has from "
            f"1 to {MOST_STEPS:,}."
        )
    return steps


def _common_length(root: Op) -> int | None:
    lengths = set(map(row_length, lineages(root).values()))
    return lengths.pop() if len(lengths) == 1 else None


def plan_of(recipe: Recipe, steps: int, world_size: int = 1) -> Plan:
    root = recipe.dataset._op
    with recipe.resumed(**{**WHOLE, "world_size": world_size, "steps": steps}) as loader:
        lanes = loader._position.epoch.history.lanes
    chains, samples, legs = lineages(root), {}, legs_of(recipe, steps)
    served = [leg for leg in legs if not leg.skipped]
    with progress("Sampling the sources", len(chains)) as advance:
        for path, lineage in chains.items():
            samples[path] = sample_of(path, lineage)
            advance(1)
    intervals, passed = forecast(root, samples, legs)
    used = total(intervals)
    exact = exact_figures(recipe, steps) if root.traits.indexed and not root.traits.gaps else {}
    for path, figures in exact.items():
        rows = figures["passes"] * (chains[path][0].traits.size or 0)
        used[path], passed[path] = rows * used[path] / passed[path] if passed[path] else rows, rows
    ahead = leads(chains, samples, used, 1 if root.traits.indexed else lanes)
    growth = _growth(intervals, served)
    sources = {
        name_of(path): _estimate(first, samples[path], used[path], passed[path], growth.get(path, 1.0), ahead[path])
        for path, (first, *_) in chains.items()
    }
    for path, figures in exact.items():
        source = sources[name_of(path)]
        source |= {key: value for key, value in figures.items() if source[key] is not None}
        source["estimated"] = [key for key in source["estimated"] if key not in figures]

    tokens = sum(source["tokens"] or 0 for source in sources.values())
    batch_rows = sum(leg.size * leg.batches for leg in legs)
    cost = max(max(sum(passed.values()), batch_rows) / _CHEAP_ROWS, tokens / _CHEAP_TOKENS, steps / _CHEAP_STEPS)
    decoded = sum(passed[path] for path, each in chains.items() if any(isinstance(op, Decode) for op in each))
    stored = sum(passed[path] * sample.row_bytes for path, sample in samples.items())
    cost = max(cost, decoded / _CHEAP_DECODED, stored / _CHEAP_BYTES)
    # Where the lengths are known, reading adds only the count of documents, which is worth no more than a sample.
    known = None not in map(tokens_in_a_pass, chains.values())
    is_exact = known and all(set(source["estimated"]) <= {"documents"} for source in sources.values())
    if cost <= 1 and not (is_exact and sum(used.values()) > SAMPLE_ROWS):
        _count(recipe, steps, sources)
    _add_shares(sources)

    overhead = (lanes + world_size - math.gcd(lanes, world_size)) / lanes
    held = max(len(Rank(rank, world_size, True).lanes(lanes)) for rank in range(world_size))
    for path, (first, *_) in chains.items():
        rows, reads = _needs(first, lanes, held, world_size, overhead) if used[path] else (0, 0)
        origin, row_bytes = first.source if isinstance(first, Read) else None, samples[path].row_bytes
        if isinstance(origin, TokenSource) and not origin.remote:
            rows = 0  # they are mapped
        elif isinstance(origin, ShardSource | FolderSource) and used[path]:
            # A window holds references, and a rank reads the files of its own rows, or of its own lanes.
            row_bytes = origin.load(0).nbytes / origin.block_rows[0]
            reads = 1.0 if root.traits.indexed else overhead
        sources[name_of(path)] |= {"memory_bytes": round(rows * row_bytes), "read_overhead": reads}
    length = _common_length(root)
    summary = {
        "steps": steps,
        "global_batch_size": served[-1].size,
        "tokens_per_step": served[-1].size * round(length * served[-1].growth) if length else None,
        "world_size": world_size,
        "lanes": lanes,
        "sources": sources,
        "memory_bytes": sum(source["memory_bytes"] for source in sources.values()),
        "memory_budget_bytes": Runtime(recipe.options.get("memory"), world_size).blocks.memory,
        "lane_overhead": overhead,
    }
    summary["warnings"] = _warnings(summary, {name_of(path) for path in chains if spends_tokens(chains[path])})
    sizes = sorted({leg.size for leg in served})
    in_a_step = f"{sizes[0]:,} to " * (len(sizes) > 1) + counted(sizes[-1], "row")
    heading = f"{counted(steps, 'step')} of {in_a_step} in {counted(lanes, 'lane')}"
    return Plan(summary, heading, samples, intervals, max(1, int(steps / max(1, cost))))


def _growth(intervals: list[Interval], legs: list[Leg]) -> dict[SourcePath, float]:
    """How much longer each source's rows are than the first ones, on average."""
    starts = [leg.start for leg in legs]
    growths = [legs[bisect_right(starts, interval.start) - 1].growth for interval in intervals]
    return {
        path: used / sum(each.used.get(path, 0) / growth for each, growth in zip(intervals, growths, strict=True))
        for path, used in total(intervals).items()
        if used
    }


def _estimate(first: Op, sample: Sample, used: float, passed: float, growth: float, lead: float) -> dict[str, Any]:
    counts: dict[str, Any] = {
        unit: round(used * sample.per_row(0, unit) / (growth if unit == "rows" else 1))
        for unit in ("rows", "documents", "tokens")
    }
    if sample.flows[0].tokens is None:
        counts["tokens"] = None
    rows = first.traits.size
    counts["passes"] = None if rows is None else passed / max(1, rows)
    counts[_FASTEST] = counts["passes"] and counts["passes"] * lead
    return {"stored_rows": rows, **counts, "estimated": [key for key, value in counts.items() if value is not None]}


def _count(recipe: Recipe, steps: int, sources: dict[str, dict[str, Any]]) -> None:
    root = recipe.dataset._op
    with recipe.loader(**WHOLE) as loader, progress("Counting", steps) as advance:
        for _ in batches(loader, steps):
            advance(1)
        # A streaming pipeline's passes are known for this epoch only: an earlier one may have ended mid-source.
        unsure = {"passes", _FASTEST} if loader.epoch and not root.traits.indexed else set()
        served = loader.stats()["sources"]
    for path, lineage in lineages(root).items():
        source, counts = sources[name_of(path)], served[name_of(path)]
        estimate = source["passes"]
        source |= {key: counts[key] for key in counts.keys() - unsure if source.get(key) is not None}
        source["estimated"] = [key for key in source["estimated"] if key in unsure]
        # A cursor that stays at the start of a group of rows lags behind them, so the documents can tell more.
        # A long document counts as soon as it is begun, though, and there the estimate is nearer.
        if source["stored_rows"] and any(map(_reads_groups, lineage)):
            source["passes"] = max(source["passes"], min(estimate, source["documents"] / source["stored_rows"]))
            source[_FASTEST] = max(source[_FASTEST], source["passes"])


def _reads_groups(op: Op) -> bool:
    return isinstance(op, BufferedShuffle | GroupByLength) or (isinstance(op, Pack) and op.method != "concat")


def _add_shares(sources: dict[str, dict[str, Any]]) -> None:
    for key, unit in (("share", "rows"), ("token_share", "tokens")):
        whole = sum(source[unit] or 0 for source in sources.values())
        for source in sources.values():
            source[key] = None if source[unit] is None else source[unit] / max(1, whole)
            source["estimated"] += [key] * (unit in source["estimated"])


def _needs(first: Op, lanes: int, held: int, world_size: int, overhead: float) -> tuple[float, float]:
    """The rows that a rank with `held` lanes keeps decoded, and how many times its fair share it reads."""
    if not isinstance(first, Read):
        return 0, world_size
    rows, block = first.stop - first.start, float(first.source.block_rows.mean())
    if first.index:  # a block is decoded whole, however few of its rows are kept
        rows = rows * first.index.stored_rows // max(1, first.index.rows)
    window = (first.window or rows) if first.shuffle else 0
    if window >= rows:
        return rows, world_size
    # A lane holds its window and the next one, and shares a block with its neighbour.
    kept = held * (2 * max(window / lanes, block) + block)
    return min(rows, kept), min(world_size, overhead + (world_size - 1) * block / rows)


def _has_drifted(source: dict[str, Any]) -> bool:
    return bool(source["passes"] and source[_FASTEST] > _DRIFT * source["passes"])


def _warnings(summary: dict[str, Any], spent_by_tokens: set[str]) -> list[str]:
    found = []
    for name, source in summary["sources"].items():
        if round(source["passes"] or 0, 2) > MANY_PASSES:
            found.append(f"{name!r} is repeated heavily: {source['passes']:,.1f} passes over it in this run.")
        elif not source["rows"]:
            found.append(f"{name!r} gives no rows in this run.")
        if name in spent_by_tokens and _has_drifted(source) and source[_FASTEST] > 1:
            found.append(
                f"The fastest lane goes over {name!r} {source[_FASTEST]:,.2f} times, and the mean lane "
                f"{source['passes']:,.2f}, so some documents are repeated before others have been seen. To give each "
                'lane equal tokens, index() the source before shuffle, repeat and pack(method="concat"), and mix last.'
            )
    if summary["memory_bytes"] > summary["memory_budget_bytes"]:
        found.append("Decoded blocks may spill to the cache. Use a smaller shuffle window, or raise `memory`.")
    return found
