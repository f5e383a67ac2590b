"""Small copies of decoded pictures. They are encoded here from pixels, so no byte of a user's file enters the page."""

from __future__ import annotations

import base64
import io
from importlib.util import find_spec

import numpy as np

from plait.analysis.report.markup import Markup, tag
from plait.analysis.values import Summary

_SIDE, _MOST_IN_A_ROW = 128, 4


def thumbnails(summaries: list[Summary]) -> list[Markup]:
    """Of a row's first few pictures, if Pillow is installed."""
    pictures = [each for each in summaries if _is_picture(each.array)][:_MOST_IN_A_ROW]
    return list(map(_thumbnail, pictures)) if pictures and find_spec("PIL") else []


def _is_picture(array: object) -> bool:
    return isinstance(array, np.ndarray) and array.dtype == np.uint8 and array.shape[2:] == (3,) and array.size > 0


def _thumbnail(picture: Summary) -> Markup:
    from PIL import Image

    image, file = Image.fromarray(picture.array), io.BytesIO()
    image.thumbnail((_SIDE, _SIDE))
    image.save(file, "JPEG", quality=85)
    source = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return tag("img", src=source, alt=picture, width=image.width, height=image.height)
