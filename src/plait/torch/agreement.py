"""Whether a loader's ranks and batches are the ones that the Trainer counts on."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from plait.errors import ConfigError
from plait.loader.loader import Loader
from plait.torch.hosting import check_ranks, settings_of
from plait.torch.settings import TRANSFORMERS, check_settings


def peers_of(trainer: Any) -> int:
    """How many ranks run the same rows. In Accelerate's, transformers' and DeepSpeed's meshes they are neighbours."""
    return int(trainer.get_tp_size() * trainer.get_cp_size())


def check_loader(trainer: Any, loader: Loader, use: str) -> None:
    """`use` is "train" or "eval"."""
    if use == "eval" and loader is trainer.train_dataset:
        raise ConfigError("Evaluating would move the training loader. Make a second Loader for it.")
    if use == "eval" and settings_of(loader).endless:
        raise ConfigError("An evaluation of this loader would never end. Leave out repeat(), or pass steps=.")
    check_settings(TRANSFORMERS, _settings(trainer), loader, use, trainer._on_pairs)
    if trainer._on_pairs and trainer.get_cp_size() > 1:
        raise ConfigError("DPOTrainer's loss needs whole responses, which context parallelism splits. Set cp_size=1.")


def check_batches(trainer: Any, loader: Loader, use: str) -> None:
    """For a trainer that makes one forward pass of each batch."""
    args, ours, peers = trainer.args, settings_of(loader), peers_of(trainer)
    ranks = args.world_size // peers
    advice = "Make it after the TrainingArguments; with a mesh, see data_parallel."
    check_ranks(loader, ranks, args.process_index // peers, advice)
    rows, is_split = getattr(args, f"{use}_batch_size"), args.accelerator_config.split_batches
    if ours.batch_size is None:  # the loader alone decides the sizes
        if uneven := [size for size in loader._request.rows if size % ranks]:
            raise ConfigError(f"The Trainer needs equal parts, but {uneven[0]} rows do not divide among {ranks} ranks.")
    elif ours.batch_size != (wanted := rows if is_split else rows * ranks):
        raise ConfigError(
            f"The loader's global batch has {ours.batch_size} rows, but per_device_{use}_batch_size makes it {wanted} "
            f"{'with split_batches' if is_split else f'on {ranks} rank(s)'}. Make them agree; gradient accumulation "
            "comes on top."
        )
    if (ours.last == "keep" and ranks > 1) or (ours.last == "pad" and use == "train"):
        last = "drop" if use == "train" else "pad"
        raise ConfigError(f'The Trainer cannot {use} on last="{ours.last}" here. Give the Loader last="{last}".')


def _settings(trainer: Any) -> dict[str, Any]:
    """Those in force, which `accelerate launch` may have set where the arguments do not."""
    deepspeed = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    # sentence-transformers' collator is used. On several ranks it turns on drop_last itself, so that none is left idle.
    exempt = ["data_collator", "dataloader_drop_last"] if trainer.args.world_size > 1 else ["data_collator"]
    return {
        **vars(trainer.args),
        **trainer._preparers,
        **dict.fromkeys(exempt if trainer._embeds else []),
        **dict.fromkeys(["accelerator_config"] if trainer._generates else []),  # prompts are no tensors to be copied
        "parallelism_config": trainer.accelerator.parallelism_config,
        "deepspeed": getattr(deepspeed, "deepspeed_config", None),
        "distributed_config": getattr(getattr(trainer.model, "config", None), "distributed_config", None),
    }


def check_context_parallel(inputs: Mapping[str, Any]) -> None:
    """Context parallelism drops the attention mask, so that each token sees all that comes before it in its row."""
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    real = mask.bool() if mask is not None and mask.ndim == 2 else None
    if real is not None and (real[:, 1:] & ~real[:, :-1]).any():
        raise ConfigError('With context parallelism, tokens would see the padding before them. Use Pad(side="right").')
    if positions is not None:
        starts = positions[..., 1:] == 0
        if (starts if real is None else starts & real[:, 1:]).any():
            raise ConfigError(
                "With context parallelism, the documents of a packed or flattened row would see each other. Give each "
                "its own row with collate=plait.Pad(pad_id), allow it with pack(boundaries=False), or set cp_size=1."
            )
