"""fsspec's filesystems behind one interface. Each subclass makes up for what its library does otherwise.

Those that are not asynchronous get one call at a time, apart from HDFS. A change to an archive counts as a change to
all its files.
"""

from __future__ import annotations

import os
import re
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import datetime
from typing import Any
from urllib.parse import urlsplit

from plait.errors import warn
from plait.io.failures import reply_of
from plait.io.file import MIB
from plait.redact import url_name

Info = Mapping[str, Any]  # fsspec's entry for a file or a folder

# The keys under which filesystems give a file's version, the most reliable first: hashes, then times.
_CONTENT_VERSIONS = ("archive", "generation", "ETag", "etag", "md5Hash", "blob_id", "xet_hash", "sha", "CRC")
_VERSIONS = (*_CONTENT_VERSIONS, "mtime", "LastModified", "Last-Modified", "last_modified", "modify", "created")


class Changed(LookupError):
    """The stored file is no longer the one that was listed."""


def versions(info: Info) -> dict[str, str]:
    """A listing and `info` may give different keys, a time as a number or a datetime, and an ETag in quotes or not."""
    return {key: _version_text(info[key]) for key in _VERSIONS if info.get(key)}


def best_version(info: Info) -> tuple[str, str]:
    """The first of the `versions`, after its key. Both are empty if there is none."""
    for key in _VERSIONS:
        if value := info.get(key):
            return key, _version_text(value)
    return "", ""


def _version_text(value: Any) -> str:
    return str(value.timestamp() if isinstance(value, datetime) else value).strip('"')


def _forget_event_loop() -> None:
    """A forked child lacks the thread of fsspec's event loop. From 2025.3.2 on, fsspec sees to that itself."""
    if (asyn := sys.modules.get("fsspec.asyn")) and not hasattr(asyn, "reset_after_fork"):
        asyn.reset_lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_event_loop)


class Filesystem:
    """One connection. Paths have no protocol, and failures are the library's own exceptions."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        import fsspec
        from fsspec.asyn import AsyncFileSystem

        if "::" not in url:
            options = {"skip_instance_cache": True, "use_listings_cache": False, **options}
        self.fs = fsspec.core.url_to_fs(url, **options)[0]
        # A synchronous filesystem may share one socket or one file position among its calls, as ftp and tar do.
        shared = isinstance(self.fs, AsyncFileSystem) or re.match(r"(memory|hf|hdfs|webhdfs|local)://(?!.*::)", url)
        self._lock: AbstractContextManager[Any] = nullcontext() if shared else threading.Lock()

    def turn(self) -> AbstractContextManager[Any]:
        """Every call is made inside this."""
        return self._lock

    def _reconnect(self) -> None:
        self.fs = type(self.fs)(**self.fs.storage_options)

    def url_of(self, path: str) -> str:
        return str(self.fs.unstrip_protocol(path))

    def pin(self, path: str) -> str | None:
        """The commit that a path means now, where a filesystem has commits. `info` and `ls` then take it."""
        return None

    def info(self, path: str, commit: str | None = None) -> Info:
        info = self.fs.info(path)
        # A URL may name a version of an object, which `info` leaves out of the name.
        return {**info, "name": path} if getattr(self.fs, "version_aware", False) else dict(info)

    def ls(self, folder: str, commit: str | None = None) -> list[Info]:
        return list(self.fs.ls(folder, detail=True))

    def behind_two_slashes(self, folder: str, listed: list[Info]) -> list[str]:
        """The keys that begin with `folder//`, which no listing reaches. `listed` is the folder's own listing."""
        return []

    def read(self, file: Info, start: int, end: int) -> bytes:
        """Bytes of a listed file, or all of them if the server ignores ranges. May raise `Changed`."""
        try:
            return self._range(file, start, end)
        finally:  # a change is also the likeliest cause of a failure, such as a range past the new end
            now = self.info(file["name"])
            key, version = best_version(file)
            if now["size"] != file["size"] or versions(now).get(key, version) != version:
                raise Changed

    def _range(self, file: Info, start: int, end: int) -> bytes:
        return bytes(self.fs.cat_file(file["name"], start=start, end=end))

    def read_whole(self, path: str, commit: str | None = None) -> bytes:
        return bytes(self.fs.cat_file(path))

    def create(self, path: str, data: bytes) -> bool:
        """Writes a file unless it exists, and says whether it did."""
        try:
            self.fs.pipe_file(path, data, mode="create")
        except Exception as error:
            status = reply_of(error).status
            if isinstance(error, FileExistsError) or status in (409, 412):  # 409: another writer came at the same time
                return False
            if status != 501:
                raise
            if self.fs.exists(path):  # this server has no conditional writes
                return False
            self.fs.pipe_file(path, data)
        return True


