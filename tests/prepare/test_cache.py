"""Dataset.cache: the same rows, computed once, and then indexed."""

import datetime
import decimal
import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from checker import check, column, documents, numbered
from hypothesis import given, settings
from hypothesis import strategies as st
from support.caches import contents, corpus
from support.files import calls

import plait
from plait.ops.pack import Pack
from plait.prepare import shards
from plait.prepare.cache import cached
from plait.prepare.source import CacheSource

pytestmark = pytest.mark.filterwarnings("ignore:.* was cached with ")

SAMPLE = Path(__file__).parents[1] / "samples" / "cache-v1"


def texts(count=1500):
    return plait.from_rows({"id": range(count), "text": [f"{id}:" + "x" * (id * 7 % 90) for id in range(count)]})


def never(row):
    raise AssertionError("this row was computed again")


PIPELINES = {
    "plain": lambda: texts(),
    "sliced": lambda: texts().skip(100).take(1000),
    "shuffled": lambda: texts().shuffle(window=200).tokenize("bytes"),
    "filtered": lambda: texts().filter(pc.field("id") > 600).filter(lambda row: row["id"] % 3),
    "random map": lambda: texts().map(lambda row, rng: {"draw": int(rng.integers(1000))}, with_rng=True),
    "packed": lambda: texts().filter(lambda row: row["id"] % 3).tokenize("bytes").pack(32, boundaries=True),
    "best fit": lambda: texts().tokenize("bytes").pack(64, method="best_fit", overflow="drop"),
    "buffered": lambda: texts().tokenize("bytes").pack(64, pad_id=0).shuffle_buffer(100),
    "repeated": lambda: texts(300).shuffle().filter(lambda row: row["id"] % 2).repeat(5),
    "mixed": lambda: plait.mix({"a": numbered(700), "b": numbered(300, 700)}, label="source"),
    "iterable": lambda: plait.from_iterable(lambda: ({"id": id} for id in range(512))),
}


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.slow
def test_a_cache_holds_exactly_the_rows_of_the_dataset(name, tmp_path):
    data = PIPELINES[name]()
    rows, stored = list(data), data.cache(tmp_path)
    assert list(stored) == rows and len(stored) == len(rows)
    assert list(plait.read(tmp_path)) == rows
    assert [row for file in sorted(tmp_path.glob("*.arrow")) for row in _rows_of(file)] == rows


def _rows_of(file):
    return pa.ipc.open_file(file).read_all().to_pylist()


@settings(max_examples=40)
@given(
    st.lists(st.integers(0, 30), max_size=40),
    st.sampled_from([1, 20]),
    st.integers(1, 12),
    st.sampled_from(["concat", "best_fit"]),
    st.sampled_from(["split", "truncate", "drop"]),
    st.sampled_from([None, 50_000]),
)
@pytest.mark.slow
def test_packing_side_by_side_writes_the_bytes_of_packing_in_turn(
    tmp_path_factory, lengths, times, length, method, overflow, pad_id
):
    data = documents([3, 2, *lengths * times]).filter(pc.field("id") != 1)
    data = data.pack(length, method=method, overflow=overflow, pad_id=pad_id, boundaries=True)
    one, other = tmp_path_factory.mktemp("one"), tmp_path_factory.mktemp("other")
    assert list(data.cache(one)) == list(data)
    cached(data._op, other, engine=lambda function, tasks: [function(task) for task in tasks[::-1]][::-1])
    assert contents(one) == contents(other)


def test_a_cache_keeps_the_promise_on_any_number_of_ranks(tmp_path):
    stored = texts(700).filter(lambda row: row["id"] % 7).cache(tmp_path)
    batches = check(stored.shuffle(window=100), 120, lanes=24, count=6)
    assert sorted(column(batches)) == [id for id in range(700) if id % 7] != column(batches)
    assert [row["id"] for row in stored.skip(5).take(3)] == [6, 8, 9]


def test_read_gives_a_cache_the_same_order_and_state(tmp_path):
    stored = texts().tokenize("bytes").pack(16).cache(tmp_path)
    first, second = (plait.Loader(each.shuffle(window=600), 8) for each in (stored, plait.read(tmp_path)))
    first.seek(17)
    second.load_state_dict(first.state_dict())
    assert np.array_equal(next(iter(first))["input_ids"], next(iter(second))["input_ids"])


