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
        "sources": {"web": "web", "code": {"path": "code.parquet", "steps": [{"repeat": 2}, TOKENIZE, PACK]}},
        "mix": {"weights": {"web": 3, "code": 1}},
    },
    "nested": {"sources": NESTED, "steps": ["shuffle", TOKENIZE]},
    "a repeated mix": {"steps": ["shuffle", TOKENIZE], "then": ["repeat", PACK]},
    "a finite mix, packed": {"steps": ["shuffle", {"repeat": 9}, TOKENIZE], "then": [PACK]},
    "by tokens, packed": {"steps": ["shuffle", "repeat", TOKENIZE], "mix": {"by": "tokens"}, "then": [PACK]},
    "by tokens, scheduled": {
        "sources": PLAIN,
        "steps": ["shuffle", "repeat", TOKENIZE],
        "mix": {**SCHEDULE, "by": "tokens"},
    },
    "by batch": {"mix": {"per": "batch"}},
    "grouped": {"steps": ["shuffle", "repeat", FILTER, TOKENIZE], "then": [{"group_by_length": {"batches": 4}}]},
    "growing": {"steps": ["shuffle", "repeat", TOKENIZE, {"pack": {"length": {0: 64, 200: 100}}}]},
    "excluding": {"sources": {"web": {"path": "web", "exclude": {"files": ["1.jsonl"]}}}},
    "no weights": {"sources": PLAIN},
}


def served(steps):
    with plait.load("r.yaml", steps=steps) as loader:
        while loader.step < steps:
            list(loader)
        return loader.stats()["sources"]


@pytest.mark.parametrize("measure", [True, False], ids=["measured", "unmeasured"])
@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.slow
def test_a_short_run_is_exact_and_estimates_are_near_it_and_marked(cli, recipe, monkeypatch, name, measure):
    recipe(**{"lanes": 1, "measure": measure or name == "no weights", **RECIPES[name]})
    counted = cli("plan r.yaml --steps 600 --json").lines[0]["sources"]
    monkeypatch.setattr(plan, "_CHEAP_STEPS", 1)
    estimated = cli("plan r.yaml --steps 600 --json").lines[0]["sources"]
    for source, counts in served(600).items():
        assert counted[source]["estimated"] == [] != estimated[source]["estimated"]
        for key in ("rows", "documents", "tokens", "passes", "token_share"):
            tolerance = 0.05 if key in estimated[source]["estimated"] else 1e-8
            assert counted[source][key] == pytest.approx(counts[key], abs=1e-9), (source, key)
            assert estimated[source][key] == pytest.approx(counts[key], rel=tolerance), (source, key)


@pytest.mark.slow
def test_a_finite_source_drops_out_of_a_run_of_any_length(cli, recipe):
    fitted = {"pack": {"length": 4096, "method": "best_fit"}}
    sources = {
        "web": {"path": "web", "weight": 3},
        "code": {"path": "code.parquet", "weight": 1, "steps": [{"repeat": 10**7}, TOKENIZE, fitted]},
    }
    recipe(sources=sources, steps=["shuffle", "repeat", TOKENIZE, fitted], global_batch_size=1024)
    found = cli("plan r.yaml --steps 1000000 --json").lines[0]["sources"]
    assert (found["code"]["passes"], found["code"]["documents"]) == (10**7, 120 * 10**7)
    assert found["web"]["rows"] + found["code"]["rows"] == pytest.approx(1024 * 10**6)


def test_it_says_which_sources_the_run_measures(cli, recipe):
    recipe(sources={"web": {"path": "web", "steps": [TOKENIZE, "index", "repeat", PACK]}, "code": "code.parquet"})
    found = cli("plan r.yaml --steps 5 --json").lines[0]["sources"]
    assert (found["web"]["measured"], found["code"]["measured"]) == (False, True)
    shown = cli("plan r.yaml --steps 5").out
    assert "the run measures code." in shown and "token share" in shown


@pytest.mark.parametrize("steps", [600, 10**6])
@pytest.mark.slow
def test_passes_count_filtered_rows_and_only_what_an_early_end_reaches(cli, recipe, steps):
    recipe(**RECIPES["until first"])
    for name, source in cli(f"plan r.yaml --steps {steps} --json").json["sources"].items():
        assert source["passes"] == pytest.approx(source["documents"] / {"web": 380, "code": 60}[name], rel=0.05)


def test_an_indexed_run_of_any_length_has_exact_rows_and_warns_of_repeats(cli, recipe):
    recipe(steps=["shuffle", "repeat", TOKENIZE])
    result = cli("plan r.yaml --steps 1000000000 --json")
    code = result.json["sources"]["code"]
    assert (code["rows"], code["share"], code["estimated"]) == (2 * 10**9, 0.25, ["tokens", "token_share"])
    assert code["passes"] == pytest.approx(2 * 10**9 / 120)
    assert "'code' is repeated heavily" in result.err
    assert cli("plan r.yaml --steps 10").err == ""
    assert " 2,000,000,000 " in cli("plan r.yaml --steps 1000000000").out


def test_a_sample_of_an_unmeasured_source_spans_its_files(cli, recipe, tmp_path):
    for part in range(4):
        (tmp_path / f"big-{part}.txt").write_text(("x" * (8 + 40 * part) + "\n") * 20_000)
    recipe(sources=None, source="big-*.txt", steps=["repeat", TOKENIZE, PACK], measure=False)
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
    for measure in True, False:
        recipe(measure=measure)
        assert "web/2.jsonl, line 2: cannot tokenize" in cli("plan r.yaml --steps 1000000").err
