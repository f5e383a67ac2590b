"""`plait plan`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from plait.analysis.batches import WHOLE, batches
from plait.analysis.forecast import Stretch, forecast, total
from plait.analysis.probes import leaves
from plait.analysis.sampling import Sample, sample_of
from plait.cli.options import Imports, Json, RecipePath, Steps, WorldSize, open_recipe, run_length
from plait.cli.terminal import counted, emit, progress, say, size, table, warn
from plait.core.context import SourcePath, name_of
from plait.core.step import Step
from plait.loader.ranks import Rank
from plait.recipe.parse import Recipe
from plait.runtime.blocks import BlockStore
from plait.steps.read import Read

MANY_PASSES = 4
FORMS = {"documents": ",", "passes": ",.2f", "rows": ",", "share": ".1%", "tokens": ",", "token_share": ".1%"}
COLUMNS = ("source", *(f">{key.replace('_', ' ')}" for key in FORMS))
_CHEAP_ROWS, _CHEAP_TOKENS, _CHEAP_STEPS = 200_000, 10_000_000, 20_000  # what is read for real


@dataclass(frozen=True)
class Plan:
    summary: dict[str, Any]
    samples: dict[SourcePath, Sample]
    stretches: list[Stretch]
    cheap_steps: int  # how many of the run's steps take only seconds to read


def plan(
    recipe: RecipePath,
    steps: Steps = None,
    world_size: WorldSize = 1,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Say how much of each source a run uses, how often it repeats, and what each rank needs."""
    parsed = open_recipe(recipe, imports)
    summary = plan_of(parsed, run_length(parsed, steps), world_size).summary
    for warning in summary["warnings"]:
        warn(warning)
    if as_json:
        return emit(summary)
    say(heading(summary), "bold")
    table(COLUMNS, source_rows(summary))
    if any(source["estimated"] for source in summary["sources"].values()):
        say("~ marks what is estimated from a sample of the source.")
    table(
        ["source", ">rows stored", ">memory per rank", ">read overhead"],
        (
            [name, each["stored_rows"], f"~{size(each['memory_bytes'])}", f"~{each['read_overhead']:.2f}"]
            for name, each in summary["sources"].items()
        ),
    )
    say(
        f"At world size {world_size:,}, a rank holds about {size(summary['memory_bytes'])} of decoded data "
        f"(its budget here: {size(summary['memory_budget_bytes'])}), and its lanes cover "
        f"{summary['lane_overhead']:.2f} times its fair share."
    )


def heading(summary: dict[str, Any]) -> str:
    return (
        f"{counted(summary['steps'], 'step')} of {counted(summary['global_batch_size'], 'row')} "
        f"in {counted(summary['lanes'], 'lane')}"
    )


def source_rows(summary: dict[str, Any]) -> Iterator[list[str | None]]:
    for name, source in summary["sources"].items():
        marks = {key: "~" * (key in source["estimated"]) for key in FORMS}
        yield [name, *(None if source[key] is None else f"{marks[key]}{source[key]:{FORMS[key]}}" for key in FORMS)]


def plan_of(recipe: Recipe, steps: int, world_size: int = 1) -> Plan:
    root = recipe.dataset._step
    with recipe.loader(**{**WHOLE, "world_size": world_size, "steps": steps}) as loader:
        lanes = loader.state_dict()["setup"]["lanes"]
    firsts, samples, batch_size = leaves(root), {}, recipe.options["global_batch_size"]
    with progress("Sampling the sources", len(firsts)) as advance:
        for path in firsts:
            samples[path] = sample_of(root, path)
            advance(1)
    stretches = forecast(root, samples, batch_size, steps)
    used = total(stretches)
    sources = {name_of(path): _estimate(first, samples[path], used[path]) for path, first in firsts.items()}

    tokens = sum(source["tokens"] or 0 for source in sources.values())
    cost = max(max(sum(used.values()), steps * batch_size) / _CHEAP_ROWS, tokens / _CHEAP_TOKENS, steps / _CHEAP_STEPS)
    if cost <= 1:
        _count(recipe, steps, sources)
    elif root.traits.indexed:
        _compute(recipe, steps, sources)
    _add_shares(sources)

    overhead = (lanes + world_size - math.gcd(lanes, world_size)) / lanes
    held = max(len(Rank(rank, world_size, True).lanes(lanes)) for rank in range(world_size))
    for path, first in firsts.items():
        rows, reads = _needs(first, lanes, held, world_size, overhead) if used[path] else (0, 0)
        sources[name_of(path)] |= {"memory_bytes": round(rows * samples[path].row_bytes), "read_overhead": reads}
    summary = {
        "steps": steps,
        "global_batch_size": batch_size,
        "world_size": world_size,
        "lanes": lanes,
        "sources": sources,
        "memory_bytes": sum(source["memory_bytes"] for source in sources.values()),
        "memory_budget_bytes": BlockStore(recipe.options.get("memory")).memory,
        "lane_overhead": overhead,
    }
    return Plan({**summary, "warnings": _warnings(summary)}, samples, stretches, max(1, int(steps / max(1, cost))))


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
        # Cursors say nothing of earlier epochs, which may have ended before a source did.
        unsure = {"passes"} if loader.epoch and not recipe.dataset._step.traits.indexed else set()
        for name, counts in loader.stats()["sources"].items():
            source = sources[name]
            source |= {key: counts[key] for key in source["estimated"] if key not in unsure}
            source["estimated"] = [key for key in source["estimated"] if key in unsure]
            if source["stored_rows"]:  # a cursor stays at the start of a group that best-fit or a buffer has begun
                source["passes"] = max(source["passes"], source["documents"] / source["stored_rows"])


def _compute(recipe: Recipe, steps: int, sources: dict[str, dict[str, Any]]) -> None:
    """An indexed pipeline knows its rows at any step."""
    with recipe.loader(**WHOLE) as loader:
        loader.seek(steps)
        if loader.epoch and recipe.options.get("last") == "drop":
            return  # its passes count the rows that were dropped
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
