"""`read_tokens` on bad files, and with arguments that cannot work."""

import gzip
import io
import pickle
import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import encoded as encoded_rows
from support.files import sample
from support.shards import tar
from support.tokens import EOS, LAYOUTS, documents_for, encoded, ids, idx, npy, put

import plait

DOCUMENTS = [[1, 2, EOS], [3, EOS], [4, 5, 6, EOS]]
MEGATRON, DATATROVE, OLMO, NUMPY, RAW, LLMC = (encoded(layout, DOCUMENTS) for layout in LAYOUTS)
MASKED = {"token_ids_part_0.npy": RAW["a.bin"], "labels_mask_part_0.npy": bytes(9)}
U16 = {"dtype": "uint16"}


def patched(files, name, at, data):
    return files | {name: files[name][:at] + data + files[name][at + len(data) :]}


def cut(files, name, by=2):
    return files | {name: files[name][:-by]}


def table(text):
    return OLMO | {"a.csv.gz": gzip.compress(text)}


BAD_FILES = [
    (cut(MEGATRON, "a.bin"), {}, r"a\.idx does not match .*a\.bin: .* ends at byte 18, and the file at 16"),
    (cut(MEGATRON, "a.bin"), {"length": 2}, r"a\.idx does not match"),
    (cut(MEGATRON, "a.idx"), {}, r"a\.idx has 100 bytes, but its header counts 3 sequences"),
    (patched(MEGATRON, "a.idx", 0, b"TNT"), {}, r"a\.idx does not begin with the header of a Megatron index"),
    (patched(MEGATRON, "a.idx", 9, b"\2"), {}, r"a\.idx has the unknown version 2"),
    (patched(MEGATRON, "a.idx", 17, b"\x09"), {}, r"a\.idx has the unknown dtype code 9"),
    (patched(MEGATRON, "a.idx", 18, b"\xff" * 8), {}, r"a\.idx has 102 bytes"),
    (MEGATRON | {"a.idx": idx([3, 2, 4], offsets=[0, 8, 10])}, {}, r"a\.bin: its sequences do not lie .* number 1"),
    (MEGATRON | {"a.idx": idx([6, -1, 4])}, {}, "its sequences do not lie end to end"),
    (MEGATRON | {"a.idx": idx([3, 2, 4], [0, 2])}, {}, "its documents do not lie end to end"),
    (MEGATRON | {"a.idx": idx([3, 2, 4], [0, 2, 1, 3])}, {}, "its documents do not lie end to end"),
    (MEGATRON, {"dtype": "int32"}, r"a\.bin is stated to hold uint16, not int32"),
    (MEGATRON | {"b.idx": MEGATRON["a.idx"]}, {}, r"b\.idx has no b\.bin beside it"),
    (RAW, {"eos": EOS}, r"a\.bin does not state its dtype\. Pass dtype=.* restore its \.idx"),
    (RAW, U16, r"a\.bin has no index .* Pass eos=.* or length="),
    (cut(RAW, "a.bin", 1), {**U16, "length": 2}, r"a\.bin has 17 bytes, which is no whole number of uint16"),
    ({"a.bin": bytes(2**22 + 1)}, {"dtype": "uint8", "eos": 1}, r"eos=1 is not among the 4,194,305 uint8 .*a\.bin"),
    ({"a.bin": b"version https://git-lfs.github.com/spec/v1"}, {**U16, "length": 2}, "Git LFS pointer"),
    (RAW, {**U16, "eos": 77}, r"eos=77 is not among the 9 uint16 tokens of .*a\.bin"),
    (RAW, {**U16, "eos": EOS, "bos": EOS}, "never comes twice in a row .* Pass only eos=9"),
    (MASKED, {"dtype": "uint8", "length": 2}, r'labels_mask_part_0\.npy does not match .* agree with dtype="uint16"'),
    (cut(MASKED, "labels_mask_part_0.npy"), {**U16, "length": 2}, "it covers 7 tokens, and the file has 9"),
    (MASKED | {"labels_mask_part_0.npy": npy(np.ones(9, int))}, {**U16, "length": 2}, "not one byte for each token"),
    (MASKED | {"token_ids_part_1.npy": RAW["a.bin"]}, {**U16, "length": 2}, "with a loss mask, but"),
    ({"a.ds": RAW["a.bin"], "a.ds.metadata": b"gpt2|2\n10\n10 T"}, {"eos": EOS}, "it covers 10 tokens"),
    (LLMC, {}, "Pass bos=, the token before each document"),
    (cut(LLMC, "a.bin"), {"bos": EOS}, r"a\.bin has 1,040 bytes, but its header counts 9 tokens"),
    (patched(LLMC, "a.bin", 4, b"\2"), {**U16, "bos": EOS}, r"a\.bin has an llm\.c header of the unknown version 2"),
    (cut(NUMPY, "a.npy"), {"eos": EOS}, r"a\.npy has 144 bytes, but its header counts 9 tokens"),
    (patched(NUMPY, "a.npy", 6, b"\4"), {}, r"a\.npy has a NumPy header that is damaged, or too new"),
    *(
        ({"a.npy": b"\x93NUMPY\2\0" + struct.pack("<I", size) + text}, {}, r"a\.npy has a NumPy header that is damaged")
        for size, text in [(2**32 - 1, b"{"), (9000, b"-" * 8999 + b"1"), (9000, b"(" * 9000), (7, b"{[]: 1}")]
    ),
    ({"a.npy": npy(np.arange(4, dtype=">u2"))}, {}, r'a\.npy is big-endian\. Save array\.astype\("<u2"\)'),
    ({"a.npy": npy(np.ones((2, 3), "i4", order="F"))}, {}, r"a\.npy is in Fortran order"),
    ({"a.npy": npy(np.array([[1], [2, 3]], object))}, {}, r"a\.npy holds object, not integers"),
    ({"a.npy": npy(np.ones(3))}, {}, r"a\.npy holds float64, not integers"),
    ({"a.npy": npy(np.ones(3, "i4,i4"))}, {}, r"a\.npy holds .*f0.*, not integers"),
    ({"a.npy": npy(np.ones((2, 2, 2), "i4"))}, {}, r"a\.npy has the shape \(2, 2, 2\)"),
    ({"a.npy": npy(np.ones((2**40, 0), "i4"))}, {}, r"a\.npy has the shape"),
    (cut(DATATROVE, "a.ds"), {}, r"a\.ds\.index does not match .*a\.ds: it covers 9 tokens, and the file has 8"),
    (cut(DATATROVE, "a.ds.index"), {}, "no whole number of 8-byte entries"),
    (patched(DATATROVE, "a.ds.index", 0, b"\7"), {}, r"a\.ds\.index does not match .* end to end"),
    (DATATROVE | {"a.ds.loss": bytes(8)}, {}, r"a\.ds\.loss does not match .* covers 8 tokens"),
    (DATATROVE | {"a.ds.metadata": b"gpt2\n9"}, {}, r"a\.ds does not state its dtype"),
    (DATATROVE | {"a.ds.metadata": b"gpt2|3\n9"}, {}, r"a\.ds\.metadata .* gives 3 bytes for a token"),
    (DATATROVE, {"dtype": "uint32"}, "stated to hold uint16, not uint32"),
    (OLMO, {}, r"a\.npy does not state its dtype"),
    (OLMO, {"dtype": "uint8"}, r"a\.csv\.gz does not match .* covers 9 tokens, and the file has 18 if they are uint8"),
    (cut(OLMO, "a.csv.gz", 9), U16, r"a\.csv\.gz is a gzip file that is cut short"),
    (table(b"0,3\n4,9\n"), U16, r"a\.csv\.gz, row 2: the documents do not lie end to end"),
    (table(b"start,end\n0,9\n"), U16, r"a\.csv\.gz is not a table of start,end"),
    (table(b"0\n9\n"), U16, r"a\.csv\.gz is not a table of start,end"),
    (NUMPY | {"b.npy": npy(np.full(2, EOS, "i4"))}, {"eos": EOS}, r"a\.npy has .* uint16 .*b\.npy has .* int32"),
    ({"a.npy": npy(np.ones((1, 2), "i4")), "b.npy": npy(np.ones((1, 3), "i4"))}, {}, "rows of 2 .* rows of 3"),
    (DATATROVE | encoded("datatrove", [[1]], "b") | {"b.ds.loss": b"\1"}, {}, r"b\.ds has .* with a loss mask"),
]

