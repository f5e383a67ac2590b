"""Batches that go by a picture's shape or a recording's length, which their headers tell."""

import io
from collections import Counter

import numpy as np
import pytest
import soundfile
from checker import check, column, loaders, run
from PIL import Image

import plait
from plait.media import audio, images

SIZES = [(4, 4), (2, 8), (8, 2), (16, 16)]
SHAPES = {(5, 5): (4, 4), (6, 20): (2, 8), (30, 9): (8, 2), (20, 22): (16, 16)}


def picture(height, width, format="PNG", turned=False):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6 if turned else 1
    Image.new("RGB", (height, width) if turned else (width, height), "red").save(file, format, exif=exif)
    return file.getvalue()


def pictures(count):
    shapes = [list(SHAPES)[n * n % 7 % 4] for n in range(count)]
    files = [picture(*shape, ["PNG", "JPEG"][n % 2], turned=n % 3 == 0) for n, shape in enumerate(shapes)]
    return {"id": list(range(count)), "image": files}, [SHAPES[shape] for shape in shapes]


def counting(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(1) or function(*arguments))
    return calls


@pytest.mark.parametrize("endless", [False, True])
def test_each_batch_has_the_one_size_that_is_nearest_to_its_pictures(endless, monkeypatch):
    rows, sizes = pictures(60)
    data = plait.from_rows(rows).shuffle().decode_images("image", size=SIZES, crop="random")
    data = data.repeat() if endless else data
    check(data, 6, count=4, worlds=[4], measure=True)
    decoded = counting(monkeypatch, images, "decode_into")
    loader = plait.Loader(data, 6, steps=100 if endless else None, seed=1)
    loader.seek(len(loader) - 1)
    assert not decoded
    loader.seek(0)
    batches = list(loader)
    assert all(batch["image"].shape == (len(batch["id"]), *sizes[row], 3) for batch in batches for row in batch["id"])
    served = Counter(column(batches))
    assert len(served) == 60 and set(served.values()) <= ({9, 10, 11} if endless else {1})
    assert [np.shape(row["image"])[:2] for row in plait.from_rows(rows).decode_images("image", size=SIZES)] == sizes


@pytest.mark.filterwarnings("ignore:.*takes its place")
def test_a_stand_in_gets_the_size_of_its_batch():
    rows, _ = pictures(40)
    rows["image"][3], rows["image"][9] = b"no picture", rows["image"][9][:-25]
    data = plait.from_rows(rows).decode_images("image", size=SIZES, on_error="replace")
    ranks = loaders(data, 4, 2, format="numpy")
    shapes = [[batch["image"].shape[1:3] for batch in loader] for loader in ranks]
    assert shapes[0] == shapes[1] and sum(loader.stats()["replaced_rows"] for loader in ranks) == 2
    with pytest.raises(plait.DataError, match="row 4: cannot decode"):
        run(loaders(plait.from_rows(rows).decode_images("image", size=SIZES), 4, 1), 1)


def test_what_would_lose_the_sizes_is_refused(tmp_path):
    data = plait.from_rows(pictures(4)[0]).decode_images("image", size=SIZES)
    with pytest.raises(plait.ConfigError, match="by size"):
        data.cache(tmp_path)
    with pytest.raises(plait.ConfigError, match="stand-in"):
        plait.Loader(data.map(dict, on_error="replace"), 2)
    with pytest.raises(plait.ConfigError, match="one picture in each row"):
        plait.from_rows({"image": [[picture(2, 2)]]}).decode_images("image", size=SIZES).head()


def recordings(count):
    def recording(samples, format):
        soundfile.write(file := io.BytesIO(), np.zeros(samples), 8000, format=format)
        return file.getvalue()

    samples = [401 + n * 37 % 500 for n in range(count)]
    files = [recording(each, ["WAV", "FLAC"][n % 2]) for n, each in enumerate(samples)]
    return plait.from_rows({"id": range(count), "audio": files, "seconds": np.divide(samples, 8000)})


def features(row):
    return {"id": row["id"], "features": row["audio"][::10], "seconds": row["seconds"]}


@pytest.mark.parametrize("by", ["audio", "seconds", "length"])
def test_recordings_are_measured_without_being_decoded(by, monkeypatch):
    data, decoded = recordings(100).decode_audio("audio", sample_rate=12_000), counting(monkeypatch, audio, "decode")
    if by == "seconds":  # a few show that the function leaves the column alone
        loader = plait.Loader(data.map(features), plait.Budget(1, by=by), collate=plait.Pad())
    elif by == "audio":
        loader = plait.Loader(data, plait.Budget(12_000, by=by), collate=plait.Pad())
    else:
        loader = plait.Loader(data.group_by_length(column="audio"), 10, collate=plait.Pad())
    loader.seek(len(loader) - 1)
    assert len(decoded) == (32 if by == "seconds" else 0)
    loader.seek(0)
    batches = list(loader)
    assert sorted(column(batches)) == list(range(100))
    padded = [batch["features"].size * 10 if by == "seconds" else batch["audio"].size for batch in batches]
    assert sum(padded) < 1.1 * 1.5 * sum(column(batches, "seconds")) * 8000 and (by != "audio" or max(padded) <= 12_000)


def test_distinct_tells_pictures_apart_by_their_files_whatever_is_cropped():
    files = [picture(8 + n, 8) for n in range(4)]
    rows = plait.from_rows({"id": range(16), "jpg": [files[n // 4] for n in range(16)]})
    loader = plait.Loader(rows.decode_images("jpg", size=4, crop="random", flip=True), 4, distinct=["jpg"])
    assert [sorted(batch["id"] // 4) for batch in loader] == [[0, 1, 2, 3]] * 4


def widened(count, every):
    """Rows whose cost a function raises for a wide picture, which one in `every` has."""
    narrow, wide = picture(2, 2), picture(2, 8)
    rows = {"image": [wide if n % every == every - 1 else narrow for n in range(count)], "cost": [1] * count}
    return plait.from_rows(rows).decode_images("image").map(lambda row: {"cost": row["image"].shape[1] // 2})


@pytest.mark.parametrize(("count", "every"), [(200, 4), (4200, 25)])
def test_a_cost_that_a_function_changes_after_decoding_is_measured_there(count, every):
    batches = list(plait.Loader(widened(count, every), plait.Budget(64, by="cost")))
    assert max(len(batch["cost"]) * max(batch["cost"]) for batch in batches) == 64


def test_a_cost_that_changes_too_rarely_for_the_sample_is_an_error_and_never_passes_the_budget():
    with pytest.raises(plait.DataError, match="row 4190: a function after decoding changes its 'cost'"):
        list(plait.Loader(widened(4200, 4190), plait.Budget(64, by="cost")))


def test_a_source_whose_last_rows_wait_for_a_size_of_their_own_can_be_retired():
    square = plait.from_rows({"id": range(50), "image": [picture(5, 5)] * 50}).repeat()
    wide = plait.from_rows({"id": range(50, 101), "image": [picture(6, 20)] * 51}).repeat()

    def loader(sources):
        return plait.Loader(plait.mix(sources, dict.fromkeys(sources, 1)).decode_images("image", size=SIZES), 8)

    before, after = loader({"square": square, "wide": wide}), loader({"square": square})
    before.seek(3)
    before.set_weights({"square": 1, "wide": 0})
    before.seek(301)
    after.load_state_dict(before.state_dict())
    assert column(run([after], 70)) == column(run([before], 70))
