"""Finds every bad record of a recipe, and checks that its batches do not depend on the world size or a resume."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from plait.analysis.batches import batches, simulate
from plait.analysis.probes import isolated, lineages
from plait.core import SourcePath, Step, name_of
from plait.core.iterate import read_whole
from plait.errors import ConfigError, DataError, PlaitError, SkippedRecordsWarning, first_bad_row, reason_of
from plait.io.progress import progress
from plait.order.grouping import offsets_of
from plait.recipe.parse import MixRecipe, Recipe, SourceRecipe
from plait.sources import listing
from plait.sources.base import Place
from plait.sources.files import FileSource
from plait.sources.memory import TableSource
from plait.sources.tokens_opening import faults_by_file
from plait.steps.read import Read

_WORLDS = (2, 3, 8)
_TOGETHER = "these {:,} rows fail together, though not one by one: {}"


class Fault(NamedTuple):
    source: str
    cause: str
    place: Place | None = None  # None where the cause names a whole file
    skipped: bool = False  # by the recipe's on_error: skip

    def as_json(self) -> dict[str, Any]:
        place = self.place._asdict() if self.place else dict.fromkeys(Place._fields)
        return {"source": self.source, **place, "cause": self.cause, "skipped": self.skipped}


def check_recipe(recipe: Recipe, steps: int) -> tuple[list[Fault], int, dict[str, bool]]:
    """Returns the faults, the number of rows read, and whether each comparison agreed. Bad data is not compared."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SkippedRecordsWarning)  # each one is among the faults
        faults, rows = _faults(recipe)
        if not all(fault.skipped for fault in faults):
            return faults, rows, {}
        checks = _agreement(recipe, steps)
        if recipe.options.get("collate"):
            with recipe.loader(rank=0, world_size=1, steps=None, prefetch=0) as loader:
                deque(batches(loader, steps), 0)  # a collate that fails raises
    return faults, rows, checks


def _faults(recipe: Recipe) -> tuple[list[Fault], int]:
    lenient = replace(recipe, root=_lenient(recipe.root))
    faults = [fault for pair in zip(recipe.sources, lenient.sources, strict=True) for fault in _scan(*pair)]
    # Building the lenient pipeline would write its caches without the bad records, which the recipe did not ask for.
    caches = any(call.built_in == "cache" for node in recipe.nodes() for call in node.steps)
    if any(not fault.place or (not fault.skipped and caches) for fault in faults):
        warnings.warn("No row has gone through the steps yet. Verify again once these faults are fixed.", stacklevel=1)
        return faults, 0
    sources = lineages(lenient.dataset._step)
    rows = sum(first.traits.size or 0 for first, *_ in sources.values())
    with progress("Reading every row", rows) as advance:
        faults += [fault for path, lineage in sources.items() for fault in _read(path, lineage, advance)]
    return faults, rows


def _lenient(node: SourceRecipe | MixRecipe) -> SourceRecipe | MixRecipe:
    """The same recipe, with sources that skip and list their bad records instead of raising at the first."""
    if isinstance(node, MixRecipe):
        return replace(node, members={name: _lenient(member) for name, member in node.members.items()})
    if node.opener.built_in != "read" or node.opener.arguments.get("on_error", "raise") != "raise":
        return node
    arguments = {**node.opener.arguments, "on_error": "skip", "catalog": None}
    return replace(node, opener=replace(node.opener, arguments=arguments))


def _scan(asked: SourceRecipe, lenient: SourceRecipe) -> list[Fault]:
    try:
        first = lenient.dataset([])._step.chain()[0]
    except DataError as error:
        return _scan_each_file(asked, lenient) or [Fault(asked.name, str(error))]
    return _bad_records(first, asked, lenient)


def _bad_records(first: Step, asked: SourceRecipe, lenient: SourceRecipe) -> list[Fault]:
    if not (isinstance(first, Read) and isinstance(first.source, FileSource)):
        return []
    return [Fault(asked.name, bad.cause, bad.place, asked is lenient) for bad in first.source.bad_records()]


def _scan_each_file(asked: SourceRecipe, lenient: SourceRecipe) -> list[Fault]:
    """One file that cannot be read must not hide the faults of the others."""
    arguments, faults = lenient.opener.arguments, []
    if lenient.opener.built_in == "read_tokens":
        return [Fault(asked.name, cause) for cause in faults_by_file(**arguments)]
    if lenient.opener.built_in != "read":
        return []
    paths = listing.path_list("path", arguments["paths"])
    for file in listing.list_files(paths, arguments.get("storage_options") or {}, arguments.get("format")):
        try:
            first = lenient.opener.function(**{**arguments, "paths": file.name, "columns": None, "catalog": None})
        except DataError as error:
            faults.append(Fault(asked.name, str(error)))
        else:
            faults += _bad_records(first._step, asked, lenient)
    return faults if any(not fault.place for fault in faults) else []


def _read(path: SourcePath, lineage: list[Step], advance: Callable[[float], None]) -> Iterator[Fault]:
    """Decodes each block of a source, and sends its rows through the source's steps."""
    first, *steps = lineage
    if not isinstance(first, Read):
        message = f"{name_of(path)!r} is an iterable, which may never end. Only its first rows are checked."
        warnings.warn(message, stacklevel=1)
        return
    starts = offsets_of(first.source.block_rows).tolist()
    for block in range(len(starts) - 1):
        start, stop = max(first.start, starts[block]), min(first.stop, starts[block + 1])
        if start >= stop:
            continue
        try:
            rows = pa.table(first.source.decode(block))[start - starts[block] : stop - starts[block]]
        except DataError as error:
            yield Fault(name_of(path), str(error))
        else:
            causes = _failures(rows, lambda some: isolated(TableSource(some), path, steps))
            places = first.source.places([start + row for row in causes])
            yield from map(partial(Fault, name_of(path)), causes.values(), places)
        advance(stop - start)


def _failures(rows: pa.Table, pipeline: Callable[[pa.Table], Step]) -> dict[int, str]:
    """The rows that a step fails on, with the reasons."""

    def attempt(start: int, count: int) -> None:
        deque(read_whole(pipeline(rows.slice(start, count))), 0)

    try:
        attempt(0, len(rows))
    except ConfigError:
        raise
    except PlaitError as whole_error:
        causes, done = {}, 0
        # Each search starts after the last bad row, so that many bad rows do not make the work quadratic.
        while found := first_bad_row(len(rows) - done, partial(attempt, done), PlaitError):
            index, error = found
            if isinstance(error, ConfigError):
                raise error from error.__cause__
            alone = first_bad_row(1, partial(attempt, done + index), PlaitError) if index else found
            if alone:
                causes[done + index] = reason_of(alone[1])
            else:
                causes[done] = _TOGETHER.format(index + 1, error)
            done += index + 1
        return causes or {0: _TOGETHER.format(len(rows), whole_error)}
    return {}


def _agreement(recipe: Recipe, steps: int) -> dict[str, bool]:
    make = partial(recipe.loader, last=recipe.options.get("last") or "keep")
    expected, _ = simulate(make, 1, steps=steps)
    checks = {f"on {size} ranks": simulate(make, size, steps=steps)[0] == expected for size in _WORLDS}
    before, state = simulate(make, 2, steps=steps // 2)
    after, _ = simulate(make, 3, steps=steps - steps // 2, state=state)
    return {**checks, "saved on 2 ranks and resumed on 3": before + after == expected}
