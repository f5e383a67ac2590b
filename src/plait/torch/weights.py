"""Weighing each forward pass's loss, so that an optimizer step has the gradient of one big batch.

The Trainer does that only for a loss that divides by `num_items_in_batch`, and cannot tell which do: most models take
the argument, and many ignore it. So each pass is given its own count, which makes either kind a mean. That mean is
then multiplied by the pass's share of the step.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from plait.rows.conventions import IGNORED, SHIFTED
from plait.torch.inputs import is_causal, model_of, uses_models_loss


class Share(NamedTuple):
    rows: int
    items: int
    weight: float


def items_in(trainer: Any, inputs: Mapping[str, Any], rows: int) -> int:
    """What the loss is the mean over: the targets where the labels can mask some, or else the rows."""
    labels = inputs.get("labels")
    if not isinstance(labels, torch.Tensor) or (labels.ndim == 1 and labels.is_floating_point()) or _ctc(trainer):
        return rows
    return int(inputs.get(SHIFTED, labels[..., 1:] if is_causal(trainer) else labels).ne(IGNORED).sum())


def _ctc(trainer: Any) -> str | None:
    """How a CTC model reduces its rows' losses: "mean" or "sum"."""
    model = model_of(trainer)
    is_ctc = any(each.__name__.endswith("ForCTC") for each in type(model).__mro__) and uses_models_loss(trainer)
    return getattr(getattr(model, "config", None), "ctc_loss_reduction", None) if is_ctc else None


def shares_of(trainer: Any, batches: Sequence[Mapping[str, Any]], rows: Sequence[int]) -> list[Share]:
    """For this rank's batches of one optimizer step. Every rank must call it."""
    args, items = trainer.args, [items_in(trainer, *each) for each in zip(batches, rows, strict=True)]
    if _ctc(trainer) == "sum":  # only the averaging of the ranks' gradients must be undone
        return [Share(count, 1, args.world_size / trainer.get_tp_size()) for count in rows]
    total: float = sum(items)
    if args.average_tokens_across_devices and args.world_size > 1:
        total = int(trainer.accelerator.reduce(torch.tensor(total, device=args.device), "sum")) / args.world_size
    total /= trainer.get_cp_size()  # each such rank counts whole rows, but has the loss of its part of them
    return [Share(count, each, each / total if each else 0) for count, each in zip(rows, items, strict=True)]


def own_count(share: Share, usual: Any) -> Any:
    """The pass's `num_items_in_batch`, shaped as the Trainer's: DataParallel takes one for each of its devices."""
    if not isinstance(usual, torch.Tensor):
        return None if usual is None else max(share.items, 1)
    return torch.full(usual.shape, max(share.items, 1) / usual.numel(), device=usual.device)


@contextmanager
def weighed(trainer: Any, share: Share) -> Iterator[None]:
    """The weight goes around `compute_loss`, which may be a subclass's, and the Trainer's own scaling is off."""
    mean = trainer.compute_loss

    def compute_loss(*args: Any, **kwargs: Any) -> Any:
        loss = mean(*args, **kwargs)
        return (loss if share.items else loss.nan_to_num()) * share.weight  # a mean over nothing is not a number

    changes = {"compute_loss": compute_loss, "loss_is_scaled_for_ga": True, "current_gradient_accumulation_steps": 1}
    with changed(trainer, changes), changed(trainer.args, {"average_tokens_across_devices": False}):
        yield


@contextmanager
def changed(owner: object, changes: Mapping[str, Any]) -> Iterator[None]:
    """Gives `owner` these attributes for a while."""
    attributes = vars(owner)
    before = {name: attributes[name] for name in changes if name in attributes}
    attributes.update(changes)
    try:
        yield
    finally:
        for name in changes:
            del attributes[name]
        attributes.update(before)
