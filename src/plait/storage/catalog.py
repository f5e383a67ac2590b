"""Scanning a source's files, once: the catalog in the cache, and catalogs that users save."""

from __future__ import annotations

import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import msgspec
import pyarrow as pa
import xxhash

from plait.errors import ConfigError, DataError
from plait.formats.base import MIB, Codec, Layout, Rules
from plait.formats.registry import CODECS, detect
from plait.storage import cache, unpack
from plait.storage.local import File
from plait.storage.threads import CORES, REQUESTS, thread_map

MAGIC = b"plait catalog 1\n"

Runner = Callable[[Callable[[File], "Scan"], Sequence[File]], Iterable["Scan"]]  # like `map`


class Scan(msgspec.Struct):
    """One file's entry in a catalog."""

    name: str  # the file's own, without its folder
    size: int
    stamp: str
    format: str
    packing: list[str]
    layout: Layout


class Catalog(msgspec.Struct):
    rules: Rules
    scans: list[Scan]


@contextmanager
def reading(file: File, format: str) -> Iterator[None]:
    """Gives a parser's complaint the file's name."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, MemoryError):
            raise
        raise DataError(f"{file.name} cannot be read as {format}: {str(error).strip()}") from error


def scan_file(file: File, rules: Rules, outside: Mapping[str, Codec]) -> Scan:
    """A task that can run anywhere and be repeated. `outside` are the formats registered where it was made."""
    name = file.url.replace(os.sep, "/").rpartition("/")[2]
    file = file.scanning()
    packing = unpack.packing_of(file)
    contents = unpack.plain(file, packing)
    codec = detect(contents, unpack.suffix_of(name), rules.format, {**CODECS, **outside})
    with reading(file, codec.name):
        layout = codec.scan(contents, rules) if contents.head() else Layout("empty", b"")
    return Scan(name, file.size, file.stamp, codec.name, packing, layout)


def build(files: Sequence[File], key: object, rules: Rules, runner: Runner | None = None) -> list[Scan]:
    """Each file's scan. Only files that the cached catalog under `key` lacks are scanned, by one process."""
    outside = outside_codecs()
    # A scan that skipped bad records serves a reader that raises on them, and the other way round.
    path = cache.path_of("catalog", MAGIC, key, msgspec.structs.replace(rules, skip=False), sorted(outside))

    def cached() -> dict[tuple[str, str], Scan]:
        try:
            scans = decode(path.read_bytes(), str(path)).scans
        except (OSError, DataError):
            return {}
        cache.touch(path)
        return {(scan.name, scan.stamp): scan for scan in scans}

    keys = [(file.url, file.stamp) for file in files]
    known = cached()
    if not all(key in known for key in keys):
        with ExitStack() as stack:
            with _optional_cache():
                stack.enter_context(cache.locked(path))
            known = cached()
            new = {key: file for key, file in zip(keys, files, strict=True) if key not in known}
            scans = _scan_all(list(new.values()), partial(scan_file, rules=rules, outside=outside), runner)
            try:
                for each, scan in zip(new, scans, strict=True):
                    known[each] = msgspec.structs.replace(scan, name=each[0])
            finally:  # after an error, the files before it need not be scanned again
                if any(each in known for each in new):
                    with _optional_cache(), cache.writing(path) as file:
                        file.write(encode(Catalog(rules, [known[each] for each in keys if each in known])))
    return [known[key] for key in keys]


def outside_codecs() -> dict[str, Codec]:
    from plait.formats.outside import Outside

    return {name: codec for name, codec in CODECS.items() if isinstance(codec, Outside)}


@contextmanager
def _optional_cache() -> Iterator[None]:
    try:
        yield
    except cache.CacheError as error:
        warnings.warn(f"{error} Until then, every run scans its files again.", stacklevel=1)


def _scan_all(files: list[File], task: Callable[[File], Scan], runner: Runner | None) -> Iterator[Scan]:
    large = threading.Semaphore(max(CORES, 8))  # a scan of text holds a few chunks in memory

    def limited(file: File) -> Scan:
        with large if file.size > 16 * MIB and not file.name.endswith(".parquet") else ExitStack():
            return task(file)

    threads = REQUESTS if any(file.remote for file in files) else CORES
    scans = runner(task, files) if runner else thread_map(limited, files, threads)
    if not (sys.stderr and sys.stderr.isatty()):
        yield from scans
        return
    from rich import console, progress

    columns = *progress.Progress.get_default_columns(), progress.DownloadColumn()
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        total = bar.add_task(f"Scanning {len(files):,} files", total=sum(file.size for file in files))
        for scan in scans:
            bar.advance(total, scan.size)
            yield scan


def encode(catalog: Catalog) -> bytes:
    body = msgspec.msgpack.encode(catalog)
    return b"".join([MAGIC, xxhash.xxh3_64_digest(body), body])


def decode(data: bytes, name: str) -> Catalog:
    if not data.startswith(MAGIC[:-2]):
        raise DataError(f"{name} is not a catalog. Make one with Dataset.save_catalog().")
    if not data.startswith(MAGIC):
        raise DataError(f"{name} is a catalog of a newer version of plait. Upgrade, or save it again.")
    body = memoryview(data)[len(MAGIC) + 8 :]
    try:
        if xxhash.xxh3_64_digest(body) == data[len(MAGIC) : len(MAGIC) + 8]:
            return msgspec.msgpack.decode(body, type=Catalog)
    except msgspec.DecodeError:
        pass
    raise DataError(f"The catalog {name} is damaged. Save it again.")
