"""Telling users' functions apart, so that the cache seldom answers one pipeline with another's index.

What this misses is left to the sample that is computed when an index is opened; see `samples`.
"""

from __future__ import annotations

import dis
import math
import os
import re
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import msgspec
import numpy as np
import xxhash

from plait.core import Op
from plait.ops.filter import Filter
from plait.ops.from_iterable import FromIterable
from plait.ops.map import Map

_PLAIN = (str, int, float, complex, range, type(None), np.generic, re.Pattern, os.PathLike)
_MOST_VALUES = 100_000  # that are followed, the nearest first, so that a model cannot crowd out a threshold
_MOST_ITEMS = 1000  # that are followed in one list or dict. Beyond that, only plain data counts.
_MOST_IN_A_MEMBER = 20  # values that are followed from each member of a set, which has no order of its own
_MOST_NUMBERS = 2**22  # of one array


def function_of(op: Op) -> Any:
    """The user's function that an op calls, if any."""
    field = {Map: "fn", Filter: "test", FromIterable: "factory"}.get(type(op))
    return function if field and callable(function := getattr(op, field)) else None


def functions_in(op: Op) -> list[Any]:
    chains = [chain for pipeline in (op, *op.all_sides()) for _, chain in pipeline.walk()]
    return [each for chain in chains for each in map(function_of, chain) if each is not None]


def functions_digest(op: Op) -> str:
    """Follows each function's code and all that it names, but not into the code of installed packages.

    The digest may differ between versions of Python, which costs no more than building the index again.
    """
    functions = functions_in(op)
    homes = {getattr(getattr(each, "func", each), "__module__", None) for each in functions}
    return _Walk(homes).digest(functions)


