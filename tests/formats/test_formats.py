"""Files are read as people have them."""

import bz2
import gzip
import lzma
import math
import struct

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from checker import check, column
from support.files import batches, encoded, jsonl, rows, sample, state_of, write

import plait
from plait.formats.registry import REGISTERED

TEXT_KINDS = ["jsonl", "json", "csv", "tsv"]
KINDS = [*TEXT_KINDS, "parquet", "arrow", "arrows", "feather"]
COMPRESSORS = {"gz": gzip.compress, "zst": zstandard.compress, "bz2": bz2.compress, "xz": lzma.compress}
CLEAN = [*sample(5), {"id": 5, "text": "a\u2028b\x85c"}]
FORMS = {
    "bom": lambda data: b"\xef\xbb\xbf" + data,
    "utf-16-le": lambda data: ("\ufeff" + data.decode()).encode("utf-16-le"),
    "utf-16-be": lambda data: ("\ufeff" + data.decode()).encode("utf-16-be"),
    "utf-32": lambda data: data.decode().encode("utf-32"),
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "cr": lambda data: data.replace(b"\n", b"\r"),
    "no final newline": lambda data: data.rstrip(b"\n"),
    "gzip of utf-16": lambda data: gzip.compress(data.decode().encode("utf-16")),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_every_format_keeps_the_promise(tmp_path, kind):
    data = plait.read([write(tmp_path / f"{i}.{kind}", sample(20, 20 * i), block=7) for i in range(2)])
    assert list(data) == sample(40)
    assert sorted(column(check(data.shuffle(), 24, count=3))) == list(range(40))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", TEXT_KINDS)
def test_text_saved_another_way_gives_the_clean_rows(tmp_path, kind, form):
    assert rows(write(tmp_path / f"DATA.{kind.upper()}", FORMS[form](encoded(CLEAN, kind)))) == CLEAN


@pytest.mark.parametrize("kind", TEXT_KINDS)
def test_blank_lines_are_no_rows(tmp_path, kind):
    data = b"\n" + encoded(CLEAN, kind).replace(b"\n", b"\n\n  \r\n")
    assert rows(write(tmp_path / f"a.{kind}", data)) == CLEAN


@pytest.mark.parametrize("form", FORMS)
def test_plain_text_is_a_line_a_row(tmp_path, form):
    lines = ["one, two", "", "  é\u2028 ", '{"not": json']
    path = write(tmp_path / "a.txt", FORMS[form]("".join(line + "\n" for line in lines).encode()))
    assert rows(path) == [{"text": line} for line in lines]


@pytest.mark.parametrize("name", ["data", "data.bin", "data.json", "data.jsonl", "data.parquet", "data.csv.gz"])
@pytest.mark.parametrize("kind", KINDS)
def test_content_outweighs_a_missing_or_wrong_suffix(tmp_path, kind, name):
    assert rows(write(tmp_path / name, encoded(CLEAN, kind))) == CLEAN


def test_format_overrides_detection(tmp_path):
    path = write(tmp_path / "a.jsonl", sample(1))
    assert rows(path, format="text") == [{"text": path.read_text("utf-8").strip()}]
    assert rows(path, format="json") == sample(1)


def test_text_that_starts_like_a_signature_is_text(tmp_path):
    assert rows(write(tmp_path / "a.csv", "PARENT,child\na,b\n")) == [{"PARENT": "a", "child": "b"}]
    assert rows(write(tmp_path / "notes", "[1] A note, and more.\n")) == [{"text": "[1] A note, and more."}]


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet", "arrows"])
@pytest.mark.slow
def test_every_member_of_a_compressed_file_is_read(tmp_path, suffix, kind):
    data = encoded(sample(2500), kind)
    packed = b"".join(map(COMPRESSORS[suffix], [data[:1001], b"", data[1001:]]))
    compressed = plait.read(write(tmp_path / f"a.{kind}.{suffix}", packed))
    assert list(compressed) == sample(2500)
    assert state_of(compressed.shuffle()) == state_of(plait.read(write(tmp_path / "plain", data)).shuffle())


def test_zstd_with_a_2_gib_window_and_a_skippable_frame(tmp_path):
    parameters = zstandard.ZstdCompressionParameters(window_log=31)
    stream = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    frame = stream.compress(jsonl(CLEAN)) + stream.flush()
    assert zstandard.get_frame_parameters(frame).window_size == 2**31
    assert rows(write(tmp_path / "a.jsonl.zst", b"\x50\x2a\x4d\x18\2\0\0\0hi" + frame)) == CLEAN


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_compressed_file_cut_anywhere_is_an_error(tmp_path, suffix):
    first, second = (COMPRESSORS[suffix](jsonl(sample(9, start))) for start in (0, 9))
    for length in [*range(1, len(second), 9), len(second) - 1]:
        with pytest.raises(plait.DataError, match=f"cut-{length}.* cut short"):
            plait.read(write(tmp_path / f"cut-{length}.jsonl.{suffix}", first + second[:length]), on_error="skip")


@pytest.mark.parametrize("kind", ["parquet", "arrow", "arrows", "json"])
@pytest.mark.parametrize("keep", [0.02, 0.5, 0.99])
def test_a_cut_file_is_an_error(tmp_path, kind, keep):
    data = encoded(sample(300), kind)
    with pytest.raises(plait.DataError, match=rf"a\.{kind}.* cut short"):
        plait.read(write(tmp_path / f"a.{kind}", data[: int(len(data) * keep)]), on_error="skip")


def test_offsets_that_point_outside_an_arrow_file_are_an_error(tmp_path):
    data = encoded([{"text": "ab"}, {"text": "cde"}], "arrow")
    path = write(tmp_path / "a.arrow", data.replace(struct.pack("<3i", 0, 2, 5), struct.pack("<3i", 0, 2**30, 5)))
    with pytest.raises(plait.DataError, match=r"a\.arrow cannot be read"):
        rows(path)


def test_a_damaged_row_count_is_an_error(tmp_path):
    data = encoded(sample(777), "arrows").replace(struct.pack("<q", 777), struct.pack("<q", 2**50), 1)
    with pytest.raises(plait.DataError, match=r"a\.arrows is cut short or damaged"):
        plait.read(write(tmp_path / "a.arrows", data))


def test_an_lfs_pointer_says_so(tmp_path):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12\n"
    with pytest.raises(plait.DataError, match=r"a\.parquet is a Git LFS pointer.*git lfs pull"):
        plait.read(write(tmp_path / "a.parquet", pointer))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"PK\3\4" + b"zip" * 50, "not in a format that plait knows"),
        ("a.txt", "no mark\n".encode("utf-16-le"), "byte-order mark"),
        ("a.json", b'{\n "rows": [\n  {"a": 1}\n ]\n}', "may hold many rows"),
        ("a.json", b'[{"a": 1}]\n[{"a": 2}]', "extra data after the array"),
        ("a.arrows", encoded(CLEAN, "arrows") * 2, "goes on after the end"),
    ],
)
def test_what_cannot_be_rows_is_refused_even_when_skipping(tmp_path, name, content, message):
    with pytest.raises(plait.DataError, match=message):
        plait.read(write(tmp_path / name, content), on_error="skip")


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv"])
@pytest.mark.slow
def test_a_40_mb_record_needs_no_tuning(tmp_path, kind):
    expected = [*sample(2), {"id": 2, "text": "word, " * 7_000_000}, *sample(2, 3)]
    assert rows(write(tmp_path / f"a.{kind}", expected)) == expected


