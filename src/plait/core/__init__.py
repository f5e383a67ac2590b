"""What every step is built on: the step itself, its context, and the two protocols."""

from plait.core.context import Context, SourcePath, name_of
from plait.core.grouped import GroupCursor, GroupReader, Groups
from plait.core.protocols import Bound, Cursors, Field, Indexed, Marks, Reader, Slots, StepReader, Streaming
from plait.core.step import Columns, RowWise, StarvationGuard, Step, Traits, Transform
