"""`split=`, and folders whose manifest says which files are data."""

import json
import re
from string import ascii_lowercase

import pytest
from support.files import calls, rows, sample, state_of, write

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
    with pytest.raises(plait.ConfigError, match="holds the splits"):
        plait.read(tmp_path / "data/*")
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
        {"train": ["data/train-00000-of-00001.parquet"], "test": ["test.jsonl"]},
        {"train": ["de/train.jsonl", "en/train/a.jsonl"], "test": ["test.jsonl"]},
        {"train": ["training_data/a.jsonl", "training_data/train.jsonl"], "test": ["training_data/test.jsonl"]},
        {"train": ["train_test_split/train/a.jsonl"], "test": ["train_test_split/test/a.jsonl"]},
        {"train": ["ClimateTrain.csv", "KDDTrain+.csv"], "test": ["ClimateTest.csv"], "holdout": ["held_out.jsonl"]},
        {"train": ["split=train/a.parquet"], "validation": ["split=val/a.parquet"]},
        {"train": ["TRAIN/a.jsonl"], "test": ["Testing/a.jsonl"], "holdout": ["holdout/a.jsonl"]},
        {"train": ["a/trainset.jsonl", "b/TrainData.jsonl"], "test": ["c/test_final.jsonl"]},
        {
            "train": ["train/bullet_train/a.jsonl", "train/test_tube/a.jsonl"],
            "validation": ["val/bullet_train/a.jsonl", "val/test_tube/a.jsonl"],
        },
    ],
)
def test_keywords_in_names_are_refused_until_a_split_or_all_is_chosen(tmp_path, splits):
    root = folder(tmp_path / "test", "contest/pretrain.jsonl", *(name for each in splits.values() for name in each))
    for path in root, root / "*", root / "**/*.*":
        with pytest.raises(plait.ConfigError, match=f'holds the splits {", ".join(sorted(splits))}.*split="all"'):
            plait.read(path)
    by_name = plait.read(root.rglob("*.*"))
    assert (rows(root, split="all"), state_of(plait.read(root, split="all"))) == (list(by_name), state_of(by_name))
    assert {split: names(root, split=split) for split in splits} == splits


@pytest.mark.parametrize(
    "held_out",
    [
        *("test.jsonl", "val/a.jsonl", "validation-00000-of-00001.jsonl", "data/test-00000-of-00001.parquet"),
        *("corpus_test.jsonl", "dev_corpus_0.jsonl", "test_data/a.jsonl", "test.json", "squad_dev.parquet"),
        *("eval_gsm8k.jsonl", "held-out.csv", "squadDev.jsonl"),
    ],
)
def test_held_out_files_are_not_read_with_files_of_no_split(tmp_path, held_out):
    shards = [f"corpus_{number}.jsonl" for number in range(25)]
    folder(tmp_path, *shards, held_out)
    with pytest.raises(plait.ConfigError, match=r"is named as held-out data, and .*corpus_0\.jsonl is in no split"):
        plait.read(tmp_path)
    with pytest.raises(plait.ConfigError, match="files of no split with a glob"):
        plait.read(tmp_path, split="train")
    assert names(tmp_path, split="all") == [*shards, held_out]
    assert names(tmp_path / "corpus_[0-9]*") == shards


def test_many_other_names_do_not_hide_a_held_out_twin(tmp_path):
    folder(tmp_path, *(f"{letter}.jsonl" for letter in ascii_lowercase), "web_dev.jsonl")
    assert len(names(tmp_path)) == 27
    with pytest.raises(plait.ConfigError, match=r"a_test\.jsonl is named as held-out"):
        plait.read(folder(tmp_path, "a_test.jsonl"))


@pytest.mark.parametrize(
    "files",
    [
        ["books/a.jsonl", "dev_docs/a.jsonl", "train_logs/a.jsonl", "web/a.jsonl"],
        [*(f"p{number}.jsonl" for number in range(9)), "squad_dev.jsonl", "wiki_train.jsonl"],
    ],
)
def test_a_split_is_not_advised_where_it_would_drop_the_main_data(tmp_path, files):
    with pytest.raises(plait.ConfigError, match=r'in none of them, so choose files with a glob.*split="all"') as error:
        plait.read(folder(tmp_path, *files))
    assert 'split="train"' not in str(error.value)
    assert names(tmp_path, split="all") == files


def test_a_program_s_tests_and_a_book_s_title_are_no_splits(tmp_path):
    program = ["a.py", "test_a.py", "train.py", "eval.py", "FooTest.java", "needs.txt", "needs-dev.txt"]
    books = [*(f"{letter}.txt" for letter in ascii_lowercase), "the night train.txt", "the_acid_test.txt", "TheDev.txt"]
    licenses = ["a.txt", "b.txt", "c.txt", "arrow-testing.txt", "human-eval.txt"]
    for root, files in ("program", program), ("books", books), ("licenses", licenses), ("train", ["a", "HumanEval"]):
        for name in files:
            write(tmp_path / root / name, "A line\n")
        assert len(rows(tmp_path / root, format="text")) == len(files)
    for split in "train", "test":
        write(tmp_path / f"code/{split}/a.py", "pass\n")
    with pytest.raises(plait.ConfigError, match="holds the splits test, train"):
        plait.read(tmp_path / "code")


