import json
import re
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import plait
from plait import PromptPool

SAMPLE = Path(__file__).parents[1] / "samples" / "pool-v1.json"


def numbered(count, first=0):
    return plait.from_rows([{"id": n, "text": "word " * (1 + n % 4)} for n in range(first, first + count)])


def values(rows, name="_row"):
    return [row[name] for row in rows]


def restarted(pool, data, **options):
    new = PromptPool(data, **options)
    new.load_state_dict(json.loads(json.dumps(pool.state_dict())))
    return new


def two_sources(*weights, **options):
    return plait.mix({"a": numbered(10), "b": numbered(20, 10)}, *weights, **options)


def written(folder, suffix):
    rows = list(numbered(30))
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), folder / "a.parquet", row_group_size=4)
    else:
        (folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return plait.read(folder / f"a.{suffix}")


def is_odd(row):
    return row["id"] % 2


def with_noise(row, rng):
    return {**row, "noise": rng.random()}


PIPELINES = {
    "jsonl": lambda folder: written(folder, "jsonl"),
    "shuffled blocks": lambda folder: written(folder, "parquet").shuffle(window=8),
    "map": lambda folder: written(folder, "jsonl").map(lambda row: {"id": row["id"], "twice": 2 * row["id"]}).shuffle(),
    "filter": lambda folder: written(folder, "parquet").shuffle().tokenize("bytes").filter(is_odd),
    "index": lambda _: numbered(30).filter(pc.field("id") > 3).tokenize("bytes").index().shuffle(),
    "range": lambda _: numbered(30).skip(3).take(20).select_columns("id").shuffle_buffer(7),
    "exclude": lambda folder: written(folder, "jsonl").exclude(rows={"a.jsonl": [0, 7]}).shuffle(),
    "split": lambda _: numbered(40).split({"train": 0.7, "val": 0.3})["train"].shuffle(),
    "cache": lambda folder: numbered(30).filter(is_odd).cache(folder / "cache").shuffle(),
    "map-style": lambda _: plait.from_rows(MapStyle()).shuffle(),
    "mix": lambda _: two_sources(label="source"),
    "weighted mix": lambda _: two_sources({"a": 0.9, "b": 0.1}, method="random").shuffle(),
    "filtered mix": lambda _: two_sources().filter(is_odd).shuffle(),
    "paused source": lambda _: two_sources({"a": 0, "b": 1}),
    "mix of filters": lambda _: plait.mix({"a": numbered(10).filter(is_odd), "b": numbered(9, 10)}).shuffle(),
    "mix by tokens": lambda _: plait.mix(
        {"a": numbered(10).tokenize("bytes"), "b": numbered(20, 10).tokenize("bytes")}, {"a": 1, "b": 1}, by="tokens"
    ).shuffle(),
}


class MapStyle:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return {"id": index}


@pytest.mark.parametrize("name", PIPELINES)
def test_each_pass_has_the_datasets_rows_once_and_a_row_keeps_its_number(name, tmp_path):
    data = PIPELINES[name](tmp_path)
    expected = sorted(data, key=lambda row: row["id"])
    pool, size, served = PromptPool(data, seed=3), len(expected), []
    assert len(pool) == size
    while len(served) < 3 * size:
        served += (rows := pool.take(7))
        pool.done(values(rows, "_ticket"))
        pool = restarted(pool, data, seed=3)
    assert served == PromptPool(data, seed=3).take(len(served))
    assert served == [{**expected[row["_row"]], "_row": row["_row"], "_ticket": n} for n, row in enumerate(served)]
    passes = [values(served[start : start + size]) for start in (0, size, 2 * size)]
    assert all(sorted(each) == list(range(size)) for each in passes)
    assert (passes[0] != passes[1]) == ("shuffle" in data.explain())


def test_the_first_pass_has_the_datasets_order_and_the_seed_changes_a_shuffle():
    data = two_sources({"a": 3, "b": 1}).shuffle()
    assert values(PromptPool(data).take(30), "id") == values(data, "id")
    assert values(PromptPool(data, seed=1).take(30), "id") != values(data, "id")


def test_only_the_rows_that_are_taken_are_mapped():
    calls = []
    pool = PromptPool(numbered(5000).shuffle().map(lambda row: calls.append(row["id"]) or row))
    pool.set_weights(dict.fromkeys(range(4000), 0))
    assert values(pool.take(10)) == calls


def test_a_ticket_comes_again_with_the_same_random_values_and_a_new_pass_with_others():
    data = numbered(2).map(with_noise, with_rng=True)
    pool = PromptPool(data)
    rows = pool.take(5)
    pool.requeue(np.array([2, 0]))
    assert pool.take(2) == [rows[2], rows[0]] and restarted(pool, data).take(5) == rows
    assert len(set(values(rows, "noise"))) == 5


SOME = st.lists(st.integers(0, 50), max_size=4)
CALLS = st.one_of(
    st.tuples(st.just("take"), st.integers(0, 12)),
    st.tuples(st.sampled_from(["done", "requeue"]), SOME),
    st.tuples(st.just("weigh"), st.dictionaries(st.integers(0, 7), st.sampled_from([0, 0, 1e-9, 0.1, 0.5, 1]))),
    st.tuples(st.sampled_from(["save", "kill"]), st.none()),
)


@settings(max_examples=40)
@given(st.lists(CALLS, min_size=5, max_size=25), st.integers(1, 8), st.booleans())
def test_through_any_calls_and_kills_each_ticket_is_finished_once_and_no_prompt_is_lost(calls, size, shuffled):
    """One pool is killed, and goes back to its last save. Its twin is given that state, and the same calls."""
    data = numbered(size).shuffle() if shuffled else numbered(size)
    pool, twin = PromptPool(data), PromptPool(data)
    rows, finished, queue, weights = [], [], [], [1] * size  # `rows` has each ticket's
    saved = json.dumps([pool.state_dict(), rows, finished, weights])
    for call, argument in calls:
        unfinished = [ticket for ticket in range(len(rows)) if ticket not in finished]
        if call == "take" and argument > len(queue) and not any(weights):
            with pytest.raises(plait.ConfigError, match="every weight is 0"):
                pool.take(argument)
        elif call == "take":
            taken, again = pool.take(argument), queue[:argument]
            new, queue = taken[len(again) :], queue[argument:]
            assert values(taken, "_ticket") == [*again, *range(len(rows), len(rows) + argument - len(again))]
            rows += values(new)
            assert all(row["id"] == row["_row"] == rows[row["_ticket"]] for row in taken)
            assert all(weights[row] for row in values(new)) and taken == twin.take(argument)
        elif call in ("done", "requeue"):
            tickets = list(dict.fromkeys(unfinished[at % len(unfinished)] for at in argument if unfinished))
            for each in pool, twin:
                getattr(each, call)(tickets)
            finished += tickets if call == "done" else []
            queue = [ticket for ticket in dict.fromkeys(queue + tickets) if ticket not in finished]
        elif call == "weigh":
            changes = {row % size: weight for row, weight in argument.items()}
            weights = [changes.get(row, weight) for row, weight in enumerate(weights)]
            for each in pool, twin:
                each.set_weights(changes)
        elif call == "save":
            saved = json.dumps([pool.state_dict(), rows, finished, weights])
        else:
            (state, rows, finished, weights), pool = json.loads(saved), PromptPool(data)
            queue = [ticket for ticket in range(len(rows)) if ticket not in finished]
            for each in pool, twin:
                each.load_state_dict(state)
        servings = [(pass_, row) for _, pass_, row in pool.state_dict()["open"]]
        assert len(set(servings)) == len(servings)  # no row is out twice in one pass

    pool = restarted(pool, data)
    rest = values(pool.take(len(rows) - len(finished)), "_ticket")
    assert sorted(finished + rest) == list(range(len(rows)))
    for ticket in finished:
        with pytest.raises(plait.ConfigError, match="done already"):
            pool.done([ticket])


@settings(max_examples=25)
@given(st.lists(st.integers(1, 40), min_size=3, max_size=8), st.sets(st.integers(0, 39), min_size=1), st.booleans())
def test_rows_of_weight_1_come_once_in_every_pass_whatever_the_others_weigh(counts, live, is_tiny):
    data, served = numbered(40).shuffle(), []
    pool = PromptPool(data)
    pool.set_weights({row: 1e-20 if is_tiny else 0 for row in range(40) if row not in live})
    for count in counts:
        served += values(rows := pool.take(count))
        pool.done(values(rows, "_ticket"))
        pool = restarted(pool, data) if count % 2 else pool
    for start in range(0, len(served), len(live)):
        one_pass = served[start : start + len(live)]
        assert len(set(one_pass)) == len(one_pass) and set(one_pass) <= live


@pytest.mark.parametrize(
    ("scale", "at_once"), [(1, 30), (1, 3000), (0.2, 30), (0.2, 3000), (1e-12, 100), (1e-30, 3000)]
)
def test_served_shares_follow_the_weights(scale, at_once):
    weights, random = np.tile([1, 0.5, 0.25, 0.05, 0], 8), np.random.default_rng(0)
    pool, served = PromptPool(numbered(40).shuffle()), []
    pool.set_weights(dict(enumerate(scale * weights)))
    while len(served) < 6000:
        served += (rows := values(pool.take(at_once)))
        pool.set_weights({row: scale * weights[row] * random.uniform(0.99, 1) for row in rows})
    expected = len(served) * weights / weights.sum()
    counts = np.bincount(served, minlength=40)
    assert (abs(counts - expected) <= 4 * expected**0.5).all()
    assert counts.reshape(8, 5).sum(0) == pytest.approx(expected.reshape(8, 5).sum(0), abs=90)


def test_the_smallest_weight_does_not_retire_a_row_and_a_retired_one_can_come_back():
    pool = PromptPool(numbered(3))
    pool.set_weights({0: 0, 1: 5e-324, 2: 0})
    assert values(restarted(pool, numbered(3)).take(3)) == values(pool.take(3)) == [1, 1, 1]
    pool.set_weights({2: 1})
    assert values(pool.take(2)) == [2, 2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda pool: pool.done([1, 9]), "Ticket 9 is unknown"),
        (lambda pool: pool.done([1, 0]), "Ticket 0 is done already"),
        (lambda pool: pool.done([1, 1]), "given 2 times"),
        (lambda pool: pool.done(1), "a list of tickets"),
        (lambda pool: pool.done([{"_ticket": 1}]), "_ticket must be a whole number"),
        (lambda pool: pool.requeue([1, 0]), "Ticket 0 is done already"),
        (lambda pool: pool.requeue([1, 9]), "Ticket 9 is unknown"),
        *((lambda pool, w=w: pool.set_weights({0: 1, 1: w}), "row 1 must be") for w in (-0.1, 1.1, np.nan, "1", None)),
        (lambda pool: pool.set_weights({0: 1, 4: 1}), "no row 4"),
        (lambda pool: pool.set_weights({-1: 1}), "A row must be"),
        (lambda pool: pool.set_weights([1, 1]), "a dict"),
        (lambda pool: pool.take(-1), "n must be"),
        (lambda pool: pool.take(2), "every weight is 0, and the queue has 1"),
    ],
)
def test_a_bad_call_is_refused_and_changes_nothing(call, message):
    pool = PromptPool(numbered(4))
    pool.take(3)
    pool.done([0])
    pool.requeue([2])
    pool.set_weights(dict.fromkeys(range(4), 0))
    before = pool.state_dict()
    with pytest.raises(plait.ConfigError, match=message):
        call(pool)
    assert pool.state_dict() == before and values(pool.take(1), "_ticket") == [2]


