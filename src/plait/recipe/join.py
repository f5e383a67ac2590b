"""The joins of a recipe: the other dataset is a source with steps of its own, and a join by key has an index."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from plait.dataset import Dataset
from plait.prepare.build import Engine
from plait.prepare.joining import joined
from plait.recipe.calls import Call
from plait.recipe.parse import MixRecipe, Recipe, SourceRecipe


def is_by_key(call: Call) -> bool:
    return call.built_in == "join" and call.arguments.get("on") is not None


def joined_sources(recipe: Recipe) -> Iterator[SourceRecipe]:
    """Each is named after the source or mix that it is joined to, as in web/join1."""

    def of(node: SourceRecipe | MixRecipe, path: tuple[str, ...]) -> Iterator[SourceRecipe]:
        for number, call in enumerate((call for call in node.steps if call.built_in == "join"), 1):
            yield (side := replace(call.arguments["other"], path=(*path, f"join{number}")))
            yield from of(side, side.path)
        for name, member in node.members.items() if isinstance(node, MixRecipe) else ():
            yield from of(member, (*path, name))

    return of(recipe.root, ())


def join_on_engine(call: Call, engine: Engine, on_engine: Callable[[Call, Engine], Call]) -> Call:
    side = call.arguments["other"]
    other = side.dataset([on_engine(step, engine) for step in side.steps])

    def join(dataset: Dataset, **arguments: Any) -> Dataset:
        del arguments["other"]
        return Dataset(joined(dataset._op, other._op, **arguments, engine=engine))

    return replace(call, function=join)


def written_source(source: SourceRecipe, written: Callable[[Call], Any]) -> dict[str, Any]:
    """The other dataset of a join as YAML data, given a function that writes one call."""
    opener = written(source.opener)
    if source.opener.built_in == "read":
        opener = {"path" if key == "paths" else key: value for key, value in opener["read"].items()}
    return {**({opener: None} if isinstance(opener, str) else opener), "steps": list(map(written, source.steps))}
