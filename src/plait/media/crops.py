"""Which part of a picture is kept. Stored states rely on these boxes, as they do on the order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

_TRIES = 10
_AREA, _RATIO = (0.08, 1.0), (3 / 4, 4 / 3)  # the defaults of torchvision's RandomResizedCrop
DRAWS = 2 * _TRIES + 2  # that `random_box` takes


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int


def center_box(height: int, width: int, ratio: float) -> Box:
    """The largest box in the middle whose width is `ratio` times its height."""
    rows, columns = min(height, max(1, round(width / ratio))), min(width, max(1, round(height * ratio)))
    return Box((height - rows) // 2, (width - columns) // 2, rows, columns)


def random_box(height: int, width: int, draws: Sequence[float]) -> Box:
    """The first of ten boxes of random area and shape that fits, at a random place. `draws` lie in [0, 1)."""
    for at in range(2, DRAWS, 2):
        area = height * width * (_AREA[0] + draws[at] * (_AREA[1] - _AREA[0]))
        ratio = _RATIO[0] * (_RATIO[1] / _RATIO[0]) ** draws[at + 1]
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            return Box(int(draws[0] * (height - rows + 1)), int(draws[1] * (width - columns + 1)), rows, columns)
    return center_box(height, width, min(max(width / height, _RATIO[0]), _RATIO[1]))


@lru_cache(2**14)
def nearest(sizes: tuple[tuple[int, int], ...], height: int, width: int) -> tuple[int, int]:
    """The size whose shape is most like that of a picture; of several such, the nearest in area."""

    def distance(size: tuple[int, int]) -> tuple[Fraction, ...]:
        ratios = Fraction(size[0] * width, size[1] * height), Fraction(size[0] * size[1], height * width)
        return tuple(max(ratio, 1 / ratio) for ratio in ratios)

    return min(sizes, key=distance)