def test_a_row_that_fails_is_named_and_its_take_loses_nothing(tmp_path):
    broken = {4}
    pool = PromptPool(written(tmp_path, "jsonl").map(lambda row: 1 / 0 if row["id"] in broken else row))
    pool.requeue(values(pool.take(2), "_ticket"))
    with pytest.raises(plait.PlaitError, match=r"a\.jsonl.*5.*ZeroDivisionError"):
        pool.take(6)
    broken.clear()
    assert values(rows := pool.take(6)) == values(rows, "_ticket") == list(range(6))


@pytest.mark.parametrize("threads", [0, 2])
def test_following_the_errors_retires_the_rows_that_always_fail_and_no_others(threads):
    def checked(row):
        return 1 / 0 if row["id"] in (3, 21) else row

    pool = PromptPool(two_sources().filter(is_odd).shuffle().map(checked, threads=threads))
    for _ in range(2):
        with pytest.raises(plait.PlaitError, match="ZeroDivisionError") as caught:
            pool.take(15)
        assert isinstance(caught.value.__cause__, ZeroDivisionError)
        pool.set_weights({int(re.search(r"set_weights\({(\d+): 0}\)", str(caught.value))[1]): 0})
    assert sorted(values(pool.take(13), "id")) == [n for n in range(1, 30, 2) if n not in (3, 21)]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: numbered(4).repeat(), "Leave out repeat"),
        (lambda: numbered(4).repeat(2), r"repeat\(2\)"),
        (lambda: numbered(4).filter(lambda row: False), "has none"),
        (lambda: numbered(4).take(0), "has none"),
        (lambda: numbered(4).map(dict, on_error="replace"), "replace"),
        (lambda: two_sources(plait.Schedule({0: {"a": 1, "b": 1}, 5: {"a": 1, "b": 2}})), "Schedule"),
        (lambda: two_sources(per="batch"), "batch"),
        (lambda: [{"id": 0}], "from_rows"),
    ],
)
def test_data_that_cannot_be_a_pool_is_refused(data, message):
    with pytest.raises(plait.ConfigError, match=message):
        PromptPool(data())


