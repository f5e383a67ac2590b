"""A source made of token files. It holds a few numbers for each block, and nothing for each document."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from plait.errors import ConfigError, suggest
from plait.formats.tokens.blocks import Blocks
from plait.formats.tokens.boundaries import Boundaries
from plait.order.grouping import offsets_of
from plait.order.hashing import Ints
from plait.sources.base import FileRows, Place, Source, digests_end_to_end, end_to_end, stamps_of
from plait.sources.files import FileInfo

TOKENS, MASK = "input_ids", "loss_mask"


class TokenFile(NamedTuple):
    boundaries: Boundaries  # with the file and its header
    blocks: Blocks
    digest: str


def schema_of(part: Boundaries) -> pa.Schema:
    width = part.options.length or part.header.width
    items = {TOKENS: pa.from_numpy_dtype(part.header.dtype)} | (
        {MASK: pa.uint8()} if "loss" in part.file.sidecars else {}
    )
    return pa.schema({name: pa.list_(item, width) if width else pa.large_list(item) for name, item in items.items()})


class TokenSource(Source):
    def __init__(self, name: str, parts: Sequence[TokenFile], schema: pa.Schema) -> None:
        self.name, self.file_count, self.schema, self._parts = name, len(parts), schema, parts
        self.remote = any(part.boundaries.file.remote for part in parts)
        self._first_row = offsets_of(np.array([part.blocks.rows for part in parts]))  # of each file
        self._first_block = offsets_of(np.array([len(part.blocks.edges) // 8 - 1 for part in parts]))
        self.block_rows, tokens = np.empty(self._first_block[-1], np.int64), np.empty(self._first_block[-1], np.int64)
        digest, dropped = xxhash.xxh3_64(), 0
        for (boundaries, blocks, content), first in zip(parts, self._first_block.tolist(), strict=False):
            edges = np.frombuffer(blocks.edges, "<i8")
            dropped += boundaries.header.tokens - int(edges[-1])
            if blocks.rows:
                last = first + len(edges) - 2
                tokens[first : last + 1] = np.diff(edges)
                self.block_rows[first:last] = blocks.block_rows
                self.block_rows[last] = blocks.rows - (last - first) * blocks.block_rows
                digest.update(f"tokens {content};".encode())
        self.block_tokens, self.fingerprint = tokens, digest.hexdigest()
        width = schema.field("input_ids").type.value_type.byte_width
        self.row_bytes = -(-int(tokens.sum()) * width // max(1, int(self._first_row[-1])))
        self.losses = {"dropped_tokens": dropped} if dropped else {}

    def _locate(self, block: int) -> tuple[TokenFile, int]:
        """A block's file, and its number in that file."""
        index = int(self._first_block.searchsorted(block, "right")) - 1
        return self._parts[index], int(block - self._first_block[index])

    def file_blocks(self) -> Ints:
        return self._first_block

    def prepare_load(self, block: int) -> bool:
        boundaries = self._locate(block)[0].boundaries
        return boundaries.file.mappable and boundaries.is_quick

    def is_mapped(self, block: int) -> bool:
        return self._locate(block)[0].boundaries.file.mappable

    def _span(self, block: int) -> tuple[Boundaries, int, int, int, int]:
        """A block's file, its first row there, its row count, and the tokens at which it starts and stops."""
        (boundaries, blocks, _), number = self._locate(block)
        start, stop = np.frombuffer(blocks.edges, "<i8", 2, 8 * number).tolist()
        return boundaries, number * blocks.block_rows, int(self.block_rows[block]), start, stop

    def lengths(self, block: int) -> Ints:
        boundaries, first, rows, start, stop = self._span(block)
        offsets = boundaries.offsets(first, rows, start, stop, None)
        return np.full(rows, (stop - start) // rows) if offsets is None else np.diff(offsets)

    def decode(self, block: int) -> pa.RecordBatch:
        boundaries, first, rows, start, stop = self._span(block)
        file, tokens = boundaries.file, boundaries.tokens(start, stop)
        offsets = boundaries.offsets(first, rows, start, stop, tokens)
        buffers = [None] if offsets is None else [None, pa.py_buffer(offsets)]
        columns = []
        for field in self.schema:
            data = tokens if field.name == TOKENS else file.sidecars["loss"].map(start, stop - start)
            values = pa.Array.from_buffers(field.type.value_type, stop - start, [None, data])
            columns.append(pa.Array.from_buffers(field.type, rows, buffers, children=[values]))
        if not columns:  # a batch of no columns must still know its length
            return pa.RecordBatch.from_arrays([pa.nulls(rows)], [TOKENS]).select([])
        return pa.RecordBatch.from_arrays(columns, schema=self.schema)

    def places(self, rows: Sequence[int]) -> list[Place]:
        indices = self._first_row.searchsorted(rows, "right") - 1
        return [
            Place(self._parts[index].boundaries.file.name, int(row - self._first_row[index]))
            for index, row in zip(indices.tolist(), rows, strict=True)
        ]

    def file_rows(self) -> Iterator[FileRows]:
        return end_to_end((file.path, file.rows) for file in self.files())

    def file_digests(self) -> list[tuple[str, str, range]]:
        return digests_end_to_end((part.boundaries.file.name, part.digest, part.blocks.rows) for part in self._parts)

    def stamps(self) -> str:
        return stamps_of(part.boundaries.file for part in self._parts)

    def select(self, columns: Sequence[str]) -> TokenSource:
        for name in columns:
            if name not in self.schema.names:
                raise ConfigError(f"There is no column {name!r}. {suggest(name, self.schema.names)}")
        projected = copy.copy(self)
        projected.schema = pa.schema([self.schema.field(name) for name in columns])
        projected.block_tokens = self.block_tokens if TOKENS in columns else None
        return projected

    def files(self) -> list[FileInfo]:
        return [
            FileInfo(each.file.name, each.header.format, None, each.file.size, blocks.rows, len(blocks.edges) // 8 - 1)
            for each, blocks, _ in self._parts
        ]
