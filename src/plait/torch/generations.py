"""Loaders of prompts in TRL's GRPOTrainer and RLOOTrainer.

Every rank reads each whole batch, repeats each prompt `num_generations` times, and takes its slice of that. In
training, a batch is one *generation*. TRL samples its completions at the first forward pass, buffers them, and trains
on them in `steps_per_generation * num_iterations` passes. It is handed the same prompts at each of those.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Annotated, Any, Literal

import msgspec
import torch
from accelerate.utils import gather_object  # type: ignore[import-untyped, unused-ignore]

from plait.errors import ConfigError, StateError
from plait.loader.loader import Loader
from plait.torch.agreement import peers_of
from plait.torch.buffer import Buffer
from plait.torch.compatibility import require
from plait.torch.distributed import merge_across_ranks
from plait.torch.epochs import TrainingBatches
from plait.torch.evaluation import EvaluationBatches
from plait.torch.hosting import Mark, rows_in_epoch, settings_of
from plait.torch.prompts import Row, prompts_in
from plait.torch.weights import changed


class Progress(msgspec.Struct, forbid_unknown_fields=True):
    """How far a checkpoint is into the generation that its loader's state serves next."""

    version: Literal[1]
    passes: Annotated[int, msgspec.Meta(ge=0)]
    steps_per_generation: Annotated[int, msgspec.Meta(ge=1)]
    generation_batch_size: int
    trained: list[int]  # as `Buffer.trained` gives them

    def of_all_ranks(self) -> Progress:
        """Every rank must call it."""
        return msgspec.structs.replace(self, trained=sorted(set(gather_object(self.trained))))


class Pass(list[Row]):
    """This rank's prompts for a forward pass. `number` counts the passes from the loader's step 0."""

    def __init__(self, rows: Sequence[Row], number: int) -> None:
        super().__init__(rows)
        self.number = number


def check_prompts_loader(trainer: Any, loader: Loader, use: str) -> None:
    require("trl", trainer, ("_step", "_buffered_inputs", "_metrics", "num_generations_eval", "reward_func_names"))
    args, ours = trainer.args, settings_of(loader)
    if ours.world_size != 1:
        raise ConfigError(
            f"This loader is split over {ours.world_size} ranks, but a prompt's completions may lie on several. Give "
            "the Loader world_size=1: the Trainer takes each rank's part."
        )
    if loader._collate is not None:
        raise ConfigError("TRL tokenizes and pads the prompts itself, so give the Loader no collate. Use map on rows.")
    if args.accelerator_config.split_batches and args.world_size > 1:
        raise ConfigError("split_batches=True cannot work with a Loader of prompts. Set it to False.")
    if use == "eval":
        _eval_sizes(trainer)
        return
    wanted = _prompts_in_generation(trainer)
    if set(loader._request.rows) != {wanted}:
        peers = f" // {peers_of(trainer)} tensor-parallel ranks" if peers_of(trainer) > 1 else ""
        raise ConfigError(
            f"Each of the loader's batches is one generation, so give it global_batch_size={wanted}, and not "
            f"{', '.join(map(str, loader._request.rows)) or 'a Budget'}. That is generation_batch_size="
            f"{args.generation_batch_size} // num_generations={trainer.num_generations}{peers}."
        )
    if ours.last != "drop" and not loader._request.pipeline.traits.endless:
        rows = rows_in_epoch(loader)
        if rows is None or rows % wanted or loader._request.rules.chooses_rows:
            raise ConfigError(
                f"TRL cannot train on a generation of fewer than {wanted} prompts, and this loader's epoch may end "
                'with one. Give the Loader last="drop" to leave it out, as TRL does, or repeat() the dataset.'
            )


