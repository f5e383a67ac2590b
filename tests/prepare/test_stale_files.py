"""A store follows the values in its files, and not their times. Damage to the store itself is noticed."""

import os
import random
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from checker import numbered
from support.caches import contents
from support.files import calls

import plait
from plait.ops.filter import Filter
from plait.prepare import inputs
from plait.prepare.cache import cached

SAMPLES = Path(__file__).parents[1] / "samples"
ROWS, CHANGED = 20_000, 1234  # a row that lies in none of the fingerprint's samples


def write(folder, kind, score=5):
    """Every call writes the same size and footer."""
    scores = np.arange(ROWS) % 10
    scores[CHANGED] = score
    folder.mkdir(exist_ok=True)
    table = pa.table({"score": scores})
    if kind == "tokens":
        np.save(folder / "a.npy", scores.astype(np.uint32).repeat(2).reshape(-1, 2))
    elif kind == "parquet":
        pq.write_table(table, folder / "a.parquet", compression="none", use_dictionary=False)
    else:
        with pa.ipc.new_file(folder / "a.arrow", table.schema) as writer:
            writer.write_table(table)
    for file in folder.iterdir():
        os.utime(file, (score, score))
    return folder


def read(folder, kind):
    if kind == "tokens":
        return plait.read_tokens(folder / "a.npy").filter(pc.list_element(pc.field("input_ids"), 0) > 4)
    return plait.read(folder).filter(pc.field("score") > 4)


@pytest.mark.parametrize("version", [None, 1])
@pytest.mark.parametrize("store", ["cache", "index"])
@pytest.mark.parametrize("kind", ["arrow", "parquet", "tokens"])
def test_one_value_that_is_changed_in_place_is_refused_and_a_copy_is_not(tmp_path, kind, store, version):
    def stored(folder):
        return len(getattr(read(folder, kind), store)(tmp_path / "out", version=version))

    count, before = stored(write(tmp_path / "data", kind)), contents(tmp_path / "out")
    assert stored(shutil.copytree(tmp_path / "data", tmp_path / "copy", copy_function=shutil.copy)) == count
    with pytest.raises(plait.ConfigError, match=r"data/a\.\w+ has changed since .*out was made"):
        stored(write(tmp_path / "data", kind, 3))
    assert stored(write(tmp_path / "data", kind)) == count and contents(tmp_path / "out") == before


def test_an_index_in_the_cache_serves_a_copy_and_is_built_again_after_a_change(tmp_path, monkeypatch):
    count, tested = len(read(write(tmp_path / "data", "arrow"), "arrow").index()), calls(monkeypatch, Filter, "kept")
    assert len(read(write(tmp_path / "copy", "arrow"), "arrow").index()) == count
    assert sum(len(rows) for _, rows, _ in tested) <= 2000
    assert len(read(write(tmp_path / "data", "arrow", 3), "arrow").index()) == count - 1


def test_a_copy_is_read_once_on_a_machine_and_on_none_after_a_command(tmp_path, monkeypatch):
    read(write(tmp_path / "data", "arrow"), "arrow").cache(tmp_path / "out")
    copy, compared = write(tmp_path / "copy", "arrow"), calls(monkeypatch, inputs, "_read")
    for machine, folder, engine, reads in [
        ("a", tmp_path / "data", None, 0),
        ("a", copy, None, 1),
        ("a", copy, None, 1),
        ("b", copy, map, 2),
        ("c", copy, None, 2),
    ]:
        monkeypatch.setenv("PLAIT_CACHE", str(tmp_path / machine))
        cached(read(folder, "arrow")._op, tmp_path / "out", engine=engine)
        assert len(compared) == reads


@pytest.mark.parametrize("store", ["cache", "index"])
def test_an_unfinished_store_is_not_finished_from_changed_data(tmp_path, store):
    def stored(score, test):
        return getattr(plait.read(write(tmp_path / "data", "arrow", score)).filter(test), store)(tmp_path / "out")

    with pytest.raises(plait.PlaitError, match="ZeroDivisionError"):
        stored(5, lambda row, left=[4000]: left.append(left.pop() - 1) or 1 / left[0])
    with pytest.raises(plait.ConfigError, match="has changed since"):
        stored(3, bool)


def test_a_cache_that_is_made_again_is_not_taken_for_the_old_one(tmp_path):
    def inner(changed):
        shutil.rmtree(tmp_path / "inner", ignore_errors=True)
        return numbered(256).map(lambda row: {"x": bytes([row["id"] == changed]) * 1000}).cache(tmp_path / "inner")

    for _ in range(2):
        inner(None).cache(tmp_path / "outer")
    with pytest.raises(plait.ConfigError, match=r"00000-0\.arrow has changed since"):
        inner(100).cache(tmp_path / "outer")


def flipped(file):
    """Writes the file with a bit of each byte flipped in turn."""
    good, rng = file.read_bytes(), random.Random(0)
    for at in range(len(good)):
        file.unlink()
        file.write_bytes(good[:at] + bytes([good[at] ^ 1 << rng.randrange(8)]) + good[at + 1 :])
        yield
    file.write_bytes(good)


def sample_pipeline():
    return plait.read(SAMPLES / "reading" / "data", columns=["id"]).filter(lambda row: row["id"] != 3)


def test_the_saved_sample_of_format_3_opens_and_is_checked(tmp_path):
    folder = shutil.copytree(SAMPLES / "cache-v3", tmp_path / "old")
    assert list(sample_pipeline().cache(folder)) == list(sample_pipeline().cache(tmp_path / "new")) != []
    old, new = (inputs._load(inputs.Folder.at(each, None)) for each in (folder, tmp_path / "new"))
    assert (old.pipeline, old.contents) == (new.pipeline, new.contents)


@pytest.mark.parametrize("name", ["_cache.json", "_inputs", "_places/00000-0.kept"])
def test_any_flipped_bit_in_a_cache_is_an_error_that_names_the_file(tmp_path, name):
    data = sample_pipeline()
    data.cache(tmp_path)
    for _ in flipped(tmp_path / name):
        with pytest.raises(plait.DataError, match=f"{name} is damaged|is a cache of format"):
            data.cache(tmp_path)


@pytest.mark.slow
def test_no_flipped_bit_in_a_manifest_without_a_checksum_changes_a_row(tmp_path):
    folder = shutil.copytree(SAMPLES / "cache-v1", tmp_path / "old")
    rows = list(plait.read(folder))
    for _ in flipped(folder / "_cache.json"):
        with suppress(plait.DataError):
            assert list(plait.read(folder)) == rows


@pytest.mark.slow
def test_any_flipped_bit_in_an_index_in_the_cache_builds_it_again(plait_cache):
    data = numbered(5).filter(pc.field("id") != 1)
    data.index()
    (entry,) = plait_cache.glob("index-*.plait")
    good = entry.read_bytes()
    for _ in flipped(entry):
        assert len(data.index()) == 4 and entry.read_bytes() == good
