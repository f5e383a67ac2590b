"""What is known of a source's files: a summary of all of them, and the scan of each.

Every rank needs the summary, since it decides the order, the schema and the fingerprint. A file's scan says where its
blocks lie, so only a rank that reads the file needs it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import msgspec
import numpy as np

from plait.errors import DataError
from plait.formats import tar
from plait.formats.base import FileFormat, FileLayout, ScanOptions, Unit
from plait.formats.inference import InferredType
from plait.formats.records import Mask
from plait.formats.registry import BUILT_IN, REGISTERED
from plait.formats.schema import read_schema
from plait.io.file import File
from plait.io.store import base_name
from plait.order.grouping import offsets_of
from plait.order.hashing import Ints

ROWS, OFFSET, LENGTH = map(Unit._fields.index, ("rows", "offset", "length"))


class Scan(msgspec.Struct, omit_defaults=True):
    """All that was found in one file. This is a stored format."""

    url: str
    size: int
    stamp: str
    format: str
    transforms: list[str] = msgspec.field(name="packing")  # see `unpack.Unpacked`
    layout: FileLayout
    sidecars: dict[str, int] = {}  # their sizes, by name
    provider: str = ""  # that of the format, unless it is the `usual_provider`

    @property
    def usual_provider(self) -> str:
        """The provider of a scan that names none. A built-in format leaves details, and a `Format` does not."""
        return "built-in" if self.layout.details else "Format"


class FileType(msgspec.Struct, omit_defaults=True):
    """The facts about a file that most of a source's files have in common. This is a stored format."""

    format: str
    provider: str  # empty for a file of no bytes
    transforms: list[str] = []
    schema: bytes | None = None
    inferred: InferredType | None = None
    has_rows: bool = True
    is_zero_copy: bool = False  # as the format says of the file's layout
    # Only in catalogs of earlier releases: the file may have been misread, or is a tar whose samples lie in parts.
    has_warning: bool = False
    is_scattered: bool = False

    @staticmethod
    def of(scan: Scan) -> FileType:
        layout = scan.layout
        provider = (scan.provider or scan.usual_provider) if layout.digest else ""
        found = FileType(scan.format, provider, scan.transforms, layout.schema, layout.inferred, bool(layout.units))
        format = found.file_format()
        found.is_zero_copy = bool(format and layout.units and format.is_zero_copy(layout))
        if found.provider == "built-in":  # a catalog of version 1 has no types, so its scans must show these
            is_from_01 = layout.details.get("quotes") and "quotes_in_doubt" not in layout.details
            found.has_warning = bool(is_from_01 and layout.details["separator"] not in ",;")
            found.is_scattered = "scattered" in layout.details
        return found

    @property
    def is_outdated(self) -> bool:
        """Whether an earlier release found it, and this one may read the file in another way or refuse it."""
        fields = read_schema(self.schema) if self.schema and self.file_format() is BUILT_IN["tar"] else ()
        has_gzip = any(field.name.endswith(".gz") and field.type != tar.type_of(field.name) for field in fields)
        return self.has_warning or self.is_scattered or has_gzip

    def file_format(self) -> FileFormat | None:
        """The format that scanned the file, if it is known here. A built-in and a registered one may share a name."""
        for format in BUILT_IN.get(self.format), REGISTERED.get(self.format):
            # A file of no bytes is never decoded, so either will do.
            if format and self.provider in (format.provider, ""):
                return format
        return None

    def column_names(self) -> list[str]:
        return list(self.inferred.children if self.inferred else read_schema(self.schema).names)


class Scans(Protocol):
    """Each file's scan, by the file's number. A list will do, but others make or fetch a scan when it is asked for."""

    def __getitem__(self, index: int, /) -> Scan: ...
    def __iter__(self) -> Iterator[Scan]: ...


