"""from_rows and from_iterable."""

import json
import sqlite3
from datetime import date, datetime
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
from checker import check, column, loaders, numbered, resumed, run, saved

import plait

ROWS = [{"id": 1, "text": "one"}, {"id": 2, "text": None}]


class Squares:
    def __init__(self):
        self.asked = []

    def __len__(self):
        return 48

    def __getitem__(self, index):
        self.asked.append(index)
        return {"id": index, "pair": np.array([index, index**2])}


class Counting:
    """An iterable with a state of its own."""

    def __init__(self, made):
        self.made, self.at = made, 0

    def __iter__(self):
        while self.at < 2000:
            self.made.append(self.at)
            self.at += 1
            yield {"id": self.at - 1}

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@pytest.mark.parametrize(
    "rows",
    [
        ROWS,
        iter(ROWS),
        [ROWS[0], {"id": 2}],
        {"id": np.array([1, 2]), "text": ["one", None]},
        pa.Table.from_pylist(ROWS),
    ],
)
def test_from_rows_takes_dicts_columns_and_tables(rows):
    assert list(plait.from_rows(rows)) == ROWS


def test_a_masked_value_is_missing():
    assert list(plait.from_rows({"x": np.ma.array([1, 2], mask=[0, 1])})) == [{"x": 1}, {"x": None}]


@pytest.mark.slow
def test_from_rows_takes_a_hugging_face_dataset_with_its_selection():
    import datasets

    assert list(plait.from_rows(datasets.Dataset.from_list(ROWS).select([1, 0]))) == ROWS[::-1]


def test_a_map_style_dataset_is_asked_only_for_this_rank_s_rows():
    squares = Squares()
    batches = list(plait.Loader(plait.from_rows(squares).shuffle(), 24, rank=1, world_size=4))
    assert sorted(squares.asked) == sorted(column(batches))
    assert len(squares.asked) == 12
    assert batches[0]["pair"].shape == (6, 2)
    check(plait.from_rows(squares).shuffle(), 24)


def test_rows_in_memory_are_known_by_their_values():
    table = pa.table({"id": range(3000), "ids": [[1, None], None, []] * 1000, "meta": [{"a": "x"}, None] * 1500})
    chunked = pa.concat_tables([pa.concat_tables([table, table]).slice(3000, 7), table.slice(7)])
    state = plait.Loader(plait.from_rows(table), 2).state_dict()
    plait.Loader(plait.from_rows(chunked), 2).load_state_dict(state)
    for name, values in ("ids", [[1], None, [None]] * 1000), ("meta", [{"a": "y"}, None] * 1500):
        edited = table.set_column(table.schema.get_field_index(name), name, pa.array(values))
        with pytest.raises(plait.StateError, match="has changed"):
            plait.Loader(plait.from_rows(edited), 2).load_state_dict(state)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("data.jsonl", "use read"),
        ([1, 2], "row 1"),
        ({"a": [1], "b": [1, 2]}, "differ in length"),
        ({"a": "text"}, "list of values"),
        ({"a": ["text", b"bytes"]}, "row 2"),
        ({"a": [date(2020, 1, 1), datetime(2020, 1, 1, 12)]}, "row 2"),
        ([{"a": 1}, {"a": 2}, {"a": "three"}], "row 3: 'three' in column 'a'"),
    ],
)
def test_bad_rows_are_refused(rows, message):
    with pytest.raises(plait.PlaitError, match=message):
        plait.from_rows(rows)


@pytest.mark.slow
def test_a_generator_keeps_the_promise():
    dataset = plait.from_iterable(lambda: ({"id": number} for number in range(70)))
    assert column(check(dataset, 24, epochs=2)) == [*range(70)] * 2
    assert column(check(dataset.skip(10).take(30).skip(5), 24)) == list(range(15, 40))
    assert sorted(column(check(dataset.shuffle_buffer(32), 24))) == list(range(70))
    rows = column(check(dataset.take(48).repeat(), 24, lanes=4))
    assert sorted(rows[:48]) == list(range(48))
    check(plait.mix({"a": dataset.repeat(), "b": numbered(50).shuffle().repeat()}, {"a": 1, "b": 1}), 24)


def test_a_database_cursor_is_read(tmp_path):
    with sqlite3.connect(tmp_path / "db") as database:
        database.execute("create table rows (id)")
        database.executemany("insert into rows values (?)", [(number,) for number in range(50)])

    def rows():
        return ({"id": number} for (number,) in sqlite3.connect(tmp_path / "db").execute("select id from rows"))

    assert column(check(plait.from_iterable(rows), 24)) == list(range(50))


@pytest.mark.parametrize("shared", [False, True])
def test_an_iterable_s_own_state_saves_the_replay(shared):
    made = []
    one = Counting(made)
    dataset = plait.from_iterable(lambda: one if shared else Counting(made)).shuffle_buffer(20).repeat()
    ranks = loaders(dataset, 100, 1)
    run(ranks, 15)
    state, expected = saved(ranks), run(ranks, 10)
    made.clear()
    assert run(resumed(state, dataset, 100, 1), 10) == expected
    assert made[0] > 1200
    assert sorted(column(expected[5:])) == list(range(500))


@pytest.mark.slow
def test_a_hugging_face_stream_resumes_exactly():
    import datasets

    stream = datasets.Dataset.from_dict({"id": range(900)}).to_iterable_dataset(num_shards=3)
    dataset = plait.from_iterable(lambda: stream).repeat(2)
    first = plait.Loader(dataset, 100, prefetch=0)
    head = column(islice(first, 6))
    second = plait.Loader(dataset, 100)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert head + column(second) == [*range(900)] * 2


def test_a_generator_that_reuses_its_dict_loses_nothing():
    def rows():
        row = {}
        for row["id"] in range(20):
            yield row

    assert column(plait.Loader(plait.from_iterable(rows), 5)) == list(range(20))


def test_faults_of_an_iterable_are_named():
    def broken():
        yield {"id": 0}
        raise OSError("cut off")

    with pytest.raises(plait.PlaitError, match=r"from_iterable\(broken\), row 2: OSError: cut off"):
        list(plait.from_iterable(broken))
    used = iter([{"id": 0}])
    with pytest.raises(plait.ConfigError, match="used up"):
        list(plait.from_iterable(lambda: used).repeat(2))
    with pytest.raises(plait.ConfigError, match="function"):
        plait.from_iterable([{"id": 0}])
    with pytest.raises(plait.ConfigError, match="Give weights"):
        plait.mix({"a": plait.from_iterable(list)})


def test_rows_given_to_the_dataset_class_itself_are_refused():
    with pytest.raises(plait.ConfigError, match="from_rows"):
        plait.Dataset([{"text": "one"}])
