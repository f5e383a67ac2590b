"""A cache is refused once its functions give other rows, and only then."""

# ruff: noqa: B008

import itertools
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from checker import numbered
from support.caches import contents, corpus

import plait
from plait.prepare.cache import cached

pytestmark = pytest.mark.filterwarnings("ignore:.* was cached with ")

SAMPLES = Path(__file__).parents[1] / "samples"
ROWS = 4000


def source():
    return plait.from_rows({"id": range(ROWS), "text": [f"row {id}" for id in range(ROWS)]})


def edited(changed):
    return lambda row: {**row, "text": row["text"] + "!" * changed(row["id"])}


def nothing(id):
    return False


def scattered(id):
    return id % 100 == 37


def together(id):
    return 3210 <= id < 3210 + ROWS // 100


SPREAD = {
    "map": lambda changed: source().map(edited(changed)),
    "dropped rows": lambda changed: source().filter(lambda row: row["id"] % 3 and not changed(row["id"])),
    "kept rows": lambda changed: source().filter(lambda row: row["id"] % 3 == 0 or changed(row["id"])),
    "shuffled range": lambda changed: source().skip(50).shuffle().filter(bool).map(edited(changed)),
    "mix": lambda changed: plait.mix({"a": source().map(edited(changed)), "b": source().take(9)}),
    "indexed pack": lambda changed: (
        source().tokenize("bytes").index().pack(8).map(lambda row: {"x": int(changed(int(sum(row["input_ids"]))))})
    ),
}
STREAMING = {
    "pack": lambda changed: source().map(edited(changed)).tokenize("bytes").pack(64),
    "best fit": lambda changed: source().map(edited(changed)).tokenize("bytes").pack(64, method="best_fit"),
    "iterable": lambda changed: plait.from_iterable(lambda: ({"x": int(changed(id))} for id in range(1500))),
}
LATE = {
    "dropped documents": lambda changed: source().filter(lambda row: not changed(row["id"])).tokenize("bytes").pack(64),
    "kept documents": lambda changed: (
        source().filter(lambda row: row["id"] % 2 or changed(row["id"])).tokenize("bytes").pack(64, labels="next")
    ),
    "as many tokens": lambda changed: (
        source()
        .map(lambda row: {"input_ids": [1, 2 + changed(row["id"])] * (row["id"] % 5)})
        .pack(6, method="best_fit", overflow="truncate")
        .map(lambda row: {"sum": sum(row["input_ids"])})
    ),
    "pack of a mix": lambda changed: (
        plait.mix({"a": source().take(50), "b": source()}).map(edited(changed)).tokenize("bytes").pack(64)
    ),
    "mix of packs": lambda changed: plait.mix(
        {name: source().map(edited(changed)).tokenize("bytes").pack(64, overflow="drop") for name in "ab"},
        {"a": 1, "b": 1},
    ),
    "mix of filters": lambda changed: plait.mix(
        {"a": source().take(50), "b": source().filter(lambda row: not changed(row["id"]))}, {"a": 1, "b": 9}
    ),
    "buffer": lambda changed: source().map(edited(changed)).repeat(2).shuffle_buffer(10),
}
CASES = [(name, scattered) for name in {**SPREAD, **STREAMING}] + [(name, together) for name in [*SPREAD][:3]]
CASES += [(name, together) for name in LATE]


@pytest.mark.parametrize(("name", "changed"), CASES)
def test_an_edit_to_one_row_in_100_is_refused_until_a_version_vouches_for_it(tmp_path, name, changed):
    pipeline = {**SPREAD, **STREAMING, **LATE}[name]
    count, before = len(pipeline(nothing).cache(tmp_path)), contents(tmp_path)
    assert len(pipeline(nothing).cache(tmp_path)) == count
    with pytest.raises(plait.ConfigError, match="A function before cache"):
        pipeline(changed).cache(tmp_path)
    assert len(pipeline(changed).cache(tmp_path, version="mine")) == count and contents(tmp_path) == before


@pytest.mark.parametrize("store", ["cache", "index"])
def test_an_edit_to_one_in_100_of_the_few_rows_that_are_kept_is_refused(tmp_path, store):
    def stored(changed):
        rare = numbered(15_000).filter(lambda row: row["id"] % 150 == 0)
        return getattr(rare.map(lambda row: {"input_ids": [1] * (1 + (row["id"] == changed))}), store)(tmp_path)

    stored(None)
    with pytest.raises(plait.ConfigError, match="row 9001"):
        stored(9000)


