"""Keeping the completions that GRPOTrainer and RLOOTrainer buffer in step with a loader's generations.

TRL shuffles a rank's completions, and cuts them into one slice for each of `steps_per_generation` passes. It picks the
slice, and the time to sample again, by its own count of passes, `_step`. A completion's *slot* is its place among all
ranks' before that shuffle, so slot // num_generations is its prompt.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from plait.torch.compatibility import require
from plait.torch.weights import changed

_SLOT = "plait_slot"  # TRL shuffles and cuts this column with its own


class Buffer:
    def __init__(self, trainer: Any, first_slot: int, trained: Collection[int]) -> None:
        """`trained` has the slots that a checkpoint was trained on, in the iteration that it cut short."""
        self._utils = sys.modules["trl.trainer.utils"]
        require("trl", self._utils, ("permute_sequence_dict", "split_tensor_dict"))
        self._trainer, self._first_slot, self._resumed = trainer, first_slot, set(trained)
        self._slices: int = trainer.args.steps_per_generation
        self._passes: int = self._slices * trainer.num_iterations
        self._expected: int | None = None  # the pass that TRL is ready for
        self._sampled: dict[str, Any] = {}  # in this pass

    def trained(self, passes: int) -> list[int]:
        """This rank's slots that the current iteration has trained on, after so many passes of a generation."""
        if self._expected is None:
            return sorted(self._resumed)
        slices = (self._trainer._buffered_inputs or [])[: passes % self._slices]
        return [slot for each in slices if _SLOT in each for slot in each[_SLOT].tolist()]

    @contextmanager
    def at(self, number: int) -> Iterator[None]:
        """Around the forward pass with this number."""
        trainer, follows, self._expected = self._trainer, number == self._expected, number + 1
        hooks = {"_generate_and_score_completions": partial(self._sample, trainer._generate_and_score_completions)}
        if not follows:
            # TRL also takes an optimizer step to begin wherever its count is a multiple of the accumulation.
            accumulation = trainer.args.gradient_accumulation_steps
            counts = range(number % self._passes, self._passes * accumulation, self._passes)
            trainer._step, trainer._buffered_inputs = min(counts, key=lambda count: count % accumulation), None
            if self._resumed:
                hooks["_prepare_inputs"] = partial(self._prepare_the_rest, trainer._prepare_inputs)
        # Without a buffer, TRL would work its count out from global_step. That is wrong once an epoch has ended on a
        # short optimizer step, and generations would then be trained on too long or never.
        with changed(trainer, hooks), changed(trainer.args, {} if follows else {"ignore_data_skip": True}):
            yield
        self._resumed, self._sampled = set(), {}

    def _sample(self, generate: Any, rows: Any) -> dict[str, Any]:
        sampled = generate(rows)
        self._sampled = {**sampled, _SLOT: self._first_slot + torch.arange(len(sampled["completion_mask"]))}
        return self._sampled

    def _prepare_the_rest(self, prepare: Any, rows: Any) -> Any:
        """After a new shuffle, the slices that are left could miss a prompt that the earlier ones missed too.

        So they get the slots that were not trained on. On another number of ranks, a rank may have more of those than
        room. It then leaves out some of the prompts that have the most other completions.
        """
        trainer, inputs = self._trainer, prepare(rows)
        if not self._sampled:  # a subclass prepares its inputs in another way
            return inputs
        others, places = Counter(slot // trainer.num_generations for slot in self._resumed), []
        for slot in self._sampled[_SLOT].tolist():
            places.append((slot not in self._resumed, -others[slot // trainer.num_generations]))
            others[slot // trainer.num_generations] += slot not in self._resumed
        order = sorted(range(len(places)), key=places.__getitem__)
        arranged = self._utils.permute_sequence_dict(self._sampled, torch.tensor(order))
        trainer._buffered_inputs = self._utils.split_tensor_dict(arranged, self._slices)
        return trainer._buffered_inputs[trainer._step % self._slices]
