import os
import shutil
import signal
from collections import UserList
from functools import partial
from pathlib import Path

import pyarrow.compute as pc
import pytest
from checker import check, column, documents, loaders, numbered, run
from support.caches import command, contents, corpus
from support.files import batches, calls, output, start, write

import plait
from plait.io.local import LocalFile
from plait.tokenizers.tokenizer import Tokenizer

SAMPLES = Path(__file__).parents[1] / "samples"


def kept(row):
    return row["id"] % 7 and not 1000 <= row["id"] < 2200  # whole blocks go too


def pipeline(folder):
    return plait.read(folder).filter(kept).tokenize("bytes")


@pytest.fixture
def folder(tmp_path):
    return corpus(tmp_path / "data")


def test_the_rows_are_those_of_the_pipeline_and_it_is_indexed(folder):
    expected, data = list(pipeline(folder)), pipeline(folder).index()
    assert list(data) == expected and len(data) == len(expected) and data.schema == pipeline(folder).schema
    assert list(data.skip(800).take(500)) == expected[800:1300]
    assert "1,543 rows kept of 3,000" in data.explain() and "indexed, 1,543 rows" in data.explain()
    loader = plait.Loader(data.shuffle(window=300).repeat(2), 24, lanes=8, format="python")
    assert sorted(column(loader)) == sorted(2 * [row["id"] for row in expected])
    assert loader.stats()["dropped"]["filtered_rows"] == 3000 - len(expected)


@pytest.mark.parametrize("lanes", [1, 12])
def test_it_keeps_the_promise_from_any_one_state(folder, lanes):
    data = pipeline(folder).index().skip(5).shuffle(window=300)
    served = check(data, 24, lanes=lanes, count=5)
    run(ranks := loaders(data, 24, 4, lanes=lanes), 2)
    assert check(data, 24, state=ranks[3].state_dict(), count=3, worlds=()) == served[2:]


def test_a_range_and_a_shuffle_may_come_before_or_after(folder):
    before = plait.read(folder).skip(900).take(1500).shuffle(window=300).filter(kept).tokenize("bytes").index()
    after = plait.read(folder).skip(900).take(1500).filter(kept).tokenize("bytes").index().shuffle(window=300)
    assert list(before) == list(after) and list(before.pack(50)) == list(after.pack(50))
    assert sorted(row["id"] for row in before) == [row for row in range(900, 2400) if kept({"id": row})]


def test_a_range_of_kept_rows_packs_only_its_own_tokens(folder):
    tokens = [token for row in list(pipeline(folder))[123:1400] for token in row["input_ids"]]
    packed = pipeline(folder).index().skip(123).take(1277).pack(1)
    assert len(packed) == len(tokens) and column(batches(packed, 4096), "input_ids") == [[token] for token in tokens]


def test_trace_names_the_users_lines(folder):
    loader = plait.Loader(pipeline(folder).index().shuffle().pack(64), 4, format="python")
    loader.seek(50)
    tokens, traced = [token for row in next(iter(loader))["input_ids"] for token in row], []
    for piece in loader.trace():
        (row,) = plait.read(piece["file"]).skip(piece["line"] - 1).take(1).tokenize("bytes")
        traced += row["input_ids"][piece["start"] : piece["stop"]]
    assert traced == tokens


def test_rows_without_tokens_are_indexed_too(folder):
    data = plait.read(folder).filter(pc.field("id") >= 2990).index()
    assert [row["id"] for row in data] == list(range(2990, 3000)) and len(numbered(5).index()) == 5
    assert len(data := numbered(2500).filter(lambda row: False).index().shuffle()) == 0 and batches(data) == []


def test_it_takes_about_four_bytes_a_row_and_is_never_loaded_whole(tmp_path, monkeypatch):
    data = numbered(300_000).filter(pc.field("id") != 5)
    data.index(tmp_path / "index")
    assert list(contents(tmp_path / "index")) == ["_index"]
    assert 4 * 300_000 < (tmp_path / "index" / "_index").stat().st_size < 4.05 * 300_000
    reads = [calls(monkeypatch, LocalFile, name) for name in ("read", "map")]
    batches(data.index(tmp_path / "index", version=1).shuffle(window=2000), 8, lanes=2, steps=10)
    assert sum(length for each in reads for _, _, length in each) < 50_000


@pytest.mark.parametrize("path", [None, "index"])
@pytest.mark.parametrize(("version", "sample"), [(None, 1000), (1, 0)])
def test_it_is_built_once_and_only_a_sample_is_asked_again(folder, tmp_path, monkeypatch, path, version, sample):
    path = path and tmp_path / path
    first = batches(pipeline(folder).index(path, version=version).shuffle(), steps=1)
    encoded, tested = calls(monkeypatch, Tokenizer, "encode"), calls(monkeypatch, plait.ops.filter.Filter, "kept")
    again = pipeline(folder).index(path, version=version)
    assert sum(len(texts) for _, texts in encoded) <= sample and batches(again.shuffle(), steps=1) == first
    assert sample <= sum(len(rows) for _, rows, _ in tested) <= 2 * sample  # with enough kept rows


