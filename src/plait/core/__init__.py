"""What every step is built on: the step itself, its context, and the two protocols."""

from plait.core.context import Context, Retired, SourcePath, WeightPhases, from_step, name_of
from plait.core.grouped import GroupCursor, GroupReader, Groups, Sifted
from plait.core.protocols import (
    COUNTERS,
    Bound,
    Cursors,
    Field,
    Gaps,
    Indexed,
    Marks,
    Reader,
    Slots,
    StepReader,
    Streaming,
    losses_between,
    marks_of,
    marks_with,
)
from plait.core.schedule import Entries
from plait.core.step import Columns, RowWise, Shuffling, StarvationGuard, Step, Traits, Transform
