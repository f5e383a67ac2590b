"""Local files that change under a loader."""

import gc
import os
import sys
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
from support.files import encoded, sample, write

import plait


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("kind", ["jsonl", "parquet", "arrow"])
@pytest.mark.parametrize(
    ("damage", "message"), [(os.remove, "cannot be read"), (lambda path: os.truncate(path, 100), "has changed")]
)
@pytest.mark.slow
def test_a_file_that_is_deleted_or_cut_mid_run_is_named_and_not_left_open(tmp_path, kind, damage, message):
    paths = [write(tmp_path / f"{part}.{kind}", sample(2000, 2000 * part)) for part in range(4)]
    gc.collect()
    descriptors = len(os.listdir("/proc/self/fd"))
    with plait.Loader(plait.read(paths), 10, prefetch=0) as loader:
        next(iter(loader))
        damage(paths[3])
        with pytest.raises(plait.DataError, match=rf"3\.{kind} {message}"):
            list(loader)
        assert loader.step == 600
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def test_a_file_that_is_replaced_just_as_it_is_opened_is_not_read(tmp_path, monkeypatch):
    path, other = write(tmp_path / "a.parquet", sample(50, 100)), tmp_path / "new"
    other.write_bytes(path.read_bytes())
    os.utime(other, (0, 0))
    dataset, open_file = plait.read(path), pa.OSFile

    def replaced_first(*arguments):
        if other.exists():
            other.replace(path)
        return open_file(*arguments)

    monkeypatch.setattr(pa, "OSFile", replaced_first)
    with pytest.raises(plait.DataError, match=r"a\.parquet has changed"):
        list(dataset)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("count", [100, 40_000])
@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_a_file_that_is_replaced_with_the_same_size_and_time_is_not_read(tmp_path, kind, count, in_place):
    numbers = np.arange(count)
    old, new = (encoded(pa.table({"n": each}), kind, count) for each in (numbers, numbers[::-1]))
    new = new if kind == "arrow" else old.replace(b"parquet-cpp", b"PARQUET-CPP")  # compression would change the size
    path = write(tmp_path / f"a.{kind}", old)
    dataset, status = plait.read(path), path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # the filesystem's clock ticks slowly
        written = write(path if in_place else tmp_path / "new", new)
        os.utime(written, ns=(status.st_atime_ns, status.st_mtime_ns))
        written.replace(path)
    assert path.stat().st_size == status.st_size
    for _ in range(2):
        with pytest.raises(plait.DataError, match=rf"a\.{kind} has changed"):
            dataset.head(1)


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_a_change_of_permissions_or_links_is_no_change(tmp_path, kind):
    dataset = plait.read(path := write(tmp_path / f"a.{kind}", sample(30), block=10))
    listed = path.stat().st_ctime_ns
    os.link(path, tmp_path / "backup")
    while path.stat().st_ctime_ns == listed:
        path.chmod(0o444)
    assert list(dataset) == sample(30)


def sevens(folder, kind):
    tokens = np.full((4000, 64), 7, np.int32)
    if kind == "tokens":
        np.save(folder / "a.npy", tokens)
        return folder / "a.npy"
    return write(folder / "a.arrow", encoded(pa.table({"input_ids": list(tokens)}), "arrow", 4000))


def overwrite(path):
    with open(path, "r+b") as file:
        file.seek(path.stat().st_size // 4)
        file.write(b"\1" * (path.stat().st_size // 2))


@pytest.mark.parametrize("damage", [overwrite, lambda path: os.truncate(path, 100)])
@pytest.mark.parametrize("kind", ["tokens", "arrow"])
@pytest.mark.parametrize(
    "reading",
    [
        iter,
        lambda data: iter(plait.Loader(data.shuffle().repeat(), 8, prefetch=0)),
        lambda data: iter(plait.Loader(data.repeat().shuffle_buffer(4000).pack(100), 8, prefetch=0)),
    ],
)
def test_a_mapped_file_that_is_rewritten_or_cut_gives_no_new_token(tmp_path, kind, damage, reading):
    path = sevens(tmp_path, kind)
    os.utime(path, (0, 0))  # or the damage may come within the same tick of the filesystem's clock
    batches = reading(plait.read_tokens(path) if kind == "tokens" else plait.read(path))
    served = [next(batches)]
    damage(path)
    with pytest.raises(plait.DataError, match=f"{path.name} has changed"):
        served.extend(islice(batches, 3000))
    assert all(np.all(np.equal(each["input_ids"], 7)) for each in served)


def test_a_batch_does_not_change_with_its_file(tmp_path):
    table = pa.table({"text": pa.array([f"{row:0100}" for row in range(2000)], pa.string_view())})
    path = write(tmp_path / "a.arrow", encoded(table, "arrow", 2000))
    (batch,) = plait.Loader(plait.read(path), 2000, format="arrow")
    overwrite(path)
    assert batch.equals(table)
