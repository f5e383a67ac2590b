"""Calling users' functions, and keying what they draw."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from plait.core import Context
from plait.errors import RowError
from plait.io.cancel import Cancelled, shielded
from plait.order.hashing import key_of
from plait.rows import Rows


def call_each(fn: Callable[[Any], Any], items: Sequence[Any], context: Context) -> list[Any]:
    """Calls a user's function on each item, while no other lane calls any."""
    results: list[Any] = []
    with context.runtime.user_code, shielded() as scope:
        for item in items:
            if scope is not None and scope.cancelled:
                raise Cancelled
            try:
                results.append(fn(item))
            except Exception as error:
                raise RowError(len(results), f"{type(error).__name__}: {error}") from error
    return results


def call_on_threads(fn: Callable[[Any], Any], items: Sequence[Any], context: Context, threads: int) -> list[Any]:
    """The same for a function that its author has declared safe on several threads."""

    def call(index: int) -> Any:
        try:
            with shielded():
                return fn(items[index])
        except Exception as error:
            raise RowError(index, f"{type(error).__name__}: {error}") from error

    return context.runtime.threads(threads).map(call, len(items))


def row_keys(key: int, rows: Rows, context: Context) -> list[int]:
    """A key for each row, which follows its source, its pass and its number."""
    sources, origins = context.sources, rows.origins.firsts()
    fields = (each.tolist() for each in (origins.source, origins.pass_, origins.row, origins.start))
    return [key_of(key, *sources[source][0], *rest) for source, *rest in zip(*fields, strict=True)]


def function_name(fn: object) -> str:
    return getattr(fn, "__name__", type(fn).__name__)
