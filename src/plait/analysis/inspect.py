"""What some files hold, and advice on what will make them slow to read."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from contextlib import suppress
from typing import Any

import numpy as np

from plait.analysis.probes import tapped
from plait.analysis.values import shown_row
from plait.analysis.wording import byte_size
from plait.core import Context
from plait.dataset import Dataset
from plait.errors import ConfigError, DataError, PlaitError, SkippedRecordsWarning, counted
from plait.io.store import is_hidden, open_store
from plait.ops.read import Read
from plait.prepare.folder import WORK
from plait.prepare.index import FACTS
from plait.prepare.index_tasks import NAME
from plait.rows import ObjectColumn, Rows
from plait.sources import listing
from plait.sources.base import FileInfo, Source
from plait.sources.files import FileSource
from plait.sources.folders import FolderSource
from plait.sources.index import open_index
from plait.sources.kinds import KINDS, is_media
from plait.sources.opening import open_files
from plait.sources.scanning import may_hold_tokens
from plait.sources.tokens_opening import list_tokens, open_tokens


def summary_of(paths: list[str], options: dict[str, Any], rows: int, **token_options: Any) -> dict[str, Any]:
    """`options` are arguments of `read`. `token_options` are those of `read_tokens`, or None."""
    given = [name for name, value in token_options.items() if value is not None]
    if given and (others := [name for name in options if name != "split"]):
        other = others[0].replace("_", "-")
        raise ConfigError(f"--{given[0]} is for token files, which have no --{other}. Leave one out.")
    source = open_tokens(paths, **options, **token_options) if given else _open(paths, options)
    tokens = {}
    if source.block_tokens is not None:
        tokens = {"tokens": int(source.block_tokens.sum()), "dropped_tokens": source.losses.get("dropped_tokens", 0)}
    files, blocks = source.files(), source.block_rows if len(source.block_rows) else np.zeros(1, np.int64)
    formats = Counter(file.format + (f" ({file.compression})" if file.compression else "") for file in files)
    sample = Dataset(tapped(Read.whole(source), _shown)).head(rows)
    paths_in = dict.fromkeys(
        name for row in sample for name, each in row.items() if type(each) is str and is_media(each)
    )
    loading = [f'The column {name!r} names media files. load_files("{name}") reads them.' for name in paths_in]
    return {
        "formats": dict(formats),
        "bytes": sum(file.size for file in files),
        "rows": int(blocks.sum()),
        **tokens,
        "bad_records": source.skipped,
        "blocks": len(source.block_rows),
        "block_rows": {"min": int(blocks.min()), "median": int(np.median(blocks)), "max": int(blocks.max())},
        "fingerprint": source.fingerprint,
        "schema": {field.name: str(field.type) for field in source.schema},
        "files": list(map(_described, files)),
        "sample": sample,
        "advice": _advice(source) + loading if isinstance(source, FileSource | FolderSource) else [],
    }


def _shown(context: Context, rows: Rows) -> Rows:
    with context.locate_errors(rows):
        shown = [shown_row(row, {}) for row in rows.dicts()]
    return rows.with_columns({name: ObjectColumn.of([row[name] for row in shown]) for name in rows.columns})


def index_summary(paths: list[str]) -> dict[str, Any] | None:
    """None unless the path is an index: its folder, its file, or its entry in the cache."""
    if len(paths) > 1 or "*" in paths[0]:
        return None
    store = open_store(listing.one_path("paths", paths[0]), {})
    if (node := store.stat(store.root)) and not node.file and all(map(is_hidden, names := store.list(store.root))):
        if NAME not in names and FACTS in store.list(f"{store.root}/{WORK}"):
            raise DataError(f"The index {paths[0]} is unfinished. Run the index() or `plait index` that began it.")
        node = store.child(store.root, NAME) if NAME in names else None
    if not (node and node.file and re.fullmatch(rf"{NAME}|index-\w{{32}}\.plait", node.base)):
        return None
    _, footer, table = open_index(node.file)
    kept = int(table["rows"].sum())
    return {
        "formats": {"index": 1},
        "bytes": node.file.size,
        "rows": kept + footer.filtered_rows,
        "kept_rows": kept,
        "tokens": int(table["tokens"].sum()) if footer.measured else None,
        "blocks": footer.blocks,
        "made_from": footer.made_from,
    }


def _open(paths: list[str], options: dict[str, Any]) -> Source:
    """What `read` gives, unless it fails and the files are named like token files."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SkippedRecordsWarning)  # the advice reports those
            return open_files(paths, **options, on_error="skip")
    except PlaitError:
        if options.keys() - {"split"} or not _are_tokens(paths):
            raise
        return open_tokens(paths, **options)


def _are_tokens(paths: list[str]) -> bool:
    with suppress(ConfigError):
        return all(map(may_hold_tokens, list_tokens(paths, split="all").files))
    return False


def _described(file: FileInfo) -> dict[str, Any]:
    return {
        "path": file.path,
        "format": file.format,
        "compression": file.compression,
        "bytes": file.size,
        "rows": file.rows,
        "blocks": file.blocks,
    }


def _advice(source: FileSource | FolderSource) -> list[str]:
    files, blocks = source.files(), len(source.block_rows)
    stored = sum(file.size for file in files)
    compressed = sum(file.compression is not None for file in files)
    text = sum(file.size for file in files if file.format not in ("parquet", "arrow", "tar", "mds", *KINDS))
    advice = []
    if bad := next(source.bad_records(), None):
        advice.append(
            f'{counted(source.skipped, "bad record")} will stop `read` unless on_error is "skip". The first is '
            f"{bad.place}: {bad.cause}. `plait verify` lists them all. {bad.advice}".rstrip()
        )
    if isinstance(source, FolderSource):
        if len(files) >= (10_000 if source.remote else 100_000):
            advice.append(f"Every rank lists these {len(files):,} files as it starts. Tar shards start sooner.")
        return advice
    if source.remote and any(file.format == "tar" for file in files):
        advice.append("Each machine fetches a remote tar once to find its members. Save it that work with a catalog.")
    if compressed:
        advice.append(
            f"{counted(compressed, 'file')} compressed as a whole will be unpacked into the cache on each machine "
            'before a row of it is read, unless shuffle has unit="file". Parquet is as small, and can be read in parts.'
        )
    if any(source.is_mapped(block) and not source.is_zero_copy(block) for block in range(blocks)):
        advice.append(
            "Some row groups are so large that each machine first decodes them into the cache. "
            'Write row groups of 1 to 32 MB, or pass shuffle(unit="file").'
        )
    if len(files) >= 100 and stored / len(files) < 2**20:
        advice.append(
            f"The files are small ({byte_size(stored / len(files))} on average), and each must be listed and opened. "
            "Join them into files of 100 MB or more."
        )
    elif blocks >= 100 and stored / blocks < 2**14:
        advice.append(
            f"The blocks are small ({byte_size(stored / blocks)} on average), and each has a fixed cost. "
            "Write row groups or record batches of 1 to 32 MB."
        )
    if text > 10**10:
        advice.append(f"Each machine scans these {byte_size(text)} of text once. Save it that work with `plait index`.")
    return advice
