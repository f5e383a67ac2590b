"""From what the user names (files, folders, globs, braces, URLs) to files in a fixed order. It opens none of them.

A name that exists as written is taken so, `[` and all, and braces are plain characters if anything matches them so.
Otherwise every path that braces give must exist. A set or a generator of paths is sorted first.
"""

from __future__ import annotations

import fnmatch
import io
import itertools
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

from plait.errors import ConfigError, suggest
from plait.formats.base import Sidecar
from plait.io import remote
from plait.io.file import File
from plait.io.remote import REQUESTS
from plait.io.store import LocalStore, Node, Store, base_name, by_folder, is_hidden, last_part, open_store
from plait.runtime.executor import parallel_map

DELTA_LOG = "_delta_log"
CACHE_SHARD = re.compile(r"\d{5,}-\d+\.(arrow|written)")
_DIGITS, _DIGITS_AS_ZEROS = re.compile("([0-9]+)"), str.maketrans("123456789", "0" * 9)
WILDCARD = re.compile(r"[*?[]")
_BRACES = re.compile(r"\{([0-9]{1,18}\.\.[0-9]{1,18}|[^{},]*,[^{}]*)\}")
_MOST_PATHS = 10**6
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
    return remote.named(path, value.storage_options if is_upath else None)


def path_list(name: str, value: Any) -> list[str]:
    if isinstance(value, str | bytes | os.PathLike | Mapping | io.IOBase) or not isinstance(value, Iterable):
        return [one_path(name, value)]
    paths = [one_path(name, each) for each in value]
    if not paths:
        raise ConfigError(f"{name} is empty. Give at least one file, folder, glob or URL.")
    # A set, or the generator that Path.glob gives, has another order on another rank.
    return paths if isinstance(value, Sequence) else sorted(paths, key=lambda path: natural(remote.address_of(path)))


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


class PassedOver(NamedTuple):
    """A name that was left out only because it starts with _."""

    folder: str
    name: str
    pattern: Sequence[str]  # the part of a glob that matched it, and those that are still to match below it

    @property
    def is_log_of_whole_table(self) -> bool:
        return self.name == DELTA_LOG and list(self.pattern) == ["*"]


class TableFile(NamedTuple):
    """What a table's log says of one of its files."""

    schema: bytes  # the table's, serialized
    partition: Mapping[str, Any]  # the values of the columns that the file does not store


@dataclass
class Listing:
    """The files that one path stands for. Manifests and splits then narrow it, without listing anything again."""

    store: Store
    path: str  # as the user wrote it
    kind: Literal["file", "folder", "glob"]
    root: str  # the folder; for a file or a glob, the last folder that is named in full
    files: dict[str, File]  # by their paths in the store
    has_whole_folders: bool  # the path is a folder, or a glob that matches one
    underscored: Sequence[PassedOver]
    cards: Mapping[str, File]  # the README.md of each of those folders that has one
    # What cards and logs say of the files:
    splits: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by path
    format_options: Mapping[str, Any] = field(default_factory=dict)
    table_files: Mapping[str, TableFile] = field(default_factory=dict)  # by URL
    hint: str = ""  # see `Source.hint`

    @cached_property
    def folders(self) -> dict[str, dict[str, str]]:
        return by_folder(self.files)

    def absolute(self, folder: str) -> str:
        """A path in the store from which the folders above it can be found."""
        return os.path.abspath(folder) if isinstance(self.store, LocalStore) else folder.rstrip("/")

    def having(self, files: dict[str, File]) -> Listing:
        return replace(self, files=files)

    def without(self, paths: Collection[str]) -> Listing:
        return self.having({path: file for path, file in self.files.items() if path not in paths}) if paths else self

    def underscored_files(self) -> dict[str, File]:
        """The files that were left out since a name in their paths starts with one _."""
        files, waiting = dict[str, File](), list(self.underscored)
        while waiting:
            folder, name, pattern = waiting.pop()
            if not name.startswith("__") and (node := self.store.child(folder, name)):
                found = _descend(self.store, [node], pattern[1:], waiting)
                files |= _files_below(self.store, list(filter(is_data, found)), waiting, {})
        return files

    def with_sidecars(self, sidecars: Callable[[str], Mapping[str, Sidecar]]) -> Listing:
        """Gives each file those of its sidecars that exist, which are then no data. The scan reports missing ones."""
        attached = set()
        for path, file in self.files.items():
            name = base_name(file.url)
            for key, sidecar in sorted(sidecars(name).items()):
                node = self.store.child(os.path.dirname(path), sidecar.name) if sidecar.name != name else None
                if node and node.file:
                    file.sidecars = {**file.sidecars, key: node.file}
                    file.stamp += f" {key} {node.file.stamp}"
                    attached.add(node.path)
        return self.without(attached)


