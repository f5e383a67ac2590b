"""plait in PyTorch: ranks, checkpoints, devices, a batch sampler, the Hugging Face Trainer and Lightning."""

import importlib
from typing import TYPE_CHECKING, Any

from plait.errors import import_extra

import_extra("torch", "torch")

from plait.torch.device import to_device  # noqa: E402
from plait.torch.distributed import WholeState, data_parallel, gather_state, gather_store  # noqa: E402
from plait.torch.sampler import SingleDatasetBatchSampler  # noqa: E402

if TYPE_CHECKING:
    from plait.torch.lightning import DataModule as DataModule
    from plait.torch.trainer import Trainer as Trainer

# Trainer and DataModule are public too. They are left out so that `import *` needs neither framework.
__all__ = ["SingleDatasetBatchSampler", "WholeState", "data_parallel", "gather_state", "gather_store", "to_device"]

_ON_FIRST_USE = {"DataModule": "plait.torch.lightning", "Trainer": "plait.torch.trainer"}


def __dir__() -> list[str]:
    """Keeps the private modules out of tab completion."""
    return __all__


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_ON_FIRST_USE[name]), name)
