"""Users' functions on threads, map-style datasets side by side, and global random generators."""

import os
import random
import threading
import warnings
from itertools import islice

import numpy as np
import pytest
from checker import check, column, numbered

import plait


class Items:
    def __init__(self, get, size=60):
        self.get, self.size = get, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.get(index)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.slow
def test_threads_change_no_batch(batched):
    def draw(row, rng):
        return {**row, "x": [each.random() for each in rng] if batched else rng.random()}

    for rows in numbered(60).shuffle().repeat(), numbered(90).filter(lambda row: row["id"] % 3):
        plain, threaded = (rows.map(draw, batched=batched, with_rng=True, threads=n) for n in (0, 3))
        assert check(threaded, 24, count=4) == check(plain, 24, count=4, worlds=())


def test_exactly_so_many_calls_run_at_once():
    barrier, threads = threading.Barrier(3, timeout=30), set()

    def meet(index):
        barrier.wait()
        threads.add(threading.current_thread())
        return {"id": index}

    for dataset in numbered(60).map(lambda row: meet(row["id"]), threads=3), plait.from_rows(Items(meet), threads=3):
        threads.clear()
        assert column(plait.Loader(dataset, 6)) == list(range(60)) and len(threads) == 3


def test_the_error_is_that_of_the_first_row_whichever_fails_soonest():
    later_failed = threading.Event()

    def fail(row):
        if row["id"] == 21:
            later_failed.wait(30)
        if row["id"] == 22:
            later_failed.set()
        if row["id"] in (21, 22):
            raise KeyError(row["id"])
        return row

    loader = plait.Loader(numbered(60).map(fail, threads=2), 4)
    with pytest.raises(plait.PlaitError, match=r"row 22: map\(fail\) failed: KeyError: 21") as caught:
        list(loader)
    assert isinstance(caught.value.__cause__, KeyError) and loader.step == 5


def test_closing_stops_the_threads_within_a_call():
    threads, started, calls = set(), threading.Event(), []

    def slow(row):
        threads.add(threading.current_thread())
        calls.append(row["id"])
        if row["id"] >= 1000:
            started.set()
            threading.Event().wait(0.05)
        return row

    with plait.Loader(numbered(9000).map(slow, threads=2), 1000) as loader:
        next(iter(loader))
        assert started.wait(30)
    assert len(calls) < 1500 and not any(thread.is_alive() for thread in threads)


@pytest.mark.slow
def test_map_style_sources_share_one_pool_of_workers():
    sources = {name: plait.from_rows(Items(lambda n: {"id": n, "pid": os.getpid()}), processes=2) for name in "abc"}
    with plait.Loader(plait.mix(sources).shuffle(), 12) as loader:
        batches = list(loader)
    assert sorted(column(batches)) == sorted([*range(60)] * 3)
    assert len(set(column(batches, "pid"))) <= 2 and os.getpid() not in column(batches, "pid")


@pytest.mark.slow
def test_a_map_style_dataset_on_threads_passes_the_checker():
    items = Items(lambda n: {"id": n})
    assert check(plait.from_rows(items, threads=2).shuffle(), 24) == check(
        plait.from_rows(items).shuffle(), 24, worlds=()
    )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: numbered(1).map(dict, threads=-1), "threads must"),
        (lambda: numbered(1).map(dict, threads=2, processes=2), "not both"),
        (lambda: plait.from_rows(Items(dict), threads=2, processes=2), "not both"),
        (lambda: plait.from_rows([{"id": 1}], processes=2), "these rows are a table"),
    ],
)
def test_wrong_arguments_are_refused(build, message):
    with pytest.raises(plait.ConfigError, match=message):
        build()


def torch_draw():
    import torch

    return torch.rand(1).item()


@pytest.mark.parametrize(
    ("name", "draw"),
    [
        ("random", random.random),
        ("numpy.random", np.random.normal),
        pytest.param("torch", torch_draw, marks=pytest.mark.slow),
    ],
)
def test_a_global_generator_in_a_function_gets_one_warning(name, draw):
    draw()
    for dataset in (
        numbered(30).map(lambda row: {"x": draw()}),
        numbered(30).map(lambda row: {"x": draw()}, threads=2),
        numbered(30).filter(lambda row: draw() < 99),
        plait.from_rows(Items(lambda n: {"x": draw()})),
    ):
        with pytest.warns(UserWarning, match=rf"global generator of {name}\. .*with_rng") as caught:
            list(plait.Loader(dataset, 5))
        assert len(caught) == 1


def test_a_training_loop_s_own_draws_get_no_warning():
    dataset = numbered(300).map(lambda row, rng: {"x": rng.random() + random.Random(1).random()}, with_rng=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len([random.random() + np.random.rand() for _ in islice(plait.Loader(dataset, 1), 99)]) == 99
