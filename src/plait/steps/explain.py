"""A pipeline as an indented outline."""

from __future__ import annotations

from collections.abc import Iterator

from plait.core.step import Step
from plait.steps.mix import Mix


def explain(step: Step) -> str:
    traits = step.traits
    length = "endless" if traits.endless else "finite" if traits.size is None else f"{traits.size:,} rows"
    columns = "decided by a function" if traits.columns is None else ", ".join(traits.columns) or "none"
    summary = f"{'indexed' if traits.indexed else 'streaming'}, {length}; columns: {columns}"
    return "\n".join([*_lines(step), summary])


def _lines(step: Step) -> Iterator[str]:
    first, *rest = step.chain()
    yield first.explain()
    if isinstance(first, Mix):
        for name, source in first.sources.items():
            shares = [(at, f"{weights[name] / sum(weights.values()):.3%}") for at, weights in first.phases]
            told = (share.replace(".000%", "%") + (f" from step {at:,}" if at else "") for at, share in shares)
            yield f"  {name}: {', '.join(told)}"
            yield from (f"    {line}" for line in _lines(source))
    yield from (each.explain() for each in rest)