def test_a_prefix_counts_documents_and_not_their_pieces(tmp_path):
    def stored(changed):
        return numbered(100).map(lambda row: {"input_ids": [int(row["id"] == changed)] * 200}).pack(8).cache(tmp_path)

    stored(None)
    with pytest.raises(plait.ConfigError, match="row 100: 'input_ids' is now"):
        stored(99)


def test_the_refusal_names_the_line_and_both_values(tmp_path):
    data = plait.read(corpus(tmp_path / "data", 90))
    data.map(lambda row: {"n": row["id"]}).cache(tmp_path / "out")
    with pytest.raises(plait.ConfigError, match=r"part-1.jsonl, line 3: 'n' is now -32, but the cache .* holds 32\."):
        data.map(lambda row: {"n": -32 if row["id"] == 32 else row["id"]}).cache(tmp_path / "out")
    with pytest.raises(plait.ConfigError, match=r"(?s)ZeroDivisionError.*pass version="):
        data.map(lambda row: 1 / 0).cache(tmp_path / "out")


@pytest.mark.parametrize(
    "now",
    [
        {"x": 0.5005, "meta": {"tags": ["a"]}},
        {"x": None, "meta": {"tags": ["a"]}},
        {"x": "0.5", "meta": {"tags": ["a"]}},
        {"x": 0.5, "meta": {"tags": ["a", "b"]}},
        {"x": 0.5, "meta": {"tags": ["a"], "new": 1}},
        {"x": 0.5, "meta": {"tags": ["a"]}, "new": None},
        {"x": 0.5},
    ],
)
def test_any_kind_of_other_result_is_refused(tmp_path, now):
    numbered(5).map(lambda row: {"x": 0.5, "meta": {"tags": ["a"]}}).cache(tmp_path)
    with pytest.raises(plait.ConfigError, match="is now"):
        numbered(5).map(lambda row: now).cache(tmp_path)


def floats(row, off):
    values = np.sin(np.arange(4) + row["id"])
    single = (values + off * 2e-7).astype(np.float32)
    return {"double": values[0] * (1 + off * 1e-13), "single": single, "widened": float(single[0]), "nan": np.nan}


def flaky(row, failing):
    return {"id": row["id"] + 0 / (row["id"] % 400 != failing)}


def padded(batch):
    return {"id": batch["id"], "longest": [max(batch["id"])] * len(batch["id"])}


