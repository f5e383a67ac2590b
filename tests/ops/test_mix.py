from collections import Counter
from decimal import Decimal
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
from checker import check, column, documents, loaders, numbered, run

import plait


def endless(**sizes):
    return {name: numbered(size, 10_000 * at).shuffle().repeat() for at, (name, size) in enumerate(sizes.items())}


def labels(dataset, batch_size, **options):
    return column(plait.Loader(dataset, batch_size, format="python", **options), "source")


def streaming(sources):
    return {name: source.filter(bool) for name, source in sources.items()}


@pytest.mark.parametrize("lanes", [1, 5, 16, 64])
@pytest.mark.parametrize("weights", [[0.7, 0.3], [1, 2, 3.5, 0.01], list(range(1, 22))], ids=len)
@pytest.mark.slow
def test_exact_shares_never_drift(lanes, weights):
    sources = {f"{at:02}": plait.from_rows({"source": [at]}).repeat() for at in range(len(weights))}
    size = 320 if lanes > 1 else 317
    mixed = plait.mix(sources, dict(zip(sources, weights, strict=True)))
    loader = plait.Loader(mixed, size, lanes=lanes, steps=1_000_000 // size)
    counts = np.cumsum([np.bincount(batch["source"], minlength=len(weights)) for batch in loader], axis=0)
    due = np.outer(np.arange(1, len(counts) + 1) * size, weights) / sum(weights)
    assert np.abs(counts - due).max() <= 8


def test_every_rank_sees_every_source_in_proportion():
    mixed = plait.mix(endless(a=50, b=50), {"a": 0.7, "b": 0.3}, label="source")
    for loader in loaders(mixed, 16, 16, steps=1000):
        assert abs(column(loader, "source").count("b") - 300) <= 8


def test_a_tiny_weight_is_not_rounded_away():
    mixed = plait.mix(endless(a=100, b=100), {"a": 0.999, "b": 0.001}, label="source")
    assert 28 <= labels(mixed, 32, steps=1000).count("b") <= 36


def test_small_sources_at_999_to_1_wrap_cleanly():
    mixed = plait.mix(endless(a=10, b=10), {"a": 999, "b": 1})
    rows = column(plait.Loader(mixed, 100, lanes=1, steps=300, format="python"))
    rare, common = [row for row in rows if row >= 10_000], [row for row in rows if row < 10_000]
    assert 28 <= len(rare) <= 32
    for passes in rare, common:
        assert all(len(set(passes[at : at + 10])) == 10 for at in range(0, len(passes) - 9, 10))


def test_each_pass_over_a_small_source_is_a_new_permutation():
    mixed = plait.mix(endless(a=20, b=2000), {"a": 1, "b": 1})
    small = [row for row in column(plait.Loader(mixed, 40, lanes=1, steps=12, format="python")) if row < 20]
    passes = {tuple(small[at : at + 20]) for at in range(0, 200, 20)}
    assert len(passes) == 10
    assert all(sorted(each) == list(range(20)) for each in passes)


@pytest.mark.parametrize("method", ["exact", "random"])
@pytest.mark.slow
def test_the_order_of_the_keys_changes_nothing(method):
    sources = endless(a=30, b=40, c=7)
    forward = plait.mix(sources, {"a": 1, "b": 2, "c": 3}, method=method)
    backward = plait.mix(dict(reversed(sources.items())), {"b": 2, "c": 3, "a": 1}, method=method)
    assert check(forward, 24) == run(loaders(backward, 24, 1), 8)


def test_two_sources_with_the_same_rows_are_shuffled_apart():
    rows = numbered(50).shuffle()
    batch = next(iter(plait.Loader(plait.mix({"a": rows, "b": rows}, label="source"), 100)))
    first, second = (batch["id"][np.array(batch["source"]) == name].tolist() for name in "ab")
    assert first != second


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"a": -1, "b": -2}, "0 or more"),
        ({"a": 1, "b": float("nan")}, "finite"),
        ({"a": 1, "b": float("inf")}, "finite"),
        ({"a": 1, "b": "2"}, "number"),
        ({"a": 0, "b": 0}, "above 0"),
        ({}, "above 0"),
        ({"a": 1}, r"none for \['b'\]"),
        ({"a": 1, "b": 1, "bb": 1}, "Did you mean 'b'"),
        ([1, 2], "dict"),
    ],
)
def test_weights_are_checked_when_mix_is_called(weights, message):
    with pytest.raises(plait.ConfigError, match=message):
        plait.mix(endless(a=3, b=3), weights)


