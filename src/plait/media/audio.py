"""Recordings to mono arrays, by libsndfile and soxr."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import numpy.typing as npt
import soundfile
import soxr

from plait.media.cells import Undecodable, opened

_MOST_PER_SECOND = 8 * 96_000  # samples over all channels. Without it, a short recording could have any size.
_UNKNOWN_SIZE = 0x7F000000  # a program that writes to a pipe puts a size above this in the header
# libsndfile reads a cut WAV, AIFF, RF64, W64 or AU file as a shorter one, and says so only in its log.
_SIZES = re.compile(r"(?:data|SSND|Riff size|riff|Data Size) +: (\d+) \(should be (\d+)\)")


def decode(cell: Any, sample_rate: int | None, max_seconds: float) -> tuple[npt.NDArray[np.float32], int]:
    """The samples, and their rate."""
    with opened(cell) as file:
        try:
            with soundfile.SoundFile(file) as sound:
                _check_header(sound, max_seconds)
                channels, rate = sound.read(dtype="float32", always_2d=True), sound.samplerate
        except soundfile.LibsndfileError as error:
            raise Undecodable(f"it is damaged, or in no format that libsndfile reads ({error.error_string})") from None
        samples = channels[:, 0] if channels.shape[1] == 1 else sum(channels.T) / channels.shape[1]
        return (
            (samples, rate) if sample_rate in (None, rate) else (soxr.resample(samples, rate, sample_rate), sample_rate)
        )


def _check_header(sound: Any, max_seconds: float) -> None:
    if sound.frames == 2**63 - 1:
        raise Undecodable("its header does not say how long it is. Encode it again, to a file and not to a pipe.")
    seconds = sound.frames / sound.samplerate
    if seconds > max_seconds:
        raise Undecodable(f"it lasts {seconds:,.1f} seconds, more than max_seconds={max_seconds:g}.")
    if sound.frames * sound.channels > max_seconds * _MOST_PER_SECOND:
        raise Undecodable(
            f"it has {sound.frames * sound.channels:,} samples in its {sound.channels} channels, more than "
            f"{_MOST_PER_SECOND:,} times max_seconds={max_seconds:g}."
        )
    for stated, found in _SIZES.findall(sound.extra_info):
        if int(found) < int(stated) < _UNKNOWN_SIZE:
            raise Undecodable(f"it is cut short: it has {int(found):,} of its {int(stated):,} bytes.")
