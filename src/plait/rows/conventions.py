"""What training code expects of a batch's columns."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from plait.errors import ConfigError

IGNORED = -100  # the label that PyTorch's and Hugging Face's losses leave out
VALID = "_valid"  # the column in which last="pad" marks the real rows
BOUNDARIES = ("position_ids", "segment_ids")  # the columns in which `pack` marks the documents of a row
# Hugging Face's causal models shift `labels`, unless they get this too. In a batch it is `labels` under another name.
SHIFTED = "shift_labels"
# With a cache, which is their default, those models let the documents of a row see each other.
USE_CACHE = "use_cache"


def are_unshifted(input_ids: Any, labels: Any) -> bool:
    """Whether each target lies at its own token, and not at the one before. They are arrays or tensors of one shape."""
    is_ignored = labels == IGNORED
    as_next = (is_ignored[..., :-1] | (labels[..., :-1] == input_ids[..., 1:])).all()
    return bool((is_ignored | (labels == input_ids)).all() and not as_next)


def refuse_other_masks(columns: Collection[str]) -> None:
    """TRL's masks say which tokens are trained, but only some of its settings apply them."""
    masks = [name for name in ("assistant_masks", "completion_mask") if name in columns]
    if masks and "labels" not in columns and "loss_mask" not in columns:
        raise ConfigError(
            f'To train only on the tokens that {masks[0]!r} marks, call rename_columns({{"{masks[0]}": "loss_mask"}}) '
            'first. To train on all, leave it out with select_columns, or with pack(columns=["input_ids"]).'
        )
