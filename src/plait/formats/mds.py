"""A shard of MosaicML's MDS: a unit is a run of samples, and its offset is the number of the first.

A shard has a uint32 count, the uint32 offset of each sample and of the file's end, its columns as JSON, and then the
samples. A sample has a uint32 length for each column of varying size, and then all its values.

A scan fetches only the start of a shard, but all of one with `snappy`, `str_int`, or an `ndarray` that states no dtype.
So a later row with several axes, where the first have one, is an error that names the option `arrays`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from plait.errors import ConfigError, DataError, RowError, column_names, suggest
from plait.formats import mds_values
from plait.formats.base import FileFormat, FileLayout, ScanOptions, Unit
from plait.formats.mds_values import Cells
from plait.formats.schema import batch_of, read_schema
from plait.formats.unpack import Unpacked
from plait.io.file import HEAD_BYTES, MIB, File
from plait.order.hashing import Ints

_UNIT_ROWS, _UNIT_BYTES = 1_000, 4 * MIB  # part of the state format
_MOST_SETTINGS = 16 * MIB


class _Columns(msgspec.Struct):
    names: list[str] = msgspec.field(name="column_names")
    encodings: list[str] = msgspec.field(name="column_encodings")
    sizes: list[int | None] = msgspec.field(name="column_sizes")  # None where they vary

    @property
    def least_bytes(self) -> int:
        return sum(4 if size is None else size for size in self.sizes)

    def cells(self, data: bytes, offsets: Ints) -> dict[str, Cells]:
        """Where each column's values lie among the samples that begin and end at these offsets."""
        samples = Cells(np.frombuffer(data, np.uint8), offsets[:-1], offsets[1:])
        stated, rest = samples.numbers("<u4", self.sizes.count(None))
        lengths, at, cells = iter(stated.T), rest.starts, {}
        for name, size in zip(self.names, self.sizes, strict=True):
            start, at = at, at + (next(lengths) if size is None else size)
            cells[name] = Cells(samples.data, start, at)
        mds_values.require(at == samples.stops, "the lengths of its values do not add up to its size")
        return cells


