"""Finds every bad record of a recipe, and checks that its batches do not depend on the world size or a resume."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from plait.analysis.audit import Audit, audited
from plait.analysis.batches import batches, simulate
from plait.analysis.probes import Excerpt, isolated, lineages
from plait.core import SourcePath, Step, name_of
from plait.core.iterate import read_whole
from plait.dataset import Dataset
from plait.errors import ConfigError, DataError, PlaitError, SkippedRecordsWarning, first_bad_row, reason_of
from plait.io.progress import progress
from plait.order.hashing import Ints
from plait.recipe.parse import MixRecipe, Recipe, SourceRecipe
from plait.sources import listing
from plait.sources.base import Place
from plait.sources.files import FileSource
from plait.sources.folders import FolderSource
from plait.sources.opening import open_files
from plait.sources.tokens_opening import faults_by_file
from plait.steps.read import Read

_WORLDS = (2, 3, 8)
_TOGETHER = "these {:,} rows fail together, though not one by one: {}"


class Fault(NamedTuple):
    source: str
    cause: str
    place: Place | None = None  # None where the cause names a whole file
    skipped: bool = False  # by the recipe's on_error: skip
    stale: bool = False  # the row is sound, but an index says otherwise of it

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
    found = {source.path: _scan(source, _lenient(source)) for source in recipe.sources}
    faults = [fault for each in found.values() for fault in each]
    caches = any(call.built_in == "cache" for node in recipe.nodes() for call in node.steps)
    if any(not fault.place or (not fault.skipped and caches) for fault in faults):
        warnings.warn("No row has gone through the steps yet. Verify again once these faults are fixed.", stacklevel=1)
        return faults, 0
    unsound = {path for path, each in found.items() if not all(fault.skipped for fault in each)}
    readable, failure = replace(recipe, root=_readable(recipe.root, unsound)) if unsound else recipe, None
    try:
        sources = lineages(readable.dataset._step)
    except ConfigError:
        raise
    except PlaitError as error:  # an index or a cache cannot be built, and names only the first row at fault
        sources, failure = dict(each for source in readable.sources for each in _buildable(source)), error
    sources = {path: audited(lineage) for path, lineage in sources.items()}
    rows = sum(first.traits.size or 0 for first, *_ in sources.values())
    with progress("Reading every row", rows) as advance:
        faults += [fault for path, lineage in sources.items() for fault in _read(path, lineage, advance)]
    if failure:
        if all(fault.skipped for fault in faults):
            raise failure
        warnings.warn("The steps after an index or a cache are checked once these faults are fixed.", stacklevel=1)
    return faults, rows


class _Unsound(Read):
    """A source without its bad records, which the recipe did not ask to skip."""

    def data(self) -> str:
        """`index()` and `cache()` ask for this before they write anything, even inside a user's step."""
        raise DataError(f"{self.source.name} has bad records, so nothing may be stored from it.")


def _readable(node: SourceRecipe | MixRecipe, unsound: set[SourcePath]) -> SourceRecipe | MixRecipe:
    if isinstance(node, MixRecipe):
        return replace(node, members={name: _readable(member, unsound) for name, member in node.members.items()})
    if node.path not in unsound:
        return node

    def read(**arguments: Any) -> Dataset:
        return Dataset(_Unsound(source := open_files(**arguments), 0, int(source.block_rows.sum())))

    return replace(node, opener=replace(_lenient(node).opener, function=read))


def _buildable(source: SourceRecipe) -> list[tuple[SourcePath, list[Step]]]:
    """The lineages of a source alone, up to the first step that fails."""
    dataset = source.dataset([])
    with suppress(PlaitError):
        for call in source.steps:
            dataset = call(dataset)
    return [((*source.path, *path), lineage) for path, lineage in lineages(dataset._step).items()]


def _lenient(node: SourceRecipe) -> SourceRecipe:
    """The same source, which skips and lists its bad records instead of raising at the first."""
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
    if not (isinstance(first, Read) and isinstance(first.source, FileSource | FolderSource)):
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
    storage_options = arguments.get("storage_options") or {}
    for file in listing.list_files(paths, storage_options, arguments.get("format"), arguments.get("split")):
        try:
            first = lenient.opener.function(
                **{**arguments, "paths": file.name, "columns": None, "split": None, "catalog": None}
            )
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
    source, starts = first.source, first.extent.starts.tolist()
    audits = [step.test for step in steps if isinstance(step, Audit)]
    for block in first.extent.blocks:
        numbers = np.arange(max(first.start, starts[block]), min(first.stop, starts[block + 1]))
        advance(len(numbers))
        if not len(numbers := numbers[~first.excluded.holds(numbers)]):
            continue
        try:
            rows = pa.table(source.decode(block))
            rows = rows if len(numbers) == len(rows) else rows.take(numbers - starts[block])
            for audit in audits:
                audit.start(block)
        except DataError as error:
            yield Fault(name_of(path), str(error))
        else:
            failed = _failures(rows, numbers, lambda some, at: isolated(Excerpt(some, source, at), path, steps))
            causes = {row: cause for audit in reversed(audits) for row, cause in audit.differences()} | failed
            order = np.intersect1d(list(causes), numbers).astype(np.int64).tolist()
            for row, place in zip(order, source.places(order), strict=True):
                yield Fault(name_of(path), causes[row], place, stale=row not in failed)


def _failures(rows: pa.Table, numbers: Ints, pipeline: Callable[[pa.Table, Ints], Step]) -> dict[int, str]:
    """The numbers of the rows that a step fails on, with the reasons."""

    def attempt(start: int, count: int) -> None:
        deque(read_whole(pipeline(rows.slice(start, count), numbers[start:])), 0)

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
        causes = causes or {0: _TOGETHER.format(len(rows), whole_error)}
        return {int(numbers[row]): cause for row, cause in causes.items()}
    return {}


def _agreement(recipe: Recipe, steps: int) -> dict[str, bool]:
    make = partial(recipe.loader, last=recipe.options.get("last") or "keep")
    expected, _ = simulate(make, 1, steps=steps)
    checks = {f"on {size} ranks": simulate(make, size, steps=steps)[0] == expected for size in _WORLDS}
    before, state = simulate(make, 2, steps=steps // 2)
    after, _ = simulate(make, 3, steps=steps - steps // 2, state=state)
    return {**checks, "saved on 2 ranks and resumed on 3": before + after == expected}
