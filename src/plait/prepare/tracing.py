"""From rows' origins to the user's documents. A cache calls it as it is written, and a loader for `trace`."""

from __future__ import annotations

from plait.core import Context
from plait.order.grouping import groups
from plait.rows import Origins
from plait.sources.base import Source
from plait.sources.pieces import Pieces


def pieces_of(context: Context, origins: Origins, absolute: bool = False) -> Pieces:
    """A row for each piece of `origins`. It has several pieces itself if it was cut from a packed row of a cache."""
    parts, found = groups(origins.source), []
    for number, where in parts:
        source, rows = context.sources[number][1], origins.row[where]
        found.append(
            source.pieces(rows, absolute) if isinstance(source, Source) else Pieces.at(source.places(rows.tolist()))
        )
    return Pieces.interleave(found, [where for _, where in parts]).cut(origins.start, origins.stop)
