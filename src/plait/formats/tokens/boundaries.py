"""Where a token file's rows end. A scan finds the blocks' edges; the rest is read and checked as a block is loaded."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from plait.errors import DataError, wrong
from plait.formats.ranges import read_ranges, sampled_digest
from plait.formats.tokens.blocks import Blocks, blocks_of, first_rows, rows_per_block
from plait.formats.tokens.headers import IDX_HEADER, Header, check_count, mismatch
from plait.formats.tokens.olmo import DocumentLengths
from plait.io.atomic import discard
from plait.io.file import MIB, File, FileChanged
from plait.order.grouping import offsets_of
from plait.order.hashing import Ints

_MOST_UNMARKED = 2**22  # tokens. A longer file without one eos or bos is taken for a mistake in the arguments.


class TokenOptions(NamedTuple):
    """The arguments of `read_tokens` that decide what a scan finds."""

    dtype: str | None = None
    eos: int | None = None
    bos: int | None = None
    length: int | None = None


class Boundaries(ABC):
    is_quick = True  # for a local file, `offsets` reads only a few pages

    def __init__(self, file: File, header: Header, options: TokenOptions) -> None:
        self.file, self.header, self.options = file, header, options
        self.size = header.tokens * header.itemsize
        self.width = options.length or header.width  # of each row; 0 for documents

    @abstractmethod
    def scan(self) -> Blocks: ...

    @abstractmethod
    def offsets(self, first: int, rows: int, start: int, stop: int, tokens: pa.Buffer | None) -> Ints | None:
        """Where a block's rows start among its tokens, and last where they end. None if they have one length.

        The block begins at the file's row `first`, and has its tokens from `start` to `stop`. A caller that has
        fetched those passes them as `tokens`.
        """

    def tokens(self, start: int, stop: int) -> pa.Buffer:
        return self.file.map(self.header.offset + start * self.header.itemsize, (stop - start) * self.header.itemsize)

    def _in_order(self, index: File, values: Ints, low: int, high: int) -> Ints:
        if values[0] != low or values[-1] != high or (values[1:] < values[:-1]).any():
            raise mismatch(index, self.file, "its documents do not lie end to end over the whole file")
        return values


def boundaries_of(file: File, header: Header, options: TokenOptions) -> Boundaries:
    if options.length or header.width:
        return Runs(file, header, options)
    for key, kind in ("idx", MegatronIndex), ("index", DatatroveIndex), ("csv", OlmoTable):
        if key in file.sidecars:
            return kind(file, header, options)
    if options.eos is None and options.bos is None:
        how = "bos=, the token before" if header.format == "llm.c" else "eos=, the token after"
        raise DataError(
            f"{file.name} has no index of its documents beside it. Pass {how} each document, "
            "or length= for rows of that many tokens."
        )
    if header.format == "llm.c" and options.eos is not None:
        cause = f"In {file.name}, llm.c put the end-of-text token before each document."
        raise wrong("eos", f"{cause} Pass bos={options.eos}, and leave eos out.")
    return Marks(file, header, options)


class Runs(Boundaries):
    """Rows of one length: `length=`, or those of a 2-D array."""

    def scan(self) -> Blocks:
        rows = self.header.tokens // self.width
        block_rows = rows_per_block(rows, self.size)
        return Blocks(rows, block_rows, (first_rows(rows, block_rows) * self.width).tobytes())

    def offsets(self, first: int, rows: int, start: int, stop: int, tokens: pa.Buffer | None) -> None:
        return None


class Marks(Boundaries):
    """Documents that end after each `eos`, or begin at each `bos`. If one token is both, they end between two of it."""

    is_quick = False

    def __init__(self, file: File, header: Header, options: TokenOptions) -> None:
        super().__init__(file, header, options)
        self.name, self.mark = ("bos", options.bos) if options.eos is None else ("eos", options.eos)
        self._is_both = options.bos == options.eos

    def scan(self) -> Blocks:
        file, header, is_marked = self.file, self.header, False
        if (self.mark or 0) > np.iinfo(header.dtype).max:
            raise wrong(self.name, f"{self.name}={self.mark} does not fit the {header.dtype} tokens of {file.name}.")

        def ends() -> Iterator[Ints]:
            nonlocal is_marked
            length, after_eos = max(file.chunk_bytes, MIB), True
            for at in range(0, self.size, length):
                if file.on_progress:
                    file.on_progress(at)
                cuts, after_eos = self._cuts(file.read(header.offset + at, length), after_eos)
                cuts += at // header.itemsize
                inner = cuts[(cuts > 0) & (cuts < header.tokens)]
                is_marked |= bool(len(inner if self._is_both else cuts))
                yield inner
            if header.tokens:
                yield np.array([header.tokens])

        blocks = blocks_of(ends(), self.size)
        if not is_marked and header.tokens > _MOST_UNMARKED:
            raise self.absence()
        if not is_marked and self._is_both:  # it may be one whole document
            is_marked = self._places(self.tokens(0, header.tokens)).tolist() == [0, header.tokens - 1]
        return blocks._replace(unmarked=not is_marked)

    def absence(self) -> DataError:
        """The error for a file that would be one document, since nothing in it says where one ends."""
        among = f"among the {self.header.tokens:,} {self.header.dtype} tokens of {self.file.name}"
        if self._is_both:
            return DataError(
                f"The token {self.mark} never comes twice in a row {among}, as it would between documents that have "
                f"it at both ends. Pass only eos={self.mark} if it follows each, or only bos={self.mark} if it leads."
            )
        return DataError(
            f"{self.name}={self.mark} is not {among}. Check {self.name} and dtype, or pass length= in place of "
            f"{self.name}."
        )

    def offsets(self, first: int, rows: int, start: int, stop: int, tokens: pa.Buffer | None) -> Ints:
        cuts, count = self._cuts(self.tokens(start, stop) if tokens is None else tokens, True)[0], stop - start
        offsets = np.concatenate([[0], cuts[(cuts > 0) & (cuts < count)], [count]])
        if len(offsets) != rows + 1:
            raise FileChanged(self.file.name)
        return offsets

    def _places(self, tokens: bytes | pa.Buffer) -> Ints:
        return np.flatnonzero(np.frombuffer(tokens, self.header.dtype) == self.mark)

    def _cuts(self, tokens: bytes | pa.Buffer, after_eos: bool) -> tuple[Ints, bool]:
        """Where documents begin. `after_eos` says whether one may have ended just before, and is given for the next."""
        places = self._places(tokens)
        if not self._is_both:
            return places + (self.name == "eos"), False
        # In a run of the token, the first ends a document, the second begins one, and so on: one may be empty.
        places = np.append(-1, places) if after_eos else places
        run_starts = np.maximum.accumulate(np.where(np.diff(places, prepend=-3) > 1, places, -1))
        is_bos = (places - run_starts) % 2 == 1
        return places[is_bos], len(tokens) // self.header.itemsize - 1 in places[~is_bos][-1:]


class MegatronIndex(Boundaries):
    """`X.idx` has each sequence's length, each sequence's offset in bytes, and each document's first sequence."""

    def __init__(self, file: File, header: Header, options: TokenOptions) -> None:
        super().__init__(file, header, options)
        self.index = file.sidecars["idx"]
        self._lengths, self._offsets, self._firsts = (IDX_HEADER.size + n * header.sequences for n in (0, 4, 12))

    def scan(self) -> Blocks:
        index, header = self.index, self.header
        block_rows = rows_per_block(header.documents, self.size)
        firsts = _gather(index, self._firsts, first_rows(header.documents, block_rows))
        self._in_order(index, firsts, 0, header.sequences)
        inner = firsts[firsts < header.sequences]  # the end of the last sequence has no entry
        edges = np.append(_gather(index, self._offsets, inner), np.full(len(firsts) - len(inner), self.size))
        edges = self._in_order(index, edges, 0, self.size) // header.itemsize
        return Blocks(header.documents, block_rows, edges.tobytes(), sampled_digest(index, b""))

    def offsets(self, first: int, rows: int, start: int, stop: int, tokens: pa.Buffer | None) -> Ints:
        index, itemsize = self.index, self.header.itemsize
        firsts = np.frombuffer(index.read(self._firsts + 8 * first, 8 * rows + 8), "<i8")
        low, high = int(firsts[0]), int(firsts[-1])  # the scan has checked these two
        self._in_order(index, firsts, low, high)
        ranges = [(self._lengths + 4 * low, 4 * (high - low)), (self._offsets + 8 * low, 8 * (high - low))]
        lengths, stored = map(np.frombuffer, read_ranges(index, ranges), ("<i4", "<i8"))
        offsets = offsets_of(lengths.astype(np.int64))
        ends = np.append(stored, stop * itemsize)
        if len(bad := np.flatnonzero((ends != (start + offsets) * itemsize) | np.append(False, lengths < 0))):
            raise mismatch(index, self.file, f"its sequences do not lie end to end, at number {low + bad[0]:,}")
        starts: Ints = offsets[firsts - low]
        return starts


