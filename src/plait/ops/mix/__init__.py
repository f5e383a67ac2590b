"""Mixing named sources by weight."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from plait.core import (
    Bound,
    Context,
    Indexed,
    Late,
    Op,
    Shuffling,
    SourcePath,
    Streaming,
    Traits,
    WeightPhases,
    from_step,
    name_of,
)
from plait.core.references import OWNER, PLACE, by_owner, references, values_of, without_measure
from plait.core.schedule import NO_TOKEN_COUNT
from plait.errors import StateError, wrong
from plait.ops.mix.columns import Conformer, joint_columns, with_same_columns
from plait.ops.mix.indexed import indexed_mix
from plait.ops.mix.meaning import joint_meaning
from plait.ops.mix.mixing import Mixing, MixOptions, runs_forever
from plait.ops.mix.retired import absent
from plait.ops.mix.streaming import streaming_mix
from plait.order.grouping import groups
from plait.rows import Rows


class Weighing(NamedTuple):
    """Where a mix's weights come from."""

    by_size: str | None = None  # "rows" or "tokens", if they are the sources' sizes
    temperature: float | None = None


@dataclass(frozen=True, eq=False)
class Mix(Op):
    sources: Mapping[str, Op]  # sorted by name
    phases: WeightPhases  # each from a count in `unit`
    options: MixOptions
    label: str | None
    unit: str = "steps"
    limits: tuple[Any, Any] = (None, None)  # `budget` and `max_passes`, which hold for later weights too
    weighing: Weighing = field(default_factory=Weighing)
    measure: str | None = None  # a plan sets it in a mix by tokens, if references have their lengths
    batched: bool = False  # a plan sets it where a later op makes the batches. It then streams, and draws row by row

    def __post_init__(self) -> None:
        options, traits = self.options, self.traits
        if options.by == "tokens" and (options.per, options.method) != ("row", "exact"):
            raise wrong(
                "by",
                'by="tokens" picks each row by the tokens so far, so it needs per="row" and method="exact". '
                "Or pack each source first: then shares of rows are shares of tokens.",
            )
        if self.unit == "tokens" and traits.lengths is None:
            raise wrong("weights", NO_TOKEN_COUNT)
        resized = next((source for source in self.sources.values() if source.traits.resized), None)
        for name, source in self.sources.items():
            if resized and source.traits.lengths != resized.traits.lengths:
                raise wrong(name, f"The rows of a batch need one length, so pack {name!r} with the same Schedule too.")
            if source.traits.by_batch:
                raise wrong(name, f"Mixing would break up the batches of {source.traits.by_batch} in {name!r}.")
            if source.traits.scheduled and not self.can_time(source):
                raise wrong(
                    name,
                    f"{name!r} has a Schedule, but the step at which it gives each row depends on the data. Put "
                    "the Schedule on the outer mix, or repeat every source and mix by rows.",
                )
            if options.by == "tokens" and "input_ids" not in (source.traits.columns or ["input_ids"]):
                raise wrong("by", f'by="tokens" weighs input_ids, which {name!r} lacks. Call tokenize first.')
            if traits.by_batch and not traits.indexed and not source.traits.endless:
                raise wrong(
                    "per",
                    f'per="batch" needs to know where {name!r} ends, and cannot in a streaming mix, after '
                    'exclude, or with method="random" and until="first". In a new run, index() or cache() the '
                    "streaming sources, or repeat every source. A run that has begun can pass over batches with "
                    "Loader.skip.",
                )

    @cached_property
    def planned(self) -> bool:
        has_lengths = self.options.by == "rows" or self.measure is not None
        return has_lengths and all(source.planned for source in self.sources.values())

    @property
    def needs_sizes(self) -> bool:
        """Whether its sources' numbers of rows decide which rows it gives, and not only their order."""
        gives_all_once = not self.traits.endless and self.options.until == "all" and self.weighing.temperature is None
        return self.weighing.by_size == "rows" and len(self.sources) > 1 and not gives_all_once

    def derive(self) -> Traits:
        options, each = self.options, [source.traits for source in self.sources.values()]
        weights = [tuple(phase.values()) for _, phase in self.phases]
        endless = runs_forever(weights, [traits.endless for traits in each], options)
        rows = [traits.source_rows for traits in each]
        # Where the first source ends by chance, the length would differ from seed to seed.
        by_chance = options.method == "random" and options.until == "first" and not endless
        indexed = all(traits.indexed for traits in each) and options.by == "rows" and not (by_chance or self.batched)
        # An endless mix keeps its shares: a source gives its next row in place of an excluded one.
        gaps = any(traits.gaps for traits in each)
        indexed = indexed and not (gaps and (endless or options.per == "batch"))
        sizes = [traits.size for traits, weight in zip(each, weights[0], strict=True) if weight]
        summed = options.until == "all" and len(weights) == 1 and None not in sizes
        return Traits(
            columns=joint_columns(self.sources, self.label, may_differ=options.per == "batch"),
            source_rows=None if None in rows else sum(filter(None, rows)),
            size=sum(filter(None, sizes)) if summed else None,
            endless=endless,
            indexed=indexed,
            shuffled=any(traits.shuffled for traits in each),
            packed=any(traits.packed for traits in each),
            lengths=each[0].lengths if all(traits.lengths == each[0].lengths for traits in each) else None,
            gaps=gaps,
            scheduled=len(weights) > 1 or any(traits.scheduled for traits in each),
            by_batch='mix(per="batch")' if options.per == "batch" and not self.batched else None,
            meaning=joint_meaning(self.sources, options.per != "batch"),
            releases_gil=any(traits.releases_gil for traits in each),
            remote=any(traits.remote for traits in each),
        )

    def describe(self) -> str:
        options = {**self.options._asdict(), "label": self.label}
        defaults = {**MixOptions()._asdict(), "label": None}
        return f"mix({', '.join(f'{name}={value}' for name, value in options.items() if value != defaults[name])})"

    def branches(self) -> Mapping[str, Op]:
        return self.sources

    def phases_by_row(self) -> WeightPhases:
        """The weights without a loader, where a step is one row."""
        length = self.traits.lengths.values[0][1] if self.unit == "tokens" and self.traits.lengths else 1
        return list({-(-count // length): weights for count, weights in self.phases}.items())

    def passes(self, path: SourcePath, times: float) -> dict[SourcePath, float]:
        used = {name: times for name in self.sources if any(weights[name] for _, weights in self.phases)}
        if self.options.until == "first" and self.options.by == "rows":  # the others stop where the first runs out
            weights, traits = self.phases[0][1], {name: self.sources[name].traits for name in used}
            rows = {name: each.size or each.source_rows for name, each in traits.items() if not each.endless}
            lasts = {name: count / weights[name] for name, count in rows.items() if count and weights[name]}
            used |= {name: times * min(lasts.values()) / each for name, each in lasts.items()}
        return {leaf: n for name in used for leaf, n in self.sources[name].passes((*path, name), used[name]).items()}

    def shuffled(self, how: Shuffling) -> Op:
        return replace(self, sources={name: source.shuffled(how) for name, source in self.sources.items()})

    def bind(self, context: Context) -> Bound:
        retired = {path[-1]: each for path, each in context.retired.items() if path[:-1] == context.path}
        names = sorted([*self.sources, *retired])
        phases = from_step(context.weights.get(context.path) or self.phases_by_row(), context.first_step)
        if len(phases) > 1 and context.clock is None:
            nested = " Or, since it is within another mix, put all the sources in one." if context.path else ""
            raise StateError(
                f"The weights or sources of the mix {name_of(context.path)!r} have changed, but where it stands at a "
                "step depends on the data. If a filter, split, pack or repeat follows it, apply that to each source: "
                f"pack first, then mix.{nested}"
            )
        by_tokens = self.options.by == "tokens"
        inner = context.looking_at(self.measure) if by_tokens else context
        if is_apart := self.options.per == "batch":  # its sources' rows need not fit into one table
            inner = replace(inner, references=True)
        options = self.options._replace(per="row") if self.batched else self.options
        mixing, conformer = Mixing(inner, names, phases, options, self.measure), self.conformer(context.own_columns)
        contexts, bound = [], []
        for index, name in enumerate(names):
            if (source := self.sources.get(name)) is None:
                contexts.append(mixing.source_context(index, timed=True))
                bound.append(absent(contexts[-1], retired[name], by_tokens or self.batched))
            else:
                contexts.append(mixing.source_context(index, self.can_time(source)))
                bound.append(_bound(source, contexts[-1], is_apart).then(conformer.of(name)))
        late = Late(
            (partial(_fetch_by_source, context, dict(zip(names, bound, strict=True))),) if inner.references else ()
        )
        mixing.set_sizes([each.size for each in bound])

        indexed = [each for each in bound if isinstance(each, Indexed)]
        # Gaps would put the steps out of time with the positions, and new weights could then not be placed.
        in_time = context.clock is None or not any(each.gaps for each in indexed)
        # With several lanes, the first source would run out at another offset in each.
        ends_alike = mixing.endless or mixing.by_batch or self.options.until == "all" or context.lanes == 1
        if self.traits.indexed and len(indexed) == len(bound) and in_time and ends_alike:
            if context.path and len(phases) > 1 and not mixing.endless:
                raise StateError(
                    f"The mix {name_of(context.path)!r} was finite when this epoch began, so it cannot become endless "
                    "now. Leave its weights as they were, and add the repeated source once more to the outer mix."
                )
            return replace(
                indexed_mix(mixing, indexed if inner.references else [each.fetched() for each in indexed]), late=late
            )
        if by_tokens:  # it looks at the lengths of the same rows again and again
            bound = [each.then(Rows.decoded) for each in bound]
        streams = [each.stream(own) for each, own in zip(bound, contexts, strict=True)]
        as_planned = not self.traits.gaps and len(phases) == 1 and _drawn(phases[0][1]) == _drawn(self.phases[0][1])
        mixed = replace(streaming_mix(mixing, streams), size=self.traits.size if as_planned else None, late=late)
        return mixed if self.measure is None else mixed.changed_now(partial(without_measure, self.measure))

    def conformer(self, own_columns: bool) -> Conformer:
        is_apart = self.options.per == "batch"
        return Conformer(self.sources, self.traits.columns, self.label, is_apart, is_apart and own_columns)

    def can_time(self, source: Op) -> bool:
        """Whether a source can be given a clock: it never ends, and its offset follows from the step alone."""
        all_endless = all(each.traits.endless for each in self.sources.values())
        return source.traits.endless and self.options.by == "rows" and (self.traits.indexed or all_endless)


def _drawn(weights: Mapping[str, float]) -> set[str]:
    return {name for name, weight in weights.items() if weight}


def _bound(source: Op, context: Context, is_apart: bool) -> Bound:
    """A source that can only give values gives references to those, or to nothing where just the cursors are wanted."""
    if source.planned or not (context.dry or is_apart):
        return source.bind(context)
    if context.dry:
        bound = source.bind(context)
        return bound.changed_now(lambda rows: references(rows.origins)) if isinstance(bound, Streaming) else bound
    values = context.looking_at(None)
    held = source.bind(values).stream(values).changed_now(lambda rows: references(rows.origins, rows))
    return held.then(_held_values)


def _held_values(planned: Rows) -> Rows:
    owners, places = values_of(planned, OWNER), values_of(planned, PLACE)
    asked = by_owner(planned)
    return Rows.interleave([owners[at[0]].take(places[at]) for at in asked], asked)


def _fetch_by_source(context: Context, sources: Mapping[str, Bound], planned: Rows) -> Rows:
    names, depth = list(sources), len(context.path)
    branch_of = np.zeros(len(context.sources), np.int64)
    for number, (path, _) in enumerate(context.sources):
        if path[:depth] == context.path:
            branch_of[number] = names.index(path[depth])
    asked = groups(branch_of[planned.origins.firsts().source])
    parts = [sources[names[branch]].late(planned.take(places)) for branch, places in asked]
    return Rows.interleave(with_same_columns(parts), [places for _, places in asked])
