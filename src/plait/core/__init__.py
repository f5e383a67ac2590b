"""What every step is built on: the step itself, its context, and the two protocols."""

from plait.core.context import Context, Retired, SourcePath, WeightPhases, from_step, name_of
from plait.core.grouped import GroupCursor, GroupReader, Groups, Sifted
from plait.core.op import Columns, Op, RowWise, Shuffling, StarvationGuard, Traits, Transform
from plait.core.protocols import (
    COUNTERS,
    Bound,
    Cursors,
    Field,
    Gaps,
    Indexed,
    Marks,
    OpReader,
    Reader,
    Slots,
    Streaming,
    losses_between,
    marks_of,
    marks_with,
)
from plait.core.schedule import Entries