UNCHANGED = {
    "floats": lambda run: numbered(600).map(lambda row: floats(row, run)),
    "random column": lambda run: numbered(600).map(lambda row, rng=random.Random(run): {"x": rng.random()}),
    "rare draw": lambda run: numbered(1500).filter(lambda row, rng=random.Random(run): rng.random() < 0.995),
    "counter": lambda run: numbered(1500).map(lambda row, count=itertools.count(): {"n": next(count)}),
    "duplicates": lambda run: numbered(1500).filter(
        lambda row, seen=set(): row["id"] // 2 not in seen and not seen.add(row["id"] // 2)
    ),
    "whole batch": lambda run: numbered(1500).map(padded, batched=True),
    "generator": lambda run: numbered(1500).map(lambda row, rng: {"x": rng.random()}, with_rng=True).filter(bool),
    "failures": lambda run: numbered(1500).map(lambda row: flaky(row, run), on_error="replace"),
    "failures and a filter": lambda run: (
        numbered(1500).filter(lambda row: row["id"] % 3).map(lambda row: flaky(row, 1 + run), on_error="replace")
    ),
    "failures and a pack": lambda run: (
        numbered(1500)
        .map(lambda row: {"input_ids": [1] * int(flaky(row, 50 + run)["id"] % 5)}, on_error="replace")
        .pack(4)
    ),
    "random documents": lambda run: (
        numbered(1500).map(lambda row, rng=random.Random(run): {"input_ids": [rng.randrange(99)] * 4}).pack(4)
    ),
    "duplicates and a pack": lambda run: (
        source()
        .filter(lambda row, seen=set(): row["id"] // 2 not in seen and not seen.add(row["id"] // 2))
        .tokenize("bytes")
        .pack(64)
    ),
    "a column that pack leaves": lambda run: source().map(lambda row: {**row, "day": run}).tokenize("bytes").pack(64),
    "floats in a buffer": lambda run: numbered(600).map(lambda row: floats(row, run)).shuffle_buffer(10),
    "a bad row that is never reached": lambda run: plait.mix(
        {"a": numbered(10), "b": numbered(9000).map(lambda row: row if row["id"] < 8000 else 1 / 0).filter(bool)},
        {"a": 1, "b": 1},
        until="first",
    ),
    "widened types": lambda run: numbered(1500).map(
        lambda row: {"x": 1 if row["id"] < 900 else 0.5, "y": {"a" if row["id"] < 600 else "b": 1}}
    ),
    "shapes": lambda run: numbered(600).map(lambda row: {"x": np.ones((2, 1 + row["id"] // 300))}),
}


@pytest.mark.filterwarnings("ignore:.* takes its place")
@pytest.mark.parametrize("name", UNCHANGED)
def test_an_unchanged_pipeline_is_not_refused(tmp_path, name):
    count = len(UNCHANGED[name](0).cache(tmp_path))
    assert len(UNCHANGED[name](1).cache(tmp_path)) == count


def test_a_random_column_hides_no_edit_to_another(tmp_path):
    def data(changed, rng=random.Random(0)):
        return numbered(600).map(lambda row: {"draw": rng.random(), "x": changed(row["id"])})

    data(nothing).cache(tmp_path)
    with pytest.raises(plait.ConfigError, match="'x' is now True"):
        data(scattered).cache(tmp_path)


def test_an_iterator_that_is_used_up_does_not_keep_its_cache_from_opening(tmp_path):
    rows = iter([{"id": 1}])
    data = plait.from_iterable(lambda: rows)
    assert list(data.cache(tmp_path)) == list(data.cache(tmp_path)) == [{"id": 1}]


def backwards(function, tasks):
    return [function(task) for task in tasks[::-1]][::-1]


@pytest.mark.parametrize("engine", [None, backwards])
@pytest.mark.parametrize("ending", [lambda data: data, lambda data: data.filter(bool), lambda data: data.pack(16)])
def test_an_unfinished_cache_goes_on_with_a_mended_function_but_not_an_edited_one(tmp_path, ending, engine):
    def data(changed, bad=None):
        failing = source().take(1500).map(lambda row: row if row["id"] != bad else 1 / 0)
        return ending(failing.map(edited(changed)).tokenize("bytes"))

    with pytest.raises(plait.PlaitError, match="ZeroDivisionError"):
        cached(data(nothing, 800)._op, tmp_path, engine=engine)
    before = contents(tmp_path)
    with pytest.raises(plait.ConfigError, match="A function before cache"):
        cached(data(scattered)._op, tmp_path, engine=engine)
    assert contents(tmp_path) == before and list(data(nothing).cache(tmp_path)) == list(data(nothing))


@pytest.mark.parametrize("method", ["concat", "best_fit"])
def test_an_unfinished_pack_is_refused_after_an_edit_that_shows_only_late(tmp_path, method):
    def data(last, bad=None):
        kept = numbered(9000).filter(lambda row: not 2000 < row["id"] < last and 1 / (row["id"] != bad))
        return kept.map(as_tokens).pack(4, method=method)

    with pytest.raises(plait.PlaitError, match="ZeroDivisionError"):
        data(0, 8900).cache(tmp_path)
    with pytest.raises(plait.ConfigError, match="A function before cache"):
        data(4000).cache(tmp_path)
    assert list(data(0).cache(tmp_path)) == list(data(0).cache(tmp_path.with_name(f"whole-{method}")))


def packed_sample(dropped):
    return numbered(1500).filter(lambda row: row["id"] % 50 == 0 and row["id"] != dropped).map(as_tokens).pack(8)


def as_tokens(row):
    return {"input_ids": [row["id"]] * 2}


def test_the_saved_sample_of_documents_is_checked(tmp_path):
    folder = shutil.copytree(SAMPLES / "cache-v3-packed", tmp_path / "old")
    assert list(packed_sample(None).cache(folder)) == list(packed_sample(None).cache(tmp_path / "new"))
    with pytest.raises(plait.ConfigError, match="row 1451: this row is dropped now"):  # it lay in the dropped tail
        packed_sample(1450).cache(folder)
    (folder / "_documents").write_bytes(b"?")
    with pytest.raises(plait.DataError, match="_documents is damaged"):
        packed_sample(1400).cache(folder)


def test_a_cache_of_an_earlier_release_is_checked_too(tmp_path):
    texts = plait.from_rows({"id": range(6), "text": [f"{id}:" + "x" * (id * 7 % 90) for id in range(6)]})
    folder = shutil.copytree(SAMPLES / "cache-v1", tmp_path / "old")
    with pytest.raises(plait.ConfigError, match="A function before cache"):
        texts.filter(lambda row: row["id"] != 3).tokenize("bytes").pack(16).cache(folder)
