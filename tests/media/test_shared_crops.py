"""decode_images of several columns, of frames in one cell, and of masks."""

import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from checker import check, column
from PIL import Image
from support.files import write
from support.media import encoded, flat, number_in, pixels
from support.shards import tar

import plait

RANDOM = {"size": (12, 16), "crop": "random", "flip": True}
GRID = np.arange(24, dtype=np.uint8).reshape(4, 6)


def batch_of(cells, column="image", count=8, **options):
    rows = plait.from_rows({name: [cell] * count for name, cell in cells.items()})
    (batch,) = plait.Loader(rows.decode_images(column, **options), count)
    return batch


def scenes(count=24):
    """A row's picture and mask both say its number."""
    shapes = [(6, 12) if number % 3 else (12, 6) for number in range(count)]
    return {
        "id": list(range(count)),
        "image": [flat(number, *shape) for number, shape in enumerate(shapes)],
        "mask": [encoded(np.full(shape, number, np.uint8)) for number, shape in enumerate(shapes)],
    }


def agree(batch):
    return [number_in(each) for each in batch["image"]] == [each[0][0] for each in batch["mask"]]


@pytest.mark.parametrize("options", [RANDOM, {"size": 9}, {"size": 9, "crop": None, "flip": True}, {"flip": True}])
@pytest.mark.parametrize("format", ["PNG", "JPEG"])
def test_columns_and_frames_get_what_the_first_picture_gets_alone(options, format):
    file = encoded(pixels(101, 131), format)
    alone = batch_of({"image": file}, **options)["image"]
    both = batch_of({"image": [file] * 2, "other": file, "mask": file}, ["image", "other"], masks="mask", **options)
    assert np.array_equal(both["other"], alone) and np.array_equal(both["image"], np.stack([alone] * 2, 1))


def test_separate_calls_draw_separately_and_dropping_a_column_changes_no_other():
    rows = plait.from_rows(dict.fromkeys("ab", [encoded(pixels())] * 8))
    assert all(row["a"] != row["b"] for row in rows.decode_images("a", **RANDOM).decode_images("b", **RANDOM))
    both = rows.decode_images(["a", "b"], **RANDOM)
    assert list(both.select_columns("b")) == [{"b": row["a"]} for row in both]
    assert list(rows.decode_images(["a"], **RANDOM)) == list(rows.decode_images("a", **RANDOM))


def waves(height, width):
    """Red rises and falls along the rows and green along the columns, by 4 from one pixel to the next."""
    y, x = (np.abs(each % 120 - 60) * 4 for each in np.mgrid[:height, :width])
    return np.dstack([y, x, 0 * x]).astype(np.uint8)


def offset(first, second):
    """The most by which a picture of waves lies off its like in another batch, in pixels of the file."""
    errors = first.astype(int) - second
    shifts = [errors * np.sign(np.gradient(second.astype(int), axis=axis).round(-1)) / 4 for axis in (1, 2)]
    return np.abs(np.mean(shifts, axis=(2, 3))).max()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("crop", ["random", "center", None])
def test_a_mask_and_a_second_picture_lie_on_a_turned_jpeg_that_is_decoded_at_a_reduced_scale(orientation, crop):
    exif, stored = Image.Exif(), waves(201, 281)
    exif[0x0112] = orientation
    jpeg, png = encoded(stored, "JPEG", quality=100, subsampling=0, exif=exif), encoded(stored, exif=exif)
    upright = encoded(batch_of({"image": png}, count=1)["image"][0], compress_level=1)
    cells = {"image": jpeg, "png": upright, "turned": png, "upright": upright}
    batch = batch_of(cells, ["image", "png"], 4, masks=["turned", "upright"], size=24, crop=crop, flip=True)
    assert np.array_equal(batch["turned"], batch["upright"])
    assert max(offset(batch[name], batch["image"]) for name in ["png", "upright"]) < 0.5


@pytest.mark.parametrize("order", [["large", "small"], ["small", "large"]])
def test_pictures_and_masks_of_one_shape_share_the_same_part_at_any_size(order):
    large = Image.fromarray(waves(120, 180))
    cells = {"large": encoded(large), "small": encoded(large.reduce(4)), "mask": encoded(large.reduce(2))}
    batch = batch_of(cells, order, masks="mask", **RANDOM)
    assert offset(batch["small"], batch["large"]) < 0.3 and offset(batch["mask"], batch["large"]) <= 1


def test_a_mask_is_resized_as_pillow_does_by_nearest_neighbour():
    mask = Image.fromarray(np.random.default_rng(0).integers(0, 256, (37, 53), np.uint8))
    for size in (8, 16), (64, 128):
        batch = batch_of({"image": flat(0, 37, 53), "mask": encoded(mask)}, masks="mask", size=size, crop=None)
        assert np.array_equal(batch["mask"][0], mask.resize(size[::-1], Image.Resampling.NEAREST))


