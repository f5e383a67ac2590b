"""The way from listed files to a source: each file is scanned once, and the scans make a catalog.

Scans are kept in this machine's cache.
"""

from __future__ import annotations

import copy
import json
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import pyarrow as pa
import xxhash

from plait.errors import ConfigError, DataError, suggest, warn
from plait.formats import unpack
from plait.formats.base import FileFormat, FileLayout, ScanOptions
from plait.formats.detection import detect
from plait.formats.options import hashed_options
from plait.formats.ranges import full_digest
from plait.formats.registry import BUILT_IN, REGISTERED, Formats, format_for
from plait.formats.tokens.headers import SUFFIXES as TOKEN_SUFFIXES
from plait.io import disk_cache
from plait.io.file import MIB, File
from plait.io.progress import progress
from plait.io.remote import REQUESTS
from plait.io.store import base_name
from plait.runtime.executor import parallel_map
from plait.runtime.machine import cores
from plait.sources import listing
from plait.sources.base import Source
from plait.sources.catalog import Catalog, Scan, sidecar_sizes
from plait.sources.catalog_file import MAGIC_1, decode_whole, encode_whole

S = TypeVar("S", bound=Source, covariant=True)

_SCANNER_VERSION = 4  # raise it when a file may be scanned differently, so that cached scans are made again
_USUAL_RATIO = 5  # text unpacks to three to five times its size

Scanner = Callable[[File], Scan]  # a task that can be repeated, anywhere
Runner = Callable[[Scanner, Sequence[File]], Iterable[Scan]]  # like `map`


@dataclass(frozen=True)
class Listed(ABC, Generic[S]):
    """A source whose files have been listed. Each kind of source says how a file is scanned, and what it is made of."""

    paths: Sequence[str]  # as they were given
    files: Sequence[File]  # those that are scanned
    storage_options: Mapping[str, Any]
    options: ScanOptions
    other_arguments: object  # all else that decides which files are scanned, or what is found in them
    columns: Sequence[str] | None = None
    saved: Catalog | None = None  # one that describes these files, and so spares their scans
    hint: str = ""  # see `Source.hint`

    def scanner(self) -> Scanner:
        return partial(scan_file, options=self.options, registered=REGISTERED)

    @abstractmethod
    def source(self, catalog: Catalog) -> S: ...

    def open(self, runner: Runner | None = None) -> S:
        """`runner` may run the scans anywhere."""
        if self.saved and not self.saved.is_outdated:
            source = self.source(replace(self.saved, options=self.options))
        else:
            source = self.source(Catalog.of(self.options, _scans(self, runner)))
        source.hint = self.hint or source.hint
        return source

    @property
    def name(self) -> str:
        return listing.title(self.paths)

    @property
    def key(self) -> object:
        """What its scans are cached under. One that skipped bad records also serves to raise on them."""
        options = msgspec.structs.replace(self.options, skip=False)
        return type(self).__name__, list(map(listing.absolute, self.paths)), options, self.other_arguments


@contextmanager
def reading(file: File, format: str) -> Iterator[None]:
    """Gives a parser's complaint the file's name."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise DataError(f"{file.name} cannot be read as {format}: {str(error).strip()}") from error


def scan_file(file: File, options: ScanOptions, registered: Formats) -> Scan:
    """`registered` are the user's formats, which a worker may not know."""
    named = format_for(base_name(file.url), options.format, registered)
    format, data = detect(file.for_scan(), named, options, registered)
    _check_needs(file, format, format is named, options)
    is_empty = not (file.sidecars or (data.head() if isinstance(data, unpack.Unpacked) else data.size))
    if format is BUILT_IN["text"] and not is_empty and may_hold_tokens(file, options.format, registered):
        raise DataError(f'{file.name} is not known to be plain text. If it is, pass format="text".')
    layout = FileLayout("", b"") if is_empty else layout_of(data, format, options)
    transforms = data.transforms if isinstance(data, unpack.Unpacked) else []
    scan = Scan(file.url, file.size, file.stamp, format.name, transforms, layout, sidecar_sizes(file))
    if not is_empty and format.provider != scan.usual_provider:
        scan.provider = format.provider
    return scan


