"""Runs a user's function in worker processes that hold no state, so any of them can redo another's work."""

from __future__ import annotations

import contextlib
import inspect
import io
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

import cloudpickle  # type: ignore[import-untyped, unused-ignore]

from plait.errors import ConfigError, PlaitError, RowError, whole_number

_ATTEMPTS = 3  # deaths that one item, or one start, may cause before it is blamed
_PATIENCE = 0.2  # seconds between looks at a process that says nothing

# A fresh interpreter that never runs the user's script, which therefore needs no `__main__` guard.
_MAIN = """import sys
numbers, sys.path[:], sys.argv[1:] = sys.argv[1:4], sys.argv[4:], []
from plait.runtime.workers import _serve
_serve(*map(int, numbers))"""


class Workers:
    """Up to `processes` workers, started on first use."""

    def __init__(self, fn: Callable[[Any], Any], processes: int) -> None:
        self._processes = whole_number("processes", processes)
        self._name = getattr(fn, "__qualname__", type(fn).__name__)
        try:
            self._fn = dump_function(fn)
        except Exception as error:
            raise self._unusable(_describe(error)) from error
        self._workers: list[_Worker] = []
        self._closed = False
        self._roster = threading.Lock()  # guards the two above, and is never held while waiting for work
        self._turn = threading.Lock()  # one map at a time

    def map(self, items: list[Any]) -> list[Any]:
        """`fn(item)` for each item, in order. Raises RowError for the first item that fails."""
        with self._turn:
            job = _Job(items, self._processes)
            try:
                while job.wants(worker.chunk for worker in self._staff(job)):
                    self._advance(job)
            finally:
                for worker in self._staff():
                    if worker.chunk is not None:  # its answer would be taken for the next call's
                        self._dismiss(worker)
            if job.failure is not None:
                raise job.failure
            return job.results

    def close(self) -> None:
        """Ends every process. A `map` in another thread raises PlaitError."""
        with self._roster:
            self._closed = True
            while self._workers:
                self._workers.pop().kill()

    def _staff(self, job: _Job | None = None) -> list[_Worker]:
        """The living workers, brought up to strength if there is a job for them."""
        with self._roster:
            if job is not None and self._closed:
                raise PlaitError("The worker processes are closed.")
            while job is not None and job.waiting and len(self._workers) < self._processes:
                self._workers.append(_Worker())
            return list(self._workers)

    def _advance(self, job: _Job) -> None:
        """Gives work to the idle, then takes in whatever has been answered."""
        workers = self._staff()
        for worker in workers:
            while worker.ready and worker.chunk is None and (chunk := job.take()):
                try:
                    message = cloudpickle.dumps(job.items[chunk.start : chunk.stop])
                except Exception as error:
                    job.blame(chunk, f"it cannot be sent to a worker process: {_describe(error)}", error)
                else:
                    worker.chunk = chunk
                    worker.send(message)
        answered = wait([worker.connection for worker in workers], _PATIENCE)
        for worker in workers:
            if worker.connection in answered:
                try:
                    message = worker.connection.recv_bytes()
                except (EOFError, OSError):
                    self._replace(worker, job)
                else:
                    self._hear(worker, message, job)
            elif worker.process.poll() is not None:  # a child of its own can hold the connection open
                self._replace(worker, job)

    def _hear(self, worker: _Worker, message: bytes, job: _Job) -> None:
        chunk, worker.chunk = worker.chunk, None
        if chunk is not None:
            job.finish(chunk, message)
        elif message == b"started":
            worker.send(self._fn)
        elif message == b"ready":
            worker.ready = True
        else:
            self._dismiss(worker)
            raise self._unusable(message.decode())

    def _replace(self, worker: _Worker, job: _Job) -> None:
        self._dismiss(worker)
        code = worker.process.returncode
        how = f"signal {-code}: {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
        if worker.chunk is not None:
            job.died(worker.chunk, how)
        elif not worker.ready and not self._closed:
            job.false_starts += 1
            if job.false_starts >= _ATTEMPTS * self._processes:
                raise self._unusable(f"the workers die as they start ({how})")

    def _dismiss(self, worker: _Worker) -> None:
        with self._roster:
            if worker in self._workers:
                self._workers.remove(worker)
                worker.kill()

    def _unusable(self, reason: str) -> ConfigError:
        return ConfigError(
            f"{self._name} cannot be sent to worker processes: {reason}. Make what cannot be pickled (open "
            "files, locks, connections) inside the function, or pass processes=0."
        )


