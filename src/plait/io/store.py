"""Folders on this machine and behind fsspec, with one interface."""

from __future__ import annotations

import os
import shutil
import stat
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from plait.errors import DataError
from plait.io import remote
from plait.io.atomic import atomic_write, draft_in, write_whole
from plait.io.file import File
from plait.io.local import LocalFile

T = TypeVar("T")


class Node(NamedTuple):
    """A file, or (with no `file`) a folder."""

    path: str
    file: File | None = None

    @property
    def base(self) -> str:
        return self.path.replace(os.sep, "/").rstrip("/").rpartition("/")[2]


def base_name(url: str) -> str:
    """A file's name, without its folder or a URL's query."""
    return Node(url.partition("::")[0].partition("?")[0] if remote.is_url(url) else url).base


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
    def remove(self, path: str) -> None:
        """Removes a file, or a folder and all in it, if it is there."""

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

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(path) if os.path.isdir(path) else os.unlink(path)

    def make(self, folder: str) -> None:
        os.makedirs(folder, exist_ok=True)


def _is_loop(folder: str) -> bool:
    """Whether a folder is a link to one of its own parents."""
    return os.path.islink(folder) and any(map(Path(folder).samefile, Path(os.path.abspath(folder)).parents))


class RemoteStore(Store):
    threads = remote.REQUESTS

    def __init__(self, url: str, options: remote.StorageOptions) -> None:
        self._url, self._options = url, options
        self._fs, self.root = remote.retrying(url, options, lambda _: remote.filesystem(url, options))
        self._listings: dict[str, dict[str, Mapping[str, Any]]] = {}  # fsspec's entries, by folder and name

    def call(self, path: str, action: Callable[[Any], T]) -> T:
        """Calls `action` with the fsspec filesystem, with retries. Errors name `path`."""
        return remote.retrying(self._url, self._options, action, self._url_of(path))

    def stat(self, path: str) -> Node | None:
        try:
            return self._node(self.call(path, lambda fs: fs.info(path)))
        except FileNotFoundError:
            return None

    def list(self, folder: str) -> Sequence[str]:
        try:
            infos = self.call(folder, lambda fs: fs.ls(folder, detail=True))
        except FileNotFoundError:
            return []
        # S3 consoles mark a folder with an empty object of the folder's own name.
        found = {Node(info["name"]).base: info for info in infos if info["name"].strip("/") != folder.strip("/")}
        self._listings[folder.strip("/")] = found
        return list(found)

    def child(self, folder: str, name: str) -> Node | None:
        listed = self._listings.get(folder.strip("/"))
        if listed is None:
            return self.stat(f"{folder}/{name}" if folder else name)
        return self._node(listed[name]) if name in listed else None

    def read(self, path: str) -> bytes:
        return bytes(self.call(path, lambda fs: fs.cat_file(path)))

    def write(self, path: str, data: bytes) -> None:
        self.call(path, lambda fs: fs.pipe_file(path, data))

    def writing(self, path: str) -> AbstractContextManager[Path]:
        def upload(draft: str, target: str) -> None:
            self.call(target, lambda fs: fs.put_file(draft, target))

        return atomic_write(draft_in(tempfile.gettempdir()), path, upload)

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self.call(path, lambda fs: (found := fs.find(path)) and fs.rm(found))

    def make(self, folder: str) -> None:
        """An object store has no folders to make."""

    def _node(self, info: Mapping[str, Any]) -> Node:
        path = info["name"]
        if info["type"] == "directory":
            return Node(path.rstrip("/"))
        if info.get("size") is None:  # a web server's index page gives no sizes
            info = self.call(path, lambda fs: fs.info(path))
        return Node(info["name"], remote.RemoteFile(self._url_of(path), self._url, self._options, info))

    def _url_of(self, path: str) -> str:
        chain = self._url[self._url.index("::") :] if "::" in self._url else ""
        return path if remote.is_url(path) else self._fs.unstrip_protocol(path) + chain
