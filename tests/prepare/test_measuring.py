"""Measuring a source for a planner: which columns the index gets, what is spared, and when there is none."""

import random
import signal
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from checker import documents, numbered
from support.caches import corpus
from support.files import calls, noise, output, start, write

import plait
from plait.formats.parquet import Parquet
from plait.io import disk_cache
from plait.io.local import MappedFile
from plait.prepare.measuring import Measure, bytes_to_measure, measure
from plait.sources.index import LENGTH, UNMEASURED, RowIndex, open_index
from plait.sources.row_set import NOTHING, RowSet
from plait.tokenizers.tokenizer import Tokenizer

SAMPLES = Path(__file__).parents[1] / "samples"


def measured(data, *measures, passed_over=NOTHING, rank=0, world_size=1):
    return measure(data._op, measures, passed_over=passed_over, rank=rank, world_size=world_size)


def length(after):
    return Measure(LENGTH, after, "length", "input_ids")


def table(index):
    """The kept rows, by their numbers in the source."""
    starts = np.cumsum([0, *index.source.block_rows])
    blocks = [(block, index.load(block).to_pylist()) for block in np.flatnonzero(index.block_rows)]
    return {int(starts[block]) + row.pop("row"): row for block, rows in blocks for row in rows}


def test_each_measure_is_taken_at_its_place_and_a_verdict_keeps_its_row(tmp_path):
    read = plait.read(corpus(tmp_path / "data")).skip(10)
    data = read.filter(pc.field("id") < 2500).filter(lambda row: row["id"] % 3).tokenize("bytes")
    measures = Measure("bulk", 1, "bulk"), Measure("ok", 3, "verdict"), Measure("id", 3, "size", "id"), length(4)
    index, expected = measured(data, *measures), {}
    for row in list(read.tokenize("bytes"))[:2490]:
        ok = int(row["id"] % 3 > 0)
        values = ok * len(row["input_ids"]), len(row["text"].encode()), ok, ok * row["id"]
        expected[row["id"]] = dict(zip(["length", "bulk", "ok", "id"], values, strict=True))
    assert table(index) == expected and (index.rows, index.filtered_rows) == (2490, 500)
    assert index.block_tokens.sum() == sum(row["length"] for row in expected.values())
    assert index.load(0).schema.types == [pa.int64(), pa.int64(), pa.uint32(), pa.uint8(), pa.float64()]


def test_without_a_length_the_main_column_is_unmeasured_and_a_bulk_may_stand_in():
    data = plait.from_rows({"a": ["é", "", None], "b": ["xy", "", "z"], "seconds": [0.5, 2, 7]})
    index = measured(data, Measure("size", 1, "size", "seconds"))
    assert index.block_tokens is None and table(index)[0] == {"length": UNMEASURED, "size": 0.5}
    for each, after in (data, 1), (data.map(dict), 2):
        assert [row["length"] for row in table(measured(each, Measure(LENGTH, after, "bulk"))).values()] == [4, 1, 1]
    assert measured(documents([0, 5]), Measure(LENGTH, 1, "bulk")).block_tokens.tolist() == [6]


@pytest.mark.parametrize("indexed", [False, True])
def test_rows_that_are_passed_over_reach_no_function_and_are_not_counted(indexed):
    def kept(row):
        assert not 5 <= row["id"] < 2100
        return row["id"] % 2

    data = numbered(3000).filter(pc.field("id") >= 10).index() if indexed else numbered(3000)
    index = measured(data.filter(kept), passed_over=RowSet([(5, 2100)]))
    assert list(table(index)) == [*([] if indexed else [1, 3]), *range(2101, 3000, 2)]
    assert index.filtered_rows == 450 + (10 if indexed else 3)
    assert measured(numbered(3), passed_over=RowSet([(0, 3)])).rows == 0 and measured(numbered(3)).rows == 3


