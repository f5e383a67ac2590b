"""What torchrun, mpirun and srun tell a process about its job, through environment variables."""

from __future__ import annotations

import math
import os
import re
import sys
from typing import NamedTuple


class Launcher(NamedTuple):
    tasks: str  # the variable that counts the tasks of the whole job
    local_tasks: str  # the variable that counts those on this machine


# MPI comes first: under SLURM, mpirun starts one daemon a node with srun, and SLURM's variables count the daemons.
LAUNCHERS = (
    Launcher("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),  # Open MPI
    Launcher("PMI_SIZE", "MPI_LOCALNRANKS"),  # MPICH and Intel MPI
    Launcher("SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),  # srun
)
_NODE = "SLURM_NODEID"  # the place of this machine in the list of tasks per node
_INTERACTIVE_STEP = str(0xFFFFFFFA)  # the number of the step in which salloc may run its shell
_USUAL_GPUS = 8  # in one machine, and so the most ranks that one task is taken to have started


def launched_tasks() -> tuple[int, str]:
    """How many copies of this program mpirun or srun started, and the variable that says so."""
    names = [launcher.tasks for launcher in LAUNCHERS]
    if not _is_slurm_shell():
        names.append("SLURM_NTASKS")
    return next(((count, name) for name in names if (count := sum(_counts(name)))), (1, ""))


def _is_slurm_shell() -> bool:
    """A batch script or salloc's shell is one process, although SLURM_NTASKS counts the tasks that it may start."""
    step = os.environ.get("SLURM_STEP_ID", os.environ.get("SLURM_STEPID"))
    first = os.environ.get("SLURM_PROCID", "0") == "0"
    return "SLURM_JOB_ID" in os.environ and first and step in (None, _INTERACTIVE_STEP)


def local_ranks(world_size: int) -> int:
    """How many ranks share this machine. A task of srun or mpirun may have started several, as may a plain program."""
    told = os.environ.get("LOCAL_WORLD_SIZE", "")
    if told.isdecimal() and int(told):
        return int(told)
    torch = sys.modules.get("torch.distributed")
    if torch is not None and torch.is_available() and torch.is_initialized():
        world_size = max(world_size, torch.get_world_size())  # a Loader is told only of the data-parallel ranks
    tasks, local_tasks = _tasks()
    return local_tasks * min(math.ceil(world_size / tasks), _USUAL_GPUS)


def _tasks() -> tuple[int, int]:
    """The launcher's tasks in the whole job, and on this machine."""
    for launcher in LAUNCHERS:
        counts = _counts(launcher.local_tasks)
        if any(counts):
            by_node = {str(node): count for node, count in enumerate(counts) if count}
            return sum(_counts(launcher.tasks)) or sum(counts), by_node.get(os.environ.get(_NODE, ""), max(counts))
    return 1, 1


def _counts(variable: str) -> list[int]:
    """Its number, or its list of SLURM's, where "8(x2),4" means 8, 8, 4. It is empty for anything else."""
    counts: list[int] = []
    for part in os.environ.get(variable, "").split(","):
        if not (match := re.fullmatch(r"(\d+)(?:\(x([1-9]\d*)\))?", part)):
            return []
        counts += [int(match[1])] * int(match[2] or 1)
    return counts
