"""Pictures and masks to arrays. simplejpeg decodes JPEG, and Pillow all else. Pillow also reads all metadata."""

from __future__ import annotations

import math
import threading
from typing import Any, BinaryIO

import numpy as np
import numpy.typing as npt
from cykooz_resizer import CropBox, FilterType, ImageData, PixelType, ResizeAlg, ResizeOptions, Resizer
from PIL import ExifTags, Image

from plait.media import jpeg, wiped
from plait.media.cells import Undecodable, opened
from plait.media.crops import Box, Cut, Sides, View
from plait.media.masks import values_of
from plait.media.pictures import as_rgb, load_jpeg_2000, load_png, open_picture, without_chunks

Pixels = npt.NDArray[np.uint8]  # [height, width, 3]

# By EXIF orientation: whether the axes swap, and then the steps along the rows and the columns.
_TURNS = {2: (0, 1, -1), 3: (0, -1, -1), 4: (0, -1, 1), 5: (1, 1, 1), 6: (1, 1, -1), 7: (1, -1, -1), 8: (1, -1, 1)}
# Pillow refuses a PNG whose colour profile or texts are large. The texts go last, since one may hold its orientation.
_LARGE_CHUNKS = ((b"iCCP",), (b"iCCP", b"zTXt", b"iTXt", b"tEXt"))
_ROOM_TO_RESIZE = 8192 * 8192  # pixels, or max_pixels if that is more
_BILINEAR = ResizeOptions(ResizeAlg.convolution(FilterType.bilinear))  # a convolution antialiases


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.resizer = Resizer()  # it keeps its buffers, and making those costs more than a resize


_thread = _OfThread()


def decode(cell: Any, max_pixels: int, view: View) -> Pixels:
    with opened(cell) as file:
        picture = _Picture(file, max_pixels)
        pixels = picture.pixels()
    if view.is_shared:
        whole = Box(0, 0, *picture.sides)
        view.cuts[picture.sides] = Cut(whole, whole)
    return np.require(pixels[:, ::-1] if view.flip else pixels, requirements=["C", "W"])


def decode_mask(cell: Any, max_pixels: int, view: View, size: Sides | None) -> npt.NDArray[np.int64]:
    """Each pixel of the result has the value that lies under its middle."""
    with opened(cell) as file:
        picture = _Picture(file, max_pixels)
        shared, values = view.shared(picture.sides), picture.values()
    if size:
        box = shared.kept if shared else view.box(picture.sides, size[1] / size[0])
        for axis, (start, length) in enumerate([(box.top, box.height), (box.left, box.width)]):
            middles = start + (np.arange(size[axis]) + 0.5) * length / size[axis]
            values = values.take(middles.astype(np.intp), axis, mode="clip")
    return (values[:, ::-1] if view.flip else values).astype(np.int64, order="C")


def sides_of(cell: Any, max_pixels: int) -> Sides:
    """The height and width of the upright picture, by its header."""
    with opened(cell) as file:
        return _Picture(file, max_pixels, header_only=True).sides


