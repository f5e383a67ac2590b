"""Pictures to RGB arrays. simplejpeg decodes JPEG, and Pillow all else. Pillow also reads all metadata."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np
import numpy.typing as npt
import simplejpeg
from cykooz_resizer import FilterType, ImageData, PixelType, ResizeAlg, ResizeOptions, Resizer
from PIL import ExifTags, Image, UnidentifiedImageError

from plait.media.cells import Undecodable, opened
from plait.media.crops import Box, center_box, random_box
from plait.media.headers import picture_formats

Pixels = npt.NDArray[np.uint8]  # [height, width, 3]

_FORMATS = picture_formats()
# By EXIF orientation: whether the axes swap, and then the steps along the rows and the columns.
_TURNS = {2: (0, 1, -1), 3: (0, -1, -1), 4: (0, -1, 1), 5: (1, 1, 1), 6: (1, 1, -1), 7: (1, -1, -1), 8: (1, -1, 1)}
# JPEG's markers. The plain segments are the frame and its tables, comments, and each APPn but APP1, which has metadata.
_START, _SCAN = b"\xff\xd8", b"\xff\xda"
_PLAIN_SEGMENTS = {bytes([0xFF, code]) for code in (0xC0, 0xC1, 0xC2, 0xC4, 0xDB, 0xDD, 0xE0, *range(0xE2, 0xF0), 0xFE)}
_BILINEAR = ResizeOptions(ResizeAlg.convolution(FilterType.bilinear))  # a convolution antialiases


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.resizer = Resizer()  # it keeps its buffers, and making those costs more than a resize


_thread = _OfThread()


def decode(cell: Any, max_pixels: int, flip: bool) -> Pixels:
    with opened(cell) as file:
        pixels = _Picture(file, max_pixels).pixels()
    return np.require(pixels[:, ::-1] if flip else pixels, requirements=["C", "W"])


def decode_into(cell: Any, max_pixels: int, flip: bool, crop: str | None, draws: Sequence[float], out: Pixels) -> None:
    """Crops the picture and resizes it to fill `out`."""
    rows, columns, _ = out.shape
    with opened(cell) as file:
        picture = _Picture(file, max_pixels)
        height, width = picture.height, picture.width
        if crop == "random":
            box = random_box(height, width, draws)
        else:
            box = center_box(height, width, columns / rows) if crop else Box(0, 0, height, width)
        pixels = picture.pixels(spare=min(box.height // rows, box.width // columns))
    scale = max(pixels.shape[:2]) / max(height, width)
    top, left, height, width = (round(each * scale) for each in box)
    part = pixels[top : top + height, left : left + width]
    resized = ImageData(columns, rows, PixelType.U8x3)
    _thread.resizer.resize(ImageData(part.shape[1], part.shape[0], PixelType.U8x3, part.tobytes()), resized, _BILINEAR)
    result = np.frombuffer(resized.get_buffer(), np.uint8).reshape(out.shape)
    if flip:
        for channel in range(3):  # six times as fast as all three at once
            out[:, :, channel] = result[:, ::-1, channel]
    else:
        out[:] = result


class _Picture:
    """A picture whose header has been read. Its sides and pixels are those after turning it upright."""

    def __init__(self, file: BinaryIO, max_pixels: int) -> None:
        self._file, self._max_pixels = file, max_pixels
        self._opened: Image.Image | None = None
        # Pillow's reading of a header is a tenth of a photograph's cost, and holds the GIL.
        plain = _size_of_plain_jpeg(file)
        if plain and plain[0] * plain[1] <= min(max_pixels, Image.MAX_IMAGE_PIXELS or max_pixels):
            self._size, self._is_rgb_jpeg, orientation = plain, True, 1
        else:
            self._is_rgb_jpeg = self._image.format in ("JPEG", "MPO") and self._image.mode != "CMYK"
            self._size, orientation = self._image.size, self._orientation()
        self._swap, self._down, self._across = _TURNS.get(orientation, (0, 1, 1))
        self.height, self.width = self._size if self._swap else self._size[::-1]

    @property
    def _image(self) -> Image.Image:
        self._opened = self._opened or self._open()
        return self._opened

    def _open(self) -> Image.Image:
        try:
            image = Image.open(self._file, formats=_FORMATS)
        except UnidentifiedImageError:
            raise Undecodable(f"it does not start as a picture in {', '.join(_FORMATS)} does.") from None
        except Image.DecompressionBombError as error:
            limits = f"max_pixels={self._max_pixels:,} and PIL.Image.MAX_IMAGE_PIXELS"
            raise Undecodable(f"{error} If it is sound, it needs room under both {limits}.") from None
        width, height = image.size
        if height * width > self._max_pixels:
            raise Undecodable(f"it has {width:,} x {height:,} pixels, more than max_pixels={self._max_pixels:,}.")
        return image

    def _orientation(self) -> Any:
        if self._image.format == "TIFF":  # Pillow turns these itself
            return None
        if self._image.format == "PNG":  # its EXIF may follow the pixels, and damage to those must not be hidden below
            self._image.load()
        try:
            return self._image.getexif().get(ExifTags.Base.Orientation)
        except Exception:  # damaged EXIF is common beside sound pixels
            return None

    def pixels(self, spare: int = 1) -> Pixels:
        """They may come with sides up to `spare` times shorter, where that is faster."""
        pixels = self._by_simplejpeg(spare)
        if pixels is None:
            pixels = np.asarray(_as_rgb(self._image))
        return (pixels.swapaxes(0, 1) if self._swap else pixels)[:: self._down, :: self._across]

    def _by_simplejpeg(self, spare: int) -> Pixels | None:
        if not self._is_rgb_jpeg:
            return None
        factor = next(each for each in (8, 4, 2, 1) if each <= max(1, spare))
        width, height = (-(-side // factor) if factor > 1 else 0 for side in self._size)
        self._file.seek(0)
        try:
            pixels: Pixels = simplejpeg.decode_jpeg(self._file.read(), min_height=height, min_width=width)
        except ValueError as error:
            if "premature end" in str(error).lower():
                raise Undecodable(f"it is cut short or damaged ({error}).") from None
            return None  # simplejpeg also refuses harmless flaws, such as stray bytes between segments
        return pixels


def _size_of_plain_jpeg(file: BinaryIO) -> tuple[int, int] | None:
    """The width and height of a gray or color JPEG that has no EXIF or XMP, either of which might turn it."""
    if file.read(2) != _START:
        return None
    while (marker := file.read(2)) in _PLAIN_SEGMENTS and (length := int.from_bytes(file.read(2), "big")) >= 2:
        file.seek(length - 2, os.SEEK_CUR)
    if marker == _SCAN:
        file.seek(0)
        with suppress(ValueError, KeyError):  # the latter for a sampling that it has no name for, such as 4:4:1
            height, width, colorspace, _ = simplejpeg.decode_jpeg_header(file.read())
            return (width, height) if colorspace in ("Gray", "YCbCr", "RGB") else None
    return None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):  # Pillow would clip them at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise Undecodable("its pixels are signed or of 32 bits, so nothing says which is white. Decode it in a map.")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
