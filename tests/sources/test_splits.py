"""`split=`, and folders whose manifest says which files are data."""

import json

import pytest
from support.files import calls, rows, sample, write

import plait
from plait.sources import scanning

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TRAIN, TEST = (
    ["data/train-00000-of-00002.parquet", "data/train-00001-of-00002.parquet"],
    ["data/test-00000-of-00001-ab.parquet"],
)


def folder(root, *names):
    for name in names:
        write(root / name, [{"name": name}])
    return root


def names(path, **options):
    return [row["name"] for row in rows(path, **options)]


def test_a_folder_of_several_splits_is_refused_until_one_is_chosen(tmp_path):
    folder(tmp_path, *TRAIN, *TEST, "data/train_sft-00000-of-00001.parquet", "train_notes.jsonl")
    for path in tmp_path, tmp_path / "data":
        with pytest.raises(plait.ConfigError, match=r'holds the splits test, train, train_sft\. .*split="train"'):
            plait.read(path)
        assert (names(path, split="train"), names(path, split="test")) == (TRAIN, TEST)
    assert names([tmp_path / name for name in TRAIN + TEST]) == TRAIN + TEST
    assert names(tmp_path / "data/train-*") == TRAIN
    with pytest.warns(UserWarning, match="holds the splits"):
        assert len(names(tmp_path / "data/*")) == 4
    assert names(tmp_path / "data/*", split="test") == names(sorted(tmp_path.glob("data/*")), split="test") == TEST


@pytest.mark.parametrize(
    "splits",
    [
        {
            "train": ["train.jsonl", "wiki_training-2.csv"],
            "validation": ["dev.tsv", "val0.jsonl"],
            "test": ["eval.json"],
        },
        {"train": ["en/train/test.jsonl", "train_2/a.jsonl"], "test": ["my test/b/a.jsonl"]},
        {"train": ["main/train-00000-of-00001.parquet"], "test": ["main/test-00000-of-00001.parquet"]},
    ],
)
def test_keywords_in_names_warn_and_can_be_chosen(tmp_path, splits):
    root = folder(tmp_path / "test", "contest/pretrain.jsonl", *(name for each in splits.values() for name in each))
    with pytest.warns(UserWarning, match=f"holds the splits {', '.join(sorted(splits))}"):
        assert len(names(root)) == 1 + sum(map(len, splits.values()))
    assert {split: names(root, split=split) for split in splits} == splits


def test_a_relative_path_and_a_synonym(tmp_path, monkeypatch):
    monkeypatch.chdir(folder(tmp_path, "train/a.jsonl", "eval/a.jsonl", "test/a.jsonl"))
    for path in ".", "./", "*", "*/*.jsonl", "./**/*", f"../{tmp_path.name}":
        assert names(path, split="eval") == ["eval/a.jsonl"]
    assert names("train") == ["train/a.jsonl"]


@pytest.mark.parametrize(
    ("path", "split", "message"),
    [
        ("hub", "trian", "no split 'trian'. Did you mean 'train'"),
        ("plain", "train", "show no splits. Leave split= out"),
        ("both", "train", "train_test.jsonl could be in test or train"),
        (f"hub/{TEST[0]}", "train", "No file of .* is in the split 'train'"),
        ("hub", ["train"], "split must be a name"),
    ],
)
def test_a_split_that_cannot_be_told_is_refused(tmp_path, path, split, message):
    folder(tmp_path, *(f"hub/{name}" for name in TRAIN + TEST), "plain/a.jsonl", "both/train_test.jsonl")
    with pytest.raises(plait.ConfigError, match=message):
        plait.read(tmp_path / path, split=split)


def test_each_split_keeps_its_own_scans(tmp_path, monkeypatch):
    folder(tmp_path, *TRAIN, *TEST)
    scans = calls(monkeypatch, scanning, "scan_file")
    for split in "train", "test", "train", "test":
        plait.read(tmp_path, split=split)
    assert len(scans) == 3


@pytest.mark.slow
def test_a_saved_dataset_is_what_its_last_save_lists(tmp_path):
    import datasets

    old, new = (datasets.Dataset.from_list(each) for each in (sample(100), sample(40, 100)))
    datasets.DatasetDict(train=old, test=old, gone=old).save_to_disk(tmp_path, num_shards={"train": 3})
    datasets.DatasetDict(train=new, test=old).save_to_disk(tmp_path, num_shards={"train": 2})
    assert len(list(tmp_path.glob("train/*.arrow"))) == 5
    assert (
        rows(tmp_path, split="train") == rows(tmp_path / "train") == rows(tmp_path / "train/*.arrow") == sample(40, 100)
    )
    with pytest.raises(plait.ConfigError, match=r"holds the splits test, train\."):
        plait.read(tmp_path)
    datasets.DatasetDict(train=new).save_to_disk(tmp_path, num_shards={"train": 2})
    assert rows(tmp_path) == sample(40, 100)


def test_files_that_a_manifest_lacks_or_misses_are_named(tmp_path):
    write(folder(tmp_path, "a.arrow", "b.jsonl") / "state.json", json.dumps({"_data_files": [{"filename": "a.arrow"}]}))
    with pytest.warns(UserWarning, match=r"b\.jsonl is left out"):
        assert names(tmp_path) == ["a.arrow"]
    assert names([tmp_path / "*.arrow", tmp_path / "b.jsonl"]) == ["a.arrow", "b.jsonl"]
    (tmp_path / "a.arrow").rename(tmp_path / "c.arrow")
    with pytest.raises(plait.DataError, match=r"lists a\.arrow, which is missing"):
        plait.read(tmp_path)
    assert names(tmp_path / "*.arrow") == ["a.arrow"]


@pytest.mark.parametrize(
    ("kind", "log", "data"),
    [
        ("Delta", "_delta_log/0.json", "lang=en"),
        ("Hudi", ".hoodie/hoodie.properties", "lang=en"),
        ("Iceberg", "metadata/00001-a.metadata.json", "data/lang=en"),
    ],
)
def test_a_table_that_keeps_old_files_warns_unless_the_live_ones_are_listed(tmp_path, kind, log, data):
    write(folder(tmp_path / "table", f"{data}/old.parquet", f"{data}/live.parquet") / log, b"")
    for path in "", "table", "table/**/*.parquet", f"table/{data}":
        with pytest.warns(UserWarning, match=f"The {kind} table .*table keeps.*list of its live files"):
            assert len(names(tmp_path / path)) == 2
    assert names([tmp_path / f"table/{data}/live.parquet"]) == [f"{data}/live.parquet"]


def test_a_file_that_only_its_name_puts_in_the_split_is_not_left_out_in_silence(tmp_path):
    folder(tmp_path, "train.jsonl", "test.jsonl", "extra/train/x.jsonl")
    with pytest.warns(UserWarning, match=r"train\.jsonl is left out of 'train'"):
        assert names(tmp_path, split="train") == ["extra/train/x.jsonl"]


def test_a_shard_s_prefix_names_its_split_in_any_folder(tmp_path):
    folder(tmp_path, "m/train_sft-00000-of-00001.parquet", "m/train_gen-00000-of-00001.parquet")
    assert names(tmp_path / "m", split="train_sft") == ["m/train_sft-00000-of-00001.parquet"]
