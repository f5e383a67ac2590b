import itertools
import json
import weakref
from collections import Counter

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import plait
from plait import ShuffleBuffer


def take(iterable, n):
    return list(itertools.islice(iterable, n))


def resumed(buffer, iterable):
    state = json.loads(json.dumps(buffer.state_dict()))
    fresh = ShuffleBuffer(iterable, state["size"], state["seed"])
    fresh.load_state_dict(state)
    return fresh


class Cursor:
    """Counts up to `stop`, goes on from wherever it stands, and can say where that is."""

    def __init__(self, stop):
        self.stop, self.at, self.reads = stop, 0, 0

    def __iter__(self):
        while self.at < self.stop:
            self.at += 1
            self.reads += 1
            yield self.at - 1
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@given(st.integers(0, 2500), st.integers(1, 40) | st.integers(1, 3000), st.integers(0, 2**70))
def test_each_item_comes_once_and_never_earlier_than_the_buffer_allows(n, size, seed):
    order = list(ShuffleBuffer(range(n), size, seed))
    assert sorted(order) == list(range(n))
    assert all(item < position + size for position, item in enumerate(order))


def test_any_object_passes_untouched():
    items = [None, None, object(), np.arange(3), {}, StopIteration(), "", 0]
    assert Counter(map(id, ShuffleBuffer(items, 3))) == Counter(map(id, items))


def test_it_has_no_length_or_index_but_is_true():
    buffer = ShuffleBuffer([], 4)
    assert buffer and list(buffer) == []
    with pytest.raises(TypeError):
        len(buffer)
    with pytest.raises(TypeError):
        buffer[0]


def test_a_huge_size_costs_nothing_on_few_items():
    assert sorted(ShuffleBuffer("abc", 10**15)) == ["a", "b", "c"]


def test_an_endless_stream_is_held_only_a_buffer_at_a_time():
    class Item:
        pass

    alive = weakref.WeakSet()

    def endless():
        while True:
            alive.add(item := Item())
            yield item

    held = [len(alive) for _ in itertools.islice(ShuffleBuffer(endless(), 10), 3000)]
    assert max(held) <= 11


def test_the_order_and_state_are_pinned():
    buffer = ShuffleBuffer(range(16), 4, seed=7)
    assert list(buffer) == [0, 3, 4, 1, 6, 5, 2, 8, 11, 7, 13, 14, 12, 10, 9, 15]
    assert list(buffer) == [3, 0, 5, 2, 6, 7, 4, 1, 9, 10, 11, 14, 12, 15, 13, 8]

    state = {
        "version": 1,
        "size": 50,
        "seed": 7,
        "epoch": 2,
        "served": 5000,
        "mark": {"read": 3122, "state": {"at": 3122}},
    }
    buffer = ShuffleBuffer(Cursor(9000), 50, seed=7)
    buffer.set_epoch(2)
    take(buffer, 5000)
    assert buffer.state_dict() == state
    buffer = ShuffleBuffer(Cursor(9000), 50, seed=7)
    buffer.load_state_dict(state)
    assert take(buffer, 6) == [5000, 5032, 5004, 5035, 5037, 5027]


def test_every_seed_and_epoch_has_an_order_of_its_own():
    def order(seed, epoch):
        buffer = ShuffleBuffer(range(50), 10, seed)
        buffer.set_epoch(epoch)
        return tuple(buffer)

    assert len({order(seed, epoch) for seed in range(4) for epoch in range(4)}) == 16
    buffer = ShuffleBuffer(range(50), 10, 3)
    assert [tuple(buffer), tuple(buffer), buffer.epoch] == [order(3, 0), order(3, 1), 2]


@pytest.mark.parametrize(("size", "orders"), [(4, 24), (3, 18), (2, 8)])
def test_all_possible_orders_are_equally_likely(size, orders):
    buffer = ShuffleBuffer(range(4), size)
    counts = np.array(list(Counter(tuple(buffer) for _ in range(100 * orders)).values()))
    assert len(counts) == orders
    assert ((counts - 100) ** 2 / 100).sum() < 2.5 * orders + 5  # chi-squared, past its 99.9th percentile


def test_iterating_after_a_break_carries_on():
    whole = list(ShuffleBuffer(range(30), 5))
    buffer = ShuffleBuffer(iter(range(30)), 5)
    head = take(buffer, 7)
    buffer.set_epoch(0)
    assert head + list(buffer) == whole


def test_an_iterator_that_has_ended_stays_ended():
    items = iter(ShuffleBuffer(range(3), 2))
    assert (len(list(items)), list(items)) == (3, [])


@pytest.mark.parametrize("source", [range, Cursor])
def test_resume_at_every_position_gives_the_same_remainder_and_next_epoch(source):
    buffer = ShuffleBuffer(range(20), 6, seed=1)
    first, second = list(buffer), list(buffer)
    for position in range(21):
        buffer = ShuffleBuffer(source(20), 6, seed=1)
        take(buffer, position)
        buffer = resumed(resumed(buffer, source(20)), source(20))
        assert (list(buffer), list(buffer)) == (first[position:], second)


