"""A part of a recording: the samples that the whole has there, with as little reading as its format allows.

Ogg, Opus and MP3 are decoded from a little before the segment, and libmpg123 may print harmless lines after that seek.
M4A and the like are decoded from the start, since a seek gives other samples.
"""

from __future__ import annotations

import io
import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import av
import numpy as np
import soundfile
import soxr

from plait.io.file import KIB
from plait.io.read_ahead import ReadAhead
from plait.media import audio
from plait.media.audio import Limit, Samples
from plait.media.cells import Undecodable, opened
from plait.media.containers import mp3, parts_of
from plait.media.containers.parts import Part
from plait.media.headers import length_of, open_with_ffmpeg

EXCESS = 0.1  # seconds by which a segment may pass the end, since manifests round their numbers
_SMALL = 128 * KIB  # such a file is read whole, and so is checked for cuts too
_SEEKABLE = (b"RIFF", b"RF64", b"riff", b"FORM", b"caff", b".snd", b"NIST", b"fLaC", b"OggS")  # how such files begin
_FILTER = 256  # samples at the lower rate. The resampler looks less far than that to either side.
_RUN_UP = {"OPUS": 1.0, "VORBIS": 0.2, "MPEG_LAYER_III": 1.0, "MPEG_LAYER_II": 0.2, "MPEG_LAYER_I": 0.2}  # seconds
_LAST_PAGE = 255 * 4096  # the most samples in a page of Vorbis. libsndfile lands wrongly if it seeks into the last one.
_NOTHING: Samples = np.empty(0, np.float32)


class Segment(NamedTuple):
    offset: float  # in seconds
    duration: float | None  # None for all that follows

    def bounds(self, rate: int, max_seconds: float) -> tuple[int, int]:
        """In samples. Without a duration, it stops where the recording is seen to be too long."""
        start = round(self.offset * rate)
        return start, start + (int(max_seconds * rate) + 1 if self.duration is None else round(self.duration * rate))


class _Run(NamedTuple):
    """A stretch of a file that has one rate. Most files are one."""

    rate: int
    # Given a start and a stop, the samples between them, and that stop or, if it is sooner, the run's end.
    take: Callable[[int, int], tuple[Samples, int]]