BAD_ARGUMENTS = [
    (RAW, {**U16, "eos": 1, "bos": 2}, "eos and bos each decide where rows end"),
    (LLMC, {"eos": EOS}, "llm.c put the end-of-text token before each document. Pass bos=9"),
    ({"labels_mask_part_0.npy": bytes(8)}, {**U16, "length": 2}, "Name the tokens that it belongs to"),
    ({"a.bin": bytes(8), "a_mask.bin": bytes(8)}, {**U16, "length": 2}, r"holds .*a_mask\.bin beside .*a\.bin"),
    ({"ids/0.bin": bytes(8), "label_mask/0.bin": bytes(8)}, {**U16, "length": 2}, r"holds .*label_mask/0\.bin beside"),
    ({"a.bin": bytes(8), "a_val.bin": bytes(8)}, {**U16, "length": 2}, r"a_val\.bin is named as held-out"),
    ({"ids.npy": NUMPY["a.npy"], "labels.npy": NUMPY["a.npy"]}, {"length": 2}, r"holds .*labels\.npy beside"),
    (RAW, {**U16, "length": 2, "split": 1}, "split must be a name"),
    (RAW, {**U16, "eos": 0, "length": 2}, "eos and length each decide"),
    (RAW, {**U16, "eos": 70_000}, r"eos=70000 does not fit the uint16 tokens of .*a\.bin"),
    (RAW, {**U16, "bos": -1}, "bos must be a whole number of 0 or more"),
    (RAW, {**U16, "length": 0}, "length must be a whole number of 1 or more"),
    (RAW, {**U16, "length": 2**31}, "length can be 2,147,483,647 at most"),
    (RAW, {**U16, "length": 10}, "No file of .* has 10 tokens"),
    *((RAW, {"dtype": each}, "dtype must be a little-endian integer") for each in ("float32", ">u2", "short int", 2)),
    (MEGATRON, {"eos": EOS}, r"a\.bin has an index beside it, which gives its rows\. Leave eos out"),
    ({"a.npy": npy(np.ones((1, 2), "i4"))}, {"bos": 1}, r"a\.npy is a 2-D array.* Leave bos out"),
    (MEGATRON | {"indices.npy": NUMPY["a.npy"]}, {"length": 2}, r"holds .*indices\.npy beside .*a\.bin"),
    (RAW | {"b.bin.gz": b"xx"}, {**U16, "length": 1}, r"holds .*b\.bin\.gz beside"),
    (DATATROVE | {"b.ds.index": bytes(8)}, {}, r"b\.ds\.index beside .* Restore the tokens"),
    ({"a.parquet": b"PAR1"}, {**U16, "length": 1}, "has no token files"),
]


