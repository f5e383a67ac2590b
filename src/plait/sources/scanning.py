"""Scanning a source's files, once: their scans are kept in this machine's cache."""

from __future__ import annotations

import copy
import json
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

import msgspec
import pyarrow as pa
import xxhash

from plait.errors import ConfigError, DataError, suggest
from plait.formats import unpack
from plait.formats.base import FileFormat, FileLayout, ScanOptions
from plait.formats.detection import detect
from plait.formats.ranges import full_digest
from plait.formats.registry import BUILT_IN, REGISTERED, Formats, format_for
from plait.io import disk_cache
from plait.io.file import MIB, File
from plait.io.progress import progress
from plait.io.remote import REQUESTS
from plait.io.store import base_name
from plait.runtime.executor import parallel_map
from plait.runtime.machine import cores
from plait.sources.catalog import Scan, sidecar_sizes
from plait.sources.catalog_file import MAGIC_1, decode_whole, encode_whole

_SCANNER_VERSION = 3  # raise it when a file may be scanned differently, so that cached scans are made again
_USUAL_RATIO = 5  # text unpacks to three to five times its size

Runner = Callable[[Callable[[File], Scan], Sequence[File]], Iterable[Scan]]  # like `map`


@contextmanager
def reading(file: File, format: str) -> Iterator[None]:
    """Gives a parser's complaint the file's name."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise DataError(f"{file.name} cannot be read as {format}: {str(error).strip()}") from error


def scan_file(file: File, options: ScanOptions, registered: Formats) -> Scan:
    """A task that can be repeated, anywhere. `registered` are the user's formats, which a worker may not know."""
    name = base_name(file.url)
    named = format_for(name, options.format, registered)
    try:
        format, data = detect(file.for_scan(), named, options, registered)
        _check_needs(file, format, format is named, options)
        is_empty = not (file.sidecars or (data.head() if isinstance(data, unpack.Unpacked) else data.size))
        layout = FileLayout("", b"") if is_empty else layout_of(data, format, options)
    except unpack.UnpackError as error:
        if named and named.may_be_text and not options.format:
            raise DataError(f'{error} If it only begins like one by chance, pass format="{named.name}".') from error
        raise
    transforms = data.transforms if isinstance(data, unpack.Unpacked) else []
    scan = Scan(file.url, file.size, file.stamp, format.name, transforms, layout, sidecar_sizes(file))
    if not is_empty and format.provider != scan.usual_provider:
        scan.provider = format.provider
    return scan


def _check_needs(file: File, format: FileFormat, was_named: bool, options: ScanOptions) -> None:
    """Raises unless the format knows all the options and has all its sidecars."""
    for option in options.format_options:
        if option not in format.option_names:
            # A JSON object on one line is taken for JSONL, until an option says that it holds the rows.
            choices = suggest(option, (BUILT_IN["json"] if format is BUILT_IN["jsonl"] else format).option_names)
            if owner := next((each for each in BUILT_IN.values() if option in each.option_names), None):
                choices += f' If the file is {owner.name}, pass format="{owner.name}".' * format.is_text
            raise ConfigError(f"{file.name} is read as {format.name}, which has no option {option!r}. {choices}")
    for key, sidecar in format.sidecars(base_name(file.url)).items():
        if not was_named:  # the listing goes by names, so it has not looked for sidecars
            raise DataError(f'{file.name} lacks the suffix of its format. Pass format="{format.name}".')
        if sidecar.required and key not in file.sidecars:
            raise DataError(f"{file.name} needs {sidecar.name} beside it, to be read as {format.name}. Restore it.")


def layout_of(file: File, format: FileFormat, options: ScanOptions) -> FileLayout:
    """The format's scan of an unpacked file, with a digest that covers its sidecars and options too."""
    if isinstance(file, unpack.Unpacked):
        file.discard_if_damaged()
    with reading(file, format.name):
        layout = format.scan(file, options)
    if file.sidecars or options.format_options:
        sidecars = {key: full_digest(each) for key, each in file.sidecars.items()}
        layout.digest = xxhash.xxh3_64_hexdigest(json.dumps([layout.digest, sidecars, options.format_options]).encode())
        layout.format_options = options.format_options
    return layout