def test_where_it_is_kept_changes_no_batch_and_no_state(folder, tmp_path):
    both = [
        plait.Loader(pipeline(folder).index(at).shuffle().pack(9), 8, format="python") for at in (None, folder / "i")
    ]
    assert next(iter(both[0])) == next(iter(both[1])) and both[0].state_dict() == both[1].state_dict()
    assert len(plait.read(folder)) == 3000  # an index among the data is not taken for data


LIMIT = 10


def test_the_cache_tells_functions_apart(monkeypatch):
    def below(row, limit):
        return row["id"] < limit

    def helper(row):
        return row["id"] < LIMIT

    class Below:
        def __init__(self, limit):
            self.limit = limit

        def __call__(self, row):
            return row["id"] < self.limit

    def count(function):
        return len(numbered(50).filter(function).index())

    assert [count(lambda row: row["id"] < 1), count(lambda row: row["id"] < 2)] == [1, 2]
    for limit in 3, 4:
        allowed = set(range(limit))
        monkeypatch.setitem(globals(), "LIMIT", limit)
        functions = [lambda row: row["id"] in allowed, partial(below, limit=limit), Below(limit), Below(limit).__call__]  # noqa: B023
        assert list(map(count, [*functions, lambda row: helper(row)])) == [limit] * 5


def test_the_cache_tells_apart_the_modules_that_a_function_uses():
    def count(module):
        return len(numbered(50).filter(lambda row: module.__name__ == "os").index())

    assert [count(os), count(plait)] == [50, 0]


def test_a_map_style_dataset_is_not_taken_for_another_of_its_length():
    for length in 2, 3:
        assert len(plait.from_rows(UserList([{"input_ids": [1] * length}] * 4)).index().pack(1)) == 4 * length


def test_clearing_the_cache_does_not_stop_a_run(folder):
    data, expected = pipeline(folder).index(), list(pipeline(folder))
    assert command("cache")["kinds"]["index"]["files"] == 1 and command("cache", "clear")["bytes"] == 0
    assert list(data) == expected


@pytest.mark.parametrize("change", ["data", "steps", "version"])
def test_a_stale_index_is_refused_and_kept(folder, tmp_path, change):
    pipeline(folder).index(tmp_path / "index", version=1)
    before = contents(tmp_path / "index")
    if change == "data":
        write(folder / "part-9.jsonl", [{"id": 1, "text": "new"}])
    data = pipeline(folder).filter(bool) if change == "steps" else pipeline(folder)
    with pytest.raises(plait.ConfigError, match=f"(?s)The index {tmp_path / 'index'} was made from.*{change} now"):
        data.index(tmp_path / "index", version=2 if change == "version" else 1)
    assert contents(tmp_path / "index") == before


@pytest.mark.parametrize("packed", [False, True])
def test_a_row_of_another_length_is_named(folder, tmp_path, packed):
    def indexed(tail):
        texts = plait.read(folder).map(lambda row: {"text": row["text"] + tail * (row["id"] == 1234)})
        return texts.tokenize("bytes").index(tmp_path / "index", version=1)

    indexed("")
    with pytest.raises(plait.DataError, match=r"part-1.jsonl, line 235: the row has \d+ tokens, but the index .* says"):
        batches(indexed("!").shuffle().pack(64) if packed else indexed("!"))


def test_a_state_refuses_another_index():
    first, second = (numbered(50).filter(lambda row, rest=rest: row["id"] % 2 == rest).index() for rest in (0, 1))
    with pytest.raises(plait.StateError, match="The data of the pipeline has changed"):
        plait.Loader(second, 5).load_state_dict(plait.Loader(first, 5).state_dict())


def test_any_damage_is_an_error_that_names_the_file(tmp_path):
    data, file = documents([3] * 40), tmp_path / "index" / "_index"
    data.index(file.parent)
    good = file.read_bytes()
    flipped = (good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(len(good)))
    for damaged in (*flipped, *(good[:size] for size in range(0, len(good), 17)), good[4:], bytes(4) + good):
        file.write_bytes(damaged)
        with pytest.raises(plait.DataError, match=f"{file} is (damaged|an index of format)"):
            list(data.index(file.parent).pack(4))