class _Walk:
    def __init__(self, homes: set[str | None], most_values: int = _MOST_VALUES) -> None:
        self._homes = homes  # the functions' own modules are followed, wherever they are installed
        self._names: set[str] = set()  # that the code so far has used. Only these are looked up in modules.
        self._left = most_values

    def digest(self, start: Any) -> str:
        digest, queue = xxhash.xxh3_128(), deque([start])
        seen: dict[object, tuple[int, Any]] = {}  # it keeps the values alive, so that no id is reused
        while queue and self._left > 0:
            value, self._left = queue.popleft(), self._left - 1
            key = id(value), len(self._names) if isinstance(value, ModuleType) else 0
            if isinstance(value, bytes):
                digest.update(xxhash.xxh3_128_digest(value))
            elif isinstance(value, _PLAIN):
                digest.update(f"{_plain(value)!a};".encode())
            elif key in seen and type(value) is not tuple:  # Python shares equal tuples as it pleases
                digest.update(f"seen {seen[key][0]};".encode())
            else:
                seen[key], before = (self._left, value), len(queue)
                with suppress(Exception):  # what cannot be looked into, such as a lock, counts by its type
                    queue.extend(self._parts(value))
                digest.update(f"{type(value).__qualname__!a} {len(queue) - before};".encode())
        return digest.hexdigest()

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, list | tuple | set | frozenset | dict):
            yield from self._items(value)
        elif isinstance(value, MappingProxyType):
            yield dict(value)
        elif isinstance(value, np.ndarray):
            numbers = np.asarray(value.flat[:_MOST_NUMBERS])
            yield from (value.shape, numbers.tolist() if value.dtype.hasobject else numbers.tobytes())
        elif isinstance(value, CodeType):
            yield from (value.co_code, value.co_consts, value.co_names)
        elif isinstance(value, FunctionType):
            yield from self._function(value)
        elif isinstance(value, ModuleType):
            yield value.__name__
            if self._is_users(vars(value)):
                names = [name for name in sorted(self._names & vars(value).keys()) if name[:2] != "__"]
                yield from ({name: vars(value)[name] for name in names}, vars(value).get("__getattr__"))
        elif isinstance(value, type):
            yield value.__qualname__
            if self._is_users(_module_of(value)):
                yield value.__bases__
                yield from (each for name, each in vars(value).items() if name[:2] != "__" or callable(each))
        elif isinstance(value, property):
            yield value.fget
        else:
            yield from self._object(value)

    def _items(self, value: Any) -> Iterator[Any]:
        yield len(value)
        if len(value) > _MOST_ITEMS:
            with suppress(TypeError, ValueError, OverflowError, RecursionError):
                yield msgspec.msgpack.encode(value, order="deterministic")
                return
        if not isinstance(value, set | frozenset):
            yield from islice(value.items() if isinstance(value, dict) else value, _MOST_ITEMS)
        elif len(value) <= _MOST_ITEMS:
            most = min(_MOST_IN_A_MEMBER, self._left // max(1, 2 * len(value)))  # so that sets within sets end
            yield from sorted(_Walk(self._homes, most).digest(each) for each in value)

    def _function(self, function: FunctionType) -> Iterator[Any]:
        # Its module's name is left out: one file may be run as __main__, given to --import, or imported.
        yield from (function.__qualname__, function.__defaults__, function.__kwdefaults__)
        if self._is_users(function.__globals__):
            codes = _with_inner(function.__code__)
            names = [name for code in codes for name in code.co_names]
            self._names.update(names, (each for code in codes for each in code.co_consts if isinstance(each, str)))
            yield function.__code__
            yield from (function.__globals__.get(name) for name in names if name[:2] != "__")
            yield from (module for code in codes for module in self._imported(code, function.__globals__))
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it has no value yet
                yield cell.cell_contents

    def _imported(self, code: CodeType, namespace: dict[str, Any]) -> Iterator[ModuleType]:
        """The user's modules that a function imports when it runs."""
        steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
        for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                with suppress(Exception):
                    spec = None if level.argval else find_spec(step.argval.partition(".")[0])
                    if level.argval or (spec and self._is_users({"__name__": spec.name, "__file__": spec.origin})):
                        yield __import__(step.argval, namespace, None, names.argval, level.argval)

    def _object(self, value: Any) -> Iterator[Any]:
        yield from (type(value), getattr(value, "__dict__", {}).get("__wrapped__"))
        module = _module_of(type(value))
        if isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif self._is_users(module) or _is_standard(module):
            reduced = value.__reduce_ex__(2)  # what `copy` goes by: a name, or how to make it and its state
            yield reduced if isinstance(reduced, str) else reduced[1:3]
            yield from (list(islice(items, _MOST_ITEMS)) for items in reduced[3:5] if isinstance(items, Iterator))
        elif hasattr(value, "__array__") and math.prod(getattr(value, "shape", None) or [len(value)]) <= _MOST_NUMBERS:
            yield np.asarray(value)
        else:  # a library's private attributes are weights, caches and connections
            yield {name: each for name, each in vars(value).items() if name[:1] != "_"}

    def _is_users(self, module: dict[str, Any]) -> bool:
        """Takes a module's globals."""
        name, file = module.get("__name__", ""), module.get("__file__") or ""
        installed = "site-packages" in file or "dist-packages" in file or name.partition(".")[0] == "plait"
        return not _is_standard(module) and (name in self._homes or not installed)


def _is_standard(module: dict[str, Any]) -> bool:
    return module.get("__name__", "").partition(".")[0] in sys.stdlib_module_names


def _module_of(cls: type) -> dict[str, Any]:
    return getattr(sys.modules.get(cls.__module__), "__dict__", {})


def _plain(value: Any) -> Any:
    if isinstance(value, re.Pattern):  # its own text is cut short
        return value.pattern, value.flags
    return value.resolve() if isinstance(value, Path) else value


def _with_inner(code: CodeType) -> list[CodeType]:
    return [code, *(inner for each in code.co_consts if isinstance(each, CodeType) for inner in _with_inner(each))]
