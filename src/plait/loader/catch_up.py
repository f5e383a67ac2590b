"""The cursors of this rank's lanes, from a state that may hold only those of another rank."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from plait.core import Cursors
from plait.core.grouped import AHEAD
from plait.errors import PlaitError, StateError, warn
from plait.io.progress import progress
from plait.loader.epoch import Epoch
from plait.loader.state import State
from plait.loader.walk import Walked, laid_out, walk
from plait.ops.mix.retired import UNKNOWN


def cursors_from(state: State, epoch: Epoch) -> Cursors:
    """`epoch` is bound where the state stands."""
    if not state.history.fields:
        return laid_out(epoch, state.tick, epoch.lanes, [[]] * len(epoch.lanes))
    # A lane that was worked out without a retired source has no place in it. That matters once it is back.
    present = [at for at, (path, _) in enumerate(state.history.cursor_fields()) if path in epoch.form.chains]
    held = {lane: cursor for lane, cursor in state.lanes.items() if all(cursor[at] != UNKNOWN for at in present)}
    missing = [lane for lane in epoch.lanes if lane not in held]
    # One lane that the state holds is worked out too, to see that this arrives where the run did.
    known = [lane for lane in epoch.lanes if lane in held] or list(held)[:1]
    found = dict(zip(known, laid_out(epoch, state.tick, known, [held[lane] for lane in known]), strict=True))
    if missing:
        worked_out = _worked_out(replace(epoch, since=epoch.start, followed=[*missing, *known[:1]]), state, missing)
        if known and not _agree(epoch, worked_out[-1], found[known[0]]):
            raise StateError(
                f"This state lacks lane {missing[0]}, and following lane {known[0]} from the epoch's start did not "
                "lead to the place that the state has for it. A function in the pipeline has changed, or gives other "
                "results each time. Restore it, or pass the list of all ranks' states."
            )
        found.update(zip(missing, worked_out, strict=False))
    return np.array([found[lane] for lane in epoch.lanes])


def _worked_out(first: Epoch, state: State, missing: list[int]) -> Cursors:
    ticks = state.tick - first.start
    if ticks and not first.last_stage.pipeline.planned:
        warn(
            f"This state lacks {len(missing)} of this rank's lanes, and the pipeline is not measured, so the rank "
            f"reads {ticks:,} batches to find their places. Saving plait.torch.gather_state(loader), or the list of "
            "all ranks' states, would spare it that.",
            stacklevel=5,
        )
    try:
        with progress("Catching up with the state", ticks) as advance:
            return walk(Walked(first, first.start, first.first_cursors()), state.tick, True, advance).cursors
    except PlaitError as error:
        raise StateError(
            f"This state lacks lane {missing[0]}, and its place cannot be worked out. {error} Or pass the list of all "
            "ranks' states."
        ) from error


def _agree(epoch: Epoch, ours: Cursors, theirs: Cursors) -> bool:
    """Fields that only serve `stats()` are not compared, and those of retired sources cannot be."""
    places = [at for at, field in enumerate(epoch.fields) if field.name != AHEAD and field.path in epoch.form.chains]
    return bool(ours[places].tolist() == theirs[places].tolist())
