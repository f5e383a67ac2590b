"""The one stopwatch that plait, the peers and the ceilings all run against."""

import importlib
import time

import numpy as np
import psutil

from benchmarks.job import LENGTH, PICTURES, ROWS, SEQUENCES, SIDE, Job

PASS_SHARE = 0.95  # short of a whole pass, so that a random mix stays inside the first one too
START_UP_SHARE = 0.2  # a run is drawn out until the wait for its first batch is no more of it than this
LONGEST = 6.0  # seconds, however slow the start

RUNNING = []  # keeps a loader's workers alive to be metered, and its slow shutdown until after the result


def memory(process):
    """Resident bytes less mapped files, which are the page cache's and cost nothing to give up."""
    info = process.memory_info()
    return info.rss - info.shared


def cpu_seconds():
    """Of this process and of all under it, alive or not."""
    me = psutil.Process()
    workers = sum(sum(child.cpu_times()[:4]) for child in me.children(recursive=True))
    return time.process_time() + sum(me.cpu_times()[2:4]) + workers


def amount(job, batch, sequences=SEQUENCES):
    """The rows or tokens in a batch, which must be the work that was asked for."""
    if isinstance(batch, int):
        return batch
    if job.decodes and isinstance(batch, np.ndarray) and batch.shape == (PICTURES, SIDE, SIDE, 3):
        return PICTURES
    if job.packs and isinstance(batch, np.ndarray) and batch.shape == (sequences, LENGTH):
        # Best-fit batches are segment ids, and padding (0) is not work done.
        return int(np.count_nonzero(batch)) if job.workload == "best-fit" else batch.size
    if not job.packs and type(batch) is list and len(batch) == ROWS and type(batch[-1]) is str:
        return ROWS
    raise TypeError(f"Not a batch of the {job.workload} workload: {batch!r:.200}")


def warm_up(load, workload):
    """Pay for imports and first calls on other files, so that nothing of the real run is read early."""
    job = Job(workload, "warm-up")
    for batch in load(job):
        return amount(job, batch)


def speed(loader, workload, size="full", like=None, seconds=1.5, **settings):
    """Time a loader from before iter(), so that all it hands out was read on the clock.

    It stops after `seconds`, or near the end of the first pass over the corpus `like` (or its own).
    """
    module, _, name = loader.partition(":")
    load = getattr(importlib.import_module(f"benchmarks.loaders.{module}"), name)
    warm_up(load, workload)
    job, me = Job(workload, size), psutil.Process()
    enough = PASS_SHARE * Job(workload, like or size).first_pass()
    batches = load(job, **settings)
    job.warm_page_cache(module)

    done, count, peak, sequences = 0, 0, 0, settings.get("batch_size", SEQUENCES)
    first = sampled = elapsed = 0.0
    cpu, start = cpu_seconds(), time.perf_counter()
    RUNNING.append(iter(batches))
    for batch in RUNNING[-1]:
        now = time.perf_counter() - start
        if not count:
            first, seconds = now, max(seconds, min(now / START_UP_SHARE, LONGEST))
        # Batches come in bursts. The run ends with the last one inside the time, so that no loader is
        # charged for a burst of which only one batch was taken.
        elif now > seconds and elapsed > seconds / 2:
            break
        done, count, elapsed = done + amount(job, batch, sequences), count + 1, now
        if done >= enough:
            break
        if now >= sampled:
            peak, sampled = max(peak, memory(me)), now + 0.02
    result = {
        "speed": done / elapsed,
        "cpu": (cpu_seconds() - cpu) / now * elapsed / done,  # seconds for each row or token
        "memory": max(peak, memory(me)) + sum(map(memory, me.children(recursive=True))),
        "first_batch": first,
        "seconds": elapsed,
    }
    if workload == "best-fit":
        result["fill"] = done / (count * SEQUENCES * LENGTH)
    return result
