"""What a format is, and what a scan of a file finds."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO, Literal, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from plait.errors import DataError
from plait.formats.inference import InferredType
from plait.formats.options import OTHER_ENCODING, OTHER_SEPARATOR, PLAIN_QUOTES, option_hint
from plait.io.file import MIB, File
from plait.order.hashing import Ints
from plait.rows.encoded import Decoder


class Format(ABC):
    """A kind of file. Subclass it, set `name`, write `read`, and pass it to `register_format`.

    Attributes:
        name: What `format=` calls it. Catalogs know it by this, so change it if `read` comes to give other rows.
        suffixes: Those of its files, with the dot.
        magic: The bytes with which its files may begin, if they have a signature.
        option_names: The keys that `format_options` may have. `read` gets those that are given as keyword arguments, so
            give each a default.

    Example:
        >>> import pyarrow as pa
        >>> class Words(plait.Format):
        ...     name, suffixes = "words", (".words",)
        ...     def read(self, file):
        ...         yield pa.table({"word": file.read().decode().split()})
    """

    name: str  # what `format=` calls it
    suffixes: tuple[str, ...] = ()  # with the dot
    magic: tuple[bytes, ...] = ()  # how its files begin, if they have a signature
    option_names: tuple[str, ...] = ()  # the keys that `format_options` may have; `read` gets those given as keywords

    @abstractmethod
    def read(self, file: BinaryIO) -> Iterable[pa.RecordBatch | pa.Table]:
        """Yields a file's rows as Arrow tables or record batches: the same every time, in pieces that fit in memory.

        Args:
            file: A seekable binary file, already decompressed.

        Example:
            >>> import pyarrow as pa
            >>> def read(self, file):
            ...     yield pa.table({"word": file.read().decode().split()})
        """


class ScanOptions(msgspec.Struct, frozen=True):
    """The arguments of `read` that decide what a scan finds."""

    format: str | None = None
    skip: bool = False  # list bad records, where otherwise the first one raises
    max_line_bytes: int = 256 * MIB
    max_depth: int = 128
    format_options: dict[str, Any] = {}  # plain JSON, under the format's `option_names`


class Unit(NamedTuple):
    """The smallest part of a file that can be decoded alone: a row group, a record batch, some lines."""

    rows: int
    offset: int  # where it starts, in the format's own terms
    length: int  # bytes
    line: int = 0  # text: its first line, 1-based
    records: int = 0  # text: rows, plus blank and bad records
    checksum: int = 0  # text: of its bytes


class BadRecord(msgspec.Struct, array_like=True):
    """A record of a text file, or a sample of a tar, that cannot be a row."""

    offset: int  # of the unit that it lies in
    record: int  # within that unit
    row: int  # good rows before it in the file
    line: int  # 0 in a file without lines
    cause: str

    def advice(self) -> str:
        """What to do if the record is sound and the file is misread, in which case skipping would lose good rows."""
        causes = _ADVICE if self.row else {**_ADVICE, **_ADVICE_AT_START}
        return next((advice for pattern, advice in causes.items() if re.match(pattern, self.cause)), "")

    def error(self, file: str) -> DataError:
        where = f"line {self.line}" if self.line else f"row {self.row + 1}"
        fix = f"{advice} If only this record is wrong, fix" if (advice := self.advice()) else "Fix"
        return DataError(f'{file}, {where}: {self.cause}. {fix} it, or pass on_error="skip".')


# By how a cause begins. Catalogs store causes alone.
_ADVICE = {
    r"byte .* is not valid UTF-8": OTHER_ENCODING,
    r"(a|the line ends inside a|the table has .*, with a) quoted cell": PLAIN_QUOTES,
    r"the cell '-?\d+,\d+' .* float": 'If its comma is a decimal mark, add "decimal": "," to format_options.',
    r"the sample .* in parts": f"If each part is a sample of its own, pass {option_hint(adjacent=True)}.",
    r"the sample .* a link": (
        f"Write the tar with --dereference. To leave links out, pass {option_hint(adjacent=True)}."
    ),
    r"the cell ": 'If the column has other such cells, give it the type "string".',
}
_ADVICE_AT_START = {
    r"the table has ": f'{OTHER_SEPARATOR} If you give "names", give one for each column.',
    r"not valid JSON at character 1 ": "If an array follows, remove this line, since skipping would lose its rows.",
    r"the row repeats the names": 'If the file has a header, leave "names" out.',
    r"a row must be a JSON object": 'If all rows are like it, save each as an object, such as {"text": ...}.',
    r"the line ends inside an object": (
        f"If the file is one object, name the key that holds the rows, as in {option_hint(field='data')}."
    ),
}


class FileLayout(msgspec.Struct, omit_defaults=True):
    """What a scan finds: plain data that follows from the file's content alone."""

    digest: str  # a hash of the content; plait adds the sidecars and options to it
    units: bytes  # little-endian int64 [units, fields of Unit]; each has rows
    schema: bytes | None = None  # serialized; a format gives either this or `inferred`
    inferred: InferredType | None = msgspec.field(default=None, name="shape")
    bad_records: list[BadRecord] = msgspec.field(default_factory=list, name="flaws")
    details: dict[str, Any] = {}  # whatever else the format needs in order to decode
    format_options: dict[str, Any] = {}  # those of the scan, which plait fills in
    content: str = ""  # if the digest has options, what it would be without them

    @staticmethod
    def pack(units: Iterable[Unit]) -> bytes:
        return np.array([unit for unit in units if unit.rows], "<i8").tobytes()

    def table(self) -> Ints:
        return np.frombuffer(self.units, "<i8").reshape(-1, len(Unit._fields))


