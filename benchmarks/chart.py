"""Draws the races as bars, one panel for each workload, on a linear scale from zero."""

from html import escape

from benchmarks.suite import BY_HAND, CEILING, FASTOKENS, PEER, PLAIT, RACES

COLOURS = {PLAIT: "#0969da", PEER: "#8c959f", BY_HAND: "#c4cad1"}
LABELS, BARS, PANEL, ROW = 190, 200, 450, 20  # pixels


def short(value):
    value = float(f"{value:.3g}")
    for size, suffix in ((1e9, " G"), (1e6, " M"), (1e3, " k")):
        if value >= size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"


def panel(race, runs):
    runs = {label: run for label, run in runs.items() if label != FASTOKENS.label}  # another tokenizer
    bars = sorted(
        ((run["median"].get("speed", 0), label, run["role"]) for label, run in runs.items()),
        key=lambda bar: (bar[2] == CEILING, -bar[0]),
    )
    scale = BARS / (max(speed for speed, _, _ in bars) or 1)
    yield f'<text y="14" font-weight="600" font-size="13">{escape(race.title)} ({race.unit}/s)</text>'
    for place, (speed, label, role) in enumerate(bars, start=1):
        y, width = place * ROW + 4, speed * scale
        paint = 'fill="none" stroke="#8c959f" stroke-dasharray="3 2"' if role == CEILING else f'fill="{COLOURS[role]}"'
        yield f'<text x="{LABELS - 6}" y="{y + 11}" text-anchor="end">{escape(label)}</text>'
        yield f'<rect x="{LABELS}" y="{y}" width="{width:.1f}" height="14" {paint}/>'
        yield f'<text x="{LABELS + width + 5:.1f}" y="{y + 11}">{short(speed) if speed else "failed"}</text>'


def draw(benchmarks):
    lines, top = [], 12
    for pair in (RACES[start : start + 2] for start in range(0, len(RACES), 2)):
        for column, race in enumerate(pair):
            lines += [
                f'<g transform="translate({12 + column * PANEL} {top})">',
                *panel(race, benchmarks[race.name]),
                "</g>",
            ]
        top += ROW * (2 + max(len(benchmarks[race.name]) for race in pair))
    size = f'width="{2 * PANEL + 24}" height="{top}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *lines, "</svg>\n"])
