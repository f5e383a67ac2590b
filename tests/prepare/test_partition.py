import datetime
import json
import os
from collections import Counter
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from checker import check, column, loaders, numbered, resumed, run, saved
from support.commands import cli  # noqa: F401
from support.files import calls, output, start, write

import plait
from plait.formats.jsonl import JsonLines
from plait.formats.parquet import Parquet
from plait.prepare import partition

LANGS = ["en", "de", "en", "a/b", "en", None]
ROWS = [{"id": number, "lang": LANGS[number % 6], "text": "x" * (number % 11)} for number in range(240)]


@pytest.fixture
def data(tmp_path):
    return plait.read(write(tmp_path / "a.parquet", ROWS, block=25))


def ids(dataset):
    return [row["id"] for row in dataset]


def having(lang):
    return [row["id"] for row in ROWS if row["lang"] == lang]


def endless(parts, *langs):
    return plait.mix({lang: parts[lang].shuffle(window=60).repeat() for lang in langs}, dict.fromkeys(langs, 1))


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "arrow"])
def test_each_value_has_its_rows_in_order(tmp_path, suffix):
    parts = plait.read(write(tmp_path / f"a.{suffix}", ROWS, block=25)).partition("lang")
    assert list(parts) == ["a/b", "de", "en", None]
    for lang, part in parts.items():
        assert (len(part), list(part)) == (len(having(lang)), [row for row in ROWS if row["lang"] == lang])
    assert "partition(lang='de')" in parts["de"].explain()
    assert sorted(ids(plait.mix(parts))) == list(range(240))


DAY = datetime.date(2024, 5, 1)


@pytest.mark.parametrize(
    ("values", "keys", "names"),
    [
        (pa.array([10, None, 9, -1], pa.int8()), [-1, 9, 10, None], ["-1", "9", "10", "null"]),
        (pa.array([True, False]), [False, True], ["false", "true"]),
        (pa.array([2.0, float("nan"), None]), [2, None], ["2", "null"]),
        (pa.array([Decimal(10**30)]), [10**30], [str(10**30)]),
        (pa.array([DAY]), [DAY], ["2024-05-01"]),
        (pa.array(["b", "", None, "é"]).dictionary_encode(), ["", "b", "é", None], ['""', "b", "é", "null"]),
        (pa.array(["b", "a"], pa.string_view()), ["a", "b"], ["a", "b"]),
        (pa.nulls(2), [None], ["null"]),
    ],
)
def test_values_that_are_not_text_are_keys_and_name_a_mix(values, keys, names):
    rows = plait.from_rows(pa.table({"k": values}))
    for each in rows, rows, rows.map(dict):  # the second comes from the cache
        parts = each.partition("k")
        assert list(map(repr, parts)) == list(map(repr, keys))
    mixed = plait.mix({key: part.repeat() for key, part in parts.items()}, dict.fromkeys(keys, 1), label="name")
    with plait.Loader(mixed, 12, format="python") as loader:
        assert set(next(iter(loader))["name"]) == set(names)
        loader.set_weights({key: int(key == keys[0]) for key in keys})
        assert set(next(iter(loader))["name"]) == {names[0]}


def test_numbered_parts_can_have_batch_sizes_of_their_own():
    parts = numbered(12).map(lambda row: {**row, "k": np.int64(row["id"] % 2)}).partition("k")
    batches = run(loaders(plait.mix(parts, per="batch"), {0: 2, 1: 3}, 1), 5)
    assert sorted(len(batch["id"]) for batch in batches) == [2, 2, 2, 3, 3]


@pytest.mark.parametrize(
    ("value", "advice"), [(0.5, "round it"), (["a"], "one text"), (b"a", "one text"), ({"a": 1}, "one")]
)
def test_a_value_that_names_no_part_is_refused_with_its_place(tmp_path, value, advice):
    rows = plait.read(write(tmp_path / "a.parquet", [{"k": None}, {"k": value}]))
    with pytest.raises(plait.DataError, match=rf"a\.parquet, row 2.*cannot partition by 'k'.*{advice}"):
        rows.partition("k")
    assert len(rows.map(lambda row: {"k": str(row["k"])}).partition("k")) == 2


