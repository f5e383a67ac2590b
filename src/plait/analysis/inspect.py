"""`plait inspect`."""

from __future__ import annotations

import warnings
from collections import Counter
from typing import Annotated, Any

import numpy as np
import typer

from plait.cli.options import Imports, Json, import_code
from plait.cli.terminal import clipped, counted, emit, say, size, table
from plait.dataset import Dataset
from plait.sources.files import FileInfo, FileSource, open_files
from plait.steps.read import Read

_SHOWN = 10  # files


def inspect(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Files, folders, globs or URLs.")],
    format: Annotated[str | None, typer.Option(help="The format, where it cannot be told.")] = None,
    rows: Annotated[int, typer.Option(min=0, help="How many rows to show.")] = 3,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Show the format, files, schema, blocks and first rows of some data, and what will make it slow."""
    import_code(imports)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Skipping .* bad record")  # the advice says it
        source = open_files(paths, format=format, on_error="skip")
    files, blocks = source.files(), source.block_rows if len(source.block_rows) else np.zeros(1, np.int64)
    kinds = Counter(file.format + (f" ({file.compression})" if file.compression else "") for file in files)
    summary: dict[str, Any] = {
        "formats": dict(kinds),
        "bytes": sum(file.size for file in files),
        "rows": int(blocks.sum()),
        "bad_records": source.skipped,
        "blocks": len(source.block_rows),
        "block_rows": {"min": int(blocks.min()), "median": int(np.median(blocks)), "max": int(blocks.max())},
        "fingerprint": source.fingerprint,
        "schema": {field.name: str(field.type) for field in source.schema},
        "files": list(map(_described, files)),
        "sample": Dataset(Read.whole(source)).head(rows),
        "advice": list(_advice(source)),
    }
    if as_json:
        return emit(summary)
    totals = counted(len(files), "file"), size(summary["bytes"]), counted(summary["rows"], "row")
    say(f"{', '.join(kinds)}: {', '.join(totals)}", "bold")
    spread = "{min:,} to {max:,} rows (median {median:,})".format(**summary["block_rows"])
    say(f"{counted(summary['blocks'], 'block')} of {spread}; fingerprint {source.fingerprint}")
    listed = [[file.path, size(file.size), file.rows, file.blocks] for file in files[:_SHOWN]]
    more = [[f"... and {len(files) - _SHOWN:,} more", "", "", ""]] * (len(files) > _SHOWN)
    table(["file", ">size", ">rows", ">blocks"], listed + more)
    table(["column", "type"], summary["schema"].items())
    for number, row in enumerate(summary["sample"]):
        say(f"row {number}", "bold cyan")
        for name, value in row.items():
            say(f"  {name}: {clipped(repr(value), 200)}")
    for advice in summary["advice"]:
        say(f"\n{advice}", "yellow")


def _described(file: FileInfo) -> dict[str, Any]:
    return {
        "path": file.path,
        "format": file.format,
        "compression": file.compression,
        "bytes": file.size,
        "rows": file.rows,
        "blocks": file.blocks,
    }


def _advice(source: FileSource) -> list[str]:
    files, blocks = source.files(), len(source.block_rows)
    stored = sum(file.size for file in files)
    compressed = sum(file.compression is not None for file in files)
    text = sum(file.size for file in files if file.format not in ("parquet", "arrow"))
    advice = []
    if bad := next(source.bad_records(), None):
        advice.append(
            f'{counted(source.skipped, "bad record")} will stop `read` unless on_error is "skip". The first is '
            f"{bad.place}: {bad.cause}. `plait verify` lists them all."
        )
    if compressed:
        advice.append(
            f"{counted(compressed, 'file')} compressed as a whole will be unpacked into the cache on each machine "
            "before a row of it is read. Parquet is as small, and can be read in parts."
        )
    if any(source.is_mapped(block) and not source.is_zero_copy(block) for block in range(blocks)):
        advice.append(
            "Some row groups are so large that each machine first decodes them into the cache. "
            "Write row groups of 1 to 32 MB."
        )
    if len(files) >= 100 and stored / len(files) < 2**20:
        advice.append(
            f"The files are small ({size(stored / len(files))} on average), and each must be listed and opened. "
            "Join them into files of 100 MB or more."
        )
    elif blocks >= 100 and stored / blocks < 2**14:
        advice.append(
            f"The blocks are small ({size(stored / blocks)} on average), and each has a fixed cost. "
            "Write row groups or record batches of 1 to 32 MB."
        )
    if text > 10**10:
        advice.append(f"Each machine scans these {size(text)} of text once. Save it that work with `plait index`.")
    return advice