def test_only_what_is_looked_at_is_read_and_computed(tmp_path, monkeypatch):
    pytest.importorskip("simplejpeg")
    rows = [{**row, "picture": b"no picture", "width": row["id"] % 9} for row in noise(3000)]
    data = plait.read(write(tmp_path / "a.parquet", rows)).decode_images("picture").tokenize("bytes")
    data = data.rename_columns({"width": "w"}).filter(pc.field("id") > 0).select_columns(["w", "input_ids", "picture"])
    decoded, encoded = calls(monkeypatch, Parquet, "decode"), calls(monkeypatch, Tokenizer, "encode")
    width, tokens = Measure("w", 6, "size", "w"), length(6)
    assert table(measured(data, width))[20]["w"] == 2 and encoded == []
    assert {tuple(each[-1].names) for each in decoded} == {("id", "width")}
    assert table(measured(data, tokens))[20]["length"] == 502
    assert bytes_to_measure(data._op, [width]) == 3000 * 16
    assert bytes_to_measure(data._op, [tokens]) == 3000 * 508


def test_a_text_file_is_read_whole_and_rows_in_memory_not_at_all(tmp_path):
    file, size = write(tmp_path / "a.jsonl", noise(500)), [Measure("id", 1, "size", "id")]
    assert bytes_to_measure(plait.read(file)._op, size) == pytest.approx(file.stat().st_size, rel=0.01)
    assert bytes_to_measure(numbered(500)._op, size) == bytes_to_measure(plait.read(file).take(0)._op, size) == 0


def test_a_failure_names_the_row(tmp_path):
    data = plait.read(corpus(tmp_path / "data"))
    with pytest.raises(plait.PlaitError, match=r"part-2.jsonl, line 501: .*ZeroDivisionError"):
        measured(data.filter(lambda row: 1 / (2500 - row["id"])))
    with pytest.raises(plait.DataError, match=r"part-0.jsonl, line \d: cannot tell its size: 'text' is not a list"):
        measured(data, Measure("size", 1, "size", "text"))
    with pytest.raises(plait.ConfigError, match=r"need a column 'input_ids' after map\(dict\). Call tokenize"):
        measured(data.map(dict), length(2))


def rarely_longer(row, rng):
    return {"input_ids": [1] * (2 + (rng.random() < 0.001))}


@pytest.mark.filterwarnings("ignore:.*draws from the global generator")
@pytest.mark.parametrize(
    "data",
    [
        lambda: numbered(50).map(lambda row, rng: {"input_ids": [1] * rng.integers(9)}, with_rng=True),
        lambda: numbered(50).map(lambda row: {"input_ids": [1] * random.randrange(9)}),
        lambda: documents([3] * 50).filter(lambda row: random.random() < 0.5),
        lambda: numbered(1000).map(rarely_longer, with_rng=True),
        lambda: numbered(50_000).map(rarely_longer, with_rng=True),
    ],
)
def test_results_that_vary_are_not_measured_and_are_refused_by_index(data, plait_cache, tmp_path):
    assert measured(data(), length(2)) is None
    for path in None, tmp_path / "index":
        with pytest.raises(plait.ConfigError, match=r"row \d+: this row .*computed again.*cache\(\)"):
            data().index(path)
    assert not list(plait_cache.iterdir()) and not (tmp_path / "index").exists()


def test_what_comes_before_a_random_op_is_measured():
    data = documents([3, 4]).map(lambda row, rng: {"input_ids": [1] * rng.integers(99)}, with_rng=True)
    assert measured(data, length(1)).block_tokens.tolist() == [7]
    replacing = documents([3, 4]).map(dict, on_error="replace")
    assert measured(replacing, length(1)).rows == 2 and measured(replacing, length(2)) is None


@pytest.mark.filterwarnings("ignore:.*draws from the global generator")
def test_all_ranks_go_by_the_first_ones_finding_that_results_vary(monkeypatch):
    data = documents([3] * 50).filter(lambda row: random.random() < 0.5)
    assert measured(data, length(2), rank=1, world_size=2) is None
    tested = calls(monkeypatch, plait.ops.filter.Filter, "kept")
    assert measured(data, length(2), rank=0, world_size=2) is None and tested == []


def test_the_fingerprint_follows_every_column_and_nothing_else(tmp_path, monkeypatch):
    def fingerprint(shift, **more):
        data = documents([3] * 700).map(lambda row: {**row, "x": row["id"] + shift * (row["id"] == 699)})
        return measured(data, length(2), Measure("x", 2, "size", "x"), **more).fingerprint

    first = fingerprint(0)
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path))
    assert first == fingerprint(0, rank=5, world_size=8) != fingerprint(1)


