"""A plan: the pipeline as it runs, and every default that was decided on the way there.

Defaults are decided once, when a run begins. Its state records them, and a resume makes the same plan from that record.

1. An endless `repeat` of a weighted mix moves to its sources (`shares`).
2. `Needs` lists what each op that arranges a source's rows must know of them, and whether that is known already.
3. A small source with unmet needs is measured, into an index with a column for each (`measurements`).
4. An op whose need all of its sources meet gets a `measure`, and then runs over references.
5. Lanes that spend tokens are kept together, in the first of these ways that fits:
   - Concat packing of one source cuts tokens by position (`order.tokens`). Nothing else follows from a position.
   - Small data whose documents stay whole is one stream, which every rank plans.
   - A small mix that is packed deals one stream's documents (`ops.deal`). Every rank then loads every block.
   - Otherwise each source's pass is cut at equal tokens (`order.dealing`). Lanes still drift in a mix by rows.
6. A mix without weights gets those of the rows that its sources give.

A run of order 1 takes only steps 2 and 4, which change no order.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from plait.core import Op, RowWise, SourcePath
from plait.core.context import ORDER
from plait.ops.batches.measures import Measures
from plait.ops.batches.rules import Rules
from plait.ops.deal import Deal
from plait.ops.filter import Filter
from plait.ops.group_by_length import GroupByLength
from plait.ops.index import Filtered, Index
from plait.ops.map import Map
from plait.ops.mix import Mix
from plait.ops.overflow import Overflow
from plait.ops.pack import Pack
from plait.ops.pack.order_1 import in_order_1
from plait.ops.read import Read
from plait.ops.repeat import Repeat
from plait.plan.feasible import CommonValues
from plait.plan.form import Form
from plait.plan.measurements import Measured, Measurement, Measuring, is_to_be_measured, measure_again, measure_anew
from plait.plan.needs import Needs, looks_at, spends_tokens
from plait.plan.overflow import check_documents_fit
from plait.plan.shares import Repeating, no_weights, weighed_by_rows
from plait.sources.row_set import RowSet


class Decided(NamedTuple):
    """What is fixed before a plan is made. A new run has decided only its lanes."""

    lanes: int = 1
    lanes_given: bool = False
    order: int = ORDER
    one_stream: bool | None = None
    measurements: Mapping[SourcePath, Measurement | None] = {}  # for each source that the run has had
    repeats_sources: Mapping[SourcePath, bool] = {}  # for each mix that it has had
    parts: int = 0  # the lanes that a Budget or balance goes by, which need not be those that are read
    costs: Mapping[SourcePath, Measurement | None] = {}  # how the columns that the batches go by were measured
    measures_all: bool = False  # whatever their size, all sources are measured that could not be planned otherwise


@dataclass(frozen=True)
class Plan:
    """Two plans of one pipeline are equal if they have decided alike."""

    given: Form = field(compare=False)  # as the user wrote it. States describe this one.
    form: Form = field(compare=False)  # as it runs
    order: int
    one_stream: bool = False  # it has one lane, which every rank plans, however many were asked for
    measurements: Mapping[SourcePath, Measurement] = field(default_factory=dict)
    repeats_sources: Set[SourcePath] = frozenset()  # the mixes whose repeat() is applied to each of their sources
    unmeasured: tuple[SourcePath, ...] = ()  # in a draft: the sources that its run would measure
    is_draft: bool = False  # a run must make it again, and may measure or refuse
    # For batches by cost and content:
    rules: Rules | None = None
    parts: int = 0
    costs: Mapping[SourcePath, Measurement] = field(default_factory=dict)
    measures: Measures | None = field(default=None, compare=False)
    common: Sequence[CommonValues] = field(default=(), compare=False)  # which limit the weights, with `distinct`

    def describe(self, path: SourcePath) -> str:
        """A chain's ops, as a state has them. A repeat of endless rows is left out."""
        ops = (op for op in self.given.chains[path] if not (isinstance(op, Repeat) and op.upstream.traits.endless))
        return " ".join(op.describe() for op in ops)


