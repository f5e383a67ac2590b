"""A Loader's batch as the rows that GRPOTrainer and RLOOTrainer would get from a dataset of the datasets library."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from plait.dataset import Dataset
from plait.errors import ConfigError, DataError, import_extra
from plait.loader.loader import Loader
from plait.rows.conventions import VALID
from plait.torch.hosting import last_batch, settings_of

Row = dict[str, Any]


def stand_in(loader: Loader | None) -> Any:
    """What TRL's constructor gets. If its first prompt is a chat, the template's end of a turn ends each completion."""
    is_chat = loader and any(_is_chat(row.get("prompt")) for row in Dataset(loader._request.pipeline).head(1))
    return sys.modules["datasets"].Dataset.from_list([{"prompt": [{"role": "user", "content": ""}] if is_chat else ""}])


def prompts_in(trainer: Any, loader: Loader, batch: Any) -> list[Row]:
    """The real rows of the loader's latest batch, with Python's values and Pillow's pictures, whatever its format."""
    batch, (count, _) = batch.to_pydict() if isinstance(batch, pa.Table) else batch, last_batch(loader)
    names = [name for name in batch if name != VALID or settings_of(loader).last != "pad"]
    if "prompt" in names:
        _check_prompts(loader, batch["prompt"][:count])
    elif not getattr(trainer, "environment_factories", None):  # an environment may write the prompt
        raise ConfigError(
            f'TRL needs a column "prompt", of texts or of chats, and these rows have {names}. Use rename_columns, or '
            "make it with map. TRL tokenizes it."
        )
    if trainer.args.remove_unused_columns:
        trainer._set_signature_columns_if_needed()
        names = [name for name in names if name in trainer._signature_columns]
    return [{name: _value(name, batch[name][slot]) for name in names} for slot in range(count)]


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and all(isinstance(m, Mapping) and "role" in m for m in prompt)


def _check_prompts(loader: Loader, prompts: Any) -> None:
    """TRL takes all the prompts of a batch to be of the first one's kind."""
    for slot, prompt in enumerate(prompts):
        if not isinstance(prompt, str) and not _is_chat(prompt):
            fault = "is neither a text nor a list of messages with a role. Mend it with map, or use filter."
        elif isinstance(prompt, str) != isinstance(prompts[0], str):
            fault = "is in a batch that has both texts and chats. Make them all of one kind with map."
        else:
            continue
        where = next((each for each in loader.trace() if each["slot"] == slot and each["file"]), None)
        place = f"{where['file']}, row {where['row']}: " if where else ""
        raise DataError(f"{place}The prompt {prompt!r:.80} {fault}")


def _value(column: str, value: Any) -> Any:
    if column == "images" and isinstance(value, list | np.ndarray | torch.Tensor):
        return [_picture(column, each) for each in value]
    return _picture(column, value) if column == "image" else _plain(value)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic | torch.Tensor) else value


def _picture(column: str, value: Any) -> Any:
    """A path, a URL or a picture of Pillow's goes to the model's processor as it is."""
    if isinstance(value, bytes) or (isinstance(value, Mapping) and "bytes" in value):
        raise ConfigError(
            f"TRL needs pictures in {column!r}, and these are still files. Use decode_images({column!r})."
        )
    if not isinstance(value, list | np.ndarray | torch.Tensor):
        return value
    pixels = np.asarray(value)
    if pixels.shape[2:] != (3,) or pixels.dtype.kind not in "iu" or not 0 <= pixels.min() <= pixels.max() <= 255:
        raise ConfigError(
            f"TRL needs pictures in {column!r}, and not {pixels.dtype} arrays of shape {pixels.shape}. Give it those "
            f'of decode_images, in the Loader\'s default format: one in "image", or a list in "images".'
        )
    return import_extra("PIL.Image", "images").fromarray(pixels.astype(np.uint8))
