"""Checking an index or a cache once on a machine for each launch of a job, so that all its ranks go by one outcome."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from plait.io import disk_cache
from plait.io.atomic import write_whole

_SECONDS = 60  # for which a check serves the other ranks
# Two pipelines of one program may have one key, and differ in what no digest sees. Each rank opens them in the same
# order, so their turns tell them apart. These are counted by marker, rank and world size.
_turns = Counter[tuple[Path, int, int]]()


class _Marker(msgspec.Struct):
    """An entry of the cache that tells of the latest check."""

    outcome: str = ""
    time: float = 0
    world_size: int = 0
    turn: int = 0
    ranks: list[int] = []  # that have relied on it. One that comes again belongs to a new launch.


def own_rank() -> tuple[int, int]:
    """This process's rank and world size, as far as they are known before there is a loader."""
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(size)) if rank.isdecimal() and size.isdecimal() and int(size) else (0, 1)


def once(key: object, rank: int, world_size: int, check: Callable[[str], str]) -> str:
    """What `check` gives, here or on another rank. It takes the outcome of the check before it, or "" if none."""
    path = disk_cache.path_of("catalog", "checked", key)
    _turns[path, rank, world_size] += 1
    turn = _turns[path, rank, world_size]
    with ExitStack() as stack:
        if world_size > 1:
            with suppress(disk_cache.CacheError):  # with a cache that is read-only, each rank checks for itself
                stack.enter_context(disk_cache.locked(path))
        marker = _read(path)
        is_this_launch = (marker.world_size, marker.turn) == (world_size, turn) and rank not in marker.ranks
        if world_size > 1 and is_this_launch and 0 <= time.time() - marker.time < _SECONDS:
            marker.ranks.append(rank)
        else:
            if marker.world_size > 1:  # should this check raise, no rank may rely on the one before
                _write(path, _Marker(marker.outcome))
            outcome = check(marker.outcome)
            if world_size == 1 and outcome == marker.outcome:
                return outcome
            marker = _Marker(outcome, time.time(), world_size, turn, [rank])
        _write(path, marker)
        return marker.outcome


def _read(path: Path) -> _Marker:
    try:
        return msgspec.json.decode(path.read_bytes(), type=_Marker)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError):
        return _Marker()


def _write(path: Path, marker: _Marker) -> None:
    with suppress(OSError):  # without it, the next to come checks anew
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, [msgspec.json.encode(marker)])
