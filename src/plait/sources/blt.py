"""The Byte Latent Transformer's layout: JSONL chunks, each preprocessed into numbered Arrow shards."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from plait.errors import ConfigError, DataError
from plait.formats.base import ScanOptions
from plait.io.file import File
from plait.io.remote import options_of
from plait.io.store import Node, open_store
from plait.sources import listing
from plait.sources.files import FileSource
from plait.sources.opening import DataFiles
from plait.sources.scanning import Scanner, scan_file

CHUNK = re.compile(r"(?P<name>.+)\.chunk\.[0-9]+\.jsonl")
SHARD = re.compile(r"(?P<chunk>.+)\.shard_(?P<number>[0-9]+)\.arrow(?P<marker>\.complete)?")


class _Shards(DataFiles):
    def scanner(self) -> Scanner:
        return partial(scan_file, options=self.options, registered={})  # a user's format may be called "arrow" too


def open_blt(
    chunks: Any, *, preprocess_dir: Any, entropy_model: str, storage_options: Mapping[str, Any] | None = None
) -> FileSource:
    paths = listing.path_list("chunks", chunks)
    given = listing.one_path("preprocess_dir", preprocess_dir)
    root = given.rstrip("/")
    if not isinstance(entropy_model, str) or not entropy_model:
        raise ConfigError(f"entropy_model must be the name of a folder, not {entropy_model!r}.")
    options = listing.checked_options(storage_options)

    files: list[File] = []
    folders: dict[str, dict[str, list[Node]]] = {}  # the shards and markers in each, by chunk
    for chunk in (match for path in paths for match in _chunks(path, options)):
        folder = f"{root}/{chunk['name']}/{entropy_model}"
        if folder not in folders:
            store, folders[folder] = open_store(folder, options_of(given, options)), {}
            for node in listing.children(store, store.root):
                if shard := SHARD.fullmatch(node.base):
                    folders[folder].setdefault(shard["chunk"], []).append(node)
        files += _shards(chunk[0], folder, folders[folder].get(chunk[0], []))

    return _Shards(paths, files, options, ScanOptions(format="arrow"), (listing.absolute(root), entropy_model)).open()


def _chunks(path: str, options: Mapping[str, Any]) -> list[re.Match[str]]:
    store = open_store(path, options)
    nodes = [
        child
        for node in listing.matches(store)
        for child in ([node] if node.file else listing.children(store, node.path))
        if child.file
    ]
    # Only a chunk's name is needed, so one that is named outright may have been deleted.
    names = [node.base for node in nodes] or ([] if "*" in path else [Node(store.root).base])
    found = [match for name in sorted(names, key=listing.natural) if (match := CHUNK.fullmatch(name))]
    if not found:
        raise ConfigError(f"{path} has no chunks. They are named <name>.chunk.<number>.jsonl.")
    if len({match[0] for match in found}) < len(found):
        raise ConfigError(f"{path} has chunks of the same name in several folders. Name one folder.")
    return found


def _shards(chunk: str, folder: str, nodes: list[Node]) -> list[File]:
    if not nodes:
        raise DataError(
            f"Chunk {chunk} has no shards: {folder}/{chunk}.shard_00.arrow is missing. "
            "Check preprocess_dir and entropy_model, or preprocess the chunk."
        )
    bases = {node.base for node in nodes}
    numbered = [(int(match["number"]), match["marker"], n) for n in nodes if (match := SHARD.fullmatch(n.base))]
    shards = []
    for number in range(max(each for each, _, _ in numbered) + 1):
        found = [node.file for each, marker, node in numbered if each == number and not marker and node.file]
        if len(found) != 1:
            fault = "is there twice" if found else "is missing"
            raise DataError(f"Shard {number} of chunk {chunk} {fault} in {folder}. Preprocess the chunk again.")
        if f"{Node(found[0].name).base}.complete" not in bases:
            raise DataError(
                f"{found[0].name} has no .complete file beside it, so chunk {chunk} is unfinished. "
                "Preprocess the chunk again."
            )
        shards.append(found[0])
    return shards