@pytest.mark.parametrize(
    "data",
    [
        lambda: plait.from_iterable(lambda: [{"id": 0}, {"id": 1}]),
        lambda: numbered(4).tokenize("bytes").pack(8, pad_id=0),
        lambda: two_sources({"a": 1, "b": 1}, until="first"),
        lambda: numbered(40).map(with_noise, with_rng=True).filter(lambda row: row["noise"] < 0.5),
    ],
)
def test_rows_without_lasting_numbers_are_refused_until_they_are_cached(data, tmp_path):
    with pytest.raises(plait.ConfigError, match=r"cache\(\)"):
        PromptPool(data())
    cached = data().cache(tmp_path / "cache")
    rows = PromptPool(cached).take(len(cached))
    assert rows == [{**row, "_row": n, "_ticket": n} for n, row in enumerate(cached)]


@pytest.mark.parametrize("name", ["_row", "_ticket"])
def test_a_column_of_the_pools_own_name_is_refused_until_it_is_renamed(name):
    for data in plait.from_rows({name: [7]}), numbered(1).map(lambda row: {name: 7}):
        with pytest.raises(plait.ConfigError, match="rename_columns"):
            PromptPool(data).take(1)
        assert PromptPool(data.rename_columns({name: "old"})).take(1) == [{"old": 7, "_row": 0, "_ticket": 0}]


