"""decode_images."""

import io
import os
import struct
import sys
import threading
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from checker import check, column, loaders, run
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps, PngImagePlugin
from support.files import calls
from support.media import encoded, flat, listed_suffixes, number_in, pixels, run_with_room

import plait
from plait.media import images


def decoded(*cells, **options):
    (batch,) = plait.Loader(plait.from_rows({"image": cells}).decode_images("image", **options), len(cells))
    return batch["image"]


def distance(a, b):
    assert np.shape(a) == np.shape(b)
    return np.abs(np.asarray(a, float) - np.asarray(b, float)).mean()


def photos(count=60):
    files = [encoded(pixels(20 + n % 7, 30 - n % 5, n), "JPEG" if n % 2 else "PNG") for n in range(count)]
    return plait.from_rows({"id": range(count), "image": files})


@pytest.fixture
def decodes(monkeypatch):
    """The thread of each decoding."""
    threads, decode_into = [], images.decode_into
    monkeypatch.setattr(images, "decode_into", lambda *a: threads.append(threading.current_thread()) or decode_into(*a))
    return threads


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000", "TGA"])
def test_a_picture_is_what_pillow_reads(format):
    file = encoded(pixels(), format)
    (picture,) = decoded(file)
    assert picture.dtype == np.uint8 and picture.flags.writeable
    assert distance(picture, Image.open(io.BytesIO(file)).convert("RGB")) < 0.5


SAMPLES = Path(__file__).parents[1] / "samples" / "pictures"  # those that Pillow cannot write


@pytest.mark.parametrize(  # JPEG XL needs Python 3.11, and the run on 3.10 leaves out slow tests
    "suffix", [pytest.param(each, marks=[pytest.mark.slow] * (each == "jxl")) for each in listed_suffixes("images")]
)
def test_every_suffix_that_a_folder_lists_is_decoded(tmp_path, suffix):
    path, sample = tmp_path / f"a.{suffix}", SAMPLES / f"pixels.{suffix.replace('heif', 'heic')}"
    path.write_bytes(sample.read_bytes()) if sample.exists() else Image.fromarray(pixels()).save(path)
    (row,) = plait.read(tmp_path).decode_images("image")
    assert distance(row["image"], pixels()) < 6
    with pytest.raises(plait.DataError, match="32 x 24 pixels, more than max_pixels=700"):
        decoded(path.read_bytes(), max_pixels=700)
    with pytest.raises(plait.DataError, match="cannot decode"):
        decoded(path.read_bytes()[:-60])


@pytest.mark.parametrize("bits", [4, 12])
def test_a_white_jpeg_2000_is_white_at_any_depth(bits):
    file = (SAMPLES / f"white-{bits}-bits.jp2").read_bytes()
    assert decoded(file)[0].min() == 255
    with pytest.raises(plait.DataError, match="cannot decode"):
        decoded(file[:-20])


@pytest.mark.parametrize("mode", ["1", "L", "P", "LA", "RGB", "RGBA", "I;16"])
def test_a_png_that_lacks_its_last_rows_is_an_error_whatever_its_last_pixel(mode):
    for value in 0, 173:
        file = encoded(Image.new(mode, (4, 4), value))
        assert decoded(file)[0].shape == (4, 4, 3)
        header = b"IHDR" + struct.pack(">2I", 4, 8) + file[24:29]
        with pytest.raises(plait.DataError, match="before its last row"):
            decoded(file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:])


