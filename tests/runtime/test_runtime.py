"""What the runtime keeps, what it lets go of, and what it runs side by side."""

import copy
import gc
import threading
import time
import warnings
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from checker import check, column, numbered
from support.files import calls, output, sample, start, write

import plait
from plait.ops.mix import Mix
from plait.sources.files import FileSource
from plait.tokenizers.tokenizer import Tokenizer


def arrow_bytes():
    gc.collect()
    return pa.total_allocated_bytes()


@pytest.fixture
def wide(tmp_path):
    """64 MB of 4 kB rows, in blocks of 100."""
    table = pa.table({"id": range(16_000), "text": [f"{row:04000}" for row in range(16_000)]})
    return plait.read(write(tmp_path / "wide.parquet", table, 100))


@pytest.mark.parametrize(
    "steps",
    [
        lambda rows: rows,
        lambda rows: rows.shuffle(),
        lambda rows: rows.shuffle(window=200).select_columns("id"),
        lambda rows: rows.shuffle().tokenize("bytes").pack(256),
    ],
    ids=["in order", "one window", "selected", "packed"],
)
def test_a_small_source_is_decoded_once_for_all_epochs_seeks_and_loads(tmp_path, monkeypatch, steps):
    dataset = steps(plait.read(write(tmp_path / "a.parquet", sample(2000), 100)))
    decodes = calls(monkeypatch, FileSource, "decode")
    with plait.Loader(dataset, 16) as loader:
        loader.skip(1)  # it has now measured what it must
        decodes.clear()
        state = loader.state_dict()
        assert len(list(loader)) + 1 == len(list(loader))
        loader.seek(3)
        list(loader)
        loader.load_state_dict(state)
        list(loader)
    assert sorted(block for _, block in decodes) == list(range(20))


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.slow
def test_a_large_source_keeps_its_windows_through_a_load(wide, monkeypatch, streaming):
    rows = wide.shuffle(window=4000).repeat()
    decodes = calls(monkeypatch, FileSource, "decode")
    with plait.Loader(rows.filter(bool) if streaming else rows, 16, lanes=4, prefetch=0, memory=2**26) as loader:
        loader.seek(0)  # it measures the filter
        decodes.clear()
        for _ in range(20):
            list(islice(loader, 4))
            loader.load_state_dict(loader.state_dict())
    blocks = [block for _, block in decodes]
    assert 40 <= len(blocks) == len(set(blocks))


@pytest.mark.slow
@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("kind", ["rows", "streaming", "indexed"])
def test_new_weights_every_ten_steps_decode_no_block_twice(tmp_path, monkeypatch, kind, prefetch):
    def source(name):
        pq.write_table(pa.table({"input_ids": [[1] * 50] * 9000}), tmp_path / f"{name}.parquet", row_group_size=100)
        rows = plait.read(tmp_path / f"{name}.parquet")
        rows = (rows.index() if kind == "indexed" else rows).shuffle(window=200).repeat()
        return rows if kind == "rows" else rows.pack(64)

    data = plait.mix({name: source(name) for name in "abc"}, dict.fromkeys("abc", 1))
    decodes = calls(monkeypatch, FileSource, "decode")
    with plait.Loader(data, 16, lanes=2, steps=400, prefetch=prefetch, memory=2**21) as loader:
        while loader.step < 400:
            loader.set_weights({"a": 1, "b": loader.step % 70 / 20 + 0.1, "c": 2})
            if loader.step == 30:  # at first it could not know the pace, and may have read far ahead in vain
                decodes.clear()
            list(islice(loader, 10))
    assert len(set(decodes)) == len(decodes) > 30


def test_seeks_across_a_large_source_do_not_pile_up_windows(wide):
    before = arrow_bytes()
    with plait.Loader(wide.shuffle(window=400).repeat(), 16, lanes=4, prefetch=0, memory=2**27) as loader:
        for step in range(40_000, 0, -1300):
            loader.seek(step)
            next(iter(loader))
        assert arrow_bytes() - before < 12e6  # four windows of two blocks are 3.2 MB
    assert arrow_bytes() - before < 1e5


def test_loading_a_state_binds_the_pipeline_once(monkeypatch):
    dataset = plait.mix({"a": numbered(90).filter(bool), "b": numbered(50)}, {"a": 1, "b": 1})
    first, second = plait.Loader(dataset, 4), plait.Loader(dataset, 4)
    list(islice(first, 3))
    state = first.state_dict()
    binds = calls(monkeypatch, Mix, "bind")
    second.load_state_dict(state)
    next(iter(second))
    assert (second.stats()["step"], second.state_dict()["step"], len(binds)) == (4, 4, 1)


@pytest.mark.slow
def test_rows_that_a_filter_keeps_do_not_hold_their_blocks(wide):
    kept = wide.shuffle(window=400).repeat().filter(pc.bit_wise_and(pc.field("id"), 63) == 0).shuffle_buffer(500)
    before = arrow_bytes()
    with plait.Loader(kept, 4, lanes=2, prefetch=0, memory=2**27, measure=False) as loader:
        (batch,) = islice(loader, 1)
        assert arrow_bytes() - before < 12e6  # its buffer has 2 MB of rows, from all 64 MB of blocks
    assert [int(text) for text in batch["text"]] == batch["id"].tolist()


