"""Folders on this machine and behind fsspec, with one interface."""

from __future__ import annotations

import os
import shutil
import stat
import tempfile
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from plait.errors import ConfigError, DataError
from plait.io import remote
from plait.io.atomic import atomic_write, draft_in, write_whole
from plait.io.buckets import Bucket
from plait.io.file import File
from plait.io.filesystems import Filesystem, Info
from plait.io.local import LocalFile
from plait.io.remote_file import RemoteFile
from plait.redact import url_name

T = TypeVar("T")
Mapper = Callable[[Callable[[str], None], Sequence[str]], Iterable[None]]  # like `map`


class Node(NamedTuple):
    """A file, or (with no `file`) a folder."""

    path: str
    file: File | None = None

    @property
    def base(self) -> str:
        return last_part(self.path)


def last_part(path: str) -> str:
    return path.replace(os.sep, "/").rstrip("/").rpartition("/")[2]


def base_name(url: str) -> str:
    """A file's name, without its folder or a URL's query."""
    if ("::" in url or "?" in url or "&" in url or "#" in url) and remote.is_url(url):  # the quick tests come first
        url = remote.VERSION.sub("", url.partition("::")[0].partition("?")[0])
    return last_part(url)


def by_folder(paths: Iterable[str]) -> dict[str, dict[str, str]]:
    """The paths of files, by their folders and then their names, as `os.path.split` gives those."""
    by_start: dict[str, dict[str, str]] = defaultdict(dict)
    for path in paths:
        name = last_part(path)
        by_start[path.removesuffix(name)][name] = path
    folders: dict[str, dict[str, str]] = {}
    for start, named in by_start.items():
        folders.setdefault(os.path.dirname(start), {}).update(named)
    return folders


def is_hidden(name: str) -> bool:
    return name.startswith(("_", "."))


def open_store(path: str, options: remote.StorageOptions) -> Store:
    return RemoteStore(path, options) if remote.is_url(path) else LocalStore(path)


class Store(ABC):
    """A filesystem. Its methods take paths without a protocol, and those that write may raise OSError."""

    root: str  # the path that it was opened for
    threads = 1  # how many calls are worth making at once

    @abstractmethod
    def stat(self, path: str) -> Node | None: ...

    @abstractmethod
    def list(self, folder: str) -> Sequence[str]:
        """The names in a folder; none if it is missing."""

    @abstractmethod
    def child(self, folder: str, name: str) -> Node | None:
        """Like `stat`, but it makes no request if this store has listed the folder."""

    @abstractmethod
    def read(self, path: str) -> bytes:
        """Raises OSError if the file is missing."""

    @abstractmethod
    def write(self, path: str, data: bytes) -> None:
        """Replaces a file atomically and durably, and makes its folder if need be."""

    @abstractmethod
    def writing(self, path: str) -> AbstractContextManager[Path]:
        """Yields a local path to write at, which becomes `path` if the block ends well."""

    @abstractmethod
    def remove(self, path: str, each: Mapper = map) -> None:
        """Removes a file, or a folder and all in it, if it is there. `each` may make its calls side by side."""

    @abstractmethod
    def make(self, folder: str) -> None: ...


class LocalStore(Store):
    def __init__(self, path: str) -> None:
        self.root = path.replace(os.sep, "/")

    def stat(self, path: str) -> Node | None:
        try:
            status = os.stat(path or ".")
        except OSError as error:
            missing = isinstance(error, FileNotFoundError | NotADirectoryError) and not os.path.islink(path)
            if missing or is_hidden(os.path.basename(path)):
                return None
            raise DataError(f"{path} cannot be read: {error.strerror}.") from error
        if stat.S_ISDIR(status.st_mode):
            return Node(path)
        if not stat.S_ISREG(status.st_mode):
            raise DataError(f"{path} is a pipe or a device. Save it to a file, or use from_iterable().")
        return Node(path, LocalFile(path, status))

    def list(self, folder: str) -> Sequence[str]:
        try:
            return os.listdir(folder or ".")
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise DataError(f"{folder} cannot be listed: {error.strerror}.") from error

    def child(self, folder: str, name: str) -> Node | None:
        node = self.stat(os.path.join(folder, name))
        return node if node and (node.file or not _is_loop(node.path)) else None

    def read(self, path: str) -> bytes:
        return Path(path).read_bytes()

    def write(self, path: str, data: bytes) -> None:
        self.make(os.path.dirname(path) or ".")
        write_whole(path, [data])

    def writing(self, path: str) -> AbstractContextManager[Path]:
        return atomic_write(draft_in(os.path.dirname(path)), path)

    def remove(self, path: str, each: Mapper = map) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(path) if os.path.isdir(path) else os.unlink(path)

    def make(self, folder: str) -> None:
        os.makedirs(folder, exist_ok=True)


def _is_loop(folder: str) -> bool:
    """Whether a folder is a link to one of its own parents."""
    return os.path.islink(folder) and any(map(Path(folder).samefile, Path(os.path.abspath(folder)).parents))


