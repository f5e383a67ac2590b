"""Opening a picture as a Pillow image, and making that RGB. Nothing of Pillow's is set or registered."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageFile, TiffImagePlugin, UnidentifiedImageError
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION

from plait.errors import ConfigError, import_extra
from plait.media.cells import Undecodable

# Not all that Pillow knows: it decodes some formats as it opens them, and hands others to outside programs.
# TGA has no signature, so it comes last.
Image.init()
_FORMATS: list[str] = [
    name for name in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "PPM", "AVIF", "JPEG2000", "TGA") if name in Image.OPEN
]
_HEIF = re.compile(rb"....ftyp(he[iv][cxms]|m[is]f1)", re.DOTALL)
_JPEG_XL = (b"\xff\x0a", b"\0\0\0\x0cJXL ")


def open_picture(file: BinaryIO) -> Image.Image:
    """Reads its header alone."""
    file.seek(0)
    head = file.read(12)
    file.seek(0)
    if head.startswith(tuple(TiffImagePlugin.PREFIXES)):
        return _Tiff(file)
    if head.startswith(_JPEG_XL):
        return _JpegXl(file)
    try:
        return Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        if not _HEIF.match(head):
            known = ", ".join([*_FORMATS, "TIFF", "HEIF"])
            raise Undecodable(f"it does not start as a picture in {known} or JPEG XL does.") from None
    file.seek(0)
    image: Image.Image = import_extra("pi_heif", "images").HeifImageFile(file)
    return image


def load_png(image: Any, file: BinaryIO) -> None:
    """Pillow leaves the last rows black if their data is missing. So the last pixel is marked, to see if it is set."""
    last = (image.width - 1, max(0, image.height - 1 - (image.height % 2 if image.info.get("interlace") else 0)))
    for mark in 173, 0:  # it may happen to be the first
        image = image if mark else open_picture(file)
        ImageFile.ImageFile.load_prepare(image)  # which makes room for the pixels
        image.im.putpixel(last, mark)
        before = image.im.getpixel(last)
        image.load()
        if image.im.getpixel(last) != before:
            return
    raise Undecodable("it is cut short: its data ends before its last row.")


def load_jpeg_2000(image: Image.Image, file: BinaryIO) -> Image.Image:
    """Pillow makes white grey if it has under 8 bits. In colour of more, it rounds white up to 256, which is black."""
    file.seek(0)
    data = file.read()
    bits = data[data.index(b"\xff\x4f\xff\x51") + 42] % 128 + 1  # of the first channel, in the header of the pixels
    if bits < 8 and image.mode not in ("P", "PA"):
        return image.point(lambda value: (value >> 8 - bits) * 255 // (2**bits - 1))
    if bits <= (16 if image.mode == "I;16" else 8) or image.mode in ("P", "PA"):
        return image
    if image.mode == "CMYK":
        raise Undecodable("it is CMYK of more than 8 bits, which plait does not read. Decode it in a map.")
    av = import_extra("av", "audio")
    codec = av.CodecContext.create("jpeg2000", "r")
    codec.thread_count, codec.options = 1, {"max_pixels": str((image.width + 64) * image.height), "strict": "1"}
    (frame,) = codec.decode(av.Packet(data))
    return Image.fromarray((frame.to_ndarray(format="rgba64le") >> 8).astype(np.uint8))


def png_chunks(png: bytes) -> Iterator[tuple[bytes, int, int]]:
    """The name of each, and where it starts and stops."""
    at, name = 8, b""
    while at < len(png) and name not in (b"IEND", bytes(4)):
        start, at = at, at + 12 + int.from_bytes(png[at : at + 4], "big")
        yield (name := png[start + 4 : start + 8]), start, at


def without_chunks(png: bytes, names: tuple[bytes, ...]) -> BinaryIO:
    return io.BytesIO(png[:8] + b"".join(png[start:stop] for name, start, stop in png_chunks(png) if name not in names))


class _Tiff(TiffImagePlugin.TiffImageFile):
    """Pillow reads grey of 12 or 16 bits as if 0 were black, and opens only some such files."""

    bits, zero_is_white = 16, False

    def _setup(self) -> None:
        tags, prefix = self.tag_v2, self.tag_v2.prefix
        if tags.get(BITSPERSAMPLE) in ((12,), (16,)) and tags.get(PHOTOMETRIC_INTERPRETATION, 1) in (0, 1):
            self.bits, self.zero_is_white = tags[BITSPERSAMPLE][0], tags.get(PHOTOMETRIC_INTERPRETATION) == 0
            tags[PHOTOMETRIC_INTERPRETATION] = 1
        tags._prefix = b"II" if self.bits == 12 else prefix  # 12 bits are packed alike in both byte orders
        super()._setup()
        tags._prefix = prefix


class _JpegXl(ImageFile.ImageFile):
    format = "JPEG XL"

    def _open(self) -> None:
        assert self.fp
        if not find_spec("pylibjxl"):
            raise ConfigError('JPEG XL needs Python 3.11 to 3.14, and there: pip install "plait[images]"')
        self._library, self._data = import_extra("pylibjxl", "images"), self.fp.read()
        header = self._library.probe(self._data)
        self._size, self._mode = (header["width"], header["height"]), ("L", "LA", "RGB", "RGBA")[header["channels"] - 1]

    def load(self) -> Any:
        if self._data:
            self.im, self._data = Image.fromarray(self._library.decode(self._data)).im, b""
        return Image.Image.load(self)


def as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):  # Pillow would clip them at 255
        values = np.asarray(image)
        grey = (values >> (image.bits if isinstance(image, _Tiff) else 16) - 8).astype(np.uint8)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        image = Image.fromarray(255 - grey if isinstance(image, _Tiff) and image.zero_is_white else grey)
    elif image.mode in ("I", "F"):
        raise Undecodable("its pixels are signed or of 32 bits, so nothing says which is white. Decode it in a map.")
    # Many TGA files have a fourth channel of zeros that stands for nothing.
    is_unused = (image.format, image.mode) == ("TGA", "RGBA") and not image.getchannel("A").getbbox()
    if image.has_transparency_data and not is_unused:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
