"""The inside of a worker process. It keeps only the functions that it was sent, so any worker can redo another's work.

Each request is a pickled (action, slot, payload). "load" and "call" get one answer each, and "stop" gets none.
"""

from __future__ import annotations

import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle  # type: ignore[import-untyped, unused-ignore]

POLL_SECONDS = 0.02  # how soon either side notices that the work is no longer wanted


class Failure(NamedTuple):
    reason: str
    item: int | None = None  # its index in the call, if it is known
    error: bytes = b""  # pickled, if it could be
    trace: str = ""


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def serve(descriptor: int, lifeline: int, parent: int) -> None:
    _die_with(parent, lifeline)
    os.set_inheritable(descriptor, False)
    connection, functions = Connection(descriptor), {}
    with suppress(EOFError, ConnectionError):
        while True:
            action, slot, payload = connection.recv()
            if action == "load":
                try:
                    functions[slot] = pickle.loads(payload)
                except Exception as error:
                    connection.send(Failure(describe(error)))
                else:
                    connection.send(None)
            elif action == "call":
                answer = _answer(functions[slot], payload, connection)
                with suppress(Exception):  # a worker ends by a kill, which would lose what it printed
                    sys.stdout.flush()
                connection.send_bytes(answer)


def _answer(function: Callable[[Any], Any], payload: bytes, connection: Connection) -> bytes:
    """The pickled list of results, or a pickled Failure."""
    results: list[Any] = []
    stage, looked = "it cannot be unpickled in a worker process: ", time.monotonic()
    try:
        items = pickle.loads(payload)
        stage = ""
        for item in items:
            results.append(function(item))
            if time.monotonic() > looked + POLL_SECONDS:
                if connection.poll():  # only "stop" arrives during a call
                    break
                looked = time.monotonic()
        stage = "its result cannot be pickled: "
        return bytes(cloudpickle.dumps(results))
    except BaseException as error:
        pickled = b""
        with suppress(Exception):
            pickled = cloudpickle.dumps(error)
        index = None if stage else len(results)
        return pickle.dumps(Failure(stage + describe(error), index, pickled, traceback.format_exc()))


def _die_with(parent: int, lifeline: int) -> None:
    import fcntl

    # When the parent's end closes Linux sends SIGIO, which kills even a function that never yields the GIL.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:  # other systems ignore that signal, and a fork of the parent can hold its end open
        while os.getppid() == parent:
            time.sleep(10 * POLL_SECONDS)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
