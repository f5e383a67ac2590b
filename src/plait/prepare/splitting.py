"""How a pipeline is cut into tasks. The cuts decide the shards, so they must not depend on the engine.

They follow from the data alone, so a cache is the same wherever and however often its work was started. A cache that an
earlier release began is finished and repaired in that release's order.

Packing takes two stages, since each row depends on all the documents before it: workers store the tokenized documents,
the driver finds the cuts from their lengths alone, and workers pack.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from plait.core import Context, Cursors, Op, Reader, RowWise, Streaming, Traits, Transform, losses_between
from plait.errors import DataError
from plait.ops.filter import Filter
from plait.ops.pack import Pack
from plait.ops.pack.packer import Packer
from plait.ops.read import Read
from plait.order.grouping import offsets_of
from plait.order.hashing import Ints
from plait.prepare.folder import WORK, Folder
from plait.prepare.manifest import Shard
from plait.prepare.tasks import Task, lengths_name
from plait.rows import Rows
from plait.rows.buffers import to_arrow
from plait.runtime.runtime import Runtime
from plait.sources.base import Place, Source

_FIRST_ROWS, _FIRST_TOKENS = 256, 2**18
_DOUBLINGS, _TASKS_PER_DOUBLING = 8, 8


def task_rows(op: Op, number: int) -> int:
    """Tasks start small and grow. So a kill loses at most a ninth of the work done, and large data makes few files."""
    lengths = [each.packer.length for _, chain in op.walk() for each in chain if isinstance(each, Pack)]
    first = max(1, min(_FIRST_ROWS, _FIRST_TOKENS // max(lengths, default=1)))
    return first << min(_DOUBLINGS, number // _TASKS_PER_DOUBLING)


def is_divisible(op: Op) -> bool:
    """Whether any range of the source can be worked on alone."""
    first, *rest = op.chain()
    return isinstance(first, Read) and all(isinstance(each, RowWise | Filter) for each in rest)


def has_two_stages(pack: Pack) -> bool:
    """Whether its documents can be stored first and packed from there. An indexed pack orders them in its own way."""
    return is_divisible(pack.upstream) and not pack.traits.indexed


def cut(start: int, end: int, blocks: Ints, rows_of: Callable[[int], int]) -> list[int]:
    """Where each task starts, and last where they end. Task n has `rows_of(n)` rows, or goes on to its block's end."""
    cuts = [start]
    while cuts[-1] < end:
        rows = rows_of(len(cuts) - 1)
        stop = min(end, cuts[-1] + rows)
        block_end = min(end, int(blocks[blocks.searchsorted(stop)]))
        cuts.append(block_end if block_end - stop <= rows else stop)  # so that a block is decoded once
    return cuts


def task_cuts(op: Op) -> list[int]:
    """Those of a divisible pipeline, as positions in its source."""
    read = op.chain()[0]
    assert isinstance(read, Read)
    return cut(0, read.stop - read.start, read.extent.kept_starts - read.start, partial(task_rows, read))


def drops_rows(op: Op) -> bool:
    """Whether a divisible pipeline's rows may lie at other positions than in its source."""
    return any(isinstance(each, Filter) or each.traits.gaps for each in op.chain())


def divided(op: Op) -> tuple[Op, list[Task]]:
    """A task for each range of the source, and the pipeline that ends where a range does."""
    read, *rest = op.chain()
    assert isinstance(read, Read)
    cuts = task_cuts(read)
    op = _Ranges(read, dict(pairwise(cuts)))
    for each in rest:
        assert isinstance(each, Transform)
        op = replace(each, upstream=op)
    return op, [Task(number, [start]) for number, start in enumerate(cuts[:-1])]


@dataclass(frozen=True, eq=False)
class _Ranges(Op):
    read: Read
    stops: dict[int, int]  # by start

    def derive(self) -> Traits:
        return replace(self.read.traits, indexed=False)

    def describe(self) -> str:
        return self.read.describe()

    def bind(self, context: Context) -> Streaming:
        indexed = self.read.bind(context)

        def open_range(lane: int, pass_: int, cursor: Cursors) -> Reader:
            return replace(indexed, size=self.stops[int(cursor[0])]).stream(context).open(lane, pass_, cursor)

        return replace(indexed.stream(context), open=open_range)


@dataclass(frozen=True, eq=False)
class Documents(RowWise):
    """What `pack` is about to pack, checked while errors can still name the user's file."""

    pack: Pack

    def describe(self) -> str:
        return "documents"

    def change(self, context: Context) -> Callable[[Rows], Rows]:
        return lambda rows: self.pack.packer.documents(self.pack, context, rows)


@dataclass(frozen=True, eq=False)
class _Staged(Read):
    """Reads in file order what may have been shuffled before it was stored. Best-fit packing goes by that."""

    was_shuffled: bool = False

    def derive(self) -> Traits:
        return replace(super().derive(), shuffled=self.was_shuffled)


def in_place_of(documents: Op, staged: Source) -> Read:
    return _Staged(staged, 0, int(staged.block_rows.sum()), was_shuffled=documents.traits.shuffled)


def packing_tasks(
    pack: Pack, folder: Folder, documents: Sequence[Shard], order: int
) -> tuple[list[Task], Counter[str]]:
    """Where each task starts in packing stored documents, and what the packing will lose.

    A row depends on all the documents before it, but only on their lengths. Packing moves references, so
    packing blank documents of those lengths finds the cursors without reading a token.
    """
    packer = Packer(pack.packer.length, ("blank",), False, pack.packer.pad_id and 0, pack.packer.overflow)
    with closing(Runtime()) as runtime:
        blanks = Pack(in_place_of(pack.upstream, _Blanks(folder, documents)), pack.method, packer)
        stream = blanks.bind(context := Context(runtime, order=order)).stream(context)
        reader = stream.open(0, 0, stream.start())
        tasks: list[Task] = []
        while not tasks or len(reader.read(tasks[-1].rows)[0]) == tasks[-1].rows:
            tasks.append(Task(len(tasks), reader.cursor.tolist(), task_rows(pack, len(tasks))))
        return tasks, losses_between(stream.fields, stream.start()[None], reader.cursor[None])


class _Blanks(Source):
    in_memory = True  # its zeros are never touched, so they take no memory

    def __init__(self, folder: Folder, shards: Sequence[Shard]) -> None:
        self._work, self._names = folder / WORK, [lengths_name(shard.name) for shard in shards]
        self.name, self.file_count, self.fingerprint = folder.path, len(shards), ""
        self.schema = pa.schema([("blank", pa.large_list(pa.int8()))])
        self.block_rows = np.array([shard.rows for shard in shards], np.int64)

    def decode(self, block: int) -> pa.RecordBatch:
        data = self._work.read(self._names[block]) or b""
        if len(data) != 4 * self.block_rows[block]:
            raise DataError(f"{self._work.path}/{self._names[block]} is damaged. Delete {self.name}, and try again.")
        offsets = offsets_of(np.frombuffer(data, "<u4").astype(np.int64))
        blanks = pa.LargeListArray.from_arrays(to_arrow(offsets), to_arrow(np.zeros(offsets[-1], np.int8)))
        return pa.RecordBatch.from_arrays([blanks], schema=self.schema)

    def places(self, rows: Sequence[int]) -> list[Place]:
        return [Place(self.name, row) for row in rows]

    def select(self, columns: Sequence[str]) -> _Blanks:
        return self
