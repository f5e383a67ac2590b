"""A recipe, checked as far as it can be without opening any data, and built on demand."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from plait.core import name_of
from plait.dataset import Dataset, PathLike, mix, read
from plait.errors import ConfigError, one_of, suggest, whole_number
from plait.loader.batches import FORMATS
from plait.loader.loader import Loader
from plait.loader.position import Position
from plait.loader.request import batches_asked
from plait.ops.batches.rules import Budget, Rules
from plait.plan.form import Form
from plait.recipe import registry
from plait.recipe.calls import Call, call_of, named_call, parameters, schedule_of, weights_of
from plait.recipe.document import Value, read_document, refuse_others
from plait.recipe.partition import applied

# A recipe's key for each of Loader's arguments. `steps` means the list of steps there, so it becomes max_steps.
_LOADER_KEYS = {"max_steps" if name == "steps" else name: name for name in parameters(Loader, 1)}
_MIX_KEYS = ("sources", "steps", "mix", "then")
_MOST_CALLS = 500  # sources and steps in all, and one more for each character of the recipe


@dataclass(frozen=True)
class SourceRecipe:
    path: tuple[str, ...]  # its names through the mixes
    opener: Call  # read, one of registry.SOURCES, or a registered source
    steps: Sequence[Call]

    @property
    def name(self) -> str:
        return name_of(self.path)

    def dataset(self, steps: Sequence[Call] | None = None) -> Dataset:
        """The source with its steps, or with only these, such as `self.steps[:2]`. It is opened once."""
        return applied(self._opened, self.steps if steps is None else steps)

    @cached_property
    def _opened(self) -> Dataset:
        return self.opener()


@dataclass(frozen=True)
class MixRecipe:
    where: Value
    members: dict[str, SourceRecipe | MixRecipe]
    options: dict[str, Any]  # of `mix`
    parts: dict[str, Value]  # where its options and members stand
    steps: Sequence[Call]  # those under `then`

    def dataset(self) -> Dataset:
        members = {name: member.dataset() for name, member in self.members.items()}
        with self.where.locate_errors(self.parts):
            mixed = mix(members, **self.options)
        return applied(mixed, self.steps)


class _Loader(Loader):
    """Some mistakes show only once the sources are measured. They get their line in the recipe too."""

    _locate_errors: Callable[[], AbstractContextManager[None]] = nullcontext

    def _begun(self) -> Position:
        with self._locate_errors():
            return super()._begun()


@dataclass(frozen=True)
class Recipe:
    where: Value
    root: SourceRecipe | MixRecipe
    options: dict[str, Any]  # of `Loader`
    parts: dict[str, Value]  # where those options stand in the recipe
    states: Sequence[Any] = ()  # of a run, whose changes its loaders follow

    def nodes(self) -> Iterator[SourceRecipe | MixRecipe]:
        """Every source and mix, in the order in which they are written."""
        waiting = [self.root]
        while waiting:
            yield (node := waiting.pop())
            if isinstance(node, MixRecipe):
                waiting += reversed(node.members.values())

    @property
    def sources(self) -> list[SourceRecipe]:
        return [node for node in self.nodes() if isinstance(node, SourceRecipe)]

    @cached_property
    def dataset(self) -> Dataset:
        return self.root.dataset()

    @cached_property
    def form(self) -> Form:
        """The pipeline as it is written. A loader's plan has the one that runs."""
        return Form(self.dataset._op)

    @cached_property
    def rules(self) -> Rules:
        """What its batches must be like."""
        op, size = self.dataset._op, self.options.get("global_batch_size", 1)
        with self.locate_errors():
            return batches_asked(op, size, self.options.get("distinct"), self.options.get("balance"))[1]

    def locate_errors(self, replaced: Collection[str] = ()) -> AbstractContextManager[None]:
        """Gives the line to an error about a loader's option, unless that is one of the `replaced`."""
        written = {name: part for name, part in self.parts.items() if name not in replaced}
        size = written.get("global_batch_size")
        by_source = size.entries("") if size and isinstance(self.options["global_batch_size"], dict) else {}
        return self.where.locate_errors(by_source | written, only_parts=True)

    def loader(self, **options: Any) -> Loader:
        """It stands at step 0."""
        loader = self.resumed(**options)
        if self.states:
            loader.seek(0)
        return loader

    def resumed(self, **options: Any) -> Loader:
        """It stands where the states were saved."""
        for name in options:
            if name not in _LOADER_KEYS.values():
                raise ConfigError(f"A Loader has no option {name!r}. {suggest(name, _LOADER_KEYS.values())}")
        merged = {**self.options, **options}
        if "global_batch_size" not in merged:
            raise self.where.error("The recipe needs a global_batch_size.")
        dataset = self.dataset
        with self.locate_errors(options):
            loader = _Loader(dataset, **merged)
        loader._locate_errors = partial(self.locate_errors, set(options))
        if self.states:
            loader.load_state_dict(list(self.states))
        return loader