def test_an_interlaced_png_is_decoded():
    chunks = b"IHDR" + struct.pack(">2I5B", 1, 3, 8, 0, 0, 0, 1), b"IDAT" + zlib.compress(b"\0\1\0\3\0\2"), b"IEND"
    body = b"".join(struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
    assert decoded(PNG[:8] + body)[0][:, 0, 0].tolist() == [1, 2, 3]


def test_a_png_with_a_large_colour_profile_or_text_is_decoded_and_pillow_keeps_its_limits():
    turned, long = PngImagePlugin.PngInfo(), PngImagePlugin.PngInfo()
    turned.add_itxt("XML:com.adobe.xmp", '<x tiff:Orientation="6"/>')
    long.add_text("notes", "x" * 1_500_000, zip=True)
    profiled = encoded(pixels(), icc_profile=bytes(1_500_000), pnginfo=turned)
    assert np.array_equal(decoded(profiled)[0], np.rot90(pixels(), -1))
    assert np.array_equal(decoded(encoded(pixels(), pnginfo=long))[0], pixels())
    with pytest.raises(ValueError, match="too large"):
        Image.open(io.BytesIO(profiled))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_picture_is_turned_as_exif_says(format, orientation):
    exif, stored = Image.Exif(), Image.fromarray(pixels(64, 96))
    exif[274] = stored.getexif()[274] = orientation
    file, upright = (
        encoded(pixels(64, 96), format, exif=exif, quality=95 if format != "TIFF" else None),
        ImageOps.exif_transpose(stored),
    )
    assert distance(decoded(file)[0], upright) < 3
    assert distance(decoded(file, size=(8, 16))[0], ImageOps.fit(upright, (16, 8), Image.Resampling.BILINEAR)) < 4


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"comment": b"\xff\xe1", "icc_profile": b"\xff\xda"}])
def test_only_a_jpeg_with_metadata_is_opened_by_pillow(monkeypatch, options):
    plain = encoded(pixels(64, 96), "JPEG", **options)
    xmp = b'http://ns.adobe.com/xap/1.0/\0<x tiff:Orientation="6"/>'
    at = plain.rindex(b"\xff\xdb", 0, 250)  # after the other segments
    turned = plain[:at] + b"\xff\xe1" + struct.pack(">H", len(xmp) + 2) + xmp + plain[at:]
    opened = calls(monkeypatch, Image, "open")
    (picture,) = decoded(plain)
    assert distance(picture, pixels(64, 96)) < 3 and not opened
    assert np.array_equal(decoded(turned)[0], np.rot90(picture, -1)) and len(opened) == 1


def test_a_jpeg_of_a_rare_sampling_is_decoded():
    usual = encoded(np.full((64, 64, 3), 200, np.uint8), "JPEG", subsampling=2)
    at = usual.index(b"\xff\xc0") + 11  # 4:4:1 has as many blocks in a unit as 4:2:0, so the data fits both
    rare = usual[:at] + b"\x14" + usual[at + 1 :]
    assert usual[at] == 0x22 and np.array_equal(decoded(rare)[0], decoded(usual)[0])


def test_damaged_exif_does_not_cost_the_picture():
    assert distance(decoded(encoded(pixels(), "JPEG", exif=b"Exif\0\0nonsense", quality=95))[0], pixels()) < 3


def with_palette():
    image = Image.fromarray(np.array([[0, 1]], np.uint8))
    image.putpalette([10, 20, 30, 40, 50, 60])
    return image


