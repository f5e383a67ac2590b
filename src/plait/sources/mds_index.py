"""The index.json of an MDS folder, which says which of the files in and below that folder are data.

A shard that is there both compressed and unpacked is read once, and a state fits either copy. Shards without an index
are refused, but a glob such as `*.mds*` takes those that are there.
"""

from __future__ import annotations

import json
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import msgspec

from plait.errors import ConfigError, DataError, PlaitError
from plait.formats.unpack import as_plain_text, suffix_of
from plait.io.file import File
from plait.io.store import base_name
from plait.runtime.executor import parallel_map
from plait.sources.catalog import Catalog
from plait.sources.listing import Listing

INDEX = "index.json"
_OR_GLOB = "or choose the shards that are there with a glob such as *.mds*."
_MDS = re.compile(rb'"shards"\s*:\s*\[\s*(\]|\{.*"(column_encodings|raw_data)")', re.DOTALL)
_LITDATA = re.compile(rb'"chunks"\s*:\s*\[\s*\{[^{}]*"chunk_bytes"')
# llm-foundry writes parts of its splits again, as train_small and val_xsmall.
_SMALL_SPLIT = re.compile(r"(?:^|/)((?:train|val|test)_x*small)/")


class _Stored(msgspec.Struct):
    basename: str
    bytes: int


class _Shard(msgspec.Struct):
    format: str
    samples: int
    raw_data: _Stored
    zip_data: _Stored | None = None


class _Index(msgspec.Struct):
    version: int
    shards: list[_Shard]


class _Fault(File):
    """Stands in a listing for a shard that is not sound, so that only the split which it belongs to is refused."""

    def __init__(self, path: str, error: PlaitError) -> None:
        self.name = self.url = self.stamp = path
        self.size, self.error = 0, error

    def read(self, offset: int, length: int) -> bytes:
        raise self.error


def applied(listing: Listing) -> Listing:
    """With one copy of each shard that the outermost index lists, in place of all else in that index's folder."""
    if not any(".mds" in path or path.endswith(INDEX) for path in listing.files):
        return listing
    files, done = dict[str, File](), set[str]()
    above = {folder: list(_above(folder)) for folder in listing.folders}
    for depth in sorted(set(map(len, above.values()))):
        level = [folder for folder, outer in above.items() if len(outer) == depth and done.isdisjoint(outer)]
        found = parallel_map(partial(_data_in, listing), level, listing.store.threads)
        for folder, (data, is_all) in zip(level, found, strict=True):
            files |= data
            done.update([folder] if is_all else [])
    small = ((path, _SMALL_SPLIT.search(path[len(listing.root) :])) for path in files if _is_shard(path))
    splits = listing.splits or {path: [match[1]] for path, match in small if match}
    return replace(listing, files=files, splits=splits)


def _above(folder: str) -> Iterator[str]:
    while folder != (folder := os.path.dirname(folder)):
        yield folder


def _is_shard(name: str) -> bool:
    return ".mds" in name and suffix_of(name) == ".mds"


def _data_in(listing: Listing, folder: str) -> tuple[dict[str, File], bool]:
    """A folder's data files by their paths, and whether they are all that the folders below it hold, too."""
    names = listing.folders[folder]
    files = {path: listing.files[path] for path in names.values()}
    shards = {path for name, path in names.items() if _is_shard(name)}
    node = listing.store.child(folder, INDEX) if shards or INDEX in names else None
    if node and node.file and (shards or _MDS.search(as_plain_text(node.file, None).head())):
        try:
            listed = dict(_listed(listing, folder, node.file, whole=INDEX in names))
        except PlaitError as error:
            if not shards:
                raise
            return {min(shards): _Fault(min(shards), error)}, True
        others = {} if INDEX in names else {path: file for path, file in files.items() if path not in shards}
        return others | listed, INDEX in names
    if shards and listing.has_whole_folders:
        cause = f"{files[min(shards)].name} has no {INDEX} beside it, so its writer may not have finished."
        return {min(shards): _Fault(min(shards), DataError(f"{cause} Restore the index, {_OR_GLOB}"))}, False
    compressed_twins = {path for path in shards if os.path.splitext(path)[0] in shards}
    return {path: file for path, file in files.items() if path not in compressed_twins}, False


