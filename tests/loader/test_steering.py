"""Weights, skips and schedules in a run under way. Chains of them are in test_steering_properties.py."""

import json

import numpy as np
import pytest
from checker import check, column, documents, loaders, numbered, resumed, run, saved

import plait
from plait import ConfigError, Schedule, StateError

LENGTHS = [3, 0, 9, 1, 20, 5, 7, 2] * 40
KINDS = {"indexed": lambda rows: rows, "streaming": lambda rows: rows.filter(lambda row: True)}


def mixed(kind="indexed", weights=None, **options):
    sources = {name: KINDS[kind](numbered(500, start).shuffle().repeat()) for name, start in (("a", 0), ("b", 1000))}
    return plait.mix(sources, weights or {"a": 3, "b": 1}, label="from", **options)


def packed(length, start=0, index=False, **options):
    rows = documents(LENGTHS, start)
    return (rows.index() if index else rows).shuffle().repeat().pack(length, **options)


def one(dataset, size=8, steps=0, **options):
    (loader,) = loaders(dataset, size, 1, **options)
    run([loader], steps)
    return loader


def shapes(batches):
    return [np.shape(batch["input_ids"]) for batch in batches]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{}, {"method": "random"}, {"per": "batch"}])
@pytest.mark.parametrize(
    "weights", [{"a": 1, "b": 9}, Schedule({0: {"a": 0, "b": 1}, 48: {"a": 1, "b": 0}}, unit="rows")]
)
def test_set_weights_gives_the_batches_of_a_resume_with_those_weights(kind, options, weights):
    loader = one(mixed(kind, **options), steps=3, prefetch=2)
    expected = run(resumed(saved([loader]), mixed(kind, weights, **options), 8, 2), 6)
    loader.set_weights(weights)
    assert check(mixed(kind, **options), 8, count=6, worlds=(3,), state=saved([loader])) == expected
    assert run([loader], 6) == expected != run([one(mixed(kind, **options), steps=3)], 6)


def test_edited_weights_in_the_pipeline_take_over_from_those_that_were_set():
    loader = one(mixed(), steps=2)
    loader.set_weights({"a": 0, "b": 1})
    assert set(column(run(resumed(saved([loader]), mixed(), 8, 1), 3), "from")) == {"b"}
    assert set(column(run(resumed(saved([loader]), mixed(weights={"a": 1, "b": 0}), 8, 1), 3), "from")) == {"a"}


@pytest.mark.slow
def test_a_thousand_changes_of_twenty_weights_fit_in_250_kb_and_resume():
    data = plait.mix({f"source-{number}": numbered(50, 100 * number).shuffle().repeat() for number in range(20)})
    loader, random = one(data, 16), np.random.default_rng(0)
    for step in range(1, 1001):
        loader.seek(10 * step)
        loader.set_weights({f"source-{number}": weight for number, weight in enumerate(random.random(20))})
    assert len(json.dumps(loader.state_dict())) < 250_000
    assert run(resumed(saved([loader]), data, 16, 2), 3) == run([loader], 3)


def test_changes_that_change_nothing_leave_the_state_as_it_was():
    loader = one(mixed(), steps=2)
    before = json.dumps(loader.state_dict())
    loader.set_weights({"a": 6, "b": 2})
    loader.skip(0)
    assert json.dumps(loader.state_dict()) == before
    assert one(packed(Schedule({0: 6})), Schedule({0: 8}), 2).state_dict() == one(packed(6), 8, 2).state_dict()


@pytest.mark.parametrize("call", [lambda loader: loader.skip(1), lambda loader: loader.set_weights({"a": 1, "b": 1})])
def test_ranks_that_did_not_make_the_same_call_cannot_be_joined(call):
    ranks = loaders(mixed(), 8, 2)
    run(ranks, 2)
    call(ranks[0])
    with pytest.raises(StateError, match="same calls of set_weights and skip"):
        resumed(saved(ranks), mixed(), 8, 1)


@pytest.mark.parametrize(
    ("dataset", "weights", "message"),
    [
        (numbered(50), {"a": 1}, "needs a mix"),
        (mixed(), {"a": 1}, "none for .'b'"),
        (mixed(), {"a": 1, "b": 1, "c": 1}, "no such source"),
        (mixed(), {"a": float("nan"), "b": 1}, "finite number"),
        (mixed(), Schedule({0: 4}), "must be a dict"),
        (mixed(), Schedule({0: {"a": 1, "b": 1}, 9: {"a": 2, "b": 1}}, unit="tokens"), 'use unit="rows"'),
        (mixed().filter(bool), {"a": 1, "b": 1}, "pack first, then mix"),
        (plait.mix({"a": numbered(50), "b": numbered(9).repeat()}), {"a": 1, "b": 0}, "Keep some weight"),
    ],
)
def test_weights_that_cannot_hold_are_refused_and_leave_the_loader_as_it_was(dataset, weights, message):
    loader, other = one(dataset, steps=2, prefetch=1), one(dataset, steps=2)
    with pytest.raises(plait.PlaitError, match=message):
        loader.set_weights(weights)
    assert loader.state_dict() == other.state_dict() and run([loader], 3) == run([other], 3)