class Http(Filesystem):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        import fsspec

        configured = {**fsspec.config.conf.get("http", {}), **fsspec.config.conf.get("https", {})}
        given = {**configured, **options}.get("headers") or {}
        # A server that compresses a reply ignores its range.
        super().__init__(url, {**options, "headers": {"Accept-Encoding": "identity", **given}})

    def info(self, path: str, commit: str | None = None) -> Info:
        """fsspec takes every URL for a file, and so a folder for its index page."""
        try:
            info = super().info(path)
        except FileNotFoundError as error:  # fsspec says so of every failure, a refused connection too
            raise error.__cause__ or error from None
        if info.get("mimetype") == "text/html":
            final = urlsplit(info.get("url", path))  # after redirects
            name = final.path.rpartition("/")[2]
            if not name or ("." not in name and not final.query and self.ls(path)):
                return {"name": path, "type": "directory"}
        return info

    def ls(self, folder: str, commit: str | None = None) -> list[Info]:
        """Leaves out the links of an index page that sort it, lead up, or lead elsewhere.

        fsspec puts each link behind the folder's whole address. Here it stands behind the folder's name.
        """
        address, name = folder.rstrip("/"), url_name(folder).rstrip("/")
        links = [
            each for each in super().ls(folder) if not re.match(r"[?#]|\.\./|\w+:", each["name"][len(address) + 1 :])
        ]
        return [{**each, "name": each["name"].replace(address, name, 1)} for each in links]

    def _range(self, file: Info, start: int, end: int) -> bytes:
        data = super()._range(file, start, end)
        if len(data) > end - start + MIB:
            server = urlsplit(file["name"]).netloc.rpartition("@")[2]
            warn(
                f"The server {server} ignores ranges, so it sends a whole file for each block of it. "
                "Download the files, and read the copies."
            )
        return data


class Ftp(Filesystem):
    def url_of(self, path: str) -> str:
        return f"ftp://{self.fs.host}:{self.fs.port}{path}"

    def info(self, path: str, commit: str | None = None) -> Info:
        if path == "/":
            return super().info(path)
        for each in self.ls(os.path.dirname(path)):
            if each["name"] == path:
                return each
        raise FileNotFoundError(path)

    def ls(self, folder: str, commit: str | None = None) -> list[Info]:
        if listed := super().ls(folder):
            return listed
        self.fs.ftp.dir(folder, lambda line: None)  # fsspec takes a refusal for an empty folder, and this raises it
        return super().ls(folder)

    def _range(self, file: Info, start: int, end: int) -> bytes:
        try:
            return super()._range(file, start, end)
        except Exception:
            self._reconnect()  # the replies that follow may answer this command
            raise

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self._lock:
            if self.fs.ftp.sock is None:
                self._reconnect()
            try:
                yield
            except BaseException as error:
                if not isinstance(error, FileNotFoundError):  # the server may have closed an idle connection
                    self.fs.ftp.close()
                raise


class Archive(Filesystem):
    """tar and zip. fsspec opens an archive once, so plait opens it again when it has changed."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        self._opened = self._version()

    def _version(self) -> str:
        source = getattr(self.fs, "of", None)  # fsspec's OpenFile, unless the user gave an open file
        if source is None or not hasattr(source, "full_name"):
            return ""
        source.fs.invalidate_cache()
        info = source.fs.info(source.path)
        return repr([info["size"], *list(versions(info).values())[:1]])

    def _refresh(self) -> None:
        if (now := self._version()) != self._opened:
            self._reconnect()
            self._opened = now

    def info(self, path: str, commit: str | None = None) -> Info:
        self._refresh()
        return self._member(super().info(path))

    def ls(self, folder: str, commit: str | None = None) -> list[Info]:
        self._refresh()
        return list(map(self._member, super().ls(folder)))

    def _member(self, info: Info) -> Info:
        is_unresolved = info.get("linkname") and not info["size"]  # fsspec may give a link as an empty file
        return {**info, "archive": self._opened, "type": "link" if is_unresolved else info["type"]}
