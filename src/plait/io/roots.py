"""A folder whose files a manifest names, and the rule that keeps the manifest's paths inside it.

Paths are compared as text, once `..` is resolved, and it is the resolved path that is opened. So a manifest cannot
climb out, while a link that the folder's owner has put there is followed, as those in a Hugging Face cache must be.
"""

from __future__ import annotations

import errno
import os
import posixpath
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import BinaryIO, NamedTuple, cast
from urllib.parse import quote, unquote

from plait.errors import DataError
from plait.io import remote
from plait.io.file import File
from plait.io.local import LocalFile
from plait.io.read_ahead import ReadAhead
from plait.io.remote import StorageOptions
from plait.io.remote_file import RemoteFile
from plait.io.store import RemoteStore
from plait.redact import chain_of, url_name

_SCHEMES = {"s3a": "s3", "gcs": "gs", "az": "abfs", "abfss": "abfs"}  # other spellings
_WEB = ("http", "https")
_ONE_SERVER = ("s3", "gs", "hf")  # whichever bucket or repository a URL names, the options decide where requests go
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/|[A-Za-z][\w+.-]+://")


class NoFile(Exception):
    """A path names no file that may be read, and will not when it is tried again. The text says why."""


class Address(NamedTuple):
    """An absolute path or a URL, without `..` and without a password."""

    scheme: str  # empty on this machine
    parts: tuple[str, ...]  # a URL's host is the first
    chain: str = ""  # the archive that it lies in, after its `::`
    query: str = ""  # of a web address, with its `?`

    @staticmethod
    def of(path: str) -> Address:
        if not remote.is_url(path := path.removeprefix("file://")):
            return Address("", ()).joined(os.path.abspath(path).replace(os.sep, "/"))
        first, *chain = chain_of(url_name(path))
        scheme, _, rest = first.partition("://")
        scheme, query = _SCHEMES.get(scheme.lower(), scheme.lower()), ""
        if scheme in _WEB:
            rest, query = unquote(re.split("[?#]", rest)[0]), "".join(path.partition("#")[0].partition("?")[1:])
        return Address(scheme, (), "".join(f"::{each}" for each in chain), query).joined(rest)

    def joined(self, relative: str) -> Address:
        path = posixpath.normpath("/" + "/".join([*self.parts, relative]))
        return self._replace(parts=tuple(filter(None, path.split("/"))))

    @property
    def parent(self) -> Address:
        return Address(self.scheme, self.parts[:-1], self.chain)

    def holds(self, other: Address) -> bool:
        is_alike = (self.scheme, self.chain) == (other.scheme, other.chain)
        return is_alike and other.parts[: len(self.parts)] == self.parts

    def shares_server(self, other: Address) -> bool:
        is_one = self.scheme in _ONE_SERVER or bool(self.chain) or self.parts[:1] == other.parts[:1]
        return is_one and (self.scheme, self.chain) == (other.scheme, other.chain)

    def __str__(self) -> str:
        path = "/".join(self.parts)
        if not self.scheme:
            return path if os.name == "nt" else f"/{path}"
        return f"{self.scheme}://{quote(path, '/:@[]') if self.scheme in _WEB else path}{self.chain}"


def is_absolute(path: str) -> bool:
    return bool(_ABSOLUTE.match(path))


class Root:
    """A folder on this machine. Its methods take addresses that `find` gave, and raise NoFile or a DataError."""

    remote = False

    def __init__(self, address: Address) -> None:
        self.address = address

    def find(self, file: Address) -> Address | None:
        """None if the file lies outside. One of the two may be spelled through a link to the other's folder."""
        if self.address.holds(file):
            return file
        if not (self.remote or file.scheme):
            for end in range(len(file.parts)):
                with suppress(OSError, ValueError):
                    if os.path.samefile(str(Address("", file.parts[:end])), str(self.address)):
                        return Address("", self.address.parts + file.parts[end:])
        return None

    def stat(self, file: Address) -> File:
        with _local_errors(path := str(file)):
            return LocalFile(path, _regular(path))

    def list_ahead(self, folder: Address) -> None:
        """Says that many of a folder's files are about to be asked for by `stat`."""

    def read(self, file: Address) -> bytes:
        with _local_errors(str(file)), self.open(file) as opened:
            return opened.read()

    def open(self, file: Address) -> BinaryIO:
        """Only the parts that are read are fetched."""
        with _local_errors(path := str(file)):
            _regular(path)
            return open(path, "rb")


class RemoteRoot(Root):
    """Every request goes to its own store, and never to a server that a manifest names."""

    remote = True

    def __init__(self, address: Address, url: str, options: StorageOptions, path: str | None = None) -> None:
        """`path` is the folder's within its filesystem. With it, `url` may be any on that filesystem."""
        super().__init__(address)
        self._url, self._options, self._path = url, options, path

    @cached_property
    def _store(self) -> RemoteStore:
        return RemoteStore(self._url, self._options)

    def _in_store(self, file: Address) -> str:
        if file.scheme in _WEB:
            return f"{file}{file.query}"
        folder = self._store.root if self._path is None else self._path
        return posixpath.join(folder, *file.parts[len(self.address.parts) :])

    def stat(self, file: Address) -> File:
        path = self._in_store(file)
        node = self._store.stat(path) if file.scheme in _WEB else self._store.child(*posixpath.split(path))
        if not (node and node.file):
            raise _missing(file)
        return node.file

    def list_ahead(self, folder: Address) -> None:
        if folder.scheme not in _WEB:  # an index page need not list every file
            with suppress(remote.Denied):  # credentials may allow reading alone
                self._store.list(self._in_store(folder))

    def read(self, file: Address) -> bytes:
        try:
            return self._store.read(self._in_store(file))
        except FileNotFoundError:
            raise _missing(file) from None

    def open(self, file: Address) -> BinaryIO:
        return cast(BinaryIO, ReadAhead(self.stat(file)))


def folder_of(file: File, options: StorageOptions) -> Root:
    """The folder that a source's file lies in. It is reached as that file is, unless there are `options`."""
    address = Address.of(file.url).parent
    if not isinstance(file, RemoteFile):
        return Root(address)
    url = remote.named(file._root, file._options if options is None else options)
    return RemoteRoot(address, url, None, posixpath.dirname(file._path))


def root_at(folder: str, options: StorageOptions, beside: File | None) -> Root:
    """Without options of its own, it gets those of the source's file `beside` it, if both are on one server."""
    address = Address.of(folder)
    if not address.scheme:
        return Root(address)
    has_own = options is not None or isinstance(folder, remote.Url)
    if not has_own and isinstance(beside, RemoteFile) and address.shares_server(Address.of(beside.url)):
        folder = remote.sibling(remote.named(beside._root, beside._options), folder)
    return RemoteRoot(address._replace(query=""), folder, options)


def _missing(file: object) -> NoFile:
    return NoFile(f"the file {file} is missing.")


def _regular(path: str) -> os.stat_result:
    if not stat.S_ISREG((status := os.stat(path)).st_mode):  # a pipe or a device might never end
        raise NoFile(f"{path} is a folder, a pipe or a device.")
    return status


@contextmanager
def _local_errors(path: str) -> Iterator[None]:
    try:
        yield
    except ValueError:  # it has a character that no file's name can have
        raise _missing(path) from None
    except OSError as error:
        if error.errno in _ABSENT:
            raise _missing(path) from None
        raise DataError(f"{path} cannot be read: {error.strerror or error}.") from None
