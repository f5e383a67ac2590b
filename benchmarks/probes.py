"""The measurements that are not a race: starting, resuming, sharing the GIL, one rank's cost, leaks.

Only the standard library is imported up front, since some of them time imports.
"""

import importlib
import importlib.metadata
import itertools
import json
import os
import statistics
import time
from pathlib import Path

from benchmarks.job import Job


def versions(packages):
    return {name: importlib.metadata.version(name) for name in packages.split(",")}


def importing(modules, names=()):
    start = time.perf_counter()
    imported = [importlib.import_module(module) for module in modules.split(",")]
    for name in names:
        getattr(imported[0], name)
    return {"seconds": time.perf_counter() - start}


def state_file(percent):
    """Beside plait's cache, so that each commit in a comparison resumes from its own state."""
    return Path(f"{os.environ['PLAIT_CACHE']}-state-{percent}.json")


def save_states(percents):
    import plait
    from benchmarks.loaders.plait import dataset

    job = Job("packed")
    with plait.Loader(dataset(job), job.batch_size) as loader:
        for percent in percents:
            loader.seek(job.steps_to(percent))
            state_file(percent).write_text(json.dumps(loader.state_dict()))
    return {}


def first_batch(workload, percent=None):
    """From the first call of plait.read to the first batch, with no warm-up; from a saved state if asked."""
    from benchmarks.loaders.plait import dataset, steps

    job = Job(workload)
    job.warm_page_cache()
    state = None if percent is None else json.loads(state_file(percent).read_text())
    start = time.perf_counter()
    batches = steps(job, dataset(job), state=state)
    next(batches)
    return {"seconds": time.perf_counter() - start}


def stripped(row):
    return {"text": row["text"].strip()}


def new_epoch(epochs=7):
    """From an epoch's last batch to the next one's first. The map is cheap, so that it is the start that is timed."""
    import plait

    job, waits, ended = Job("jsonl", "warm-up"), [], None
    data = plait.read(job.files("code")).shuffle().map(stripped, processes=2)
    with plait.Loader(data, job.batch_size) as loader:
        for _ in range(epochs + 1):
            arrivals = [time.perf_counter() for _ in loader]
            if ended is not None:
                waits.append(arrivals[0] - ended)
            ended = arrivals[-1]
    return {"seconds": statistics.median(waits)}


def grain_resume(percent):
    from benchmarks.loaders.grain import concat_then_split, saved_state

    job = Job("packed")
    state = saved_state(job, percent)
    job.warm_page_cache()
    start = time.perf_counter()
    batches = iter(concat_then_split(job))
    batches.set_state(state)
    next(batches)
    return {"seconds": time.perf_counter() - start}


def training_step():
    """Like an eager PyTorch step: bursts of Python under the GIL, between waits for a device without it."""
    for _ in range(50):
        total = 0
        for i in range(5_000):
            total += i * i
        time.sleep(0.0002)


def beside_training(workload, count=480):
    """A shared machine's speed drifts by more than the slowdown sought. So the steps are compared with those
    among them, and just before and after, during which no other thread ran."""
    from benchmarks.loaders.plait import load

    quiet = []

    def timed(function, *arguments):
        start, others = time.perf_counter(), time.process_time() - time.thread_time()
        function(*arguments)
        seconds = time.perf_counter() - start
        if function is training_step and time.process_time() - time.thread_time() - others < 50e-6:
            quiet.append(seconds)
        return seconds

    Job(workload).warm_page_cache()
    batches = load(Job(workload))
    for _ in range(10):
        timed(training_step)
    next(batches)
    waits, steps = zip(*((timed(next, batches), timed(training_step)) for _ in range(count)), strict=True)
    batches.close()
    for _ in range(10):
        timed(training_step)
    return {
        "waiting": sum(waits) / (sum(waits) + sum(steps)),
        "slowdown": statistics.mean(steps) / statistics.mean(quiet) - 1,
        "step_seconds": statistics.mean(quiet),
        "quiet_steps": len(quiet),
    }


def rank_cost(rank, world_size, lanes=64, batch_size=4096, count=400):
    """What the job would cost if each rank cost as much as this one."""
    import psutil

    from benchmarks.loaders.plait import dataset, load, steps
    from benchmarks.speed import cpu_seconds, warm_up

    warm_up(load, "parquet")
    job, me = Job("parquet", "tenfold"), psutil.Process()
    batches = steps(job, dataset(job), batch_size, rank=rank, world_size=world_size, lanes=lanes, steps=count)
    job.warm_page_cache()
    read, cpu = me.io_counters().read_chars, cpu_seconds()
    for _ in batches:
        pass
    cpu, read = cpu_seconds() - cpu, me.io_counters().read_chars - read
    if read < 100 * count * batch_size // world_size:
        raise RuntimeError(f"Only {read} bytes were counted: the files are mapped, which the system does not count.")
    return {"cpu_seconds": cpu * world_size, "bytes": read * world_size}


def long_run(count=36_000, batch_size=64):
    """An hour at ten steps a second, which is several passes: the last third's peaks against the first's."""
    import numpy as np
    import psutil

    from benchmarks.loaders.plait import dataset, steps
    from benchmarks.speed import memory

    job, me = Job("parquet"), psutil.Process()
    job.warm_page_cache()
    sampled = itertools.islice(steps(job, dataset(job), batch_size), 0, count, 100)
    samples = [(memory(me), me.num_threads(), me.num_fds()) for _ in sampled]
    third = len(samples) // 3
    early, late = np.max(samples[:third], axis=0).tolist(), np.max(samples[-third:], axis=0).tolist()
    return {"growth": late[0] / early[0] - 1, "threads": late[1] - early[1], "files": late[2] - early[2]}


def write_chats():
    from benchmarks.loaders import chat

    chat.write()
    return {}


def chats(loader, **settings):
    """One pass over the chats."""
    import psutil

    from benchmarks.loaders import chat
    from benchmarks.speed import cpu_seconds, memory

    run = getattr(chat, loader)(**settings)
    cpu, start = cpu_seconds(), time.perf_counter()
    batches = [(count, time.perf_counter() - start, memory(psutil.Process())) for count in run()]
    counts, times, sizes = zip(*batches, strict=True)
    tokens, cpu = sum(counts), cpu_seconds() - cpu
    figures = {"speed": tokens / times[-1], "cpu": cpu / tokens, "memory": max(sizes), "first_batch": times[0]}
    return {**figures, "tokens": tokens}
