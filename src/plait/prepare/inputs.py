"""Noticing that the files behind a cache or an index have changed, where their fingerprint is only a sample.

A store keeps, for each such file, a digest of its version (its size and times, or its ETag) and one of the values that
the pipeline reads from it. While the version is the same, nothing is read. Otherwise the values are compared, once on a
machine, so copied data keeps its store.

The file NAME is a stored format, which tests/samples/cache-v3 pins: a `_Record` in MessagePack, and then the 8 bytes of
its XXH3 hash. A store has none if all its files are text, whose fingerprint covers every byte.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import groupby, islice, pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash

from plait.core import Op
from plait.errors import ConfigError, DataError
from plait.formats.registry import BUILT_IN
from plait.io import disk_cache
from plait.io.file import File
from plait.io.progress import progress
from plait.io.remote import REQUESTS
from plait.ops.read import Read
from plait.ops.select_columns import as_run
from plait.prepare.build import Engine
from plait.prepare.folder import Folder
from plait.prepare.manifest import sealed, unsealed
from plait.prepare.source import CacheSource
from plait.runtime.executor import parallel_map
from plait.runtime.machine import cores
from plait.sources.base import Source
from plait.sources.memory import content

FORMAT = 1
NAME = "_inputs"
_TASK_BLOCKS = 16


class _Record(msgspec.Struct):
    format: int
    pipeline: int  # a digest of what the store is made from, since an unfinished one may yet be taken over
    versions: list[int]
    contents: list[int]


class _Part(NamedTuple):
    """A file, or all the files of a media folder."""

    source: Source
    name: str
    blocks: list[int]  # that the pipeline reads
    version: int


class Inputs:
    """The files that a pipeline reads, but for text."""

    def __init__(self, op: Op, facts: dict[str, str], engine: Engine | None, whole: Op | None = None) -> None:
        """If `op` is only the source of a pipeline, `whole` is all of that, with its joins."""
        self._reads = [read for each in (op, *(whole or op).all_sides()) for read in _reads_of(each)]
        self._engine = engine
        columns = [read.source.schema.names for read in self._reads]
        self._pipeline = _digest([{**facts, "version": ""}, columns])

    def digest(self) -> int:
        """Of all their values."""
        return _digest(self._contents(self._parts()))

    def versions(self) -> int:
        """A digest of all their versions, for which nothing is read."""
        return _digest([part.version for part in self._parts()])

    def save(self, folder: Folder) -> None:
        if parts := self._parts():
            self._write(folder, parts, self._contents(parts))

    def check(self, folder: Folder) -> None:
        """Refuses a store whose files now hold other values. With an engine, it notes the versions of a copy."""
        if not (record := _load(folder)) or record.pipeline != self._pipeline:
            return
        parts = self._parts()
        moved = [at for at, (part, then) in enumerate(zip(parts, record.versions, strict=True)) if part.version != then]
        for at, now in zip(moved, self._contents([parts[at] for at in moved]), strict=True):
            if now != record.contents[at]:
                raise ConfigError(
                    f"{parts[at].name} has changed since {folder.path} was made from it. Restore it, delete "
                    f"{folder.path}, or choose another folder."
                )
        if moved and self._engine:
            with suppress(ConfigError):  # the folder may be read-only
                self._write(folder, parts, record.contents)

    def _parts(self) -> list[_Part]:
        return [part for read in self._reads for part in _parts_of(read) if part.blocks]

    def _write(self, folder: Folder, parts: list[_Part], contents: list[int]) -> None:
        folder.write(NAME, sealed(_Record(FORMAT, self._pipeline, [part.version for part in parts], contents)))

    def _contents(self, parts: list[Any], read: Callable[..., list[int]] | None = None) -> list[int]:
        """The machine's cache remembers them, so one rank reads a file once."""
        if not parts:
            return []
        path = disk_cache.path_of("catalog", "contents", self._pipeline, parts[0].name)
        keys = [_digest([part.name, part.version]) for part in parts]
        with ExitStack() as stack:
            with suppress(disk_cache.CacheError):
                stack.enter_context(disk_cache.locked(path))
            known: dict[int, int] = {}
            with suppress(OSError):
                known = unsealed(path.read_bytes(), dict[int, int]) or {}
            if missing := {key: part for key, part in zip(keys, parts, strict=True) if key not in known}:
                known.update(zip(missing, (read or _read)(list(missing.values()), self._engine), strict=True))
                with suppress(disk_cache.CacheError), disk_cache.writing(path) as file:
                    file.write(sealed({key: known[key] for key in keys}))
        return [known[key] for key in keys]


def _load(folder: Folder) -> _Record | None:
    if (data := folder.read(NAME)) is None:
        return None
    record = unsealed(data, _Record)
    if record is None or record.format != FORMAT:
        raise DataError(f"{folder.path}/{NAME} is damaged, or is from a later plait. Restore it, or delete the folder.")
    return record


def _reads_of(op: Op) -> Iterator[Read]:
    """Each with only the columns that are read."""
    first = as_run(op)[0]
    if isinstance(first, Read):
        yield first
    for branch in first.branches().values():
        yield from _reads_of(branch)


def _parts_of(read: Read) -> Iterator[_Part]:
    source, extent, files = read.source, read.extent, read.source._files
    if not files or not source.schema.names:
        return
    blocks = np.array(extent.not_covered(np.compress(np.diff(extent.bounds()), extent.blocks).tolist(), read.excluded))
    if (firsts := source.file_blocks()) is None:
        yield _Part(source, source.name, blocks.tolist(), _version(files))
        return
    checksums = source.shard_checksums() if isinstance(source, CacheSource) else None
    for at, (info, (start, stop)) in enumerate(zip(source.files(), pairwise(blocks.searchsorted(firsts)), strict=True)):
        if not (info.format in BUILT_IN and BUILT_IN[info.format].is_text):
            version = checksums[at] if checksums else _version([files[at]])
            yield _Part(source, info.path, blocks[start:stop].tolist(), version)


def _version(files: Iterable[File]) -> int:
    return _digest([each.version() for file in files for each in (file, *file.sidecars.values())])


def _read(parts: list[_Part], engine: Engine | None) -> list[int]:
    """A digest of each part's values. Those of a cache are known by its checksums."""
    digests = []
    for source, group in groupby(parts, lambda part: part.source):
        some = list(group)
        if isinstance(source, CacheSource):
            digests += [part.version for part in some]
            continue
        blocks = [block for part in some for block in part.blocks]
        size = _TASK_BLOCKS if engine else 1
        tasks = [blocks[start : start + size] for start in range(0, len(blocks), size)]
        run = engine or partial(parallel_map, threads=REQUESTS // 2 if source.remote else cores())
        found: list[int] = []
        with progress(f"Reading {source.name}, to know it again", len(blocks)) as advance:
            for done in run(partial(_block_digests, source), tasks):
                found += done
                advance(len(done))
        each = iter(found)
        digests += [_digest(list(islice(each, len(part.blocks)))) for part in some]
    return digests


def _block_digests(source: Source, blocks: list[int]) -> list[int]:
    digests = []
    for block in blocks:
        rows, digest = source.decode(block), xxhash.xxh3_64()
        for name in source.schema.names:
            for data in content(rows.column(name)):
                digest.update(data)
        digests.append(digest.intdigest())
    return digests


def _digest(value: Any) -> int:
    return xxhash.xxh3_64_intdigest(ascii(value).encode())
