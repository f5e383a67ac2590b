"""The commands that look at stored data or write it: inspect, index, prepare and cache."""

from __future__ import annotations

import warnings
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any

import typer

from plait.analysis.inspect import summary_of
from plait.analysis.wording import byte_size, clipped, counted
from plait.cli.options import EngineName, Imports, Json, RecipePath, WorkerCount, import_code
from plait.cli.terminal import emit, say, table
from plait.errors import DroppedRowsWarning, one_of
from plait.io import disk_cache
from plait.recipe.parse import read_recipe

if TYPE_CHECKING:
    from plait.prepare.build import Engine

_FILES_SHOWN = 10


def inspect(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Files, folders, globs or URLs.")],
    format: Annotated[str | None, typer.Option(help="The format, where it cannot be told.")] = None,
    rows: Annotated[int, typer.Option(min=0, help="How many rows to show.")] = 3,
    dtype: Annotated[str | None, typer.Option(help="For token files that do not state it, such as uint16.")] = None,
    eos: Annotated[int | None, typer.Option(help="For token files: the token after each document.")] = None,
    bos: Annotated[int | None, typer.Option(help="For token files: the token before each document.")] = None,
    length: Annotated[int | None, typer.Option(help="For token files: rows of this many tokens.")] = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Show the format, files, schema, blocks and first rows of some data, and what will make it slow."""
    import_code(imports)
    summary = summary_of(paths, format, rows, dtype=dtype, eos=eos, bos=bos, length=length)
    if as_json:
        return emit(summary)
    files = summary["files"]
    totals = [counted(len(files), "file"), byte_size(summary["bytes"]), counted(summary["rows"], "row")]
    totals += [
        counted(summary[key], key[:-1].replace("_", " ")) for key in ("tokens", "dropped_tokens") if summary.get(key)
    ]
    say(f"{', '.join(summary['formats'])}: {', '.join(totals)}", "bold")
    spread = "{min:,} to {max:,} rows (median {median:,})".format(**summary["block_rows"])
    say(f"{counted(summary['blocks'], 'block')} of {spread}; fingerprint {summary['fingerprint']}")
    listed = [[file["path"], byte_size(file["bytes"]), file["rows"], file["blocks"]] for file in files[:_FILES_SHOWN]]
    more = [[f"... and {len(files) - _FILES_SHOWN:,} more", "", "", ""]] * (len(files) > _FILES_SHOWN)
    table(["file", ">size", ">rows", ">blocks"], listed + more)
    table(["column", "type"], summary["schema"].items())
    for number, row in enumerate(summary["sample"]):
        say(f"row {number}", "bold cyan")
        for name, value in row.items():
            say(f"  {name}: {clipped(repr(value), 200)}")
    for advice in summary["advice"]:
        say(f"\n{advice}", "yellow")


def index(
    paths: Annotated[
        list[str],
        typer.Argument(metavar="PATH...", help="One source's files, folders, globs or URLs; or a YAML recipe."),
    ],
    out: Annotated[
        str | None,
        typer.Option("--out", metavar="PATH", help="The file to save the catalog as; for a recipe, a folder."),
    ] = None,
    engine: EngineName = "local",
    workers: WorkerCount = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Scan files into catalogs, so that no rank has to.

    They go into this machine's cache, and are saved at --out, or where a recipe's source names its `catalog`.
    """
    from plait.prepare.scans import indexed
    from plait.recipe.prepare import sources_to_index

    modules = import_code(imports)
    is_recipe = len(paths) == 1 and paths[0].lower().endswith((".yaml", ".yml"))
    wanted = sources_to_index(Path(paths[0]), out) if is_recipe else {"data": {"paths": paths, "catalog": out}}
    sources: dict[str, dict[str, Any]] = {}
    with _engine(engine, workers, modules) as opened:
        for name, arguments in wanted.items():
            source = indexed(arguments, opened)
            sources[name] = {
                "files": source.file_count,
                "rows": int(source.block_rows.sum()),
                "blocks": len(source.block_rows),
                "bytes": sum(file.size for file in source.files()),
                "fingerprint": source.fingerprint,
                "catalog": arguments.get("catalog"),
            }
    if as_json:
        return emit({"sources": sources})
    table(
        ["source", ">files", ">rows", ">blocks", ">size", "fingerprint", "catalog"],
        ([name, *{**each, "bytes": byte_size(each["bytes"])}.values()] for name, each in sources.items()),
    )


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

    modules = import_code(imports)
    parsed, folder = read_recipe(recipe.absolute()), Folder.at(out, None)
    with _engine(engine, workers, modules) as opened, warnings.catch_warnings():
        warnings.simplefilter("ignore", DroppedRowsWarning)  # the table reports them
        caches = prepare_recipe(parsed, folder, opened)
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
            [name, each["rows"], each["shards"], byte_size(each["bytes"]), describe_losses(caches[name].losses) or None]
            for name, each in sources.items()
        ),
    )
    say(
        f"To train, download {written} and plait.load it." if folder.is_remote else f"To train: plait.load({written!r})"
    )


def _engine(name: str, workers: int | None, modules: list[ModuleType]) -> AbstractContextManager[Engine]:
    import cloudpickle  # type: ignore[import-untyped, unused-ignore]

    from plait.prepare.engines import open_engine

    if name == "ray":  # other machines lack the imported files, so their code travels with the tasks
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
    return open_engine(name, workers)


def cache(action: Annotated[str, typer.Argument(metavar="[show|clear]")] = "show", as_json: Json = False) -> None:
    """Show or clear plait's cache. Clearing it changes no batch."""
    clearing = one_of("The action", action, ("show", "clear")) == "clear"
    freed = disk_cache.clear() if clearing else 0
    entries, folder, limit = disk_cache.contents(), disk_cache.folder(), disk_cache.limit()
    sizes = {kind: [entry.size for entry in entries if entry.kind == kind] for kind in disk_cache.KINDS}
    total = sum(entry.size for entry in entries)
    if as_json:
        kinds = {kind: {"files": len(each), "bytes": sum(each)} for kind, each in sizes.items()}
        return emit({"folder": str(folder), "bytes": total, "limit": limit, "freed": freed, "kinds": kinds})
    say(f"{folder} holds {byte_size(total)}, of at most {byte_size(limit)}.", "bold")
    if clearing:
        say(f"Freed {byte_size(freed)}.{' What is left is in use.' * bool(entries)}")
    else:
        table(["kind", ">files", ">size"], ([kind, len(each), byte_size(sum(each))] for kind, each in sizes.items()))
