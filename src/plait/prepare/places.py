"""A shard's side files, which say where its rows came from. `trace`, `exclude` and the check of a cache read them.

This is a stored format, which tests/samples/cache-v1-places pins: a `_Stored` in MessagePack, and then the 8 bytes of
its XXH3 hash. A later version must keep that frame and the key `format`.
"""

from __future__ import annotations

from collections.abc import Sequence

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from plait.core import Context
from plait.errors import DataError
from plait.order.grouping import offsets_of
from plait.order.hashing import Ints
from plait.prepare.folder import Folder
from plait.prepare.manifest import Shard, sealed, unsealed
from plait.prepare.tracing import pieces_of
from plait.redact import url_name
from plait.rows import Origins
from plait.rows.ragged import RaggedArray
from plait.sources.pieces import Pieces

FORMAT = 1
PLACES = "_places"  # the folder of side files, within a cache's


class UnusablePlaces(DataError):
    """A side file was read, and is of no use."""


class UnknownPlaces(Exception):
    """The rows come from staged documents that an earlier plait stored without side files."""


class _Stored(msgspec.Struct, omit_defaults=True):
    format: int
    shard: str  # a hash of the shard's checksums
    files: list[bytes] = []  # their names
    pieces: int = 0
    counts: bytes = b""  # each row's number of pieces
    fields: list[bytes] = []  # those of `Pieces.rows`; for file, row and line, as differences from the piece before
    problem: str = ""  # why there are no pieces, in a cache of a cache whose own side file was unusable


def name_of_places(shard: str) -> str:
    return shard.removesuffix(".arrow") + ".places"


def save(folder: Folder, shard: Shard, context: Context, origins: Origins) -> None:
    stored = _Stored(FORMAT, _identity(shard))
    try:
        files, rows = pieces_of(context, origins, absolute=True).joined(origins.counts(), origins.stop - origins.start)
    except UnknownPlaces:
        return
    except UnusablePlaces as error:  # the rows themselves are sound, so only a trace should fail
        stored.problem = ascii(str(error))
    else:
        stored.files = [name.encode(errors="surrogatepass") for name in files]
        stored.pieces, stored.counts = len(rows.fields[0]), _compressed(rows.counts())
        stored.fields = [_compressed(np.diff(each, prepend=0) if i < 3 else each) for i, each in enumerate(rows.fields)]
    (folder / PLACES).make()
    (folder / PLACES).write(name_of_places(shard.name), sealed(stored))


def load(folder: Folder, shard: Shard) -> Pieces | None:
    """None if the shard has no side file."""
    name = f"{PLACES}/{name_of_places(shard.name)}"
    if (data := folder.read(name)) is None:
        return None

    def unusable(why: str) -> UnusablePlaces:
        return UnusablePlaces(
            f"{folder.path}/{name} {why}. Delete it to trace to the shard's own rows, or delete {shard.name} and "
            "run the cache() or `plait prepare` that made it, which writes both again."
        )

    if xxhash.xxh3_64_digest(data[:-8]) != data[-8:]:
        raise unusable("is damaged")
    try:
        if (found := msgspec.msgpack.decode(data[:-8])["format"]) != FORMAT:
            raise UnusablePlaces(f"{folder.path}/{name} has format {found}, and this plait reads {FORMAT}. Upgrade it.")
        stored = msgspec.msgpack.decode(data[:-8], type=_Stored)
    except (msgspec.DecodeError, KeyError, TypeError):
        raise unusable("is damaged") from None
    if stored.shard != _identity(shard):
        raise unusable("belongs to another shard")
    if stored.problem:
        raise unusable(f"names no documents, because of this error when it was written: {stored.problem}")
    fields = [_expanded(each, stored.pieces) for each in stored.fields]
    fields[:3] = [each.cumsum() for each in fields[:3]]
    files = [url_name(each.decode(errors="surrogatepass")) for each in stored.files]  # 0.2 stored addresses
    return Pieces(files, RaggedArray(fields, offsets_of(_expanded(stored.counts, shard.rows))))


def save_kept(folder: Folder, shard: Shard, origins: Origins) -> None:
    """Notes which rows of their source a shard's rows are, so that a later check knows what the filters dropped."""
    rows = np.where(origins.replaced, -1, origins.row)
    data = sealed((FORMAT, _identity(shard), _compressed(np.diff(rows, prepend=0))))
    (folder / PLACES).write(_name_of_kept(shard), data)


def load_kept(folder: Folder, shard: Shard) -> Ints | None:
    """A stand-in is -1. None if the shard has no such file."""
    if (data := (folder / PLACES).read(_name_of_kept(shard))) is None:
        return None
    stored = unsealed(data, tuple[int, str, bytes])
    if stored is None or stored[:2] != (FORMAT, _identity(shard)):
        raise DataError(f"{folder.path}/{PLACES}/{_name_of_kept(shard)} is damaged. Delete it.")
    return _expanded(stored[2], shard.rows).cumsum()


def _name_of_kept(shard: Shard) -> str:
    return shard.name.removesuffix(".arrow") + ".kept"


def remove_others(folder: Folder, shards: Sequence[Shard]) -> None:
    """Removes the side files of shards that a killed task began."""
    for name in (folder / PLACES).entries().keys() - {name_of_places(shard.name) for shard in shards}:
        if name.endswith(".places"):
            (folder / PLACES).remove(name)


def _identity(shard: Shard) -> str:
    return xxhash.xxh3_64_hexdigest(shard.blocks)


def _compressed(values: Ints) -> bytes:
    """The first bytes of all the numbers come first, then the second, and so on. That makes long runs of zeros."""
    return bytes(pa.compress(values.astype("<i8").view(np.uint8).reshape(-1, 8).T.tobytes(), "zstd"))


def _expanded(data: bytes, count: int) -> Ints:
    planes = np.frombuffer(pa.decompress(data, 8 * count, "zstd"), np.uint8).reshape(8, count)
    return planes.T.copy().view("<i8").ravel()
