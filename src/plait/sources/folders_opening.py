"""From listed files to a folder of pictures or recordings, by the rules of Hugging Face datasets.

Of pictures and recordings, only names that start with `__` or `.` are left out. In a metadata file, backslashes count
as slashes and an empty path gives None. `trace` and `exclude` name that file's rows.
"""

from __future__ import annotations

import fnmatch
import os
import posixpath
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import pyarrow as pa

from plait.errors import ConfigError, DataError, column_names, wrong
from plait.formats.detection import refuse_lfs_pointer
from plait.formats.options import option_hint
from plait.formats.registry import REGISTERED, format_for
from plait.io.file import KIB, File
from plait.io.remote import is_url, sibling
from plait.io.store import base_name, open_store
from plait.rows.buffers import is_list
from plait.rows.prefixes import common_prefix_length
from plait.sources import hive, listing, manifests, splits
from plait.sources.base import Place, Source
from plait.sources.catalog import Catalog
from plait.sources.files import FileSource
from plait.sources.folders import Contents, FolderSource
from plait.sources.folders_classes import other_classes
from plait.sources.folders_fields import Fields, FolderWithFields, samples_of
from plait.sources.kinds import KINDS, VIDEOS, Kind
from plait.sources.listing import Listing
from plait.sources.scanning import Listed

_METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_NAMES_FILES = re.compile(r"(?:(.+)_)?file_name(s?)")
_OUTSIDE = re.compile(r"/|[A-Za-z]:/|\.\.(/|\Z)")


@dataclass(frozen=True, kw_only=True)
class MediaFolder(Listed[FolderSource]):
    """Only its metadata files are scanned, so those are its `files`."""

    kind: Kind
    media: Sequence[File]  # the rows, if there is no metadata; and else the files that it is likely to name
    fields: Fields | None = None  # of those rows
    classes: Collection[str] = ()  # those that only other splits have
    # If there is this list, metadata may name files that cannot be had. Each is noted here, and gives None.
    bad_paths: list[tuple[Place, str]] | None = None

    def source(self, catalog: Catalog) -> FolderSource:
        if self.files:
            needed = _needed(catalog, self.columns)
            contents = _from_metadata(self, FileSource(self.name, self.files, catalog, needed, self.storage_options))
        else:
            contents = _from_names(self.kind, self.paths, self.media, self.classes)
        table, digests = hive.with_columns(contents.table, self.paths, contents.rows_by_file(), self.fields or ())
        contents = replace(contents, table=table)
        catalog = replace(catalog, options=msgspec.structs.replace(self.options, format=self.kind.format))
        arguments = self.name, contents, catalog, self.storage_options
        source = FolderWithFields(self.fields, *arguments) if self.fields else FolderSource(*arguments)
        source.folder_columns = digests
        if not self.files and "label" in table.schema.names and "label" not in digests:
            source.column_digests = {**source.column_digests, **hive.digests({"label": table["label"].unique()})}
        return source if self.columns is None else source.select(self.columns)


def kind_of(files: Sequence[File], format: str | None) -> Kind | None:
    """None unless `format`, or else the suffix of one of the files, is that of pictures or recordings."""
    if format is not None:
        return None if format in REGISTERED else KINDS.get(format)
    others = [file for file in files if file.size and format_for(base_name(file.url), None) is None]
    picture, recording = (_example(kind, others) for kind in KINDS.values())
    if picture and recording:
        raise ConfigError(
            f'{picture} is a picture, and {recording} a recording. Pass format="images" or format="audio".'
        )
    if picture or recording:
        return KINDS["images" if picture else "audio"]
    if video := _example(VIDEOS, others):
        raise DataError(
            f"{video} is a video, and a folder can hold only pictures or recordings. To get the bytes of videos, put "
            "them in tar shards. To read other files here, choose them with a glob."
        )
    return None


def _example(kind: Kind, files: Sequence[File]) -> str | None:
    """The name of the first file of this kind. One that has a registered format's signature does not count."""
    for file in files:
        if kind.has(file.url):
            refuse_lfs_pointer(file, head := file.read(0, KIB))
            if not any(format.has_signature(head) for format in REGISTERED.values()):
                return file.name
    return None


def _is_metadata(path: str) -> bool:
    return base_name(path).lower() in _METADATA


