"""A function that a recipe names, with its arguments. The keys and their types come from its signature."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from plait.core.schedule import Schedule
from plait.dataset import Dataset, from_rows, mix
from plait.errors import ConfigError, PlaitError, suggest
from plait.recipe import registry
from plait.recipe.document import Value, refuse_others
from plait.recipe.expressions import expression_of

_HOW_TO_ADD = "To add your own, mark it with @plait.register and import it first (--import on the command line)."


@dataclass(frozen=True)
class Call:
    name: str
    function: registry.Function
    arguments: dict[str, Any]  # by the function's own names, with paths resolved
    where: Value
    parts: Mapping[str, Value]  # where each argument stands in the recipe

    @property
    def built_in(self) -> str | None:
        """The name, if it means plait's own source or step. None for a user's function, whatever it is called."""
        return self.name if registry.BUILT_IN.get(self.name) is self.function else None

    def __call__(self, *upstream: Dataset) -> Dataset:
        """A source takes nothing, and a step takes a dataset."""
        function = self.with_arguments()
        with self._locate_errors():
            result = function(*upstream)
            if not upstream and isinstance(result, Sized) and not isinstance(result, Dataset):
                result = from_rows(result)
        if not isinstance(result, Dataset):
            raise self.where.error(f"{self.name} must return a plait dataset, not {type(result).__name__}.")
        return result

    def with_arguments(self) -> registry.Function:
        """The function with the recipe's arguments applied. It still takes the dataset or the batch."""
        if self.built_in == "join":  # the other source is opened first, and its errors name its own lines
            return partial(self.function, **{**self.arguments, "other": self.arguments["other"].dataset()})
        with self._locate_errors():
            if _makes_callables(self.function):
                made: registry.Function = self.function(**self.arguments)
                return made
            return partial(self.function, **self.arguments)

    @contextmanager
    def _locate_errors(self) -> Iterator[None]:
        with self.where.locate_errors(self.parts):
            try:
                yield
            except PlaitError:
                raise
            except Exception as error:
                raise ConfigError(f"{self.name} failed: {type(error).__name__}: {error}") from error


def _makes_callables(function: registry.Function) -> bool:
    """Whether it is a class like Pad, made with the recipe's arguments and then called with the dataset or batch."""
    return inspect.isclass(function) and "__call__" in dir(function)


def parameters(function: registry.Function, skip: int = 0) -> dict[str, inspect.Parameter]:
    found = list(inspect.signature(function).parameters.values())[skip:]
    if function is registry.partition:  # its options are those of a mix
        found[-1:] = parameters(mix, 1).values()
    return {each.name: each for each in found if each.kind != each.VAR_POSITIONAL}


def named_call(value: Value, role: str, built_in: dict[str, registry.Function]) -> Call:
    """From `name`, `{name: first argument}` or `{name: {key: argument}}`, for a step or a collate."""
    given: Value | None = None
    name = value.plain()
    if value.is_dict and len(name) == 1:
        ((name, given),) = value.entries(role).items()
    if not isinstance(name, str):
        raise value.error(f"A {role} is `name`, `name: value` or `name: {{key: value}}`, not {value.shown()}.")
    with value.locate_errors():
        function = registry.find(name, built_in)
    if function is None:
        raise value.error(f"There is no {role} {name!r}. {suggest(name, registry.names(built_in))} {_HOW_TO_ADD}")
    skip = 0 if _makes_callables(function) else 1
    if skip and not parameters(function):
        raise value.error(f"{name} cannot be a {role}: it takes no arguments.")
    return call_of(name, function, value, given, skip)


def call_of(
    name: str, function: registry.Function, where: Value, given: Value | dict[str, Value] | None, skip: int = 0
) -> Call:
    """Checks the `given` arguments against the function's parameters, of which the first `skip` are not a recipe's."""
    known = parameters(function, skip)
    parts = given if isinstance(given, dict) else _by_name(name, given, known)
    if not any(each.kind == each.VAR_KEYWORD for each in known.values()):
        refuse_others(parts, name, known)
    for key, each in known.items():
        if each.default is each.empty and each.kind != each.VAR_KEYWORD and key not in parts:
            raise where.error(f"{name} needs {key!r}.")
    arguments = {key: _argument(function, known.get(key), part) for key, part in parts.items()}
    return Call(name.casefold(), function, arguments, where, parts)


def _by_name(name: str, given: Value | None, known: Mapping[str, inspect.Parameter]) -> dict[str, Value]:
    """A dict holds arguments by name, and any other value is the first argument."""
    if given is None or (plain := given.plain()) is None:
        return {}
    first = next((each for each in known.values() if each.kind != each.VAR_KEYWORD), None)
    if given.is_dict:
        # Where the only argument is itself a dict, as in rename_columns, its name may be left out.
        takes_dict = first and len(known) == 1 and (first.name == "rows" or "Mapping" in str(first.annotation))
        if not takes_dict or (plain.keys() == known.keys() and all(isinstance(each, dict) for each in plain.values())):
            return given.entries(name)
    if first is None:
        raise given.error(f"{name} takes no value, but got {given.shown()}.")
    return {first.name: given}


def _argument(function: registry.Function, parameter: inspect.Parameter | None, value: Value) -> Any:
    plain = value.plain()
    if parameter is None or function is Dataset.exclude:  # which knows files by the ends of their paths
        return plain
    if function is Dataset.pack and parameter.name == "length" and value.is_dict:
        return schedule_of(value)
    if function is registry.partition and value.is_dict:
        return weights_of(value, parameter.name)
    if function is Dataset.filter:
        with value.locate_errors():
            return expression_of(plain)
    if parameter.annotation in (Path, "Path") and isinstance(plain, str):
        return Path(_resolved(value, plain))
    if "Path" in str(parameter.annotation):
        return [_resolved(value, each) for each in plain] if value.is_list else _resolved(value, plain)
    if parameter.name == "tokenizer" and isinstance(plain, str) and plain != "bytes":
        local = _resolved(value, plain)
        return local if os.path.exists(local) or plain.endswith(".json") or plain[:1] == "." else plain
    return plain


def weights_of(value: Value, what: str) -> Any:
    """Weights by name, or a Schedule if they are given by step and then by name."""
    entries = value.entries(what)
    if not any(each.is_dict for each in entries.values()):
        return {name: each.plain() for name, each in entries.items()}
    return schedule_of(value)


def schedule_of(value: Value) -> Schedule:
    """From `count: value` pairs, and perhaps `unit: rows` or `unit: tokens` among them."""
    entries: dict[Any, Any] = {}
    for count, each in zip(value.plain(), value.entries("A schedule").values(), strict=False):
        # A source's name is text, even if it looks like a number.
        entries[count] = {name: one.plain() for name, one in each.entries("").items()} if each.is_dict else each.plain()
    unit = entries.pop("unit", "steps")
    with value.locate_errors():
        return Schedule(entries, unit=unit)


def _resolved(value: Value, path: Any) -> Any:
    """A path is relative to the recipe."""
    if isinstance(path, int | float) and not isinstance(path, bool) and not value.is_list:
        path = value.node.value  # YAML reads a folder called 2024 as a number
    if not isinstance(path, str) or not path or "://" in path:
        return path
    return os.path.join(os.path.dirname(value.file), os.path.expanduser(path))
