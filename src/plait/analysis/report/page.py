"""The report's page. It has no script, and loads no other resource."""

from __future__ import annotations

from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np

from plait.analysis.plan import MANY_PASSES, Plan, source_table
from plait.analysis.report import charts
from plait.analysis.report.charts import Paint, short
from plait.analysis.report.markup import Markup, tag
from plait.analysis.report.thumbnails import thumbnails
from plait.analysis.values import summaries_in
from plait.analysis.wording import clipped
from plait.core import Op, name_of
from plait.errors import counted

_COLOURS = ("#3b6fd4", "#d9730d", "#1f9470", "#c2447f", "#7d5bd0", "#9a8410", "#1a8fb0", "#c9453a")
_GREY = "#8b94a3"  # for the smaller sources, when no colour is left
_SAMPLES_EACH = 2
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    """content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">"""
)


class Trial(NamedTuple):
    """What reading the first steps showed."""

    steps: int
    stats: dict[str, Any]
    positions: dict[str, list[tuple[float, float]]]  # by source: a step, and a place from 0 to 1
    wasted: dict[str, int]  # the tokens of "padding", and those "dropped"


def page(title: str, root: Op, plan: Plan, trial: Trial, samples: list[dict[str, Any]]) -> str:
    sources = plan.summary["sources"]
    colours = dict(zip(sorted(sources, key=lambda name: -sources[name]["rows"]), _COLOURS, strict=False))
    others = len(sources) - len(colours)

    def paint(name: str) -> str:
        return colours.get(name, _GREY)

    tokens = sum(source["tokens"] or 0 for source in sources.values())
    about = "about " * any("tokens" in source["estimated"] for source in sources.values())
    unit = "tokens" if all(source["tokens"] is not None for source in sources.values()) and tokens else "rows"
    read = f"the first {counted(trial.steps, 'step')}"
    places = [
        tag("div", _key(name, paint), charts.scatter(name, trial.positions[name], trial.steps, paint(name)))
        for name in colours
        if name in trial.positions
    ]
    sections = [
        _section(
            "Pipeline",
            f"{counted(others, 'smaller source')} not drawn." if others else "",
            charts.pipeline(root, colours, paint),
            wide=True,
        ),
        _section(
            "Mixture", f"Each source's share of the {unit}, as planned.", _mixture(plan, unit, list(colours), paint)
        ),
        _section("Passes", "How often the run goes over each source. The line is one pass.", _passes(sources, paint)),
        _lengths(plan, list(colours), paint),
        _waste(trial, read),
        _section(
            "Shuffle",
            f"Where each document lies in its source's files, over {read}. "
            "A slope is file order; bands are the blocks in the shuffle's window.",
            tag("div", *places, class_="multiples"),
            wide=True,
        ),
        _section("Sources", "~ marks an estimate from a sample.", _table(plan), wide=True),
        _section("Samples", "Rows of step 0.", *_samples(samples, paint), wide=True),
    ]
    style = Markup(files("plait.analysis.report").joinpath("style.css").read_text("utf-8"))
    body = tag(
        "body",
        tag("h1", title),
        tag("p", plan.heading, f": {about}{short(tokens)} tokens" if tokens else ""),
        tag("p", *(_key(name, paint) for name in colours), _key(f"{others:,} others", paint) if others else ""),
        *(tag("p", warning, class_="warning") for warning in plan.summary["warnings"][:10]),
        tag("main", *sections),
    )
    head = tag("head", _HEAD, tag("title", f"{title}: plait report"), tag("style", style))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _section(title: str, note: str, *content: Markup, wide: bool = False) -> Markup:
    return tag("section", tag("h2", title), tag("p", note), *content, class_="wide" if wide else "")


def _key(name: str, paint: Paint) -> Markup:
    return tag("span", tag("i", style=f"background:{paint(name)}"), name, class_="key")


def _mixture(plan: Plan, unit: str, shown: list[str], paint: Paint) -> Markup:
    ends = [0, *(interval.stop for interval in plan.intervals)]
    edges = ends if len(ends) <= 400 else np.linspace(0, ends[-1], 101).tolist()
    shares = {}
    for path, sample in plan.samples.items():
        given = [interval.used.get(path, 0) * sample.per_row(0, unit) for interval in plan.intervals]
        shares[name_of(path)] = np.diff(np.interp(edges, ends, np.cumsum([0, *given])))
    whole = np.maximum(np.sum(list(shares.values()), axis=0), 1e-9)
    shares = {name: each / whole for name, each in shares.items()}
    stacked = {name: shares.pop(name).tolist() for name in shown}
    if shares:
        stacked[f"{len(shares):,} others"] = np.sum(list(shares.values()), axis=0).tolist()
    return charts.mixture(edges, stacked, paint)


def _passes(sources: dict[str, Any], paint: Paint) -> Markup:
    rows = [
        (name, passes, f"{passes:,.2f}{' (heavy)' * (round(passes, 2) > MANY_PASSES)}", paint(name))
        for name, source in sources.items()
        if (passes := source["passes"]) is not None
    ]
    return charts.bars("Passes per source", sorted(rows, key=lambda row: -row[1])[:12], mark=1)


def _lengths(plan: Plan, shown: list[str], paint: Paint) -> Markup:
    flows = {name_of(path): sample.unpacked for path, sample in plan.samples.items()}
    found = {name: np.concatenate(flows[name].lengths) for name in shown if sum(map(len, flows[name].lengths))}
    if not found:
        return _section("Document lengths", "These rows have neither input_ids nor a text column.")
    unit = " or ".join(sorted({"characters" if flows[name].tokens is None else "tokens" for name in found}))
    note = "The share of each source's documents at each length, in a sample."
    return _section("Document lengths", note, charts.lengths(found, unit, paint))


def _waste(trial: Trial, read: str) -> Markup:
    dropped, counts = trial.stats["dropped"], {"real tokens": trial.stats["tokens"], **trial.wasted}
    lost = (
        f"Left out: {counted(dropped['filtered_rows'], 'filtered row')}, "
        f"{counted(dropped['documents'], 'overlong document')}, {counted(dropped['bad_records'], 'bad record')}."
    )
    if not (whole := sum(counts.values())):
        return _section("Packing waste", f"These rows have no tokens. {lost}")
    rows = [
        (name, count, f"{count / whole:.1%} ({short(count)})", _GREY if name == "real tokens" else _COLOURS[-1])
        for name, count in counts.items()
    ]
    return _section("Packing waste", f"Tokens over {read}.", charts.bars("Packing waste", rows), tag("p", lost))


def _table(plan: Plan) -> Markup:
    headings, rows = source_table(plan.summary)
    head = tag("tr", *(tag("th", each.lstrip(">")) for each in headings))
    return tag("table", head, *(tag("tr", *(tag("td", value or "-") for value in row)) for row in rows))


def _samples(rows: list[dict[str, Any]], paint: Paint) -> list[Markup]:
    by_source: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        if row["sources"]:
            by_source.setdefault(row["sources"][0], []).append(row)
    parts = []
    for row in [row for each in by_source.values() for row in each[:_SAMPLES_EACH]][:16]:
        media = {name: value for name, value in row["columns"].items() if summaries_in(value)}
        shown = {**row["decoded"], **media} if row["decoded"] else row["columns"]
        parts.append(tag("div", *(_key(name, paint) for name in row["sources"]), f"slot {row['slot']}"))
        parts += thumbnails(summaries_in(media))
        parts.append(tag("pre", "\n".join(f"{name}: {clipped(str(value), 600)}" for name, value in shown.items())))
    return parts
