"""A reader by hand that shuffles across blocks, as plait does. It keeps no state, and is not split over ranks."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from benchmarks.job import ROWS, cores
from benchmarks.loaders import parts

BLOCKS = 8  # in a window


def load(job):
    readers, rng = parts.mixed_blocks(job), np.random.default_rng(0)

    def batches():
        with ThreadPoolExecutor(cores()) as pool:
            ahead = list(map(pool.submit, readers[:BLOCKS]))
            for start in range(BLOCKS, len(readers) + BLOCKS, BLOCKS):
                window, ahead = ahead, list(map(pool.submit, readers[start : start + BLOCKS]))
                rows = pa.concat_arrays([chunk for block in window for chunk in block.result().chunks])
                order = rng.permutation(len(rows))
                for first in range(0, len(order), ROWS):
                    yield len(rows.take(order[first : first + ROWS]).to_pylist())

    return batches()