def test_weights_default_to_size_and_temperature_flattens_them():
    sources = endless(a=900, b=100)
    assert abs(labels(plait.mix(sources, label="source"), 100, steps=10).count("b") - 100) <= 3
    assert abs(labels(plait.mix(sources, temperature=2, label="source"), 100, steps=10).count("b") - 250) <= 3


@pytest.mark.parametrize("wrap", [dict, streaming])
@pytest.mark.parametrize("method", ["exact", "random"])
@pytest.mark.slow
def test_sources_of_0_5_and_3_rows_give_8_distinct_rows(wrap, method):
    sources = wrap({"a": numbered(0), "b": numbered(5), "c": numbered(3, 5)})
    mixed = plait.mix(sources, {"a": 5, "b": 1, "c": 1}, method=method)
    assert sorted(column(check(mixed, 3, epochs=1))) == list(range(8))


def test_a_finite_mix_has_a_length_and_one_lane():
    mixed = plait.mix({"a": numbered(50), "b": numbered(7, 50)}, {"a": 1, "b": 1e-9}).shuffle()
    assert len(mixed) == 57
    assert sorted(column(check(mixed, 24))) == list(range(57))
    with pytest.raises(plait.ConfigError, match="cache"):
        plait.Loader(mixed, 24, lanes=2)


@pytest.mark.parametrize("wrap", [dict, streaming])
def test_until_first_stops_with_the_first_source(wrap):
    sources = wrap({"a": numbered(20), "b": numbered(500, 100).repeat()})
    mixed = plait.mix(sources, {"a": 1, "b": 2}, until="first")
    rows = column(check(mixed, 24))
    assert [row for row in rows if row < 100] == list(range(20))
    assert 58 <= len(rows) <= 63
    assert wrap is streaming or len(mixed) == len(rows)


@pytest.mark.parametrize("wrap", [dict, streaming])
@pytest.mark.slow
def test_a_finite_source_beside_an_endless_one_comes_once(wrap):
    sources = wrap({"a": numbered(37).shuffle(), "b": numbered(9, 100).shuffle().repeat()})
    rows = column(check(plait.mix(sources, {"a": 1, "b": 1}), 24))
    assert sorted(row for row in rows if row < 100) == list(range(37))


@pytest.mark.parametrize("wrap", [dict, streaming])
def test_an_endless_source_is_shuffled_anew_in_each_pass_of_a_repeat_around_it(wrap):
    mixed = plait.mix(
        wrap({"big": numbered(1000).repeat(), "small": numbered(4, 5000)}), {"big": 1, "small": 1}, until="first"
    )
    assert len(set(column(plait.Loader(mixed.shuffle().repeat(), 10, lanes=1, steps=20)))) > 80


def test_a_mapped_source_takes_the_type_of_those_beside_it():
    text = plait.from_rows({"text": ["some text"]}).repeat()
    mapped = text.map(lambda row: {"input_ids": [1, 2, 3]})
    mixed = plait.mix({"a": text.tokenize("bytes").pack(4), "b": mapped.pack(4)}, {"a": 20, "b": 1})
    assert {batch["input_ids"].dtype for batch in plait.Loader(mixed, 2, steps=60)} == {np.dtype(np.int32)}


def test_dictionaries_too_large_to_join_keep_their_values():
    def words(start):
        kind = pa.dictionary(pa.int8(), pa.string())
        return plait.from_rows({"word": pa.array([str(start + at) for at in range(100)]).cast(kind)})

    (batch,) = plait.Loader(plait.mix({"a": words(0), "b": words(100)}), 200)
    assert sorted(map(int, batch["word"])) == list(range(200))


@pytest.mark.slow
def test_nested_mixes_multiply_their_shares():
    inner = plait.mix(endless(x=40, y=40), {"x": 3, "y": 1})
    mixed = plait.mix({"inner": inner, "z": numbered(9, 90_000).repeat()}, {"inner": 4, "z": 1})
    check(mixed, 24)
    loader = plait.Loader(mixed, 100, steps=100)
    list(loader)
    sources = loader.stats()["sources"]
    for name, share, size in ("inner/x", 0.6, 40), ("inner/y", 0.2, 40), ("z", 0.2, 9):
        assert sources[name]["asked_share"] == pytest.approx(share)
        assert sources[name]["served_share"] == pytest.approx(share, abs=0.003)
        assert sources[name]["passes"] == pytest.approx(sources[name]["rows"] / size, abs=0.1)


