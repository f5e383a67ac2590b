"""From listed files to a folder of pictures or recordings, by the rules of Hugging Face datasets."""

from __future__ import annotations

import os
import posixpath
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from plait.errors import ConfigError, DataError
from plait.formats.base import ScanOptions
from plait.formats.detection import detect, refuse_lfs_pointer
from plait.formats.registry import BUILT_IN, REGISTERED, format_for
from plait.io.file import KIB, File
from plait.io.remote import is_url, sibling
from plait.io.store import Store, base_name, open_store
from plait.rows.buffers import is_list
from plait.rows.prefixes import common_prefix_length
from plait.sources import listing, scanning
from plait.sources.base import Place
from plait.sources.catalog import Catalog
from plait.sources.files import FileSource
from plait.sources.folders import Contents, FolderSource
from plait.sources.splits import METADATA

BadPaths = list[tuple[Place, str]]  # rows of a metadata file, each with what is wrong with its path


class Kind(NamedTuple):
    format: str
    column: str
    suffixes: str  # a regular expression

    def has(self, file: File) -> bool:
        return bool(re.fullmatch(self.suffixes, os.path.splitext(base_name(file.url))[1][1:].lower()))


KINDS = {
    "images": Kind("images", "image", "jpe?g|jpe|jfif|a?png|webp|gif|bmp|tiff?|avif|hei[cf]|jxl|jp2|j2k|p[bgpn]m|tga"),
    "audio": Kind("audio", "audio", "wav|flac|mp3|ogg|oga|opus|aiff?|au|caf|w64|rf64|sph|nist|m4a|aac|wma"),
}
_NAMES_FILES = re.compile(r"(?:(.+)_)?file_name(s?)")
_OUTSIDE = re.compile(r"/|[A-Za-z]:/|\.\.(/|\Z)")


def kind_of(files: Sequence[File], format: str | None) -> Kind | None:
    """None for files that the formats can read, whatever their names say."""
    if format is not None:
        return None if format in REGISTERED else KINDS.get(format)
    others = [file for file in files if format_for(base_name(file.url), None) is None]
    examples = {kind: next((f for f in others if kind.has(f) and _is_foreign(f)), None) for kind in KINDS.values()}
    found = [(kind, file.name) for kind, file in examples.items() if file]
    if not found:
        return None
    (kind, example), *rivals = found
    for _, rival in rivals:
        raise ConfigError(f'{example} is a picture, and {rival} a recording. Pass format="images" or format="audio".')
    if not any(base_name(file.url).lower() in METADATA for file in files):
        _refuse_other_data(kind, example, files)
    return kind


def _is_foreign(file: File) -> bool:
    refuse_lfs_pointer(file, file.read(0, KIB))
    try:
        detect(file.for_scan(), None, ScanOptions(), REGISTERED)
    except DataError:
        return True
    return False


def _refuse_other_data(kind: Kind, example: str, files: Sequence[File]) -> None:
    """Captions and annotations often lie among pictures. Beside a table, it may be the pictures that are strays."""
    data = {file.name: format for file in files if (format := format_for(base_name(file.url), None))}
    choice = f'Pass format="{kind.format}" for the {kind.column} files, or choose the others with a glob.'
    for name, format in data.items():
        if format not in (BUILT_IN["text"], BUILT_IN["json"]):
            raise DataError(f"{example} cannot be read together with {name}. {choice}")
    if data:
        warnings.warn(f"Left out beside {example}: {listing.title(list(data))}. {choice}", stacklevel=5)


