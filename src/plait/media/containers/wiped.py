"""Finding the damage that FFmpeg skips without a word, such as the zeros that an interrupted download leaves.

Durations and timestamps cannot show it: a whole file may have none, an estimate, or a pause. Its structure can.

A recording that states no size may end in 16 kB of zeros as padding, or in 2 kB if its last frame ends in zeros too. In
plain samples, zeros are silence.
"""

from __future__ import annotations

import re
import zlib

from plait.media.cells import Undecodable

_ZEROS = re.compile(rb"\0*")
_MOST_PADDING, _MOST_AFTER_ZEROS = 16 * 1024, 2048  # bytes
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_SEGMENT, _CLUSTER = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
_ASF_PROPERTIES = b"\xa1\xdc\xab\x8c\x47\xa9\xcf\x11"


def check_padding(data: bytes, end: int) -> None:
    """For a file that does not state its size, and whose sound stops at `end`.

    Padding begins just there. Zeros that were never filled in nearly always begin earlier, within the last frame.
    """
    zeros = _ZEROS.match(data, end)
    most = _MOST_AFTER_ZEROS if data.endswith(bytes(4), 0, end) else _MOST_PADDING
    if zeros and zeros.end() - end > most:
        raise Undecodable(f"it is damaged: from byte {end:,} to {zeros.end():,} it has zeros in place of sound.")


def check_webm(data: bytes, stated: int) -> None:
    """Goes from element to element, into the segment and its clusters, whose sizes may be unknown."""
    at, stop = 0, min(stated or len(data), len(data)) - 12
    while at < stop:
        name = 9 - data[at].bit_length()  # an id and a size both give their width by their first bit that is set
        if name > 4 or (width := 9 - data[at + name].bit_length()) > 8:
            if stated or _CLUSTER in data[at:]:
                raise _missing(at)
            check_padding(data, at)
            return
        goes_in, at = data.startswith((_SEGMENT, _CLUSTER), at), at + name + width
        if not goes_in:
            at += int.from_bytes(data[at - width : at], "big") ^ 1 << 7 * width


def check_asf(data: bytes, start: int, stop: int) -> None:
    """Its data, from `start`, is packets of one size, and none begins with zeros. A pipe's has no known `stop`."""
    properties, first = data.find(_ASF_PROPERTIES, 0, start), start + 26
    size, largest = (int.from_bytes(data[at : at + 4], "little") for at in (properties + 92, properties + 96))
    if properties < 0 or not 0 < size == largest:
        return
    is_sized = first < stop <= len(data)
    for at in range(first, (stop if is_sized else len(data)) - size + 1, size):
        if data.startswith(b"\0\0", at):
            if is_sized or data[first : first + 5] in data[at:]:  # as all packets begin
                raise _missing(at)
            check_padding(data, at)
            return


def check_ogg_page(data: bytes, start: int, stop: int) -> None:
    """Its checksum is zlib's with all bits in the other order, and without the inversions."""
    page = (data[start : start + 22] + bytes(4) + data[start + 26 : stop]).translate(_REVERSED_BITS)
    checksum = zlib.crc32(page, 0xFFFFFFFF) ^ 0xFFFFFFFF
    if checksum.to_bytes(4, "big").translate(_REVERSED_BITS) != data[start + 22 : start + 26]:
        raise Undecodable(f"it is damaged: the page at byte {start:,} does not match its checksum.")


def _missing(at: int) -> Undecodable:
    return Undecodable(f"it is damaged: sound is missing from byte {at:,} on.")
