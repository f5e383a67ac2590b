"""From what the user names (files, folders, globs, URLs) to data files in a fixed order."""

from __future__ import annotations

import fnmatch
import io
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from plait.errors import ConfigError, DataError, suggest, wrong
from plait.formats.base import FileFormat, Sidecar
from plait.formats.registry import BUILT_IN, REGISTERED, format_for
from plait.io import remote
from plait.io.file import File
from plait.io.remote import REQUESTS
from plait.io.store import Node, Store, base_name, by_folder, is_hidden, last_part, open_store
from plait.runtime.executor import parallel_map
from plait.sources import manifests, splits
from plait.sources.manifests import Listing
from plait.sources.shard_names import beside_shards, expanded

T = TypeVar("T")

CACHE_SHARD = re.compile(r"\d{5,}-\d+\.(arrow|written)")
_DIGITS, _DIGITS_AS_ZEROS = re.compile("([0-9]+)"), str.maketrans("123456789", "0" * 9)
_WILDCARD = re.compile(r"[*?[]")
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e)(\.(md|txt|rst))?"
    r"|.*\.(crc|complete|lock|md5|sha256)|.*_\$folder\$|thumbs\.db|desktop\.ini|(state|dataset_infos?)\.json"
    r"|\d{5,}-\d+\.written",
    re.IGNORECASE,
)
# Hugging Face's `map` leaves its results beside the data, in a folder that has one of these files.
_MAPPED, _HUGGING_FACE = re.compile(r"cache-.*\.arrow"), ("state.json", "dataset_info.json")


def one_path(name: str, value: Any) -> str:
    is_upath = hasattr(value, "storage_options") and not isinstance(value, str)
    path = str(value) if is_upath else value
    path = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(path, str) or not path or "\0" in path:
        raise ConfigError(f"{name} must be a path or a URL, not {value!r}.")
    if not remote.is_url(path.removeprefix("file://")):
        return os.path.expanduser(path.removeprefix("file://"))
    return remote.Url(path).having(storage_options=dict(value.storage_options)) if is_upath else path


def path_list(name: str, value: Any) -> list[str]:
    if isinstance(value, str | bytes | os.PathLike | Mapping | io.IOBase) or not isinstance(value, Iterable):
        return [one_path(name, value)]
    paths = [one_path(name, each) for each in value]
    if not paths:
        raise ConfigError(f"{name} is empty. Give at least one file, folder, glob or URL.")
    # A set, or the generator that Path.glob gives, has another order on another rank.
    return paths if isinstance(value, Sequence) else sorted(paths, key=natural)


def checked_options(options: Any) -> dict[str, Any]:
    if options is not None and not (isinstance(options, Mapping) and all(isinstance(key, str) for key in options)):
        raise ConfigError(f"storage_options must be a dict of fsspec's options, not a {type(options).__name__}.")
    return dict(options or {})


def title(paths: Sequence[str]) -> str:
    return str(paths[0]) if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1:,} more"


def absolute(path: str) -> str:
    return path if remote.is_url(path) else os.path.abspath(path)


def natural(path: str) -> list[Any]:
    """A sort key: folder by folder, with digits as numbers."""
    keys = []
    for part in path.replace(os.sep, "/").split("/"):
        pieces: list[Any] = _DIGITS.split(part)
        pieces[1::2] = map(int, pieces[1::2])
        keys.append((pieces, part))
    return keys


def in_natural_order(paths: Collection[str]) -> list[str]:
    # Paths that differ only in numbers of one width, as those of shards mostly do, are in that order as plain text.
    shapes = set("\0".join(paths).translate(_DIGITS_AS_ZEROS).split("\0"))
    return sorted(paths) if len(shapes) == 1 else sorted(paths, key=natural)


