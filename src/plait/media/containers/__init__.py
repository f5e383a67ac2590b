"""Whether a sound file is whole, and where the recordings begin if several were joined end to end.

No decoder says either: they stop at a cut, or at the end of the first recording, as if that were all.

A cut goes unnoticed where nothing in the file can show it, as in a WAV that was written to a pipe.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import NamedTuple

from plait.media.cells import Undecodable
from plait.media.containers import mp3, wiped
from plait.media.containers.parts import Part, check_size

_MOST_PARTS = 1000
_START = re.compile(  # of a file whose header gives its size
    rb"(RIF[FX]|RF64)....WAVE|FORM....AIF|caff\0\x01|riff\x2e\x91|\.snd\0\0|NIST_1A|\0\0\0.ftyp|"
    rb"\x30\x26\xb2\x75\x8e\x66|\x1a\x45\xdf\xa3.{1,8}\x42\x86",
    re.DOTALL,
)


def parts_of(data: bytes) -> list[Part]:
    start = mp3.after_tags(data, 0)
    if data.startswith(b"OggS", start):
        found = _ogg_parts(data, start)
    elif data.startswith(b"fLaC", start):
        found = _flac_parts(data, start)
    elif (first := mp3.first_frame(data, start)) is not None and not _START.match(data, start):
        found = mp3.parts_of(data, first)
    else:
        found = _sized_parts(data[start:] if _START.match(data, start) else data)
    if len(parts := list(islice(found, _MOST_PARTS + 1))) > _MOST_PARTS:
        raise Undecodable(f"it is more than {_MOST_PARTS:,} recordings, joined end to end.")
    return parts


class _Chunks(NamedTuple):
    """The layout of a file in which each chunk has a name and a size."""

    first: int  # the offset of the first chunk
    header: str  # for `struct`
    sound: tuple[bytes, ...]  # the names of the chunks that the sound needs
    alignment: int = 1
    counts_header: bool = False

    def find_sound(self, data: bytes) -> Iterator[tuple[int, int]]:
        """Where the content of each such chunk starts, and where it should stop."""
        at, header = self.first, struct.calcsize(self.header)
        while at + header <= len(data) and not (at and _START.match(data, at)):
            first, second = struct.unpack_from(self.header, data, at)
            name, size = (first, second) if isinstance(first, bytes) else (second, first)
            if self is _MP4 and size == 1:  # a longer size follows
                size = int.from_bytes(data[at + 8 : at + 16], "big")
            size += 0 if self.counts_header else header
            if name in self.sound:
                yield at + header, at + size
            if size < header:
                return
            at += size + -size % self.alignment


_WAV = _Chunks(12, "<4sI", (b"data",), 2)
_MP4 = _Chunks(0, ">I4s", (b"moov", b"moof", b"mdat"), counts_header=True)
_ASF = _Chunks(0, "<4s12xQ", (b"\x36\x26\xb2\x75",), counts_header=True)  # WMA
_CHUNKED = {
    b"RIFF": _WAV,
    b"RIFX": _Chunks(12, ">4sI", (b"data",), 2),
    b"FORM": _Chunks(12, ">4sI", (b"SSND", b"BODY"), 2),  # AIFF
    b"caff": _Chunks(8, ">4sQ", (b"data", b"pakt")),
    b"riff": _Chunks(40, "<4s12xQ", (b"data",), 8, counts_header=True),  # W64
    b"\x30\x26\xb2\x75": _ASF,
}


def _stated_size(data: bytes) -> int:
    """The bytes that its header says the sound needs, or 0."""
    magic = data[:4]
    if chunks := _MP4 if data[4:8] == b"ftyp" else _CHUNKED.get(magic):
        return max((stop for _, stop in chunks.find_sound(data)), default=0)
    if magic in (b"RF64", b"BW64"):
        return next(_WAV.find_sound(data), (0, 0))[0] + int.from_bytes(data[28:36], "little")
    if magic in (b".snd", b"dns.") and len(data) >= 12:  # AU
        return sum(struct.unpack_from(">2I" if magic == b".snd" else "<2I", data, 4))
    if magic == b"NIST" and data[8:16].strip().isdigit() and b"embedded" not in (header := data[: int(data[8:16])]):
        fields = {name: int(value) for name, value in re.findall(rb"\n(\w+) -(?:i|s1) (\d+)", header)}
        count, width = fields.get(b"sample_count", 0), fields.get(b"sample_n_bytes", 1)
        return len(header) + count * width * fields.get(b"channel_count", 1)
    if magic == b"\x1a\x45\xdf\xa3" and 0 < (at := data.find(b"\x18\x53\x80\x67", 0, 256)) < len(data) - 4:  # WebM
        width = 9 - data[at + 4].bit_length()  # of the segment's size, whose first bit that is set is no part of it
        size = int.from_bytes(data[at + 4 : at + 4 + width], "big") ^ 1 << 7 * width
        return 0 if size == 2 ** (7 * width) - 1 else at + 4 + width + size
    return 0


def _sized_parts(data: bytes) -> Iterator[Part]:
    while True:
        check_size(data, stated := _stated_size(data))
        if not stated or not (following := _START.search(data, min(stated, len(data)))):
            break
        yield Part(_unwiped(data[: following.start()], stated))
        data = data[following.start() :]
    yield Part(_with_size(_unwiped(data, stated), stated))


def _unwiped(data: bytes, stated: int) -> bytes:
    if data.startswith(b"\x1a\x45\xdf\xa3"):
        wiped.check_webm(data, stated)
    elif _CHUNKED.get(data[:4]) is _ASF:
        wiped.check_asf(data, *next(_ASF.find_sound(data), (0, 0)))
    elif data.startswith(b"ftyp", 4) and data.startswith(b"\0\0\0\0", stated) and b"mvex" in data:  # in fragments
        wiped.check_padding(data, stated)
    return data


def _with_size(data: bytes, stated: int) -> bytes:
    """A WAV file says that it has no sound if its writer never came back to fill in the sizes."""
    if data.startswith(b"RF64") and data[20:36] == bytes(16):
        return data[:20] + struct.pack("<2Q", len(data) - 8, len(data) - stated) + data[36:]
    is_finished = int.from_bytes(data[4:8], "little") == len(data) - 8
    if data.startswith(b"RIFF") and data.endswith(b"data\0\0\0\0", 0, stated) and not is_finished:
        return data[: stated - 4] + b"\xff" * 4 + data[stated:]
    return data


def _flac_parts(data: bytes, start: int) -> Iterator[Part]:
    """Each says how many samples it has, so it is decoding that shows a cut."""
    starts = {start}
    for header in {b"fLaC\0\0\0\x22", data[start : start + 8]}:  # with that of its first block, which hardly varies
        at = start
        while (at := data.find(header, at + 8)) > 0:
            starts.add(at)
    return (Part(data[start:stop]) for start, stop in pairwise([*sorted(starts), len(data)]))


def _ogg_parts(data: bytes, at: int) -> Iterator[Part]:
    """A recording is over once each stream in it has had a page that is marked as the last."""
    start, unfinished, has_begun = at, set(), False
    while data.startswith(b"OggS", at) and at + 27 <= len(data):
        flags, stream, table = data[at + 5], data[at + 14 : at + 18], data[at + 27 : at + 27 + data[at + 26]]
        if flags & 2 and has_begun:  # the first pages of all its streams come before any other
            break
        has_begun = not flags & 2
        page, at = at, at + 27 + data[at + 26] + sum(table)
        check_size(data, at)
        if data.startswith(b"\x7fFLAC", start + 28) or data.find(bytes(64), page, at) >= 0:  # else a length shows it
            wiped.check_ogg_page(data, page, at)
        unfinished.add(stream)
        if flags & 4:
            unfinished.remove(stream)
        if not unfinished:
            yield Part(data[start:at])
            has_begun = False
            if (start := (at := data.find(b"OggS\0\2", at))) < 0:  # tags may lie between two
                return
    raise Undecodable(
        f"it is cut short or damaged: its pages stop at byte {at:,}, and none is marked as the last. If it is all that "
        "was taken from a live stream, `ffmpeg -i old.ogg -c copy new.ogg` gives it an end."
    )
