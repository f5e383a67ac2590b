"""Memory, open files, threads and the cache."""

import gc
import gzip
import os
import sys
import threading
import weakref

import pyarrow as pa
import pytest
from checker import column
from support.files import batches, calls, encoded, jsonl, output, rows, sample, start, write

import plait
from plait.formats import unpack
from plait.formats.parquet import Parquet
from plait.io import disk_cache
from plait.io.local import LocalFile
from plait.runtime import blocks
from plait.sources.files import FileSource
from plait.sources.opening import open_files

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and resource limits")


@pytest.fixture
def awkward(tmp_path):
    """Files that are read through the cache: whole-file gzip, and a giant row group."""
    write(tmp_path / "data" / "1.jsonl.gz", gzip.compress(jsonl(sample(2000))))
    write(tmp_path / "data" / "2.parquet", sample(33_000, 2000), 10**6)
    write(tmp_path / "data" / "3.arrow.gz", gzip.compress(encoded(sample(1000, 35_000), "arrow")))
    return tmp_path / "data"


def shuffled(path, **options):
    return batches(plait.read(path).shuffle(window=2048), 4096, **options)


def test_the_memory_budget_spills_and_changes_no_batch(tmp_path, monkeypatch, plait_cache):
    path = write(tmp_path / "a.parquet", sample(20_000, width=80))
    spills = calls(monkeypatch, blocks, "_spill")
    expected = shuffled(path)
    assert not spills
    assert shuffled(path, memory=100_000) == expected
    assert spills
    assert not list(plait_cache.glob("spill*"))


def test_a_block_is_shared_while_held_and_freed_after(tmp_path, monkeypatch):
    source, store = (
        open_files(write(tmp_path / "a.parquet", sample(3000, width=80))),
        blocks.BlockStore(100_000, threads=2),
    )
    decodes, spills = calls(monkeypatch, FileSource, "decode"), calls(monkeypatch, blocks, "_spill")
    first = store.open(source, 0)
    assert store.open(source, 0) is first
    assert first.rows() is first.rows()
    second = store.open(source, 1)
    assert second.rows().to_pylist() == sample(1000, 1000, 80)
    assert (len(decodes), len(spills), store.held) == (2, 1, first.rows().get_total_buffer_size())
    store._local.close()  # its thread may still refer to the block
    reference = weakref.ref(first)
    del first
    assert (reference(), store.held) == (None, 0)


@pytest.mark.slow
def test_uncompressed_arrow_is_neither_copied_nor_threaded(tmp_path, monkeypatch):
    spills = calls(monkeypatch, blocks, "_spill")
    source, store = open_files(write(tmp_path / "a.arrow", sample(5000, width=200))), blocks.BlockStore(0, threads=2)
    gc.collect()
    before, threads = pa.total_allocated_bytes(), set(threading.enumerate())
    held = [store.open(source, index).rows() for index in range(5)]
    assert pa.Table.from_batches(held).to_pylist() == sample(5000, width=200)
    assert pa.total_allocated_bytes() - before < 10_000
    assert (len(spills), set(threading.enumerate()) - threads) == (0, set())


def test_giant_row_groups_and_gzip_are_decoded_once(awkward, monkeypatch):
    groups, unpacks = calls(monkeypatch, Parquet, "decode"), calls(monkeypatch, unpack, "_decompress")
    for rank in range(2):
        shuffled(awkward, rank=rank, world_size=2, last="keep")
    whole = [call for call in unpacks if call[-1] > 2**16]  # the others look at the head
    assert (len(groups), len(whole)) == (1, 2)


@pytest.mark.parametrize("damage", ["delete", "cut", "flip"])
def test_a_deleted_or_damaged_cache_is_rebuilt(awkward, plait_cache, damage):
    expected = shuffled(awkward)
    assert {entry.kind for entry in disk_cache.contents()} == {"catalog", "unpacked", "decoded"}
    for entry in disk_cache.contents():
        content = entry.path.read_bytes()
        entry.path.unlink()
        if damage != "delete":
            entry.path.write_bytes(content[:-100] if damage == "cut" else content.replace(b"x", b"y"))
    assert shuffled(awkward) == expected


def test_a_copy_that_is_damaged_or_evicted_mid_run_is_unpacked_again(awkward):
    data = plait.read(awkward / "1.jsonl.gz")
    (entry,) = [each for each in disk_cache.contents() if each.kind == "unpacked"]
    entry.path.write_bytes(entry.path.read_bytes().replace(b"x", b"y"))
    assert list(data) == sample(2000)
    disk_cache.clear()
    assert list(data) == sample(2000)


@pytest.mark.slow
def test_a_row_group_is_read_without_the_rest_of_a_large_footer(tmp_path, monkeypatch):
    wide = [{f"column {n}": f"{i} {n}" for n in range(20)} | {"nested": {"x": [i]}} for i in range(200)]
    data = plait.read(write(tmp_path / "a.parquet", wide, 1))
    reads = calls(monkeypatch, LocalFile, "read")
    assert list(data) == wide
    assert 0 < max(length for _, _, length in reads) < 4000


