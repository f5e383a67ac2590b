"""`shuffle(unit="file")`: files in a new order, each read from its start to its end, with nothing cached."""

import gzip
import json
import warnings
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from checker import check, column, loaders, resumed, run, saved
from support.shards import tar

import plait
from plait.formats import unpack
from plait.io import disk_cache


def write(folder, files=12, rows=2500):
    for number in range(files):
        ids = range(number * rows, (number + 1) * rows)
        text = "".join(json.dumps({"id": n, "input_ids": [n] * (1 + n % 3)}) + "\n" for n in ids).encode()
        (folder / f"{number}.jsonl.zst").write_bytes(zstandard.compress(text))
    return folder


def copies():
    return [entry.path.name for entry in disk_cache.contents() if entry.path.name.startswith(("unpacked", "decoded"))]


def ids(data, size=240, **options):
    return column(plait.Loader(data, size, format="python", **options))


@pytest.fixture
def unpacked(monkeypatch):
    """The size of each piece that has been decompressed."""
    sizes, decompress = [], unpack._decompress
    monkeypatch.setattr(unpack, "_decompress", lambda *a: (sizes.append(len(p)) or p for p in decompress(*a)))
    return sizes


@pytest.mark.slow
@pytest.mark.parametrize("window", [100, 8000, None])
def test_it_keeps_the_promise(tmp_path, window):
    rows = plait.read(write(tmp_path, 4)).shuffle(window=window, unit="file")
    check(rows.repeat().select_columns("id"), 2400, count=6, worlds=(3, 8), lanes=8)
    check(rows.index().repeat().pack(200), 24, count=6, worlds=(3, 8), lanes=8)


def test_each_pass_has_each_row_once_and_takes_the_files_whole_in_a_new_order(tmp_path):
    served = np.reshape(ids(plait.read(write(tmp_path)).shuffle(window=1000, unit="file").repeat(3), lanes=1), (3, -1))
    assert (np.sort(served) == np.arange(30_000)).all()
    middles = served[:, 1250::2500] // 2500
    assert (np.sort(middles) == np.arange(12)).all() and len({tuple(each) for each in middles}) == 3
    for rows, files in zip(served, middles, strict=True):
        places = np.argsort(files)[rows // 2500] * 2500 + rows % 2500  # in the files, end to end
        assert 900 < abs(places - np.arange(30_000)).max() < 1000
        assert np.mean(np.diff(rows) == 1) < 0.01 and 0.48 < np.mean(np.diff(rows) > 0) < 0.52


def test_every_file_is_equally_likely_to_come_first_and_a_batch_draws_on_one_for_each_lane(tmp_path):
    data = plait.read(write(tmp_path, 16, 4), columns=["id"]).shuffle(window=1, unit="file").repeat(1600)
    firsts = np.array(list(Counter(np.array(ids(data, 6400, lanes=1))[::64] // 4).values()))
    assert len(firsts) == 16 and 3 < ((firsts - 100) ** 2 / 100).sum() < 38  # the 0.1% tails of 15 degrees of freedom
    assert len({n // 4 for n in ids(data, 16, lanes=8, steps=1)}) == 8


@pytest.mark.parametrize("packed", [False, True])
def test_a_source_larger_than_the_cache_is_unpacked_about_once_and_never_stored(
    tmp_path, monkeypatch, unpacked, packed
):
    rows = plait.read(write(tmp_path, 12, 20_000))
    rows = rows.index() if packed else rows
    monkeypatch.setenv("PLAIT_CACHE_LIMIT", "1MB")
    for entry in disk_cache.contents():
        if entry.path.name.startswith("unpacked"):
            entry.path.unlink()
    whole = sum(len(zstandard.decompress(path.read_bytes())) for path in tmp_path.iterdir())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        data = rows.shuffle(window=12_000, unit="file")
        unpacked.clear()
        assert sum(1 for _ in plait.Loader(data.pack(10) if packed else data, 2400, lanes=4)) in (20, 100)
    assert whole <= sum(unpacked) < 1.3 * whole and not copies()


def test_a_scan_stores_no_copy_that_will_not_fit_and_the_warning_names_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE_LIMIT", "200kB")
    rows = plait.read(write(tmp_path))
    assert not copies()
    with pytest.warns(UserWarning, match='unit="file"'):
        plait.Loader(rows.shuffle(), 8)


def test_a_resume_unpacks_at_most_a_file_for_each_lane(tmp_path, unpacked):
    data = plait.read(write(tmp_path, 12, 20_000), columns=["id"]).shuffle(window=2000, unit="file")
    (loader,) = loaders(data, 8, 1, lanes=2)
    loader.seek(20_000)
    state, expected = saved([loader]), run([loader], 1)
    unpacked.clear()
    assert run(resumed(state, data, 8, 1), 1) == expected
    assert 0 < sum(unpacked) <= 2 * max(len(zstandard.decompress(path.read_bytes())) for path in tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["parquet", "csv.gz", "tar.gz"])
def test_giant_row_groups_tables_and_tars_stream_too(tmp_path, kind):
    rows = 40_000 if kind == "parquet" else 2500
    for number in range(3):
        path, numbers = tmp_path / f"{number}.{kind}", range(number * rows, (number + 1) * rows)
        if kind == "parquet":
            pq.write_table(pa.table({"id": numbers}), path)
        else:
            lines = "id\n" + "".join(f"{n}\n" for n in numbers)
            path.write_bytes(
                gzip.compress(lines.encode() if "csv" in kind else tar([(f"{n}.id", b"%d" % n) for n in numbers]))
            )
    data = plait.read(tmp_path, columns=["id"]).shuffle(window=2000, unit="file")
    disk_cache.clear()
    assert sorted(ids(data, lanes=2)) == list(range(3 * rows)) and not copies()


def test_a_file_that_changes_is_an_error(tmp_path):
    data = plait.read(write(tmp_path, 2)).shuffle(window=100, unit="file")
    (tmp_path / "1.jsonl.zst").write_bytes((tmp_path / "0.jsonl.zst").read_bytes()[:-9])
    with pytest.raises(plait.DataError, match=r"1\.jsonl\.zst"):
        ids(data)


def test_a_state_knows_the_unit(tmp_path):
    rows = plait.read(write(tmp_path, 2))
    with pytest.raises(plait.StateError, match="unit=file"):
        resumed(saved(loaders(rows.shuffle(), 8, 1)), rows.shuffle(unit="file"), 8, 1)
    with pytest.raises(plait.ConfigError, match="'file'"):
        rows.shuffle(unit="files")


def test_a_second_shuffle_s_settings_are_not_dropped_in_silence(tmp_path):
    rows = plait.read(write(tmp_path, 2)).shuffle(window=9)
    for settings in {"unit": "file"}, {"window": "1MB"}:
        with pytest.raises(plait.ConfigError, match=r"has a shuffle\(window=9\) already"):
            rows.shuffle(**settings)
