"""Recipes and commands, with batches by cost and content."""

import io
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import plait
from plait.analysis import plan
from plait.rows.conventions import VALID

TOKENIZE, BUDGET, SIZES = {"tokenize": "bytes"}, {"budget": 1024}, {"web": 12, "code": 4}
PLAIN, ENDLESS, FINITE = {"web": "web", "code": "code.parquet"}, ["shuffle", "repeat", TOKENIZE], ["shuffle", TOKENIZE]
SHIFT = {"weights": {0: {"web": 1, "code": 0}, 200: {"web": 1, "code": 3}}}
RECIPES = {
    "budget": {"global_batch_size": BUDGET, "lanes": 4},
    "budget, finite": {"global_batch_size": BUDGET, "lanes": 4, "steps": FINITE, "sources": PLAIN, "last": "pad"},
    "budget of numbers, filtered": {
        "global_batch_size": {"budget": 4000, "by": "n"},
        "lanes": 4,
        "steps": ["shuffle", "repeat", {"filter": "n >= 20"}, TOKENIZE],
        "balance": "input_ids",
    },
    "budget, scheduled": {"global_batch_size": {"budget": 400}, "lanes": 2, "sources": PLAIN, "mix": SHIFT},
    "balance": {"balance": "input_ids", "lanes": 4},
    "balance, finite": {"balance": "n", "steps": FINITE, "sources": PLAIN, "last": "drop"},
    "distinct": {"distinct": ["n"]},
    "distinct, finite": {"distinct": True, "steps": FINITE, "sources": PLAIN, "last": "drop", "global_batch_size": 64},
    "by source": {"global_batch_size": SIZES, "mix": {"per": "batch"}},
    "by source, finite": {
        "global_batch_size": SIZES,
        "mix": {"per": "batch"},
        "steps": FINITE,
        "sources": PLAIN,
        "last": "keep",
    },
}


@pytest.fixture
def write(recipe):
    return lambda name="budget", **keys: recipe(**{"steps": ENDLESS, **RECIPES[name], **keys})


def served(steps, **options):
    """The batches, and the stats after them."""
    with plait.load("r.yaml", steps=steps, **options) as loader:
        batches = []
        while loader.step < steps:
            batches += loader
        return batches, loader.stats()


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.slow
def test_a_plan_has_the_figures_of_the_run_or_marks_its_estimates(cli, write, monkeypatch, name):
    write(name)
    steps = 600 if "scheduled" in name else 150
    line = f"plan r.yaml --steps {steps} --world-size 2 --json"
    [counted] = cli(line).lines
    monkeypatch.setattr(plan, "_CHEAP_ROWS", 1)
    [planned] = cli(line).lines
    monkeypatch.setattr(plan, "_CHEAP_STEPS", 20)
    [estimated] = cli(line).lines
    for source, counts in served(steps)[1]["sources"].items():
        assert counted["sources"][source]["estimated"] == []
        is_measured = name.startswith("budget") or name == "balance"
        assert planned["sources"][source]["estimated"] == ([] if is_measured else ["tokens", "token_share"])
        for found, key in itertools.product((counted, planned, estimated), ("rows", "documents", "tokens", "passes")):
            figures = found["sources"][source]
            tolerance = (0.25 if "scheduled" in name else 0.08) if key in figures["estimated"] else 1e-8
            assert figures[key] == pytest.approx(counts[key], rel=tolerance), (source, key)
    costs = served(steps, rank=1, world_size=2)[1]["costs"]
    assert counted["costs"] == planned["costs"] == (costs and pytest.approx({**costs, "steps": steps}))


@pytest.mark.parametrize("name", ["budget", "budget, finite", "distinct, finite", "by source"])
def test_a_run_of_any_length_goes_at_the_pace_of_its_first_steps(cli, write, monkeypatch, name):
    write(name)
    monkeypatch.setattr(plan, "_CHEAP_STEPS", 20)
    monkeypatch.setattr("plait.analysis.trials._MOST_STEPS", 200)
    found, stats = cli("plan r.yaml --steps 2000000000 --json").lines[0], served(200)[1]
    for source, counts in stats["sources"].items():
        assert found["sources"][source]["rows"] == pytest.approx(counts["rows"] * 10**7, rel=0.05)


def test_a_plan_words_the_costs_and_refuses_ranks_that_the_job_would(cli, write):
    write()
    ranks = [served(20, rank=rank, world_size=4)[0] for rank in range(4)]
    tokens = np.array([[sum(map(len, batch["input_ids"])) for batch in batches] for batches in ranks])
    shown = cli("plan r.yaml --tokens 21K --world-size 4").out
    assert "20 steps of a budget of 1,024 by input_ids (" in shown and "in 4 lanes" in shown
    assert f"budget used {tokens.sum() / 20 / 1024:.1%}" in shown
    assert f"heaviest rank {tokens.max(0).sum() / tokens.mean(0).sum():.1%} of the mean" in shown
    assert "r.yaml, line 3: A Budget's batches are multiples" in cli("plan r.yaml --steps 9 --world-size 3").err
    assert cli("plan r.yaml --steps 9 --json").json["global_batch_size"] == {"budget": 1024, "by": "input_ids"}
    write("distinct")
    assert "Pass --steps" in cli("plan r.yaml --tokens 1M").err


