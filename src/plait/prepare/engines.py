"""Where tasks run. An engine works like `map`, and does a dead worker's task again."""

from __future__ import annotations

import logging
import os
import pickle
import queue
import sys
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, redirect_stdout
from functools import partial
from typing import Any

from plait.errors import ConfigError, PlaitError, RowError, import_extra, one_of, whole_number
from plait.prepare.build import Engine
from plait.runtime.executor import parallel_map
from plait.runtime.workers import Workers, dump_function

Function = Callable[[Any], Any]

# A function holds a source's catalog and its tokenizer, so a worker gets it once, not with every task.
_loaded: dict[str, Function] = {}


@contextmanager
def open_engine(name: str, workers: int | None) -> Iterator[Engine]:
    """`workers` is the most tasks at a time: by default, one for each core of the machine or the cluster."""
    count = None if workers is None else whole_number("--workers", workers)
    with (_local if one_of("--engine", name, ("local", "ray")) == "local" else _ray)(count) as engine:
        yield engine


@contextmanager
def _local(workers: int | None) -> Iterator[Engine]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    idle: queue.LifoQueue[Workers] = queue.LifoQueue()  # a process starts when it is first needed

    def run(key: str, function: bytes, item: Any) -> Any:
        worker = idle.get()
        try:
            (results,) = worker.map([(key, None, item)])
            while not results:
                (results,) = worker.map([(key, function, item)])
            return results[0]
        except RowError as error:
            raise _failure(error.__cause__, error.reason) from error.__cause__
        finally:
            idle.put(worker)

    with ExitStack() as stack:
        for _ in range(workers or cores):
            idle.put(stack.enter_context(closing(Workers(_run_if_known, 1))))
        yield lambda function, items: parallel_map(partial(run, *_shipped(function)), items, workers or cores)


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
        key, pickled = _shipped(function)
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


def _shipped(function: Function) -> tuple[str, bytes]:
    try:
        return uuid.uuid4().hex, dump_function(function)
    except Exception as error:
        raise ConfigError(
            f"The steps cannot be sent to workers: {error}. Make what cannot be pickled (open files, locks, "
            "connections) inside your function."
        ) from error


def _failure(cause: BaseException | None, reason: str) -> PlaitError:
    if isinstance(cause, PlaitError):
        return type(cause)(*cause.args)
    return PlaitError(f"A task failed: {reason.rstrip('.')}. The finished ones are kept for the next run.")


def _run_if_known(message: tuple[str, bytes | None, Any]) -> list[Any]:
    """The result in a list, or nothing if this worker needs the function first."""
    key, function, item = message
    if function is not None:
        os.environ.setdefault("RAYON_NUM_THREADS", "1")  # a worker has one core, and so has its tokenizer
        _loaded.clear()
        _loaded[key] = pickle.loads(function)
    return [_loaded[key](item)] if key in _loaded else []


def _run_on_ray(key: str, stored: list[Any], item: Any) -> Any:
    function = None if key in _loaded else import_extra("ray", "ray").get(stored[0])
    return _run_if_known((key, function, item))[0]
