"""Counting the Trainer's epochs and steps. By itself, it takes every epoch to be as long as the first.

In each function, `checkpoint` is the TrainerState that the run resumes from, or None.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any

from plait.errors import ConfigError
from plait.loader.loader import Loader
from plait.torch.hosting import epochs_ahead, has_length, rest_of_epoch


def updates_in_epochs(batches: TrainingBatches, args: Any, checkpoint: Any) -> int:
    """The optimizer's steps from the start of training to the end of `num_train_epochs`."""
    wanted, first, total = args.num_train_epochs, 0, 0
    if checkpoint and not args.ignore_data_skip:
        first, total = epochs_trained(batches, args, checkpoint), checkpoint.global_step
    numbers = range(first, math.ceil(wanted))
    epochs = list(islice(batches.epochs_ahead(), len(numbers)))
    if len(epochs) < len(numbers):
        raise ConfigError(
            f"The Trainer plans for {wanted:g} epochs, but the loader ends after {first + len(epochs)}. "
            "Leave its steps= out, or set max_steps."
        )
    for number, steps in zip(numbers, epochs, strict=True):
        done, updates, _ = progress_in(steps, batches.step, args.gradient_accumulation_steps)
        total += min(updates, math.ceil(wanted * updates) - number * updates) - done  # the last may be a fraction
    return total


def progress_in(steps: range, step: int, accumulation: int) -> tuple[int, int, int]:
    """Of an epoch with these steps: the optimizer's steps that are done, all of them, and the batches in them."""
    left = steps.stop - max(step, steps.start)
    done = (len(steps) - left) // accumulation
    return done, done + math.ceil(left / accumulation), done * accumulation + left


def epochs_trained(batches: TrainingBatches, args: Any, checkpoint: Any) -> int:
    """The checkpoint's fraction counts as a whole epoch if a skip() has ended that epoch early."""
    if not checkpoint:
        return 0
    steps = next(batches.epochs_ahead(), None)
    between = not args.ignore_data_skip and (steps is None or steps.start == batches.step)
    return int((math.ceil if between else math.floor)(checkpoint.epoch or 0))


class TrainingBatches:
    """One epoch for each iterator. Without a length, the Trainer makes only one, which gives the epochs end to end."""

    passes = 1  # the forward passes that each of the loader's batches makes. The Trainer's steps are those.

    def __init__(self, loader: Loader, inputs: Callable[[Any], Any]) -> None:
        self.loader, self._inputs = loader, inputs

    @cached_property
    def sized(self) -> bool:
        return has_length(self.loader)

    @property
    def step(self) -> int:
        return self.loader.step

    def epochs_ahead(self) -> Iterator[range]:
        epochs = epochs_ahead(self.loader, self.step // self.passes)
        return (range(each.start * self.passes, each.stop * self.passes) for each in epochs)

    def __len__(self) -> int:
        if not (batches := len(self.loader)):
            raise ConfigError("The loader has no batch in this epoch. Check its data, its batch size and any skip().")
        return batches * self.passes

    def __iter__(self) -> Iterator[Any]:
        step = None
        while step != self.loader.step:
            step = self.loader.step
            yield from map(self._inputs, rest_of_epoch(self.loader))
            if self.sized:
                return