def grey_tiff(order, bits, zero_is_black, data):
    """Two pixels."""
    tags = {256: 2, 257: 1, 258: bits, 259: 1, 262: zero_is_black, 273: 8, 277: 1, 278: 1, 279: len(data)}
    entries = b"".join(struct.pack(f"{order}HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 12)
    return start + data.ljust(4, b"\0") + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("zero_is_black", [0, 1])
def test_a_deep_grey_tiff_has_its_full_range_either_way_round(order, zero_is_black):
    for bits, data in (12, b"\xff\xf4\x00"), (16, struct.pack(f"{order}2H", 0xFFFF, 0x4000)):
        (picture,) = decoded(grey_tiff(order, bits, zero_is_black, data))
        assert picture[0, :, 0].tolist() == ([255, 64] if zero_is_black else [0, 191])


GREYS, WHITE = [[0, 0, 0], [128, 128, 128]], [255, 255, 255]


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        (encoded(np.uint8([[0, 128]])), GREYS),
        (encoded(np.uint8([[128, 128]]), "JPEG"), GREYS[1:] * 2),
        (encoded(np.array([[False, True]])), [GREYS[0], WHITE]),
        (encoded(np.uint16([[0, 0x8080]])), GREYS),
        (encoded(np.uint16([[0, 0x8080]]), "TIFF"), GREYS),
        (encoded(np.uint16([[0, 0x8080]]), transparency=0), [WHITE, GREYS[1]]),
        (encoded(np.uint8([[[0, 0, 0, 0], [128, 128, 128, 0]]]), "TGA"), GREYS),
        (b"P5 2 1 65535 \0\0\x80\x80", GREYS),
        (encoded(Image.new("CMYK", (2, 1), (0, 255, 255, 0)), "JPEG", quality=100), [[255, 0, 0]] * 2),
        (encoded(np.uint8([[[9, 9, 9, 0], [0, 0, 0, 127]]])), [WHITE, GREYS[1]]),
        (encoded(np.uint8([[[9, 0], [128, 255]]])), [WHITE, GREYS[1]]),
        (encoded(with_palette()), [[10, 20, 30], [40, 50, 60]]),
        (encoded(with_palette(), transparency=1), [[10, 20, 30], WHITE]),
        (
            encoded(with_palette(), "GIF", save_all=True, append_images=[Image.new("P", (2, 1))]),
            [[10, 20, 30], [40, 50, 60]],
        ),
    ],
    ids=[
        "grey",
        "grey-jpeg",
        "1-bit",
        "16-bit",
        "16-bit-tiff",
        "16-bit-clear",
        "tga-unused-alpha",
        "16-bit-pgm",
        "cmyk",
        "alpha",
        "grey-alpha",
        "palette",
        "clear-palette",
        "animated",
    ],
)
def test_every_kind_of_pixel_becomes_rgb_on_white(file, expected):
    assert distance(decoded(file)[0], [expected]) < 1
    assert distance(decoded(file, size=(1, 2))[0], [expected]) < 1


@pytest.mark.parametrize(("format", "height", "width"), [("PNG", 90, 61), ("JPEG", 9, 14), ("JPEG", 333, 501)])
def test_a_crop_and_resize_agree_with_pillow(format, height, width):
    file = encoded(pixels(height, width), format)
    image = Image.open(io.BytesIO(file))
    assert distance(decoded(file, size=(24, 32))[0], ImageOps.fit(image, (32, 24), Image.Resampling.BILINEAR)) < 3
    assert distance(decoded(file, size=20, crop=None)[0], image.resize((20, 20), Image.Resampling.BILINEAR)) < 2


def test_a_resize_antialiases():
    stripes = np.tile(np.uint8([255, 0, 0, 0, 0]), (100, 20))
    assert np.abs(decoded(encoded(stripes), size=10)[0, :, 1:-1] - 51.0).max() <= 2


def test_random_crops_have_the_areas_and_shapes_of_random_resized_crop():
    y, x = np.mgrid[:256, :256]
    file = encoded(np.dstack([y, x, 0 * x]).astype(np.uint8))
    crops = decoded(*[file] * 400, size=64, crop="random", flip=True).astype(int)
    heights, widths = (
        (crops[:, -1, 0, 0] - crops[:, 0, 0, 0]) * 64 / 63,
        (crops[:, 0, -1, 1] - crops[:, 0, 0, 1]) * 64 / 63,
    )
    areas, ratios = heights * abs(widths) / 256**2, abs(widths) / heights
    assert 0.07 < areas.min() < 0.1 and 0.9 < areas.max() < 1.01 and 0.44 < areas.mean() < 0.52
    assert 0.72 < ratios.min() < 0.78 and 1.28 < ratios.max() < 1.38
    assert 160 < (widths < 0).sum() < 240
    assert np.abs(crops[..., :2].mean(axis=(0, 1, 2)) - 127.5).max() < 6


def test_a_flip_without_a_size_mirrors_half_of_the_pictures():
    pictures = decoded(*[encoded(pixels())] * 100, flip=True)
    mirrored = sum(np.array_equal(each, pixels()[:, ::-1]) for each in pictures)
    assert 30 < mirrored < 70 and mirrored + sum(np.array_equal(each, pixels()) for each in pictures) == 100


