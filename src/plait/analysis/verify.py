"""`plait verify`."""

from __future__ import annotations

import re
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, NamedTuple

import pyarrow as pa
import typer

from plait.analysis.batches import batches, world
from plait.analysis.probes import alone, leaves, lineage
from plait.cli.options import Imports, Json, RecipePath, open_recipe
from plait.cli.terminal import counted, emit, progress, say, warn
from plait.core.context import SourcePath, name_of
from plait.core.iterate import read_whole
from plait.core.step import Step
from plait.errors import ConfigError, DataError, PlaitError
from plait.order.grouping import offsets_of
from plait.recipe.parse import MixRecipe, Recipe, SourceRecipe
from plait.sources import listing
from plait.sources.base import Place
from plait.sources.files import FileSource
from plait.sources.memory import TableSource
from plait.steps.read import Read

_WORLDS = (2, 3, 8)
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+>")  # in the repr of an image, or of most other objects


class Fault(NamedTuple):
    source: str
    cause: str
    place: Place | None = None  # None where the cause names a whole file
    skipped: bool = False  # by the recipe's on_error: skip

    def as_json(self) -> dict[str, Any]:
        place = self.place._asdict() if self.place else dict.fromkeys(Place._fields)
        return {"source": self.source, **place, "cause": self.cause, "skipped": self.skipped}


def verify(
    recipe: RecipePath,
    steps: Annotated[int, typer.Option(min=2, help="How many batches to compare.")] = 16,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Read everything, list each bad record, and compare batches across world sizes and a resume."""
    parsed = open_recipe(recipe, imports)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Skipping .* bad record")  # each is listed below
        faults, rows = _faults(parsed)
        sound = all(fault.skipped for fault in faults)
        checks = _agreement(parsed, steps) if sound else {}
        if sound and parsed.options.get("collate"):
            with parsed.loader(rank=0, world_size=1, steps=None, prefetch=0) as loader:
                deque(batches(loader, steps), 0)  # a collate that fails raises
    ok = sound and all(checks.values())
    if as_json:
        emit({"ok": ok, "rows": rows, "bad_records": [fault.as_json() for fault in faults], "checks": checks})
    else:
        for fault in faults:
            say(f"{fault.place or fault.source}: {fault.cause}{' (skipped)' * fault.skipped}")
        say(f"Read {counted(rows, 'row')} and found {counted(len(faults), 'bad record')}.", "bold")
        for name, agrees in checks.items():
            say(f"{steps} batches, {name}: {'the same' if agrees else 'DIFFERENT'}", "" if agrees else "red")
    if not ok:
        advice = "A step gives other rows each time it runs." if sound else "Fix or leave out the bad records."
        say(f"The recipe is not sound. {advice}", "red", stderr=True)
        raise typer.Exit(1)


def _faults(recipe: Recipe) -> tuple[list[Fault], int]:
    lenient = replace(recipe, root=_lenient(recipe.root))
    faults = [fault for pair in zip(recipe.sources, lenient.sources, strict=True) for fault in _scan(*pair)]
    # A cache would store the data as it is without its bad records, which the recipe did not ask for.
    if any(not fault.place or (not fault.skipped and _caches(recipe.root)) for fault in faults):
        warn("No row has gone through the steps yet. Verify again once these faults are fixed.")
        return faults, 0
    root = lenient.dataset._step
    rows = sum(first.traits.size or 0 for first in leaves(root).values())
    with progress("Reading every row", rows) as advance:
        faults += [fault for path in leaves(root) for fault in _read(root, path, advance)]
    return faults, rows


def _lenient(node: SourceRecipe | MixRecipe) -> SourceRecipe | MixRecipe:
    if isinstance(node, MixRecipe):
        return replace(node, members={name: _lenient(member) for name, member in node.members.items()})
    if node.origin.name != "read" or node.origin.arguments.get("on_error", "raise") != "raise":
        return node
    arguments = {**node.origin.arguments, "on_error": "skip", "catalog": None}
    return replace(node, origin=replace(node.origin, arguments=arguments))


def _caches(node: SourceRecipe | MixRecipe) -> bool:
    if isinstance(node, MixRecipe):
        return any(call.name == "cache" for call in node.then) or any(map(_caches, node.members.values()))
    return any(call.name == "cache" for call in node.steps)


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
    arguments, faults = lenient.origin.arguments, []
    if lenient.origin.name != "read":
        return []
    paths = listing.path_list("path", arguments["paths"])
    for file in listing.list_files(paths, arguments.get("storage_options") or {}):
        try:
            first = lenient.origin.function(**{**arguments, "paths": file.name, "columns": None, "catalog": None})
        except DataError as error:
            faults.append(Fault(asked.name, str(error)))
        else:
            faults += _bad_records(first._step, asked, lenient)
    return faults if any(not fault.place for fault in faults) else []


def _read(root: Step, path: SourcePath, advance: Callable[[float], None]) -> Iterator[Fault]:
    """Decodes each block of a source, and sends its rows through the source's steps."""
    first, *steps = lineage(root, path)
    if not isinstance(first, Read):
        warn(f"{name_of(path)!r} is an iterable, which may never end. Only its first rows are checked.")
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
            causes = dict(_refused(rows, start, lambda some: alone(TableSource(some), path, steps)))
            places = first.source.places(list(causes))
            yield from map(partial(Fault, name_of(path)), causes.values(), places)
        advance(stop - start)


def _refused(rows: pa.Table, start: int, pipeline: Callable[[pa.Table], Step]) -> Iterator[tuple[int, str]]:
    """Finds the rows that a step fails on, by halving."""
    try:
        for _ in read_whole(pipeline(rows)):
            pass
    except ConfigError:
        raise
    except PlaitError as error:
        if len(rows) == 1:
            yield start, str(error).split(", row 1: ", 1)[-1]
            return
        half = len(rows) // 2
        found = [*_refused(rows[:half], start, pipeline), *_refused(rows[half:], start + half, pipeline)]
        yield from found or [(start, f"these {len(rows):,} rows fail together, though not one by one: {error}")]


def _agreement(recipe: Recipe, steps: int) -> dict[str, bool]:
    make = partial(recipe.loader, last=recipe.options.get("last") or "keep")

    def run(size: int, count: int, state: str | None = None) -> tuple[list[int], str]:
        with world(make, size, state) as ranks, progress(f"Running {counted(size, 'rank')}", count) as advance:
            digests = []
            for batch in ranks.run(count):
                digests.append(hash(_ADDRESS.sub("", repr(batch))))  # as text, NaN equals NaN
                advance(1)
            return digests, ranks.state()

    expected, _ = run(1, steps)
    checks = {f"on {size} ranks": run(size, steps)[0] == expected for size in _WORLDS}
    before, state = run(2, steps // 2)
    checks["saved on 2 ranks and resumed on 3"] = before + run(3, steps - steps // 2, state)[0] == expected
    return checks
