"""MDS shards: their encodings, their blocks, and bad ones."""

import json
import pickle
import struct
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from checker import check
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support import mds
from support.mds import CODECS, SAMPLES, texts

import plait
from plait.sources.opening import open_files

NUMBERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)] + ["float16", "float32", "float64"]


def column(folder, name, **options):
    return [row[name] for row in plait.read(folder, columns=[name], **options)]


def batch_of(data):
    return next(iter(plait.Loader(data, len(data), prefetch=0)))


def one_column(folder, encoding, values):
    return mds.write(folder, [mds.shard({"x": (encoding, None)}, [[value] for value in values])])


@pytest.mark.parametrize("name", ["plain", *CODECS])
def test_the_writers_own_folders_give_their_rows(name):
    assert list(plait.read(SAMPLES / name)) == texts()


def test_each_encoding_gives_its_values():
    data = plait.read(SAMPLES / "encodings")
    rows = list(data)
    found = {name: [row[name] for row in rows] for name in data.schema.names}
    for name in NUMBERS:
        assert (found.pop(name), data.schema.field(name).type) == ([1, 2, 3], pa.from_numpy_dtype(np.dtype(name)))
    shaped = {name: batch_of(data)[name] for name in ("ndarray:float32", "ndarray:int8:2,2")}
    found = {name: values for name, values in found.items() if name not in shaped}
    assert {name: [(each.dtype.name, each.tolist()) for each in values] for name, values in shaped.items()} == {
        "ndarray:float32": [("float32", np.full(shape, n).tolist()) for n, shape in enumerate([(2, 3), 4, (1, 2, 1)])],
        "ndarray:int8:2,2": [("int8", [[n, 0], [0, n]]) for n in range(3)],
    }
    assert repr(found.pop("json")) == "[{'b': 3, 'a': [0.5, None]}, {'b': 'é'}, 7]"
    assert found == {
        "bytes": [b"", b"\0\xff", b"\0\xff\0\xff"],
        "str": ["", "é", "éé"],
        "int": [0, -(2**40), -(2**41)],
        "str_int": [1, 10**15, 10**30],
        "str_float": [0.1, 1e-300, float("inf")],
        "str_decimal": ["1.50", "-1E+400", "NaN"],
        "pkl": [pickle.dumps({"n": n}, 4) for n in range(3)],
        "ndarray": [[0], [0, 1], [0, 1, 2]],
        "ndarray:int32": [[0], list(range(300)), [0, 1]],
        "ndarray:uint16:3": [[0, 1, 2], [1, 2, 3], [2, 3, 4]],
    }


def test_numerals_are_int64_unless_a_shard_has_a_larger_one(tmp_path):
    small, large = (mds.shard({"x": ("str_int", None)}, [[b"-3"], [value]]) for value in (b"4", b"9" * 50))
    assert plait.read(mds.write(tmp_path / "a", [small])).schema.types == [pa.int64()]
    assert column(mds.write(tmp_path / "b", [small, large]), "x") == [-3, 4, -3, 10**50 - 1]


def test_lists_of_no_pictures_are_empty(tmp_path):
    assert column(one_column(tmp_path, "list[jpeg]", [bytes(8)] * 2), "x") == [[], []]


def test_token_arrays_are_packed():
    def packed(data, name):
        return [list(row["input_ids"]) for row in data.rename_columns({name: "input_ids"}).pack(3)]

    expected = np.arange(48).reshape(-1, 3).tolist()
    assert packed(plait.read(SAMPLES / "tokens"), "tokens") == expected
    fixed = plait.read(SAMPLES / "encodings", columns=["ndarray:uint16:3"])
    assert packed(fixed, "ndarray:uint16:3") == [[0, 1, 2], [1, 2, 3], [2, 3, 4]]
    untyped = plait.read(SAMPLES / "token-bytes")
    with pytest.raises(plait.ConfigError, match="holds binary"):
        packed(untyped, "tokens")
    assert packed(untyped.map(lambda row: {"tokens": np.frombuffer(row["tokens"], np.int64)}), "tokens") == expected


def test_json_messages_go_into_chat(tmp_path):
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    data = plait.read(one_column(tmp_path, "json", [json.dumps(messages).encode()])).rename_columns({"x": "messages"})
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }};{% endfor %}"
    ours, theirs = (each.chat("bytes", template=template) for each in (data, plait.from_rows({"messages": [messages]})))
    assert [list(row["labels"]) for row in ours] == [list(row["labels"]) for row in theirs]


