"""Finds every bad record of a recipe, and checks that its batches do not depend on the world size or a resume."""

from __future__ import annotations

import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from plait.analysis.batches import batches, simulate
from plait.analysis.probes import Excerpt, Failures, isolated
from plait.analysis.scan import Fault, Scanned, scan
from plait.core import Op, SourcePath, name_of
from plait.core.iterate import read_whole
from plait.dataset import Dataset
from plait.errors import (
    ConfigError,
    DataError,
    PlaitError,
    ReplacedRowsWarning,
    SkippedRecordsWarning,
    counted,
    first_bad_row,
    reason_of,
    warn,
    whole_number,
)
from plait.io.progress import progress
from plait.io.store import open_store
from plait.ops.batches.measures import COST
from plait.ops.batches.rules import Budget
from plait.ops.index import Index
from plait.ops.load_files import check_files
from plait.ops.read import Read
from plait.ops.replace import MOST_ROWS, MOST_SHARE, Fallible
from plait.order.hashing import Ints
from plait.plan.costs import Way
from plait.plan.feasible import too_dear
from plait.plan.form import Form
from plait.prepare.folder import Folder
from plait.prepare.gauge import Gauge, Measure
from plait.prepare.index_tasks import NAME
from plait.prepare.samples import in_words
from plait.recipe.join import joined_sources
from plait.recipe.parse import MixRecipe, Recipe, SourceRecipe
from plait.rows import Rows
from plait.sources.base import Source
from plait.sources.folders import FolderSource
from plait.sources.index import LENGTH, Records, RowIndex
from plait.sources.shards import ShardSource

# The op and the measures of a Gauge, and the function that finds one block's faults with it.
Check = tuple[Op, list[Measure], Callable[[Gauge, int], Iterator[tuple[int, Fault]]]]

_WORLDS = (2, 3, 8)
_TOGETHER = "these {:,} rows fail together, though not one by one: {}"
_NOT_READ = "No row has gone through the operations yet. Verify again once these faults are fixed."


def check_recipe(recipe: Recipe, steps: int) -> tuple[list[Fault], int, dict[str, bool]]:
    """Returns the faults, the number of rows read, and whether each comparison agreed. Bad data is not compared."""
    with warnings.catch_warnings():
        for category in SkippedRecordsWarning, ReplacedRowsWarning:  # each such row is among the faults
            warnings.simplefilter("ignore", category)
        faults, rows = _faults(recipe)
        if not all(fault.tolerated for fault in faults):
            return faults, rows, {}
        checks = _agreement(recipe, steps)
        if recipe.options.get("collate"):
            with recipe.loader(rank=0, world_size=1, steps=None, prefetch=0) as loader:
                deque(batches(loader, steps), 0)  # a collate that fails raises
    return faults, rows, checks


def _faults(recipe: Recipe) -> tuple[list[Fault], int]:
    found = {source.path: scan(source) for source in [*recipe.sources, *joined_sources(recipe)]}
    faults = [fault for each in found.values() for fault in each.faults]
    sound = all(fault.tolerated for fault in faults)
    caches = any(call.built_in == "cache" for node in recipe.nodes() for call in node.steps)
    if (caches and not sound) or not all(each.readable for each in found.values()):
        warn(_NOT_READ)
        return faults, 0
    readable, failure = replace(recipe, root=_readable(recipe.root, found)), None
    try:
        sources = _lineages(readable.form)
    except ConfigError:
        if all(each.whole for each in found.values()):
            raise
        warn(_NOT_READ)  # an op may name a file that was left out, or one of its columns
        return faults, 0
    except PlaitError as error:  # an index or a cache cannot be built, and names only the first row at fault
        sources, failure = {path: ops for each in readable.sources for path, ops in _buildable(each).items()}, error
    rows, replaced = sum(first.traits.size or 0 for first, *_ in sources.values()), _Replaced()
    audited: set[RowIndex] = set()  # the parts of a partition share the indexes before it
    with progress("Reading every row", rows) as advance:
        for path, lineage in sources.items():
            # A folder's row whose file is missing has been listed, and would now fail to decode too.
            is_folder = isinstance(lineage[0], Read) and isinstance(lineage[0].source, FolderSource)
            listed = {fault.place for fault in found[path].faults} if is_folder and path in found else set()
            own = _read(path, lineage, [] if failure else _batch_checks(readable, path), replaced, audited, advance)
            faults += [fault for fault in own if fault.place not in listed]
    faults += replaced.past_the_limit()
    if failure:
        if all(fault.tolerated for fault in faults):
            raise failure
        warn("The operations after an index or a cache are checked once these faults are fixed.")
    return faults, rows


def _readable(node: SourceRecipe | MixRecipe, found: dict[SourcePath, Scanned]) -> SourceRecipe | MixRecipe:
    if isinstance(node, MixRecipe):
        return replace(node, members={name: _readable(member, found) for name, member in node.members.items()})
    source = found[node.path].readable or node
    steps = [replace(call, function=_even_if_stale) if call.built_in == "index" else call for call in source.steps]
    return source if steps == source.steps else replace(source, steps=steps)


