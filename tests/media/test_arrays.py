"""Arrays whose shapes differ from row to row: in batches, in caches and in Pad."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from checker import check, numbered
from support.media import flat, number_in

import plait

SAMPLE = Path(__file__).parents[1] / "samples" / "cache-arrays"
HEIGHTS = [2, 2, 3, 5]  # the first batch of two could be stacked


def pictures():
    return plait.from_rows({"id": range(4), "image": [flat(n, height) for n, height in enumerate(HEIGHTS)]})


def spectrogram(number, frames):
    return np.arange(number, number + 3 * frames, dtype=np.float32).reshape(frames, 3)


DATASETS = {
    "decoded": lambda _: pictures().decode_images("image"),
    "mapped": lambda _: pictures().decode_images("image").map(lambda row: {**row, "image": row["image"][::-1]}),
    "mixed": lambda _: plait.mix({"a": pictures().decode_images("image")}).filter(bool),
    "cached": lambda folder: pictures().decode_images("image").cache(folder),
    "cached and mapped": lambda folder: pictures().decode_images("image").cache(folder).map(dict),
    "from_rows": lambda _: plait.from_rows(
        {"image": [np.full((h, 8, 3), (0, n, 0), np.uint8) for n, h in enumerate(HEIGHTS)]}
    ),
}


@pytest.mark.parametrize("name", DATASETS)
@pytest.mark.parametrize("format", ["numpy", "python", "arrow", pytest.param("torch", marks=pytest.mark.slow)])
def test_pictures_have_one_type_in_every_batch(tmp_path, name, format):
    dataset = DATASETS[name](tmp_path / "kept")
    batches = [batch["image"] for size in (1, 2, 4) for batch in plait.Loader(dataset, size, format=format)]
    if format == "arrow":
        assert {batch.type for batch in batches} == {dataset.schema.field("image").type}
        batches = [batch.to_pylist() for batch in batches]
    assert {type(batch) for batch in batches} == {list}
    rows = [row for batch in batches for row in batch]
    assert {type(row).__name__ for row in rows} == {{"python": "list", "torch": "Tensor"}.get(format, "ndarray")}
    assert [(number_in(row), len(row)) for row in rows] == [*enumerate(HEIGHTS)] * 3
    assert dataset.head(1)[0]["image"] == [[[0, 0, 0]] * 8] * 2


@pytest.mark.slow
def test_lists_of_arrays_move_to_a_device():
    rows = pictures().map(lambda row: {"mel": spectrogram(0, 1 + row["id"])[::-1], "pages": [row["image"]] * row["id"]})
    (batch,) = plait.Loader(rows.decode_images("pages"), 4, format="torch", collate=plait.torch.to_device("meta"))
    assert [each.device.type for each in batch["mel"] + batch["pages"][3]] == ["meta"] * 7


@pytest.mark.parametrize(
    "frames",
    [lambda n: 1 + n % 3, lambda n: 1 + (n >= 256), lambda n: 1 + (n == 590), lambda n: None if n < 256 else n % 2],
    ids=["within blocks", "between shards", "once", "missing and empty"],
)
def test_a_function_s_arrays_are_cached_wherever_their_shapes_differ(tmp_path, frames):
    def make(row):
        return {"mel": None if frames(row["id"]) is None else spectrogram(row["id"], frames(row["id"]))}

    numbered(600).map(make).cache(tmp_path / "kept")
    batches = [batch["mel"] for batch in plait.Loader(plait.read(tmp_path / "kept"), 50)]
    assert {type(batch) for batch in batches} == {list}
    for number, got in enumerate(row for batch in batches for row in batch):
        np.testing.assert_array_equal(got, make({"id": number})["mel"], strict=True)


@pytest.mark.slow
def test_lists_of_pictures_are_cached(tmp_path):
    rows = numbered(300).map(lambda row: {"pages": [flat(row["id"], 1 + n) for n in range(row["id"] // 256 * 2)]})
    decoded = rows.decode_images("pages")
    cached = decoded.cache(tmp_path / "kept")
    assert list(cached) == list(decoded) and check(cached.shuffle(), 24, count=2, worlds=(3,))


def test_cached_and_fresh_pictures_of_one_size_mix_into_one_array(tmp_path):
    sized = pictures().decode_images("image", size=2)
    for batch in plait.Loader(plait.mix({"fresh": sized, "cached": sized.cache(tmp_path / "kept")}), 4):
        assert (batch["image"].shape, batch["image"].dtype) == ((4, 2, 2, 3), np.uint8)
        assert list(map(number_in, batch["image"])) == batch["id"].tolist()


@pytest.mark.parametrize("size", [None, 2])
def test_a_function_gets_arrays_from_a_cache_as_it_does_from_the_decoder(tmp_path, size):
    for name, fresh in {"a": (rows := pictures().decode_images("image", size=size)), "b": rows.map(dict)}.items():
        cached = fresh.cache(tmp_path / name)
        assert list(cached) == list(fresh)
        assert {row["type"] for row in cached.shuffle().map(lambda row: {"type": str(row["image"].dtype)})} == {"uint8"}


@pytest.mark.parametrize("size", [None, 2])
def test_pictures_mix_with_a_source_that_has_none(size):
    (batch,) = plait.Loader(plait.mix({"a": pictures().decode_images("image", size=size), "b": numbered(4, 4)}), 8)
    found = {
        int(n): image if image is None else number_in(image)
        for n, image in zip(batch["id"], batch["image"], strict=True)
    }
    assert found == {n: n if n < 4 else None for n in range(8)}


def test_a_stored_cache_of_arrays_opens():
    rows = plait.read(SAMPLE)
    assert [row["mel"] for row in rows] == [spectrogram(n, n).tolist() for n in range(3)]


@pytest.mark.parametrize("format", ["numpy", "python", "arrow", pytest.param("torch", marks=pytest.mark.slow)])
def test_pad_makes_one_array_of_a_named_column_with_further_axes(format):
    shapes = [(1, 2), (1, 2), (3, 1), (2, 2)]
    rows = numbered(4).map(lambda row: {"x": np.full(shapes[row["id"]], 1 + row["id"], np.float32)})
    batches = plait.Loader(rows, 2, format=format, collate=plait.Pad(values={"x": -1}, multiple=2))
    first, second = (batch.to_pydict() if isinstance(batch, pa.Table) else batch for batch in batches)
    assert np.asarray(first["x"]).tolist() == [[[1, 1], [-1, -1]], [[2, 2], [-1, -1]]]
    assert np.asarray(second["x"]).tolist() == [[[3, -1]] * 3 + [[-1, -1]], [[4, 4]] * 2 + [[-1, -1]] * 2]
    assert np.asarray(second["x_mask"]).tolist() == [[1, 1, 1, 0], [1, 1, 0, 0]]
    assert type(first["x"]) is type(second["x"]) and "float32" in str(getattr(second["x"], "dtype", "float32"))


def test_pad_cuts_and_pads_the_first_axis_on_either_side():
    pad = plait.Pad(side="left", length={"mel": 2}, truncate="left", mask=False)
    batch = {"mel": [spectrogram(0, 3), spectrogram(1, 1)]}
    assert pad(batch)["mel"].tolist() == [[[3, 4, 5], [6, 7, 8]], [[0, 0, 0], [1, 2, 3]]]
    assert list(pad(batch)) == ["mel"] and pad.counts(batch) == (1, 1)


def test_pad_leaves_further_axes_alone_unless_they_are_named():
    mel = [spectrogram(0, 3), spectrogram(1, 1)]
    assert plait.Pad(0)({"input_ids": [[1], [2, 3]], "mel": mel})["mel"] is mel
    with pytest.raises(plait.ConfigError, match=r"further axes.*values="):
        plait.Pad()({"mel": mel})
    with pytest.raises(plait.DataError, match="missing value"):
        plait.Pad(values={"mel": 0})({"mel": [mel[0], None]})
    with pytest.raises(plait.ConfigError, match="not flat lists of numbers, or arrays"):
        plait.Pad(values={"mel": 0})({"mel": [mel[0], np.zeros((1, 1, 1))]})


@pytest.mark.parametrize("through", [lambda rows: rows, lambda rows: rows.map(dict)])
def test_rows_are_grouped_by_a_column_of_numbers(through):
    seconds = [(7 * n % 48) / 4 for n in range(48)]
    batches = check(through(plait.from_rows({"seconds": seconds})).group_by_length(column="seconds"), 24, worlds=(3,))
    assert sorted(sorted(batch["seconds"]) for batch in batches) == [sorted(seconds)[:24], sorted(seconds)[24:]]
    for bad in None, float("nan"):
        with pytest.raises(plait.DataError, match=f"row 2: .*not a list or a number, but {bad}"):
            list(through(plait.from_rows({"seconds": [1.0, bad]})).group_by_length(column="seconds"))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(), (3,), (2, 3)])
@pytest.mark.parametrize("library", ["torch", "ml_dtypes"])
def test_bfloat16_is_stacked_like_float32(library, shape, tmp_path):
    import ml_dtypes
    import torch

    exact = np.stack([np.full(shape, value, np.float32) for value in (0.5, 2.0**100)])
    narrow = torch.from_numpy(exact).bfloat16() if library == "torch" else exact.astype(ml_dtypes.bfloat16)

    class Items:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return {"x": narrow[index]}

    data = plait.from_rows(Items())
    (tensors,), (arrays,) = plait.Loader(data, 2, format="torch"), plait.Loader(data, 2)
    assert tensors["x"].dtype == torch.bfloat16 and np.array_equal(tensors["x"].float(), exact)
    assert arrays["x"].dtype == (np.float32 if library == "torch" else narrow.dtype)
    for stored in data.cache(tmp_path), plait.from_rows({"x": narrow}):
        (batch,) = plait.Loader(stored, 2)
        assert batch["x"].dtype == np.float32 and np.array_equal(batch["x"], exact)
