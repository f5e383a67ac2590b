"""The cores and memory that this job really has, and one rank's share of them."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from plait.runtime.launchers import local_ranks

ROOT = Path("/")  # where /proc and /sys are


class RankShare(NamedTuple):
    cores: int
    memory: int  # bytes


def cores() -> int:
    """All that this process may use, for work that one process does for the whole machine."""
    return min([_affinity(), *_cpu_quotas()])


def rank_share(world_size: int) -> RankShare:
    """An equal part of the job's cores and memory on this machine."""
    ranks = local_ranks(world_size)
    # It is the job's cores that are divided, and not the affinity, which a launcher may have divided already.
    job_cores = min([os.cpu_count() or 1, *_cpuset_sizes(), *_cpu_quotas()])
    return RankShare(max(1, min(_affinity(), job_cores // ranks)), _memory() // ranks)


def _affinity() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _memory() -> int:
    total = 16 * 2**30  # a guess, for a system that does not say
    with suppress(AttributeError, ValueError, OSError):
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = (_read(group / "memory.max") or _read(group / "memory.limit_in_bytes") for group in _cgroups("memory"))
    return min([total, *(int(limit) for limit in limits if limit.isdecimal())])


def _cpu_quotas() -> Iterator[int]:
    """Each limit on CPU time, rounded up to whole cores. No limit is written as "max" in v2 and as -1 in v1."""
    for group in _cgroups("cpu"):
        limit = _read(group / "cpu.max") or f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        if match := re.fullmatch(r"([1-9]\d*) ([1-9]\d*)", limit):
            yield math.ceil(int(match[1]) / int(match[2]))


def _cpuset_sizes() -> Iterator[int]:
    """The number of cores in each cpuset, which is written like "0-3,8"."""
    for group in _cgroups("cpuset"):
        listed = _read(group / "cpuset.cpus.effective") or _read(group / "cpuset.cpus")
        if listed and not group.name.startswith("task_"):  # SLURM's task_N holds the cores of one rank, not the job's
            yield sum(int(last or first) - int(first) + 1 for first, last in re.findall(r"(\d+)(?:-(\d+))?", listed))


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its ancestors, since a limit on any of them holds for it."""
    paths = {}  # by the type of the filesystem: "cgroup" is v1
    for controllers, path in re.findall(r"(?m)^\d+:([^:]*):(.*)$", _read(ROOT / "proc/self/cgroup")):
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    mounts = re.findall(r"(?m)^(?:\S+ ){3}(\S+) /(\S*) .* - (cgroup2?) \S+ (\S+)$", _read(ROOT / "proc/self/mountinfo"))
    for mounted_group, mount_point, filesystem, options in mounts:
        if filesystem in paths and (filesystem == "cgroup2" or controller in options.split(",")):
            # A container may mount only its own group, and yet see the host's path for it.
            path = paths[filesystem]
            below = path.relative_to(mounted_group).parts if path.is_relative_to(mounted_group) else ()
            yield from (ROOT.joinpath(mount_point, *below[:depth]) for depth in range(len(below) + 1))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
