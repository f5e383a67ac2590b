"""A loader measures small sources by itself, and then plans without reading."""

import json
import random
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from checker import check, cursors_of, documents, history_of, loaders, resumed, run, saved

import plait

LENGTHS = [3, 9, 1, 20, 5, 7, 2, 4] * 25


class Calls:
    """Counts the rows that a function is called on. The count is kept where no digest of the function sees it."""

    def __init__(self, folder):
        self.path = str(folder / "calls")
        self.taken()

    def __call__(self, row):
        with open(self.path, "ab") as file:
            file.write(b".")
        return row

    def taken(self):
        with open(self.path, "a+b") as file:
            count = file.tell()
            file.truncate(0)
        return count


@pytest.fixture
def calls(tmp_path):
    return Calls(tmp_path)


def is_measured(loader):
    next(iter(loader))
    return any("measured" in chain for chain in history_of(loader.state_dict())["chains"])


def kept(row):
    return row["id"] % 3


NEEDS = {
    "concat": lambda rows: rows.repeat().pack(32),
    "finite concat": lambda rows: rows.pack(4, pad_id=0),
    "mixed, concat": lambda rows: plait.mix({"a": rows.repeat(), "b": rows.repeat()}, {"a": 2, "b": 1}).pack(4),
    "first to end": lambda rows: plait.mix(
        {"a": rows.filter(kept), "b": rows}, {"a": 2, "b": 1}, until="first"
    ).repeat(),
    "best fit": lambda rows: rows.repeat().pack(32, method="best_fit", labels="next", boundaries=True),
    "finite best fit": lambda rows: rows.pack(32, method="best_fit"),
    "pack, then repeat": lambda rows: rows.pack(32, method="best_fit").repeat(),
    "repeated filter": lambda rows: rows.repeat().filter(kept),
    "grouped": lambda rows: rows.group_by_length(batches=4),
    "by tokens": lambda rows: plait.mix({"a": rows.repeat(), "b": rows.repeat()}, {"a": 2, "b": 1}, by="tokens"),
    "ops between mix and pack": lambda rows: (
        plait.mix({"a": rows, "b": rows}, label="n").filter(lambda row: row["n"] == "a" or kept(row)).pack(32, pad_id=0)
    ),
}


@pytest.mark.parametrize("name", NEEDS)
def test_measured_pipelines_keep_the_promise(name):
    check(
        NEEDS[name](documents(LENGTHS).shuffle(window=40).map(dict)), 24, count=4, epochs=2, worlds=(3, 8), lanes=None
    )


@pytest.mark.parametrize("window", [None, 1000])
@pytest.mark.parametrize("method", ["concat", "best_fit"])
def test_lanes_that_are_dealt_tokens_keep_the_promise(method, window):
    data = documents(LENGTHS * 15).shuffle(window=window).repeat().pack(16, method=method, overflow="truncate")
    check(data, 600, count=4, worlds=(3, 8), lanes=12)


@pytest.mark.parametrize("name", NEEDS)
def test_a_rank_does_only_its_share_and_seeks_without_reading(name, calls):
    data = NEEDS[name](documents(LENGTHS * 30).shuffle().map(calls))
    options = {"last": "drop", "prefetch": 0, "steps": 8}
    assert is_measured(plait.Loader(data, 64, **options))
    whole, one = plait.Loader(data, 64, **options), plait.Loader(data, 64, rank=0, world_size=8, **options)
    counts = []
    for loader in whole, one:
        loader.seek(0)
        calls.taken()
        loader.seek(7)
        assert calls.taken() == 0
        loader.seek(0)
        assert len(list(loader)) == 8
        counts.append(calls.taken())
    assert counts[1] <= 1.3 * counts[0] / 8


def test_the_pieces_of_long_documents_mostly_go_to_one_rank(calls):
    data = documents(LENGTHS * 20).shuffle().map(calls).pack(4, method="best_fit")
    for rank in 0, 5:
        loader = plait.Loader(data, 64, rank=rank, world_size=8, last="drop")
        assert len(loader) > 99
        calls.taken()
        list(loader)
        assert calls.taken() < 1.3 * 20 * len(LENGTHS) / 8


