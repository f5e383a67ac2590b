"""Renaming columns."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from plait.core import Columns, Context, Meaning, RowWise
from plait.errors import ConfigError
from plait.ops.reads import folder_columns
from plait.rows import Rows

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Rename(RowWise):
    names: Mapping[str, str]

    def __post_init__(self) -> None:
        self.need_columns(self.names)
        self._renamed(self.upstream.traits.columns or self.names)

    def columns(self) -> Columns | None:
        known = self.upstream.traits.columns
        return None if known is None else self._renamed(known)

    def meaning(self) -> Meaning:
        meaning = super().meaning()
        return meaning if self.source_of("labels") == "labels" else replace(meaning, labels="given")

    def length_column(self) -> str | None:
        return (name := self.upstream.traits.length_column) and self.names.get(name, name)

    def source_of(self, name: str) -> str | None:
        old_names = {new: old for old, new in self.names.items()}
        return old_names.get(name, None if name in self.names else name)

    def describe(self) -> str:
        return f"rename_columns({', '.join(f'{old}={new}' for old, new in sorted(self.names.items()))})"

    def change(self, context: Context) -> Callable[[Rows], Rows]:
        def rename(rows: Rows) -> Rows:
            for name in self.names:
                self.column(rows, name)
            return Rows(self._renamed(rows.columns), rows.origins)

        return rename

    @cached_property
    def _replaced(self) -> set[str]:
        return folder_columns(self.upstream).intersection(self.names.values()) - self.names.keys()

    def _renamed(self, columns: Mapping[str, T]) -> dict[str, T]:
        columns = {name: each for name, each in columns.items() if name not in self._replaced}
        names = [self.names.get(name, name) for name in columns]
        if len(set(names)) < len(names):
            raise ConfigError(f"{self.explain()} would give two columns one name: {names}.")
        return dict(zip(names, columns.values(), strict=True))
