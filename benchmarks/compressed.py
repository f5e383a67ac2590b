"""Compressed shards that do not fit the cache, shuffled by file."""

import os
import tempfile
from pathlib import Path

import zstandard

import plait
from benchmarks.job import ROWS, WINDOW, Job
from plait.formats import unpack


def one_rank(rank=3, ranks=8):
    """Over a pass: the bytes that a rank unpacks against its share of them, and those that the cache then holds."""
    job, unpacked, decompress = Job("jsonl"), [], unpack._decompress
    files, folder = list(map(Path, job.files("code"))), job.folder("code", "zstd")
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        (folder / f"{file.name}.zst").write_bytes(zstandard.compress(file.read_bytes(), 1))

    def counted(*arguments):
        for piece in decompress(*arguments):
            unpacked.append(len(piece))
            yield piece

    def cached():
        return sum(path.stat().st_size for path in Path(cache).rglob("*") if path.is_file())

    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(PLAIT_CACHE=cache, PLAIT_CACHE_LIMIT="100MB")
        data = plait.read(folder).shuffle(window=WINDOW, unit="file")
        unpack._decompress, before = counted, cached()
        with plait.Loader(data, ROWS, rank=rank, world_size=ranks, last="drop") as loader:
            assert sum(1 for _ in loader) == len(data) // ROWS
        return {"ratio": sum(unpacked) * ranks / sum(file.stat().st_size for file in files), "bytes": cached() - before}