class Mds(FileFormat):
    name = "mds"
    suffixes = (".mds",)
    option_names = ("arrays",)

    def has_signature(self, head: bytes) -> bool:
        """Whether it begins with a count and ascending offsets, which leave room for the JSON."""
        count, first = np.frombuffer(head[:8].ljust(8, b"\0"), "<u4").tolist()
        table = 4 * (count + 2)
        if len(head) < 8 or not (table < first <= table + _MOST_SETTINGS and head[table : table + 1] in (b"{", b"")):
            return False
        offsets = np.frombuffer(head, "<u4", min(table, len(head)) // 4)[1:]
        return bool((offsets[:-1] < offsets[1:]).all())

    def scan(self, file: File, options: ScanOptions) -> FileLayout:
        """It reads only a shard's start, unless a column's type depends on every value.

        So the digest, which is part of the state format, is the same for a compressed shard and its unpacked copy.
        """
        start, offsets, columns = _header(file, self.has_signature(file.head()))
        units, first = [], 0
        while first < len(offsets) - 1:
            last = min(first + _UNIT_ROWS, len(offsets) - 1, int(offsets.searchsorted(offsets[first] + _UNIT_BYTES)))
            units.append(Unit(last - first, first, int(offsets[last] - offsets[first])))
            first = last
        layout = FileLayout(xxhash.xxh3_64_hexdigest(start), FileLayout.pack(units))
        layout.details = {"columns": msgspec.to_builtins(columns), "size": int(offsets[-1])}

        encodings, arrays = dict(zip(columns.names, columns.encodings, strict=True)), _arrays(options, columns)
        kinds: dict[str, set[str]] = {name: {mds_values.MANY_AXES} if name in arrays else set() for name in encodings}

        def note(cells: Mapping[str, Cells], first: int) -> None:
            for name, encoding in encodings.items():
                with _at(file, first, name):
                    kinds[name] |= mds_values.kinds_in(encoding, cells[name])

        if any(map(mds_values.needs_every_value, columns.encodings)):
            for unit in units:
                note(_cells(file, layout, unit), unit.offset)
        elif units and any(map(mds_values.has_open_shape, columns.encodings)):
            seen = offsets[: max(2, offsets.searchsorted(len(start), "right"))]
            with _at(file, 0):
                note(columns.cells(start if seen[-1] <= len(start) else _start(file, int(seen[-1])), seen), 0)
        types = {name: mds_values.type_of(encoding, kinds[name]) for name, encoding in encodings.items()}
        layout.schema = pa.schema(types).serialize().to_pybytes()
        return layout

    def decode(self, file: File, layout: FileLayout, unit: Unit, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        cells, fields, arrays = _cells(file, layout, unit), [], []
        encodings = layout.details["columns"]["column_encodings"]
        for field, encoding in zip(read_schema(layout.schema), encodings, strict=True):
            if field.name in schema.names:
                with _at(file, unit.offset, field.name):
                    arrays.append(mds_values.decoded(encoding, cells[field.name], field))
                fields.append(field.with_type(arrays[-1].type))
        yield batch_of(arrays, pa.schema(fields), unit.rows)


def _arrays(options: ScanOptions, columns: _Columns) -> list[str]:
    given, option = options.format_options.get("arrays", []), 'format_options["arrays"]'
    names = [] if given == [] else list(column_names(option, given))
    known = [name for name, how in zip(columns.names, columns.encodings, strict=True) if mds_values.has_open_shape(how)]
    if unknown := [name for name in names if name not in known]:
        raise ConfigError(f"{option}: {unknown[0]!r} is no ndarray of unstated shape. {suggest(unknown[0], known)}")
    return names


def _start(file: File, length: int) -> bytes:
    return file.start(length) if isinstance(file, Unpacked) else file.read(0, length)


def _header(file: File, has_signature: bool) -> tuple[bytes, Ints, _Columns]:
    """The file up to a little past its header, the offsets, and the columns."""
    if not has_signature:
        raise _damaged(file, "it does not begin with a count of samples and their offsets")
    count, first = np.frombuffer(file.head(), "<u4", 2).tolist()
    size = None if isinstance(file, Unpacked) else file.size  # the size of a compressed shard shows when it is read
    start = _start(file, first + HEAD_BYTES) if size is None or first <= size else b""
    if len(start) < first:
        raise _damaged(file, f"it ends within its header, which counts {count:,} samples")
    offsets = np.frombuffer(start, "<u4", count + 1, 4).astype(np.int64)
    if size := len(start) if len(start) < first + HEAD_BYTES else size:
        _check_size(file, size, int(offsets[-1]))
    try:
        columns = msgspec.json.decode(start[4 * (count + 2) : first], type=_Columns)
    except (ValueError, RecursionError) as error:
        raise _damaged(file, f"its list of columns cannot be read ({error})") from None
    if not len(set(columns.names)) == len(columns.names) == len(columns.encodings) == len(columns.sizes):
        raise _damaged(file, "its columns do not each have one name, one encoding and one size")
    if not all(map(mds_values.may_have_size, columns.encodings, columns.sizes)):
        raise _damaged(file, "the sizes of its columns do not fit their encodings")
    if count and int(np.diff(offsets).min()) < max(1, columns.least_bytes):
        raise _damaged(file, "its offsets leave a sample too little room")
    return start, offsets, columns


def _cells(file: File, layout: FileLayout, unit: Unit) -> dict[str, Cells]:
    _check_size(file, file.size, layout.details["size"])
    offsets = np.frombuffer(file.read(4 * (unit.offset + 1), 4 * (unit.rows + 1)), "<u4").astype(np.int64)
    data = file.read(int(offsets[0]), unit.length)
    with _at(file, unit.offset):
        return msgspec.convert(layout.details["columns"], _Columns).cells(data, offsets - offsets[0])


def _check_size(file: File, size: int, stated: int) -> None:
    if size != stated:
        raise _damaged(file, f"it holds {size:,} bytes, and its header says {stated:,}")


def _damaged(file: File, cause: str) -> DataError:
    return DataError(f"{file.name} is cut short or damaged, if it is an MDS shard: {cause}. Copy it again.")


@contextmanager
def _at(file: File, first: int, column: str | None = None) -> Iterator[None]:
    """Gives the error of a row among those from `first` on its place."""
    try:
        yield
    except RowError as error:
        where = "" if column is None else f", column {column!r}"
        raise DataError(f"{file.name}, row {first + error.index + 1}{where}: {error.reason}") from None
