"""What an index costs to build, and what it saves."""

import resource
import struct
import tempfile
import time
import uuid
from itertools import islice

import numpy as np
import psutil
import pyarrow as pa

import plait
from benchmarks.job import CORPUS, LENGTH, SHARES, TOKENIZER, WINDOW, Job
from benchmarks.speed import memory

FILES, DOCUMENTS = 1000, 10_000_000  # in each file


def building(workload):
    """All three sources, from their files to a finished index."""
    job = Job(workload)
    plait.read(Job(workload, "warm-up").folder("code")).tokenize(str(TOKENIZER)).head()
    rows = [plait.read(job.folder(name)).tokenize(str(TOKENIZER)) for name in SHARES]
    job.warm_page_cache()
    start, cpu = time.perf_counter(), time.process_time()
    indexed = [each.index(version=str(uuid.uuid4())) for each in rows]
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    tokens = sum(len(each.pack(1)) for each in indexed)
    return {"speed": tokens / seconds, "cpu": cpu / tokens, "memory": memory(psutil.Process()), "first_batch": seconds}


def checking():
    """What opening a stored index and a stored cache takes beyond computing as many rows as their checks do."""
    calls, seconds = [], []
    rows = plait.read(Job("parquet").folder("prose")).filter(lambda row: calls.append(1) or len(row["text"]) % 10)
    rows = rows.tokenize(str(TOKENIZER))
    for store in rows.index, rows.cache:
        with tempfile.TemporaryDirectory() as folder:
            store(folder)
            calls.clear()
            start = time.perf_counter()
            store(folder)
            opened = time.perf_counter()
            rows.head(len(calls) * 9 // 10)
            seconds.append(opened - start - (time.perf_counter() - opened))
    return {"seconds": max(seconds)}


def synthetic_files():
    """Links to one pair of Megatron files. Its documents have lognormal lengths, and its tokens are a hole."""
    folder = CORPUS / "billions"
    if not (folder / f"{FILES - 1}.idx").exists():
        folder.mkdir(exist_ok=True)
        lengths = np.random.default_rng(0).lognormal(6, 1, DOCUMENTS).astype("<i4") + 1
        ends = 2 * lengths.cumsum(dtype="<i8")
        with (folder / "0.idx").open("wb") as file:
            file.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, DOCUMENTS, DOCUMENTS + 1))
            file.writelines([lengths.data, (ends - 2 * lengths).data, np.arange(DOCUMENTS + 1, dtype="<i8").data])
        with (folder / "0.bin").open("wb") as file:
            file.truncate(ends[-1])
        for name in (f"{number}.{suffix}" for number in range(1, FILES) for suffix in ("bin", "idx")):
            (folder / name).unlink(missing_ok=True)
            (folder / name).hardlink_to(folder / f"0{name[-4:]}")
    return folder


def billions():
    """From `read_tokens` to the batch of step 1,000,000, on one rank of 1,024. The first run also scans the files."""
    folder, start = synthetic_files(), time.perf_counter()
    data = plait.read_tokens(folder).shuffle().repeat().pack(4096, labels="next")
    with plait.Loader(data, 1024, lanes=1024, rank=517, world_size=1024) as loader:
        loader.seek(10**6)
        next(iter(loader))
        seconds = time.perf_counter() - start
    assert len(plait.read_tokens(folder)) == FILES * DOCUMENTS
    return {"seconds": seconds, "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}


def share(endless, method="concat", ranks=8):
    """The most bytes that any rank gives to the tokenizer in a pass, over its share of them."""
    counts = []

    def counted(batch):
        counts.append(sum(len(text.encode()) for text in batch["text"]))
        return batch

    rows = plait.read(Job("arrow").folder("prose")).map(counted, batched=True).tokenize("bytes")
    rows = rows.index(version=str(uuid.uuid4())).shuffle(window=WINDOW)
    whole, steps, most = sum(counts), len(rows.pack(LENGTH, method=method)) // 64, 0
    for rank in range(ranks):
        counts.clear()
        data = (rows.repeat() if endless else rows).pack(LENGTH, method=method)
        with plait.Loader(data, 64, rank=rank, world_size=ranks, last="drop", steps=steps) as loader:
            assert sum(1 for _ in islice(loader, steps)) == steps
        most = max(most, sum(counts))
    return {"ratio": most * ranks / whole}


ARRANGED = {
    "best-fit": lambda rows: rows.pack(8192, method="best_fit"),
    "concat after a mix": lambda rows: plait.mix({"a": rows, "b": rows}).pack(8192),
    "grouping": lambda rows: rows.group_by_length(),
    "a mix by tokens": lambda rows: plait.mix({"a": rows, "b": rows}, {"a": 1, "b": 2}, by="tokens"),
}


def planning(way, lanes=None, count=1_000_000):
    """Seeking through one pass's worth of measured documents, which reads none of them."""
    ends = np.append(0, (np.random.default_rng(0).lognormal(6, 1, count).astype(np.int64) + 1).cumsum())
    tokens = pa.LargeListArray.from_arrays(ends, np.zeros(ends[-1], np.int8))
    data = ARRANGED[way](plait.from_rows(pa.table({"input_ids": tokens})).index().shuffle().repeat())
    is_packed = way in ("best-fit", "concat after a mix")
    with plait.Loader(data, 64, lanes=lanes) as loader:
        start, cpu = time.perf_counter(), time.process_time()
        loader.seek(int(ends[-1] // 8192 if is_packed else count) // 64)
        seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    return {"speed": count / seconds, "cpu": cpu / count, "memory": memory(psutil.Process()), "first_batch": seconds}
