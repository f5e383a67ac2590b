"""Reading ahead when `set_weights` is called again and again. What was read past a call is thrown away."""

from __future__ import annotations

import time


class Cadence:
    """Expects each call as many ticks after the last as that one came after the one before."""

    def __init__(self) -> None:
        self.expected = 0  # the tick of the next call, at which reading pauses
        self._tick, self._time, self._waited, self._first_steps = 0, time.perf_counter(), 0.0, 1

    def called(self, tick: int, waited: float, most_steps: int) -> None:
        """The caller has `waited` so many seconds for batches in all. A chunk can hold `most_steps`."""
        if tick == self._tick:
            return
        now, steps = time.perf_counter(), tick - self._tick
        # Each chunk has a fixed cost for each source. If the loader is what the caller waits for, one chunk is the
        # quickest way to the next call. Otherwise it is best to start small, and read the rest while the caller works.
        starved = waited - self._waited > (now - self._time) / 2
        self._first_steps = max(1, min(steps, most_steps)) if starved else 1
        self.expected, self._tick, self._time, self._waited = tick + steps, tick, now, waited

    def first_steps(self, tick: int) -> int:
        """For the first chunk of a feed that starts at this tick."""
        return self._first_steps if tick == self._tick else 1
