"""The commands that look at one step of a run: peek, trace and state."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from plait.analysis.peek import batch_at, decoded_rows
from plait.analysis.wording import clipped
from plait.cli.options import Imports, Json, MoreStates, RecipePath, States, StepNumber, open_recipe
from plait.cli.terminal import emit, save, say, table
from plait.core import name_of
from plait.errors import ConfigError, StateError
from plait.loader.state import State, merge_states, read_state

_CHARACTERS_SHOWN = 400  # of each value


def peek(
    recipe: RecipePath,
    step: StepNumber = 0,
    more: MoreStates = None,
    states: States = None,
    tokenizer: Annotated[str | None, typer.Option(help="Decodes data that was tokenized beforehand.")] = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Show a step's global batch, with its tokens decoded to text. With --json, long values stay whole."""
    for row in decoded_rows(open_recipe(recipe, imports), step, _given_states(states, more), tokenizer):
        if as_json:
            emit(row)
            continue
        say(f"slot {row['slot']}: {', '.join(row['sources']) or 'padding'}", "bold cyan")
        for name, value in {**row["columns"], **row["decoded"]}.items():
            say(f"  {name}: " + clipped(str(value), _CHARACTERS_SHOWN).replace("\n", "\n    | "))


def trace(
    recipe: RecipePath,
    step: StepNumber,
    more: MoreStates = None,
    states: States = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """List the documents behind each row of a step's global batch."""
    _, pieces = batch_at(open_recipe(recipe, imports), step, _given_states(states, more))
    if as_json:
        for piece in pieces:
            emit(piece)
        return
    rows = [
        [piece["slot"], piece["source"], piece["file"], str(piece["row"]), piece["line"] and str(piece["line"]), span]
        for piece in pieces
        for span in [None if piece["start"] is None else f"{piece['start']}:{piece['stop']}"]
    ]
    table([">slot", "source", "file", ">row", ">line", ">tokens"], rows)


def state(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="States, saved as JSON.")],
    out: Annotated[Path | None, typer.Option(help="Merge the ranks' states into this file.")] = None,
    as_json: Json = False,
) -> None:
    """Show what saved states hold, and merge the ranks' parts into one."""
    given = [(file, each) for file in files for each in _states_in(file)]
    try:
        merged, problem = merge_states([each for _, each in given]), None
    except StateError as error:
        if out:
            raise
        problem = str(error)
    if out:
        save(out, json.dumps(merged) + "\n")
    states = [_described(file, read_state(each)) for file, each in given]
    if as_json:
        return emit({"whole": problem is None, "problem": problem, "states": states})

    table(
        ["file", ">step", ">epoch", "lanes held"],
        ([each["file"], each["step"], each["epoch"], "{} to {}".format(*each["lanes_held"])] for each in states),
    )
    last = max(states, key=lambda each: each["step"])
    sizes = ", ".join(f"{size:,} from step {step:,}" for step, size in last["batch_sizes"])
    say(f"{last['file']}: seed {last['seed']}, {last['lanes']} lanes, batch size {sizes}", "bold")
    table(["source", "data", "steps"], ([name, *each.values()] for name, each in last["sources"].items()))
    for name, phases in last["weights"].items():
        for step, weights in phases:
            shares = ", ".join(f"{key} {weight / sum(weights.values()):.1%}" for key, weight in weights.items())
            say(f"Weights{f' in {name}' * bool(name)} from step {step:,}: {shares}")
    if problem:
        say(f"This is not one whole state. {problem}", "yellow")
    else:
        say(f"Merged into {out}." if out else "This is a whole state: it resumes on any number of ranks.")


def _described(file: Path, state: State) -> dict[str, Any]:
    history = state.history
    held = len(state.cursors) if history.fields else history.lanes
    return {
        "file": str(file),
        "step": state.step,
        "epoch": state.epoch,
        "seed": history.seed,
        "lanes": history.lanes,
        "lanes_held": [state.first_lane, state.first_lane + held - 1],
        "batch_sizes": history.batch_sizes,
        "sources": {name_of(c.path): {"data": c.data, "steps": c.steps} for c in history.chains if not c.weights},
        "weights": {"/".join(chain.path): chain.weights for chain in history.chains if chain.weights},
    }


def _given_states(files: list[Path] | None, more: list[Path] | None) -> list[Any]:
    """A shell expands `--state rank-*.json` to one option followed by plain arguments, which arrive as `more`."""
    if more and not files:
        raise ConfigError(f"There is one argument too many: {more[0]}. If it is a state, put --state before it.")
    return [each for file in (*(files or ()), *(more or ())) for each in _states_in(file)]


def _states_in(file: Path) -> list[Any]:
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