@pytest.mark.parametrize("wrap", [dict, streaming])
@pytest.mark.slow
def test_random_draws_are_independent(wrap):
    mixed = plait.mix(wrap(endless(a=5, b=5, c=5)), {"a": 6, "b": 3, "c": 1}, method="random")
    check(mixed, 24, count=4)
    drawn = np.array(column(plait.Loader(mixed, 1000, lanes=1, steps=100, format="python"))) // 10_000
    shares = np.array([0.6, 0.3, 0.1])
    pairs, due = np.bincount(drawn[::2] * 3 + drawn[1::2]), np.outer(shares, shares).ravel() * 50_000
    assert ((pairs - due) ** 2 / due).sum() < 27
    for run_length in 50, 1000:  # counts vary as a binomial's do, at every scale
        counts = (drawn == 0).reshape(-1, run_length).sum(axis=1)
        assert 0.6 < counts.var() / (run_length * 0.6 * 0.4) < 1.5


def test_a_random_mix_seeks_far_without_repeating_or_skipping():
    mixed = plait.mix({name: numbered(1000, 1000 * at).repeat() for at, name in enumerate("ab")}, method="random")
    walker, jumper = (plait.Loader(mixed, 500, format="python") for _ in range(2))
    jumper.seek(90)
    assert next(iter(jumper)) == next(islice(walker, 90, None))
    jumper.seek(10**6)
    rows = [row for row in column(islice(jumper, 40)) if row < 1000]
    assert set(np.diff(rows) % 1000) == {1}


@pytest.mark.parametrize("wrap", [dict, streaming])
@pytest.mark.slow
def test_a_schedule_changes_the_weights_at_its_steps(wrap):
    schedule = plait.Schedule({0: {"a": 1, "b": 0}, 2: {"a": 1, "b": 3}, 5: {"a": 0, "b": 1}})
    batches = check(plait.mix(wrap(endless(a=500, b=500)), schedule, label="source"), 24)
    counts = [batch["source"].count("b") for batch in batches]
    assert counts[:2] + counts[5:] == [0, 0, 24, 24, 24]
    assert all(17 <= count <= 19 for count in counts[2:5])
    assert len(set(column(batches))) == 8 * 24


@pytest.mark.slow
def test_a_schedule_works_inside_a_mix_and_before_a_buffer():
    inner = plait.mix(endless(a=500, b=500), plait.Schedule({0: {"a": 1, "b": 0}, 4: {"a": 0, "b": 1}}), label="source")
    outer = plait.mix({"inner": inner, "other": numbered(9).repeat()}, {"inner": 1, "other": 1})
    for dataset in outer, inner.shuffle_buffer(48):
        seen = [set(batch["source"]) - {None} for batch in check(dataset, 24)]
        assert seen == [{"a"}] * 4 + [{"b"}] * 4


def test_a_schedule_is_refused_before_a_step_that_changes_the_row_count():
    schedule = plait.Schedule({0: {"a": 1}, 5: {"a": 2}})
    mixed = plait.mix({"a": documents([3, 4])}, schedule)
    for build in (lambda: mixed.pack(2)), (lambda: mixed.filter(bool)), mixed.repeat:
        with pytest.raises(plait.ConfigError, match="first, then mix"):
            build()
    with pytest.raises(plait.ConfigError, match="outer mix"):
        plait.mix({"inner": mixed})
    with pytest.raises(plait.ConfigError, match="step 0"):
        plait.Schedule({3: {"a": 1}})
    with pytest.raises(plait.ConfigError, match=r"go in plait\.Schedule"):
        plait.mix(endless(a=5), {0: {"a": 1}})


def test_token_weights_hold_when_lengths_differ_20_times():
    sources = {"short": documents([50] * 200).shuffle().repeat(), "long": documents([1000] * 30).shuffle().repeat()}
    mixed = plait.mix(sources, {"short": 1, "long": 1}, by="tokens")
    check(mixed, 24, count=4)
    loader = plait.Loader(mixed, 64, steps=100)
    tokens = Counter()
    for batch in loader:
        for ids in batch["input_ids"]:
            tokens[len(ids)] += len(ids)
    assert tokens[50] / tokens.total() == pytest.approx(0.5, abs=0.01)
    assert loader.stats()["sources"]["short"]["served_share"] == tokens[50] / tokens.total()


