"""`Dataset.cache`: a finite pipeline's rows, computed once into Arrow shards and read from there.

_cache.json            what it was made from and, once finished, every shard and block
_inputs                what its files held; see `inputs`
_listed                the same for the files that `load_files` read; see `listed`
_documents             a sample of the documents, if rows were packed or moved; see `documents`
00000-0.arrow, ...     the shards
00000-0.written        for a shard with nested columns, their JSON text
_places/00000-0.places for each shard, the documents behind its rows
_places/00000-0.kept   and after a filter, their numbers in the source
_work/00000.complete   a marker for each finished task, until all are
"""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import pyarrow as pa

from plait.core import Op, Traits
from plait.core.context import ORDER
from plait.errors import ConfigError, DataError, DroppedRowsWarning, column_names, warn
from plait.io.store import Node
from plait.ops.decode import DecodeImages
from plait.ops.pack.order_1 import in_order_1
from plait.ops.read import Read
from plait.ops.reads import without_folder_columns
from plait.prepare import manifest as manifests
from plait.prepare import places
from plait.prepare.build import Engine, check_begun, finish, repair
from plait.prepare.checks import once, own_rank
from plait.prepare.folder import WORK, Entries, Folder
from plait.prepare.functions import functions_digest
from plait.prepare.index import indexed
from plait.prepare.inputs import Inputs
from plait.prepare.listed import AllInputs, loads_in
from plait.prepare.manifest import FORMAT, Manifest
from plait.prepare.replay import refuse_other_rows, save_documents
from plait.prepare.source import CacheSource, broken, describe_losses
from plait.rows.buffers import is_list
from plait.runtime.executor import parallel_map
from plait.sources import listing
from plait.sources.row_set import NOTHING, RowSet


@dataclass(frozen=True, eq=False)
class ReadCache(Read):
    source: CacheSource

    @staticmethod
    def over(source: CacheSource) -> ReadCache:
        return ReadCache(source, 0, int(source.block_rows.sum()))

    def derive(self) -> Traits:
        meaning = self.source.meaning.within(self.source.schema.names)
        return replace(super().derive(), packed=self.source.packed, meaning=meaning)

    def tokens(self, served: bool = False) -> int | None:
        """A manifest does not count tokens, so rows of several lengths are indexed once for that."""
        dtype = (self.traits.columns or {}).get("input_ids")
        if self.index or not is_list(dtype):
            return super().tokens(served)
        if isinstance(dtype, pa.FixedSizeListType):
            return int(dtype.list_size) * len(
                RowSet([(self.start, self.stop)]) - (self.excluded if served else NOTHING)
            )
        return cast(Read, indexed(self).upstream).tokens(served)

    def explain(self) -> str:
        return super().explain() + (
            f" [cached with {describe_losses(self.source.losses)}]" if self.source.losses else ""
        )


def cached(
    op: Op, folder: Any, *, version: Any = None, storage_options: Any = None, engine: Engine | None = None
) -> ReadCache:
    """`engine` works like `map`, and may run the tasks anywhere. It changes no byte of the result."""
    target = Folder.at(folder, storage_options)
    if op.traits.endless:
        raise ConfigError("These rows are endless, so they cannot be cached. Put cache() before repeat().")
    if op.traits.resized:
        raise ConfigError("Rows whose length has a Schedule cannot be cached. Put cache() before pack.")
    decoders = [each for _, chain in op.walk() for each in chain if isinstance(each, DecodeImages)]
    if any(len(each.sizes) > 1 for each in decoders):
        raise ConfigError("A cache would not know to batch its pictures by size. Put cache() before decode_images.")
    if any(each.with_rng for each in decoders):
        raise ConfigError(
            "A cache would keep one random crop or flip of each picture for good. Put cache() before decode_images. "
            f"If {target.path} was written so, and you want those very pictures, read it with plait.read."
        )

    manifest, entries = _examine(target)
    op = without_folder_columns(in_order_1(op, with_targets=False)) if manifest and manifest.order == 1 else op
    facts, is_new = manifests.made_from(op, version), False
    inputs = AllInputs(op, facts, engine, loads_in(op))

    def ours(manifest: Manifest | None, entries: Entries) -> tuple[Manifest | None, Entries]:
        if manifest:
            manifests.refuse_other(target, manifest.made_from, facts)
        return manifest, entries

    if not _is_whole(*ours(manifest, entries)):  # a finished folder needs no lock, so it may be read-only
        with target.locked(lambda: _is_whole(*ours(*_examine(target)))):
            manifest, entries = ours(*_examine(target))
            if not _is_whole(manifest, entries):
                is_new = not (manifest and manifest.shards)
                manifest, entries = _complete(op, target, facts, manifest, inputs, engine), target.entries()
    elif engine and (target / WORK).exists():  # a writer was killed while clearing up, and left these files
        target.clear_up(WORK)
    assert manifest is not None
    source, order = CacheSource(target, manifest, entries), manifest.order

    def check(_: str) -> str:
        inputs.check(target)
        if version is None:
            refuse_other_rows(op, target, source, order)
        return ""

    if not is_new:
        once((target.path, source.fingerprint, facts, version is None and functions_digest(op)), *own_rank(), check)
    return ReadCache.over(source)


