"""`read_tokens` on good files."""

import gzip
import os
import pickle
import struct
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from checker import check, column
from support.files import calls, state_of
from support.tokens import EOS, LAYOUTS, documents_for, encoded, ids, idx, npy, put

import plait
from plait.formats import registry
from plait.formats.tokens.blocks import blocks_of, rows_per_block
from plait.io.local import LocalFile

pytestmark = pytest.mark.filterwarnings("error")
every_layout = pytest.mark.parametrize("layout", LAYOUTS)


def source_of(dataset):
    return dataset._op.source


@every_layout
def test_the_documents_come_back_whole_over_many_blocks_and_files(layout, tmp_path):
    documents = documents_for(layout, [0, 900, 3, 250] * 600 + [200_000, 1])
    put(tmp_path, encoded(layout, documents[:2300], "part-2") | encoded(layout, documents[2300:], "part-10"))
    put(tmp_path, encoded(layout, [], "part-3"))
    dataset = plait.read_tokens(tmp_path, **LAYOUTS[layout])
    assert dataset.schema == pa.schema({"input_ids": pa.large_list(pa.uint16())})
    assert ids(dataset) == documents
    source = source_of(dataset)
    assert source.block_rows.tolist() == [512] * 4 + [252] + [64, 38]
    assert source.block_tokens.tolist() == [len(source.decode(block)[0].values) for block in range(7)]
    assert [(os.path.basename(file)[:7], row) for file, row, _ in source.places([2299, 2300])] == [
        ("part-2.", 2299),
        ("part-10", 0),
    ]
    assert pickle.loads(pickle.dumps(source)).decode(6) == source.decode(6)


@pytest.mark.slow
@pytest.mark.parametrize("length", [None, 5])
@every_layout
def test_a_shuffle_keeps_the_promise(layout, length, tmp_path):
    for number in range(3):
        put(tmp_path, encoded(layout, documents_for(layout, [3, 0, 11, 7] * 4, number), number))
    dataset = plait.read_tokens(tmp_path, **({"dtype": "uint16", "length": length} if length else LAYOUTS[layout]))
    batches = check(dataset.shuffle(window=16), 24, count=4)
    assert sorted(column(batches, "input_ids")) == sorted(ids(dataset)) != column(batches, "input_ids")


