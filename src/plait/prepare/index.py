"""`Dataset.index`: going once over a source and its steps, to note which rows are kept and how long they are.

_index                the finished index; see `sources.index`
_work/made_from.json  until then, what it is being made from
_work/00000.lengths   and each finished task's lengths

An index without a path is built in such a folder in the cache, and then becomes an entry of the cache.
"""

from __future__ import annotations

import shutil
import uuid
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from plait.core import Op, Transform
from plait.errors import ConfigError, DataError
from plait.io import disk_cache
from plait.io.atomic import discard
from plait.io.local import MappedFile
from plait.io.progress import progress
from plait.io.remote import REQUESTS
from plait.io.store import is_hidden, open_store
from plait.ops.decode import DecodeImages
from plait.ops.filter import Filter
from plait.ops.from_rows import is_map_style
from plait.ops.index import Index, with_index
from plait.ops.map import Map
from plait.ops.read import Read
from plait.ops.replace import Fallible
from plait.prepare import manifest as manifests
from plait.prepare.build import Engine
from plait.prepare.folder import WORK, Folder
from plait.prepare.functions import functions_digest
from plait.prepare.measuring import Measurer, Task, lengths_name, tasks_of
from plait.prepare.splitting import is_divisible
from plait.runtime.executor import parallel_map
from plait.runtime.machine import cores
from plait.sources.index import FORMAT, Footer, IndexFile, RowIndex, open_index, write_index
from plait.sources.row_set import NOTHING

NAME = "_index"
_FACTS = "made_from.json"
_AT_ONCE = 256  # tasks whose lengths are read back together


def indexed(
    op: Op, path: Any = None, *, version: Any = None, storage_options: Any = None, engine: Engine | None = None
) -> Index:
    """`engine` works like `map`, and may run the tasks anywhere. It changes no byte of the result."""
    _refuse_other_steps(op)
    in_order = _unshuffled(op)
    facts = manifests.made_from(in_order, version)
    if path is None:
        if storage_options is not None:
            raise ConfigError("The storage_options of index() are for its path. Give a path, or leave them out.")
        opened = _in_the_cache(in_order, facts, engine)
    else:
        opened = _in_folder(in_order, Folder.at(path, storage_options, "path"), facts, engine)
    return with_index(op, RowIndex(opened, _read_of(op).source))


def _refuse_other_steps(op: Op) -> None:
    first, *rest = op.chain()
    if not isinstance(first, Read):
        advice = "Index each source, then mix." if first.branches() else "cache() an iterable."
        raise ConfigError(f"index cannot come after {first.explain()}. {advice}")
    for before, each in zip([first, *rest], rest, strict=False):
        if not is_divisible(each):
            raise ConfigError(f"index cannot come after {each.explain()}. Put it before that step.")
        if isinstance(each, Fallible) and each.replaces:
            raise ConfigError(
                f'index cannot come after {each.explain()} with on_error="replace". Put it before that step.'
            )
        if isinstance(each, Filter) and any(
            isinstance(one, Map | DecodeImages) and one.with_rng for one in before.chain()
        ):
            raise ConfigError(
                f"{each.explain()} follows a map with_rng or a random crop or flip, so it may keep other rows in each "
                "pass, and an index holds one verdict. Filter before that step."
            )


def _read_of(op: Op) -> Read:
    read = op.chain()[0]
    assert isinstance(read, Read)
    return read


def _unshuffled(op: Op) -> Op:
    """It has the excluded rows too, so that excluding more needs no new index."""
    if isinstance(op, Transform):
        return replace(op, upstream=_unshuffled(op.upstream))
    return replace(_read_of(op), shuffle=False, window=None, by_file=False, excluded=NOTHING)


def _in_folder(op: Op, folder: Folder, facts: dict[str, str], engine: Engine | None) -> IndexFile:
    found = _finished(folder, facts)
    if found is None:  # a finished index needs no lock, so its folder may be read-only
        with folder.locked(lambda: _finished(folder, facts) is not None):
            if (found := _finished(folder, facts)) is None:
                _build(op, folder, facts, engine)
                found = _finished(folder, facts)
    assert found is not None
    return found