@settings(max_examples=40)
@given(*[st.integers(1, 300)] * 2, *[st.integers(1, 20)] * 2, st.sampled_from(["center", "random", None]))
def test_a_picture_of_any_shape_fills_any_size(height, width, rows, columns, crop):
    file = encoded(np.full((height, width, 3), 200, np.uint8), "JPEG")
    assert distance(decoded(file, file, size=(rows, columns), crop=crop), np.full((2, rows, columns, 3), 200)) < 1


def test_draws_are_keyed_by_seed_epoch_pass_and_row():
    def crops(dataset, epoch=0, **options):
        loader = plait.Loader(dataset.decode_images("image", size=8, crop="random"), 4, **options)
        loader.set_epoch(epoch)
        return sorted(picture.tobytes() for cell in column(loader, "image") for picture in cell)

    rows = plait.from_rows({"image": [[encoded(pixels(90, 90))] * 2] * 8})
    assert crops(rows) == crops(rows.shuffle())
    assert len({*crops(rows.repeat(2)), *crops(rows, seed=1), *crops(rows, epoch=1)}) == 32


@pytest.mark.parametrize(
    "build",
    [
        lambda rows: rows.shuffle().repeat().decode_images("image", size=4, crop="random", flip=True),
        lambda rows: rows.decode_images("image").shuffle(),
        lambda rows: rows.filter(lambda row: row["id"] % 3).decode_images("image", size=4).select_columns("image"),
        lambda rows: rows.repeat().decode_images("image", size=4, crop="random").shuffle_buffer(48),
        lambda rows: plait.mix(
            {"a": rows.decode_images("image", size=4), "b": rows.decode_images("image", size=4, flip=True)}
        ),
    ],
    ids=["random", "whole", "filtered", "buffered", "mixed"],
)
@pytest.mark.slow
def test_batches_are_the_same_on_any_ranks_and_after_any_resume(build):
    assert check(build(photos()), 24, count=3, worlds=(2, 24))


def test_cells_may_be_bytes_hugging_face_cells_or_lists(tmp_path):
    (tmp_path / "é 2.png").write_bytes(flat(2))
    cells = [{"bytes": flat(1), "path": "gone.png"}, {"bytes": None, "path": str(tmp_path / "é 2.png")}]
    pq.write_table(pa.table({"one": cells, "many": [cells, []], "raw": [[], [flat(3)]]}), tmp_path / "a.parquet")
    for rows in (source := plait.read(tmp_path / "a.parquet")), source.map(dict):
        (batch,) = plait.Loader(rows.decode_images("one", size=2).decode_images("raw", size=2).decode_images("many"), 2)
        assert list(map(number_in, batch["one"])) == list(map(number_in, batch["many"][0])) == [1, 2]
        assert (batch["many"][1], batch["raw"][0], batch["raw"][1][0].shape) == ([], [], (2, 2, 3))


@pytest.mark.slow
def test_an_image_column_of_datasets_is_decoded_from_memory_and_from_parquet(tmp_path):
    import datasets

    theirs = datasets.Dataset.from_dict({"image": [Image.fromarray(pixels(seed=n)) for n in range(3)]})
    theirs.to_parquet(tmp_path / "a.parquet")
    for rows in plait.from_rows(theirs), plait.read(tmp_path):
        assert column([*plait.Loader(rows.decode_images("image"), 3, format="python")], "image") == [
            np.asarray(row["image"]).tolist() for row in theirs
        ]


def test_with_a_size_a_batch_is_the_array_that_was_decoded_into(monkeypatch):
    outs, decode_into = [], images.decode_into
    monkeypatch.setattr(images, "decode_into", lambda *a: outs.append(a[-1]) or decode_into(*a))
    for rows in photos().repeat(), photos().repeat().filter(bool):
        batch = next(iter(plait.Loader(rows.decode_images("image", size=(4, 6)), 16)))["image"]
        assert batch.shape == (16, 4, 6, 3) and batch.flags.c_contiguous and batch.flags.writeable
        assert sum(np.shares_memory(batch, out) for out in outs) == 16


@pytest.mark.parametrize("streaming", [False, True])
def test_a_rank_decodes_only_its_own_rows_and_a_seek_none(decodes, streaming):
    rows = photos(64).shuffle().filter(bool) if streaming else photos(64).shuffle()
    rank = loaders(rows.decode_images("image", size=4), 16, 4)[1]
    rank.seek(1)
    assert len(run([rank], 3)) == 3 and len(decodes) == 12