@every_layout
def test_length_gives_runs_and_counts_each_file_s_remainder(layout, tmp_path):
    files = [documents_for(layout, lengths) for lengths in ([299_999, 22], [4], [60, 60])]
    for number, documents in enumerate(files):
        put(tmp_path, encoded(layout, documents, number))
    runs = [np.concatenate(each)[: sum(map(len, each)) // 100 * 100].reshape(-1, 100) for each in files]
    with plait.Loader(plait.read_tokens(tmp_path, dtype=np.uint16, length=100), 3001, lanes=1) as loader:
        (batch,) = loader
        assert loader.stats()["dropped"]["tokens"] == 23 + 5 + 22
    assert batch["input_ids"].dtype == np.uint16 and np.array_equal(batch["input_ids"], np.concatenate(runs))


@pytest.mark.parametrize(
    ("marks", "documents"),
    [({"eos": 0}, [[1, 0], [0], [2, 3, 0], [4]]), ({"bos": 0}, [[1], [0], [0, 2, 3], [0, 4]])],
)
def test_the_tokens_outside_the_first_and_last_mark_are_a_document(marks, documents, tmp_path):
    path = put(tmp_path, {"any.name": bytes([1, 0, 0, 2, 3, 0, 4])})
    assert ids(plait.read_tokens(path, dtype="uint8", **marks)) == documents


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint32", "int64"])
def test_a_2d_array_gives_its_rows_in_its_dtype(dtype, version, tmp_path):
    array = np.arange(60, dtype=dtype).reshape(12, 5)
    path = put(tmp_path, {"a.npy": npy(array, version=version)})
    (batch,) = plait.Loader(plait.read_tokens(path), 12, lanes=1)
    assert batch["input_ids"].dtype == dtype and np.array_equal(batch["input_ids"], array)
    assert ids(plait.read_tokens(path, length=20)) == array.reshape(3, 20).tolist()


def test_llmc_s_header_for_large_vocabularies_means_uint32(tmp_path):
    path = put(tmp_path, {"a.bin": struct.pack("<3i1012x3I", 20240801, 7, 3, 128_000, 5, 128_000)})
    assert ids(plait.read_tokens(path, bos=128_000)) == [[128_000, 5], [128_000]]


def test_a_megatron_document_may_be_several_sequences_or_none(tmp_path):
    put(tmp_path, {"a.bin": np.arange(6, dtype="<i4").tobytes(), "a.idx": idx([2, 0, 1, 3], [0, 0, 3, 4, 4], 4)})
    assert ids(plait.read_tokens(tmp_path)) == [[], [0, 1, 2], [3, 4, 5], []]


@pytest.mark.parametrize("length", [None, 2])
def test_a_loss_file_is_a_column_beside_the_tokens(length, tmp_path):
    path = put(tmp_path, encoded("datatrove", [[5, 6], [7, 8]]) | {"a.ds.loss": bytes([0, 1, 1, 0])})
    dataset = plait.read_tokens(path, length=length)
    assert list(dataset) == [{"input_ids": [5, 6], "loss_mask": [0, 1]}, {"input_ids": [7, 8], "loss_mask": [1, 0]}]
    assert list(dataset.select_columns("loss_mask")) == [{"loss_mask": [0, 1]}, {"loss_mask": [1, 0]}]
    source = source_of(dataset)
    assert source.select(["loss_mask"]).block_tokens is None and source.select(["input_ids"]).block_tokens == [4]
    assert source.select([]).decode(0).num_rows == 2


@pytest.mark.parametrize("paths", ["", "token_ids_*.npy", "*"])
@pytest.mark.parametrize("save", [np.ndarray.tobytes, npy])
def test_a_labels_mask_is_a_column_beside_its_tokens(paths, save, tmp_path):
    files = encoded("olmo", [[5, 6], [7, 8, 9]], "token_ids_part_0")
    before = source_of(plait.read_tokens(put(tmp_path, files), dtype="uint16")).fingerprint
    put(tmp_path, {"labels_mask_part_0.npy": save(np.array([0, 1, 0, 0, 1], bool))})
    put(tmp_path / "tokenizer", {"tokenizer.json": b"{}", "chat_template.jinja": b"{{ a }}"})
    dataset = plait.read_tokens(tmp_path / paths, dtype="uint16")
    assert list(dataset) == [
        {"input_ids": [5, 6], "loss_mask": [0, 1]},
        {"input_ids": [7, 8, 9], "loss_mask": [0, 0, 1]},
    ]
    assert source_of(dataset).fingerprint == before  # so states from before masks were read still load


@pytest.mark.parametrize("shift", range(5))
def test_one_token_may_begin_and_end_each_document(shift, tmp_path):
    bodies = [
        [1] * (2**20 - 2 - shift),
        [],
        [],
        [2, EOS, 3],
        [4] * 300_000,
        [],
        [5],
    ]  # a scan's chunk ends among the marks
    tokens = np.concatenate([[EOS, *body, EOS] for body in bodies]).astype("u1")
    dataset = plait.read_tokens(put(tmp_path, {"a.npy": npy(tokens)}), eos=EOS, bos=EOS)
    assert ids(dataset) == [[EOS, *body, EOS] for body in bodies]
    alone = put(tmp_path, {"b.npy": npy(np.array([EOS, 1, EOS]))})
    assert ids(plait.read_tokens(alone, eos=EOS, bos=EOS)) == [[EOS, 1, EOS]]


@every_layout
def test_splits_are_not_read_as_one_unless_all_are_asked_for(layout, tmp_path):
    train, val = documents_for(layout, [3, 4]), documents_for(layout, [5], 1)
    put(tmp_path, encoded(layout, train, "web_train_00") | encoded(layout, val, "val"))
    with pytest.raises(plait.ConfigError, match=r'split="train".*split="all"'):
        plait.read_tokens(tmp_path, **LAYOUTS[layout])
    for split, documents in {"train": train, "validation": val, "all": val + train}.items():
        assert ids(plait.read_tokens(tmp_path, split=split, **LAYOUTS[layout])) == documents
    assert ids(plait.read_tokens(sorted(tmp_path.iterdir()), split="train", **LAYOUTS[layout])) == train


def test_megatron_s_own_cache_is_not_data(tmp_path):
    put(tmp_path, encoded("megatron", [[1], [2]], "web"))
    names = [
        f"1f-GPTDataset-{split}-{kind}_index.npy" for split in ("train", "valid") for kind in ("document", "sample")
    ]
    put(tmp_path / "web/cache/GPTDataset_indices", dict.fromkeys(names, npy(np.arange(4))))
    assert ids(plait.read_tokens(tmp_path / "web")) == ids(plait.read_tokens(tmp_path)) == [[1], [2]]


@pytest.mark.parametrize("start", [b"\x1f\x8b\x08\0", b"\xff\xfe{\0", b"PAR1", struct.pack("<i", 20240520)])
def test_tokens_may_begin_like_another_format(start, tmp_path):
    data = start + bytes(range(1, 41))
    path = put(tmp_path, {"a.bin": data})
    assert ids(plait.read_tokens(path, dtype="uint16", length=22)) == [np.frombuffer(data, "<u2").tolist()]


@pytest.mark.parametrize(
    "paths",
    [
        "",
        "*",
        "*.bin",
        "*.idx",
        "{a.1,b}",
        ["*.idx", "b.bin"],
        ["a.1", "b"],
        ["a.1.idx", "b.bin"],
        ["a.1.bin", "a.1.idx", "b.idx", "b.bin"],
    ],
)
def test_every_way_to_name_megatron_files_gives_each_once(paths, tmp_path):
    put(tmp_path, encoded("megatron", [[1]], "a.1") | encoded("megatron", [[2]], "b") | {"meta.pkl": b"notes"})
    given = f"{tmp_path}/{paths}" if isinstance(paths, str) else [tmp_path / each for each in paths]
    assert ids(plait.read_tokens(given)) == [[1], [2]]


def test_eos_applies_to_the_files_that_have_no_index(tmp_path):
    put(tmp_path, encoded("olmo", [[1, EOS, 2]], "a") | {"b.npy": np.array([3, EOS, 4], "<u2").tobytes()})
    assert ids(plait.read_tokens(tmp_path, dtype="uint16", eos=EOS)) == [[1, EOS, 2], [3, EOS], [4]]


@every_layout
def test_the_fingerprint_follows_content_and_arguments_but_not_paths_or_times(layout, tmp_path):
    def fingerprint(folder, documents, **options):
        files = encoded(layout, documents, folder)
        if table := files.get(f"{folder}.csv.gz"):
            files[f"{folder}.csv.gz"] = gzip.compress(gzip.decompress(table), mtime=ord(folder))
        return source_of(plait.read_tokens(put(tmp_path / folder, files), **options)).fingerprint

    documents, options = [[EOS, 1, EOS], [2, EOS]], LAYOUTS[layout]
    first = fingerprint("a", documents, **options)
    assert first == fingerprint("b", documents, **{**options, "dtype": "<u2"})
    others = [
        fingerprint("c", [[EOS, 1, EOS], [3, EOS]], **options),
        fingerprint("d", documents, dtype="uint16", length=2),
        fingerprint("e", documents, dtype="uint16", length=4),
    ]
    if "eos" not in options and "bos" not in options:
        others.append(fingerprint("f", [[EOS, 1], [EOS, 2, EOS]], **options))
    assert len({first, *others}) == 1 + len(others)


def test_a_state_is_refused_for_other_marks(tmp_path):
    path = put(tmp_path, encoded("numpy", [[1, 2, EOS, 3]] * 8))
    with pytest.raises(plait.StateError):
        plait.Loader(plait.read_tokens(path, bos=EOS), 8).load_state_dict(state_of(plait.read_tokens(path, eos=EOS)))


@pytest.mark.parametrize(
    ("rows", "size", "expected"),
    [
        (0, 0, 1),
        (3, 2**30, 1),
        (2**10, 2**22, 64),
        (2**18, 2**30, 256),
        (2**28, 2**40, 1024),
        (2**28 * 4 // 3, 2**40, 1024),
        (2**28 * 4 // 3 + 1, 2**40, 2048),
        (2**36, 2**40, 4096),
    ],
)
def test_the_block_rule_is_as_released(rows, size, expected):
    assert rows_per_block(rows, size) == expected


@pytest.mark.parametrize("seed", range(20))
def test_a_scan_s_blocks_do_not_depend_on_how_its_ends_arrive(seed):
    rng = np.random.default_rng(seed)
    ends = rng.integers(0, 3000, rng.integers(1, 5000)).cumsum()
    blocks = blocks_of(np.split(ends, np.sort(rng.integers(0, len(ends), 30))), 2 * int(ends[-1]))
    step = rows_per_block(len(ends), 2 * int(ends[-1]))
    assert blocks[:2] == (len(ends), step)
    assert np.frombuffer(blocks.edges, "<i8").tolist() == [0, *ends[step - 1 : -1 : step], ends[-1]]


@every_layout
def test_a_second_open_reads_nothing_and_a_block_points_into_the_file(layout, tmp_path, monkeypatch):
    path = put(tmp_path, encoded(layout, documents_for(layout, [1000] * 50)))
    plait.read_tokens(path, **LAYOUTS[layout])
    reads = calls(monkeypatch, LocalFile, "_use")
    source = source_of(plait.read_tokens(path, **LAYOUTS[layout]))
    assert not reads and source.is_mapped(0)
    tokens = source.decode(0)[0].values
    with open(path, "r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"\7\0")
    assert tokens[-1].as_py() == 7


def test_a_source_holds_nothing_for_each_document(tmp_path):
    path = put(tmp_path, {"a.bin": bytes(2**23), "b.bin": bytes(8)})
    plait.read_tokens(tmp_path / "b.bin", dtype="uint16", eos=0)  # imports what is needed
    tracemalloc.start()
    dataset = plait.read_tokens(path, dtype="uint16", eos=0)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(dataset) == 2**22 and held < 2**18


def test_olmo_s_lengths_are_made_again_if_the_cache_loses_or_damages_them(tmp_path, plait_cache):
    documents = documents_for("olmo", [3, 5, 8])
    dataset = plait.read_tokens(put(tmp_path, encoded("olmo", documents)), dtype="uint16")
    (kept,) = plait_cache.glob("unpacked-*.plait")
    assert kept.stat().st_size == 4 * 3 + 8
    for harm in kept.unlink, lambda: kept.write_bytes(b"\1" + kept.read_bytes()[1:]), lambda: kept.write_bytes(b"cut"):
        harm()
        assert ids(dataset) == documents


@pytest.mark.slow
def test_olmo_s_table_may_be_longer_than_one_chunk(tmp_path):
    lengths = np.arange(300_000) % 3
    dataset = plait.read_tokens(put(tmp_path, encoded("olmo", [[1] * n for n in lengths])), dtype="uint16")
    assert list(map(len, ids(dataset))) == lengths.tolist()


@every_layout
def test_read_says_to_use_read_tokens(layout, tmp_path):
    path = put(tmp_path, encoded(layout, documents_for(layout, [50, 50])))
    for given in path, tmp_path:
        with pytest.raises(plait.DataError, match=r"use plait\.read_tokens"):
            plait.read(given)


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_read_takes_a_file_named_like_tokens_for_text_only_when_told(tmp_path, on_error):
    path = put(tmp_path, {"a.bin": np.array([0xFEFF, 5000, 6000], "<u2").tobytes()})
    with pytest.raises(
        plait.DataError, match=r'pass format="text"\. If .*a\.bin is a token file, use plait\.read_tokens'
    ):
        plait.read(path, on_error=on_error)
    assert list(plait.read(path, format="text")) == [{"text": chr(5000) + chr(6000)}]


def test_read_still_reads_other_data_of_such_names(tmp_path, monkeypatch):
    class Sizes(plait.Format):
        name, suffixes = "sizes", (".npy",)

        def read(self, file):
            yield pa.table({"size": [len(file.read())]})

    assert list(plait.read(put(tmp_path, {"a.bin": b'{"n": 1}\n'}))) == [{"n": 1}]
    monkeypatch.setitem(registry.REGISTERED, "sizes", registry.PluginFormat(Sizes()))
    path = put(tmp_path, {"a.npy": npy(np.arange(4))})
    assert list(plait.read(path)) == [{"size": 160}]
    assert ids(plait.read_tokens(path, length=4)) == [[0, 1, 2, 3]]
