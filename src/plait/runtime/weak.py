"""A map that does not keep its values alive."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class WeakValues(Generic[K, V]):
    """Unlike `weakref.WeakValueDictionary`, it runs no Python code when a value is freed.

    Python ignores an exception in `__del__` or in a weak reference's callback, so a Ctrl-C that lands there is lost.
    """

    def __init__(self) -> None:
        self._references: dict[K, weakref.ref[V]] = {}

    def __setitem__(self, key: K, value: V) -> None:
        # The callback is given the dead reference, which `pop` takes for its default.
        self._references[key] = weakref.ref(value, partial(self._references.pop, key))

    def get(self, key: K) -> V | None:
        reference = self._references.get(key)
        return None if reference is None else reference()

    def values(self) -> list[V]:
        return [value for reference in self._references.copy().values() if (value := reference()) is not None]
