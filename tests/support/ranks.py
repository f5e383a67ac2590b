"""Runs a function on the ranks of a real gloo process group, on loopback."""

import multiprocessing
import os
import pickle
import runpy
import socket
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

# Each rank is forked from a server that has imported these, which saves ten seconds a rank.
_PRELOADED = [
    "torch.distributed.checkpoint",
    "torch._dynamo",
    "transformers.trainer",
    "transformers.models.llama.modeling_llama",
    "lightning",
    "trl.trainer.dpo_trainer",
    "trl.trainer.sft_trainer",
]


def on_ranks(world_size, function, *args):
    """Each rank's result of `function(*args)`, a function at the top level of a test file."""
    multiprocessing.set_forkserver_preload(_PRELOADED)
    with tempfile.TemporaryDirectory() as folder:
        job = world_size, Path(folder), dict(os.environ), function.__code__.co_filename, function.__name__, args
        torch.multiprocessing.start_processes(_rank, job, world_size, start_method="forkserver")
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(world_size)]


def _rank(rank, world_size, folder, environment, file, name, args):
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank), OMP_NUM_THREADS="1")
    os.environ.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GLOO_SOCKET_IFNAME=socket.if_indextoname(1))
    warnings.filterwarnings("ignore", ".* ranks share .* lanes")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "rendezvous").as_uri(), rank=rank, world_size=world_size)
    (folder / str(rank)).write_bytes(pickle.dumps(runpy.run_path(file)[name](*args)))
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def side_by_side(ranks):
    """The global batches, from each rank's list of its rows at each step."""
    return [[row for part in step for row in part] for step in zip(*ranks, strict=True)]
