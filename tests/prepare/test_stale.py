"""An index or a cache is never used after its results have changed, however that came about."""

import importlib
import os
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from checker import numbered
from support.caches import contents, corpus
from support.files import calls, sample, write

import plait
from plait.formats.parquet import Parquet
from plait.ops.filter import Filter
from plait.prepare import samples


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


@pytest.mark.parametrize(("store", "has_path"), [("index", False), ("index", True), ("cache", True)])
def test_one_rank_checks_for_each_launch(tmp_path, monkeypatch, tested, every, store, has_path):
    def opened(rank):
        monkeypatch.setenv("RANK", str(rank))
        return len(getattr(numbered(6000).filter(kept), store)(tmp_path / "out" if has_path else None)), tested()

    opened(0)
    monkeypatch.setenv("WORLD_SIZE", "4")
    for _ in range(2):
        (rows, first), *others = map(opened, [2, 0, 3, 1])
        assert rows == 3000 and 1000 < first < 2000 and others == [(3000, 0)] * 3
    every(3)
    for rank in range(4):
        if has_path:
            with pytest.raises(plait.ConfigError, match=r"this row now|does not hold|no longer gives"):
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
    data = plait.read(write(tmp_path / "a.parquet", sample(10_000), 20)).filter(kept)
    data.index()
    decoded = calls(monkeypatch, Parquet, "decode")
    data.index()
    offsets = [unit.offset for _, _, _, unit, _ in decoded]
    assert len(set(offsets)) <= 200 and min(offsets) < 10 and max(offsets) > 490


# One row differs, which the sample does not hold.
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
    "a dict": ("T = dict(limits=dict(id={}))", "lambda row: row['id'] != settings.T['limits']['id']"),
    "arguments": ("T = argparse.Namespace(t={})", "lambda row: row['id'] != settings.T.t"),
    "an enum": ("class E(enum.Enum):\n T = {}", "lambda row: row['id'] != settings.E.T.value"),
    "a partial": ("test = functools.partial(lambda t, row: row['id'] != t, {})", "settings.test"),
    "a default": ("test = lambda row, t={}: row['id'] != t", "settings.test"),
    "a closure": ("test = (lambda t: lambda row: row['id'] != t)({})", "settings.test"),
    "a class method": ("class C:\n T = {}\n ok = classmethod(lambda c, row: row['id'] != c.T)", "settings.C.ok"),
    "a cached property": (
        "class C:\n t = functools.cached_property(lambda self: {})\nc = C()",
        "lambda row: row['id'] != settings.c.t",
    ),
    "a named tuple": ("T = collections.namedtuple('T', 't')({})", "lambda row: row['id'] != settings.T.t"),
    "a read-only dict": ("T = types.MappingProxyType(dict(t={}))", "lambda row: row['id'] != settings.T['t']"),
    "a set's method": ("has = {{{}}}.__contains__", "lambda row: not settings.has(row['id'])"),
    "an Arrow array": ("T = pa.array([{}])", "lambda row: row['id'] != settings.T[0].as_py()"),
    "an attribute by name": ("T = {}", "lambda row: row['id'] != getattr(settings, 'T')"),
    "a module's __getattr__": (
        "def __getattr__(name):\n return dict(T={}).get(name)",
        "lambda row: row['id'] != settings.T",
    ),
    "an import inside": (
        "T = {}",
        "0\ndef test(row):\n import settings\n return row['id'] != settings.T\ndel settings",
    ),
    "a name imported inside": (
        "T = {}",
        "0\ndef test(row):\n from settings import T\n return row['id'] != T\ndel settings",
    ),
    "a first import inside": (
        "T = {}",
        "0\ndef test(row):\n import settings\n return row['id'] != settings.T\n"
        "del settings, __import__('sys').modules['settings']",
    ),
    "a single dispatch": (
        "@functools.singledispatch\ndef t(x): ...\nt.register(int, lambda x: {})",
        "lambda row: row['id'] != settings.t(0)",
    ),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_that_changes_one_row_is_seen(tmp_path, monkeypatch, edit):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(samples, "spread", lambda gauge, count: np.arange(10))
    monkeypatch.setattr(samples, "with_enough_kept", lambda sample, *_: sample)
    imports = (
        "import argparse, collections, datetime, enum, functools, re, types, numpy as np, pyarrow as pa\n"
        "from dataclasses import dataclass\nfrom decimal import Decimal\n"
    )
    write(tmp_path / "program.py", f"import settings\ntest = {EDITS[edit][1]}")
    for dropped in 1501, 1502:
        write(tmp_path / "settings.py", imports + EDITS[edit][0].format(dropped))
        importlib.invalidate_caches()
        try:
            data = numbered(3000).filter(importlib.import_module("program").test).index()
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
