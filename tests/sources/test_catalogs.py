"""Catalogs, fingerprints, and how files form blocks."""

import gzip
import multiprocessing
import os
import pickle
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.files import (
    batches,
    calls,
    encoded,
    jsonl,
    large_catalog_files,
    output,
    rows,
    sample,
    start,
    state_of,
    write,
)

import plait
from plait.sources import catalog_file, scanning
from plait.sources.opening import list_files, open_files

SAMPLES = Path(__file__).parents[1] / "samples" / "reading"
PINNED = {
    "1.parquet": ("98bfb66522ea2060", [4, 4, 2]),
    "2.arrow": ("9d89dd3c44ba550c", [4, 4, 2]),
    "3.jsonl.gz": ("044148b9270a5aa3", [10]),
    "jsonl": ("da77c57433187ee8", [1000, 700]),
    "json": ("772863972993e256", [1000, 700]),
    "csv": ("6d5d4309ff800b4a", [1000, 700]),
    "long": ("fd070cf54c0926fe", [4] * 17 + [5] * 3 + [6] * 3 + [7] * 2 + [5]),
}


def test_only_new_or_changed_files_are_scanned(tmp_path, monkeypatch):
    paths = [write(tmp_path / f"{i}.jsonl", sample(2, 2 * i)) for i in range(3)]
    scans = calls(monkeypatch, scanning, "scan_file")
    assert rows(tmp_path) == rows(tmp_path, on_error="skip") == sample(6)
    assert len(scans) == 3
    write(paths[2], sample(3, 4))
    write(tmp_path / "3.jsonl", sample(1, 7))
    assert rows(tmp_path) == sample(8)
    assert len(scans) == 5
    assert len(list(tmp_path.iterdir())) == 4


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet", "arrow"])
def test_a_copy_resumes_but_a_replaced_file_is_read_afresh_and_refuses_old_states(tmp_path, kind):
    path = write(tmp_path / f"a.{kind}", sample(50, 100))
    old, status = plait.read(path), path.stat()
    state = state_of(old)
    plait.Loader(plait.read(shutil.copy(path, tmp_path / "moved")), 8).load_state_dict(state)

    write(path, sample(50, 200))
    with pytest.raises(plait.DataError, match=rf"a\.{kind} has changed"):
        list(old)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert rows(path) == sample(50, 200)
    with pytest.raises(plait.StateError):
        plait.Loader(plait.read(path), 8).load_state_dict(state)


def test_the_fingerprint_covers_every_byte_of_text_and_no_choice_of_columns(tmp_path):
    data = jsonl(sample(5000))
    whole = open_files(write(tmp_path / "a.jsonl", data))
    assert open_files(tmp_path, columns=["id"]).fingerprint == whole.fingerprint
    edited = write(tmp_path / "b.jsonl", data.replace(b"row 2501", b"row 2510"))
    assert open_files(edited).fingerprint != whole.fingerprint


def test_blocks_and_fingerprints_are_pinned(tmp_path):
    """They are part of the state format: a change here breaks every saved state."""
    sources = {path.name: open_files(path) for path in sorted((SAMPLES / "data").iterdir())}
    for kind in "jsonl", "json", "csv":
        sources[kind] = open_files(write(tmp_path / f"a.{kind}", sample(1500) + sample(200, width=1)))
    sources["long"] = open_files(write(tmp_path / "a.txt", ("x" * 39_999 + "\n") * 120))
    assert {name: (each.fingerprint, each.block_rows.tolist()) for name, each in sources.items()} == PINNED
    giant = open_files(write(tmp_path / "a.parquet", sample(40_001), 10**6))
    assert giant.block_rows.tolist() == [4000] * 9 + [4001]


def test_a_saved_catalog_spares_the_scan_wherever_the_data_lies(tmp_path, monkeypatch, plait_cache):
    write(tmp_path / "data" / "1.jsonl", jsonl(sample(3)) + b"bad\n")
    write(tmp_path / "data" / "2.csv.gz", gzip.compress(encoded(sample(3, 3), "csv")))
    with pytest.warns(UserWarning, match="Skipping"):
        original = plait.read(tmp_path / "data", on_error="skip")
    original.save_catalog(tmp_path / "data" / "catalog")
    copy = shutil.copytree(tmp_path / "data", tmp_path / "copy")
    shutil.rmtree(plait_cache)
    scans = calls(monkeypatch, scanning, "scan_file")
    with pytest.warns(UserWarning, match=r"copy.1\.jsonl, line 4"):
        data = plait.read(copy, catalog=copy / "catalog", on_error="skip")
    assert (list(data), state_of(data), scans) == (sample(6), state_of(original), [])
    with pytest.raises(plait.DataError, match="line 4"):
        plait.read(copy, catalog=copy / "catalog")