def _in_the_cache(op: Op, facts: dict[str, str], engine: Engine | None) -> IndexFile:
    # All pipelines share the cache, so two that differ only in their functions must not find the same entry.
    # Of a map-style dataset plait knows only the length, so without a version nothing says that it is the same.
    unknown = is_map_style(op) and facts["version"] == "null"
    entry = disk_cache.path_of("index", FORMAT, facts, uuid.uuid4() if unknown else functions_digest(op))
    with suppress(FileNotFoundError, DataError):
        return _mapped(entry)
    with disk_cache.locked(entry):
        with suppress(FileNotFoundError, DataError):  # another rank may have built it
            return _mapped(entry)
        work = disk_cache.work_folder(entry)
        discard(work / NAME)
        _build(op, Folder.at(work, None), facts, engine)
        disk_cache.adopt(work / NAME, entry)
        shutil.rmtree(work, ignore_errors=True)
        return _mapped(entry)


def _mapped(entry: Path) -> IndexFile:
    disk_cache.touch(entry)
    return open_index(MappedFile(entry))


def _finished(folder: Folder, facts: dict[str, str]) -> IndexFile | None:
    store = open_store(folder.path, folder.options)
    node = store.stat(store.root)
    if node and node.file:
        raise ConfigError(f"{folder.path} is a file. An index needs a folder of its own.")
    names = store.list(store.root)
    if (found := store.child(store.root, NAME) if NAME in names else None) and found.file:
        opened = open_index(found.file)
        manifests.refuse_other(folder, opened.footer.made_from, facts, "index")
        return opened
    foreign = [name for name in names if not is_hidden(name) or name == manifests.NAME]
    if foreign:
        raise ConfigError(
            f"{folder.path} holds {min(foreign)}, which is no part of an index. Give it a folder of its own."
        )
    return None


def _build(op: Op, folder: Folder, facts: dict[str, str], engine: Engine | None) -> None:
    work, read = folder / WORK, _read_of(op)
    entries, begun = work.entries(), work.read(_FACTS)
    if entries and begun is None:  # it would be deleted below
        raise ConfigError(f"{folder.path} holds {WORK}, which is no part of an index. Give it a folder of its own.")
    if len(entries) > 1:  # else no task has finished
        try:
            manifests.refuse_other(folder, msgspec.json.decode(begun or b"", type=dict[str, str]), facts, "index")
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise DataError(f"{work.path}/{_FACTS} is damaged. Delete {work.path}, and try again.") from None
    work.make()
    work.write(_FACTS, msgspec.json.encode(facts))

    tasks = tasks_of(read)
    missing = [task for task in tasks if getattr(entries.get(lengths_name(task)), "size", None) != 4 * task.rows]
    threads = cores() + 1 if op.traits.releases_gil or op.traits.remote else 1
    with (
        closing(Measurer(op, work)) as measurer,
        progress(f"Indexing {read.source.name}", sum(task.rows for task in missing)) as advance,
    ):
        for rows in engine(measurer, missing) if engine else parallel_map(measurer, missing, threads):
            advance(rows)

    blocks, columns = read.extent.blocks, op.traits.columns
    stored, measured = sum(task.rows for task in tasks), columns is None or "input_ids" in columns
    footer = Footer(FORMAT, facts, blocks.start, len(blocks), stored, 0, measured)
    given = read.stop - read.start + op.all_losses()["filtered_rows"] - read.losses().get("filtered_rows", 0)
    with folder.writing(NAME) as draft, open(draft, "wb") as out:
        write_index(out, _blocks(read, work, tasks), footer, given)
    folder.clear_up(WORK)
    folder.remove_drafts()


def _blocks(read: Read, work: Folder, tasks: list[Task]) -> Iterator[Any]:
    """Each block's lengths, from the tasks' files."""
    starts = read.extent.starts
    for first in range(0, len(tasks), _AT_ONCE):
        some = tasks[first : first + _AT_ONCE]
        files = parallel_map(work.read, list(map(lengths_name, some)), REQUESTS if work.is_remote else 1)
        for task, data in zip(some, files, strict=True):
            if len(data or b"") != 4 * task.rows:
                raise ConfigError(
                    f"{work.path}/{lengths_name(task)} is missing, although a worker has written it. Give index() a "
                    "path that every worker can write to."
                )
            edges = starts[task.blocks.start + 1 : task.blocks.stop] - starts[task.blocks.start]
            yield from np.split(np.frombuffer(data or b"", "<u4"), edges)