def matches(store: Store, underscored: list[PassedOver] | None = None) -> list[Node]:
    """The file or folder that the store was opened for, or else all that its root matches as a glob."""
    if literal := None if "*" in store.root else store.stat(store.root):
        return [literal]
    return _glob(store, store.root, [] if underscored is None else underscored) if WILDCARD.search(store.root) else []


def list_paths(
    paths: Sequence[str], options: remote.StorageOptions, find: Callable[[Store, str], list[Node]] | None = None
) -> list[Listing]:
    """A listing for each path, and for each of those that braces stand for. Remote paths are listed side by side."""

    def listings(path: str) -> list[Listing]:
        store, underscored = open_store(path, options), list[PassedOver]()
        if found := find(store, path) if find else matches(store, underscored):
            return [_listing(store, path, found, underscored)]
        if (expanded := _expanded(path)) != [path]:
            return list_paths([remote.sibling(path, each) for each in expanded], options, find)
        folder, name = os.path.split(store.root.rstrip("/"))
        beside = [] if remote.is_url(path) else sorted(store.list(folder))
        raise ConfigError(f"Nothing matches {path}. {suggest(name, beside) if beside else 'Check the path.'}")

    threads = REQUESTS if any(map(remote.is_url, paths)) else 1
    return [each for some in parallel_map(listings, remote.pinned(paths, options), threads) for each in some]


def files_in(listings: Sequence[Listing], choose: Callable[[Listing], Listing] | None = None) -> list[File]:
    """The files that `choose` leaves of each listing, in natural order, end to end."""
    chosen = parallel_map(choose, listings, max(each.store.threads for each in listings)) if choose else listings
    files = [each.files[path] for each in chosen for path in in_natural_order(each.files)]
    sidecars = {sidecar.url for file in files for sidecar in file.sidecars.values()}  # a shell's * names them too
    return [file for file in files if file.url not in sidecars]


def children(store: Store, folder: str) -> list[Node]:
    """What a folder holds, but for hidden names."""
    return _entries(store, folder, ["*"], [])


def _listing(store: Store, path: str, found: list[Node], underscored: list[PassedOver]) -> Listing:
    has_folders, cards = not all(node.file for node in found), dict[str, File]()
    files = _files_below(store, found, underscored, cards)
    if not (files or any(each.is_log_of_whole_table for each in underscored)):
        raise ConfigError(
            f"{path} has no data files. Names that start with _ or . are left out, unless a glob such as _* names them."
        )
    kind: Literal["file", "folder", "glob"]
    if found[0].path.strip("/") != store.root.strip("/"):
        kind, root = "glob", os.path.dirname(WILDCARD.split(store.root)[0])
    else:
        kind, root = ("folder", found[0].path) if has_folders else ("file", os.path.dirname(found[0].path))
    return Listing(store, path, kind, root, files, has_folders, underscored, cards)


