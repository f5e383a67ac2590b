"""Folders that say which of their files are data: caches, saved datasets, tables, and data in several parts."""

from __future__ import annotations

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import TypeVar

import msgspec

from plait.errors import ConfigError, DataError, PlaitError
from plait.io.file import MIB
from plait.io.remote import is_url
from plait.io.store import Store, last_part
from plait.runtime.executor import parallel_map
from plait.sources import delta, mds_index
from plait.sources.join_advice import join_advice
from plait.sources.listing import CACHE_SHARD, DELTA_LOG, Listing

T = TypeVar("T")

_LIVE_FILES = {
    "Iceberg": "[task.file.file_path for task in table.scan().plan_files()] in pyiceberg",
    "Hudi": "the base files of its latest file slices",
}
# Layouts in which one folder holds different parts of the same samples: the main part's names, and the others'.
_PARTS = {
    "Lhotse Shar": (r"cuts\.\d+\.jsonl(\.gz)?", r"(?!cuts\.)\w+\.\d+\.(tar|jsonl(\.gz)?)", "cuts.*"),
    "Lhotse": (r".*supervisions.*\.jsonl(\.gz)?", r".*recordings.*\.jsonl(\.gz)?", "*supervisions*"),
    "BEIR": (r"corpus\.jsonl(\.gz)?", r"queries\.jsonl(\.gz)?", "corpus.jsonl*"),
}


def manifest(store: Store, folder: str, name: str, fields: type[T]) -> T | None:
    """None if there is no such file, or if another program has written it."""
    node = store.child(folder, name)
    if node and node.file and node.file.size < 64 * MIB:
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(node.file.read(0, node.file.size), type=fields)
    return None


def folders_below_root(listing: Listing, folder: str) -> list[str]:
    """The names of the folders that lead from the listing's root to this one."""
    above, parts = (list(filter(None, path.replace(os.sep, "/").split("/"))) for path in (listing.root, folder))
    return parts[len(above) :]


class _Shard(msgspec.Struct):
    filename: str


class _SavedDataset(msgspec.Struct):
    shards: list[_Shard] = msgspec.field(name="_data_files")


def applied(listing: Listing) -> Listing:
    """Without the files that a saved dataset or an MDS index disowns."""
    if listing.kind == "file":
        return listing
    if listing.has_whole_folders and _any_ends(listing.files, (".arrow", ".written")):
        _check_caches(listing)
    folders = listing.folders
    stale = {names[name] for folder, names in folders.items() for name in _unlisted(listing, folder, names)}
    return mds_index.applied(listing.without(stale))


def _any_ends(names: Iterable[str], suffix: str | tuple[str, ...]) -> bool:
    return any(name.endswith(suffix) for name in names)


def _check_caches(listing: Listing) -> None:
    """Folders of `Dataset.cache` among the data would repeat its rows, and unfinished ones would lack some."""
    parents = [folder for folder, names in listing.folders.items() if any(map(CACHE_SHARD.fullmatch, names))]
    caches = sorted(folder for folder in parents if listing.store.stat(os.path.join(folder, "_cache.json")))
    if caches and len(caches) < len(listing.folders):
        raise ConfigError(
            f"{listing.path} holds the cache {caches[0]} beside other data. Move the cache, start its name with _, "
            "or choose the data files with a glob."
        )
    if unfinished := [folder for folder in caches if listing.store.stat(os.path.join(folder, "_work"))]:
        raise DataError(
            f"The cache {unfinished[0]} is unfinished. Run the cache() or `plait prepare` that began it. "
            "If that ends well but may not delete _work, delete it yourself."
        )


def _unlisted(listing: Listing, folder: str, names: Iterable[str]) -> set[str]:
    """`save_to_disk` leaves the shards of an earlier save beside those that its state.json lists."""
    if not (_any_ends(names, ".arrow") and (saved := manifest(listing.store, folder, "state.json", _SavedDataset))):
        return set()
    listed, state = {shard.filename for shard in saved.shards}, os.path.join(folder, "state.json")
    if listing.kind == "folder" and (missing := listed.difference(names)):
        raise DataError(f"{state} lists {min(missing)}, which is missing. Restore it, or choose files with a glob.")
    return set() if listed.isdisjoint(names) else set(names) - listed  # a glob may ask for other files alone


def refuse_parts(listing: Listing) -> None:
    """Side files add columns to the rows of other files. Read beside those, they would be rows of their own."""
    if listing.kind != "file" and (found := next(_side_files(listing), None)):
        layout, side, main = found
        raise ConfigError(
            f"{listing.path} has the {layout} layout, in which {side} is to be joined to other files. Read one part "
            f"alone, such as {main}. To get all parts as rows of their own, list the files by name. To join them:",
            f"  {join_advice(layout, side, main)}",
        )


