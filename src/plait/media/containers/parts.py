"""What a sound file is split into."""

from __future__ import annotations

from typing import NamedTuple

from plait.media.cells import Undecodable

_UNKNOWN_SIZE = 0x7F000000  # a program that writes to a pipe puts a size above this in the header


class Part(NamedTuple):
    """One recording, as a file of its own."""

    data: bytes
    samples: int | None = None  # in a channel, if they had to be counted because its header does not say
    has_length_frame: bool = False  # it is an MP3 whose first frame rightly says how long it is


def check_size(data: bytes, stated: int) -> None:
    if len(data) < stated < _UNKNOWN_SIZE:
        raise Undecodable(f"it is cut short: it has {len(data):,} of at least {stated:,} bytes.")
