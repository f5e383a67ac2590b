"""A plan, for people."""

from __future__ import annotations

from collections.abc import Iterator

from plait.core import SourcePath, name_of
from plait.core.iterate import is_indexed, size_of
from plait.ops.pack import Pack
from plait.plan.form import Form
from plait.plan.plan import Plan
from plait.redact import visible


def explain(plan: Plan) -> str:
    root = plan.form.root
    size = size_of(root) if root.traits.gaps else root.traits.size
    length = "endless" if root.traits.endless else "finite" if size is None else f"{size:,} rows"
    columns = "decided by a function" if root.traits.columns is None else ", ".join(root.traits.columns) or "none"
    lines = list(_outline(plan, ()))
    if plan.unmeasured:
        names = ", ".join(map(name_of, sorted(plan.unmeasured)))
        lines.append(f"a Loader first measures {names}, and then plans without reading. Until then it is")
    lines.append(f"{'indexed' if is_indexed(root) else 'streaming'}, {length}; columns: {columns}")
    return "\n".join(map(visible, lines))


def weighed_unit(form: Form, path: SourcePath) -> str:
    """What the weights of a mix are shares of."""
    if form.mixes[path].options.by == "tokens":
        return "tokens"
    return "documents" if any(isinstance(op, Pack) for op in form.lineage(path)) else "rows"


def _outline(plan: Plan, path: SourcePath) -> Iterator[str]:
    head, *rest = plan.given.chains[path]
    yield head.explain()
    if mix := plan.form.mixes.get(path):
        unit = weighed_unit(plan.form, path)
        by_rows = mix.weighing.by_size == "rows" and len(mix.sources) > 1
        is_open = by_rows and any(each[: len(path)] == path for each in plan.unmeasured)
        for name, source in mix.sources.items():
            shares = []
            for at, weights in mix.phases:
                share = f"{weights[name] / sum(weights.values()):.3%}".replace(".000%", "%")
                shares.append(f"{share} from {mix.unit[:-1]} {at:,}" if at else f"{share} of the {unit}")
            ends = "" if source.traits.endless or mix.weighing.by_size else ", for as long as it lasts"
            yield (
                f"  {name}: by its {unit}, once they are measured"
                if is_open
                else f"  {name}: {', '.join(shares)}{ends}"
            )
            yield from (f"    {line}" for line in _outline(plan, (*path, name)))
    yield from (op.explain() for op in rest)
