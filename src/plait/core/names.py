"""The names of a mix's sources. They are text, and a value that `partition` gives stands for its text."""

from __future__ import annotations

import datetime
import json
from collections.abc import Mapping
from numbers import Integral
from typing import Any, TypeVar

from plait.errors import ConfigError

T = TypeVar("T")


def _source_name(value: Any) -> Any:
    """As a recipe would write it: 2024, true, null, 2024-05-01, or two quotes for empty text. Any other is kept."""
    if value is None or isinstance(value, bool) or (isinstance(value, str) and not value):
        return json.dumps(value)
    return str(value) if isinstance(value, Integral | datetime.date) else value


def by_name(given: Mapping[Any, T]) -> dict[Any, T]:
    values: dict[Any, Any] = {}
    for value in given:
        if (other := values.setdefault(name := _source_name(value), value)) is not value:
            raise ConfigError(f"{other!r} and {value!r} would both be the source {name!r}. Give one another name.")
    return {name: given[value] for name, value in values.items()}