def open_folder(
    kind: Kind,
    names: Sequence[str],
    files: Sequence[File],
    options: ScanOptions,
    columns: Sequence[str] | None,
    storage_options: Mapping[str, Any],
    split: str | None,
    saved: tuple[str, Catalog] | None = None,
    bad_paths: BadPaths | None = None,
) -> FolderSource:
    """`saved` is a saved catalog, after its name."""
    title, tables = listing.title(names), [file for file in files if base_name(file.url).lower() in METADATA]
    if saved:
        saved[1].check_files(saved[0], tables)
    if tables:
        # The column file_name leaves no doubt which line is the header, so a CSV file is taken as it stands.
        is_csv = all(base_name(file.url).lower().endswith(".csv") for file in tables)
        plain = msgspec.structs.replace(options, format="csv" if is_csv else None)
        if saved:
            catalog = replace(saved[1], options=plain)
        else:
            catalog = Catalog.of(plain, scanning.build(tables, [file.url for file in tables], plain, REGISTERED))
        metadata = FileSource(title, tables, catalog, _needed(catalog, columns), storage_options)
        contents = _from_metadata(kind, metadata, _Finder(names, files, storage_options), bad_paths)
    else:
        for option in options.format_options:
            raise ConfigError(f"{title} has no metadata file, so the option {option!r} has nothing to apply to.")
        media = list(filter(kind.has, listing.list_files(names, storage_options, None, split, kind.has)))
        if not media:
            raise ConfigError(f"{title} has no {kind.column} files. They are known by their suffixes.")
        contents = _from_names(kind, names, media)
    source = FolderSource(title, contents, msgspec.structs.replace(options, format=kind.format), storage_options)
    return source if columns is None else source.select(columns)


def _parts(name: str) -> list[str]:
    return name.replace(os.sep, "/").split("/")


def _folder(name: str) -> str:
    """With its slash, if the name has a folder."""
    return name[: -len(_parts(name)[-1])]


def _store_at(path: str, names: Sequence[str], options: Mapping[str, Any]) -> Store:
    """With the storage options of the nearest path that the user gave."""
    nearest = max(names, key=lambda name: common_prefix_length(name, path))
    return open_store(sibling(nearest, path), options)


def _needed(catalog: Catalog, columns: Sequence[str] | None) -> list[str] | None:
    """The metadata's columns that were asked for, and those that name files. None stands for all."""
    names = (name for each in catalog.types if each.has_rows for name in each.column_names())
    needed = [name for name in dict.fromkeys(names) if columns and (name in columns or _NAMES_FILES.fullmatch(name))]
    return needed or None


def _from_names(kind: Kind, names: Sequence[str], files: Sequence[File]) -> Contents:
    folders = {folder: _parts(folder)[:-1] for folder in {_folder(file.url) for file in files}}
    shared = common_prefix_length(min(folders.values()), max(folders.values()))  # the others lie between these
    if len(names) == 1 and files[0].name.startswith(root := names[0].rstrip("/") + "/"):  # one folder was given
        shared = len(_parts(files[0].url)) - len(_parts(files[0].name.removeprefix(root)))
    # A name that is not UTF-8 cannot be stored as text. The path only labels the bytes, so it is escaped.
    paths = [os.fsencode("/".join(_parts(file.url)[shared:])).decode(errors="backslashreplace") for file in files]
    columns = {kind.column: pa.array(range(len(files)), pa.int64())}
    classes = {parts[-1] for parts in folders.values()}
    if len(classes) > 1 and len(set(map(len, folders.values()))) == 1:
        labels = {name: label for label, name in enumerate(sorted(classes))}
        columns["label"] = pa.array([labels[folders[_folder(file.url)][-1]] for file in files], pa.int64())
    return Contents(files, paths, pa.record_batch(columns), [kind.column])


class _Finder:
    """Numbers the files that metadata names."""

    def __init__(self, names: Sequence[str], listed: Sequence[File], storage_options: Mapping[str, Any]) -> None:
        self._names, self._storage_options = names, storage_options
        self._listed = {file.name: file for file in listed}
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
        store = _store_at(name, self._names, self._storage_options)
        return node.file if (node := store.stat(store.root)) else None


def _from_metadata(kind: Kind, metadata: FileSource, finder: _Finder, bad_paths: BadPaths | None) -> Contents:
    schema, infos = metadata.schema, metadata.files()
    batches = [metadata.decode(block) for block in range(len(metadata.block_rows))]
    table = pa.concat_batches(batches) if batches else pa.RecordBatch.from_pylist([], schema)
    folders = [_folder(info.path) for info in infos for _ in range(info.rows)]
    columns, media, causes = {}, [], dict[int, str]()
    for given, array in zip(table.schema.names, table.columns, strict=True):
        name = given
        if given in schema.names and (match := _NAMES_FILES.fullmatch(given)):
            name, numbers = match[1] or kind.column + match[2], []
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
