"""Building a recipe's indexes on an engine."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from plait.core import SourcePath, name_of
from plait.dataset import Dataset
from plait.errors import ConfigError
from plait.ops.from_rows import is_map_style
from plait.ops.index import Index
from plait.ops.join import Join
from plait.ops.join.lookup import Lookup
from plait.prepare.build import Engine
from plait.prepare.index import indexed
from plait.recipe.calls import Call
from plait.recipe.join import is_by_key, join_on_engine
from plait.recipe.parse import MixRecipe, Recipe, SourceRecipe
from plait.recipe.partition import parts_of, steps_for
from plait.sources.keys import KeyTable


def index_steps(recipe: Recipe) -> list[Call]:
    return [call for node in recipe.nodes() for call in node.steps if _has_index(call)]


def _has_index(call: Call) -> bool:
    return call.built_in == "index" or is_by_key(call)


def built_indexes(
    node: SourceRecipe | MixRecipe, engine: Engine, path: SourcePath = ()
) -> Iterator[tuple[str, Index | KeyTable]]:
    """Builds or opens the indexes of a source, or of a mix and all in it. Ops after the last one are not run."""
    if isinstance(node, MixRecipe):
        for name, member in node.members.items():
            yield from built_indexes(member, engine, (*path, name))
    if ends := [at + 1 for at, call in enumerate(node.steps) if _has_index(call) or call.built_in == "partition"]:
        yield from _built(replace(node, steps=[]).dataset(), node.steps[: ends[-1]], engine, path)


def _built(
    dataset: Dataset, steps: Sequence[Call], engine: Engine, path: SourcePath
) -> Iterator[tuple[str, Index | KeyTable]]:
    for at, call in enumerate(steps):
        if call.built_in == "partition":
            for name, part in parts_of(dataset, call, engine).items():
                assert isinstance(part._op, Index)
                yield name_of((*path, name)), part._op
                yield from _built(part, steps_for(name, steps[at + 1 :]), engine, (*path, name))
            return
        before, dataset = dataset, on_engine(call, engine)(dataset)
        if isinstance(dataset._op, Index) and dataset._op is not before._op:
            yield name_of(path), dataset._op
        elif isinstance(dataset._op, Join) and isinstance(dataset._op.by, Lookup):
            yield f"{name_of(path)}, keys of {dataset._op.by.table.index.source.name}", dataset._op.by.table


def on_engine(call: Call, engine: Engine) -> Call:
    """The same call. If it is plait's `index`, the engine does its work."""

    def index(dataset: Dataset, **arguments: Any) -> Dataset:
        op = dataset._op
        if all(each is None for each in arguments.values()):
            if op.traits.indexed and op.traits.length_column:
                return dataset
            if is_map_style(op):
                raise ConfigError("No run could find this index of a map-style dataset. Give it a path or a version.")
        return Dataset(indexed(op, **arguments, engine=engine))

    if call.built_in == "join":
        return join_on_engine(call, engine, on_engine)
    return replace(call, function=index) if call.built_in == "index" else call
