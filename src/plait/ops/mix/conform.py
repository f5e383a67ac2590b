"""A mix as one source's rows see it, for following that source alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from plait.core import Columns, Context, RowWise
from plait.ops.mix import Mix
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
        return self.mix.conformer(own_columns=True).of(self.name)