def test_a_state_saved_after_the_end_starts_the_next_epoch():
    buffer = ShuffleBuffer(range(20), 6)
    list(buffer)
    assert list(resumed(buffer, range(20))) == list(buffer)


@given(st.integers(1, 30) | st.just(1100), st.lists(st.integers(0, 4000), max_size=4), st.integers(0, 9000))
def test_resumes_in_a_row_through_the_iterables_own_state_are_exact(size, stretches, n):
    whole = list(ShuffleBuffer(range(n), size))
    buffer, seen = ShuffleBuffer(Cursor(n), size), []
    for stretch in stretches:
        seen += take(buffer, min(stretch, n - len(seen)))
        buffer = resumed(buffer, Cursor(n))
    assert seen + list(buffer) == whole


def test_a_late_resume_reads_little_and_its_state_is_small():
    buffer = ShuffleBuffer(Cursor(10**9), 200)
    take(buffer, 100_000)
    fresh = resumed(buffer, cursor := Cursor(10**9))
    assert len(json.dumps(buffer.state_dict())) < 150
    assert take(fresh, 100) == take(buffer, 100)
    assert cursor.reads < 4000


@pytest.mark.parametrize("position", [0, 5, 3000])
def test_a_buffer_in_use_can_go_back_to_an_earlier_state(position):
    buffer = ShuffleBuffer(Cursor(5000), 8)
    take(buffer, position)
    state, then = buffer.state_dict(), take(buffer, 1500)
    buffer.load_state_dict(state)
    assert take(buffer, 1500) == then


def test_an_iterable_whose_state_is_not_json_is_replayed():
    class Opaque(Cursor):
        def state_dict(self):
            return {"at": self.at, "generator": np.arange(2)}

    buffer = ShuffleBuffer(Opaque(4000), 8)
    take(buffer, 3000)
    assert list(resumed(buffer, Opaque(4000))) == list(buffer)


@pytest.mark.parametrize("kind", ["loader", "hugging face"])
def test_real_sources_get_the_epoch_and_resume_through_their_own_state(kind):
    def source():
        if kind == "loader":
            return plait.Loader(plait.from_rows({"id": list(range(2400))}).shuffle(), 1, format="python")
        return datasets.Dataset.from_dict({"id": list(range(2400))}).to_iterable_dataset(num_shards=3)

    buffer = ShuffleBuffer(inner := source(), 8)
    buffer.set_epoch(3)
    head = take(buffer, 2200)
    assert inner.epoch == 3 and buffer.state_dict()["mark"]["read"] > 1000
    fresh = resumed(buffer, source())
    tail = list(buffer)
    assert list(fresh) == tail
    fresh.set_epoch(3)
    assert list(fresh) == head + tail
    assert list(fresh) == list(buffer)


def test_a_failed_read_does_not_end_the_epoch_or_lose_an_item():
    class Flaky:
        failed = False

        def __iter__(self):
            yield from range(10)
            if not self.failed:
                self.failed = True
                raise OSError("connection reset")
            yield from range(10, 20)

    buffer, seen = ShuffleBuffer(Flaky(), 4), []
    with pytest.raises(OSError, match="connection reset"):
        seen.extend(buffer)
    assert seen + list(buffer) == list(ShuffleBuffer(range(20), 4))


def test_a_second_epoch_of_a_generator_is_an_error_rather_than_empty():
    buffer = ShuffleBuffer((item for item in range(5)), 2)
    assert len(list(buffer)) == 5
    with pytest.raises(plait.ConfigError, match="only once"):
        list(buffer)


def test_an_iterable_that_has_shrunk_is_refused():
    buffer = ShuffleBuffer(range(50), 4)
    take(buffer, 30)
    with pytest.raises(plait.StateError, match="does not reach"):
        list(resumed(buffer, range(20)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"size": 5}, "size=5.*size=4"),
        ({"seed": 1}, "seed=1.*seed=0"),
        ({"version": 2, "more": 1}, "version 2"),
        ({"served": -1}, "served"),
        ({"epoch": "0"}, "epoch"),
        ({"items": []}, "items"),
        ({"mark": {"read": 99, "state": {}}}, "does not fit"),
        ({"mark": {"read": 4, "state": {}}}, "load_state_dict"),
    ],
)
def test_a_foreign_or_damaged_state_is_refused_and_changes_nothing(change, message):
    buffer = ShuffleBuffer(range(20), 4)
    head = take(buffer, 3)
    with pytest.raises(plait.StateError, match=message):
        buffer.load_state_dict(buffer.state_dict() | change)
    assert head + list(buffer) == list(ShuffleBuffer(range(20), 4))


@pytest.mark.parametrize(
    "arguments", [(None, 4), (5, 4), ([], 0), ([], 0.5), ([], True), ([], None), ([], 4, -1), ([], 4, "a")]
)
def test_wrong_arguments_are_refused_at_once(arguments):
    with pytest.raises(plait.ConfigError):
        ShuffleBuffer(*arguments)
