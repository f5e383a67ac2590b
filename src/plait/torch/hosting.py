"""What the Trainer and Lightning both need from a loader."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from plait.errors import ConfigError
from plait.loader.loader import Loader


class Settings(NamedTuple):
    rank: int
    world_size: int
    batch_size: int
    last: str | None
    steps: int | None
    endless: bool
    equal_epochs: bool  # whether `len` holds for later epochs too


def settings_of(loader: Loader) -> Settings:
    epoch = loader._position.epoch
    endless = epoch.pipeline.traits.endless and loader._stop is None
    ours, sizes = epoch.rank, loader._batch_sizes
    equal = epoch.pipeline.traits.endless or not (len(sizes) > 1 or epoch.history.skips)
    return Settings(ours.rank, ours.world_size, sizes[0], epoch.last, loader._stop, endless, equal)


def check_ranks(loader: Loader, world_size: int, rank: int | None, advice: str) -> None:
    """Without this, a loader that was made too early would give every rank the same rows."""
    ours = settings_of(loader)
    if ours.world_size != world_size or rank not in (None, ours.rank):
        raise ConfigError(
            f"This loader is rank {ours.rank} of {ours.world_size}, but this process is "
            f"{'one' if rank is None else f'rank {rank}'} of {world_size} data-parallel ranks. {advice}"
        )


def rest_of_epoch(loader: Loader) -> Iterator[Any]:
    """Or the next epoch, if nothing is left: a framework that counts to `len` never meets StopIteration."""
    epoch, step = loader.epoch, loader.step
    yield from loader
    if loader.step == step and loader.epoch != epoch:
        yield from loader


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
