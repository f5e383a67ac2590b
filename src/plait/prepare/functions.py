"""Telling users' functions apart, so that the cache never answers one pipeline with another's index."""

from __future__ import annotations

import os
import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import xxhash

from plait.core import Op
from plait.ops.filter import Filter
from plait.ops.map import Map

_PLAIN = (str, int, float, complex, range, type(None), np.generic, os.PathLike)


def functions_digest(op: Op) -> str:
    """Follows each function's code, the plain values that it names, and what it uses of its own module.

    Any other object, such as a model, counts only by its type. The digest may differ between versions of Python, which
    costs no more than building the index again.
    """
    ops = [each for each in op.chain() if isinstance(each, Map | Filter)]
    functions = [each.fn if isinstance(each, Map) else each.test for each in ops]
    return _digest(list(filter(callable, functions)), None, {})


def _digest(value: Any, module: str | None, seen: dict[int, tuple[Any, str]]) -> str:
    """`module` is that of the function which names the value. `seen` keeps values alive, so that no id is reused."""
    if isinstance(value, bytes):
        return xxhash.xxh3_128_hexdigest(value)
    if isinstance(value, _PLAIN):
        return ascii(value.resolve() if isinstance(value, Path) else value)
    if id(value) not in seen:
        seen[id(value)] = value, "itself"
        inner = module or (None if isinstance(value, partial) else getattr(value, "__module__", None))
        parts = [_digest(each, inner, seen) for each in _parts(value, module)]
        text = ascii((type(value).__qualname__, sorted(parts) if isinstance(value, set | frozenset) else parts))
        seen[id(value)] = value, xxhash.xxh3_128_hexdigest(text.encode())
    return seen[id(value)][1]


def _parts(value: Any, module: str | None) -> Iterator[Any]:
    if isinstance(value, list | tuple | set | frozenset | dict):
        yield from value.items() if isinstance(value, dict) else value
    elif isinstance(value, np.ndarray):
        yield value.tolist() if value.dtype.hasobject else value.tobytes()
    elif isinstance(value, re.Pattern):
        yield from (value.pattern, value.flags)
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, ModuleType):
        yield value.__name__
    elif isinstance(value, CodeType):
        yield from (value.co_code, value.co_consts, value.co_names)
    elif isinstance(value, FunctionType):
        # One file has several names: it may be run as __main__, given to --import, or imported from a package.
        yield from (None if (own := module in (None, value.__module__)) else value.__module__, value.__qualname__)
        if own:
            yield from (value.__code__, value.__defaults__, value.__kwdefaults__)
            yield [value.__globals__.get(name) for name in _names(value.__code__)]
            for cell in value.__closure__ or ():
                with suppress(ValueError):  # it has no value yet
                    yield cell.cell_contents
    elif module in (None, type(value).__module__) or isinstance(value, Namespace | SimpleNamespace):
        yield from (getattr(value, "__dict__", None), getattr(value, "__name__", None))
        yield [each for each in vars(type(value)).values() if isinstance(each, FunctionType)]


def _names(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for each in code.co_consts if isinstance(each, CodeType) for name in _names(each))]
