"""Whole global batches of a recipe, whatever RANK and WORLD_SIZE say."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from plait.cli.terminal import progress, warn
from plait.errors import ConfigError, StateError
from plait.loader.loader import Loader
from plait.loader.state import read_state
from plait.recipe.parse import Recipe

Batch = dict[str, list[Any]]

# The rows as they are before `collate`, with no end to the run.
WHOLE: dict[str, Any] = {"rank": 0, "world_size": 1, "format": "python", "collate": None, "steps": None}


def batches(loader: Loader, count: int) -> Iterator[Any]:
    """The next batches, going on from epoch to epoch."""
    stop, empty_epochs = loader.step + count, 0
    while loader.step < stop:
        before = loader.step
        yield from islice(loader, stop - before)
        empty_epochs = empty_epochs + 1 if loader.step == before else 0
        if empty_epochs > 1:
            raise ConfigError("The recipe gives no batches: it has no rows, or too few to fill one.")


def states_in(file: Path) -> list[Any]:
    """A file holds one state as JSON, or a list of them."""
    try:
        found = json.loads(file.read_bytes())
        states = found if isinstance(found, list) and found else [found]
        for state in states:
            read_state(state)
    except OSError as error:
        raise StateError(f"Cannot read {file}: {error.strerror}.") from None
    except (ValueError, RecursionError):
        raise StateError(f"{file} is not JSON. Save a state with json.dump(loader.state_dict(), file).") from None
    except StateError as error:
        raise StateError(f"{file}: {error}") from None
    return states


def batch_at(recipe: Recipe, step: int, state_files: Sequence[Path]) -> tuple[Batch, list[dict[str, Any]]]:
    """A step's batch, and its trace."""
    states = [state for file in state_files for state in states_in(file)]
    if (end := recipe.options.get("steps")) is not None and step >= end:
        warn(f"The recipe ends the run before this step (max_steps: {end}).")
    with recipe.loader(**WHOLE, prefetch=0) as loader:
        if states:
            loader.load_state_dict(states)
        if not recipe.dataset._step.traits.indexed:
            start = loader.step if loader.step <= step else 0
            stride = max(1000, (step - start) // 50)
            with progress(f"Reading up to step {step:,}", step - start) as advance:
                for stop in range(start + stride, step, stride):
                    loader.seek(stop)
                    advance(stride)
        loader.seek(step)
        return next(batches(loader, 1)), loader.trace()


class World:
    """All the ranks of a job, in one process."""

    def __init__(self, ranks: list[Loader]) -> None:
        self._ranks = ranks

    def run(self, steps: int) -> Iterator[Batch]:
        """The next global batches."""
        for parts in zip(*(batches(rank, steps) for rank in self._ranks), strict=True):
            yield {name: [value for part in parts for value in part[name]] for name in parts[0]}

    def state(self) -> str:
        return json.dumps([rank.state_dict() for rank in self._ranks], separators=(",", ":"))


@contextmanager
def world(make: Callable[..., Loader], size: int, state: str | None = None) -> Iterator[World]:
    with ExitStack() as stack:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* ranks share .* lanes")
            options = {**WHOLE, "world_size": size, "uneven": True, "prefetch": 0}
            ranks = [stack.enter_context(make(**{**options, "rank": rank})) for rank in range(size)]
        if state is not None:
            for rank in ranks:
                rank.load_state_dict(json.loads(state))
        yield World(ranks)
