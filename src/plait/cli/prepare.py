"""`plait prepare`."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from plait.cli.options import EngineName, Imports, Json, RecipePath, WorkerCount, open_recipe
from plait.cli.terminal import emit, say, size, table

if TYPE_CHECKING:
    from plait.prepare.build import Engine


def prepare(
    recipe: RecipePath,
    out: Annotated[str, typer.Option("--out", metavar="FOLDER", help="A folder or URL for the caches.")],
    engine: EngineName = "local",
    workers: WorkerCount = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Run each source's finite steps once, into a cache to train on.

    Shuffling, repeating and mixing are left to FOLDER/recipe.yaml. Run it again to go on after a kill.
    """
    from plait.loader.stats import dropped_and_padded
    from plait.prepare.folder import Folder
    from plait.prepare.source import describe_losses
    from plait.recipe.prepare import RECIPE, prepare_recipe

    parsed, folder = open_recipe(recipe.absolute(), imports), Folder.at(out, None)
    with engine_for(engine, workers, imports) as runner, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* was cached with ")  # the table says it
        caches = prepare_recipe(parsed, folder, runner)
    sources: dict[str, dict[str, Any]] = {
        name: {
            "folder": cache.name,
            "rows": int(cache.block_rows.sum()),
            "shards": cache.file_count,
            "bytes": sum(file.size for file in cache.files()),
            **dropped_and_padded(cache.losses),
        }
        for name, cache in caches.items()
    }
    written = f"{folder.path}/{RECIPE}"
    if as_json:
        return emit({"recipe": written, "sources": sources})
    table(
        ["source", ">rows", ">shards", ">size", "on the way"],
        (
            [name, each["rows"], each["shards"], size(each["bytes"]), describe_losses(caches[name].losses) or None]
            for name, each in sources.items()
        ),
    )
    say(
        f"To train, download {written} and plait.load it." if folder.is_remote else f"To train: plait.load({written!r})"
    )


@contextmanager
def engine_for(name: str, workers: int | None, imports: list[str] | None) -> Iterator[Engine]:
    import cloudpickle  # type: ignore[import-untyped, unused-ignore]

    from plait.prepare.engines import open_engine

    if name == "ray":  # other machines lack these files, so their code travels with the tasks
        files = {str(Path(each).resolve()) for each in imports or () if each.endswith(".py")}
        for module in list(sys.modules.values()):
            if getattr(module, "__dict__", {}).get("__file__") in files:
                cloudpickle.register_pickle_by_value(module)
    with open_engine(name, workers) as engine:
        yield engine
