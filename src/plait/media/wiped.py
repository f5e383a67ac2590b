"""Finding the damage that a picture's decoder paints over, such as the zeros that an interrupted download leaves."""

from __future__ import annotations

import io
import re
import struct
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from PIL.TiffImagePlugin import STRIPBYTECOUNTS, STRIPOFFSETS, TILEBYTECOUNTS, TILEOFFSETS

from plait.media.cells import Undecodable
from plait.media.pictures import open_picture, png_chunks

# Whole pictures may have as many zeros in a row, or at their end. So these only decide which get a closer look.
_RUN, _END = bytes(512), bytes(32)
_ZEROS = re.compile(rb"\0*")


def check(image: Any, file: BinaryIO) -> None:
    """Takes a picture that is not yet decoded."""
    checks = {"PNG": _png, "WEBP": _webp, "AVIF": _heif, "HEIF": _heif, "TIFF": _tiff, "JPEG2000": _jpeg_2000}
    if (is_whole := checks.get(image.format)) and (image.format != "TIFF" or "deflate" in image.info["compression"]):
        file.seek(0)
        if not is_whole(image, file.read()):
            raise Undecodable("it is damaged: a part of its pixels has been overwritten, or was never written.")


def _png(image: Any, data: bytes) -> bool:
    """Pillow compares the checksums of all chunks but those of the pixels. It notices a cut itself."""
    view = memoryview(data)
    return all(
        zlib.crc32(view[start + 4 : stop - 4]) == int.from_bytes(data[stop - 4 : stop], "big")
        for name, start, stop in png_chunks(data)
        if name == b"IDAT" and stop <= len(data)
    )


def _webp(image: Any, data: bytes) -> bool:
    """It has no checksum. But a decoder needs all that an encoder wrote, and after damage it has bytes to spare."""
    for name, start, stop in _boxes(data, 12, "<4sI"):
        if name in (b"VP8 ", b"VP8L") and _zeros_in(data, start, stop) >= 0:
            shorter = name + struct.pack("<I", size := (stop - start - len(_END)) // 2 * 2) + data[start : start + size]
            return _pixels(b"RIFF" + struct.pack("<I", 4 + len(shorter)) + b"WEBP" + shorter) is None
    return True


def _heif(image: Any, data: bytes) -> bool:
    """Its coded pixels never hold so many zeros, though the metadata among them may."""
    for name, start, stop in _boxes(data, 0, ">I4s"):
        if name == b"mdat" and (at := _zeros_in(data, start, stop)) >= 0 and (zeros := _ZEROS.match(data, at, stop)):
            at += 8  # the first few may be a field that says where the metadata ends
            return _pixels(data[:at] + b"\xa5" * (zeros.end() - at) + data[zeros.end() :]) == _pixels(data)
    return True


def _tiff(image: Any, data: bytes) -> bool:
    """libtiff stops once it has a strip's pixels, which after damage is before the checksum."""
    tags, most = image.tag_v2, 32 * max(image.width * image.height, 2**20)  # bytes of pixels
    starts = tags.get(STRIPOFFSETS) or tags.get(TILEOFFSETS)
    sizes = tags.get(STRIPBYTECOUNTS) or tags.get(TILEBYTECOUNTS)
    for start, size in zip(starts or (), sizes or (), strict=False):
        if _zeros_in(data, start, start + size) >= 0:
            most -= len((stream := zlib.decompressobj()).decompress(data[start : start + size], max(1, most)))
            if not stream.eof:
                return False
    return True


def _jpeg_2000(image: Any, data: bytes) -> bool:
    """Its usual coder gives no long runs of zeros. An empty packet is one zero, so there must be few packets."""
    if (at := data.find(b"\xff\x4f\xff\x51") + 2) < 2 or _RUN not in data:
        return True
    is_usual = False
    while data.startswith(b"\xff", at) and not data.startswith(b"\xff\x90", at):  # until the first tile
        if data.startswith(b"\xff\x52", at):
            style, layers, levels, coder = struct.unpack_from(">BxHxB2xB", data, at + 4)
            is_usual = not (style & 1 or coder) and layers * (levels + 1) * len(image.getbands()) < len(_RUN)
        at += 2 + int.from_bytes(data[at + 2 : at + 4], "big")
    end = data.find(b"\xff\xd9", at)  # metadata may follow it
    return not is_usual or data.find(_RUN, at, len(data) if end < 0 else end) < 0


def _zeros_in(data: bytes, start: int, stop: int) -> int:
    """Where a suspect run of them begins, or -1."""
    if data.endswith(_END, start, stop):
        return start + len(data[start:stop].rstrip(b"\0"))
    return data.find(_RUN, start, stop)


def _boxes(data: bytes, at: int, header: str) -> Iterator[tuple[bytes, int, int]]:
    """The name of each, and where its content starts and stops. RIFF has the name first, and ISO media the size."""
    while at + 8 <= len(data):
        first, second = struct.unpack_from(header, data, at)
        if isinstance(first, bytes):
            yield first, at + 8, at + 8 + second
            at += 8 + second + second % 2
        else:
            size = int.from_bytes(data[at + 8 : at + 16], "big") if first == 1 else first or len(data) - at
            yield second, at + 8, at + size
            at += max(8, size)


def _pixels(data: bytes) -> bytes | None:
    try:
        return open_picture(io.BytesIO(data)).tobytes()
    except (OSError, RuntimeError, ValueError, EOFError, SyntaxError):
        return None
