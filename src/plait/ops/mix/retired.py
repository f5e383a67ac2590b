"""What stands in for a source that a run has had, and its pipeline no longer has."""

from __future__ import annotations

import numpy as np

from plait.core import Bound, Context, Cursors, Field, Indexed, Marks, Reader, Retired, Streaming, name_of
from plait.core.references import references
from plait.errors import StateError
from plait.ops.mix.streaming import NOTE
from plait.rows import Origins, Rows

UNKNOWN = -1  # in the cursor of a lane that has passed over rows of a retired source


def absent(context: Context, retired: Retired, by_tokens: bool) -> Bound:
    """It keeps the source's size and its cursor. It has no rows, but those that are not served can be passed over."""
    fields = list(retired.fields)
    if fields[:1] == [(context.path, NOTE)]:
        del fields[0]
    is_indexed = not fields or (fields == [(context.path, "offset")] and not retired.excludes)

    def blanks(count: int) -> Rows:
        if by_tokens or not (context.dry and (is_indexed or retired.endless)):
            raise StateError(
                f"This needs rows of {name_of(context.path)!r}, which is no longer in the mix. "
                "Put it back with a weight of 0."
            )
        zeros = np.zeros(count, np.int64)
        return references(Origins.of(0, 0, zeros), None, dict.fromkeys(context.measures, zeros))

    class Absent(Reader):
        def more(self, wanted: int) -> tuple[Rows, Marks]:
            return blanks(wanted), lambda rows: np.full((len(rows), len(fields)), UNKNOWN)

        def at_end(self) -> Cursors:
            return self.cursor

    if is_indexed:
        return Indexed(retired.size, lambda slots: blanks(len(slots.positions)), lambda _: {})
    return Streaming(tuple(Field(*field) for field in fields), lambda _, __, cursor: Absent(cursor))