def test_a_plan_follows_the_weights_and_skips_of_a_state(cli, write, monkeypatch):
    write("distinct")
    with plait.load("r.yaml") as loader:
        list(itertools.islice(loader, 64))
        loader.set_weights({"web": 1, "code": 1})
        loader.skip(30)
        list(itertools.islice(loader, 436))
        Path("s.json").write_text(json.dumps(loader.state_dict()))
        stats = loader.stats()["sources"]["code"]
    line = "plan r.yaml --steps 500 --state s.json --json"
    assert cli(line).lines[0]["sources"]["code"]["rows"] == stats["rows"]
    monkeypatch.setattr(plan, "_CHEAP_STEPS", 20)
    assert cli(line).lines[0]["sources"]["code"]["rows"] == pytest.approx(stats["rows"], rel=0.05)


@pytest.mark.parametrize("name", ["budget, finite", "balance", "distinct", "by source"])
@pytest.mark.slow
def test_the_other_commands_show_the_batches_that_are_served(cli, write, texts, name):
    write(name)
    batches, stats = served(40, format="python")
    batch = batches[-1]
    real = list(itertools.compress(batch["text"], batch.get(VALID, itertools.repeat(True))))
    assert [row["columns"]["text"] for row in cli("peek r.yaml --step 39 --json").lines] == batch["text"]
    pieces = cli("trace r.yaml --step 39 --json").lines
    assert [texts[piece["file"]][piece["row"]] for piece in pieces] == real
    assert [(each["slot"], each["stop"]) for each in pieces] == list(enumerate(map(len, batch["input_ids"])))

    traced = []
    for rank in range(2):
        with plait.load("r.yaml", rank=rank, world_size=2) as loader:
            loader.seek(39)
            next(iter(loader))
            traced += loader.trace()
            Path(f"{rank}.json").write_text(json.dumps(loader.state_dict()))
    assert traced == pieces
    assert cli("trace r.yaml --step 39 --state 1.json --json").lines == pieces

    [verified] = cli("verify r.yaml --steps 4 --json").lines
    worlds = (2, 4) if "budget" in name else (2, 3, 8)
    assert list(verified["checks"])[:-1] == [f"on {size} ranks" for size in worlds] and verified["ok"]
    [timed] = cli("bench r.yaml --seconds 0.05 --world-size 2 --json").lines
    assert timed["rows_per_second"] > timed["batches_per_second"] and "read" in {e["step"] for e in timed["steps"]}
    [reported] = cli("report r.yaml --steps 40 --world-size 2 --json").lines
    assert (reported["stats"]["rows"], reported["plan"]["world_size"]) == (stats["rows"], 2)
    page = Path("report.html").read_text()
    assert ("heaviest rank" in page, "budget used" in page) == (
        name.startswith(("budget", "balance")),
        "budget" in name,
    )


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("budget", ["4 lanes, batch size Budget(1024.0, by=input_ids)", "0 to 3", "ranks that divides 4."]),
        ("distinct", ["batch size 8 rows, distinct=n", "any number of ranks."]),
        ("by source", ["Rows in a batch: code 4, web 12"]),
        ("balance", ["4 lanes, batch size 8 from step 0", "This is a whole state"]),
    ],
)
def test_a_state_shows_what_its_batches_go_by(cli, write, name, words):
    write(name)
    with plait.load("r.yaml", rank=1, world_size=2) as loader:
        next(iter(loader))
        Path("s.json").write_text(json.dumps(loader.state_dict()))
    shown = cli("state s.json").out
    assert [each for each in words if each not in shown] == []
    assert cli("state s.json --json").json["states"][0]["batch_sizes"] == ([[0, 8]] if name == "balance" else [])


