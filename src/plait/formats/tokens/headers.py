"""What a token file states about itself. Every count is checked against the size of its file."""

from __future__ import annotations

import io
import math
import os
import re
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from plait.errors import DataError
from plait.formats.base import Sidecar
from plait.formats.detection import refuse_lfs_pointer
from plait.formats.tokens.foreign import check_dtype, refuse_other_formats
from plait.io.file import KIB, File

SUFFIXES = (".bin", ".npy", ".ds")
DTYPES = ("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64")
MAX_WIDTH = 2**31 - 1  # of Arrow's fixed-size lists
IDX_HEADER = struct.Struct("<9sQBQQ")

_IDX_DTYPES = dict(enumerate(["uint8", "int8", "int16", "int32", "int64", "float64", "float32", "uint16"], 1))
_LLMC = {20240520: (1, "uint16"), 20240801: (7, "uint32")}  # by magic number, the version and the dtype
_MASKS = {"token_ids": "labels_mask", "input_ids": "label_mask"}  # how the names begin in OLMo-core, and in OLMo
_HEAD = 10 * KIB  # NumPy reads no longer header either
_NPY_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0, (3, 0): npy.read_array_header_2_0}


class Header(NamedTuple):
    format: str  # megatron, datatrove, olmo, numpy, llm.c or raw
    dtype: str
    tokens: int
    offset: int = 0  # bytes before the first token
    width: int = 0  # of the rows of a 2-D array
    sequences: int = 0  # these two are counts in a Megatron index
    documents: int = 0

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize


def sidecars(name: str) -> Mapping[str, Sidecar]:
    stem, suffix = os.path.splitext(name)
    names = {
        ".bin": {"idx": f"{stem}.idx"},
        ".npy": {"csv": f"{stem}.csv.gz"},
        ".ds": {key: f"{name}.{key}" for key in ("index", "loss", "metadata")},
    }
    for tokens, mask in _MASKS.items():
        if name.startswith(tokens):
            names[".npy"]["mask"] = mask + name.removeprefix(tokens)
    return {key: Sidecar(each, required=False) for key, each in names.get(suffix, {}).items()}


def mismatch(sidecar: File, file: File, cause: str) -> DataError:
    return DataError(f"{sidecar.name} does not match {file.name}: {cause}. Copy both again, or write them again.")


def mask_of(file: File) -> File | None:
    """The sidecar that ends in a byte for each token, which says whether that token is trained."""
    return file.sidecars.get("loss") or file.sidecars.get("mask")


def check_count(sidecar: File, file: File, header: Header, count: int) -> None:
    """Raises unless the file has as many tokens as its sidecar counts."""
    if count == header.tokens:
        return
    cause = f"it covers {count:,} tokens, and the file has {header.tokens:,} if they are {header.dtype}"
    if not header.offset and count and file.size in (count, 2 * count, 4 * count, 8 * count):
        fitting = f"uint{8 * file.size // count}"
        raise DataError(f'{sidecar.name} does not match {file.name}: {cause}. They agree with dtype="{fitting}".')
    raise mismatch(sidecar, file, cause)


def read_header(file: File, dtype: str | None) -> Header:
    """`dtype` is the user's, which must agree with the file's if that states one."""
    head = file.read(0, _HEAD)
    refuse_lfs_pointer(file, head)
    if "idx" in file.sidecars:
        header = _megatron(file, file.sidecars["idx"])
    elif file.name.endswith(".ds"):
        header = _datatrove(file, dtype)
    elif head.startswith(npy.MAGIC_PREFIX):
        header = _numpy(file, head)
    else:
        header = _llmc(file, head) or _raw(file, head, dtype)
    if dtype not in (None, header.dtype):
        raise DataError(f"{file.name} is stated to hold {header.dtype}, not {dtype}. Leave dtype out.")
    if (stated := header.offset + header.tokens * header.itemsize) != file.size:
        raise DataError(
            f"{file.name} has {file.size:,} bytes, but its header counts {header.tokens:,} tokens of {header.dtype}, "
            f"which make {stated:,}. It is cut short or damaged. Copy it again."
        )
    if mask := mask_of(file):
        check_count(mask, file, header, mask.size - _mask_header_bytes(mask))
    return header


def _mask_header_bytes(mask: File) -> int:
    if not (head := mask.read(0, _HEAD)).startswith(npy.MAGIC_PREFIX):
        return 0
    _, fortran, dtype, offset = _numpy_header(mask, head)
    if fortran or dtype.itemsize != 1:
        raise DataError(f"{mask.name} is not one byte for each token. Save np.ascontiguousarray(mask, bool) instead.")
    return offset


def _raw(file: File, head: bytes, dtype: str | None) -> Header:
    refuse_other_formats(file, head)
    header = _headerless(file, "olmo" if file.sidecars else "raw", dtype)
    if not mask_of(file):  # whose size settles the dtype
        check_dtype(file, head, header.dtype)
    return header


