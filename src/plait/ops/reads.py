"""Changing the sources under a pipeline that has been built."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from plait.core import Op, Transform
from plait.errors import ConfigError
from plait.ops.read import Read, reads_in


def with_reads(op: Op, change: Callable[[Read], Op]) -> Op:
    if isinstance(op, Transform):
        return replace(op, upstream=with_reads(op.upstream, change))
    if sources := {name: with_reads(each, change) for name, each in op.branches().items()}:
        return cast(Op, replace(cast(Any, op), sources=sources))
    return change(op) if isinstance(op, Read) else op


def folder_columns(op: Op) -> set[str]:
    """The columns that its sources have only from `key=value` folders. Such a column gives way to one of the user's."""
    return {name for read in reads_in(op).values() for name in read.source.folder_columns}


def column_digests(op: Op) -> dict[str, str]:
    """Those of the columns that it reads, and that its joins read. See `Source.column_digests`."""
    found = defaultdict[str, str](str)
    for source in (read.source for each in (op, *op.all_sides()) for read in reads_in(each).values()):
        for name in sorted(source.column_digests.keys() & set(source.schema.names)):
            found[name] += source.column_digests[name]
    return dict(found)


def without_folder_columns(op: Op) -> Op:
    """The pipeline as 0.1 and 0.2 read it, for their caches. One that needs such a column is kept as it is."""
    try:
        return with_reads(op, _stored_only) if folder_columns(op) else op
    except ConfigError:
        return op


def _stored_only(read: Read) -> Op:
    return read.project(set(read.source.schema.names) - read.source.folder_columns.keys())