def test_what_cannot_be_partitioned_or_mixed_is_refused(data):
    for rows, message in [
        (data.select_columns("id"), "needs a column 'lang'"),
        (data.map(lambda row: {"language": 1}), "needs a column 'lang'.*language"),
        (data.repeat(), r"cannot come after repeat.*each part"),
        (data.map(dict, on_error="replace"), 'on_error="replace"'),
        (plait.mix({"a": data}), "Partition each source"),
        (plait.from_iterable(lambda: ROWS), "cache"),
        (data.map(lambda row, rng: {"lang": int(rng.integers(9))}, with_rng=True), r"a\.parquet, row .*same 'lang'"),
        (data.map(lambda row: {"lang": 1 if row["id"] else True}), "booleans beside"),
    ]:
        with pytest.raises(plait.PlaitError, match=message):
            rows.partition("lang")
    with pytest.raises(plait.ConfigError, match="would both be the source 'null'"):
        plait.mix(data.map(lambda row: {"k": "null" if row["id"] else None}).partition("k"))
    assert data.take(0).partition("lang") == {}


def test_too_many_values_are_refused_before_the_rest_is_read(tmp_path, monkeypatch):
    rows = plait.read(write(tmp_path / "a.parquet", pa.table({"id": range(400_000)}), block=2000))
    decoded = calls(monkeypatch, Parquet, "decode")
    with pytest.raises(plait.ConfigError, match="'id' has over 4,096 values"):
        rows.partition("id")
    assert len(decoded) < 20


@pytest.mark.parametrize(
    ("suffix", "owner", "method"), [("parquet", Parquet, "decode"), ("jsonl", JsonLines, "records")]
)
def test_24_parts_read_one_column_once_and_then_nothing(tmp_path, monkeypatch, plait_cache, suffix, owner, method):
    for file in range(4):
        write(tmp_path / f"{file}.{suffix}", [{"k": row % 24, "text": "x"} for row in range(960)])
    read = calls(monkeypatch, owner, method)
    for _ in range(2):
        assert list(map(len, plait.read(tmp_path).partition("k").values())) == [160] * 24
        assert [each[-1].names for each in read] == [["k"]] * 4
    assert sum(file.stat().st_size for file in plait_cache.glob("index-*")) < 14 * 3840


def test_folders_give_the_parts_without_a_row_being_read(tmp_path, monkeypatch):
    pq.write_to_dataset(pa.Table.from_pylist(ROWS), tmp_path, partition_cols=["lang"], row_group_size=7)
    decoded = calls(monkeypatch, Parquet, "decode")
    rows = plait.read(tmp_path).shuffle(window=60).rename_columns({"lang": "k"}).tokenize("bytes")
    parts = rows.partition("k")
    assert ({lang: len(part) for lang, part in parts.items()}, decoded) == (Counter(LANGS * 40), [])
    assert sorted(ids(parts["de"])) == having("de") and len(decoded) == 6
    check(endless(parts, "de", None).pack(16), 6, count=3, worlds=(3,))
    assert ids(plait.read(tmp_path).skip(45).take(40).partition("lang")["a/b"]) == having("a/b")[5:]
    assert ids(plait.read(tmp_path).filter(pc.field("id") < 9).partition("lang")["de"]) == [1, 7]


def test_a_changed_file_or_function_gives_new_parts_and_a_damaged_entry_is_made_again(tmp_path, plait_cache):
    def lengths(divisor):
        rows = plait.read(tmp_path / "a.arrow").map(lambda row: {"k": row["id"] % divisor})
        return list(map(len, rows.partition("k").values()))

    write(tmp_path / "a.arrow", [{"id": number} for number in range(12)])
    assert (lengths(2), lengths(3)) == ([6, 6], [4, 4, 4])
    for entry in plait_cache.glob("index-*.plait"):
        entry.write_bytes(b"?" + entry.read_bytes()[1:])
    assert lengths(2) == [6, 6]
    write(tmp_path / "a.arrow", [{"id": 2 * number} for number in range(12)])
    assert lengths(2) == [12]


@pytest.mark.slow
def test_ranks_share_the_pass(tmp_path):
    write(tmp_path / "a.parquet", pa.table({"id": range(30_000)}), block=500)
    code = """
        import sys, plait
        rows = plait.read(sys.argv[1]).map(lambda rows: print(len(rows["id"])) or {"k": [i // 10_000 for i in rows["id"]]}, batched=True)
        assert {value: len(part) for value, part in rows.partition("k").items()} == {0: 10_000, 1: 10_000, 2: 10_000}
    """  # noqa: E501
    ranks = [
        start(code, tmp_path / "a.parquet", RANK=str(rank), WORLD_SIZE="2", OMP_NUM_THREADS="1") for rank in (0, 1)
    ]
    assert 30_000 <= sum(int(count) for rank in ranks for count in output(rank).split()) < 36_000


