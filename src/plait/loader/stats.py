"""What a loader has handed over, counted from the rows' origins and the lanes' cursors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from plait.core import Cursors, Indexed, SourcePath, from_step, losses_between, name_of
from plait.loader.chunks import ChunkMetadata
from plait.loader.epoch import Epoch
from plait.loader.whole import SUMS
from plait.order.grouping import ranges
from plait.plan.explain import weighed_unit
from plait.prepare.tracing import pieces_of

Counters = Counter[Any]  # by a counter's name, or by (unit, a source's path)
Passes = dict[SourcePath, float]

_UNITS = ("rows", "documents", "tokens")
_MOST_LANES = 64  # that are compared to find the fastest


class Served(NamedTuple):
    """What a rank has handed over since its loader was made. The latest chunk is added up only when somebody asks."""

    before: Counters
    chunk: ChunkMetadata | None = None
    steps: int = 0  # of that chunk
    padded_tokens: int = 0  # by the collate, in those steps
    cut_tokens: int = 0

    def total(self) -> Counters:
        total = self.before + Counter(padded_tokens=self.padded_tokens, dropped_tokens=self.cut_tokens)
        return total if self.chunk is None else total + _counts_of(self.chunk, self.steps)

    def trace(self) -> list[dict[str, Any]]:
        return [] if self.chunk is None else _trace_of(self.chunk, self.steps - 1)


def _counts_of(chunk: ChunkMetadata, steps: int) -> Counters:
    """The counts of a chunk's first steps."""
    parts, stop, sources = chunk.parts[:steps], chunk.bounds[steps], chunk.epoch.context.sources
    origins, tokens = chunk.origins.slice(0, stop), chunk.tokens
    counters = losses_between(chunk.epoch.fields, chunk.cursors[0], chunk.cursors[steps])
    rows: Any = slice(stop)
    if sum(part.real for part in parts) < stop:
        rows = ranges(np.array(chunk.bounds[:steps]), np.array([part.real for part in parts]))
        origins = origins.take(rows)
        counters["padded_rows"] = sum(part.size - part.real for part in parts)

    def count(numbers: Any, weights: Any = None) -> Any:
        return np.bincount(numbers, weights, len(sources)).astype(np.int64)

    source = np.ascontiguousarray(origins.source)
    if origins.bounds is None:
        counts = [count(source)] * 2 + [count(source[:0]) if tokens is None else count(source, tokens[rows].clip(0))]
    else:
        sizes = origins.stop - origins.start
        if tokens is not None:  # a mix may put plain rows beside packed ones
            sizes = np.where(origins.start < 0, np.repeat(tokens[rows].clip(0), origins.counts()), sizes)
        counts = [count(source[origins.bounds[:-1]]), count(source[origins.start <= 0]), count(source, sizes)]
    for unit, each in zip(_UNITS, counts, strict=True):
        counters.update({(unit, sources[i][0]): int(each[i]) for i in np.flatnonzero(each).tolist()})
    counters.update(origins.losses())
    if chunk.sums is not None:
        counters.update(dict(zip(SUMS, chunk.sums[:steps].sum(axis=0).tolist(), strict=True)))
    return counters


def passes_in(epoch: Epoch, tick: int, cursors: Cursors) -> Passes:
    """The whole job's passes over each source in this epoch. Other ranks' lanes are taken to be like this one's."""
    bound, context = epoch.bound, epoch.context
    if isinstance(bound, Indexed):
        position = context.batches.position(tick)
        parts = [bound.progress(position if bound.size is None else min(position, bound.size))]
    else:
        totals = ((field.progress, cursors[:, index]) for index, field in enumerate(epoch.fields))
        parts = [progress(float(total.mean()) * context.lanes) for progress, total in totals if progress is not None]
    passes: Passes = dict.fromkeys((path for path, _ in context.sources), 0.0)
    for part in parts:
        for path in part.keys() & passes.keys():
            passes[path] += part[path]
    return passes


