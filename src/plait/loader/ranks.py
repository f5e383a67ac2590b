"""Which rank this is, and which slots of a global batch are this rank's."""

from __future__ import annotations

import logging
import os
import sys
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from plait.errors import ConfigError, whole_number, wrong
from plait.order.hashing import Ints

DEFAULTS = "the defaults"  # where the rank comes from when nothing gives it


class Part(NamedTuple):
    """A rank's part of one batch."""

    positions: Ints  # counted from the step's first. An empty part has a stand-in row, which gives it its columns
    size: int  # how many of them are handed over
    real: int  # how many of those are not padding
    first_slot: int


@dataclass(frozen=True)
class Rank:
    rank: int
    world_size: int
    uneven: bool

    def lanes(self, lanes: int) -> range:
        """The lanes that overlap this rank's slots, whatever the batch size."""
        return range(self.rank * lanes // self.world_size, -(-(self.rank + 1) * lanes // self.world_size))

    def check(self, batch_size: int) -> None:
        if batch_size % self.world_size and not self.uneven:
            raise wrong(
                "global_batch_size",
                f"A global batch of {batch_size} rows does not divide among {self.world_size} ranks. Change "
                "either, or pass uneven=True to allow parts that differ by a row.",
            )

    def part(self, batch_size: int, lanes: int, real: int, pad: bool) -> Part:
        """This rank's part of a batch whose first `real` positions have rows.

        A batch's positions go to the lanes in turn, and its slots hold one lane after another. With 2 lanes and 6 rows,
        slots 0 to 5 have the positions 0 2 4 1 3 5. A short batch of 4 rows closes up to 0 2 1 3.
        """
        size = batch_size if pad else real
        start, stop = self.rank * size // self.world_size, (self.rank + 1) * size // self.world_size
        slots = np.arange(start, max(stop, start + 1))
        if real == batch_size:
            lane, offset = np.divmod(slots, batch_size // lanes)
            return Part(offset * lanes + lane, stop - start, stop - start, start)
        closed_up = np.argsort(np.arange(real) % lanes, kind="stable")
        positions = closed_up[np.where(slots < real, slots, 0)]
        return Part(positions, stop - start, max(0, min(stop, real) - start), start)


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    rank = None if rank is None else whole_number("rank", rank, 0)
    world_size = None if world_size is None else whole_number("world_size", world_size)
    if rank is None and world_size == 1:
        rank = 0
    origin = "the arguments"
    if rank is None or world_size is None:
        found, size, origin = surroundings()
        if world_size not in (None, size):
            raise ConfigError(f"world_size={world_size} needs rank= too: the world size from {origin} is {size}.")
        rank, world_size = found if rank is None else rank, size
    if not 0 <= rank < world_size:
        raise ConfigError(f"There is no rank {rank} in a world of {world_size} (from {origin}).")
    logging.getLogger("plait").info("rank %d of %d, from %s", rank, world_size, origin)
    return rank, world_size


def surroundings() -> tuple[int, int, str]:
    # Looked up and never imported: a framework that is not imported is not running.
    torch, jax = sys.modules.get("torch.distributed"), sys.modules.get("jax")
    if torch is not None and torch.is_available() and torch.is_initialized():
        return torch.get_rank(), torch.get_world_size(), "torch.distributed"
    if jax is not None and getattr(jax.distributed, "is_initialized", bool)():
        return jax.process_index(), jax.process_count(), "JAX"
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if not rank and size in ("", "1"):
        return 0, 1, "WORLD_SIZE" if size else DEFAULTS
    if not (rank.isdecimal() and size.isdecimal()):
        raise ConfigError(f"RANK={rank!r} and WORLD_SIZE={size!r} must both be numbers, or pass rank= and world_size=.")
    return int(rank), int(size), "RANK and WORLD_SIZE"