def test_a_part_is_a_source_like_any(data, tmp_path):
    part = data.skip(6).filter(pc.field("id") < 200).partition("lang")["en"]
    expected = [each for each in having("en") if 6 <= each < 200]
    assert (ids(part), ids(part.skip(3).take(2))) == (expected, expected[3:5])
    assert sorted(column(check(part.shuffle(window=40), 24, count=6, worlds=(3, 8)))) == expected
    thirds = part.filter(lambda row: row["id"] % 3).tokenize("bytes").index(tmp_path / "index")
    assert ids(thirds) == ids(thirds.cache(tmp_path / "cache")) == [each for each in expected if each % 3]
    assert len(thirds.pack(1)) == sum(len(row["input_ids"]) for row in thirds)
    halves = part.map(lambda row: {**row, "low": row["id"] < 100}).partition("low")
    assert ids(halves[True]) + ids(halves[False]) == expected
    fewer = part.exclude(rows={"a.parquet": range(9)}).exclude(rows={"a.parquet": [12]})
    assert (len(fewer), ids(fewer)) == (len(expected) - 3, [each for each in expected if each not in (6, 8, 12)])
    with plait.Loader(part.shuffle(), 4, format="python") as loader:
        batch = next(iter(loader))
        assert [piece["row"] for piece in loader.trace()] == batch["id"]


def test_the_parts_keep_the_token_counts_of_an_index_and_share_its_filtered_rows(data, monkeypatch):
    rows = data.filter(pc.field("id") >= 100).tokenize("bytes").index()
    decoded = calls(monkeypatch, Parquet, "decode")
    parts = rows.partition("lang")
    assert {name for each in decoded for name in each[-1].names} == {"lang"}
    for part in parts.values():
        assert len(part.pack(1)) == sum(len(row["input_ids"]) for row in part)
    check(
        plait.mix({lang: part.shuffle().repeat().pack(8) for lang, part in parts.items()}, "tokens"),
        6,
        count=3,
        worlds=(3,),
    )
    assert sum(part._op.all_losses()["filtered_rows"] for part in parts.values()) == 100


@pytest.mark.parametrize(
    "then",
    [
        lambda rows: rows,
        lambda rows: rows.filter(lambda row: row["id"] % 5).tokenize("bytes").pack(12, method="best_fit"),
    ],
)
def test_a_mix_of_parts_keeps_the_promise(data, then):
    parts = data.partition("lang")
    check(
        plait.mix({lang: then(part.shuffle(window=60).repeat()) for lang, part in parts.items()}),
        8,
        count=4,
        worlds=(3, 8),
    )


def test_a_run_can_retire_one_part_and_add_another(data):
    parts = data.partition("lang")
    ranks = loaders(endless(parts, "en", "de"), 8, 2, lanes=1)
    before = column(run(ranks, 5))
    after = column(run(resumed(saved(ranks), endless(parts, "en", None), 8, 1), 24))
    english = [each for each in before + after if each % 2 == 0]
    assert len(set(english)) == len(english) > 110
    assert {LANGS[each % 6] for each in after} == {"en", None}
    for again in parts["de"], data:
        twice = plait.mix({"en": parts["en"].shuffle(window=60).repeat(), "new": again.repeat()}, {"en": 1, "new": 1})
        with pytest.raises(plait.StateError, match="has the data of the retired source"):
            resumed(saved(ranks), twice, 8, 1)


def test_a_state_outlasts_a_change_to_other_parts_only(data):
    def parts(last):
        return data.map(lambda row: {**row, "k": row["id"] % 2 and 1 + (row["id"] > last)}).partition("k")

    ranks = loaders(endless(parts(100), 0, 1), 8, 1)
    run(ranks, 2)
    assert run(resumed(saved(ranks), endless(parts(50), 0), 8, 1), 1)
    with pytest.raises(plait.StateError, match='The data of source "1" has changed'):
        resumed(saved(ranks), endless(parts(50), 0, 1), 8, 1)


def test_a_cache_or_folders_spare_each_part_the_decoding_of_the_others(data, tmp_path, monkeypatch):
    """One pass of each part. Their blocks are not shared here, as they are not in a large source."""

    def rows_decoded(rows):
        decoded.clear()
        assert sum(1 for part in rows().partition("lang").values() for _ in part) == 240
        return sum(unit.rows for _, _, _, unit, schema in decoded if "text" in schema.names)

    pq.write_to_dataset(pa.Table.from_pylist(ROWS), tmp_path / "folders", partition_cols=["lang"])
    decoded = calls(monkeypatch, Parquet, "decode")
    assert rows_decoded(lambda: data) == 4 * 240
    assert rows_decoded(lambda: plait.read(tmp_path / "folders")) == 240
    data.cache(tmp_path / "cache")
    assert rows_decoded(lambda: data.cache(tmp_path / "cache")) == 0


RECIPE = """
global_batch_size: 8
source: a.parquet
steps:
  - tokenize: bytes
  - index
  - partition: {column: lang, weights: {en: 2, de: 1, a/b: 1, null: 0}}
  - shuffle
  - repeat
  - pack: 16
"""