@pytest.mark.parametrize("change", ["nothing", "exclude", "length", "batch size"])
def test_groups_that_are_served_side_by_side_give_each_token_once_through_any_change(change):
    def data(length=4, excluded=()):
        rows = documents(LENGTHS * 20).exclude(rows={"from_rows": list(excluded)})
        return rows.shuffle().map(dict).pack(length, method="best_fit")

    def tokens(loader, steps=None):
        pieces = [piece for _ in islice(loader, steps) for piece in loader.trace()]
        return [(piece["row"], at) for piece in pieces for at in range(piece["start"], piece["stop"])]

    excluded = range(0, 4000, 7) if change == "exclude" else ()
    length = plait.Schedule({0: 4, 20: 8}) if change == "length" else 4
    first, second = plait.Loader(data(), 24), plait.Loader(data(length, excluded), 36 if change == "batch size" else 24)
    before = tokens(first, 10)
    second.load_state_dict(first.state_dict())
    wanted = {(row, at) for row, size in enumerate(LENGTHS * 20) for at in range(size) if row not in excluded}
    assert sorted(before + tokens(second)) == sorted(wanted | set(before))
    if change == "nothing":
        check(data(), 24, count=140, worlds=(3,))


@pytest.mark.parametrize("last", ["keep", "drop", "pad"])
@pytest.mark.parametrize("name", ["finite concat", "finite best fit", "grouped", "ops between mix and pack"])
def test_finite_data_has_an_exact_length_in_every_epoch(name, last):
    loader = plait.Loader(NEEDS[name](documents(LENGTHS).shuffle()), 3, last=last)
    for _ in range(4):
        expected = len(loader)
        assert len(list(islice(loader, 2))) == 2 and len(loader) == expected
        assert 2 + len(list(loader)) == expected


def test_an_index_gives_a_dataset_of_best_fit_rows_a_length():
    data = documents(LENGTHS).index().shuffle().pack(32, method="best_fit")
    assert len(data) == len(list(data))


def test_it_packs_as_it_would_after_an_index():
    rows = documents(LENGTHS).filter(kept)
    by_itself, indexed = (loaders(each.shuffle().repeat().pack(8), 16, 1) for each in (rows, rows.index()))
    assert run(by_itself, 30) == run(indexed, 30)
    assert cursors_of(by_itself[0].state_dict()) == []


def test_nothing_is_measured_until_a_run_needs_it(calls):
    data = documents(LENGTHS * 20).map(calls).shuffle().repeat().pack(8)
    assert "first measures data" in data.explain()
    data.head(), next(iter(data))
    loader, unmeasured = plait.Loader(data, 4, steps=9), plait.Loader(data, 4, measure=False, prefetch=0)
    loader.set_epoch(2), loader.stats(), len(loader)
    loader.load_state_dict(loader.state_dict())
    assert not is_measured(unmeasured) and calls.taken() < 200

    loader.load_state_dict(unmeasured.state_dict())  # the state has decided
    assert not is_measured(loader) and calls.taken() < 200


def test_a_state_from_before_the_first_batch_begins_the_same_run():
    first, second = (plait.Loader(documents(LENGTHS).shuffle().pack(8), 4, format="python") for _ in range(2))
    first.set_epoch(3)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert list(second) == list(first) and first.state_dict() == second.state_dict()


@pytest.mark.parametrize(
    "arrange", [lambda rows: rows.repeat(), lambda rows: rows.filter(kept), lambda rows: rows.shuffle_buffer(9)]
)
def test_a_pipeline_that_needs_no_measurements_gets_none(arrange):
    assert not is_measured(plait.Loader(arrange(documents(LENGTHS).shuffle()), 4))


@pytest.mark.parametrize(("rows", "lanes", "expected"), [(159_999, 1, True), (160_000, 16, False), (160_000, 32, True)])
def test_a_source_is_small_below_10_000_rows_for_each_of_at_least_16_lanes(rows, lanes, expected):
    ids = pa.ListArray.from_arrays(np.arange(rows + 1, dtype=np.int32), np.ones(rows, np.int32))
    data = plait.from_rows(pa.table({"input_ids": ids})).shuffle().repeat().pack(4)
    assert is_measured(plait.Loader(data, 32, lanes=lanes)) == expected