def _ranks(trainer: Any) -> int:
    return int(trainer.args.world_size // peers_of(trainer))


def _prompts_in_generation(trainer: Any) -> int:
    return int(trainer.args.generation_batch_size // trainer.num_generations // peers_of(trainer))


def _eval_sizes(trainer: Any) -> tuple[int, int]:
    """The prompts in a full batch, and the fewest whose completions divide among the ranks."""
    rows, ranks, repeats = trainer.args.eval_batch_size, _ranks(trainer), trainer.num_generations_eval
    sharing = ranks if peers_of(trainer) == 1 else 1  # with tensor parallelism, TRL needs whole groups on each rank
    if rows * sharing % repeats:
        raise ConfigError(
            f"per_device_eval_batch_size={rows} on {sharing} rank(s) does not hold whole groups of {repeats} "
            "completions. Change it, or num_generations_eval."
        )
    return rows * ranks // repeats, ranks // math.gcd(sharing, repeats)


def _own_part(trainer: Any, prompts: Sequence[Row], repeats: int) -> list[Row]:
    """Each is a copy, since TRL and the reward functions may write to a completion's row."""
    size = len(prompts) * repeats // _ranks(trainer)
    first = trainer.args.process_index // peers_of(trainer) * size
    return [deepcopy(prompts[slot // repeats]) for slot in range(first, first + size)]


def check_ranks_agree(loader: Loader) -> None:
    """Otherwise completions of different prompts would be compared as one group. Every rank must call it."""
    try:
        merge_across_ranks(loader.state_dict())
    except StateError as error:
        raise ConfigError("Every rank needs the same Loader of prompts, with the same seed=.", *error.args) from None


def _draw_as_a_dataloader_does() -> None:
    """A torch DataLoader's iterator draws a seed. With this, equal seeds give the completions of TRL's own trainer."""
    torch.empty((), dtype=torch.int64).random_()


class Generations(TrainingBatches):
    """Its steps are forward passes."""

    def __init__(self, trainer: Any, loader: Loader, saved: Progress | None = None) -> None:
        super().__init__(loader, lambda batch: prompts_in(trainer, loader, batch))
        self._trainer, args = trainer, trainer.args
        self.passes = args.steps_per_generation * trainer.num_iterations
        self._rows: list[Row] = []  # this rank's, of the generation in hand
        self._before: Mark | None = None  # where the loader stood before that one
        self._done = 0  # the passes of that one or, just after a resume, of the next
        # Other ranks may cut a generation into other slices. One of another size has other prompts, and begins anew.
        if saved and saved.generation_batch_size == args.generation_batch_size:
            self._done = min(saved.passes * args.steps_per_generation // saved.steps_per_generation, self.passes - 1)
        first_slot = args.process_index // peers_of(trainer) * args.generation_batch_size // args.world_size
        self.buffer = Buffer(trainer, first_slot, saved.trained if saved and self._done else ())

    @property
    def step(self) -> int:
        return (self.loader.step - (self._before is not None)) * self.passes + self._done

    def __iter__(self) -> Iterator[Pass]:
        _draw_as_a_dataloader_does()
        yield from self._rest_of_generation()  # there is one if a callback has ended the last epoch early
        batches = super().__iter__()
        while True:
            before = Mark(self.loader)
            if (prompts := next(batches, None)) is None:
                return
            if len(prompts) != (wanted := _prompts_in_generation(self._trainer)):
                raise ConfigError(f'This generation has {len(prompts)} of {wanted} prompts. Use last="drop".')
            self._rows, self._before = _own_part(self._trainer, prompts, self._trainer.num_generations), before
            yield from self._rest_of_generation()

    def _rest_of_generation(self) -> Iterator[Pass]:
        while self._before is not None:
            rows = Pass(self._rows, self.step)
            self._done = (self._done + 1) % self.passes
            if not self._done:
                self._before = None
            yield rows

    def state(self) -> tuple[dict[str, Any], Progress]:
        """A checkpoint has no completions, so a loader that is within a generation must serve its prompts again."""
        args, trained = self._trainer.args, self.buffer.trained(self._done)
        progress = Progress(1, self._done, args.steps_per_generation, args.generation_batch_size, trained)
        return self._before.state() if self._before else self.loader.state_dict(), progress


class PromptEvaluation(EvaluationBatches):
    """A loader of any batch size is cut into batches of at most `per_device_eval_batch_size` completions on a rank.

    TRL needs as many on every rank. Prompts that do not divide so are all repeated alike, and still count once.
    """

    def __init__(self, trainer: Any, loader: Loader) -> None:
        super().__init__(loader, dict, trainer.accelerator, 1, peers_of(trainer), True)
        self._trainer, self._prompts = trainer, 0  # in the current batch
        self._most, self._least = _eval_sizes(trainer)

    def __len__(self) -> int:
        size, rows, batches = settings_of(self.loader).batch_size, rows_in_epoch(self.loader), len(self.loader)
        if size is None or rows is None or self.loader._request.rules.chooses_rows:
            raise TypeError("The number of batches is not known until the data is read.")
        full, rest = divmod(min(rows, batches * size), size)
        return full * len(list(self._cuts(size))) + len(list(self._cuts(rest)))

    def __iter__(self) -> Iterator[list[Row]]:
        _draw_as_a_dataloader_does()
        self.loader.seek(0)
        check_ranks_agree(self.loader)
        for batch in self.loader:
            rest = prompts_in(self._trainer, self.loader, batch)
            for size in self._cuts(len(rest)):
                prompts, rest = rest[:size] * (math.lcm(size, self._least) // size), rest[size:]
                self._prompts, self.rows = size, self.rows + size
                yield _own_part(self._trainer, prompts, self._trainer.num_generations_eval)

    def _cuts(self, prompts: int) -> Iterator[int]:
        while prompts:
            size = max(n for n in range(1, min(prompts, self._most) + 1) if math.lcm(n, self._least) <= self._most)
            prompts -= size
            yield size

    def gather(self, tensors: Any) -> Any:
        return self._accelerator.gather(tensors)

    def score(self, prediction_step: Any) -> Any:
        """TRL would weigh all batches alike. Here a mean weighs as much as the prompts that it is over."""
        trainer = self._trainer
        scored: dict[str, float] = {}  # the share of the completions that a mean of rewards is over
        calculate = trainer._calculate_rewards

        def calculate_rewards(*args: Any, **kwargs: Any) -> Any:
            rewards = calculate(*args, **kwargs)  # [all ranks' completions, functions], and NaN where one gave None
            given = ~rewards.isnan()
            names = [f"rewards/{name}/mean" for name in trainer.reward_func_names]
            scored.update(zip(names, given.float().mean(0).tolist(), strict=True))
            scored["reward"] = float(given.any(1).float().mean())
            return rewards

        with changed(trainer, {"_calculate_rewards": calculate_rewards}):
            loss, *outputs = prediction_step()
        noted = trainer._metrics["eval"]  # num_tokens is a count of the training so far
        means = [(name, mean) for name in list(noted) if name != "num_tokens" for mean in noted.pop(name)]
        for name, mean in [("loss", float(loss)), *means]:
            self.add(name, mean, 0 if math.isnan(mean) else self._prompts * scored.get(name, 1))
        return loss, *outputs
