"""Kills pretrain.py on 2 ranks, resumes it on 3, and compares it with an uninterrupted run on 1.

python examples/resume.py [PLOT.svg]
"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import corpus
from launch import launch

STEPS, KILL_AT = 120, 55


def torchrun(ranks, folder, run, kill_at=None):
    """Gives the job's log, as step: (loss, rows)."""
    job = [Path(__file__).with_name("pretrain.py"), folder, folder / run, f"--steps={STEPS}"]
    launch(ranks, folder, job + ([f"--kill-at={kill_at}"] if kill_at else []), killed=bool(kill_at))

    logs = [(folder / run / f"rank-{rank}-of-{ranks}.jsonl").read_text().splitlines() for rank in range(ranks)]
    steps = [[json.loads(line) for line in lines] for lines in zip(*logs, strict=True)]
    first, last = steps[0][0]["step"], steps[-1][0]["step"]
    print(f"{ranks} rank(s): steps {first} to {last}" + (", then SIGKILL" if kill_at else ""))
    return {
        parts[0]["step"]: (fmean(part["loss"] for part in parts), [row for part in parts for row in part["rows"]])
        for parts in steps
    }


def plot(path, whole, killed, resumed):
    import matplotlib as mpl
    from matplotlib.figure import Figure

    def curve(log):
        return list(log), [loss for loss, _ in log.values()]

    figure = Figure(figsize=(7.5, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(*curve(whole), color="#cccccc", linewidth=6, solid_capstyle="round", label="1 rank, uninterrupted")
    axes.plot(*curve(killed), color="#d55e00", linewidth=2.6, label="2 ranks, killed")
    axes.plot(*curve(resumed), color="#0060a8", linewidth=1.3, label="3 ranks, resumed")
    for step, text in (min(resumed) - 1, "checkpoint"), (max(killed), "SIGKILL"):
        place = {"xytext": (0, 32), "textcoords": "offset points", "ha": "center", "arrowprops": {"arrowstyle": "->"}}
        axes.annotate(text, (step, whole[step][0] + 0.08), **place)
    axes.set(xlabel="step", ylabel="loss", title="The same batches, and so the same loss, on any number of ranks")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with mpl.rc_context({"svg.hashsalt": "plait"}):  # the same file from the same run
        figure.savefig(path, dpi=150, metadata={"Date": None})


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        corpus.write_text(folder)
        whole = torchrun(1, folder, "whole")
        killed = torchrun(2, folder, "broken", KILL_AT)
        resumed = torchrun(3, folder, "broken")

    both = [*killed.items(), *resumed.items()]
    same = {step for step, _ in both} - {step for step, (_, rows) in both if rows != whole[step][1]}
    gap = max(abs(loss - whole[step][0]) for step, (loss, _) in both)
    print(f"Same global batch at {len(same)} of {STEPS} steps; the losses differ by at most {gap:.1e}.")
    if len(same) < STEPS or not gap < 1e-3:
        sys.exit("The runs differ.")
    if len(sys.argv) > 1:
        plot(sys.argv[1], whole, killed, resumed)


if __name__ == "__main__":
    main()
