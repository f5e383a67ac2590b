"""Noticing that a user's function draws from a global random generator, which no state restores."""

from __future__ import annotations

import random
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

_CALLS = 3  # another thread may draw during one call, so a function is blamed only for all of its first few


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
                warnings.warn(
                    f"{self._op} draws from the global generator of {' and '.join(sorted(names))}. Unless it seeds "
                    "that for each row, its results differ after a resume and on another number of ranks. Draw from "
                    "the generator that map(with_rng=True) passes.",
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
