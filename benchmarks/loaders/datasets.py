"""Hugging Face datasets, memory-mapped and streaming."""

import datasets
import numpy as np
import pyarrow as pa

from benchmarks.job import ROWS, SHARES, WINDOW
from benchmarks.loaders import parts

datasets.disable_progress_bars()
datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0

RUN = 32  # a stream is mixed in runs of so many rows, which is many times faster than row by row


def in_workers(dataset, batch_size, workers, collate):
    from torch.utils.data import DataLoader  # slow to import, and most runs do without

    return DataLoader(dataset, batch_size, num_workers=workers, collate_fn=collate)


class Chunks:
    """A map-style dataset whose items are whole batches, so that a worker sends one object for each."""

    def __init__(self, job, rows):
        self.job, self.rows = job, rows.with_format("arrow")  # so that token lists never become Python ints

    def __len__(self):
        return len(self.rows) // ROWS

    def __getitem__(self, index):
        return parts.chunk_of(self.job, self.rows[index * ROWS : (index + 1) * ROWS].column(0))


def mixed(job):
    def mapped(name):
        blocks = [block for path in job.files(name) for block in parts.mapped_blocks(path)]
        return datasets.Dataset(pa.table({job.column: pa.chunked_array(blocks)}), fingerprint=name)

    # What interleave_datasets gives for shuffled sources, without its slow Python loop over the rows.
    sources = [mapped(name) for name in SHARES]
    return datasets.concatenate_datasets(sources).select(parts.mixed_order(list(map(len, sources))))


def by_data_loader(job, workers=0):
    """As its own documentation uses it with PyTorch: a DataLoader fetches each batch's rows."""
    if not job.packs:
        return in_workers(mixed(job), ROWS, workers, lambda rows: [row["text"] for row in rows])
    rows = mixed(job).with_format("numpy")
    return parts.pack(in_workers(rows, ROWS, workers, lambda rows: np.concatenate([row[job.column] for row in rows])))


def load(job, workers=0):
    chunks = Chunks(job, mixed(job))
    if not workers:
        return parts.finish(job, map(chunks.__getitem__, range(len(chunks))))
    return parts.finish(job, in_workers(chunks, None, workers, lambda chunk: chunk))


def streaming(job, workers=0):
    builder = {"parquet": "parquet", "jsonl": "json"}.get(job.form, "arrow")
    sources = [
        datasets.load_dataset(builder, data_files=job.files(name), split="train", streaming=True)
        .shuffle(seed=0, buffer_size=WINDOW, max_buffer_input_shards=1)
        .batch(RUN)
        for name in SHARES
    ]
    runs = datasets.interleave_datasets(sources, list(SHARES.values()), seed=0)
    return in_workers(runs, ROWS // RUN, workers, lambda runs: [text for run in runs for text in run["text"]])