def test_several_axes_far_into_a_shard_are_refused_with_the_option_that_reads_them(tmp_path):
    values = [np.ones(10_000, "int32")] * 2 + [np.ones((2, 3), "int32")]
    folder = one_column(tmp_path, "ndarray:int32", map(mds.array, values))
    with pytest.raises(plait.DataError, match=r"""00\.mds, row 3, column 'x': .* format_options={"arrays": \["x"\]}"""):
        column(folder, "x")
    found = batch_of(plait.read(folder, format_options={"arrays": ["x"]}))["x"]
    assert list(map(np.shape, found)) == [(10_000,), (10_000,), (2, 3)]
    with pytest.raises(plait.ConfigError, match="'y' is no ndarray"):
        plait.read(folder, format_options={"arrays": ["y"]})


@pytest.mark.parametrize("codec", [None, "zstd"])
def test_shards_of_several_blocks_keep_the_promise(codec, tmp_path):
    shards = [mds.of_texts(texts(*ends)) for ends in [(0, 2300), (0, 0), (2300, 2400)]]
    data = plait.read(mds.write(tmp_path, shards, codec))
    assert list(data) == texts(0, 2400)
    check(data.shuffle(window=1200).repeat(), 24, count=4, worlds=(3, 8))
    assert sorted(row["id"] for row in data.shuffle(unit="file")) == list(range(2400))


def test_blocks_end_at_1000_samples_or_4_mib(tmp_path):
    folder = one_column(tmp_path, "bytes", [b"a"] * 1001 + [bytes(3 * 2**20)] * 3)
    assert open_files(folder).block_rows.tolist() == [1000, 3, 1]


@pytest.mark.parametrize("codec", CODECS)
def test_a_large_compressed_shard_is_read_whole_and_a_cut_one_is_refused(codec, tmp_path):
    values = [np.random.default_rng(n).bytes(1000) for n in range(1100)]
    data = mds.compressed(mds.shard({"x": ("bytes", None)}, [[value] for value in values]), codec)
    (path := tmp_path / f"a.mds.{codec}").write_bytes(data)
    assert column(path, "x") == values
    path.write_bytes(data[:-3])
    with pytest.raises(plait.DataError, match=rf"a\.mds\.{codec} is a \w+ file that is cut short"):
        column(path, "x")


def test_a_shard_that_was_cut_before_it_was_compressed_is_refused(tmp_path):
    for rows in 10, 9000:
        folder = mds.write(tmp_path / str(rows), [mds.of_texts(texts(0, rows))[:-1]], "zstd")
        with pytest.raises(plait.DataError, match=r"it holds [\d,]+ bytes, and its header says"):
            next(iter(plait.read(folder)))


