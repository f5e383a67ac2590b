"""Where tasks run. An engine works like `map`, and does a dead worker's task again."""

from __future__ import annotations

import logging
import os
import pickle
import sys
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, redirect_stdout
from functools import partial
from typing import Any

from plait.errors import ConfigError, PlaitError, RowError, import_extra, one_of, whole_number
from plait.prepare.build import Engine
from plait.runtime.executor import parallel_map
from plait.runtime.machine import cores
from plait.runtime.workers import Shipped, WorkerPool, dump_function, need_posix

Function = Callable[[Any], Any]

_ONE_CORE = {"RAYON_NUM_THREADS": "1"}  # a worker has one core, and so has its tokenizer
_loaded: dict[str, Function] = {}  # in a Ray worker. A function holds a catalog and a tokenizer, so it is sent once.


@contextmanager
def open_engine(name: str, workers: int | None) -> Iterator[Engine]:
    """`workers` is the most tasks at a time: by default, one for each core of the machine or the cluster."""
    count = None if workers is None else whole_number("--workers", workers)
    with (_local if one_of("--engine", name, ("local", "ray")) == "local" else _ray)(count) as engine:
        yield engine


@contextmanager
def _local(workers: int | None) -> Iterator[Engine]:
    need_posix("Call cache() or index() from Python")
    processes = workers or cores()

    def run(function: Shipped, item: Any) -> Any:
        try:
            return pool.call(function, processes, [item], range(1))[0]
        except RowError as error:
            raise _failure(error.__cause__, error.reason) from error.__cause__

    with closing(WorkerPool(_ONE_CORE)) as pool:
        yield lambda function, items: parallel_map(partial(run, _shipped(function)), items, processes)


@contextmanager
def _ray(workers: int | None) -> Iterator[Engine]:
    ray = import_extra("ray", "ray")
    try:
        ray.init(address="auto", log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise ConfigError(
            f"Cannot join a Ray cluster. Run this on one of its nodes, or set RAY_ADDRESS. Ray says: {error}"
        ) from error
    remote = ray.remote(max_retries=5)(_run_on_ray)

    def results(function: Function, items: Sequence[Any]) -> Iterator[Any]:
        key, pickled = uuid.uuid4().hex, _shipped(function).pickled
        stored = [ray.put(pickled)]  # Ray fetches an argument for every task, unless it is in a list
        due: deque[Any] = deque()
        running: list[Any] = []
        try:
            for item in items:
                if workers and len(running) >= workers:
                    _, running = ray.wait(running)
                    while due and due[0] not in running:
                        yield ray.get(due.popleft())
                due.append(remote.remote(key, stored, item))
                running.append(due[-1])
            yield from map(ray.get, due)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            raise _failure(cause, repr(cause) if cause else str(error)) from cause or error

    try:
        with redirect_stdout(sys.stderr):  # Ray prints its news of dead workers
            yield results
    finally:
        ray.shutdown()


def _shipped(function: Function) -> Shipped:
    try:
        return Shipped(0, "An operation", dump_function(function))
    except Exception as error:
        raise ConfigError(
            f"The operations cannot be sent to workers: {error}. Make what cannot be pickled (open files, locks, "
            "connections) inside your function."
        ) from error


def _failure(cause: BaseException | None, reason: str) -> PlaitError:
    if isinstance(cause, PlaitError):
        return type(cause)(*cause.args)
    return PlaitError(f"A task failed: {reason.rstrip('.')}. The finished ones are kept for the next run.")


def _run_on_ray(key: str, stored: list[Any], item: Any) -> Any:
    if key not in _loaded:
        os.environ.update({**_ONE_CORE, **os.environ})
        _loaded.clear()
        _loaded[key] = pickle.loads(import_extra("ray", "ray").get(stored[0]))
    return _loaded[key](item)
