"""A plan whose batches go by cost or content."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from plait.core import Op, SourcePath, name_of
from plait.errors import ConfigError, suggest, wrong
from plait.ops.batches import Batches
from plait.ops.batches.measures import Measures
from plait.ops.batches.rules import Rules
from plait.ops.decode import DecodeImages
from plait.ops.group_by_length import GroupByLength
from plait.ops.mix import Mix
from plait.ops.pack import Pack
from plait.ops.replace import Fallible
from plait.ops.shuffle_buffer import BufferedShuffle
from plait.plan.feasible import CommonValues, check_feasible
from plait.plan.form import Form
from plait.plan.measurements import Measuring
from plait.plan.plan import Decided, Plan, plan_of

_INSTEAD: dict[type[Op], str] = {
    Pack: "Packed rows all cost the same, and hold many documents. Leave out one or the other.",
    GroupByLength: "A Budget brings rows of like cost together by itself. Leave out one or the other.",
    BufferedShuffle: "Use shuffle().",
}


def check_rules(form: Form, rules: Rules) -> None:
    """Refuses what does not go together."""
    named = {
        "A Budget": rules.budget,
        "distinct": rules.distinct,
        "A batch size for each source": isinstance(rules.size, Mapping),
        "A list of picture sizes": rules.by_shape,
        "balance": rules.balance,
    }
    if (asked := next((name for name, is_asked in named.items() if is_asked), None)) is None:
        return
    option = asked if asked in ("distinct", "balance") else "global_batch_size"  # for its line in a recipe
    if rules.budget and rules.distinct:
        raise wrong("distinct", "distinct needs a number of rows in each batch, and not a Budget.")
    if form.has_iterable:
        raise wrong(option, f"{asked} needs the rows measured, and those of an iterable cannot be. cache() them first.")
    for kind, instead in _INSTEAD.items():
        if (rules.chooses_rows or kind is Pack) and (ops := form.every(kind)):
            raise wrong(option, f"{asked} cannot follow {ops[0].explain()}. {instead}")
    replacing = [op for chain in form.chains.values() for op in chain if isinstance(op, Fallible) and op.replaces]
    if (replacing and (rules.budget or rules.distinct)) or (rules.by_shape and not all(map(_has_sizes, replacing))):
        raise wrong(
            option,
            f'{asked} cannot follow on_error="replace", since a stand-in may not suit its batch. List the '
            "bad rows with `plait verify`, and exclude them.",
        )
    if any(sum(map(_has_sizes, form.lineage(path))) > 1 for path in form.sources):
        raise wrong("size", "Only one column of a row can have a list of picture sizes.")
    if isinstance(rules.size, Mapping):
        if () not in form.mixes or (mix := form.mixes[()]).options.per != "batch":
            raise wrong("global_batch_size", 'A batch size for each source needs a mix with per="batch".')
        if name := min(rules.size.keys() - mix.sources.keys(), default=None):
            raise wrong(name, f"There is a batch size for {name!r}, but no such source. {suggest(name, mix.sources)}")
        if missing := [name for name in mix.sources if name not in rules.size]:
            raise wrong("global_batch_size", f"Every source needs a batch size, but there is none for {missing}.")


def _has_sizes(op: Op) -> bool:
    return isinstance(op, DecodeImages) and len(op.sizes) > 1


def plan_with(rules: Rules, pipeline: Op, decided: Decided, measuring: Measuring | None) -> Plan:
    """Like `plan_of`. To `balance` alone, it changes nothing in how the rows are drawn."""
    plan = plan_of(pipeline, decided._replace(measures_all=rules.chooses_rows), measuring)
    if not (rules.chooses_rows or rules.balance):
        return plan
    sources, records = {}, {}
    if measuring:
        from plait.plan.costs import measured

        for path in plan.given.reads:
            sources[path], records[path] = measured(plan.given, path, rules, decided.costs.get(path), measuring)
    measures, form, common = Measures(sources), plan.form, list[CommonValues]()
    if measuring and rules.chooses_rows:
        _check_planned(form)
        common = check_feasible(form, measures, rules, decided.parts)
    if rules.chooses_rows:
        # A mix by batch comes first, since until then it refuses the streaming sources that the others become.
        form = form.rebuilt(lambda path, _, op: op if path else _for_batches(path, op, rules))
        rows = form.rebuilt(lambda path, _, op: _for_batches(path, op, rules) if path else op).root
        form = Form(Batches(rows, rules, decided.parts, measures))
    plan = replace(plan, form=form, is_draft=plan.is_draft or measuring is None)
    return replace(plan, rules=rules, parts=decided.parts, costs=records, measures=measures, common=common)


def _for_batches(path: SourcePath, op: Op, rules: Rules) -> Op:
    if not isinstance(op, Mix):
        return op
    phases, sizes = op.phases, rules.size
    if not path and isinstance(sizes, Mapping) and op.weighing.by_size:  # its weights are shares of batches
        phases = [(at, {name: weight / sizes[name] for name, weight in each.items()}) for at, each in phases]
    return replace(op, batched=True, phases=phases)


def _check_planned(form: Form) -> None:
    for path in form.reads:
        if op := next((op for op in form.lineage(path) if not op.planned), None):
            raise ConfigError(
                f"These batches are planned before the rows are read, but {op.explain()} of {name_of(path)!r} could "
                "not be measured. Leave out measure=False, and put it before any function that draws random numbers."
            )
