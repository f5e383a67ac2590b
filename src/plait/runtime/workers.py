"""Running users' functions in worker processes. A thread of the executor waits for each busy worker."""

from __future__ import annotations

import inspect
import io
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

import cloudpickle  # type: ignore[import-untyped, unused-ignore]

from plait.errors import ConfigError, RowError
from plait.io.cancel import Cancelled, check_cancelled
from plait.runtime.executor import parallel_map
from plait.runtime.worker_process import POLL_SECONDS, Failure, describe

_ATTEMPTS = 3  # deaths that one item, or one start, may cause before it is blamed
_GRACE_SECONDS = 1.0  # a worker that takes longer to drop cancelled work is replaced

# A fresh interpreter that never runs the user's script, which therefore needs no `__main__` guard.
_MAIN = """import sys
numbers, sys.path[:], sys.argv[1:] = sys.argv[1:4], sys.argv[4:], []
from plait.runtime.worker_process import serve
serve(*map(int, numbers))"""


class Shipped(NamedTuple):
    """A function on its way to workers. It replaces the one that a worker has in the same slot."""

    slot: int
    name: str
    pickled: bytes


def need_posix(remedy: str) -> None:
    """Workers rest on inherited descriptors, process groups and signals."""
    if sys.platform == "win32":
        raise ConfigError(f"Worker processes do not run on Windows. {remedy}, or run plait under WSL.")


def ship(function: Callable[..., Any], slot: int = 0) -> Shipped:
    name = getattr(function, "__qualname__", type(function).__name__)
    try:
        return Shipped(slot, name, dump_function(function))
    except Exception as error:
        raise _unusable(name, describe(error)) from error