@pytest.mark.parametrize("kind", ["parquet", "arrow", "arrows", "feather"])
@pytest.mark.parametrize(("count", "block"), [(1_100, 1), (40_000, 40_000)])
@pytest.mark.slow
def test_tiny_and_giant_row_groups_need_no_tuning(tmp_path, kind, count, block):
    data = plait.read(write(tmp_path / f"a.{kind}", sample(count), block))
    assert column(batches(data, 4096)) == list(range(count))
    assert sorted(column(batches(data.shuffle(window=512), 4096))) == list(range(count))


def test_empty_shards_of_every_kind_add_nothing(tmp_path):
    empty = pa.Table.from_pylist(CLEAN).slice(0, 0)
    contents = {"jsonl": "\n", "json": "[ ]", "csv": "id,text\n", "parquet": empty, "arrow": empty, "txt": ""}
    for kind, content in {**contents, "gz": gzip.compress(b""), "feather": b""}.items():
        assert rows(write(tmp_path / f"empty.{kind}", content), columns=["text"]) == []
    write(tmp_path / "full.jsonl", CLEAN)
    assert rows(tmp_path) == CLEAN


@pytest.mark.parametrize("deltas", [False, True])
def test_each_batch_of_a_stream_gets_its_own_dictionary(tmp_path, deltas):
    words = [["a", "b"], ["a", "b", "c"], ["z"], ["z", "y"]]
    parts = [pa.record_batch({"word": pa.array(each).dictionary_encode()}) for each in words]
    options = pa.ipc.IpcWriteOptions(emit_dictionary_deltas=deltas)
    with pa.ipc.new_stream(tmp_path / "a.arrow", parts[0].schema, options=options) as writer:
        for part in parts:
            writer.write_batch(part)
    assert rows(tmp_path) == [{"word": word} for each in words for word in each]


