"""The commands that look at a run before it starts: demo, plan, verify, bench and report."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from plait.analysis.bench import benchmark
from plait.analysis.demo import BATCH, FILES, LENGTH, STEPS, STOP, TIMED_STEPS, demonstrate
from plait.analysis.plan import cost_figures, outlook_of, source_table
from plait.analysis.report import report_of
from plait.analysis.verify import check_recipe
from plait.analysis.wording import byte_size
from plait.cli.options import (
    Imports,
    Json,
    MoreStates,
    RecipePath,
    States,
    Steps,
    Tokens,
    WorldSize,
    open_recipe,
    run_length,
)
from plait.cli.terminal import emit, save, say, table
from plait.errors import counted, warn

_OPS_SHOWN = 12


def demo(as_json: Json = False) -> None:
    """Mix and pack Python's own code and docs, stop on 2 ranks, resume on 3, and compare.

    The ranks share one process. It downloads nothing and leaves nothing behind.
    """
    summary, sources, piece = demonstrate()
    same, state_size = summary["same"], byte_size(summary["state_bytes"])
    if as_json:
        emit(summary)
    else:
        say("Three sources in three formats, from this Python's standard library:", "bold")
        table(
            ["source", "file", ">documents", ">asked", ">served"],
            (
                [name, FILES[name], each["stored"], f"{each['asked_share']:.1%}", f"{each['served_share']:.1%}"]
                for name, each in sources.items()
            ),
        )
        say(f"Each is tokenized, indexed, shuffled and packed; a step is {BATCH} rows of {LENGTH} tokens.")
        say()
        say(f"  1. Ran {STEPS} steps on 1 rank.")
        say(f"  2. Ran again on 2 ranks, and stopped at step {STOP}. Rank 0's state is {state_size} of JSON.")
        say("  3. Resumed from that state on 3 ranks.")
        say()
        say(f"{same} of {STEPS} global batches are identical.", "bold green" if same == STEPS else "bold red")
        say(f"Speed: {summary['tokens_per_second'] / 1e6:,.1f} million tokens a second, over {TIMED_STEPS:,} steps.")
        say(
            f"Step {TIMED_STEPS - 1:,} began with tokens {piece['start']}:{piece['stop']} of "
            f"{Path(piece['file']).name}, row {piece['row']}."
        )
    if same != STEPS:
        raise typer.Exit(1)


def plan(
    recipe: RecipePath,
    steps: Steps = None,
    tokens: Tokens = None,
    more: MoreStates = None,
    states: States = None,
    world_size: WorldSize = 1,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Say how much of each source a run uses, how often it repeats, and what each rank needs.

    --tokens gives the most whole steps that hold no more, padding included. So all rows must have one length, unless
    the batches have a budget of tokens: each step then counts as the whole budget. Skipped and excluded rows count as
    gone over, and not as served. If the batch size or the length changes, --json gives the last step's.

    A run of up to 20,000 steps is counted exactly if it has up to 2 million documents and can be planned from their
    measurements, or if it has up to 200,000 rows, 10 million tokens, 1 GB and 2,000 rows to decode. An indexed run has
    exact rows and passes at any length. The rest is estimated from up to 8,192 rows of each source, and marked with ~.
    The costs of a budget or of balance are those of the first 20,000 steps or 2 million rows at most.

    Where rows are packed after the mix, an estimate divides them by the sources' tokens, and a count gives each row to
    its first document's source. An estimate lets new weights hold at once, though batches by cost or content first
    serve those that are planned. The passes of a source that is not measured lag during a long document. Those of the
    fastest lane are shown where they are over 1% above the mean, and are null in a streaming run too long to count.
    """
    parsed = open_recipe(recipe, imports, states, more)
    planned = outlook_of(parsed, run_length(parsed, steps, tokens), world_size)
    summary = planned.summary
    for warning in summary["warnings"]:
        warn(warning)
    if as_json:
        return emit(summary)
    say(planned.heading, "bold")
    table(*source_table(summary))
    if any(source["estimated"] for source in summary["sources"].values()):
        say("~ marks what is estimated from a sample of the source.")
    if costs := summary["costs"]:
        figures = ", ".join(f"{name} {value:.1%}" for name, value in cost_figures(summary).items())
        first = "the first " if costs["steps"] < summary["steps"] else ""
        say(f"Over {first}{counted(costs['steps'], 'step')} on {counted(world_size, 'rank')}: {figures} of the mean.")
    if measured := [name for name, source in summary["sources"].items() if source["measured"]]:
        say(f"Before its first batch, the run measures {', '.join(measured)}. This machine now has the measurements.")
    table(
        ["source", ">rows stored", ">memory per rank", ">read overhead"],
        (
            [name, each["stored_rows"], f"~{byte_size(each['memory_bytes'])}", f"~{each['read_overhead']:.2f}"]
            for name, each in summary["sources"].items()
        ),
    )
    say(
        f"At world size {world_size:,}, a rank holds about {byte_size(summary['memory_bytes'])} of decoded data "
        f"(its budget here: {byte_size(summary['memory_budget_bytes'])}), and its lanes cover "
        f"{summary['lane_overhead']:.2f} times its fair share."
    )