@pytest.mark.parametrize("kind", ["jsonl", "arrow"])
def test_a_stale_or_damaged_saved_catalog_never_gives_wrong_rows(tmp_path, kind):
    path, saved = write(tmp_path / f"a.{kind}", sample(5, 100)), tmp_path / "catalog"
    plait.read(path).save_catalog(saved)
    for other, message in (sample(5, 200), "has changed"), (sample(9), "does not describe these files"):
        with pytest.raises(plait.DataError, match=message):
            rows(write(path, other), catalog=saved)
    whole = saved.read_bytes()
    for content, message in (whole[:-1], "damaged"), (b"{}", "not a catalog"), (b"plait catalog 3\n", "newer"):
        with pytest.raises(plait.DataError, match=message):
            plait.read(path, catalog=write(saved, content))


def test_a_catalog_saved_by_the_first_version_still_loads():
    assert rows(SAMPLES / "data", catalog=SAMPLES / "v1.catalog") == sample(30)


@pytest.mark.parametrize("small_bytes", [0, catalog_file.SMALL_BYTES], ids=["in parts", "whole"])
@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_catalog_gives_the_rows_and_state_of_a_scan(monkeypatch, version, small_bytes):
    monkeypatch.setattr(catalog_file, "SMALL_BYTES", small_bytes)
    paths, options = sorted((SAMPLES / "more").iterdir()), {"columns": ["text"], "on_error": "skip"}
    saved = SAMPLES / f"more-v{version}.catalog"
    assert saved.read_bytes().startswith(f"plait catalog {version}\n".encode())
    with pytest.warns(UserWarning, match="Skipping") as told:
        scanned, stored = plait.read(paths, **options), plait.read(paths, catalog=saved, **options)
    assert (list(stored), state_of(stored)) == (list(scanned), state_of(scanned))
    assert [str(each.message) for each in told] == [str(told[0].message)] * 2


@pytest.mark.parametrize("small_bytes", [0, catalog_file.SMALL_BYTES], ids=["in parts", "whole"])
def test_a_catalog_cut_or_damaged_anywhere_is_named_in_the_error(tmp_path, monkeypatch, small_bytes):
    monkeypatch.setattr(catalog_file, "SMALL_BYTES", small_bytes)
    paths, saved = [write(tmp_path / f"{i}.jsonl", sample(2, 2 * i)) for i in range(2)], tmp_path / "saved"
    plait.read(paths).save_catalog(saved)
    whole = saved.read_bytes()
    for at in *range(40), *range(40, len(whole), 11):
        with pytest.raises(plait.DataError, match=r"saved is (not a catalog|damaged: it (ends|has))"):
            plait.read(paths, catalog=write(saved, whole[:at]))
        with pytest.raises(plait.DataError, match=r"saved is (not a catalog|a catalog of a newer|damaged)"):
            rows(paths, catalog=write(saved, whole[:at] + bytes([whole[at] ^ 0x40]) + whole[at + 1 :]))


@pytest.fixture
def large(tmp_path):
    """A folder of 80 rows, and its catalog, which is too large to be read whole."""
    for name, content in large_catalog_files().items():
        write(tmp_path / "data" / name, content)
    plait.read(tmp_path / "data").save_catalog(tmp_path / "saved")
    return tmp_path / "data", tmp_path / "saved"


def rows_in_a_worker(dataset):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(list, dataset).result()


@pytest.mark.parametrize("read", [batches, pytest.param(rows_in_a_worker, marks=pytest.mark.slow)])
@pytest.mark.parametrize("fate", ["damaged", "cut", "replaced", "removed"])
def test_a_fault_in_a_large_catalog_is_named_when_a_scan_is_fetched(large, fate, read):
    folder, saved = large
    whole = saved.read_bytes()
    if fate == "damaged":
        write(saved, whole[:-9] + b"?" + whole[-8:])
    data = plait.read(folder, catalog=saved)
    assert data.head(1) == sample(1)
    if fate == "cut":
        write(saved, whole[:-9])
    elif fate == "replaced":
        plait.read(folder / "1*").save_catalog(saved)
    elif fate == "removed":
        saved.unlink()
    cause = {"damaged": r"is damaged: its scan of 39\.arrow", "removed": "has been removed"}.get(fate, "has changed")
    with pytest.raises(plait.DataError, match=f"The catalog .*saved {cause}"):
        read(data)


