"""What a source says of each of its files, so that a file can be known again among other files or in another place."""

import os
import shutil

import numpy as np
import pytest
from support.files import calls, large_catalog_files, sample, write
from support.shards import picture, tar
from support.tokens import npy

import plait
from plait.sources import catalog_file
from plait.sources.opening import open_files
from plait.sources.tokens_opening import open_tokens


def write_described(folder, name, rows):
    for row in rows:
        write(folder / name / f"{row}.jpg", picture(row))
    return write(folder / name / "metadata.jsonl", [{"file_name": f"{row}.jpg"} for row in rows])


WRITERS = {
    "jsonl": lambda folder, name, rows: write(folder / f"{name}.jsonl", sample(len(rows), rows[0])),
    "parquet": lambda folder, name, rows: write(folder / f"{name}.parquet", sample(len(rows), rows[0])),
    "tar": lambda folder, name, rows: write(folder / f"{name}.tar", tar([(f"{n}.jpg", picture(n)) for n in rows])),
    "tokens": lambda folder, name, rows: write(folder / f"{name}.npy", npy(np.array([[n, n] for n in rows], "<u2"))),
    "pictures": lambda folder, name, rows: write(folder / f"{name}.jpg", picture(rows[0])),
    "metadata": write_described,
}


@pytest.mark.parametrize("kind", WRITERS)
def test_a_file_keeps_its_digest_in_another_place_and_among_other_files(tmp_path, kind):
    opened, count = open_tokens if kind == "tokens" else open_files, 1 if kind == "pictures" else 3
    b, c = (WRITERS[kind](tmp_path / "old", name, range(first, first + 3)) for name, first in [("b", 3), ("c", 6)])
    names, digests, rows = zip(*opened(tmp_path / "old").file_digests(), strict=True)
    assert (names, rows) == ((str(b), str(c)), (range(count), range(count, 2 * count)))

    shutil.copytree(tmp_path / "old", tmp_path / "new")
    WRITERS[kind](tmp_path / "new", "a", range(3))
    _, later, rows = zip(*opened(tmp_path / "new").file_digests(), strict=True)
    assert (later[1:], len(set(later)), rows[-1]) == (digests, 3, range(2 * count, 3 * count))


@pytest.mark.parametrize("kind", WRITERS)
def test_stamps_change_when_a_file_is_touched(tmp_path, kind):
    opened, path = open_tokens if kind == "tokens" else open_files, WRITERS[kind](tmp_path / "d", "a", range(3))
    before = opened(tmp_path / "d").stamps()
    assert opened(tmp_path / "d").stamps() == before
    os.utime(path, (1, 1))
    assert opened(tmp_path / "d").stamps() != before


def test_a_metadata_file_s_digest_follows_the_pictures_that_it_names(tmp_path):
    write_described(tmp_path / "d", "a", [0, 1]), write_described(tmp_path / "d", "b", [2, 3])
    before = open_files(tmp_path / "d").file_digests()
    write(tmp_path / "d/b/3.jpg", picture(3, size=50))
    after = open_files(tmp_path / "d").file_digests()
    assert (after[0] == before[0], after[1] == before[1]) == (True, False)


def test_digests_come_from_the_head_of_a_large_catalog_and_leave_out_empty_files(tmp_path, monkeypatch):
    for name, data in {**large_catalog_files(), "empty.jsonl": b""}.items():
        write(tmp_path / "d" / name, data)
    plait.read(tmp_path / "d").save_catalog(tmp_path / "saved")
    fetched = calls(monkeypatch, catalog_file._SavedScans, "_fetch")
    digests = open_files(tmp_path / "d", catalog=tmp_path / "saved").file_digests()
    assert (digests, len(digests), fetched) == (open_files(tmp_path / "d").file_digests(), 40, [])
