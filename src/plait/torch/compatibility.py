"""What the Trainer assumes of the classes that it inherits from: their private methods and their arguments."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import transformers

from plait.errors import ConfigError

_TESTED = {"transformers": "5.27", "trl": "1.20"}


def require(package: str, owner: object, names: Iterable[str]) -> None:
    """An override of a method that is gone would never be called, and a resume would then replay the data."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise ConfigError(
            f"plait.torch.Trainer cannot work with {package} {sys.modules[package].__version__}, whose trainer has no "
            f"{', '.join(missing)}. It is tested with {package} {_TESTED[package]}: "
            f'pip install "{package}=={_TESTED[package]}.*".'
        )


def by_name(init: Callable[..., None], given: Sequence[Any]) -> dict[str, Any] | None:
    """Names `model, args, data_collator, *rest` for `init`, or gives None if its signature does not name them."""
    parameters = inspect.signature(init).parameters.values()
    order = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD and each.name != "self"]
    if not {"model", "args", "data_collator"} <= set(order):
        return None
    # DPOTrainer's own order is (model, ref_model, args). A call in that order is passed on in it.
    if not (isinstance(given[1], torch.nn.Module) or isinstance(given[2], transformers.TrainingArguments)):
        order = ["model", "args", *order[order.index("data_collator") :]]
    return dict(zip(order, given, strict=False)) if len(given) <= len(order) else None