@pytest.mark.slow
def test_a_buffer_of_measured_rows_holds_their_blocks_only_within_the_budget(wide):
    kept = wide.shuffle(window=400).repeat().filter(pc.bit_wise_and(pc.field("id"), 63) == 0).shuffle_buffer(500)
    before = arrow_bytes()
    with plait.Loader(kept, 4, lanes=2, prefetch=0, memory=2**23) as loader:
        assert len(list(islice(loader, 100))) == 100  # by now every block has been loaded
        assert arrow_bytes() - before < 12e6


@pytest.mark.slow
def test_a_copy_of_a_batch_lets_go_of_the_batches_made_with_it():
    data = plait.from_rows({"text": ["some words " * 100]}).repeat().tokenize("bytes").pack(256)
    before = arrow_bytes()
    with plait.Loader(data, 8, steps=2000) as loader:
        kept = [batch for batch in loader if loader.step % 200 == 0]
    shared = arrow_bytes() - before
    kept = copy.deepcopy(kept)
    assert shared > 10 * sum(batch["input_ids"].nbytes for batch in kept) > arrow_bytes() - before


def test_a_block_that_decodes_past_the_budget_is_warned_of_with_its_cause(tmp_path):
    texts = pa.array([str(digit) * 80_000 for digit in range(10)]).take([row % 10 for row in range(400)])
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet")
    data = plait.read(tmp_path)
    with pytest.warns(UserWarning, match=r"decodes to 32,\d+,\d+ bytes.*repeated value.*smaller row groups") as warned:
        assert len(column(plait.Loader(data, 100, memory=2**24), "text")) == 400
    assert len(warned) == 1
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet", row_group_size=50)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(column(plait.Loader(plait.read(tmp_path), 100, memory=2**24), "text")) == 400


def test_lanes_run_side_by_side(monkeypatch):
    together, encode = threading.Barrier(2, timeout=30), Tokenizer.encode
    first_calls = iter(range(2))

    def meeting(tokenizer, texts):
        if next(first_calls, None) is not None:
            together.wait()
        return encode(tokenizer, texts)

    monkeypatch.setattr(Tokenizer, "encode", meeting)
    data = plait.from_rows({"text": ["some words"] * 100}).shuffle().repeat().tokenize("bytes").pack(16)
    assert len(list(plait.Loader(data, 4, steps=3, measure=False))) == 3


def test_users_functions_run_one_call_at_a_time_on_lanes_that_run_side_by_side():
    running, overlaps, threads = [], [], set()

    def watched(row):
        running.append(row)
        time.sleep(0.0002)
        overlaps.append(len(running))
        threads.add(threading.get_ident())
        return running.pop()

    rows = plait.from_rows({"text": ["some words"] * 100}).shuffle().repeat()
    data = rows.map(watched).tokenize("bytes").filter(watched).pack(16)
    with plait.Loader(data, 16, steps=10, measure=False) as loader:
        list(loader)
    assert len(threads) > 1 and set(overlaps) == {1}


@pytest.mark.slow
def test_lanes_side_by_side_keep_the_promise_where_they_share_a_mix_and_change_lanes():
    def source(first, size):
        return plait.from_rows({"text": [f"row {row}" for row in range(first, first + size)]}).shuffle(window=8)

    finite = plait.mix({"a": source(0, 37), "b": source(100, 2100)}, {"a": 1, "b": 1}).repeat()
    rotating = source(5000, 45).filter(lambda row: row["text"][-1] != "3").repeat()
    mixed = plait.mix({"finite": finite, "rotating": rotating}, {"finite": 1, "rotating": 2})
    assert len(check(mixed.tokenize("bytes").pack(32), 24, count=5, lanes=8)) == 5


def test_a_seek_does_not_cancel_a_dataset_that_a_user_s_function_iterates_over():
    inside, calls_made = threading.Event(), []

    def slow(row):
        calls_made.append(row)
        if len(calls_made) == 4:
            inside.set()
            time.sleep(0.1)
        return True

    negatives = iter(numbered(9).repeat().filter(slow))
    with plait.Loader(numbered(50).map(lambda row: next(negatives)), 2) as loader:
        next(iter(loader))
        assert inside.wait(30)
        loader.seek(0)
        assert len(list(loader)) == 25


def test_a_function_may_give_other_keys_after_a_seek():
    extra = {}
    loader = plait.Loader(numbered(9).map(lambda row: {**row, **extra}), 2, steps=1, format="python")
    assert list(loader) == [{"id": [0, 1]}]
    extra["new"] = 7
    loader.seek(0)
    assert list(loader) == [{"id": [0, 1], "new": [7, 7]}]


@pytest.mark.slow
def test_a_seek_leaves_a_stuck_function_behind():
    stuck, release, gave_up = threading.Event(), threading.Event(), []

    def hang(row):
        if row["id"] == 1:
            stuck.set()
            gave_up.append(not release.wait(30))
        return row

    with plait.Loader(numbered(9).map(hang), 1, format="python") as loader:
        next(iter(loader))
        assert stuck.wait(30)
        loader.seek(8)
        assert (list(loader), gave_up) == ([{"id": [8]}], [])
        release.set()


@pytest.mark.slow
def test_a_loader_works_in_an_exit_handler():
    code = """
        import atexit
        import concurrent.futures.thread  # pyarrow imports pandas, which cannot import this at exit
        atexit.register(lambda: print(len(list(plait.Loader(plait.from_rows({"id": range(8)}), 2)))))
        import plait
    """
    assert output(start(code)) == "4"
