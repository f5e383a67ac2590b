"""The report's page. It has no script, and loads no other resource."""

from __future__ import annotations

from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np

from plait.analysis.plan import MANY_PASSES, Outlook, cost_figures, source_table
from plait.analysis.report import charts
from plait.analysis.report.charts import Paint, short
from plait.analysis.report.markup import Markup, tag
from plait.analysis.report.thumbnails import thumbnails
from plait.analysis.values import summaries_in
from plait.analysis.wording import clipped
from plait.core import name_of
from plait.errors import counted

_COLOURS = ("#3b6fd4", "#d9730d", "#1f9470", "#c2447f", "#7d5bd0", "#9a8410", "#1a8fb0", "#c9453a")
_GREY = "#8b94a3"  # for the smaller sources, when no colour is left
_SAMPLES_EACH = 2
_MOST_STEPS_DRAWN = 1000  # one by one
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    """content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">"""
)


class Trial(NamedTuple):
    """What reading the first steps showed."""

    steps: int
    stats: dict[str, Any]
    wasted: dict[str, int]  # the tokens of "padding", and those "dropped"


class Order(NamedTuple):
    """Which documents the first steps have."""

    steps: int
    positions: dict[str, list[tuple[float, float]]]  # by source: a step, and a place from 0 to 1
    documents: list[float]  # in a row of each step, on average, if rows are packed
    rows: list[float]  # in each step, if the batches go by cost or content


def page(title: str, plan: Outlook, trial: Trial, order: Order, samples: list[dict[str, Any]]) -> str:
    sources = plan.summary["sources"]
    colours = dict(zip(sorted(sources, key=lambda name: -sources[name]["rows"]), _COLOURS, strict=False))
    others = len(sources) - len(colours)

    def paint(name: str) -> str:
        return colours.get(name, _GREY)

    tokens = sum(source["tokens"] or 0 for source in sources.values())
    about = "about " if any("tokens" in source["estimated"] for source in sources.values()) else ""
    unit = "tokens" if all(source["tokens"] is not None for source in sources.values()) and tokens else "rows"
    places = [
        tag("div", _key(name, paint), charts.scatter(name, order.positions[name], order.steps, paint(name)))
        for name in colours
        if name in order.positions
    ]
    sections = [
        _section(
            "Pipeline",
            f"{counted(others, 'smaller source')} not drawn." if others else "",
            charts.pipeline(plan.form, colours, paint),
            wide=True,
        ),
        _section(
            "Mixture", f"Each source's share of the {unit}, as planned.", _mixture(plan, unit, list(colours), paint)
        ),
        _section("Passes", "How often the run goes over each source. The line is one pass.", _passes(sources, paint)),
        _lengths(plan, list(colours), paint),
        _costs(plan.summary, trial) if plan.summary["costs"] else _waste(trial),
        *([_rows(order.rows[:_MOST_STEPS_DRAWN])] if len(set(order.rows)) > 1 else []),
        *([_documents(order.documents[:_MOST_STEPS_DRAWN])] if order.documents else []),
        _section(
            "Shuffle",
            f"Where each document lies in its source's files, over the first {counted(order.steps, 'step')}. "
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


def _mixture(plan: Outlook, unit: str, shown: list[str], paint: Paint) -> Markup:
    ends = [0, *(stop for stop, _ in plan.legs)]
    edges = ends if len(ends) <= 400 else np.linspace(0, ends[-1], 101).tolist()
    shares = {}
    for path in plan.samples:
        given = np.cumsum([0, *(used[path][unit] for _, used in plan.legs)])
        shares[name_of(path)] = np.diff(np.interp(edges, ends, given))
    whole = np.maximum(np.sum(list(shares.values()), axis=0), 1e-9)
    shares = {name: each / whole for name, each in shares.items()}
    stacked = {name: shares.pop(name).tolist() for name in shown}
    if shares:
        stacked[f"{len(shares):,} others"] = np.sum(list(shares.values()), axis=0).tolist()
    return charts.mixture(edges, stacked, paint)


def _passes(sources: dict[str, Any], paint: Paint) -> Markup:
    rows = [
        (name, passes, f"{passes:,.2f}{' (heavy)' if round(passes, 2) > MANY_PASSES else ''}", paint(name))
        for name, source in sources.items()
        if (passes := source["passes"]) is not None
    ]
    return charts.bars("Passes per source", sorted(rows, key=lambda row: -row[1])[:12], mark=1)


def _lengths(plan: Outlook, shown: list[str], paint: Paint) -> Markup:
    samples = {name_of(path): sample for path, sample in plan.samples.items()}
    found = {name: samples[name].lengths for name in shown if len(samples[name].lengths)}
    if not found:
        return _section("Document lengths", "These rows have neither input_ids nor a text column.")
    unit = " or ".join(sorted({"tokens" if "tokens" in samples[name].flows[0] else "characters" for name in found}))
    note = "The share of each source's documents at each length, in a sample."
    return _section("Document lengths", note, charts.lengths(found, unit, paint))


def _documents(counts: list[float]) -> Markup:
    note = "The mean in each step, with parts of documents. A trend or a cycle here may show in the loss too."
    return _section("Documents in a row", note, charts.line("Documents in a row", counts, _COLOURS[0]), wide=True)


def _rows(counts: list[float]) -> Markup:
    note = "The rows of each global batch."
    return _section("Rows in a step", note, charts.line("Rows in a step", counts, _COLOURS[0]), wide=True)


def _costs(summary: dict[str, Any], trial: Trial) -> Markup:
    rows = [(name, value, f"{value:.1%}", _GREY) for name, value in cost_figures(summary).items()]
    steps, ranks = counted(summary["costs"]["steps"], "step"), counted(summary["world_size"], "rank")
    note = f"Over the first {steps}, on {ranks}. The heaviest rank is set against the mean."
    return _section("Costs", note, charts.bars("Costs", rows), tag("p", _lost(trial)))


def _lost(trial: Trial) -> str:
    dropped = trial.stats["dropped"]
    return (
        f"Left out: {counted(dropped['filtered_rows'], 'filtered row')}, "
        f"{counted(dropped['documents'], 'overlong document')}, {counted(dropped['bad_records'], 'bad record')}."
    )


def _waste(trial: Trial) -> Markup:
    counts, lost = {"real tokens": trial.stats["tokens"], **trial.wasted}, _lost(trial)
    if not (whole := sum(counts.values())):
        return _section("Packing waste", f"These rows have no tokens. {lost}")
    rows = [
        (name, count, f"{count / whole:.1%} ({short(count)})", _GREY if name == "real tokens" else _COLOURS[-1])
        for name, count in counts.items()
    ]
    note = f"Tokens over the first {counted(trial.steps, 'step')}."
    return _section("Packing waste", note, charts.bars("Packing waste", rows), tag("p", lost))


def _table(plan: Outlook) -> Markup:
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