def test_measuring_too_many_bytes_is_refused_with_both_ways_out(tmp_path, monkeypatch):
    monkeypatch.setattr("plait.plan.measurements._BYTES_A_LANE", 1000)
    table = pa.table({"text": [f"{n} " * 50 for n in range(900)], "short": ["a"] * 900})
    pq.write_table(table, tmp_path / "a.parquet")
    rows = plait.read(tmp_path / "a.parquet")
    with pytest.raises(plait.ConfigError, match=r"'data'.*index\(\).*measure=False"):
        next(iter(plait.Loader(rows.tokenize("bytes").pack(8), 4)))
    assert not is_measured(plait.Loader(rows.tokenize("bytes").pack(8), 4, measure=False))
    assert not is_measured(plait.Loader(rows.tokenize("bytes").index().pack(8), 4))
    assert not is_measured(plait.Loader(rows.tokenize("bytes").group_by_length(), 4))
    assert is_measured(plait.Loader(rows.tokenize("bytes", column="short").pack(8), 4))


def fails_on_seven(row):
    return {**row, "x": 1 / (row["id"] - 7)}


def test_a_failed_measurement_names_the_row_and_leaves_the_loader_as_it_was():
    loader = plait.Loader(documents(LENGTHS).map(fails_on_seven).shuffle().repeat().pack(8), 4)
    before = loader.state_dict()
    for _ in range(2):
        with pytest.raises(plait.PlaitError, match=r"from_rows, row 8: map\(fails_on_seven\) failed: ZeroDivision"):
            next(iter(loader))
        assert loader.state_dict() == before


