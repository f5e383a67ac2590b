"""From the arguments of `read` to a source: checking them, listing the files, and getting their catalog."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from plait.errors import ConfigError, DataError, column_names, one_of, suggest, whole_number, wrong
from plait.formats import options as given
from plait.formats import unpack
from plait.formats.base import ScanOptions
from plait.formats.registry import BUILT_IN, REGISTERED, format_for
from plait.formats.schema import read_schema
from plait.formats.tokens.headers import SUFFIXES as TOKEN_SUFFIXES
from plait.io.file import MIB, File
from plait.io.store import base_name, open_store
from plait.sources import catalog as catalogs
from plait.sources import listing
from plait.sources.catalog import Runner, Scan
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
    runner: Runner | None = None,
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
            scans = catalogs.build(
                files, ([listing.absolute(name) for name in names], split), options, REGISTERED, runner
            )
    else:
        store = open_store(listing.one_path("catalog", catalog), storage_options)
        node = store.stat(store.root)
        if not (node and node.file):
            raise ConfigError(f"There is no catalog file at {catalog}. Make one with Dataset.save_catalog().")
        saved = catalogs.load(node.file, options)
        options, scans = saved.options, saved.scans
        listed = listing.list_files(names, storage_options, options.format, split)
        files = [file for file in listed if file.url != node.file.url]  # the catalog may lie among the data
        if options.format and (kind := kind_of(files, options.format)):
            return open_folder(kind, names, files, options, columns, storage_options, split, (node.file.name, scans))
        catalogs.check_files(node.file.name, scans, files)
    if options.format_options:
        _check_named_columns(options, scans)
    if len(files) > len(names):
        _refuse_stray_text(files, scans)
        _refuse_stray_json(files, scans)
    with _suggesting_tokens(files, options):
        source = source_class(scans)(listing.title(names), files, scans, options, columns, storage_options)
    for file, scan in zip(files, scans, strict=True):
        is_garbled = scan.layout.bad_records or unpack.converts_text(scan.transforms)
        if is_garbled and may_hold_tokens(file, options.format):
            warnings.warn(f"{file.name} is read as text. If it holds token ids, use plait.read_tokens.", stacklevel=3)
            break
    return source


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


def _check_named_columns(options: ScanOptions, scans: Sequence[Scan]) -> None:
    layouts = [scan.layout for scan in scans if scan.file_format() in BUILT_IN.values()]
    known = dict.fromkeys(name for layout in layouts if layout.inferred for name in layout.inferred.children)
    for option, columns in ("json", given.json_columns), ("types", given.types):
        for name in columns(options.format_options) if known else ():
            if name not in known:
                raise ConfigError(f'format_options["{option}"]: there is no column {name!r}. {suggest(name, known)}')


def _refuse_stray_text(files: Sequence[File], scans: Sequence[Scan]) -> None:
    """Any script or note reads as plain text, and would add its lines to the data."""
    filled = ((file, scan) for file, scan in zip(files, scans, strict=True) if scan.layout.units)
    examples = {scan.file_format() is BUILT_IN["text"]: file.name for file, scan in filled}
    if len(examples) > 1:
        raise ConfigError(
            f"{examples[True]} is plain text, unlike {examples[False]}. Choose the data files with a glob, "
            "or list the files one by one to read both kinds."
        )


def _refuse_stray_json(files: Sequence[File], scans: Sequence[Scan]) -> None:
    """A manifest.json beside the shards would add rows in which all of their columns are null."""
    filled = [(file.name, scan.layout) for file, scan in zip(files, scans, strict=True) if scan.layout.units]
    notes = {name: layout.inferred for name, layout in filled if name.lower().endswith(".json") and layout.inferred}
    if not 0 < len(notes) < len(filled):
        return
    columns: set[str] = set()
    for name, layout in filled:
        if name not in notes:
            columns.update(layout.inferred.children if layout.inferred else read_schema(layout.schema).names)
    for name, inferred in notes.items():
        if columns.isdisjoint(inferred.children):
            raise ConfigError(
                f"{name} shares no column with the other kinds of file. Choose the data files with a glob, "
                "or list the files one by one to read it too."
            )
