"""`config=`, and the dataset cards that it follows."""

from pathlib import Path
from unittest.mock import patch

import pytest
from support.files import rows, state_of, write
from support.shards import pictures

import plait

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CARD = """
license: mit
configs:
- config_name: clean
  default: true
  data_files:
  - {split: train, path: [clean/a-*, "./more/**/b.jsonl"]}
  - {split: held, path: clean/z.jsonl}
- {config_name: rejected, data_files: "rejected/*.jsonl"}
- {config_name: listed, data_dir: clean, data_files: [a-1.jsonl, z.jsonl]}
- {config_name: by_rules, data_dir: eval_set, version: 1.0.0}
"""
FILES = ["clean/a-1", "clean/a-2", "clean/z", "more/b", "more/x/y/b", "more/c", "rejected/test", "rejected/x/y"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def card(header, *files, root="d"):
    write(Path(root, "README.md"), f"---\n{header.strip()}\n---\n# Data\n\n---\n")
    for name in files:
        write(Path(root, f"{name}.jsonl"), [{"name": name}])


def names(path="d", **options):
    return [row["name"] for row in rows(path, **options)]


def by_datasets(config=None):
    import datasets

    with patch.multiple(datasets.config, HF_HUB_OFFLINE=True, HF_UPDATE_DOWNLOAD_COUNTS=False):
        return {split: each.to_list() for split, each in datasets.load_dataset("d", config, cache_dir="hf").items()}


@pytest.mark.slow
def test_each_config_and_split_has_the_rows_of_datasets():
    card(CARD, *FILES, "eval_set/train", "eval_set/dev")
    for config in None, "rejected", "listed", "by_rules":
        theirs = by_datasets(config)
        assert {split: rows("d", config=config, split=split) for split in theirs} == theirs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "name", "content"),
    [
        ('sep: ":"', "a.csv", "x,y:n\nb,c:1\n"),
        (r'sep: "\t", quoting: 3', "a.csv", 'x\tn\n"b"\t1\n'),
        (r"delimiter: \t", "a.csv", "x,y\tn\nb,c\t1\n"),
        ("column_names: [x, y], header: null, encoding: cp1252", "a.csv", "é,b\nc,d\n".encode("cp1252")),
        ("field: data, sep: ignored", "a.json", '{"data": [{"x": 1}, {"x": 2}]}'),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_the_keys_of_a_reader_give_the_rows_of_datasets(keys, name, content):
    card(f"configs: [{{config_name: one, data_files: {name}, {keys}}}]"), write(Path("d", name), content)
    assert rows("d") == by_datasets()["train"]


def test_only_the_default_config_is_read_also_from_a_folder_above():
    card(CARD, *FILES, root="d/set")
    for path in "d", "d/set", "d/*":
        with pytest.raises(plait.ConfigError, match="holds the splits held, train"):
            plait.read(path)
        assert names(path, split="all") == FILES[:5]
        assert names(path, config="rejected") == ["rejected/test"]
    assert names("d/set/*/a-2*", config="clean", split="train") == ["clean/a-2"]


def test_a_state_of_all_the_files_loads_as_the_error_says():
    card(CARD, *FILES)
    state = state_of(plait.read(Path("d").rglob("*.jsonl")))
    with pytest.raises(plait.StateError, match=r'A glob that ends in /\*, with split="all"'):
        plait.Loader(plait.read("d", split="all"), 8).load_state_dict(state)
    assert state_of(plait.read("d/*", split="all")) == state


def test_a_card_s_glob_takes_names_that_start_with_one_underscore():
    card("configs: [{config_name: a, data_files: data/**}]", "data/a", "data/_b", "data/__c/d", "_e")
    write(Path("d/data/_SUCCESS"), "done")
    assert names() == ["data/_b", "data/a"]
    with pytest.raises(plait.StateError, match=r"A glob that ends in /\*"):
        plait.Loader(plait.read("d"), 8).load_state_dict(state_of(plait.read("d/*", split="all")))


@pytest.mark.parametrize("path", ["d/data", "d/data/en", "d/data/en/*", "d/**/*.jsonl", "*/data/*/*.jsonl"])
def test_a_subfolder_or_a_glob_does_not_merge_the_card_s_splits(path):
    files = "[{split: train, path: en/a*}, {split: test, path: en/b*}]"
    card(f"configs: [{{config_name: a, data_dir: data, data_files: {files}}}]", "data/en/a", "data/en/b")
    with pytest.raises(plait.ConfigError, match=r'holds the splits test, train.*split="train".*split="all"'):
        plait.read(path)
    assert (names(path, split="train"), names(path, split="all")) == (["data/en/a"], ["data/en/a", "data/en/b"])


def test_without_a_default_a_config_must_be_named():
    card("configs: [{config_name: no, data_dir: no}, {config_name: 2020, data_dir: 2020}]", "no/a", "2020/a")
    with pytest.raises(plait.ConfigError, match=r"no default config, so pass config=.*'no', '2020'"):
        plait.read("d")
    with pytest.raises(plait.ConfigError, match=r"no config '2021'\. Did you mean '2020'"):
        plait.read("d", config="2021")
    with pytest.raises(plait.ConfigError, match=r"has no README\.md with configs"):
        plait.read("d/no", config="no")
    assert (names(config="no"), names(config="2020"), names("d/no")) == (["no/a"], ["2020/a"], ["no/a"])


def test_a_card_s_splits_answer_to_keywords_and_share_their_classes():
    card("configs: [{config_name: a, data_files: [{split: train, path: x/**}, {split: dev, path: y/**}]}]")
    pictures("d", ["x/_other/0.jpg", "x/ant/0.jpg", "x/bee/0.jpg", "y/bee/0.jpg", "z/aardvark/0.jpg"])
    assert [row["label"] for split in ("train", "validation") for row in rows("d", split=split)] == [0, 1, 2, 2]


@pytest.mark.parametrize("header", ["license: mit", "configs: [en, de] # config_name", "not: [YAML"])
def test_a_card_without_configs_changes_nothing(header):
    card(header, "a", "b")
    assert names() == ["a", "b"]


@pytest.mark.parametrize(
    ("configs", "message"),
    [
        ("\n- config_name: a\n  data_files: *.jsonl", r"README\.md, line 4: its configs cannot be read"),
        ("[{config_name: a, data_files: [{path: a.jsonl}]}]", "missing required field `split`"),
        ("[{config_name: a, data_files: [a.jsonl, b.jsonl]}]", r"names 'b\.jsonl', which is missing"),
        ("[{config_name: a, data_files: ../out.jsonl}]", "has none of its files"),
        ("[{config_name: a, data_dir: ..}]", "has none of its files"),
        ("[{config_name: a, skiprows: 2}]", "sets 'skiprows', which plait cannot follow"),
        ("[{config_name: a, header: null}]", "sets 'header'"),
        ("[{config_name: default}, {config_name: a, default: true}]", "several default configs"),
        ("[" * 200_000 + "config_name", "(over 100 levels|nesting depth)"),
        ("[&0 [config_name]" + "".join(f", &{n + 1} [*{n}, *{n}, *{n}]" for n in range(30)) + "]", "1,000,000 values"),
    ],
    ids=range(10),
)
def test_a_card_that_cannot_be_followed_is_refused_and_a_glob_does_without_it(configs, message):
    card(f"configs: {configs}", "a", "../out")
    with pytest.raises(plait.PlaitError, match=f"{message}.*glob"):
        plait.read("d")
    assert names("d/*") == ["a"]
