"""How much of each source a run uses, and what each rank needs for it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from plait.analysis.batches import WHOLE, batches
from plait.analysis.forecast import Interval, forecast, total
from plait.analysis.probes import lineages
from plait.analysis.sampling import Sample, sample_of
from plait.analysis.wording import counted
from plait.core import SourcePath, Step, name_of
from plait.io.progress import progress
from plait.loader.ranks import Rank
from plait.recipe.parse import Recipe
from plait.runtime.runtime import Runtime
from plait.steps.read import Read

MANY_PASSES = 4
_FORMATS = {"documents": ",", "passes": ",.2f", "rows": ",", "share": ".1%", "tokens": ",", "token_share": ".1%"}
COLUMNS = ("source", *(f">{key.replace('_', ' ')}" for key in _FORMATS))
_CHEAP_ROWS, _CHEAP_TOKENS, _CHEAP_STEPS = 200_000, 10_000_000, 20_000  # a run within these is read, not estimated


@dataclass(frozen=True)
class Plan:
    summary: dict[str, Any]
    samples: dict[SourcePath, Sample]
    intervals: list[Interval]
    cheap_steps: int  # how many of the run's steps take only seconds to read


def heading(summary: dict[str, Any]) -> str:
    return (
        f"{counted(summary['steps'], 'step')} of {counted(summary['global_batch_size'], 'row')} "
        f"in {counted(summary['lanes'], 'lane')}"
    )


def source_rows(summary: dict[str, Any]) -> Iterator[list[str | None]]:
    for name, source in summary["sources"].items():
        marks = {key: "~" * (key in source["estimated"]) for key in _FORMATS}
        yield [
            name,
            *(None if source[key] is None else f"{marks[key]}{source[key]:{_FORMATS[key]}}" for key in _FORMATS),
        ]


def plan_of(recipe: Recipe, steps: int, world_size: int = 1) -> Plan:
    root = recipe.dataset._step
    with recipe.loader(**{**WHOLE, "world_size": world_size, "steps": steps}) as loader:
        lanes = loader.state_dict()["setup"]["lanes"]
    chains, samples, batch_size = lineages(root), {}, recipe.options["global_batch_size"]
    with progress("Sampling the sources", len(chains)) as advance:
        for path, lineage in chains.items():
            samples[path] = sample_of(path, lineage)
            advance(1)
    intervals = forecast(root, samples, batch_size, steps)
    used = total(intervals)
    sources = {name_of(path): _estimate(first, samples[path], used[path]) for path, (first, *_) in chains.items()}

    tokens = sum(source["tokens"] or 0 for source in sources.values())
    cost = max(max(sum(used.values()), steps * batch_size) / _CHEAP_ROWS, tokens / _CHEAP_TOKENS, steps / _CHEAP_STEPS)
    if cost <= 1:
        _count(recipe, steps, sources)
    elif root.traits.indexed:
        _compute(recipe, steps, sources)
    _add_shares(sources)

    overhead = (lanes + world_size - math.gcd(lanes, world_size)) / lanes
    held = max(len(Rank(rank, world_size, True).lanes(lanes)) for rank in range(world_size))
    for path, (first, *_) in chains.items():
        rows, reads = _needs(first, lanes, held, world_size, overhead) if used[path] else (0, 0)
        sources[name_of(path)] |= {"memory_bytes": round(rows * samples[path].row_bytes), "read_overhead": reads}
    summary = {
        "steps": steps,
        "global_batch_size": batch_size,
        "world_size": world_size,
        "lanes": lanes,
        "sources": sources,
        "memory_bytes": sum(source["memory_bytes"] for source in sources.values()),
        "memory_budget_bytes": Runtime(recipe.options.get("memory"), world_size).blocks.memory,
        "lane_overhead": overhead,
    }
    return Plan({**summary, "warnings": _warnings(summary)}, samples, intervals, max(1, int(steps / max(1, cost))))


def _estimate(first: Step, sample: Sample, used: float) -> dict[str, Any]:
    counts: dict[str, Any] = {unit: round(used * sample.per_row(0, unit)) for unit in ("rows", "documents", "tokens")}
    if sample.flows[0].tokens is None:
        counts["tokens"] = None
    rows = first.traits.size
    counts["passes"] = None if rows is None else used / max(1, rows)
    return {"stored_rows": rows, **counts, "estimated": [key for key, value in counts.items() if value is not None]}


def _count(recipe: Recipe, steps: int, sources: dict[str, dict[str, Any]]) -> None:
    with recipe.loader(**{**WHOLE, "format": "numpy"}) as loader, progress("Counting", steps) as advance:
        for _ in batches(loader, steps):
            advance(1)
        # A streaming pipeline's passes are known for this epoch only: an earlier one may have ended mid-source.
        unsure = {"passes"} if loader.epoch and not recipe.dataset._step.traits.indexed else set()
        steps_of = {name_of(path): lineage for path, lineage in lineages(recipe.dataset._step).items()}
        for name, counts in loader.stats()["sources"].items():
            source = sources[name]
            source |= {key: counts[key] for key in source["estimated"] if key not in unsure}
            source["estimated"] = [key for key in source["estimated"] if key in unsure]
            # The cursor lags behind while best-fit packing or a buffer holds rows, so the documents can tell more.
            if source["stored_rows"] and not any(step.traits.one_to_many for step in steps_of[name]):
                source["passes"] = max(source["passes"], source["documents"] / source["stored_rows"])


def _compute(recipe: Recipe, steps: int, sources: dict[str, dict[str, Any]]) -> None:
    """Replaces the estimated rows by exact ones, which an indexed pipeline knows at any step without reading."""
    with recipe.loader(**WHOLE) as loader:
        loader.seek(steps)
        if loader.epoch and recipe.options.get("last") == "drop":
            return  # the loader's passes would include the rows of each epoch's dropped batch
        for name, counts in loader.stats()["sources"].items():
            source = sources[name]
            rows = round(counts["passes"] * source["stored_rows"])
            tokens = source["tokens"] and round(source["tokens"] * rows / max(1, source["rows"]))
            source |= {"rows": rows, "documents": rows, "tokens": tokens, "passes": counts["passes"]}
            source["estimated"] = [] if tokens is None else ["tokens"]


def _add_shares(sources: dict[str, dict[str, Any]]) -> None:
    for key, unit in (("share", "rows"), ("token_share", "tokens")):
        whole = sum(source[unit] or 0 for source in sources.values())
        for source in sources.values():
            source[key] = None if source[unit] is None else source[unit] / max(1, whole)
            source["estimated"] += [key] * (unit in source["estimated"])


def _needs(first: Step, lanes: int, held: int, world_size: int, overhead: float) -> tuple[float, float]:
    """The rows that a rank with `held` lanes keeps decoded, and how many times its fair share it reads."""
    if not isinstance(first, Read):
        return 0, world_size
    rows, block = first.stop - first.start, float(first.source.block_rows.mean())
    window = (first.window or rows) if first.shuffle else 0
    if window >= rows:
        return rows, world_size
    # A lane holds its window and the next one, and shares a block with its neighbour.
    kept = held * (2 * max(window / lanes, block) + block)
    return min(rows, kept), min(world_size, overhead + (world_size - 1) * block / rows)


def _warnings(summary: dict[str, Any]) -> list[str]:
    found = []
    for name, source in summary["sources"].items():
        if (source["passes"] or 0) > MANY_PASSES:
            found.append(f"{name!r} is repeated heavily: {source['passes']:,.1f} passes over it in this run.")
        elif not source["rows"]:
            found.append(f"{name!r} gives no rows in this run.")
    if summary["memory_bytes"] > summary["memory_budget_bytes"]:
        found.append("Decoded blocks may spill to the cache. Use a smaller shuffle window, or raise `memory`.")
    return found