def read_recipe(path: PathLike) -> Recipe:
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"load takes the path of a YAML recipe, not {path!r:.80}.")
    registry.entry_points.cache_clear()  # a package may have been installed since the last recipe
    where = read_document(Path(path).expanduser())
    entries = where.entries("A recipe", ["source", *_MIX_KEYS, *_LOADER_KEYS])
    parts = {_LOADER_KEYS[key]: entries.pop(key) for key in list(entries) if key in _LOADER_KEYS}
    _check_calls(where)
    names = entries["sources"].entries("sources") if "sources" in entries else ()
    options = {name: _option(name, part, names) for name, part in parts.items()}
    if "source" in entries:
        refuse_others(entries, "A recipe with one `source`", ["source", "steps"])
        own = _entries(entries["source"])
        if "weight" in own:
            raise own["weight"].error("A lone source has no weight. To mix, name each source under `sources`.")
        if "steps" in own and "steps" in entries:
            raise entries["steps"].error("These steps would never run: the source has its own.")
        return Recipe(where, _member(entries["source"], own, (), _steps(entries.get("steps"))), options, parts)
    if "sources" not in entries:
        raise where.error("The recipe needs `sources`, or one `source`.")
    return Recipe(where, _mix(entries["sources"], entries, (), []), options, parts)


def _check_calls(recipe: Value) -> None:
    """Aliases and shared steps multiply, so a few lines could ask for a million sources to be opened."""
    waiting, left = [(recipe, 0)], _MOST_CALLS + recipe.length
    while waiting:
        where, shared = waiting.pop()
        entries = _entries(where)
        shared = _count_steps(entries["steps"]) if "steps" in entries else shared
        members = entries["sources"].entries("sources").values() if "sources" in entries else []
        members = [entries["source"]] if "source" in entries else members
        waiting += [(each, shared) for each in members]
        left -= 1 + shared + (_count_steps(entries["then"]) if "then" in entries else 0)
        if left < len(waiting):
            raise where.error(
                f"This stands for too many sources and steps. A recipe can have {_MOST_CALLS} in all, and one more "
                "for each of its characters. Use fewer aliases."
            )


def _count_steps(value: Value) -> int:
    if value.is_dict:  # a join has a source and its steps within it
        return 1 + sum(
            _count_steps(each) for key, each in value.entries("").items() if key in ("join", "other", "steps")
        )
    return sum(map(_count_steps, value.items())) if value.is_list else 1


def _entries(source: Value) -> dict[str, Value]:
    return source.entries("A source") if source.is_dict else {"path": source}


def _member(
    where: Value, entries: dict[str, Value], path: tuple[str, ...], shared: Sequence[Call]
) -> SourceRecipe | MixRecipe:
    if "sources" in entries:
        refuse_others(entries, "A mix", _MIX_KEYS)
        return _mix(where, entries, path, shared)
    steps = _steps(entries.pop("steps")) if "steps" in entries else shared
    if "exclude" in entries and len(entries) > 1:  # alone, it is the name of a registered source
        given = entries.pop("exclude")
        steps = [call_of("exclude", Dataset.exclude, given, given, skip=1), *steps]
    return SourceRecipe(path, _opener(where, entries), steps)