def test_a_large_catalog_may_be_saved_again_while_it_is_in_use(large, monkeypatch):
    folder, saved = large
    whole = saved.read_bytes()
    monkeypatch.chdir(saved.parent)
    data = plait.read(folder, catalog=saved.name)
    monkeypatch.chdir(folder)
    data.save_catalog(saved)
    assert saved.read_bytes() == whole
    assert list(pickle.loads(pickle.dumps(data))) == list(data) == sample(80)


def test_the_scans_that_were_fetched_are_not_sent_to_a_worker(large):
    data = plait.read(large[0], catalog=large[1])
    assert list(data) == sample(80)
    assert len(pickle.dumps(data)) < large[1].stat().st_size / 10


def test_a_small_catalog_is_not_needed_after_read(tmp_path):
    path, saved = write(tmp_path / "a.jsonl", sample(3)), tmp_path / "saved"
    plait.read(path).save_catalog(saved)
    data = plait.read(path, catalog=saved)
    saved.unlink()
    assert list(data) == sample(3)


def test_scans_can_run_elsewhere_with_the_same_result(tmp_path, plait_cache):
    def elsewhere(task, files):
        return [pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(task))(file))) for file in files]

    open_files(SAMPLES / "data").save_catalog(tmp_path / "here")
    shutil.rmtree(plait_cache)
    list_files(SAMPLES / "data").open(elsewhere).save_catalog(tmp_path / "there")
    assert (tmp_path / "here").read_bytes() == (tmp_path / "there").read_bytes()


def test_a_source_describes_its_files(tmp_path):
    path = write(tmp_path / "a.gz", gzip.compress(jsonl(sample(1001))))
    assert [file[:6] for file in open_files(path).files()] == [
        (str(path), "jsonl", "gzip", path.stat().st_size, 1001, 2)
    ]


@pytest.mark.slow
def test_ranks_on_one_machine_scan_once_between_them(tmp_path):
    code = """
        import sys, time, plait
        from plait.sources import catalog_file, scanning
        scan = scanning.scan_file
        scanning.scan_file = lambda *a, **k: (print("scan"), time.sleep(0.5), scan(*a, **k))[2]
        print(len(plait.read(sys.argv[1])))
    """
    ranks = [start(code, path) for path in [write(tmp_path / "a.jsonl", sample(9))] * 3]
    assert sorted(map(output, ranks)) == ["9", "9", "scan\n9"]


def test_a_terminal_gets_a_progress_bar_and_a_log_does_not(tmp_path, capsys, monkeypatch):
    plait.read(write(tmp_path / "a.jsonl", sample(1)))
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    plait.read([write(tmp_path / f"{i}.jsonl", sample(1)) for i in range(2)])
    assert "Scanning 2 files" in capsys.readouterr().err


def test_saving_a_catalog_replaces_only_a_catalog(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = plait.read(write(tmp_path / "a.jsonl", sample(3)))
    for path, cause in ("a.jsonl", "no catalog"), (".", "a folder"):
        with pytest.raises(plait.ConfigError, match=cause):
            data.save_catalog(path)
    data.save_catalog("saved")
    data.save_catalog("saved")
    assert rows("a.jsonl", catalog="saved") == sample(3)


@pytest.mark.parametrize("store_schema", [True, False])
def test_a_catalog_keeps_no_statistics_of_parquet_text(tmp_path, store_schema):
    expected = [{"id": i, "text": f"{i} " + "x" * 3000} for i in range(40)]
    pq.write_table(pa.Table.from_pylist(expected), tmp_path / "a.parquet", row_group_size=2, store_schema=store_schema)
    plait.read(tmp_path / "a.parquet").save_catalog(tmp_path / "saved")
    assert (tmp_path / "saved").stat().st_size < 3000
    assert rows(tmp_path / "a.parquet", catalog=tmp_path / "saved") == expected
