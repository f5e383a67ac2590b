"""A chunk's rows, in one table, or in one for each source of a mix by batch and each size of picture."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from plait.core import Op
from plait.loader.epoch import Epoch
from plait.loader.ranks import Part
from plait.ops.batches.measures import SHAPE
from plait.ops.batches.windows import Buckets
from plait.ops.mix import Mix
from plait.ops.rename_columns import Rename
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
    mix = mix if mix and mix.options.per == "batch" else None
    if mix is None and SHAPE not in rows.columns:
        return [Table(rows, np.arange(len(parts)))]
    counts, buckets = np.array([len(part.positions) for part in parts]), Buckets(epoch.context, mix is not None)
    firsts = rows.take(starts := offsets_of(counts)[:-1])
    tables, sources = [], firsts.origins.firsts().source
    for _, steps in groups(np.unique(buckets.of(firsts), return_inverse=True)[1]):
        lacking = () if mix is None else _lacking(epoch.form.chains[()], epoch.context.sources[sources[steps[0]]][0][0])
        tables.append(Table(rows.take(ranges(starts[steps], counts[steps])), steps, lacking))
    return tables


def _lacking(chain: list[Op], source: str) -> tuple[str, ...]:
    """By their names at the end of the mix's chain."""
    mix, *ops = chain
    assert isinstance(mix, Mix)
    own = {*(mix.sources[source].traits.columns or ()), mix.label}
    names = [name for name in mix.traits.columns or () if name not in own]
    for op in ops:
        names = [op.names.get(name, name) for name in names] if isinstance(op, Rename) else names
    return tuple(names)
