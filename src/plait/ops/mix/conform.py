"""A mix as one source's rows see it, for following that source alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from plait.core import Columns, Context, RowWise
from plait.ops.mix import Mix
from plait.ops.mix.columns import Conformer
from plait.rows import Rows


@dataclass(frozen=True, eq=False)
class Conform(RowWise):
    """What a mix does to each row of one of its sources."""

    mix: Mix
    name: str

    def describe(self) -> str:
        return f"{self.name} in {self.mix.describe()} of {sorted(self.mix.traits.columns or ())}"

    def columns(self) -> Columns | None:
        return self.mix.traits.columns

    def source_of(self, name: str) -> str | None:
        return name if name != self.mix.label and name in (self.upstream.traits.columns or [name]) else None

    def change(self, context: Context) -> Callable[[Rows], Rows]:
        is_apart = self.mix.options.per == "batch"
        return Conformer(self.mix.sources, self.mix.traits.columns, self.mix.label, is_apart, is_apart).of(self.name)
