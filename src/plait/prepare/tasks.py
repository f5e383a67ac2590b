"""The unit of work: open the pipeline at a cursor, write so many rows, leave a marker. It can be repeated."""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np

from plait.core import Context, Cursors, Op, Reader, Streaming, losses_between
from plait.errors import DataError
from plait.prepare import places
from plait.prepare.folder import WORK, Folder
from plait.prepare.manifest import Shard
from plait.prepare.shards import files_of, schemas_of, write_shard
from plait.rows import Origins
from plait.rows.buffers import offsets_in
from plait.runtime.runtime import Runtime

Cursor = list[int | str]
MARKER = re.compile(r"(\d+)\.complete")  # a marker's name, with its task's number


class Task(NamedTuple):
    number: int
    cursor: Cursor  # its last values; those before them are 0
    rows: int = sys.maxsize  # at most


class Marker(msgspec.Struct):
    """Says that a task is complete."""

    shards: list[Shard]
    losses: dict[str, int]
    cursor: Cursor  # after its last row

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)


@dataclass
class Writer:
    """Runs one pipeline's tasks, here or as a copy in a worker process."""

    op: Op
    folder: Folder
    order: int  # the manifest's
    with_lengths: bool = False  # also notes the length of each row's first column, for planning to pack them
    repairing: Mapping[str, Shard] = field(default_factory=dict)  # all shards of a finished cache that has lost some
    lost: Collection[str] = ()  # the names of those, which alone are written again
    with_kept: bool = False  # also notes which of the source's rows each shard holds
    _open: tuple[Context, Streaming] | None = field(default=None, init=False)
    _reader: Reader | None = field(default=None, init=False)  # kept, or an iterable would start over

    def __call__(self, task: Task) -> Marker:
        if self._open is None:
            # The bytes under a null depend on which lines are parsed together, and a shard's bytes must never vary.
            context = Context(Runtime(), decode_late=False, order=self.order)
            self._open = context, self.op.bind(context).stream(context)
        context, stream = self._open
        start = whole_cursor(stream, task.cursor)
        reader, self._reader = self._reader, None
        if reader is None or reader.cursor.tolist() != start.tolist():
            reader = stream.open(0, 0, start.copy())

        shards: list[Shard] = []
        losses: Counter[str] = Counter()
        with context.runtime.blocks.watching():
            for number, (blocks, origins) in enumerate(files_of(context, reader, task.rows)):
                shards.append(self.write(f"{task.number:05}-{number}.arrow", blocks, origins))
                losses.update(origins.losses())
        losses += losses_between(stream.fields, start.astype(object)[None], reader.cursor[None])
        marker = Marker(shards, +losses, reader.cursor.tolist())
        if not self.repairing:
            (self.folder / WORK).write(marker_name(task.number), msgspec.json.encode(marker))
        self._reader = reader if marker.rows == task.rows else None
        return marker

    def write(self, name: str, blocks: list[Any], origins: Origins | None = None) -> Shard:
        if self.repairing and name not in self.lost:
            if name not in self.repairing:
                raise cannot_repair(self.folder, min(self.lost))
            return self.repairing[name]
        if self.with_lengths:
            lengths = np.concatenate([np.diff(offsets_in(block.column(0))) for block in blocks])
            (self.folder / WORK).write(lengths_name(name), lengths.astype("<u4").tobytes())
        (schema, texts), old = schemas_of(blocks), self.repairing.get(name)
        with self.folder.writing(name) as draft, ExitStack() as stack:
            shard = write_shard(draft, name, blocks, schema)
            if texts.names and (old is None or old.texts):  # the shards of 0.1 have no texts, and get none
                beside = name.removesuffix(".arrow") + ".written"
                written = write_shard(stack.enter_context(self.folder.writing(beside)), beside, blocks, texts)
                shard = msgspec.structs.replace(shard, texts=written)
            if old and shard != old:
                raise cannot_repair(self.folder, name)
            if origins is not None and self._open:  # before the shard appears, so that a kill leaves none without one
                places.save(self.folder, shard, self._open[0], origins)
                if self.with_kept:
                    places.save_kept(self.folder, shard, origins)
        return shard

    def close(self) -> None:
        if self._open is not None:
            self._open[0].runtime.close()


def whole_cursor(stream: Streaming, cursor: Cursor) -> Cursors:
    values = [0] * (len(stream.fields) - len(cursor)) + cursor
    return np.array(values, object if str in map(type, values) else np.int64)


def marker_name(task: int) -> str:
    return f"{task:05}.complete"


def lengths_name(shard: str) -> str:
    return f"{shard}.lengths"


def cannot_repair(folder: Folder, name: str) -> DataError:
    return DataError(
        f"{folder.path}/{name} is missing or damaged, and the pipeline no longer gives the rows that it held. "
        "Restore it, or delete the folder."
    )