def media_folder(
    listed: Listed[Source],
    kind: Kind,
    listings: Sequence[Listing],
    narrow: Callable[[Listing], Listing],
    split: str | None,
) -> MediaFolder:
    """The same source as a folder of this kind. Its files were chosen from `listings`, by `narrow` and the split."""
    tables = [file for file in listed.files if _is_metadata(file.url)]
    # The column file_name leaves no doubt which line is the header, so a CSV file is taken as it stands.
    is_csv = all(base_name(file.url).lower().endswith(".csv") for file in tables)
    options = msgspec.structs.replace(listed.options, format="csv" if is_csv else None)
    shared = {name: getattr(listed, name) for name in Listed.__dataclass_fields__}
    folder = replace(MediaFolder(**shared, kind=kind, media=listed.files), files=tables, options=options)
    if tables:
        return folder
    wanted, skipped = _media_options(listed.name, options.format_options)
    wholes = [narrow(_with_underscored(found, kind, skipped)) for found in listings]
    parts = [_choose(whole, split, kind) for whole in wholes]
    media, fields, strays = samples_of(listing.files_in(parts), kind, wanted)
    if not media:
        raise ConfigError(f"{listed.name} has no {kind.column} files. They are known by their suffixes.")
    if listed.options.format is None:
        # A picture with a table's name may be its plot, and not its owner.
        doubtful = [name for name in fields if wanted is None and name.rpartition(".")[2] not in ("txt", "json")]
        _refuse_other_data(kind, media, strays + [file for name in doubtful for file in fields[name].values()])
    hints = [listed.hint]
    if any("/_" in file.url for file in media):
        hints.append(
            f"To leave out folders whose names start with _, as plait 0.2 did, pass {option_hint(skip_folders='_*')}. "
            "A glob left out such files too, so list the others by name."
        )
    if any(kind.has(f"a.{name}") for name in fields):
        hints.append(f"To make each {kind.column} file a row, as plait 0.2 did, pass {option_hint(fields=[])}.")
    classes = {name for name in other_classes(wholes, parts, kind) if not (skipped and fnmatch.fnmatch(name, skipped))}
    return replace(folder, media=media, fields=fields, classes=classes, hint=" ".join(filter(None, hints)))


def _media_options(name: str, options: Mapping[str, Any]) -> tuple[Sequence[str] | None, str]:
    """The options `fields` and `skip_folders`."""
    if other := min(options.keys() - {"fields", "skip_folders"}, default=None):
        raise ConfigError(f"{name} has no metadata file, so the option {other!r} has nothing to apply to.")
    fields, skipped = options.get("fields"), options.get("skip_folders", "")
    if not isinstance(skipped, str):
        raise ConfigError(f'format_options["skip_folders"] must be a pattern such as "_*", not {skipped!r}.')
    return fields if fields in (None, []) else column_names('format_options["fields"]', fields), skipped


def _with_underscored(found: Listing, kind: Kind, skipped: str) -> Listing:
    """Names that start with one _ count here: cameras write _DSC0001.JPG, and _background_ is a usual class."""
    more = found.underscored_files()
    folders = {os.path.dirname(path) for path in more if kind.has(path)}
    found = found.having(found.files | {path: file for path, file in more.items() if os.path.dirname(path) in folders})
    left_out = (
        named
        for folder, named in (found.folders if skipped else {}).items()
        if fnmatch.filter(manifests.folders_below_root(found, folder), skipped)
    )
    return found.without({path for named in left_out for path in named.values()})


def _choose(found: Listing, split: str | None, kind: Kind) -> Listing:
    chosen = splits.chosen(found, split, kind.format)
    for table in sorted(filter(_is_metadata, found.files.keys() - chosen.files.keys())):
        if any(path.startswith(_folder(table)) for path in chosen.files):
            raise wrong(
                "split",
                f"{found.files[table].name} lies above the splits, and split= cannot choose among its rows. Give each "
                'split a folder with its own metadata file, or pass split="all" and filter the rows.',
            )
    return chosen


def _refuse_other_data(kind: Kind, media: Sequence[File], strays: Sequence[File]) -> None:
    """These may be the pictures' annotations, which would be lost, or the data, with the pictures as strays."""
    videos = [file for file in strays if VIDEOS.has(file.url)]
    data = [file for file in strays if file.size and format_for(base_name(file.url), None)]
    if data := data or (videos if len(videos) > len(media) else []):
        raise DataError(
            f'{media[0].name} cannot be read together with {data[0].name}. Pass format="{kind.format}" for the '
            f"{kind.column} files alone, or choose the others with a glob."
        )


def _parts(name: str) -> list[str]:
    return name.replace(os.sep, "/").split("/")


def _folder(name: str) -> str:
    """With its slash, if the name has a folder."""
    return name[: -len(_parts(name)[-1])]


def _needed(catalog: Catalog, columns: Sequence[str] | None) -> list[str] | None:
    """The metadata's columns that were asked for, and those that name files. None stands for all."""
    names = (name for each in catalog.types if each.has_rows for name in each.column_names())
    needed = [name for name in dict.fromkeys(names) if columns and (name in columns or _NAMES_FILES.fullmatch(name))]
    return needed or None


