"""The commands that look at one step of a run: peek, trace and state."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from plait.analysis.peek import batches_from, decoded_rows, sample_keys
from plait.analysis.wording import clipped
from plait.cli.options import (
    Imports,
    Json,
    MoreStates,
    RecipePath,
    States,
    StepNumber,
    StepRange,
    open_recipe,
    states_in,
)
from plait.cli.terminal import emit, save, say, table
from plait.core import name_of
from plait.errors import StateError
from plait.loader.history import History
from plait.loader.state import State, merge_states, read_state

_CHARACTERS_SHOWN = 400  # of each value
_WORDS = {
    "length": "Length from step {step:,}: {value:,}",
    "skip": "Skipped before step {step:,}: {value:,} batches",
    "exclude": "Excluded from step {step:,}: these rows of {source}, counted through its files: {value}",
    "epoch": "Epoch from step {step:,}: {value:,}",
}


def peek(
    recipe: RecipePath,
    step: StepNumber = 0,
    more: MoreStates = None,
    states: States = None,
    tokenizer: Annotated[str | None, typer.Option(help="Decodes data that was tokenized beforehand.")] = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Show a step's global batch, with its tokens decoded to text. With --json, long texts stay whole.

    Files' bytes, decoded pictures and recordings, and lists of over 4,096 floats are described, and not printed.
    """
    for row in decoded_rows(open_recipe(recipe, imports, states, more), step, tokenizer):
        if as_json:
            emit(row)
            continue
        say(f"slot {row['slot']}: {', '.join(row['sources']) or 'padding'}", "bold cyan")
        for name, value in {**row["columns"], **row["decoded"]}.items():
            for number, line in enumerate(clipped(str(value), _CHARACTERS_SHOWN).split("\n")):
                say(f"    | {line}" if number else f"  {name}: {line}")


def trace(
    recipe: RecipePath,
    step: StepRange,
    more: MoreStates = None,
    states: States = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """List the documents behind each row of the global batch, at a step or in a range of steps.

    A range includes both ends, and gives each piece its `step`. The table also has a tar sample's key.
    """
    parsed = open_recipe(recipe, imports, states, more)
    traces = zip(step, batches_from(parsed, step.start, len(step)), strict=True)
    pieces = ({"step": at, **piece} if len(step) > 1 else piece for at, (_, trace) in traces for piece in trace)
    if as_json:
        for piece in pieces:
            emit(piece)
        return
    keys = sample_keys(parsed, listed := list(pieces))
    headings = [">step", ">slot", "source", "file", ">row", ">line", ">tokens", "key"]
    shown = slice(0 if len(step) > 1 else 1, None if keys else -1)
    table(headings[shown], (_cells(piece, keys)[shown] for piece in listed))


def _cells(piece: dict[str, Any], keys: dict[tuple[str, int], str]) -> list[object]:
    span = None if piece["start"] is None else f"{piece['start']}:{piece['stop']}"
    place = piece["file"], str(piece["row"]), piece["line"] and str(piece["line"])
    return [piece.get("step"), piece["slot"], piece["source"], *place, span, keys.get((piece["file"], piece["row"]))]


def state(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="States, saved as JSON.")],
    out: Annotated[Path | None, typer.Option(help="Merge the ranks' states into this file.")] = None,
    as_json: Json = False,
) -> None:
    """Show what saved states hold, and merge the ranks' parts into one.

    A file holds loader.state_dict() as JSON, or a list of such states.
    """
    given = [(file, each) for file in files for each in states_in(file)]
    try:
        merged, problem = merge_states([each for _, each in given]), None
        if (joined := read_state(merged)).history.fields and len(joined.lanes) < joined.history.lanes:
            raise StateError(f"They hold {len(joined.lanes)} of {joined.history.lanes} lanes.")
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
    sizes = last["batches"] or ", ".join(f"{size:,} from step {step:,}" for step, size in last["batch_sizes"])
    say(f"{last['file']}: seed {last['seed']}, {last['lanes']} lanes, batch size {sizes}", "bold")
    table(["source", "data", "operations"], ([name, *each.values()] for name, each in last["sources"].items()))
    if own := last["source_batch_sizes"]:
        say("Rows in a batch: " + ", ".join(f"{name} {size:,}" for name, size in own.items()))
    for name, phases in last["weights"].items():
        for step, weights in phases:
            shares = ", ".join(f"{key} {weight / sum(weights.values()):.1%}" for key, weight in weights.items())
            say(f"Weights{f' in {name}' if name else ''} from step {step:,}: {shares}")
    for change in last["changes"]:
        if change["change"] not in ("weights", "batch_size"):  # which are shown above
            say(clipped(_WORDS[change["change"]].format(**change), _CHARACTERS_SHOWN))
    if problem:
        say(f"This is not one whole state. {problem}", "yellow")
    else:
        dividing = f" that divides {last['lanes']}" if (last["batches"] or "").startswith("Budget") else ""
        say(f"Merged into {out}." if out else f"This is a whole state: it resumes on any number of ranks{dividing}.")


def _described(file: Path, state: State) -> dict[str, Any]:
    history = state.history
    lanes, held = history.parts or history.lanes, () if history.parts else state.lanes  # each rank then plans all
    return {
        "file": str(file),
        "step": state.step,
        "epoch": state.epoch,
        "seed": history.seed,
        "lanes": lanes,
        "lanes_held": [min(held, default=0), max(held, default=lanes - 1)],
        "batch_sizes": [] if history.batches else _in_steps(history, history.batch_sizes),
        "batches": history.batches or None,
        "source_batch_sizes": {name_of(each.path): each.batch_size for each in history.chains if each.batch_size},
        "sources": {name_of(c.path): {"data": c.data, "steps": c.steps} for c in history.chains if not c.weights},
        "weights": {"/".join(each.path): _in_steps(history, each.phases()) for each in history.chains if each.weights},
        "changes": _changes(history),
    }


def _in_steps(history: History, phases: Sequence[tuple[int, Any]]) -> list[tuple[int, Any]]:
    return list({history.step_at(tick): value for tick, value in phases}.items())


def _changes(history: History) -> list[dict[str, Any]]:
    """Those made and those planned, in the order in which they take effect."""
    found: list[tuple[int, str, str | None, Any]] = [(tick, "epoch", None, epoch) for tick, epoch in history.jumps]
    found += [(tick, "batch_size", None, size) for tick, size in history.batch_sizes[1:]]
    found += [(tick, "length", None, length) for tick, length in history.lengths[1:]]
    for chain in history.chains:
        found += [(tick, "weights", "/".join(chain.path) or None, weights) for tick, weights in chain.phases()[1:]]
        found += [(tick, "exclude", name_of(chain.path), rows) for tick, rows in chain.excluded]
    found += [(history.tick_at(step), "skip", None, count) for step, count in history.skips]
    return [
        {"step": history.step_at(tick), "change": change, "source": source, "value": value}
        for tick, change, source, value in sorted(found, key=lambda each: each[0])
    ]
