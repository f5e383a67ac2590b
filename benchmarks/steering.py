"""New weights for 20 sources of indexed, packed rows."""

import json
import statistics
import time
from collections import Counter

import numpy as np
import psutil

import plait
from benchmarks.job import LENGTH, SHARES, WINDOW, Job
from benchmarks.speed import memory
from plait.sources.files import FileSource

SOURCES = 20
JOB = Job("packed")


def mixture():
    files = [file for name in SHARES for file in JOB.files(name)]
    sources = {f"source-{number}": plait.read(files[number::SOURCES]).index() for number in range(SOURCES)}
    packed = {name: rows.shuffle(window=WINDOW).repeat().pack(LENGTH) for name, rows in sources.items()}
    return plait.mix(packed, "tokens"), {name: len(rows.pack(1)) for name, rows in sources.items()}


def varied(weights, random):
    return {name: weight * random.uniform(0.8, 1.25) for name, weight in weights.items()}


def every(steps, rows):
    """Half a pass, from after the first batch. Both runs take a state at every step.

    Either decodes some blocks twice: one that lies between two lanes is the first of one, and the last of the other.
    """
    (data, tokens), random, loads, load = mixture(), np.random.default_rng(0), Counter(), FileSource.load

    def counted(source, block):
        loads[id(source), block] += 1
        return load(source, block)

    FileSource.load = counted
    JOB.warm_page_cache()
    count, began = sum(tokens.values()) // (2 * rows * LENGTH), time.perf_counter()
    with plait.Loader(data, rows, steps=1 + count) as loader:
        next(iter(loader))
        first, start, cpu = time.perf_counter() - began, time.perf_counter(), time.process_time()
        for _ in loader:
            if steps and loader.step % steps == 0:
                loader.set_weights(varied(tokens, random))
            loader.state_dict()
        seconds, cpu = time.perf_counter() - start, (time.process_time() - cpu) / (count * rows * LENGTH)
        usage = {"cpu": cpu, "memory": memory(psutil.Process()), "first_batch": first}
    return {"speed": count * rows * LENGTH / seconds, "blocks": loads.total(), **usage}


def after_many(changes=1000, rows=64):
    def timed(function):
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    (data, tokens), random, firsts = mixture(), np.random.default_rng(0), []
    with plait.Loader(data, rows) as loader:
        for change in range(1, changes + 1):
            loader.seek(10 * change)
            loader.set_weights(varied(tokens, random))
            firsts.append(timed(loader.state_dict))
        later = statistics.median(timed(loader.state_dict) for _ in range(99))
        text = json.dumps(loader.state_dict())

    def resume():
        with plait.Loader(data, rows) as loader:
            loader.load_state_dict(json.loads(text))
            next(iter(loader))

    first = statistics.median(firsts[-20:])
    return {"state_bytes": len(text), "state_seconds": later, "first_state_seconds": first, "seconds": timed(resume)}