def _headerless(file: File, format: str, dtype: str | None) -> Header:
    if dtype is None:
        restore = ", or restore its .idx if Megatron wrote it" if file.name.endswith(".bin") else ""
        raise DataError(f'{file.name} does not state its dtype. Pass dtype=, such as "uint16" or "uint32"{restore}.')
    tokens, odd = divmod(file.size, np.dtype(dtype).itemsize)
    if odd:
        raise DataError(
            f"{file.name} has {file.size:,} bytes, which is no whole number of {dtype} tokens. "
            "Check the dtype, or copy the file again if it is cut short."
        )
    return Header(format, dtype, tokens)


def _megatron(file: File, index: File) -> Header:
    head = index.read(0, IDX_HEADER.size)
    if len(head) < IDX_HEADER.size or not head.startswith(b"MMIDIDX\0\0"):
        raise DataError(f"{index.name} does not begin with the header of a Megatron index. Copy it again.")
    _, version, code, sequences, starts = IDX_HEADER.unpack(head)
    if version != 1 or code not in _IDX_DTYPES:
        what = f"version {version}" if version != 1 else f"dtype code {code}"
        raise DataError(f"{index.name} has the unknown {what}. Copy it again, or write it with megatron-core.")
    size = IDX_HEADER.size + 12 * sequences + 8 * starts
    if not starts or index.size not in (size, size + sequences):  # a multimodal index adds a byte for each sequence
        raise DataError(
            f"{index.name} has {index.size:,} bytes, but its header counts {sequences:,} sequences and "
            f"{starts - 1:,} documents, which make {size:,}. It is cut short or damaged. Copy it again."
        )
    dtype, end = np.dtype(_IDX_DTYPES[code]), 0
    if sequences:
        length = int.from_bytes(index.read(IDX_HEADER.size + 4 * sequences - 4, 4), "little")
        end = int.from_bytes(index.read(IDX_HEADER.size + 12 * sequences - 8, 8), "little") + length * dtype.itemsize
    if end != file.size or end % dtype.itemsize:
        raise mismatch(index, file, f"its last {dtype} sequence ends at byte {end:,}, and the file at {file.size:,}")
    return Header("megatron", dtype.name, end // dtype.itemsize, sequences=sequences, documents=starts - 1)


def _datatrove(file: File, dtype: str | None) -> Header:
    metadata, index = map(file.sidecars.get, ("metadata", "index"))
    stated = re.match(rb".*\|(\d+)\r?$(?:\n(\d{1,19})\r?$)?", metadata.read(0, 4 * KIB), re.M) if metadata else None
    if metadata and stated:
        if stated[1] not in (b"2", b"4"):
            raise mismatch(metadata, file, f"it gives {stated[1].decode():.20} bytes for a token, and not 2 or 4")
        dtype = "uint16" if stated[1] == b"2" else "uint32"
    header = _headerless(file, "datatrove", dtype)
    if index and index.size % 8:
        raise mismatch(index, file, f"its {index.size:,} bytes are no whole number of 8-byte entries")
    if index:
        check_count(index, file, header, int.from_bytes(index.read(max(0, index.size - 8), 8), "little"))
    elif metadata and stated and stated[2]:
        check_count(metadata, file, header, int(stated[2]))
    elif not stated:
        check_dtype(file, file.read(0, _HEAD), header.dtype)
    return header


def _numpy_header(file: File, head: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any], int]:
    """The array's shape, whether it is in Fortran order, its dtype, and the offset of its data."""
    try:
        version = npy.read_magic(stream := io.BytesIO(head))
        return *_NPY_READERS[version](stream), stream.tell()
    except Exception as error:  # NumPy lets the errors of Python's parser through
        raise DataError(f"{file.name} has a NumPy header that is damaged, or too new. Save it again.") from error


def _numpy(file: File, head: bytes) -> Header:
    shape, fortran, dtype, offset = _numpy_header(file, head)
    if dtype.kind not in "iu":
        cause, fix = f"holds {dtype}, not integers", "an array of integers"
    elif not dtype.isnative:
        cause, fix = "is big-endian", f'array.astype("<{dtype.str[1:]}")'
    elif fortran:
        cause, fix = "is in Fortran order", "np.ascontiguousarray(array)"
    elif len(shape) != 1 and not (len(shape) == 2 and 0 < shape[1] <= MAX_WIDTH):
        cause, fix = f"has the shape {shape}", "one axis of tokens, or a row for each sequence"
    else:
        return Header("numpy", dtype.name, math.prod(shape), offset, width=sum(shape[1:]))
    raise DataError(f"{file.name} {cause}. Save {fix} instead.")


def _llmc(file: File, head: bytes) -> Header | None:
    magic, version, tokens = struct.unpack_from("<iiI", head.ljust(12, b"\0"))
    if magic not in _LLMC:
        return None
    known, dtype = _LLMC[magic]
    if version == known:
        return Header("llm.c", dtype, tokens, KIB)
    if any(head[12:KIB]):  # A header is padded with zeros, so these are tokens that only begin like one.
        return None
    raise DataError(f"{file.name} has an llm.c header of the unknown version {version}. Copy it or write it again.")
