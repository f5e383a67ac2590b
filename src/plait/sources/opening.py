"""From the arguments of `read` to a source: checking them, listing the files, and getting their catalog."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import compress
from typing import Any

import msgspec
import numpy as np

from plait.errors import ConfigError, DataError, column_names, one_of, suggest, whole_number, wrong
from plait.formats import unpack
from plait.formats.base import ScanOptions
from plait.formats.options import json_columns, types_option
from plait.formats.registry import BUILT_IN, REGISTERED, format_for
from plait.formats.tokens.headers import SUFFIXES as TOKEN_SUFFIXES
from plait.io.file import MIB, File
from plait.io.store import base_name, open_store
from plait.sources import catalog_file, listing, scanning
from plait.sources.catalog import Catalog
from plait.sources.files import FileSource
from plait.sources.folders import FolderSource
from plait.sources.folders_opening import KINDS, BadPaths, kind_of, open_folder
from plait.sources.shards import source_class


def open_files(
    paths: Any,
    *,
    columns: Any = None,
    split: str | None = None,
    format: str | None = None,
    format_options: Mapping[str, Any] | None = None,
    on_error: str = "raise",
    storage_options: Mapping[str, Any] | None = None,
    catalog: Any = None,
    max_line_bytes: int | None = None,
    max_depth: int | None = None,
    runner: scanning.Runner | None = None,
    bad_paths: BadPaths | None = None,
) -> FileSource | FolderSource:
    """Lists and scans. `runner` works like `map`, and may run the scans anywhere.

    Given `bad_paths`, a folder's metadata may name files that cannot be had. Each is noted there, and gives None.
    """
    names = listing.path_list("paths", paths)
    columns = None if columns is None else column_names("columns", columns)
    storage_options = listing.checked_options(storage_options)
    if split is not None and not (isinstance(split, str) and split):
        raise wrong("split", f'split must be a name such as "train", not {split!r}.')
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
    if catalog is None:
        files = listing.list_files(names, storage_options, options.format, split)
        if kind := kind_of(files, options.format):
            return open_folder(kind, names, files, options, columns, storage_options, split, bad_paths=bad_paths)
        with _suggesting_tokens(files, options):
            key = [listing.absolute(name) for name in names], split
            known = Catalog.of(options, scanning.build(files, key, options, REGISTERED, runner))
    else:
        saved, known = _saved_catalog(listing.one_path("catalog", catalog), options, storage_options)
        options = known.options
        listed = listing.list_files(names, storage_options, options.format, split)
        files = [file for file in listed if file.url != saved.url]  # the catalog may lie among the data
        if options.format and (kind := kind_of(files, options.format)):
            return open_folder(kind, names, files, options, columns, storage_options, split, (saved.name, known))
        known.check_files(saved.name, files)
    if options.format_options:
        _check_named_columns(known)
    if len(files) > len(names):
        _refuse_stray_text(files, known)
        _refuse_stray_json(files, known)
    with _suggesting_tokens(files, options):
        source = source_class(known)(listing.title(names), files, known, columns, storage_options)
    is_garbled = (known.bad_counts > 0) | known.mask(lambda each: unpack.converts_text(each.transforms))
    for file in map(files.__getitem__, np.flatnonzero(is_garbled).tolist()):
        if may_hold_tokens(file, options.format):
            warnings.warn(f"{file.name} is read as text. If it holds token ids, use plait.read_tokens.", stacklevel=3)
            break
    return source


def _saved_catalog(path: str, options: ScanOptions, storage_options: Mapping[str, Any]) -> tuple[File, Catalog]:
    """Its file and its content, if it agrees with the options that were given. It supplies those that were not."""
    store = open_store(path, storage_options)
    node = store.stat(store.root)
    if not (node and (file := node.file)):
        raise ConfigError(f"There is no catalog file at {path}. Make one with Dataset.save_catalog().")
    saved = catalog_file.load(file, listing.absolute(path), storage_options)
    for name in "format", "max_line_bytes", "max_depth", "format_options":
        then, now = getattr(saved.options, name), getattr(options, name)
        if now not in (then, getattr(ScanOptions(), name)):
            raise ConfigError(f"The catalog {file.name} was made with {name}={then!r}, not {now!r}.")
    _check_formats(file.name, saved, options.format)
    return file, replace(saved, options=msgspec.structs.replace(saved.options, skip=options.skip))


def _check_formats(name: str, saved: Catalog, given_format: str | None) -> None:
    """Raises unless each file would be read now by the format that scanned it, and in the same way."""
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
        if saved.options.format and not format.is_text and unpack.converts_text(file_type.transforms):
            file = next(compress(saved.names, saved.type_numbers == number))
            raise DataError(f"The catalog {name} has {file} converted as text, despite format=. Save it again.")


def may_hold_tokens(file: File, format: str | None) -> bool:
    """Whether it is named like a token file, and no format claims it."""
    name = base_name(file.url)
    return name.endswith((*TOKEN_SUFFIXES, ".idx")) and format_for(name, format) is None


@contextmanager
def _suggesting_tokens(files: Sequence[File], options: ScanOptions) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        if suspect := next((file for file in files if may_hold_tokens(file, options.format)), None):
            raise DataError(f"{error} If {suspect.name} is a token file, use plait.read_tokens.") from error
        raise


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
