import importlib.util
import os
import random
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from itertools import islice

import psutil
import pytest
from checker import check, numbered

import plait
from plait.errors import RowError
from plait.prepare.engines import open_engine
from plait.runtime.workers import WorkerPool


def numbers(count):
    return plait.from_rows({"n": list(range(count))})


class Workers(WorkerPool):
    """A pool with one function."""

    def __init__(self, function, processes):
        super().__init__()
        self.map = partial(super().map, function, processes=processes)


def children():
    return {child.pid for child in psutil.Process().children(recursive=True)}


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def lines(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(f'{{"n": {n}}}\n' for n in range(40)))
    return plait.read(path)


@pytest.mark.slow
def test_batches_are_the_same_for_any_number_of_processes():
    offset = 7

    def batches(processes):
        dataset = numbers(200).shuffle()
        dataset = dataset.map(
            lambda row, rng: {"n": row["n"] + offset, "draw": rng.random()},
            with_rng=True,
            processes=processes,
        )
        with plait.Loader(dataset, 8, format="python") as loader:
            return list(loader)

    expected = batches(0)
    assert sorted(n for batch in expected for n in batch["n"]) == list(range(7, 207))
    assert batches(1) == batches(3) == expected


def test_a_function_from_a_module_loaded_by_its_path_works(tmp_path, monkeypatch):
    path = tmp_path / "loaded_by_path.py"
    path.write_text("def twice(n):\n    return 2 * n\n\ndef step(row):\n    return {'n': twice(row['n'])}\n")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, path.stem, module)
    spec.loader.exec_module(module)
    assert [row["n"] for row in numbers(3).map(module.step, processes=1)] == [0, 2, 4]
    assert [row["n"] for row in numbers(1).map(lambda row, rng: module.step(row), with_rng=True, processes=1)] == [0]


@pytest.mark.slow
def test_a_loader_leaves_no_process():
    before = children()
    dataset = numbers(50).repeat().map(lambda row: {"pid": os.getpid()}, processes=2)
    assert children() == before
    with plait.Loader(dataset, 4, format="python") as loader:
        assert set(next(iter(loader))["pid"]) <= children() - before
        assert len(children() - before) == 2
    assert children() == before


@pytest.mark.slow
def test_a_killed_workers_rows_are_redone(tmp_path):
    def fragile(row):
        mark = tmp_path / str(row["n"])
        if row["n"] in (3, 31) and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return row

    assert list(numbers(40).map(fragile, processes=2)) == list(numbers(40))
    assert sorted(os.listdir(tmp_path)) == ["3", "31"]


@pytest.mark.slow
def test_workers_killed_while_idle_are_replaced():
    workers = Workers(lambda item: os.getpid(), 1)
    pids = []
    for _ in range(4):
        pids += set(workers.map([0, 1, 2]))
        os.kill(pids[-1], signal.SIGKILL)
    workers.close()
    assert len(set(pids)) == 4


@pytest.mark.slow
def test_a_row_that_keeps_killing_workers_is_named(lines):
    deadly = lines.map(lambda row: os._exit(9) if row["n"] == 17 else row, processes=2)
    with pytest.raises(plait.PlaitError, match=r"rows.jsonl, line 18.*killed a worker.*exit code 9"):
        list(deadly)


@pytest.mark.parametrize("kind", [KeyError, StopIteration, SystemExit])
@pytest.mark.slow
def test_an_exception_names_its_row_and_is_chained(lines, kind):
    def fail(row):
        if row["n"] == 21:
            raise kind("no good")
        return row

    with pytest.raises(plait.PlaitError, match=rf"rows.jsonl, line 22.*{kind.__name__}: .?no good") as caught:
        list(lines.map(fail, processes=2))
    assert isinstance(caught.value.__cause__, kind)
    assert "in fail" in str(caught.value.__cause__.__cause__)


