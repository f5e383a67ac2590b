"""A NumPy memmap of tokens, indexed at random by hand. It keeps no state."""

import numpy as np

from benchmarks.job import LENGTH, SEQUENCES


def rows_and_order(job, batch_size):
    tokens = np.memmap(job.token_file, np.uint16, "r")
    count = len(tokens) // (LENGTH * batch_size) * batch_size
    return tokens[: count * LENGTH].reshape(count, LENGTH), np.random.default_rng(0).permutation(count)


def indexed(job, batch_size=SEQUENCES):
    """One NumPy index for each batch."""
    rows, order = rows_and_order(job, batch_size)
    return (rows[some] for some in order.reshape(-1, batch_size))


def stacked(job, batch_size=SEQUENCES):
    """A slice for each row, as in nanoGPT."""
    rows, order = rows_and_order(job, batch_size)
    return (np.stack([rows[row] for row in some]) for some in order.reshape(-1, batch_size))
