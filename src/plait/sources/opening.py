"""From the arguments of `read` to a source: checking them, choosing the files, and refusing strays among them."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import Any

import msgspec

from plait.errors import ConfigError, DataError, column_names, one_of, suggest, whole_number, wrong
from plait.formats.base import FileFormat, ScanOptions, Sidecar
from plait.formats.options import flag_option, json_columns, types_option
from plait.formats.registry import BUILT_IN, REGISTERED, format_for
from plait.io.file import MIB, File
from plait.io.store import open_store
from plait.runtime.executor import parallel_map
from plait.sources import cards, catalog_file, listing, manifests, mds_index, splits
from plait.sources.catalog import Catalog
from plait.sources.files import FileSource
from plait.sources.folders import FolderSource
from plait.sources.folders_opening import MediaFolder, kind_of, media_folder
from plait.sources.hive import Texts, folder_texts
from plait.sources.kinds import KINDS
from plait.sources.listing import Listing, TableFile
from plait.sources.scanning import Listed, Runner, may_hold_tokens
from plait.sources.shards import ShardSource
from plait.sources.single_objects import refuse_doubtful_objects

_TAR = re.compile(r"(.*)\.(tar(\.\w+)?|tgz)", re.IGNORECASE)


@dataclass(frozen=True)
class DataFiles(Listed[FileSource]):
    """Files that hold rows, each in one of the formats."""

    table_files: Mapping[str, TableFile] = field(default_factory=dict)  # by URL
    folders: Mapping[str, Texts] = field(default_factory=dict)  # by URL

    def open(self, runner: Runner | None = None) -> FileSource:
        try:
            return super().open(runner)
        except DataError as error:
            if suspect := next((file for file in self.files if may_hold_tokens(file, self.options.format)), None):
                raise DataError(f"{error} If {suspect.name} is a token file, use plait.read_tokens.") from error
            raise

    def source(self, catalog: Catalog) -> FileSource:
        mds_index.check_rows(self.files, catalog)
        if self.options.format_options:
            _check_named_columns(catalog)
        if len(self.files) > len(self.paths):
            _refuse_stray_text(self.files, catalog)
            _refuse_stray_json(self.files, catalog)
        refuse_doubtful_objects(self.files, catalog, is_listed=len(self.files) <= len(self.paths))
        # Tars among files of other formats are read a block at a time, like those.
        only_tars = {each.file_format() for each in catalog.types if each.has_rows} == {BUILT_IN["tar"]}
        source_class = ShardSource if only_tars else FileSource
        said = self.table_files, self.folders
        return source_class(self.name, self.files, catalog, self.columns, self.storage_options, *said)


def open_files(paths: Any, **arguments: Any) -> FileSource | FolderSource:
    return list_files(paths, **arguments).open()


def list_files(
    paths: Any,
    *,
    columns: Any = None,
    config: str | None = None,
    split: str | None = None,
    format: str | None = None,
    format_options: Mapping[str, Any] | None = None,
    on_error: str = "raise",
    storage_options: Mapping[str, Any] | None = None,
    catalog: Any = None,
    max_line_bytes: int | None = None,
    max_depth: int | None = None,
) -> DataFiles | MediaFolder:
    """It takes the arguments of `read`."""
    names = listing.path_list("paths", paths)
    columns = None if columns is None else column_names("columns", columns)
    storage_options = listing.checked_options(storage_options)
    for name, said, example in ("config", config, "en"), ("split", split, "train"):
        if said is not None and not (isinstance(said, str) and said):
            raise wrong(name, f'{name} must be a name such as "{example}", not {said!r}.')
    limits = {"max_line_bytes": (max_line_bytes, 2**31 - 8 * MIB), "max_depth": (max_depth, 256)}
    for name, (value, most) in limits.items():
        if value is not None and whole_number(name, value) > most:
            raise ConfigError(f"{name} can be {most:,} at most, not {value:,}.")
    options = ScanOptions(
        format=None if format is None else one_of("format", format, list({**BUILT_IN, **KINDS, **REGISTERED})),
        skip=one_of("on_error", on_error, ["raise", "skip"]) == "skip",
        format_options=_plain_options(format_options),
        **{name: int(value) for name, (value, _) in limits.items() if value is not None},
    )
    listings = listing.list_paths(names, storage_options)
    given = dict(options.format_options)
    version, follows_log = given.get("version"), flag_option(given, "table_log") is not False
    given.pop("table_log", None)
    if follows_log and manifests.check_listed(listings, version):
        given.pop("version", None)
    options = msgspec.structs.replace(options, format_options=given)
    narrow = partial(_narrowed, config=config, version=version, follows_log=follows_log)
    threads = max(each.store.threads for each in listings)
    narrowed = list(parallel_map(narrow, listings, threads))
    options = _with_stated_options(options, narrowed)
    saved_file, saved = None, None
    if catalog is not None:
        saved_file, saved = _saved_catalog(
            listing.one_path("catalog", catalog), options, storage_options, _hint(narrowed)
        )
        options = msgspec.structs.replace(saved.options, skip=options.skip)

    parts = list(parallel_map(partial(_of_split, format=options.format, split=split), narrowed, threads))
    files = listing.files_in(parts)
    if not files and split in (None, splits.ALL):
        raise ConfigError(f"{listing.title(names)} has no files that its table or its last save still holds.")
    if not files:
        cause = f"No file of {listing.title(names)} is in the split {split!r}."
        raise wrong("split", f"{cause} Name other files, or leave it out.")
    if not (options.format or options.format_options):
        mds_index.refuse_indexes(files)
    not_data = _beside_tars(files, options.format) | ({saved_file.url} if saved_file else set())
    files = [file for file in files if file.url not in not_data]
    choice = split if config is None else (config, split)
    tables = {url: said for each in narrowed for url, said in each.table_files.items()}
    listed: DataFiles | MediaFolder
    listed = DataFiles(names, files, storage_options, options, choice, columns, saved, _hint(parts), tables)
    listed = replace(listed, folders=folder_texts(names, files))
    # The catalog of a media folder has its kind as the format.
    if (options.format or not saved) and (kind := kind_of(files, options.format)):
        listed = media_folder(listed, kind, listings, narrow, split)
    if saved and saved_file:
        saved.check_files(saved_file.name, listed.files, listed.hint)
    return listed


def _hint(listings: Sequence[Listing]) -> str:
    return next((each.hint for each in listings if each.hint), "")


def _narrowed(found: Listing, config: str | None, version: Any, follows_log: bool) -> Listing:
    """The files that the cards and manifests among them call data."""
    return manifests.applied(cards.applied(manifests.live_files(found, version) if follows_log else found, config))


def _with_stated_options(options: ScanOptions, listings: Sequence[Listing]) -> ScanOptions:
    """With the options of a card, unless the user gave others. A table's version has done its work by now."""
    stated = listings[0].format_options
    if other := next((each for each in listings if each.format_options != stated), None):
        raise ConfigError(f"A card gives {listings[0].path} and {other.path} different options. Read them apart.")
    merged = {**stated, **options.format_options}
    if any(each.table_files for each in listings):
        merged.pop("version", None)
    return msgspec.structs.replace(options, format_options=_plain_options(merged))


