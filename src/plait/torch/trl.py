"""What TRL's SFTTrainer and DPOTrainer need before they can take their batches from a Loader."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from plait.errors import ConfigError
from plait.rows.conventions import IGNORED

DEFAULT_MAX_LENGTH = 1024

_PACK = 'Use pack(length, method="best_fit", columns=["input_ids", "labels"], boundaries=True).'
_LABELS = "The batches' labels decide, and chat() labels only the responses."

# Settings with which TRL prepares a dataset: the values that ask for nothing, and what to do instead.
_REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "assistant_only_loss": ((False,), _LABELS),
    "chat_template_path": ((), "Set the tokenizer's chat_template, and give that tokenizer to chat()."),
    "completion_only_loss": ((), _LABELS),
    "dataset_num_proc": ((), "A Loader has threads of its own; see also map(processes=)."),
    "dataset_text_field": (("text",), "Use tokenize(column=)."),
    "eval_packing": ((False,), _PACK),
    "formatting_func": ((), "Format the rows with map(), before tokenize() or chat()."),
    "max_length": ((DEFAULT_MAX_LENGTH,), "Use chat(max_length=), pack(length) or Pad(length=, truncate=)."),
    "packing": ((False,), _PACK),
    "packing_strategy": (("bfd",), _PACK),
    "pad_to_multiple_of": (("auto",), "Use collate=plait.Pad(pad_id, multiple=)."),
    "padding_free": ((False,), "For SFTTrainer, use collate=plait.Flatten()."),
    "precompute_ref_batch_size": ((), "The reference model runs on each batch."),
    "precompute_ref_log_probs": ((False,), "The reference model, or a PEFT model's base, runs on each batch."),
    "shuffle_dataset": ((False,), "Use shuffle()."),
    "truncation_mode": (("keep_start",), 'Use chat(truncate="left").'),
}
# The other settings have their effect on a training dataset that is not a Loader.
FOR_EVALUATION = ("eval_packing", "precompute_ref_log_probs")

_SIDES = ("chosen", "rejected")
_PAIRED = ("input_ids", "attention_mask", "completion_mask")


def trl_base(trainer: object) -> Any:
    """The class of TRL's that `trainer` inherits from, with SFTTrainer and DPOTrainer before their subclasses."""
    bases = [each for each in type(trainer).__mro__ if each.__module__.startswith("trl.")]
    return next((each for each in bases if each.__name__ in ("SFTTrainer", "DPOTrainer")), bases[0] if bases else None)


def refuse_ignored(settings: Mapping[str, Any]) -> None:
    for name, (harmless, instead) in _REFUSED.items():
        if settings.get(name) not in (None, *harmless):
            raise ConfigError(f"{name}={settings[name]!r} cannot work with a Loader. Leave it out. {instead}")


def stand_in() -> Any:
    """TRL's constructors accept only a training dataset of the datasets library, and look at its first row."""
    return sys.modules["datasets"].Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]})


def stack_pairs(batch: Mapping[str, Any]) -> dict[str, Any]:
    """The batch as DPOTrainer takes it: all chosen rows, then all rejected rows, with a mask of the responses."""
    if all(name in batch for name in _PAIRED):  # TRL's own collator made it
        return dict(batch)
    names = [f"{side}_{name}" for side in _SIDES for name in ("input_ids", "attention_mask", "labels")]
    if missing := [name for name in names if not isinstance(batch.get(name), torch.Tensor)]:
        raise ConfigError(
            f"DPOTrainer needs {missing} as tensors. Call chat() for each side and rename its input_ids and labels, "
            'and give the Loader format="torch" and collate=plait.Pad(pad_id).'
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
