"""Running the tasks that a cache still lacks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import count
from typing import Any, TypeAlias

import msgspec
import pyarrow as pa

from plait.core import Op
from plait.io.progress import progress
from plait.io.remote import REQUESTS
from plait.ops.pack import Pack
from plait.prepare import splitting
from plait.prepare.folder import WORK, Folder
from plait.prepare.manifest import FORMAT, Manifest, Shard, StoredMeaning
from plait.prepare.replay import refuse_other_rows
from plait.prepare.shards import plain_type
from plait.prepare.source import CacheSource, StagedDocuments, broken, joint_schema
from plait.prepare.tasks import MARKER, Cursor, Marker, Task, Writer, cannot_repair, marker_name
from plait.runtime.executor import parallel_map

Engine: TypeAlias = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]  # like `map`
_STAGING = "documents"


def finish(op: Op, folder: Folder, begun: Manifest, engine: Engine | None) -> Manifest:
    """Writes the missing shards. Gives the manifest to save."""
    staging, order = folder / WORK / _STAGING, begun.order
    (folder / WORK).make()
    if splitting.is_divisible(op):
        markers = _side_by_side(*splitting.divided(op), folder, order, engine)
    elif isinstance(op, Pack) and splitting.has_two_stages(op) and (engine or staging.entries()):
        markers = _in_two_stages(op, folder, staging, order, engine)
    else:
        markers = _one_by_one(op, folder, order)

    shards = [shard for marker in markers for shard in marker.shards] or [_empty_shard(Writer(op, folder, order))]
    joint_schema([shard.schema for shard in shards])  # rows that cannot be read back make no finished cache
    losses = sum((Counter(marker.losses) for marker in markers), op.all_losses())
    meaning = StoredMeaning.of(op.traits.meaning)
    return Manifest(FORMAT, begun.made_from, dict(sorted(losses.items())), shards, op.traits.packed, order, meaning)


def check_begun(op: Op, folder: Folder, order: int) -> None:
    """Refuses to go on from finished tasks whose rows now come out otherwise."""
    begun = [(op, folder)]
    if isinstance(op, Pack) and splitting.has_two_stages(op):
        begun.append((splitting.Documents(op.upstream, op), folder / WORK / _STAGING))
    for pipeline, place in begun:
        finished, names = _finished(place), (place / WORK).entries()
        numbers = sorted(int(match[1]) for name in names if (match := MARKER.fullmatch(name)))
        found = parallel_map(finished, [Task(each, []) for each in numbers], REQUESTS if place.is_remote else 1)
        markers = {number: marker for number, marker in zip(numbers, found, strict=True) if marker}
        if markers:
            shards = [shard for marker in markers.values() for shard in marker.shards]
            losses = sum((Counter(marker.losses) for marker in markers.values()), Counter[str]())
            stored = CacheSource(place, Manifest(FORMAT, {}, losses, shards), place.entries())
            is_staged = (place / WORK / _STAGING).entries()  # its cursors then count staged documents
            ends = {number: None if is_staged else marker.cursor for number, marker in markers.items()}
            refuse_other_rows(pipeline, place, stored, order, ends)


def repair(op: Op, folder: Folder, manifest: Manifest, lost: list[Shard]) -> None:
    """Writes some shards of a finished cache again, exactly as they were."""
    numbers, divisible = {shard.task for shard in lost}, splitting.is_divisible(op)
    pipeline, tasks = splitting.divided(op) if divisible else (op, [])
    shards = {shard.name: shard for shard in manifest.shards}
    writer = Writer(pipeline, folder, manifest.order, False, shards, {shard.name for shard in lost})
    writer.with_kept = divisible and splitting.drops_rows(op)
    with closing(writer):
        if not lost[0].rows:
            _empty_shard(writer)
        elif divisible:
            list(_with_progress(map(writer, [task for task in tasks if task.number in numbers]), folder, len(numbers)))
        else:
            list(zip(range(max(numbers) + 1), _with_progress(_in_turn(op, writer), folder), strict=False))
    if still_lost := broken(lost, folder.entries()):
        raise cannot_repair(folder, still_lost[0].name)


def _side_by_side(
    op: Op, tasks: list[Task], folder: Folder, order: int, engine: Engine | None, with_lengths: bool = False
) -> list[Marker]:
    found = parallel_map(_finished(folder), tasks, REQUESTS if folder.is_remote else 1)
    markers = {task.number: marker for task, marker in zip(tasks, found, strict=True) if marker}
    with_kept = not isinstance(op, Pack) and splitting.drops_rows(op)
    missing = [task for task in tasks if task.number not in markers]
    with closing(Writer(op, folder, order, with_lengths, with_kept=with_kept)) as writer:
        written = _with_progress((engine or map)(writer, missing), folder, len(missing))
        markers.update(zip([task.number for task in missing], written, strict=True))
    return [markers[task.number] for task in tasks]


def _in_two_stages(pack: Pack, folder: Folder, staging: Folder, order: int, engine: Engine | None) -> list[Marker]:
    """Stores the documents side by side, and then packs them side by side."""
    (staging / WORK).make()
    markers = _side_by_side(
        *splitting.divided(splitting.Documents(pack.upstream, pack)), staging, order, engine, with_lengths=True
    )
    shards = [shard for marker in markers for shard in marker.shards]
    before = [Marker([], marker.losses, []) for marker in markers]
    if not shards:
        return before
    documents = splitting.in_place_of(
        pack.upstream, StagedDocuments(staging, Manifest(FORMAT, {}, {}, shards), staging.entries())
    )
    tasks, losses = splitting.packing_tasks(pack, staging, shards, order)
    packed = _side_by_side(replace(pack, upstream=documents), tasks, folder, order, engine)
    # The markers' own losses are not used: one left by a killed one-stage build would count filtered rows twice.
    return [*before, Marker([shard for marker in packed for shard in marker.shards], losses, [])]


def _one_by_one(op: Op, folder: Folder, order: int) -> list[Marker]:
    finished = _finished(folder)
    with closing(Writer(op, folder, order)) as writer:
        return list(_with_progress(_in_turn(op, lambda task: finished(task) or writer(task)), folder))


def _in_turn(op: Op, perform: Callable[[Task], Marker]) -> Iterator[Marker]:
    """Each task starts where the one before it has ended."""
    cursor: Cursor = []
    for number in count():
        task = Task(number, cursor, splitting.task_rows(op, number))
        yield (marker := perform(task))
        if marker.rows < task.rows:
            return
        cursor = marker.cursor


def _finished(folder: Folder) -> Callable[[Task], Marker | None]:
    entries, markers = folder.entries(), (folder / WORK).entries()

    def marker_of(task: Task) -> Marker | None:
        if marker_name(task.number) in markers:
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                marker = msgspec.json.decode((folder / WORK).read(marker_name(task.number)) or b"", type=Marker)
                return None if broken(marker.shards, entries) else marker
        return None

    return marker_of


def _empty_shard(writer: Writer) -> Shard:
    """Keeps the columns of a result without rows."""
    columns = writer.op.traits.columns or {}
    schema = pa.schema([(name, plain_type(dtype or pa.null())) for name, dtype in columns.items()])
    return writer.write("00000-0.arrow", [pa.RecordBatch.from_pylist([], schema)])


def _with_progress(markers: Iterable[Marker], folder: Folder, total: int | None = None) -> Iterator[Marker]:
    with progress(f"Caching {folder.path}", total) as advance:
        rows = 0
        for marker in markers:
            rows += marker.rows
            advance(1, f": {rows:,} rows")
            yield marker
