"""Recordings that a manifest names: what a segment costs, and what one rank reads."""

import json
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import soundfile

import plait

RATE = 16_000


def sound(seconds, seed=0):
    """Its loudness varies, as that of speech does, so that a seek in FLAC cannot simply reckon where a sample lies."""
    times = np.arange(int(seconds * RATE)) / RATE
    loudness = 10 ** (-1.5 - np.sin(times / 7) * np.sin(times * 2))
    return (loudness * np.random.default_rng(seed).standard_normal(len(times))).clip(-1, 1)


def manifest(folder, rows):
    Path(folder, "manifest.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return plait.read(Path(folder, "manifest.json")).shuffle().load_files("audio")


def cost(work):
    """The CPU seconds of all threads, and the bytes that read calls gave, whether from the disk or the page cache."""
    process = psutil.Process()
    cpu, read = time.process_time(), process.io_counters().read_chars
    work()
    return time.process_time() - cpu, process.io_counters().read_chars - read


def segments(by_hand=False, count=640, seconds=10):
    """For each segment of a ten-minute FLAC, after one pass to warm up."""
    offsets = np.random.default_rng(0).uniform(0, 600 - seconds, count).round(2).tolist()
    with tempfile.TemporaryDirectory() as folder:
        soundfile.write(path := Path(folder, "long.flac"), sound(600), RATE)
        rows = manifest(folder, [{"audio": path.name, "offset": offset, "duration": seconds} for offset in offsets])
        data = rows.decode_audio("audio", offset="offset", duration="duration")

        def with_plait():
            assert sum(len(each) for batch in plait.Loader(data, 32) for each in batch["audio"]) == total

        def with_soundfile():
            parts = (soundfile.read(path, seconds * RATE, round(offset * RATE), dtype="float32") for offset in offsets)
            assert sum(len(samples) for samples, _ in parts) == total

        total, work = count * seconds * RATE, with_soundfile if by_hand else with_plait
        work()
        cpu, read = cost(work)
    return {"seconds": cpu / count, "bytes": read / count}


def one_rank(ranks=8, count=1600):
    """The most that a rank reads in a pass of batches by seconds, its measuring included, against its share."""
    durations = np.random.default_rng(0).uniform(1, 4, count).round(2).tolist()
    with tempfile.TemporaryDirectory() as folder:
        samples = sound(4)
        for number, duration in enumerate(durations):
            soundfile.write(Path(folder, f"{number}.wav"), samples[: round(duration * RATE)], RATE)
        share = sum(path.stat().st_size for path in Path(folder).iterdir()) / ranks
        rows = manifest(folder, [{"audio": f"{n}.wav", "duration": each} for n, each in enumerate(durations)])
        data = rows.decode_audio("audio", duration="duration")
        data.head(1)  # the imports read files too

        def read_by(rank):
            options = {"lanes": ranks, "last": "drop", "rank": rank, "world_size": ranks}
            return cost(lambda: sum(1 for _ in plait.Loader(data, plait.Budget(160, by="duration"), **options)))[1]

        return {"ratio": max(map(read_by, range(ranks))) / share}
