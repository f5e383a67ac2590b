"""What a cache folder says of itself. This is a stored format: tests/samples/cache-v1, -v2 and -v3 pin it."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
import xxhash

from plait.core import Op, name_of
from plait.core.meaning import Labels, Meaning
from plait.errors import ConfigError, DataError
from plait.ops.mix import Mix
from plait.ops.read import Read
from plait.ops.reads import column_digests
from plait.prepare.folder import Folder
from plait.sources.listing import CACHE_SHARD
from plait.tokenizers.vocabulary import Vocabulary

T = TypeVar("T")

FORMAT = 3  # 2 added `texts`, and 3 `order`, `meaning` and `checksum`
NAME = "_cache.json"
NO_VERSION = "null"  # as `made_from` writes it
BLOCK = np.dtype([("rows", "<u4"), ("checksum", "<u4"), ("length", "<i8")])
_CHECKSUM = b',"checksum":'


class Shard(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One Arrow file."""

    name: str  # <task>-<number within it>.arrow
    size: int  # bytes
    digest: str  # as a scan of the file gives it
    schema: bytes
    start: int  # of its first record batch; the others follow without gaps
    blocks: bytes  # a BLOCK for each record batch. As JSON lists, those of 10 TB would take a gigabyte to load.
    texts: Shard | None = None  # a file beside it with the same blocks, which hold its nested columns as written

    @property
    def files(self) -> list[Shard]:
        return [self, self.texts] if self.texts else [self]

    @property
    def rows(self) -> int:
        return int(np.frombuffer(self.blocks, BLOCK)["rows"].sum())

    @property
    def task(self) -> int:
        return int(self.name.partition("-")[0])

    def is_plausible(self) -> bool:
        if len(self.blocks) % BLOCK.itemsize or not CACHE_SHARD.fullmatch(self.name):
            return False
        blocks = np.frombuffer(self.blocks, BLOCK)
        sizes = [self.start, *blocks["length"].tolist()]
        return min(sizes) >= 0 and sum(sizes) <= self.size and bool(blocks["rows"].all())