def plan_of(pipeline: Op, decided: Decided = Decided(), measuring: Measuring | None = None) -> Plan:  # noqa: B008
    """Without `measuring` it reads no row, and gives a draft if that would have mattered."""
    given = form = Form(pipeline)
    if decided.order == 1:
        given, form = Form(in_order_1(pipeline, False)), Form(in_order_1(pipeline, True))
    form, lanes = (repeating := Repeating(form, decided.order, decided.repeats_sources)).form, decided.lanes
    arranged = (path for path in form.reads if any(looks_at(op) or isinstance(op, Filter) for op in form.lineage(path)))
    needs, measured = {path: Needs(form, path) for path in arranged}, dict[SourcePath, Measured]()
    is_new = [path for path in needs if decided.order > 1 and path not in decided.measurements]
    size = None if decided.measures_all else lanes
    wanted = tuple(path for path in is_new if is_to_be_measured(needs[path], size))
    for path in needs if measuring else ():
        assert measuring is not None
        if record := decided.measurements.get(path):
            measured[path] = measure_again(form, path, record, measuring)
        elif path in wanted and measuring.allowed and (found := measure_anew(form, path, needs[path], size, measuring)):
            measured[path] = found
    rewriting = _Rewriting(form, needs, measured)
    run, one_stream = rewriting.form(1), decided.one_stream
    if decided.order == 1:
        return Plan(given, run, decided.order)
    if measuring:
        check_documents_fit(run)
    if one_stream is None:
        one_stream = lanes > 1 and _suits_one_stream(run, decided.lanes_given)
    if lanes > 1 and not one_stream and any(each.spender for each in needs.values()):
        run = rewriting.form(lanes, _small_packed_mixes(run))
    unweighed: list[SourcePath] = []

    def weighed(path: SourcePath, old: Op, op: Op) -> Op:
        if not isinstance(op, Mix):
            return op
        if (mix := weighed_by_rows(op, given.mixes[path])) is None:
            if measuring:
                raise no_weights(path, given.mixes[path], op.sources)
            unweighed.append(path)
        return mix or op

    run, records = run.rebuilt(weighed), {path: each.record for path, each in measured.items()}
    if measuring is None and (wanted or unweighed or any(op.packer.overflow == "raise" for op in run.every(Pack))):
        return Plan(given, run, decided.order, repeats_sources=repeating.mixes, unmeasured=wanted, is_draft=True)
    return Plan(given, run, decided.order, one_stream, records, repeating.mixes)


def _suits_one_stream(form: Form, lanes_given: bool) -> bool:
    """Lanes of small data drift apart, or fit few documents each. One stream of references does neither.

    It is for whole documents only, since every rank that serves a piece of a document tokenizes all of it. Lanes that
    cut documents are dealt tokens.
    """
    if not (form.root.planned and form.is_small()):
        return False
    for path in form.reads:
        lineage = form.lineage(path)
        pack = next((op for op in lineage if isinstance(op, Pack)), None)
        after_mix = lineage[len(form.chains[path]) :]
        if pack is None and any(spends_tokens(op) or isinstance(op, Filter) for op in after_mix):
            return True
        if pack and pack.method == "best_fit" and not lanes_given and not _splits_most(form.reads[path], pack):
            return True
    return False


def _small_packed_mixes(form: Form) -> list[SourcePath]:
    packed = (path for path in form.mixes if any(isinstance(op, Pack) and op.planned for op in form.chains[path]))
    return [path for path in packed if form.is_small(path)]


def _splits_most(read: Read, pack: Pack) -> bool:
    return pack.packer.overflow == "split" and (read.tokens() or 0) > pack.packer.length * (read.stop - read.start)


