"""A file behind fsspec, whose reads fail once the stored object is another."""

from __future__ import annotations

import re
import uuid
from functools import partial

import xxhash

from plait.errors import DataError
from plait.io.file import KIB, MIB, TAIL_BYTES, File
from plait.io.filesystems import Filesystem, Info, best_version
from plait.io.remote import StorageOptions, retrying
from plait.redact import chain_of, split_url

_PASSWORD = re.compile("[^=]*(pass|pwd)", re.IGNORECASE)  # its hash could be cracked


class RemoteFile(File):
    remote = True
    chunk_bytes = 8 * MIB

    def __init__(self, name: str, root: str, options: StorageOptions, info: Info) -> None:
        """`root` is any address on the same filesystem, and `info` is the file's entry in a listing."""
        if info.get("size") is None:
            raise DataError(f"The server does not say how long {name} is. Download it, and read the copy.")
        self.name = self.url = name
        self.size, self._root, self._options = int(info["size"]), root, options
        # A listing makes one of these for every file, so they hold plain values: containers would slow the collector.
        self._path, self._download = info["name"], info.get("download")
        self._version_key, self._version = key, version = best_version(info)
        # Saved catalogs hold stamps in this form. With no version to go by, no cached catalog can be trusted.
        self.stamp = f"{{'{key}': {version!r}, 'size': {self.size}}}" if key else uuid.uuid4().hex
        if "?" in root or "@" in root or "?" in self._path:
            self.stamp += _mark_of_access(self._path, root)

    def read(self, offset: int, length: int) -> bytes:
        end = min(offset + length, self.size)
        if end <= offset:
            return b""
        if self._kept is None:
            return self._fetch(offset, end)
        for start, data in self._kept:
            if start <= offset and end <= start + len(data):
                return data[offset - start : end - start]
        # The first two reads of a scan are the head and the tail; for a small file, both at once.
        start, stop = (0, self.size) if self.size <= TAIL_BYTES + 16 * KIB else (offset, end)
        data = self._fetch(start, stop)
        if len(self._kept) < 3 and len(data) <= 2 * TAIL_BYTES:
            self._kept.append((start, data))
        return data[offset - start : end - start]

    def _fetch(self, start: int, end: int) -> bytes:
        try:
            return retrying(self._root, self._options, partial(self._request, start, end), self.name)
        except FileNotFoundError as error:
            raise DataError(f"{self.name} is no longer there. Restore it, or call read() again.") from error

    def _request(self, start: int, end: int, filesystem: Filesystem) -> bytes:
        info = {"name": self._path, "size": self.size}
        info |= {
            key: value for key, value in [(self._version_key, self._version), ("download", self._download)] if value
        }
        data = filesystem.read(info, start, end)
        if len(data) == self.size:  # a server that ignores ranges sends everything
            return data[start:end]
        if len(data) != end - start:
            raise ConnectionError(f"{len(data):,} bytes came in place of {end - start:,}")
        return data


def _mark_of_access(*addresses: str) -> str:
    """Unlike a signature, a user or a token may decide which file is sent. The cache must not mix those."""
    parts = [split_url(part) for address in addresses for part in chain_of(address)]
    marks = {part.login.partition(":")[0] for part in parts if part.login}
    marks |= {each for part in parts if not part.is_signed for each in part.parameters if not _PASSWORD.match(each)}
    return f" {xxhash.xxh3_64_hexdigest(ascii(sorted(marks)).encode())}" if marks else ""
