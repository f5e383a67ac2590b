"""`PromptPool`: hands out prompts pass after pass, and knows which of them are not finished."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from itertools import islice
from typing import Annotated, Any, cast

import msgspec
import numpy as np

from plait.dataset import Dataset
from plait.errors import ConfigError, StateError, counted, is_number, whole_number, wrong
from plait.tools.pool.draw import Draw, Place, Serving, Weights
from plait.tools.pool.prompts import Prompts

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]

VERSION = 1
_ADDED = "_row", "_ticket"
_LEAST_WEIGHT = float(np.finfo(np.float32).tiny)  # a smaller one would be rounded to 0, and retire its row


class _PoolState(msgspec.Struct, forbid_unknown_fields=True, rename={"pass_": "pass"}):
    version: int
    data: str
    seed: int
    pass_: Count
    turns: Count
    next_ticket: Count
    open: list[Annotated[list[Count], msgspec.Meta(min_length=3, max_length=3)]]  # ticket, pass and row
    weighted: bytes  # a bit for each row whose weight is not 1, up to the last such row
    weights: bytes  # theirs, as float32


class PromptPool:
    """A finite dataset's rows, pass after pass, each with a ticket that stays open until it is `done`.

    Equal calls give equal rows. Every method may be called from any thread, and one that fails changes nothing. `len`
    is the number of rows, and `_row` numbers them in file order, whatever the shuffle. It counts the rows that the
    filters keep, and a mix's sources in the order of their names.

    Args:
        dataset: Up to 100 million rows, each of which comes exactly once a pass, with no column `_row` or `_ticket`.
            Its filters run over all rows now, into the cache. What follows them runs only on the rows that are taken.
        seed: Keys the shuffle and the draws.

    Example:
        >>> plait.PromptPool(plait.from_rows({"text": ["a", "b"]})).take(1)
        [{'text': 'a', '_row': 0, '_ticket': 0}]
    """

    def __init__(self, dataset: Dataset, *, seed: int = 0) -> None:
        if not isinstance(dataset, Dataset):
            raise ConfigError(f"PromptPool takes a plait dataset, not {type(dataset).__name__}. See plait.from_rows.")
        _check_names(dataset._op.traits.columns or ())
        self._seed = whole_number("seed", seed, 0)
        self._prompts = Prompts(dataset._op, self._seed)
        self._weights: Weights = np.ones(len(self._prompts), np.float32)
        self._place, self._next_ticket = Place(0, 0), 0
        self._open: dict[int, Serving] = {}  # by ticket, oldest first
        self._queue: dict[int, Serving] = {}  # those of them that are to be handed out again
        self._lock = threading.RLock()

    def __len__(self) -> int:
        """Its rows, retired ones too. `_row` counts them from 0."""
        return len(self._prompts)

    def take(self, n: int) -> list[dict[str, Any]]:
        """Rows with their `_row` and `_ticket`: the queued ones, and then the next in turn.

        If a row fails, the error names the `set_weights` call that retires it.

        Args:
            n: Exactly how many. It goes on into further passes, so a row can come twice, under two tickets. If it needs
                a new row and every weight is 0, that is a ConfigError.

        Example:
            >>> pool = plait.PromptPool(plait.from_rows({"text": ["a", "b"]}))
            >>> [(row["text"], row["_ticket"]) for row in pool.take(3)]
            [('a', 0), ('b', 1), ('a', 2)]
        """
        if not (n := whole_number("n", n, 0)):
            return []
        with self._lock:
            again = dict(islice(self._queue.items(), n))
            if len(again) < n and not self._weights.any():
                raise ConfigError(
                    f"Cannot take {counted(n, 'prompt')}: every weight is 0, and the queue has {len(again):,}. Bring "
                    "rows back with set_weights."
                )
            with self._prompts.reading():
                draw = Draw(self._prompts, self._weights, self._seed, self._place, n - len(again))
                served = again | dict(enumerate(draw.served, self._next_ticket))
                rows = self._prompts.fetch(list(served.values()))
                _check_names(rows[0])
            self._open |= served
            self._place, self._next_ticket = draw.place, self._next_ticket + len(draw.served)
            for ticket in again:
                del self._queue[ticket]
        pairs = zip(rows, served.items(), strict=True)
        return [{**row, "_row": serving.row, "_ticket": ticket} for row, (ticket, serving) in pairs]

    def done(self, tickets: Iterable[int]) -> None:
        """Finishes tickets, whether they are handed out or queued.

        Args:
            tickets: Open ones, each once. Any other is a ConfigError.

        Example:
            >>> pool = plait.PromptPool(plait.from_rows({"text": ["a", "b"]}))
            >>> pool.done([row["_ticket"] for row in pool.take(2)])
        """
        numbers = _tickets("done", tickets)
        if len(set(numbers)) < len(numbers):
            ticket, times = Counter(numbers).most_common(1)[0]
            raise wrong("tickets", f"Ticket {ticket} is given {times} times. Pass set(map(int, tickets)).")
        with self._lock:
            self._check_open(numbers)
            for ticket in numbers:
                del self._open[ticket]
                self._queue.pop(ticket, None)

    def requeue(self, tickets: Iterable[int]) -> None:
        """Has tickets handed out again before any new one, with the same values, whatever their rows' weights.

        Args:
            tickets: Open ones. One that is queued already keeps its place.

        Example:
            >>> pool = plait.PromptPool(plait.from_rows({"text": ["a", "b"]}))
            >>> [row] = pool.take(1)
            >>> pool.requeue([row["_ticket"]])
            >>> pool.take(1) == [row]
            True
        """
        numbers = _tickets("requeue", tickets)
        with self._lock:
            self._check_open(numbers)
            self._queue |= {ticket: self._open[ticket] for ticket in numbers}

    def set_weights(self, weights: Mapping[int, float]) -> None:
        """Sets the chance that a row is served when its turn comes. At first it is 1.

        Args:
            weights: `{_row: chance}`, from 0 to 1, kept as float32. With 0 a row is retired until it gets another.

        Example:
            >>> pool = plait.PromptPool(plait.from_rows({"text": ["a", "b"]}))
            >>> pool.set_weights({0: 0})
            >>> [row["text"] for row in pool.take(2)]
            ['b', 'b']
        """
        if not isinstance(weights, Mapping):
            raise wrong("weights", f"set_weights takes a dict of _row: chance, not {weights!r:.80}.")
        rows, chances, size = [], [], len(self)
        for row, weight in weights.items():
            if (row := whole_number("A row", row, 0)) >= size:
                raise wrong("weights", f"This pool has no row {row}. Its _row goes from 0 to {size - 1}.")
            chance = cast(Any, weight).item() if getattr(weight, "ndim", None) == 0 else weight  # as of a tensor
            if not (type(chance) is float or is_number(chance)) or not 0 <= chance <= 1:
                raise wrong("weights", f"The weight of row {row} must be a number from 0 to 1, not {weight!r:.80}.")
            rows.append(row)
            chances.append(max(chance, _LEAST_WEIGHT) if chance else 0)
        with self._lock:
            self._weights[rows] = chances

    def state_dict(self) -> dict[str, Any]:
        """The place in the pass, the open tickets and the weights, as plain JSON.

        Example:
            >>> state = plait.PromptPool(plait.from_rows({"text": ["a", "b"]})).state_dict()
        """
        with self._lock:
            is_weighted = self._weights != 1
            saved = _PoolState(
                VERSION,
                self._prompts.description,
                self._seed,
                *self._place,
                self._next_ticket,
                [[ticket, *serving] for ticket, serving in self._open.items()],
                np.packbits(is_weighted).tobytes().rstrip(b"\0"),
                self._weights[is_weighted].astype("<f4").tobytes(),
            )
        state: dict[str, Any] = msgspec.to_builtins(saved)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a saved state. Its open tickets are queued, oldest first.

        Args:
            state: The `state_dict()` of a pool with the same data, operations and seed. Any other is a StateError,
                also after `exclude`.

        Example:
            >>> pool = plait.PromptPool(plait.from_rows({"text": ["a", "b"]}))
            >>> unfinished = pool.take(1)
            >>> pool.load_state_dict(pool.state_dict())
            >>> pool.take(1) == unfinished
            True
        """
        if isinstance(state, Mapping) and state.get("version", VERSION) != VERSION and "next_ticket" in state:
            raise StateError(f"This state has version {state['version']!r}; this plait reads {VERSION}.")
        try:
            saved = msgspec.convert(state, _PoolState)
            if saved.data != self._prompts.description:
                raise StateError(
                    "This state is of other data, so its rows would be other prompts. Restore the files and the "
                    "pipeline, or begin a new pool.",
                    f"  saved: {saved.data}",
                    f"  now:   {self._prompts.description}",
                )
            if saved.seed != self._seed:
                raise StateError(f"This state was saved with seed={saved.seed}, but the pool has seed={self._seed}.")
            weights, tickets = _weights_in(saved, len(self)), _tickets_in(saved, len(self))
        except (ValueError, msgspec.ValidationError) as error:
            raise StateError(f"This is not a PromptPool's state, or it is damaged: {error}.") from None
        with self._lock:
            self._prompts.close()
            self._place, self._next_ticket = Place(saved.pass_, saved.turns), saved.next_ticket
            self._weights, self._open, self._queue = weights, tickets, dict(tickets)

    def _check_open(self, tickets: list[int]) -> None:
        for ticket in tickets:
            if ticket not in self._open:
                why = "is done already" if ticket < self._next_ticket else "is unknown: this pool has not handed it out"
                raise wrong("tickets", f"Ticket {ticket} {why}. Pass the _ticket of rows that are not finished.")


