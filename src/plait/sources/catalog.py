"""Scanning a source's files, once: the catalog in the cache, and catalogs that users save."""

from __future__ import annotations

import copy
import itertools
import os
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

import msgspec
import pyarrow as pa
import xxhash

from plait.errors import ConfigError, DataError
from plait.formats import unpack
from plait.formats.base import MIB, Contents, FileFormat, FileLayout, ScanOptions
from plait.formats.plugin import PluginFormat
from plait.formats.registry import CODECS, detect
from plait.io import disk_cache, remote
from plait.io.atomic import write_whole
from plait.io.local import File
from plait.io.remote import REQUESTS
from plait.runtime.executor import parallel_map
from plait.runtime.machine import cores
from plait.sources import listing

MAGIC = b"plait catalog 1\n"

Runner = Callable[[Callable[[File], "Scan"], Sequence[File]], Iterable["Scan"]]  # like `map`


class Scan(msgspec.Struct):
    """One file's entry in a catalog."""

    url: str
    size: int
    stamp: str
    format: str
    packing: list[str]
    layout: FileLayout


class Catalog(msgspec.Struct):
    rules: ScanOptions
    scans: list[Scan]


@contextmanager
def reading(file: File, format: str) -> Iterator[None]:
    """Gives a parser's complaint the file's name."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise DataError(f"{file.name} cannot be read as {format}: {str(error).strip()}") from error


def scan_file(file: File, rules: ScanOptions, outside: Mapping[str, FileFormat]) -> Scan:
    """A task that can be repeated, anywhere. `outside` are the formats registered where it was made."""
    file = file.scanning()
    suffix = unpack.suffix_of(_base(file.url))
    codec, packing = CODECS["parquet"], []
    contents: Contents = file
    # Parquet's tail is needed anyway and settles the matter, which saves a request for the head.
    if not (suffix in codec.suffixes and rules.format in (None, codec.name) and file.tail().endswith(b"\0PAR1")):
        packing = unpack.packing_of(file)
        contents = unpack.plain(file, packing)
        codec = detect(contents, suffix, rules.format, {**CODECS, **outside})
        if not contents.head():
            return Scan(file.url, file.size, file.stamp, codec.name, packing, FileLayout("", b""))
        if isinstance(contents, unpack.Unpacked):
            contents.discard_if_damaged()
    with reading(file, codec.name):
        return Scan(file.url, file.size, file.stamp, codec.name, packing, codec.scan(contents, rules))


def build(files: Sequence[File], key: object, rules: ScanOptions, runner: Runner | None = None) -> list[Scan]:
    """Each file's scan. Only files that the cached catalog under `key` lacks are scanned, by one process."""
    outside = plugin_formats()
    # A scan that skipped bad records serves a reader that raises on them, and the other way round.
    path = disk_cache.path_of("catalog", MAGIC, key, msgspec.structs.replace(rules, skip=False), sorted(outside))

    def cached() -> dict[tuple[str, str], Scan]:
        try:
            scans = decode(path.read_bytes(), str(path)).scans
        except (OSError, DataError):
            return {}
        disk_cache.touch(path)
        return {(scan.url, scan.stamp): scan for scan in scans}

    keys = [(file.url, file.stamp) for file in files]
    known = cached()
    if not all(key in known for key in keys):
        with ExitStack() as stack:
            with _optional_cache():
                stack.enter_context(disk_cache.locked(path))
            known = cached()
            new = {key: file for key, file in zip(keys, files, strict=True) if key not in known}
            scans = _scan_all(list(new.values()), partial(scan_file, rules=rules, outside=outside), runner)
            try:
                for each, scan in zip(new, scans, strict=True):
                    known[each] = scan
            finally:  # after an error, the files before it need not be scanned again
                if any(each in known for each in new):
                    with _optional_cache(), disk_cache.writing(path) as file:
                        file.write(encode(Catalog(rules, [known[each] for each in keys if each in known])))
    return [known[key] for key in keys]


def plugin_formats() -> dict[str, FileFormat]:
    return {name: codec for name, codec in CODECS.items() if isinstance(codec, PluginFormat)}


@contextmanager
def _optional_cache() -> Iterator[None]:
    try:
        yield
    except disk_cache.CacheError as error:
        warnings.warn(f"{error} Until then, every run scans its files again.", stacklevel=1)