@pytest.mark.parametrize(("files", "options", "message"), BAD_FILES, ids=[each[2] for each in BAD_FILES])
def test_a_bad_file_is_named_with_the_cause(files, options, message, tmp_path):
    put(tmp_path, files)
    with pytest.raises(plait.DataError, match=message):
        list(plait.read_tokens(tmp_path, **options))


@pytest.mark.parametrize(("files", "options", "message"), BAD_ARGUMENTS, ids=[each[2] for each in BAD_ARGUMENTS])
def test_arguments_that_cannot_work_are_refused(files, options, message, tmp_path):
    put(tmp_path, files)
    with pytest.raises(plait.ConfigError, match=message):
        plait.read_tokens(tmp_path, **options)


@pytest.mark.parametrize(
    ("name", "advice"), [("a.bin.gz", "Decompress it"), ("a.jsonl", r"plait\.read"), ("a.ds.index", "Name the tokens")]
)
def test_a_file_that_is_named_like_something_else_is_not_taken_for_tokens(name, advice, tmp_path):
    with pytest.raises(plait.ConfigError, match=f"{name} is not a plain file of tokens.*{advice}"):
        plait.read_tokens(put(tmp_path, {name: bytes(8)}), dtype="uint16", length=2)


def test_a_prefix_that_is_also_a_folder_is_refused(tmp_path):
    put(tmp_path, MEGATRON)
    put(tmp_path / "a", encoded("megatron", [[7]]))
    with pytest.raises(plait.ConfigError, match="both a folder and a Megatron prefix"):
        plait.read_tokens(tmp_path / "a")
    assert ids(plait.read_tokens(f"{tmp_path}/a/")) == [[7]]


def with_offsets(settings):
    """Two samples of tokens, as litdata frames them or, with its settings, MDS."""
    offsets = 16 + len(settings) + np.array([0, 6, 12])
    return np.array([2, *offsets], "<u4").tobytes() + settings + np.arange(6, dtype="<u2").tobytes()


def saved(write):
    write(file := io.BytesIO())
    return file.getvalue()


