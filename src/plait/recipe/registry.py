"""The sources, steps and collates that recipes can name.

A user's name wins over a built-in one, so that a method added to Dataset never breaks a recipe that already works.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar, overload

from plait.dataset import Dataset, from_rows, mix, read, read_blt, read_tokens
from plait.errors import ConfigError, one_of
from plait.tools.flatten import Flatten
from plait.tools.pad import Pad

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)

ENTRY_POINTS = "plait.recipes"


def split(dataset: Dataset, fractions: Mapping[str, float], part: str, *, key: str | None = None) -> Dataset:
    """A recipe has one dataset, so it names the part that it wants."""
    parts = dataset.split(fractions, key=key)
    return parts[one_of("part", part, list(parts))]


def partition(dataset: Dataset, column: str, **options: Any) -> Dataset:
    """A recipe has one dataset, so it mixes the parts. `recipe.partition` first applies the later steps to each."""
    return mix(dataset.partition(column), **options)


def written_rows(rows: Any) -> Dataset:
    """A recipe's rows are a table, so they need no threads, and their columns may have any names."""
    return from_rows(rows)


SOURCES: dict[str, Function] = {"read_blt": read_blt, "read_tokens": read_tokens, "from_rows": written_rows}
STEPS: dict[str, Function] = {
    name: method
    for name, method in vars(Dataset).items()
    if inspect.isfunction(method) and method.__annotations__.get("return") == "Dataset" and name != "map"
} | {"split": split, "partition": partition}
COLLATES: dict[str, Function] = {"pad": Pad, "flatten": Flatten}
BUILT_IN = {"read": read, **SOURCES, **STEPS}  # a recipe says `path` for read
_RESERVED = ("path", "weight", "steps", "sources", "mix", "then")  # the keys that give a recipe its structure

_registered: dict[str, Function] = {}


@overload
def register(name: str | None = None, /) -> Callable[[F], F]: ...
@overload
def register(name: F, /) -> F: ...
def register(name: Any = None, /) -> Any:
    """A decorator that lets recipes name a function or class: `@register`, or `@register("name")`.

    A source returns a dataset, or rows that `from_rows` takes and that have a length. A step takes a dataset first and
    returns another, and a collate takes a batch first. Their other arguments come from the recipe, and one that is
    annotated as a `Path` is relative to it. A class with `__call__` is made with those arguments, and its instance is
    called with the dataset or batch.

    A name is looked up among the registered ones, then the entry points, and last the built-in ones. So a step that a
    later plait adds cannot change a recipe that uses yours of that name.

    Args:
        name: What recipes call it, in any case; by default its own name. A name can be registered once, and cannot be
            `path`, `weight`, `steps`, `sources`, `mix` or `then`.

    Example:
        >>> @plait.register
        ... def shout(dataset, column="text"):  # in a recipe, steps: [shout]
        ...     return dataset.map(lambda row: {**row, column: row[column].upper()})
    """
    if name is None:
        return register
    if isinstance(name, str):
        return lambda function: _add(name, function)
    return _add(getattr(name, "__name__", ""), name)


def _add(name: str, function: F) -> F:
    if not callable(function):
        raise ConfigError(f"register takes a function or a class, not {function!r}.")
    if not name.strip() or name == "<lambda>":
        raise ConfigError(f'{function!r} needs a name: register("name")(function).')
    key = name.casefold()
    if key in _RESERVED:
        raise ConfigError(f"{name!r} has a meaning in recipes already. Choose another name.")
    if (first := _registered.setdefault(key, function)) is not function:
        raise ConfigError(f"{name!r} is registered already, as {_title(first)}. Choose another name.")
    return function


def find(name: str, built_in: dict[str, Function]) -> Function | None:
    """Looks among the registered names, then the entry points, then `built_in`. It imports only the package named."""
    key = name.casefold()
    offers = {} if key in _registered else {p.value: p for p in entry_points() if p.name.casefold() == key}
    if len(offers) > 1:
        raise ConfigError(f"Several installed packages offer {name!r}: {', '.join(offers)}. Uninstall one.")
    for value, point in offers.items():
        try:
            function = point.load()
        except Exception as error:
            raise ConfigError(f"{name!r} ({value}) cannot be imported: {error!r}") from error
        _add(name, function)
    return _registered.get(key, built_in.get(key))


def names(built_in: dict[str, Function]) -> list[str]:
    return sorted({*built_in, *_registered, *(point.name.casefold() for point in entry_points())})


@cache
def entry_points() -> list[Any]:
    """Listing them reads every installed package's metadata, so `read_recipe` has it done once for each recipe."""
    from importlib import metadata

    return [point for point in metadata.entry_points(group=ENTRY_POINTS) if point.name.casefold() not in _RESERVED]


def _title(function: Function) -> str:
    return f"{function.__module__}.{function.__qualname__}" if hasattr(function, "__qualname__") else "it"
