import pytest

import plait
from plait.analysis import plan

TOKENIZE, PACK, FILTER = {"tokenize": "bytes"}, {"pack": 64}, {"filter": "n >= 60"}
PLAIN = {"web": "web", "code": "code.parquet"}
SCHEDULE = {"weights": {0: {"web": 1, "code": 0}, 200: {"web": 1, "code": 3}}}
NESTED = {
    "a": {"sources": {"x": "web/0.jsonl", "y": "web/1.jsonl"}, "then": [FILTER, "repeat"], "weight": 2},
    "code": {"path": "code.parquet", "weight": 1, "steps": ["shuffle", "repeat", TOKENIZE]},
}
RECIPES = {
    "packed": {},
    "best fit": {
        "steps": ["shuffle", "repeat", TOKENIZE, {"pack": {"length": 150, "method": "best_fit", "pad_id": 0}}]
    },
    "packed after the mix": {"steps": ["shuffle", "repeat", FILTER], "then": [TOKENIZE, PACK]},
    "by tokens": {"steps": ["shuffle", "repeat", TOKENIZE], "mix": {"by": "tokens"}},
    "scheduled": {"sources": PLAIN, "mix": SCHEDULE},
    "finite": {"steps": ["shuffle", FILTER, TOKENIZE, PACK]},
    "until first": {"steps": ["shuffle", FILTER, TOKENIZE], "mix": {"until": "first"}},
    "finite beside endless": {
        "sources": {"web": "web", "code": {"path": "code.parquet", "steps": [{"repeat": 2}, TOKENIZE, PACK]}}
    },
    "nested": {"sources": NESTED, "steps": ["shuffle", TOKENIZE]},
}


def served(steps):
    with plait.load("r.yaml", steps=steps) as loader:
        while loader.step < steps:
            list(loader)
        return loader.stats()["sources"]


@pytest.fixture
def as_if_large(monkeypatch):
    """A run this short would be read whole."""
    monkeypatch.setattr(plan, "_CHEAP_STEPS", 1)


@pytest.mark.parametrize("keys", RECIPES.values(), ids=RECIPES)
@pytest.mark.slow
def test_estimates_are_near_what_is_served_and_marked(cli, recipe, as_if_large, keys):
    recipe(**{"lanes": 1, **keys})
    planned = cli("plan r.yaml --steps 600 --json").json["sources"]
    for name, counts in served(600).items():
        assert {"tokens", "passes"} <= set(planned[name]["estimated"])
        for key in ("rows", "documents", "tokens"):
            assert planned[name][key] == pytest.approx(counts[key], rel=0.05), (name, key)


@pytest.mark.parametrize("steps", [600, 10**6])
@pytest.mark.slow
def test_passes_count_filtered_rows_and_only_what_an_early_end_reaches(cli, recipe, steps):
    recipe(**RECIPES["until first"])
    for name, source in cli(f"plan r.yaml --steps {steps} --json").json["sources"].items():
        assert source["passes"] == pytest.approx(source["documents"] / {"web": 380, "code": 60}[name], rel=0.05)


def test_a_short_run_is_counted_exactly(cli, recipe):
    recipe(max_steps=50)
    planned = cli("plan r.yaml --json").json["sources"]
    for name, counts in served(50).items():
        assert planned[name]["estimated"] == []
        assert all(planned[name][key] == counts[key] for key in ("rows", "documents", "tokens", "passes"))


def test_an_indexed_run_of_any_length_has_exact_rows_and_warns_of_repeats(cli, recipe):
    recipe(steps=["shuffle", "repeat", TOKENIZE])
    result = cli("plan r.yaml --steps 1000000000 --json")
    code = result.json["sources"]["code"]
    assert (code["rows"], code["share"], code["estimated"]) == (2 * 10**9, 0.25, ["tokens", "token_share"])
    assert code["passes"] == pytest.approx(2 * 10**9 / 120)
    assert "'code' is repeated heavily" in result.err
    assert cli("plan r.yaml --steps 10").err == ""
    assert " 2,000,000,000 " in cli("plan r.yaml --steps 1000000000").out


def test_a_sample_of_a_large_source_spans_its_files(cli, recipe, tmp_path):
    for part in range(4):
        (tmp_path / f"big-{part}.txt").write_text(("x" * (8 + 40 * part) + "\n") * 20_000)
    recipe(sources=None, source="big-*.txt", steps=["repeat", TOKENIZE, PACK])
    (source,) = cli("plan r.yaml --steps 1000000 --json").json["sources"].values()
    assert source["passes"] == pytest.approx(10**6 * 8 * 64 / (80_000 * 70), rel=0.02)


def test_read_overhead_and_memory_follow_the_world_size(cli, recipe):
    recipe(global_batch_size=24, lanes=4, steps=[{"shuffle": 8}, "repeat"])
    plans = {size: cli(f"plan r.yaml --steps 5 --world-size {size} --json").json for size in (1, 3, 4, 8)}
    assert [each["lane_overhead"] for each in plans.values()] == [1, 1.5, 1, 2]
    assert plans[4]["sources"]["code"]["read_overhead"] == 1 + 3 * 24 / 120
    assert plans[4]["memory_bytes"] < plans[1]["memory_bytes"]
    assert "does not divide" in cli("plan r.yaml --steps 5 --world-size 5").err


def test_an_empty_source_is_planned_and_pointed_out(cli, recipe):
    recipe(sources={"web": "web", "none": {"path": "web", "steps": [{"take": 0}]}}, steps=[])
    assert "'none' gives no rows" in cli("plan r.yaml --steps 3").err
    assert cli("report r.yaml --steps 3").code == 0


def test_a_bad_row_in_the_sample_is_named_by_its_own_file_and_line(cli, recipe, tmp_path):
    (tmp_path / "web/2.jsonl").write_text('{"text": "a", "n": 50}\n{"n": 51}\n')
    assert "web/2.jsonl, line 2: cannot tokenize" in cli("plan r.yaml --steps 3").err
