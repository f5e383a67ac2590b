"""Choosing columns."""

from __future__ import annotations

from collections.abc import Callable, Set
from dataclasses import dataclass, replace
from functools import cached_property

from plait.core import Bound, Columns, Context, Op, RowWise, Transform
from plait.rows import Rows


@dataclass(frozen=True, eq=False)
class Select(RowWise):
    names: tuple[str, ...]

    def __post_init__(self) -> None:
        self.need_columns(self.names)

    def columns(self) -> Columns:
        return {name: (self.upstream.traits.columns or {}).get(name) for name in self.names}

    def length_column(self) -> str | None:
        return name if (name := self.upstream.traits.length_column) in self.names else None

    def source_of(self, name: str) -> str | None:
        return name if name in self.names else None

    def describe(self) -> str:
        return f"select_columns({', '.join(self.names)})"

    @cached_property
    def input(self) -> Op:
        return self.upstream.project(set(self.names))

    def project(self, names: Set[str]) -> Op:
        return replace(self, upstream=self.input)

    def bind(self, context: Context) -> Bound:
        return self.input.bind(context).then(self.change(context))

    def change(self, context: Context) -> Callable[[Rows], Rows]:
        return lambda rows: Rows({name: self.column(rows, name) for name in self.names}, rows.origins)


def as_run(op: Op) -> list[Op]:
    """Its chain, in which the ops before a `select_columns` leave out the columns that it drops."""
    if not isinstance(op, Transform):
        return [op]
    return [*as_run(op.input if isinstance(op, Select) else op.upstream), op]
