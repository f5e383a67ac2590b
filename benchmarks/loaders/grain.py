"""grain. It reads neither Arrow nor JSONL, so those get random-access sources written by hand."""

import json
import mmap
from functools import cached_property
from pathlib import Path

import grain
import numpy as np
from absl import flags

from benchmarks.job import BLOCK, LENGTH, ROWS, SEQUENCES, SHARES, WINDOW
from benchmarks.loaders import parts

flags.FLAGS.mark_as_parsed()  # grain's workers read absl flags, which only absl.app would parse

BINS = 128
IN_MEMORY = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)  # its advice for data in memory


class Source:
    """Opens its files on first use, so that it can be sent to a worker."""

    def __init__(self, job, name):
        self.job, self.name = job, name
        self.rows = BLOCK * len(parts.block_readers(job, name))

    def __len__(self):
        return self.rows


class Blocks(Source):
    @cached_property
    def blocks(self):
        return [block for path in self.job.files(self.name) for block in parts.mapped_blocks(path)]

    def __getitem__(self, index):
        return self.blocks[index // BLOCK][index % BLOCK].as_py()


class TokenLists(Blocks):
    @cached_property
    def arrays(self):
        return [(block.values.to_numpy(), block.offsets.to_numpy()) for block in self.blocks]

    def __getitem__(self, index):
        values, offsets = self.arrays[index // BLOCK]
        return values[offsets[index % BLOCK] : offsets[index % BLOCK + 1]]


class Lines(Source):
    @cached_property
    def files(self):
        def opened(path):
            with open(path, "rb") as file:
                data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            return data, parts.line_offsets(self.job, self.name, path)

        return [opened(path) for path in self.job.files(self.name)]

    def __getitem__(self, index):
        number, line = divmod(index, self.rows // len(self.files))
        data, offsets = self.files[number]
        return json.loads(data[offsets[line] : offsets[line + 1]])["text"]


def parquet_rows(job):
    def source(name):
        files = grain.MapDataset.source(job.files(name)).shuffle(seed=0)
        files = grain.experimental.InterleaveIterDataset(
            files.map(grain.experimental.ParquetIterDataset), cycle_length=1
        )
        return grain.experimental.WindowShuffleIterDataset(files, window_size=WINDOW, seed=0)

    rows = grain.IterDataset.mix([source(name) for name in SHARES], list(SHARES.values()))
    return rows.batch(ROWS, batch_fn=lambda rows: [row["text"] for row in rows])


def mixed(job):
    source = {"tokens": TokenLists, "jsonl": Lines}.get(job.form, Blocks)
    sources = [grain.MapDataset.source(source(job, name)).shuffle(seed=0).repeat() for name in SHARES]
    return grain.MapDataset.mix(sources, list(SHARES.values()))


def in_workers(batches, workers):
    return batches.mp_prefetch(grain.MultiprocessingOptions(num_workers=workers)) if workers else batches


def load(job, workers=0):
    if job.form == "parquet":
        return in_workers(parquet_rows(job), workers)
    # The hand-written packer: grain's ConcatThenSplitIterDataset is slower.
    chunks = mixed(job).batch(ROWS, batch_fn=np.concatenate if job.form == "tokens" else list)
    return parts.finish(job, in_workers(chunks.to_iter_dataset(IN_MEMORY), workers))


def first_fit(job, workers=0):
    documents = mixed(job).map(lambda ids: {"ids": ids[:LENGTH]}).to_iter_dataset(IN_MEMORY)
    rows = grain.experimental.FirstFitPackIterDataset(documents, length_struct={"ids": LENGTH}, num_packing_bins=BINS)
    return parts.map_lazily(lambda batch: batch["ids_segment_ids"], in_workers(rows.batch(SEQUENCES), workers))


def concat_then_split(job):
    """grain's own packer, which has a state."""
    documents = mixed(job).map(lambda ids: {"ids": ids}).to_iter_dataset(IN_MEMORY)
    rows = grain.experimental.ConcatThenSplitIterDataset(documents, length_struct={"ids": LENGTH})
    return rows.batch(SEQUENCES)


def saved_state(job, percent):
    """The state at that share of a pass. It takes a minute to reach, so it is kept."""

    def write(folder):
        batches = iter(concat_then_split(job))
        for _ in range(job.steps_to(percent)):
            next(batches)
        Path(folder, "state.json").write_text(json.dumps(batches.get_state()))

    return json.loads(Path(parts.prepared(job, "grain", f"at-{percent}", write), "state.json").read_text())
