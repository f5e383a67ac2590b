"""Noticing that a file which `load_files` reads has changed since a cache or an index was made from it.

It goes as for a source's files (see `inputs`): versions are compared, and contents where a version differs. The rows
before `load_files` are read again for their paths. That costs a look at every file, so a store's `version` spares it.

The file NAME is a stored format, which tests/samples/listed-v1 pins: a `_Record` in MessagePack, and then the 8 bytes
of its XXH3 hash.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, cast

import msgspec
import xxhash

from plait.core import Op, Transform
from plait.core.iterate import read_whole
from plait.errors import ConfigError, DataError
from plait.formats.ranges import read_each
from plait.io.file import File
from plait.io.progress import progress
from plait.io.remote import REQUESTS
from plait.io.roots import Address, NoFile, Root
from plait.ops.decode import Decode
from plait.ops.load_files import LoadFiles
from plait.ops.map import Map
from plait.prepare.build import Engine
from plait.prepare.folder import Folder
from plait.prepare.gauge import Gauge
from plait.prepare.inputs import Inputs, _digest
from plait.prepare.manifest import NO_VERSION, sealed, unsealed
from plait.rows.files import FileColumn
from plait.runtime.executor import parallel_map
from plait.runtime.machine import cores

FORMAT = 1
NAME = "_listed"
_WORTH_A_LISTING = 32  # files in one folder


class _Record(msgspec.Struct):
    format: int
    files: dict[int, tuple[int, int]]  # a version and a content, by a digest of a row and one of its paths


class _Listed(NamedTuple):
    name: str
    version: int  # 0 for a missing file, as is its content
    file: File | None


class AllInputs(Inputs):
    """The sources' files, and those that these `loads` read."""

    def __init__(
        self, op: Op, facts: dict[str, str], engine: Engine | None, loads: Sequence[LoadFiles], whole: Op | None = None
    ) -> None:
        super().__init__(op, facts, engine, whole)
        self._loads = loads if facts["version"] == NO_VERSION else ()

    def digest(self) -> int:
        return _digest([super().digest(), self._now(_listed(self._loads))]) if self._loads else super().digest()

    def save(self, folder: Folder) -> None:
        super().save(folder)
        if self._loads:
            listed = _listed(self._loads)
            files = {key: (listed[key].version, content) for key, content in self._now(listed).items()}
            folder.write(NAME, sealed(_Record(FORMAT, files)))

    def check(self, folder: Folder) -> None:
        super().check(folder)
        if not self._loads or (data := folder.read(NAME)) is None:
            return
        if (record := unsealed(data, _Record)) is None or record.format != FORMAT:
            raise DataError(f"{folder.path}/{NAME} is damaged, or is from a later plait. Restore it, or delete it.")
        then, listed = record.files, _listed(self._loads)
        moved = {key: each for key, each in listed.items() if key in then and each.version != then[key][0]}
        for key, content in self._now(moved).items():
            if content != then[key][1]:
                raise ConfigError(
                    f"{moved[key].name} {'has changed' if moved[key].file else 'has gone'} since {folder.path} was "
                    f"made from it. Restore it, delete {folder.path}, or choose another folder. To keep what is "
                    "stored, pass version=."
                )

    def _now(self, listed: dict[int, _Listed]) -> dict[int, int]:
        return dict(zip(listed, self._contents(list(listed.values()), _read), strict=True))


def inputs_of(gauge: Gauge, facts: dict[str, str], engine: Engine | None) -> AllInputs:
    """Those of an index."""
    return AllInputs(gauge.projected, facts, engine, loads_behind(gauge), gauge.op)


def loads_in(op: Op) -> list[LoadFiles]:
    return [each for each in _all_ops([op]) if isinstance(each, LoadFiles)]


def _all_ops(pipelines: Sequence[Op]) -> list[Op]:
    """With those of the datasets that are joined to them."""
    return [op for each in pipelines for one in (each, *each.all_sides()) for _, chain in one.walk() for op in chain]


def loads_behind(gauge: Gauge) -> list[LoadFiles]:
    """Those whose files decide its measures. What a filter alone makes of a file is left to the sample."""
    ops = gauge.op.chain()[1:]
    last_header = max((each.after for each in gauge._taken if each.kind == "header"), default=0)
    readers = (
        at + 1
        for at, op in enumerate(ops)
        if op in gauge.ops_run and any(isinstance(each, Decode | Map) for each in (op, *_all_ops(op.sides())))
    )
    last_reader = max(readers, default=0)
    top: Op = replace(gauge.read, excluded=gauge.passed_over)
    loads = []
    for op in ops[: max(last_header, last_reader)]:
        top = replace(cast(Transform, op), upstream=top)
        if op in gauge.ops_run:
            loads += [each for each in (top, *_all_ops(op.sides())) if isinstance(each, LoadFiles)]
    return loads


def listed_stamps(gauge: Gauge) -> str:
    """Like `Source.stamps`."""
    loads = loads_behind(gauge)
    return f" {_digest([each.version for each in _listed(loads).values()])}" if loads else ""


def _listed(loads: Sequence[LoadFiles]) -> dict[int, _Listed]:
    places = dict(_places(loads))
    roots = {address: root for root, address in places.values()}
    for (root, folder), count in Counter((root, address.parent) for address, root in roots.items()).items():
        if count >= _WORTH_A_LISTING:
            root.list_ahead(folder)

    def look_at(address: Address) -> _Listed:
        with suppress(NoFile):
            return _Listed(str(address), _digest((file := roots[address].stat(address)).version()), file)
        return _Listed(str(address), 0, None)

    is_remote = any(root.remote for root in roots.values())
    found = dict(zip(roots, read_each(look_at, list(roots), is_remote, cores()), strict=True))
    return {key: found[address] for key, (_, address) in places.items()}


def _places(loads: Sequence[LoadFiles]) -> Iterator[tuple[int, tuple[Root, Address]]]:
    for number, op in enumerate(loads):
        # A mix that ends with its first source may have endless ones. One pass of those names all their files.
        for rows in read_whole(op, (op.traits.source_rows or 0) if op.traits.endless else None):
            for file in cast(FileColumn, rows.columns[op.name]).files():
                with suppress(NoFile):  # it leads outside, and so is never read
                    yield _digest([number, file.origins, file.path]), file.finder.locate(file)


def _read(listed: list[_Listed], _: Engine | None) -> list[int]:
    def content(each: _Listed) -> int:
        if (file := each.file) is None:
            return 0
        digest = xxhash.xxh3_64()
        for offset in range(0, file.size, file.chunk_bytes):
            digest.update(file.read(offset, file.chunk_bytes))
        return digest.intdigest()

    found, threads = [], REQUESTS // 2 if any(each.file and each.file.remote for each in listed) else cores()
    with progress("Reading the listed files, to know them again", len(listed)) as advance:
        for digest in parallel_map(content, listed, threads):
            found.append(digest)
            advance(1)
    return found
