"""Files that cannot be read in place: compressed ones, other encodings than UTF-8, and lines that end in a bare CR.

Each is unpacked once into the cache, and from there on is a plain local file. Or it is streamed, in `stream_ranges`.

A scan keeps the unpacked copies only if five times the files' size fits the cache.
"""

from __future__ import annotations

import codecs
import functools
import importlib
import io
import itertools
import os
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from copy import copy as shallow_copy
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import pyarrow as pa
import xxhash

from plait.errors import DataError, PlaitError
from plait.formats.base import FileFormat
from plait.io import disk_cache
from plait.io.atomic import discard
from plait.io.cancel import check_cancelled
from plait.io.file import HEAD_BYTES, KIB, BufferedRange, File
from plait.io.store import base_name

T = TypeVar("T")

SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_CHECKSUM = 8  # bytes, at the end of a copy
_END = b"plait" * 40  # repetitive, so that compressing it never leaves these bytes as they are
_COMPRESSIONS = {
    "gzip": re.compile(rb"\x1f\x8b"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),  # a frame, or a skippable one
    "bz2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\0"),
}
# These have no signature. Only MDS's names are sure, since a .parquet.snappy file is plain Parquet.
_BY_NAME = {".mds.br": "brotli", ".mds.snappy": "snappy"}
_METHODS = {*_COMPRESSIONS, *_BY_NAME.values()}
_BARE_CR = re.compile(rb"[^\r\n]*\r+[^\r\n]")  # as the first line break
_BINARY = re.compile(rb"[\0-\x08]")
_BOMS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def decompressed(file: File, binary: FileFormat | None) -> File:
    """Undoes up to two layers of compression, which it knows by their signatures.

    A `binary` format's data may begin like one by chance. So its files are decompressed only if their name says
    so, or if the format has a signature of its own and they lack it.
    """
    stem = base_name(file.url).lower()
    if methods := [method for suffix, method in _BY_NAME.items() if stem.endswith(suffix)]:
        return Unpacked(file, methods)
    for _ in range(2):
        head, (stem, suffix) = file.head(), os.path.splitext(stem)
        if binary and suffix not in SUFFIXES and (not binary.magic or binary.has_signature(head)):
            break
        if not (methods := [name for name, magic in _COMPRESSIONS.items() if magic.match(head)]):
            break
        file = Unpacked(file, methods)
    return file


def as_plain_text(file: File, encoding: str | None) -> File:
    """Converts text to UTF-8, and lines that end in a bare CR to LF. Without `encoding`, a byte-order mark names it."""
    head = file.head()
    encoding = encoding or next((name for name, boms in _BOMS.items() if head.startswith(boms)), "utf-8")
    if (codec := codecs.lookup(encoding).name) not in ("utf-8", "utf-8-sig"):
        file = Unpacked(file, [codec])
        head = file.head()
    if b"\r" in head and head.count(b"\r") > head.count(b"\n") and _BARE_CR.match(head) and not _BINARY.search(head):
        return Unpacked(file, ["cr"])
    return file


def suffix_of(name: str) -> str:
    """In lower case, and without a compression's."""
    stem, suffix = os.path.splitext(name.lower())
    return os.path.splitext(stem)[1] if suffix in SUFFIXES or name.lower().endswith(tuple(_BY_NAME)) else suffix


def compression(transforms: Sequence[str]) -> str | None:
    return next((each for each in transforms if each in _METHODS), None)


def unpacked(file: File, transforms: Sequence[str]) -> File:
    return Unpacked(file, transforms) if transforms else file


