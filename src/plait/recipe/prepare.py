"""Preparing a recipe: each source goes through its finite steps into a cache, and a new recipe reads those."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from plait.core import SourcePath, name_of
from plait.dataset import Dataset
from plait.errors import ConfigError
from plait.prepare.build import Engine
from plait.prepare.cache import cached
from plait.prepare.folder import WORK, Folder
from plait.prepare.index import indexed
from plait.prepare.scans import scanned, scanned_tokens
from plait.prepare.source import CacheSource
from plait.recipe import registry
from plait.recipe.calls import Call
from plait.recipe.index import on_engine
from plait.recipe.join import written_source
from plait.recipe.parse import MixRecipe, Recipe, SourceRecipe
from plait.recipe.partition import partition_at
from plait.redact import redacted

RECIPE = "recipe.yaml"
_HEADER = b"# Written by plait prepare, which writes it again on every run. To change it, edit a copy.\n"
_ARGUMENTS = "_arguments.json"
_FOR_TRAINING = ("shuffle", "repeat", "shuffle_buffer", "group_by_length")  # they differ with the seed or the run
_KEEP_LENGTHS = ("shuffle", "repeat", "take", "skip", "select_columns")  # a pack is indexed behind these
_INDEX = "_index"  # a folder in a cache's own, so that deleting the cache deletes its index too


def prepare_recipe(recipe: Recipe, out: Folder, engine: Engine) -> dict[str, CacheSource]:
    """Gives each source's cache."""
    if not (out.read(RECIPE) or _HEADER).startswith(_HEADER):
        raise ConfigError(f"{out.path}/{RECIPE} is not plait's own, and would be overwritten. Choose another --out.")
    _refuse_other_splits(recipe)
    caches, training = {}, {}
    for source in recipe.sources:
        caches[source.name], training[source.path] = _prepare(source, _is_sized(recipe, source), out, engine)
    document = redacted(_training_recipe(recipe, out, training))
    out.write(RECIPE, _HEADER + yaml.safe_dump(document, sort_keys=False).encode())
    return caches


def catalog_in(out: str, source: SourceRecipe) -> str:
    return f"{out.rstrip('/')}/{_file_name(source.path)}.catalog"


def _prepare(source: SourceRecipe, sized: bool, out: Folder, engine: Engine) -> tuple[CacheSource, list[Any]]:
    """Gives the cache, and the steps that training applies to it. `sized` says that a mix counts its tokens."""
    if (at := partition_at(source.steps)) is not None:  # training partitions the cache, whose rows need no decoding
        is_indexed = any(call.built_in == "index" for call in source.steps[:at])
        stored, kept = _prepare(replace(source, steps=source.steps[:at]), sized or is_indexed, out, engine)
        return stored, [*kept, *map(_written, source.steps[at:])]
    name, may_index = _file_name(source.path), registry.find("index", registry.STEPS) is registry.STEPS["index"]
    cut = _first_for_training(source, sized, may_index)
    before, after = source.steps[:cut], source.steps[cut:]
    steps = [step for step in before if step.built_in not in _FOR_TRAINING]
    if scan := {"read": scanned, "read_tokens": scanned_tokens}.get(source.opener.built_in or ""):
        # Scanning on the engine comes first, so that the source finds its catalog ready.
        with source.opener.where.locate_errors(source.opener.parts), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # opening it gives the same warnings below
            scan(source.opener.arguments, engine)
    dataset = source.dataset([])
    for at, call in enumerate(steps):
        if call.built_in != "index" or _needs_index(dataset, steps[at + 1 :]):
            dataset = on_engine(call, engine)(dataset)
    if after:
        after[0](dataset)  # so that a mistake in the pack shows before the work is done
        dataset = dataset.select_columns(after[0].arguments.get("columns", "input_ids"))
    _check_arguments(out, name, [source.opener, *steps])
    training = [*_training_steps(before), *map(_written, after)]
    with source.opener.where.locate_errors():
        cache = cached(dataset._op, (out / name).path, storage_options=out.options, engine=engine)
        if may_index and (after or (sized and not cache.traits.packed)):
            indexed(cache, (out / name / _INDEX).path, storage_options=out.options, engine=engine)
            training.insert(0, {"index": {"path": f"{_place(out, name)}/{_INDEX}"}})
    return cache.source, training


def _first_for_training(source: SourceRecipe, sized: bool, may_index: bool) -> int:
    """Where the steps that are not cached begin: at a pack that is indexed, or whose padding would change a weight."""
    measured, cut = source.opener.built_in == "read_tokens", len(source.steps)
    for at, call in enumerate(source.steps):
        is_indexed = measured and may_index and call.arguments.get("method", "concat") == "concat"
        if call.built_in == "pack" and (sized or is_indexed):
            cut = min(cut, at)
        elif call.built_in == "cache":  # it stores the packed rows anyway
            cut = len(source.steps)
        measured = call.built_in == "index" or (measured and call.built_in in _KEEP_LENGTHS)
    return cut


