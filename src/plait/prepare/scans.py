"""Scanning a source's files on an engine."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from plait.errors import ConfigError
from plait.io import disk_cache
from plait.io.atomic import discard
from plait.io.file import MIB, File
from plait.io.store import open_store
from plait.prepare.build import Engine
from plait.runtime.executor import parallel_map
from plait.sources import catalog_file, listing, scanning
from plait.sources.base import Source
from plait.sources.catalog import Scan
from plait.sources.opening import list_files
from plait.sources.scanning import Scanner
from plait.sources.tokens_opening import list_tokens

_TASK_BYTES, _TASK_FILES = 32 * MIB, 64


def scanned(arguments: Mapping[str, Any], engine: Engine) -> Source:
    """The source that `read(**arguments)` opens. Its catalog is in this machine's cache afterwards."""
    listed = list_files(**arguments)
    return listed.open(partial(_scans, engine, listed.key))


def scanned_tokens(arguments: Mapping[str, Any], engine: Engine) -> Source:
    """The same for `read_tokens(**arguments)`."""
    listed = list_tokens(**arguments)
    return listed.open(partial(_scans, engine, listed.key))


def save_catalog(arguments: Mapping[str, Any], engine: Engine) -> Source:
    """Like `scanned`, but it writes the `catalog` that `read` would load."""
    if (target := arguments.get("catalog")) is None:
        return scanned(arguments, engine)
    unsaved: dict[str, Any] = {**arguments, "catalog": None}
    listed = list_files(**unsaved)
    store = open_store(listing.one_path("catalog", target), listed.storage_options)
    if old := store.stat(store.root):
        if not (old.file and catalog_file.is_catalog(old.file)):
            raise ConfigError(f"{target} exists, and is not a catalog. Give the catalog a name of its own.")
        listed = replace(listed, files=[file for file in listed.files if file.url != old.file.url])
    source = listed.open(partial(_scans, engine, listed.key))
    source.save_catalog(target)
    return source


def _scans(engine: Engine, key: object, scan: Scanner, files: Sequence[File]) -> Iterator[Scan]:
    """Keeps each task's scans until all are done, so that a killed driver loses few."""
    tasks, source = list(_grouped(files)), scanning.cache_path(key)
    paths = [disk_cache.path_of("catalog", source.name, [(each.url, each.stamp) for each in task]) for task in tasks]
    kept = list(map(scanning.cached_scans, paths))
    new = iter(engine(partial(_scan_all, scan), [task for task, scans in zip(tasks, kept, strict=True) if not scans]))
    for path, scans in zip(paths, kept, strict=True):
        if not scans:
            scans = next(new)
            with suppress(disk_cache.CacheError), disk_cache.locked(path):
                scanning.keep_scans(path, scans)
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
