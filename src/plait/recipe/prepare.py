"""Preparing a recipe: each source's finite steps run once into a cache, and a recipe that reads those."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from plait.core.context import SourcePath, name_of
from plait.errors import ConfigError
from plait.prepare.build import Engine
from plait.prepare.cache import cached
from plait.prepare.folder import WORK, Folder
from plait.prepare.scans import scanned
from plait.prepare.source import CacheSource
from plait.recipe import registry
from plait.recipe.calls import Call
from plait.recipe.parse import MixRecipe, Recipe, SourceRecipe, read_recipe

RECIPE = "recipe.yaml"
_HEADER = b"# Written by plait prepare, which writes it again on every run. To change it, edit a copy.\n"
_ARGUMENTS = "_arguments.json"
_FOR_TRAINING = ("shuffle", "repeat", "shuffle_buffer", "group_by_length")  # they differ with the seed or the run


def prepare_recipe(recipe: Recipe, out: Folder, engine: Engine) -> dict[str, CacheSource]:
    """Gives each source's cache."""
    if not (out.read(RECIPE) or _HEADER).startswith(_HEADER):
        raise ConfigError(f"{out.path}/{RECIPE} is not plait's own, and would be overwritten. Choose another --out.")
    caches = {}
    for source in recipe.sources:
        name = _file_name(source.path)
        steps = [step for step in source.steps if step.name not in _FOR_TRAINING]
        if source.origin.name == "read":  # which then finds its catalog ready
            with source.origin.where.blamed(source.origin.parts), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # and gives the same warnings
                scanned(source.origin.arguments, engine)
        step = source.dataset(steps)._step
        _hold_to_arguments(out, name, [source.origin, *steps])
        with source.origin.where.blamed():
            caches[source.name] = cached(step, (out / name).path, engine=engine).source
    out.write(RECIPE, _HEADER + yaml.safe_dump(_training_recipe(recipe, out), sort_keys=False).encode())
    return caches


def sources_to_index(path: Path, out: str | None) -> dict[str, dict[str, Any]]:
    """The arguments of each source's `read`. With `out`, their catalogs go into that folder."""
    wanted = {
        source.name: source.origin.arguments
        | ({"catalog": f"{out.rstrip('/')}/{_file_name(source.path)}.catalog"} if out else {})
        for source in read_recipe(path).sources
        if source.origin.name == "read"
    }
    if not wanted:
        raise ConfigError(f"No source of {path} has a `path`, so there is nothing to index.")
    return wanted


def _file_name(path: SourcePath) -> str:
    """A source's names as a relative path, with whatever a path or a glob would misread escaped."""
    unsafe = re.compile(r"[^\w .+=,@-]|^[._]|(?<=^recipe)\.")
    return name_of(tuple(unsafe.sub(lambda found: f"%{ord(found[0]):02X}", name) for name in path))


def _hold_to_arguments(out: Folder, name: str, calls: Sequence[Call]) -> None:
    """A cache cannot see what registered functions were given, but a recipe shows it."""
    own = [call for call in calls if call.name not in registry.BUILT_IN]
    now = json.dumps(
        [{call.name: {key: part.plain() for key, part in call.parts.items()}} for call in own],
        default=str,
        sort_keys=True,
    )
    try:
        known = dict(json.loads(out.read(_ARGUMENTS) or "{}"))
    except (ValueError, TypeError):
        raise ConfigError(f"{out.path}/{_ARGUMENTS} is damaged. Delete it.") from None
    then = known.get(name, now)
    if then != now and ((out / name).entries() or (out / name / WORK).entries()):
        raise ConfigError(
            f"The cache {out.path}/{name} was made with other arguments. Delete it, or choose another --out.\n"
            f"  then: {then}\n  now:  {now}"
        )
    out.make()
    if known.get(name, "[]") != now:
        out.write(_ARGUMENTS, json.dumps({**known, name: now}).encode())


def _training_recipe(recipe: Recipe, out: Folder) -> dict[str, Any]:
    def rewritten(member: SourceRecipe | MixRecipe, given: Any) -> dict[str, Any]:
        given = given if isinstance(given, dict) else {}
        if isinstance(member, SourceRecipe):
            # A remote folder's recipe is downloaded before it is used, so it cannot point beside itself.
            name = _file_name(member.path)
            where = (out / name).path if out.is_remote else name
            kept = {"weight": given["weight"]} if "weight" in given else {}
            return {"path": where, **kept, "steps": _training_steps(member.steps)}
        sources = {
            name: rewritten(each, plain)
            for (name, each), plain in zip(member.members.items(), given["sources"].values(), strict=True)
        }
        then = {"then": list(map(_written, member.then))} if member.then else {}
        return {**{key: value for key, value in given.items() if key != "steps"}, "sources": sources, **then}

    document = recipe.where.plain()
    if isinstance(recipe.root, MixRecipe):
        return rewritten(recipe.root, document)
    document.pop("steps", None)
    return {**document, "source": rewritten(recipe.root, {})}


def _training_steps(steps: Sequence[Call]) -> list[Any]:
    """A cache is indexed, so a whole shuffle takes the place of a buffer."""
    names = [step.name for step in steps]
    kept = [_written(step) for step in steps if step.name in _FOR_TRAINING and step.name != "shuffle_buffer"]
    return ["shuffle"] * ("shuffle_buffer" in names and "shuffle" not in names) + kept


def _written(call: Call) -> Any:
    """With its paths resolved, since it will stand in another folder."""
    arguments = {
        key: call.arguments[key] if isinstance(call.arguments[key], str | list) else part.plain()
        for key, part in call.parts.items()
    }
    return {call.name: arguments} if arguments else call.name