class StoredMeaning(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A `Meaning`, with the vocabulary in place of the tokenizer."""

    labels: Labels = "given"
    boundaries: bool | None = False
    padded: bool = False
    vocabulary: Vocabulary | None = None

    @staticmethod
    def of(meaning: Meaning) -> StoredMeaning:
        vocabulary = meaning.maker.vocabulary if meaning.maker else None
        return StoredMeaning(meaning.labels, meaning.boundaries, meaning.padded, vocabulary)

    @staticmethod
    def shown_by(made_from: dict[str, str]) -> StoredMeaning:
        """Formats 1 and 2 say only which ops made the rows."""
        ops = " ".join(text for fact, text in made_from.items() if fact.startswith("steps"))
        labels: Labels = "next" if "labels=next" in ops else "chat" if " chat(" in ops else "given"
        return StoredMeaning(labels, "boundaries=" in ops, "method=best_fit" in ops or "pad_id=" in ops)

    def restored(self) -> Meaning:
        return Meaning(self.vocabulary and _Maker(self.vocabulary), self.labels, self.boundaries, self.padded)


class _Maker(NamedTuple):
    vocabulary: Vocabulary


class Manifest(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    format: int
    made_from: dict[str, str]
    losses: dict[str, int] = {}  # rows and tokens filtered, dropped or padded on the way here
    shards: list[Shard] = []  # none until all are written
    packed: bool = False
    order: int = 1  # `Context.order`, as it was when the cache was begun
    meaning: StoredMeaning | None = None
    checksum: str = ""  # of all the bytes before it. `save` writes it last, wherever it stands here.

    def restored_meaning(self) -> Meaning:
        return (self.meaning or StoredMeaning.shown_by(self.made_from)).restored()

    def save(self, folder: Folder) -> None:
        body = msgspec.json.encode(msgspec.structs.replace(self, checksum=""))[:-1]
        folder.write(NAME, b'%b%b"%b"}\n' % (body, _CHECKSUM, xxhash.xxh3_64_hexdigest(body).encode()))


class _Versioned(msgspec.Struct):
    format: int


def load(folder: Folder) -> Manifest | None:
    data = folder.read(NAME)
    return None if data is None else decode(folder, data)


def decode(folder: Folder, data: bytes) -> Manifest:
    try:
        if (found := msgspec.json.decode(data, type=_Versioned).format) not in range(1, FORMAT + 1):
            raise DataError(f"{folder.path} is a cache of format {found}, and this plait reads 1 to 3. Upgrade it.")
        manifest = msgspec.json.decode(data, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise damaged(folder, error) from None
    if manifest.checksum or manifest.format >= 3:
        if manifest.checksum != xxhash.xxh3_64_hexdigest(memoryview(data)[: data.rfind(_CHECKSUM)]):
            raise damaged(folder, "its checksum does not match")
    elif not all(file.is_plausible() for shard in manifest.shards for file in shard.files):
        raise damaged(folder, "a shard cannot be as it says")
    return manifest


def damaged(folder: Folder, how: object) -> DataError:
    return DataError(f"{folder.path}/{NAME} is damaged ({how}). Restore it, or delete the folder.")


def sealed(value: Any) -> bytes:
    """It in MessagePack, and then the 8 bytes of its XXH3 hash."""
    return (data := msgspec.msgpack.encode(value)) + xxhash.xxh3_64_digest(data)


def unsealed(data: bytes, kind: type[T]) -> T | None:
    """None if it is damaged."""
    with suppress(msgspec.DecodeError):
        return msgspec.msgpack.decode(data[:-8], type=kind) if xxhash.xxh3_64_digest(data[:-8]) == data[-8:] else None
    return None


def checksum(data: Any) -> int:
    return xxhash.xxh3_64_intdigest(data) >> 32


def made_from(op: Op, version: Any) -> dict[str, str]:
    """All that plait can know of what decides a pipeline's rows."""
    try:
        return {"version": json.dumps(version, sort_keys=True), **dict(_facts(op))}
    except (TypeError, ValueError):
        raise ConfigError(f"version must be text, a number or other plain JSON, not {version!r:.80}.") from None


def _facts(op: Op) -> Iterator[tuple[str, str]]:
    for path, chain in op.walk():
        first, of = chain[0], f" of {name_of(path)!r}" if path else ""
        if isinstance(first, Read):
            yield f"data{of}", first.data()
            names, of_folders = first.source.schema.names, first.source.folder_columns
            yield f"columns{of}", json.dumps([name for name in names if name not in of_folders], ensure_ascii=False)
            if digests := {name: of_folders[name] for name in names if name in of_folders}:
                yield f"folder columns{of}", json.dumps(digests, ensure_ascii=False)
            for name, digest in column_digests(chain[-1]).items():
                yield f"values of {name!r}{of}", digest
            if first.excluded:
                digest = xxhash.xxh3_64_hexdigest(str(first.excluded).encode())
                yield f"excluded rows{of}", f"{len(first.excluded):,}, {digest}"
        if isinstance(first, Mix):
            yield f"weights{of}", json.dumps(first.phases_by_row(), sort_keys=True, ensure_ascii=False)
        yield f"steps{of}", " ".join(each.describe() for each in chain)


def refuse_other(folder: Folder, then: dict[str, str], now: dict[str, str], what: str = "cache") -> None:
    """A store that was made without a version accepts any, so that its user can come to vouch for it."""
    if then.get("version") == NO_VERSION:
        then = {**then, "version": now["version"]}
    if what == "index" and "folder columns" not in then:  # its sample shows whether they change a verdict
        now = {fact: text for fact, text in now.items() if fact != "folder columns"}
    now = {fact: text for fact, text in now.items() if fact in then or not fact.startswith("values of ")}  # as in 0.2
    for fact in {**now, **then}:
        if then.get(fact) != now.get(fact):
            raise ConfigError(
                f"The {what} {folder.path} was made from another pipeline. Delete it, or choose another folder.",
                f"  {fact} then: {then.get(fact, 'none')}",
                f"  {fact} now:  {now.get(fact, 'none')}",
            )
