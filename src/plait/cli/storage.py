"""The commands that look at stored data or write it: inspect, index, prepare and cache."""

from __future__ import annotations

import warnings
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any

import typer

from plait.analysis.inspect import index_summary, summary_of
from plait.analysis.wording import byte_size, clipped
from plait.cli.options import (
    ConfigName,
    EngineName,
    FormatName,
    FormatOptions,
    Imports,
    Json,
    RecipePath,
    SplitName,
    WorkerCount,
    import_code,
    read_options,
)
from plait.cli.terminal import emit, say, table
from plait.errors import ConfigError, DroppedRowsWarning, counted, one_of, warn
from plait.io import disk_cache
from plait.order.hashing import Ints
from plait.recipe.parse import Recipe, read_recipe
from plait.redact import redacted

if TYPE_CHECKING:
    from plait.prepare.build import Engine

_FILES_SHOWN = 10


def inspect(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Files, folders, globs or URLs.")],
    config: ConfigName = None,
    split: SplitName = None,
    format: FormatName = None,
    format_options: FormatOptions = None,
    rows: Annotated[int, typer.Option(min=0, help="How many rows to show.")] = 3,
    dtype: Annotated[str | None, typer.Option(help="For token files that do not state it, such as uint16.")] = None,
    eos: Annotated[int | None, typer.Option(help="For token files: the token after each document.")] = None,
    bos: Annotated[int | None, typer.Option(help="For token files: the token before each document.")] = None,
    length: Annotated[int | None, typer.Option(help="For token files: rows of this many tokens.")] = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Show the format, files, schema, blocks and first rows of some data, and what will make it slow.

    A binary value of over 16 bytes is never printed. It is described from its header, as in <JPEG 640 x 480, 81.2 kB>,
    or by its size alone without Pillow or soundfile. Given the folder of an index, it shows what that was made from.
    """
    import_code(imports)
    options = read_options(config, split, format, format_options)
    as_data = options or any(each is not None for each in (dtype, eos, bos, length))
    if not as_data and (summary := index_summary(paths)):
        return emit(summary) if as_json else _show_index(summary)
    summary = summary_of(paths, options, rows, dtype=dtype, eos=eos, bos=bos, length=length)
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
    more = [[f"... and {len(files) - _FILES_SHOWN:,} more", "", "", ""]] if len(files) > _FILES_SHOWN else []
    table(["file", ">size", ">rows", ">blocks"], listed + more)
    table(["column", "type"], summary["schema"].items())
    for number, row in enumerate(summary["sample"]):
        say(f"row {number}", "bold cyan")
        for name, value in row.items():
            say(f"  {name}: {clipped(repr(value), 200)}")
    for advice in summary["advice"]:
        say()
        say(advice, "yellow")


def _show_index(summary: dict[str, Any]) -> None:
    tokens = "no input_ids" if summary["tokens"] is None else counted(summary["tokens"], "token")
    rows = f"{summary['kept_rows']:,} of {counted(summary['rows'], 'row')} kept"
    say(f"index: {byte_size(summary['bytes'])}, {counted(summary['blocks'], 'block')}, {rows}, {tokens}", "bold")
    table(["made from", ""], summary["made_from"].items())


def index(
    paths: Annotated[
        list[str],
        typer.Argument(metavar="PATH...", help="One source's files, folders, globs or URLs; or a YAML recipe."),
    ],
    out: Annotated[
        str | None,
        typer.Option("--out", metavar="PATH", help="The file to save the catalog as; for a recipe, a folder."),
    ] = None,
    config: ConfigName = None,
    split: SplitName = None,
    format: FormatName = None,
    format_options: FormatOptions = None,
    engine: EngineName = "local",
    workers: WorkerCount = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Scan files into catalogs and build a recipe's indexes, so that no rank has to.

    Catalogs go into this machine's cache, and are saved at --out, or where a recipe's source names its `catalog`.
    An `index` step is built at its `path`, or else in this machine's cache.
    """
    from plait.prepare.scans import save_catalog, scanned_tokens
    from plait.recipe.index import built_indexes

    modules = import_code(imports)
    is_recipe = len(paths) == 1 and paths[0].lower().endswith((".yaml", ".yml"))
    recipe = read_recipe(Path(paths[0])) if is_recipe else None
    options = read_options(config, split, format, format_options)
    if recipe and options:
        key = next(iter(options))
        raise ConfigError(f"--{key.replace('_', '-')} is for files. In a recipe, give the source a `{key}`.")
    files = {"paths": paths, "catalog": out, **options}
    wanted = _to_scan(recipe, out, engine) if recipe else {"data": ("read", files)}
    sources: dict[str, dict[str, Any]] = {}
    with _engine(engine, workers, modules) as opened:
        for name, (opener, arguments) in wanted.items():
            source = save_catalog(arguments, opened) if opener == "read" else scanned_tokens(arguments, opened)
            sources[name] = {
                "files": source.file_count,
                "rows": int(source.block_rows.sum()),
                "blocks": len(source.block_rows),
                "bytes": sum(file.size for file in source.files()),
                "fingerprint": source.fingerprint,
                "catalog": redacted(arguments.get("catalog")),
                "tokens": _total(source.block_tokens),
            }
        # A worker may run in another folder, so a path that is given to a step must not be relative.
        built = built_indexes(read_recipe(Path(paths[0]).absolute()).root, opened) if recipe else ()
        indexes = [
            {
                "source": name,
                "rows": op.index.rows + op.index.filtered_rows,
                "kept_rows": op.index.rows,
                "tokens": _total(op.index.block_tokens),
                "path": op.index.name,
            }
            for name, op in built
        ]
    if as_json:
        return emit({"sources": sources, "indexes": indexes})
    if sources:
        headings = ["source", ">files", ">rows", ">blocks", ">size", "fingerprint", "catalog"]
        headings += [">tokens"] if any(each["tokens"] is not None for each in sources.values()) else []
        rows = ([name, *{**each, "bytes": byte_size(each["bytes"])}.values()] for name, each in sources.items())
        table(headings, (row[: len(headings)] for row in rows))
    if indexes:
        table(["source", ">rows", ">kept", ">tokens", "index"], (list(each.values()) for each in indexes))


def _total(tokens: Ints | None) -> int | None:
    return None if tokens is None else int(tokens.sum())


def _to_scan(recipe: Recipe, out: str | None, engine: str) -> dict[str, tuple[str, dict[str, Any]]]:
    """The name of each source's opener, and its arguments. It says first what will not go as the user may expect."""
    from plait.recipe.index import index_steps
    from plait.recipe.join import joined_sources
    from plait.recipe.prepare import catalog_in

    wanted, steps = {}, index_steps(recipe)
    for source in [*recipe.sources, *joined_sources(recipe)]:
        if (opener := source.opener.built_in) in ("read", "read_tokens"):
            saved = {"catalog": catalog_in(out, source)} if out and opener == "read" else {}
            wanted[source.name] = opener, source.opener.arguments | saved
    if not (wanted or steps):
        file = recipe.where.file
        raise ConfigError(f"No source of {file} has a `path`, token files or an `index`, so there is nothing to index.")
    if out and all(opener != "read" for opener, _ in wanted.values()):
        raise ConfigError("--out takes the catalogs of sources with a `path`, and there is none. Leave it out.")
    lines = {call.where.line for call in steps if not (call.arguments.get("path") or call.arguments.get("index"))}
    if (engine == "ray" or out) and lines:
        reach = "Ray's other nodes must be able to write there, and a job" if engine == "ray" else "A job"
        warn(
            f"{recipe.where.file}, line {min(lines)}: this index has no path, so it goes into this machine's cache, "
            f"{disk_cache.folder()}. {reach} on another machine builds it again. To share it, give it a folder or URL "
            "that all machines reach, as in {index: s3://corpus/web.index}."
        )
    return wanted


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
    """Show or clear plait's cache. Clearing it changes no batch.

    `clear` removes only plait's own files that are not in use, and leaves the folders of Dataset.cache alone.
    """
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
        say(f"Freed {byte_size(freed)}.{' What is left is in use.' if entries else ''}")
    else:
        table(["kind", ">files", ">size"], ([kind, len(each), byte_size(sum(each))] for kind, each in sizes.items()))