class Unpacked(File):
    """A stored file with `transforms` undone in order. Each is a compression, an encoding or "cr"."""

    _file: File
    transforms: list[str]

    def __init__(self, file: File, transforms: Sequence[str]) -> None:
        self.name, self.url, self.stamp, self.sidecars = file.name, file.url, file.stamp, file.sidecars
        self._file, earlier = (file._file, file.transforms) if isinstance(file, Unpacked) else (file, [])
        self.transforms = [*earlier, *transforms]
        self._size: int | None = None

    @property
    def path(self) -> Path:
        return disk_cache.path_of("unpacked", self.url, self.stamp, tuple(self.transforms))

    @property
    def size(self) -> int:  # type: ignore[override]
        if self._size is None:
            self._size = self._use(lambda path: path.stat().st_size) - _CHECKSUM
        return self._size

    def discard_if_damaged(self) -> None:
        """Checks the cached copy whole. Binary formats need this, since they have no checksum for each block."""
        with suppress(OSError), open(self.path, "rb") as file:
            digest, size = xxhash.xxh3_64(), os.fstat(file.fileno()).st_size - _CHECKSUM
            while file.tell() < size:
                digest.update(file.read(min(self.chunk_bytes, size - file.tell())))
            if file.read() != digest.digest():
                discard(self.path)

    def read(self, offset: int, length: int) -> bytes:
        def read(path: Path) -> bytes:
            with open(path, "rb") as file:
                available = file.seek(0, os.SEEK_END) - _CHECKSUM - offset
                file.seek(offset)
                return file.read(max(0, min(length, available)))

        return self._use(read)

    def head(self) -> bytes:
        if self._head is None:
            self._head = self.start(HEAD_BYTES)
        return self._head

    def start(self, length: int) -> bytes:
        """Its first bytes, for which little more than they need is fetched, and nothing is cached."""
        twin = shallow_copy(self)
        twin._file = shallow_copy(self._file)
        twin._file.chunk_bytes = min(self._file.chunk_bytes, max(256 * KIB, length))
        return _ChunkFile(twin._unpack(HEAD_BYTES // 2)).read(length)

    def chunks(self) -> Generator[bytes, None, None]:
        """Fills the cache on the way, so that a scan can stop early and reading need not unpack again."""
        with ExitStack() as stack:
            copy = None
            with suppress(disk_cache.CacheError):  # somebody else is writing it, or nobody can
                if self._file.may_cache:
                    stack.enter_context(disk_cache.locked(self.path, wait=False))
                    copy = stack.enter_context(disk_cache.writing(self.path))
            yield from self._copy(copy) if copy else self._unpack(self.chunk_bytes)

    def stream_ranges(self, ranges: Iterable[Sequence[int]]) -> Iterator[File]:
        """These (offset, length) ranges, which must ascend, straight from the stored file."""
        stream, position = _ChunkFile(self._unpack(self.chunk_bytes)), 0
        for offset, length in ranges:
            for start in range(position, offset, self.chunk_bytes):
                stream.read(min(self.chunk_bytes, offset - start))
            yield BufferedRange(self, offset, stream.read(length))
            position = offset + length

    def _use(self, action: Callable[[Path], T]) -> T:
        return disk_cache.use(self.path, self._write, action)

    def _write(self, copy: BinaryIO) -> None:
        for _ in self._copy(copy):
            pass

    def _copy(self, copy: BinaryIO) -> Iterator[bytes]:
        digest = xxhash.xxh3_64()
        for chunk in self._unpack(self.chunk_bytes):
            check_cancelled()  # a small file can unpack to a huge one
            copy.write(chunk)
            digest.update(chunk)
            yield chunk
        copy.write(digest.digest())

    def _unpack(self, size: int) -> Iterator[bytes]:
        chunks: Iterator[bytes] = self._file.chunks()
        for transform in self.transforms:
            if transform == "cr":
                chunks = _translate_breaks(chunks)
            elif transform in _METHODS:
                chunks = _decompress(chunks, transform, self.name, size)
            else:
                chunks = _transcode(chunks, transform, self.name)
        return chunks


class _ChunkFile(io.RawIOBase):
    """Chunks as a file."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks, self._current = iter(chunks), io.BytesIO()

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        pieces = [self._current.read(size)]
        while (size := size - len(pieces[-1])) > 0 and (chunk := next(self._chunks, None)) is not None:
            self._current = io.BytesIO(chunk)
            pieces.append(self._current.read(size))
        return b"".join(pieces)


def _decompress(chunks: Iterator[bytes], method: str, name: str, size: int) -> Iterator[bytes]:
    try:
        if method == "snappy":
            yield _snappy(b"".join(chunks))
        elif method == "brotli":
            stream = pa.CompressedInputStream(_ChunkFile(chunks), method)
            yield from iter(lambda: stream.read(size), b"")
        else:
            yield from _members(chunks, method, size)
    except (PlaitError, MemoryError):
        raise
    except Exception as error:  # each library has its own
        if "Dictionary mismatch" in str(error):
            raise DataError(
                f"{name} was compressed with a zstd dictionary, which plait does not have. Decompress it with "
                "`zstd -d -D DICTIONARY`."
            ) from error
        raise DataError(f"{name} is a {method} file that is cut short or damaged ({error}). Copy it again.") from error


def _members(chunks: Iterator[bytes], method: str, size: int) -> Iterator[bytes]:
    # The readers of zstd, bz2 and xz can end in silence on a cut or damaged file. So one more member is
    # put after the file's own: if its text comes out, all before it was whole.
    module = importlib.import_module({"zstd": "zstandard", "xz": "lzma"}.get(method, method))
    chunks = itertools.chain(chunks, [_last_member(module)])
    feed = _ChunkFile(chunks)
    if method == "zstd":
        reader = module.ZstdDecompressor(max_window_size=2**31).stream_reader(feed, read_across_frames=True)
    elif method == "xz":
        reader = _ChunkFile(_xz_streams(chunks, module, size))
    else:
        reader = module.open(feed, "rb")
    held = reader.read(size)
    while chunk := reader.read(size):
        if len(chunk) < len(_END):
            held += chunk
        else:
            yield held
            held = chunk
    if not held.endswith(_END):
        raise EOFError("it ends too soon")
    yield held[: -len(_END)]


def _snappy(data: bytes) -> bytes:
    """Unframed snappy is one piece. It begins with its unpacked size, seven bits to a byte."""
    last = next((at for at, byte in enumerate(data[:5]) if byte < 128), 0)
    size = sum((byte & 127) << 7 * at for at, byte in enumerate(data[: last + 1]))
    if size > 22 * len(data):  # three bytes stand for 64 at most
        raise EOFError(f"{len(data):,} bytes cannot hold {size:,}")
    whole: bytes = pa.decompress(data, size, "snappy", asbytes=True)
    return whole


def _xz_streams(chunks: Iterator[bytes], lzma: Any, size: int) -> Iterator[bytes]:
    """`lzma.open` stops at the zeros that may pad a stream."""
    stream = None
    for data in chunks:
        while (data or not stream.needs_input) if stream else (data := data.lstrip(b"\0")):
            stream = stream or lzma.LZMADecompressor()
            yield stream.decompress(data, size)
            data, stream = (stream.unused_data, None) if stream.eof else (b"", stream)


@functools.cache
def _last_member(module: Any) -> bytes:
    return bytes(module.compress(_END))


def _transcode(chunks: Iterator[bytes], encoding: str, name: str) -> Iterator[bytes]:
    # A lone surrogate passes through as invalid UTF-8, which the scan then reports with its line.
    line = 1
    try:
        for text in codecs.iterdecode(chunks, encoding, "surrogatepass"):
            line += text.count("\n")
            yield text.encode(errors="surrogatepass")
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].decode(encoding, "replace").count("\n")
        raise DataError(
            f"{name} is not valid {encoding.upper()} at line {line} ({getattr(error, 'reason', error)}). "
            'Give its true encoding as format_options["encoding"], or if it is damaged, copy it again.'
        ) from None


def _translate_breaks(chunks: Iterator[bytes]) -> Iterator[bytes]:
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    for chunk in chunks:
        yield newlines.decode(chunk.decode("latin-1")).encode("latin-1")
    yield newlines.decode("", final=True).encode("latin-1")