def test_exceptions_that_do_not_survive_pickling_still_arrive():
    class Locked(Exception):
        def __init__(self):
            super().__init__("holds a lock")
            self.lock = threading.Lock()

    class Fussy(Exception):
        def __init__(self, one, two):
            super().__init__(f"{one} and {two}")

    def fail(item):
        raise Locked() if item else Fussy(1, 2)

    workers = Workers(fail, 1)
    for item, reason in [(True, "Locked: holds a lock"), (False, "Fussy: 1 and 2")]:
        with pytest.raises(RowError) as caught:
            workers.map([item])
        assert caught.value.reason == reason
        assert "in fail" in str(caught.value.__cause__)
    workers.close()


def test_the_first_failing_item_is_reported_even_if_a_later_one_fails_sooner(tmp_path):
    def fail(item):
        if item == "slow":
            while not (tmp_path / "failed").exists():
                time.sleep(0.01)
            time.sleep(0.1)
        if item == "quick":
            (tmp_path / "failed").touch()
        return item + 1

    workers = Workers(fail, 2)
    with pytest.raises(RowError) as caught:
        workers.map([0, "slow", *range(20), "quick", 0])
    assert caught.value.index == 1
    assert workers.map(list(range(3000))) == list(range(1, 3001))
    assert workers.map([]) == []
    workers.close()


def test_an_item_or_a_result_that_cannot_be_pickled_is_named():
    workers = Workers(lambda item: threading.Lock() if item == 5 else item, 1)
    for items, index, reason in [
        ([0, 1, threading.Lock(), *[0] * 9], 2, "be sent"),
        ([*range(20)], 5, "result"),
    ]:
        with pytest.raises(RowError, match=reason) as caught:
            workers.map(items)
        assert caught.value.index == index
    workers.close()


def test_a_function_that_cannot_be_pickled_is_refused():
    lock = threading.Lock()
    with pytest.raises(plait.ConfigError, match=r"cannot be sent to worker processes.*processes=0"):
        list(numbers(3).map(lambda row: lock and row, processes=1))


@pytest.mark.parametrize(("load", "message"), [(int, "ValueError"), (sys.exit, "die as they start")])
@pytest.mark.slow
def test_a_function_that_cannot_be_loaded_is_not_blamed_on_a_row(load, message):
    class Function:
        def __reduce__(self):
            return load, ("no good",)

    workers = Workers(Function(), 1)
    with pytest.raises(plait.ConfigError, match=message):
        workers.map([1])
    workers.close()


def test_each_worker_gets_the_function_once(tmp_path):
    def load():
        with open(tmp_path / "loads", "a") as file:
            file.write("x")
        return abs

    class Function:
        def __reduce__(self):
            return load, ()

    workers = Workers(Function(), 1)
    assert [workers.map([-n] * 50) for n in range(5)] == [[n] * 50 for n in range(5)]
    workers.close()
    assert (tmp_path / "loads").read_text() == "x"


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.slow
def test_close_from_another_thread_ends_a_map_that_would_never_end(tmp_path, prefetch):
    before, errors = children(), []
    stuck = numbers(2).map(lambda row: ((tmp_path / str(row["n"])).touch(), time.sleep(1000)), processes=2)
    loader = plait.Loader(stuck, 2, prefetch=prefetch)

    def work():
        with pytest.raises(plait.PlaitError, match="closed") as caught:
            list(loader)
        errors.append(caught.value)

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    eventually(lambda: len(os.listdir(tmp_path)) == 2)
    loader.close()
    assert children() == before
    thread.join(30)
    assert len(errors) == 1
    assert children() == before


@pytest.mark.parametrize("streaming", [False, True])
def test_workers_outlive_epochs_seeks_and_loads(streaming):
    before, rows = children(), numbers(400).shuffle().map(lambda row: {**row, "pid": os.getpid()}, processes=2)
    with plait.Loader(rows.filter(bool) if streaming else rows, 8, format="python") as loader:
        first = list(loader)
        workers, state = children() - before, loader.state_dict()
        later = list(loader)
        for move in partial(loader.seek, 3), partial(loader.load_state_dict, state), partial(loader.set_epoch, 9):
            move()
            later += islice(loader, 5)  # and is left with work in flight
        assert [batch["n"] for batch in later[50:60]] == [batch["n"] for batch in first[3:8] + later[:5]]
        assert {pid for batch in first + later for pid in batch["pid"]} == workers == children() - before
        assert len(workers) == 2


