"""Warnings about a mix that will not serve the shares that it seems to ask for. They change no batch."""

from __future__ import annotations

import warnings

from plait.core import Op, Transform
from plait.ops.filter import Filter
from plait.ops.mix import Mix
from plait.ops.pack import Pack

_NEAR_THE_END = 0.9  # a source that lasts for this much of a finite mix is not worth a warning


def advised(mix: Mix, weights: object, temperature: object) -> Mix:
    """Takes `weights` and `temperature` as the user gave them."""
    once_over = not mix.traits.endless and mix.options.until == "all"
    if len(mix.sources) == 1 or (once_over and isinstance(weights, str | None) and temperature is None):
        return mix
    if weights is None and (recounted := [name for name, source in mix.sources.items() if _changes_count(source)]):
        warnings.warn(
            f"This mix has no weights, so it weighs each source by its documents, and not by the rows that pack or "
            f"filter make of them in {_listed(recounted)}. A source of short documents, or of few that are kept, gets "
            'too large a share. Give weights, or index() each source and pass weights="tokens".',
            stacklevel=3,
        )
    if mix.options.until == "all" and (ending := _ending_early(mix)):
        warnings.warn(
            f"The weights of this mix hold only until a source runs out, as {_listed(ending)} can. It then drops out, "
            'and the others take its share. To keep the shares, repeat() it without a count, or pass until="first" to '
            "end the mix there.",
            stacklevel=3,
        )
    return mix


def _changes_count(op: Op) -> bool:
    """Whether a step gives another number of rows than its default weight counts."""
    if op.traits.indexed or op.traits.size is not None:
        return False
    if isinstance(op, Pack | Filter) or op.traits.one_to_many:
        return True
    return any(map(_changes_count, [op.upstream] if isinstance(op, Transform) else op.branches().values()))


def _ending_early(mix: Mix) -> list[str]:
    """The sources that may run out while others go on. One that a schedule stops for good is taken to be planned."""
    weights = {name: weight for name, weight in mix.phases[-1][1].items() if weight}
    finite = {name: mix.sources[name].traits.size for name in weights if not mix.sources[name].traits.endless}
    if len(weights) == 1:
        return []
    if mix.traits.size is None or mix.options.by == "tokens":
        return list(finite)
    rows_per_weight = _NEAR_THE_END * mix.traits.size / sum(weights.values())
    return [name for name, size in finite.items() if (size or 0) + 1 < weights[name] * rows_per_weight]


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")
