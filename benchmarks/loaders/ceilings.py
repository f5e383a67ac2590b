"""Each workload's one unavoidable job and nothing else. An int stands for that many rows or tokens done."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from benchmarks.job import BLOCK, ROWS, Job, cores
from benchmarks.loaders import parts


def load(job):
    ceilings = {"parquet": decode, "jsonl": decode, "packed": join_slices, "online": tokenize}
    return ceilings.get(job.workload, gather)(parts.mixed_blocks(job), job)


def gather(readers, job):
    order = np.random.default_rng(0).permutation(BLOCK)
    batches = [pa.array(order[start : start + ROWS]) for start in range(0, BLOCK, ROWS)]
    for read in readers:
        for indices in batches:
            yield len(read().take(indices).to_pylist())


def decode(readers, job):
    pool = ThreadPoolExecutor(cores())
    try:
        yield from pool.map(lambda read: len(read()), readers)
    finally:
        pool.shutdown(cancel_futures=True)


def join_slices(readers, job):
    order = np.random.default_rng(0).permutation(BLOCK).tolist()
    for read in readers:
        documents = parts.token_lists(read())
        for start in range(0, BLOCK, ROWS):
            yield len(np.concatenate([documents[i] for i in order[start : start + ROWS]]))


def tokenize(readers, job, blocks=100):
    """The tokenizer alone: its strings lie ready, and its ids are not even fetched."""
    counted = parts.mixed_blocks(Job("packed", job.size))[:blocks]  # the same documents, tokenized
    texts = [text for read in readers[:blocks] for text in read().to_pylist()]
    lengths = np.concatenate([np.diff(read().offsets) for read in counted])
    chunks = np.array_split(np.random.default_rng(0).permutation(len(texts)), len(texts) // ROWS)
    batches = [([texts[i] for i in chunk], int(lengths[chunk].sum())) for chunk in chunks]
    encode = parts.Tokenizer().encode

    def run():
        for batch, tokens in batches:
            encode(batch)
            yield tokens

    return run()
