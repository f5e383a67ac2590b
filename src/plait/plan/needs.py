"""What the ops that arrange one source's rows need to know of them, and whether that is known already."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from plait.core import Op, RowWise, SourcePath, Transform
from plait.ops.filter import Filter
from plait.ops.group_by_length import GroupByLength
from plait.ops.index import Index
from plait.ops.mix import Mix
from plait.ops.mix.conform import Conform
from plait.ops.pack import Pack
from plait.ops.read import Read
from plait.ops.repeat import Repeat
from plait.ops.replace import Fallible
from plait.ops.shuffle_buffer import BufferedShuffle
from plait.plan.form import Form
from plait.sources.index import LENGTH
from plait.sources.row_set import NOTHING


class Need(NamedTuple):
    op: Op  # that has it
    kind: str  # as `prepare.gauge.Measure` has them
    column: str
    after: int  # so many of the row-wise ops, counting the source
    known: str | int | None  # without measuring: a column of the source's index, or a length that all rows have


def spends_tokens(op: Op) -> bool:
    """Whether it takes the same number of tokens from each lane, and not the same number of rows."""
    return isinstance(op, Pack) or (isinstance(op, Mix) and op.options.by == "tokens")


def looks_at(op: Op) -> tuple[str, str] | None:
    """The kind of measure and the column that are all it needs of its rows to arrange them."""
    if spends_tokens(op):
        return "length", op.packer.tokens if isinstance(op, Pack) else "input_ids"
    return ("size", op.name) if isinstance(op, GroupByLength) else None


class Needs:
    """Goes along a source's lineage, for as long as what becomes of a row depends on that row alone.

    A row's way through a mix does, so the row-wise ops after a mix count as those of each source. With
    `before_chance`, it also stops at the first op that draws random numbers.
    """

    def __init__(self, form: Form, path: SourcePath, before_chance: bool = False) -> None:
        read, *rest = lineage = form.lineage(path)
        assert isinstance(read, Read)
        self.read, self.needs = read, list[Need]()
        self.filters: list[Filter] = []  # before any mix. An index leaves out the rows that they reject.
        self.spender = next(filter(spends_tokens, rest), None)
        # Whether it matters how many of its rows are kept, and whether any is served with the weights as they are.
        self.is_counted = any(isinstance(op, Repeat) or (isinstance(op, Mix) and op.needs_sizes) for op in rest)
        self.is_drawn = form.is_drawn(path)
        self._row_wise: list[Op] = [read]
        self._measured_ops = 1
        last_index = max((at for at, op in enumerate(lineage) if isinstance(op, Index)), default=0)
        names = iter(reversed(path))
        for at, op in enumerate(rest, 1):
            by_chance = before_chance and at > last_index and getattr(op, "with_rng", False)
            if by_chance or (isinstance(op, Fallible) and op.replaces):
                break
            if isinstance(op, Mix):
                self._row_wise.append(Conform(self._row_wise[-1], op, next(names)))
            elif isinstance(op, RowWise | Filter):
                self._row_wise.append(op)
            elif not isinstance(op, Repeat | BufferedShuffle | GroupByLength | Pack):
                break
            if isinstance(op, Filter) and at < len(form.chains[path]):
                self.filters.append(op)
                self._measured_ops = len(self._row_wise)
            elif isinstance(op, Filter):
                self._add(op, "verdict", "")
            elif wanted := looks_at(op):
                self._add(op, *wanted)
            if isinstance(op, Pack):
                self._add_after_pack(op, lineage[at + 1 :])
                break
        # Where the lengths that are spent cannot be known, those before that point still tell how to deal the rows.
        self.deals_by_bulk = self.spender is not None and all(need.op is not self.spender for need in self.needs)
        if self.deals_by_bulk:
            self._measured_ops = len(self._row_wise)

    def _add(self, op: Op, kind: str, column: str) -> None:
        self._measured_ops = len(self._row_wise)
        self.needs.append(Need(op, kind, column, self._measured_ops, self._known(column) if column else None))

    def _add_after_pack(self, pack: Pack, later: list[Op]) -> None:
        """Packed rows all have the pack's length, which it gives by itself."""
        for at, op in enumerate(later):
            if (wanted := looks_at(op)) and _traced(wanted[1], later[:at]) in pack.packer.names:
                self.needs.append(Need(op, *wanted, 0, pack.packer.length))

    def _known(self, column: str) -> str | int | None:
        last_index = max((at for at, op in enumerate(self._row_wise) if isinstance(op, Index)), default=0)
        traits = self._row_wise[last_index].traits
        if (name := _traced(column, self._row_wise[last_index + 1 :])) is None:
            return None
        if name == traits.length_column:
            return LENGTH
        return traits.lengths.values[0][1] if traits.lengths and name == "input_ids" else None

    def unknown(self) -> list[Need]:
        """Those that only measuring can meet. That is all of them after a filter."""
        return [need for need in self.needs if need.after and (self.filters or need.known is None)]

    def pipeline(self) -> Op:
        """The source in file order, and the row-wise ops and filters as far as they are needed."""
        top: Op = replace(self.read, shuffle=False, window=None, by_file=False, excluded=NOTHING)
        for op in self._row_wise[1 : self._measured_ops]:
            assert isinstance(op, Transform)
            top = replace(op, upstream=top)
        return top

    def columns(self) -> dict[str, Need]:
        """The index's columns. It keeps each block's total of the first that has tokens."""
        columns = {f"{need.kind} {number}": need for number, need in enumerate(self.needs) if need.after}
        if self.spender is None:
            return columns
        bulk = Need(self.spender, "bulk", "", self._measured_ops, None)
        first = next((name for name, need in columns.items() if need.op is self.spender), "")
        return {LENGTH: columns.pop(first, bulk), **columns}


def _traced(column: str, ops: list[Op]) -> str | None:
    """The name that a column had before these ops, if they have not changed it."""
    name: str | None = column
    for op in reversed(ops):
        if name is not None and isinstance(op, RowWise):
            name = op.source_of(name)
    return name
