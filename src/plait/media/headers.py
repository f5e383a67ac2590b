"""Opening a media file, and what it is by its header alone. Each library is imported only when a file needs it."""

from __future__ import annotations

import io
import warnings
from contextlib import suppress
from typing import Any

from plait.media.cells import Undecodable
from plait.media.containers import parts_of
from plait.media.containers.parts import Part

# FFmpeg also knows playlists and the like, which name other files and hosts. It may read the given bytes alone.
_ONLY_THESE_BYTES = {
    "format_whitelist": "aac,aiff,asf,au,caf,flac,matroska,mov,mp3,nistsphere,ogg,w64,wav",
    "protocol_whitelist": "none",
}
_NO_PICTURES = {"max_pixels": "1"}  # or opening would decode a cover or a video's frame, of any size


def open_with_ffmpeg(data: bytes) -> Any:
    """A container of PyAV's that has sound."""
    import av

    try:
        container = av.open(
            io.BytesIO(data), options=_NO_PICTURES, container_options=_ONLY_THESE_BYTES, metadata_errors="replace"
        )
    except av.FFmpegError as error:
        if isinstance(error, MemoryError):
            raise
        raise Undecodable("it is cut short or damaged, or in no format of sound that plait reads.") from None
    if not container.streams.audio:
        container.close()
        raise Undecodable("it holds no sound.")
    return container


def length_of(sound: Any, part: Part | None = None) -> int | None:
    """The samples in each channel of an open SoundFile. None where libsndfile does not know, or only guesses."""
    if part and part.samples:
        return part.samples
    is_guess = sound.subtype.startswith("MPEG") and not (part and part.has_length_frame)
    return None if is_guess or sound.frames == 2**63 - 1 else int(sound.frames)


def header_of(data: bytes) -> str | None:
    """Such as "JPEG 640 x 480". None if no library that is installed can tell, for whatever reason."""
    for read in _picture, _recording, _other_recording:
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Pillow warns of large pictures, but none is decoded here
            return read(data)
    return None


def _picture(data: bytes) -> str:
    from plait.media.pictures import open_picture

    with open_picture(io.BytesIO(data)) as image:
        return f"{image.format} {image.width} x {image.height}"


def _recording(data: bytes) -> str:
    import soundfile

    seconds, parts = 0.0, parts_of(data)
    for part in reversed(parts):
        with soundfile.SoundFile(io.BytesIO(part.data)) as sound:
            length = length_of(sound, part)
            seconds += float("nan") if length is None else length / sound.samplerate
    return _described(sound.format, seconds if seconds >= 0 else None, sound.samplerate, sound.channels)


def _other_recording(data: bytes) -> str:
    with open_with_ffmpeg(data) as container:
        stream = container.streams.audio[0]
        seconds = float(stream.duration * stream.time_base) if stream.frames else None
        return _described(stream.codec_context.name.upper(), seconds, stream.rate, stream.layout.nb_channels)


def _described(format: str, seconds: float | None, rate: int, channels: int) -> str:
    length = "" if seconds is None else f" {seconds:,.2f} s"
    layout = {1: "mono", 2: "stereo"}.get(channels, f"{channels} channels")
    return f"{format}{length} at {rate:,} Hz, {layout}"