def cache_path(key: object, registered: Formats = REGISTERED) -> Path:
    """Where scans are cached. Registering a format may change how any file is read, so it changes the path."""
    formats = sorted((each.name, each.provider, each.suffixes, each.magic) for each in registered.values())
    return disk_cache.path_of("catalog", MAGIC_1, _SCANNER_VERSION, key, formats)


def cached_scans(path: Path) -> list[Scan]:
    """Empty if the cached catalog is missing or damaged."""
    with suppress(OSError, DataError):
        disk_cache.touch(path)
        return decode_whole(path.read_bytes(), str(path)).scans
    return []


def build(
    files: Sequence[File],
    key: object,
    options: ScanOptions,
    registered: Formats,
    runner: Runner | None = None,
    scanner: Callable[[File], Scan] | None = None,
) -> list[Scan]:
    """Each file's scan. Only files that the cached catalog under `key` lacks are scanned, by one process.

    A `scanner` takes the place of `scan_file`. Whatever decides its result must be in the key.
    """
    # A scan that skipped bad records serves a reader that raises on them, and the other way round.
    path = cache_path((key, msgspec.structs.replace(options, skip=False)), registered)
    keys = [(file.url, file.stamp) for file in files]
    known = {(scan.url, scan.stamp): scan for scan in cached_scans(path)}
    if not all(key in known for key in keys):
        with ExitStack() as stack:
            with _optional_cache():
                stack.enter_context(disk_cache.locked(path))
            known = {(scan.url, scan.stamp): scan for scan in cached_scans(path)}  # another rank may have scanned
            new = {key: file for key, file in zip(keys, files, strict=True) if key not in known}
            _ration_copies(files)
            scanner = scanner or partial(scan_file, options=options, registered=registered)
            scans = _scan_all(list(new.values()), scanner, runner)
            try:
                for each, scan in zip(new, scans, strict=True):
                    known[each] = scan
            finally:  # after an error, the files before it need not be scanned again
                if any(each in known for each in new):
                    with _optional_cache(), disk_cache.writing(path) as file:
                        file.write(encode_whole(options, [known[each] for each in keys if each in known]))
    return [known[key] for key in keys]


def _ration_copies(files: Sequence[File]) -> None:
    """A scan's unpacked copies are of use only if all of them fit the cache. Their size is not known yet."""
    packed = [file for file in files if base_name(file.url).lower().endswith(unpack.SUFFIXES)]
    if packed and sum(file.size for file in packed) * _USUAL_RATIO > disk_cache.limit():
        for file in packed:
            file.may_cache = False


@contextmanager
def _optional_cache() -> Iterator[None]:
    try:
        yield
    except disk_cache.CacheError as error:
        warnings.warn(f"{error} Until then, every run scans its files again.", stacklevel=1)


def _scan_all(files: list[File], task: Callable[[File], Scan], runner: Runner | None) -> Iterator[Scan]:
    if not files:
        return
    large = threading.Semaphore(max(cores(), 8))  # a scan of text holds a few chunks in memory
    reached = Counter[str]()

    def show(file: File, offset: int) -> None:
        advance(offset - reached[file.url])
        reached[file.url] = offset

    def watched(file: File) -> Scan:
        file = copy.copy(file)
        file.on_progress = partial(show, file)
        with large if file.size > 16 * MIB and not file.name.endswith(".parquet") else nullcontext():
            return task(file)

    threads = REQUESTS if any(file.remote for file in files) else cores()
    title = f"Scanning {len(files):,} file{'s' * (len(files) > 1)}"
    with progress(title, sum(file.size for file in files), in_bytes=True) as advance:
        scans = runner(task, files) if runner else parallel_map(watched, files, threads)
        for file, scan in zip(files, scans, strict=True):
            show(file, file.size)
            yield scan
