"""Folders named key=value."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pytest
from checker import check, resumed, run
from support.files import calls, rows, sample, state_of, write
from support.shards import pictures, tar

import plait
from plait.formats.json_decoder import JsonDecoder

SAMPLES = Path(__file__).parents[1] / "samples" / "hive"
ODD = ["en", "a/b", "x=y", "50% é+", "", None, "007", "日本 語"]


def by_id(found):
    return sorted(found, key=lambda row: row["id"])


def tree(root, *folders, suffix="jsonl"):
    for number, folder in enumerate(folders):
        write(root / folder / f"a.{suffix}", [{"id": number}])
    return root


@pytest.mark.parametrize("format", ["parquet", "ipc", "csv"])
def test_what_pyarrow_writes_comes_back_as_it_was(tmp_path, format):
    table = pa.table(
        {
            "id": range(48),
            "the lang": ODD * 6,
            "year": [2023, -4, None] * 16,
            "is_good": [True] * 24 + [False] * 24,
        }
    )
    ds.write_dataset(table, tmp_path, format=format, partitioning=table.schema.names[1:], partitioning_flavor="hive")
    data = plait.read(tmp_path)
    assert (data.schema, by_id(data)) == (table.schema, table.to_pylist())
    assert by_id(plait.read(tmp_path, columns=["year", "id"])) == table.select(["year", "id"]).to_pylist()
    assert sorted(row["is_good"] for row in plait.read(tmp_path, columns=["is_good"])) == [False] * 24 + [True] * 24


@pytest.mark.parametrize("suffix", ["jsonl", "json", "tsv", "parquet", "arrow", "arrows", "feather"])
def test_every_format_has_the_column_through_a_loader(tmp_path, suffix):
    for number, lang in enumerate(["de", "en"]):
        write(tmp_path / f"lang={lang}/n={number}/a.{suffix}", sample(12, 12 * number), block=5)
    data = plait.read(tmp_path)
    expected = [{**row, "lang": ["de", "en"][row["id"] // 12], "n": row["id"] // 12} for row in sample(24)]
    assert list(data) == expected
    assert list(data.filter(pc.field("lang") == "en").select_columns("n")) == [{"n": 1}] * 12
    (batch,) = check(data.shuffle(), 24, count=1, worlds=(3,))
    assert batch["n"] == [each // 12 for each in batch["id"]]


def test_a_giant_unit_is_cut_with_its_column(tmp_path):
    for suffix in "parquet", "arrow":
        write(tmp_path / f"kind={suffix}/a.{suffix}", pa.table({"id": range(300_000)}), block=300_000)
    last = plait.read(tmp_path).skip(299_999).take(2)
    assert list(last) == [{"id": 299_999, "kind": "arrow"}, {"id": 0, "kind": "parquet"}]


def test_json_lines_are_still_parsed_late_however_they_are_written(tmp_path, monkeypatch):
    write(tmp_path / "q=%22é%5C/a.jsonl", '\ufeff{"a": {"b": 1}}\r\n { }\n\n{}\n{"c": "{}"}')
    decoded = calls(monkeypatch, JsonDecoder, "decode")
    expected = [({"b": 1}, None), (None, None), (None, None), (None, "{}")]
    assert rows(tmp_path) == [{"a": a, "c": c, "q": '"é\\'} for a, c in expected]
    assert rows(tmp_path, columns=["q"]) == [{"q": '"é\\'}] * 4
    assert decoded


def test_text_tars_and_pictures_have_the_column(tmp_path):
    write(tmp_path / "text/lang=en/a.txt", "one\n")
    assert rows(tmp_path / "text") == [{"text": "one", "lang": "en"}]
    for year in 1, 2:
        write(tmp_path / f"tars/year={year}/a.tar", tar([(f"{year}.txt", b"one")]))
    assert rows(tmp_path / "tars", columns=["__key__", "year"]) == [{"__key__": f"{n}", "year": n} for n in (1, 2)]
    pictures(tmp_path / "photos", ["site=a/cat/0.jpg", "site=a/dog/0.jpg", "site=b/cat/0.jpg"])
    found = [(row["site"], row["label"]) for row in rows(tmp_path / "photos")]
    assert found == [("a", 0), ("a", 1), ("b", 0)]
    pictures(tmp_path / "classes", ["label=cat/0.jpg", "label=dog/0.jpg"])
    assert rows(tmp_path / "classes", columns=["label"]) == [{"label": 0}, {"label": 1}]
    for site, count in ("a", 2), ("b", 1):
        write(tmp_path / f"photos/site={site}/metadata.jsonl", [{"file_name": "cat/0.jpg"}] * count)
    assert rows(tmp_path / "photos", columns=["site"]) == [{"site": site} for site in "aab"]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("lr=0.1/data", "de en"),
        ("lr=0.1/data/", "de en"),
        ("./lr=0.1/data/lang=*/", "de en"),
        ("lr=0.1/data/**/*.jsonl", "de en"),
        ("lr=0.1/data/lang={en,de}", "en de"),
        ("lr=0.1/data/lang=en", "en"),
        ("lr=0.1/data/lang=en/*/*.jsonl", "en"),
        (["lr=0.1/data/lang=en/more", "lr=0.1/data/lang=de/more/a.jsonl"], "en de"),
    ],
)
def test_folders_in_and_below_the_path_count_and_a_run_folder_does_not(tmp_path, monkeypatch, path, expected):
    monkeypatch.chdir(tree(tmp_path, "lr=0.1/data/lang=de/more", "lr=0.1/data/lang=en/more"))
    assert rows(path) == [{"id": int(lang == "en"), "lang": lang} for lang in expected.split()]


def test_which_names_are_no_column(tmp_path, monkeypatch):
    tree(tmp_path, "lr=0.1/data", "lr=0.1", "odd/lr=1,bs=2", "odd/YQo=", "a=1/b=x")
    assert rows(tmp_path / "lr=0.1/data/a.jsonl") == rows(tmp_path / "lr=0.1/data") == [{"id": 0}]
    assert plait.read(tmp_path / "odd").schema.names == ["id"]
    assert rows(tmp_path / "a=1/b=x/a.jsonl") == [{"id": 4, "a": 1, "b": "x"}]
    monkeypatch.chdir(tmp_path / "lr=0.1")
    assert rows("a.jsonl") == [{"id": 1}]


@pytest.mark.parametrize(
    ("texts", "values"),
    [
        (["09", "10"], ["09", "10"]),
        (["1.5", "2"], ["1.5", "2"]),
        (["1", "9" * 19], ["1", "9" * 19]),
        (["1", "NULL"], [1, None]),
        (["NULL", "x"], ["NULL", "x"]),
        (["2024-01-02"], ["2024-01-02"]),
        (["__HIVE_DEFAULT_PARTITION__"], [None]),
    ],
)
def test_a_value_gets_a_type_only_if_nothing_is_lost(tmp_path, texts, values):
    paths = [write(tmp_path / f"k={text}/a.jsonl", [{"id": 0}]) for text in texts]
    assert [row["k"] for row in rows(paths)] == values


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_stored_column_wins_and_a_file_without_the_key_has_none(tmp_path, suffix):
    tree(tmp_path, "n=2/k=a", "plain", suffix=suffix)
    write(tmp_path / f"n=1/a.{suffix}", [{"id": 2, "n": "one"}])
    assert by_id(rows(tmp_path)) == [
        {"id": 0, "n": "2", "k": "a"},
        {"id": 1, "n": None, "k": None},
        {"id": 2, "n": "one", "k": None},
    ]
    assert {value: len(part) for value, part in plait.read(tmp_path).partition("n").items()} == {
        "2": 1,
        "one": 1,
        None: 1,
    }
    write(tmp_path / f"plain/a.{suffix}", [{"id": 1, "k": 5}])
    with pytest.raises(plait.DataError, match=r"k=a/a\.\w+ lies in a folder that gives 'k' the value 'a'.*columns="):
        plait.read(tmp_path)
    assert len(rows(tmp_path, columns=["id", "n"])) == 3


def test_a_split_is_chosen_as_ever_and_is_a_column_too(tmp_path):
    tree(tmp_path, "split=test/lang=en", "split=train/lang=en")
    with pytest.raises(plait.ConfigError, match="holds the splits test, train"):
        plait.read(tmp_path)
    assert rows(tmp_path, split="train") == [{"id": 1, "split": "train", "lang": "en"}]


def test_such_a_column_gives_way_to_a_label_or_a_new_name_and_may_differ_in_a_mix(tmp_path):
    tree(tmp_path, "month=09", "month=10")
    months = {"sep": plait.read(tmp_path / "month=09"), "oct": plait.read(tmp_path / "month=10")}
    assert [row["month"] for row in by_id(plait.mix(months))] == ["09", 10]
    for each in months, {name: data.map(dict) for name, data in months.items()}:
        assert [row["month"] for row in by_id(plait.mix(each, label="month"))] == ["sep", "oct"]
    assert list(months["oct"].rename_columns({"id": "month"})) == [{"month": 1}]


def test_a_renamed_folder_keeps_the_state_and_is_noticed_by_a_cache_and_an_index(tmp_path):
    root = tree(tmp_path / "data", "lang=de", "lang=en", suffix="parquet")
    before = state_of(plait.read(root))
    plait.read(root).cache(tmp_path / "cache"), plait.read(root).index(tmp_path / "index")
    assert list(plait.read(root).cache(tmp_path / "cache")) == rows(root)
    (root / "lang=en").rename(root / "lang=fr")
    assert state_of(plait.read(root)) == before
    for store in "cache", "index":
        with pytest.raises(plait.ConfigError, match="folder columns then"):
            getattr(plait.read(root), store)(tmp_path / store)


def test_what_an_earlier_release_stored_of_such_folders_opens_with_the_same_rows(tmp_path):
    """plait 0.2 made the samples from these pipelines."""
    root = shutil.copytree(SAMPLES, tmp_path / "hive")
    stored = json.loads((root / "run.json").read_text())
    data = plait.read(root / "data", catalog=root / "data.catalog")
    kept = data.filter(lambda row: row["id"] % 3)
    after = run(resumed(stored["states"], kept.index(root / "index").shuffle().repeat(), 4, 2), 3)
    assert [batch["id"] for batch in after] == stored["after"]
    assert all(batch["lang"] == ["de" if each < 6 else "en" for each in batch["id"]] for batch in after)
    assert list(kept.cache(root / "cache")) == [{"id": each} for each in range(12) if each % 3]