def _check_names(columns: Collection[str]) -> None:
    if name := next((name for name in _ADDED if name in columns), None):
        raise ConfigError(
            f"These rows have a column {name!r}, which a PromptPool would overwrite. Give it another name, as in "
            f'rename_columns({{"{name}": "old{name}"}}).'
        )


def _tickets(method: str, tickets: Any) -> list[int]:
    if (
        not isinstance(tickets, Iterable)
        or isinstance(tickets, str | bytes | Mapping)
        or getattr(tickets, "ndim", 1) < 1
    ):
        raise wrong("tickets", f'{method} takes a list of tickets, such as [row["_ticket"]], not {tickets!r:.80}.')
    return [whole_number("A row's _ticket", ticket, 0) for ticket in tickets]


def _weights_in(saved: _PoolState, size: int) -> Weights:
    rows = np.flatnonzero(np.unpackbits(np.frombuffer(saved.weighted, np.uint8)))
    chances, weights = np.frombuffer(saved.weights, "<f4"), np.ones(size, np.float32)
    if len(rows) != len(chances) or (rows >= size).any() or not ((chances >= 0) & (chances <= 1)).all():
        raise ValueError("its weights do not fit its rows")
    weights[rows] = chances
    return weights


def _tickets_in(saved: _PoolState, size: int) -> dict[int, Serving]:
    tickets = {ticket: Serving(pass_, row) for ticket, pass_, row in saved.open}
    fit = all(ticket < saved.next_ticket and pass_ <= saved.pass_ and row < size for ticket, pass_, row in saved.open)
    if not fit or len(tickets) < len(saved.open) or saved.turns > size:
        raise ValueError("its tickets or its place do not fit its rows")
    return tickets
