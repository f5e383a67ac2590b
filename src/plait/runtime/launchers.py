"""What torchrun, mpirun and srun tell a process about its job, through environment variables."""

from __future__ import annotations

import os
import re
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
_USUAL_GPUS = 8  # in one machine


def launched_tasks() -> tuple[int, str]:
    """How many copies of this program mpirun or srun started, and the variable that says so."""
    names = [launcher.tasks for launcher in LAUNCHERS]
    slurm = {name.removeprefix("SLURM_"): value for name, value in os.environ.items() if name.startswith("SLURM_")}
    # A batch script is one process, although its SLURM_NTASKS counts the tasks that it may go on to start.
    if not ("JOB_ID" in slurm and slurm.get("PROCID") == "0" and slurm.keys().isdisjoint({"STEP_ID", "STEPID"})):
        names.append("SLURM_NTASKS")
    return next(((count, name) for name in names if (count := _count(os.environ.get(name, "")))), (1, ""))


def local_ranks(world_size: int) -> int:
    """How many ranks share this machine. If no launcher says, there is taken to be one for each GPU."""
    values = [os.environ.get("LOCAL_WORLD_SIZE", ""), *(os.environ.get(each.local_tasks, "") for each in LAUNCHERS)]
    return next(filter(None, map(_count, values)), min(world_size, _USUAL_GPUS))


def _count(value: str) -> int:
    """A number, or this node's in a list of SLURM's, where "8(x2),4" means 8, 8, 4. It is 0 for anything else."""
    counts: list[int] = []
    for part in value.split(","):
        if not (match := re.fullmatch(r"(\d+)(?:\(x([1-9]\d*)\))?", part)):
            return 0
        counts += [int(match[1])] * int(match[2] or 1)
    by_node = {str(node): count for node, count in enumerate(counts)}
    return by_node.get(os.environ.get(_NODE, ""), max(counts))
