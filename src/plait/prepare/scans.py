"""Scanning a source's files on an engine."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from plait.errors import ConfigError
from plait.formats.base import ScanOptions
from plait.io import disk_cache
from plait.io.atomic import discard
from plait.io.file import MIB, File
from plait.io.store import open_store
from plait.prepare.build import Engine
from plait.runtime.executor import parallel_map
from plait.sources import catalog_file, listing, scanning
from plait.sources.catalog import Scan
from plait.sources.files import FileSource
from plait.sources.folders import FolderSource
from plait.sources.opening import open_files
from plait.sources.tokens import TokenSource
from plait.sources.tokens_opening import open_tokens

_TASK_BYTES, _TASK_FILES = 32 * MIB, 64

Scanner = Callable[[File], Scan]


def scanned(arguments: Mapping[str, Any], engine: Engine) -> FileSource | FolderSource:
    """The source that `read(**arguments)` opens. Its catalog is in this machine's cache afterwards."""
    options = [arguments.get(name) for name in ("format", "format_options", "on_error", "max_line_bytes", "max_depth")]
    return open_files(**arguments, runner=partial(_scans, engine, options))


def scanned_tokens(arguments: Mapping[str, Any], engine: Engine) -> TokenSource:
    """The same for `read_tokens(**arguments)`."""
    options = ["tokens", *(arguments.get(name) for name in ("dtype", "eos", "bos", "length"))]
    return open_tokens(**arguments, runner=partial(_scans, engine, options))


def save_catalog(arguments: Mapping[str, Any], engine: Engine) -> FileSource | FolderSource:
    """Like `scanned`, but it writes the `catalog` that `read` would load."""
    target, paths, split = arguments.get("catalog"), arguments["paths"], arguments.get("split")
    storage_options = listing.checked_options(arguments.get("storage_options"))
    if target is not None:
        store = open_store(listing.one_path("catalog", target), storage_options)
        if old := store.stat(store.root):
            if not (old.file and catalog_file.is_catalog(old.file)):
                raise ConfigError(f"{target} exists, and is not a catalog. Give the catalog a name of its own.")
            files = listing.list_files(
                listing.path_list("paths", paths), storage_options, arguments.get("format"), split
            )
            if len(data := [file.name for file in files if file.url != old.file.url]) < len(files):
                paths, split = data, None
    source = scanned({**arguments, "paths": paths, "split": split, "catalog": None}, engine)
    if target is not None:
        source.save_catalog(target)
    return source


def _scans(engine: Engine, options: object, scan: Scanner, files: Sequence[File]) -> Iterator[Scan]:
    """Keeps each task's scans until all are done, so that a killed driver loses few."""
    tasks = list(_grouped(files))
    paths = [scanning.cache_path((options, [(each.url, each.stamp) for each in task])) for task in tasks]
    kept = list(map(scanning.cached_scans, paths))
    new = iter(engine(partial(_scan_all, scan), [task for task, scans in zip(tasks, kept, strict=True) if not scans]))
    for path, scans in zip(paths, kept, strict=True):
        if not scans:
            scans = next(new)
            with suppress(disk_cache.CacheError), disk_cache.locked(path), disk_cache.writing(path) as file:
                file.write(catalog_file.encode_whole(ScanOptions(), scans))
        yield from scans
    for path in paths:
        discard(path)
        discard(Path(f"{path}.lock"))


def _grouped(files: Sequence[File]) -> Iterator[list[File]]:
    group: list[File] = []
    for file in files:
        group.append(file)
        if len(group) == _TASK_FILES or sum(each.size for each in group) >= _TASK_BYTES:
            yield group
            group = []
    if group:
        yield group


def _scan_all(scan: Scanner, files: list[File]) -> list[Scan]:
    return list(parallel_map(scan, files, len(files) if files[0].remote else 1))
