"""The faults that opening a recipe's source shows, and what can be read of it despite them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from plait.core import Op
from plait.dataset import Dataset
from plait.errors import DataError, PlaitError
from plait.ops.read import Read
from plait.recipe.parse import SourceRecipe
from plait.sources import listing
from plait.sources.base import Place, Source
from plait.sources.files import FileSource
from plait.sources.folders import FolderSource
from plait.sources.folders_opening import kind_of
from plait.sources.opening import open_files
from plait.sources.shards import SamplePlace
from plait.sources.tokens_opening import faults_by_file


class Fault(NamedTuple):
    source: str
    cause: str
    place: Place | None = None  # None where the cause names a whole file or step
    tolerated: str = ""  # "skipped" or "replaced", if the recipe's on_error does that with the row
    stale: bool = False  # the row is sound, but an index says otherwise of it

    def as_json(self) -> dict[str, Any]:
        place = self.place._asdict() if self.place else dict.fromkeys(Place._fields)
        key = self.place.key if isinstance(self.place, SamplePlace) else None
        return {"source": self.source, **place, "key": key, "cause": self.cause, "skipped": bool(self.tolerated)}


class Scanned(NamedTuple):
    faults: list[Fault]
    readable: SourceRecipe | None  # the source without those faults, if anything of it can be opened
    whole: bool = True  # it has all of its files


def scan(asked: SourceRecipe) -> Scanned:
    lenient = _lenient(asked)
    tolerated = "skipped" * (asked is lenient)
    try:
        first = lenient.dataset([])._op.chain()[0]
    except DataError as error:
        faults, source = _in_parts(lenient, tolerated)
        if all(fault.tolerated for fault in faults):
            return Scanned([Fault(asked.name, str(error))], None)
        return Scanned(faults, _unsound(asked, source) if source else None, whole=False)
    if not (isinstance(first, Read) and (faults := _bad_records(asked.name, first.source, tolerated))):
        return Scanned([], asked)
    return Scanned(faults, asked if tolerated else _unsound(asked, first.source))


def _lenient(node: SourceRecipe) -> SourceRecipe:
    """The same source, which skips and lists its bad records instead of raising at the first."""
    if node.opener.built_in != "read" or node.opener.arguments.get("on_error", "raise") != "raise":
        return node
    arguments = {**node.opener.arguments, "on_error": "skip", "catalog": None}
    return replace(node, opener=replace(node.opener, arguments=arguments))


class _Unsound(Read):
    """A source without its faults, which the recipe did not ask to skip."""

    def data(self) -> str:
        """`index()` and `cache()` ask for this before they write anything, even inside a user's step."""
        raise DataError(f"{self.source.name} has bad records, so nothing may be stored from it.")


def _unsound(node: SourceRecipe, source: Source) -> SourceRecipe:
    read: Op = _Unsound(source, 0, int(source.block_rows.sum()))
    return replace(node, opener=replace(node.opener, function=lambda **_: Dataset(read)))


def _bad_records(name: str, source: Source, tolerated: str) -> list[Fault]:
    if not isinstance(source, FileSource | FolderSource):
        return []
    return [Fault(name, bad.cause, bad.place, tolerated) for bad in source.bad_records()]


def _in_parts(node: SourceRecipe, tolerated: str) -> tuple[list[Fault], Source | None]:
    """One file that cannot be read must not hide the faults of the others. Gives no faults if no part is to blame."""
    if node.opener.built_in == "read_tokens":
        return [Fault(node.name, cause) for cause in faults_by_file(**node.opener.arguments)], None
    if node.opener.built_in != "read":
        return [], None
    arguments = {**node.opener.arguments, "catalog": None}
    paths, format = listing.path_list("path", arguments["paths"]), arguments.get("format")
    try:
        files = listing.list_files(paths, arguments.get("storage_options") or {}, format, arguments.get("split"))
        if kind_of(files, format):
            return _in_folder(node.name, arguments, tolerated)
    except DataError:
        return [], None
    return _file_by_file(node.name, [file.name for file in files], {**arguments, "split": None}, tolerated)


def _in_folder(name: str, arguments: dict[str, Any], tolerated: str) -> tuple[list[Fault], Source | None]:
    bad_paths: list[tuple[Place, str]] = []
    source = open_files(**arguments, bad_paths=bad_paths)
    faults = [Fault(name, cause, place) for place, cause in bad_paths]
    return faults and _bad_records(name, source, tolerated) + faults, source


def _file_by_file(
    name: str, paths: list[str], arguments: dict[str, Any], tolerated: str
) -> tuple[list[Fault], Source | None]:
    faults, good = [], []
    for path in paths:
        alone: dict[str, Any] = {**arguments, "paths": path, "columns": None}
        try:
            faults += _bad_records(name, open_files(**alone), tolerated)
            good.append(path)
        except DataError as error:
            faults.append(Fault(name, str(error)))
    if len(good) == len(paths):
        return [], None
    try:
        return faults, open_files(**{**arguments, "paths": good}) if good else None
    except PlaitError:  # they may not fit together, or lack a column that only the others have
        return faults, None