class Sidecar(NamedTuple):
    """A file that belongs to a data file, such as its index."""

    name: str  # in the data file's folder
    required: bool = True


class FileFormat(ABC):
    """Scans a file into units, and decodes one. Every format is one; a `Format` is adapted by `PluginFormat`.

    An instance is shared by threads and pickled for worker processes, so it keeps no state.

    A file is recognized by `magic`, unless a registered suffix or `format=` names another format. Without `magic`, the
    suffix decides. The options arrive as `options.format_options` and `layout.format_options`. They are part of the
    fingerprint, with the layout's digest and every byte of the sidecars.
    """

    name: str  # what `format=` calls it
    suffixes: tuple[str, ...] = ()  # with the dot
    magic: tuple[bytes, ...] = ()  # how its files begin, if they have a signature
    end_magic = b""  # how they end, if the scan starts there: checking this spares a request for the head
    option_names: tuple[str, ...] = ()  # the keys that `format_options` may have
    # Text is converted to UTF-8 and LF first. Its units have checksums, and its rows need no validation.
    # Subclass `TextFormat` for that.
    is_text = False
    # Which units are decoded once into the disk cache and cut into blocks. Any other is a block, read in place.
    sliced_units: Literal["none", "giant", "all"] = "none"
    provider = "built-in"  # `register_format` sets it to "Format" or "FileFormat"

    def has_signature(self, head: bytes) -> bool:
        return head.startswith(self.magic)

    def sidecars(self, name: str) -> Mapping[str, Sidecar]:
        """The files that belong to the data file of this name. They arrive as `file.sidecars`, under these keys.

        They are looked for when the suffix or `format=` names the format. Folders and globs do not take them as data.
        """
        return {}

    @abstractmethod
    def scan(self, file: File, options: ScanOptions) -> FileLayout: ...

    @abstractmethod
    def decode(self, file: File, layout: FileLayout, unit: Unit, schema: pa.Schema) -> Iterable[pa.RecordBatch]:
        """A unit's rows, with at least those columns of `schema` that the file has. A giant's may come in parts."""

    def decoder(self, threads: int) -> Decoder | None:
        """A format that has one is decoded late: a block holds its `records`, and the decoder makes their rows.

        Its units' offsets must be in bytes, since local files are read ahead by those.
        """
        return None

    def records(self, file: File, layout: FileLayout, unit: Unit, schema: pa.Schema) -> pa.Array:
        """One value for each of a unit's rows: its stored bytes, or whatever tells the decoder where they lie."""
        raise NotImplementedError

    def is_sequential(self, layout: FileLayout) -> bool:
        """Whether a unit's offset and length are in bytes, and decoding it reads no others."""
        return False

    def is_zero_copy(self, layout: FileLayout) -> bool:
        """Whether the decoded rows only point into `file.map(...)`."""
        return False

    def lines(self, file: File, layout: FileLayout, unit: Unit) -> list[int] | None:
        """The line on which each of a unit's rows starts."""
        return None


def is_giant(rows: Any, length: Any) -> Any:
    """Whether a unit, or each of an array, may be cut into several blocks. Part of the state format."""
    return (rows > 32_768) | (length > 64 * MIB)