def _even_if_stale(dataset: Dataset, path: Any = None, *, version: Any = None, storage_options: Any = None) -> Dataset:
    """`index` refuses a stored index at the first stale row that it finds, unless a version vouches for it."""
    if path is not None and version is None:
        folder = Folder.at(path, storage_options, "path")
        store = open_store(folder.path, folder.options)
        version = "any" if NAME in store.list(store.root) else None
    return dataset.index(path, version=version, storage_options=storage_options)


def _buildable(source: SourceRecipe) -> dict[SourcePath, list[Op]]:
    """The lineages of a source alone, up to the first op that fails."""
    dataset = source.dataset([])
    with suppress(PlaitError):
        for call in source.steps:
            dataset = call(dataset)
    return _lineages(Form(dataset._op), source.path)


def _lineages(form: Form, within: SourcePath = ()) -> dict[SourcePath, list[Op]]:
    return {(*within, *path): form.lineage(path) for path in form.sources}


class _Replaced:
    """For each op with on_error="replace", the rows that reached it and those that it failed on."""

    def __init__(self) -> None:
        self._reached, self._failed, self._sources = Counter[Fallible](), Counter[Fallible](), dict[Fallible, str]()

    def add(self, source: str, failures: Failures) -> None:
        self._reached.update({op: len(rows) for op, rows in failures.reached.items()})
        for op in (op for op, _ in failures.causes.values() if op.replaces):
            self._failed[op] += 1
            self._sources.setdefault(op, source)

    def past_the_limit(self) -> Iterator[Fault]:
        for op, failed in self._failed.items():
            if failed > max(MOST_ROWS, MOST_SHARE * self._reached[op]):
                yield Fault(
                    self._sources[op],
                    f'{op.explain()} fails on {failed:,} of {self._reached[op]:,} rows, and on_error="replace" '
                    f"stops a run once failures pass {MOST_SHARE:.0%} and {MOST_ROWS} rows.",
                )


def _read(
    path: SourcePath,
    lineage: list[Op],
    more: list[Check],
    replaced: _Replaced,
    audited: set[RowIndex],
    advance: Callable[[float], None],
) -> Iterator[Fault]:
    """Decodes each block of a source, and sends its rows through the source's ops."""
    first, *ops = lineage
    if not isinstance(first, Read):
        warn(f"{name_of(path)!r} is an iterable, which may never end. Only its first rows are checked.")
        return
    name, source = name_of(path), first.source
    faults: dict[int, Fault] = {}  # by the row's number
    damaged: dict[str, None] = {}  # what is wrong with whole blocks

    def attempt(sieved: Failures, rows: pa.Table, numbers: Ints, start: int, count: int) -> None:
        excerpt = Excerpt(rows.slice(start, count), source, numbers[start:])
        deque(map(check_files, read_whole(isolated(excerpt, path, ops, sieved, decoders=True))), 0)

    def read(gauge: Gauge, block: int) -> Iterator[tuple[int, Fault]]:
        rows, failed = _stored(source, block, int(gauge.extent.starts[block]), numbers := gauge.rows_in(block))
        readable, sieved = np.setdiff1d(numbers, list(failed)), Failures()
        failed |= _failures(readable, partial(attempt, sieved, rows, readable))
        replaced.add(name, sieved)
        yield from ((row, Fault(name, cause)) for row, cause in failed.items())
        for row, (op, cause) in sieved.causes.items():
            yield row, Fault(name, cause, tolerated="replaced" if op.replaces else "")
        advance(len(numbers))

    indexes = {index: op for op, index in _indexes(lineage) if index not in audited}
    audited.update(indexes)
    audits: list[Check] = [
        (op, [Measure(LENGTH, len(op.chain()), "tokens", "input_ids")], partial(_audit, name, index))
        for index, op in indexes.items()
    ]
    checks: list[Check] = [*more, *audits, (first, [], read)]
    for op, measures, check in checks:
        with closing(Gauge(op, measures, first.excluded)) as gauge:
            for block in gauge.extent.blocks:
                try:
                    faults.update(check(gauge, block) if len(gauge.rows_in(block)) else ())
                except DataError as error:
                    damaged[str(error)] = None
    yield from (Fault(name, cause) for cause in damaged)
    for row, place in zip(sorted(faults), source.places(sorted(faults)), strict=True):
        yield faults[row]._replace(place=place)


def _indexes(lineage: list[Op]) -> list[tuple[Op, RowIndex]]:
    """A source's index, and then those that it took the place of. Each comes after the op that it was made from."""
    op = next((op for op in lineage if isinstance(op, Index)), None)
    return [(op.made_from, op.index), *_indexes(op.made_from.chain())] if op and op.made_from else []


