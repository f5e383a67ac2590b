"""Warnings of defaults that make a rank read or hold far more than its share. They change no batch."""

from __future__ import annotations

from plait.errors import SharedLanesWarning, warn
from plait.io import disk_cache
from plait.loader.epoch import Epoch
from plait.ops.read import DEFAULT_WINDOW, Read
from plait.plan.lanes import gains_from_lanes
from plait.plan.plan import Plan
from plait.sources.base import Source

_MUCH_TO_HOLD, _MUCH_TO_READ = 10**9, 250 * 10**6  # bytes, for one rank


def advise_lanes(plan: Plan, batch_size: int, lanes: int, world_size: int) -> None:
    if plan.one_stream and not plan.form.is_small():
        warn(
            "This run began on little data, which every rank plans as one stream, so every rank now reads all of its "
            "new sources too. A new run would divide them into lanes.",
            category=SharedLanesWarning,
            stacklevel=3,
        )
    elif not plan.one_stream and lanes < min(world_size, batch_size) and gains_from_lanes(plan.given):
        better = next(count for count in range(min(world_size, batch_size), batch_size + 1) if batch_size % count == 0)
        warn(
            f"{world_size} ranks share {lanes} lanes, so several ranks read the same data. For a new run, pass "
            f"lanes={better}; a run that has begun keeps its lanes.",
            category=SharedLanesWarning,
            stacklevel=3,
        )


def advise_balance(lanes: int, world_size: int) -> None:
    if lanes % world_size and world_size % lanes:
        warn(
            f"balance evens out {lanes} lanes, which {world_size} ranks cut in other places. For a new run, pass "
            f"lanes={world_size}, or a multiple of that.",
            category=SharedLanesWarning,
            stacklevel=3,
        )


def advise_shuffles(epoch: Epoch) -> None:
    for path, source in epoch.context.sources:  # these have only the columns that are used
        if (read := epoch.form.reads.get(path)) and isinstance(source, Source) and read.shuffle:
            for advice in filter(None, [_on_unit(read), _on_window(read, source, epoch)]):
                warn(advice, stacklevel=3)


def _on_unit(read: Read) -> str | None:
    needed = read.source.cached_bytes
    if read.by_file or not needed or needed <= (limit := disk_cache.limit()):
        return None
    return (
        f"{read.source.name} unpacks to about {needed:,} bytes, but the cache holds {limit:,}, so this shuffle will "
        'unpack its files again and again. For a new run, pass shuffle(unit="file"). Or raise PLAIT_CACHE_LIMIT.'
    )


def _on_window(read: Read, source: Source, epoch: Epoch) -> str | None:
    blocks, ranks = read.extent.blocks, epoch.rank.world_size
    rows = int(source.block_rows[blocks.start : blocks.stop].sum())
    whole = ranks > 1 and rows <= DEFAULT_WINDOW
    held = rows if whole else min(rows, DEFAULT_WINDOW) // min(ranks, epoch.context.lanes)
    limit = _MUCH_TO_READ if whole else _MUCH_TO_HOLD
    if read.window != DEFAULT_WINDOW or held * source.row_bytes <= limit:
        return None
    source = source.streamed(0, 1) if read.by_file else source
    if (source.by_reference and source.decoder(1)) or source.is_mapped(blocks.start):
        return None
    # The stored size counts unused columns too, so one block is decoded to make sure.
    if (size := held * source.decode(blocks.start).nbytes // int(source.block_rows[blocks.start])) <= limit:
        return None
    effect = "every rank read all of it" if whole else "each rank hold a window"
    better = min(_MUCH_TO_HOLD, rows * source.row_bytes // 4) // 10**6
    return (
        f"The default shuffle of {source.name} makes {effect}: about {size // 10**6:,} MB. For a new run, "
        f'pass shuffle(window="{better}MB"); a run that has begun keeps its window.'
    )
