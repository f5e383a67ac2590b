"""What it costs to partition one source into 24 parts, and to train on a mix of them."""

import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import plait
from benchmarks.speed import memory
from plait.sources.files import FileSource

PARTS, ROWS, GROUP_ROWS, WORDS, FILES = 24, 480_000, 500, 200, 4


def write(folder, rows, by_folder):
    """Documents of about 1 kB, whose topics are spread evenly over every row group."""
    rng = np.random.default_rng(0)
    words = rng.integers(97, 123, (30_000, 5), np.uint8)
    words[:, -1] = ord(" ")
    for file in range(FILES):
        letters = words[rng.zipf(1.2, rows // FILES * WORDS) % len(words)].ravel()
        ends = np.arange(0, len(letters) + 1, 5 * WORDS, dtype=np.int32)
        text = pa.StringArray.from_buffers(rows // FILES, pa.py_buffer(ends), pa.py_buffer(letters))
        table = pa.table({"text": text, "topic": rng.integers(PARTS, size=len(text))})
        if by_folder:
            pq.write_to_dataset(table, folder, ["topic"], min_rows_per_group=GROUP_ROWS, row_group_size=GROUP_ROWS)
        else:
            pq.write_table(table, folder / f"{file}.parquet", row_group_size=GROUP_ROWS)


def passes(rows=ROWS):
    """How often the source's blocks are loaded while it is partitioned."""
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), rows, False)
        data, start = plait.read(folder), time.perf_counter()
        with mock.patch.object(FileSource, "load", autospec=True, side_effect=FileSource.load) as load:
            assert len(data.partition("topic")) == PARTS
        return {"ratio": load.call_count * GROUP_ROWS / rows, "seconds": time.perf_counter() - start}


def training(way, rows=ROWS, window=2000):
    """Half a pass over the `whole` source, or over a mix of the parts of its `parquet`, `cache` or `folders`."""
    with tempfile.TemporaryDirectory() as folder:
        (files := Path(folder, "files")).mkdir()
        write(files, rows, way == "folders")
        data = plait.read(files).cache(Path(folder, "cache")) if way == "cache" else plait.read(files)
        data = data if way == "whole" else plait.mix(data.partition("topic"))
        steps = rows // 2 // 256
        with plait.Loader(data.shuffle(window=window).repeat(), 256, lanes=1, steps=steps, format="arrow") as loader:
            start, cpu = time.perf_counter(), time.process_time()
            first = [time.perf_counter() - start for _ in loader][0]  # noqa: RUF015
            seconds, cpu, count = time.perf_counter() - start, time.process_time() - cpu, 256 * steps
            held = memory(psutil.Process())
    return {"speed": count / seconds, "cpu": cpu / count, "memory": held, "first_batch": first}