class WorkerPool:
    """Processes that all functions share. One that asks for n of them runs on the first n."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = environment or {}  # defaults for the workers' variables
        self._workers: dict[int, _Worker] = {}
        self._busy: set[int] = set()
        self._shipped: dict[int, Shipped] = {}
        self._closed = False
        self._condition = threading.Condition()

    def restart(self) -> None:
        """Each function is sent again, so that its variables are those that it has now, and not what calls left."""
        self._shipped = {}

    def map(self, function: Callable[[Any], Any], items: Sequence[Any], processes: int) -> list[Any]:
        """`function(item)` for each item, in order. Raises RowError for the first item that fails."""
        slot = id(function)
        shipped = self._shipped.get(slot) or self._shipped.setdefault(slot, ship(function, slot))
        with self._condition:
            for number in set(range(processes)) - self._workers.keys():  # so that they start side by side
                self._worker(number)
        chunks, start = [], 0
        while start < len(items):  # chunks shrink, so that there are few and the workers end together
            chunks.append(range(start, start + min(1024, -(-(len(items) - start) // (2 * processes)))))
            start = chunks[-1].stop
        parts = parallel_map(partial(self.call, shipped, processes, items), chunks, processes)
        return [result for part in parts for result in part]

    def call(self, function: Shipped, processes: int, items: Sequence[Any], chunk: range) -> list[Any]:
        """The results of some of the items, from one worker. If it dies, another does them again."""
        for _ in range(_ATTEMPTS if len(chunk) == 1 else 1):
            with self._borrowed(function, processes) as worker:
                try:
                    answer = worker.call(function.slot, items[chunk.start : chunk.stop])
                    break
                except _Died as death:
                    answer = Failure(f"it killed a worker process {_ATTEMPTS} times ({death})")
        if not isinstance(answer, Failure):
            return answer
        if answer.item is None and len(chunk) > 1:  # any of them may be at fault, so each is tried alone
            return [self.call(function, processes, items, range(index, index + 1))[0] for index in chunk]
        raise RowError(chunk.start + (answer.item or 0), answer.reason) from _revived(answer)

    def close(self) -> None:
        with self._condition:
            self._closed = True
            for worker in self._workers.values():
                worker.kill()

    @contextmanager
    def _borrowed(self, function: Shipped, processes: int) -> Iterator[_Worker]:
        """An idle worker that has the function."""
        check_cancelled()
        with self._condition:
            while not (idle := set(range(processes)) - self._busy):
                self._condition.wait(POLL_SECONDS)
                check_cancelled()
            self._busy.add(number := min(idle))
        try:
            yield self._loaded(number, function)
        finally:
            with self._condition:
                self._busy.remove(number)
                self._condition.notify_all()

    def _loaded(self, number: int, function: Shipped) -> _Worker:
        for _ in range(_ATTEMPTS):
            try:
                worker = self._worker(number)
                worker.load(function)
                return worker
            except _Died as death:
                reason = f"the workers die as they start ({death})"
        raise _unusable(function.name, reason)

    def _worker(self, number: int) -> _Worker:
        with self._condition:
            if self._closed:
                raise Cancelled
            if number not in self._workers or self._workers[number].process.poll() is not None:
                self._workers[number] = _Worker(self._environment)
            return self._workers[number]


class _Died(Exception):
    """Says how a worker ended."""


class _Worker:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._functions: dict[int, Shipped] = {}
        self._owes_answer = False  # to a request that was cancelled
        self._connection, theirs = Pipe()
        watched, lifeline = Pipe(duplex=False)
        with theirs, watched:
            descriptors = theirs.fileno(), watched.fileno()
            # A session of its own: Ctrl-C reaches only the parent, and a kill reaches the worker's children.
            self.process = subprocess.Popen(
                [sys.executable, "-c", _MAIN, *map(str, (*descriptors, os.getpid(), *sys.path))],
                stdin=subprocess.DEVNULL,
                env={**environment, **os.environ},
                pass_fds=descriptors,
                start_new_session=True,
            )
        # Also runs when the worker is forgotten, and at exit.
        self.kill = weakref.finalize(self, _kill, self.process, lifeline, os.getpid())

    def load(self, function: Shipped) -> None:
        """Makes the worker ready to call the function."""
        if self._owes_answer:
            self._receive(time.monotonic() + _GRACE_SECONDS)
        if self._functions.pop(function.slot, None) is not function:
            self._send("load", function.slot, function.pickled)
            if failure := pickle.loads(self._receive()):
                raise _unusable(function.name, failure.reason)
        self._functions[function.slot] = function

    def call(self, slot: int, items: Sequence[Any]) -> list[Any] | Failure:
        stage = "it cannot be sent to a worker process"
        try:
            self._send("call", slot, cloudpickle.dumps(items))
            stage = "its result cannot be unpickled"
            return pickle.loads(self._receive())  # type: ignore[no-any-return]
        except _Died:
            raise
        except Exception as error:
            return Failure(f"{stage}: {describe(error)}")

    def _send(self, action: str, slot: int = 0, payload: bytes = b"") -> None:
        self._owes_answer = True
        with suppress(OSError):  # the next read finds it dead
            self._connection.send((action, slot, payload))

    def _receive(self, deadline: float = float("inf")) -> bytes:
        try:
            # A child of its own can hold the connection open after the worker has died.
            while not self._connection.poll(POLL_SECONDS):
                check_cancelled()
                if self.process.poll() is not None or time.monotonic() > deadline:
                    raise EOFError
            answer, self._owes_answer = self._connection.recv_bytes(), False
            return answer
        except Cancelled:
            self._send("stop")
            raise
        except (EOFError, OSError):
            self.kill()
            code = self.process.wait()
            raise _Died(f"signal {-code}: {signal.strsignal(-code)}" if code < 0 else f"exit code {code}") from None


def _kill(process: subprocess.Popen[bytes], lifeline: Connection, owner: int) -> None:
    if os.getpid() == owner:  # a fork has copies of its parent's finalizers
        if process.returncode is None:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        lifeline.close()


def dump_function(fn: object) -> bytes:
    """Also sends the code of modules that were loaded by path, which a worker could not import."""
    finders = [each for each in sys.meta_path if hasattr(each, "find_spec")]

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            module = inspect.getmodule(value) if callable(value) or inspect.ismodule(value) else None
            if module and module.__name__ in sys.modules and str(vars(module).get("__file__")).endswith(".py"):
                package = module.__name__.partition(".")[0]
                if package != "__main__" and not any(each.find_spec(package, None) for each in finders):
                    cloudpickle.register_pickle_by_value(module)
            return super().reducer_override(value)

    Pickler(buffer := io.BytesIO()).dump(fn)
    return buffer.getvalue()


def _unusable(name: str, reason: str) -> ConfigError:
    return ConfigError(
        f"{name} cannot be sent to worker processes: {reason}. Make what cannot be pickled (open files, locks, "
        "connections) inside the function, or pass processes=0."
    )


class WorkerTraceback(Exception):
    """Where in a worker process an exception was raised."""


def _revived(failure: Failure) -> BaseException | None:
    """The worker's exception if it survives pickling, and its traceback in any case."""
    if not failure.trace:
        return None
    try:
        error: BaseException = pickle.loads(failure.error)
        error.__cause__ = WorkerTraceback("\n" + failure.trace)
    except Exception:
        return WorkerTraceback(f"{failure.reason}\n{failure.trace}")
    return error
