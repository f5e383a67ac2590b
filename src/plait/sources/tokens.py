"""A source made of token files. It holds a few numbers for each block, and nothing for each document."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from plait.formats.schema import batch_of
from plait.formats.tokens.blocks import Blocks
from plait.formats.tokens.boundaries import Boundaries
from plait.formats.tokens.headers import mask_of
from plait.order.grouping import offsets_of
from plait.order.hashing import Ints
from plait.sources.base import FileInfo, Place, Source

TOKENS, MASK = "input_ids", "loss_mask"


class TokenFile(NamedTuple):
    boundaries: Boundaries  # with the file and its header
    blocks: Blocks
    digest: str


def _schema_of(part: TokenFile) -> pa.Schema:
    file, header = part.boundaries.file, part.boundaries.header
    items = {TOKENS: pa.from_numpy_dtype(header.dtype)} | ({MASK: pa.uint8()} if mask_of(file) else {})
    width = part.boundaries.width
    return pa.schema({name: pa.list_(item, width) if width else pa.large_list(item) for name, item in items.items()})


class TokenSource(Source):
    def __init__(self, name: str, parts: Sequence[TokenFile]) -> None:
        """The files must agree in the type of their rows."""
        self.name, self.file_count, self.schema, self._parts = name, len(parts), _schema_of(parts[0]), parts
        self._files = [part.boundaries.file for part in parts]
        self.remote = any(file.remote for file in self._files)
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
        width = parts[0].boundaries.header.itemsize
        self.row_bytes = -(-int(tokens.sum()) * width // max(1, int(self._first_row[-1])))
        self.losses = {"dropped_tokens": dropped} if dropped else {}

    def _locate(self, block: int) -> tuple[TokenFile, int]:
        """A block's file, and its number in that file."""
        index = int(self._first_block.searchsorted(block, "right")) - 1
        return self._parts[index], int(block - self._first_block[index])

    def advice_on_state(self) -> str:
        windows = " The length of read_tokens is part of the data; only that of pack can follow a Schedule."
        return windows if self._parts[0].boundaries.width else ""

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
            mask = mask_of(file) if field.name == MASK else None
            data = mask.map(mask.size - boundaries.header.tokens + start, stop - start) if mask else tokens
            values = pa.Array.from_buffers(field.type.value_type, stop - start, [None, data])
            columns.append(pa.Array.from_buffers(field.type, rows, buffers, children=[values]))
        return batch_of(columns, self.schema, rows)

    def places(self, rows: Sequence[int]) -> list[Place]:
        indices = self._first_row.searchsorted(rows, "right") - 1
        return [
            Place(self._files[index].name, int(row - self._first_row[index]))
            for index, row in zip(indices.tolist(), rows, strict=True)
        ]

    def select(self, columns: Sequence[str]) -> TokenSource:
        projected = super().select(columns)
        projected.block_tokens = self.block_tokens if TOKENS in columns else None
        return projected

    def files(self) -> list[FileInfo]:
        return [
            FileInfo(each.file.name, each.header.format, None, each.file.size, blocks.rows, count, digest)
            for (each, blocks, digest), count in zip(self._parts, np.diff(self._first_block).tolist(), strict=True)
        ]
