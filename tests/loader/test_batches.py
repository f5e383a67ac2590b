"""Batches by cost and content."""

import itertools
import json
from collections import Counter

import numpy as np
import pyarrow.compute as pc
import pytest
from checker import check, column, loaders, resumed, run, saved
from hypothesis import given, settings
from hypothesis import strategies as st

import plait
from plait import Budget


def clips(count, start=0, seed=0):
    seconds = np.random.default_rng(seed).lognormal(1.7, 0.7, count).clip(0.5, 30).round(2)
    return plait.from_rows({"id": range(start, start + count), "duration": seconds})


def pairs(count, answers, start=0):
    ids = range(start, start + count)
    picked = np.random.default_rng(start).integers(0, answers, count)
    return plait.from_rows({"id": ids, "query": [f"q{n}" for n in ids], "answer": [f"a{n}" for n in picked]})


def real(batches):
    return [batch for batch in batches if batch is not None]


def assert_within(batches, amount, lanes):
    for batch in real(batches):
        assert len(batch["id"]) * max(batch["duration"]) <= amount and len(batch["id"]) % lanes == 0


def assert_distinct(batches, names=("query", "answer")):
    for batch in real(batches):
        rows = [{batch[name][at] for name in names if name in batch} - {None} for at in range(len(batch["id"]))]
        assert max(Counter(itertools.chain(*rows)).values(), default=1) == 1


def is_kept(row):
    return row["id"] % 3


