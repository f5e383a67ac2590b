"""In a media folder, files with a picture's or a recording's stem are its fields, as members are in a tar shard.

A glob or a list has only the fields that it names. Where most stems have two pictures, the option `fields` is needed.
"""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from plait.errors import ConfigError, DataError, suggest
from plait.formats import tar
from plait.formats.options import option_hint
from plait.formats.ranges import read_each
from plait.io.file import File
from plait.io.store import base_name
from plait.order.hashing import Ints
from plait.rows import Column, ObjectColumn, column_of
from plait.sources.folders import FolderSource
from plait.sources.kinds import Kind

_MOST_FIELDS = 1000
_CHOOSE = f"Rename those files, or name the fields to read, as in {option_hint(fields=['txt'])}."

Fields = Mapping[str, Mapping[int, File]]  # by the field's name, and then by row


class Samples(NamedTuple):
    media: list[File]  # one for each row
    fields: Fields
    strays: list[File]  # the other files


def samples_of(files: Sequence[File], kind: Kind, wanted: Collection[str] | None) -> Samples:
    """Sorts files into rows and their fields. `wanted` names the fields, if the user did."""
    own = [kind.has(file.url) for file in files]
    media = [file for file, is_own in zip(files, own, strict=True) if is_own]
    others = [file for file, is_own in zip(files, own, strict=True) if not is_own]
    keys = list(map(_key, media))
    if masks := _media_fields(media, keys, wanted):
        others += [media[index] for index in sorted(masks)]
        media = [file for index, file in enumerate(media) if index not in masks]
        keys = list(map(_key, media))
    rows: dict[str, list[int]] = defaultdict(list)
    for row, key in enumerate(keys) if others else ():
        rows[key].append(row)
    fields: dict[str, dict[int, File]] = defaultdict(dict)
    strays = []
    for file in others:
        key, name = next(((key, name) for key, name in _readings(file) if key in rows), ("", ""))
        if not name:
            strays.append(file)
        for row in rows[key] if name and (wanted is None or name in wanted) else ():
            if (first := fields[name].setdefault(row, file)).url != file.url:
                raise DataError(f"{first.name} and {file.name} are both the field {name!r}. Remove one.")
    for name in wanted or ():
        if name not in fields:
            found = sorted({name for file in others for key, name in _readings(file) if key in rows})
            raise ConfigError(
                f'format_options["fields"]: no {kind.column} has a field {name!r}. {suggest(name, found)}'
            )
    if taken := fields.keys() & {kind.column, "label"}:
        raise DataError(f"The field {min(taken)!r} has the name of a column of media folders. {_CHOOSE}")
    if len(fields) > _MOST_FIELDS:
        raise DataError(
            f"The {kind.column} files have over {_MOST_FIELDS:,} fields, such as {max(fields)!r}. {_CHOOSE}"
        )
    return Samples(media, dict(sorted(fields.items())), strays)


def _key(file: File) -> str:
    return next(_readings(file))[0]


def _readings(file: File) -> Iterator[tuple[str, str]]:
    """Each way to take a file's name for a stem and a field, the longest stem first. A stem comes with its folder."""
    name = base_name(file.url)
    stem = file.url[: file.url.rfind(name)] + name
    start, end = len(stem) - len(name), len(stem)
    while (end := stem.rfind(".", start, end)) >= 0:
        yield stem[:end], stem[end + 1 :].lower()


def _media_fields(media: Sequence[File], keys: Sequence[str], wanted: Collection[str] | None) -> set[int]:
    """The indexes of those of these files that are fields of others, as 1.mask.png is of 1.jpg."""
    counts, found = Counter(keys), defaultdict[str, list[int]](list)
    for index, (file, key) in enumerate(zip(media, keys, strict=True)):
        if counts[key] > 1 or "." in os.path.basename(key):
            readings = (name for stem, name in _readings(file) if counts[stem] > (stem == key))
            if name := next(readings, None):
                found[name].append(index)
    if wanted is not None:
        return {index for name in wanted for index in found.get(name, ())}
    shared = [key for key, count in counts.items() if count > 1]
    if 2 * len(shared) > len(counts) and len(pair := {each.name for each in media if _key(each) == shared[0]}) > 1:
        first, *_, last = sorted(pair)
        raise ConfigError(
            f"{first} and {last} have one stem, as most of these files do. If they are one sample, name those that are "
            f"its fields, as in {option_hint(fields=[last.rpartition('.')[2].lower()])}. If each is a row, pass "
            f"{option_hint(fields=[])}."
        )
    # Neither a number, as in cat.2.jpg, nor a word that comes once, as in cat.old.jpg, makes a column.
    named = (indexes for name, indexes in found.items() if re.match(r"[^\W\d].*\.", name))
    return {index for indexes in named if len(indexes) >= min(2, len(media) - len(found)) for index in indexes}


class FolderWithFields(FolderSource):
    """Fields are no part of the fingerprint, since they change neither which rows there are nor their order."""

    def __init__(self, fields: Fields, *arguments: Any) -> None:
        super().__init__(*arguments)
        files = [file for by_row in fields.values() for file in by_row.values()]
        self._fields, self._files = fields, [*self._files, *files]
        self.schema = pa.schema([*self.schema, *((name, tar.type_of(name)) for name in fields)])
        self.column_digests = {
            name: self._digest("".join(f"{row} {file.size};" for row, file in by_row.items()), list(by_row.values()))
            for name, by_row in fields.items()
        }

    def _columns(self, rows: Ints, schema: pa.Schema, threads: int) -> list[Column]:
        own = iter(super()._columns(rows, pa.schema(each for each in schema if each.name not in self._fields), threads))
        return [self._field(each, rows, threads) if each.name in self._fields else next(own) for each in schema]

    def _field(self, field: pa.Field, rows: Ints, threads: int) -> Column:
        """Each file is read as a shard of one member."""
        files, paths = self._fields[field.name], self._contents.paths
        held = [files[row] for row in rows.tolist() if row in files]
        shards = iter(range(len(held)))
        samples = [
            (next(shards), tar.Sample(paths[row], {field.name: (0, files[row].size)}))
            if row in files
            else (0, tar.Sample(paths[row], {}))
            for row in rows.tolist()
        ]
        read = partial(
            read_each, lambda each: tar.read_range(held[each.shard], each), remote=self.remote, cores=threads
        )
        (values,) = tar.values_of(samples, pa.schema([field]), read, held, self._catalog.options.max_line_bytes)
        if field.type == pa.binary():
            return ObjectColumn.of(values, field.type)
        return column_of(tar.array_of(values, field.type))