def test_workers_see_what_a_function_s_variables_are_in_each_epoch():
    settings = {"factor": 1}
    scaled = numbers(4).map(lambda row: {"n": row["n"] * settings["factor"]}, processes=1)
    with plait.Loader(scaled, 4, format="python") as loader:
        assert list(loader) == [{"n": [0, 1, 2, 3]}]
        settings["factor"] = 10
        assert list(loader) == [{"n": [0, 10, 20, 30]}]


@pytest.mark.slow
def test_a_seek_gets_past_a_row_that_hangs_its_worker(tmp_path):
    def hang(row):
        if row["n"] == 1:
            (tmp_path / "hung").touch()
            time.sleep(1000)
        return row

    with plait.Loader(numbers(9).map(hang, processes=1), 1, format="python") as loader:
        assert next(iter(loader)) == {"n": [0]}
        eventually((tmp_path / "hung").exists)
        loader.seek(7)
        assert list(loader) == [{"n": [7]}, {"n": [8]}]


def test_the_sources_of_a_mix_share_their_workers():
    before = children()
    sources = {
        name: numbers(20).map(lambda row, name=name: {"name": name, "pid": os.getpid()}, processes=processes)
        for name, processes in {"a": 2, "b": 2, "c": 1}.items()
    }
    with plait.Loader(plait.mix(sources), 60, format="python") as loader:
        (batch,) = loader
        assert len(children() - before) == 2
    assert sorted(batch["name"]) == sorted("abc" * 20)
    assert len({pid for name, pid in zip(*batch.values(), strict=True) if name == "c"}) == 1


SCRIPT = """
import os, sys, time
import plait

print("script ran", flush=True)

def work(row):
    print(os.getpid(), flush=True)
    {work}
    return row

loader = plait.Loader(plait.from_rows([{{"n": 1}}]).repeat().map(work, processes=1), 1)
next(iter(loader))
"""


def start(tmp_path, work):
    (tmp_path / "train.py").write_text(SCRIPT.format(work=work))
    return subprocess.Popen([sys.executable, tmp_path / "train.py"], stdout=subprocess.PIPE, text=True)


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_its_workers_end_with_it(tmp_path):
    with start(tmp_path, "time.sleep(0.01)") as script:
        first, *pids = script.communicate(timeout=60)[0].splitlines()
    assert (script.returncode, first) == (0, "script ran")
    assert len(set(pids)) == 1
    assert not running(int(pids[0]))


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a worker ends once it lets go of the GIL")
def test_a_worker_that_holds_the_gil_dies_with_a_killed_parent(tmp_path):
    with start(tmp_path, "sum(range(10**10))") as script:
        script.stdout.readline()
        worker = int(script.stdout.readline())
        script.kill()
    eventually(lambda: not running(worker))


@pytest.mark.slow
def test_a_map_in_processes_passes_the_shared_checker():
    dataset = numbered(40).shuffle().repeat().map(lambda row: {"id": 2 * row["id"]}, processes=2)
    assert len(check(dataset, 6, count=2, worlds=(3,))) == 2


def test_a_function_s_own_state_starts_afresh_after_a_seek():
    generator = random.Random(0)
    with plait.Loader(numbers(4).map(lambda row: {"n": generator.random()}, processes=1), 4, format="python") as loader:
        first = list(loader)
        loader.seek(0)
        assert list(loader) == first


def test_on_windows_worker_processes_are_refused_with_the_way_out(monkeypatch):
    data = numbers(2)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        with pytest.raises(plait.ConfigError, match=r"Windows\. Pass processes=0"):
            data.map(dict, processes=2)
        with pytest.raises(plait.ConfigError, match=r"Windows\. Call cache"), open_engine("local", 2):
            pass
        mapped = data.map(dict, processes=0)
    assert list(mapped) == list(data)
