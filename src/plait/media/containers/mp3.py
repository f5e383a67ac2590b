"""The frames and tags of MPEG audio, which has no container and need not say how long it is."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import product
from typing import NamedTuple

from plait.media.cells import Undecodable
from plait.media.containers.parts import Part, check_size
from plait.media.containers.wiped import check_padding

_ID3 = re.compile(rb"ID3[\2-\4]\0(.)([\0-\x7f]{4})", re.DOTALL)
_ZEROS = re.compile(rb"\0*")
_LENGTH_FRAME = re.compile(rb".{6}\0{7,32}(?:(?:Xing|Info)...(.)(....)(....)|VBRI)", re.DOTALL)  # flags, frames, bytes
_SYNC = re.compile(rb"\xff[\xe2-\xff]")
_TAG = re.compile(rb"TAG|ID3|LYRICS")  # the first is also in APETAGEX


class _Frames(NamedTuple):
    """The frames of one version, layer and sample rate of MPEG audio."""

    sizes: dict[bytes, int]  # by the first three bytes of a frame
    samples: int  # in each


@cache
def _mpeg_frames() -> dict[bytes, _Frames]:
    """By the first three bytes of a frame."""
    kilobits = {  # by layer, and whether the version is MPEG-1
        (1, True): range(32, 449, 32),
        (2, True): (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
        (3, True): (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
        (1, False): (32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256),
    }
    others, found = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160), {}
    versions, rates = {3: 1, 2: 2, 0: 4}, (44_100, 48_000, 32_000)  # a version's bits, and what it divides the rates by
    for (version, divisor), layer, (rate_bits, rate) in product(versions.items(), (1, 2, 3), enumerate(rates)):
        frames = _Frames({}, 384 if layer == 1 else 576 if layer == 3 and divisor > 1 else 1152)
        word = 4 if layer == 1 else 1
        bit_rates = enumerate(kilobits.get((layer, divisor == 1), others), 1)
        for (index, kbps), unchecked, padded, private in product(bit_rates, (0, 1), (0, 1), (0, 1)):
            second = 0xE0 | version << 3 | 4 - layer << 1 | unchecked
            header = bytes([0xFF, second, index << 4 | rate_bits << 2 | padded << 1 | private])
            frames.sizes[header] = (frames.samples * kbps * 125 // (rate // divisor * word) + padded) * word
            found[header] = frames
    return found


def _is_frame(data: bytes, at: int) -> bool:
    return data[at : at + 1] == b"\xff" and data[at : at + 3] in _mpeg_frames()


def first_frame(data: bytes, start: int) -> int | None:
    """None if it is no MPEG audio. `start` is where its tags end, and those often misstate their size a little."""
    near = data[start : start + 8192] if start else data[:3]
    first = _next_frame(near, 0)
    return start + first if first < len(near) else None


def after_tags(data: bytes, at: int) -> int:
    """Passes over ID3v2 tags, and the padding after them."""
    while tag := _ID3.match(data, at):
        size = sum(byte << 7 * place for place, byte in enumerate(reversed(tag[2])))
        at = tag.end() + size + (10 if tag[1][0] & 0x10 else 0)  # that flag stands for a footer
        check_size(data, at)
        if zeros := _ZEROS.match(data, at):
            at = zeros.end()
    return at


def states_length(head: bytes, size: int) -> bool:
    """Whether a file of this size, which begins with `head`, is one MP3 that says how long it is."""
    with suppress(Undecodable):  # its tags go on beyond the head
        return (at := first_frame(head, after_tags(head, 0))) is not None and _fills_file(head, at, size)
    return False


def _fills_file(data: bytes, at: int, size: int) -> bool:
    """Whether the frame there counts the frames and the bytes, and they are all that follows but for an ID3v1 tag."""
    stated = _LENGTH_FRAME.match(data, at)
    has_counts = stated and stated[1] and stated[1][0] & 3 == 3
    return bool(stated and has_counts and size - at - int.from_bytes(stated[3], "big") in (0, 128))


def parts_of(data: bytes, at: int) -> Iterator[Part]:
    """A recording is a run of like frames. Its first may hold no sound, but say how many follow."""
    while at < len(data):
        start, frames = at, _mpeg_frames()[data[at : at + 3]]
        if _fills_file(data, at, len(data)):  # as most do
            yield Part(data[start:], has_length_frame=True)
            return
        stated = _LENGTH_FRAME.match(data, at)
        flags = stated[1][0] if stated and stated[1] else 0
        at += frames.sizes[data[at : at + 3]]
        runs, count = [], 0 if stated else 1
        sound = run = at if stated else start
        while True:
            while (size := frames.sizes.get(data[at : at + 3])) and not _LENGTH_FRAME.match(data, at):
                at, count = at + size, count + 1
            check_size(data, at + 4 if len(data) - at < 3 and data.startswith(b"\xff", at) else at)  # half a header
            runs.append(data[run:at])
            stop, run = at, (at := _next_frame(data, at))
            if data[at : at + 3] not in frames.sizes or _LENGTH_FRAME.match(data, at) or _TAG.search(data, stop, at):
                break
            # After its header and any checksum, a frame says how much it draws on those before it. A first one cannot.
            continues = not data.startswith(b"\0", at + (4 if data[at + 1] & 1 else 6))
            if continues and at - stop >= frames.sizes[data[at : at + 3]]:
                raise Undecodable(f"it is damaged: the sound is missing from byte {stop:,} to {at:,}.")
        expected = int.from_bytes(stated[2], "big") if stated and flags & 1 else 0
        if count < expected - 1:  # some encoders count the first frame too
            raise Undecodable(f"it is cut short or damaged: it has {count:,} of its {expected:,} frames.")
        if count not in (expected - 1, expected) and at == len(data):
            check_padding(data, stop)
        if count and count == expected:
            yield Part(b"".join([data[start:sound], *runs]), has_length_frame=True)
        elif count:
            yield Part(b"".join(runs), count * frames.samples)


def _next_frame(data: bytes, at: int) -> int:
    """Or the end of the data. Other bytes may look like a frame's header, but hardly like two in a row."""
    if _is_frame(data, at):
        return at
    while sync := _SYNC.search(data, at):
        if (tag := _ID3.search(data, at, sync.start())) and (at := after_tags(data, tag.start())) > sync.start():
            continue
        at = sync.start()
        if frames := _mpeg_frames().get(header := data[at : at + 3]):
            following = at + frames.sizes[header]
            if data[following : following + 3] in frames.sizes:
                return at
        at += 1
    return len(data)
