"""A chunk's rows, in one table or, for a mix by batch, in one for each source."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from plait.loader.epoch import Epoch
from plait.loader.ranks import Part
from plait.order.grouping import groups, offsets_of, ranges
from plait.order.hashing import Ints
from plait.rows import Rows


class Table(NamedTuple):
    rows: Rows
    steps: Ints  # those of the chunk that the rows are for
    lacking: tuple[str, ...] = ()  # the columns that only other sources have

    def changed(self, change: Callable[[Rows], Rows]) -> Table:
        return self._replace(rows=change(self.rows))

    def own(self) -> Table:
        """Without the columns that it was given only for the ops after the mix, unless those have filled them."""
        columns = dict(self.rows.columns)
        for name in self.lacking:
            if name in columns and all(value is None for value in columns[name].to_list()):
                del columns[name]
        return self._replace(rows=Rows(columns, self.rows.origins)) if self.lacking else self


def tables_of(epoch: Epoch, rows: Rows, parts: list[Part]) -> list[Table]:
    mix = epoch.form.mixes.get(())
    if mix is None or mix.options.per != "batch":
        return [Table(rows, np.arange(len(parts)))]
    names, counts = list(mix.sources), np.array([len(part.positions) for part in parts])
    starts, numbers = offsets_of(counts)[:-1], {name: number for number, name in enumerate(names)}
    branches = np.array([numbers[path[0]] for path, _ in epoch.context.sources])
    tables = []
    for branch, steps in groups(branches[rows.origins.firsts().source[starts]]):
        own = {*(mix.sources[names[branch]].traits.columns or ()), mix.label}
        lacking = tuple(name for name in mix.traits.columns or () if name not in own)
        tables.append(Table(rows.take(ranges(starts[steps], counts[steps])), steps, lacking))
    return tables
