"""Joins: `python -m benchmarks.joins [rows of the keyed side]`. Speeds are by CPU time."""

import json
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import plait

DOCUMENTS, LOOKUPS = 100_000, 50_000


def write(path, columns):
    if path.suffix == ".parquet":
        pq.write_table(pa.table(columns), path, row_group_size=2000)
    else:
        rows = (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return plait.read(path)


def seconds(data):
    began = time.process_time()
    with plait.Loader(data.shuffle(), 250) as loader:
        assert sum(1 for _ in loader) == len(data) // 250
    return time.process_time() - began


def by_row(folder, most_lines):
    """Its speed as a share of that of the same columns in one file. Both sides have the ids, which are compared."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnop", k=rng.randrange(2, 9))) for _ in range(5000)]
    lines = [" ".join(rng.choices(words, k=40)) for _ in range(20_000)]
    ids = {"id": [f"doc-{n}" for n in range(DOCUMENTS)]}
    texts = {"text": [" ".join(rng.choices(lines, k=rng.randint(1, most_lines))) for _ in range(DOCUMENTS)]}
    scores = {"score": [rng.random() for _ in range(DOCUMENTS)], "topic": rng.choices(words[:24], k=DOCUMENTS)}
    for suffix in "jsonl", "parquet":
        parts = {"whole": ids | texts | scores, "texts": ids | texts, "scores": ids | scores}
        whole, main, side = (write(folder / f"{name}.{suffix}", columns) for name, columns in parts.items())
        alone, joined = np.min([[seconds(data) for data in (whole, main.join(side))] for _ in range(3)], axis=0)
        size = sum(map(len, texts["text"])) // DOCUMENTS
        print(f"by row, {suffix}, texts of {size:,} bytes: {alone / joined:.0%} of {DOCUMENTS / alone:,.0f} rows/s")


def write_keyed(folder, rows):
    with pq.ParquetWriter(folder / "corpus.parquet", pa.schema({"_id": pa.string(), "text": pa.string()})) as writer:
        for start in range(0, rows, 30_000):
            ids = [f"doc-{n}" for n in range(start, min(rows, start + 30_000))]
            writer.write_table(pa.table({"_id": ids, "text": [f"the passage of {id} " * 4 for id in ids]}))
    write(folder / "picks.parquet", {"_id": [f"doc-{n}" for n in np.random.default_rng(0).integers(0, rows, LOOKUPS)]})


def by_key(folder, title):
    began = time.process_time()
    data = plait.read(folder / "picks.parquet").join(plait.read(folder / "corpus.parquet"), on="_id")
    opening, reading = time.process_time() - began, seconds(data)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"by key, {title}: join() {opening:.1f} s, {LOOKUPS / reading:,.0f} rows/s, peak {peak / 1e6:.0f} MB")


def in_a_process(function, *arguments):
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        os.environ["PLAIT_CACHE"] = f"{name}/cache"
        for most_lines in 15, 1:
            in_a_process(by_row, Path(name), most_lines)
        in_a_process(write_keyed, Path(name), int(sys.argv[1]) if sys.argv[1:] else 10_000_000)
        for title in "empty cache", "full cache":
            in_a_process(by_key, Path(name), title)
