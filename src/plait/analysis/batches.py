"""Reading global batches in one process, whatever RANK and WORLD_SIZE say."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from plait.core import Bound, Context, Late, Traits, Transform
from plait.errors import ConfigError, SharedLanesWarning, counted
from plait.io.progress import progress
from plait.loader.batches import Formatter
from plait.loader.loader import Loader
from plait.loader.stages import Stages
from plait.ops.batches.measures import COST, WEIGHT
from plait.ops.pack import Pack
from plait.ops.replace import Fallible
from plait.order.grouping import offsets_of
from plait.plan.form import Form
from plait.plan.plan import Plan
from plait.rows import ArrowColumn, Rows

# Loader options that give the whole global batch as it is before `collate`, and do not stop at max_steps.
WHOLE: dict[str, Any] = {"rank": 0, "world_size": 1, "format": "numpy", "collate": None, "steps": None}
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+>")  # in the repr of an image, or of most other objects


def batches(loader: Loader, count: int) -> Iterator[Any]:
    """The next batches, going on from epoch to epoch."""
    stop, empty_epochs = loader.step + count, 0
    while loader.step < stop:
        before = loader._position.tick  # a skip may pass over whole epochs
        yield from islice(loader, stop - loader.step)
        empty_epochs = empty_epochs + 1 if loader._position.tick == before else 0
        if empty_epochs > 1:
            raise ConfigError("The recipe gives no batches: it has no rows, or too few to fill one.")


def running(loader: Loader, change: Callable[[Form], Form]) -> Loader:
    """Makes a loader run a changed form of its plan. That must give the same rows in the same order."""
    here = loader._begun()
    plan = here.epoch.stages.plan
    loader._move(here._replace(epoch=replace(here.epoch, stages=Stages(replace(plan, form=change(plan.form))))))
    return loader


def needs_no_reading(plan: Plan) -> bool:
    """Whether references tell the rows of each source. Those of packed rows tell their tokens too."""
    form = plan.form
    is_packed = all(any(isinstance(op, Pack) for op in form.lineage(path)) for path in form.sources)
    return form.root.planned and (is_packed or plan.rules is not None)


def token_measure(plan: Plan) -> str | None:
    """The measure that has the rows' tokens, if the batches go by those. A stand-in has tokens of its own."""
    rules, ops = plan.rules, (op for chain in plan.form.chains.values() for op in chain)
    if any(isinstance(op, Fallible) and op.replaces for op in ops):
        return None
    if rules and rules.budget and rules.budget.by == "input_ids":
        return COST
    return WEIGHT if rules and rules.balance == "input_ids" else None


def planning(loader: Loader) -> Loader:
    """If its counts need no reading, the loader then gives batches without data."""
    if not needs_no_reading(plan := loader._begun().epoch.stages.plan):
        return loader
    loader._formatter = Formatter("arrow", plan.form.root.traits, False, False)  # which leaves blank tokens alone
    return running(loader, lambda form: Form(_Unfetched(form.root, plan)))


@dataclass(frozen=True, eq=False)
class _Unfetched(Transform):
    plan: Plan

    @property
    def planned(self) -> bool:
        return True

    def derive(self) -> Traits:
        return self.upstream.traits

    def describe(self) -> str:
        return "unfetched"

    def bind(self, context: Context) -> Bound:
        measure, measures = token_measure(self.plan), self.plan.measures

        def blank(rows: Rows) -> Rows:
            """Where their tokens are measured, they get as many nulls, which take no memory."""
            if not (measure and measures):
                return Rows({}, rows.origins)
            offsets = offsets_of(measures.of(rows.origins, context)[measure].astype(np.int64))
            nulls = pa.Array.from_buffers(pa.null(), int(offsets[-1]), [None])
            return Rows({"input_ids": ArrowColumn(pa.LargeListArray.from_arrays(offsets, nulls))}, rows.origins)

        bound = self.upstream.bind(replace(context, references=True, dry=True))
        return replace(bound, late=Late((blank,)))


def simulate(make: Callable[..., Loader], world_size: int, *, steps: int, state: str = "") -> tuple[list[int], str]:
    """Reads with all the ranks of a job. Returns a hash of each global batch, and the ranks' last states as JSON."""
    options = {**WHOLE, "world_size": world_size, "uneven": True, "prefetch": 0}
    with ExitStack() as stack:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SharedLanesWarning)  # the user did not choose this world size
            ranks = [stack.enter_context(make(**{**options, "rank": rank})) for rank in range(world_size)]
        if state:
            for rank in ranks:
                rank.load_state_dict(json.loads(state))
        advance = stack.enter_context(progress(f"Running {counted(world_size, 'rank')}", steps))
        hashes = []
        for parts in zip(*(batches(rank, steps) for rank in ranks), strict=True):
            batch = {name: [_comparable(value) for part in parts for value in part[name]] for name in parts[0]}
            hashes.append(hash(_ADDRESS.sub("", repr(batch))))  # as text, NaN equals NaN
            advance(1)
        return hashes, json.dumps([rank.state_dict() for rank in ranks], separators=(",", ":"))


def _comparable(value: Any) -> Any:
    """A short stand-in that hides the types of numbers and their lists, since those depend on the rows beside them."""
    if isinstance(value, bytes):
        return hash(value)
    if isinstance(value, dict):
        return {key: _comparable(each) for key, each in value.items()}
    if isinstance(value, list) and value and isinstance(value[0], str | bytes | dict):
        return list(map(_comparable, value))
    if isinstance(value, int | float | list) or hasattr(value, "__array__"):
        with suppress(ValueError, TypeError):  # ragged lists, and tensors of a type that NumPy lacks
            if (array := np.asarray(value)).dtype.kind in "biuf":
                return array.shape, hash(array.astype(np.float64).tobytes())
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(map(_comparable, value)) if isinstance(value, list) else value
