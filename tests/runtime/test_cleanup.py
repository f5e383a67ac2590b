"""What ends or is freed while a loader runs leaves nothing behind, and swallows no Ctrl-C."""

import gc
import sys
import threading
import weakref
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.files import sample, write

import plait
from plait.runtime import executor

CALLBACK_FILES = weakref.__file__, sys.modules["_weakrefset"].__file__


def test_short_epochs_leave_no_idle_threads(monkeypatch):
    monkeypatch.setattr(executor, "_IDLE_SECONDS", 1000)  # so that none ends only because time has passed
    used = set()

    def note(row):
        used.add(threading.current_thread())
        return row

    with plait.Loader(plait.from_rows({"n": list(range(8))}).map(note, threads=2), 4) as loader:
        for _ in range(30):
            assert len(list(loader)) == 2
        earlier = used.copy()
        assert len(list(loader)) == 2
        for thread in earlier:
            thread.join(30)
            assert not thread.is_alive()
    assert earlier and not any(thread.is_alive() for thread in used)


def shuffled(folder, kind):
    return plait.read(write(folder / f"a.{kind}", sample(6000, width=200))).shuffle(window=1000)


def packed_by_index(folder):
    pq.write_table(pa.table({"text": ["some words"] * 3000}), folder / "a.parquet", row_group_size=100)
    return plait.read(folder / "a.parquet").tokenize("bytes").index().shuffle(window=200).pack(4)


@pytest.mark.parametrize(
    "make",
    [
        lambda folder: shuffled(folder, "parquet"),
        lambda folder: shuffled(folder, "arrow"),
        lambda folder: shuffled(folder, "jsonl").map(dict, threads=2),
        packed_by_index,
    ],
    ids=["blocks", "mapped files", "threads", "windows of tokens"],
)
@pytest.mark.parametrize("prefetch", [0, 2])
def test_ctrl_c_cannot_land_in_a_finalizer_where_python_would_ignore_it(tmp_path, monkeypatch, make, prefetch):
    ignored = []
    monkeypatch.setattr(sys, "unraisablehook", lambda unraisable: ignored.append(unraisable.object))

    def interrupt_finalizers(frame, event, _):
        code = frame.f_code
        is_callback = code.co_filename in CALLBACK_FILES and code.co_name in ("remove", "_remove", "__call__")
        if event == "call" and (is_callback or code.co_name == "__del__"):
            raise KeyboardInterrupt

    # With no memory to spare, no block is kept for the next epoch.
    with plait.Loader(make(tmp_path), 500, lanes=2, prefetch=prefetch, memory=2**20) as loader:
        batches = len(list(loader))
        gc.collect()  # what other tests left
        sys.setprofile(interrupt_finalizers)
        try:
            assert [len(list(loader)) for _ in range(2)] == [batches, batches]
            loader.close()
            gc.collect()
        finally:
            sys.setprofile(None)
    assert ignored == []


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_file_is_unmapped_with_its_last_row(tmp_path):
    with plait.Loader(shuffled(tmp_path, "arrow"), 500) as loader:
        next(iter(loader))
        assert str(tmp_path) in Path("/proc/self/maps").read_text()
    del loader
    gc.collect()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
