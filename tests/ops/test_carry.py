"""Columns that go with whole documents through `pack`."""

from itertools import groupby

import numpy as np
import pytest
from checker import check

import plait

LENGTHS = [3, 9, 1, 14, 5, 7, 2] * 30
WHOLE = {"method": "best_fit", "overflow": "drop"}


def rows(**cells):
    """Each token is its document's number, from 1."""
    numbers = range(1, len(LENGTHS) + 1)
    columns = {name: list(map(cell, numbers)) for name, cell in cells.items()}
    return plait.from_rows({"input_ids": [[n] * size for n, size in zip(numbers, LENGTHS, strict=True)], **columns})


def owners(row):
    return [number for number, _ in groupby(row["input_ids"]) if number]


@pytest.mark.parametrize("overflow", ["drop", "truncate"])
def test_a_row_has_the_items_of_its_documents_in_their_order(overflow):
    data = rows(many=lambda n: [f"{n}.{i}" for i in range(n % 3)] if n % 5 else None, one=lambda n: n)
    packed = data.shuffle().pack(12, method="best_fit", overflow=overflow, carry=["many", "one"])
    served = list(packed)
    for row in served:
        assert row["one"] == owners(row)
        assert row["many"] == [f"{n}.{i}" for n in owners(row) for i in range(n % 3) if n % 5]
    kept = [n for n, size in enumerate(LENGTHS, 1) if size <= 12 or overflow == "truncate"]
    assert sorted(n for row in served for n in row["one"]) == kept
    check(data.shuffle().repeat().pack(12, **WHOLE, carry=["many", "one"]), 8)


def test_batches_and_caches_keep_the_lists_apart(tmp_path):
    packed = rows(one=lambda n: n).pack(12, **WHOLE, carry="one", boundaries=True)
    assert list(packed.cache(tmp_path / "cache")) == list(packed)
    batch = next(iter(plait.Loader(packed, 4)))
    assert batch["input_ids"].shape == (4, 12)
    assert [list(each) for each in batch["one"]] == [row["one"] for row in packed.head(4)]
    assert packed.schema.field("one").type.value_type == "int64"


def test_the_items_follow_their_documents_when_the_length_grows():
    packed = rows(one=lambda n: n).shuffle().repeat().pack(plait.Schedule({0: 12, 2: 40}), **WHOLE, carry="one")
    for batch in plait.Loader(packed, 4, lanes=2, steps=6, format="python"):
        assert batch["one"] == [owners({"input_ids": tokens}) for tokens in batch["input_ids"]]


@pytest.mark.slow
@pytest.mark.parametrize("size", [None, 4])
def test_pictures_are_decoded_after_packing(size):
    from support.media import flat, number_in

    data = rows(images=lambda n: [flat(n)] * (n % 3)).shuffle().repeat().pack(12, **WHOLE, carry=["images"])
    for batch in plait.Loader(data.decode_images("images", size=size), 4, steps=3):
        for tokens, pictures in zip(batch["input_ids"], batch["images"], strict=True):
            assert list(map(number_in, pictures)) == [n for n in owners({"input_ids": tokens}) for _ in range(n % 3)]


def test_arrays_of_several_axes_are_single_items():
    data = rows().map(lambda row: {**row, "patches": np.full((2, 3), row["input_ids"][0])})
    batch = next(iter(plait.Loader(data.pack(12, **WHOLE, carry="patches"), 2)))
    for tokens, arrays in zip(batch["input_ids"], batch["patches"], strict=True):
        assert [(each.shape, each[0, 0]) for each in arrays] == [((2, 3), n) for n in owners({"input_ids": tokens})]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"carry": "one"}, 'method="best_fit", and an overflow'),
        ({"carry": "one", "method": "best_fit"}, "each document in one row"),
        ({"carry": "one", "overflow": "drop"}, "each document in one row"),
        ({"carry": "input_ids", **WHOLE}, "leave it out of carry"),
        ({"carry": "onr", **WHOLE}, "'one'"),
        ({"carry": [3], **WHOLE}, "column names"),
    ],
)
def test_what_cannot_be_carried_is_refused(options, message):
    with pytest.raises(plait.ConfigError, match=message):
        rows(one=lambda n: n).pack(12, **options)
