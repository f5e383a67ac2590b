"""A batch sampler for torch's DataLoader, with the order of `mix(per="batch")`."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence, Sized
from functools import cache, partial
from itertools import accumulate
from typing import Any, Literal

import msgspec
import numpy as np
import torch

from plait.errors import ConfigError, StateError, flag, warn, whole_number
from plait.order.draws import ExactDraws
from plait.order.hashing import hashes, key_of, permutation
from plait.order.mixer import Mixer, Phase

_DEALT_AT_ONCE = 4096  # batches


class _SamplerState(msgspec.Struct, forbid_unknown_fields=True):
    format: Literal[1]
    order: Literal[1]
    seed: int
    dataset_sizes: list[int]
    global_batch_size: int
    drop_last: bool
    epoch: int
    batches: int  # of this epoch, done


class SingleDatasetBatchSampler(torch.utils.data.Sampler[list[int]]):
    """A batch sampler of shuffled indices into `ConcatDataset(datasets)`, each global batch from a single dataset.

    The datasets come up in proportion to their sizes. Every iterator gives the epoch that `set_epoch` chose, from its
    start; the first one after `load_state_dict` gives the rest of it.

    Args:
        datasets: A list of map-style datasets.
        global_batch_size: The rows of one step over all ranks. `world_size` must divide it.
        drop_last: False keeps each dataset's short batch, split evenly over the ranks. A rank's part may be empty.
        generator: Gives its initial seed in place of `seed`, and is not changed.
        seed: Keys the order.
        rank: This process's data-parallel rank. It is not detected.
        world_size: The number of such ranks. Under Accelerate's `prepare`, leave both out and set `split_batches=True`.
            Under Lightning, pass both and set `use_distributed_sampler=False`.

    Attributes:
        batch_size: The global batch size.
        dataset_sizes: Each dataset's length.
        cumsum_sizes: The index at which each begins, and then the total.
        total_size: The sum of their lengths.

    Example:
        >>> sampler = plait.torch.SingleDatasetBatchSampler([range(2), range(2)], 2)
        >>> sorted(map(sorted, sampler))
        [[0, 1], [2, 3]]
    """

    def __init__(
        self,
        datasets: Sequence[Sized],
        global_batch_size: int,
        drop_last: bool = True,
        generator: torch.Generator | None = None,
        *,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        if not isinstance(datasets, list | tuple) or not datasets or not all(isinstance(d, Sized) for d in datasets):
            raise ConfigError(f"datasets must be a list of datasets that have a length, not {datasets!r:.80}.")
        self.batch_size = whole_number("global_batch_size", global_batch_size)
        self.drop_last = flag("drop_last", drop_last)  # Accelerate reads it
        self.dataset_sizes = [len(dataset) for dataset in datasets]
        self.cumsum_sizes = [0, *accumulate(self.dataset_sizes)]
        self.total_size = self.cumsum_sizes[-1]
        self._seed = whole_number("seed", seed, 0)
        if generator is not None:
            if not isinstance(generator, torch.Generator) or seed:
                raise ConfigError(f"Give either seed= or a torch.Generator, not {seed=} and {generator=}.")
            self._seed = generator.initial_seed()
        self._rank, self._world_size = whole_number("rank", rank, 0), whole_number("world_size", world_size)
        if rank >= world_size:
            raise ConfigError(f"There is no rank {rank} in a world of {world_size}.")
        if self.batch_size % world_size:
            raise ConfigError(f"A global batch of {self.batch_size} does not divide among {world_size} ranks.")
        if not drop_last and any(0 < size % self.batch_size < world_size for size in self.dataset_sizes):
            warn(
                f"drop_last=False keeps a last batch with fewer rows than there are ranks ({world_size}), so some "
                "get an empty list. Allow for that in collate_fn, or leave drop_last out.",
                stacklevel=2,
            )
        self._epoch = self._start = 0
        self._done = [0]  # the batches given; a list, so that the newest iterator alone can count in it

    @property
    def epoch(self) -> int:
        """The epoch that `set_epoch` or a state chose; at first 0.

        Example:
            >>> plait.torch.SingleDatasetBatchSampler([range(8)], 2).epoch
            0
        """
        return self._epoch

    @property
    def sampler(self) -> SingleDatasetBatchSampler:
        """The sampler itself, where Lightning looks for `set_epoch`.

        Example:
            >>> plait.torch.SingleDatasetBatchSampler([range(8)], 2).sampler.set_epoch(1)
        """
        return self

    def set_epoch(self, epoch: int) -> None:
        """Starts an epoch, in its own order. Without it every pass is the same, as with torch's DistributedSampler.

        Args:
            epoch: Its number. If it is the current one, nothing changes.

        Example:
            >>> plait.torch.SingleDatasetBatchSampler([range(8)], 2).set_epoch(1)
        """
        if whole_number("epoch", epoch, 0) != self._epoch:
            self._epoch, self._start, self._done = int(epoch), 0, [0]

    def state_dict(self, *, batches: int | None = None) -> dict[str, Any]:
        """The position, as plain JSON that is the same on every rank.

        Args:
            batches: How many of this epoch's are done; by default those drawn. Pass it if the DataLoader has workers,
                since they draw ahead of the loop.

        Example:
            >>> state = plait.torch.SingleDatasetBatchSampler([range(8)], 2).state_dict(batches=3)
        """
        done = self._done[0] if batches is None else whole_number("batches", batches, 0)
        if done > len(self):
            raise ConfigError(f"An epoch has {len(self)} batches, so {done} of them cannot be done.")
        sizes = list(self.dataset_sizes)
        return msgspec.structs.asdict(
            _SamplerState(1, 1, self._seed, sizes, self.batch_size, self.drop_last, self._epoch, done)
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Makes the next pass give the rest of a saved epoch, on any number of ranks.

        Args:
            state: The `state_dict()` of a sampler with the same sizes, seed and `drop_last`.

        Example:
            >>> sampler = plait.torch.SingleDatasetBatchSampler([range(8)], 2)
            >>> sampler.load_state_dict(sampler.state_dict(batches=3))
            >>> len([batch for batch in sampler])
            1
        """
        try:
            saved = msgspec.convert(state, _SamplerState)
        except msgspec.ValidationError as error:
            raise StateError(f"This is not a sampler's state that this plait can read: {error}") from None
        for name, ours in self.state_dict().items():
            if name not in ("epoch", "batches") and state[name] != ours:
                raise StateError(f"This state was saved with {name}={state[name]}, but this sampler has {ours}.")
        if saved.epoch < 0 or not 0 <= saved.batches <= len(self):
            raise StateError(f"This state is damaged: there is no batch {saved.batches} in epoch {saved.epoch}.")
        self._epoch, self._start, self._done = saved.epoch, saved.batches, [saved.batches]

    def __len__(self) -> int:
        spare = 0 if self.drop_last else self.batch_size - 1
        return sum((size + spare) // self.batch_size for size in self.dataset_sizes)

    def __iter__(self) -> Iterator[list[int]]:
        if self._world_size > 1 and sys._getframe(1).f_globals.get("__name__") == "accelerate.data_loader":
            raise ConfigError(
                "Accelerate would split these batches among the ranks a second time. Keep this DataLoader out "
                "of prepare(), or leave out rank and world_size and set Accelerate's split_batches=True."
            )
        self._done = [self._start]
        return self._batches(self._epoch, self._done)

    def _batches(self, epoch: int, done: list[int]) -> Iterator[list[int]]:
        # The loaded position is cleared here and not in __iter__, since a DataLoader makes an iterator it never uses.
        if done is self._done:
            self._start = 0
        sizes, size, count = self.dataset_sizes, self.batch_size, len(self)
        # The keys are those of a mix whose sources are named by their numbers, padded so that they sort.
        draws = partial(ExactDraws, lane=0, lanes=1, shift=key_of(self._seed, epoch, key_of(), "mix"))
        mixer = Mixer([Phase(0, tuple(map(float, sizes)), size)], sizes, draws, whole_units=self.drop_last)

        @cache
        def order(dataset: int) -> Any:
            name = str(dataset).zfill(len(str(len(sizes) - 1)))
            key = hashes(key_of(self._seed, epoch, key_of(name), "shuffle"), np.array([0]))
            return permutation(key, sizes[dataset]).astype(np.min_scalar_type(sizes[dataset]))

        for first in range(done[0], count, _DEALT_AT_ONCE):
            datasets, starts = mixer.deal(first, min(first + _DEALT_AT_ONCE, count))
            for dataset, start in zip(datasets.tolist(), starts.tolist(), strict=True):
                rows = order(dataset)[start : start + size]
                low, high = (rank * len(rows) // self._world_size for rank in (self._rank, self._rank + 1))
                done[0] += 1
                yield (rows[low:high].astype(np.int64) + self.cumsum_sizes[dataset]).tolist()
