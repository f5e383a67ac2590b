"""JPEG by simplejpeg, which is faster than Pillow, and reports the damage that Pillow paints over.

For speed, a picture whose crop is at least twice the wanted size is decoded at a reduced scale.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import BinaryIO

import numpy as np
import numpy.typing as npt
import simplejpeg

from plait.media.cells import Undecodable

# The plain segments are the frame and its tables, comments, and each APPn but APP1, which has metadata.
_START, _SCAN = b"\xff\xd8", b"\xff\xda"
_PLAIN_SEGMENTS = {bytes([0xFF, code]) for code in (0xC0, 0xC1, 0xC2, 0xC4, 0xDB, 0xDD, 0xE0, *range(0xE2, 0xF0), 0xFE)}
_SEGMENT = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")
_DAMAGE = re.compile(r"premature end|bad Huffman|bad arithmetic|instead of RST", re.IGNORECASE)
_STRAY = re.compile(r"(\d+) extraneous bytes before marker 0x(..)")
_MOST_STRAY = 16  # bytes, which some cameras leave. After damage, the decoder fills the picture with far more to spare.
_MOST_SCANS = 1000  # each takes a few bytes, and a pass over the picture. Encoders write about ten.


def plain_size(file: BinaryIO) -> tuple[int, int] | None:
    """The width and height of a gray or color JPEG that has no EXIF or XMP, either of which might turn it."""
    if file.read(2) != _START:
        return None
    while (marker := file.read(2)) in _PLAIN_SEGMENTS and (length := int.from_bytes(file.read(2), "big")) >= 2:
        file.seek(length - 2, os.SEEK_CUR)
    if marker == _SCAN:
        header, _ = file.tell() + 16, file.seek(0)  # with the scan's own, which is shorter than that
        with suppress(ValueError, KeyError):  # the latter for a sampling that it has no name for, such as 4:4:1
            height, width, colorspace, _ = simplejpeg.decode_jpeg_header(file.read(header))
            return (width, height) if colorspace in ("Gray", "YCbCr", "RGB") else None
    return None


def decode(data: bytes, height: int, width: int, colorspace: str = "RGB") -> npt.NDArray[np.uint8] | None:
    """At the smallest scale that has these sides, or whole for 0. None for a harmless flaw, which Pillow reads past."""
    try:
        pixels: npt.NDArray[np.uint8] = simplejpeg.decode_jpeg(data, colorspace, min_height=height, min_width=width)
    except ValueError:
        _refuse_damage(_without_metadata(data), colorspace)
        return None
    return pixels


def _refuse_damage(data: bytes, colorspace: str) -> None:
    if data.count(_SCAN) > _MOST_SCANS:
        raise Undecodable(f"it has more than {_MOST_SCANS:,} scans.")
    flaw = _first_flaw(data, colorspace)
    if (stray := _STRAY.search(flaw)) and int(stray[1]) > _MOST_STRAY:
        # Padding is one byte over and over. So is a part that was wiped, but the picture is not whole without that.
        pieces = data.split(marker := b"\xff" + bytes.fromhex(stray[2]))
        unpadded = [piece.rstrip(piece[-1:]) + piece[-1:] * 2 if _is_padded(piece) else piece for piece in pieces]
        flaw = _first_flaw(marker.join(unpadded), colorspace)
    if _DAMAGE.search(flaw) or ((stray := _STRAY.search(flaw)) and int(stray[1]) > _MOST_STRAY):
        raise Undecodable(f"it is cut short or damaged ({flaw}).")


def _is_padded(piece: bytes) -> bool:
    return piece.endswith(piece[-1:] * _MOST_STRAY)


def _first_flaw(data: bytes, colorspace: str) -> str:
    try:
        simplejpeg.decode_jpeg(data, colorspace, min_height=1, min_width=1)
    except ValueError as error:
        return str(error)
    return ""


def _without_metadata(data: bytes) -> bytes:
    """Also without stray bytes between its segments. Only the first flaw is reported, and it must not be in those."""
    kept, at = [_START], 2
    while (segment := _SEGMENT.search(data, at)) and segment[0] != _SCAN:
        at = segment.end() + int.from_bytes(data[segment.end() : segment.end() + 2], "big")
        if segment[0] < b"\xff\xe0":
            kept.append(data[segment.start() : at])
    return b"".join([*kept, data[segment.start() :] if segment else b""])