def _scan_all(files: list[File], task: Callable[[File], Scan], runner: Runner | None) -> Iterator[Scan]:
    large = threading.Semaphore(max(cores(), 8))  # a scan of text holds a few chunks in memory

    def watched(file: File) -> Scan:
        file = copy.copy(file)
        file.watcher = partial(show, file)
        with large if file.size > 16 * MIB and not file.name.endswith(".parquet") else nullcontext():
            return task(file)

    threads = REQUESTS if any(file.remote for file in files) else cores()
    with _progress(files) as show:
        scans = runner(task, files) if runner else parallel_map(watched, files, threads)
        for file, scan in zip(files, scans, strict=True):
            show(file, file.size)
            yield scan


@contextmanager
def _progress(files: list[File]) -> Iterator[Callable[[File, int], None]]:
    """Gives a function to call with how far a file has been read. Only a terminal gets a bar."""
    if not (files and sys.stderr and sys.stderr.isatty()):
        yield lambda file, offset: None
        return
    from rich import console, progress

    def show(file: File, offset: int) -> None:
        bar.advance(task, offset - reached[file.url])
        reached[file.url] = offset

    reached = Counter[str]()
    columns = *progress.Progress.get_default_columns(), progress.DownloadColumn()
    terminal = console.Console(stderr=True)
    with progress.Progress(*columns, console=terminal, transient=True, redirect_stdout=False) as bar:
        title = f"Scanning {len(files):,} file{'s' * (len(files) > 1)}"
        task = bar.add_task(title, total=sum(file.size for file in files))
        yield show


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


def save(path: str, scans: Sequence[Scan], rules: ScanOptions, options: remote.Options) -> None:
    tree = listing.tree_of(path, options)
    with suppress(DataError):  # another rank is saving it too, or the place can only be written to
        if (node := tree.node(tree.start)) and not node.file:
            raise ConfigError(f"The catalog cannot be saved as {path}: it is a folder. Give a file's name.")
        if node and node.file and node.file.size and not node.file.read(0, len(MAGIC)).startswith(MAGIC[:-2]):
            raise ConfigError(f"The catalog cannot be saved as {path}: that would replace a file that is no catalog.")
    # Names alone: the data may move, and a URL may hold a secret.
    data = encode(Catalog(rules, [msgspec.structs.replace(scan, url=_base(scan.url)) for scan in scans]))
    try:
        if remote.is_url(path):
            remote.retrying(path, options, lambda fs: fs.pipe_file(remote.filesystem(path, options)[1], data))
            return
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, [data])
    except OSError as error:
        raise ConfigError(f"The catalog cannot be saved as {path}: {error.strerror or 'no such place'}.") from error


def load(file: File, files: Sequence[File], rules: ScanOptions) -> list[Scan]:
    """A saved catalog's scans, if it was made from files with these names and sizes, wherever they lay."""
    if not file.read(0, len(MAGIC)).startswith(MAGIC[:-2]):  # before fetching what may be a huge data file
        decode(b"", file.name)
    saved = decode(file.read(0, file.size), file.name)
    for name in "format", "max_line_bytes", "max_depth":
        then, now = getattr(saved.rules, name), getattr(rules, name)
        if now not in (then, getattr(ScanOptions(), name)):
            raise ConfigError(f"The catalog {file.name} was made with {name}={then!r}, not {now!r}.")
    for scan in saved.scans:
        if scan.format not in CODECS:
            raise ConfigError(f"The catalog {file.name} needs the format {scan.format!r}. Register it first.")
    then = [f"{scan.url} ({scan.size:,} bytes)" for scan in saved.scans]
    now = [f"{_base(each.url)} ({each.size:,} bytes)" for each in files]
    for old, new in itertools.zip_longest(then, now, fillvalue="no file"):
        if old != new:
            raise DataError(
                f"The catalog {file.name} does not describe these files: it has {old} where they have {new}. "
                "Restore the files, or save the catalog again."
            )
    return saved.scans


def _base(url: str) -> str:
    path = url.partition("::")[0].partition("?")[0] if remote.is_url(url) else url.replace(os.sep, "/")
    return path.rpartition("/")[2]
