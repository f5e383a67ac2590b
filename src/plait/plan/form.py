"""A pipeline's normal form: a tree of mixes, in which each source and each mix heads a chain of ops."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from plait.core import Op, SourcePath, Transform
from plait.ops.mix import Mix
from plait.ops.read import Read

T = TypeVar("T", bound=Op)

_SMALL_BYTES = 256 * 10**6


class Form:
    def __init__(self, root: Op) -> None:
        self.root, self.chains = root, dict(root.walk())  # a mix comes before its sources
        heads = {path: chain[0] for path, chain in self.chains.items()}
        self.mixes = {path: head for path, head in heads.items() if isinstance(head, Mix)}
        self.sources = {path: head for path, head in heads.items() if path not in self.mixes}
        self.reads = {path: head for path, head in heads.items() if isinstance(head, Read)}  # all but iterables
        self.has_iterable = len(self.reads) < len(self.sources)

    def is_small(self, below: SourcePath = ()) -> bool:
        """Whether it does no harm if every rank loads all the blocks of these sources.

        It does that anyway with a source that fits in its shuffle's window.
        """
        sources = [source for path, source in self.sources.items() if path[: len(below)] == below]
        reads = [read for read in sources if isinstance(read, Read)]
        apart = (read for read in reads if (read.pool_rows() or 0) < read.stop - read.start)
        size = sum((read.stop - read.start) * read.source.row_bytes for read in apart)
        return len(reads) == len(sources) and size <= _SMALL_BYTES

    def lineage(self, path: SourcePath) -> list[Op]:
        """All the ops that the rows of a source or a mix go through, from that one on."""
        return [op for depth in range(len(path), -1, -1) for op in self.chains[path[:depth]]]

    def is_drawn(self, path: SourcePath) -> bool:
        """Whether any row of a source is served, with the weights as they are."""
        steps = ((self.mixes[path[:depth]], name) for depth, name in enumerate(path))
        return all(any(weights[name] for _, weights in mix.phases) for mix, name in steps)

    def every(self, op_class: type[T]) -> list[T]:
        return [op for chain in self.chains.values() for op in chain if isinstance(op, op_class)]

    def rebuilt(self, change: Callable[[SourcePath, Op, Op], Op]) -> Form:
        """With each op replaced by `change(its path, the op, the op over its new input)`, from the sources up.

        Ops that stay the same are kept as they are, since the runtime knows blocks and functions by their objects.
        """
        tops: dict[SourcePath, Op] = {}
        for path, (head, *rest) in reversed(self.chains.items()):
            top = head
            if isinstance(head, Mix):
                sources = {name: tops[(*path, name)] for name in head.sources}
                top = head if sources == head.sources else replace(head, sources=sources)
            top = change(path, head, top)
            for op in rest:
                assert isinstance(op, Transform)
                top = change(path, op, op if top is op.upstream else replace(op, upstream=top))
            tops[path] = top
        return self if tops[()] is self.root else Form(tops[()])