def _needs_index(dataset: Dataset, later: Sequence[Call]) -> bool:
    """Whether later steps may depend on an index: a range counts its rows, and a cache or a user's step can see it."""
    names = {call.built_in for call in later}
    return bool(names & {"cache", None} or (names & {"take", "skip"} and not dataset._op.traits.indexed))


def _is_sized(recipe: Recipe, source: SourceRecipe) -> bool:
    node, sized = recipe.root, False
    for name in source.path:
        assert isinstance(node, MixRecipe)
        sized = sized or node.options.get("weights") == "tokens" or node.options.get("budget") is not None
        node = node.members[name]
    return sized


def _refuse_other_splits(recipe: Recipe) -> None:
    """A split goes by the rows' numbers unless it has a key, and by the splits before it. A cache hides both."""
    earlier = any(call.built_in == "split" for source in recipe.sources for call in source.steps)
    for call in (call for node in recipe.nodes() if isinstance(node, MixRecipe) for call in node.steps):
        if call.built_in == "split" and (earlier or call.arguments.get("key") is None):
            raise call.where.error("This split would choose other rows of the caches. Move it to the sources' steps.")


def _place(out: Folder, name: str) -> str:
    """A remote folder's recipe is downloaded before it is used, so it cannot point beside itself."""
    return (out / name).path if out.is_remote else name


def _file_name(path: SourcePath) -> str:
    """A source's names as a relative path, with whatever a path or a glob would misread escaped."""
    unsafe = re.compile(r"[^\w .+=,@-]|^[._]|(?<=^recipe)\.")
    return name_of(tuple(unsafe.sub(lambda found: f"%{ord(found[0]):02X}", name) for name in path))


def _check_arguments(out: Folder, name: str, calls: Sequence[Call]) -> None:
    """Refuses a cache that was made with other arguments to registered functions, which its manifest cannot show."""
    own = [call for call in calls if not call.built_in]
    now = json.dumps(
        [redacted({call.name: {key: part.plain() for key, part in call.parts.items()}}) for call in own],
        default=str,
        sort_keys=True,
    )
    try:
        known = dict(json.loads(out.read(_ARGUMENTS) or "{}"))
        then = json.dumps(redacted(json.loads(known.get(name, now))), sort_keys=True)  # 0.2 stored secrets too
    except (ValueError, TypeError):
        raise ConfigError(f"{out.path}/{_ARGUMENTS} is damaged. Delete it.") from None
    if then != now and ((out / name).entries() or (out / name / WORK).entries()):
        raise ConfigError(
            f"The cache {out.path}/{name} was made with other arguments. Delete it, or choose another --out.",
            f"  then: {then}",
            f"  now:  {now}",
        )
    out.make()
    if known.get(name, "[]") != now:
        out.write(_ARGUMENTS, json.dumps({**known, name: now}).encode())


def _training_recipe(recipe: Recipe, out: Folder, steps: dict[SourcePath, list[Any]]) -> dict[str, Any]:
    def rewritten(member: SourceRecipe | MixRecipe, given: Any) -> dict[str, Any]:
        given = given if isinstance(given, dict) else {}
        if isinstance(member, SourceRecipe):
            kept = {"weight": given["weight"]} if "weight" in given else {}
            return {"path": _place(out, _file_name(member.path)), **kept, "steps": steps[member.path]}
        sources = {
            name: rewritten(each, plain)
            for (name, each), plain in zip(member.members.items(), given["sources"].values(), strict=True)
        }
        then = {"then": list(map(_written, member.steps))} if member.steps else {}
        return {**{key: value for key, value in given.items() if key != "steps"}, "sources": sources, **then}

    document = recipe.where.plain()
    if isinstance(recipe.root, MixRecipe):
        return rewritten(recipe.root, document)
    document.pop("steps", None)
    return {**document, "source": rewritten(recipe.root, {})}


def _training_steps(steps: Sequence[Call]) -> list[Any]:
    """A cache is indexed, so a whole shuffle replaces a buffer, unless `shuffle` names a user's own step."""
    kept = [step for step in steps if step.built_in in _FOR_TRAINING]
    names = {step.name for step in kept}
    if "shuffle_buffer" not in names or registry.find("shuffle", registry.STEPS) is not registry.STEPS["shuffle"]:
        return list(map(_written, kept))
    others = [_written(step) for step in kept if step.name != "shuffle_buffer"]
    return others if "shuffle" in names else ["shuffle", *others]


def _written(call: Call) -> Any:
    """A call as YAML data. Its paths are the resolved ones, because the new recipe lies in another folder."""
    resolved = {key: str(value) if isinstance(value, Path) else value for key, value in call.arguments.items()}
    arguments = {
        key: resolved[key] if isinstance(resolved[key], str | list) else part.plain()
        for key, part in call.parts.items()
    }
    if call.built_in == "join":
        arguments["other"] = written_source(call.arguments["other"], _written)
    return {call.name: arguments} if arguments else call.name
