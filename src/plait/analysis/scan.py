"""The faults that opening a recipe's source shows, and what can be read of it despite them."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from plait.core import Op
from plait.dataset import Dataset
from plait.errors import ConfigError, DataError, PlaitError
from plait.ops.read import Read
from plait.recipe.parse import SourceRecipe
from plait.sources.base import Place, Source
from plait.sources.folders_opening import MediaFolder
from plait.sources.opening import list_files
from plait.sources.scanning import Listed
from plait.sources.shards import SamplePlace
from plait.sources.tokens_opening import list_tokens


class Fault(NamedTuple):
    source: str
    cause: str
    place: Place | None = None  # None where the cause names a whole file or op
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
    tolerated = "skipped" if asked is lenient else ""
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
        """`index()` and `cache()` ask for this before they write anything, even inside a user's op."""
        raise DataError(f"{self.source.name} has bad records, so nothing may be stored from it.")


def _unsound(node: SourceRecipe, source: Source) -> SourceRecipe:
    read: Op = _Unsound(source, 0, int(source.block_rows.sum()))
    return replace(node, opener=replace(node.opener, function=lambda **_: Dataset(read)))


def _bad_records(name: str, source: Source, tolerated: str) -> list[Fault]:
    return [Fault(name, bad.cause, bad.place, tolerated) for bad in source.bad_records()]


def _in_parts(node: SourceRecipe, tolerated: str) -> tuple[list[Fault], Source | None]:
    """One file that cannot be read must not hide the faults of the others. Gives no faults if no part is to blame."""
    opener = node.opener.built_in
    if opener not in ("read", "read_tokens"):
        return [], None
    arguments = {name: value for name, value in node.opener.arguments.items() if name != "catalog"}
    try:
        listed = list_files(**arguments) if opener == "read" else list_tokens(**arguments)
        if isinstance(listed, MediaFolder):
            return _in_folder(node.name, listed, tolerated)
    except DataError:
        return [], None
    return _file_by_file(node.name, listed, tolerated)


def _in_folder(name: str, listed: MediaFolder, tolerated: str) -> tuple[list[Fault], Source | None]:
    bad_paths: list[tuple[Place, str]] = []
    source = replace(listed, bad_paths=bad_paths).open()
    faults = [Fault(name, cause, place) for place, cause in bad_paths]
    return faults and _bad_records(name, source, tolerated) + faults, source


def _file_by_file(name: str, listed: Listed[Source], tolerated: str) -> tuple[list[Fault], Source | None]:
    faults, good = [], []
    for file in listed.files:
        try:
            with suppress(ConfigError):  # an argument, such as eos, may be meant for the other files
                alone = replace(listed, paths=[file.name], files=[file], columns=None).open()
                faults += _bad_records(name, alone, tolerated)
            good.append(file)
        except DataError as error:
            faults.append(Fault(name, str(error)))
    if len(good) == len(listed.files):
        return [], None
    try:
        return faults, replace(listed, paths=[file.name for file in good], files=good).open() if good else None
    except PlaitError:  # they may not fit together, or lack a column that only the others have
        return faults, None
