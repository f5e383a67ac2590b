import json
from pathlib import Path

import pytest

import plait


def spoil(file, lines):
    content = Path(file).read_text().splitlines()
    for number, text in lines.items():
        content[number - 1] = text
    Path(file).write_text("\n".join(content) + "\n")


@pytest.mark.slow
def test_sound_data_passes(cli, recipe):
    found = cli("verify r.yaml --json").lines[0]
    assert (found["ok"], found["rows"], found["bad_records"]) == (True, 620, [])
    assert list(found["checks"].values()) == [True] * 4


@pytest.mark.slow
def test_every_bad_record_is_listed_by_file_and_line(cli, recipe):
    spoil("web/0.jsonl", dict.fromkeys(range(3, 80, 7), "{oops"))
    spoil("web/1.jsonl", {9: '{"text": "cut', 50: '{"text": null, "n": 49}', 200: '{"n": 199}'})
    expected = [*(("web/0.jsonl", line) for line in range(3, 80, 7)), *(("web/1.jsonl", n) for n in (9, 50, 200))]
    result = cli("verify r.yaml --json")
    assert result.code == 1
    assert [(bad["file"], bad["line"]) for bad in result.json["bad_records"]] == expected
    assert "web/1.jsonl, line 50: cannot tokenize: 'text' is missing" in cli("verify r.yaml").out


def test_columns_of_objects_are_verified_and_planned(cli, recipe):
    Path("calls.jsonl").write_text('{"text": "a", "call": {"n": 1}, "tools": [{"n": 1}, {"n": "x"}]}\n' * 50)
    recipe(sources=None, source="calls.jsonl", steps=["repeat", {"tokenize": "bytes"}, {"pack": 4}])
    assert cli("verify r.yaml --json").json["ok"]
    assert cli("plan r.yaml --steps 2").code == 0


def test_a_cause_is_kept_whole_and_without_a_place(cli, recipe):
    def check(row):
        if row["n"] == 7:
            raise ValueError("see the sheet, row 1: it is wrong")
        return row

    plait.register("checked")(lambda dataset: dataset.map(check))
    recipe(sources=None, source="code.parquet", steps=["checked"])
    (bad,) = cli("verify r.yaml --json").json["bad_records"]
    assert bad["row"] == 7 and bad["cause"].endswith("see the sheet, row 1: it is wrong")
    assert "from_rows" not in bad["cause"]


@pytest.mark.parametrize("every", [1, 3, 50])
@pytest.mark.slow
def test_many_bad_rows_in_one_block_are_found_in_about_linear_work(cli, recipe, every):
    seen = []

    def check(batch):
        seen.append(len(batch["n"]))
        return batch

    def refuse(row):
        if row["n"] % every == every - 1:
            raise ValueError("no")
        return row

    plait.register("checked")(lambda dataset: dataset.map(check, batched=True).map(refuse))
    Path("rows.jsonl").write_text("".join(json.dumps({"n": n}) + "\n" for n in range(400)))
    recipe(sources=None, source="rows.jsonl", steps=["checked"])
    found = cli("verify r.yaml --json").json["bad_records"]
    assert [bad["row"] for bad in found] == list(range(every - 1, 400, every))
    assert sum(seen) < 12 * 400


def test_rows_that_fail_only_together_are_reported(cli, recipe):
    def check(batch):
        if {1, 2} <= set(batch["n"]):
            raise ValueError("not both")
        return batch

    plait.register("checked")(lambda dataset: dataset.map(check, batched=True))
    recipe(sources=None, source="code.parquet", steps=["checked"])
    (bad,) = cli("verify r.yaml --json").json["bad_records"]
    assert "rows fail together, though not one by one" in bad["cause"] and "not both" in bad["cause"]


@pytest.mark.slow
def test_records_that_the_recipe_skips_are_listed_and_pass(cli, recipe):
    spoil("web/1.jsonl", {9: "{"})
    recipe(sources={"web": {"path": "web", "on_error": "skip"}})
    result = cli("verify r.yaml --json")
    (found,) = result.lines
    assert result.err == ""
    assert [(bad["line"], bad["skipped"]) for bad in found["bad_records"]] == [(9, True)]


def test_one_broken_file_hides_no_other_fault(cli, recipe):
    whole = Path("code.parquet").read_bytes()
    Path("web/2.parquet").write_bytes(whole[:-20])
    Path("web/3.parquet").write_bytes(whole[:-20])
    spoil("web/1.jsonl", {9: "{"})
    out = cli("verify r.yaml").out
    assert all(name in out for name in ("2.parquet", "3.parquet", "1.jsonl, line 9"))


def test_damage_inside_a_parquet_file_is_found(cli, recipe):
    whole = Path("code.parquet").read_bytes()
    Path("code.parquet").write_bytes(whole[:4] + b"\xff" * 64 + whole[68:])
    result = cli("verify r.yaml")
    assert result.code == 1 and "code.parquet" in result.out


def test_a_step_that_is_not_repeatable_fails(cli, recipe):
    Path("noisy.py").write_text(
        "import itertools, plait\n"
        "calls = itertools.count()\n"
        "@plait.register\n"
        "def noisy(dataset):\n"
        "    return dataset.map(lambda row: {'n': next(calls)})\n"
    )
    recipe(steps=["shuffle", "noisy"])
    result = cli("verify r.yaml --import noisy.py --json")
    assert result.code == 1 and not any(result.json["checks"].values())


def test_a_nan_equals_itself(cli, recipe):
    Path("nan.jsonl").write_text((json.dumps({"x": float("nan")}) + "\n") * 5)
    recipe(sources=None, source="nan.jsonl", steps=["shuffle"])
    assert cli("verify r.yaml").code == 0


def test_objects_are_not_told_apart_by_their_address(cli, recipe):
    Path("images.py").write_text(
        "import plait\n"
        "@plait.register\n"
        "def images(dataset):\n"
        "    return dataset.map(lambda row: {'n': row['n'], 'image': object()})\n"
    )
    recipe(steps=["shuffle", "images"])
    assert cli("verify r.yaml --steps 2 --import images.py").code == 0


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"format": "troch"}, "Did you mean 'torch'"),
        ({"max_steps": 1e5}, "max_steps must be a whole number"),
        ({"collate": {"pad": {"pad_id": 0, "length": 8}}}, "more than Pad's length"),
    ],
)
@pytest.mark.slow
def test_a_recipe_whose_loader_would_fail_does_not_pass(cli, recipe, keys, words):
    recipe(**keys)
    result = cli("verify r.yaml --steps 2")
    assert result.code == 1 and words in result.err