class _Sound(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """Otherwise soundfile seeks again after each read, which in FLAC is a search through the file."""
        return False


def decode(cell: Any, segment: Segment, sample_rate: int | None, max_seconds: float) -> tuple[Samples, int]:
    """Like `audio.decode`."""
    with opened(cell) as file:
        Limit(max_seconds).check_seconds(segment.duration or 0)
        # A header knows nothing of recordings that were joined to the first, so only the whole file shows the end.
        if segment.duration is not None and file.seek(0, os.SEEK_END) > _SMALL and (sound := _seekable(file)):
            with sound:
                if (length := length_of(sound)) and _end(segment) <= length / sound.samplerate + EXCESS:
                    run = _Run(sound.samplerate, partial(_take, sound, length, max_seconds, file))
                    return _cut([run], segment, sample_rate, max_seconds)
        file.seek(0)
        with closing(_runs(parts_of(file.read()), max_seconds)) as runs:
            return _cut(runs, segment, sample_rate, max_seconds)


def count_samples(cell: Any, segment: Segment, sample_rate: int | None, max_seconds: float) -> int:
    """Like `audio.count_samples`, but it reads only a header, and so counts only the first of joined recordings."""
    if segment.duration is not None and sample_rate:
        return round(segment.duration * sample_rate)
    with opened(cell) as file:
        is_mp3 = mp3.states_length(file.read(8 * KIB), file.seek(0, os.SEEK_END))
        if sound := _seekable(file, is_mp3):
            with sound:
                length, rate = sound.frames if is_mp3 else length_of(sound), sample_rate or sound.samplerate
                if length and segment.duration is not None:
                    return round(segment.duration * rate)
                if length:
                    return max(0, int(-(-length * rate // sound.samplerate)) - round(segment.offset * rate))
    if segment == (0, None):
        return audio.count_samples(cell, sample_rate, max_seconds)
    return len(decode(cell, segment, sample_rate, max_seconds)[0])


def _end(segment: Segment) -> float:
    return segment.offset + (segment.duration or 0)


def _seekable(file: BinaryIO, of_any_format: bool = False) -> Any:
    """The file opened by libsndfile, if it can go to any sample without reading those before. Otherwise None."""

    def sound() -> Any:
        file.seek(0)
        with suppress(soundfile.LibsndfileError):
            return _Sound(file.name if isinstance(file, io.BufferedReader) else file)  # by name, it needs no Python
        return None

    file.seek(0)
    if file.read(4) not in _SEEKABLE and not of_any_format:
        return None
    return file.without_waiting(sound) if isinstance(file, ReadAhead) else sound()  # soundfile opens one at a time


def _cut(runs: Iterable[_Run], segment: Segment, rate: int | None, max_seconds: float) -> tuple[Samples, int]:
    pieces, passed = [], 0  # the samples of earlier runs, at `rate`
    for own, take in runs:
        rate = rate or own
        start, stop = (max(0, each - passed) for each in segment.bounds(rate, max_seconds))
        if own == rate:
            samples, reached = take(start, stop)
        else:
            # It starts on a sample that both rates have, so that its new samples fall where those of the whole do.
            step, margin = own // math.gcd(own, rate), _FILTER * -(-own // rate)
            low = max(0, start * own // rate - margin) // step * step
            samples, reached = take(low, stop * own // rate + margin)
            first, reached = low * rate // own, int(reached * rate / own + 0.5)
            samples = soxr.resample(samples, own, rate)[start - first : stop - first] if len(samples) else samples
        pieces.append(samples)
        passed += reached
        if reached >= stop:
            break
    if not rate:
        raise Undecodable("it holds no sound.")
    samples = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
    start, stop = segment.bounds(rate, max_seconds)
    if start == stop:
        raise Undecodable(f"a segment of {segment.duration:g} seconds holds no sound.")
    if segment.duration is None:
        Limit(max_seconds).add(len(samples), 1, rate)
    if start >= passed or (segment.duration is not None and stop - passed > EXCESS * rate + 1):
        to = "" if segment.duration is None else f" to {_end(segment):,.3f}"
        raise Undecodable(
            f"the segment from {segment.offset:,.3f}{to} seconds passes the recording's end, at {passed / rate:,.3f}."
        )
    return samples, rate


def _runs(parts: list[Part], max_seconds: float) -> Generator[_Run, None, None]:
    """Each part goes to the library that would decode all of it."""
    for part in parts:
        sound = None if part.samples else _seekable(file := io.BytesIO(part.data), of_any_format=True)
        if sound:
            with sound:
                if (length := length_of(sound, part)) is not None or sound.format == "MP3":
                    yield _Run(sound.samplerate, partial(_take, sound, length, max_seconds, file))
                    continue
        with open_with_ffmpeg(part.data) as container:
            yield from (_Run(rate, partial(_take_frames, frames)) for rate, frames in audio.ffmpeg_runs(container))


def _take(
    sound: Any, length: int | None, max_seconds: float, file: BinaryIO, start: int, stop: int
) -> tuple[Samples, int]:
    """`length` is None where libsndfile only guesses it."""
    if start >= (stop := min(stop, sound.frames)):
        return _NOTHING, stop
    Limit(max_seconds).add(min(stop - start, int(max_seconds * sound.samplerate)), sound.channels, sound.samplerate)
    # A lossy decoder needs some of what came before. A few old codecs cannot seek at all.
    first = max(0, start - int(_RUN_UP.get(sound.subtype, 0) * sound.samplerate))
    first = min(first, max(0, sound.frames - _LAST_PAGE)) if sound.subtype == "VORBIS" else first
    first = first if soundfile.SoundFile.seekable(sound) else 0
    with audio.as_damage():
        if first:
            sound.seek(first)
        if isinstance(file, ReadAhead):
            file.expect(file.tell(), file.size * (stop - first) // sound.frames)
        channels = audio.read(sound, stop - first)
    if first + len(channels) < stop and length is not None:
        raise Undecodable(f"it is cut short or damaged: it has {first + len(channels):,} of its {length:,} samples.")
    return audio.mean(channels[start - first :]), first + len(channels)


def _take_frames(frames: Iterator[Any], start: int, stop: int) -> tuple[Samples, int]:
    """It decodes from the beginning: AAC draws noise from a generator whose state no seek could restore."""
    converter, arrays, at = av.AudioResampler("flt"), [_NOTHING], 0
    with audio.as_damage():
        for frame in frames:
            if at + frame.samples > start:
                arrays.append(audio.frame_samples(converter, frame)[max(0, start - at) : stop - at])
            if (at := at + frame.samples) >= stop:
                break
    return np.concatenate(arrays), min(at, stop)