def test_a_shard_is_known_under_any_name_and_is_never_taken_for_gzip(tmp_path):
    data = mds.shard({"x": ("uint8", 1)}, [[b"\7"]] * 0x8B1F)  # its count is gzip's signature
    (tmp_path / "a.mds").write_bytes(data)
    (tmp_path / "b").write_bytes(mds.of_texts(texts()))
    assert column(tmp_path / "a.mds", "x") == [7] * 0x8B1F
    assert list(plait.read(tmp_path / "b")) == texts()


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.mds", struct.pack("<I", 2**32 - 1) + bytes(100)),
        ("a.mds", np.array([2**29, *range(2**31 + 100, 2**31 + 20_000)], "<u4").tobytes()),
        ("a.mds.gz", mds.compressed(np.array([2**29, *range(2**31 + 100, 2**31 + 20_000)], "<u4").tobytes(), "gz")),
        ("a.mds.snappy", b"\xff\xff\xff\xff\x0f" + bytes(100)),
        ("a.mds", mds.shard({"x": ("ndarray:int8:30000,30000", 9 * 10**8)}, [[b"a"]])),
        ("a.mds", mds.shard({"x": ("int", 4)}, [[b"abcd"]])),
    ],
    ids=["count", "offsets", "compressed", "snappy", "shape", "size"],
)
def test_a_header_that_claims_too_much_is_refused_before_memory_is_taken(name, data, tmp_path):
    (tmp_path / name).write_bytes(data)
    plait.read(SAMPLES / "plain")  # imports take memory too
    tracemalloc.start()
    try:
        with pytest.raises(plait.DataError, match=rf"{name} is .*cut short or damaged"):
            plait.read(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("encoding", "good", "bad", "cause"),
    [
        ("ndarray:int8", b"\4\1a", b"\4\2a", "its size does not fit its shape"),
        ("ndarray:int8", b"\4\1a", b"\x0b" + struct.pack("<2Q", 2**64 - 1, 2**64 - 1) + b"a", "does not fit"),
        ("ndarray:int8", b"\4\1a", b"\xfc\1", "it ends within its shape"),
        ("ndarray", b"\x08\4\1a", b"\x0a\4\1a", "no known dtype"),
        ("ndarray", b"\x42\4\1" + bytes(8), mds.array(np.array([2**53 + 1]), True), "cannot become"),
        ("str_float", b"1.5", b"one", "cannot become double"),
        ("list[png]", bytes(8), bytes(4) + b"\xff" * 4, "not what its encoding says"),
        ("str", b"a", b"\xff", "not UTF-8"),
        ("json", b"1", b"{", "not valid JSON"),
    ],
)
def test_a_bad_value_is_refused_with_its_place(encoding, good, bad, cause, tmp_path):
    with pytest.raises(plait.DataError, match=rf"shard\.00000\.mds, row 2\b.*{cause}"):
        column(one_column(tmp_path, encoding, [good, bad]), "x")


@st.composite
def tables(draw):
    """Columns, their encoded values, and what those stand for."""
    count, columns, encoded, expected = draw(st.integers(1, 5)), {}, [], {}
    for name in "abcd"[: draw(st.integers(1, 4))]:
        kind, dtype = draw(st.sampled_from(["bytes", "number", "fixed", "open"])), draw(st.sampled_from(NUMBERS))
        shapes = arrays.array_shapes(max_side=3)
        shape = {"number": (), "fixed": draw(shapes)}.get(kind, shapes)
        each = st.binary(max_size=9) if kind == "bytes" else arrays.arrays(dtype, shape, elements=st.integers(0, 99))
        values = draw(st.lists(each, min_size=count, max_size=count))
        if kind == "open":
            with_dtype = draw(st.booleans())
            columns[name] = "ndarray" if with_dtype else f"ndarray:{dtype}", None
            encoded.append([mds.array(value, with_dtype, draw(st.sampled_from([1, 2, 4, 8]))) for value in values])
        elif kind == "bytes":
            columns[name] = "bytes", None
            encoded.append(values)
        else:
            columns[name] = f"ndarray:{dtype}:{','.join(map(str, shape))}" if shape else dtype, values[0].nbytes
            encoded.append([value.tobytes() for value in values])
        expected[name] = list(map(plain, values))
    return mds.shard(columns, list(zip(*encoded, strict=True))), expected


def plain(value):
    return value.tolist() if hasattr(value, "tolist") else value


def columns_of(data):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a.mds").write_bytes(data)
        rows = list(plait.read(Path(folder, "a.mds")))
    return {name: [plain(row[name]) for row in rows] for name in rows[0]}


@settings(max_examples=40)
@given(tables())
def test_random_shards_give_their_values(table):
    assert columns_of(table[0]) == table[1]


@settings(max_examples=80)
@given(tables(), st.data())
def test_a_damaged_shard_gives_all_its_rows_or_a_data_error_and_a_cut_one_never_gives_rows(table, draws):
    data, expected = bytearray(table[0]), table[1]
    with pytest.raises(plait.DataError, match=r"a\.mds"):
        columns_of(data[: draws.draw(st.integers(1, len(data) - 1))])
    places = st.integers(0, 24) | st.integers(-40, -1) | st.integers(0, len(data) - 1)
    for at in draws.draw(st.lists(places, min_size=1, max_size=3)):
        data[at] = draws.draw(st.integers(0, 255))
    try:
        found = columns_of(data)
    except plait.DataError as error:
        assert "a.mds" in str(error)
    else:
        assert list(map(len, found.values())) == list(map(len, expected.values()))


def test_a_shard_that_is_cut_within_its_first_offset_is_named():
    with pytest.raises(plait.DataError, match=r"a\.mds"):
        columns_of(b"\x01\x00\x00\x00w")
