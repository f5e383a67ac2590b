"""`plait index`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from plait.cli.options import EngineName, Imports, Json, WorkerCount, import_code
from plait.cli.prepare import engine_for
from plait.cli.terminal import emit, size, table
from plait.errors import ConfigError
from plait.recipe.parse import read_recipe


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

    import_code(imports)
    is_recipe = len(paths) == 1 and paths[0].lower().endswith((".yaml", ".yml"))
    wanted = _of_recipe(Path(paths[0]), out) if is_recipe else {"data": {"paths": paths, "catalog": out}}
    sources: dict[str, dict[str, Any]] = {}
    with engine_for(engine, workers, imports) as runner:
        for name, arguments in wanted.items():
            source = indexed(arguments, runner)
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
        ([name, *{**each, "bytes": size(each["bytes"])}.values()] for name, each in sources.items()),
    )


def _of_recipe(path: Path, out: str | None) -> dict[str, dict[str, Any]]:
    """The arguments of each source's `read`."""
    from plait.recipe.prepare import file_name

    wanted = {
        source.name: source.origin.arguments
        | ({"catalog": f"{out.rstrip('/')}/{file_name(source.path)}.catalog"} if out else {})
        for source in read_recipe(path).sources
        if source.origin.name == "read"
    }
    if not wanted:
        raise ConfigError(f"No source of {path} has a `path`, so there is nothing to index.")
    return wanted
