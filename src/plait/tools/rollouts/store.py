"""`RolloutStore`: a bounded queue of rollouts that evicts whole groups, and the file that it is saved in."""

from __future__ import annotations

import base64
import json
import os
import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, overload

import msgspec
import xxhash

from plait.dataset import Dataset, from_rows
from plait.errors import ConfigError, DataError, StateError, suggest, whole_number
from plait.io.atomic import write_whole
from plait.tools.rollouts.codec import as_pushed, as_python, decode, encode, to_table

Rollout = dict[str, Any]

# The file is this line, the 128-bit XXH3 of the rest, and a `_SavedStore` in MessagePack.
MAGIC, VERSION = b"plait rollouts, version ", b"1"


class _SavedStore(msgspec.Struct, forbid_unknown_fields=True):
    capacity: int | None
    group: str | None
    rollouts: list[bytes]


class _StoredRollout(NamedTuple):
    group: Hashable
    encoded: bytes


class RolloutStore:
    """Rollouts in the order they were pushed. Every method may be called from any thread.

    Args:
        capacity: The most rollouts to hold. Past it, the oldest are dropped.
        group: A field, such as a prompt's id. Rollouts that agree in it stay or go together.
    """

    def __init__(self, capacity: int | None = None, *, group: str | None = None) -> None:
        if not isinstance(group, str | None):
            raise ConfigError(f"group must be the name of a field, not {group!r}.")
        self._capacity = None if capacity is None else whole_number("capacity", capacity)
        self._group = group
        self._entries: deque[_StoredRollout] = deque()
        self._sizes: Counter[Hashable] = Counter()  # of the groups in `_entries`
        self._lock = threading.RLock()

    @property
    def capacity(self) -> int | None:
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

    def push(self, rows: Iterable[Any]) -> int:
        """Adds copies of `rows`, dicts or dataclasses: all or none. Returns how many went to make room."""
        if not isinstance(rows, Iterable) or isinstance(rows, Mapping) or hasattr(rows, "_fields"):
            raise ConfigError(f"push takes a list of rollouts, not a {type(rows).__name__}: push([rollout]).")
        return self._add([encode(row, f"rows[{index}]") for index, row in enumerate(rows)])

    def filter(self, keep: Callable[[list[Rollout]], Any]) -> int:
        """Drops each group for whose rollouts `keep` is false. Returns how many rollouts went.

        In a store without `group`, every rollout is a group of one.
        """
        if not callable(keep):
            raise ConfigError(f"filter takes a function of a group's list of rollouts, not {keep!r}.")
        return self._drop(lambda group: not keep([decode(each, as_pushed) for each in group]))

    def drop_older_than(self, version: int, *, field: str = "version") -> int:
        """Drops each group that has a rollout whose `field` is below `version`. Returns how many went."""
        version = whole_number("version", version, 0)

        def stale(encoded: bytes) -> bool:
            value = _field(encoded, field, "A rollout")
            if not isinstance(value, int | float):
                raise DataError(f"A rollout's {field!r} is {value!r}, but a version must be a number.")
            return value < version

        return self._drop(lambda group: any(map(stale, group)))

    def clear(self) -> RolloutStore:
        """Empties the store and returns a new one with what it held. This is atomic, so no thread's push is lost."""
        taken = RolloutStore(self._capacity, group=self._group)
        with self._lock:
            taken._entries, self._entries = self._entries, taken._entries
            taken._sizes, self._sizes = self._sizes, taken._sizes
        return taken

    def dataset(self) -> Dataset:
        """The rollouts held now, for any Loader. Later changes to the store do not reach it."""
        return from_rows(to_table(self._snapshot()))

    def export(self, path: str | os.PathLike[str]) -> None:
        """Writes the rollouts as a JSON array, or a line each if `path` ends in .jsonl. Bytes are base64."""
        encoder = json.JSONEncoder(ensure_ascii=False, default=lambda data: base64.b64encode(data).decode())
        lines = [encoder.encode(decode(each, as_python)).encode() for each in self._snapshot()]
        if _local(path).suffix.lower() == ".jsonl":
            _write(path, (line + b"\n" for line in lines))
        else:
            _write(path, [b"[", b",\n".join(lines), b"]\n"])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the store to one file, which is replaced whole or not at all."""
        body = msgspec.msgpack.encode(_SavedStore(self._capacity, self._group, self._snapshot()))
        _write(path, [MAGIC + VERSION + b"\n", xxhash.xxh3_128_digest(body), body])

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> RolloutStore:
        """The store that `save` wrote, with its capacity and groups."""
        try:
            with _local(path).open("rb") as file:
                line = file.readline(len(MAGIC) + 16)
                if not line.startswith(MAGIC) or not line.endswith(b"\n"):
                    raise StateError(f"{path} is not a file that RolloutStore.save wrote.")
                if (version := line.removeprefix(MAGIC).strip()) != VERSION:
                    raise StateError(
                        f"{path} has format version {version.decode(errors='replace')}, and this plait reads "
                        f"version {VERSION.decode()}. Load it with the plait that saved it, or a later one."
                    )
                digest, body = file.read(16), file.read()
        except OSError as error:
            raise StateError(f"{path} cannot be read: {error.strerror}.") from error
        try:
            if xxhash.xxh3_128_digest(body) != digest:
                raise ValueError("its checksum does not match")
            saved = msgspec.msgpack.decode(body, type=_SavedStore)
            store = cls(saved.capacity, group=saved.group)
            store._add(saved.rollouts)
        except (ValueError, msgspec.DecodeError) as error:
            raise StateError(f"{path} is damaged or cut short: {error}. Load an earlier copy.") from None
        return store

    def _snapshot(self) -> list[bytes]:
        with self._lock:
            return [entry.encoded for entry in self._entries]

    def _add(self, rollouts: list[bytes]) -> int:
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
            before = len(self._entries)
            while self._capacity and len(self._entries) > self._capacity:
                self._evict_oldest_group()
            return before - len(self._entries)

    def _group_of(self, encoded: bytes, place: str) -> Hashable:
        if self._group is None:
            return object()
        return msgspec.msgpack.encode(_field(encoded, self._group, place), order="sorted")

    def _evict_oldest_group(self) -> None:
        group = self._entries[0].group
        between = []
        for _ in range(self._sizes.pop(group)):
            while (entry := self._entries.popleft()).group != group:
                between.append(entry)
        self._entries.extendleft(reversed(between))

    def _drop(self, unwanted: Callable[[list[bytes]], bool]) -> int:
        with self._lock:
            groups: dict[Hashable, list[bytes]] = {}
            for entry in self._entries:
                groups.setdefault(entry.group, []).append(entry.encoded)
            dropped = {group for group, members in groups.items() if unwanted(members)}
            self._entries = deque(entry for entry in self._entries if entry.group not in dropped)
            return sum(self._sizes.pop(group) for group in dropped)


def _field(encoded: bytes, name: str, place: str) -> Any:
    """One field as plain Python, with the others left undecoded."""
    fields = msgspec.msgpack.decode(encoded, type=dict[str, msgspec.Raw])
    value = decode(memoryview(fields[name]), as_python) if name in fields else None
    if value is None:
        raise DataError(f"{place} has no {name!r}. {suggest(name, sorted(fields.keys() - {name}))}")
    return value


def _local(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or "://" in str(path):
        raise ConfigError(f"A rollout store needs the path of a local file, not {path!r}.")
    return Path(path).expanduser()


def _write(path: str | os.PathLike[str], chunks: Iterable[bytes]) -> None:
    target = _local(path).resolve()
    if target.is_dir():
        raise ConfigError(f"{path} is a folder. Name a file in it.")
    target.parent.mkdir(parents=True, exist_ok=True)
    write_whole(target, chunks)
