"""Folders that say which of their files are data: caches, saved Hugging Face datasets, and table formats."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

import msgspec

from plait.errors import ConfigError, DataError, PlaitError
from plait.io.file import MIB
from plait.io.store import Store
from plait.sources.listing import CACHE_SHARD, Listing

T = TypeVar("T")

_SHARD = re.compile(r"data-\d{5,}-of-\d{5,}\.arrow")
_LIVE_FILES = {
    "Delta": "deltalake.DeltaTable(path).file_uris()",
    "Iceberg": "[task.file.file_path for task in table.scan().plan_files()] in pyiceberg",
    "Hudi": "the base files of its latest file slices",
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
    """Without the files that a manifest disowns. It warns of manifests that plait cannot follow."""
    if listing.kind == "file":
        return listing
    folders = listing.folders
    if listing.has_whole_folders and _any_ends(listing.files, (".arrow", ".written")):
        _check_caches(listing)
    _warn_of_tables(listing, [folder for folder, names in folders.items() if _any_ends(names, ".parquet")])
    stale = {names[name] for folder, names in folders.items() for name in _unlisted(listing, folder, names)}
    return listing.without(stale)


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
    unlisted = set() if listed.isdisjoint(names) else set(names) - listed  # a glob may ask for other files alone
    if others := [name for name in unlisted if not _SHARD.fullmatch(name)]:
        warnings.warn(
            f"{min(others)} is left out, since {state} does not list it. To read it too, name it in a list.",
            stacklevel=1,
        )
    return unlisted


def _warn_of_tables(listing: Listing, folders: list[str]) -> None:
    for folder in sorted({above for each in folders for above in _possible_tables(listing, each)}):
        with suppress(PlaitError):  # credentials may not reach a folder above the one that was named
            if kind := _table_format(listing.store, folder):
                warnings.warn(
                    f"The {kind} table {folder or '.'} keeps the files of its old versions, so deleted and "
                    f"rewritten rows are read too. Pass the list of its live files instead: {_LIVE_FILES[kind]}. If "
                    "it marks deleted rows in separate files, export it to plain Parquet.",
                    stacklevel=1,
                )
                return


def _possible_tables(listing: Listing, folder: str) -> Iterator[str]:
    """A folder and those above it: up to the root, and past it from a partition or from Iceberg's `data`."""
    yield folder
    while folders_below_root(listing, folder) or re.fullmatch(r"data|.+=.*", os.path.basename(folder)):
        yield (folder := os.path.dirname(folder))


def _table_format(store: Store, folder: str) -> str | None:
    for name, kind in ("_delta_log", "Delta"), (".hoodie", "Hudi"), ("metadata", "Iceberg"):
        node = store.child(folder, name)
        if node and not node.file and (kind != "Iceberg" or _any_ends([*store.list(node.path)], ".metadata.json")):
            return kind
    return None