def _files_below(
    store: Store, found: list[Node], underscored: list[PassedOver], cards: dict[str, File]
) -> dict[str, File]:
    """These files, and the data files in and below these folders. It adds to `underscored` and to `cards`."""
    nodes = list(found)
    for folder, held in _walk(store, [node for node in found if not node.file], underscored):
        nodes += _data_files(held)
        if card := next((node.file for node in held if node.path.endswith("/README.md")), None):
            cards[folder] = card
    return {node.path: node.file for node in nodes if node.file}


def _walk(
    store: Store, folders: list[Node], underscored: list[PassedOver], pattern: Sequence[str] = ()
) -> Iterator[tuple[str, list[Node]]]:
    """These folders and all below them, each with what it holds."""

    def entries(folder: Node) -> tuple[str, list[Node]]:
        return folder.path, _entries(store, folder.path, ["*", *pattern], underscored)

    while folders:
        level = list(parallel_map(entries, folders, store.threads))
        yield from level
        folders = [node for _, held in level for node in held if not node.file]


def _entries(store: Store, folder: str, pattern: Sequence[str], underscored: list[PassedOver]) -> list[Node]:
    """What a folder holds under names that match the pattern's first part."""
    names = store.list(folder)
    if not is_hidden(pattern[0]):
        hidden = fnmatch.filter([name for name in names if name.startswith("_")], pattern[0])
        underscored += [PassedOver(folder, name, pattern) for name in hidden]
    return [node for name in _matching(names, pattern[0]) if (node := store.child(folder, name))]


def _descend(store: Store, nodes: list[Node], pattern: Sequence[str], underscored: list[PassedOver]) -> list[Node]:
    """What the parts of a glob match, starting in these folders."""
    for index, part in enumerate(pattern):
        folders, rest = [node for node in nodes if not node.file], pattern[index:]
        if part == "**":
            below = _walk(store, folders, underscored, rest)
            nodes = folders + [node for _, held in below for node in held if not node.file]
        else:
            entries = partial(_entries, store, pattern=rest, underscored=underscored)
            found = parallel_map(entries, [node.path for node in folders], store.threads)
            nodes = [node for listed in found for node in listed]
    return nodes


def _glob(store: Store, pattern: str, underscored: list[PassedOver]) -> list[Node]:
    parts = pattern.rstrip("/").split("/")
    first = next(index for index, part in enumerate(parts) if WILDCARD.search(part))
    nodes = _descend(store, [Node("/".join(parts[:first]) or ("/" if first else ""))], parts[first:], underscored)
    if not parts[-1].startswith("cache-"):
        parents = {os.path.dirname(node.path) for node in nodes if _MAPPED.fullmatch(node.base)}
        saved = {folder for folder in parents if any(store.stat(os.path.join(folder, name)) for name in _HUGGING_FACE)}
        nodes = [node for node in nodes if not (_MAPPED.fullmatch(node.base) and os.path.dirname(node.path) in saved)]
    return [node for node in nodes if node.base == parts[-1] or is_data(node)]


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


def _expanded(path: str) -> list[str]:
    """The paths that `{008..011}` and `{a,b}` stand for, as in a shell. Any other brace is a plain character."""
    pieces = _BRACES.split(path)
    ends = {i: piece.split("..") for i, piece in enumerate(pieces) if i % 2 and "," not in piece}
    ranges = math.prod(abs(int(last) - int(first)) + 1 for first, last in ends.values())
    if ranges * math.prod(piece.count(",") + 1 for piece in pieces[1::2]) > _MOST_PATHS:
        raise ConfigError(f"{path} stands for over {_MOST_PATHS:,} paths. Check its ranges, or use a glob.")
    choices = [
        _numbers(*ends[i]) if i in ends else each.split(",") if i % 2 else [each] for i, each in enumerate(pieces)
    ]
    return list(map("".join, itertools.product(*choices)))


def _numbers(first: str, last: str) -> list[str]:
    width = max(len(first), len(last)) if any(re.match("0.", end) for end in (first, last)) else 0
    direction = 1 if int(first) <= int(last) else -1
    return [str(number).zfill(width) for number in range(int(first), int(last) + direction, direction)]
