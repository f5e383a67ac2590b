"""What a loader has handed over, counted from the rows' origins and the lanes' cursors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from plait.core.context import SourcePath, from_step, name_of
from plait.core.protocols import COUNTERS, Cursors, Indexed
from plait.core.step import Step
from plait.loader.epoch import ChunkMetadata, Epoch
from plait.order.grouping import ranges
from plait.rows.table import CUT, ROW, SOURCE, START, STOP
from plait.steps.mix import Mix
from plait.steps.pack import Pack
from plait.steps.read import Read

Counters = Counter[Any]  # by a counter's name, or by (unit, a source's path)
Passes = dict[SourcePath, float]

_UNITS = ("rows", "documents", "tokens")


def tally_of(epoch: Epoch, ledger: ChunkMetadata, steps: int) -> Counters:
    """The counts of a chunk's first steps."""
    parts, stop = ledger.parts[:steps], ledger.bounds[steps]
    origins, tokens = ledger.origins.slice(0, stop), ledger.tokens
    tally = losses_between(epoch, ledger.cursors[0], ledger.cursors[steps])
    rows: Any = slice(stop)
    if sum(part.real for part in parts) < stop:
        rows = ranges(np.array(ledger.bounds[:steps]), np.array([part.real for part in parts]))
        origins = origins.take(rows)
        tally["padded_rows"] = sum(part.size - part.real for part in parts)

    def count(sources: Any, weights: Any = None) -> Any:
        return np.bincount(sources, weights, len(epoch.context.sources)).astype(np.int64)

    pieces = origins.fields[0]
    sources = np.ascontiguousarray(pieces[:, SOURCE])
    if origins.bounds is None:
        counts = [count(sources)] * 2 + [count(sources[:0]) if tokens is None else count(sources, tokens[rows].clip(0))]
    else:
        sizes, counts_per_row = pieces[:, STOP] - pieces[:, START], origins.counts()
        if tokens is not None:  # a mix may put plain rows beside packed ones
            sizes = np.where(pieces[:, START] < 0, np.repeat(tokens[rows].clip(0), counts_per_row), sizes)
        counts = [count(sources[origins.bounds[:-1]]), count(sources[pieces[:, START] <= 0]), count(sources, sizes)]
    for unit, each in zip(_UNITS, counts, strict=True):
        tally.update({(unit, epoch.context.sources[i][0]): int(each[i]) for i in np.flatnonzero(each).tolist()})
    tally["dropped_tokens"] += int(pieces[:, CUT].sum())
    return tally


def losses_between(epoch: Epoch, before: Cursors, after: Cursors) -> Counters:
    tally: Counters = Counter()
    counters = [index for index, field in enumerate(epoch.fields) if field.name in COUNTERS]
    for index, change in zip(counters, (after[:, counters] - before[:, counters]).sum(axis=0).tolist(), strict=True):
        tally[epoch.fields[index].name] += change
    return tally


def passes_in(epoch: Epoch, step: int, cursors: Cursors) -> Passes:
    """The whole job's passes over each source in this epoch. Other ranks' lanes are taken to be like this one's."""
    bound, context = epoch.bound, epoch.context
    if isinstance(bound, Indexed):
        position = context.batches.position(step)
        parts = [bound.progress(position if bound.size is None else min(position, bound.size))]
    else:
        totals = ((field.progress, cursors[:, index]) for index, field in enumerate(epoch.fields))
        parts = [progress(float(total.mean()) * context.lanes) for progress, total in totals if progress is not None]
    passes: Passes = dict.fromkeys((path for path, _ in context.sources), 0.0)
    for part in parts:
        for path in part.keys() & passes.keys():
            passes[path] += part[path]
    return passes


def passes_before(pipeline: Step, epoch: Epoch) -> Passes:
    """A state does not hold what earlier epochs read, so each is taken to be like this one."""
    epochs = epoch.context.epoch if epoch.context.first_step and not pipeline.traits.endless else 0
    if not epoch.indexed or epoch.end is None:
        return pipeline.passes((), epochs)
    return {path: epochs * passes for path, passes in passes_in(epoch, epoch.end, epoch.start()).items()}


