"""The corpus of photographs, and what reading it costs in bytes."""

import io
import os
import shutil
import sys
import tarfile
import tempfile

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import environments
from benchmarks.job import CORPUS, PHOTOS, PICTURES, Job

ORIGINALS = "astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg"
SIZE, QUALITY, DISTINCT = (500, 375), 96, 500  # ImageNet's commonest size
SHARD_ROWS, GROUP_ROWS = 1000, 100  # the latter is what datasets writes
FORMS = "images-tar", "images-folder", "images-parquet"


def jpegs(count):
    from PIL import Image

    folder, rng = environments.ENVS / "photos" / "skimage" / "data", np.random.default_rng(0)
    originals = [Image.open(folder / name).convert("RGB") for name in ORIGINALS]
    for number in range(count):
        image = originals[number % len(originals)]
        left, top, right, bottom = rng.uniform(0, 0.1, 4) * (image.size * 2)
        part = image.resize(SIZE, Image.Resampling.LANCZOS, (left, top, image.width - right, image.height - bottom))
        part.save(file := io.BytesIO(), "JPEG", quality=QUALITY)
        yield file.getvalue()


def write_shard(size, number, files):
    """The same pictures as a tar, as a class's folder and as Parquet."""
    tar, folder, parquet = (Job(form, size).folder("photos") for form in FORMS)
    for each in tar, folder / f"class-{number}", parquet:
        each.mkdir(parents=True, exist_ok=True)
    with tarfile.open(tar / f"part-{number:04}.tar", "w", format=tarfile.USTAR_FORMAT) as shard:
        for index, data in enumerate(files):
            (folder / f"class-{number}" / f"{index}.jpg").write_bytes(data)
            for suffix, content in ("jpg", data), ("cls", b"%d" % number):
                member = tarfile.TarInfo(f"{number}-{index}.{suffix}")
                member.size = len(content)
                shard.addfile(member, io.BytesIO(content))
    table = pa.table({"image": [{"bytes": data, "path": "a.jpg"} for data in files], "label": [number] * len(files)})
    pq.write_table(table, parquet / f"part-{number:04}.parquet", row_group_size=GROUP_ROWS, use_dictionary=False)


def ensure():
    """Gives the pictures' mean size."""
    if not (done := CORPUS / "photos.txt").exists():
        environments.install("photos")
        print("Writing the photographs", file=sys.stderr)
        distinct, rng = list(jpegs(DISTINCT)), np.random.default_rng(0)
        for size, shards, rows in ("warm-up", 2, GROUP_ROWS), ("full", PHOTOS // SHARD_ROWS, SHARD_ROWS):
            for form in FORMS:
                shutil.rmtree(CORPUS / size / form, ignore_errors=True)
            for number in range(shards):
                write_shard(size, number, [distinct[index] for index in rng.integers(DISTINCT, size=rows)])
        done.write_text(str(sum(map(len, distinct)) // DISTINCT))
    return {"bytes": int(done.read_text())}


def shares(workload, ranks=8):
    """Of the stored bytes: what a first scan reads, and the most that a rank reads in a pass, over its share."""
    import plait
    from benchmarks.loaders.pictures import shuffled

    def read_bytes():
        return psutil.Process().io_counters().read_chars

    job = Job(workload)
    stored = sum(path.stat().st_size for path in job.folder("photos").rglob("*.*"))
    list(plait.Loader(shuffled(Job(workload, "warm-up")), PICTURES))  # imports
    with tempfile.TemporaryDirectory() as cache:
        os.environ["PLAIT_CACHE"] = cache
        before = read_bytes()
        data = shuffled(job)
        scanned, most = read_bytes() - before, 0
        for rank in range(ranks):
            before = read_bytes()
            with plait.Loader(data, PICTURES, rank=rank, world_size=ranks, last="drop") as loader:
                assert sum(1 for _ in loader) == PHOTOS // PICTURES
            most = max(most, read_bytes() - before)
    return {"scanned": scanned / stored, "ratio": most * ranks / stored}