def _batch_checks(recipe: Recipe, path: SourcePath) -> list[Check]:
    """The check of the columns that the batches go by, if there are any."""
    rules, read = recipe.rules, recipe.form.reads.get(path)
    if not (rules.chooses_rows or rules.balance) or read is None or read.start == read.stop:
        return []
    with recipe.locate_errors():
        way, lanes = Way(recipe.form, path), whole_number("lanes", recipe.options.get("lanes") or 1)
        try:
            wanted = way.measures(rules)
        except ConfigError:
            raise
        except PlaitError:  # an op fails on one of the first rows, which is listed
            warn("The columns that the batches go by are checked once these faults are fixed.")
            return []
    return [(way.up_to(wanted), wanted, partial(_weigh, name_of(path), rules.budget, lanes))] if wanted else []


def _weigh(name: str, budget: Budget | None, lanes: int, gauge: Gauge, block: int) -> Iterator[tuple[int, Fault]]:
    """Gives the rows of a block that have no sound cost or key, and those that no batch has room for."""
    numbers, measured, failed = _measured(gauge, block)
    yield from ((row, Fault(name, cause)) for row, cause in failed.items())
    if budget:
        for at in np.flatnonzero(measured[COST] > budget.amount / lanes).tolist():
            yield int(numbers[at]), Fault(name, too_dear(measured[COST][at], budget, lanes))


def _measured(gauge: Gauge, block: int) -> tuple[Ints, Records, dict[int, str]]:
    """The numbers and the records of a block's rows, apart from any that fail, and the reasons why those do."""
    numbers, failed = gauge.rows_in(block), {}
    try:
        measured = gauge(numbers)
    except ConfigError:
        raise
    except PlaitError:
        failed = _failures(numbers, lambda start, count: gauge(numbers[start : start + count]))
        measured = gauge(numbers := np.setdiff1d(numbers, list(failed)))
    return numbers, measured, failed


def _audit(name: str, index: RowIndex, gauge: Gauge, block: int) -> Iterator[tuple[int, Fault]]:
    """Measures a block's rows again, and gives those that fail or come out otherwise than the index says."""
    numbers, measured, failed = _measured(gauge, block)
    yield from ((row, Fault(name, cause)) for row, cause in failed.items())
    stored = index.records(block)[numbers - gauge.extent.starts[block]]
    for at in np.flatnonzero(stored != measured).tolist():
        then, now = in_words(stored[at][LENGTH]), in_words(measured[at][LENGTH])
        cause = f"this row now {now}, but the index {index.name} says that it {then}"
        yield int(numbers[at]), Fault(name, cause, stale=True)


def _stored(source: Source, block: int, start: int, numbers: Ints) -> tuple[pa.Table, dict[int, str]]:
    """These rows of a block that begins at row `start`, apart from any that cannot be read, and the reasons why."""
    try:
        rows = pa.table(source.decode(block))
        return rows if len(numbers) == len(rows) else rows.take(numbers - start), {}
    except DataError:
        if not isinstance(source, ShardSource | FolderSource):
            raise
    # Their rows are references, so each can be read alone.
    references = Rows.concat(list(read_whole(Read(source, start, start + int(source.block_rows[block])))))
    tables, causes = [source.schema.empty_table()], {}
    for number in numbers.tolist():
        try:
            row = references.slice(number - start, number - start + 1).decoded()
        except DataError as error:
            causes[number] = reason_of(error)
        else:
            tables.append(row.arrow().cast(source.schema))
    return pa.concat_tables(tables), causes


def _failures(numbers: Ints, attempt: Callable[[int, int], object]) -> dict[int, str]:
    """The numbers of the rows that an op fails on, with the reasons. `attempt` takes a start and a count."""
    try:
        attempt(0, len(numbers))
    except ConfigError:
        raise
    except PlaitError as whole_error:
        causes, done = {}, 0
        # Each search starts after the last bad row, so that many bad rows do not make the work quadratic.
        while found := first_bad_row(len(numbers) - done, partial(attempt, done), PlaitError):
            index, error = found
            if isinstance(error, ConfigError):
                raise error from error.__cause__
            alone = first_bad_row(1, partial(attempt, done + index), PlaitError) if index else found
            if alone:
                causes[done + index] = reason_of(alone[1])
            else:
                causes[done] = _TOGETHER.format(index + 1, error)
            done += index + 1
        causes = causes or {0: _TOGETHER.format(len(numbers), whole_error)}
        return {int(numbers[row]): cause for row, cause in causes.items()}
    return {}


def _agreement(recipe: Recipe, steps: int) -> dict[str, bool]:
    make = partial(recipe.loader, last=recipe.options.get("last") or "keep")
    expected, _ = simulate(make, 1, steps=steps)
    worlds = list(_WORLDS)
    if recipe.rules.budget:  # it runs only on those that divide its lanes
        lanes = recipe.options.get("lanes") or 1
        worlds = [size for size in sorted({*worlds, lanes}) if lanes % size == 0 and 1 < size <= max(_WORLDS)]
    checks = {f"on {size} ranks": simulate(make, size, steps=steps)[0] == expected for size in worlds}
    first, second, *_ = *worlds, 1, 1
    before, state = simulate(make, first, steps=steps // 2)
    after, _ = simulate(make, second, steps=steps - steps // 2, state=state)
    return {**checks, f"saved on {counted(first, 'rank')} and resumed on {second}": before + after == expected}
