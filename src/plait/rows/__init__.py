"""Rows in flight: columns behind one protocol, and where each row came from."""

from plait.rows.column import ArrowColumn, Column
from plait.rows.objects import ObjectColumn
from plait.rows.origins import Origins
from plait.rows.spans import SpanColumn, column_of
from plait.rows.table import Rows
