"""The limits come from a made-up /proc and /sys, and the launchers are played by their variables."""

import os
import sys
from types import SimpleNamespace

import pytest

import plait
from plait.runtime import machine

GIB = 2**30
V2 = "35 24 0:30 {} /sys/fs/cgroup rw,nosuid shared:9 - cgroup2 cgroup2 rw,nsdelegate"
V1 = "36 24 0:31 {0} /sys/fs/cgroup/{1} rw,nosuid - cgroup cgroup rw,{1}"
DISK = "24 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw"


@pytest.fixture(autouse=True)
def node(tmp_path, monkeypatch):
    """A machine of 64 cores and 512 GiB, outside any job. Call it to put the process in a cgroup, or to pin it."""
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_", "PMI_", "MPI_", "LOCAL_WORLD_SIZE")):
            monkeypatch.delenv(name)
    memory, sysconf = {"SC_PHYS_PAGES": 512 * GIB // 4096, "SC_PAGE_SIZE": 4096}, os.sysconf
    monkeypatch.setattr(os, "sysconf", lambda name: memory.get(name) or sysconf(name))
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(machine, "ROOT", tmp_path)

    def configure(cgroup="0::/", mounts=(), files=None, affinity=64, **variables):
        tree = {f"sys/fs/cgroup/{name}": text for name, text in (files or {}).items()}
        tree |= {"proc/self/cgroup": cgroup, "proc/self/mountinfo": "\n".join([DISK, *(mounts or [V2.format("/")])])}
        for name, text in tree.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(affinity)), raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return configure


def test_without_proc_or_affinity_the_whole_machine_counts(monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert (machine.cores(), machine.rank_share(1)) == (64, (64, 512 * GIB))


def test_the_tightest_limit_of_a_v2_cgroup_and_its_ancestors_holds(node):
    files = {
        "slurm/memory.max": 400 * GIB,
        "slurm/cpu.max": "650000 100000",
        "slurm/job_7/memory.max": 32 * GIB,
        "slurm/job_7/cpu.max": "1600000 100000",
        "slurm/job_7/step_0/memory.max": "max",
        "slurm/job_7/step_0/cpu.max": "max 100000",
        "slurm/job_8/memory.max": GIB,
    }
    node("0::/slurm/job_7/step_0", files=files)
    assert (machine.cores(), machine.rank_share(1), machine.rank_share(2)) == (7, (7, 32 * GIB), (3, 16 * GIB))


def test_each_v1_controller_has_a_path_of_its_own(node):
    files = {
        "memory/memory.limit_in_bytes": 2**63 - 4096,
        "memory/slurm/job_7/memory.limit_in_bytes": 32 * GIB,
        "memory/batch/memory.limit_in_bytes": GIB,
        "cpu,cpuacct/cpu.cfs_quota_us": -1,
        "cpu,cpuacct/cpu.cfs_period_us": 100_000,
        "cpu,cpuacct/batch/cpu.cfs_quota_us": 200_000,
        "cpu,cpuacct/batch/cpu.cfs_period_us": 50_000,
    }
    mounts = [V1.format("/", "memory"), V1.format("/", "cpu,cpuacct")]
    node("5:memory:/slurm/job_7/step_0\n3:cpu,cpuacct:/batch\n1:name=systemd:/user\n0::/user", mounts, files)
    assert (machine.cores(), machine.rank_share(1)) == (4, (4, 32 * GIB))


@pytest.mark.parametrize(
    ("path", "mounted", "gib"),
    [("/docker/abc", "/docker/abc", 8), ("/docker/abc/inner", "/docker/abc", 2), ("/host", "/", 8), ("/a", "/b", 8)],
)
def test_a_container_finds_its_limit_though_it_sees_the_hosts_path(node, path, mounted, gib):
    node(f"0::{path}", [V2.format(mounted)], {"memory.max": 8 * GIB, "inner/memory.max": 2 * GIB})
    assert machine.rank_share(1).memory == gib * GIB


@pytest.mark.parametrize(
    ("variables", "world_size", "ranks"),
    [
        ({}, 1, 1),
        ({}, 4, 4),
        ({}, 256, 8),
        ({"LOCAL_WORLD_SIZE": 2}, 1, 2),
        ({"LOCAL_WORLD_SIZE": 4, "SLURM_STEP_TASKS_PER_NODE": "1(x4)"}, 16, 4),
        ({"LOCAL_WORLD_SIZE": "many", "MPI_LOCALNRANKS": 0}, 2, 2),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": 16, "OMPI_COMM_WORLD_SIZE": 32, "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}, 32, 16),
        ({"MPI_LOCALNRANKS": 2, "PMI_SIZE": 32, "SLURM_NODEID": 3}, 32, 2),
        ({"SLURM_STEP_TASKS_PER_NODE": "16(x2),4", "SLURM_NODEID": 1}, 36, 16),
        ({"SLURM_STEP_TASKS_PER_NODE": "16(x2),4", "SLURM_NODEID": 2}, 36, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "4,16(x2)"}, 36, 16),
        ({"SLURM_TASKS_PER_NODE": 8, "SLURM_NTASKS": 8}, 1, 1),  # a batch script, which has it all to itself
        # Tasks that start ranks of their own, as torch.multiprocessing.spawn does
        ({"SLURM_STEP_TASKS_PER_NODE": 1, "SLURM_STEP_NUM_TASKS": 1}, 8, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "1(x4)", "SLURM_STEP_NUM_TASKS": 4}, 16, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "2(x2)", "SLURM_STEP_NUM_TASKS": 4}, 16, 8),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": 1, "OMPI_COMM_WORLD_SIZE": 2}, 16, 8),
        ({"MPI_LOCALNRANKS": 1, "PMI_SIZE": 1}, 4, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": 1, "SLURM_STEP_NUM_TASKS": 1}, 256, 8),  # one srun for each machine
    ],
)
def test_the_ranks_on_a_machine_share_it(node, variables, world_size, ranks):
    node(**variables)
    assert (machine.cores(), machine.rank_share(world_size)) == (64, (64 // ranks, 512 * GIB // ranks))


@pytest.mark.parametrize(
    ("files", "affinity", "share"),
    [
        ({}, 8, 8),  # pinned to cores of its own
        ({}, 2, 2),  # and to fewer than its share
        ({}, 32, 8),  # pinned to a socket, with three other ranks
        ({"job/cpuset.cpus.effective": "0-11,20,30-32"}, 16, 2),  # the job has 16 cores, and no rank is pinned
        ({"job/cpuset.cpus": "0-31", "job/task_0/cpuset.cpus": "0-3"}, 4, 4),
        ({"job/cpu.max": "50000 100000"}, 64, 1),
    ],
)
def test_cores_are_divided_once_among_eight_ranks(node, files, affinity, share):
    node("0::/job/task_0", files=files, affinity=affinity, LOCAL_WORLD_SIZE=8)
    assert machine.rank_share(8).cores == share


SCRIPT = {"SLURM_NTASKS": 4, "SLURM_JOB_ID": 7, "SLURM_PROCID": 0}
ROWS = plait.from_rows({"n": list(range(8))})


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_STEP_NUM_TASKS": 4},
        {"OMPI_COMM_WORLD_SIZE": 4, "SLURM_STEP_NUM_TASKS": 1},
        {"PMI_SIZE": 4},
        {"SLURM_NTASKS": 4},
        SCRIPT | {"SLURM_PROCID": 3},
        SCRIPT | {"SLURM_STEP_ID": 0},
        SCRIPT | {"SLURM_STEPID": 0},
    ],
)
@pytest.mark.parametrize("arguments", [{}, {"rank": 0}])
def test_tasks_that_would_all_get_the_same_rows_are_refused_with_each_way_out(node, variables, arguments):
    node(**variables)
    ways = "rank= and world_size=.*RANK and WORLD_SIZE.*torch.distributed or jax.distributed.*world_size=1"
    with pytest.raises(plait.ConfigError, match=f"4 tasks.*same rows.*{ways}"):
        iter(plait.Loader(ROWS, 4, **arguments))