class RemoteStore(Store):
    """It lists afresh, and where the filesystem has commits it sees the one that was current when it was opened.

    On a web server its paths are whole URLs. They get their secrets only for a request.
    """

    threads = remote.REQUESTS

    def __init__(self, url: str, options: remote.StorageOptions) -> None:
        self._url, self._options = remote.reached(url, options)
        self._given = remote.options_of(url, options)
        self._commit = remote.commit_of(url, options)  # this connects, and so checks the URL and the options
        self._filesystem = remote.retrying(self._url, self._options, lambda filesystem: filesystem)
        root = remote.path_of(self._url)
        self.root = remote.path_of(url) if remote.is_url(root) else root
        self._chain = url[url.index("::") :] if "::" in url else ""
        self._listings: dict[str, dict[str, Info]] = {}  # by folder and name

    def call(self, path: str, action: Callable[[Filesystem], T]) -> T:
        """Calls `action` with retries. Errors name `path`."""
        return remote.retrying(self._url, self._options, action, self._url_of(path))

    def stat(self, path: str) -> Node | None:
        try:
            info = self._info(path)
        except FileNotFoundError:
            return None
        # An object may have a folder's name. Some tools mark folders with empty ones.
        may_be_folder = info.get("size") == 0 or (path == self.root and self._url.endswith("/"))
        if info["type"] == "file" and may_be_folder and isinstance(self._filesystem, Bucket):
            with suppress(remote.Denied):  # credentials may allow reading alone
                if self.list(path):
                    return Node(path.rstrip("/"))
        return self._node(info)

    def list(self, folder: str) -> Sequence[str]:
        own = folder.rstrip("/")

        def entries(filesystem: Filesystem) -> tuple[Sequence[Info], Sequence[str]]:
            infos = filesystem.ls(self._address(folder), self._commit)
            return infos, filesystem.behind_two_slashes(own, infos)

        try:
            infos, unlisted = self.call(folder, entries)
        except FileNotFoundError:
            return []
        found: dict[str, Info] = {}
        bare = folder.strip("/")
        for info in sorted(infos, key=lambda info: info["type"] == "directory"):
            if info["name"].strip("/") == bare:  # consoles mark a folder with an object of its name
                continue
            name = last_part(info["name"])
            if info["type"] == "directory" and found.get(name, {}).get("size") and found[name]["type"] == "file":
                url = self._url_of(info["name"])
                info = {"refusal": f"{url} is both a file and a folder. Name the file, or the folder as {url}/."}
            found[name] = info
        for key in unlisted:
            found[key.removeprefix(own).lstrip("/").partition("/")[0]] = {
                "refusal": f"{self._url_of(key)} has two slashes in a row, so its folder cannot be listed in full. "
                "Copy such objects to keys with one slash and delete them, or name all the files one by one."
            }
        self._listings[bare] = found
        return list(found)

    def child(self, folder: str, name: str) -> Node | None:
        listed = self._listings.get(folder.strip("/"))
        if listed is None:
            return self.stat(f"{folder}/{name}" if folder else name)
        return self._node(listed[name]) if name in listed else None

    def read(self, path: str) -> bytes:
        return self.call(path, lambda filesystem: filesystem.read_whole(self._address(path), self._commit))

    def write(self, path: str, data: bytes) -> None:
        self.call(path, lambda filesystem: filesystem.fs.pipe_file(path, data))

    def writing(self, path: str) -> AbstractContextManager[Path]:
        def upload(draft: str, target: str) -> None:
            self.call(target, lambda filesystem: filesystem.fs.put_file(draft, target))

        return atomic_write(draft_in(tempfile.gettempdir()), path, upload)

    def remove(self, path: str, each: Mapper = map) -> None:
        def remove_file(name: str) -> None:  # fsspec's `rm` takes names for globs, and on S3 hides a refusal
            with suppress(FileNotFoundError):
                self.call(name, lambda filesystem: filesystem.fs.rm_file(name))

        with suppress(FileNotFoundError):
            list(each(remove_file, self.call(path, lambda filesystem: filesystem.fs.find(path))))

    def make(self, folder: str) -> None:
        """An object store has no folders to make."""

    def _info(self, path: str) -> Info:
        info = self.call(path, lambda filesystem: filesystem.info(self._address(path), self._commit))
        return {**info, "name": path} if remote.is_url(path) else info

    def _address(self, path: str) -> str:
        return remote.address_of(path, self._given) if remote.is_url(path) else path

    def _node(self, info: Info) -> Node:
        if "refusal" in info:
            raise ConfigError(info["refusal"])
        path = info["name"]
        # A web server's index page gives no sizes, and a link's size is not that of its file.
        if info["type"] != "directory" and (info["type"] != "file" or info.get("size") is None):
            try:
                info = self._info(path)
            except FileNotFoundError as error:
                raise DataError(f"{self._url_of(path)} is listed, but is not there. Restore it.") from error
        if info["type"] == "directory":
            return Node(path.rstrip("/"))
        if info["type"] != "file":
            raise DataError(f"{self._url_of(path)} is a link or a device. Name the file that it stands for.")
        if remote.is_url(path):
            return Node(
                path, RemoteFile(url_name(path), self._url, self._options, {**info, "name": self._address(path)})
            )
        return Node(path, RemoteFile(self._filesystem.url_of(path) + self._chain, self._url, self._options, info))

    def _url_of(self, path: str) -> str:
        return url_name(path) if remote.is_url(path) else self._filesystem.url_of(path) + self._chain