def _of_split(found: Listing, format: str | None, split: str | None) -> Listing:
    """The files of the split, with the sidecars that `format`, or else their suffix, asks for."""

    def sidecars(name: str) -> Mapping[str, Sidecar]:
        named = format_for(name, format)
        return named.sidecars(name) if named else {}

    formats = (*BUILT_IN.values(), *REGISTERED.values())
    any_has_sidecars = any(type(each).sidecars is not FileFormat.sidecars for each in formats)
    part = splits.chosen(found.with_sidecars(sidecars) if any_has_sidecars else found, split, format)
    mds_index.refuse_faults(part)
    manifests.refuse_parts(part)
    return part


def _beside_tars(files: Sequence[File], format: str | None) -> set[str]:
    """Where Energon, DALI and img2dataset would keep their notes on the tars among these files.

    They are not `Sidecar`s, since they are never read, and have no part in the fingerprint.
    """
    tars = (_TAR.fullmatch(file.url) for file in files if file.size and ".t" in file.url.lower())
    return {
        url
        for tar in tars
        if tar and tar[2].lower() != "tar.idx" and format_for(tar[0], format) is BUILT_IN["tar"]
        for url in (f"{tar[0]}.idx", f"{tar[1]}.idx", f"{tar[1]}.parquet", f"{tar[1]}_stats.json")
    }