def test_measuring_passes_over_excluded_rows_also_on_another_machine(tmp_path, monkeypatch):
    def data(*rows):
        return documents(LENGTHS).exclude(rows={"from_rows": rows}).map(fails_on_seven).shuffle().repeat().pack(8)

    ranks = loaders(data(7), 8, 2)
    run(ranks, 3)
    assert ranks[0].stats()["dropped"]["filtered_rows"] == 0
    state = saved(ranks)
    expected = run(resumed(state, data(7, 3), 8, 1), 40)
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path))
    assert run(resumed(state, data(7, 3), 8, 2), 40) == expected
    assert not {token // 1000 - 1 for batch in expected for row in batch["input_ids"] for token in row} & {3, 7}


def test_a_run_refuses_a_filter_that_now_keeps_other_rows():
    def data(modulus):
        return documents(LENGTHS).filter(lambda row: row["id"] % modulus).shuffle().repeat()

    ranks = loaders(data(3), 4, 1)
    run(ranks, 2)
    loader = plait.Loader(data(4), 4)
    before = loader.state_dict()
    with pytest.raises(plait.StateError, match="operations of 'data' keep other rows"):
        loader.load_state_dict(saved(ranks))
    assert loader.state_dict() == before
    with pytest.raises(plait.StateError, match="cannot go on with measure=False"):
        resumed(saved(ranks), data(3), 4, 1, measure=False)


def test_a_measurement_follows_a_file_that_a_filter_reads(tmp_path):
    path = str(tmp_path / "limit")

    def below_limit(row):
        with open(path) as file:
            return row["id"] < int(file.read())

    for limit in 150, 148, 150:
        (tmp_path / "limit").write_text(str(limit))
        loader = plait.Loader(documents(LENGTHS).filter(below_limit).shuffle().repeat(), limit)
        assert sorted(next(iter(loader))["id"]) == list(range(limit))


@pytest.mark.filterwarnings("ignore:.*draws from the global generator")
def test_a_source_that_comes_out_differently_each_time_streams():
    data = documents(LENGTHS).shuffle().repeat().filter(lambda _: random.random() < 0.5)
    assert not is_measured(plait.Loader(data, 16))


SEEN = set()


def is_new(row, seen=None):
    seen = SEEN if seen is None else seen
    return row["id"] % 150 not in seen and not seen.add(row["id"] % 150)


@pytest.mark.parametrize(
    "deduplicated",
    [
        lambda rows: rows.filter(is_new),
        lambda rows: rows.filter(partial(is_new, seen=set())),
        lambda rows: rows.map(lambda row, seen=set(): {**row, "new": is_new(row, seen)}).filter(pc.field("new")),
    ],
)
def test_a_function_that_remembers_rows_streams_and_loses_none(deduplicated):
    loader = plait.Loader(deduplicated(documents(LENGTHS)).pack(8, pad_id=0), 4)
    assert sum(np.count_nonzero(batch["input_ids"]) for batch in loader) == sum(LENGTHS[:150])


def test_a_random_map_is_measured_only_if_it_keeps_the_lengths():
    def masked(row, rng):
        return {"input_ids": rng.permutation(row["input_ids"])}

    def doubled(row, rng):
        return {"input_ids": list(row["input_ids"]) * int(rng.integers(1, 3))}

    rows = documents(LENGTHS).shuffle()
    assert len(plait.Loader(rows.map(masked, with_rng=True).pack(8), 4)) == sum(LENGTHS) // 8 // 4 + 1
    check(rows.repeat().map(doubled, with_rng=True).pack(8), 24, count=30, worlds=(3,), lanes=4)
    with pytest.raises(plait.ConfigError):
        rows.map(doubled, with_rng=True).index()


def test_a_random_map_that_changes_one_length_in_many_thousands_streams():
    def cropped(row, rng):
        return {"input_ids": row["input_ids"][: 100 + int(rng.integers(10**3))]}

    rows = documents([2] * 12_345 + [2000] + [2] * 30_000).repeat(2).map(cropped, with_rng=True).pack(512, pad_id=0)
    tokens = sum(np.count_nonzero(batch["input_ids"]) for batch in plait.Loader(rows, 4, seed=1))
    assert 2 * 100 <= tokens - 2 * 2 * 42_345 <= 2 * 1100


@pytest.mark.parametrize("packed", [False, True])
def test_a_change_that_no_sample_shows_is_never_served_and_is_measured_anew(tmp_path, packed):
    (blocked := tmp_path / "blocked.json").write_text("[]")

    def served():
        rows = documents([4] * 20_000).filter(lambda row: str(row["id"]) != blocked.read_text()).repeat(2)
        return np.concatenate(
            [np.ravel(batch["input_ids"]) for batch in plait.Loader(rows.pack(4) if packed else rows, 1000)]
        )

    everything = served()
    blocked.write_text("12345")
    with pytest.raises(plait.DataError, match=r"rejects this row, but kept it.*will measure again"):
        served()
    assert len(served()) == len(everything) - 2 * 4


def test_a_bad_row_of_a_source_with_no_weight_stops_nothing():
    sources = {"a": documents(LENGTHS), "b": documents(LENGTHS).map(lambda row: 1 / 0)}
    mixed = plait.mix({name: rows.repeat().pack(8) for name, rows in sources.items()}, {"a": 1, "b": 0})
    assert len(list(plait.Loader(mixed, 4, steps=5))) == 5


def test_rows_are_grouped_before_an_op_that_leaves_their_column_alone(monkeypatch):
    from plait.tokenizers.tokenizer import Tokenizer

    texts, encode = [], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda self, batch: texts.append(len(batch)) or encode(self, batch))
    rows = plait.from_rows({"text": ["a"] * 800, "seconds": range(800)}).shuffle()
    data = rows.tokenize("bytes").group_by_length(column="seconds")
    assert len(list(plait.Loader(data, 16, rank=0, world_size=8, last="drop", measure=False))) == 50
    assert sum(texts) == 100


def test_a_long_document_is_tokenized_once(calls):
    data = documents([900] * 20).map(calls).shuffle().pack(8, method="best_fit")
    loader = plait.Loader(data, 1, steps=300)
    loader.seek(0)
    calls.taken()
    assert len(list(loader)) == 300 and calls.taken() == 3