def list_files(
    paths: Sequence[str],
    options: remote.StorageOptions,
    format: str | None = None,
    split: str | None = None,
    media: Callable[[File], bool] | None = None,
) -> list[File]:
    """Each path's data files in natural order, with the sidecars that `format`, or else their suffix, asks for.

    Files for which `media` holds are listed even if they start with _, since cameras write names like _DSC0001.JPG.
    """
    files = each_path(remote.pinned(paths, options), lambda path: _list(path, options, format, split, media))
    if not files:
        raise wrong("split", f"No file of {title(paths)} is in the split {split!r}. Name other files, or leave it out.")
    sidecars = {sidecar.url for file in files for sidecar in file.sidecars.values()}  # a shell's * names them too
    sidecars |= beside_shards(files, format)
    return [file for file in files if file.url not in sidecars]


def each_path(paths: Sequence[str], listed: Callable[[str], list[T]]) -> list[T]:
    """What `listed` gives for each path, end to end. Remote paths are listed side by side."""
    threads = REQUESTS if any(map(remote.is_url, paths)) else 1
    return [each for some in parallel_map(listed, paths, threads) for each in some]


def children(store: Store, folder: str, pattern: str = "*") -> list[Node]:
    """What a folder holds under names that match. Hidden names match only a pattern that is hidden too."""
    return [node for name in _matching(store.list(folder), pattern) if (node := store.child(folder, name))]


def matches(store: Store) -> list[Node]:
    """The file or folder that a store was opened for, or else all that its path matches as a glob."""
    if literal := None if "*" in store.root else store.stat(store.root):
        return [literal]
    return _glob(store, store.root) if _WILDCARD.search(store.root) else []


def _list(
    path: str,
    options: remote.StorageOptions,
    format: str | None,
    split: str | None,
    media: Callable[[File], bool] | None,
) -> list[File]:
    def sidecars(name: str) -> Mapping[str, Sidecar]:
        named = format_for(name, format)
        return named.sidecars(name) if named else {}

    store = open_store(path, options)
    if not (found := matches(store)) and (paths := expanded(path)) != [path]:
        return each_path(paths, lambda each: _list(remote.sibling(path, each), options, format, split, media))
    if media:
        folders = [node for node in found if not node.file]
        below = (node for each in folders + _below(store, folders, False) for node in children(store, each.path, "_*"))
        found = found + [node for node in below if node.file and media(node.file)]
    files = data_files(store, path, found)
    if any(type(each).sidecars is not FileFormat.sidecars for each in (*BUILT_IN.values(), *REGISTERED.values())):
        for sidecar in attach_sidecars(store, files, sidecars):
            files.pop(sidecar, None)
    chosen = splits.chosen(manifests.applied(Listing.of(store, path, found, files)), split)
    if media:
        splits.check_metadata(files, chosen)
    return [chosen[name] for name in in_natural_order(chosen)]


def data_files(store: Store, path: str, found: list[Node]) -> dict[str, File]:
    """The files among and below what `path` matched, by their paths in the store. Raises if there are none."""
    nodes = found + _below(store, [node for node in found if not node.file], files=True)
    files = {node.path: node.file for node in nodes if node.file}
    if files:
        if any(not node.file for node in found):
            _check_caches(store, path, files)
        return files
    if found:
        raise ConfigError(
            f"{path} has no data files. Names that start with _ or . are left out, unless a glob such as _* names them."
        )
    folder, name = os.path.split(store.root.rstrip("/"))
    beside = [] if remote.is_url(path) else sorted(store.list(folder))
    raise ConfigError(f"Nothing matches {path}. {suggest(name, beside) if beside else 'Check the path.'}")


def attach_sidecars(
    store: Store, files: Mapping[str, File], sidecars: Callable[[str], Mapping[str, Sidecar]]
) -> list[str]:
    """Gives each file those of its sidecars that exist, and returns their paths. The scan reports missing ones."""
    paths = []
    for path, file in files.items():
        name = base_name(file.url)
        for key, sidecar in sorted(sidecars(name).items()):
            node = store.child(os.path.dirname(path), sidecar.name) if sidecar.name != name else None
            if node and node.file:
                file.sidecars = {**file.sidecars, key: node.file}
                file.stamp += f" {key} {node.file.stamp}"
                paths.append(node.path)
    return paths


