"""The `X.csv.gz` beside OLMo's and Dolma's tokens, which has a line `start,end,...` for each document."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv as csv

from plait.errors import DataError
from plait.formats.unpack import Unpacked
from plait.io import disk_cache
from plait.io.file import MIB, File
from plait.order.hashing import Ints
from plait.rows.buffers import to_numpy

_COLUMNS = {"f0": pa.int64(), "f1": pa.int64()}


class DocumentLengths(Unpacked):
    """The table, unpacked into the cache as one uint32 for each document."""

    def __init__(self, file: File) -> None:
        super().__init__(file, ["gzip"])

    @property
    def path(self) -> Path:
        return disk_cache.path_of("unpacked", self.url, self.stamp, "document lengths")

    def _unpack(self, size: int) -> Iterator[bytes]:
        rows = end = 0
        for text in filter(bytes.strip, _whole_records(super()._unpack(4 * MIB))):
            starts, ends = self._parse(text)
            apart = (starts != np.append(end, ends[:-1])) | (ends < starts) | (ends - starts >= 2**32)
            if apart.any():
                row = apart.argmax()
                raise DataError(
                    f"{self.name}, row {rows + row + 1}: the documents do not lie end to end, since this one runs from "
                    f"{starts[row]:,} to {ends[row]:,}. Write the file again, or pass length=."
                )
            rows, end = rows + len(ends), int(ends[-1])
            yield (ends - starts).astype("<u4").tobytes()

    def _parse(self, text: bytes) -> list[Ints]:
        try:
            table = csv.read_csv(
                pa.py_buffer(text),
                csv.ReadOptions(use_threads=False, block_size=len(text) + 1, autogenerate_column_names=True),
                csv.ParseOptions(newlines_in_values=True),
                csv.ConvertOptions(column_types=_COLUMNS, include_columns=list(_COLUMNS), null_values=[]),
            )
        except pa.ArrowException as error:
            raise DataError(f"{self.name} is not a table of start,end,... ({error}). Copy it again.") from error
        return [to_numpy(column.combine_chunks()) for column in table.columns]


def _whole_records(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """The same bytes, cut only at line breaks that lie outside quotes."""
    held = b""
    for chunk in chunks:
        held += chunk
        cut = held.rfind(b"\n") + 1
        if held.count(b'"', 0, cut) % 2 == 0:
            yield held[:cut]
            held = held[cut:]
    yield held
