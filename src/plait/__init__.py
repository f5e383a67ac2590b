"""Training batches from the files you have: the same on any number of ranks and after any restart.

The names below and those of `plait.torch` are the public API. Every other module is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from plait.core.schedule import Schedule
    from plait.dataset import Dataset, from_iterable, from_rows, mix, read, read_blt, read_tokens
    from plait.errors import ConfigError, DataError, PlaitError, StateError
    from plait.formats import Format, register_format
    from plait.loader.loader import Loader
    from plait.ops.batches.rules import Budget
    from plait.recipe import load
    from plait.recipe.registry import register
    from plait.tools.flatten import Flatten
    from plait.tools.microbatches import microbatches
    from plait.tools.pad import Pad
    from plait.tools.pool import PromptPool
    from plait.tools.rollouts import RolloutStore
    from plait.tools.shuffle_buffer import ShuffleBuffer

__all__ = [
    "Budget",
    "ConfigError",
    "DataError",
    "Dataset",
    "Flatten",
    "Format",
    "Loader",
    "Pad",
    "PlaitError",
    "PromptPool",
    "RolloutStore",
    "Schedule",
    "ShuffleBuffer",
    "StateError",
    "from_iterable",
    "from_rows",
    "load",
    "microbatches",
    "mix",
    "read",
    "read_blt",
    "read_tokens",
    "register",
    "register_format",
]

# A name is imported when it is first used, so a program loads only the parts that it needs.
_MODULES = {
    "core.schedule": ("Schedule",),
    "dataset": ("Dataset", "from_iterable", "from_rows", "mix", "read", "read_blt", "read_tokens"),
    "errors": ("ConfigError", "DataError", "PlaitError", "StateError"),
    "formats": ("Format", "register_format"),
    "loader.loader": ("Loader",),
    "ops.batches.rules": ("Budget",),
    "recipe": ("load",),
    "recipe.registry": ("register",),
    "tools.flatten": ("Flatten",),
    "tools.microbatches": ("microbatches",),
    "tools.pad": ("Pad",),
    "tools.pool": ("PromptPool",),
    "tools.rollouts": ("RolloutStore",),
    "tools.shuffle_buffer": ("ShuffleBuffer",),
}


def __dir__() -> list[str]:
    """Keeps the private modules out of tab completion."""
    return __all__


if TYPE_CHECKING:
    from plait import torch as torch
else:

    def __getattr__(name: str) -> object:
        if name == "torch":
            return import_module("plait.torch")
        if (module := next((module for module, names in _MODULES.items() if name in names), None)) is None:
            raise AttributeError(f"module 'plait' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"plait.{module}"), name)
        return value
