"""What every op is built on: the op itself, its context, and the two protocols."""

from plait.core.changes import Late
from plait.core.context import Context, Retired, SourcePath, WeightPhases, from_step, name_of
from plait.core.grouped import GroupCursor, GroupReader, Groups, in_groups, sifted
from plait.core.meaning import Meaning
from plait.core.op import Columns, Op, RowWise, Shuffling, StarvationGuard, Traits, Transform
from plait.core.protocols import COUNTERS, Bound, Field, Gaps, Indexed, Slots, Streaming, losses_between
from plait.core.reader import Cursors, Marks, OpReader, Reader, marks_of, marks_with
from plait.core.schedule import Entries
