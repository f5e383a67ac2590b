"""The cores and memory that this job really has, and one rank's share of them."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class RankShare(NamedTuple):
    cores: int
    memory: int  # bytes


def cores() -> int:
    """All that this process may use, for work that one process does for the whole machine."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def rank_share(world_size: int) -> RankShare:
    total = 16 * 2**30
    with suppress(AttributeError, ValueError, OSError):
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for limit in "memory.max", "memory/memory.limit_in_bytes":
        with suppress(ValueError, OSError):
            total = min(total, int(Path("/sys/fs/cgroup", limit).read_text()))
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return RankShare(cores(), total // max(1, int(ranks) if ranks.isdecimal() else 1))