def _opener(where: Value, entries: dict[str, Value]) -> Call:
    options = list(parameters(read, 1))
    if "path" in entries:
        refuse_others(entries, "This source", ["path", "weight", "steps", "exclude", *options])
        parts = {"paths" if key == "path" else key: value for key, value in entries.items()}
        return call_of("read", read, where, parts)
    for key, value in entries.items():
        with value.locate_errors():
            function = registry.find(key, registry.SOURCES)
        if function is not None:
            refuse_others(entries, "This source", [key, "weight", "steps", "exclude"])
            return call_of(key, function, value, value)
    keys = ["path", "weight", "steps", "sources", *options, *registry.names(registry.SOURCES)]
    refuse_others(entries, "A source", keys)
    raise where.error("This source needs a `path`.")


def _mix(where: Value, entries: dict[str, Value], path: tuple[str, ...], shared: Sequence[Call]) -> MixRecipe:
    shared = _steps(entries["steps"]) if "steps" in entries else shared
    sources = entries["sources"].entries("sources")
    members, weights = {}, {}
    for name, source in sources.items():
        own = _entries(source)
        if "weight" in own:
            weights[name] = own.pop("weight")
        members[name] = _member(source, own, (*path, name), shared)

    parts = entries["mix"].entries("mix", parameters(mix, 1)) if "mix" in entries else {}
    options = {key: part.plain() for key, part in parts.items()}
    if weights and "weights" in parts:
        raise parts["weights"].error("Give weights here or a weight on each source, not both.")
    if weights:
        options["weights"] = {name: weight.plain() for name, weight in weights.items()}
    elif "weights" in parts and parts["weights"].is_dict:
        options["weights"] = weights_of(parts["weights"], "weights")
    places = {**sources, **weights, **parts}
    return MixRecipe(parts.get("weights", where), members, options, places, _steps(entries.get("then")))


def _steps(value: Value | None) -> list[Call]:
    if value is None:
        return []
    if not value.is_list:
        hint = " To end the run at a step, use max_steps." if isinstance(value.plain(), int) else ""
        raise value.error(f"Steps are a list, such as [shuffle, {{pack: 64}}].{hint}")
    # A list within the list is spliced in, so that an alias can stand for several steps.
    return [step for item in value.items() for step in (_steps(item) if item.is_list else [_step(item)])]


def _step(value: Value) -> Call:
    call = named_call(value, "step", registry.STEPS)
    if call.built_in != "join":
        return call
    other = call.parts["other"]
    entries = _entries(other)
    if key := next((key for key in ("weight", "sources") if key in entries), None):
        raise entries[key].error(f"The other dataset of a join is one source, so it has no `{key}`.")
    return replace(call, arguments={**call.arguments, "other": _member(other, entries, (), [])})


def _option(name: str, value: Value, sources: Collection[str]) -> Any:
    plain = value.plain()
    if name == "collate" and plain is not None:
        return named_call(value, "collate", registry.COLLATES).with_arguments()
    if name == "global_batch_size" and value.is_dict:
        return _batch_size(value, sources)
    with value.locate_errors():  # the commands override these two options, so no Loader would check them
        if name == "format":
            one_of("format", plain, FORMATS)
        if name == "steps" and plain is not None:
            whole_number("max_steps", plain, 0)
    return plain


def _batch_size(value: Value, sources: Collection[str]) -> Any:
    """A Budget, a Schedule, or rows by source.

    A source may have any name, since its size is a number. Only a Budget's `by` is text, and a Schedule has the key 0.
    """
    plain, entries = value.plain(), value.entries("global_batch_size")
    if isinstance(plain.get("by"), str) or ("budget" in plain and "budget" not in sources):
        refuse_others(entries, "A budget", ["budget", "by"])
        if "budget" not in entries:
            raise value.error("A budget needs its amount, as in {budget: 1440, by: duration}.")
        with value.locate_errors({**entries, "amount": entries["budget"]}):
            return Budget(plain.pop("budget"), **plain)
    is_counts = all(key == "unit" or not isinstance(key, str) for key in plain)
    if 0 in plain or (is_counts and not any(name in sources for name in entries)):
        return schedule_of(value)
    sizes = {name: part.plain() for name, part in entries.items()}
    for name, part in entries.items():
        with part.locate_errors():
            whole_number(f"The batch size of {name!r}", sizes[name])
    return sizes
