"""The file that a rollout store is saved in."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

import msgspec
import xxhash

from plait.errors import ConfigError, StateError
from plait.io.atomic import write_whole

# The file is this line, the 128-bit XXH3 of the rest, and a `SavedStore` in MessagePack.
MAGIC, VERSION = b"plait rollouts, version ", b"1"


class SavedStore(msgspec.Struct, forbid_unknown_fields=True):
    capacity: int | None
    group: str | None
    rollouts: list[bytes]


def write_store(path: str | os.PathLike[str], saved: SavedStore) -> None:
    body = msgspec.msgpack.encode(saved)
    write(path, [MAGIC + VERSION + b"\n", xxhash.xxh3_128_digest(body), body])


def read_store(path: str | os.PathLike[str]) -> SavedStore:
    try:
        with local_path(path).open("rb") as file:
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
        saved = msgspec.msgpack.decode(body, type=SavedStore)
        if saved.capacity is not None and saved.capacity < max(1, len(saved.rollouts)):
            raise ValueError("its rollouts do not fit its capacity")
        for encoded in saved.rollouts:
            msgspec.msgpack.decode(encoded, type=dict[str, msgspec.Raw])
    except (ValueError, msgspec.DecodeError) as error:
        raise StateError(f"{path} is damaged or cut short: {error}. Load an earlier copy.") from None
    return saved


def local_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or "://" in str(path):
        raise ConfigError(f"A rollout store needs the path of a local file, not {path!r}.")
    return Path(path).expanduser()


def write(path: str | os.PathLike[str], chunks: Iterable[bytes]) -> None:
    target = local_path(path).resolve()
    if target.is_dir():
        raise ConfigError(f"{path} is a folder. Name a file in it.")
    target.parent.mkdir(parents=True, exist_ok=True)
    write_whole(target, chunks)
