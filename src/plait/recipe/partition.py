"""A recipe's `partition` step. The steps after it apply to each part, and the parts are then mixed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from plait.core.names import by_name
from plait.dataset import Dataset, mix
from plait.prepare.build import Engine
from plait.recipe.calls import Call

_FOLDERS = {"cache": "folder", "index": "path"}  # the steps that store something, and the argument that says where


def partition_at(steps: Sequence[Call]) -> int | None:
    return next((at for at, call in enumerate(steps) if call.built_in == "partition"), None)


def applied(dataset: Dataset, steps: Sequence[Call]) -> Dataset:
    for at, call in enumerate(steps):
        if call.built_in == "partition":
            parts = parts_of(dataset, call)
            sources = {name: applied(part, steps_for(name, steps[at + 1 :])) for name, part in parts.items()}
            with call.where.locate_errors(call.parts):
                return mix(sources, **{key: value for key, value in call.arguments.items() if key != "column"})
        dataset = call(dataset)
    return dataset


def parts_of(dataset: Dataset, call: Call, engine: Engine | None = None) -> Mapping[str, Dataset]:
    """By their names in the mix."""
    from plait.prepare.partition import partitioned

    column = call.arguments["column"]
    with call.where.locate_errors(call.parts):
        if engine is None or not isinstance(column, str):
            parts = dataset.partition(column)
        else:
            parts = {value: Dataset(op) for value, op in partitioned(dataset._op, column, engine).items()}
        named = by_name(parts)
    if not named:
        raise call.where.error("There are no rows to partition.")
    return named


def steps_for(name: str, steps: Sequence[Call]) -> list[Call]:
    """The steps for one part. Its index or its cache gets a folder of its own, within the one that the recipe names."""

    def own(call: Call) -> Call:
        key = _FOLDERS.get(call.name, "")
        if not isinstance(folder := call.arguments.get(key), str):
            return call
        arguments: dict[str, Any] = {**call.arguments, key: f"{folder.rstrip('/')}/part-{quote(name, safe='')}"}
        return replace(call, arguments=arguments)

    return list(map(own, steps))
