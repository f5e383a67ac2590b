"""From a row's path to its file: the folder that the path starts at, and whether it stays inside a root."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from plait.core import Context
from plait.errors import ConfigError, located
from plait.formats.ranges import read_each
from plait.io.file import KIB, File
from plait.io.roots import Address, NoFile, Root, folder_of, is_absolute, root_at
from plait.rows.files import ListedFile
from plait.sources.base import Source

NO_FOLDER = (
    "needs root=, since these rows come from no folder that it knows. Pass the one that the paths start at, such as "
    'root=".".'
)
_SEVERAL_FOLDERS = "needs root=, since this packed row has documents from several folders. Or put it before pack."

Home = File | Address | None  # a source's file, or only its folder, or neither


class PathFinder:
    def __init__(self, column: str, roots: Sequence[str], options: Mapping[str, Any] | None, context: Context) -> None:
        self.column, self.file_bytes = column, 256 * KIB
        self._given, self._options, self._context = roots, options, context
        self._lock = threading.Lock()
        self._roots: dict[tuple[int, int], tuple[Address | None, list[Root]]] = {}  # by source and home

    def place(self, file: ListedFile) -> object:
        (source, row), *others = file.origins
        (place,) = self._context.sources[source][1].places([row])
        return f"the packed row that starts in {place}" if others else place

    def read_all(self, files: Sequence[ListedFile]) -> list[bytes | NoFile]:
        def read(file: ListedFile) -> bytes | NoFile:
            try:
                return file.read()
            except NoFile as error:
                return error

        found = read_each(read, files, any(file.remote for file in files), self._context.runtime.cores)
        if sizes := [len(each) for each in found if isinstance(each, bytes)]:
            self.file_bytes = (self.file_bytes + sum(sizes)) // (1 + len(sizes))
        return found

    def locate(self, file: ListedFile) -> tuple[Root, Address]:
        (own, roots), *others = (self._roots_of(*origin) for origin in file.origins)
        if not self._given and (own is None or any(folder != own for folder, _ in others)):
            reason = f"load_files({self.column}) {NO_FOLDER if own is None else _SEVERAL_FOLDERS}"
            raise located(ConfigError, self.place(file), reason)
        address = _resolved(file.path, roots[0].address, own)
        for root in roots:
            if found := root.find(address):
                return root, found
        raise NoFile(_outside(file.path, address, [root.address for root in roots], own))

    def _roots_of(self, number: int, row: int) -> tuple[Address | None, list[Root]]:
        """The folder of the row's own file, and the roots."""
        with self._lock:
            homes = _homes_of(self._context.sources[number][1])
        key = number, homes.index_of(row)
        if key not in self._roots:
            home = homes.homes[key[1]]
            own = folder_of(home, self._options) if isinstance(home, File) else Root(home) if home else None
            roots = [root_at(each, self._options, home if isinstance(home, File) else None) for each in self._given]
            self._roots[key] = (own.address, roots or [own]) if own else (None, roots)
        return self._roots[key]


def _resolved(path: str, root: Address, own: Address | None) -> Address:
    """A relative path starts at the root. One that climbs cannot mean that, if the root lies above the manifest."""
    if is_absolute(path := path if "://" in path else path.replace("\\", "/")):
        return Address.of(path)
    climbs = os.path.normpath(path).startswith(".." + os.sep)
    return (own if climbs and own and root.holds(own) else root).joined(path)


def _outside(path: str, file: Address, roots: list[Address], own: Address | None) -> str:
    """Names the roots that would allow a file, and with which this path still means that file."""
    wider = file.parent
    while len(wider.parts) > is_absolute(path) and not wider.holds(roots[0]):  # a URL keeps its host
        wider = wider.parent
    names = list(map(str, roots))
    advice = f"root={[*names, str(wider)]!r}"
    if _resolved(path, wider, own) == file:
        advice = f"root={str(wider)!r}, or {advice} if other paths start at {names[0]}"
    return f"{file} lies outside the root {' and '.join(names)}. If you trust the data, give load_files {advice}."


class _Homes:
    """Which folder each row of a source comes from."""

    def __init__(self, source: Source | None) -> None:
        self.homes: list[Home] = [None]
        self._starts, self._indexes = np.zeros(1, np.int64), np.zeros(1, np.int64)  # of runs of rows with one home
        if source is None:
            return
        files, numbers = {file.name: file for file in source._files}, dict[object, int]()
        # A cache names its own shards, and then the files that its rows were made from. Their credentials are not
        # stored, and remote data may not choose a folder, so only a local cache of local files has homes.
        is_local = not any(file.remote for file in files.values())
        runs, traced, total = [(0, 0)], [], 0
        for name, _, rows in source.file_rows():
            home: Home = files.get(name)
            if not isinstance(rows, range):
                home = Address.of(name).parent if is_local and os.path.isabs(name) else None
            folder = os.path.dirname(name) + name.partition("::")[2], type(home)
            if folder not in numbers:
                numbers[folder] = len(self.homes)
                self.homes.append(home)
            if not isinstance(rows, range):
                traced.append((rows, numbers[folder]))
            elif rows:
                runs.append((rows.start, numbers[folder]))
                total = rows.stop
        self._starts, self._indexes = np.array(runs).T
        if traced:
            by_row = np.full(total, -1, np.int32)
            for rows, index in traced:
                by_row[rows] = np.where((by_row[rows] < 0) | (by_row[rows] == index), index, 0)  # packed rows
            self._starts = np.flatnonzero(np.diff(by_row, prepend=-2))
            self._indexes = by_row[self._starts].clip(0)

    def index_of(self, row: int) -> int:
        return int(self._indexes[self._starts.searchsorted(row, "right") - 1])


_known, _NOWHERE = WeakKeyDictionary[Source, _Homes](), _Homes(None)


def _homes_of(source: object) -> _Homes:
    if not isinstance(source, Source):  # an iterable
        return _NOWHERE
    if source not in _known:
        _known[source] = _Homes(source)
    return _known[source]