def report(
    pipeline: Step, epoch: Epoch, step: int, cursors: Cursors, tally: Counters, before: Passes
) -> dict[str, Any]:
    passes = {path: round(now + before.get(path, 0.0), 9) for path, now in passes_in(epoch, step, cursors).items()}
    sources = {
        name_of(path): {
            **{unit: tally[unit, path] for unit in _UNITS},
            "passes": passes[path],
            "asked_share": asked,
            "served_share": served,
        }
        for path, asked, served in _shares(pipeline, (), epoch, step, tally, packed_later=False)
    }
    firsts = [chain[0] for _, chain in pipeline.walk()]
    # What a cache lost when it was made counts from the start, like bad records.
    tally = sum((Counter(getattr(first.source, "losses", {})) for first in firsts if isinstance(first, Read)), tally)
    skipped = sum(first.source.skipped for first in firsts if isinstance(first, Read))
    return {
        "rows": sum(source["rows"] for source in sources.values()),
        "tokens": sum(source["tokens"] for source in sources.values()),
        "sources": sources,
        **dropped_and_padded({**tally, "bad_records": skipped}),
        "wait_seconds": float(tally["wait_seconds"]),
    }


def dropped_and_padded(counters: Mapping[Any, int]) -> dict[str, dict[str, int]]:
    """The counters of cursors and cache folders, under the names that users see."""
    tally = Counter(counters)
    return {
        "dropped": {
            "bad_records": tally["bad_records"],
            "filtered_rows": tally["filtered_rows"],
            "documents": tally["dropped_documents"],
            "tokens": tally["dropped_tokens"],
            "last_batch_rows": tally["last_batch_rows"],
        },
        "padded": {"tokens": tally["padded_tokens"], "rows": tally["padded_rows"]},
    }


def _shares(
    step: Step, path: SourcePath, epoch: Epoch, at: int, tally: Counters, packed_later: bool
) -> Iterator[tuple[SourcePath, float, float]]:
    """Each source's share as asked and as served, in what each mix above it weighs."""
    first, *rest = step.chain()
    if not isinstance(first, Mix):
        yield path, 1.0, 1.0
        return
    packed_later = packed_later or any(isinstance(each, Pack) for each in rest)
    unit = "tokens" if first.options.by == "tokens" else "documents" if packed_later else "rows"
    weights = from_step(epoch.context.history.weights[path], at)[0][1]
    served = {
        name: sum(tally[unit, leaf] for leaf, _ in source.walk((*path, name))) for name, source in first.sources.items()
    }
    asked_total, served_total = sum(weights.values()), max(1, sum(served.values()))
    for name, source in first.sources.items():
        for leaf, asked, got in _shares(source, (*path, name), epoch, at, tally, packed_later):
            yield leaf, asked * weights.get(name, 0.0) / asked_total, got * served[name] / served_total


def trace_of(epoch: Epoch, ledger: ChunkMetadata, index: int) -> list[dict[str, Any]]:
    """One entry for each document piece of a batch."""
    part, start = ledger.parts[index], ledger.bounds[index]
    origins = ledger.origins.slice(start, start + part.real)
    rows = np.repeat(np.arange(part.real), origins.counts())
    pieces = origins.fields[0]
    places = {}
    for source in set(pieces[:, SOURCE].tolist()):
        numbers = sorted(set(pieces[pieces[:, SOURCE] == source, ROW].tolist()))
        found = epoch.context.sources[source][1].places(numbers)
        places.update({(source, number): place for number, place in zip(numbers, found, strict=True)})
    entries = []
    for row, piece in zip(rows.tolist(), pieces.tolist(), strict=True):
        span: tuple[int | None, int | None] = piece[START], piece[STOP]
        if piece[START] < 0:
            span = (None, None) if ledger.tokens is None else (0, max(0, int(ledger.tokens[start + row])))
        place = places[piece[SOURCE], piece[ROW]]
        source_name = name_of(epoch.context.sources[piece[SOURCE]][0])
        entry = {"slot": part.first_slot + row, "source": source_name, **place._asdict()}
        entries.append({**entry, "start": span[0], "stop": span[1]})
    return entries