class DatatroveIndex(Boundaries):
    """`X.ds.index` has the token at which each document ends."""

    def scan(self) -> Blocks:
        index = self.file.sidecars["index"]
        block_rows = rows_per_block(rows := index.size // 8, self.size)
        edges = np.append(0, _gather(index, 0, first_rows(rows, block_rows)[1:] - 1))
        self._in_order(index, edges, 0, self.header.tokens)
        return Blocks(rows, block_rows, edges.tobytes(), sampled_digest(index, b""))

    def offsets(self, first: int, rows: int, start: int, stop: int, tokens: pa.Buffer | None) -> Ints:
        index = self.file.sidecars["index"]
        ends = np.append(start, np.frombuffer(index.read(8 * first, 8 * rows), "<i8"))
        return self._in_order(index, ends, start, stop) - start


class OlmoTable(Boundaries):
    """`X.csv.gz` has each document's start and end. It cannot be read by range, so the cache keeps their lengths."""

    is_quick = False

    def scan(self) -> Blocks:
        table, digest, total = self.file.sidecars["csv"], xxhash.xxh3_64(), 0

        def ends() -> Iterator[Ints]:
            nonlocal total
            for chunk in DocumentLengths(table).chunks():
                digest.update(chunk)
                offsets = total + offsets_of(np.frombuffer(chunk, "<u4").astype(np.int64))
                total = int(offsets[-1])
                yield offsets[1:]

        blocks = blocks_of(ends(), self.size)
        check_count(table, self.file, self.header, total)
        return blocks._replace(digest=digest.hexdigest())

    def offsets(self, first: int, rows: int, start: int, stop: int, tokens: pa.Buffer | None) -> Ints:
        lengths = DocumentLengths(self.file.sidecars["csv"])
        for _ in range(2):
            stored = lengths.read(4 * first, 4 * rows)
            offsets = offsets_of(np.frombuffer(stored, "<u4", len(stored) // 4).astype(np.int64))
            if len(offsets) == rows + 1 and offsets[-1] == stop - start:
                return offsets
            discard(lengths.path)  # it may be the cache's copy that is damaged
        raise FileChanged(lengths.name)


def _gather(file: File, offset: int, places: Ints) -> Ints:
    """The entries at these ascending places of a stored int64 array. Only their pages of a local file are touched."""
    values = [places[:0]]
    for some in filter(len, np.split(places, np.flatnonzero(np.diff(places // MIB)) + 1)):
        low, high = int(some[0]), int(some[-1]) + 1
        values.append(np.frombuffer(file.map(offset + 8 * low, 8 * (high - low)), "<i8")[some - low])
    return np.concatenate(values)
