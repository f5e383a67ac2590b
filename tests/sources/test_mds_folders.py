"""Which files of an MDS folder are data, and what is stored about them."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from checker import loaders, resumed, run, saved
from support import mds
from support.mds import SAMPLES, copied, texts

import plait


def edit_index(folder, change):
    index = json.loads((folder / "index.json").read_text())
    change(index)
    (folder / "index.json").write_text(json.dumps(index))


def unpack(path):
    path.with_suffix("").write_bytes(zstandard.ZstdDecompressor().decompressobj().decompress(path.read_bytes()))


@pytest.mark.parametrize("path", ["", "*", "**", "**/*.mds*", "*/index.json"])
def test_the_folders_of_parallel_writers_are_read_once_with_or_without_a_merged_index(path, tmp_path):
    folder = copied("merged", tmp_path / "d")
    assert list(plait.read(folder / path)) == texts()
    (folder / "index.json").unlink()
    assert list(plait.read(folder / path)) == texts()


def test_a_relative_path_is_read(tmp_path, monkeypatch):
    monkeypatch.chdir(copied("merged", tmp_path / "d"))
    assert [list(plait.read(path)) for path in (".", "*", "../d/")] == [texts()] * 3


def test_a_merged_index_decides_for_the_folders_below_it(tmp_path):
    folder = copied("merged", tmp_path / "d")
    copied("plain", folder / "stale")
    (folder / "0/index.json").unlink()
    edit_index(folder, lambda index: index["shards"][0]["raw_data"].update(basename="0\\shard.00000.mds"))
    assert list(plait.read(folder)) == texts()


def test_a_writer_that_left_no_index_is_refused_until_a_glob_chooses_its_shards(tmp_path):
    folder = copied("merged", tmp_path / "d")
    (folder / "index.json").unlink()
    (folder / "2/index.json").unlink()
    unpack(folder / "2/shard.00000.mds.zstd")
    with pytest.raises(plait.DataError, match=r"2/shard\.00000\.mds has no index\.json beside it.*\*\.mds\*"):
        plait.read(folder)
    assert list(plait.read(folder / "*/*.mds*")) == texts()


def test_splits_are_read_apart_and_a_fault_refuses_only_its_own(tmp_path):
    parts = {"train/0": (0, 5), "train/1": (5, 9), "train_small": (0, 2), "val": (9, 12), "val_small": (9, 10)}
    for name, ends in parts.items():
        mds.write(tmp_path / name, [mds.of_texts(texts(*ends))], "zstd")
    with pytest.raises(plait.ConfigError, match="holds the splits train, train_small, val_small, validation"):
        plait.read(tmp_path)
    for split, ends in {"train": (0, 9), "train_small": (0, 2), "val": (9, 12), "validation": (9, 12)}.items():
        assert list(plait.read(tmp_path, split=split)) == texts(*ends)
    (tmp_path / "val/shard.00000.mds.zstd").unlink()
    assert list(plait.read(tmp_path, split="train")) == texts(0, 9)
    with pytest.raises(plait.DataError, match=r"val/index\.json lists shard\.00000\.mds\.zstd, which is missing"):
        plait.read(tmp_path, split="val")


@pytest.mark.parametrize("path", ["", "*", "*.mds"])
def test_what_the_index_does_not_list_is_not_data(path, tmp_path):
    folder = copied("plain", tmp_path / "d")
    for name in "shard.00003.mds", "shard.00000.mds.tmp":
        shutil.copy(folder / "shard.00000.mds", folder / name)
    assert list(plait.read(folder / path)) == texts()


def test_a_cache_of_the_library_gives_each_row_once_and_takes_the_state_of_the_original(tmp_path):
    folder = copied("zstd", tmp_path / "d")
    ranks = loaders(plait.read(folder).shuffle(), 4, 2)
    run(ranks, 2)
    state, expected = saved(ranks), run(ranks, 3)
    for path in sorted(folder.glob("*.zstd")):
        unpack(path)
    (folder / "shard.00000.mds.zstd").unlink()
    assert list(plait.read(folder)) == list(plait.read(folder / "*.mds*")) == texts()
    assert run(resumed(state, plait.read(folder).shuffle(), 4, 1), 3) == expected


@pytest.mark.parametrize("name", ["plain/shard.00001.mds", "gz/shard.00001.mds.gz"])
def test_a_shard_that_is_cut_longer_or_missing_is_refused_with_both_places(name, tmp_path):
    folder, path = copied(name.partition("/")[0], tmp_path / name.partition("/")[0]), tmp_path / name
    data = path.read_bytes()
    for other in data[:-1], data + b"\0", b"":
        path.write_bytes(other)
        with pytest.raises(
            plait.DataError, match=rf"{name} has {len(other)} bytes, and .*index\.json says {len(data)}"
        ):
            plait.read(folder)
    path.unlink()
    with pytest.raises(plait.DataError, match=rf"index\.json lists {path.name}, which is missing.*\*\.mds\*"):
        plait.read(folder)
    assert 0 < len(plait.read(folder / "*.mds*")) < 40
    for path in folder.glob("shard*"):
        path.unlink()
    with pytest.raises(plait.DataError, match=r"(?s)lists shard\.00000.*lists shard\.00001"):
        plait.read(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda index: index["shards"][0].update(samples=3), r"00\.mds has \d+ samples, and .*index\.json says 3"),
        (lambda index: index["shards"].append(index["shards"][0]), r"lists shard\.00000\.mds twice"),
        (lambda index: index["shards"][0]["raw_data"].update(basename="../a.mds"), "not in its folder"),
        (lambda index: index["shards"][0]["raw_data"].update(basename="/a.mds"), "not in its folder"),
        (lambda index: index["shards"][1].pop("raw_data"), r"not a sound index .*shards\[1\]"),
        (lambda index: index["shards"][0].update(format="json"), "the format 'json', not MDS"),
        (lambda index: index.update(version=3), "of version 3"),
    ],
)
def test_a_wrong_index_is_refused_even_after_its_shards_were_scanned(change, message, tmp_path):
    plait.read(folder := copied("plain", tmp_path / "d"))
    edit_index(folder, change)
    with pytest.raises(plait.PlaitError, match=message):
        plait.read(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["plain", "merged"])
def test_an_index_that_an_editor_saved_is_read(name, encoding, tmp_path):
    index = copied(name, tmp_path / "d") / "index.json"
    index.write_bytes(json.dumps(json.loads(index.read_text()), indent=2).replace("\n", "\r\n").encode(encoding))
    assert list(plait.read(index.parent)) == texts()


def test_an_index_is_no_row_but_other_files_of_its_name_are(tmp_path):
    with pytest.raises(plait.ConfigError, match=r"index\.json is the index of an MDS folder\. Pass that folder"):
        plait.read(sorted((SAMPLES / "plain").iterdir()))
    assert len(plait.read(SAMPLES / "plain/index.json", format_options={"field": "shards"})) == 3
    (tmp_path / "index.json").write_text('[{"shards": 1}, {"shards": 2}]')
    assert list(plait.read(tmp_path)) == [{"shards": 1}, {"shards": 2}]


def test_litdata_is_refused_by_name(tmp_path):
    chunk = {"chunk_bytes": 20, "chunk_size": 1, "dim": None, "filename": "chunk-0-0.bin"}
    (tmp_path / "index.json").write_text(json.dumps({"chunks": [chunk], "config": {"data_format": ["int"]}}))
    (tmp_path / "chunk-0-0.bin").write_bytes(bytes(20))
    with pytest.raises(plait.ConfigError, match=r"index\.json is an index of litdata.*\*\.parquet"):
        plait.read(tmp_path)
    pq.write_table(pa.Table.from_pylist(texts()), tmp_path / "a.parquet")
    assert list(plait.read(tmp_path / "*.parquet")) == texts()


@pytest.mark.parametrize("path", ["plain", "br", "plain/shard.00000.mds", "snappy/*.snappy"])
def test_read_tokens_advises_read(path):
    with pytest.raises(plait.ConfigError, match=r"it is an MDS shard\. Give its folder to plait\.read"):
        plait.read_tokens(SAMPLES / path, dtype="uint16", length=2)


def test_the_advice_of_read_tokens_holds_for_a_shard_of_another_name(tmp_path):
    shutil.copy(SAMPLES / "token-bytes/shard.00000.mds", tmp_path / "a.bin")
    with pytest.raises(plait.DataError, match=r"it is an MDS shard\. Give its folder to plait\.read"):
        plait.read_tokens(tmp_path, dtype="uint16", length=2)
    assert list(plait.read(tmp_path)) == list(plait.read(SAMPLES / "token-bytes"))


def test_a_catalog_serves_a_copy_and_refuses_other_shards(tmp_path):
    plait.read(SAMPLES / "merged").save_catalog(catalog := tmp_path / "catalog")
    folder = copied("merged", tmp_path / "d")
    assert list(plait.read(folder, catalog=catalog)) == texts()
    shard = folder / "0/shard.00000.mds"
    shard.write_bytes(shard.read_bytes().replace(b"row 7", b"ROW 7"))
    with pytest.raises(plait.DataError, match=r"shard\.00000\.mds has changed"):
        list(plait.read(folder, catalog=catalog))
    edit_index(folder, lambda index: index["shards"].pop())
    with pytest.raises(plait.DataError, match="does not describe these files"):
        plait.read(folder, catalog=catalog)


def test_a_state_and_a_cache_refuse_shards_that_changed(tmp_path):
    rows = texts(0, 4000)
    data = plait.read(folder := mds.write(tmp_path / "d", [mds.of_texts(rows)]))
    state = saved(loaders(data, 4, 1))
    data.cache(tmp_path / "cache")
    rows[-1]["id"] = 0  # past all that the fingerprint covers
    with pytest.raises(plait.ConfigError, match=r"shard\.00000\.mds has changed since"):
        plait.read(mds.write(folder, [mds.of_texts(rows)])).cache(tmp_path / "cache")
    rows[5]["id"] = 0
    with pytest.raises(plait.StateError):
        resumed(state, plait.read(mds.write(folder, [mds.of_texts(rows)])), 4, 1)