def _side_files(listing: Listing) -> Iterator[tuple[str, str, str]]:
    """A layout, the name of a side file in it, and a path for its main part."""
    for folder, names in listing.folders.items():
        if not _any_ends(names, (".jsonl", ".gz", ".zst", ".zstd", ".json")):
            continue
        example = listing.files[min(names.values())].name
        dolma = re.fullmatch(r"((?:.*/)?)attributes/[^/]+(/.*)?", folder)
        if dolma and f"{dolma[1]}documents{dolma[2] or ''}" in listing.folders:
            yield "Dolma", example, f"{example.rpartition('attributes/')[0]}documents"
        for layout, (main, side, glob) in _PARTS.items():
            if any(map(re.compile(main).fullmatch, names)):
                sides = [name for name in names if re.fullmatch(side, name) and not re.fullmatch(main, name)]
                if sides:
                    name = listing.files[names[min(sides)]].name
                    yield layout, name, name.removesuffix(min(sides)) + glob


def live_files(listing: Listing, version: int | None) -> Listing:
    """Of each Delta table, only the files that it holds at this version, or at its latest. It refuses other tables."""
    if listing.kind == "file":
        return listing
    walked = {listing.absolute(each.folder) for each in listing.underscored if each.is_log_of_whole_table}
    tables = _delta_tables(listing) if _any_ends(listing.files, ".parquet") else {}
    for table in sorted(walked | tables.keys()):
        is_whole = listing.kind == "folder" or table in walked
        listing = delta.live(listing, table, tables.get(table, {}), is_whole, version)
    return listing


def check_listed(listings: Sequence[Listing], version: int | None) -> bool:
    """Refuses a list, such as glob.glob gives, with files that a Delta table has removed. True if any is in a table."""
    by_folder: dict[str, list[Listing]] = defaultdict(list)
    for each in listings if len(listings) > 1 else ():
        path = next(iter(each.files), "")
        if each.kind == "file" and path.endswith(".parquet") and not is_url(path):  # a web server shows no folders
            by_folder["".join(each.files[path].url.rsplit(last_part(path), 1))].append(each)

    def table_of(some: list[Listing]) -> list[tuple[str, str]]:
        with suppress(PlaitError):  # credentials may not reach the folder
            return [each for each in _possible_tables(some[0], some[0].root) if some[0].store.child(each[0], DELTA_LOG)]
        return []

    tables: dict[tuple[str, str], dict[str, Listing]] = defaultdict(dict)  # by its folder, and the archive around it
    found = parallel_map(table_of, list(by_folder.values()), max(each.store.threads for each in listings))
    for (url, some), above in zip(by_folder.items(), found, strict=True):
        for table, inner in above[:1]:
            tables[table, url.partition("::")[2]] |= {posixpath.join(inner, last_part(*e.files)): e for e in some}
    for (table, _), named in tables.items():
        delta.refuse_removed(table, named, version)
    return bool(tables)


def _delta_tables(listing: Listing) -> dict[str, dict[str, str]]:
    """For each Delta table, the listing's folders that lie in it, with their paths there."""
    tables: dict[str, dict[str, str]] = defaultdict(dict)
    format_of = cache(lambda folder: _table_format(listing.store, folder))
    for folder, names in listing.folders.items():
        above = ((each, inner) for each, inner in _possible_tables(listing, folder) if format_of(each))
        table, inner = next(above, (folder, ""))  # the root of an archive is ""
        if format_of(table) == "Delta":
            tables[table][folder] = inner
        elif format_of(table) and _any_ends(names, ".parquet"):
            raise ConfigError(
                f"{listing.path} holds files of the {format_of(table)} table at {table}, whose log plait does not "
                f"read. Some may hold deleted rows, so pass the list of its live files: {_LIVE_FILES[format_of(table)]}"
                ". If it marks deleted rows in separate files, export it to plain Parquet."
            )
    return tables


def _possible_tables(listing: Listing, folder: str) -> Iterator[tuple[str, str]]:
    """A folder and those above it, each with the way back: up to the root, and past it from a partition."""
    depth, inner = len(folders_below_root(listing, folder)), list[str]()
    folder = listing.absolute(folder)
    yield folder, ""
    while len(inner) < depth or re.fullmatch(r"data|.+=.*", os.path.basename(folder)):
        folder, name = os.path.split(folder)
        inner.insert(0, name)
        yield folder, "/".join(inner)


def _table_format(store: Store, folder: str) -> str:
    """Empty for a folder that is no table."""
    with suppress(PlaitError):  # credentials may not reach a folder above the one that was named
        for name, kind in (DELTA_LOG, "Delta"), (".hoodie", "Hudi"), ("metadata", "Iceberg"):
            node = store.child(folder, name)
            if node and not node.file and (kind != "Iceberg" or _any_ends(store.list(node.path), ".metadata.json")):
                return kind
        if store.child(folder, ".hoodie_partition_metadata"):  # Hudi's partitions may have any names
            return "Hudi"
    return ""
