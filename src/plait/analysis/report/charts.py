"""The report's charts, as SVG."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from plait.analysis.report.markup import Markup, tag
from plait.core import SourcePath, name_of
from plait.order.hashing import Ints
from plait.plan.form import Form

Paint = Callable[[str], str]  # a source's colour
Ticks = Iterable[tuple[float, str]]  # from 0 to 1 along an axis

_WIDTH = 520
_LETTER = 7.3  # the width of one letter, at 12px monospace


def short(number: float) -> str:
    power = min(4, int(math.log10(max(1, number)) // 3))
    return f"{number / 1000**power:.3g}{['', 'k', 'M', 'B', 'T'][power]}"


def _label(text: str, letters: int) -> str:
    return text if len(text) <= letters else text[: letters - 1] + "…"


def _svg(title: str, width: float, height: float, parts: Iterable[Markup]) -> Markup:
    return tag("svg", *parts, viewBox=f"0 0 {width:.0f} {height:.0f}", role="img", aria_label=title)


@dataclass(frozen=True)
class _Frame:
    """A plotting area, whose coordinates go from 0 to 1."""

    width: float = _WIDTH
    height: float = 200

    def x(self, share: float) -> float:
        return 42 + share * (self.width - 60)

    def y(self, share: float) -> float:
        return 10 + (1 - share) * (self.height - 48)

    def points(self, points: Iterable[tuple[float, float]]) -> str:
        return " ".join(f"{self.x(x):.1f},{self.y(y):.1f}" for x, y in points)

    def chart(self, title: str, xs: Ticks, ys: Ticks, unit: str, marks: Iterable[Markup]) -> Markup:
        parts = []
        for y, text in ys:
            parts.append(tag("polyline", points=self.points([(0, y), (1, y)]), class_="grid"))
            parts.append(tag("text", text, x=self.x(0) - 6, y=self.y(y) + 4, text_anchor="end"))
        parts += (tag("text", text, x=self.x(x), y=self.y(0) + 16, text_anchor="middle") for x, text in xs)
        parts.append(tag("text", unit, x=self.x(0.5), y=self.y(0) + 33, text_anchor="middle"))
        return _svg(title, self.width, self.height, [*parts, *marks])


def _round_ticks(most: float, count: int) -> Ticks:
    unit = 10 ** max(0, math.floor(math.log10(most / count)))
    gap = next(unit * times for times in (1, 2, 5, 10) if most <= unit * times * count)
    return [(at / most, short(at)) for at in range(0, int(most) + 1, gap)]


def _percents(most: float = 1) -> Ticks:
    return [(share, f"{share * most:.0%}") for share in (0, 0.5, 1)]


def mixture(edges: Sequence[float], shares: Mapping[str, Sequence[float]], paint: Paint) -> Markup:
    """Each source's share between one edge and the next, stacked."""
    frame, marks = _Frame(), []
    xs = np.repeat(np.array(edges) / edges[-1], 2)[1:-1]
    floor = np.zeros(len(xs))
    for name, share in shares.items():
        top = floor + np.repeat(share, 2)
        outline = [*zip(xs, top, strict=True), *zip(xs[::-1], floor[::-1], strict=True)]
        marks.append(tag("polygon", tag("title", name), points=frame.points(outline), fill=paint(name)))
        floor = top
    return frame.chart("The mixture over steps", _round_ticks(edges[-1], 6), _percents(), "step", marks)


def bars(title: str, rows: Sequence[tuple[str, float, str, str]], mark: float | None = None) -> Markup:
    """Rows of name, value, caption and colour. `mark` draws a line at that value."""
    most = max(1e-9, mark or 0, *(value for _, value, _, _ in rows))
    left, room, height, parts = 135, _WIDTH - 135 - 120, 30 * len(rows) + 6, []
    for index, (name, value, caption, colour) in enumerate(rows):
        y, width = 30 * index + 8, room * value / most
        parts.append(tag("text", _label(name, 14), tag("title", name), x=left - 8, y=y + 14, text_anchor="end"))
        parts.append(tag("rect", x=left, y=y, width=width, height=20, rx=2, fill=colour))
        parts.append(tag("text", caption, x=left + width + 6, y=y + 14, class_="value"))
    if mark is not None:
        x = left + room * mark / most
        parts.insert(0, tag("line", x1=x, x2=x, y1=0, y2=height + 2, class_="mark"))
    return _svg(title, _WIDTH, height + 2, parts)


