"""From what the user names (files, folders, globs, URLs) to data files in a fixed order."""

from __future__ import annotations

import fnmatch
import io
import os
import re
import stat
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from plait.errors import ConfigError, DataError, suggest
from plait.io import remote
from plait.io.local import File, LocalFile
from plait.io.remote import REQUESTS
from plait.runtime.executor import parallel_map

CACHE_SHARD = re.compile(r"\d{5,}-\d+\.arrow")
_MAGIC = re.compile(r"[*?[]")
_PROSE = re.compile(r"(readme|licen[cs]e)(\.(md|txt|rst))?", re.IGNORECASE)
_SIDECAR = re.compile(
    r".*\.(crc|complete|lock|md5|sha256)|.*_\$folder\$|thumbs\.db|desktop\.ini|(state|dataset_infos?)\.json",
    re.IGNORECASE,
)
# Hugging Face's `map` leaves its results beside the data, in a folder that has one of these files.
_MAPPED, _HUGGING_FACE = re.compile(r"cache-.*\.arrow"), ("state.json", "dataset_info.json")


def one_path(name: str, value: Any) -> str:
    path = str(value) if hasattr(value, "storage_options") else value  # a UPath
    path = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(path, str) or not path or "\0" in path:
        raise ConfigError(f"{name} must be a path or a URL, not {value!r}.")
    return path if remote.is_url(path.removeprefix("file://")) else os.path.expanduser(path.removeprefix("file://"))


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
    return paths[0] if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1:,} more"


def absolute(path: str) -> str:
    return path if remote.is_url(path) else os.path.abspath(path)


def natural(path: str) -> list[Any]:
    """A sort key: folder by folder, with digits as numbers."""
    return [
        ([int(piece) if i % 2 else piece for i, piece in enumerate(re.split("([0-9]+)", part))], part)
        for part in path.replace(os.sep, "/").split("/")
    ]


class Node(NamedTuple):
    """A file, or (with no `file`) a folder."""

    path: str
    file: File | None = None

    @property
    def base(self) -> str:
        return self.path.replace(os.sep, "/").rstrip("/").rpartition("/")[2]


class Tree:
    """This machine's folders."""

    threads = 1

    def __init__(self, path: str) -> None:
        self.start = path.replace(os.sep, "/")

    def node(self, path: str) -> Node | None:
        try:
            status = os.stat(path or ".")
        except OSError as error:
            if isinstance(error, FileNotFoundError | NotADirectoryError) and not os.path.islink(path):
                return None
            if _is_hidden(os.path.basename(path)):
                return None
            raise DataError(f"{path} cannot be read: {error.strerror}.") from error
        if stat.S_ISDIR(status.st_mode):
            return Node(path)
        if not stat.S_ISREG(status.st_mode):
            raise DataError(f"{path} is a pipe or a device. Save it to a file, or use from_iterable().")
        return Node(path, LocalFile(path, status))

    def children(self, folder: str, pattern: str = "*") -> list[Node]:
        try:
            names = os.listdir(folder or ".")
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise DataError(f"{folder} cannot be listed: {error.strerror}.") from error
        nodes = (self.node(os.path.join(folder, name)) for name in _matching(names, pattern))
        return [node for node in nodes if node and (node.file or not _is_loop(node.path))]


class RemoteTree(Tree):
    threads = REQUESTS

    def __init__(self, url: str, options: remote.Options) -> None:
        self._url, self._options = url, options
        self._fs, self.start = remote.retrying(url, options, lambda _: remote.filesystem(url, options))

    def node(self, path: str) -> Node | None:
        try:
            return self._node(remote.retrying(self._url, self._options, lambda fs: fs.info(path)))
        except FileNotFoundError:
            return None

    def children(self, folder: str, pattern: str = "*") -> list[Node]:
        try:
            infos = remote.retrying(self._url, self._options, lambda fs: fs.ls(folder, detail=True))
        except FileNotFoundError:
            return []
        # S3 consoles mark a folder with an empty object of the folder's own name.
        found = {Node(info["name"]).base: info for info in infos if info["name"].strip("/") != folder.strip("/")}
        return [self._node(found[name]) for name in _matching(list(found), pattern)]

    def _node(self, info: Mapping[str, Any]) -> Node:
        if info["type"] == "directory":
            return Node(info["name"].rstrip("/"))
        chain = self._url[self._url.index("::") :] if "::" in self._url else ""
        name = info["name"] if remote.is_url(info["name"]) else self._fs.unstrip_protocol(info["name"]) + chain
        if info.get("size") is None:  # a web server's index page gives no sizes
            info = remote.retrying(self._url, self._options, lambda fs: fs.info(info["name"]))
        return Node(info["name"], remote.RemoteFile(name, self._url, self._options, info))


def tree_of(path: str, options: remote.Options) -> Tree:
    return RemoteTree(path, options) if remote.is_url(path) else Tree(path)


def list_files(paths: Sequence[str], options: remote.Options) -> list[File]:
    """Each path's files in natural order, and the paths as given."""
    threads = REQUESTS if any(map(remote.is_url, paths)) else 1
    return [file for files in parallel_map(lambda path: _list(path, options), paths, threads) for file in files]