def read_cache(path: Any, columns: Any, storage_options: Any) -> ReadCache | None:
    """What `cached` gives, if `path` is a cache folder. In an archive, its shards are read as plain files."""
    if not isinstance(path, str | os.PathLike) or "*" in str(path) or "::" in str(path).partition("://")[2]:
        return None
    folder = Folder.at(listing.one_path("paths", path), storage_options)
    if not folder.exists() or (data := folder.read(manifests.NAME)) is None:
        return None
    # A large manifest is decoded while the listing waits for its pages.
    tasks: list[Callable[[], Any]] = [partial(manifests.decode, folder, data), folder.entries]
    manifest, entries = parallel_map(lambda task: task(), tasks, 2 if folder.is_remote else 1)
    del data, tasks
    if not manifest.shards:
        raise DataError(f"The cache {folder.path} is unfinished. Run the cache() or `plait prepare` that began it.")
    source = CacheSource(folder, manifest, entries)
    _refuse_foreign(folder, manifest, entries)
    return ReadCache.over(source if columns is None else source.select(column_names("columns", columns)))


def _is_whole(manifest: Manifest | None, entries: Entries) -> bool:
    return bool(manifest and manifest.shards and not broken(manifest.shards, entries))


def _examine(folder: Folder) -> tuple[Manifest | None, Entries]:
    """The manifest, unless nothing has been made yet, and what the folder holds."""
    # Another rank may be writing. It saves a manifest before any shard, and lists shards only once they exist.
    entries, has_work, manifest = folder.entries(), (folder / WORK).exists(), manifests.load(folder)
    if has_work and manifest is None:  # a _work folder that is not plait's must be refused, or it would be deleted
        entries = {**entries, WORK: None}
    if manifest and manifest.shards and broken(manifest.shards, entries):
        entries = folder.entries()
    begun = manifest if manifest and (manifest.shards or entries or (folder / WORK).entries()) else None
    _refuse_foreign(folder, manifest, entries)
    return begun, entries


def _refuse_foreign(folder: Folder, manifest: Manifest | None, entries: Entries) -> None:
    if manifest is None:
        foreign = set(entries)
    elif manifest.shards:  # a README may have joined it since
        others = entries.keys() - {shard.name for shard in manifest.shards}
        foreign = {name for name in others if listing.is_data(Node(name, entries[name]))}
    else:
        foreign = {name for name in entries if not listing.CACHE_SHARD.fullmatch(name)}
    if foreign:
        raise ConfigError(
            f"{folder.path} holds {min(foreign)}, which is no part of a cache. A cache needs a folder of its own."
        )


def _complete(
    op: Op, folder: Folder, facts: dict[str, str], manifest: Manifest | None, inputs: Inputs, engine: Engine | None
) -> Manifest:
    if manifest:
        inputs.check(folder)
    else:
        inputs.save(folder)
    if manifest and manifest.shards:
        lost = broken(manifest.shards, folder.entries())
        more = f" and {len(lost) - 1:,} more" if len(lost) > 1 else ""
        warn(f"Writing {lost[0].name}{more} of {folder.path} again: missing or damaged.", stacklevel=4)
        repair(op, folder, manifest, lost)
    else:
        begun = manifest or Manifest(FORMAT, facts, order=ORDER)
        if manifest and facts["version"] == manifests.NO_VERSION:
            check_begun(op, folder, begun.order)
        begun.save(folder)
        manifest = finish(op, folder, begun, engine)
        names = {file.name for shard in manifest.shards for file in shard.files}
        for stray in filter(listing.CACHE_SHARD.fullmatch, folder.entries().keys() - names):  # a killed task's
            folder.remove(stray)
        places.remove_others(folder, manifest.shards)
        if facts["version"] == manifests.NO_VERSION:
            save_documents(op, folder, manifest)
        manifest.save(folder)
        if dropped := {name: count for name, count in manifest.losses.items() if name.startswith("dropped")}:
            warn(
                f"{folder.path} was cached with {describe_losses(dropped)}. Its explain() says so too.",
                category=DroppedRowsWarning,
                stacklevel=4,
            )
    folder.clear_up(WORK)
    folder.remove_drafts()
    (folder / places.PLACES).remove_drafts()
    return manifest
