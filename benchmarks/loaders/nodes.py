"""torchdata.nodes over a block reader written by hand, which shuffles inside one block only."""

import numpy as np
import pyarrow as pa
from torchdata import nodes

from benchmarks.job import BLOCK, ROWS, SHARES
from benchmarks.loaders import parts


def load(job, threads=0):
    rng = np.random.default_rng(0)
    order = rng.permutation(BLOCK)
    indices = pa.array(order)

    def rows(read):
        if job.form == "tokens":
            documents = parts.token_lists(read())
            return [documents[i] for i in order.tolist()]
        return read().take(indices).to_pylist()

    def source(name):
        readers = parts.block_readers(job, name)
        blocks = nodes.IterableWrapper([readers[i] for i in rng.permutation(len(readers))])
        return nodes.Unbatcher(nodes.ParallelMapper(blocks, rows, num_workers=threads))

    mixed = nodes.MultiNodeWeightedSampler({name: source(name) for name in SHARES}, SHARES)
    chunks = nodes.Batcher(mixed, ROWS)
    if job.form == "tokens":
        chunks = nodes.Mapper(chunks, np.concatenate)
    return parts.finish(job, nodes.Loader(chunks))
