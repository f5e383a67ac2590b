"""`plait peek`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any

import typer

from plait.analysis.batches import Batch, batch_at
from plait.analysis.probes import leaves, lineage
from plait.cli.options import Imports, Json, MoreStates, RecipePath, States, Step, open_recipe, state_files
from plait.cli.terminal import clipped, emit, say
from plait.core.context import name_of
from plait.recipe.parse import Recipe
from plait.tokenizers.tokenizer import load_tokenizer

_SHOWN = 400  # characters of each value


def peek(
    recipe: RecipePath,
    step: Step = 0,
    more: MoreStates = None,
    states: States = None,
    tokenizer: Annotated[str | None, typer.Option(help="Decodes data that was tokenized beforehand.")] = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Show a step's global batch, with its tokens decoded to text. With --json, long values stay whole."""
    parsed = open_recipe(recipe, imports)
    for row in decoded_rows(parsed, *batch_at(parsed, step, state_files(states, more)), tokenizer):
        if as_json:
            emit(row)
            continue
        say(f"slot {row['slot']}: {', '.join(row['sources']) or 'padding'}", "bold cyan")
        for name, value in {**row["columns"], **row["decoded"]}.items():
            say(f"  {name}: " + clipped(str(value), _SHOWN).replace("\n", "\n    | "))


def decoded_rows(
    recipe: Recipe, batch: Batch, pieces: list[dict[str, Any]], tokenizer: str | None = None
) -> list[dict[str, Any]]:
    sources: dict[int, dict[str, None]] = defaultdict(dict)
    for piece in pieces:
        sources[piece["slot"]][piece["source"]] = None
    decoder = cache(lambda name: _loaded(tokenizer) if tokenizer else _decoder(recipe, name))
    rows = []
    for slot, values in enumerate(zip(*batch.values(), strict=True)):
        columns, names = dict(zip(batch, values, strict=True)), list(sources[slot])
        decode = decoder(names[0]) if names else None
        decoded = {name: decode(ids) for name, ids in columns.items() if decode and _holds_tokens(name, ids)}
        rows.append({"slot": slot, "sources": names, "decoded": decoded, "columns": columns})
    return rows


def _holds_tokens(name: str, value: Any) -> bool:
    named = name.endswith(("input_ids", "labels", "tokens"))
    return named and isinstance(value, list) and all(type(each) is int for each in value)


def _decoder(recipe: Recipe, source: str) -> Callable[[list[int]], str] | None:
    root = recipe.dataset._step
    steps = [step for path in leaves(root) if name_of(path) == source for step in lineage(root, path)]
    for step in reversed(steps):
        if hasattr(step, "tokenizer"):
            decode: Callable[[list[int]], str] = step.tokenizer.decode
            return decode
    # A cache hides the steps before it.
    calls = [call for each in recipe.sources if source in (each.name, "data") for call in each.steps]
    specs = [call.arguments["tokenizer"] for call in calls if call.name in ("tokenize", "chat")]
    return _loaded(specs[-1]) if specs else None


@cache
def _loaded(spec: str) -> Callable[[list[int]], str]:
    return load_tokenizer(spec, eos=False).decode
