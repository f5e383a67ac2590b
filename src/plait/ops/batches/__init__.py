"""Batches by cost and content. A plan puts this op last, and each of its rows stands for one global batch.

So the loader runs it as one lane with a batch size of 1, and steps, lengths, seeks and states are as for any pipeline.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from plait.core import Context, Field, Streaming, Traits, Transform, from_step
from plait.core.grouped import AHEAD
from plait.ops.batches.measures import Measures
from plait.ops.batches.reader import BatchReader, Cursor, Input, Weights
from plait.ops.batches.rules import Budget, Rules
from plait.ops.batches.windows import Buckets, Peek, Window, within_budget, without_clashes
from plait.ops.mix import Mix
from plait.rows import Rows
from plait.rows.column import NumpyColumn


@dataclass(frozen=True, eq=False)
class Batches(Transform):
    rules: Rules
    parts: int  # a Budget's batches are multiples of it
    measures: Measures

    @property
    def planned(self) -> bool:
        return True

    def derive(self) -> Traits:
        return replace(self.upstream.traits, size=None, indexed=False, by_batch="the Loader")

    def describe(self) -> str:
        return f"batches({self.rules.describe()})"

    def bind(self, context: Context) -> Streaming:
        head, size = self.chain()[0], self.rules.size
        by_source, sources = isinstance(head, Mix) and head.options.per == "batch", list(context.sources)

        def bound(weights: Weights, inner: Context) -> Streaming:
            if isinstance(size, Mapping):  # the weights are shares of batches, and the mix draws rows
                weights = {**weights, (): {name: each * size.get(name, 1) for name, each in weights[()].items()}}
            inner = replace(inner, weights={path: [(0, each)] for path, each in weights.items()}).timed_by(None)
            inner = inner.looking_at(None) if not self.upstream.planned else inner  # in a draft, which is never read
            return self.upstream.bind(inner).stream(inner)

        def measured(rows: Rows) -> Rows:
            found = self.measures.of(rows.origins, context)
            return rows.with_columns({name: NumpyColumn(values) for name, values in found.items()})

        def arrange(waiting: Rows, peek: Peek, own: Cursor) -> Window:
            buckets = Buckets(context, by_source)
            if isinstance(size, Budget):
                return within_budget(size, self.parts, buckets, waiting, peek, context.key("budget", own.window))
            return without_clashes(size, buckets, waiting, peek)

        latest = {path: from_step(each, context.since)[0][1] for path, each in context.weights.items()}
        stream = bound(latest, context)
        ahead = [at for at, field in enumerate(stream.fields) if field.progress]
        source = Input(
            lambda weights: stream if weights == latest else bound(weights, replace(context, sources=list(sources))),
            measured,
            arrange,
            by_source,
            ahead,
        )
        fields = (
            *(Field(context.path, name) for name in Cursor._fields),
            *(Field(context.path, AHEAD, progress=stream.fields[at].progress) for at in ahead),
            *(field._replace(progress=None, share=field.share and (lambda *_: 0)) for field in stream.fields),
        )
        return Streaming(fields, lambda _, __, cursor: BatchReader(source, context, cursor), late=stream.late)
