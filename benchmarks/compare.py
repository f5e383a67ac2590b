"""Measures the working tree's plait beside another commit's, in turns, so that both meet the same machine."""

import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks import corpus, report, runner
from benchmarks.job import HOME, ROOT
from benchmarks.suite import COMPARED, PLAIT, WIDE

OURS = "working tree"
FIGURES = ("speed", "seconds", "cpu_seconds", "waiting", "slowdown")


def git(*arguments):
    done = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True)
    if done.returncode:
        sys.exit(f"--against needs a commit of plait. git {' '.join(arguments)}: {done.stderr.decode().strip()}")
    return done.stdout


def export(commit):
    """The folder that holds that commit's package."""
    name = git("rev-parse", "--verify", f"{commit}^{{commit}}").decode().strip()
    folder = HOME / "commits" / name
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch, name)
            draft.mkdir()
            subprocess.run(["tar", "-x", "-C", draft], input=git("archive", name, "src"), check=True)
            draft.rename(folder)
    return folder / "src"


def on_each(sources, runs):
    """Each of plait's own runs, once for each source."""
    return [
        replace(run, label=f"{run.label} ({name})", options=run.options | {"source": str(source)})
        for run in runs
        if run.role == PLAIT
        for name, source in sources.items()
    ]


def rows_of(benchmark, label, theirs, ours):
    title = benchmark.title if label == PLAIT else f"{benchmark.title}: {label}"
    if theirs["error"] or ours["error"]:
        yield [title, "", *(f"failed: {each['error']}" if each["error"] else "" for each in (theirs, ours)), "", ""]
        return
    old, new = theirs["median"], ours["median"]
    for figure in ["speed"] if "speed" in new else [figure for figure in FIGURES if figure in new]:
        speed = cpu = ""  # waiting and slowdown are shares near zero, whose ratios would be noise
        if figure == "speed":
            speed, cpu = report.times(new["speed"] / old["speed"]), report.times(new["cpu"] / old["cpu"])
        elif figure == "seconds":
            speed = report.times(old[figure] / new[figure])
        elif figure == "cpu_seconds":
            cpu = report.times(new[figure] / old[figure])
        yield [title, figure, *(report.shown(figure, each[figure], benchmark.unit) for each in (old, new)), speed, cpu]


def compare(commit, names, rounds):
    """Print one table of medians. Its ratios are of the working tree to the commit."""
    sources = {commit: export(commit), OURS: ROOT / "src"}
    if WIDE.name in names:
        corpus.ensure_wide()
    rows, failed = [], False
    for benchmark in (each for each in COMPARED if each.name in names):
        paired = replace(benchmark, before=on_each(sources, benchmark.before))
        results = runner.measure(paired, on_each(sources, benchmark.runs), rounds, thorough=True, missing={})
        failed |= any(result["error"] for result in results.values())
        for label in (run.label for run in benchmark.runs if run.role == PLAIT):
            rows += rows_of(benchmark, label, *(results[f"{label} ({name})"] for name in sources))
    print(report.table(["benchmark", "measure", *sources, "speed", "CPU time a row"], rows))
    if failed:
        sys.exit("Some runs failed: see above.")
