"""Choosing and renaming columns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from plait.core import Bound, Columns, Context, RowWise, Step
from plait.errors import ConfigError
from plait.rows import Rows


@dataclass(frozen=True, eq=False)
class Select(RowWise):
    names: tuple[str, ...]

    def __post_init__(self) -> None:
        self.need_columns(self.names)

    def columns(self) -> Columns:
        return {name: (self.upstream.traits.columns or {}).get(name) for name in self.names}

    def describe(self) -> str:
        return f"select_columns({', '.join(self.names)})"

    @cached_property
    def _input(self) -> Step:
        return self.upstream.project(set(self.names))

    def bind(self, context: Context) -> Bound:
        return self._input.bind(context).then(self.change(context))

    def change(self, context: Context) -> Callable[[Rows], Rows]:
        return lambda rows: Rows({name: self.column(rows, name) for name in self.names}, rows.origins)


@dataclass(frozen=True, eq=False)
class Rename(RowWise):
    names: Mapping[str, str]

    def __post_init__(self) -> None:
        self.need_columns(self.names)
        self._renamed(self.upstream.traits.columns or self.names)

    def columns(self) -> Columns | None:
        known = self.upstream.traits.columns
        return None if known is None else dict(zip(self._renamed(known), known.values(), strict=True))

    def describe(self) -> str:
        return f"rename_columns({', '.join(f'{old}={new}' for old, new in sorted(self.names.items()))})"

    def change(self, context: Context) -> Callable[[Rows], Rows]:
        def rename(rows: Rows) -> Rows:
            for name in self.names:
                self.column(rows, name)
            return Rows(dict(zip(self._renamed(rows.columns), rows.columns.values(), strict=True)), rows.origins)

        return rename

    def _renamed(self, columns: Iterable[str]) -> list[str]:
        names = [self.names.get(name, name) for name in columns]
        if len(set(names)) < len(names):
            raise ConfigError(f"{self.explain()} would give two columns one name: {names}.")
        return names