def lengths(found: Mapping[str, Ints], unit: str, paint: Paint) -> Markup:
    """A histogram for each source, over a logarithmic axis with two bins to each doubling."""
    frame = _Frame()
    bins = {name: (2 * np.log2(np.maximum(each, 1))).astype(np.int64) for name, each in found.items()}
    low, high = min(each.min() for each in bins.values()) // 2 * 2, max(each.max() for each in bins.values()) + 2
    shares = {name: np.bincount(each - low, minlength=high - low) / len(each) for name, each in bins.items()}
    most = math.ceil(10 * max(each.max() for each in shares.values())) / 10
    xs, marks = np.repeat(np.linspace(0, 1, high - low + 1), 2), []
    for name, share in shares.items():
        points = frame.points(zip(xs, [0, *np.repeat(share / most, 2), 0], strict=True))
        colour = paint(name)
        marks.append(tag("polyline", tag("title", name), points=points, fill=colour, stroke=colour, class_="bins"))
    gap = 2 * math.ceil((high - low) / 16)
    ticks = [((at - low) / (high - low), f"{2 ** (at // 2):,}") for at in range(low, high + 1, gap)]
    return frame.chart("Document lengths", ticks, _percents(most), unit, marks)


def scatter(name: str, points: Iterable[tuple[float, float]], steps: int, colour: str) -> Markup:
    """Points of step and position, from 0 to 1, in a source."""
    frame = _Frame(340, 200)
    dots = "".join(f"M{frame.x(step / steps):.0f} {frame.y(position):.0f}h0" for step, position in points)
    marks = [tag("path", d=dots, stroke=colour, class_="dots")]
    return frame.chart(f"The shuffle of {name}", _round_ticks(steps, 5), _percents(), "step", marks)


def line(title: str, values: Sequence[float], colour: str) -> Markup:
    """A value for each step."""
    frame, most = _Frame(1060, 170), math.ceil(1.1 * max(values))
    edges = np.repeat(np.linspace(0, 1, len(values) + 1), 2)[1:-1]
    points = frame.points(zip(edges, np.repeat(values, 2) / most, strict=True))
    marks = [tag("polyline", points=points, stroke=colour, class_="line")]
    return frame.chart(title, _round_ticks(len(values), 10), _round_ticks(most, 4), "step", marks)


def pipeline(form: Form, shown: Iterable[str], paint: Paint) -> Markup:
    """A line of boxes for each source that is shown, and curves into the mixes."""
    parts: list[Markup] = []
    names, lines = set(shown), 0

    def draw(path: SourcePath) -> tuple[float, float]:
        """Draws a chain of ops, and returns the point at which it ends."""
        nonlocal lines
        first, boxes = form.chains[path][0], [(op.explain(), "") for op in form.chains[path]]
        if mix := form.mixes.get(path):
            ends = [
                draw((*path, name))
                for name, source in mix.sources.items()
                if any(name_of(leaf) in names for leaf, _ in source.walk((*path, name)))
            ]
            x, y = max(end for end, _ in ends) + 30, (ends[0][1] + ends[-1][1]) / 2
            parts.extend(
                tag("path", d=f"M{a} {b}H{x - 30}C{x - 10} {b} {x - 20} {y} {x} {y}", class_="wire") for a, b in ends
            )
        else:
            x, y, lines = 1.0, 18.0 + 36 * lines, lines + 1
            read = form.reads.get(path)
            shuffle = [(f"shuffle({read.window or 'all'})", "")] if read and read.shuffle else []
            boxes = [(name_of(path), paint(name_of(path))), *shuffle, *boxes[1:]]
        for index, (text, colour) in enumerate(boxes):
            label = _label(text, 16 if colour else 44)
            width = round(14 + _LETTER * (max(len(_label(name, 16)) for name in names) if colour else len(label)))
            if index:
                parts.append(tag("path", d=f"M{x} {y}h10", class_="wire"))
                x += 10
            look = {"style": f"fill:{colour};stroke:none"} if colour else {}
            box = tag("rect", x=x, y=y - 13, width=width, height=26, rx=5, **look)
            words = tag("text", label, x=x + 7, y=y + 4, class_="name" if colour else "value")
            parts.append(tag("g", tag("title", first.explain() if colour else text), box, words, class_="step"))
            x += width
        return x, y

    width, _ = draw(())
    return _svg("The pipeline", max(1060, width + 2), 36 * lines, parts)