def test_a_source_that_is_paused_in_a_finite_streaming_mix_changes_its_length():
    loader = one(plait.mix({"a": numbered(8).shuffle_buffer(4), "b": numbered(16, 100)}, {"a": 1, "b": 1}))
    loader.set_weights({"a": 1, "b": 0})
    assert sorted(column(run([loader], 9))) == list(range(8))


@pytest.mark.parametrize("kind", KINDS)
def test_skipped_batches_count_for_no_step_and_no_schedule(kind):
    data = mixed(kind, Schedule({0: {"a": 1, "b": 0}, 4: {"a": 0, "b": 1}}))
    loader, batches = one(data, Schedule({0: 8, 5: 16}), steps=2), []
    loader = resumed(saved([loader]), data, Schedule({0: 8, 5: 16}), 1, steps=6, prefetch=1)[0]
    loader.skip(7)
    loader.skip(3)
    assert (loader.step, len(loader), loader.stats()["skipped_batches"]) == (2, 6, 10)
    batches = list(loader)
    assert [(len(batch["id"]), batch["from"][0]) for batch in batches] == [(8, "a"), (8, "a"), (8, "b"), (16, "b")]
    assert batches[:2] == run([one(mixed(kind, {"a": 1, "b": 0}), steps=12)], 2)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count", [2, 3, 4, 9])
def test_a_skip_goes_on_into_the_next_epoch(kind, count):
    data = KINDS[kind](numbered(38).shuffle())
    plain = [batch for batch in run([one(data)], 30, epochs=4) if batch]
    loader = one(data, steps=2)
    loader.skip(count)
    assert check(data, 8, count=30, epochs=4, worlds=(3,), state=saved([loader])) == plain[2 + count :]


def test_a_skip_before_set_epoch_stays_in_the_old_epoch():
    loader, other = one(mixed(), steps=2), one(mixed())
    loader.skip(5)
    for each in loader, other:
        each.set_epoch(1)
    expected = run([other], 2, epochs=2)
    assert run([loader], 2, epochs=2) == expected and loader.step == 4
    loader.seek(2)
    assert run([loader], 2, epochs=2) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"index": True}, {"index": True, "labels": "next", "boundaries": True}, {"overflow": "truncate"}]
    + [{"method": "best_fit", "overflow": overflow, "labels": "next"} for overflow in ("split", "drop")],
)
def test_a_length_and_a_batch_size_on_a_schedule_keep_the_promise(options):
    length = Schedule({0: 6, 2: 13, 5: 30})
    data = plait.mix({"a": packed(length, **options), "b": packed(length, 500, **options)}, {"a": 2, "b": 1})
    batches = check(data, Schedule({0: 8, 4: 16}), count=7, worlds=(3, 8), lanes=4)
    assert shapes(batches) == [(8, 6)] * 2 + [(8, 13)] * 2 + [(16, 13)] + [(16, 30)] * 2


def test_next_labels_go_on_across_a_change_of_length():
    for index in False, True:
        batches = run([one(packed(Schedule({0: 6, 3: 13}), index=index, labels="next"), 1)], 6)
        ids, labels = (sum(column(batches, name), []) for name in ("input_ids", "labels"))  # noqa: RUF017
        assert ids[1:] == labels[:-1]


def test_lanes_that_are_cut_by_tokens_repeat_none_within_a_pass_across_a_change_of_length():
    data = documents([8] * 320).index().shuffle().repeat().pack(Schedule({0: 4, 10: 12}))
    loader = one(data, 16)
    tokens = [token for row in column(run([loader], 20), "input_ids") for token in row]
    assert len(set(tokens)) == len(tokens) == 8 * 320 and loader.stats()["sources"]["data"]["passes"] == 1


@pytest.mark.parametrize("index", [False, True])
def test_another_length_is_refused_with_the_schedule_that_works(index):
    state = saved([one(packed(6, index=index), steps=3)])
    for length in 12, Schedule({0: 6, 2: 12}):
        with pytest.raises(StateError, match=r"plait.Schedule\(\{0: 6, 3: 12\}\)"):
            resumed(state, packed(length, index=index), 8, 1)
    ranks = resumed(state, packed(Schedule({0: 6, 3: 12}), index=index), 8, 1)
    assert shapes(run(ranks, 2)) == [(8, 12)] * 2
    for length in 6, 24:
        with pytest.raises(StateError, match=rf"plait.Schedule\(\{{0: 6, 3: 12, 5: {length}\}}\)"):
            resumed(saved(ranks), packed(length, index=index), 8, 1)


