"""Renaming columns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from plait.core import Columns, Context, Meaning, RowWise
from plait.errors import ConfigError
from plait.rows import Rows


@dataclass(frozen=True, eq=False)
class Rename(RowWise):
    names: Mapping[str, str]

    def __post_init__(self) -> None:
        self.need_columns(self.names)
        self._renamed(self.upstream.traits.columns or self.names)

    def columns(self) -> Columns | None:
        known = self.upstream.traits.columns
        return None if known is None else dict(zip(self._renamed(known), known.values(), strict=True))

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
            return Rows(dict(zip(self._renamed(rows.columns), rows.columns.values(), strict=True)), rows.origins)

        return rename

    def _renamed(self, columns: Iterable[str]) -> list[str]:
        names = [self.names.get(name, name) for name in columns]
        if len(set(names)) < len(names):
            raise ConfigError(f"{self.explain()} would give two columns one name: {names}.")
        return names