def test_a_parquet_column_with_a_dot_is_not_a_nested_one(tmp_path):
    path = write(tmp_path / "a.parquet", [{"a": {"b": 1, "c": 2}, "a.b": 3}])
    assert rows(path, columns=["a.b"]) == [{"a.b": 3}]
    assert rows(path, columns=["a"]) == [{"a": {"b": 1, "c": 2}}]


@pytest.mark.slow
def test_a_saved_hugging_face_dataset_is_read_without_its_caches(tmp_path):
    import datasets

    whole = datasets.Dataset.from_list(sample(30))
    datasets.DatasetDict(train=whole, test=whole).save_to_disk(tmp_path / "both", num_shards={"train": 3, "test": 1})
    datasets.load_from_disk(tmp_path / "both" / "train").map(lambda row: row)
    assert list((tmp_path / "both" / "train").glob("cache-*"))
    assert rows(tmp_path / "both" / "train") == sample(30)
    with pytest.raises(plait.ConfigError, match="splits test, train"):
        plait.read(tmp_path / "both")


class Numbers(plait.Format):
    name, suffixes, magic = "numbers", (".num",), (b"NUMBERS ",)

    def read(self, file):
        file.seek(8)
        for line in file:
            yield pa.table({"id": [int(word) for word in line.split()]})


@pytest.fixture
def numbers():
    plait.register_format(Numbers)
    yield
    del REGISTERED["numbers"]


def test_a_format_from_outside_is_shuffled_resumed_and_decompressed_like_any(tmp_path, numbers):
    write(tmp_path / "a.num", "NUMBERS 0 1 2\n" + " ".join(map(str, range(3, 9000))))
    write(tmp_path / "b", gzip.compress(b"NUMBERS 9000"))
    assert column(batches(plait.read(tmp_path), 4096)) == list(range(9001))
    check(plait.read(tmp_path).shuffle(window=100), 24, count=2)
    with pytest.raises(plait.DataError, match=r"c\.num cannot be read as numbers.*seven"):
        plait.read(write(tmp_path / "c.num", "NUMBERS seven"))


@pytest.mark.parametrize(
    "attributes",
    [{"suffixes": (".other",)}, {"name": "other"}, {"suffixes": ".x"}, {"magic": b"X"}, {"name": None}],
)
def test_a_format_that_is_taken_or_malformed_is_refused(attributes, numbers):
    with pytest.raises(plait.ConfigError, match=r"already belongs|must be"):
        plait.register_format(type("Other", (Numbers,), attributes))