def with_palette(format, **options):
    image = Image.fromarray(GRID)
    image.putpalette([(7 * n) % 256 for n in range(72)])
    return encoded(image, format, **options)


def png(bits, colors, row):
    """Of 4 equal rows of 6 pixels."""
    chunks = [
        b"IHDR" + struct.pack(">IIBBxxx", 6, 4, bits, colors),
        b"IDAT" + zlib.compress((b"\0" + row) * 4),
        b"IEND",
    ]
    framed = (struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def unsigned(tiff):
    entry = struct.pack("<HHI", 339, 3, 1)
    return tiff.replace(entry + b"\2", entry + b"\1")


DEEP, WIDE, COLORS = GRID * np.uint16(2800), (GRID - np.int32(3)) * 10**8, np.dstack([GRID, GRID + 1, 9 * GRID])
MASKS = {
    **{f"grey {each}": (encoded(GRID, each), GRID) for each in ["PNG", "TIFF", "BMP", "PPM", "TGA"]},
    **{f"palette {each}": (with_palette(each), GRID) for each in ["TIFF", "BMP"]},
    **{f"clear palette {each}": (with_palette(each, transparency=0), GRID) for each in ["PNG", "GIF"]},
    **{f"1 bit {each}": (encoded(GRID > 9, each), GRID > 9) for each in ["PNG", "TIFF", "BMP", "PPM"]},
    **{f"16 bits {each}": (encoded(DEEP, each), DEEP) for each in ["PNG", "TIFF", "PPM"]},
    "4 bits": (png(4, 0, b"\x01\x23\x4f"), [[0, 1, 2, 3, 4, 15]] * 4),
    "a palette of 4 bits": (encoded(Image.fromarray(GRID % 4).convert("P"), bits=4), GRID % 4),
    "up to 23": (b"P5 6 4 23 " + GRID.tobytes(), GRID),
    "up to 1000": (b"P5 6 4 1000 " + GRID.astype(">u2").tobytes(), GRID),
    "zero is white": (encoded(255 - GRID, "TIFF", tiffinfo={262: 0}), GRID),
    "signed 8 bits": (encoded(GRID - 3, "TIFF", tiffinfo={339: 2}), GRID.astype(int) - 3),
    "32 bits": (encoded(WIDE, "TIFF"), WIDE),
    "unsigned 32 bits": (unsigned(encoded(WIDE, "TIFF")), WIDE.view(np.uint32)),
    "whole floats": (encoded(GRID.astype(np.float32), "TIFF"), GRID),
    "colours": (encoded(COLORS), COLORS),
    "colours and alpha": (encoded(np.dstack([COLORS, GRID])), np.dstack([COLORS, GRID])),
    "JPEG": (encoded(np.full((4, 6), 7, np.uint8), "JPEG", quality=100), np.full((4, 6), 7)),
}


@pytest.mark.parametrize("kind", MASKS)
def test_a_mask_keeps_its_values(kind):
    file, values = MASKS[kind]
    for size in None, (4, 6):
        masks = batch_of({"image": flat(0, 4, 6), "mask": file}, count=2, masks=["mask"], size=size)["mask"]
        assert isinstance(masks, np.ndarray if size else list)
        assert masks[1].dtype == np.int64 and np.array_equal(masks[1], values)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (flat(0, 4, 7), "7 x 4 pixels, and the row's picture has 6 x 4"),
        (flat(0, 6, 4), "EXIF orientation"),
        (flat(0, 1, 1), "another shape"),
        (encoded(GRID / np.float32(2), "TIFF"), "whole numbers"),
        (png(16, 2, bytes(36)), "over 8 bits"),
        (encoded(GRID, "JPEG2000"), "Save it as PNG"),
        (encoded(GRID)[:-30], ""),
        (encoded(pixels(40, 60), "JPEG")[:-30], "cut short"),
    ],
    ids=range(8),
)
def test_a_mask_that_does_not_fit_or_would_lose_its_values_is_a_bad_row(mask, message):
    rows = plait.from_rows({"image": [flat(0, 4, 6)] * 3, "mask": [encoded(GRID), mask, encoded(GRID)]})
    for options in {}, RANDOM:
        batches = iter(plait.Loader(rows.decode_images("image", masks="mask", **options), 1))
        next(batches)
        with pytest.raises(plait.DataError, match=f"row 2.*cannot decode 'mask'.*{message}"):
            next(batches)


def test_unrelated_pictures_may_share_a_cell_but_not_a_crop_across_columns():
    wide, tall = encoded(pixels(20, 50)), encoded(pixels(50, 20))
    batch = batch_of({"image": [wide, tall], "mask": [wide, tall]}, masks="mask", size=8)
    alone = batch_of({"image": tall, "mask": tall}, masks="mask", size=8)
    assert all(np.array_equal(batch[name][0][1], alone[name][0]) for name in alone)
    with pytest.raises(plait.DataError, match="a call of its own"):
        batch_of({"a": wide, "b": tall}, ["a", "b"], size=8)
    assert batch_of({"a": wide, "b": tall}, ["a", "b"], size=8, crop=None)["b"].shape == (8, 8, 8, 3)
    assert batch_of({"a": wide, "b": tall}, ["a", "b"])["b"][0].shape == (50, 20, 3)


