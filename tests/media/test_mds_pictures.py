"""The pictures of MDS shards."""

import struct

import numpy as np
import pytest
from support import mds

import plait


@pytest.mark.parametrize("name", ["pil", "png", "jpeg", "list[pil]", "list[png]", "jpeg_array"])
def test_pictures_of_each_encoding_and_mode_are_decoded(name):
    expected = np.full((2, 4, 3), 200 if "jpeg" in name else 255)
    if "jpeg" not in name:
        expected[0, 1] = 0
    data = plait.read(mds.SAMPLES / "pictures", columns=[name]).decode_images(name)
    found = np.array([row[name] for row in data], int)
    assert found.shape == (6, *{"list[pil]": [2], "list[png]": [1], "jpeg_array": [1]}.get(name, []), 2, 4, 3)
    assert abs(found - expected).max() <= 1


def bare(folder, width, height, mode, pixels):
    cell = struct.pack("<3I", width, height, len(mode)) + mode + pixels
    return plait.read(mds.write(folder, [mds.shard({"x": ("pil", None)}, [[cell]])])).decode_images("x")


def test_a_picture_whose_palette_was_not_stored_gives_its_indexes(tmp_path):
    assert np.array(next(iter(bare(tmp_path, 2, 1, b"P", b"\1\7")))["x"]).tolist() == [[[1] * 3, [7] * 3]]


@pytest.mark.parametrize(("width", "height", "mode"), [(60_000, 60_000, b"RGB"), (2, 2, b"RGB"), (1, 1, b"what")])
def test_bare_pixels_that_do_not_fit_their_header_are_refused(width, height, mode, tmp_path):
    with pytest.raises(
        plait.DataError, match=r"shard\.00000\.mds, row 1, column 'x': it is not what its encoding says"
    ):
        list(bare(tmp_path, width, height, mode, bytes(6)))
