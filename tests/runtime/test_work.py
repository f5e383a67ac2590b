"""How much work a rank and a resume do, by counting calls and bytes."""

import sys
from collections import Counter
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from checker import column, numbered

import plait
from plait.runtime.blocks import BlockStore
from plait.sources.files import FileSource

ROWS = 32_000


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    table = pa.table({"id": range(ROWS), "text": [f"row {row:05}" for row in range(ROWS)]})
    pq.write_table(table, folder / "rows.parquet", row_group_size=100)
    return folder


@pytest.fixture
def work(monkeypatch):
    counts, decode = Counter(), FileSource.decode
    decoded = []

    def counted(source, block):
        rows = decode(source, block)
        decoded.append(rows.nbytes)
        return rows

    def call(row):
        counts["calls"] += 1
        return row

    def since_last_time():
        done = {"calls": counts.pop("calls", 0), "bytes": sum(decoded)}
        decoded.clear()
        return done

    monkeypatch.setattr(FileSource, "decode", counted)
    return call, since_last_time


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.slow
def test_a_resume_at_step_100_000_does_no_more_work_than_at_step_10(folder, work, packed):
    call, done = work

    def loader(fn):
        rows = plait.read(folder).shuffle(window=800).repeat()
        rows = (rows.map(fn, batched=True) if fn is dict else rows.map(fn)).tokenize("bytes")
        return plait.Loader(rows.pack(11) if packed else rows, 4, prefetch=0, measure=False)

    costs, walker = [], loader(dict)
    for step in 10, 100_000:
        walker.seek(step)
        resumed = loader(call)
        done()
        resumed.load_state_dict(walker.state_dict())
        next(iter(resumed))
        resumed.close()
        costs.append(done())
    assert costs[1]["calls"] == costs[0]["calls"] <= 8
    assert max(cost["bytes"] for cost in costs) < 4 * 3 * 2200  # at most 3 blocks for each lane


@pytest.mark.parametrize("step", ["map", "filter"])
def test_one_rank_of_8_does_about_an_eighth_of_the_work(folder, work, step):
    call, done = work
    dataset = getattr(plait.read(folder).shuffle(window=3200).repeat(), step)(call)
    costs = []
    for rank, world_size in (0, 1), (5, 8):
        list(plait.Loader(dataset, 64, rank=rank, world_size=world_size, steps=ROWS // 64 - 10, measure=False))
        costs.append(done())
    assert costs[0]["bytes"] < 1.1 * ROWS * 21
    for unit in "calls", "bytes":
        assert 0.11 < costs[1][unit] / costs[0][unit] < 0.145


def test_columns_that_packing_or_selecting_leaves_out_are_not_decoded(folder, work):
    _, done = work
    rows, costs = plait.read(folder).shuffle(), []
    for dataset in rows, rows.select_columns("id"), rows.tokenize("bytes").pack(64):
        list(plait.Loader(dataset, 64, measure=False))
        costs.append(done()["bytes"])
    assert costs[1] + costs[2] == costs[0]


def test_a_rank_skips_the_other_slots_of_a_lane_that_it_shares(work):
    call, done = work
    rows = column(plait.Loader(numbered(800).map(call), 80, rank=3, world_size=8))
    assert done()["calls"] == len(rows) == 100


def test_reading_ahead_starts_small(work):
    call, done = work
    with plait.Loader(numbered(100_000).map(call), 10) as loader:
        next(iter(loader))
    assert done()["calls"] <= 150


def test_few_huge_rows_are_read_ahead(work):
    call, done = work
    with plait.Loader(plait.from_rows({"data": [b"x" * 2**22]}).repeat().map(call), 1) as loader:
        assert sum(1 for _ in islice(loader, 60)) == 60
    assert done()["calls"] <= 60 + 25


@pytest.mark.parametrize(("rows", "windows"), [(1500, 1), (3000, 2), (3 * 3200 + 1500, 4)])
def test_the_next_window_of_local_files_is_opened_only_from_the_middle_of_this_one(folder, monkeypatch, rows, windows):
    opened, open_block = set(), BlockStore.open

    def counted(store, source, index):
        opened.add(index)
        return open_block(store, source, index)

    monkeypatch.setattr(BlockStore, "open", counted)
    list(plait.Loader(plait.read(folder).shuffle(window=3200), 10, lanes=1, steps=rows // 10))
    assert len(opened) == 32 * windows


@pytest.mark.parametrize("packed", [False, True])
def test_python_makes_few_calls_for_each_row_and_state(packed):
    rows = plait.from_rows({"text": ["some text"] * ROWS}).shuffle().repeat().tokenize("bytes")
    mixed = plait.mix({name: rows.pack(16) if packed else rows.select_columns("text") for name in "abc"})
    loader, calls = plait.Loader(mixed, 1024, lanes=4, prefetch=0, steps=300), Counter()
    list(islice(loader, 150))
    sys.setprofile(lambda frame, event, _: calls.update([event]))
    try:
        for _ in loader:
            loader.state_dict()
    finally:
        sys.setprofile(None)
    assert calls["call"] / (150 * 1024) < 0.2