@pytest.mark.parametrize("ranks", [1, 64])
def test_all_sources_and_chunks_share_the_rank_s_cores(decodes, monkeypatch, ranks):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    rows = plait.mix({name: photos().decode_images("image", size=4) for name in "abc"})
    list(plait.Loader(rows, 4))
    assert len(decodes) == 180 and len(set(decodes)) <= max(1, os.cpu_count() // ranks)
    assert threading.current_thread() not in decodes


@pytest.mark.parametrize("streaming", [False, True])
def test_the_next_rows_are_read_while_pictures_are_decoded(monkeypatch, streaming):
    second_step_is_read, overlapped, decode_into = threading.Event(), [], images.decode_into

    def read(row):
        if row["id"] == 7:
            second_step_is_read.set()
        return row

    def decode(*arguments):
        overlapped.append(second_step_is_read.wait(5))
        decode_into(*arguments)

    monkeypatch.setattr(images, "decode_into", decode)
    rows = plait.mix({"a": photos(8).map(read)})  # the mix keeps the function out of the decoding's own stage
    rows = rows.filter(bool) if streaming else rows
    assert len(list(plait.Loader(rows.decode_images("image", size=4), 4))) == 2
    assert overlapped == [True] * 8


def test_a_fault_in_rows_that_were_read_ahead_loses_no_earlier_batch():
    rows = plait.mix({"a": photos(60).map(lambda row: {**row, "id": 1 / (row["id"] - 41)})})
    loader = plait.Loader(rows.decode_images("image", size=4), 4)
    with pytest.raises(plait.PlaitError, match=r"row 42: .*ZeroDivisionError"):
        list(loader)
    assert loader.step == 10


JPEG, PNG = encoded(pixels(64, 64), "JPEG", quality=100), encoded(pixels(64, 64))
CMYK, TABLES = encoded(Image.fromarray(pixels(64, 64)).convert("CMYK"), "JPEG", quality=100), JPEG.index(b"\xff\xdb")


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (JPEG[:-400], "cut short"),
        (JPEG[:-400] + b"\xff\xd9", "cut short or damaged"),
        (JPEG[:TABLES] + b"ab" + JPEG[TABLES:-400] + b"\xff\xd9", "damaged .*premature end"),
        (CMYK[:-400] + b"\xff\xd9", "damaged .*premature"),
        (JPEG[:1500] + JPEG[900:], "damaged .*extraneous bytes"),
        (JPEG[:-300] + bytes(3000) + b"\xff\xd9", "damaged .*data segment"),
        (JPEG[:-2] + JPEG[JPEG.index(b"\xff\xda") :][:20] * 1001, "1,000 scans"),
        (JPEG[:100], "Truncated"),
        (PNG[:-400], "truncated"),
        (encoded(pixels(64, 64), "WEBP")[:-40], "OSError"),
        (b"<html>404</html>", "does not start as a picture"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "does not start as a picture"),
        (encoded(np.float32([[0.5]]), "TIFF"), "32 bits"),
        (b"", "empty"),
        (None, "missing"),
        ("a.png", "it is str"),
        ({"bytes": None, "path": "gone.png"}, "'gone.png': .*not a local file"),
        ({"bytes": None, "path": "."}, "not a local file"),
        ([PNG, b"?"], r"\[1\]: it does not start"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_picture_is_named_and_loses_no_earlier_batch(tmp_path, cell, message):
    pq.write_table(pa.table({"id": range(40)}), tmp_path / "a.parquet")
    rows = plait.read(tmp_path).map(lambda row: {"image": cell if row["id"] in (33, 35) else PNG})
    loader = plait.Loader(rows.decode_images("image", size=4), 4)
    with pytest.raises(plait.DataError, match=rf"a\.parquet, row 34: cannot decode 'image'.*{message}.*\"replace\""):
        list(loader)
    assert loader.step == 8


def test_padding_and_a_few_stray_bytes_in_a_jpeg_are_harmless():
    padded = [JPEG[:-2] + padding + JPEG[-2:] for padding in (b"twelve bytes", bytes(5000), b" " * 99, b"\xff" * 99)]
    for picture in decoded(JPEG[:TABLES] + b"stray" * 20 + JPEG[TABLES:] + b"trailer", *padded):
        assert distance(picture, Image.open(io.BytesIO(JPEG))) < 0.5


@settings(max_examples=150)
@given(st.sampled_from([JPEG, PNG, *(encoded(pixels(), each) for each in ("GIF", "BMP", "WEBP", "TIFF"))]), st.data())
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_gives_a_picture_or_a_data_error(file, data):
    at = data.draw(st.integers(0, min(len(file), 700)))
    file = file[:at] + data.draw(st.binary(max_size=4)) + file[at + data.draw(st.integers(0, 4)) :]
    try:
        assert decoded(file, size=4, max_pixels=10**6).shape == (1, 4, 4, 3)
    except plait.DataError as error:
        assert "row 1: cannot decode 'image'" in str(error)


def test_the_pixel_limit_is_exact_and_adjustable():
    assert decoded(flat(1, 6, 8), max_pixels=48)[0].shape == (6, 8, 3)
    with pytest.raises(plait.DataError, match="8 x 6 pixels, more than max_pixels=47"):
        decoded(flat(1, 6, 8), max_pixels=47)


@pytest.mark.slow
def test_a_huge_picture_is_refused_from_its_header_under_a_cap_on_memory(tmp_path):
    (tmp_path / "0.png").write_bytes(encoded(Image.new("1", (9000, 9000))))
    header = b"IHDR" + struct.pack(">2I", 60_000, 60_000) + PNG[24:29]
    (tmp_path / "1.png").write_bytes(PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:])
    at = JPEG.index(b"\xff\xc0") + 5
    (tmp_path / "2.jpg").write_bytes(JPEG[:at] + struct.pack(">2H", 9000, 9000) + JPEG[at + 4 :])
    (tmp_path / "good").write_bytes(JPEG)
    (tmp_path / "wide").write_bytes(encoded(Image.new("1", (10**7, 1))))
    (tmp_path / "tall").write_bytes(encoded(Image.new("1", (1, 2 * 10**6))))
    setup = """import plait
def first(path, **options):
    try:
        return plait.from_rows([{"image": {"path": path}}]).decode_images("image", **options).head(1)
    except (plait.DataError, MemoryError) as error:
        return repr(error)
first("good")"""
    code = "for path in '0.png', '1.png', '2.jpg': print(first(path))\nprint(first('0.png', max_pixels=10**8))"
    thin = "for path in 'wide', 'tall': print(first(path, size=224, crop=None))\n"
    *refused, allowed = run_with_room(setup, thin + code, 150, tmp_path).splitlines()
    assert len(refused) == 5 and all("max_pixels=67,108,864" in line for line in refused)
    assert "MemoryError" in allowed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"column": "imag"}, "Did you mean 'image'"),
        ({"column": "id"}, "holds int64"),
        ({"size": 0}, "size must"),
        ({"size": (1, 2, 3)}, "size must"),
        ({"size": 4, "crop": "centre"}, "Did you mean 'center'"),
        ({"crop": "random"}, "needs a size"),
        ({"column": []}, "one or more different column names"),
        ({"column": ["image", "id"]}, "holds int64"),
        ({"masks": "imag"}, "Did you mean 'image'"),
        ({"masks": ["mask;image"]}, "'image' twice"),
        ({"masks": 1}, "masks must"),
        ({"size": 4, "scale": (0.5, 1)}, 'needs crop="random"'),
        *[({"size": 4, "crop": "random", "scale": each}, "scale must") for each in [0.5, (0, 1), (0.6, 0.5), (1, 2)]],
        ({"flip": 0.5}, "True or False"),
        ({"on_error": "skip"}, "'replace'"),
        ({"max_pixels": None}, "max_pixels must"),
    ],
)
def test_wrong_arguments_are_refused(options, message):
    with pytest.raises(plait.ConfigError, match=message):
        photos(1).decode_images(**{"column": "image", **options})


