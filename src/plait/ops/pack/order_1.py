"""A pipeline with the defaults of `pack` that 0.1 and 0.2 had, for going on with their states and caches."""

from __future__ import annotations

from dataclasses import replace

from plait.core import Op, Transform
from plait.ops.mix import Mix
from plait.ops.mix.weights import phases_of
from plait.ops.pack import Pack


def in_order_1(op: Op, with_targets: bool) -> Op:
    """`with_targets` keeps `labels` and `loss_mask`, which those releases left out."""
    if not any(isinstance(each, Pack) for _, chain in op.walk() for each in chain):
        return op
    if isinstance(op, Pack):
        return op.in_order_1(with_targets)
    if isinstance(op, Transform):
        return replace(op, upstream=in_order_1(op.upstream, with_targets))
    assert isinstance(op, Mix)
    sources, phases = {name: in_order_1(each, with_targets) for name, each in op.sources.items()}, op.phases
    if op.weighing.by_size == "rows":  # the method decides how many rows a source is taken to have
        phases = phases_of(None, sources, op.options.by, op.weighing.temperature, *op.limits)
    return replace(op, sources=sources, phases=phases)
