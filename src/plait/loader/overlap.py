"""Noticing that a source which is new to a run has rows of a retired one, which it would serve again from the start."""

from __future__ import annotations

from itertools import compress

import numpy as np
import xxhash

from plait.core import SourcePath, name_of
from plait.errors import StateError
from plait.loader.history import Chain
from plait.ops.filter import Filter
from plait.ops.index import Filtered
from plait.ops.read import Read
from plait.plan.form import Form
from plait.sources.row_set import RowSet

_FILES_NOTED = 16  # evenly spaced, of each source. So an overlap of a few files among many can be missed.


def noted_files(read: Read) -> str:
    files = _files_of(read)
    return " ".join(_hash_of(digest) for _, digest in files[:: max(1, -(-len(files) // _FILES_NOTED))])


def noted_rows(read: Read) -> str:
    rows = _range_of(read)
    return "" if len(rows) == read.source.block_rows.sum() else str(rows)


def check_overlap(given: Form, path: SourcePath, new: Chain, retired: Chain) -> None:
    read = given.reads[path]
    filters = [op.describe() for op in given.chains[path] if isinstance(op, Filter | Filtered)]
    has_same_files = read.source.fingerprint in retired.data
    if filters and any(word in retired.steps for word in ("filter", "split(", "partition(")):
        # Two functions look alike, but they are told apart by what they keep of the same rows.
        keeps_others = has_same_files and (new.data, new.measured) != (retired.data, retired.measured)
        if keeps_others or not all(each in retired.steps for each in filters):
            return
    old, name = name_of(retired.path), name_of(path)
    if has_same_files and (retired.files or retired.rows or new.data == retired.data):
        rows = _range_of(read) - read.excluded - retired.all_excluded()
        if rows and (not retired.rows or rows - RowSet.parse(retired.rows) != rows):
            raise StateError(
                f'source "{name}" has the data of the retired source "{old}", and would repeat its rows from the '
                "start. Give it its old name."
            )
    elif retired.files and not has_same_files:
        noted = set(retired.files.split())
        if shared := [file for file, digest in _files_of(read) if _hash_of(digest) in noted]:
            raise StateError(
                f'source "{name}" shares files with the retired source "{old}", such as {", ".join(shared[:5])}, and '
                f'would repeat their rows. Keep "{old}" with the list of its old files, and give "{name}" only the new '
                "ones."
            )


def _range_of(read: Read) -> RowSet:
    """As rows of the source. With an index, `start` and `stop` count only the kept ones."""
    extent = read.extent
    if read.index is None or not extent.blocks:
        return RowSet([(read.start, read.stop)])
    if (read.start, read.stop) == (0, read.index.rows) and read.index.stored_rows == extent.starts[-1]:
        return RowSet([(0, read.index.stored_rows)])
    first, last = (extent.rows(block, read.index.load(block)) for block in (extent.blocks[0], extent.blocks[-1]))
    return RowSet([(int(first[0]), int(last[-1]) + 1)])


def _files_of(read: Read) -> list[tuple[str, str]]:
    """The name and the digest of each file that it gives rows of."""
    files, rows = read.source.file_digests(), _range_of(read) - read.excluded
    if len(rows) < read.source.block_rows.sum():
        starts, stops = np.array([(each.start, each.stop) for _, _, each in files], np.int64).reshape(-1, 2).T
        files = list(compress(files, rows.count_in(starts, stops)))
    return [(name, digest) for name, digest, _ in files]


def _hash_of(digest: str) -> str:
    return xxhash.xxh3_64_hexdigest(digest.encode(errors="surrogatepass"))[:10]