@pytest.mark.parametrize(
    ("variables", "arguments", "rows"),
    [
        (SCRIPT, {}, [0, 1, 2, 3]),
        (SCRIPT | {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 1}, {}, [0, 1, 2, 3]),
        ({"SLURM_NTASKS": 4, "SLURM_JOB_ID": 7}, {}, [0, 1, 2, 3]),  # salloc's shell
        (SCRIPT | {"SLURM_STEP_ID": 4294967290}, {}, [0, 1, 2, 3]),  # and the same in an interactive step
        ({"PMI_SIZE": 4}, {"world_size": 1}, [0, 1, 2, 3]),
        ({"PMI_SIZE": 4, "WORLD_SIZE": 1}, {}, [0, 1, 2, 3]),
        ({"PMI_SIZE": 4}, {"rank": 1, "world_size": 4}, [1]),
        ({"PMI_SIZE": 4, "RANK": 1, "WORLD_SIZE": 4}, {}, [1]),
    ],
)
def test_a_lone_task_and_a_task_that_knows_its_rank_get_their_rows(node, variables, arguments, rows):
    node(**variables)
    with plait.Loader(ROWS, 4, format="python", **arguments) as loader:
        assert next(iter(loader)) == {"n": rows}


def join_group(monkeypatch, rank, size):
    """Stands in for torch.distributed, which the core tests may not import."""
    group = SimpleNamespace(
        is_available=lambda: True, is_initialized=lambda: True, get_rank=lambda: rank, get_world_size=lambda: size
    )
    monkeypatch.setitem(sys.modules, "torch.distributed", group)


def test_a_task_may_make_a_loader_for_its_length_before_the_process_group(node, monkeypatch):
    node(SLURM_STEP_NUM_TASKS=4)
    early = plait.Loader(ROWS, 4)
    assert len(early) == 2
    join_group(monkeypatch, 1, 4)
    with pytest.raises(plait.ConfigError, match="made before the job had its 4 ranks"):
        iter(early)
    assert list(plait.Loader(ROWS, 4, format="python")) == [{"n": [1]}, {"n": [5]}]


def test_ranks_that_share_a_batch_share_the_machine_too(node, monkeypatch):
    node(SLURM_STEP_NUM_TASKS=1, SLURM_STEP_TASKS_PER_NODE=1)
    join_group(monkeypatch, 5, 8)
    assert machine.rank_share(2) == (8, 64 * GIB)


def test_every_task_may_look_at_a_dataset(node):
    node(SLURM_STEP_NUM_TASKS=4)
    assert ROWS.head(8) == list(ROWS) == [{"n": n} for n in range(8)]
