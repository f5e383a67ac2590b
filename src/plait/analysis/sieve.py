"""Running an op that can fail on rows, noting each such row and going on without it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from plait.core import Context, Marks, Op, OpReader, Reader, Streaming, Traits, Transform, marks_of
from plait.errors import ConfigError
from plait.ops.decode import Decode
from plait.ops.replace import Fallible
from plait.rows import Rows


@dataclass
class Failures:
    """Rows are known by their numbers in their source, so reading one twice counts it once."""

    causes: dict[int, tuple[Fallible, str]] = field(default_factory=dict)
    reached: dict[Fallible, set[int]] = field(default_factory=lambda: defaultdict(set))


def sieved(op: Transform, upstream: Op, failures: Failures, decoders: bool) -> Op:
    """`op` after another input, in a `Sieve` if it replaces rows or, with `decoders`, if it decodes files."""
    if isinstance(op, Fallible) and (op.replaces or (decoders and isinstance(op, Decode))):
        try:
            return Sieve(upstream, op, replace(op, replaces=True), failures)
        except ConfigError:  # after a pack, say, a row is not one of the source's
            pass
    return replace(op, upstream=upstream)


class _Cursor(NamedTuple):
    """A sieve is never resumed."""


@dataclass(frozen=True, eq=False)
class Sieve(Transform):
    op: Fallible  # as the pipeline has it
    lenient: Fallible  # the same with `replaces`, so that its attempts do not raise
    failures: Failures

    def derive(self) -> Traits:
        return replace(replace(self.op, upstream=self.upstream, replaces=False).traits, size=None, indexed=False)

    def describe(self) -> str:
        return self.op.describe()

    def bind(self, context: Context) -> Streaming:
        inner = context.timed_by(None).looking_at(None)
        upstream = self.upstream.bind(inner).stream(inner)
        return upstream.behind(context, _Cursor, lambda reader, own, *_: _Passed(reader, own, self, context))


class _Passed(OpReader):
    def __init__(self, upstream: Reader, own: _Cursor, sieve: Sieve, context: Context) -> None:
        super().__init__(upstream, own)
        self._sieve, self._runtime, self._attempt = sieve, context.runtime, sieve.lenient.attempt(context)

    def at_end(self) -> np.ndarray:
        return self.upstream.cursor

    def more(self, wanted: int) -> tuple[Rows, Marks] | None:
        rows, marks = self.upstream.read(wanted)
        if not len(rows):
            return None
        done, failed = self._attempt(rows)
        op, failures, numbers = self._sieve.op, self._sieve.failures, rows.origins.row.tolist()
        failures.reached[op].update(numbers)
        failures.causes |= {numbers[index]: (op, reason) for index, reason in failed.items()}
        self._runtime.made_bytes += done.nbytes
        return done, marks_of(marks(np.delete(np.arange(len(rows)), list(failed))))