class _Job:
    """One call of `map`: what is still to do, and what has come of the rest."""

    def __init__(self, items: list[Any], processes: int) -> None:
        self.items = items
        self.results: list[Any] = [None] * len(items)
        self.failure: RowError | None = None
        self.false_starts = 0
        self._deaths: Counter[int] = Counter()
        self.waiting: deque[range] = deque()
        start = 0
        while start < len(items):  # chunks shrink, so that there are few and the workers end together
            stop = start + min(1024, -(-(len(items) - start) // (2 * processes)))
            self.waiting.append(range(start, stop))
            start = stop

    def take(self) -> range | None:
        return self.waiting.popleft() if self.waiting else None

    def wants(self, running: Iterable[range | None]) -> bool:
        """After a failure, only earlier items matter: one of them may fail too."""
        limit = len(self.items) if self.failure is None else self.failure.index
        self.waiting = deque(chunk for chunk in self.waiting if chunk.start < limit)
        return bool(self.waiting) or any(chunk and chunk.start < limit for chunk in running)

    def finish(self, chunk: range, message: bytes) -> None:
        try:
            answer = pickle.loads(message)
        except Exception as error:
            self.blame(chunk, f"its result cannot be unpickled: {_describe(error)}", error)
            return
        if isinstance(answer, list):
            self.results[chunk.start : chunk.stop] = answer
        else:
            offset, reason, pickled, trace = answer
            guilty = chunk if offset is None else chunk[offset : offset + 1]
            self.blame(guilty, reason, _revive(pickled, reason, trace))

    def died(self, chunk: range, how: str) -> None:
        self._deaths[chunk.start] += len(chunk) == 1
        if len(chunk) == 1 and self._deaths[chunk.start] < _ATTEMPTS:
            self.waiting.appendleft(chunk)
        else:
            self.blame(chunk, f"it killed a worker process {_ATTEMPTS} times ({how})", None)

    def blame(self, chunk: range, reason: str, cause: BaseException | None) -> None:
        """Something in the chunk failed. Where that could be any of several items, each is tried alone."""
        if len(chunk) > 1:
            self.waiting.extendleft(range(index, index + 1) for index in reversed(chunk))
        elif self.failure is None or chunk.start < self.failure.index:
            self.failure = RowError(chunk.start, reason)
            self.failure.__cause__ = cause


class _Worker:
    def __init__(self) -> None:
        self.ready = False
        self.chunk: range | None = None
        self.connection, theirs = Pipe()
        watched, lifeline = Pipe(duplex=False)
        with theirs, watched:
            fds = theirs.fileno(), watched.fileno()
            command = [sys.executable, "-c", _MAIN, *map(str, (*fds, os.getpid(), *sys.path))]
            # A session of its own: Ctrl-C reaches only the parent, and a kill reaches the worker's children.
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=fds, start_new_session=True)
        # Also runs when the worker is forgotten, and at exit.
        self.kill = weakref.finalize(self, _kill, self.process, lifeline, os.getpid())

    def send(self, message: bytes) -> None:
        with contextlib.suppress(OSError):  # the next read finds it dead
            self.connection.send_bytes(message)


def _kill(process: subprocess.Popen[bytes], lifeline: Connection, owner: int) -> None:
    if os.getpid() == owner:  # a fork has copies of its parent's finalizers
        if process.returncode is None:
            with contextlib.suppress(OSError):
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


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


class WorkerTraceback(Exception):
    """Where in a worker process an exception was raised."""


def _revive(pickled: bytes, reason: str, trace: str) -> BaseException:
    """The worker's exception if it survives pickling, and its traceback in any case."""
    try:
        error: BaseException = pickle.loads(pickled)
        error.__cause__ = WorkerTraceback("\n" + trace)
    except Exception:
        return WorkerTraceback(f"{reason}\n{trace}")
    return error


def _serve(fd: int, lifeline: int, parent: int) -> None:
    """A worker's whole life."""
    _die_with(parent, lifeline)
    os.set_inheritable(fd, False)
    connection = Connection(fd)
    with contextlib.suppress(EOFError, ConnectionError):
        connection.send_bytes(b"started")
        pickled = connection.recv_bytes()
        try:
            fn = pickle.loads(pickled)
        except Exception as error:
            connection.send_bytes(_describe(error).encode(errors="replace"))
            return
        connection.send_bytes(b"ready")
        while True:
            answer = _answer(fn, connection.recv_bytes())
            with contextlib.suppress(Exception):  # a worker ends by a kill, which would lose what it printed
                sys.stdout.flush()
            connection.send_bytes(answer)


def _answer(fn: Callable[[Any], Any], message: bytes) -> bytes:
    """A list of results, or (the failing item's offset if known, reason, pickled exception, traceback)."""
    results: list[Any] = []
    stage = "it cannot be unpickled in a worker process: "
    try:
        items = pickle.loads(message)
        stage = ""
        for item in items:
            results.append(fn(item))
        stage = "its result cannot be pickled: "
        return bytes(cloudpickle.dumps(results))
    except BaseException as error:
        pickled = b""
        with contextlib.suppress(Exception):
            pickled = cloudpickle.dumps(error)
        offset = None if stage else len(results)
        return pickle.dumps((offset, stage + _describe(error), pickled, traceback.format_exc()))


def _die_with(parent: int, lifeline: int) -> None:
    import fcntl

    # When the parent's end closes Linux sends SIGIO, which kills even a function that never yields the GIL.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:  # other systems ignore that signal, and a fork of the parent can hold its end open
        while os.getppid() == parent:
            time.sleep(_PATIENCE)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
