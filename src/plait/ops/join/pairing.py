"""Whether two sources' rows pair up one by one, as far as that can be told without reading them."""

from __future__ import annotations

import posixpath
import re
from itertools import zip_longest

from plait.core import Op
from plait.errors import ConfigError, DataError, counted
from plait.ops.filter import Filter
from plait.ops.index import Index
from plait.ops.pack import Pack
from plait.ops.read import Read
from plait.rows.prefixes import common_prefix_length
from plait.sources.base import Source
from plait.sources.parts import PartIndex

_BY_KEY = "look the rows up by a key, with on=."


def offset_between(op: Op, side: Op) -> int:
    """What to add to a row's number in its source, to get that of its partner."""
    _refuse_other_ops(op, side)
    ours, theirs = _stored(op), _stored(side)
    totals = [int(read.source.block_rows.sum()) for read in (ours, theirs)]
    counts = [read.stop - read.start for read in (ours, theirs)]
    if totals[0] == totals[1] == counts[1] or (totals[0] == totals[1] and _range_of(ours) == _range_of(theirs)):
        _check_skipped(ours.source, theirs.source, is_whole=True)
        if _have_same_files(ours.source, theirs.source) and (difference := _first_unlike(ours.source, theirs.source)):
            raise DataError(f"{difference}, so their rows cannot be joined one by one. Fix the files, or {_BY_KEY}")
        return 0
    _check_skipped(ours.source, theirs.source, is_whole=False)
    if counts[0] == counts[1]:
        return theirs.start - ours.start
    is_whole = counts == totals and ours.source.file_count > 1 and theirs.source.file_count > 1
    parts = (
        f"{ours.source.name} has {counted(counts[0], 'row')}, but {theirs.source.name} has {counts[1]:,}, so they "
        "cannot be joined one by one.",
        f"{_first_unlike(ours.source, theirs.source)}." if is_whole else "",
        "Rows pair up as they are stored, before any filter." if _drops_rows(op) else "",
        f"Fix the files, or {_BY_KEY}",
    )
    raise DataError(" ".join(filter(None, parts)))


def _refuse_other_ops(op: Op, side: Op) -> None:
    first = op.chain()[0]
    if culprit := next((each for each in op.chain() if isinstance(each, Pack)), None):
        raise ConfigError(f"A join by row cannot come after {culprit.explain()}. Put it before that operation.")
    if not isinstance(first, Read):
        advice = "Join each source and then mix" if first.branches() else "cache() an iterable"
        raise ConfigError(f"A join by row cannot come after {first.explain()}. {advice}, or {_BY_KEY}")
    if side.traits.shuffled:
        raise ConfigError(
            "A join by row pairs rows as they are stored, so the other dataset cannot be shuffled. Shuffle the result."
        )
    if _drops_rows(side):
        raise ConfigError(
            f"A join by row needs every row of the other dataset. Filter or split after the join, or {_BY_KEY}"
        )


def _drops_rows(op: Op) -> bool:
    read = op.chain()[0]
    assert isinstance(read, Read)
    return any(isinstance(each, Filter) for each in op.chain()) or len(_range_of(read)) < len(_range_of(_stored(op)))


def _stored(op: Op) -> Read:
    """Its source as it was before any index, since a range then counts the rows that the index kept."""
    read, *rest = op.chain()
    assert isinstance(read, Read)
    before = next((each.made_from for each in rest if isinstance(each, Index)), None)
    if isinstance(read.index, PartIndex) and not before:  # a part is made from its own rows alone
        return Read(read.source, read.index.whole.extent.start, read.index.whole.extent.stop)
    return _stored(before) if before else read


def _range_of(read: Read) -> range:
    return range(read.start, read.stop)


def _check_skipped(ours: Source, theirs: Source, is_whole: bool) -> None:
    """A record that only one side skips would put all later rows beside the wrong ones.

    Two sides that are whole and equally long are safe if just one skips any, as when one was computed from the other.
    """
    if not (ours.skipped and theirs.skipped) and (is_whole or not (ours.skipped or theirs.skipped)):
        return
    skips = []
    for source in ours, theirs:
        firsts, count = {}, 0
        for file in source.files():
            firsts[file.path], count = count, count + file.rows
        skips.append([(firsts.get(bad.place.file, 0) + bad.place.row, bad) for bad in source.bad_records()])
    for one, other in zip_longest(*skips, fillvalue=(2**63, None)):
        if one[0] != other[0]:
            bad, beside = (one[1], theirs) if one[0] < other[0] else (other[1], ours)
            assert bad is not None
            raise DataError(
                f"{bad.place} is skipped as a bad record, but its partner in {beside.name} is not, so the later rows "
                f"would be joined to the wrong ones. Fix the record, or {_BY_KEY}"
            )


def _stem(path: str) -> str:
    return re.sub(r"(\.[A-Za-z]\w*)+$", "", posixpath.basename(path))


def _places(source: Source) -> dict[tuple[str, str], int]:
    """Each file's number, by its folder below those that all share, and its stem."""
    paths = [file.path for file in source.files()]
    first, last = min(paths, default=""), max(paths, default="")
    shared = first.rfind("/", 0, common_prefix_length(first, last)) + 1
    return {(posixpath.dirname(path[shared:]), _stem(path)): at for at, path in enumerate(paths)}


def _have_same_files(ours: Source, theirs: Source) -> bool:
    """By their names. Files that are named otherwise may also be cut otherwise."""
    if ours.file_count != theirs.file_count:
        return False
    return sorted(_stem(file.path) for file in ours.files()) == sorted(_stem(file.path) for file in theirs.files())


def _first_unlike(ours: Source, theirs: Source) -> str:
    """Says which files are the first that do not pair up, if any."""
    names = [{_stem(file.path) for file in source.files()} for source in (ours, theirs)]
    places, their_places = _places(ours), _places(theirs)
    moved = {min(at, their_places[name]) for name, at in places.items() if their_places.get(name, at) != at}
    for at, (one, other) in enumerate(zip_longest(ours.files(), theirs.files())):
        if one is None or other is None:
            return f"{(one or other).path} has no partner"
        if at in moved or (names[0] & names[1] and _stem(one.path) != _stem(other.path)):
            return f"{one.path} comes in the place of {other.path}"
        if one.rows != other.rows:
            return f"{one.path} has {counted(one.rows, 'row')}, but {other.path} has {other.rows:,}"
    return ""
