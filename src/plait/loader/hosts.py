"""Refusing code that would split a loader's batches again, repeat them, or skip some, and say nothing.

No framework tells an iterable who is reading it, so this looks at the call stack, once for each iterator.
"""

from __future__ import annotations

import sys
from traceback import walk_stack

from plait.errors import ConfigError
from plait.loader.ranks import Rank, surroundings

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
        _, size, origin = surroundings()
        if size > 1:
            raise ConfigError(
                f"This loader was made before the job had its {size} ranks (from {origin}), so each would get the "
                "same rows. Make it afterwards or, if that is what you want, pass world_size=1."
            )
