"""A finished cache as a source. Its manifest stands in for a scan."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import pyarrow as pa

from plait.errors import DataError
from plait.formats.base import Layout, Rules, Unit
from plait.formats.schema import conform, read_schema, unite
from plait.steps.cache.folder import Entries, Folder
from plait.steps.cache.manifest import Manifest, Shard, checksum
from plait.steps.source import Read
from plait.steps.step import Traits
from plait.storage.catalog import Scan
from plait.storage.files import FileSource


class CacheSource(FileSource):
    def __init__(self, folder: Folder, manifest: Manifest, entries: Entries) -> None:
        for shard in broken(manifest.shards, entries):
            what = "has changed size" if shard.name in entries else "is missing"
            raise DataError(f"{folder.path}/{shard.name} {what}. {_MEND}")
        files = [file for shard in manifest.shards if (file := entries[shard.name])]
        scans = [
            Scan(file.url, file.size, file.stamp, "arrow", [], _layout(shard))
            for file, shard in zip(files, manifest.shards, strict=True)
        ]
        schema = joint_schema([shard.schema for shard in manifest.shards])
        super().__init__(folder.path, files, scans, Rules(), None, folder.options)
        self.schema, self.losses, self.skipped = schema, manifest.losses, manifest.losses.get("bad_records", 0)
        self.packed = manifest.packed
        self._blocks = [
            (file, shard.schema, block)
            for file, shard in zip(files, manifest.shards, strict=True)
            for block in shard.blocks
        ]
        self._verified: set[int] = set()

    def is_free(self, block: int) -> bool:
        return block in self._verified and super().is_free(block)  # a checksum is worth a thread

    def decode(self, block: int) -> pa.RecordBatch:
        file, schema, (_, offset, length, expected) = self._blocks[block]
        data = file.map(offset, length)
        if (self.remote or block not in self._verified) and checksum(data) != expected:
            raise DataError(f"{file.name} is damaged. Delete it. {_MEND}")
        self._verified.add(block)
        return conform(pa.ipc.read_record_batch(data, read_schema(schema)), self.schema, file.name)


_MEND = "The cache() or `plait prepare` that made it will write it again."


@dataclass(frozen=True, eq=False)
class ReadCache(Read):
    source: CacheSource

    @staticmethod
    def over(source: CacheSource) -> ReadCache:
        return ReadCache(source, 0, int(source.block_rows.sum()))

    def derive(self) -> Traits:
        return replace(super().derive(), packed=self.source.packed)

    def explain(self) -> str:
        return super().explain() + (f" [cached with {told(self.source.losses)}]" if self.source.losses else "")


def told(losses: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in losses.items())


def broken(shards: list[Shard], entries: Entries) -> list[Shard]:
    return [shard for shard in shards if getattr(entries.get(shard.name), "size", None) != shard.size]


def joint_schema(serialized: list[bytes]) -> pa.Schema:
    """The types that hold the rows of all these schemas. Lists of one fixed length keep it."""
    distinct = list(dict.fromkeys(serialized))
    try:
        joint = unite([("some rows", each) for each in distinct], None)
    except DataError as error:
        cause = str(error).partition(" Mend the files")[0]
        raise DataError(f"These rows cannot be cached. {cause} Give each column one type.") from None
    schemas = [read_schema(each) for each in distinct]
    for index, field in enumerate(joint):
        kinds = {each.field(field.name).type for each in schemas if field.name in each.names} - {pa.null()}
        lengths = {getattr(kind, "list_size", None) for kind in kinds}
        if len(lengths) == 1 and None not in lengths:
            joint = joint.set(index, field.with_type(pa.list_(field.type.value_field, *lengths)))
    return joint


def _layout(shard: Shard) -> Layout:
    units = Layout.pack(Unit(*block[:3]) for block in shard.blocks)
    return Layout(shard.digest, units, shard.schema, details={"compressed": False, "dictionaries": False})