SHAPES = {
    "finite": lambda make: make(96, 0).shuffle(),
    "in file order": lambda make: make(96, 0),
    "endless": lambda make: make(45, 0).shuffle().repeat(),
    "filtered": lambda make: make(70, 0).shuffle().filter(is_kept).map(dict).repeat(),
    "finite mix": lambda make: plait.mix({"a": make(48, 0), "b": make(24, 100)}).shuffle(),
    "filtered mix": lambda make: plait.mix({"a": make(48, 0), "b": make(24, 100)}).shuffle().filter(is_kept),
    "endless mix": lambda make: plait.mix({"a": make(50, 0), "b": make(30, 100)}, {"a": 1, "b": 2}).shuffle().repeat(),
    "by batch": lambda make: plait.mix({"a": make(48, 0), "b": make(24, 100)}, per="batch").shuffle(),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_budget_keeps_the_promise(shape):
    batches = check(
        SHAPES[shape](clips), Budget(200, by="duration"), lanes=6, worlds=[3], count=5, epochs=2, measure=True
    )
    assert_within(batches, 200, 6)


@pytest.mark.parametrize("shape", SHAPES)
def test_distinct_keeps_the_promise(shape):
    data = SHAPES[shape](lambda count, start: pairs(count, 24, start))
    assert_distinct(check(data, 4, distinct=True, worlds=[3], count=6, measure=True))


@pytest.mark.parametrize("shape", SHAPES)
def test_balance_keeps_the_promise_and_the_global_batches(shape):
    data = SHAPES[shape](clips)
    batches = check(data, 12, balance="duration", worlds=[3], count=4, epochs=2, measure=True)
    plain = real(run(loaders(data, 12, 1), 4, epochs=2))
    assert [sorted(each["id"]) for each in batches] == [sorted(each["id"]) for each in plain] and batches != plain


def test_a_budget_is_nearly_used_up_with_little_padding_and_no_trend():
    loader = plait.Loader(clips(20_000).shuffle(), Budget(1440, by="duration"), lanes=4)
    steps, batches = len(loader), list(loader)
    seconds = np.array([[each["duration"].sum(), each["duration"].max() * len(each["id"])] for each in batches])
    used, padding = seconds[:, 0].sum() / (1440 * steps), 1 - seconds[:, 0].sum() / seconds[:, 1].sum()
    assert steps == len(batches) and sorted(column(batches)) == list(range(20_000))
    assert used > 0.95 and padding < 0.02
    assert loader.stats()["costs"] == pytest.approx({"budget_used": used, "padding": padding, "heaviest_rank": 1})
    assert abs(np.corrcoef(range(steps), [len(each["id"]) for each in batches])[0, 1]) < 0.3
    assert column(batches) != column(list(loader))  # the next epoch's


@pytest.mark.parametrize("lanes", [8, None])
def test_balanced_ranks_have_like_work(lanes):
    lengths = np.random.default_rng(0).lognormal(6, 1, 128 * 30).clip(1, 4096).astype(int)
    data = plait.from_rows({"input_ids": [np.zeros(n, np.int8) for n in lengths]}).shuffle()
    ranks = loaders(data, 128, 8, balance="input_ids", lanes=lanes, format="numpy")
    tokens = np.array([[sum(map(len, batch["input_ids"])) for batch in loader] for loader in ranks])
    assert (ratio := tokens.max(0).sum() / tokens.mean(0).sum()) < 1.01
    assert ranks[3].stats()["costs"]["heaviest_rank"] == pytest.approx(ratio)


@settings(max_examples=25)
@given(st.integers(1, 300), st.integers(1, 4), st.integers(30, 400), st.sampled_from(["keep", "drop", "pad"]))
def test_a_budget_serves_each_row_once_and_last_decides_the_rest(count, lanes, each, last):
    ranks = loaders(
        clips(count, seed=count).shuffle(), Budget(each * lanes, by="duration"), lanes, lanes=lanes, last=last
    )
    steps, batches = len(ranks[0]), real(run(ranks, 1000))
    rest = 0 if last == "drop" else count % lanes
    assert_within(batches[: steps - (rest > 0 and last == "keep")], each * lanes, lanes)
    ids = column(batches) if last != "pad" else list(itertools.compress(column(batches), column(batches, "_valid")))
    assert steps == len(batches) and len(set(ids)) == len(ids) == count - count % lanes + rest
    assert ranks[0].stats()["dropped"]["last_batch_rows"] == count - len(ids)


@settings(max_examples=15)
@given(st.integers(20, 300), st.integers(1, 4), st.integers(30, 90))
def test_a_budget_ends_each_pass_before_the_next(count, lanes, each):
    loader = plait.Loader(clips(count).shuffle().repeat(), Budget(each * lanes, by="duration"), lanes=lanes, prefetch=0)
    served = Counter()
    for batch in itertools.islice(loader, 120):
        served.update(batch["id"].tolist())
        assert max(served.values()) - min(served[n] for n in range(count)) <= 1


@settings(max_examples=25)
@given(st.integers(1, 400), st.integers(2, 8), st.integers(40, 90), st.integers(0, 99))
def test_distinct_serves_each_row_once_and_short_batches_come_last(count, size, values, seed):
    rng = np.random.default_rng(seed)
    names = {
        name: [None if n % 7 == 0 else str(n) for n in rng.zipf(1.1, count) % values] for name in ("query", "answer")
    }
    data = plait.from_rows({"id": range(count), **names})
    ranks = loaders(data.shuffle(), size, 2, distinct=["query", "answer"])
    try:
        steps, batches = len(ranks[0]), real(run(ranks, 1000))
    except plait.DataError as error:
        assert "no batch can be filled" in str(error) and count < 4 * size
        return
    assert_distinct(batches)
    is_full = [len(batch["id"]) == size for batch in batches]
    assert steps == len(batches) and sorted(column(batches)) == list(range(count)) and is_full == sorted(is_full)[::-1]
    assert (
        real(run(loaders(data.shuffle(), size, 1, distinct=["query", "answer"], last="drop"), 1000))
        == batches[: sum(is_full)]
    )


def test_sorted_data_fills_distinct_batches_and_resumes_with_the_rows_that_wait():
    data = plait.from_rows({"id": range(2000), "answer": [str(n // 50) for n in range(2000)]})
    [loader] = loaders(data, 8, 1, distinct=True)
    batches, states = zip(*((batch, loader.state_dict()) for batch in loader), strict=True)
    assert_distinct(batches, ["answer"])
    assert [len(batch["id"]) for batch in batches] == [8] * 250
    for step in 63, 64, 130:
        assert run(resumed(states[step - 1], data, 8, 2, distinct=True), 250 - step) == list(batches[step:])


def own_columns(weights=None, per="batch"):
    scored = plait.from_rows({"id": range(100, 124), "text": [f"t{n % 9}" for n in range(24)], "answer": [0.5] * 24})
    triplets = pairs(36, 30, 200).map(lambda row: {"query": row["query"], "id": row["id"], "negative": row["answer"]})
    sources = {"pairs": pairs(50, 20), "scored": scored, "triplets": triplets}
    return plait.mix(sources, weights, per=per, label="source").shuffle()


COLUMNS = {
    "pairs": ["id", "query", "answer"],
    "scored": ["id", "text", "answer"],
    "triplets": ["query", "id", "negative"],
}
SIZES = {"pairs": 6, "scored": 3, "triplets": 12}


@pytest.mark.parametrize(
    ("size", "options"), [(6, {}), (SIZES, {}), (SIZES, {"distinct": True}), (6, {"balance": "id"})]
)
def test_each_source_of_a_mix_by_batch_has_its_size_and_its_columns(size, options):
    check(own_columns(), size, count=4, worlds=[3], measure=True, **options)
    batches = real(run(loaders(own_columns(), size, 2, **options), 50))
    assert sorted(column(batches)) == [*range(50), *range(100, 124), *range(200, 236)]
    for name, columns in COLUMNS.items():
        own = [batch for batch in batches if name in batch["source"]]
        assert all(list(batch) == [*columns, "source"] and set(batch["source"]) == {name} for batch in own)
        assert len(own[0]["id"]) == max(len(batch["id"]) for batch in own) == (size if size == 6 else size[name])
    if options.get("distinct"):
        assert_distinct([batch for batch in batches if "text" not in batch], ["query", "answer", "negative"])
        assert_distinct(batches, ["text"])
    assert {row["source"] for row in own_columns()} == set(COLUMNS)


def test_a_function_after_a_mix_by_batch_sees_every_column():
    texts, numbers = plait.from_rows({"text": ["a"] * 4}), plait.from_rows({"n": [1] * 4}).filter(bool)
    mixed = plait.mix({"a": texts.repeat(), "b": numbers.repeat()}, {"a": 1, "b": 1}, per="batch")
    data = mixed.map(lambda row: {**row, "has_text": row["text"] is not None})
    batches = check(data, 2, count=2, worlds=[2])
    assert sorted(batches, key=list) == [
        {"n": [1, 1], "has_text": [False] * 2},
        {"text": ["a"] * 2, "has_text": [True] * 2},
    ]


def test_weights_are_shares_of_batches_whatever_their_sizes():
    loader = plait.Loader(own_columns({"pairs": 2, "scored": 1, "triplets": 1}).repeat(), SIZES, steps=400)
    assert Counter(batch["source"][0] for batch in loader) == pytest.approx(
        {"pairs": 200, "scored": 100, "triplets": 100}, abs=2
    )
    assert loader.stats()["sources"]["pairs"]["served_share"] == pytest.approx(0.5, abs=0.01)


KINDS = {"budget": (Budget(60, by="duration"), {"lanes": 2}), "distinct": (4, {"distinct": ["duration"]})}


def two(weights, names="ab", excluded=()):
    sources = {name: clips(3000, 10_000 * at, at) for at, name in enumerate("abc")}
    sources["a"] = sources["a"].exclude(rows={"from_rows": excluded}) if excluded else sources["a"]
    return plait.mix({name: sources[name].shuffle().repeat() for name in names}, weights)


@pytest.mark.parametrize("kind", KINDS)
def test_new_weights_hold_from_the_next_window_and_lose_no_row(kind):
    size, options = KINDS[kind]
    ranks = loaders(two({"a": 1, "b": 0}), size, 2, **options)
    before = run(ranks, 30)
    for loader in ranks:
        loader.set_weights({"a": 1, "b": 3})
    middle, state, after = run(ranks, 20), saved(ranks), run(ranks, 400)
    assert max(column(before + middle)) < 10_000 and 0.7 < np.mean(np.array(column(after[200:])) >= 10_000) < 0.8
    assert len(ids := column(before + middle + after)) == len(set(ids))
    assert run(resumed(state[0], two({"a": 1, "b": 0}), size, 1, **options), 400) == after
    scheduled = two(plait.Schedule({0: {"a": 1, "b": 0}, 30: {"a": 1, "b": 3}}))
    assert run(loaders(scheduled, size, 1, **options), 450) == before + middle + after
    ranks[0].seek(0)
    assert run(ranks[:1], 450) == run(loaders(scheduled, size, 2, **options)[:1], 450)


@pytest.mark.parametrize("kind", KINDS)
def test_sources_come_and_go_and_rows_are_excluded_on_a_resume(kind):
    size, options = KINDS[kind]
    ranks = loaders(two({"a": 1, "b": 1}), size, 1, **options)
    before, excluded = run(ranks, 10), list(range(0, 3000, 2))
    with pytest.raises(plait.StateError, match="cannot be retired yet"):
        resumed(saved(ranks), two({"a": 1}, "a"), size, 1, **options)
    changed = two({"a": 1, "b": 0, "c": 1}, "abc", excluded)
    ranks = resumed(saved(ranks), changed, size, 2, **options)
    first, state, rest = run(ranks, 2), saved(ranks), run(ranks, 300)
    assert run(resumed(state, changed, size, 1, **options), 300) == rest
    ids = column(before + first + rest)
    assert len(ids) == len(set(ids)) and not set(column(first + rest)) & set(excluded) and max(ids) >= 20_000
    retired = resumed(saved(ranks), two({"a": 1, "c": 1}, "ac", excluded), size, 1, **options)
    assert run(retired, 150) == run(ranks, 150)


def test_a_budget_of_tokens_keeps_the_shares_of_a_mix_by_tokens():
    texts = [
        plait.from_rows({"text": [letter * (1 + n % most) for n in range(400)]})
        for letter, most in (("a", 9), ("b", 60))
    ]
    sources = {name: each.tokenize("bytes").shuffle().repeat() for name, each in zip("ab", texts, strict=True)}
    data = plait.mix(sources, {"a": 1, "b": 1}, by="tokens").select_columns("input_ids")
    check(data, Budget(512), lanes=6, count=4, worlds=[2], measure=True)
    loader = plait.Loader(data, Budget(512), collate=plait.Pad(0), steps=300)
    assert all(batch["input_ids"].size <= 512 for batch in loader)
    assert loader.stats()["sources"]["a"]["token_share"] == pytest.approx(0.5, abs=0.05)


def test_known_lengths_are_not_measured_again(tmp_path):
    calls = []
    data = plait.from_rows({"text": ["a" * n for n in range(40)]}).map(lambda row: calls.append(1) or row)
    data = data.tokenize("bytes").filter(lambda row: row["text"]).index()
    calls.clear()
    loader = plait.Loader(data, Budget(100), measure=False)
    loader.seek(len(loader) - 1)
    assert not calls and len(next(iter(loader))["text"]) == len(calls)
    assert [entry["stop"] for entry in loader.trace()] and len(loader.trace()) == len(calls)


@pytest.mark.parametrize(
    ("duration", "cause"),
    [(None, "not a list or a number"), (-1.0, "cannot be negative"), (float("nan"), "nan"), (51.0, "at most 50")],
)
def test_a_bad_cost_is_named_before_the_first_batch(duration, cause, tmp_path):
    rows = [{"duration": 1.0}] * 5000 + [{"duration": duration}]
    (tmp_path / "clips.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = plait.read(tmp_path / "clips.jsonl")
    with pytest.raises(plait.DataError, match=f"clips.jsonl, line 5001: .*{cause}"):
        next(iter(plait.Loader(data, Budget(100, by="duration"), lanes=2)))
    for mended in data.filter(pc.field("duration") == 1), data.exclude(rows={"clips.jsonl": [5000]}):
        assert len(plait.Loader(mended, Budget(100, by="duration"), lanes=2)) == 50


def test_a_column_that_a_random_function_makes_is_refused_by_name():
    noisy = clips(50).map(lambda row, rng: {**row, "stretched": row["duration"] * rng.random()}, with_rng=True)
    with pytest.raises(plait.ConfigError, match="'stretched' of 'data' comes out differently"):
        len(plait.Loader(noisy, Budget(100, by="stretched")))
    assert_within(plait.Loader(noisy, Budget(100, by="duration")), 100, 1)
    assert len(plait.Loader(noisy.select_columns("id"), Budget(100, by="duration"))) > 1


def test_data_that_cannot_fill_a_distinct_batch_is_refused_at_the_start():
    def refusal(data, size, names=True):
        with pytest.raises(plait.DataError) as error:
            next(iter(plait.Loader(data, size, distinct=names)))
        return str(error.value)

    few = plait.from_rows({"answer": [str(n % 5) for n in range(100)]})
    assert "at most 5" in refusal(few, 8) and "in 20.00% of the rows" in refusal(few.repeat(), 8)
    assert len(plait.Loader(few, 5, distinct=True)) == 20 and next(iter(plait.Loader(few.repeat(), 5, distinct=True)))
    common = plait.from_rows({"answer": [str(n) if n % 2 else "" for n in range(60_000)]})
    assert "row 1: its value of 'answer' is in 50.00%" in refusal(common, 8)
    in_runs = plait.from_rows({"answer": [str(n // 5000) for n in range(50_000)]})
    assert "Shuffle the data" in refusal(in_runs.repeat(), 8)
    assert len(plait.Loader(in_runs.shuffle(), 8, distinct=True)) >= 6250


@pytest.mark.parametrize(
    ("make", "size", "options", "message"),
    [
        (lambda data: data, Budget(9), {"distinct": True}, "not a Budget"),
        (lambda data: data.pack(4), Budget(9), {}, "A Budget cannot follow pack"),
        (lambda data: data.pack(4), 2, {"balance": "input_ids"}, "balance cannot follow pack"),
        (lambda data: data.group_by_length(), 2, {"distinct": True}, "distinct cannot follow group_by_length"),
        (lambda data: data.shuffle_buffer(4), Budget(9), {}, r"Use shuffle\(\)"),
        (lambda data: data.map(dict, on_error="replace"), Budget(9), {}, "stand-in"),
        (lambda data: plait.from_iterable(lambda: data), Budget(9), {}, "iterable"),
        (lambda data: data, plait.Schedule({0: 2, 3: 4}), {"distinct": True}, "not a Schedule"),
        (lambda data: plait.mix({"a": data}), {"a": 2}, {}, 'per="batch"'),
        (lambda data: plait.mix({"a": data, "b": data}, per="batch"), {"a": 2}, {}, r"none for \['b'\]"),
        (lambda data: plait.mix({"a": data}, per="batch"), {"a": 2, "c": 2}, {}, "no such source"),
        (lambda data: data, 4, {"balance": "input_ids", "lanes": 3}, "must divide"),
    ],
)
def test_what_does_not_go_together_is_refused_at_once(make, size, options, message):
    with pytest.raises(plait.ConfigError, match=message):
        plait.Loader(make(plait.from_rows({"input_ids": [[1]] * 4, "text": list("abcd")})), size, **options)


def test_a_budget_s_lanes_come_from_the_user_or_the_state():
    data, budget = clips(50).repeat(), Budget(200, by="duration")
    with pytest.raises(plait.ConfigError, match="such as lanes=2"):
        run(loaders(data, budget, 2), 1)
    run(ranks := loaders(data, budget, 1, lanes=4), 1)
    assert run(resumed(saved(ranks), data, budget, 2), 3) == run(ranks, 3)
    with pytest.raises(plait.ConfigError, match="here 4, and so do not divide among 3"):
        run(resumed(saved(ranks), data, budget, 3), 1)
    for size, options in (budget, {"lanes": 2}), (Budget(100, by="duration"), {}), (4, {}):
        with pytest.raises(plait.StateError, match=r"lanes=4|then: Budget\(200"):
            resumed(saved(ranks), data, size, 1, **options)
    with pytest.raises(plait.StateError, match="other values in"):
        first = loaders(data.map(dict), budget, 1)
        run(first, 1)
        resumed(saved(first), data.map(lambda row: {**row, "duration": 1}), budget, 1)


def test_balance_can_be_turned_on_and_off_in_a_run():
    data = clips(200).shuffle().repeat()
    run(ranks := loaders(data, 8, 2, lanes=4), 3)
    balanced = resumed(saved(ranks), data, 8, 2, balance="duration")
    assert [sorted(each["id"]) for each in run(balanced, 3)] == [sorted(each["id"]) for each in run(ranks, 3)]
    assert run(resumed(saved(balanced), data, 8, 1), 2) == run(ranks, 2)


def test_a_function_after_a_mix_by_batch_gets_each_sources_own_columns():
    sources = {"pairs": pairs(8, 8).map(dict), "clips": clips(8, 100).map(dict)}
    data = plait.mix(sources, per="batch").map(lambda row: {**row, "twice": 2 * row["id"]})
    found = {tuple(batch) for batch in plait.Loader(data, 4)}
    assert found == {("id", "query", "answer", "twice"), ("id", "duration", "twice")}


def test_a_source_that_can_never_fill_its_batch_is_refused_beside_one_that_can():
    data = plait.mix({"rich": pairs(40, 1000), "poor": pairs(12, 2, 100)}, per="batch")
    with pytest.raises(plait.DataError, match=r"No 4 rows of 'poor' .* the 'answer' of .* in 58% .* at most 2"):
        next(iter(plait.Loader(data, {"rich": 8, "poor": 4}, distinct=True)))
    assert sum(len(batch["id"]) for batch in plait.Loader(data, {"rich": 8, "poor": 2}, distinct=True)) == 52


def test_a_function_or_a_new_name_after_a_mix_by_batch_keeps_each_sources_order():
    a = plait.from_rows([{"anchor": "x", "positive": "y"}] * 4)
    b = plait.from_rows([{"query": "x", "positive": "y", "score": 1.0}] * 4)
    data = plait.mix({"a": a, "b": b}, per="batch").rename_columns({"score": "label"}).map(dict)
    assert {tuple(batch) for batch in plait.Loader(data, 4)} == {("anchor", "positive"), ("query", "positive", "label")}


@pytest.mark.parametrize("then", [lambda data: data, lambda data: data.map(dict)], ids=["typed", "mapped"])
def test_distinct_sees_each_text_of_a_list_and_a_column_that_begins_with_nulls(then):
    rows = [
        {"pos": f"p{n}", "late": f"p{n - 1}" if n > 20 else None, "negs": [f"p{n + 2}", f"p{n + 3}"][: n % 3]}
        for n in range(90)
    ]
    batches = list(plait.Loader(then(plait.from_rows(rows)), 6, distinct=True, format="python"))
    assert sum(len(batch["pos"]) for batch in batches) == 90
    for batch in batches:
        texts = [*batch["pos"], *filter(None, batch["late"]), *itertools.chain(*batch["negs"])]
        assert len(set(texts)) == len(texts)


def test_a_budget_does_not_sort_the_repeats_of_a_small_source_into_one_batch():
    small = plait.from_rows({"id": range(200), "duration": [31 + n / 10 for n in range(200)]})
    data = plait.mix({"large": clips(20_000, 1000), "small": small}, {"large": 4, "small": 1}).shuffle().repeat()
    batches = list(plait.Loader(data, Budget(1000, by="duration"), steps=128))
    served = sum(len(batch["id"]) for batch in batches)
    assert served - sum(len(set(batch["id"])) for batch in batches) < 0.01 * served


@pytest.mark.parametrize("ranks", [2, 16, 32, 64])
def test_balance_holds_on_more_ranks_than_the_default_lanes(ranks):
    loads = [
        np.array([batch["duration"].reshape(ranks, -1).sum(1) for batch in plait.Loader(clips(2560), 256, balance=by)])
        for by in (None, "duration")
    ]
    before, after = (each.max(1).sum() / each.mean(1).sum() - 1 for each in loads)
    assert after < before / 2


def test_balance_says_which_lanes_suit_ranks_that_cut_across_them():
    with pytest.warns(UserWarning, match="lanes=8"):
        plait.Loader(clips(80), 40, balance="duration", rank=0, world_size=8)


@pytest.mark.parametrize(("size", "distinct"), [(4, True), ({"both": 4, "c": 2}, ())])
def test_a_finite_mix_may_be_a_source_of_a_mix_by_batch(size, distinct):
    both = plait.mix({"a": pairs(20, 1000), "b": pairs(20, 1000, 100)})
    data = plait.mix({"both": both, "c": pairs(20, 1000, 200)}, per="batch").shuffle()
    assert len(set(column(real(run(loaders(data, size, 2, distinct=distinct), 100))))) == 60


def test_weights_that_make_a_value_too_common_are_refused_at_once():
    sources = {"rich": pairs(500, 10_000).repeat(), "poor": pairs(50, 2, 1000).repeat()}
    loader = plait.Loader(plait.mix(sources, {"rich": 1, "poor": 0}), 16, distinct=True)
    with pytest.raises(plait.DataError, match="'answer' is in"):
        loader.set_weights({"rich": 1, "poor": 1})
    loader.set_weights({"rich": 99, "poor": 1})
    early = plait.Schedule({0: {"rich": 1, "poor": 1}, 10**6: {"rich": 1, "poor": 0}})
    with pytest.raises(plait.DataError, match="'answer' is in"):
        next(iter(plait.Loader(plait.mix(sources, early), 16, distinct=True)))


def test_balance_names_the_replacing_op_that_its_column_comes_after():
    data = pairs(16, 16).map(lambda row: {"text": row["query"]}, on_error="replace").tokenize("bytes")
    with pytest.raises(plait.ConfigError, match='comes after on_error="replace"'):
        next(iter(plait.Loader(data, 4, balance="input_ids")))