@pytest.mark.parametrize(
    ("unit", "count"), [("rows", 100 * 16), ("tokens", 100 * 16 * 6), ("tokens", 99 * 16 * 6 + 49)]
)
def test_an_anneal_stays_in_place_when_the_batch_is_halved(unit, count):
    weights = Schedule({0: {"a": 1, "b": 0}, count: {"a": 0, "b": 1}}, unit=unit)
    data = plait.mix({"a": packed(6, index=True), "b": packed(6, 500, index=True)}, weights, label="from")
    ranks = resumed(saved([one(data, 16, 40, lanes=8)]), data, 8, 2)
    assert column(run(ranks, 125), "from").index("b") == (100 - 40) * 16


def test_schedules_in_tokens_follow_each_other():
    length, size = Schedule({0: 4, 64: 8, 1e3: 16}, unit="tokens"), Schedule({0: 4, 150: 8}, unit="tokens")
    served = 0
    for rows, tokens in shapes(run([one(packed(length), size)], 30)):
        assert (rows, tokens) == (4 if served < 150 else 8, 4 if served < 64 else 8 if served < 1000 else 16)
        served += rows * tokens
    assert served > 1000


LONGER = Schedule({0: 6, 3: 12})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: packed(LONGER).shuffle_buffer(9), "Put it before pack"),
        (lambda: packed(LONGER).group_by_length(), "Put it before pack"),
        (lambda: documents(LENGTHS).pack(LONGER).cache("unused"), "Put cache.. before pack"),
        (lambda: packed(Schedule({0: 6, 3: 4}), method="best_fit"), "can shrink only"),
        (lambda: one(plait.mix({"a": documents(LENGTHS).index().pack(LONGER)}, {"a": 1})), "repeat.. before pack"),
        (lambda: documents(LENGTHS).index().pack(LONGER, overflow="drop"), 'only with overflow="split"'),
        (lambda: one(packed(LONGER, index=True).filter(bool)), "Filter before index"),
        (lambda: plait.mix({"a": packed(LONGER), "b": packed(6)}, {"a": 1, "b": 1}), "pack 'b' with the same"),
        (lambda: packed(LONGER).head(4), "Only a Loader"),
        (lambda: packed({0: 6}), "goes in plait.Schedule"),
        (lambda: packed(Schedule({0: {"a": 1}})), "length must be a whole number"),
        (lambda: Schedule({0: 4, 1: {"a": 1}}), "all numbers"),
        (lambda: Schedule({0: 4}, unit="token"), "Did you mean 'tokens'"),
        (lambda: one(mixed(), Schedule({0: 8, 4: 12}), lanes=8), "must divide the global batch size, 12"),
        (lambda: plait.Loader(mixed(), Schedule({0: 8, 4: 9}), rank=0, world_size=2), "9 rows does not divide"),
        (lambda: one(mixed(), Schedule({0: 8, 99: 16}, unit="tokens")), 'use unit="rows"'),
        (lambda: one(numbered(20), Schedule({0: 8, 99: 16}, unit="rows")), 'Pass last="drop"'),
    ],
)
def test_a_schedule_that_cannot_hold_is_refused_at_once(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


def test_a_schedule_in_rows_counts_only_the_batches_that_are_served():
    loader = one(numbered(20), Schedule({0: 8, 30: 4}, unit="rows"), last="drop")
    assert [len(batch["id"]) for batch in run([loader], 10, epochs=3) if batch] == [8, 8, 8, 8, 4, 4, 4, 4]


@pytest.mark.parametrize("method", ["concat", "best_fit"])
def test_a_mix_s_label_gives_each_packed_token_its_source(method):
    data = plait.mix({"z": documents(LENGTHS[:16]), "m": documents(LENGTHS[:16], 500)}, label="from")
    batches = check(data.pack(7, method=method, columns=["from", "input_ids"], pad_id=0), 4, count=9, worlds=(3,))
    pairs = zip(*(np.ravel(column(batches, name)).tolist() for name in ("input_ids", "from")), strict=True)
    assert {("m" if token > 500_000 else "z", number) for token, number in pairs if token} == {("m", 0), ("z", 1)}


@pytest.mark.parametrize(
    ("weights", "message"),
    [("tokens", "takes a dict"), ({"a": 1e308, "b": 1e308}, "scale them down"), ({"a": np.array(1), "b": 1}, "float")],
)
def test_weights_that_cannot_be_set_say_why(weights, message):
    with pytest.raises(ConfigError, match=message):
        one(mixed()).set_weights(weights)


def test_no_schedule_is_advised_where_it_would_be_refused():
    state = saved([one(packed(16, method="best_fit"), steps=2)])
    with pytest.raises(StateError, match=r"must keep its length.*can shrink only"):
        one(packed(8, method="best_fit")).load_state_dict(state)
    with pytest.raises(ConfigError, match="67,108,864 tokens at most"):
        packed(2**70)
