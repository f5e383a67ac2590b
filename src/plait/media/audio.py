"""Recordings to mono arrays. libsndfile decodes those that it can read to their end, and FFmpeg the others."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import groupby
from typing import Any, BinaryIO

import av
import numpy as np
import numpy.typing as npt
import soundfile
import soxr

from plait.media.cells import Undecodable, opened
from plait.media.containers import parts_of
from plait.media.containers.parts import Part
from plait.media.headers import length_of, open_with_ffmpeg

Samples = npt.NDArray[np.float32]

_MOST_PER_SECOND = 8 * 96_000  # samples over all channels. Without it, a short recording could have any size.
_LARGE_BYTES = 32 * 2**20


def decode(cell: Any, sample_rate: int | None, max_seconds: float) -> tuple[Samples, int]:
    """The samples, and their rate. Without `sample_rate`, recordings that were joined get that of the first."""
    with opened(cell) as file:
        _check_large_file(file, max_seconds)
        limit = Limit(max_seconds)
        pieces = [piece for part in parts_of(file.read()) for piece in _decode_part(part, limit)]
        if not pieces:
            raise Undecodable("it holds no sound.")
        rate = sample_rate or pieces[0][1]
        if not sample_rate:
            Limit(max_seconds).add(sum(len(samples) * rate // own for samples, own in pieces), 1, rate)
        arrays = [samples if own == rate else soxr.resample(samples, own, rate) for samples, own in pieces]
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays), rate


def count_samples(cell: Any, sample_rate: int | None, max_seconds: float) -> int:
    """At least as many as `decode` gives. It decodes only a recording whose header does not say."""
    with opened(cell) as file, suppress(soundfile.LibsndfileError):
        _check_large_file(file, max_seconds)
        part, *others = parts_of(file.read())
        with soundfile.SoundFile(io.BytesIO(part.data)) as sound:
            if not others and (length := length_of(sound, part)) is not None:
                return int(-(-length * (sample_rate or sound.samplerate) // sound.samplerate))
    return len(decode(cell, sample_rate, max_seconds)[0])


class Limit:
    """Counts a file's sound, and refuses it once that is too much."""

    def __init__(self, max_seconds: float) -> None:
        self.max_seconds, self._seconds, self._samples = max_seconds, 0.0, 0

    def add(self, length: int, channels: int, rate: int) -> None:
        self._seconds += length / rate
        self._samples += length * channels
        self.check_seconds(self._seconds)
        if self._samples > self.max_seconds * _MOST_PER_SECOND:
            raise Undecodable(
                f"it has at least {self._samples:,} samples in its {channels} channels, more than "
                f"{_MOST_PER_SECOND:,} times max_seconds={self.max_seconds:g}."
            )

    def check_seconds(self, seconds: float) -> None:
        if seconds > self.max_seconds + 1e-9:  # a sum of many frames' seconds is not exact
            raise Undecodable(f"it lasts at least {seconds:,.2f} seconds, more than max_seconds={self.max_seconds:g}.")


def _check_large_file(file: BinaryIO, max_seconds: float) -> None:
    """Spares reading it into memory, if its header shows that it is too long."""
    if file.seek(0, os.SEEK_END) > _LARGE_BYTES:
        file.seek(0)
        with suppress(soundfile.LibsndfileError), soundfile.SoundFile(file) as sound:
            Limit(max_seconds).add(length_of(sound) or 0, sound.channels, sound.samplerate)
    file.seek(0)


def _decode_part(part: Part, limit: Limit) -> list[tuple[Samples, int]]:
    try:
        sound = soundfile.SoundFile(io.BytesIO(part.data))
    except soundfile.LibsndfileError:
        return list(_by_ffmpeg(part.data, limit))
    with sound:
        length = length_of(sound, part)
        if length is None and sound.format == "MP3":  # of a free bit rate, which FFmpeg lacks. That rate is constant.
            limit.add(sound.frames, sound.channels, sound.samplerate)
            return [(mean(read(sound, sound.frames)), sound.samplerate)]
        if length is None or length > sound.frames:  # libsndfile never reads past its own guess
            limit.check_seconds((length or 0) / sound.samplerate)
            return list(_by_ffmpeg(part.data, limit))
        limit.add(length, sound.channels, sound.samplerate)
        with as_damage():
            channels = read(sound, length)
        if len(channels) < length and part.samples:  # it stops where an MP3 goes from mono to stereo
            return list(_by_ffmpeg(part.data, Limit(limit.max_seconds)))
        if len(channels) < length:
            raise Undecodable(f"it is cut short or damaged: it has {len(channels):,} of its {length:,} samples.")
        return [(mean(channels), sound.samplerate)]


def read(sound: Any, length: int) -> Samples:
    """Plain 16-bit samples are scaled here, which gives the same values sooner."""
    is_plain = sound.subtype == "PCM_16" and sound.format != "FLAC"
    channels: Samples = sound.read(length, dtype="int16" if is_plain else "float32", always_2d=True)
    if is_plain:
        channels = channels.astype(np.float32)
        channels *= 2.0**-15
    return channels


def _by_ffmpeg(data: bytes, limit: Limit) -> Iterator[tuple[Samples, int]]:
    with open_with_ffmpeg(data) as container:
        stream = container.streams.audio[0]
        if stream.frames and stream.duration:  # it has an index, so that is no guess. It may count some padding.
            limit.check_seconds(float(stream.duration * stream.time_base) - 1)
        for rate, frames in ffmpeg_runs(container):
            converter, arrays = av.AudioResampler("flt"), []
            with as_damage():
                for frame in frames:
                    limit.add(frame.samples, frame.layout.nb_channels, rate)
                    arrays.append(frame_samples(converter, frame))
            yield np.concatenate(arrays), rate


def ffmpeg_runs(container: Any) -> Iterator[tuple[int, Iterator[Any]]]:
    """The rate and the frames of each run. The rate and the number of channels may change within a stream."""
    frames = container.decode(container.streams.audio[0])
    with as_damage():
        for (rate, *_), run in groupby(frames, lambda each: (each.sample_rate, each.layout.name, each.format.name)):
            yield rate, run


def frame_samples(converter: Any, frame: Any) -> Samples:
    """The converter keeps the rate, and so holds nothing back."""
    (converted,) = converter.resample(frame)
    return mean(np.asarray(converted.to_ndarray(), np.float32).reshape(converted.samples, -1))


@contextmanager
def as_damage() -> Iterator[None]:
    """Says what a failure of either library means, once it has opened a file."""
    try:
        yield
    except MemoryError:
        raise
    except soundfile.LibsndfileError as error:
        raise Undecodable(f"it is cut short or damaged ({error.error_string.rstrip('.')}).") from None
    except av.FFmpegError as error:
        raise Undecodable(f"it is cut short or damaged ({error.strerror}).") from None


def mean(channels: Samples) -> Samples:
    if channels.shape[1] == 1:
        return channels[:, 0]
    total: Samples = channels[:, 0] + channels[:, 1]
    for channel in channels.T[2:]:
        total += channel
    total /= channels.shape[1]
    return total
