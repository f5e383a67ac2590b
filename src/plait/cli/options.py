"""The arguments that several commands share."""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import re
import sys
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import typer

from plait.analysis.plan import MOST_STEPS, steps_for
from plait.errors import ConfigError, StateError, whole_number
from plait.loader.state import read_state
from plait.recipe.parse import MixRecipe, Recipe, read_recipe


def _reachable(step: int | None) -> int | None:
    if step is not None and step > MOST_STEPS:
        raise typer.BadParameter(f"no run has more than {MOST_STEPS:,} steps.")
    return step


def _count(text: str) -> float:
    if not (found := re.fullmatch(r"(\d[\d_]*\.?\d*(?:E\+?\d\d?)?)([KMBT]?)", text.upper())):
        raise typer.BadParameter(f"{text!r} is not a number such as 2e12, 300B or 1.5T.")
    return int(Decimal(found[1]) * 1000 ** ["", *"KMBT"].index(found[2]))


def _steps(text: str) -> range:
    if not (found := re.fullmatch(r"\+?(\d[\d_]*)(?:-(\d[\d_]*))?", text)) or int(found[1]) > int(found[2] or found[1]):
        raise typer.BadParameter(f"{text!r} is neither a step from 0, nor a range such as 100-120.")
    _reachable(last := int(found[2] or found[1]))
    return range(int(found[1]), last + 1)


def _mapping(text: str) -> dict[str, Any]:
    import yaml

    with suppress(yaml.YAMLError):
        if isinstance(value := yaml.safe_load(text), dict):
            return value
    raise typer.BadParameter(f"""{text!r} is not a JSON object such as '{{"encoding": "cp1252"}}'.""")


def read_options(
    config: str | None, split: str | None, format: str | None, format_options: str | None
) -> dict[str, Any]:
    """The arguments of `read` that were given."""
    options = None if format_options is None else _mapping(format_options)
    arguments = {"config": config, "split": split, "format": format, "format_options": options}
    return {name: value for name, value in arguments.items() if value is not None}


ConfigName = Annotated[str | None, typer.Option(metavar="NAME", help="One config of a dataset card.")]
SplitName = Annotated[str | None, typer.Option(metavar="NAME", help="One split of a folder, such as train; or all.")]
FormatName = Annotated[str | None, typer.Option(help="The format, where it cannot be told.")]
FormatOptions = Annotated[
    str | None, typer.Option(metavar="JSON", help="""What a file cannot say, such as '{"encoding": "cp1252"}'.""")
]
RecipePath = Annotated[Path, typer.Argument(metavar="RECIPE", help="A YAML recipe.", show_default=False)]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Imports = Annotated[
    list[str] | None,
    typer.Option(
        "--import", metavar="CODE", help="A .py file or a module that registers sources, steps or formats. Repeatable."
    ),
]
StepNumber = Annotated[int, typer.Option(min=0, callback=_reachable, help="The step, from 0, counted over all epochs.")]
StepRange = Annotated[
    range,
    typer.Option(
        parser=_steps, metavar="N[-M]", help="A step, from 0, or the steps from one to another, as in 100-120."
    ),
]
Steps = Annotated[
    int | None,
    typer.Option(min=1, callback=_reachable, help="The run's length. Left out: max_steps, or else budget."),
]
Tokens = Annotated[
    float | None, typer.Option(parser=_count, metavar="N", help="The run's length in tokens, such as 2e12, 300B or 1T.")
]
WorldSize = Annotated[int, typer.Option(min=1, help="The number of data-parallel ranks.")]
States = Annotated[
    list[Path] | None,
    typer.Option("--state", metavar="FILE", help="A state that the run saved. Repeat it for each rank's file."),
]
MoreStates = Annotated[list[Path] | None, typer.Argument(hidden=True, metavar="FILE")]
EngineName = Annotated[
    str, typer.Option("--engine", metavar="local|ray", help="This machine's cores, or a running Ray cluster.")
]
WorkerCount = Annotated[
    int | None, typer.Option("--workers", metavar="N", help="The most tasks at a time. Default: one for each core.")
]


def run_length(recipe: Recipe, steps: int | None, tokens: float | None) -> int:
    if steps is not None and tokens is not None:
        raise ConfigError("--steps and --tokens each say how long the run is. Leave one out.")
    if tokens is None and (steps or recipe.options.get("steps") is not None):
        return steps or whole_number("max_steps", recipe.options["steps"])
    if tokens is None and isinstance(recipe.root, MixRecipe):
        tokens = recipe.root.options.get("budget")
    if tokens is None:
        raise ConfigError("Say how long the run is: pass --steps or --tokens, or give the recipe a max_steps.")
    return steps_for(recipe, tokens)


def open_recipe(
    path: Path, imports: list[str] | None, states: list[Path] | None = None, more: list[Path] | None = None
) -> Recipe:
    """A shell expands `--state rank-*.json` to one option followed by plain arguments, which arrive as `more`."""
    if more and not states:
        raise ConfigError(f"There is one argument too many: {more[0]}. If it is a state, put --state before it.")
    import_code(imports)
    recipe = read_recipe(path)
    return replace(recipe, states=[each for file in (*(states or ()), *(more or ())) for each in states_in(file)])


def states_in(file: Path) -> list[Any]:
    """A file holds one state as JSON, or a list of them."""
    try:
        found = json.loads(file.read_bytes())
        states = found if isinstance(found, list) and found else [found]
        for state in states:
            read_state(state)
    except OSError as error:
        raise StateError(f"Cannot read {file}: {error.strerror}.") from None
    except (ValueError, RecursionError):
        raise StateError(f"{file} is not JSON. Save a state with json.dump(loader.state_dict(), file).") from None
    except StateError as error:
        raise StateError(f"{file}: {error}") from None
    return states


def import_code(imports: list[str] | None) -> list[ModuleType]:
    """Returns the modules that were given as files. A file can import its neighbours, as under `python file.py`."""
    files = []
    for name in imports or ():
        is_file = name.endswith(".py")
        if is_file and not os.path.isfile(name):
            raise ConfigError(f"Cannot import {name}: there is no such file.")
        folder = os.path.dirname(os.path.abspath(name)) if is_file else os.getcwd()
        if folder not in sys.path:
            sys.path.append(folder)
        try:
            if is_file:
                files.append(_import_file(Path(name).resolve()))
            else:
                importlib.import_module(name)
        except Exception as error:
            raise ConfigError(f"Cannot import {name}: {type(error).__name__}: {error}") from error
    return files


def _import_file(file: Path) -> ModuleType:
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("__file__") == str(file):
            return module
    name = file.stem if file.stem not in sys.modules else f"{file.stem}_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]