def _listed(listing: Listing, folder: str, index: File, whole: bool) -> Iterator[tuple[str, File]]:
    """Each shard and its path: all of them if `whole`, and else those that a glob has chosen."""
    seen = set[str]()
    for shard in _shards(index):
        copies = {_path(index, folder, each): each for each in (shard.raw_data, shard.zip_data) if each}
        if not seen.isdisjoint(copies):
            raise DataError(f"{index.name} lists {shard.raw_data.basename} twice. Merge the indexes again.")
        seen.update(copies)
        found = {path: listing.files[path] for path in copies if path in listing.files}
        if whole and not found:
            nodes = {path: listing.store.child(*os.path.split(path)) for path in copies}
            found = {path: node.file for path, node in nodes.items() if node and node.file}
        if sound := [path for path, file in found.items() if file.size == copies[path].bytes]:
            found[sound[0]].stated_rows = index.name, shard.samples
            yield sound[0], found[sound[0]]
        elif found:
            path, file = found.popitem()
            cause = f"{file.name} has {file.size:,} bytes, and {index.name} says {copies[path].bytes:,}."
            yield path, _Fault(path, DataError(f"{cause} Copy the shard again."))
        elif whole:
            path, stored = copies.popitem()
            cause = f"{index.name} lists {stored.basename}, which is missing."
            yield path, _Fault(path, DataError(f"{cause} Restore it, {_OR_GLOB}"))


def _shards(index: File) -> list[_Shard]:
    try:
        found = msgspec.convert(json.loads(index.read(0, index.size)), _Index, strict=False)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{index.name} is not a sound index of MDS shards: {error}. Copy it again.") from None
    if found.version != 2:
        raise DataError(f"{index.name} is of version {found.version}, not 2. Write the shards anew.")
    if other := next((shard.format for shard in found.shards if shard.format != "mds"), None):
        raise ConfigError(
            f"{index.name} lists shards of the format {other!r}, not MDS. Choose them with a glob such as "
            f"shard.*.{other}."
        )
    return found.shards


def _path(index: File, folder: str, stored: _Stored) -> str:
    name = posixpath.normpath(stored.basename.replace("\\", "/"))  # an index that was merged on Windows has those
    if re.search(r"^/|^\.\.(/|$)|^\w+:|\0", name):
        raise DataError(f"{index.name} lists {stored.basename!r}, which is not in its folder. Merge the indexes again.")
    return os.path.join(folder, name)


def refuse_faults(listing: Listing) -> None:
    errors = [file.error for file in listing.files.values() if isinstance(file, _Fault)]
    if errors[1:]:
        raise DataError(*map(str, errors[:10]), *([f"And {len(errors) - 10:,} more."] if errors[10:] else []))
    if errors:
        raise errors[0]


def refuse_indexes(files: Sequence[File]) -> None:
    """An index that is still among the files would be read as a row."""
    for file in files:
        head = as_plain_text(file, None).head() if INDEX in file.url and base_name(file.url) == INDEX else b""
        if head and _MDS.search(head):
            raise ConfigError(f"{file.name} is the index of an MDS folder. Pass that folder, and not its files.")
        if head and _LITDATA.search(head):
            raise ConfigError(
                f"{file.name} is an index of litdata, whose chunks plait does not read. Load them with litdata, and "
                "save the rows as Parquet. If it lists Parquet files, choose those with the glob *.parquet."
            )


def check_rows(files: Sequence[File], catalog: Catalog) -> None:
    for file, rows in zip(files, catalog.file_rows().tolist(), strict=True):
        if file.stated_rows and file.stated_rows[1] != rows:
            index, stated = file.stated_rows
            raise DataError(f"{file.name} has {rows:,} samples, and {index} says {stated:,}. Copy both again.")