def test_a_seek_and_a_rank_read_only_their_own_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_BLOCK_ROWS", 32)
    stored = numbered(6400).filter(pc.field("id") >= 0).cache(tmp_path).shuffle(window=256)
    decoded, decode = set(), CacheSource.decode
    monkeypatch.setattr(CacheSource, "decode", lambda self, block: decoded.add(block) or decode(self, block))
    assert len(list(plait.Loader(stored, 64, lanes=8, rank=3, world_size=8, prefetch=0))) == 100
    assert 25 <= len(decoded) <= 30  # of 200
    decoded.clear()
    loader = plait.Loader(stored.repeat(), 64, lanes=8, rank=3, world_size=8, prefetch=0)
    loader.seek(10**9)
    next(iter(loader))
    assert 1 <= len(decoded) <= 3


def test_packed_rows_come_as_matrices_and_so_do_those_made_from_them(tmp_path):
    stored = texts().tokenize("bytes").pack(16).cache(tmp_path)
    batch = next(iter(plait.Loader(stored.map(lambda row: {**row, "labels": row["input_ids"]}), 4)))
    assert batch["input_ids"].shape == batch["labels"].shape == (4, 16)


def test_large_rows_make_small_blocks_and_several_files(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_FILE_BYTES", 6 * 2**20)
    data = numbered(16).map(lambda row: {"blob": {"parts": [bytes([row["id"]]) * 2**20]}})
    assert list(data.cache(tmp_path)) == list(data)
    assert [pa.ipc.open_file(file).num_record_batches for file in sorted(tmp_path.glob("*.arrow"))] == [2, 2]


def test_a_sudden_run_of_huge_rows_is_read_back(tmp_path):
    data = numbered(300).map(lambda row: {"blob": bytes([row["id"] % 256]) * (2**20 if 100 < row["id"] < 170 else 1)})
    assert list(data.cache(tmp_path)) == list(data)


def test_every_type_keeps_its_values(tmp_path):
    words = pa.array(["a", None, "b" * 40] * 200)
    table = pa.table(
        {
            "coded": words.dictionary_encode(),
            "view": words.cast(pa.string_view()),
            "nested": pa.StructArray.from_arrays([words.dictionary_encode()], ["word"]),
            "pairs": pa.array([[("k", 1)], None, []] * 200, pa.map_(pa.string(), pa.int8())),
            "when": [datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc), None, None] * 200,
            "exact": [decimal.Decimal("1.50"), None, None] * 200,
            "flag": [True, None, False] * 200,
            "nothing": [None] * 600,
            "lists": [[[1.5], None], None, []] * 200,
        }
    )
    assert list(plait.from_rows(table).cache(tmp_path)) == table.to_pylist()


def test_types_that_widen_from_shard_to_shard_become_one(tmp_path):
    def widen(row):
        id = row["id"]
        return {
            "note": None if id < 600 else "late",
            "score": id if id < 900 else 0.5,
            "tags": [] if id < 300 else [{"tag": "x"}],
            "grid": np.full((2, 2), id if id < 900 else 0.5),
        }

    stored = numbered(1200).map(widen).cache(tmp_path)
    assert list(stored) == list(numbered(1200).map(widen))
    batch = next(iter(plait.Loader(stored, 4)))
    assert batch["score"].dtype == np.float64 and batch["grid"].shape == (4, 2, 2)


@pytest.mark.parametrize(
    ("start", "late", "message"),
    [(256, "text", "cannot be cached.*'value'"), (300, "text", "row 301: .*'value'"), (9, object(), "row 10: ")],
)
def test_values_that_have_no_one_type_are_refused(start, late, message, tmp_path):
    data = numbered(2000).map(lambda row: {"value": 1 if row["id"] < start else late})
    for _ in range(2):
        with pytest.raises(plait.DataError, match=message):
            data.cache(tmp_path)


def test_an_empty_result_keeps_its_columns(tmp_path):
    stored = texts().filter(lambda row: False).tokenize("bytes").pack(8).cache(tmp_path / "a")
    assert len(stored) == 0 and stored.schema.names == ["input_ids"] and list(plait.Loader(stored, 4)) == []
    assert list(plait.read(tmp_path / "a")) == list(texts().take(0).map(never).cache(tmp_path / "b")) == []


def test_what_was_lost_on_the_way_is_told_and_kept(tmp_path):
    data = documents([11, 4, 5, 3]).filter(pc.field("id") != 3).pack(8, overflow="drop")
    with pytest.warns(UserWarning, match="1 dropped documents, 12 dropped tokens"):
        data.cache(tmp_path / "a")
    told = "cached with 1 dropped documents, 12 dropped tokens, 1 filtered rows"
    assert told in data.cache(tmp_path / "a").shuffle().explain()
    assert told in data.cache(tmp_path / "a").cache(tmp_path / "b").explain()


