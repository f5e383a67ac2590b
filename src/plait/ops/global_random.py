"""Users' functions that draw from the global generators of `random`, NumPy or torch.

A worker process has its generators to itself, so they are seeded for each row. In the user's own process the training
loop draws from them at the same time, so plait leaves them alone, and can only notice.
"""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from plait.errors import warn

_CALLS = 3  # another thread may draw during one call, so a function is blamed only for all of its first few


class Again:
    """In place of a result that does not follow from its rows' seeds. The rows are to be sent again, one by one."""


def call_seeded(function: Callable[[], Any], keys: list[int]) -> Any:
    """Calls a function in a worker process, for the rows that have these keys."""
    torch = sys.modules.get("torch")
    if len(keys) == 1:
        random.seed(keys[0])
        np.random.seed(keys[0] >> 32)  # torch takes the other half, since equal seeds would give both the same bits
        if torch:
            torch.default_generator.manual_seed(keys[0] & 0xFFFFFFFF)
    before = _states() if len(keys) > 1 else None

    def was_unseeded() -> bool:
        return (not torch and "torch" in sys.modules) or (before is not None and before != _states())

    try:
        result = function()
    except Exception:
        if was_unseeded():
            return Again()
        raise
    return Again() if was_unseeded() else result


class RandomWatch:
    """Calls go through `call` for as long as it is `watching`."""

    def __init__(self, op: str) -> None:
        self._op, self._calls = op, 0
        self.watching = {"random", "numpy.random", "torch"}

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        before = _states()
        result = function(*arguments)
        after = _states()
        self.watching = self.watching & {name for name, state in before.items() if state != after[name]}
        self._calls += 1
        if self._calls >= _CALLS:
            names, self.watching = self.watching, set()
            if names:
                warn(
                    f"{self._op} draws from the global generator of {' and '.join(sorted(names))}. The training loop "
                    "shares that, so the results differ after a resume and on another number of ranks. Give map or "
                    "from_rows processes=1 or more, and plait seeds it for each row. Or draw from the generator that "
                    "map(with_rng=True) passes.",
                    stacklevel=1,
                )
        return result


def _states() -> dict[str, Any]:
    states: dict[str, Any] = {"random": random.getstate()}
    if "numpy.random" in sys.modules:
        state: Any = np.random.get_state(legacy=False)
        states["numpy.random"] = [np.asarray(each).tolist() for each in (*state["state"].values(), state["gauss"])]
    if get_state := getattr(sys.modules.get("torch"), "get_rng_state", None):
        states["torch"] = get_state().numpy().tobytes()
    return states
