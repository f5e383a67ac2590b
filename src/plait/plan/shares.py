"""Making a mix give the shares that it asks for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from plait.core import Op, RowWise, SourcePath, Transform, name_of
from plait.errors import ConfigError
from plait.ops.group_by_length import GroupByLength
from plait.ops.mix import Mix
from plait.ops.mix.budget import within_passes
from plait.ops.mix.weights import by_size
from plait.ops.pack import Pack
from plait.ops.read import Read
from plait.ops.repeat import Repeat
from plait.ops.shuffle_buffer import BufferedShuffle
from plait.plan.form import Form
from plait.sources.index import LENGTH


def with_sources_repeated(form: Form, order: int) -> Form:
    """An endless repeat of a weighted mix repeats each source, or a pass would hold every row whatever its weight."""

    def change(path: SourcePath, old: Op, op: Op) -> Op:
        if not isinstance(op, Repeat) or op.times is not None:
            return op
        if order > 1 and _loses_shares(op.upstream):
            return _repeated(op.upstream)
        return op.upstream if op.upstream.traits.endless else op

    return form.rebuilt(change)


def changes_with_repeat(op: Op) -> bool:
    """Endless rows do not, unless they are a mix with a source that ends."""
    return not op.traits.endless or (_loses_shares(op) and not isinstance(op, Repeat))


def _loses_shares(op: Op) -> bool:
    """Whether it is a mix in which some source runs out while the others go on."""
    mix = op.chain()[0]
    if not isinstance(mix, Mix) or mix.options.until == "first" or len(mix.phases) > 1:
        return False
    weights = {name: weight for name, weight in mix.phases[0][1].items() if weight}
    drawn = {name: mix.sources[name] for name in weights}
    if any(map(_loses_shares, drawn.values())):
        return True
    if mix.traits.endless:
        return not all(source.traits.endless for source in drawn.values())
    if len(drawn) == 1 or (mix.weighing.by_size and mix.weighing.temperature is None and mix.limits[0] is None):
        return False
    if mix.traits.size is None or mix.options.by == "tokens":
        return True
    scale = mix.traits.size / sum(weights.values())
    return any(abs((source.traits.size or 0) - weights[name] * scale) > 1 for name, source in drawn.items())


def _repeated(op: Op) -> Op:
    if not _loses_shares(op):
        return op if op.traits.endless or op.traits.size == 0 else Repeat(op, None)
    if isinstance(op, Mix):
        return replace(op, sources={name: _repeated(source) for name, source in op.sources.items()})
    assert isinstance(op, Transform)
    return _repeated(op.upstream) if isinstance(op, Repeat) else replace(op, upstream=_repeated(op.upstream))


def weighed_by_rows(mix: Mix, given: Mix) -> Mix | None:
    """A mix without weights goes by the rows that its sources really give. None if it must, and those are unknown."""
    if mix.weighing.by_size != "rows" or len(mix.sources) == 1:
        return mix
    sizes = {name: _rows_in_a_pass(source) for name, source in mix.sources.items()}
    known = {name: size for name, size in sizes.items() if size is not None}
    if len(known) < len(sizes):
        serves_all_once = not mix.traits.endless and mix.options.until == "all" and mix.weighing.temperature is None
        return mix if serves_all_once else None
    weights = by_size(known, mix.weighing.temperature)
    if mix.limits != (None, None):
        weights = within_passes(weights, given.sources, mix.options.by, *mix.limits)
    return mix if [(0, weights)] == mix.phases else replace(mix, phases=[(0, weights)])


def no_weights(path: SourcePath, given: Mix, sources: Mapping[str, Op]) -> ConfigError:
    unknown = next(name for name, source in sources.items() if _rows_in_a_pass(source) is None)
    return ConfigError(
        f"A mix without weights goes by each source's rows, but how many {name_of((*path, unknown))!r} gives after its "
        "filter or pack is not known, since it is not measured. Give the mix weights, or index() each source before "
        f"pack. To weigh by the stored rows, pass weights={given.phases[0][1]}."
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
    if isinstance(op, Repeat | RowWise | BufferedShuffle | GroupByLength):
        rows = _rows_in_a_pass(op.upstream)
        return rows and rows * (getattr(op, "times", None) or 1)
    return None


def _tokens_in_a_pass(op: Op, pack: Pack) -> int | None:
    if isinstance(op, Read):
        column = op.measures[pack.packer.measure or ""]
        if isinstance(column, int):
            return column * (op.stop - op.start)
        return int(pack.packer.counting.totals(op.extent, op.data())[0].sum()) if column == LENGTH else None
    inputs = [op.upstream] if isinstance(op, Transform) else op.branches().values()
    tokens = [_tokens_in_a_pass(each, pack) for each in inputs]
    return None if None in tokens else sum(filter(None, tokens)) * (getattr(op, "times", None) or 1)