@dataclass(frozen=True, eq=False)
class Summary:
    """A saved catalog's head has these fields, in this order."""

    options: ScanOptions
    types: list[FileType]  # the distinct ones
    # One entry for each file. To save memory, the arrays of a saved catalog may be of any integer type.
    names: list[str]  # as `Scan.url`
    digests: list[str]
    sizes: Ints
    type_numbers: Ints  # its place in `types`
    bad_counts: Ints  # of its bad records
    unit_counts: Ints
    # One entry for each unit, file after file:
    unit_rows: Ints
    unit_lengths: Ints
    sidecars: dict[int, dict[str, int]]  # as `Scan.sidecars`, by the number of each file that has any


@dataclass(frozen=True, eq=False)
class Catalog(Summary):
    scans: Scans
    remote: bool = False  # getting one of the `scans` may wait for a network

    @staticmethod
    def of(options: ScanOptions, scans: Sequence[Scan]) -> Catalog:
        distinct: dict[bytes, int] = {}
        types = [FileType.of(scan) for scan in scans]
        numbers = [distinct.setdefault(msgspec.msgpack.encode(each), len(distinct)) for each in types]
        units = FileLayout("", b"".join([scan.layout.units for scan in scans])).table()  # of all files
        return Catalog(
            options=options,
            types=list(dict(zip(numbers, types, strict=True)).values()),
            names=[scan.url for scan in scans],
            digests=[scan.layout.digest for scan in scans],
            sizes=np.array([scan.size for scan in scans], np.int64),
            type_numbers=np.array(numbers, np.int64),
            bad_counts=np.array([len(scan.layout.bad_records) for scan in scans], np.int64),
            unit_counts=np.array([len(scan.layout.units) for scan in scans], np.int64) // (8 * len(Unit._fields)),
            unit_rows=units[:, ROWS].copy(),
            unit_lengths=units[:, LENGTH].copy(),
            sidecars={index: scan.sidecars for index, scan in enumerate(scans) if scan.sidecars},
            scans=scans,
        )

    @cached_property
    def is_outdated(self) -> bool:
        """Whether its files must be scanned again. A large catalog is judged by its summary alone."""
        tars = self.where(lambda each: each.file_format() is BUILT_IN["tar"]) if isinstance(self.scans, list) else []
        layouts = (self.scans[index].layout for index in tars)
        return any(each.is_outdated for each in self.types) or any(map(tar.may_lack_members, layouts))

    def type_of(self, index: int) -> FileType:
        return self.types[int(self.type_numbers[index])]

    def mask(self, test: Callable[[FileType], object]) -> Mask:
        """For each file, whether its type passes the test."""
        return np.array([bool(test(each)) for each in self.types], bool)[self.type_numbers]

    def where(self, test: Callable[[FileType], object]) -> list[int]:
        """The numbers of the files whose type passes the test."""
        numbers: list[int] = np.flatnonzero(self.mask(test)).tolist()
        return numbers

    def file_rows(self) -> Ints:
        return np.diff(offsets_of(self.unit_rows)[offsets_of(self.unit_counts)])

    def check_files(self, name: str, files: Sequence[File], hint: str) -> None:
        """Raises unless this catalog, saved as `name`, was made from files of these names and sizes, anywhere."""
        names, sizes = [base_name(file.url) for file in files], [file.size for file in files]
        sidecars = {index: sidecar_sizes(file) for index, file in enumerate(files) if file.sidecars}
        if (names, sizes, sidecars) == (self.names, self.sizes.tolist(), self.sidecars):
            return
        saved, listed = zip(self.names, self.sizes.tolist(), strict=True), zip(names, sizes, strict=True)
        for index, pair in enumerate(itertools.zip_longest(saved, listed)):
            then, now = ({item[0]: item for item in each.get(index, {}).items()} for each in (self.sidecars, sidecars))
            for old, new in pair, *((then.get(key), now.get(key)) for key in {**then, **now}):
                if old != new:
                    had, has = (f"{each[0]} ({each[1]:,} bytes)" if each else "no file" for each in (old, new))
                    raise DataError(
                        f"The catalog {name} does not describe these files: it has {had} where they have {has}. "
                        f"Restore the files, or save the catalog again. {hint}".rstrip()
                    )


def sidecar_sizes(file: File) -> dict[str, int]:
    return {base_name(each.url): each.size for each in file.sidecars.values()}
