"""`Dataset.index`: going once over a source and its ops, to note which rows are kept and how long they are.

_index                the finished index; see `sources.index`
_inputs               what its files held; see `inputs`
_listed               what the files of load_files held; see `listed`
_work/made_from.json  until then, what it is being made from
_work/*.records       and each finished task's records

An index without a path is kept in the cache; see `measuring`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import msgspec
import xxhash

from plait.core import Op, Transform
from plait.errors import ConfigError, DataError
from plait.io.store import is_hidden, open_store
from plait.ops.decode import DecodeImages
from plait.ops.filter import Filter
from plait.ops.index import Index, with_index
from plait.ops.map import Map
from plait.ops.read import Read
from plait.ops.replace import Fallible
from plait.prepare import manifest as manifests
from plait.prepare.build import Engine
from plait.prepare.checks import once, own_rank
from plait.prepare.folder import WORK, Folder
from plait.prepare.functions import functions_digest
from plait.prepare.gauge import Gauge, Measure
from plait.prepare.index_tasks import NAME, Build
from plait.prepare.inputs import Inputs
from plait.prepare.listed import inputs_of
from plait.prepare.measuring import in_the_cache
from plait.prepare.samples import staleness, steady_digest
from plait.prepare.splitting import is_divisible
from plait.sources.index import LENGTH, RowIndex, open_index
from plait.sources.keys import KEY
from plait.sources.row_set import NOTHING

FACTS = "made_from.json"


def indexed(
    op: Op, path: Any = None, *, version: Any = None, storage_options: Any = None, engine: Engine | None = None
) -> Index:
    """`engine` works like `map`, and may run the tasks anywhere. It changes no byte of the result."""
    _refuse_other_ops(op)
    if path is None and storage_options is not None:
        raise ConfigError("The storage_options of index() are for its path. Give a path, or leave them out.")
    in_order, columns, (rank, world_size) = _unshuffled(op), op.traits.columns, own_rank()
    facts = manifests.made_from(in_order, version)
    tokens = (
        [Measure(LENGTH, len(op.chain()), "tokens", "input_ids")] if columns is None or "input_ids" in columns else []
    )
    with closing(Gauge(in_order, tokens, NOTHING, world_size)) as gauge:
        if path is None:
            data = inputs_of(gauge, facts, engine).digest()
            return with_index(op, in_the_cache(gauge, facts, data, rank, world_size, engine))
        folder = Folder.at(path, storage_options, "path")
        return with_index(op, _in_folder(gauge, folder, facts, rank, world_size, engine))


def key_index(op: Op, column: str, path: Any, storage_options: Any, engine: Engine | None) -> RowIndex:
    """That of the rows which a join looks up by this column. They are in file order."""
    facts, (rank, world_size) = {**manifests.made_from(op, None), "key": column}, own_rank()
    with closing(Gauge(op, [Measure(KEY, len(op.chain()), "lookup", column)], NOTHING, world_size)) as gauge:
        if path is None:
            data = inputs_of(gauge, facts, engine).digest()
            return in_the_cache(gauge, facts, data, rank, world_size, engine)
        return _in_folder(gauge, Folder.at(path, storage_options, "index"), facts, rank, world_size, engine)


def _refuse_other_ops(op: Op) -> None:
    first, *rest = op.chain()
    if not isinstance(first, Read):
        advice = "Index each source, then mix." if first.branches() else "cache() an iterable."
        raise ConfigError(f"index cannot come after {first.explain()}. {advice}")
    for before, each in zip([first, *rest], rest, strict=False):
        if not is_divisible(each):
            raise ConfigError(f"index cannot come after {each.explain()}. Put it before that operation.")
        if isinstance(each, Fallible) and each.replaces:
            raise ConfigError(
                f'index cannot come after {each.explain()} with on_error="replace". Put it before that operation.'
            )
        if isinstance(each, Filter) and any(
            isinstance(one, Map | DecodeImages) and one.with_rng for one in before.chain()
        ):
            raise ConfigError(
                f"{each.explain()} follows a map with_rng or a random crop or flip, so it may keep other rows in each "
                "pass, and an index holds one verdict. Filter before that operation."
            )


def _unshuffled(op: Op) -> Op:
    """It has the excluded rows too, so that excluding more needs no new index."""
    if isinstance(op, Transform):
        return replace(op, upstream=_unshuffled(op.upstream))
    assert isinstance(op, Read)
    return replace(op, shuffle=False, window=None, by_file=False, excluded=NOTHING)


def _in_folder(
    gauge: Gauge, folder: Folder, facts: dict[str, str], rank: int, world_size: int, engine: Engine | None
) -> RowIndex:
    def finished() -> RowIndex | None:
        return _finished(gauge, folder, facts)

    def check(_: str) -> str:
        inputs.check(folder)
        if found is None:
            return steady_digest(gauge)
        if not is_vouched_for and (difference := staleness(gauge, found)):
            raise ConfigError(
                f"{difference} The data or an operation before index() has changed. Delete {folder.path}, or choose "
                "another folder."
            )
        return ""

    @contextmanager
    def locked() -> Iterator[bool]:
        with folder.locked(lambda: finished() is not None):
            if unfinished := finished() is None:
                _begin(folder, facts, inputs)
            yield unfinished

    found = finished()  # a finished index needs no lock, so its folder may be read-only
    inputs = inputs_of(gauge, facts, engine)
    is_vouched_for = facts["version"] != manifests.NO_VERSION
    functions = None if found and is_vouched_for else functions_digest(gauge.op)
    digest = once((folder.path, found and found.fingerprint, facts, functions), rank, world_size, check)
    if found:
        return found
    build = Build(gauge, folder / WORK, xxhash.xxh3_64_hexdigest(ascii((facts, digest)).encode()))
    if engine is None and not folder.is_remote:  # an object store has no locks that are quick enough for tasks
        build.share(locked)
    with locked() as unfinished:
        if unfinished:
            build.finish(folder, facts, engine)
            folder.clear_up(WORK)
            folder.remove_drafts()
    found = finished()
    assert found is not None
    return found


def _finished(gauge: Gauge, folder: Folder, facts: dict[str, str]) -> RowIndex | None:
    store = open_store(folder.path, folder.options)
    node = store.stat(store.root)
    if node and node.file:
        raise ConfigError(f"{folder.path} is a file. An index needs a folder of its own.")
    names = store.list(store.root)
    if (found := store.child(store.root, NAME) if NAME in names else None) and found.file:
        opened = open_index(found.file)
        manifests.refuse_other(folder, opened.footer.made_from, facts, "index")
        return RowIndex(opened, gauge.read.source)
    foreign = [name for name in names if not is_hidden(name) or name == manifests.NAME]
    if foreign:
        raise ConfigError(
            f"{folder.path} holds {min(foreign)}, which is no part of an index. Give it a folder of its own."
        )
    return None


def _begin(folder: Folder, facts: dict[str, str], inputs: Inputs) -> None:
    """Makes the work folder, unless it is there already and this pipeline's."""
    work = folder / WORK
    if (begun := work.read(FACTS)) == msgspec.json.encode(facts):
        return
    entries = work.entries()
    if entries and begun is None:  # it would be deleted in the end
        raise ConfigError(f"{folder.path} holds {WORK}, which is no part of an index. Give it a folder of its own.")
    if len(entries) > 1:  # else no task has finished
        try:
            manifests.refuse_other(folder, msgspec.json.decode(begun or b"", type=dict[str, str]), facts, "index")
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise DataError(f"{work.path}/{FACTS} is damaged. Delete {work.path}, and try again.") from None
    inputs.save(folder)
    work.make()
    work.write(FACTS, msgspec.json.encode(facts))
