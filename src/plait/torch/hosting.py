"""What the Trainer and Lightning both need from a loader."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from plait.errors import ConfigError
from plait.loader.loader import Loader


class Settings(NamedTuple):
    rank: int
    world_size: int
    batch_size: int | None  # the first; None for a Budget, and where each source has its own
    last: str | None
    steps: int | None
    endless: bool


def settings_of(loader: Loader) -> Settings:
    epoch = loader._position.epoch
    endless = epoch.pipeline.traits.endless and loader._stop is None
    ours, size = epoch.rank, loader._request.rules.size
    rows = size if isinstance(size, int) else None
    return Settings(ours.rank, ours.world_size, rows, epoch.last, loader._stop, endless)


def last_batch(loader: Loader) -> tuple[int, str | None]:
    """Of this rank's latest batch, whatever a collate has made of it: the real rows, and the first one's source."""
    served = loader._position.served
    chunk, index = served.chunk, served.steps - 1
    assert chunk is not None
    first = chunk.origins.slice(chunk.bounds[index], chunk.bounds[index] + 1)
    path = chunk.epoch.context.sources[first.source[0]][0] if len(first.source) else ()
    return chunk.parts[index].real, path[0] if path else None


def has_sizes_by_content(loader: Loader) -> bool:
    """Whether the data decides how many rows a batch has, beyond one short batch at its end."""
    rules, epoch = loader._request.rules, loader._position.epoch
    if rules.budget or (isinstance(rules.size, Mapping) and len(set(rules.size.values())) > 1):
        return True
    return rules.chooses_rows and epoch.last != "drop" and not epoch.pipeline.traits.endless


def rows_in_epoch(loader: Loader) -> int | None:
    """Before any short batch is dropped, and only where that is known without reading."""
    traits, ours = loader._request.pipeline.traits, settings_of(loader)
    if traits.endless:
        return ours.steps * rows[0] if ours.steps and len(rows := loader._request.rows) == 1 else None
    return None if traits.gaps else traits.size


def check_ranks(loader: Loader, world_size: int, rank: int, advice: str) -> None:
    """Without this, a loader that was made too early would give every rank the same rows."""
    ours = settings_of(loader)
    if ours.world_size != world_size or ours.rank != rank:
        raise ConfigError(
            f"This loader is rank {ours.rank} of {ours.world_size}, but this process is "
            f"rank {rank} of {world_size} data-parallel ranks. {advice}"
        )


def has_length(loader: Loader) -> bool:
    try:
        len(loader)
    except TypeError:
        return False
    return True


def epochs_ahead(loader: Loader, step: int | None = None) -> Iterator[range]:
    """All the steps of the next batch's epoch, or that of `step`, and of each later one. Epochs can differ in length.

    A framework that counts to `len` never meets StopIteration, so the loader may still be in an epoch that is over.
    """
    step = loader.step if step is None else step
    return (steps for steps in loader._epoch_steps() if steps and steps.stop > step)


def rest_of_epoch(loader: Loader) -> Iterator[Any]:
    """Of the epoch that the next batch is in."""
    step = loader.step
    while loader.step == step:
        before = loader._position.epoch
        yield from loader
        after = loader._position.epoch
        if after.number == before.number or after.start == before.start:  # it has reached steps=, or has no data
            return


class Mark:
    """A place that a loader has been at."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._position = loader, loader._begun()

    def state(self) -> dict[str, Any]:
        """It goes on from there, and keeps the calls of `set_weights` and `skip` that have come since."""
        there, history = self._position, self._loader._position.epoch.history
        if there.epoch.history is not history:
            there = self._position = there._replace(epoch=replace(there.epoch, history=history))
        return there.state()


class FromStart:
    """A loader for evaluation: every pass is the same whole one, wherever the last one stopped."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        loader.seek(0)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        self.loader.seek(0)
        return iter(self.loader)