def test_a_cache_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE", str(write(tmp_path / "file", "") / "cache"))
    for world_size in 1, 2:
        with pytest.raises(disk_cache.CacheError, match=r"Cannot write to the cache in .*PLAIT_CACHE"):
            measured(documents([3]), length(1), world_size=world_size)


def stored():
    data = plait.from_rows({"id": range(1200), "seconds": [n / 4 for n in range(1200)]}).skip(990).take(20)
    data = data.filter(pc.field("id") != 999).filter(pc.field("id") > 991).map(lambda row: {**row, "input_ids": [1, 2]})
    return measured(data, Measure("kept", 3, "verdict"), length(4), Measure("seconds", 4, "size", "seconds"))


def test_a_stored_index_with_columns_opens_and_is_what_a_new_one_would_be():
    new = stored()
    old = RowIndex(opened := open_index(MappedFile(SAMPLES / "index-v2" / "_index")), new.source)
    assert opened.footer.format == 2 and Path(new.name).read_bytes() == Path(old.name).read_bytes()
    rows = table(old)
    assert (rows[991], rows[1001]) == (
        {"length": 0, "kept": 0, "seconds": 0},
        {"length": 2, "kept": 1, "seconds": 250.25},
    )
    assert len(rows) == 19 and old.fingerprint == "3428acf3cbd121f2"


# Each rank notes the rows that it is given. In a task, it waits until every rank has begun one.
RANK = """
import os, sys, time, plait
from pathlib import Path
def kept(row):
    rank, folder = os.environ["RANK"], Path(sys.argv[1])
    if any(folder.glob("**/*.records.lock")):
        (folder / f"began-{rank}").touch()
        while len(list(folder.glob("began-*"))) < int(os.environ["WORLD_SIZE"]):
            time.sleep(0.01)
        if rank == os.environ["VICTIM"]:
            os.kill(os.getpid(), 9)
        with open(folder / f"rows-{rank}", "a") as log:
            print(row["id"], file=log)
    return row["id"] % 7
data = plait.from_rows({"id": range(1500)}).filter(kept).index(*sys.argv[2:])
print(len(data), plait.Loader(data, 3, last="drop").state_dict()["setup"])
"""


@pytest.mark.slow
@pytest.mark.parametrize(("has_path", "victim"), [(False, ""), (False, "1"), (True, "1")])
def test_ranks_share_the_work_and_take_over_a_killed_ones(tmp_path, has_path, victim):
    paths, more = [tmp_path / "index"] if has_path else [], {"PLAIT_CACHE": str(tmp_path / "cache"), "VICTIM": victim}
    ranks = {rank: start(RANK, tmp_path, *paths, RANK=rank, WORLD_SIZE="3", **more) for rank in "012"}
    if victim:
        killed = ranks.pop(victim)
        killed.communicate(timeout=120)
        assert killed.returncode == -signal.SIGKILL
    (told,) = set(map(output, ranks.values()))
    shares = [(tmp_path / f"rows-{rank}").read_text().split() for rank in ranks]
    assert told.startswith("1285 ") and sorted(int(row) for share in shares for row in share) == list(range(1500))
    assert not list(tmp_path.glob("**/*work"))


SLOW = """
import signal, sys, time, plait
from pathlib import Path
signal.signal(signal.SIGINT, signal.default_int_handler)
def slow(row):
    if any(Path(sys.argv[1]).glob("*.work")):
        Path(sys.argv[1], "began").touch()
        time.sleep(0.5)
    return row
plait.from_rows({"text": ["a"] * 1500}).map(slow).tokenize("bytes").index()
"""


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_the_tasks(plait_cache):
    process = start(SLOW, plait_cache)
    while process.poll() is None and not (plait_cache / "began").exists():
        time.sleep(0.02)
    process.send_signal(signal.SIGINT)
    try:
        assert process.communicate(timeout=60)[1].strip().endswith("KeyboardInterrupt")
    finally:
        process.kill()
    assert not list(plait_cache.glob("*.work/*.records"))
