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

from plait.core import Bound, Context, Late, Traits, Transform
from plait.errors import ConfigError, SharedLanesWarning, counted
from plait.io.progress import progress
from plait.loader.loader import Loader
from plait.loader.stages import Stages
from plait.ops.pack import Pack
from plait.plan.form import Form
from plait.rows import Rows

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


def needs_no_reading(form: Form) -> bool:
    """Whether references tell all that `stats()` counts of each source. Only packed ones have their tokens."""
    return form.root.planned and all(any(isinstance(op, Pack) for op in form.lineage(path)) for path in form.sources)


def planning(loader: Loader) -> Loader:
    """If its counts need no reading, the loader then gives batches without data."""
    return running(loader, lambda form: Form(_Unfetched(form.root)) if needs_no_reading(form) else form)


@dataclass(frozen=True, eq=False)
class _Unfetched(Transform):
    @property
    def planned(self) -> bool:
        return True

    def derive(self) -> Traits:
        return self.upstream.traits

    def describe(self) -> str:
        return "unfetched"

    def bind(self, context: Context) -> Bound:
        bound = self.upstream.bind(replace(context, references=True, dry=True))
        return replace(bound, late=Late((lambda rows: Rows({}, rows.origins),)))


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
