"""Runs a benchmark's measurements in turn, each in a fresh process, and takes their medians."""

import contextlib
import json
import os
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time

from benchmarks import environments
from benchmarks.job import ROOT, cores
from benchmarks.measure import RESULT
from benchmarks.suite import PEER, USUAL

TIMEOUT = 600  # seconds; a peer's first run also converts the corpus
CLOSE = 0.75  # a peer under this share of the best peer's speed is too far behind to be repeated
GRACE = 0.3  # seconds to shut down after the result; some peers' workers would take half a minute


class RunError(Exception):
    pass


def execute(run, settings):
    """The figures of one measurement. Its processes are gone when this returns."""
    words = [f"{name}={json.dumps(value)}" for name, value in (run.options | settings).items()]
    command = [environments.python(run.environment), "-m", "benchmarks.measure", run.measurement, *words]
    # Without compiled modules, every first batch and import would time the compiler.
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(
            command,
            cwd=ROOT,
            env=variables,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            stdin=subprocess.DEVNULL,
            preexec_fn=os.setpgrp,  # a group of its own, so that its workers can be ended with it
        ) as process,
    ):

        def stop():
            # SIGTERM first, since Python's resource tracker outlives it and frees the shared memory.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
                try:
                    process.wait(GRACE)
                except subprocess.TimeoutExpired:
                    os.killpg(process.pid, signal.SIGKILL)

        timer = threading.Timer(TIMEOUT, stop)
        timer.start()
        try:
            line = next((line for line in process.stdout if line.startswith(RESULT)), None)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE)
        finally:
            timer.cancel()
            stop()
        if line is None:
            errors.seek(0)
            said = errors.read().strip() or f"no result (exit status {process.wait()})"
            print(f"Failed: {shlex.join(command)}\n{said[-2000:]}", file=sys.stderr)
            raise RunError(said.splitlines()[-1][:200])
    return json.loads(line.removeprefix(RESULT))


class Record:
    """All that one Run has measured."""

    def __init__(self, run, error=None):
        self.run, self.error, self.choices = run, error, run.settings_for(cores())
        self.settings, self.samples, self.tried = self.choices[0], [], []

    def speed(self):
        return statistics.median(sample.get("speed", 0) for sample in self.samples) if self.samples else 0

    def measure(self, settings):
        start = time.perf_counter()
        try:
            figures = execute(self.run, settings)
        except RunError as error:
            self.tried.append({"settings": settings, "error": str(error)})
            if settings == self.settings:
                self.error, self.samples = str(error), []
            return
        shown = " ".join(f"{name}={value:.3g}" for name, value in figures.items())
        print(
            f"  {self.run.label} {settings or ''} {shown} ({time.perf_counter() - start:.0f} s)",
            file=sys.stderr,
        )
        self.tried.append({"settings": settings, **figures})
        if settings == self.settings:
            self.samples.append(figures)
        elif figures["speed"] > self.speed():
            self.settings, self.samples, self.error = settings, [figures], None

    def summary(self):
        names = self.samples[0] if self.samples else ()
        medians = {name: statistics.median(sample[name] for sample in self.samples) for name in names}
        return {
            "role": self.run.role,
            "settings": self.settings,
            "error": self.error,
            "median": medians,
            "runs": len(self.samples),
            "tried": self.tried,
        }


def measure(benchmark, runs, rounds, thorough, missing):
    """Each run's summary by its label. `missing` says why an environment is not there."""
    print(benchmark.name, file=sys.stderr)
    try:
        for run in benchmark.before:
            execute(run, {})
    except RunError as error:
        return {run.label: Record(run, str(error)).summary() for run in runs}
    records = [Record(run, missing.get(run.environment)) for run in runs]
    peers = [record for record in records if record.run.role == PEER]

    def within(share, record):
        return (
            thorough
            or record not in peers
            or record.run.label == USUAL.label
            or record.speed() >= share * max(map(Record.speed, peers))
        )

    for record in records:
        if not record.error:
            record.measure(record.settings)
    for record in records:
        # Workers can multiply a speed by the cores at most, so a peer further behind decides no ratio.
        if record.run.environment not in missing and (record.error or within(1 / cores(), record)):
            for settings in record.choices[1:]:
                record.measure(settings)
    for _ in range(0 if benchmark.once else rounds - 1):
        for record in records:
            if not record.error and within(CLOSE, record):
                record.measure(record.settings)
    return {record.run.label: record.summary() for record in records}
