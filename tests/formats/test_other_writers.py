"""Binary and compressed files as other machines and programs write them."""

import lzma
import struct

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import zstandard
from support.files import jsonl, noise, rows, sample, write

import plait
from plait.formats.flatbuffer import FlatTable


def ipc(table, new=pa.ipc.new_file, **options):
    sink = pa.BufferOutputStream()
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def marked_big_endian(flatbuffer, field):
    """pyarrow cannot write the mark. This gives the schema, in that field of the root, a new vtable that has it."""
    root = FlatTable(flatbuffer, 0).follow(0)
    schema, data = root.follow(root.field(field)), bytearray(flatbuffer)
    struct.pack_into("<i", data, schema.at, schema.at - len(data))
    return bytes(data) + struct.pack("<8H", 8, 8, len(data) + 8 - schema.at, schema.field(1) - schema.at, 1, 0, 0, 0)


@pytest.mark.parametrize("count", [2, 40_000])
@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("kind", ["file", "stream"])
def test_big_endian_arrow_gives_pyarrows_values(tmp_path, kind, compression, count):
    swapped = pa.table({"n": np.arange(count, dtype="<i4").byteswap()})
    data = ipc(swapped, getattr(pa.ipc, f"new_{kind}"), compression=compression)
    if kind == "stream":
        end = 8 + struct.unpack_from("<I", data, 4)[0]
        data = data[:4] + struct.pack("<I", end + 8) + marked_big_endian(data[8:end], 2) + data[end:]
    else:
        length = struct.unpack("<I", data[-10:-6])[0]
        footer = marked_big_endian(data[-10 - length : -10], 1)
        data = data[: -10 - length] + footer + struct.pack("<I", len(footer)) + b"ARROW1"
    assert getattr(pa.ipc, f"open_{kind}")(data).read_all()["n"].to_pylist() == list(range(count))
    assert [row["n"] for row in rows(write(tmp_path / "a.arrow", data))] == list(range(count))


@pytest.mark.parametrize("name", ["a.arrow", "a.stream", "a"])
def test_a_stream_from_before_arrow_0_15_is_read(tmp_path, name):
    old = {"use_legacy_format": True, "metadata_version": pa.ipc.MetadataVersion.V4}
    assert rows(write(tmp_path / name, ipc(pa.Table.from_pylist(noise(9)), pa.ipc.new_stream, **old))) == noise(9)


@pytest.mark.parametrize("source", ["read", "from_rows"])
def test_a_categorical_of_polars_acts_as_strings(tmp_path, source):
    tags = pa.DictionaryArray.from_arrays(
        pa.array([0, 1, None], pa.uint32()), pa.array(["a", "b" * 20], pa.string_view())
    )
    table = pa.table({"tag": tags, "tags": pa.LargeListArray.from_arrays([0, 1, 2, 2], tags)})
    own = [{"tag": "a", "tags": ["a"]}, {"tag": "b" * 20, "tags": ["b" * 20]}, {"tag": None, "tags": []}]
    other = [{"tag": "c", "tags": ["d"]}]
    paths = [write(tmp_path / "1.arrow", ipc(table)), write(tmp_path / "2.jsonl", other)]
    data = plait.read(paths[0]) if source == "read" else plait.from_rows(table)
    assert list(data) == list(data.cache(tmp_path / "cache")) == own
    assert list(data.filter(pc.field("tag") == "a")) == own[:1]
    assert sorted(plait.mix({"a": data, "b": plait.read(paths[1])}), key=str) == sorted(own + other, key=str)
    assert rows(paths) == own + other


def test_a_damaged_page_of_a_giant_row_group_names_its_file(tmp_path):
    pq.write_table(pa.table({"n": np.arange(40_000)}), path := tmp_path / "a.parquet", write_page_checksum=True)
    data = path.read_bytes()
    with pytest.raises(plait.DataError, match=r"a\.parquet cannot be read as parquet"):
        rows(write(path, data[:1000] + b"\xff" * 64 + data[1064:]))


@pytest.mark.parametrize("padding", [4, 300_000])
def test_xz_streams_may_be_padded(tmp_path, padding):
    data = b"".join(lzma.compress(jsonl(sample(9000, start)), preset=0) + bytes(padding) for start in (0, 9000))
    assert len(plait.read(write(tmp_path / "a.jsonl.xz", data))) == 18_000
    for damaged in data[: -padding - 9], data + b"garbage":
        with pytest.raises(plait.DataError, match="cut short or damaged"):
            plait.read(write(tmp_path / "b.jsonl.xz", damaged))


def test_zstd_with_a_dictionary_is_not_called_damaged(tmp_path):
    dictionary = zstandard.train_dictionary(1000, [jsonl([row]) for row in sample(500)])
    data = zstandard.ZstdCompressor(dict_data=dictionary).compress(jsonl(sample(5)))
    with pytest.raises(plait.DataError, match="compressed with a zstd dictionary"):
        plait.read(write(tmp_path / "a.jsonl.zst", data))


@pytest.mark.filterwarnings("ignore:.*[Ff]eather")
def test_feather_1_is_told_how_to_convert(tmp_path):
    from pyarrow import feather

    feather.write_feather(pa.Table.from_pylist(sample(3)), old := tmp_path / "old.feather", version=1)
    with pytest.raises(plait.DataError, match=r"version 1 of Feather.*write_feather"):
        plait.read(old)
    feather.write_feather(feather.read_table(old), new := tmp_path / "new.feather")
    assert rows(new) == sample(3)
