"""Refusing code that would split a loader's batches again, repeat them, or skip some, and say nothing.

No framework tells an iterable who is reading it, so this looks at the call stack, once for each iterator.
"""

from __future__ import annotations

import sys
from traceback import walk_stack

from plait.errors import ConfigError
from plait.loader.ranks import DEFAULTS, Rank, surroundings
from plait.runtime.launchers import launched_tasks

NOT_A_DATASET = (
    "A plait.Loader batches, splits and prefetches by itself, so it cannot go inside a torch DataLoader. Iterate "
    "over it directly. For the Hugging Face Trainer, use plait.torch.Trainer."
)


def check_host(rank: Rank, rank_given: bool) -> None:
    """Called by `Loader.__iter__`."""
    callers = [frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe(1))][1:]
    if callers and callers[0].startswith(("lightning.pytorch.", "pytorch_lightning.")):
        raise ConfigError(
            "Lightning would lose a plain Loader's place between epochs and in checkpoints. Pass "
            "datamodule=plait.torch.DataModule(train, val=...)."
        )
    torch_data = sys.modules.get("torch.utils.data")
    in_worker = torch_data is not None and torch_data.get_worker_info() is not None
    if in_worker or (rank.world_size > 1 and "accelerate.data_loader" in callers):
        raise ConfigError(NOT_A_DATASET)
    if not rank_given and rank.world_size == 1:
        _check_alone()


def _check_alone() -> None:
    """Only now is it known that no process group came between the making of the loader and its first batch."""
    _, size, origin = surroundings()
    if size > 1:
        raise ConfigError(
            f"This loader was made before the job had its {size} ranks (from {origin}), so each would get the "
            "same rows. Make it afterwards or, if that is what you want, pass world_size=1."
        )
    # A launcher's task number is not taken for the rank, since its tasks may be separate runs, as in a sweep.
    tasks, variable = launched_tasks()
    if tasks > 1 and origin == DEFAULTS:
        raise ConfigError(
            f"This process is one of {tasks} tasks ({variable}={tasks}), but nothing gives its rank, so every task "
            "would get the same rows. To share the rows out, pass rank= and world_size= to the Loader, set RANK and "
            "WORLD_SIZE, or make the Loader after torch.distributed or jax.distributed is initialized. If each task "
            "is a run of its own, pass world_size=1."
        )
