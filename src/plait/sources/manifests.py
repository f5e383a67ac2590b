"""Folders that say which of their files are data: saved Hugging Face datasets, and table formats."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Literal, NamedTuple, TypeVar

import msgspec

from plait.errors import DataError, PlaitError
from plait.io.file import MIB, File
from plait.io.store import Node, Store, by_folder

T = TypeVar("T")

_SHARD = re.compile(r"data-\d{5,}-of-\d{5,}\.arrow")
_LIVE_FILES = {
    "Delta": "deltalake.DeltaTable(path).file_uris()",
    "Iceberg": "[task.file.file_path for task in table.scan().plan_files()] in pyiceberg",
    "Hudi": "the base files of its latest file slices",
}


class Listing(NamedTuple):
    """The files that one path stands for."""

    store: Store
    path: str  # as the user wrote it
    kind: Literal["file", "folder", "glob"]
    root: str  # the folder; for a file or a glob, the last folder that is named in full
    files: dict[str, File]  # by their paths in the store
    folders: dict[str, dict[str, str]]  # the same paths, `by_folder`

    @staticmethod
    def of(store: Store, path: str, found: list[Node], files: dict[str, File]) -> Listing:
        folders = by_folder(files)
        if found[0].path.strip("/") != store.root.strip("/"):
            return Listing(store, path, "glob", os.path.dirname(re.split(r"[*?[]", store.root)[0]), files, folders)
        if found[0].file:
            return Listing(store, path, "file", os.path.dirname(found[0].path), files, folders)
        return Listing(store, path, "folder", found[0].path, files, folders)

    def parts(self, path: str) -> list[str]:
        """The folders between the root and a file, and then its name."""
        return _parts(path)[len(_parts(self.root)) :]

    def manifest(self, folder: str, name: str, fields: type[T]) -> T | None:
        """None if there is no such file, or if another program has written it."""
        node = self.store.child(folder, name)
        if node and node.file and node.file.size < 64 * MIB:
            with suppress(msgspec.DecodeError):
                return msgspec.json.decode(node.file.read(0, node.file.size), type=fields)
        return None


def _parts(path: str) -> list[str]:
    return [part for part in path.replace(os.sep, "/").split("/") if part]


class _Shard(msgspec.Struct):
    filename: str


class _SavedDataset(msgspec.Struct):
    shards: list[_Shard] = msgspec.field(name="_data_files")


def applied(listing: Listing) -> Listing:
    """Without the files that a manifest disowns. It warns of manifests that plait cannot follow."""
    if listing.kind == "file":
        return listing
    folders = listing.folders
    _warn_of_tables(listing, [folder for folder, names in folders.items() if _any_ends(names, ".parquet")])
    stale = {names[name] for folder, names in folders.items() for name in _unlisted(listing, folder, names)}
    if not stale:
        return listing
    files = {path: file for path, file in listing.files.items() if path not in stale}
    return listing._replace(files=files, folders=by_folder(files))


def _any_ends(names: Iterable[str], suffix: str) -> bool:
    return any(name.endswith(suffix) for name in names)


def _unlisted(listing: Listing, folder: str, names: Iterable[str]) -> set[str]:
    """`save_to_disk` leaves the shards of an earlier save beside those that its state.json lists."""
    if not (_any_ends(names, ".arrow") and (saved := listing.manifest(folder, "state.json", _SavedDataset))):
        return set()
    listed, manifest = {shard.filename for shard in saved.shards}, os.path.join(folder, "state.json")
    if listing.kind == "folder" and (missing := listed.difference(names)):
        raise DataError(f"{manifest} lists {min(missing)}, which is missing. Restore it, or choose files with a glob.")
    unlisted = set() if listed.isdisjoint(names) else set(names) - listed  # a glob may ask for other files alone
    if others := [name for name in unlisted if not _SHARD.fullmatch(name)]:
        warnings.warn(
            f"{min(others)} is left out, since {manifest} does not list it. To read it too, name it in a list.",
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
    while len(_parts(folder)) > len(_parts(listing.root)) or re.fullmatch(r"data|.+=.*", os.path.basename(folder)):
        yield (folder := os.path.dirname(folder))


def _table_format(store: Store, folder: str) -> str | None:
    for name, kind in ("_delta_log", "Delta"), (".hoodie", "Hudi"), ("metadata", "Iceberg"):
        node = store.child(folder, name)
        if node and not node.file and (kind != "Iceberg" or _any_ends([*store.list(node.path)], ".metadata.json")):
            return kind
    return None