def _from_names(kind: Kind, names: Sequence[str], files: Sequence[File], others: Collection[str]) -> Contents:
    folders = {folder: _parts(folder)[:-1] for folder in {_folder(file.url) for file in files}}
    shared = common_prefix_length(min(folders.values()), max(folders.values()))  # the others lie between these
    if len(names) == 1 and files[0].name.startswith(root := names[0].rstrip("/") + "/"):  # one folder was given
        shared = len(_parts(files[0].url)) - len(_parts(files[0].name.removeprefix(root)))
    # A name that is not UTF-8 cannot be stored as text. The path only labels the bytes, so it is escaped.
    paths = [os.fsencode("/".join(_parts(file.url)[shared:])).decode(errors="backslashreplace") for file in files]
    columns = {kind.column: pa.array(range(len(files)), pa.int64())}
    classes = {parts[-1] for parts in folders.values()}.union(others)
    if len(classes) > 1 and len(set(map(len, folders.values()))) == 1:
        labels = {name: label for label, name in enumerate(sorted(classes))}
        columns["label"] = pa.array([labels[folders[_folder(file.url)][-1]] for file in files], pa.int64())
    return Contents(files, paths, pa.record_batch(columns), [kind.column])


class _Finder:
    """Numbers the files that metadata names."""

    def __init__(self, folder: MediaFolder) -> None:
        self._folder, self._listed = folder, {file.name: file for file in folder.media}
        self._numbers: dict[str, int] = {}
        self.files: list[File] = []
        self.paths: list[str] = []

    def number(self, folder: str, given: Any) -> Any:
        """For a path, None or a list of them. Raises LookupError with the cause."""
        if given is None or isinstance(given, list):
            return given and [self.number(folder, each) for each in given]
        if not isinstance(given, str) or "\0" in given:
            raise LookupError(f"{given!r:.80} is not a path")
        path = posixpath.normpath(given.replace("\\", "/"))
        if _OUTSIDE.match(path) or is_url(given) or "::" in given:
            raise LookupError(f"{given!r} leads out of the folder. Give a path from the metadata file's folder")
        if (name := folder + path) not in self._numbers:
            if not (file := self._listed.get(name) or self._unlisted(name)):
                raise LookupError(f"the file {name} is missing. Restore it, or remove the row")
            self._numbers[name] = len(self.files)
            self.files.append(file)
            self.paths.append(path)
        return self._numbers[name]

    def _unlisted(self, name: str) -> File | None:
        """It is looked for with the storage options of the nearest path that the user gave."""
        nearest = max(self._folder.paths, key=lambda path: common_prefix_length(path, name))
        store = open_store(sibling(nearest, name), self._folder.storage_options)
        return node.file if (node := store.stat(store.root)) else None


def _from_metadata(listed: MediaFolder, metadata: FileSource) -> Contents:
    schema, infos, finder, bad_paths = metadata.schema, metadata.files(), _Finder(listed), listed.bad_paths
    batches = [metadata.decode(block) for block in range(len(metadata.block_rows))]
    table = pa.concat_batches(batches) if batches else pa.RecordBatch.from_pylist([], schema)
    folders = [_folder(info.path) for info in infos for _ in range(info.rows)]
    columns, media, causes = {}, [], dict[int, str]()
    for given, array in zip(table.schema.names, table.columns, strict=True):
        name = given
        if match := _NAMES_FILES.fullmatch(given):
            name, numbers = match[1] or listed.kind.column + match[2], []
            if name in schema.names or name in media:
                raise DataError(f"{infos[0].path}: {given!r} would become {name!r}, which is taken. Rename one.")
            for row, (folder, paths) in enumerate(zip(folders, array.to_pylist(), strict=True)):
                try:
                    if paths not in (None, "") and isinstance(paths, list) != is_list(array.type):
                        raise LookupError(f"{given!r} must hold paths in every row, or lists in every row")
                    numbers.append(finder.number(folder, None if paths == "" else paths))  # a table's empty cell
                except LookupError as error:
                    if bad_paths is None:
                        raise DataError(f"{metadata.places([row])[0]}: {error}.") from None
                    causes.setdefault(row, f"{error}.")
                    numbers.append(None)
            array = pa.array(numbers, pa.list_(pa.int64()) if is_list(array.type) else pa.int64())
            media.append(name)
        columns[name] = array
    if not media:
        raise DataError(
            f"{infos[0].path} has no column file_name, *_file_name or file_names, only {schema.names}. "
            "Add it, or rename the file."
        )
    if bad_paths is not None:
        bad_paths += zip(metadata.places(list(causes)), causes.values(), strict=True)
    return Contents(finder.files, finder.paths, pa.record_batch(columns), media, metadata)