def may_hold_tokens(file: File, format: str | None = None, registered: Formats = REGISTERED) -> bool:
    """Whether it is named like a token file, and no format claims it."""
    name = base_name(file.url)
    return name.endswith((*TOKEN_SUFFIXES, ".idx")) and format_for(name, format, registered) is None


def _check_needs(file: File, format: FileFormat, was_named: bool, options: ScanOptions) -> None:
    """Raises unless the format knows all the options and has all its sidecars."""
    for option in options.format_options:
        if option not in format.option_names:
            # A JSON object on one line is taken for JSONL, until an option says that it holds the rows.
            choices = suggest(option, (BUILT_IN["json"] if format is BUILT_IN["jsonl"] else format).option_names)
            if format.is_text and (owners := [each.name for each in BUILT_IN.values() if option in each.option_names]):
                choices += f' If the file is {owners[0]}, pass format="{owners[0]}".'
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
        layout.content, layout.format_options = layout.digest, options.format_options
        layout.digest = digest_with(layout.content, sidecars, options.format_options, format.provider)
    return layout


def digest_with(content: str, sidecars: dict[str, str], options: dict[str, Any], provider: str = "built-in") -> str:
    options = hashed_options(options) if provider == "built-in" else options
    facts = json.dumps([content, sidecars, options])
    return xxhash.xxh3_64_hexdigest(facts.encode()) if sidecars or options else content


def cache_path(key: object) -> Path:
    """Where scans are cached. Registering a format may change how any file is read, so it changes the path."""
    formats = sorted((each.name, each.provider, each.suffixes, each.magic) for each in REGISTERED.values())
    return disk_cache.path_of("catalog", MAGIC_1, _SCANNER_VERSION, key, formats)


def cached_scans(path: Path) -> list[Scan]:
    """Empty if the cached catalog is missing or damaged."""
    with suppress(OSError, DataError):
        disk_cache.touch(path)
        return decode_whole(path.read_bytes(), str(path)).scans
    return []


def keep_scans(path: Path, scans: list[Scan]) -> None:
    """Hold the path's lock."""
    with disk_cache.writing(path) as file:
        file.write(encode_whole(scans))


def _scans(listed: Listed[Source], runner: Runner | None) -> list[Scan]:
    """Each file's scan. Only files that the cache lacks are scanned, and only by one process."""
    files, path = listed.files, cache_path(listed.key)
    keys = [(file.url, file.stamp) for file in files]
    known = {(scan.url, scan.stamp): scan for scan in cached_scans(path)}
    if not all(key in known for key in keys):
        with ExitStack() as stack:
            with _optional_cache():
                stack.enter_context(disk_cache.locked(path))
            known = {(scan.url, scan.stamp): scan for scan in cached_scans(path)}  # another rank may have scanned
            new = {key: file for key, file in zip(keys, files, strict=True) if key not in known}
            _ration_copies(files)
            scans = _scan_all(list(new.values()), listed.scanner(), runner)
            try:
                for each, scan in zip(new, scans, strict=True):
                    known[each] = scan
            finally:  # after an error, the files before it need not be scanned again
                if any(each in known for each in new):
                    with _optional_cache():
                        keep_scans(path, [known[each] for each in keys if each in known])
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
        warn(f"{error} Until then, every run scans its files again.", stacklevel=1)


def _scan_all(files: list[File], task: Scanner, runner: Runner | None) -> Iterator[Scan]:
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
    title = f"Scanning {len(files):,} files" if len(files) > 1 else "Scanning 1 file"
    with progress(title, sum(file.size for file in files), in_bytes=True) as advance:
        scans = runner(task, files) if runner else parallel_map(watched, files, threads)
        for file, scan in zip(files, scans, strict=True):
            show(file, file.size)
            yield scan
