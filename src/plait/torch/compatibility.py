"""What the Trainer assumes of the classes that it inherits from: their private methods and their arguments."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from plait.errors import ConfigError

_TESTED = {"transformers": "5.27", "trl": "1.21", "sentence_transformers": "6.3"}


def require(package: str, owner: object, names: Iterable[str]) -> None:
    """An override of a method that is gone would never be called, and a resume would then replay the data."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise ConfigError(
            f"plait.torch.Trainer cannot work with {package} {sys.modules[package].__version__}, whose trainer has no "
            f"{', '.join(missing)}. It is tested with {package} {_TESTED[package]}: "
            f'pip install "{package}=={_TESTED[package]}.*".'
        )


def positional_names(bases: Sequence[type[Any]]) -> list[str]:
    """The parameters of the first constructor that names any, since one that does not only passes them on."""
    for base in bases:
        parameters = list(inspect.signature(base.__init__).parameters.values())[1:]
        if names := [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]:
            return names
    return []