def verify(
    recipe: RecipePath,
    steps: Annotated[int, typer.Option(min=2, help="How many batches to compare.")] = 16,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Read everything, list each bad record, and compare batches across world sizes and a resume.

    The batches are compared on 1, 2, 3 and 8 ranks, and across a save on 2 and a resume on 3. A budget is tried only on
    numbers of ranks that divide its lanes. The recipe's collate is tried too. Of an iterable, only these batches are
    read. An index or a cache that is missing is built first, unless its source has bad records that are not skipped.
    """
    faults, rows, checks = check_recipe(open_recipe(recipe, imports), steps)
    sound = all(fault.tolerated for fault in faults)
    ok = sound and all(checks.values())
    if as_json:
        emit({"ok": ok, "rows": rows, "bad_records": [fault.as_json() for fault in faults], "checks": checks})
    else:
        for fault in faults:
            say(f"{fault.place or fault.source}: {fault.cause}" + (f" ({fault.tolerated})" if fault.tolerated else ""))
        say(f"Read {counted(rows, 'row')} and found {counted(len(faults), 'bad record')}.", "bold")
        for name, agrees in checks.items():
            say(f"{steps} batches, {name}: {'the same' if agrees else 'DIFFERENT'}", "" if agrees else "red")
    if not ok:
        advice = "An operation gives other rows each time it runs." if sound else "Fix or leave out the bad records."
        if any(fault.stale for fault in faults):
            advice = "An index is stale. Delete it or give it another `version`, and run `plait index`."
        say(f"The recipe is not sound. {advice}", "red", stderr=True)
        raise typer.Exit(1)


def bench(
    recipe: RecipePath,
    seconds: Annotated[float, typer.Option(min=0.01, help="How long to run, for each of two measures.")] = 4.0,
    world_size: WorldSize = 1,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Measure one rank's speed, and find the operation that limits it.

    It runs rank 0 with the recipe's format and collate, and gives its speed over the last two thirds of --seconds. It
    then runs as long again without prefetching, and times each operation. Blocks are decoded in the background, so
    `read` is the time spent waiting for them and picking rows. Copying the bytes counts as `making batches`.
    """
    found = benchmark(open_recipe(recipe, imports), seconds, world_size)
    if as_json:
        return emit(found)
    units = [unit for unit in ("batches", "rows", "tokens") if found[f"{unit}_per_second"]]
    rates = ", ".join(f"{found[f'{unit}_per_second']:,.0f} {unit}/s" for unit in units)
    say(f"Rank 0 of {world_size}: {rates}; the first batch after {found['first_batch_seconds']:.2f} s", "bold")
    steps, limit = found["steps"], found["limit"]
    table(["source", "operation", ">time"], ([e["source"], e["step"], f"{e['share']:.1%}"] for e in steps[:_OPS_SHOWN]))
    say(f"The limit is {limit}, with {sum(e['share'] for e in steps if e['step'] == limit):.0%} of the time.")


def report(
    recipe: RecipePath,
    steps: Steps = None,
    tokens: Tokens = None,
    more: MoreStates = None,
    states: States = None,
    out: Annotated[Path, typer.Option(help="Where to write the page.")] = Path("report.html"),
    world_size: WorldSize = 1,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Write one self-contained page of charts on what a run will train on.

    The mixture, passes and document lengths come from the plan. Packing waste, the shuffle and the documents in a row
    come from the run's first steps; the page says how many. It ends with some rows of step 0. It has no script, and its
    thumbnails are encoded anew, so no byte of a picture's file enters it.
    """
    parsed = open_recipe(recipe, imports, states, more)
    html, figures = report_of(parsed, run_length(parsed, steps, tokens), world_size)
    save(out, html)
    if as_json:
        return emit({"out": str(out), **figures})
    say(f"Wrote {out}")