def test_an_index_refuses_a_filter_that_sees_random_crops():
    def bright(row):
        return row["image"].mean() > 127

    with pytest.raises(plait.ConfigError, match="random crop"):
        photos().decode_images("image", size=4, crop="random").filter(bright).index()
    kept = photos().decode_images("image", size=4).filter(bright)
    assert list(kept.index()) == list(kept) != []


@pytest.mark.parametrize("options", [{"crop": "random"}, {"flip": True}])
def test_a_cache_refuses_to_keep_one_random_crop(tmp_path, options):
    with pytest.raises(plait.ConfigError, match=r"Put cache\(\) before decode_images"):
        plait.mix({"a": photos(4).decode_images("image", size=4, **options)}).cache(tmp_path / "a")
    rows = photos(4).cache(tmp_path / "a").repeat(4).decode_images("image", size=4, **options)
    assert len({str(row["image"]) for row in rows}) > 4


@pytest.mark.parametrize("cached", [False, True])
def test_a_mix_by_batch_may_have_a_size_for_each_source(tmp_path, cached):
    rows = plait.from_rows({"id": range(8), "image": list(map(flat, range(8)))})
    sources = {f"s{size}": rows.decode_images("image", size=size) for size in (2, 3)}
    sources = {name: each.cache(tmp_path / name) if cached else each for name, each in sources.items()}
    mixed = plait.mix(sources, per="batch", label="from")
    batches = list(plait.Loader(mixed, 4))
    assert sorted(batch["image"].shape for batch in batches) == [(4, 2, 2, 3)] * 2 + [(4, 3, 3, 3)] * 2
    assert all(batch["from"][0] == f"s{batch['image'].shape[1]}" for batch in batches)
    assert list(map(number_in, column(check(mixed, 4, worlds=(2,)), "image"))) == column(batches)


