"""Measuring a source into the machine's cache: for a loader that plans over it, and for `index()` without a path.

An entry is named by all that is known of the pipeline, and by a digest of how a sample of its rows comes out. So a
function that has changed unseen gets an entry and a work folder of its own, and takes nothing from a job that runs.
"""

from __future__ import annotations

import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np

from plait.core import Op
from plait.errors import DataError
from plait.io import disk_cache
from plait.io.atomic import discard
from plait.io.local import MappedFile
from plait.ops.filter import Filter
from plait.ops.from_rows import is_map_style
from plait.ops.read import reads_in
from plait.ops.replace import Fallible
from plait.prepare import manifest as manifests
from plait.prepare.build import Engine
from plait.prepare.checks import once
from plait.prepare.folder import Folder
from plait.prepare.functions import functions_digest
from plait.prepare.gauge import Gauge, Measure
from plait.prepare.index_tasks import NAME, Build
from plait.prepare.listed import listed_stamps
from plait.prepare.samples import Unsteady, staleness, steady_digest
from plait.prepare.shards import weight
from plait.sources.files import FileSource
from plait.sources.index import RowIndex, open_index
from plait.sources.row_set import NOTHING, RowSet

__all__ = ["Measure", "bytes_to_measure", "in_the_cache", "measure"]

_COLUMNAR = ("parquet", "arrow")
_ROWS_WEIGHED = 64
_UNSTEADY = "!"  # as the outcome of a check, it comes before the reason. Any other outcome is a sample's digest.


def measure(op: Op, measures: Sequence[Measure], *, passed_over: RowSet, rank: int, world_size: int) -> RowIndex | None:
    """The index of a Read in file order, with the row-wise ops and filters after it. None if its results vary.

    The rows that are `passed_over` reach no op. They are dropped from the index, and do not count as filtered.
    """
    chain = op.chain()
    last = max(
        [each.after for each in measures] + [at for at, each in enumerate(chain, 1) if isinstance(each, Filter)],
        default=0,
    )
    if any(isinstance(each, Fallible) and each.replaces for each in chain[:last]):  # stand-ins are drawn at random
        return None
    with closing(Gauge(op, measures, passed_over, world_size)) as gauge, suppress(Unsteady):
        stamps = "".join(read.source.stamps() for each in (op, *op.all_sides()) for read in reads_in(each).values())
        stamps += listed_stamps(gauge)
        return in_the_cache(gauge, manifests.made_from(op, None), stamps, rank, world_size, for_loader=True)
    return None


def bytes_to_measure(op: Op, measures: Sequence[Measure]) -> int:
    """About how many bytes `measure` would read. If that is only some of the columns, it weighs a few rows."""
    with closing(Gauge(op, measures, NOTHING)) as gauge:
        extent, source, columns = gauge.extent, gauge.read.source, gauge.projected.traits.columns
        if source.in_memory or not columns or extent.start == extent.stop:
            return 0
        blocks = np.array(extent.blocks)[np.diff(extent.bounds()) > 0]
        rows = extent.stop - extent.start if source.by_reference else int(source.block_rows[blocks].sum())
        is_columnar = isinstance(source, FileSource) and all(file.format in _COLUMNAR for file in source.files())
        if gauge.projected is gauge.read or not (is_columnar or source.by_reference):
            return rows * source.row_bytes
        numbers = gauge.rows_in(int(blocks[len(blocks) // 2]))
        some = gauge.fetch(numbers[:: -(-len(numbers) // _ROWS_WEIGHED)]).arrow()
        weighed = sum(weight(chunk) for column in some.columns for chunk in column.chunks)
        return min(rows * source.row_bytes, rows * weighed // some.num_rows)


def in_the_cache(
    gauge: Gauge,
    facts: dict[str, str],
    data: object,
    rank: int,
    world_size: int,
    engine: Engine | None = None,
    for_loader: bool = False,
) -> RowIndex:
    """Opens the index, or else builds it with whichever ranks are here. Raises Unsteady if its results vary.

    `data` must change with any value in the files, which their fingerprint may not.
    """
    is_vouched_for = facts["version"] != manifests.NO_VERSION
    # Of a map-style dataset plait knows only the length, so without a version nothing says that it is the same.
    is_unknown = any(map(is_map_style, (gauge.op, *gauge.op.all_sides())))
    functions = uuid.uuid4() if is_unknown and not is_vouched_for else functions_digest(gauge.op)
    measures, shared_by = [tuple(each) for each in gauge.measures], world_size if for_loader else 0
    key = disk_cache.path_of("index", facts, measures, str(gauge.passed_over), functions, data).name

    def check(latest: str) -> str:
        entry = disk_cache.path_of("index", key, latest)
        if (index := _whole(gauge, entry)) and (is_vouched_for or not staleness(gauge, index, shared_by)):
            return latest
        try:
            digest = steady_digest(gauge)
        except Unsteady as error:
            if world_size == 1:
                raise
            return f"{_UNSTEADY}{error}"  # the other ranks must not find it steady by chance
        entry = disk_cache.path_of("index", key, digest)
        if (index and digest == latest) or (entry.exists() and not _whole(gauge, entry)):
            discard(entry)
        return digest

    digest = once(key, rank, world_size, check)
    if digest.startswith(_UNSTEADY):
        raise Unsteady(digest.removeprefix(_UNSTEADY))
    entry = disk_cache.path_of("index", key, digest)
    return _opened(gauge, entry) or _built(gauge, entry, facts, digest, engine)


def _built(gauge: Gauge, entry: Path, facts: dict[str, str], digest: str, engine: Engine | None) -> RowIndex:
    @contextmanager
    def locked() -> Iterator[bool]:
        with disk_cache.locked(entry):
            if unfinished := _opened(gauge, entry) is None:
                work.make()
            yield unfinished

    work = Folder.at(disk_cache.work_folder(entry), None)
    build = Build(gauge, work, digest)
    if engine is None:
        build.share(locked)
    with locked() as unfinished:
        if unfinished:
            build.finish(work, facts, engine)
            disk_cache.adopt(Path(work.path, NAME), entry)
            shutil.rmtree(work.path, ignore_errors=True)
        return RowIndex(open_index(MappedFile(entry)), gauge.read.source)


def _opened(gauge: Gauge, entry: Path) -> RowIndex | None:
    with suppress(FileNotFoundError, NotADirectoryError, DataError):
        disk_cache.touch(entry)
        return RowIndex(open_index(MappedFile(entry)), gauge.read.source)
    return None


def _whole(gauge: Gauge, entry: Path) -> RowIndex | None:
    """The entry's index, if none of its blocks is damaged."""
    if index := _opened(gauge, entry):
        try:
            for block in gauge.extent.blocks:
                index.records(block)
        except DataError:
            return None
    return index