def _saved_catalog(
    path: str, options: ScanOptions, storage_options: Mapping[str, Any], hint: str
) -> tuple[File, Catalog]:
    """Its file and its content, if it agrees with the options that were given."""
    store = open_store(path, storage_options)
    node = store.stat(store.root)
    if not (node and (file := node.file)):
        raise ConfigError(f"There is no catalog file at {path}. Make one with Dataset.save_catalog().")
    saved = catalog_file.load(file, listing.absolute(path), storage_options)
    if not saved.names and options.format_options:  # a media folder without metadata, of which nothing is scanned
        saved = replace(saved, options=msgspec.structs.replace(saved.options, format_options=options.format_options))
    if options.format == "jsonl" and all(each.format == "jsonl" for each in saved.types):  # as the scans found
        saved = replace(saved, options=msgspec.structs.replace(saved.options, format="jsonl"))
    for name in "format", "max_line_bytes", "max_depth", "format_options":
        then, now = getattr(saved.options, name), getattr(options, name)
        if now in (then, getattr(ScanOptions(), name)):
            continue
        if not saved.is_outdated:
            raise ConfigError(f"The catalog {file.name} was made with {name}={then!r}, not {now!r}. {hint}".rstrip())
        # The files are scanned again, and may need an argument that they did not need then.
        now = dict(sorted((then | now).items())) if name == "format_options" else now
        saved = replace(saved, options=msgspec.structs.replace(saved.options, **{name: now}))
    _check_formats(file.name, saved, options.format)
    return file, saved


def _check_formats(name: str, saved: Catalog, given_format: str | None) -> None:
    """Raises unless each file would be read now by the format that scanned it."""
    for number, file_type in enumerate(saved.types):
        format = file_type.file_format()
        if format is None:
            raise ConfigError(f"The catalog {name} needs the format {file_type.format!r}. Register it first.")
        rival = REGISTERED.get(format.name, format)
        if rival is not format and file_type.has_rows:
            for file in compress(saved.names, saved.type_numbers == number):
                if rival is format_for(file, given_format):
                    raise ConfigError(
                        f"The catalog {name} was made with the built-in format {format.name!r}, but {file} now "
                        "belongs to a registered format of that name. Save the catalog again."
                    )


def _plain_options(value: Any) -> dict[str, Any]:
    """The options as a catalog gives them back, and in one order, since they are hashed."""
    with suppress(TypeError, ValueError):
        if value is None or isinstance(value, Mapping):
            return dict(json.loads(json.dumps(dict(value or {}), sort_keys=True)))
    raise ConfigError(f"format_options must be a dict of plain JSON values, not {value!r:.80}.")


def _check_named_columns(catalog: Catalog) -> None:
    options, types = catalog.options, [each for each in catalog.types if each.file_format() in BUILT_IN.values()]
    known = dict.fromkeys(name for each in types if each.inferred for name in each.inferred.children)
    for option, columns in ("json", json_columns), ("types", types_option):
        for name in columns(options.format_options) if known else ():
            if name not in known:
                raise ConfigError(f'format_options["{option}"]: there is no column {name!r}. {suggest(name, known)}')


def _refuse_stray_text(files: Sequence[File], catalog: Catalog) -> None:
    """Any script or note reads as plain text, and would add its lines to the data."""
    texts = catalog.where(lambda each: each.has_rows and each.file_format() is BUILT_IN["text"])
    others = catalog.where(lambda each: each.has_rows and each.file_format() is not BUILT_IN["text"])
    if texts and others:
        text, other = files[texts[-1]].name, files[others[-1]].name
        raise ConfigError(
            f"{text} is plain text, unlike {other}. Choose the data files with a glob, "
            "or list the files one by one to read both kinds."
        )


def _refuse_stray_json(files: Sequence[File], catalog: Catalog) -> None:
    """A manifest.json beside the shards would add rows in which all of their columns are null."""
    inferred = catalog.where(lambda each: each.has_rows and each.inferred)
    notes = [index for index in inferred if files[index].name.lower().endswith(".json")]
    others = catalog.mask(lambda each: each.has_rows)
    others[notes] = False
    if not (notes and others.any()):
        return
    types = map(catalog.types.__getitem__, set(catalog.type_numbers[others].tolist()))
    columns = {name for each in types for name in each.column_names()}
    for index in notes:
        if columns.isdisjoint(catalog.type_of(index).column_names()):
            raise ConfigError(
                f"{files[index].name} shares no column with the other kinds of file. Choose the data files with a "
                "glob, or list the files one by one to read it too."
            )
