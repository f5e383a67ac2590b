"""The numbers that a mask's file holds. Pillow changes some of them, so that they look right as a picture."""

from __future__ import annotations

from typing import Any, BinaryIO

import numpy as np
import numpy.typing as npt
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, SAMPLEFORMAT

from plait.media.cells import Undecodable

_FORMATS = ("PNG", "TIFF", "GIF", "BMP", "PPM", "TGA", "WEBP", "JPEG", "MPO")  # the others' decoders hide their depth
_PNG_DEPTH = 24  # where it stands in the file


def values_of(image: Any, file: BinaryIO) -> npt.NDArray[Any]:
    """Whole numbers, as [height, width], or as [height, width, channels] if the file has several."""
    if image.format not in _FORMATS:
        raise Undecodable(f"a mask in {image.format} may not keep its values. Save it as PNG or TIFF.")
    if image.mode == "1":
        return np.asarray(image)
    largest, values = _largest(image, file), np.asarray(image)
    if image.mode == "F":
        if not ((values == values.round()) & (abs(values) < 2.0**63)).all():
            raise Undecodable("a mask holds whole numbers, and this has others. Scale them, say to millimetres.")
        return values
    if values.dtype == np.uint8 and largest > 255:
        raise Undecodable("it has several channels of over 8 bits, which plait cannot keep. Save each as a mask.")
    if image.format == "TIFF":
        is_signed = image.tag_v2.get(SAMPLEFORMAT, (1,))[0] == 2
        if image.mode == "L" and image.tag_v2.get(PHOTOMETRIC_INTERPRETATION, 0) == 0:  # Pillow has inverted it
            values = 255 - values
        if image.mode in ("L", "I"):  # Pillow takes all of the first for unsigned, and all of the second for signed
            values = values.view(f"{'i' if is_signed else 'u'}{values.itemsize}")
    stretched_to = 255 if largest <= 255 else 65535 if image.format == "PPM" else largest
    if largest != stretched_to and image.mode != "P":
        values = np.round(values * (largest / stretched_to))
    return values


def _largest(image: Any, file: BinaryIO) -> int:
    """The largest value that the file has room for. A PPM says it only until it is loaded."""
    if image.format == "PPM" and image.tile[0].codec_name != "raw":
        return int(image.tile[0].args[-1])
    if image.format == "PNG":
        file.seek(_PNG_DEPTH)
        return (1 << file.read(1)[0]) - 1
    if image.format == "TIFF":
        return (1 << int(image.tag_v2[BITSPERSAMPLE][0])) - 1
    return 65535 if image.mode == "I" else 255
