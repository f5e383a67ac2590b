"""A PromptPool of a million prompts, half of which have weights: `python -m benchmarks.prompt_pool`."""

import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import plait

PROMPTS, AT_ONCE, CALLS = 1_000_000, 1024, 800  # so many calls go past the end of the first pass


def write_prompts(folder):
    texts = [f"Question {row}: {'what is the sum of these numbers? ' * (2 + row % 8)}" for row in range(PROMPTS)]
    pq.write_table(pa.table({"prompt": texts, "answer": range(PROMPTS)}), folder / "a.parquet", row_group_size=1000)
    with open(folder / "a.jsonl", "w") as file:
        file.writelines(json.dumps({"prompt": text, "answer": row}) + "\n" for row, text in enumerate(texts))


def timed(function, *args):
    """The result, and the milliseconds of CPU time on all threads."""
    start = time.process_time()
    return function(*args), 1000 * (time.process_time() - start)


def measure(path):
    data, random = plait.read(path).shuffle(), np.random.default_rng(0)
    pool, making = timed(plait.PromptPool, data)
    pool.set_weights(dict(zip(random.permutation(PROMPTS)[::2].tolist(), random.random(PROMPTS // 2), strict=True)))
    state, saving = timed(pool.state_dict)
    takes, settings = [], []
    for _ in range(CALLS):
        rows, taking = timed(pool.take, AT_ONCE)
        weights = {row["_row"]: random.random() for row in rows}
        takes.append(taking)
        settings.append(timed(pool.set_weights, weights)[1])
        pool.done([row["_ticket"] for row in rows])
    for name, times in ("take", takes), ("set_weights", settings):
        typical, slow = statistics.median(times), np.percentile(times, 99)
        print(f"{path.name}, {name}: median {typical:.1f} ms, 99th percentile {slow:.1f} ms, most {max(times):.1f} ms")
    pool.set_weights(dict.fromkeys(range(PROMPTS), 1e-12))
    rare = statistics.median(timed(pool.take, AT_ONCE)[1] for _ in range(3))
    print(f"{path.name}, take with every weight at 1e-12: {rare:.0f} ms")
    size = len(json.dumps(state)) / 1e6
    print(f"{path.name}: made in {making:.0f} ms; a state of {size:.2f} MB in {saving:.0f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        write_prompts(Path(name))
        for file in "a.parquet", "a.jsonl":
            measure(Path(name, file))
