"""Shuffle windows in bytes, and the warnings that lead to them."""

import re
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from checker import check, numbered
from support.shards import classes, shards

import plait


def window_of(data):
    return re.search(r"window=(\w+)", data.explain())[1]


def test_a_size_is_that_many_bytes_of_each_source(tmp_path):
    for name, width in ("short", 100), ("long", 1000):
        (tmp_path / f"{name}.txt").write_text("".join(f"{n:{width - 1}}\n" for n in range(3000)))
    sources = {name: plait.read(tmp_path / f"{name}.txt") for name in ("short", "long")}
    by_size = plait.mix(sources).shuffle(window="50kB")
    by_rows = plait.mix({"short": sources["short"].shuffle(window=500), "long": sources["long"].shuffle(window=50)})
    assert check(by_size, 8) == check(by_rows, 8, worlds=())
    assert window_of(sources["long"].shuffle(window="1 MiB")) == "1048"
    assert window_of(sources["long"].shuffle(window="1B")) == "1"


@pytest.mark.slow
def test_every_kind_of_source_has_a_size(tmp_path):
    np.arange(6400, dtype=np.uint16).tofile(tmp_path / "tokens.bin")
    assert (
        window_of(plait.read_tokens(tmp_path / "tokens.bin", dtype="uint16", length=64).shuffle(window="1280B")) == "10"
    )
    for name, write in ("tar", shards), ("folder", classes):
        (tmp_path / name).mkdir()
        write(tmp_path / name, size=100_000)
        assert window_of(plait.read(tmp_path / name).shuffle(window="1.05MB")) == "10"
    assert window_of(numbered(10).shuffle(window="1kB")) == "None"


@pytest.mark.parametrize("window", ["1000", "lotsB", "-1GB"])
def test_other_text_is_refused(window):
    with pytest.raises(plait.ConfigError, match="window must be"):
        numbered(10).shuffle(window=window)


@pytest.mark.slow
@pytest.mark.parametrize(("world_size", "effect"), [(1, "hold a window"), (4, "read all of it")])
def test_a_default_window_over_large_rows_gets_the_setting_to_use(tmp_path, world_size, effect):
    table = pa.table({"id": range(100), "blob": [bytes(100_000)] * 100})
    with pq.ParquetWriter(tmp_path / "a.parquet", table.schema, use_dictionary=False, compression="zstd") as writer:
        for _ in range(110):
            writer.write_table(table)
    data, options = plait.read(tmp_path / "a.parquet"), {"rank": 0, "world_size": world_size}
    with pytest.warns(UserWarning, match=f"{effect}: about 1,100 MB") as warned:
        plait.Loader(data.shuffle(), 8, **options)
    advised = re.search(r'window="(\w+)"', str(warned[0].message))[1]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert 2000 < int(window_of(data.shuffle(window=advised))) < 3000
        for quiet in data.shuffle(window=advised), data.shuffle().select_columns("id"), data:
            plait.Loader(quiet, 8, **options)
