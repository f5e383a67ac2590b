"""Warning of a default shuffle window that suits text, and not these rows."""

from __future__ import annotations

import warnings

from plait.loader.epoch import Epoch
from plait.sources.base import Source
from plait.steps.read import DEFAULT_WINDOW, Read

_MUCH_TO_HOLD, _MUCH_TO_READ = 10**9, 250 * 10**6  # bytes, for one rank


def advise_windows(epoch: Epoch) -> None:
    firsts, ranks = {path: steps[0] for path, steps in epoch.pipeline.walk()}, epoch.rank.world_size
    for path, source in epoch.context.sources:  # these have only the columns that are used
        read = firsts.get(path)
        if not (isinstance(read, Read) and isinstance(source, Source) and read.window == DEFAULT_WINDOW):
            continue
        rows = int(source.block_rows[read.extent.blocks.start : read.extent.blocks.stop].sum())
        whole = ranks > 1 and rows <= DEFAULT_WINDOW
        held = rows if whole else min(rows, DEFAULT_WINDOW) // min(ranks, epoch.context.lanes)
        limit, block = _MUCH_TO_READ if whole else _MUCH_TO_HOLD, read.extent.blocks.start
        if held * source.row_bytes <= limit or source.by_reference or source.is_mapped(block):
            continue
        # The stored size counts unused columns too, so one block is decoded to make sure.
        if (size := held * source.decode(block).nbytes // int(source.block_rows[block])) > limit:
            effect = "every rank read all of it" if whole else "each rank hold a window"
            better = min(_MUCH_TO_HOLD, rows * source.row_bytes // 4) // 10**6
            warnings.warn(
                f"The default shuffle of {source.name} makes {effect}: about {size // 10**6:,} MB. For a new run, "
                f'pass shuffle(window="{better}MB"); a run that has begun keeps its window.',
                stacklevel=3,
            )