@pytest.mark.parametrize(
    ("then", "now"),
    [
        (lambda: numbered(6), lambda: numbered(6, 1)),
        (lambda: numbered(6).take(3), lambda: numbered(6).skip(3)),
        (lambda: numbered(6), lambda: numbered(6).shuffle()),
        (lambda: numbered(6).filter(is_odd), lambda: numbered(6).filter(lambda row: not is_odd(row))),
        (lambda: two_sources({"a": 1, "b": 1}), lambda: two_sources({"a": 1, "b": 2})),
    ],
)
def test_a_state_of_other_data_is_refused(then, now):
    with pytest.raises(plait.StateError, match="other data"):
        restarted(PromptPool(then()), now())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2"),
        ({"seed": 1}, "seed=1"),
        ({"turns": 5}, "damaged"),
        ({"pass": -1}, "damaged"),
        ({"next_ticket": 1}, "damaged"),
        ({"open": [[0, 0, 4]]}, "damaged"),
        ({"open": [[0, 0]]}, "damaged"),
        ({"weighted": "AQ=="}, "damaged"),
        ({"weights": "AAAAQA=="}, "damaged"),
        ({"weights": "AA=="}, "damaged"),
        (None, "not a PromptPool's"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(change, message):
    old, pool = PromptPool(numbered(4)), PromptPool(numbered(4))
    old.take(2)
    old.set_weights({1: 0.5})
    with pytest.raises(plait.StateError, match=message):
        pool.load_state_dict({**old.state_dict(), **change} if change else plait.Loader(numbered(4), 2).state_dict())
    assert pool.state_dict() == PromptPool(numbered(4)).state_dict()


def sample_data():
    return plait.mix({"a": numbered(10).filter(is_odd), "b": numbered(9, 10)}).shuffle()


def test_a_state_of_version_1_goes_on_with_the_same_rows():
    sample, pool = json.loads(SAMPLE.read_text()), PromptPool(sample_data(), seed=5)
    pool.load_state_dict(sample["state"])
    assert pool.state_dict() == sample["state"]
    assert [[row["_ticket"], row["_row"], row["id"]] for row in pool.take(30)] == sample["next"]
    pool.set_weights({row: (1 + row) * 1e-6 for row in range(14)})
    assert values(pool.take(20)) == sample["with tiny weights"]


def test_a_weight_takes_under_6_bytes_of_a_state():
    pool = PromptPool(plait.from_rows({"id": np.arange(20_000)}))
    assert len(json.dumps(pool.state_dict())) < 400
    pool.set_weights(dict(zip(range(0, 20_000, 2), np.random.default_rng(0).random(10_000), strict=True)))
    assert len(json.dumps(pool.state_dict())) < 60_000


def test_threads_may_take_finish_requeue_weigh_and_save_at_once():
    pool = PromptPool(numbered(50).shuffle())

    def work(_):
        finished = []
        for _ in range(40):
            first, *rest = pool.take(4)
            pool.requeue([first["_ticket"]])
            pool.set_weights({first["_row"]: 1})
            pool.done(values(rest, "_ticket"))
            assert len(pool.state_dict()["open"]) <= 16
            finished += rest
        return finished

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            rows = [row for finished in threads.map(work, range(4)) for row in finished]
    finally:
        sys.setswitchinterval(interval)
    rows += pool.take(len(pool.state_dict()["open"]))
    assert sorted(rows, key=lambda row: row["_ticket"]) == PromptPool(numbered(50).shuffle()).take(len(rows))
    assert set(Counter(values(rows)).values()) == {9, 10}
