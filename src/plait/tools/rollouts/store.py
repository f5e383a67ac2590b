"""`RolloutStore`: a bounded queue of rollouts that keeps and lets go of whole groups."""

from __future__ import annotations

import base64
import json
import os
import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple, overload

import msgspec

from plait.dataset import Dataset, from_rows
from plait.errors import ConfigError, DataError, is_number, one_of, suggest, whole_number
from plait.tools.rollouts.codec import as_pushed, as_python, decode, encode, to_table
from plait.tools.rollouts.file import SavedStore, local_path, read_store, write, write_store

Rollout = dict[str, Any]
OnDrop = Callable[[list[Rollout]], object]
PathLike = str | os.PathLike[str]


class _StoredRollout(NamedTuple):
    group: Hashable
    encoded: bytes


class RolloutStore:
    """Rollouts in the order they were pushed. Every method may be called from any thread.

    It has a `len`. Indexing, slices and iteration give dicts, whose values have the dtype and shape they were pushed
    with, bfloat16 too, but no device or autograd graph. JAX arrays come back as NumPy's. To get tensors back, import
    torch first.

    Args:
        capacity: The most rollouts to hold. Past it, the oldest go, with their groups. None sets no limit.
        group: A field, such as a prompt's ticket. Rollouts that agree in it stay or go together. By default each
            rollout is a group of one.

    Example:
        >>> store = plait.RolloutStore(group="ticket")
        >>> dropped = store.push([{"ticket": 7, "reward": 0.0}, {"ticket": 7, "reward": 1.0}])
        >>> len(store), store[1]
        (2, {'ticket': 7, 'reward': 1.0})
    """

    def __init__(self, capacity: int | None = None, *, group: str | None = None) -> None:
        if not isinstance(group, str | None):
            raise ConfigError(f"group must be the name of a field, not {group!r}.")
        self._capacity = None if capacity is None else whole_number("capacity", capacity)
        self._group = group
        self._entries: deque[_StoredRollout] = deque()
        self._sizes: Counter[Hashable] = Counter()  # of the groups in `_entries`, oldest first
        self._lock = threading.RLock()

    @property
    def capacity(self) -> int | None:
        """The most rollouts that it holds, or None for no limit.

        Example:
            >>> plait.RolloutStore(64).capacity
            64
        """
        return self._capacity

    def __len__(self) -> int:
        with self._lock:
            return len(self._entries)

    @overload
    def __getitem__(self, index: int) -> Rollout: ...
    @overload
    def __getitem__(self, index: slice) -> list[Rollout]: ...
    def __getitem__(self, index: int | slice) -> Any:
        """A copy of one rollout, as a dict, or a list of such for a slice. Tensors are on the CPU."""
        if isinstance(index, slice):
            return [decode(encoded, as_pushed) for encoded in self._snapshot()[index]]
        with self._lock:
            encoded = self._entries[index].encoded
        return decode(encoded, as_pushed)

    def __iter__(self) -> Iterator[Rollout]:
        return (decode(encoded, as_pushed) for encoded in self._snapshot())

    def push(self, rows: Iterable[Any], *, on_drop: OnDrop | None = None) -> int:
        """Adds copies of rollouts, all or none, and returns how many went to make room.

        Args:
            rows: Dicts, dataclasses or named tuples of tensors, arrays, numbers, strings, bytes and None, nested at
                will. Push a group in one call: a repeated id joins the earlier group. A group must fit the capacity.
            on_drop: Is called with the rollouts of each group that has gone. If it raises, it is still called for the
                other groups, and the first error is raised then.

        Example:
            >>> plait.RolloutStore(2).push([{"n": 1}, {"n": 2}, {"n": 3}], on_drop=print)
            [{'n': 1}]
            1
        """
        if not isinstance(rows, Iterable) or isinstance(rows, Mapping) or hasattr(rows, "_fields"):
            raise ConfigError(f"push takes a list of rollouts, not a {type(rows).__name__}: push([rollout]).")
        report = _reporter(on_drop)
        return report(self._add([encode(row, f"rows[{index}]") for index, row in enumerate(rows)]))

    def pop(self, groups: int) -> RolloutStore | None:
        """A new store into which the oldest groups are moved.

        Args:
            groups: How many. If there are fewer, it gives None and keeps them.

        Example:
            >>> store = plait.RolloutStore()
            >>> dropped = store.push([{"n": 1}, {"n": 2}])
            >>> list(store.pop(1)), store.pop(2)
            ([{'n': 1}], None)
        """
        count, taken = whole_number("groups", groups), RolloutStore(self._capacity, group=self._group)
        with self._lock:
            if len(self._sizes) < count:
                return None
            taken._entries.extend(self._remove(islice(self._sizes, count)))
        taken._sizes.update(entry.group for entry in taken._entries)
        return taken

    def filter(self, keep: Callable[[list[Rollout]], Any], *, on_drop: OnDrop | None = None) -> int:
        """Drops the groups that fail a test, and returns how many rollouts went.

        Args:
            keep: Takes a group's list of rollouts, and says whether they stay.
            on_drop: As for `push`.

        Example:
            >>> store = plait.RolloutStore()
            >>> dropped = store.push([{"reward": 0}, {"reward": 1}])
            >>> store.filter(lambda group: group[0]["reward"] > 0), list(store)
            (1, [{'reward': 1}])
        """
        if not callable(keep):
            raise ConfigError(f"filter takes a function of a group's list of rollouts, not {keep!r}.")
        return self._drop(lambda group: not keep([decode(each, as_pushed) for each in group]), on_drop)

    def drop_older_than(self, version: int, *, field: str = "version", on_drop: OnDrop | None = None) -> int:
        """Drops each group that has a stale rollout, and returns how many rollouts went.

        Args:
            version: The lowest that may stay.
            field: Holds each rollout's version, as a number.
            on_drop: As for `push`.

        Example:
            >>> store = plait.RolloutStore()
            >>> dropped = store.push([{"version": 3}, {"version": 5}])
            >>> store.drop_older_than(5), list(store)
            (1, [{'version': 5}])
        """
        if not (is_number(version) and version < 0):  # as a step less a lag is, early in a run
            version = whole_number("version", version, 0)

        def stale(encoded: bytes) -> bool:
            value = _field(encoded, field, "A rollout")
            if not isinstance(value, int | float):
                raise DataError(f"A rollout's {field!r} is {value!r}, but a version must be a number.")
            return value < version

        return self._drop(lambda group: any(map(stale, group)), on_drop)

    def clear(self) -> RolloutStore:
        """Empties the store and returns a new one with what it held. This is atomic, so no thread's push is lost.

        Example:
            >>> held = plait.RolloutStore().clear()
        """
        taken = RolloutStore(self._capacity, group=self._group)
        with self._lock:
            taken._entries, self._entries = self._entries, taken._entries
            taken._sizes, self._sizes = self._sizes, taken._sizes
        return taken

    def dataset(self) -> Dataset:
        """The rollouts held now, in Arrow's types, for any Loader. Later changes to the store do not reach it.

        bfloat16 becomes float32, and arrays of several dimensions become nested lists. A field whose dtype differs
        between rollouts becomes int64 or float64, and is None where it is missing.

        Example:
            >>> store = plait.RolloutStore()
            >>> dropped = store.push([{"reward": 0.5}, {"reward": 1.5}])
            >>> list(plait.Loader(store.dataset(), 2))
            [{'reward': array([0.5, 1.5])}]
        """
        return from_rows(to_table(self._snapshot()))

    def export(self, path: PathLike) -> None:
        """Writes the rollouts as JSON for reading elsewhere. Arrays become lists and bytes base64; NaN stays NaN.

        Python and `plait.read` accept NaN and Infinity, and a strict parser does not. Only `save` can be loaded again.

        Args:
            path: A local file. It gets a rollout a line if it ends in .jsonl, and otherwise one array.

        Example:
            >>> store = plait.RolloutStore()
            >>> dropped = store.push([{"reward": 0.5}])
            >>> store.export("rollouts.jsonl")
            >>> plait.read("rollouts.jsonl").head()
            [{'reward': 0.5}]
        """
        encoder = json.JSONEncoder(ensure_ascii=False, default=lambda data: base64.b64encode(data).decode())
        lines = [encoder.encode(decode(each, as_python)).encode() for each in self._snapshot()]
        if local_path(path).suffix.lower() == ".jsonl":
            write(path, (line + b"\n" for line in lines))
        else:
            write(path, [b"[", b",\n".join(lines), b"]\n"])

    def save(self, path: PathLike) -> None:
        """Writes the rollouts, the capacity and the group field for `load`.

        Args:
            path: A local file, which is replaced whole or not at all.

        Example:
            >>> plait.RolloutStore(64).save("rollouts.plait")
        """
        write_store(path, self._saved())

    @classmethod
    def load(cls, path: PathLike | Iterable[PathLike], *, shared_ids: str = "raise") -> RolloutStore:
        """The store that `save` wrote, or one with the rollouts of several, in their order and with all their capacity.

        Args:
            path: A file or a list of them. A missing or damaged one is a StateError.
            shared_ids: What a group id in several files means. "raise" refuses it. "join" takes it for one group.
                "rename" takes it for different groups, and every id becomes "<the file's place in the list>/<id>".

        Example:
            >>> plait.RolloutStore(64).save("rollouts.plait")
            >>> plait.RolloutStore.load("rollouts.plait").capacity
            64
        """
        is_one = isinstance(path, str | bytes | os.PathLike) or not isinstance(path, Iterable)
        paths: list[Any] = [path] if is_one else list(path)  # type: ignore[arg-type]
        if isinstance(path, set | frozenset):  # it has another order in another process
            paths.sort(key=str)
        if not paths:
            raise ConfigError("load takes the path of a saved store, or a list of them, and this list is empty.")
        ((file, times),) = Counter(local_path(each).resolve() for each in paths).most_common(1)
        if times > 1:
            raise ConfigError(f"{file} is listed {times} times, so its rollouts would be too. List it once.")
        return cls._joined({str(each): read_store(each) for each in paths}, shared_ids)

    @classmethod
    def _joined(cls, parts: Mapping[str, SavedStore], shared_ids: str) -> RolloutStore:
        """One store with room for all the parts, which are named for errors."""
        one_of("shared_ids", shared_ids, ("raise", "join", "rename"))
        (first, field), *others = ((name, part.group) for name, part in parts.items())
        for name, other in others:
            if other != field:
                raise ConfigError(f"{first} has group={field!r} and {name} has group={other!r}. They must agree.")
        capacities = [part.capacity for part in parts.values()]
        store = cls(None if None in capacities else sum(filter(None, capacities)), group=field)
        owners: dict[Hashable, str] = {}
        for number, (name, part) in enumerate(parts.items()):
            for encoded in part.rollouts:
                if field is not None and shared_ids == "rename":
                    encoded = _with_field(encoded, field, f"{number}/{_field(encoded, field, name)}")
                group = store._group_of(encoded, name)
                if field is not None and shared_ids == "raise" and owners.setdefault(group, name) != name:
                    raise ConfigError(
                        f"{owners[group]} and {name} both have rollouts whose {field!r} is "
                        f'{_field(encoded, field, name)!r:.80}. If those are one group, pass shared_ids="join". If '
                        'they are different groups, pass shared_ids="rename", or group by a PromptPool\'s _ticket.'
                    )
                store._entries.append(_StoredRollout(group, encoded))
                store._sizes[group] += 1
        return store

    def _saved(self) -> SavedStore:
        return SavedStore(self._capacity, self._group, self._snapshot())

    def _snapshot(self) -> list[bytes]:
        with self._lock:
            return [entry.encoded for entry in self._entries]

    def _add(self, rollouts: list[bytes]) -> list[_StoredRollout]:
        """Gives those that went to make room."""
        entries = [_StoredRollout(self._group_of(each, f"rows[{at}]"), each) for at, each in enumerate(rollouts)]
        sizes = Counter(entry.group for entry in entries)
        with self._lock:
            largest = max((size + self._sizes[group] for group, size in sizes.items()), default=0)
            if self._capacity and largest > self._capacity:
                raise ConfigError(
                    f"{largest} rollouts would have the same {self._group!r}, but the capacity is "
                    f"{self._capacity}. Raise it, or give each sampling of a prompt an id of its own."
                )
            self._entries.extend(entries)
            self._sizes.update(sizes)
            evicted = []
            while self._capacity and len(self._entries) > self._capacity:
                evicted += self._remove([self._entries[0].group])
            return evicted

    def _group_of(self, encoded: bytes, place: str) -> Hashable:
        if self._group is None:
            return object()
        return msgspec.msgpack.encode(_field(encoded, self._group, place), order="sorted")

    def _remove(self, groups: Iterable[Hashable]) -> list[_StoredRollout]:
        """Takes these groups out. It looks no further than their last rollout, so the oldest go quickly."""
        unwanted = set(groups)
        count, removed, between = sum(map(self._sizes.pop, unwanted)), list[_StoredRollout](), list[_StoredRollout]()
        while len(removed) < count:
            entry = self._entries.popleft()
            (removed if entry.group in unwanted else between).append(entry)
        self._entries.extendleft(reversed(between))
        return removed

    def _drop(self, is_unwanted: Callable[[list[bytes]], bool], on_drop: OnDrop | None) -> int:
        report = _reporter(on_drop)
        with self._lock:
            removed = self._remove(group for group, members in _grouped(self._entries).items() if is_unwanted(members))
        return report(removed)