class _Rewriting:
    """Gives each source its index, and each op that arranges rows its measure, if all its sources have that."""

    def __init__(self, form: Form, needs: Mapping[SourcePath, Needs], measured: Mapping[SourcePath, Measured]) -> None:
        self._form, self._measured = form, measured
        self._needs = {path: measured[path].needs if path in measured else each for path, each in needs.items()}
        self._keys: dict[Op, str] = {}
        self._met: dict[SourcePath, dict[str, str | int]] = {path: {} for path in form.sources}  # by key
        for path, each in self._needs.items():
            columns = {need.op: name for name, need in each.columns().items() if need.kind != "bulk"}
            for need in each.needs:
                key = self._keys.setdefault(need.op, f"\0measure {len(self._keys)}")
                if (column := columns.get(need.op, need.known) if path in measured else need.known) is not None:
                    self._met[path][key] = column

    def form(self, lanes: int, dealt_mixes: Sequence[SourcePath] = ()) -> Form:
        """The documents of the `dealt_mixes` are dealt to the lanes after they are mixed, and not by their sources."""

        def change(path: SourcePath, old: Op, op: Op) -> Op:
            if isinstance(op, Read):
                is_dealt_later = any(path[: len(mix)] == mix for mix in dealt_mixes)
                return self._read(path, op, 1 if is_dealt_later else lanes) if path in self._needs else op
            op = self._op(path, old, op)
            if isinstance(op, Pack) and op.packer.measure and path in dealt_mixes:
                return replace(op, upstream=Deal(op.upstream, op.packer.measure, op.packer.counting))
            return op

        return self._form.rebuilt(change)

    def _op(self, path: SourcePath, old: Op, op: Op) -> Op:
        if measured := self._measured.get(path):
            if isinstance(op, Filter) and old in measured.needs.filters:
                # A function can come to reject a few more rows without its digest or a sample showing it.
                by_function = callable(op.test) or any(isinstance(each, Map) for each in op.chain())
                return Filtered(op.upstream, op, by_function)
            if isinstance(op, Index):  # the new index takes its place
                return op.upstream
            if isinstance(op, Pack) and measured.record.indexed_pack:
                return replace(op, upstream=Index(op.upstream, measured.index, None, op.packer.tokens))
        if (key := self._measure_of(path, old, op)) is None:
            return _grouped_early(op) if isinstance(op, GroupByLength) else op
        if isinstance(op, Pack):
            return replace(op, packer=replace(op.packer, measure=key))
        assert isinstance(op, Mix | Filter | GroupByLength)
        return replace(op, measure=key)

    def _measure_of(self, path: SourcePath, old: Op, op: Op) -> str | None:
        """None unless the op needs a measure, and its inputs can give references that have it."""
        if old not in self._keys or (isinstance(op, Pack) and op.by_index):
            return None
        key, inputs = self._keys[old], op.branches().values() or op.chain()[-2:-1]
        sources = (met for source, met in self._met.items() if source[: len(path)] == path)
        return key if all(each.planned for each in inputs) and all(key in met for met in sources) else None

    def _read(self, path: SourcePath, read: Read, lanes: int) -> Op:
        needs, measured = self._needs[path], self._measured.get(path)
        spender = needs.spender
        is_cut = measured.record.indexed_pack if measured else isinstance(spender, Pack) and spender.by_index
        if measured:
            passed_over, index = RowSet.parse(measured.record.passed_over), measured.index
            excluded = read.excluded - passed_over
            read = replace(read, index=index, start=0, stop=index.rows, excluded=excluded)
            read = replace(read, is_measured=True, passed_over=passed_over)
        if is_cut:
            return read
        if self._met[path]:
            read = replace(read, measures=self._met[path])
        if spender and lanes > 1 and read.stop - read.start >= 2 * lanes and read.extent.tokens is not None:
            is_met = self._keys.get(spender) in self._met[path]
            read = replace(read, dealt=spender.packer.counting if isinstance(spender, Pack) and is_met else Overflow())
        return Index(read, measured.index, None, None) if measured else read


def _grouped_early(group: GroupByLength) -> Op:
    """Moves it before the ops that leave its column alone. A rank then runs those on its own rows only."""
    before = group.upstream
    if not isinstance(before, RowWise) or isinstance(before, Index) or before.source_of(group.name) != group.name:
        return group
    return replace(before, upstream=_grouped_early(replace(group, upstream=before.upstream)))