def test_a_place_that_is_not_its_own_is_refused_and_left_alone(folder, tmp_path):
    numbered(3).cache(tmp_path / "cache")
    write(tmp_path / "mine" / "_work" / "notes.txt", "mine")
    before = contents(tmp_path)
    for path in folder, folder / "part-0.jsonl", tmp_path / "cache", tmp_path / "mine":
        with pytest.raises(plait.ConfigError, match="folder of its own"):
            numbered(5).index(path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: numbered(5).repeat(2), "cannot come after repeat"),
        (lambda: documents([5]).pack(2), "cannot come after pack"),
        (lambda: plait.mix({"a": numbered(5)}), "Index each source"),
        (lambda: plait.from_iterable(lambda: [{"id": 1}]), "cache"),
        (lambda: numbered(5).map(lambda row, rng: row, with_rng=True).filter(bool), "one verdict"),
    ],
)
def test_what_cannot_be_indexed_is_refused(data, message):
    with pytest.raises(plait.ConfigError, match=message):
        data().index()


def test_a_row_without_a_list_of_tokens_is_named():
    with pytest.raises(plait.DataError, match="row 2: cannot index a row whose input_ids is None"):
        plait.from_rows({"input_ids": [[1], None]}).index()


def test_a_map_that_draws_but_keeps_the_lengths_draws_anew_in_each_pass():
    data = documents([6]).map(lambda row, rng: {"input_ids": rng.permutation(6)}, with_rng=True).index()
    assert len({tuple(row["input_ids"]) for row in data.repeat(5).pack(6)}) > 1


def test_an_indexed_pipeline_can_be_cached_and_a_cache_indexed(folder, tmp_path):
    data = pipeline(folder).index().shuffle(window=300)
    for name, each in ("rows", data), ("packed", data.pack(64, pad_id=0)):
        assert list(each.cache(tmp_path / name)) == list(each)
    stored = plait.read(tmp_path / "rows")
    assert list(stored.index().pack(64)) == list(stored.pack(64))


BUILD = """
import os, sys, plait
def kept(row):
    os.write(log, b".")
    if row["id"] == int(os.environ.get("KILL_AT", -1)):
        os.kill(os.getpid(), 9)
    return row["id"] % 7
log = os.open(sys.argv[2], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
print(len(plait.read(sys.argv[1]).filter(kept).index(*sys.argv[3:])))
"""


@pytest.mark.slow
@pytest.mark.parametrize("has_path", [False, True])
def test_a_killed_build_goes_on_where_it_stopped(tmp_path, plait_cache, has_path):
    folder, log, path = corpus(tmp_path / "data", 9000, 30), tmp_path / "log", [tmp_path / "index"] * has_path
    killed = start(BUILD, folder, log, *path, KILL_AT="8000")
    assert killed.wait(120) == -signal.SIGKILL
    assert output(start(BUILD, folder, log, *path)) == "7714"
    assert 9000 < log.stat().st_size - 2 * 2000 < 9500  # each run computes a sample twice
    assert not [each for each in (*plait_cache.iterdir(), *tmp_path.glob("index/*")) if each.is_dir()]


@pytest.mark.slow
@pytest.mark.parametrize("has_path", [False, True])
def test_ranks_that_start_together_build_it_once(folder, tmp_path, has_path):
    arguments = folder, tmp_path / "log", *[tmp_path / "index"] * has_path
    ranks = [start(BUILD, *arguments, RANK=str(rank), WORLD_SIZE="3") for rank in range(3)]
    assert list(map(output, ranks)) == ["2571"] * 3
    assert 3000 <= (tmp_path / "log").stat().st_size - 2000 < 4300  # a rank that finds a finished folder checks it


def test_an_unfinished_index_of_another_pipeline_is_refused(folder, tmp_path):
    with pytest.raises(plait.PlaitError, match=r"line 501: .*ZeroDivisionError"):
        plait.read(folder).filter(lambda row: 1 / (2500 - row["id"])).index(tmp_path / "index")
    with pytest.raises(plait.ConfigError, match="was made from another pipeline"):
        pipeline(folder).index(tmp_path / "index")


@pytest.mark.slow
def test_on_s3_it_has_the_same_bytes_and_gives_the_same_batches(folder, tmp_path, bucket):
    remote = pipeline(folder).index(f"{bucket.url}/index", storage_options=bucket.options)
    local = pipeline(folder).index(tmp_path / "index")
    assert bucket.contents("index/") == contents(tmp_path / "index")
    assert batches(remote.shuffle(window=300).pack(64)) == batches(local.shuffle(window=300).pack(64))


def stored(path):
    data = plait.read(SAMPLES / "reading" / "data", columns=["id"]).filter(pc.field("id") != 3)
    return data.map(lambda row: {"input_ids": [row["id"]] * (row["id"] % 4)}).index(path, version=1)


def test_a_stored_index_opens_and_is_what_a_new_one_would_be(tmp_path):
    shutil.copytree(SAMPLES / "index-v1", tmp_path / "old")
    assert list(stored(tmp_path / "old").pack(5)) == list(stored(tmp_path / "new").pack(5)) != []
    assert contents(tmp_path / "old") == contents(SAMPLES / "index-v1")
    assert contents(tmp_path / "new")["_index"] == contents(SAMPLES / "index-v1")["_index"]
