"""Any bytes can be read as tokens. These checks find the files without a header that hold something else."""

from __future__ import annotations

import re
import struct
import zlib
from collections.abc import Iterable

import numpy as np

from plait.errors import ConfigError, DataError
from plait.formats.unpack import suffix_of
from plait.io.file import MIB, File

_READ, _UNPACK = "Give it to plait.read", "Decompress it"
_READ_FOLDER = "Give its folder to plait.read"
_CONVERT = "Load it with the library that wrote it, and save its tokens with np.save"
# Tokens may begin with any two or three bytes, so only longer signatures count.
_SIGNATURES = [
    (rb"PAR1\x15", "a Parquet file", _READ),
    (rb"ARROW1\0\0|\xff{4}..\0\0\x10\0\0\0\0\0\n\0", "an Arrow file", _READ),
    (rb".{257}ustar[ \0]", "a tar", _READ),
    (rb"\x28\xb5\x2f\xfd|\xfd7zXZ\0|BZh[1-9]1AY&SY|\x04\x22\x4d\x18", "compressed", _UNPACK),
    (rb"PK\x03\x04.\0", "a zip archive, as torch.save and np.savez write", _CONVERT),
    (rb"\x80[\x04\x05]\x95...\0{5}|\x80\x02\x8a\nl\xfc|\x80[\x02\x03](\]q\0\(|\}q\0\(|cnumpy)", "a pickle", _CONVERT),
    (rb'...\0{5}\{"', "a safetensors file", _CONVERT),
    (rb"\x89HDF\r\n", "an HDF5 file", _CONVERT),
    (rb"SQLite format 3\0", "an SQLite database", _CONVERT),
    (rb"LITPKDS", "a packed file of lit-gpt", _CONVERT),
    (rb"MMIDIDX|TNTIDX\0", "an index", "Name the tokens that it belongs to"),
    (rb"\x89PNG\r\n|\xff\xd8\xff...(JFIF|Exif)|RIFF....(WAVE|WEBP)|fLaC\0\0\0", "a picture or a recording", _READ),
]
_MOST_IDS = 2**24  # far more than any vocabulary has


def refuse_other_formats(file: File, head: bytes) -> None:
    found = next(((what, fix) for pattern, what, fix in _SIGNATURES if re.match(pattern, head, re.DOTALL)), None)
    if found := found or _gzip(head) or _samples_with_offsets(file, head):
        raise DataError(f"{file.name} is not a plain file of tokens: it is {found[0]}. {found[1]}, or leave it out.")


def refuse_mds(files: Iterable[File]) -> None:
    """By their names, since compressed shards show nothing else."""
    if shard := next((file for file in files if ".mds" in file.url and suffix_of(file.url) == ".mds"), None):
        raise ConfigError(f"{shard.name} is not a plain file of tokens: it is an MDS shard. {_READ_FOLDER}.")


def _gzip(head: bytes) -> tuple[str, str] | None:
    try:
        return ("compressed", _UNPACK) if zlib.decompressobj(wbits=31).decompress(head, 1) else None
    except zlib.error:
        return None


def _samples_with_offsets(file: File, head: bytes) -> tuple[str, str] | None:
    """litdata and MDS begin with a count of samples, then each one's offset, and then the size of the file."""
    count, first = struct.unpack_from("<II", head.ljust(8, b"\0"))
    table = 4 * (count + 2)
    if not (count and table <= first <= min(file.size, table + MIB)):
        return None
    size, after = struct.unpack("<I9s", file.read(table - 4, 13).ljust(13, b"\0"))
    if size == file.size and first == table:
        return "a chunk of litdata", _CONVERT
    return ("an MDS shard", _READ_FOLDER) if size == file.size and after == b'{"column_' else None


def check_dtype(file: File, head: bytes, dtype: str) -> None:
    """Raises if the first tokens show that the file is not of the dtype that the user gave."""
    size = np.dtype(dtype).itemsize
    ids = np.frombuffer(head, dtype, len(head) // size)
    if size > 1 and _is_text(head):
        raise DataError(f'{file.name} is text, not {dtype} tokens. {_READ}, or pass dtype="uint8" for its bytes.')
    if size > 2 and 2 * np.count_nonzero(huge := (ids >= _MOST_IDS) | (ids < -_MOST_IDS)) > len(ids):
        raise DataError(
            f"As {dtype}, {file.name} holds ids such as {ids[huge][0]:,}, which no vocabulary has. If it holds "
            f'tokens, pass a narrower dtype, such as dtype="uint{4 * size}". If not, leave it out.'
        )
    # The upper half of a wider id is nearly zero.
    if size < 8 and len(ids) >= 256 and not (ids[1::2] >> 3).any() and len(set(ids[::2].tolist())) > 16:
        raise DataError(
            f"As {dtype}, every second token of {file.name} is below 8, so its tokens are wider. "
            f'Pass a wider dtype, such as dtype="uint{16 * size}".'
        )


def _is_text(head: bytes) -> bool:
    text = head.decode(errors="replace")[:-1]  # the head may end within a character
    return not re.search("[\0-\x08\x0e-\x1f\ufffd]", text) and len(set(text)) > 16 and bool(re.search(r"\s", text))