@pytest.mark.parametrize(
    "files",
    [
        ["a_test.jsonl", "b_test.jsonl"],
        ["dev.to.jsonl", "news.jsonl"],
        ["more.jsonl", "train.jsonl"],
        ["books/a.jsonl", "dev_docs/a.jsonl", "web/a.jsonl"],
        ["cat/a.jsonl", "test_tube/a.jsonl"],
        ["data/data-00000-of-00010.jsonl", "more.jsonl"],
        ["DEVICES.jsonl", "contest.jsonl", "pretrain.jsonl", "trainer.jsonl", "évaluation.jsonl"],
        [*(f"book {number}.jsonl" for number in range(9)), "night train.jsonl", "the test.jsonl"],
    ],
)
def test_a_keyword_alone_or_by_chance_refuses_nothing(tmp_path, files):
    assert names(folder(tmp_path, *files)) == files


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
        ("nested", "train", "train/val.jsonl could be in train or validation"),
        (f"hub/{TEST[0]}", "train", "No file of .* is in the split 'train'"),
        ("hub", ["train"], "split must be a name"),
    ],
)
def test_a_split_that_cannot_be_told_is_refused(tmp_path, path, split, message):
    folder(tmp_path, *(f"hub/{name}" for name in TRAIN + TEST), "plain/a.jsonl", "both/train_test.jsonl")
    folder(tmp_path / "nested", "train/train.jsonl", "train/val.jsonl", "test/a.jsonl")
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


def test_a_manifest_decides_and_a_file_that_it_misses_is_named(tmp_path):
    write(folder(tmp_path, "a.arrow", "b.jsonl") / "state.json", json.dumps({"_data_files": [{"filename": "a.arrow"}]}))
    assert names(tmp_path) == ["a.arrow"]
    assert names([tmp_path / "*.arrow", tmp_path / "b.jsonl"]) == ["a.arrow", "b.jsonl"]
    (tmp_path / "a.arrow").rename(tmp_path / "c.arrow")
    with pytest.raises(plait.DataError, match=r"lists a\.arrow, which is missing"):
        plait.read(tmp_path)
    assert names(tmp_path / "*.arrow") == ["a.arrow"]


@pytest.mark.parametrize(
    ("kind", "log", "data"),
    [
        ("Hudi", "2024/01/.hoodie_partition_metadata", "2024/01"),
        ("Hudi", ".hoodie/hoodie.properties", "lang=en"),
        ("Iceberg", "metadata/00001-a.metadata.json", "data/lang=en"),
    ],
)
def test_a_table_that_keeps_old_files_is_refused_unless_the_live_ones_are_listed(tmp_path, kind, log, data):
    write(folder(tmp_path / "table", f"{data}/old.parquet", f"{data}/live.parquet") / log, b"")
    for path in "", "table", "table/**/*.parquet", f"table/{data}":
        with pytest.raises(plait.ConfigError, match=f"the {kind} table at .*list of its live files"):
            plait.read(tmp_path / path)
    assert names([tmp_path / f"table/{data}/live.parquet"]) == [f"{data}/live.parquet"]


@pytest.mark.parametrize(
    ("layout", "main", "side"),
    [
        ("Dolma", "documents/cc/a.jsonl", "attributes/quality/cc/a.jsonl"),
        ("Lhotse Shar", "cuts.000000.jsonl", "custom.000000.jsonl"),
        ("Lhotse Shar", "cuts.000000.jsonl", "recording.000000.tar"),
        ("Lhotse", "ami_supervisions.jsonl", "ami_recordings.jsonl"),
        ("BEIR", "corpus.jsonl", "queries.jsonl"),
    ],
)
def test_side_files_are_not_rows_and_the_advice_gives_the_main_part(tmp_path, layout, main, side):
    write(folder(tmp_path / "set", main) / side, '{"name": "side"}\n')
    for path in "", "set", "set/**/*":
        with pytest.raises(plait.ConfigError, match=f"the {layout} layout, in which .*{side} is to be joined") as error:
            plait.read(tmp_path / path)
        assert names(re.search(r"such as (\S+)\. ", str(error.value))[1]) == [main]


def test_a_split_s_own_folder_and_a_split_of_side_files_are_read(tmp_path):
    classes = ["train/bullet_train/a.jsonl", "train/test_tube/a.jsonl"]
    assert names(folder(tmp_path / "a", *classes, "val/a.jsonl") / "train") == classes
    assert names(folder(tmp_path / "b", "corpus.jsonl", "queries.jsonl", "qrels/dev.jsonl"), split="dev") == [
        "qrels/dev.jsonl"
    ]


def test_a_state_that_was_saved_with_the_folders_of_a_split_alone_is_told_how_to_load(tmp_path):
    folder(tmp_path, "train.jsonl", "test.jsonl", "extra/train/x.jsonl")
    with pytest.raises(plait.StateError, match="list them by name"):
        plait.Loader(plait.read(tmp_path, split="train"), 8).load_state_dict(state_of(plait.read(tmp_path / "extra")))


def test_a_shard_s_prefix_names_its_split_in_any_folder(tmp_path):
    folder(tmp_path, "m/train_sft-00000-of-00001.parquet", "m/train_gen-00000-of-00001.parquet")
    assert names(tmp_path / "m", split="train_sft") == ["m/train_sft-00000-of-00001.parquet"]
