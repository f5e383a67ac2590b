"""`plait trace`."""

from __future__ import annotations

from plait.analysis.batches import batch_at
from plait.cli.options import Imports, Json, MoreStates, RecipePath, States, Step, open_recipe, state_files
from plait.cli.terminal import emit, table


def trace(
    recipe: RecipePath,
    step: Step,
    more: MoreStates = None,
    states: States = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """List the documents behind each row of a step's global batch."""
    _, pieces = batch_at(open_recipe(recipe, imports), step, state_files(states, more))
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