def decode_into(cell: Any, max_pixels: int, view: View, out: Pixels) -> None:
    """Crops the picture and resizes it to fill `out`."""
    rows, columns, _ = out.shape
    with opened(cell) as file:
        picture = _Picture(file, max_pixels)
        shared = view.shared(picture.sides)
        box = shared.asked if shared else view.box(picture.sides, columns / rows)
        # A resize stretches one side first, and has a table for each. It ends the process if it runs out of memory.
        between = max(box.width * max(rows, 16), box.height * max(columns, 16))
        if between > max(max_pixels, _ROOM_TO_RESIZE, rows * columns):
            raise Undecodable(
                f"it is too long and thin: resizing {box.width:,.0f} x {box.height:,.0f} pixels to {columns:,} x "
                f"{rows:,} takes room for {between:,.0f}, more than max_pixels={max_pixels:,}."
            )
        pixels = picture.pixels(spare=int(min(box.height // rows, box.width // columns)))
    if shared:
        part, options = _around(pixels, picture.to_decoded(shared.kept))
    else:
        scale = max(pixels.shape[:2]) / max(picture.sides)
        top, left, height, width = [round(each * scale) for each in box]
        part, options = pixels[top : top + height, left : left + width], _BILINEAR
    if view.is_shared:
        view.cuts[picture.sides] = shared or Cut(box, picture.from_decoded(top, left, *part.shape[:2]))
    resized = ImageData(columns, rows, PixelType.U8x3)
    _thread.resizer.resize(ImageData(part.shape[1], part.shape[0], PixelType.U8x3, part.tobytes()), resized, options)
    result = np.frombuffer(resized.get_buffer(), np.uint8).reshape(out.shape)
    if view.flip:
        for channel in range(3):  # six times as fast as all three at once
            out[:, :, channel] = result[:, ::-1, channel]
    else:
        out[:] = result


def _around(pixels: Pixels, box: Box) -> tuple[Pixels, ResizeOptions]:
    """The pixels that a box touches, and how to resize that very box of them, whose edges may lie within pixels."""
    top, left, height, width = (round(each * 2**16) / 2**16 for each in box)  # so that their sums are exact
    rows, columns = range(math.floor(top), math.ceil(top + height)), range(math.floor(left), math.ceil(left + width))
    part = pixels[max(0, rows.start) : rows.stop, max(0, columns.start) : columns.stop]
    if part.shape[:2] != (len(rows), len(columns)):  # the last pixel of a reduced JPEG reaches past the picture's edge
        part = pixels.take(rows, 0, mode="clip").take(columns, 1, mode="clip")
    return part, ResizeOptions(_BILINEAR.resize_alg, crop_box=CropBox(left % 1, top % 1, width, height))


class _Picture:
    """A picture whose header has been read. Its sides and pixels are those after turning it upright."""

    def __init__(self, file: BinaryIO, max_pixels: int, header_only: bool = False) -> None:
        self._file, self._max_pixels, self._header_only = file, max_pixels, header_only
        self._opened: Image.Image | None = None
        # Pillow's reading of a header is a tenth of a photograph's cost, and holds the GIL.
        plain = jpeg.plain_size(file)
        if plain and plain[0] * plain[1] <= min(max_pixels, Image.MAX_IMAGE_PIXELS or max_pixels):
            self._size, self._jpeg_colors, orientation = plain, "RGB", 1
        else:
            colors = "CMYK" if self._image.mode == "CMYK" else "RGB"
            self._jpeg_colors = colors if self._image.format in ("JPEG", "MPO") else ""
            self._size, orientation = self._image.size, self._orientation()
        self._swap, self._down, self._across = _TURNS.get(orientation, (0, 1, 1))
        self.sides: Sides = self._size if self._swap else self._size[::-1]
        self._step = 1  # how many of its pixels a decoded one spans

    @property
    def _image(self) -> Image.Image:
        self._opened = self._opened or self._open()
        return self._opened

    def _open(self) -> Image.Image:
        file = self._file
        for names in _LARGE_CHUNKS:
            try:
                return self._open_within_limits(file)
            except ValueError as error:
                if "MAX_TEXT" not in str(error) and "text chunks" not in str(error):
                    raise
            file.seek(0)
            file = without_chunks(file.read(), names)
        return self._open_within_limits(file)

    def _open_within_limits(self, file: BinaryIO) -> Image.Image:
        try:
            image = open_picture(file)
        except Image.DecompressionBombError as error:
            limits = f"max_pixels={self._max_pixels:,} and PIL.Image.MAX_IMAGE_PIXELS"
            raise Undecodable(f"{error} If it is sound, it needs room under both {limits}.") from None
        width, height = image.size
        if height * width > self._max_pixels:
            raise Undecodable(f"it has {width:,} x {height:,} pixels, more than max_pixels={self._max_pixels:,}.")
        if self._header_only:
            return image
        wiped.check(image, file)
        if image.format == "PNG":  # its metadata may follow the pixels
            load_png(image, file)
        return load_jpeg_2000(image, file) if image.format == "JPEG2000" else image

    def _orientation(self) -> Any:
        if self._image.format == "TIFF":  # Pillow turns these itself
            return None
        if self._header_only and self._image.format == "PNG" and "exif" not in self._image.info:
            return None  # Pillow would decode it, to look for EXIF after the pixels
        try:
            return self._image.getexif().get(ExifTags.Base.Orientation)
        except Exception:  # damaged EXIF is common beside sound pixels
            return None

    def pixels(self, spare: int = 1) -> Pixels:
        """They may come with sides up to `spare` times shorter, where that is faster."""
        pixels = self._by_simplejpeg(spare)
        if pixels is None:
            pixels = np.asarray(as_rgb(self._image))
        return self._upright(pixels)

    def values(self) -> npt.NDArray[Any]:
        """Those of a mask."""
        self._by_simplejpeg(8)  # which reports damage
        return self._upright(values_of(self._image, self._file))

    def from_decoded(self, top: int, left: int, height: int, width: int) -> Box:
        """Where a box of the array that `pixels` gave lies in the picture."""
        step, (above, before) = self._step, self._overhang()
        return Box(top * step - above, left * step - before, height * step, width * step)

    def to_decoded(self, box: Box) -> Box:
        step, (above, before) = self._step, self._overhang()
        return Box((box.top + above) / step, (box.left + before) / step, box.height / step, box.width / step)

    def _overhang(self) -> tuple[int, int]:
        """The last row and column of a reduced JPEG reach past its edge, and turning it may put them first."""
        height, width = self.sides
        return -height % self._step if self._down < 0 else 0, -width % self._step if self._across < 0 else 0

    def _upright(self, array: npt.NDArray[Any]) -> npt.NDArray[Any]:
        return (array.swapaxes(0, 1) if self._swap else array)[:: self._down, :: self._across]

    def _by_simplejpeg(self, spare: int) -> Pixels | None:
        if not self._jpeg_colors:
            return None
        self._file.seek(0)
        if self._jpeg_colors == "CMYK":  # simplejpeg only checks it, since Pillow knows which way its inks are stored
            jpeg.decode(self._file.read(), 1, 1, "CMYK")
            return None
        factor = next(each for each in (8, 4, 2, 1) if each <= max(1, spare))
        width, height = (-(-side // factor) if factor > 1 else 0 for side in self._size)
        pixels = jpeg.decode(self._file.read(), height, width)
        self._step = 1 if pixels is None else factor
        return pixels
