"""The one way to stop background work. It lies this low because retries and long reads must stop too.

Every thread that plait starts works in a scope. Cancelling a scope cancels those inside it, and each task ends with
`Cancelled` the next time it calls `check_cancelled`.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager


class Cancelled(BaseException):
    """Nobody waits for this task any more. It is no Exception, so that no error handler takes it for a failure."""


class CancelScope:
    def __init__(self, parent: CancelScope | None) -> None:
        self._children: set[weakref.ref[CancelScope]] = set()  # a WeakSet cannot be copied while a thread adds to it
        self.cancelled = False
        if parent is not None:
            parent._children.add(weakref.ref(self, parent._children.discard))
            self.cancelled = parent.cancelled

    def cancel(self) -> list[CancelScope]:
        """Cancels this scope and all inside it, and returns them."""
        self.cancelled = True
        children = [child() for child in self._children.copy()]
        return [self, *(scope for child in children if child is not None for scope in child.cancel())]


class _Current(threading.local):
    scope: CancelScope | None = None  # None on the user's own threads


current = _Current()


@contextmanager
def shielded() -> Iterator[CancelScope | None]:
    """For calling users' code, which may iterate over datasets of its own. Gives the scope to check between calls."""
    scope, current.scope = current.scope, None
    try:
        yield scope
    finally:
        current.scope = scope


def check_cancelled() -> None:
    """Call it between the parts of a long task."""
    if current.scope is not None and current.scope.cancelled:
        raise Cancelled
