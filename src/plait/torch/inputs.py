"""Turning a Loader's batch into the arguments of the Trainer's model."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from plait.errors import ConfigError
from plait.rows.conventions import VALID
from plait.tools.flatten import BOUNDARIES
from plait.torch import trl

# Other layers, such as convolutions and linear attention, reach past a document's start whatever the mask.
_MASKED_LAYERS = {"full_attention", "sliding_attention"}

_Base: Any = transformers.Trainer  # its methods are only partly typed


def model_inputs(trainer: Any, batch: Any) -> dict[str, Any]:
    if not isinstance(batch, Mapping):
        raise ConfigError(f"The Trainer needs each batch as a dict, not {type(batch).__name__}.")
    columns = _model_columns(trainer)
    if trainer._on_pairs:
        batch, columns = trl.stack_pairs(batch, columns), [*columns, "completion_mask"]
    if BOUNDARIES[0] in batch:
        _check_flattened(trainer, columns)
    if "kwargs" in columns:  # flash attention gets the documents' boundaries through these
        columns = [*columns, *BOUNDARIES]
    wanted = columns if trainer.args.remove_unused_columns else batch
    inputs = {name: value for name, value in batch.items() if name in wanted and name != VALID}
    if not any(isinstance(value, torch.Tensor) for value in inputs.values()):
        raise ConfigError(
            f'None of {list(batch)} is a tensor that the model takes. Give the Loader format="torch" '
            "and, unless the rows are packed, collate=plait.Pad(pad_id)."
        )
    if trainer._trl and not trainer._on_pairs and not {"input_ids", "labels"} <= set(inputs):
        raise ConfigError("SFTTrainer needs input_ids and labels. Use chat(), or tokenize() with plait.Flatten().")
    return inputs


def _model_columns(trainer: Any) -> list[str]:
    if not trainer._trl:
        trainer._set_signature_columns_if_needed()
        return trainer._signature_columns or []
    # TRL's own list names what its collator takes, and not what the model does.
    theirs, trainer._signature_columns = trainer._signature_columns, None
    _Base._set_signature_columns_if_needed(trainer)
    names, trainer._signature_columns = trainer._signature_columns, theirs
    return names or []


def _check_flattened(trainer: Any, columns: list[str]) -> None:
    """Warns where a model would let the documents of one row see each other."""
    config = getattr(trainer.model, "config", None)
    config = config.get_text_config() if isinstance(config, transformers.PreTrainedConfig) else None
    if "position_ids" not in columns and BOUNDARIES[0] not in columns:
        reason = "takes no position_ids"
    elif layers := set(getattr(config, "layer_types", None) or ()) - _MASKED_LAYERS:
        reason = f"has {min(layers)} layers"
    elif trainer.args.use_cache and not trainer._trl:  # TRL turns it off
        reason = "runs with use_cache=True"
    else:
        return
    warnings.warn(
        f"This model {reason}, so the documents of a flattened batch may see each other. "
        "Use collate=plait.Pad(pad_id).",
        stacklevel=1,
    )