@pytest.mark.parametrize(
    ("options", "lines"),
    [
        ("global_batch_size: {budget: 100, by: seconds}\nlanes: 2", [1, 8, 9, 2500, 3000]),
        ("global_batch_size: 4\nbalance: seconds", [1, 8, 2500]),
    ],
)
def test_verify_lists_every_row_with_a_bad_cost(cli, options, lines):
    costs = {1: None, 8: -1.0, 9: 50.5, 10: 50.0, 20: 70.0, 21: 80.0, 2500: None, 3000: 1e9}
    rows = [{"n": line, "seconds": costs.get(line, 1.0)} for line in range(1, 3001)]
    Path("a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    source = "source: {path: a.jsonl, exclude: {rows: {a.jsonl: %s}}}\nsteps: [shuffle, {filter: n != 20}]\n"
    Path("r.yaml").write_text(source % [20] + options)
    result = cli("verify r.yaml --json")
    assert result.code == 1 and [(e["file"], e["line"]) for e in result.json["bad_records"]] == [
        ("a.jsonl", line) for line in lines
    ]
    assert "a.jsonl, line 8: " in cli("verify r.yaml").out
    Path("r.yaml").write_text(source % [20, *(line - 1 for line in lines)] + options)
    assert cli("verify r.yaml --steps 2").code == 0


def test_a_recipe_lists_the_sizes_of_pictures(cli):
    Path("pictures").mkdir()
    for number in range(24):
        Image.new("RGB", (30, 9) if number % 3 else (10, 10)).save(file := io.BytesIO(), "PNG")
        Path(f"pictures/{number}.png").write_bytes(file.getvalue())
    decode = "decode_images: {column: image, size: [[4, 4], [2, 8]]}"
    Path("r.yaml").write_text(f"{{global_batch_size: 4, source: pictures, steps: [shuffle, {{{decode}}}]}}")
    shapes = [batch["image"].shape[1:] for batch in served(6)[0]]
    assert sorted(shapes) == [(2, 8, 3)] * 4 + [(4, 4, 3)] * 2
    assert {row["columns"]["image"] for row in cli("peek r.yaml --step 5 --json").lines} == {f"uint8{list(shapes[5])}"}
    assert cli("plan r.yaml --steps 12 --json").lines[0]["sources"]["data"]["passes"] == 2
    for line in "verify r.yaml --steps 4", "report r.yaml --steps 6", "bench r.yaml --seconds 0.02":
        assert cli(line).code == 0


ROWS = "{from_rows: [{n: 1}, {n: 2}, {n: 3}, {n: 4}, {n: 5}, {n: 6}]}"


@pytest.mark.parametrize(
    ("size", "names", "rows"),
    [
        ("{budget: 3}", ["budget"], [3, 3]),
        ("{budget: 3, by: 6}", ["budget", "by"], [3, 3, 6]),
        ("{budget: 36, by: n}", ["budget", "by"], [6, 6]),
        ("{2024: 2, unit: 6}", ["2024", "unit"], [2, 2, 2, 6]),
        ("{0: 2, 1: 4}", ["0"], [2, 4]),
        ("{'0': 3}", ["0"], [3, 3]),
    ],
)
def test_a_source_of_any_name_is_told_from_a_budget_and_a_schedule(tmp_path, size, names, rows):
    sources = ", ".join(f"{name}: {ROWS}" for name in names)
    mix = "{}" if size.startswith("{0") else "{per: batch}"
    (tmp_path / "r.yaml").write_text(f"{{global_batch_size: {size}, sources: {{{sources}}}, mix: {mix}}}")
    assert sorted(len(batch["n"]) for batch in plait.load(tmp_path / "r.yaml")) == rows


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("global_batch_size:\n  by: n\n  budget: -1", 5, "above 0"),
        ("global_batch_size:\n  budget: 9\n  by: 3", 5, "a column's name"),
        ("global_batch_size:\n  by: n\n  budgt: 9", 5, "Did you mean 'budget'"),
        ("global_batch_size: {by: n}", 3, "needs its amount"),
        ("global_batch_size: {budget: 9, by: m}", 3, "go by 'm'"),
        ("global_batch_size: {budget: 9, by: n}\nsteps: [repeat, {shuffle_buffer: 2}]", 3, "cannot follow"),
        ("global_batch_size:\n  a: 2\n  b: 2", 5, "no such source"),
        ("global_batch_size:\n  a: 0", 4, "The batch size of 'a'"),
        ("global_batch_size: {5: 2}", 3, "for step 0"),
        ("global_batch_size: 2\nbalance: m", 4, "go by 'm'"),
        ("global_batch_size: 2\nbalance: [n]", 4, "a column's name"),
        ("global_batch_size: 2\ndistinct: [m]", 4, "distinct names 'm'"),
        ("global_batch_size: 2\ndistinct: 3", 4, "column names"),
    ],
)
def test_a_mistake_names_its_line(cli, text, line, message):
    Path("r.yaml").write_text(f"sources: {{a: {ROWS}}}\nmix: {{per: batch}}\n{text}")
    with pytest.raises(plait.ConfigError, match=f"^r.yaml, line {line}: .*{message}"):
        list(plait.load("r.yaml"))
    for command in "verify r.yaml", "plan r.yaml --steps 2":
        assert f"ConfigError: r.yaml, line {line}: " in cli(command).err
