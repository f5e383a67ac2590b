"""Delta tables. deltalake reads the log, and plait reads the live Parquet files that it names."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec
import pyarrow as pa

from plait.errors import ConfigError, DataError, PlaitError, import_extra, whole_number
from plait.formats.options import option_hint
from plait.io.remote import is_url
from plait.io.store import Store
from plait.runtime.executor import parallel_map
from plait.sources.listing import DELTA_LOG, Listing, TableFile

# The reader features that concern the log alone, or that the table's schema covers.
_FOLLOWED = {"timestampNtz", "v2Checkpoint", "vacuumProtocolCheck", "typeWidening", "variantType"}
_AS_STORED = f"To read the files as they are, deleted rows too, as plait 0.2 did, pass {option_hint(table_log=False)}."


class _LastCheckpoint(msgspec.Struct):
    version: int


def live(listing: Listing, table: str, folders: Mapping[str, str], is_whole: bool, version: int | None) -> Listing:
    """Without the files in these folders that the table does not hold. Each comes with its path in the table.

    `is_whole` says that the listing stands for all of the table's files below its root, and not for a glob's choice.
    """
    called = f"The Delta table {table or listing.path}"
    version, schema, partitions = _snapshot(listing, table, called, version)
    listed = {
        f"{inner}/{name}".lstrip("/"): path
        for folder, inner in folders.items()
        for name, path in listing.folders[folder].items()
    }
    files = listing.without(set(listed.values())).files | {
        path: listing.files[path] for name, path in listed.items() if name in partitions
    }
    if is_whole:
        # The listing lacks folders whose names start with _, and what was committed since.
        for name in sorted(partitions.keys() - listed.keys()):
            below = os.path.relpath(os.path.join(table, name), listing.root or ".")
            if below.startswith(os.pardir + os.sep):  # another partition was asked for
                continue
            node = listing.store.stat(os.path.join(listing.root, below))
            if not (node and node.file):
                raise DataError(f"{called} has the file {name} at version {version}, but it is missing. Restore it.")
            listed[name], files[node.path] = node.path, node.file
    parts = {files[path].url: TableFile(schema, partitions[name]) for name, path in listed.items() if path in files}
    hint = (
        f"{called} is read at version {version}. To read another, pass it as in {option_hint(version=0)}. " + _AS_STORED
    )
    return replace(listing, files=files, table_files={**listing.table_files, **parts}, hint=hint)


def refuse_removed(table: str, listed: Mapping[str, Listing], version: int | None) -> None:
    """`listed` has the files that the user named, by their paths in the table."""
    called = f"The Delta table {table}".rstrip()
    try:
        version, _, held = _snapshot(next(iter(listed.values())), table, called, version)
    except PlaitError as error:
        raise type(error)(f"{error} {_AS_STORED}") from None
    if removed := listed.keys() - held.keys():
        raise ConfigError(
            f"{called} does not hold {listed[min(removed)].path} at version {version}, so its rows may be deleted "
            f"ones. Pass the table's folder, or the version of these files as in {option_hint(version=0)}. {_AS_STORED}"
        )


def _snapshot(
    listing: Listing, table: str, called: str, version: int | None
) -> tuple[int, bytes, dict[str, dict[str, Any]]]:
    """The version, its schema, and the partition values of each live file, by its path in the table."""
    try:
        import_extra("deltalake", "delta")
    except ConfigError as error:
        raise ConfigError(f"{listing.path} holds a Delta table. {error}") from None
    import deltalake
    from deltalake.exceptions import DeltaError

    version = None if version is None else whole_number('format_options["version"]', version, 0)
    with tempfile.TemporaryDirectory() as copy:
        _copy_log(listing.store, table, Path(copy), version)
        try:
            opened = deltalake.DeltaTable(copy, version=version)
            features = set(opened.protocol().reader_features or ()) - {"columnMapping"}
            if opened.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
                features.add("columnMapping")
            if unknown := sorted(features - _FOLLOWED):
                raise ConfigError(
                    f"{called} uses {' and '.join(unknown)}, which plait does not apply, so its files do not hold its "
                    "rows as they are. Export it to plain Parquet, with Spark or deltalake.QueryBuilder."
                )
            schema, added = pa.schema(opened.schema().to_arrow()), pa.table(opened.get_add_actions(flatten=False))
        except (DeltaError, OSError) as error:
            cause = str(error).strip().partition("\n")[0].replace(copy, table)
            raise DataError(f"{called} has a log that cannot be read: {cause}") from None
    paths = list(map(unquote, added["path"].to_pylist())) if len(added) else []
    if outside := [path for path in paths if is_url(path) or re.search(r"^/|^file:|(^|/)\.\./", path)]:
        raise ConfigError(f"{called} has files in another folder, such as {outside[0]}. Make a deep clone of it.")
    values = added["partition"].to_pylist() if "partition" in added.schema.names else [{}] * len(paths)
    plain = pa.schema((field.name, field.type) for field in schema)
    return opened.version(), plain.serialize().to_pybytes(), dict(zip(paths, values, strict=True))


def _copy_log(store: Store, table: str, target: Path, version: int | None) -> None:
    """deltalake gets a copy from the last checkpoint on. So it needs no credentials, and any filesystem will do."""
    log, first = os.path.join(table, DELTA_LOG), 0
    names = list(store.list(log))
    if "_last_checkpoint" in names:
        with suppress(msgspec.DecodeError, OSError):  # it only saves time
            last = msgspec.json.decode(store.read(f"{log}/_last_checkpoint"), type=_LastCheckpoint).version
            first = last if version is None or last <= version else 0
    wanted = [name for name in names if re.fullmatch(r"\d{20}\..*(json|parquet)", name) and int(name[:20]) >= first]
    wanted += [f"_sidecars/{name}" for name in store.list(f"{log}/_sidecars")] if "_sidecars" in names else []

    def fetch(name: str) -> None:
        try:
            data = store.read(f"{log}/{name}")
        except OSError as error:
            raise DataError(f"{log}/{name} cannot be read: {error.strerror or 'it is gone'}.") from error
        (target / DELTA_LOG / name).write_bytes(data)

    (target / DELTA_LOG / "_sidecars").mkdir(parents=True)
    list(parallel_map(fetch, wanted, store.threads))
