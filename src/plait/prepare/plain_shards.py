"""Shards of caches that are read as plain files: by a list, a glob or a parent folder, or with options."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from plait.core import Meaning, Traits
from plait.ops.mix.meaning import joint_meaning
from plait.ops.read import Read
from plait.prepare import manifest as manifests
from plait.prepare.folder import Folder
from plait.sources.base import Source
from plait.sources.files import FileSource
from plait.sources.listing import CACHE_SHARD


@dataclass(frozen=True, eq=False)
class ReadShards(Read):
    meaning: Meaning = field(default_factory=Meaning)
    packed: bool = False

    def derive(self) -> Traits:
        return replace(super().derive(), packed=self.packed, meaning=self.meaning.within(self.source.schema.names))


def read_whole(source: Source, storage_options: Any) -> Read:
    """Its columns mean what the manifests say. Caches that could not be mixed cannot be read as one either."""
    whole = Read.whole(source)
    places = (
        (url.rpartition("/") for url in source.urls() if url.endswith(".arrow"))
        if isinstance(source, FileSource)
        else ()
    )
    reads = {}
    for folder in sorted({folder for folder, _, name in places if CACHE_SHARD.fullmatch(name) and "::" not in folder}):
        at = Folder.at(folder, storage_options)
        if manifest := manifests.load(at):
            reads[at.path] = ReadShards(
                source, 0, whole.stop, meaning=manifest.restored_meaning(), packed=manifest.packed
            )
    if not reads:
        return whole
    return ReadShards(
        source, 0, whole.stop, meaning=joint_meaning(reads), packed=any(each.packed for each in reads.values())
    )
