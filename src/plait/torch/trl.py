"""What TRL's SFTTrainer and DPOTrainer need before they can take their batches from a Loader."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from plait.errors import ConfigError
from plait.loader.loader import Loader
from plait.rows.conventions import IGNORED
from plait.torch.compatibility import require

# The trainers that take a Loader, and what plait needs of each. DPOTrainer got _compute_loss with its stacked batches.
_HOOKS = {"SFTTrainer": ("_prepare_dataset",), "DPOTrainer": ("_prepare_dataset", "_compute_loss")}

_PACK = 'Use pack(length, method="best_fit", columns=["input_ids", "labels"], boundaries=True).'
_LABELS = "The batches' labels decide, and chat() labels only the responses."

# Settings with which TRL prepares a dataset: the values that ask for nothing, and what to do instead.
_REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "assistant_only_loss": ((False,), _LABELS),
    "chat_template_path": ((), "Set the tokenizer's chat_template, and give that tokenizer to chat()."),
    "completion_only_loss": ((), _LABELS),
    "dataset_num_proc": ((), "A Loader has threads of its own; see also map(processes=)."),
    "dataset_text_field": (("text",), "Use tokenize(column=)."),
    "eos_token": ((), "Set the tokenizer's eos_token, and give that tokenizer to chat() or tokenize()."),
    "eval_packing": ((False,), _PACK),
    "formatting_func": ((), "Format the rows with map(), before tokenize() or chat()."),
    "max_length": ((1024,), "Set it to None, and cut with chat(max_length=) or pack(length)."),
    "packing": ((False,), _PACK),
    "packing_strategy": (("bfd",), _PACK),
    "pad_to_multiple_of": (("auto",), "Use collate=plait.Pad(pad_id, multiple=)."),
    "pad_token": ((), "Use collate=plait.Pad(pad_id)."),
    "padding_free": ((False,), "For SFTTrainer, use collate=plait.Flatten()."),
    "precompute_ref_batch_size": ((), "The reference model runs on each batch."),
    "precompute_ref_log_probs": ((False,), "The reference model, or a PEFT model's base, runs on each batch."),
    "shuffle_dataset": ((False,), "Use shuffle()."),
    "truncation_mode": (("keep_start",), 'Use chat(truncate="left").'),
}

_SIDES = ("chosen", "rejected")
_PAIRED = ("input_ids", "attention_mask", "completion_mask")


def trl_base(trainer: object) -> Any:
    """The class of TRL's that `trainer` inherits from, with SFTTrainer and DPOTrainer before their subclasses."""
    bases = [each for each in type(trainer).__mro__ if each.__module__.startswith("trl.")]
    return next((each for each in bases if each.__name__ in _HOOKS), bases[0] if bases else None)


def check(base: Any, settings: Mapping[str, Any]) -> None:
    """Refuses a trainer that cannot take a Loader, and settings that could only be ignored."""
    if base.__name__ not in _HOOKS:
        raise ConfigError(
            f"Of TRL's trainers, only SFTTrainer and DPOTrainer take a Loader. Give {base.__name__} a dataset of the "
            "datasets library."
        )
    require("trl", base, _HOOKS[base.__name__])
    for name, (harmless, instead) in _REFUSED.items():
        if settings.get(name) not in (None, *harmless):
            raise ConfigError(f"{name}={settings[name]!r} cannot work with a Loader. {instead}")


def loaders_among(base: Any, arguments: Mapping[str, Any]) -> dict[str, Loader]:
    """The constructor's arguments that are Loaders, once the others are checked.

    The settings are not refused if only the evaluation has a Loader, since they have their effect on the training.
    """
    loaders = {name: value for name, value in arguments.items() if isinstance(value, Loader)}
    if "train_dataset" in loaders:
        config = arguments.get("args")
        check(base, {**(vars(config) if config else {}), **arguments})
        if config and hasattr(config, "pad_to_multiple_of"):
            config.pad_to_multiple_of = None  # TRL would turn "auto" into a number, which the next trainer would refuse
    elif loaders:
        check(base, {})
    return loaders


def stand_in() -> Any:
    """What TRL's constructors get in a Loader's place: they accept only their own datasets, and look at a row.

    The row is a chat, so that SFTTrainer makes the template's end of a turn a stop token of the model that it saves.
    """
    row = {"messages": [{"role": "user", "content": ""}], "input_ids": [0], "labels": [0]}
    return sys.modules["datasets"].Dataset.from_list([row])


def check_length(inputs: Mapping[str, Any], max_length: int | None) -> None:
    if max_length is not None and inputs.get("max_length_q", inputs["input_ids"].shape[-1]) > max_length:
        warnings.warn(
            f"TRL's max_length={max_length} does not cut a Loader's rows, and some are longer. Cut them with "
            "chat(max_length=), or set max_length=None to keep them whole.",
            stacklevel=1,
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
