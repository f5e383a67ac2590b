"""Measures plait beside its peers and the machine's ceilings. The first run installs and builds them."""

import argparse
import json
import os
import platform
import re
import sys
import time
from pathlib import Path

from benchmarks import compare, corpus, environments, report, runner
from benchmarks.job import HOME, ROOT, USUAL_CORES, cores
from benchmarks.suite import BENCHMARKS, COMPARED, Run

PACKAGES = {
    None: "pyarrow,numpy",
    "peers": "datasets,grain,zephon,torchdata,litdata,webdataset,spdl-core,pillow,simplejpeg",
}


def arguments():
    names = list(dict.fromkeys(benchmark.name for benchmark in BENCHMARKS + COMPARED))
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=names, metavar="NAME", help=f"any of: {', '.join(names)}")
    add("--against", metavar="COMMIT", help="measure plait beside this commit of it, with no peers or ceilings")
    add("--cores", type=int, default=USUAL_CORES, help=f"pin everything to so many cores (default: {USUAL_CORES})")
    add("--no-peers", action="store_true", help="measure plait and the ceilings alone")
    add("--rounds", type=int, default=3, help="runs to take each median of (default: 3)")
    add("--thorough", action="store_true", help="give every setting and round to peers that are far behind")
    add("--show", type=Path, metavar="FILE", help="report a saved run and measure nothing")
    add("--publish", action="store_true", help="rewrite the tables and the chart in the manual")
    options = parser.parse_args()
    offered = [benchmark.name for benchmark in (COMPARED if options.against else BENCHMARKS)]
    options.only = options.only or offered
    if others := [name for name in options.only if name not in offered]:
        parser.error(f"{others[0]} is measured only {'without' if options.against else 'with'} --against")
    if options.against and (options.show or options.publish):
        parser.error("--against prints a table of its own: leave out --show and --publish")
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if sys.platform != "linux" and not options.show:
        parser.error("the benchmarks need Linux, to pin cores and count bytes read")
    if not options.show and not 1 <= options.cores <= cores():
        parser.error(f"--cores must be from 1 to {cores()}, which is all that this process may use")
    if options.cores != USUAL_CORES and (options.show or options.publish):
        parser.error(f"leave out --cores: --show measures nothing, and --publish is for {USUAL_CORES} cores")
    if options.publish and not options.show and (options.no_peers or set(options.only) != set(offered)):
        parser.error("--publish takes its figures from one whole run: leave out --only and --no-peers")
    return options


def machine():
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{cores()} core{'s' * (cores() > 1)} ({cpu[1] if cpu else platform.machine()}) with {memory:.0f} GiB of memory"
    )


def set_up():
    """Install the meters and build the corpus; give its manifest."""
    for name in environments.OVERLAYS:
        environments.install(name)
    return corpus.ensure()


def pin(count):
    """plait, the ceilings and the peers' worker counts all follow the cores that a process may use."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])


def measure(options):
    chosen = [
        (benchmark, [run for run in benchmark.runs if not (options.no_peers and run.environment)])
        for benchmark in BENCHMARKS
        if benchmark.name in options.only
    ]
    manifest, missing = set_up(), {}
    versions = {"Python": platform.python_version()}
    for name, packages in PACKAGES.items():
        if any(run.environment == name for _, runs in chosen for run in runs):
            try:
                if name:
                    environments.install(name)
                versions |= runner.execute(Run("versions", "versions", {"packages": packages}, environment=name), {})
            except (environments.InstallError, runner.RunError) as error:
                missing[name] = str(error)

    pin(options.cores)
    results = {
        "date": time.strftime("%Y-%m-%d"),
        "machine": machine(),
        "cores": cores(),
        "versions": versions,
        "corpus": manifest,
        "benchmarks": {},
    }
    path, start = HOME / "results" / time.strftime("%Y-%m-%d-%H%M%S.json"), time.perf_counter()
    path.parent.mkdir(exist_ok=True)
    for benchmark, runs in chosen:
        summary = runner.measure(benchmark, runs, options.rounds, options.thorough, missing)
        results["benchmarks"][benchmark.name] = summary
        path.write_text(json.dumps(results, indent=1))  # as it goes, so that an interrupted run leaves its figures
    print(f"Saved {path.relative_to(ROOT)} after {time.perf_counter() - start:.0f} s", file=sys.stderr)
    return results


def main():
    options = arguments()
    try:
        if options.against:
            set_up()
            pin(options.cores)
            compare.compare(options.against, options.only, options.rounds)
            return
        results = json.loads(options.show.read_text()) if options.show else measure(options)
    except environments.InstallError as error:
        sys.exit(f"{error}\nThe corpus and the meters come from there, so nothing can be measured.")
    print(report.setting(results), report.speeds(results), report.targets(results), report.races(results), sep="\n\n")
    done = results["benchmarks"]
    if options.publish:
        if results["cores"] != USUAL_CORES:
            sys.exit(f"--publish is for {USUAL_CORES} cores, and this run had {results['cores']}.")
        if any(run.label not in done.get(each.name, ()) for each in BENCHMARKS for run in each.runs):
            sys.exit("--publish takes its figures from one whole run, and this one left something out.")
        report.publish(results)
    # A missed target or a broken peer is a result; a broken plait is an error.
    if any(run["error"] and run["role"] in ("plait", "ceiling") for runs in done.values() for run in runs.values()):
        sys.exit("Some of plait's own runs failed: see above.")


if __name__ == "__main__":
    main()