def every_type(count=60):
    """Primitive, dictionary and nested columns, each with nulls."""
    makers = {
        pa.null(): lambda i: None,
        pa.bool_(): lambda i: i % 2 == 0,
        **dict.fromkeys([pa.int8(), pa.int16(), pa.int32(), pa.int64()], lambda i: 30 - i),
        **dict.fromkeys([pa.uint8(), pa.uint16(), pa.uint32(), pa.uint64(), pa.date32(), pa.timestamp("ms")], int),
        **dict.fromkeys([pa.float32(), pa.float64()], lambda i: i / 7),
        **dict.fromkeys([pa.string(), pa.large_string()], lambda i: f"prefix é {i}"),
        **dict.fromkeys([pa.binary(), pa.binary(3)], lambda i: bytes([255, 0, i])),
        pa.dictionary(pa.int8(), pa.string()): lambda i: "abc"[i % 3],
        pa.list_(pa.null()): lambda i: [None] * (i % 2),
        pa.list_(pa.list_(pa.string())): lambda i: [["a", None], None, []][: i % 4],
        pa.struct({"x": pa.int32(), "y": pa.list_(pa.int64())}): lambda i: {"x": i, "y": [i, None]},
    }
    columns = {
        f"c{number}": pa.array([None if (i + number) % 5 == 0 else make(i) for i in range(count)], dtype)
        for number, (dtype, make) in enumerate(makers.items())
    }
    return pa.table({**columns, "pair": pa.array([[i, None] for i in range(count)], pa.list_(pa.int32(), 2))})


def assert_read_as(path, table):
    expected = list(map(repr, table.to_pylist()))
    assert list(map(repr, plait.read(path))) == expected
    assert sorted(map(repr, plait.read(path).shuffle())) == sorted(expected)


ENCODINGS = {"c4": "DELTA_BINARY_PACKED", "c13": "BYTE_STREAM_SPLIT", "c14": "DELTA_BYTE_ARRAY"}


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "none", "use_dictionary": False, "store_schema": False},
        {"compression": "snappy", "version": "1.0", "use_deprecated_int96_timestamps": True},
        {"compression": "lz4", "use_compliant_nested_type": False, "sorting_columns": [pq.SortingColumn(0)]},
        {"compression": "zstd", "use_dictionary": False, "column_encoding": ENCODINGS, "data_page_version": "2.0"},
    ],
    ids=lambda options: options["compression"],
)
def test_parquet_of_every_type_and_encoding_reads_as_pyarrow_reads_it(tmp_path, options):
    pq.write_table(every_type(), tmp_path / "a.parquet", row_group_size=25, **options)
    assert_read_as(tmp_path / "a.parquet", pq.read_table(tmp_path / "a.parquet"))


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize("options", [{}, {"compression": "lz4"}, {"use_legacy_format": True}], ids=str)
@pytest.mark.parametrize("variant", ["dictionary", "no dictionary", "no batches"])
@pytest.mark.slow
def test_arrow_of_every_type_and_framing_reads_as_it_was_written(tmp_path, new, options, variant):
    table = every_type()
    if variant == "no dictionary":
        table = table.select([field.name for field in table.schema if not pa.types.is_dictionary(field.type)])
    written = [] if variant == "no batches" else table.to_batches(25)
    with new(tmp_path / "a.arrow", table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        for batch in written:
            writer.write_batch(batch)
    assert plait.read(tmp_path / "a.arrow").schema.names == table.schema.names
    assert_read_as(tmp_path / "a.arrow", pa.Table.from_batches(written, table.schema))


def test_values_stay_as_written(tmp_path):
    lines = [
        '{"day": "2024-01-02", "zip": "00501", "id": 9007199254740993, "hash": 1, "huge": -1, "x": NaN}',
        '{"day": "2024-01-03 04:05:06", "hash": 18446744073709551615, "huge": 18446744073709551616, "x": -Infinity}',
    ]
    first, second = rows(write(tmp_path / "a.jsonl", "\n".join(lines)))
    assert math.isnan(first.pop("x"))
    assert first == {"day": "2024-01-02", "zip": "00501", "id": 2**53 + 1, "hash": 1, "huge": -1}
    assert list(second.values()) == ["2024-01-03 04:05:06", None, None, 2**64 - 1, 2**64, -math.inf]
