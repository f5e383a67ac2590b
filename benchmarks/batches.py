"""Batches by cost and content, beside Lhotse's and sentence-transformers' samplers: `python -m benchmarks.batches`."""

import itertools
import os
import tempfile
import time
import tracemalloc
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import plait

CLIPS, RANKS, SECONDS = 20_000, 4, 360  # the seconds are those of one rank
PAIRS, ANSWERS, PAIRS_AT_ONCE = 20_000, 77, 32


def timed(function, *args):
    """The result, and the CPU seconds on all threads."""
    start = time.process_time()
    return function(*args), time.process_time() - start


def durations(count):
    return np.random.default_rng(0).lognormal(1.7, 0.7, count).clip(0.5, 30)


def pairs(count):
    answers = np.random.default_rng(0).integers(0, ANSWERS, count)
    return {"query": [f"question {row}" for row in range(count)], "answer": [f"answer {each}" for each in answers]}


def clip_loader(count, **options):
    clips = plait.from_rows({"duration": durations(count)}).shuffle()
    return plait.Loader(clips, plait.Budget(RANKS * SECONDS, by="duration"), lanes=RANKS, last="keep", **options)


def pair_loader(count):
    return plait.Loader(plait.from_rows(pairs(count)).shuffle(), PAIRS_AT_ONCE, distinct=True)


def lhotse_sampler(count):
    from lhotse import CutSet, MonoCut
    from lhotse.dataset import DynamicBucketingSampler

    cuts = CutSet([MonoCut(str(row), 0, seconds, 0) for row, seconds in enumerate(durations(count).tolist())])
    warnings.filterwarnings("ignore", ".*eagerly read CutSet")
    return DynamicBucketingSampler(cuts, max_duration=SECONDS, num_buckets=30, shuffle=True, buffer_size=20_000)


def transformers_sampler(count):
    import datasets
    import torch
    from sentence_transformers.base.sampler import NoDuplicatesBatchSampler

    rows = datasets.Dataset.from_dict(pairs(count))
    return NoDuplicatesBatchSampler(rows, PAIRS_AT_ONCE, drop_last=False, generator=torch.Generator(), seed=0)


def useful_work():
    own = [batch["duration"] for rank in range(RANKS) for batch in clip_loader(CLIPS, rank=rank, world_size=RANKS)]
    peers = [[cut.duration for cut in batch] for batch in lhotse_sampler(CLIPS)]
    for name, batches in ("plait", own), ("Lhotse", peers):
        real, padded = sum(map(sum, batches)), sum(len(each) * max(each, default=0) for each in batches)
        yield f"{name}: budget used, padding", f"{real / (SECONDS * len(batches)):.1%}, {1 - real / padded:.1%}"

    lengths = np.random.default_rng(0).lognormal(6, 1, 128 * 200).clip(1, 4096).round()
    for balance in None, "length":
        loader = plait.Loader(plait.from_rows({"length": lengths}).shuffle(), 128, lanes=8, balance=balance)
        loads = np.array([batch["length"].reshape(8, -1).sum(1) for batch in loader])
        yield (
            f"heaviest of 8 ranks over the mean, balance={balance!r}",
            f"{loads.max(1).sum() / loads.mean(1).sum():.3f}",
        )

    answers = pairs(PAIRS)["answer"]
    plain = plait.Loader(plait.from_rows(pairs(PAIRS)).shuffle(), PAIRS_AT_ONCE)
    for name, batches in {
        "plait without distinct": [batch["answer"] for batch in plain],
        "plait": [batch["answer"] for batch in pair_loader(PAIRS)],
        "sentence-transformers": [[answers[row] for row in batch] for batch in transformers_sampler(PAIRS)],
    }.items():
        sharing = sum(count for batch in batches for count in Counter(batch).values() if count > 1)
        yield f"{name}: rows that share an answer, rows served", f"{sharing / PAIRS:.1%}, {sum(map(len, batches)):,}"


def planning():
    """A peer's sampler gives numbers of rows and no data, and so does `len`. The measurements are in the cache."""
    for name, loader_of, peer, sampler_of in [
        ("Budget", clip_loader, "Lhotse", lhotse_sampler),
        ("distinct", pair_loader, "sentence-transformers", transformers_sampler),
    ]:
        for count in 100_000, 1_000_000:
            _, first = timed(len, loader_of(count))
            _, seconds = timed(len, loader_of(count))
            loader = loader_of(count)
            tracemalloc.start()
            len(loader)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            figures = f"{count / seconds:,.0f} rows/s ({count / first:,.0f} with measuring), {peak / 1e6:.0f} MB"
            yield f"planning {name}, {count:,} rows", figures
        _, seconds = timed(lambda sampler: sum(1 for _ in sampler), sampler_of(100_000))
        yield f"{peer}, 100,000 rows", f"{100_000 / seconds:,.0f} rows/s"


def whole_blocks(folder, count=400_000):
    """Every rank plans whole batches, so it decodes every block of a Parquet file, and not only its lanes'."""
    texts = [f"{row} " * 150 for row in range(count)]
    pq.write_table(pa.table({"text": texts, "duration": durations(count)}), folder / "a.parquet", row_group_size=1000)
    data, seconds = plait.read(folder / "a.parquet").shuffle(), []
    for size in 200, plait.Budget(1440, by="duration"):
        len(loader := plait.Loader(data, size, lanes=8, rank=0, world_size=8, last="drop"))
        seconds.append(timed(lambda batches: sum(1 for _ in batches), loader)[1])
    yield "one rank of 8 on Parquet text, CPU time with a Budget over without", f"{seconds[1] / seconds[0]:.1f}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        os.environ["PLAIT_CACHE"] = name
        for what, result in itertools.chain(useful_work(), planning(), whole_blocks(Path(name))):
            print(f"| {what} | {result} |", flush=True)
