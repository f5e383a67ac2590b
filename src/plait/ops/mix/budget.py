"""Sources' sizes in tokens, and weights that keep each source within its passes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple

from plait.core import Op, RowWise
from plait.errors import is_number, suggest, wrong
from plait.ops.group_by_length import GroupByLength
from plait.ops.index import Index
from plait.ops.join import Join
from plait.ops.mix import Mix
from plait.ops.pack import Pack
from plait.ops.read import Read
from plait.ops.rename_columns import Rename
from plait.ops.repeat import Repeat
from plait.ops.select_columns import Select
from plait.ops.shuffle_buffer import BufferedShuffle

Shares = dict[str, Fraction]


class TokenSize(NamedTuple):
    tokens: int  # in all, or in one pass if it is endless
    per_row: Fraction
    one_pass: Fraction  # what it gives until a source in it has been gone over once, without excluded rows
    passes: float  # after which it ends


def token_sizes(sources: Mapping[str, Op], needed_by: str) -> dict[str, TokenSize]:
    sizes = {}
    for name, source in sources.items():
        if (size := _size_of(source)) is None:
            raise wrong(
                name,
                f"{needed_by} needs each source's size in tokens, and that of {name!r} is not known. Call index() "
                "after its last split, filter, map and tokenize. Token files and a cache() need that only after such a "
                "step.",
            )
        sizes[name] = size
    return sizes


def within_passes(
    weights: Mapping[str, float], sources: Mapping[str, Op], by: str, budget: Any, max_passes: Any
) -> dict[str, float]:
    """Lowers the weights of the sources that would be gone over too often. The others keep their proportions."""
    if budget is None or max_passes is None:
        raise wrong("budget" if max_passes is None else "max_passes", "Give budget and max_passes together.")
    if not is_number(budget) or budget <= 0:
        raise wrong("budget", f"budget must be the run's number of tokens, not {budget!r}.")
    limits = _limits(max_passes, sources)
    sizes = token_sizes({name: source for name, source in sources.items() if weights[name]}, "max_passes")
    # No source can give more than the budget, which also keeps the arithmetic finite.
    passes = {name: min(limits[name], size.passes, math.ceil(budget) * 2**32) for name, size in sizes.items()}
    most = {name: Fraction(passes[name]) * size.one_pass / Fraction(budget) for name, size in sizes.items()}
    if sum(most.values()) < 1:
        raise wrong(
            "budget",
            f"The sources cannot give a budget of {math.ceil(budget):,} tokens within max_passes. The most that they "
            f"can give is {int(sum(most.values()) * Fraction(budget)):,}. Lower the budget, raise max_passes, or "
            "repeat() the sources that end.",
        )
    asked, capped = _token_shares(weights, sizes, by), Shares()
    while True:
        free = {name: share for name, share in asked.items() if name not in capped}
        scale = (1 - sum(capped.values())) / sum(free.values())
        if not (over := [name for name, share in free.items() if share * scale > most[name]]):
            break
        capped |= {name: most[name] for name in over}
    if not capped:
        return dict(weights)
    shares = {name: share * scale for name, share in free.items()} | capped
    shares = {name: share / (sizes[name].per_row if by == "rows" else 1) for name, share in shares.items()}
    return {name: float(shares.get(name, 0) / sum(shares.values())) for name in weights}


def _limits(max_passes: Any, sources: Mapping[str, Op]) -> Mapping[str, float]:
    limits = max_passes if isinstance(max_passes, Mapping) else dict.fromkeys(sources, max_passes)
    for name, limit in limits.items():
        if name not in sources:
            raise wrong("max_passes", f"max_passes names {name!r}, which is no source. {suggest(name, sources)}")
        if limit != math.inf and not (is_number(limit) and limit > 0):
            raise wrong("max_passes", f"max_passes must be a number above 0, or one for each source, not {limit!r}.")
    if missing := [name for name in sources if name not in limits]:
        raise wrong("max_passes", f"max_passes needs a number for every source, but has none for {missing}.")
    return {name: float(limit) for name, limit in limits.items()}


def _token_shares(weights: Mapping[str, float], sizes: Mapping[str, TokenSize], by: str) -> Shares:
    tokens = {name: Fraction(weights[name]) * (size.per_row if by == "rows" else 1) for name, size in sizes.items()}
    return {name: each / sum(tokens.values()) for name, each in tokens.items() if each}


def _size_of(op: Op) -> TokenSize | None:
    first, *rest = op.chain()
    size = _size_of_mix(first) if isinstance(first, Mix) else None
    if isinstance(first, Read) and (tokens := first.tokens()) is not None:
        kept = first.tokens(served=True) or 0
        size = TokenSize(tokens, Fraction(tokens, max(1, first.stop - first.start)), Fraction(kept), 1)
    # An index has counted what the ops before it do.
    for each in rest[max((at + 1 for at, each in enumerate(rest) if isinstance(each, Index)), default=0) :]:
        size = size and _after(each, size)
    return size


def _after(op: Op, size: TokenSize) -> TokenSize | None:
    if isinstance(op, Repeat):
        return size._replace(tokens=size.tokens * (op.times or 1), passes=size.passes * (op.times or math.inf))
    if isinstance(op, Pack) and op.packer.counting.rule == "split":
        return size._replace(per_row=Fraction(op.packer.length))
    if isinstance(op, Pack) and (totals := op.totals):
        times = math.prod(each.times or 1 for each in op.chain() if isinstance(each, Repeat))
        tokens = (totals.tokens + totals.excluded) * times
        return TokenSize(tokens, Fraction(op.packer.length), Fraction(totals.tokens), size.passes)
    keeps_tokens = isinstance(op, Select | Rename | Join | BufferedShuffle | GroupByLength)
    return size if keeps_tokens or (isinstance(op, RowWise) and op.traits.packed) else None


def _size_of_mix(mix: Mix) -> TokenSize | None:
    weights = mix.phases[0][1]
    found = {name: _size_of(source) for name, source in mix.sources.items() if weights[name]}
    sizes = {name: size for name, size in found.items() if size and size.tokens}
    if None in found.values() or not sizes or len(mix.phases) > 1 or mix.options.until == "first":
        return None
    shares, tokens = _token_shares(weights, sizes, mix.options.by), sum(size.tokens for size in sizes.values())
    per_row = Fraction(1) / sum(share / sizes[name].per_row for name, share in shares.items())
    if not mix.traits.endless:  # it goes over all of each source, whatever the weights
        return TokenSize(tokens, per_row, sum((s.one_pass * int(s.passes) for s in sizes.values()), Fraction()), 1)
    return TokenSize(tokens, per_row, min(sizes[name].one_pass / share for name, share in shares.items()), math.inf)
