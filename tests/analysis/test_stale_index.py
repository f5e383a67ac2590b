"""verify and inspect on indexes."""

import json
from pathlib import Path

import pytest

import plait
from plait.io import disk_cache

TOKENIZE, INDEX = {"tokenize": "bytes"}, {"index": {"path": "web.index", "version": 1}}
SPLIT = {"split": {"fractions": {"a": 0.9, "b": 0.1}, "part": "a"}}


@pytest.fixture
def rules(cli):
    """What the step `ruled` does to rows, by their `n`. plait cannot see it change."""
    rules = {"drop": {3, 4}, "grow": set()}

    @plait.register
    def ruled(dataset):
        kept = dataset.filter(lambda row: row["n"] not in rules["drop"])
        return kept.map(lambda row: {**row, "text": row["text"] + "!" * (row["n"] in rules["grow"])})

    return rules


def faults(cli):
    result = cli("verify r.yaml --steps 2 --json")
    assert result.code == bool(result.json["bad_records"])
    return [(bad["file"], bad["line"], bad["cause"]) for bad in result.json["bad_records"]]


@pytest.mark.parametrize(
    "steps",
    [
        ["ruled", TOKENIZE, INDEX, "shuffle", "repeat", {"pack": 64}],
        [{"skip": 2}, {"take": 490}, "shuffle", "ruled", TOKENIZE, INDEX],
        [
            "ruled",
            {"index": {"path": "first", "version": 1}},
            {"skip": 1},
            {"filter": "n != 100"},
            TOKENIZE,
            INDEX,
            {"take": 30},
        ],
    ],
)
def test_every_row_that_a_stale_index_is_wrong_about_is_listed(cli, recipe, rules, steps):
    recipe(sources=None, source="web", steps=steps)
    assert faults(cli) == []
    rules.update(drop={4, 7}, grow={50, 250})
    causes = {4: "says that it is", 8: "now is dropped", 51: "says that it has", 251: "says that it has"}
    expected = [(f"web/{file}.jsonl", line) for file in (0, 1) for line in causes][:-1]
    found = faults(cli)
    assert [each[:2] for each in found] == expected
    assert all(causes[line] in cause for _, line, cause in found)
    assert "An index is stale" in cli("verify r.yaml").err


def test_an_index_that_a_run_would_refuse_as_stale_has_all_its_rows_listed(cli, recipe, rules):
    recipe(sources=None, source="code.parquet", steps=["ruled", TOKENIZE, {"index": "web.index"}])
    plait.load("r.yaml")
    rules.update(grow=set(range(120)))
    with pytest.raises(plait.ConfigError, match="says that it has"):
        plait.load("r.yaml")
    assert len(faults(cli)) == 118


def test_a_row_that_a_filter_now_fails_on_is_listed_though_the_index_drops_it(cli, recipe, rules):
    class Fussy(set):
        def __contains__(self, n):
            return 1 / (n - 3) and super().__contains__(n)

    recipe(sources=None, source="code.parquet", steps=["ruled", TOKENIZE, INDEX])
    plait.load("r.yaml")
    rules.update(drop=Fussy({3, 4, 9}))
    failed, stale = (cause for _, _, cause in faults(cli))
    assert "ZeroDivisionError" in failed and "now is dropped" in stale


def test_a_split_is_asked_again_by_the_sources_own_row_numbers(cli, recipe):
    recipe(steps=[SPLIT, TOKENIZE, "index", SPLIT])
    assert faults(cli) == []


def test_rows_that_a_range_leaves_out_go_through_no_later_step(cli, recipe):
    plait.register("divided")(lambda dataset: dataset.map(lambda row: {"x": 1 / (row["n"] % 50)}))
    recipe(sources=None, source="code.parquet", steps=[{"filter": "n > 9"}, "index", {"take": 60}, "divided"])
    assert [bad["row"] for bad in cli("verify r.yaml --json").json["bad_records"]] == [50]


@pytest.mark.parametrize("step", ["index", INDEX, "indexed", "cached"])
def test_nothing_is_stored_from_data_with_bad_records(cli, recipe, step):
    plait.register("indexed")(lambda dataset: dataset.index("web.index"))
    plait.register("cached")(lambda dataset: dataset.cache("web.index"))
    Path("a.jsonl").write_text('{"text": "a"}\n{\n{"text": null}\n')
    recipe(sources=None, source="a.jsonl", steps=[TOKENIZE, step, {"pack": 2}])
    assert [line for _, line, _ in faults(cli)] == [2, 3]
    assert not Path("web.index").exists() and not list(disk_cache.folder().glob("index-*"))


def test_all_rows_that_keep_an_index_from_being_built_are_listed(cli, recipe):
    Path("a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in ["a", None, "b", None]))
    recipe(sources={"a": "a.jsonl", "web": "web"}, steps=[TOKENIZE, "index"], mix={"weights": "tokens"})
    assert [each[:2] for each in faults(cli)] == [("a.jsonl", 2), ("a.jsonl", 4)]


def test_a_damaged_block_of_an_index_is_one_fault(cli, recipe):
    recipe(sources=None, source="code.parquet", steps=[TOKENIZE, INDEX])
    plait.load("r.yaml")
    Path("web.index/_index").write_bytes(b"\xff" + Path("web.index/_index").read_bytes()[1:])
    ((_, _, cause),) = faults(cli)
    assert "is damaged" in cause


def test_inspect_describes_an_index_wherever_it_lies(cli, texts):
    data = plait.read("web").filter(lambda row: row["n"] >= 20).tokenize("bytes")
    data.index("web.index"), data.index()
    for path in "web.index", "web.index/_index", *disk_cache.folder().glob("index-*.plait"):
        found = cli(f"inspect {path} --json").lines[0]
        assert (found["rows"], found["kept_rows"]) == (500, 460) and "filter" in found["made_from"]["steps"]
        assert found["tokens"] == sum(len(row["input_ids"]) for row in data)
    assert "460 of 500 rows kept" in cli("inspect web.index").out
    with pytest.raises(plait.PlaitError):
        plait.read("web").filter(lambda row: 1 / (not Path("half/_work").exists())).index("half")
    assert "is unfinished" in cli("inspect half").err