@pytest.mark.slow
def test_a_recipe_partitions_into_a_mix_that_the_commands_know(cli, data, monkeypatch):  # noqa: F811
    Path("r.yaml").write_text(RECIPE)
    indexes = cli("index r.yaml --json --workers 1").json["indexes"]
    assert {each["source"]: each["rows"] for each in indexes} == {
        "data": 240,
        "a/b": 40,
        "de": 40,
        "en": 120,
        "null": 40,
    }
    assert cli(f"inspect {indexes[-1]['path']} --json").json["made_from"]["partition"] == "lang"
    passes = calls(monkeypatch, partition._PartGauge, "values")
    parts = plait.read("a.parquet").tokenize("bytes").index().partition("lang")
    packed = {lang: part.shuffle().repeat().pack(16) for lang, part in parts.items()}
    with (
        plait.Loader(plait.mix(packed, {"en": 2, "de": 1, "a/b": 1, None: 0}), 8) as same,
        plait.load("r.yaml") as loader,
    ):
        assert (next(iter(loader))["input_ids"] == next(iter(same))["input_ids"]).all()
        assert (loader.state_dict(), passes) == (same.state_dict(), [])
    assert cli("plan r.yaml --steps 10 --json").json["sources"]["en"]["rows"] == 40
    assert cli("verify r.yaml --steps 2").code == 0
    traced = cli("trace r.yaml --step 0 --json").out
    assert '"a/b"' in traced and "a.parquet" in traced
    assert cli("prepare r.yaml --out out --workers 1").code == 0
    with plait.load("out/recipe.yaml") as loader:
        assert next(iter(loader))["input_ids"].shape == (8, 16)
        assert loader.stats()["sources"]["en"]["rows"] == 4


@pytest.mark.slow
def test_a_recipe_gives_each_part_its_own_cache_and_names_a_wrong_weight(cli, data):  # noqa: F811
    def load(*steps):
        Path("r.yaml").write_text(
            json.dumps({"global_batch_size": 240, "sources": {"web": "a.parquet"}, "steps": steps})
        )
        return plait.load("r.yaml", format="python")

    with load({"tokenize": "bytes"}, {"partition": "lang"}, {"cache": "parts"}) as loader:
        assert sorted(next(iter(loader))["id"]) == list(range(240))
        assert set(loader.stats()["sources"]) == {"web/a/b", "web/de", "web/en", "web/null"}
    assert ids(plait.read("parts/part-a%2Fb")) == having("a/b")
    load({"tokenize": "bytes"}, {"partition": "lang"}).close()
    assert cli("verify r.yaml --steps 2").code == 0
    with pytest.raises(plait.ConfigError, match=r"line 1: There is a weight for 'eng'.*Did you mean 'en'"):
        load({"partition": {"column": "lang", "weights": {"eng": 1}}})
    with pytest.raises(plait.ConfigError, match="no key 'weight'"):
        load({"partition": {"column": "lang", "weight": 1}})


def test_verify_finds_a_row_that_has_changed_its_part_unseen(cli, monkeypatch):  # noqa: F811
    def by_parity(rows):
        return {"k": [each % 2 if str(each) != os.getenv("MOVED") else 0 for each in rows["id"]]}

    plait.register("keyed")(lambda dataset: dataset.map(by_parity, batched=True))
    write(Path("a.parquet"), pa.table({"id": range(6000)}))
    Path("r.yaml").write_text("{global_batch_size: 8, source: a.parquet, steps: [keyed, {partition: k}]}")
    plait.load("r.yaml").close()
    monkeypatch.setenv("MOVED", "3001")
    (fault,) = cli("verify r.yaml --json").json["bad_records"]
    assert (fault["source"], fault["row"]) == ("1", 3001)


@pytest.mark.parametrize("on", [None, "id"])
def test_a_joined_column_partitions_and_a_part_is_joined(on):
    rows, topics = plait.from_rows({"id": range(9)}), plait.from_rows({"id": range(9), "topic": list("abcabcabc")})
    parts = rows.join(topics, on=on).partition("topic")
    assert {topic: [row["id"] for row in part] for topic, part in parts.items()} == {
        "a": [0, 3, 6],
        "b": [1, 4, 7],
        "c": [2, 5, 8],
    }
    squares = plait.from_rows({"id": range(9), "square": [n * n for n in range(9)]})
    assert [row["square"] for row in parts["b"].join(squares, on=on)] == [1, 16, 49]
    found = rows.join(parts["b"], on="id", missing="null")
    assert [row["topic"] for row in found] == [None, "b", None] * 3