def _check_caches(store: Store, path: str, files: Iterable[str]) -> None:
    """Folders of `Dataset.cache` among the data would repeat its rows, and unfinished ones would lack some."""
    if not any(name.endswith((".arrow", ".written")) for name in files):
        return
    folders = by_folder(files)
    parents = [folder for folder, names in folders.items() if any(map(CACHE_SHARD.fullmatch, names))]
    caches = {folder for folder in parents if store.stat(os.path.join(folder, "_cache.json"))}
    if caches and len(caches) < len(folders):
        raise ConfigError(
            f"{path} holds the cache {min(caches)} beside other data. Move the cache, start its name with _, "
            "or choose the data files with a glob."
        )
    for folder in sorted(caches):
        if store.stat(os.path.join(folder, "_work")):
            raise DataError(
                f"The cache {folder} is unfinished. Run the cache() or `plait prepare` that began it. "
                "If that ends well but may not delete _work, delete it yourself."
            )


def _glob(store: Store, pattern: str) -> list[Node]:
    parts = pattern.rstrip("/").split("/")
    first = next(index for index, part in enumerate(parts) if _WILDCARD.search(part))
    nodes = [Node("/".join(parts[:first]) or "/" * first)]
    for part in parts[first:]:
        folders = [node for node in nodes if not node.file]
        if part == "**":
            nodes = folders + _below(store, folders, files=False)
        else:
            found = parallel_map(lambda node, part=part: children(store, node.path, part), folders, store.threads)  # type: ignore[misc]
            nodes = [node for listed in found for node in listed]
    if not parts[-1].startswith("cache-"):
        parents = {os.path.dirname(node.path) for node in nodes if _MAPPED.fullmatch(node.base)}
        saved = {folder for folder in parents if any(store.stat(os.path.join(folder, name)) for name in _HUGGING_FACE)}
        nodes = [node for node in nodes if not (_MAPPED.fullmatch(node.base) and os.path.dirname(node.path) in saved)]
    return [node for node in nodes if node.base == parts[-1] or is_data(node)]


def _below(store: Store, folders: list[Node], files: bool) -> list[Node]:
    """The data files, or the folders, at any depth."""
    found = []
    while folders:
        levels = list(parallel_map(lambda node: children(store, node.path), folders, store.threads))
        folders = [node for listed in levels for node in listed if not node.file]
        found += [node for listed in levels for node in _data_files(listed)] if files else folders
    return found


def _data_files(nodes: list[Node]) -> list[Node]:
    names = [last_part(node.path) for node in nodes]
    if "dataset_dict.json" in names:
        return []
    left_out = set(filter(_NOT_DATA.fullmatch, names))
    if any(name in names for name in _HUGGING_FACE):
        left_out.update(filter(_MAPPED.fullmatch, names))
    return [node for node, name in zip(nodes, names, strict=True) if node.file and name not in left_out]


def is_data(node: Node) -> bool:
    """False for a README, a checksum, a marker and the like."""
    return not (node.file and _NOT_DATA.fullmatch(node.base))


def _matching(names: Sequence[str], pattern: str) -> list[str]:
    """A name that is the pattern itself wins, so `[` can be part of one."""
    if pattern in (".", "..") or (pattern in names and "*" not in pattern):
        return [pattern]
    if not is_hidden(pattern):
        names = [name for name in names if not is_hidden(name)]
    if pattern == "*":
        return list(names)
    for each in pattern, pattern.replace("[", "[[]"):
        if found := list(filter(re.compile(fnmatch.translate(each)).match, names)):
            return found
    return []
