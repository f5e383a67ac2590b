"""Preparing a recipe: each source goes through its finite steps into a cache, and a new recipe reads those."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from plait.core import SourcePath, name_of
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
        steps = [step for step in source.steps if step.built_in not in _FOR_TRAINING]
        if source.opener.built_in == "read":  # scan on the engine first, so that `read` finds its catalog ready
            with source.opener.where.locate_errors(source.opener.parts), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # `read` gives the same warnings below
                scanned(source.opener.arguments, engine)
        step = source.dataset(steps)._step
        _check_arguments(out, name, [source.opener, *steps])
        with source.opener.where.locate_errors():
            caches[source.name] = cached(step, (out / name).path, engine=engine).source
    out.write(RECIPE, _HEADER + yaml.safe_dump(_training_recipe(recipe, out), sort_keys=False).encode())
    return caches


def sources_to_index(path: Path, out: str | None) -> dict[str, dict[str, Any]]:
    """The arguments of each source's `read`. With `out`, their catalogs go into that folder."""
    wanted = {
        source.name: source.opener.arguments
        | ({"catalog": f"{out.rstrip('/')}/{_file_name(source.path)}.catalog"} if out else {})
        for source in read_recipe(path).sources
        if source.opener.built_in == "read"
    }
    if not wanted:
        raise ConfigError(f"No source of {path} has a `path`, so there is nothing to index.")
    return wanted


def _file_name(path: SourcePath) -> str:
    """A source's names as a relative path, with whatever a path or a glob would misread escaped."""
    unsafe = re.compile(r"[^\w .+=,@-]|^[._]|(?<=^recipe)\.")
    return name_of(tuple(unsafe.sub(lambda found: f"%{ord(found[0]):02X}", name) for name in path))


def _check_arguments(out: Folder, name: str, calls: Sequence[Call]) -> None:
    """Refuses a cache that was made with other arguments to registered functions, which its manifest cannot show."""
    own = [call for call in calls if not call.built_in]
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
    return ["shuffle"] * ("shuffle" not in names) + [_written(step) for step in kept if step.name != "shuffle_buffer"]


def _written(call: Call) -> Any:
    """A call as YAML data. Its paths are the resolved ones, because the new recipe lies in another folder."""
    resolved = {key: str(value) if isinstance(value, Path) else value for key, value in call.arguments.items()}
    arguments = {
        key: resolved[key] if isinstance(resolved[key], str | list) else part.plain()
        for key, part in call.parts.items()
    }
    return {call.name: arguments} if arguments else call.name
