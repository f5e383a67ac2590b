"""Training batches from the files you have: the same on any number of ranks and after any restart.

The names below and those of `plait.torch` are the public API. Every other module is private.
"""

from plait.collate import Pad
from plait.dataset import Dataset, from_iterable, from_rows, mix, read, read_blt
from plait.errors import ConfigError, DataError, PlaitError, StateError
from plait.formats import Format, register_format
from plait.loader.loader import Loader
from plait.loader.state import merge_states
from plait.microbatches import microbatches
from plait.rollouts import RolloutStore
from plait.shuffle_buffer import ShuffleBuffer
from plait.steps.mix.weights import Schedule

__all__ = [
    "ConfigError",
    "DataError",
    "Dataset",
    "Format",
    "Loader",
    "Pad",
    "PlaitError",
    "RolloutStore",
    "Schedule",
    "ShuffleBuffer",
    "StateError",
    "from_iterable",
    "from_rows",
    "merge_states",
    "microbatches",
    "mix",
    "read",
    "read_blt",
    "register_format",
]
