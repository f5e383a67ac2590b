"""A finite dataset's rows by number: the order in which each pass comes to them, and the values of any of them."""

from __future__ import annotations

import json
import weakref
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from plait.core import Context, Cursors, Op, Reader, RowWise, name_of
from plait.core.references import references
from plait.errors import ConfigError, PlaitError, counted, first_bad_row
from plait.ops.filter import Filter
from plait.ops.mix import Mix
from plait.ops.read import Read
from plait.ops.repeat import Repeat
from plait.ops.replace import Fallible
from plait.ops.shuffle_buffer import BufferedShuffle
from plait.order.hashing import Ints
from plait.plan.measurements import Measuring
from plait.plan.plan import Decided, Plan, plan_of
from plait.rows import Origins, Rows
from plait.runtime.runtime import Runtime

MOST_AT_ONCE = 2**16  # references
_MOST_ROWS = 100_000_000  # each takes 12 bytes for as long as the pool lives
_ORDER = 2  # a pool's state rests on this version of the order
_ROW_BITS = 40  # an address is a source's number, and then so many bits for the row's number in that source


class Prompts:
    """The rows are numbered in file order, source after source, so no seed or shuffle changes a number."""

    def __init__(self, pipeline: Op, seed: int) -> None:
        plan = _planned(pipeline)
        self._root, self._seed, self.shuffled = plan.form.root, seed, pipeline.traits.shuffled
        found = [_addresses(rows) for rows, _ in self._dry_run(0, _MOST_ROWS)]
        if not found:
            raise ConfigError("A PromptPool needs rows, and this dataset has none. Check its filters.")
        self._addresses = np.sort(np.concatenate(found))
        digest = xxhash.xxh3_64_hexdigest(self._addresses.astype("<i8").tobytes())
        self.description = f"{'; '.join(_described(plan))}; {counted(len(self), 'prompt')}, {digest}"
        self._reading: tuple[int, Reader] | None = None  # with its pass
        self._bind()

    def __len__(self) -> int:
        return len(self._addresses)

    def reader(self, pass_: int, turns: int) -> Reader:
        """References to the rows of a pass, after so many. Within a pass it is one reader, which loads blocks ahead."""
        if self._reading is None or self._reading[0] != pass_:
            cursor = self._stream.start()
            for _, after in self._dry_run(pass_, turns) if turns else ():
                cursor = after
            self._reading = pass_, self._stream.open(0, pass_, cursor)
        return self._reading[1]

    def numbers(self, rows: Rows) -> Ints:
        return self._addresses.searchsorted(_addresses(rows))

    def fetch(self, wanted: Sequence[tuple[int, int]]) -> list[dict[str, Any]]:
        """Each is a pass and a row's number. The pass decides what a random `map` draws."""
        try:
            return self._values(wanted)
        except PlaitError as error:  # every later take would come to the same row, so say how to get past it
            if error._reason and (bad := first_bad_row(len(wanted), lambda n: self._values(wanted[:n]), PlaitError)):
                bad[1].args += (f"To go on without this prompt, call set_weights({{{wanted[bad[0]][1]}: 0}}).",)
                error = bad[1]
            raise error

    def _values(self, wanted: Sequence[tuple[int, int]]) -> list[dict[str, Any]]:
        passes, numbers = np.array(wanted, np.int64).T
        sources, in_source = np.divmod(self._addresses[numbers], 2**_ROW_BITS)
        origins = Origins.of(0, passes, in_source)
        origins.source[:] = sources
        rows = self._stream.late(references(origins))
        with self._context.locate_errors(rows):
            return rows.plain_dicts()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """For code that calls `reader` and `fetch`. If it fails, the next `reader` is opened anew."""
        if self._context.runtime.closed:  # as it also is in a forked child
            self._bind()
        try:
            with self._context.runtime.blocks.watching():
                yield
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Ends its threads and worker processes, and forgets where it was reading."""
        self._close()

    def _bind(self) -> None:
        self._context = context = self._new_context()
        self._close = weakref.finalize(self, context.runtime.close)
        self._stream = self._root.bind(context).stream(context)
        self._reading = None

    def _new_context(self) -> Context:
        return Context(Runtime(), self._seed, order=_ORDER, references=True)

    def _dry_run(self, pass_: int, count: int) -> Iterator[tuple[Rows, Cursors]]:
        """A pass's first references, in parts, each with the cursor after it. No row is read."""
        context = replace(self._new_context(), dry=True)
        with closing(context.runtime):
            stream = self._root.bind(context).stream(context)
            reader = stream.open(0, pass_, stream.start())
            while count and len(rows := reader.read(min(count, MOST_AT_ONCE))[0]):
                count -= len(rows)
                yield rows, reader.cursor


def _addresses(rows: Rows) -> Ints:
    return rows.origins.source << _ROW_BITS | rows.origins.row


def _planned(pipeline: Op) -> Plan:
    """With every filter measured, so that it is known which rows there are."""
    if pipeline.traits.endless:
        raise ConfigError("A PromptPool needs a finite dataset, which it repeats by itself. Leave out repeat().")
    for op in (op for _, chain in pipeline.walk() for op in chain):
        if reason := _objection(op):
            raise ConfigError(f"A PromptPool gives each prompt one turn a pass, so it cannot take {reason}")
    if (rows := pipeline.traits.source_rows or 0) > _MOST_ROWS:
        raise ConfigError(f"A PromptPool holds up to {_MOST_ROWS:,} rows, not {rows:,}. Use take(n) on the source.")
    # Ranks that share a cache share the work, but a pool may live in one process alone, and so waits for no other.
    plan = plan_of(pipeline, Decided(order=_ORDER, measures_all=True), Measuring(0, 1, True))
    if not plan.form.root.planned:
        raise ConfigError(
            "A PromptPool must know which rows it has, but a filter or a mix by tokens goes by values that come out "
            "differently each time. Put it before any function that draws random numbers, or cache() the dataset."
        )
    return plan


def _objection(op: Op) -> str | None:
    if isinstance(op, Repeat):
        return f"{op.explain()}. Leave it out, and use set_weights to serve other prompts less often."
    if isinstance(op, Fallible) and op.replaces:
        return 'on_error="replace", which serves one prompt as another. Filter out the bad rows, or exclude them.'
    if isinstance(op, Mix):
        if op.options.until == "first":
            return 'a mix with until="first". Leave that out and use set_weights, or cache() the mix to fix its rows.'
        if op.traits.scheduled or op.traits.by_batch:
            return 'a mix with a Schedule or per="batch": it has no steps. Use set_weights, or a pool for each source.'
    elif not isinstance(op, Read | RowWise | Filter | BufferedShuffle):
        return f"the rows of {op.explain()}, which have no numbers. Leave it out, or cache() the dataset."
    return None


def _described(plan: Plan) -> Iterator[str]:
    """All that decides the rows and their order. States hold this text."""
    for path in plan.given.chains:
        mix = plan.given.mixes.get(path)
        head = json.dumps(mix.phases[0][1]) if mix else plan.given.reads[path].data()
        yield f"{name_of(path)} ({head}): {plan.describe(path)}"
