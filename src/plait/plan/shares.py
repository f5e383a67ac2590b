"""Making a mix give the shares that it asks for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from plait.core import Op, SourcePath, Transform, name_of
from plait.errors import ConfigError
from plait.ops.mix import Mix
from plait.ops.mix.budget import within_passes
from plait.ops.mix.weights import by_size
from plait.ops.pack import Pack
from plait.ops.read import Read
from plait.ops.repeat import Repeat
from plait.plan.form import Form
from plait.sources.index import LENGTH


class Repeating:
    """An endless repeat of a weighted mix repeats each source, or a pass would hold every row whatever its weight."""

    def __init__(self, form: Form, order: int, decided: Mapping[SourcePath, bool]) -> None:
        """A run keeps what it has `decided` for a mix, whatever the weights become."""
        self._order, self._decided = order, decided
        self.mixes: set[SourcePath] = set()  # whose sources it repeats
        self.form = form.rebuilt(self._change)

    def _change(self, path: SourcePath, old: Op, op: Op) -> Op:
        if not isinstance(op, Repeat) or op.times is not None:
            return op
        if self._order > 1 and self._loses_shares(path, op.upstream):
            return self._repeated(path, op.upstream)
        return op.upstream if op.upstream.traits.endless else op

    def _loses_shares(self, path: SourcePath, op: Op) -> bool:
        """Whether it is a mix in which some source may run out while the others go on."""
        mix = op.chain()[0]
        if not isinstance(mix, Mix):
            return False
        if path in self._decided:
            return self._decided[path]
        if mix.options.until == "first" or len(mix.phases) > 1:
            return False
        if any(self._loses_shares((*path, name), source) for name, source in mix.sources.items()):
            return True
        if mix.traits.endless:
            return not all(source.traits.endless for source in mix.sources.values())
        weights = {name: weight for name, weight in mix.phases[0][1].items() if weight}
        if len(weights) == 1 or (mix.weighing.by_size and mix.weighing.temperature is None and mix.limits[0] is None):
            return False
        if mix.traits.size is None or mix.options.by == "tokens":
            return True
        scale = mix.traits.size / sum(weights.values())
        return any(abs((mix.sources[name].traits.size or 0) - each * scale) > 1 for name, each in weights.items())

    def _repeated(self, path: SourcePath, op: Op) -> Op:
        if not self._loses_shares(path, op):
            return op if op.traits.endless or op.traits.size == 0 else Repeat(op, None)
        if isinstance(op, Mix):
            self.mixes.add(path)
            return replace(op, sources={name: self._repeated((*path, name), each) for name, each in op.sources.items()})
        assert isinstance(op, Transform)
        upstream = self._repeated(path, op.upstream)
        return upstream if isinstance(op, Repeat) else replace(op, upstream=upstream)


def weighed_by_rows(mix: Mix, given: Mix) -> Mix | None:
    """A mix without weights goes by the rows that its sources really give. None if it must, and those are unknown."""
    if mix.weighing.by_size != "rows" or len(mix.sources) == 1:
        return mix
    sizes = {name: _rows_in_a_pass(source) for name, source in mix.sources.items()}
    known = {name: size for name, size in sizes.items() if size is not None}
    if len(known) < len(sizes):
        return None if mix.needs_sizes else mix
    weights = by_size(known, mix.weighing.temperature)
    if mix.limits != (None, None):
        weights = within_passes(weights, given.sources, mix.options.by, *mix.limits)
    return mix if [(0, weights)] == mix.phases else replace(mix, phases=[(0, weights)])


def no_weights(path: SourcePath, given: Mix, sources: Mapping[str, Op]) -> ConfigError:
    unknown = next(name for name, source in sources.items() if _rows_in_a_pass(source) is None)
    return ConfigError(
        f"A mix without weights goes by each source's rows, but how many {name_of((*path, unknown))!r} gives after its "
        "pack is not known, since it is not measured. Give the mix weights: to weigh by the stored rows, "
        f"pass weights={given.phases[0][1]}. For a source that is only too large to be measured, index() helps too."
    )


def _rows_in_a_pass(op: Op) -> float | None:
    if op.traits.size is not None:
        return float(op.traits.size)
    if isinstance(op, Pack):
        if op.by_index:
            return float(op.traits.source_rows or 0)
        tokens = _tokens_in_a_pass(op.upstream, op) if op.planned else None
        return None if tokens is None else float(-(-tokens // op.packer.length))
    if isinstance(op, Mix):
        sizes = list(map(_rows_in_a_pass, op.sources.values()))
        return None if None in sizes else sum(filter(None, sizes))
    if isinstance(op, Transform):  # a filter that is not measured is taken to keep all
        rows = _rows_in_a_pass(op.upstream)
        return rows and rows * (getattr(op, "times", None) or 1)
    return op.traits.source_rows


def _tokens_in_a_pass(op: Op, pack: Pack) -> int | None:
    if isinstance(op, Read):
        column = op.measures[pack.packer.measure or ""]
        if isinstance(column, int):
            return column * (op.stop - op.start)
        return int(pack.packer.counting.totals(op.extent, op.data())[0].sum()) if column == LENGTH else None
    inputs = [op.upstream] if isinstance(op, Transform) else op.branches().values()
    tokens = [_tokens_in_a_pass(each, pack) for each in inputs]
    return None if None in tokens else sum(filter(None, tokens)) * (getattr(op, "times", None) or 1)