@pytest.mark.filterwarnings("ignore:Skipping")
def test_skipped_records_are_still_counted(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"id": 1}\n{"id": \n{"id": 3}\n')
    stored = plait.read(tmp_path / "a.jsonl", on_error="skip").cache(tmp_path / "out")
    assert plait.Loader(stored, 2).stats()["dropped"]["bad_records"] == 1


def test_a_finished_folder_is_only_read_even_after_a_move(tmp_path):
    rows = list(plait.read(corpus(tmp_path / "data")).map(dict).cache(tmp_path / "out"))
    moved = shutil.copytree(tmp_path / "out", tmp_path / "moved [1]", ignore=lambda *_: [".lock"])
    (moved / "README.md").write_text("Notes.")
    moved.chmod(0o555)
    before = moved.stat().st_mtime_ns
    assert list(plait.read(shutil.copytree(tmp_path / "data", tmp_path / "copy")).map(dict).cache(moved)) == rows
    assert moved.stat().st_mtime_ns == before


@pytest.mark.parametrize(
    ("fact", "change"),
    [
        ("data", lambda file: plait.read(file).take(5).cache),
        ("data", lambda file: numbered(9).cache),
        ("columns", lambda file: plait.read(file, columns=["id"]).cache),
        ("steps", lambda file: plait.read(file).shuffle().cache),
        ("version", lambda file: lambda folder: plait.read(file).cache(folder, version=2)),
    ],
)
def test_a_folder_made_from_something_else_is_refused(fact, change, tmp_path):
    pq.write_table(pa.table({"id": range(9), "text": ["a"] * 9}), file := tmp_path / "a.parquet")
    plait.read(file).cache(tmp_path / "out", version=1 if fact == "version" else None)
    before = contents(tmp_path / "out")
    with pytest.raises(plait.ConfigError, match=rf"{fact} then: .*\n *{fact} now: "):
        change(file)(tmp_path / "out")
    assert contents(tmp_path / "out") == before


def test_other_weights_are_refused(tmp_path):
    sources = {"a": numbered(5), "b": numbered(5, 5)}
    plait.mix(sources, {"a": 1, "b": 1}).cache(tmp_path)
    with pytest.raises(plait.ConfigError, match="weights then"):
        plait.mix(sources, {"a": 1, "b": 3}).cache(tmp_path)


def test_a_failed_run_binds_the_folder_only_once_it_has_written_rows(tmp_path):
    with pytest.raises(plait.PlaitError, match="row 1: map"):
        numbered(600).map(never).cache(tmp_path)
    with pytest.raises(plait.PlaitError, match="row 301: map"):
        numbered(600).map(lambda row: never(row) if row["id"] == 300 else row).cache(tmp_path, version=2)
    with pytest.raises(plait.ConfigError, match="version then: 2"):
        numbered(600).map(dict).cache(tmp_path, version=3)


@pytest.mark.parametrize("name", ["notes.txt", "00000-0.arrow", "inner/a.jsonl"])
def test_a_folder_with_other_files_is_refused_and_left_alone(name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(plait.ConfigError, match="a folder of its own"):
        numbered(3).cache(tmp_path)
    assert os.listdir(tmp_path) == [name.partition("/")[0]] and contents(tmp_path) == {name: b"mine"}


def test_a_folder_with_a_work_folder_of_the_users_is_refused(tmp_path):
    (tmp_path / "_work").mkdir()
    (tmp_path / "_work" / ".notes").write_text("mine")
    with pytest.raises(plait.ConfigError, match="holds _work"):
        numbered(3).cache(tmp_path)


def test_data_added_to_a_finished_folder_is_refused(tmp_path):
    numbered(3).cache(tmp_path)
    shutil.copy(tmp_path / "00000-0.arrow", tmp_path / "00001-0.arrow")
    with pytest.raises(plait.ConfigError, match=r"holds 00001-0\.arrow"):
        numbered(3).cache(tmp_path)


def test_wrong_arguments_are_refused_before_anything_is_written(tmp_path):
    (tmp_path / "file").write_text("")
    for call, message in [
        (lambda: numbered(3).repeat().cache(tmp_path / "out"), "endless"),
        (lambda: numbered(3).cache(None), "folder must be a path"),
        (lambda: numbered(3).cache(tmp_path / "out", version=len), "version must be"),
        (lambda: numbered(3).cache(tmp_path / "out", storage_options=1), "storage_options must be"),
        (lambda: numbered(3).cache(tmp_path / "file"), "It must be a folder"),
    ]:
        with pytest.raises(plait.ConfigError, match=message):
            call()
    assert os.listdir(tmp_path) == ["file"]


@pytest.mark.parametrize("name", ["filtered", "packed", "iterable"])
@pytest.mark.parametrize("harm", [Path.unlink, lambda file: os.truncate(file, 100)])
def test_a_missing_or_cut_shard_is_written_again_and_no_other(name, harm, tmp_path):
    PIPELINES[name]().cache(tmp_path)
    before, (first, second, *_) = contents(tmp_path), sorted(tmp_path.glob("*.arrow"))
    harm(second)
    inode = first.stat().st_ino
    with pytest.warns(UserWarning, match=f"Writing {second.name}"):
        PIPELINES[name]().cache(tmp_path)
    assert contents(tmp_path) == before and first.stat().st_ino == inode


def test_a_lost_shard_is_never_replaced_by_other_rows(tmp_path):
    numbered(600).map(dict).cache(tmp_path)
    (tmp_path / "00001-0.arrow").unlink()
    with pytest.raises(plait.DataError, match="no longer gives the rows"), pytest.warns(UserWarning):
        numbered(600).map(lambda row: {"id": -row["id"]}).cache(tmp_path)
    assert not (tmp_path / "00001-0.arrow").exists()


def test_a_flipped_bit_is_noticed(tmp_path):
    texts().cache(tmp_path)
    file = tmp_path / "00002-0.arrow"
    file.write_bytes(file.read_bytes().replace(b"600:x", b"600:y").replace(b"601:x", b"601:y"))
    with pytest.raises(plait.DataError, match=r"00002-0\.arrow is damaged"):
        list(texts().cache(tmp_path))


@pytest.mark.parametrize(("text", "message"), [("{", "is damaged"), ('{"format": 4}', "format 4.*Upgrade")])
def test_a_manifest_that_cannot_be_used_says_why(text, message, tmp_path):
    (tmp_path / "_cache.json").write_text(text)
    with pytest.raises(plait.DataError, match=message):
        numbered(3).cache(tmp_path)


def test_read_knows_a_cache_folder(tmp_path):
    documents([11, 4, 5]).pack(8, overflow="drop").cache(tmp_path / "a")
    dropped = plait.Loader(plait.read(tmp_path / "a", columns="input_ids"), 1).stats()["dropped"]
    assert (dropped["documents"], dropped["tokens"]) == (1, 12)
    assert len(list(plait.read(tmp_path / "a").pack(4))) == 2
    (tmp_path / "a" / "00000-0.arrow").unlink()
    with pytest.raises(plait.DataError, match=r"00000-0\.arrow is missing"):
        plait.read(tmp_path / "a")
    with pytest.raises(plait.PlaitError, match="row 301"):
        numbered(600).map(lambda row: never(row) if row["id"] == 300 else row).cache(tmp_path / "b")
    with pytest.raises(plait.DataError, match="is unfinished"):
        plait.read(tmp_path / "b")


SCRIPT = """
    import os, signal, sys, plait
    def note(row):
        with open(sys.argv[2], "a") as log:
            print(row["id"], file=log)
        if row["id"] == int(sys.argv[3]):
            os.kill(os.getpid(), signal.SIGKILL)
        return row
    class Counting:
        at = 0
        def __iter__(self):
            for self.at in range(self.at + 1, 3001):
                yield note({"id": self.at - 1})
        def state_dict(self): return {"at": self.at}
        def load_state_dict(self, state): self.at = state["at"]
    rows = plait.from_rows({"id": range(3000), "text": ["word " * (id % 9) for id in range(3000)]}).map(note)
    print(len(PIPELINE.cache(sys.argv[1], version=1)))
"""


def start(pipeline, folder, log, fatal_row=-1, **options):
    script = textwrap.dedent(SCRIPT).replace("PIPELINE", pipeline)
    command = [sys.executable, "-W", "ignore", "-c", script, folder, log, str(fatal_row)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, **options)


@pytest.mark.parametrize(
    "pipeline",
    [
        "rows.filter(lambda row: row['id'] % 5)",
        "rows.filter(lambda row: row['id'] % 5).tokenize('bytes').pack(16)",
        "rows.tokenize('bytes').pack(48, method='best_fit')",
        "plait.from_iterable(Counting)",
    ],
)
@pytest.mark.slow
def test_a_killed_run_goes_on_and_ends_with_the_same_bytes(pipeline, tmp_path):
    with start(pipeline, tmp_path / "whole", tmp_path / "log0") as whole:
        assert start(pipeline, tmp_path / "out", tmp_path / "log1", 2500).wait() == -signal.SIGKILL
        finished = {file: file.stat().st_mtime_ns for file in (tmp_path / "out").glob("*.arrow")}
        assert start(pipeline, tmp_path / "out", tmp_path / "log2").communicate()[0] == whole.communicate()[0]
    assert min(map(int, (tmp_path / "log2").read_text().split())) > 1000
    assert finished and all(file.stat().st_mtime_ns == time for file, time in finished.items())
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


@pytest.mark.slow
def test_of_many_ranks_one_writes(tmp_path):
    ranks = [start("rows", tmp_path / "out", tmp_path / "log") for _ in range(4)]
    assert [rank.communicate()[0] for rank in ranks] == [b"3000\n"] * 4
    assert (tmp_path / "log").read_text().split() == [str(id) for id in range(3000)]


@pytest.mark.slow
def test_progress_shows_on_a_terminal_only(tmp_path):
    screen, terminal = pty.openpty()
    with start(
        "rows", "[red]", "log", stderr=terminal, cwd=tmp_path, env=os.environ | {"TERM": "xterm", "COLUMNS": "300"}
    ):
        os.close(terminal)
        shown = b""
        while b"[red]: 3,000 rows" not in shown:
            shown += os.read(screen, 4096)  # fails once the process has gone
    os.close(screen)
    assert start("rows", tmp_path / "b", tmp_path / "log", stderr=subprocess.PIPE).communicate()[1] == b""


def sample_pipeline():
    return texts(6).filter(lambda row: row["id"] != 2).tokenize("bytes").pack(16)


def test_the_saved_sample_of_format_1_still_opens(tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "sample")
    stored = sample_pipeline().cache(folder)
    assert list(stored) == list(sample_pipeline()) and contents(folder) == contents(SAMPLE)
    assert "d387bea4ebe0f0cd" in json.dumps(plait.Loader(stored, 2).state_dict())


def unfinished_pipeline(kind, fn):
    rows = plait.from_rows([{"id": id, "text": "x" * (id % 3), "meta": {"b": id % 2, "a": True}} for id in range(600)])
    kept = rows.filter(pc.field("id").isin(range(5, 600)))
    if kind == "packed":
        return kept.map(fn).tokenize("bytes").pack(4)
    return plait.mix({"a": kept, "b": rows.take(20)}, {"a": 0.9, "b": 0.1}).select_columns(["id", "meta"]).map(fn)


@pytest.mark.parametrize("kind", ["mixed", "packed"])
def test_an_unfinished_sample_of_format_1_is_finished_without_doing_its_part_again(kind, tmp_path):
    """The packed one was stopped while it stored its documents, as `plait prepare` does."""
    folder, seen = shutil.copytree(SAMPLE.with_name(f"cache-v1-unfinished-{kind}"), tmp_path / "sample"), []
    stored = unfinished_pipeline(kind, lambda row: seen.append(row["id"]) or row).cache(folder, version=1)
    assert list(stored) == list(unfinished_pipeline(kind, dict))
    assert min(seen) > 200 and not (folder / "_work").exists()


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("engine", [None, map])
def test_a_cache_is_finished_and_repaired_in_the_order_that_it_began_in(order, engine, tmp_path, monkeypatch):
    def packed(function):
        documents = texts(600).shuffle().map(function).tokenize("bytes")
        return documents.pack(64, method="best_fit", overflow="drop", columns=["input_ids"], boundaries=False)._op

    with pytest.raises(plait.PlaitError, match="computed again"):
        cached(packed(never), tmp_path, engine=engine)
    manifest = tmp_path / "_cache.json"
    (tmp_path / "_work" / "00009.complete").touch()  # so that it counts as begun
    if order == 1:
        manifest.write_text(json.dumps({"format": 1, "made_from": json.loads(manifest.read_text())["made_from"]}))
    bound = calls(monkeypatch, Pack, "bind")
    cached(packed(dict), tmp_path, engine=engine)
    before = contents(tmp_path)
    (tmp_path / "00000-0.arrow").unlink()
    with pytest.warns(UserWarning, match="again"):
        cached(packed(dict), tmp_path)
    assert {(context.order, pack.upstream.traits.shuffled) for pack, context in bound} == {(order, True)}
    assert contents(tmp_path) == before and json.loads(manifest.read_text()).get("order", 1) == order