def fastest_passes_in(epoch: Epoch, tick: int, cursors: Cursors) -> Passes:
    """The passes over each source in this epoch, if all lanes stood where this rank's fastest one does."""
    some = cursors[: 0 if epoch.indexed else None : -(-len(cursors) // _MOST_LANES), None]
    by_lane = [passes_in(epoch, tick, cursor) for cursor in some]
    together = {path for path, read in epoch.form.reads.items() if read.dealt}  # their lanes end each pass together
    return {path: max(each[path] for each in by_lane) for path in (by_lane[0].keys() - together if by_lane else ())}


def passes_before(epoch: Epoch) -> Passes:
    """A state does not hold what earlier epochs read, so each is taken to be like this one."""
    epochs = epoch.context.epoch if epoch.context.first_step and not epoch.pipeline.traits.endless else 0
    if not epoch.indexed or epoch.end is None:
        return epoch.pipeline.passes((), epochs)
    return {path: epochs * passes for path, passes in passes_in(epoch, epoch.end, epoch.first_cursors()).items()}


def report(epoch: Epoch, tick: int, counters: Counters, passes: Passes, fastest: Passes) -> dict[str, Any]:
    pipeline, tokens = epoch.pipeline, sum(counters["tokens", path] for path in epoch.form.sources)
    sources = {
        name_of(path): {
            **{unit: counters[unit, path] for unit in _UNITS},
            "passes": round(passes[path], 9),
            "fastest_lane_passes": round(max(passes[path], fastest.get(path, 0.0)), 9),
            "asked_share": asked,
            "served_share": served,
            "token_share": counters["tokens", path] / max(1, tokens),
        }
        for path, asked, served in _shares(epoch, (), tick, counters)
    }
    return {
        "rows": sum(source["rows"] for source in sources.values()),
        "tokens": sum(source["tokens"] for source in sources.values()),
        "sources": sources,
        **dropped_and_padded(counters + pipeline.all_losses()),
        "costs": _costs_in(counters),
    }


def _costs_in(counters: Counters) -> dict[str, float | None] | None:
    """Of the global batches, where a Budget or `balance` tells what they cost."""
    if not counters["cost"]:
        return None
    return {
        "budget_used": counters["cost"] / counters["budget"] if counters["budget"] else None,
        "padding": 1 - counters["cost"] / counters["padded_cost"],
        "heaviest_rank": counters["heaviest_rank"] / counters["mean_rank"] if counters["mean_rank"] else 1.0,
    }


def dropped_and_padded(given: Mapping[Any, int]) -> dict[str, Any]:
    """The counters of cursors and cache folders, under the names that users see."""
    counters = Counter(given)
    return {
        "dropped": {
            "bad_records": counters["bad_records"],
            "filtered_rows": counters["filtered_rows"],
            "documents": counters["dropped_documents"],
            "tokens": counters["dropped_tokens"],
            "last_batch_rows": counters["last_batch_rows"],
        },
        "padded": {"tokens": counters["padded_tokens"], "rows": counters["padded_rows"]},
        "unlabeled_chats": counters["unlabeled_chats"],
        "replaced_rows": counters["replaced_rows"],
    }


def _shares(epoch: Epoch, path: SourcePath, tick: int, counters: Counters) -> Iterator[tuple[SourcePath, float, float]]:
    """Each source's share as asked and as served, in what each mix above it weighs."""
    if (mix := epoch.form.mixes.get(path)) is None:
        yield path, 1.0, 1.0
        return
    unit, weights = weighed_unit(epoch.form, path), from_step(epoch.context.weights[path], tick)[0][1]
    rules = epoch.stages.plan.rules
    sizes = rules.size if rules and isinstance(rules.size, Mapping) and not path else {}  # it then weighs batches
    served = {
        name: sum(counters[unit, leaf] for leaf, _ in source.walk((*path, name))) / sizes.get(name, 1)
        for name, source in mix.sources.items()
    }
    asked_total, served_total = sum(weights.values()), sum(served.values()) or 1
    for name in mix.sources:
        for leaf, asked, got in _shares(epoch, (*path, name), tick, counters):
            yield leaf, asked * weights.get(name, 0.0) / asked_total, got * served[name] / served_total


def _trace_of(chunk: ChunkMetadata, index: int) -> list[dict[str, Any]]:
    """One entry for each document piece of a batch."""
    part, first, sources = chunk.parts[index], chunk.bounds[index], chunk.epoch.context.sources
    if not part.real:
        return []
    origins, entries = chunk.origins.slice(first, first + part.real), []
    files, pieces = pieces_of(chunk.epoch.context, origins)
    owners = (each.repeat(pieces.counts()) for each in (np.arange(part.real).repeat(origins.counts()), origins.source))
    for row, source, file, number, line, start, stop in np.column_stack([*owners, *pieces.fields[:-1]]).tolist():
        if start < 0:
            start, stop = (None, None) if chunk.tokens is None else (0, max(0, int(chunk.tokens[first + row])))
        entry = {"slot": part.first_slot + row, "source": name_of(sources[source][0]), "file": files[file]}
        entries.append({**entry, "row": number, "line": line or None, "start": start, "stop": stop})
    return entries
