"""Turning a Loader's batch into the arguments of the Trainer's model, so that the loss is that of each document."""

from __future__ import annotations

import inspect
import numbers
import sys
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from plait.core import Op
from plait.errors import ConfigError
from plait.loader.loader import Loader
from plait.rows.conventions import BOUNDARIES, IGNORED, SHIFTED, USE_CACHE, VALID, are_unshifted
from plait.tools.documents import VARLEN, is_packed, varlen_arguments
from plait.torch import trl

# Other layers, such as convolutions and linear attention, reach past a document's start whatever the mask.
_MASKED_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}

_Base: Any = transformers.Trainer  # its methods are only partly typed


def model_inputs(trainer: Any, loader: Loader, batch: Any) -> dict[str, Any]:
    if not isinstance(batch, Mapping):
        raise ConfigError(f"The Trainer needs each batch as a dict, not {type(batch).__name__}.")
    columns = _model_columns(trainer)
    if trainer._on_pairs:
        batch, columns = trl.stack_pairs(batch, columns), [*columns, "completion_mask"]
    batch = _with_labels(trainer, {name: value for name, value in batch.items() if name not in (VALID, USE_CACHE)})
    batch = _with_attention_mask(trainer, batch, columns)
    pipeline, has_documents = loader._position.epoch.pipeline, VARLEN[0] in batch or is_packed(batch)
    is_shifted = batch.pop(SHIFTED, None) is not None or (
        pipeline.traits.meaning.labels == "next" and _is_shifted(batch)
    )
    if not has_documents:
        _refuse_lost_boundaries(pipeline, batch)
    added = _kept_apart(trainer, batch, columns) if has_documents else {}
    if isinstance(batch.get("labels"), torch.Tensor) and is_causal(trainer):
        added |= _shifted(trainer, batch["labels"], columns) if is_shifted else _masked(batch, has_documents)
    inputs = {name: value for name, value in batch.items() if name in columns or not trainer.args.remove_unused_columns}
    if not any(isinstance(value, torch.Tensor) for name, value in inputs.items() if name != "labels"):
        main = getattr(model_of(trainer), "main_input_name", None)
        raise ConfigError(
            f'None of {list(batch)} is a tensor that the model takes as input. Give the Loader format="torch" and, '
            "unless the rows are packed, collate=plait.Pad(pad_id)."
            + (f" The model needs {main!r}: make that with map." if main and main not in batch else "")
        )
    return inputs | added


