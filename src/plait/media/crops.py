"""Which part of a picture is kept. Stored states rely on these boxes, as they do on the order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from plait.media.cells import Undecodable

_TRIES = 10
SCALE, _RATIO = (0.08, 1.0), (3 / 4, 4 / 3)  # the defaults of torchvision's RandomResizedCrop
DRAWS = 2 * _TRIES + 2  # that `random_box` takes

Sides = tuple[int, int]  # height, width


class Box(NamedTuple):
    top: float
    left: float
    height: float
    width: float

    def moved(self, old: Sides, new: Sides) -> Box:
        """The same part of a picture that has other sides."""
        return Box(*(each * new[at % 2] / old[at % 2] for at, each in enumerate(self)))


class Cut(NamedTuple):
    """The part that was kept of a picture. A JPEG that is decoded at a reduced scale is cut up to a few pixels off."""

    asked: Box
    kept: Box


class View:
    """The crop and flip of one row. The first picture of each shape sets the crop for all others of that shape."""

    _must_share, _advice = False, ""

    def __init__(
        self, crop: str | None, scale: tuple[float, float], flip: bool, draws: Sequence[float], is_shared: bool
    ) -> None:
        self._crop, self._scale, self._draws, self.flip = crop, scale, draws, flip
        self.is_shared = is_shared  # whether the row may have several files, so that its cuts must be kept
        self.cuts: dict[Sides, Cut] = {}  # by the sides of the pictures so far

    def next_column(self, has_masks: bool) -> None:
        """The pictures of one cell may be unrelated. A mask, or a crop of another column, must fit one of them."""
        self._must_share = bool(self.cuts) and (has_masks or self._crop is not None)
        self._advice = "" if has_masks else " If they are unrelated, decode each column in a call of its own."

    def box(self, sides: Sides, ratio: float) -> Box:
        """For the first picture of a shape. `ratio` is that of the width to the height that it is resized to."""
        if self._crop == "random":
            return random_box(*sides, self._scale, self._draws)
        return center_box(*sides, ratio) if self._crop else Box(0, 0, *sides)

    def shared(self, sides: Sides) -> Cut | None:
        """The cut of an earlier picture of this shape, in the pixels of one with these sides."""
        if not self.cuts or sides in self.cuts:
            return self.cuts.get(sides)
        for other, cut in self.cuts.items():
            if _same_shape(sides, other):
                return Cut(cut.asked.moved(other, sides), cut.kept.moved(other, sides))
        if self._must_share:
            height, width = first = next(iter(self.cuts))
            turned = " One of them may lack the other's EXIF orientation." if _same_shape(sides[::-1], first) else ""
            raise Undecodable(
                f"it has {sides[1]:,} x {sides[0]:,} pixels, and the row's picture has {width:,} x {height:,}, which "
                f"is another shape, so they cannot be aligned.{turned}{self._advice}"
            )
        return None


def _same_shape(first: Sides, second: Sides) -> bool:
    """Whether one is the other at another scale, with its sides rounded to whole pixels, and by less than a tenth."""
    if first[0] == second[0] or first[1] == second[1]:
        return first == second
    less, more = sorted((first[0] * second[1], first[1] * second[0]))
    return more - less < min(max(*first, *second), more / 10)


def center_box(height: int, width: int, ratio: float) -> Box:
    """The largest box in the middle whose width is `ratio` times its height."""
    rows, columns = min(height, max(1, round(width / ratio))), min(width, max(1, round(height * ratio)))
    return Box((height - rows) // 2, (width - columns) // 2, rows, columns)


def random_box(height: int, width: int, scale: tuple[float, float], draws: Sequence[float]) -> Box:
    """The first of ten boxes of random area and shape that fits, at a random place. `draws` lie in [0, 1)."""
    for at in range(2, DRAWS, 2):
        area = height * width * (scale[0] + draws[at] * (scale[1] - scale[0]))
        ratio = _RATIO[0] * (_RATIO[1] / _RATIO[0]) ** draws[at + 1]
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            return Box(int(draws[0] * (height - rows + 1)), int(draws[1] * (width - columns + 1)), rows, columns)
    return center_box(height, width, min(max(width / height, _RATIO[0]), _RATIO[1]))


@lru_cache(2**14)
def nearest(sizes: tuple[Sides, ...], height: int, width: int) -> Sides:
    """The size whose shape is most like that of a picture; of several such, the nearest in area."""

    def distance(size: Sides) -> tuple[Fraction, ...]:
        ratios = Fraction(size[0] * width, size[1] * height), Fraction(size[0] * size[1], height * width)
        return tuple(max(ratio, 1 / ratio) for ratio in ratios)

    return min(sizes, key=distance)