@pytest.mark.slow
def test_token_weights_discard_nothing():
    sources = {"a": documents([0, 3, 9] * 9), "b": documents([40, 0] * 8, 100), "c": documents([0] * 5, 200)}
    mixed = plait.mix(sources, {"a": 1, "b": 2, "c": 1}, by="tokens")
    assert sorted(column(check(mixed, 8))) == [*range(27), *range(100, 116), *range(200, 205)]
    check(mixed.repeat().pack(16), 24, lanes=3)
    first = plait.mix(sources, {"a": 1, "b": 1, "c": 0}, by="tokens", until="first")
    assert [row for row in column(check(first, 8)) if row < 100] == list(range(27))


def test_token_weights_follow_a_schedule():
    sources = {"a": documents([2] * 50).repeat(), "b": documents([8] * 50, 100).repeat()}
    mixed = plait.mix(sources, plait.Schedule({0: {"a": 1, "b": 1}, 3: {"a": 1, "b": 4}}), by="tokens", label="source")
    assert [batch["source"].count("b") for batch in check(mixed, 10, count=6)] == [2, 2, 2, 5, 5, 5]


@pytest.mark.parametrize("wrap", [dict, streaming])
@pytest.mark.parametrize("method", ["exact", "random"])
@pytest.mark.slow
def test_per_batch_fills_each_batch_from_one_source(wrap, method):
    mixed = plait.mix(wrap(endless(a=500, b=500)), {"a": 3, "b": 1}, per="batch", method=method, label="source")
    batches = check(mixed, 24)
    assert all(len(set(batch["source"])) == 1 for batch in batches)
    assert len(set(column(batches))) == 8 * 24
    assert abs(labels(mixed, 4, steps=400).count("b") / 4 - 100) <= (3 if method == "exact" else 30)


@pytest.mark.parametrize(("last", "steps", "rows"), [("keep", 6, 19), ("drop", 3, 12), ("pad", 6, 24)])
@pytest.mark.slow
def test_per_batch_makes_one_exact_epoch(last, steps, rows):
    sources = {"a": numbered(10), "b": numbered(6, 10), "c": numbered(3, 16)}
    mixed = plait.mix(sources, per="batch", label="source").shuffle()
    batches = check(mixed, 4, last=last)
    assert len(batches) == len(plait.Loader(mixed, 4, last=last)) == steps
    assert all(len(set(batch["source"])) == 1 for batch in batches)
    assert (len(column(batches)), len(set(column(batches)))) == (rows, min(rows, 19))
    assert len(check(mixed.repeat(2), 4, last=last, count=20)) == 2 * steps


def test_steps_that_would_break_up_single_source_batches_are_refused():
    mixed = plait.mix({"a": documents([3, 4])}, per="batch")
    builds = [lambda: mixed.pack(2), lambda: mixed.filter(bool), lambda: mixed.shuffle_buffer(4)]
    for build in [*builds, lambda: plait.mix({"inner": mixed})]:
        with pytest.raises(plait.ConfigError, match="break up"):
            build()
    with pytest.raises(plait.ConfigError, match="cache"):
        plait.mix({"a": numbered(4).filter(bool)}, per="batch")


def test_a_mix_has_every_source_s_columns_widened():
    first = plait.from_rows(pa.table({"x": pa.array([1], pa.int32()), "text": ["one"]}))
    second = plait.from_rows(pa.table({"text": pa.array(["two"], pa.large_string()), "x": [2**40], "extra": [0.5]}))
    mixed = plait.mix({"a": first, "b": second})
    assert mixed.schema == pa.schema({"x": pa.int64(), "text": pa.large_string(), "extra": pa.float64()})
    assert list(mixed) == [{"x": 1, "text": "one", "extra": None}, {"x": 2**40, "text": "two", "extra": 0.5}]


def test_columns_that_do_not_go_together_are_named():
    with pytest.raises(plait.ConfigError, match=r"'id' holds int64 in 'a' and string in 'b'"):
        plait.mix({"a": numbered(1), "b": plait.from_rows({"id": ["x"]})})
    for pair in ([Decimal("0.1")], [0.5]), ([["text"]], [[b"bytes"]]):
        with pytest.raises(plait.ConfigError, match="do not go together"):
            plait.mix({name: plait.from_rows({"x": values}) for name, values in zip("ab", pair, strict=True)})
    with pytest.raises(plait.ConfigError, match="overwrite"):
        plait.mix({"a": numbered(1)}, label="id")
    with pytest.raises(plait.ConfigError, match="select_columns"):
        list(plait.mix({"a": numbered(3), "b": numbered(3).map(lambda row: {"other": 1})}))
    with pytest.raises(plait.DataError, match="would change"):
        list(plait.mix({"a": plait.from_rows({"id": [2**53 + 1]}), "b": plait.from_rows({"id": [0.5]})}))
