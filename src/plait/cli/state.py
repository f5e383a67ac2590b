"""`plait state`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from plait.analysis.batches import states_in
from plait.cli.options import Json
from plait.cli.terminal import emit, save, say, table
from plait.core.context import name_of
from plait.errors import StateError
from plait.loader.state import State, merge_states, read_state


def state(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="States, saved as JSON.")],
    out: Annotated[Path | None, typer.Option(help="Merge the ranks' states into this file.")] = None,
    as_json: Json = False,
) -> None:
    """Show what saved states hold, and merge the ranks' parts into one."""
    given = [(file, each) for file in files for each in states_in(file)]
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
    setup = state.setup
    held = len(state.cursors) if setup.fields else setup.lanes
    return {
        "file": str(file),
        "step": state.step,
        "epoch": state.epoch,
        "seed": setup.seed,
        "lanes": setup.lanes,
        "lanes_held": [state.first_lane, state.first_lane + held - 1],
        "batch_sizes": setup.batch_sizes,
        "sources": {name_of(c.path): {"data": c.data, "steps": c.steps} for c in setup.chains if not c.weights},
        "weights": {"/".join(chain.path): chain.weights for chain in setup.chains if chain.weights},
    }
