"""Files that cannot be read in place: compressed ones, UTF-16 and UTF-32, and lines that end in a bare CR.

Each is unpacked once into the cache, and from there on is a plain local file.
"""

from __future__ import annotations

import codecs
import importlib
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import pyarrow as pa

from plait.errors import DataError
from plait.formats.base import HEAD_BYTES, KIB, MIB, Contents
from plait.storage import cache
from plait.storage.local import File, mapped

T = TypeVar("T")

SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_COMPRESSIONS = {
    "gzip": re.compile(rb"\x1f\x8b"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),  # a frame, or a skippable one
    "bz2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\0"),
}
_BOMS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def packing_of(file: File) -> list[str]:
    """What must be undone, in order, to reach a file's plain bytes."""
    head = file.head()
    packing = [name for name, magic in _COMPRESSIONS.items() if magic.match(head)]
    head = Unpacked(file, packing).head() if packing else head
    if encodings := [name for name, boms in _BOMS.items() if head.startswith(boms)]:
        packing.append(encodings[0])
        head = Unpacked(file, packing).head()
    if b"\r" in head[:-1] and b"\n" not in head and b"\0" not in head:
        packing.append("cr")
    return packing


def suffix_of(name: str) -> str:
    """In lower case, and without a compression's."""
    stem, suffix = os.path.splitext(name.lower())
    return os.path.splitext(stem)[1] if suffix in SUFFIXES else suffix


def compression(packing: Sequence[str]) -> str | None:
    return next((step for step in packing if step in _COMPRESSIONS), None)


def plain(file: File, packing: Sequence[str]) -> Contents:
    return Unpacked(file, packing) if packing else file


class Unpacked(Contents):
    def __init__(self, file: File, packing: Sequence[str]) -> None:
        self.name, self._file, self._packing = file.name, file, tuple(packing)

    @property
    def path(self) -> Path:
        return cache.path_of("unpacked", self._file.url, self._file.stamp, self._packing)

    @cached_property
    def size(self) -> int:  # type: ignore[override]
        return self._use(lambda path: path.stat().st_size)

    def read(self, offset: int, length: int) -> bytes:
        return bytes(self._use(lambda path: mapped(str(path), min(offset, path.stat().st_size), length)))

    def head(self) -> bytes:
        return self._head

    @cached_property
    def _head(self) -> bytes:
        head = b""
        for chunk in self._unpack(HEAD_BYTES):
            if len(head := head + chunk) >= HEAD_BYTES:
                break
        return head[:HEAD_BYTES]

    def chunks(self) -> Iterator[bytes]:
        """Fills the cache on the way, so a scan can stop early and reading need not unpack again."""
        with ExitStack() as stack:
            copy = None
            with suppress(cache.CacheError):  # somebody else is writing it, or nobody can
                stack.enter_context(cache.locked(self.path, wait=False))
                copy = stack.enter_context(cache.writing(self.path))
            for chunk in self._unpack(4 * MIB):
                if copy:
                    copy.write(chunk)
                yield chunk

    def _use(self, action: Callable[[Path], T]) -> T:
        return cache.use(self.path, self._write, action)

    def _write(self, copy: BinaryIO) -> None:
        copy.writelines(self._unpack(4 * MIB))

    def _unpack(self, size: int) -> Iterator[bytes]:
        chunks = (self._file.read(offset, size) for offset in range(0, self._file.size, size))
        steps: Iterator[bytes] = chunks
        for step in self._packing:
            if step == "cr":
                steps = (chunk.replace(b"\r", b"\n") for chunk in steps)
            else:
                steps = (_transcode if step in _BOMS else _decompress)(steps, step, self.name, size)
        return steps


def _decompress(chunks: Iterator[bytes], method: str, name: str, size: int) -> Iterator[bytes]:
    yield b""


def _transcode(chunks: Iterator[bytes], encoding: str, name: str, size: int) -> Iterator[bytes]:
    yield b""
