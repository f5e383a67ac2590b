"""An index is never used after its results have changed, however that came about."""

import importlib
import os
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from checker import documents, numbered
from support.caches import contents, corpus
from support.files import calls, sample, write

import plait
from plait.formats.parquet import Parquet
from plait.ops.filter import Filter


def kept(row):
    """No digest sees these variables."""
    if str(row["id"]) == os.environ.get("FAIL_AT"):
        raise ValueError
    return row["id"] % int(os.environ["EVERY"])


@pytest.fixture(autouse=True)
def every(monkeypatch):
    monkeypatch.setenv("EVERY", "2")
    return lambda count: monkeypatch.setenv("EVERY", str(count))


@pytest.fixture
def tested(monkeypatch):
    """Gives how many rows the filters have been given since it was last called."""
    seen = calls(monkeypatch, Filter, "kept")

    def count():
        rows, seen[:] = sum(len(rows) for _, rows, _ in seen), []
        return rows

    return count


def test_a_stale_index_in_the_cache_is_built_again_and_its_readers_go_on(every):
    first = numbered(6000).filter(kept).index()
    every(3)
    assert len(numbered(6000).filter(kept).index()) == 4000
    assert [row["id"] for row in first] == list(range(1, 6000, 2))


def test_a_stale_index_at_a_path_is_refused_with_the_first_row_until_a_version_vouches_for_it(tmp_path, every):
    data, path = plait.read(corpus(tmp_path / "data", 900)).filter(kept), tmp_path / "index"
    data.index(path)
    before = contents(path)
    every(4)
    with pytest.raises(plait.ConfigError, match=r"part-0.jsonl, line 3: this row now is kept, .* it is dropped"):
        data.index(path)
    assert len(data.index(path, version="mine")) == 450 and contents(path) == before


@pytest.mark.parametrize("has_path", [False, True])
def test_a_build_does_not_go_on_with_stale_tasks(tmp_path, monkeypatch, every, has_path):
    path, data = tmp_path / "index" if has_path else None, numbered(30_000).filter(kept)
    monkeypatch.setenv("FAIL_AT", "15000")
    with pytest.raises(plait.PlaitError, match="row 15001"):
        data.index(path)
    assert list(Path(path or os.environ["PLAIT_CACHE"]).glob("*work/*.records"))
    monkeypatch.delenv("FAIL_AT")
    every(3)
    assert len(data.index(path)) == 20_000


def test_a_damaged_index_in_the_cache_is_built_again(plait_cache):
    data = documents([3] * 2500)
    data.index()
    (entry,) = plait_cache.glob("index-*.plait")
    good = entry.read_bytes()
    for at in 0, 9999, 10_010, len(good) - 30, len(good) - 1:
        entry.unlink()
        entry.write_bytes(good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :])
        assert len(data.index().pack(3)) == 2500 and entry.read_bytes() == good


def test_a_file_that_is_written_again_is_measured_again(tmp_path, tested):
    for _ in range(2):
        plait.read(write(tmp_path / "a.parquet", sample(3000))).filter(kept).index()
        assert tested() == 3000 + 2 * 1000


@pytest.mark.parametrize("has_path", [False, True])
def test_one_rank_checks_for_each_launch(tmp_path, monkeypatch, tested, every, has_path):
    def opened(rank):
        monkeypatch.setenv("RANK", str(rank))
        return len(numbered(6000).filter(kept).index(tmp_path / "index" if has_path else None)), tested()

    opened(0)
    monkeypatch.setenv("WORLD_SIZE", "4")
    for _ in range(2):
        assert list(map(opened, [2, 0, 3, 1])) == [(3000, 6000 // 16), (3000, 0), (3000, 0), (3000, 0)]
    every(3)
    for rank in range(4):
        if has_path:
            with pytest.raises(plait.ConfigError, match="this row now"):
                opened(rank)
        else:
            assert opened(rank)[0] == 4000


def test_a_rank_that_runs_ahead_does_not_hand_the_others_its_next_pipelines_index(monkeypatch, every):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        for count, rows in (2, 300), (3, 400):
            every(count)
            assert len(numbered(600).filter(kept).index()) == rows


def test_the_sample_reads_few_blocks_of_many(tmp_path, monkeypatch):
    data = plait.read(write(tmp_path / "a.parquet", sample(30_000), 100)).filter(kept)
    data.index()
    decoded = calls(monkeypatch, Parquet, "decode")
    data.index()
    offsets = [unit.offset for _, _, _, unit, _ in decoded]
    assert len(offsets) <= 64 and min(offsets) < 10 and max(offsets) > 290


# One row of 20,000 differs, which no sample is likely to hold.
EDITS = {
    "a module's attribute": ("T = {}", "lambda row: row['id'] != settings.T"),
    "a class's attribute": ("class C:\n T = {}", "lambda row: row['id'] != settings.C.T"),
    "a helper in another file": ("def ok(n):\n return n != {}", "lambda row: settings.ok(row['id'])"),
    "a cached helper": ("@functools.cache\ndef t():\n return {}", "lambda row: row['id'] != settings.t()"),
    "a property": (
        "class C:\n @property\n def t(self):\n  return {}\nc = C()",
        "lambda row: row['id'] != settings.c.t",
    ),
    "a base class": ("class B:\n T = {}\nclass C(B): ...\nc = C()", "lambda row: row['id'] != settings.c.T"),
    "a Decimal": ("T = Decimal({})", "lambda row: row['id'] != settings.T"),
    "a timedelta": ("T = datetime.timedelta({})", "lambda row: row['id'] != settings.T.days"),
    "a regex": ("match = re.compile('{}').fullmatch", "lambda row: not settings.match(str(row['id']))"),
    "a dataclass": ("@dataclass(slots=True)\nclass C:\n t: int\nc = C({})", "lambda row: row['id'] != settings.c.t"),
    "a large set": ("T = {{{}, *range(-5000, 0)}}", "lambda row: row['id'] not in settings.T"),
    "an array": ("T = np.array([{}])", "lambda row: row['id'] != settings.T[0]"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_that_changes_one_row_is_seen(tmp_path, monkeypatch, edit):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    imports = "import datetime, functools, re, numpy as np; from dataclasses import *; from decimal import Decimal\n"
    write(tmp_path / "program.py", f"import settings\ntest = {EDITS[edit][1]}")
    for dropped in 10_001, 10_002:
        write(tmp_path / "settings.py", imports + EDITS[edit][0].format(dropped))
        importlib.invalidate_caches()
        try:
            data = numbered(20_000).filter(importlib.import_module("program").test).index()
        finally:
            del sys.modules["program"], sys.modules["settings"]
        assert [row["id"] for row in data.skip(dropped - 1).take(2)] == [dropped - 1, dropped + 1]


@pytest.mark.slow
def test_a_huge_or_unreadable_object_is_no_obstacle_and_hides_no_threshold(tested):
    def data(limit):
        chain = None
        for _ in range(150_000):
            chain = [chain]
        model = {"layers": chain, "lock": threading.Lock(), "weights": np.broadcast_to(0.0, (2**40,))}
        return numbered(3000).filter(lambda row: model and row["id"] != limit).index()

    assert [(len(data(limit)), tested()) for limit in (5, 5, -1)] == [(2999, 5000), (2999, 1000), (3000, 5000)]
