"""Turns one run's saved results into tables, and writes them into the docs."""

from benchmarks import chart
from benchmarks.job import ROOT, USUAL_CORES
from benchmarks.suite import BENCHMARKS, BY_HAND, CEILING, PEER, PLAIT, RACES

USERS_PAGE, FULL_PAGE = ROOT / "docs" / "performance.md", ROOT / "benchmarks" / "README.md"
START, END = "<!-- results -->", "<!-- end of results -->"


def shown(figure, value, unit=None):
    if figure == "speed":
        return f"{chart.short(value)} {unit}/s"
    if figure in ("memory", "bytes"):
        return f"{value / 1e6:,.0f} MB"
    if figure in ("waiting", "slowdown", "growth", "fill", "scanned"):
        return f"{value:.1%}"
    if figure == "state_bytes":
        return f"{value / 1e3:,.0f} kB"
    if figure == "ratio":
        return times(value)
    return f"{value:g}" if figure in ("threads", "files", "blocks") else f"{value:.3g} s"


def times(ratio):
    return f"{float(f'{ratio:.3g}'):g}\N{MULTIPLICATION SIGN}"


def table(header, rows):
    """Markdown that also lines up in a terminal."""
    rows = [[str(cell).replace("|", "/") for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def measured(results):
    return [(each, results["benchmarks"][each.name]) for each in BENCHMARKS if each.name in results["benchmarks"]]


def judge(benchmark, target, runs):
    """A row of the table of targets; None if its runs were left out."""

    def side(labels):
        labels = [labels] if isinstance(labels, str) else labels
        values = [(runs[n]["median"][target.figure], n) for n in labels if runs[n]["median"]]
        if not values:
            return None, "failed"
        value, label = max(values)
        notes = ([] if label == "plait" else [label]) + (["another failed"] if len(values) < len(labels) else [])
        return value, shown(target.figure, value, benchmark.unit) + (f" ({'; '.join(notes)})" if notes else "")

    if target.against and not set([target.against] if isinstance(target.against, str) else target.against) <= set(runs):
        return None
    value, ours = side(target.of)
    base, theirs = side(target.against) if target.against else (1, "")
    outcome = None if value is None or base is None else value / base
    write = times if target.against else lambda bound: shown(target.figure, bound, benchmark.unit)
    if target.at_least is not None:
        goal, holds = f"≥ {write(target.at_least)}", outcome is not None and outcome >= target.at_least
    elif target.at_most is not None:
        goal, holds = f"≤ {write(target.at_most)}", outcome is not None and outcome <= target.at_most
    else:
        goal, holds = "", None
    verdict = "" if holds is None else "yes" if holds and "failed" not in ours else "**no**"
    ratio = times(outcome) if target.against and outcome is not None else ""
    return [benchmark.title, target.what, ours, theirs, ratio, goal, verdict]


def targets(results):
    rows = [judge(each, target, runs) for each, runs in measured(results) for target in each.targets]
    header = ["benchmark", "measure", "plait", "against", "ratio"]
    header += ["target", "holds"] * (results["cores"] == USUAL_CORES)  # the targets are set for that many
    return table(header, [row[: len(header)] for row in rows if row])


def speeds(results):
    """Every loader that was timed, with its settings and costs; and every run that failed."""
    rows = []
    for benchmark, runs in measured(results):
        for label, run in runs.items():
            settings = ", ".join(f"{name}={value}" for name, value in run["settings"].items())
            median, row = run["median"], [benchmark.title, label, settings]
            if run["error"]:
                rows.append([*row, f"failed: {run['error']}", "", "", "", 0])
            elif "speed" in median:
                count, name = (1e6, "M rows") if benchmark.unit == "rows" else (1e9, "G tokens")
                row += [
                    shown("speed", median["speed"], benchmark.unit),
                    f"{median['cpu'] * count:,.2f} s/{name}",
                ]
                rows.append([*row, shown("memory", median["memory"]), f"{median['first_batch']:.2f} s", run["runs"]])
    header = ["benchmark", "loader", "settings", "speed", "CPU time", "peak memory", "first batch", "runs"]
    return table(header, rows) if rows else ""


def setting(results):
    text = results["corpus"]["text"].values()
    size, distinct = (sum(source[name] for source in text) / 1e6 for name in ("bytes", "distinct_bytes"))
    rows = sum(source["rows"] for source in results["corpus"]["full"].values())
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    return (
        f"Measured on {results['date']}, on {results['machine']}, with {versions}. "
        f"The corpus held {rows:,} documents and {size:,.0f} MB of text ({distinct:,.0f} MB distinct)."
    )


def races(results):
    """One row for each workload."""

    def against(runs, role):
        others = [(run["median"]["speed"], label) for label, run in runs.items() if run["role"] == role and run["runs"]]
        if not others:
            return ""
        speed, label = max(others)
        return times(runs[PLAIT]["median"]["speed"] / speed) + f" ({label.partition(',')[0]})" * (role != CEILING)

    rows = [
        [
            race.title,
            shown("speed", runs[PLAIT]["median"]["speed"], race.unit),
            *(against(runs, role) for role in (PEER, BY_HAND, CEILING)),
        ]
        for race, runs in measured(results)
        if race in RACES and runs[PLAIT]["runs"]
    ]
    header = ["workload", "plait", "against the best peer", "against code by hand", "against the ceiling"]
    return table(header, rows) if rows else ""


def rewrite(path, *parts):
    page = path.read_text(encoding="utf-8")
    before, after = page[: page.index(START) + len(START)], page[page.index(END) :]
    path.write_text("\n\n".join([before, *parts, after]), encoding="utf-8")


def publish(results):
    USERS_PAGE.with_suffix(".svg").write_text(chart.draw(results["benchmarks"]), encoding="utf-8")
    rewrite(USERS_PAGE, races(results))
    rewrite(FULL_PAGE, setting(results), targets(results), "### Every loader", speeds(results))