def _grouped(entries: Iterable[_StoredRollout]) -> dict[Hashable, list[bytes]]:
    groups: dict[Hashable, list[bytes]] = {}
    for entry in entries:
        groups.setdefault(entry.group, []).append(entry.encoded)
    return groups


def _reporter(on_drop: OnDrop | None) -> Callable[[list[_StoredRollout]], int]:
    """Checks `on_drop` before anything goes. The result passes it the groups that went, and counts their rollouts."""
    if on_drop is not None and not callable(on_drop):
        raise ConfigError(f"on_drop must be a function of a group's list of rollouts, not {on_drop!r:.80}.")

    def report(removed: list[_StoredRollout]) -> int:
        failure = None
        if on_drop is not None:
            for members in _grouped(removed).values():
                try:
                    on_drop([decode(each, as_pushed) for each in members])
                except Exception as error:  # the other groups have gone too, and nothing else would tell of them
                    failure = failure or error
        if failure:
            raise failure
        return len(removed)

    return report


def _with_field(encoded: bytes, name: str, value: str) -> bytes:
    return msgspec.msgpack.encode({**msgspec.msgpack.decode(encoded, type=dict[str, msgspec.Raw]), name: value})


def _field(encoded: bytes, name: str, place: str) -> Any:
    """One field as plain Python, with the others left undecoded."""
    fields = msgspec.msgpack.decode(encoded, type=dict[str, msgspec.Raw])
    value = decode(memoryview(fields[name]), as_python) if name in fields else None
    if value is None:
        raise DataError(f"{place} has no {name!r}. {suggest(name, sorted(fields.keys() - {name}))}")
    return value