def test_a_tiny_cache_evicts_only_its_own_files(tmp_path, plait_cache, monkeypatch):
    mine = [write(plait_cache / name, "mine") for name in ("notes.txt", "unpacked-1.plait", "sub/a.part")]
    for index in range(8):
        write(tmp_path / f"{index}.jsonl.gz", gzip.compress(jsonl(sample(1000, 1000 * index))))
    monkeypatch.setenv("PLAIT_CACHE_LIMIT", "150 kB")
    with pytest.warns(UserWarning, match="PLAIT_CACHE_LIMIT"):
        assert sorted(column(shuffled(tmp_path))) == list(range(8000))
    assert 0 < sum(entry.size for entry in disk_cache.contents()) <= 150_000
    assert disk_cache.clear() > 0
    assert sorted(path for path in plait_cache.rglob("*") if path.is_file()) == sorted(mine)
    monkeypatch.setenv("PLAIT_CACHE_LIMIT", "plenty")
    with pytest.raises(plait.ConfigError, match="PLAIT_CACHE_LIMIT"):
        rows(tmp_path)


def test_an_unwritable_cache_warns_or_is_a_clear_error(awkward, tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE", str(write(tmp_path / "a file", "") / "cache"))
    with pytest.warns(UserWarning, match="Cannot write to the cache"):
        assert rows(write(tmp_path / "a.jsonl", sample(3))) == sample(3)
        data = plait.read(awkward / "[12]*")
    with pytest.raises(plait.PlaitError, match=r"Cannot write to the cache.*set PLAIT_CACHE"):
        list(data)


@linux
@pytest.mark.slow
def test_a_full_disk_is_a_clear_error_and_leaves_no_half_file(awkward, plait_cache):
    code = """
        import resource, sys, plait
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        for path in sys.argv[1:]:
            try:
                list(plait.Loader(plait.read(path), 64, memory=0))
            except plait.PlaitError as error:
                print(error)
    """
    paths = [*awkward.glob("[12]*"), write(awkward.parent / "spills.parquet", sample(2000, width=80))]
    assert output(start(code, *paths)).count("Cannot write to the cache") == 3
    assert {path.name.split("-")[0] for path in plait_cache.iterdir() if path.stat().st_size} == {"catalog"}
    assert len(rows(awkward)) == 36_000


@linux
@pytest.mark.slow
def test_loaders_share_a_cache_in_which_one_was_killed_mid_write(awkward, plait_cache):
    code = """
        import os, sys, plait
        if sys.argv[2] == "die":
            os.replace = lambda *_: os.kill(os.getpid(), 9)
        print(sum(row["id"] for row in plait.read(sys.argv[1]).shuffle()))
    """
    with start(code, awkward, "die") as victim:
        assert victim.wait(60) == -9
    assert list(plait_cache.glob("*.part"))
    assert {output(each) for each in [start(code, awkward, "live") for _ in range(4)]} == {str(sum(range(36_000)))}
    assert not list(plait_cache.glob("*.part"))


@linux
@pytest.mark.slow
def test_many_shards_are_read_with_few_open_files(tmp_path):
    kinds = {"jsonl": 400, "parquet": 400, "arrow": 400}
    for kind, count in kinds.items():
        original = write(tmp_path / f"0.{kind}", [{"text": "x" * 40_000}])
        for index in range(1, count):
            os.link(original, tmp_path / f"{index}.{kind}")
    code = """
        import resource, sys, plait
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        print(sum(len(batch["text"]) for batch in plait.Loader(plait.read(sys.argv[1]).shuffle(), 64, memory=10**7)))
    """
    assert output(start(code, tmp_path)) == "1200"


@linux
@pytest.mark.parametrize("kind", ["arrow", "parquet"])
@pytest.mark.slow
def test_ten_times_the_data_needs_the_same_memory(tmp_path, kind):
    original = write(tmp_path / f"a.{kind}", [{"text": f"{i:04000}"} for i in range(1000)], 100)
    code = """
        import re, sys, plait
        data = plait.read([sys.argv[1]] * int(sys.argv[2])).shuffle(window=400)
        for batch in plait.Loader(data, 256, lanes=2, prefetch=0, memory=2**25):
            pass
        print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    """
    small, large = (int(output(start(code, original, copies))) for copies in (10, 100))
    assert large < 1.2 * small


def test_a_script_that_takes_one_batch_exits_cleanly(awkward):
    code = """
        import sys, plait
        batches = iter(plait.Loader(plait.read([sys.argv[1]] * 20).shuffle().repeat(), 64))
        print(len(next(batches)["id"]))
    """
    process = start(code, awkward)
    assert process.communicate(timeout=60) == ("64\n", "")
    assert process.returncode == 0


def test_ranks_with_separate_caches_agree_and_write_nothing_beside_the_data(awkward, tmp_path, monkeypatch):
    before, served = sorted(awkward.iterdir()), []
    for rank in range(2):
        monkeypatch.setenv("PLAIT_CACHE", str(tmp_path / f"cache {rank}"))
        served += column(shuffled(awkward, rank=rank, world_size=2, last="keep"))
    assert (sorted(served), sorted(awkward.iterdir())) == (list(range(36_000)), before)
