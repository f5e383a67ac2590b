"""Which of TRL's trainers take a Loader, and what SFTTrainer and DPOTrainer need before they can."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from plait.errors import ConfigError
from plait.loader.loader import Loader
from plait.rows.conventions import IGNORED
from plait.torch.compatibility import require
from plait.torch.settings import TRL, check_settings

# The trainers that take a Loader, and what plait needs of each. DPOTrainer got _compute_loss with its stacked batches.
_HOOKS = {"SFTTrainer": ("_prepare_dataset",), "DPOTrainer": ("_prepare_dataset", "_compute_loss")}
_GENERATING = ("GRPOTrainer", "RLOOTrainer", "GMPOTrainer")  # the last is GRPO with another loss
_HOOKS |= dict.fromkeys(_GENERATING, ("_calculate_rewards", "_generate_and_score_completions"))

_DEFAULT_LENGTH = 1024

_SIDES = ("chosen", "rejected")
_PAIRED = ("input_ids", "attention_mask", "completion_mask")


def trl_base(trainer: object) -> Any:
    """The class of TRL's that `trainer` inherits from, if any."""
    return next((each for each in type(trainer).__mro__ if each.__module__.startswith("trl.")), None)


def generates(base: Any) -> bool:
    """Whether it takes prompts, and samples their completions."""
    return base is not None and base.__name__ in _GENERATING


def check_trainer(base: Any) -> None:
    """TRL's other subclasses of these, such as GKDTrainer, need other batches."""
    if base.__name__ not in _HOOKS:
        raise ConfigError(
            f"Of TRL's trainers, only {', '.join(_HOOKS)} take a Loader. Give {base.__name__} a dataset of the "
            "datasets library."
        )
    require("trl", base, _HOOKS[base.__name__])


def asked_length(config: Any) -> int | None:
    """The max_length that the user has set. TRL's default is not a wish to cut the rows that the dataset has made."""
    length: int | None = getattr(config, "max_length", None)
    # A field that was left out holds the class's own object, and a 1024 that the user wrote is another object.
    return None if length == _DEFAULT_LENGTH and length is getattr(type(config), "max_length", None) else length


def check(base: Any, config: Any, arguments: Mapping[str, Any], loader: Loader, use: str) -> None:
    check_trainer(base)
    if generates(base):  # their settings concern the completions, and their shuffle_dataset is on by default
        return
    given = {**(vars(config) if config else {}), "max_length": asked_length(config), **arguments}
    check_settings(TRL, given, loader, use, base.__name__ == "DPOTrainer")


def stand_in() -> Any:
    """What TRL's constructors get in a Loader's place: they accept only their own datasets, and look at a row.

    The row is a chat, so that SFTTrainer makes the template's end of a turn a stop token of the model that it saves.
    """
    row = {"messages": [{"role": "user", "content": ""}], "input_ids": [0], "labels": [0]}
    return sys.modules["datasets"].Dataset.from_list([row])


def check_length(inputs: Mapping[str, Any], config: Any) -> None:
    """For what `check` cannot foresee: an evaluation's rows, and a collate of the user's."""
    if (limit := asked_length(config)) is None:
        return
    mask, width = inputs.get("attention_mask"), inputs["input_ids"].shape[-1]
    longest = int(mask.sum(-1).max()) if mask is not None and mask.ndim == 2 else inputs.get("max_length_q", width)
    if longest > limit:
        raise ConfigError(
            f"max_length={limit} cannot cut a Loader's row of {longest} tokens. Set it to None, or cut with "
            "chat(max_length=)."
        )


def stack_pairs(batch: Mapping[str, Any], model_columns: Collection[str]) -> dict[str, Any]:
    """The batch as DPOTrainer takes it: all chosen rows, then all rejected rows, with a mask of the responses."""
    if all(name in batch for name in _PAIRED):  # TRL's own collator made it
        return dict(batch)
    names = [f"{side}_{name}" for side in _SIDES for name in ("input_ids", "attention_mask", "labels")]
    if missing := [name for name in names if not isinstance(batch.get(name), torch.Tensor)]:
        raise ConfigError(
            f"DPOTrainer needs {missing} as tensors. Call chat() for each side and rename its input_ids and labels, "
            'and give the Loader format="torch" and collate=plait.Pad(pad_id).'
        )
    if others := [name for name in batch if name in model_columns]:
        raise ConfigError(
            f"The model takes {others}, but DPOTrainer gets only the chosen and the rejected tokens. Leave those "
            "columns out with select_columns, or stack the pairs yourself in collate."
        )
    width = max(batch[name].shape[1] for name in names)

    def stacked(name: str, padding: int) -> torch.Tensor:
        sides = (batch[f"{side}_{name}"] for side in _SIDES)
        return torch.cat([torch.nn.functional.pad(each, (0, width - each.shape[1]), value=padding) for each in sides])

    responses = stacked("labels", IGNORED).ne(IGNORED).long()
    return dict(zip(_PAIRED, (stacked("input_ids", 0), stacked("attention_mask", 0), responses), strict=True))


def pair_weight(metric: str, batch: Mapping[str, Any]) -> int:
    """How many tokens or pairs of this batch DPOTrainer's `metric` is the mean of."""
    chosen, rejected = (int(side.sum()) for side in batch["completion_mask"][:, 1:].chunk(2))
    tokens = {
        "entropy": chosen + rejected,
        "logits/chosen": chosen,
        "logits/rejected": rejected,
        "mean_token_accuracy": chosen,
    }
    return tokens.get(metric, len(batch["input_ids"]) // 2)


@contextmanager
def rank_by_rank(accelerator: Any) -> Iterator[None]:
    """Keeps TRL from averaging its metrics over the ranks, which needs as many rows on each and counts padding."""
    accelerator.gather = accelerator.gather_for_metrics = lambda tensor: tensor
    try:
        yield
    finally:
        del accelerator.gather, accelerator.gather_for_metrics
