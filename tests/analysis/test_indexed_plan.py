"""plan, report, bench and peek on token files and indexes, against what a loader serves."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.files import calls
from support.tokens import documents_for, encoded, put

import plait
from plait.analysis import plan
from plait.tokenizers.tokenizer import Tokenizer

INDEXED = [{"filter": "n >= 20"}, {"tokenize": "bytes"}, "index"]
ENDLESS, PACK, PADDED = ["shuffle", "repeat"], {"pack": 64}, {"pack": {"length": 64, "pad_id": 0}}
SPLIT = {"split": {"fractions": {"train": 0.8, "val": 0.2}, "part": "train"}}
PLAIN, LONE = {"web": "web", "code": "code.parquet"}, {"sources": None, "source": "web"}
TOKENS = {"read_tokens": "tokens"}
WINDOWS = {"read_tokens": {"paths": "tokens", "length": 64}}
PACKED = {"steps": [*INDEXED, *ENDLESS, PACK]}
BUDGET = {"weights": "tokens", "budget": 100_000, "max_passes": {"web": 9, "code": 3}}
RECIPES = {
    "packed": PACKED,
    "repeated after packing": {"steps": [*INDEXED, "shuffle", PACK, "repeat"]},
    "a range of a part": {"steps": [SPLIT, *INDEXED, {"skip": 7}, {"take": 50}, *ENDLESS, PACK]},
    "labels": {"steps": [*INDEXED, *ENDLESS, {"pack": {"length": 32, "labels": "next", "overflow": "drop"}}]},
    "budget": {**PACKED, "sources": PLAIN, "mix": BUDGET},
    "schedule": {**PACKED, "sources": PLAIN, "mix": {"weights": {0: {"web": 1, "code": 0}, 99: {"web": 1, "code": 3}}}},
    "random": {**PACKED, "mix": {"method": "random"}},
    "by batch": {**PACKED, "mix": {"per": "batch"}},
    "finite": {"steps": [*INDEXED, "shuffle", {"repeat": 2}, PACK]},
    "last dropped": {"steps": [*INDEXED, "shuffle", PACK], "last": "drop"},
    "padded": {**LONE, "steps": [*INDEXED, "shuffle", PADDED]},
    "token files": {
        "sources": {"a": {**TOKENS, "weight": 2}, "b": {**WINDOWS, "weight": 1, "steps": ENDLESS}},
        "steps": [*ENDLESS, PACK],
    },
}


@pytest.fixture(autouse=True)
def token_files(cli):
    put(Path("tokens"), encoded("megatron", documents_for("megatron", [n * n % 97 for n in range(300)])))


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(plan, "_CHEAP_STEPS", 1)


def served(steps):
    with plait.load("r.yaml", steps=steps) as loader:
        while loader.step < steps:
            list(loader)
        return loader.stats()["sources"]


def planned(cli, arguments):
    return cli(f"plan r.yaml {arguments} --json").lines[0]


def lognormal(count):
    offsets = np.append(0, np.random.default_rng(0).lognormal(4, 1, count).astype(int).clip(1).cumsum())
    ids = pa.LargeListArray.from_arrays(offsets, np.ones(offsets[-1], np.uint8))
    pq.write_table(pa.table({"input_ids": ids}), "long.parquet", row_group_size=1000)
    return int(offsets[-1])


@pytest.mark.parametrize("keys", RECIPES.values(), ids=RECIPES)
def test_all_but_the_documents_are_exact_without_reading_the_run(cli, recipe, as_if_large, keys):
    recipe(**keys)
    sources = planned(cli, "--steps 211")["sources"]
    for name, counts in served(211).items():
        padded = {"tokens", "token_share"} if keys is RECIPES["padded"] else set()  # its last pass is unfinished
        assert set(sources[name]["estimated"]) <= {"documents", *padded}
        for key in ("rows", "tokens", "passes", "fastest_lane_passes"):
            assert sources[name][key] == pytest.approx(counts[key], abs=64 if key in padded else 1e-8), (name, key)
        assert sources[name]["documents"] == pytest.approx(counts["documents"], rel=0.05)


@pytest.mark.parametrize("last", [[PADDED], []], ids=["packed", "unpacked"])
@pytest.mark.parametrize("keys", [LONE, {}], ids=["lone", "mixed"])
def test_tokens_are_right_or_marked_around_the_end_of_an_epoch(cli, recipe, as_if_large, keys, last):
    recipe(**keys, steps=[*INDEXED, "shuffle", *last])
    end = len(plait.load("r.yaml"))
    for steps in end - 1, end, end + 1, 2 * end:
        sources = planned(cli, f"--steps {steps}")["sources"]
        for name, counts in served(steps).items():
            marked = "tokens" in sources[name]["estimated"]
            assert sources[name]["tokens"] == pytest.approx(counts["tokens"], rel=0.02 * marked)
            assert steps % end or not marked


@pytest.mark.parametrize("keys", RECIPES.values(), ids=RECIPES)
def test_a_run_that_is_planned_whole_has_its_documents_counted_too(cli, recipe, keys):
    recipe(**keys)
    sources = planned(cli, "--steps 211")["sources"]
    for name, counts in served(211).items():
        assert sources[name]["estimated"] == []
        assert all(sources[name][key] == counts[key] for key in ("rows", "documents", "tokens", "passes"))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["concat", "best_fit"])
def test_measured_sources_are_planned_without_reading_more_than_a_sample(cli, recipe, monkeypatch, method):
    Path("big.txt").write_text("".join("x" * (n % 30) + "y\n" for n in range(40_000)))
    pack = {"pack": {"length": 64, "method": method}}
    recipe(sources=None, source="big.txt", steps=[{"tokenize": "bytes"}, *ENDLESS, pack])
    counts = served(2000)["data"]
    for steps in 10**6, 2000:
        encoded = calls(monkeypatch, Tokenizer, "encode")
        (source,) = planned(cli, f"--steps {steps}")["sources"].values()
        assert 0 < sum(len(call[1]) for call in encoded) <= 8192 + 1000  # the second sample checks the measurements
        assert source["tokens"] == pytest.approx(counts["tokens"] * steps / 2000, rel=0.02 if steps > 2000 else 0)
    assert (source["documents"], source["estimated"]) == (counts["documents"], [])


def test_known_tokens_correct_a_sample_that_misses_a_giant_document(cli, recipe):
    put(Path("giant"), encoded("megatron", [[1] * (10**6 if n == 5 else 10) for n in range(100_000)]))
    fitted = {"pack": {"length": 100, "method": "best_fit"}}
    recipe(sources=None, source={"read_tokens": "giant"}, steps=[*ENDLESS, fitted])
    (source,) = planned(cli, "--tokens 2B")["sources"].values()
    assert source["passes"] == pytest.approx(1000, rel=0.01) and source["memory_bytes"] == 0


@pytest.mark.parametrize(("text", "tokens"), [("2e12", 2 * 10**12), ("300B", 3 * 10**11), ("1.5t", 15 * 10**11)])
def test_tokens_stand_for_steps(cli, recipe, text, tokens):
    recipe(**PACKED, max_steps=5)
    found = planned(cli, f"--tokens {text}")
    assert (found["steps"], found["tokens_per_step"]) == (tokens // 512, 512)
    assert [each["tokens"] for each in found["sources"].values()] == [tokens // 4, 3 * tokens // 4]


def test_tokens_allow_for_each_epochs_short_batch(cli, recipe):
    recipe(sources=None, source=WINDOWS, steps=[{"take": 11}])
    assert served(planned(cli, "--tokens 7040")["steps"])["data"]["tokens"] == 7040


def test_the_budget_is_the_length_unless_another_is_given(cli, recipe):
    recipe(**RECIPES["budget"])
    found = planned(cli, "")
    assert found["steps"] == 100_000 // 512 and found["sources"]["code"]["passes"] == pytest.approx(3, abs=0.05)
    recipe(**RECIPES["budget"], max_steps=7)
    assert planned(cli, "")["steps"] == 7


@pytest.mark.parametrize(
    ("keys", "arguments", "message"),
    [
        ({"steps": INDEXED}, "--tokens 1M", "the rows may differ in length"),
        ({"sources": {"a": TOKENS, "b": WINDOWS}, "steps": []}, "--tokens 1M", "may differ in length"),
        (PACKED, "--tokens 1M --steps 3", "Leave one out"),
        (PACKED, "--tokens 100", "make 0 steps of 512 tokens"),
        (PACKED, "--tokens 1e30", "a run has from 1 to"),
    ],
)
def test_tokens_that_give_no_length_are_explained(cli, recipe, keys, arguments, message):
    recipe(**keys)
    result = cli(f"plan r.yaml {arguments}")
    assert result.code and message in result.err


def test_passes_over_a_few_long_documents_agree_with_the_loader(cli, recipe):
    Path("long.txt").write_text(("x" * 20_000 + "\n") * 96)
    keys = {"sources": None, "source": "long.txt", "global_batch_size": 16}
    for measure, passes in (False, 0), (True, pytest.approx(0.03, abs=0.001)):
        recipe(**keys, measure=measure, steps=[{"tokenize": "bytes"}, *ENDLESS, PACK])
        assert planned(cli, "--steps 56")["sources"]["data"]["passes"] == served(56)["data"]["passes"] == passes


@pytest.mark.slow
@pytest.mark.parametrize(("lanes", "least"), [(16, 1.04), (1024, 1.3)])
def test_the_fastest_lane_is_shown_where_unmeasured_lanes_drift(cli, recipe, monkeypatch, lanes, least):
    length = f"--tokens {lognormal(28_000) + 32_768}"
    keys = {"sources": None, "source": "long.parquet", "global_batch_size": 1024, "lanes": lanes}
    recipe(**keys, steps=[*ENDLESS, PACK])
    result = cli(f"plan r.yaml {length}")
    assert "fastest" not in result.out and "the run measures data" in result.out and result.err == ""
    recipe(**keys, steps=[*ENDLESS, PACK], measure=False)
    found, shown = planned(cli, length), cli(f"plan r.yaml {length}").out
    fastest = served(found["steps"])["data"]["fastest_lane_passes"]
    assert found["sources"]["data"]["fastest_lane_passes"] == fastest > least
    assert "fastest lane passes" in shown and "measures" not in shown
    monkeypatch.setattr(plan, "_CHEAP_STEPS", 1)
    assert planned(cli, length)["sources"]["data"]["fastest_lane_passes"] is None


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a range of a part", "labels", "budget", "padded", "token files"])
def test_every_command_takes_the_recipe(cli, recipe, name):
    recipe(**RECIPES[name])
    assert cli("verify r.yaml --steps 4 --json").lines[0]["ok"]
    assert cli("report r.yaml --tokens 20k --json").lines[0]["stats"]["step"] > 0
    with plait.load("r.yaml", format="python") as loader:
        loader.seek(12)
        batch = next(iter(loader))
        assert cli("trace r.yaml --step 12 --json").lines == loader.trace()
    rows = cli("peek r.yaml --step 12 --json").lines
    assert {key: [row["columns"][key] for row in rows] for key in batch} == batch
    assert rows[0]["decoded"].keys() == (set() if name == "token files" else batch.keys())


def test_bench_times_the_steps_before_an_indexed_pack(cli, recipe):
    recipe(**PACKED)
    steps = {each["step"] for each in cli("bench r.yaml --seconds 0.05 --json").lines[0]["steps"] if each["source"]}
    assert len(steps) == 2 and "read and pack(64)" in steps and any(step.startswith("tokenize") for step in steps)


def test_the_report_places_kept_rows_and_shows_the_waste_of_the_steps_read(cli, recipe):
    steps = [{"filter": "n >= 100"}, {"tokenize": "bytes"}, "index", {"pack": {"length": 32, "overflow": "truncate"}}]
    recipe(**LONE, steps=steps)
    stats = cli("report r.yaml --steps 4 --json").lines[0]["stats"]
    dropped = round(stats["dropped"]["tokens"] * stats["sources"]["data"]["passes"])
    assert f"{dropped / (dropped + stats['tokens']):.1%}" in Path("report.html").read_text("utf-8")
    cli(f"report r.yaml --steps {len(plait.load('r.yaml'))}")
    heights = [int(each) for each in re.findall(r"M\d+ (-?\d+)h0", Path("report.html").read_text("utf-8"))]
    assert 10 <= min(heights) < 20 and max(heights) < 140  # the chart spans 10 to 162, and the first rows are filtered
