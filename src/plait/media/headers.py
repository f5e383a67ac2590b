"""What a media file is, by its header alone. It needs Pillow or soundfile only to say more than the file's size."""

from __future__ import annotations

import io
import warnings
from contextlib import suppress


def picture_formats() -> list[str]:
    """Not all that Pillow knows: it decodes some formats as it opens them, and hands others to outside programs."""
    from PIL import Image

    Image.init()
    return [name for name in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF") if name in Image.OPEN]


def header_of(data: bytes) -> str | None:
    """Such as "JPEG 640 x 480". None if no library that is installed can tell, for whatever reason."""
    for read in _picture, _recording:
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Pillow warns of large pictures, but none is decoded here
            return read(io.BytesIO(data))
    return None


def _picture(file: io.BytesIO) -> str:
    from PIL import Image

    with Image.open(file, formats=picture_formats()) as image:
        return f"{image.format} {image.width} x {image.height}"


def _recording(file: io.BytesIO) -> str:
    import soundfile

    with soundfile.SoundFile(file) as sound:
        length = f" {sound.frames / sound.samplerate:,.2f} s" if sound.frames < 2**63 - 1 else ""
        channels = {1: "mono", 2: "stereo"}.get(sound.channels, f"{sound.channels} channels")
        return f"{sound.format}{length} at {sound.samplerate:,} Hz, {channels}"
