"""`ShuffleBuffer`: a bounded shuffle of any iterable, which resumes exactly without saving its items."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Annotated, Any, Generic, TypeVar

import msgspec
import numpy as np

from plait.errors import ConfigError, StateError, whole_number
from plait.order.hashing import hashes, key_of, permutation

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=0)]

VERSION = 1
_ROUND = 1024  # the fewest random slots that are drawn at once, in one round; it does not affect the order
_NOTHING: Any = object()


class _Bookmark(msgspec.Struct, forbid_unknown_fields=True):
    """The iterable's own state once `read` items had been read."""

    read: Count
    state: Any


class _BufferState(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    size: int
    seed: int
    epoch: Count
    served: Count
    mark: _Bookmark | None  # from before the oldest item in the buffer; None replays the epoch from its start


class ShuffleBuffer(Generic[T]):
    """Any iterable's items, shuffled without a loader: each new one replaces a random held one.

    As with a Loader, iterating again after the end starts the next epoch, in a new order, and iterating again after a
    `break` carries on.

    Args:
        iterable: Must give the same items for the same epoch. Its `set_epoch`, `state_dict` and `load_state_dict` are
            used if it has them.
        size: The most items to hold.
        seed: Keys the order.

    Example:
        >>> list(plait.ShuffleBuffer(range(6), 3))
        [0, 3, 4, 2, 1, 5]
    """

    def __init__(self, iterable: Iterable[T], size: int, seed: int = 0) -> None:
        if not hasattr(iterable, "__iter__") and not hasattr(iterable, "__getitem__"):
            raise ConfigError(f"ShuffleBuffer needs an iterable, not {iterable!r}.")
        self._iterable: Any = iterable
        self._stateful = hasattr(iterable, "state_dict") and hasattr(iterable, "load_state_dict")
        self._state = _BufferState(VERSION, whole_number("size", size), whole_number("seed", seed, 0), 0, 0, None)
        self._items: Iterator[T] | None = None
        self._initial_state = _NOTHING  # the iterable's state as it was given to us; None if it keeps none
        self._needs_rewind = False  # whether the iterable may be somewhere other than at its start

    @property
    def epoch(self) -> int:
        """The number of the current epoch, from 0.

        Example:
            >>> plait.ShuffleBuffer(range(6), 3).epoch
            0
        """
        return self._state.epoch

    def set_epoch(self, epoch: int) -> None:
        """Goes to the start of an epoch.

        Args:
            epoch: Its number. If it is the current one, nothing changes.

        Example:
            >>> plait.ShuffleBuffer(range(6), 3).set_epoch(2)
        """
        if whole_number("epoch", epoch, 0) != self.epoch:
            self._state = msgspec.structs.replace(self._state, epoch=int(epoch), served=0, mark=None)
            self._items = None

    def state_dict(self) -> dict[str, Any]:
        """The position, as plain JSON. It holds no items.

        Example:
            >>> state = plait.ShuffleBuffer(range(6), 3).state_dict()
        """
        state: dict[str, Any] = msgspec.to_builtins(self._state)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes to a saved position. The next iteration fills the buffer again from the iterable.

        Args:
            state: The `state_dict()` of a buffer with the same size and seed. Any other is a StateError.

        Example:
            >>> first, second = plait.ShuffleBuffer(range(6), 3), plait.ShuffleBuffer(range(6), 3)
            >>> item = next(iter(first))
            >>> second.load_state_dict(first.state_dict())
            >>> list(second) == list(first)
            True
        """
        if isinstance(state, Mapping) and state.get("version", VERSION) != VERSION:
            raise StateError(f"This state has version {state['version']!r}; this plait reads {VERSION}.")
        try:
            saved = msgspec.convert(state, _BufferState)
        except msgspec.ValidationError as error:
            raise StateError(f"This is not a ShuffleBuffer's state, or it is damaged: {error}.") from None
        for name in ("size", "seed"):
            then, now = getattr(saved, name), getattr(self._state, name)
            if then != now:
                raise StateError(f"This state was saved with {name}={then}, but the buffer has {name}={now}.")
        if saved.mark and not saved.size <= saved.mark.read <= saved.size + saved.served:
            raise StateError("This state is damaged: the iterable's position does not fit the buffer's.")
        if saved.mark and not self._stateful:
            raise StateError("This state was saved over an iterable with load_state_dict; this one has none.")
        self._state, self._items = copy.deepcopy(saved), None

    def __iter__(self) -> Iterator[T]:
        state = self._state
        while state is self._state:  # set_epoch and load_state_dict replace the state, which ends this iterator
            # The generator is put back only if it gives an item. One that has raised would later look as if it had
            # ended, so the next iteration must make a new one.
            items, self._items = self._items or self._resume(state), None
            item = next(items, _NOTHING)
            if item is _NOTHING:
                self.set_epoch(state.epoch + 1)
                return
            self._items = items
            state.served += 1
            yield item

    def _resume(self, state: _BufferState) -> Iterator[T]:
        source = self._open(state)
        if state.mark:
            held, start = [_NOTHING] * state.size, state.mark.read - state.size
        else:
            held, start = list(islice(source, state.size)), 0
        items = self._shuffle(source, held, start, state)
        skip = state.served - start
        if sum(1 for _ in islice(items, skip)) < skip or any(item is _NOTHING for item in held):
            raise StateError(
                f"The iterable does not reach the saved position ({state.served:,} items into epoch "
                f"{state.epoch}). It must give the same items as when the state was saved."
            )
        return items

    def _open(self, state: _BufferState) -> Iterator[T]:
        iterable = self._iterable
        if self._initial_state is _NOTHING:
            self._initial_state = copy.deepcopy(iterable.state_dict()) if self._stateful else None
        elif self._stateful and self._needs_rewind and not state.mark:
            iterable.load_state_dict(copy.deepcopy(self._initial_state))
        elif not self._stateful and isinstance(iterable, Iterator):
            raise ConfigError(
                f"A {type(iterable).__name__} can be read only once. For another epoch or a second start, "
                "give ShuffleBuffer something that iterates afresh, such as a list or a class with __iter__."
            )
        self._needs_rewind = True
        if hasattr(iterable, "set_epoch"):
            iterable.set_epoch(state.epoch)
        if state.mark:
            iterable.load_state_dict(copy.deepcopy(state.mark.state))
        source: Iterator[T] = iter(iterable)
        return source

    def _shuffle(self, source: Iterator[T], held: list[T], start: int, state: _BufferState) -> Iterator[T]:
        """The epoch's items from number `start` on.

        The slot of item n is a hash of n, so a replay can begin at any item. The iterable's state is bookmarked
        after each round of draws, and the saved state keeps the latest bookmark from before every held item was
        read: a replay from there fills every slot again.
        """
        key = key_of("shuffle buffer", state.seed, state.epoch)
        round_size = max(state.size, _ROUND)
        marks = {start: state.mark}
        entered = np.full(len(held), start)  # per slot, the start of the round in which its item was read
        loaded, more = state.mark is not None, len(held) == state.size
        while more:
            slots = (hashes(key, np.arange(start, start + round_size)) % np.uint64(state.size)).astype(np.int64)
            more = False
            for slot in slots.tolist():
                if (item := next(source, _NOTHING)) is _NOTHING:
                    break
                held[slot], item = item, held[slot]
                yield item
            else:
                more = True
                entered[slots] = start
                start += round_size
                oldest = int(entered.min())
                marks = {at: mark for at, mark in marks.items() if at >= oldest}
                marks[start] = self._mark(state.size + start)
                state.mark = marks[oldest] or state.mark
        # Most iterables start afresh by themselves. An iterator stays at its end, and a Hugging Face stream starts
        # again from the last state that was loaded into it.
        self._needs_rewind = isinstance(self._iterable, Iterator) or (loaded and hasattr(self._iterable, "set_epoch"))
        for slot in permutation(key_of("drain", key), len(held)).tolist():
            yield held[slot]

    def _mark(self, read: int) -> _Bookmark | None:
        """None if the iterable has no state that JSON keeps intact. That only makes a resume replay more items."""
        if not self._stateful:
            return None
        state = self._iterable.state_dict()
        try:
            plain = json.loads(json.dumps(state, allow_nan=False))
        except (TypeError, ValueError):
            return None
        return _Bookmark(read, plain) if plain == state else None