FOREIGN = {
    "a chunk of litdata": with_offsets(b""),
    "an MDS shard": with_offsets(b'{"column_encodings": ["bytes"] }'),
    "a packed file of lit-gpt": b"LITPKDS" + struct.pack("<QBQ", 1, 8, 9) + RAW["a.bin"],
    "a zip archive": saved(lambda file: np.savez(file, np.arange(9))),
    "a pickle": pickle.dumps(DOCUMENTS),
    "a safetensors file": struct.pack("<Q", 8) + b'{"a": 1}' + RAW["a.bin"],
    "a Parquet file": encoded_rows(sample(3), "parquet"),
    "an Arrow file": encoded_rows(sample(3), "arrows"),
    "a tar": tar([("a.bin", RAW["a.bin"])]),
    "compressed": gzip.compress(RAW["a.bin"]),
    "an index": MEGATRON["a.idx"],
}


@pytest.mark.parametrize("what", FOREIGN)
def test_a_file_of_another_format_is_not_taken_for_tokens(what, tmp_path):
    put(tmp_path, {"chunk-0-0.bin": FOREIGN[what], "index.json": b"{}"})
    for options in {}, {**U16, "length": 2}:
        with pytest.raises(plait.DataError, match=rf"chunk-0-0\.bin is not a plain file of tokens: it is {what}"):
            plait.read_tokens(tmp_path, **options)


@pytest.mark.parametrize(
    ("written", "given"), [("uint16", "uint32"), ("uint32", "uint16"), ("uint64", "int32"), ("uint32", "int64")]
)
def test_a_dtype_that_the_tokens_contradict_is_refused_with_the_one_that_fits(written, given, tmp_path):
    tokens = np.random.default_rng(0).integers(0, 50_000, 600).astype(written)
    path = put(tmp_path, {"a.bin": tokens.tobytes()})
    with pytest.raises(plait.DataError, match=f'dtype="{written}"'):
        plait.read_tokens(path, dtype=given, length=100)
    assert ids(plait.read_tokens(path, dtype=written, length=600)) == [tokens.tolist()]


def test_text_is_tokens_only_as_bytes(tmp_path):
    path = put(tmp_path, {"a.bin": (text := "The quick brown fox jumps over thé lazy dog\n".encode() * 2)})
    with pytest.raises(plait.DataError, match=r'a\.bin is text.*dtype="uint8"'):
        plait.read_tokens(path, **U16, length=2)
    assert ids(plait.read_tokens(path, dtype="uint8", length=len(text))) == [list(text)]


@pytest.mark.parametrize("name", MEGATRON)
def test_a_file_that_changes_after_the_scan_is_an_error(name, tmp_path):
    dataset = plait.read_tokens(put(tmp_path, MEGATRON))
    put(tmp_path, encoded("megatron", [[1], [2]]) | {each: MEGATRON[each] for each in MEGATRON if each != name})
    with pytest.raises(plait.DataError, match="has changed since it was scanned"):
        list(dataset)


@pytest.mark.parametrize(
    ("layout", "name", "stop"),
    [
        ("megatron", "a.idx", None),
        ("datatrove", "a.ds.index", None),
        ("datatrove", "a.ds.metadata", None),
        ("olmo", "a.csv.gz", None),
        ("numpy", "a.npy", 128),
        ("llm.c", "a.bin", 16),
    ],
)
@settings(max_examples=80)
@given(data=st.data())
def test_a_damaged_header_or_index_gives_the_same_tokens_or_a_data_error(layout, name, stop, data, tmp_path_factory):
    documents = documents_for(layout, [3, 0, 7, 2])
    files = encoded(layout, documents)
    at = data.draw(st.integers(0, (stop or len(files[name])) - 1))
    harm = data.draw(
        st.none() | st.binary(min_size=1, max_size=1) | st.integers(0, 2**63 - 1).map(struct.Struct("<q").pack)
    )
    harm = harm and harm[: (stop or len(files[name])) - at]
    files = files | {name: files[name][:at]} if harm is None else patched(files, name, at, harm)
    path = put(tmp_path_factory.mktemp("tokens"), files)
    tracemalloc.start()
    try:
        rows = ids(plait.read_tokens(path, **{**LAYOUTS[layout], "dtype": "uint16" if layout == "olmo" else None}))
    except plait.DataError as error:
        assert str(path.parent) in str(error)
    else:
        # An end or a start that moves between its neighbours is still a valid index, and no reader can tell.
        moved = name in ("a.idx", "a.ds.index") and at >= len(files[name]) - 8 * len(documents)
        assert rows == documents or (moved and np.concatenate(rows).tolist() == np.concatenate(documents).tolist())
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 2**25