def matches(tree: Tree) -> list[Node]:
    """The file or folder that a tree was made for, or else all that its path matches as a glob."""
    if literal := None if "*" in tree.start else tree.node(tree.start):
        return [literal]
    return _glob(tree, tree.start) if _MAGIC.search(tree.start) else []


def _list(path: str, options: remote.Options) -> list[File]:
    tree = tree_of(path, options)
    found = matches(tree)
    nodes = found + _below(tree, [node for node in found if not node.file], files=True)
    files = {node.path: node.file for node in nodes if node.file}
    if files:
        if any(not node.file for node in found):
            _check_caches(tree, path, files)
        return [files[name] for name in sorted(files, key=natural)]
    if found:
        raise ConfigError(f"{path} has no data files. Names that start with _ or . are left out.")
    folder, name = os.path.split(tree.start.rstrip("/"))
    beside = sorted(os.listdir(folder or ".")) if type(tree) is Tree and os.path.isdir(folder or ".") else []
    raise ConfigError(f"Nothing matches {path}. {suggest(name, beside) if beside else 'Check the path.'}")


def _check_caches(tree: Tree, path: str, files: Iterable[str]) -> None:
    """Folders of `Dataset.cache` among the data would repeat its rows, and unfinished ones would lack some."""
    homes = {os.path.dirname(name) for name in files if CACHE_SHARD.fullmatch(os.path.basename(name))}
    caches = {home for home in homes if tree.node(os.path.join(home, "_cache.json"))}
    if caches and any(os.path.dirname(name) not in caches for name in files):
        raise ConfigError(
            f"{path} holds the cache {min(caches)} beside other data. Move the cache, start its name with _, "
            "or choose the data files with a glob."
        )
    for home in sorted(caches):
        if tree.node(os.path.join(home, "_work")):
            raise DataError(f"The cache {home} is unfinished. Run the cache() or `plait prepare` that began it.")


def _glob(tree: Tree, pattern: str) -> list[Node]:
    parts = pattern.rstrip("/").split("/")
    first = next(index for index, part in enumerate(parts) if _MAGIC.search(part))
    nodes = [Node("/".join(parts[:first]) or "/" * first)]
    for part in parts[first:]:
        folders = [node for node in nodes if not node.file]
        if part == "**":
            nodes = folders + _below(tree, folders, files=False)
        else:
            found = parallel_map(lambda node, part=part: tree.children(node.path, part), folders, tree.threads)  # type: ignore[misc]
            nodes = [node for children in found for node in children]
    if not parts[-1].startswith("cache-"):
        homes = {os.path.dirname(node.path) for node in nodes if _MAPPED.fullmatch(node.base)}
        saved = {home for home in homes if any(tree.node(os.path.join(home, name)) for name in _HUGGING_FACE)}
        nodes = [node for node in nodes if not (_MAPPED.fullmatch(node.base) and os.path.dirname(node.path) in saved)]
    return [node for node in nodes if node.base == parts[-1] or _is_data(node)]


def _below(tree: Tree, folders: list[Node], files: bool) -> list[Node]:
    """The data files, or the folders, at any depth."""
    found = []
    while folders:
        levels = list(parallel_map(lambda node: tree.children(node.path), folders, tree.threads))
        folders = [node for children in levels for node in children if not node.file]
        found += [node for children in levels for node in _data_files(children)] if files else folders
    return found


def _data_files(children: list[Node]) -> list[Node]:
    bases = {node.base: node for node in children}
    if "dataset_dict.json" in bases:
        folder = os.path.dirname(bases["dataset_dict.json"].path)
        splits = sorted(node.base for node in children if not node.file)
        if len(splits) > 1:
            raise ConfigError(f"{folder} holds the splits {', '.join(splits)}. Read the folder of one of them.")
        return []
    saved = any(name in bases for name in _HUGGING_FACE)
    return [n for n in children if n.file and _is_data(n) and not (saved and _MAPPED.fullmatch(n.base))]


def _is_data(node: Node) -> bool:
    return not (node.file and (_PROSE.fullmatch(node.base) or _SIDECAR.fullmatch(node.base)))


def _is_loop(folder: str) -> bool:
    """Whether a folder is a link to one on the way to it."""
    return os.path.islink(folder) and any(map(Path(folder).samefile, Path(os.path.abspath(folder)).parents))


def _is_hidden(name: str) -> bool:
    return name.startswith(("_", "."))


def _matching(names: list[str], pattern: str) -> list[str]:
    """A name that is the pattern itself wins, so `[` can be part of one."""
    if pattern in names and "*" not in pattern:
        return [pattern]
    if pattern in (".", ".."):
        return [pattern]
    names = [name for name in names if _is_hidden(pattern) or not _is_hidden(name)]
    for each in pattern, pattern.replace("[", "[[]"):
        if found := [name for name in names if fnmatch.fnmatchcase(name, each)]:
            return found
    return []