def check_has_labels(trainer: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """For training, where a language model's own loss is used."""
    if "labels" not in inputs and not trainer._on_pairs and is_causal(trainer) and uses_models_loss(trainer):
        raise ConfigError(
            'The model needs labels, and the batch has none. chat() makes them, and so do pack(labels="next") and '
            "collate=plait.Flatten()."
        )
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


def model_of(trainer: Any) -> Any:
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    return model.get_base_model() if hasattr(model, "get_base_model") else model  # that is PEFT's


def is_causal(trainer: Any) -> bool:
    """Whether the model's loss shifts its labels."""
    names = {each.__name__ for each in type(model_of(trainer)).__mro__}
    return bool(trainer._loss_shifts_labels) or not names.isdisjoint(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())


def uses_models_loss(trainer: Any) -> bool:
    own = type(trainer).compute_loss.__module__.startswith(("transformers.", "trl.", "plait."))
    return own and trainer.compute_loss_func is None


def _with_labels(trainer: Any, batch: dict[str, Any]) -> dict[str, Any]:
    """`label` and `label_ids` become `labels`, as in transformers' own collators."""
    name = next((name for name in ("label", "label_ids") if name in batch), None)
    if name is None or name in inspect.signature(model_of(trainer).forward).parameters:
        return batch
    label = batch.pop(name)
    if "labels" in batch:
        return batch
    if isinstance(label, torch.Tensor):
        return batch | {"labels": label.float() if label.is_floating_point() else label.long()}
    if is_causal(trainer) or all(each is None for each in label):  # it is not this model's, or is left to predict
        return batch
    if isinstance(label[0], numbers.Number):
        raise ConfigError(f'The column {name!r} is no tensor. Give the Loader format="torch".')
    raise ConfigError(f"The column {name!r} must hold numbers, not {label!r:.80}. Turn it into those with map.")


def _with_attention_mask(trainer: Any, batch: dict[str, Any], columns: list[str]) -> dict[str, Any]:
    """`Pad` names the mask of a waveform or a spectrogram after its column. Unused, it would leave padding as sound."""
    model = model_of(trainer)
    name = f"{getattr(model, 'main_input_name', '')}_mask"
    if name not in batch or name in columns or "attention_mask" in batch or "attention_mask" not in columns:
        return batch
    mask = batch.pop(name)
    # Those wav2vec 2.0 models that have group norm were trained without a mask, and their processors give none.
    return batch if getattr(model.config, "feat_extract_norm", None) == "group" else batch | {"attention_mask": mask}


def _is_shifted(batch: dict[str, Any]) -> bool:
    """For labels="next" through a collate of the user's own, which may have made other labels."""
    ids, labels = batch.get("input_ids"), batch.get("labels")
    if not (isinstance(ids, torch.Tensor) and isinstance(labels, torch.Tensor)):
        return False
    return ids.shape == labels.shape and not are_unshifted(ids, labels)


def _refuse_lost_boundaries(pipeline: Op, batch: dict[str, Any]) -> None:
    if not batch.keys().isdisjoint(BOUNDARIES) or getattr(batch.get("attention_mask"), "ndim", 0) > 2:
        return
    if any(op.traits.meaning.boundaries for _, chain in pipeline.walk() for op in chain):
        raise ConfigError(
            "These rows were packed with boundaries, but the batch lacks position_ids, so the documents of a row would "
            "see each other. Keep all the columns that pack makes. To let them, use pack(boundaries=False)."
        )


def _masked(batch: dict[str, Any], has_documents: bool) -> dict[str, Any]:
    """The model takes no loss_mask, and labels that were made after `pack` know nothing of its boundaries."""
    labels = batch["labels"]
    for marker in map(batch.get, ["loss_mask", *BOUNDARIES] if has_documents else ["loss_mask"]):
        if isinstance(marker, torch.Tensor) and marker.shape == labels.shape:
            labels = labels.masked_fill(marker == 0, IGNORED)  # each is 0 at some tokens that are no targets
    if isinstance(mask := batch.get("attention_mask"), torch.Tensor) and mask.shape == labels.shape:
        follows_padding = torch.nn.functional.pad(mask[..., :-1] == 0, (1, 0))
        labels = labels.masked_fill(follows_padding, IGNORED)  # padding on the left predicts no token
    return {"labels": labels}


def _shifted(trainer: Any, labels: torch.Tensor, columns: list[str]) -> dict[str, Any]:
    """For labels that are shifted already. A loss of the user's own gets them as they are."""
    added = {SHIFTED: labels} if "kwargs" in columns and trainer.label_smoother is None else {}
    # A loss that takes no shift_labels, such as the smoothed one, then lacks only each row's last target.
    if uses_models_loss(trainer) or (trainer.label_smoother is not None and trainer.compute_loss_func is None):
        added["labels"] = torch.nn.functional.pad(labels[..., :-1], (1, 0), value=IGNORED)
    return added


def _kept_apart(trainer: Any, batch: dict[str, Any], columns: list[str]) -> dict[str, Any]:
    """The arguments with which no document sees another. It takes out those with which they would."""
    model = model_of(trainer)
    config = model.config.get_text_config() if isinstance(model, transformers.PreTrainedModel) else None
    is_flash = "flash" in (getattr(config, "_attn_implementation", None) or "")
    if reason := _why_they_mix(trainer, model, config, columns, is_flash):
        raise ConfigError(
            f"{type(model).__name__} {reason}, so the documents of a row would see each other. Give it a row for each "
            "with collate=plait.Pad(pad_id) and no pack. To let them, use pack(boundaries=False) without Flatten."
        )
    if getattr(batch.get("attention_mask"), "ndim", 0) == 2:
        del batch["attention_mask"]
    given = {name: batch.pop(name) for name in VARLEN if name in batch}
    is_flat = len(batch.get("position_ids", [0])) == 1
    added = {USE_CACHE: False} if USE_CACHE in columns else {}
    if VARLEN[0] in columns or ("kwargs" in columns and (is_flash or is_flat)):
        return added | (given or varlen_arguments(batch["position_ids"]))
    return added


def _why_they_mix(trainer: Any, model: Any, config: Any, columns: list[str], is_flash: bool) -> str | None:
    if "segment_ids" in columns or VARLEN[0] in columns:
        return None
    if config is None:  # a model of the user's own is trusted with what it is given
        return None if "position_ids" in columns or not trainer.args.remove_unused_columns else "takes no position_ids"
    if "position_ids" not in columns:
        return "takes no position_ids"
    if layers := set(getattr(config, "layer_types", None) or ()) - _MASKED_LAYERS:
        return f"has {min(layers)} layers"
    if is_flash or (config.model_type not in MODEL_FOR_MASKED_LM_MAPPING_NAMES and _masks_by_position(model)):
        return None
    return "makes its attention mask without the position_ids"


def _masks_by_position(model: Any) -> bool:
    """transformers' create_causal_mask finds the documents. No attribute says whether a model uses it."""
    parts = {type(each) for each in (model, model.base_model, model.get_decoder())}
    theirs = transformers.PreTrainedModel.__mro__, transformers.GenerationMixin.__mro__
    modules = {base.__module__ for part in parts for base in set(part.__mro__).difference(*theirs)}
    return any(hasattr(sys.modules.get(name), "create_causal_mask") for name in modules)
