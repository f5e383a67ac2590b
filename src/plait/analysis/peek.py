"""The global batch at one step of a run, with its tokens decoded to text and its media summed up."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, cast

from plait.analysis.batches import WHOLE, batches
from plait.analysis.values import shown_row
from plait.core import name_of
from plait.errors import warn
from plait.io.progress import progress
from plait.ops.decode import DecodeAudio
from plait.recipe.parse import Recipe
from plait.sources.shards import SamplePlace, ShardSource
from plait.tokenizers.tokenizer import load_tokenizer


def batches_from(recipe: Recipe, step: int, count: int = 1) -> Iterator[tuple[dict[str, Any], list[dict[str, Any]]]]:
    """Each step's batch, and its trace."""
    if (end := recipe.options.get("steps")) is not None and step + count > end:
        warn(f"The recipe ends the run before this step (max_steps: {end}).")
    with recipe.resumed(**WHOLE, prefetch=0) as loader:
        if not loader._begun().epoch.last_stage.indexed:  # it must go there step by step, so strides show progress
            start = loader.step if loader.step <= step else 0
            stride = max(1000, (step - start) // 50)
            with progress(f"Going to step {step:,}", step - start) as advance:
                for stop in range(start + stride, step, stride):
                    loader.seek(stop)
                    advance(stride)
        loader.seek(step)
        for batch in batches(loader, count):
            yield batch, loader.trace()


def decoded_rows(recipe: Recipe, step: int, tokenizer: str | None = None) -> list[Any]:
    [(batch, pieces)] = batches_from(recipe, step)
    sources: dict[int, dict[str, None]] = defaultdict(dict)
    for piece in pieces:
        sources[piece["slot"]][piece["source"]] = None
    decoder = cache(lambda name: _loaded(tokenizer) if tokenizer else _decoder(recipe, name))
    rows, rates = [], _sample_rates(recipe)
    for slot, values in enumerate(zip(*batch.values(), strict=True)):
        columns, names = shown_row(dict(zip(batch, values, strict=True)), rates), list(sources[slot])
        decode = decoder(names[0]) if names else None
        decoded = {name: decode(ids) for name, ids in columns.items() if decode and _holds_tokens(name, ids)}
        rows.append({"slot": slot, "sources": names, "decoded": decoded, "columns": columns})
    return rows


def _sample_rates(recipe: Recipe) -> dict[str, int | None]:
    """By column of decoded audio. The recipe knows the ops before a cache, and the pipeline those that users add."""
    calls = [call.arguments for node in recipe.nodes() for call in node.steps if call.built_in == "decode_audio"]
    ops = recipe.form.every(DecodeAudio)
    found = {(call["column"], call.get("sample_rate")) for call in calls} | {(op.name, op.sample_rate) for op in ops}
    names = Counter(name for name, _ in found)
    return {name: rate if names[name] == 1 else None for name, rate in found}


def sample_keys(recipe: Recipe, pieces: list[dict[str, Any]]) -> dict[tuple[str, int], str]:
    """The keys of those pieces of a trace that lie in tar shards, by file and row."""
    keys, wanted = dict[tuple[str, int], str](), defaultdict(set)
    for piece in pieces:
        wanted[piece["file"]].add(piece["row"])
    for read in recipe.form.reads.values():
        if isinstance(source := read.source, ShardSource):
            rows = [each.in_source[row] for each in source.file_rows() for row in sorted(wanted[each.file])]
            keys |= {(place.file, place.row): cast(SamplePlace, place).key for place in source.places(rows)}
    return keys


def _holds_tokens(name: str, value: Any) -> bool:
    named = name.endswith(("input_ids", "labels", "tokens"))
    return named and isinstance(value, list) and all(type(each) is int for each in value)


def _decoder(recipe: Recipe, source: str) -> Callable[[list[int]], str] | None:
    ops = [op for path in recipe.form.sources if name_of(path) == source for op in recipe.form.lineage(path)]
    for op in reversed(ops):
        if hasattr(op, "tokenizer"):
            decode: Callable[[list[int]], str] = op.tokenizer.decode
            return decode
    # A cache hides the ops before it from the pipeline, but the recipe still names their tokenizer.
    calls = [call for each in recipe.sources if source in (each.name, "data") for call in each.steps]
    specs = [call.arguments["tokenizer"] for call in calls if call.built_in in ("tokenize", "chat")]
    return _loaded(specs[-1]) if specs else None


@cache
def _loaded(spec: str) -> Callable[[list[int]], str]:
    return load_tokenizer(spec, eos=False).decode