def test_scale_is_the_range_of_a_random_crop_s_area():
    cells = {"image": flat(0, 40, 40), "mask": encoded(np.arange(1600, dtype=np.uint16).reshape(40, 40))}
    masks = batch_of(cells, count=60, masks="mask", size=40, crop="random", scale=(0.3, 0.5))["mask"]
    areas = [len(np.unique(mask)) / 1600 for mask in masks]
    assert 0.28 < min(areas) < 0.33 and 0.47 < max(areas) < 0.52


def test_a_row_without_its_list_of_pictures_or_masks_has_none():
    rows = plait.from_rows(pa.table({"image": [[flat(1)], None, [flat(3)]], "mask": [None, [flat(2)], []]}))
    (batch,) = plait.Loader(rows.decode_images("image", masks="mask", **RANDOM), 3)
    assert batch["image"][1] is batch["mask"][0] is None and number_in(batch["mask"][1][0]) == 2


@pytest.mark.filterwarnings("ignore:.*takes its place")
@pytest.mark.parametrize("size", [4, [(2, 4), (4, 2)]])
def test_a_row_with_a_bad_picture_or_mask_is_replaced_whole_and_alike_on_any_ranks(size):
    rows = scenes()
    rows["image"][3], rows["mask"][7], rows["mask"][9] = b"no picture", b"no mask", flat(0, 5, 5)
    options = {**RANDOM, "size": size, "masks": "mask", "on_error": "replace"}
    data = plait.from_rows(rows).shuffle().decode_images("image", **options)
    check(data, 4, count=3, worlds=[4], measure=True)
    batches = list(plait.Loader(data, 4))
    assert len(column(batches)) == 24 and not {3, 7, 9} & set(column(batches))
    for batch in batches:
        assert agree(batch) and batch["mask"][:, 0, 0].tolist() == batch["id"].tolist()
        assert batch["mask"].shape == batch["image"].shape[:3] and batch["mask"].dtype == np.int64


@pytest.mark.parametrize("size", [None, 4])
def test_masks_go_through_an_index_a_cache_a_map_and_a_mix(tmp_path, size):
    pq.write_table(pa.table(scenes()), tmp_path / "a.parquet")
    data = plait.read(tmp_path / "a.parquet").decode_images("image", masks="mask", size=size)
    odd = data.select_columns("mask").filter(lambda row: row["mask"][0, 0] % 2).index()
    assert [row["mask"][0][0] for row in odd] == list(range(1, 24, 2))
    (expected,) = plait.Loader(data, 24)
    for same in data.cache(tmp_path / "kept"), data.map(dict), plait.mix({"a": data}):
        (batch,) = plait.Loader(same, 24)
        assert agree(batch) and type(batch["mask"]) is type(expected["mask"]) and batch["mask"][0].dtype == np.int64


def test_each_column_may_be_a_choice_of_suffixes_and_no_mask_is_offered_for_a_picture(tmp_path):
    files = {"1.jpg": flat(1), "1.png": flat(1), "2.webp": flat(2), "2.bmp": flat(2), "3.jpg": flat(3)}
    write(tmp_path / "s.tar", tar(files.items()))
    rows = plait.read(tmp_path / "s.tar")
    data = rows.take(2).decode_images("jpg;webp", masks="png;bmp", size=2)
    (batch,) = plait.Loader(data, 2)
    assert list(batch) == data.schema.names and not {"webp", "bmp"} & set(batch)
    assert np.array_equal(batch["jpg"], batch["png"]) and number_in(batch["png"][1]) == 2
    bad = rows.decode_images("jpg;webp", masks="png;bmp")
    for each in bad, bad.select_columns("jpg"):
        with pytest.raises(plait.DataError, match="'png;bmp': it is missing") as error:
            list(each)
        assert "jpg" not in str(error.value)


@pytest.mark.parametrize("size", [None, 4, [(2, 4), (4, 2)]])
def test_a_row_of_a_manifest_without_files_has_no_pixels(tmp_path, size):
    write(tmp_path / "a.png", flat(7, 4, 6))
    write(tmp_path / "b.png", encoded(GRID))
    paths = {"image": ["a.png", None, "a.png", None], "mask": ["b.png", None, None, None]}
    pq.write_table(pa.table(paths), tmp_path / "list.parquet")
    rows = plait.read(tmp_path / "list.parquet").load_files("image").load_files("mask")
    for batch_size in 1, 4:
        batches = list(plait.Loader(rows.decode_images("image", masks="mask", size=size, flip=True), batch_size))
        assert sorted(0 if each is None else number_in(each) for each in column(batches, "image")) == [0, 0, 7, 7]
        assert [each.dtype for each in column(batches, "mask") if each is not None] == [np.int64]