def test_a_recipe_decodes(tmp_path):
    pq.write_table(pa.table({"image": [PNG] * 4}), tmp_path / "a.parquet")
    steps = "[shuffle, {decode_images: {column: image, size: [4, 6], crop: null, on_error: replace}}]"
    (tmp_path / "r.yaml").write_text(f"global_batch_size: 4\nsource: {{path: a.parquet, steps: {steps}}}")
    (batch,) = plait.load(tmp_path / "r.yaml")
    assert np.array_equal(batch["image"], decoded(*[PNG] * 4, size=(4, 6), crop=None))


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "plait.media.images")
    monkeypatch.setitem(sys.modules, "cykooz_resizer", None)
    with pytest.raises(plait.ConfigError, match=r"needs cykooz_resizer.*plait\[images\]"):
        photos(1).decode_images("image")


CODED = [
    ("PNG", {}),
    ("PNG", {"compress_level": 0}),
    ("WEBP", {"method": 0}),
    ("WEBP", {"lossless": True, "method": 0}),
    ("AVIF", {"speed": 10}),
    ("JPEG2000", {}),
    ("TIFF", {"compression": "tiff_adobe_deflate"}),
]


@pytest.mark.parametrize(("format", "options"), CODED)
def test_zeros_in_place_of_pixels_are_an_error_but_not_those_of_flat_parts_or_metadata(format, options):
    if format not in Image.SAVE:
        pytest.skip(f"this Pillow does not write {format}")
    noise = np.random.default_rng(0).integers(100, 255, (96, 96, 3), np.uint8)
    file = encoded(noise, format, **options)
    at = len(file) // 2
    for wiped in file[:at].ljust(len(file), b"\0"), file[:at] + bytes(1024) + file[at + 1024 :]:
        with pytest.raises(plait.DataError, match="cannot decode"):
            decoded(wiped)

    exif = Image.Exif()
    exif[0x927C] = bytes(2000)  # a maker's note
    flat_below = np.pad(noise, [(0, 900), (0, 400), (0, 0)])
    for whole in encoded(flat_below, format, **options), encoded(noise, format, exif=exif, **options) + bytes(600):
        assert np.array_equal(decoded(whole)[0], Image.open(io.BytesIO(whole)))
