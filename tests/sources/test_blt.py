"""The Byte Latent Transformer's layout."""

import numpy as np
import pyarrow as pa
import pytest
from checker import check, column
from support.files import encoded, state_of, write

import plait


def shard(root, chunk, number, kind="arrow", text="é{}"):
    text = text.format(number)
    entropies = pa.array([np.arange(len(text.encode()) + 2, dtype=np.float16)], pa.list_(pa.float16()))
    table = pa.table({"sample_id": [f"{chunk} {number}"], "text": [text], "entropies": entropies})
    name = f"web[1].chunk.{chunk:02}.jsonl"
    write(root / "chunks" / name, "")
    path = write(root / "done" / "web[1]" / "model" / f"{name}.shard_{number:02}.arrow", encoded(table, kind))
    write(path.with_name(path.name + ".complete"), "")
    return path


def read(root, chunks="chunks", model="model"):
    return plait.read_blt(root / chunks, preprocess_dir=root / "done", entropy_model=model)


def test_every_chunk_is_read_on_any_number_of_ranks_and_every_pass(tmp_path):
    for chunk in range(32):
        shard(tmp_path, chunk, 0, ["arrow", "arrows"][chunk % 2])
    write(tmp_path / "chunks" / "web[1].val.jsonl", "")
    served = column(check(read(tmp_path).repeat(2), 24, count=4), "sample_id")
    assert served == [f"{chunk} 0" for chunk in range(32)] * 2


def test_a_folder_a_glob_or_one_chunk_gives_shards_in_numeric_order(tmp_path):
    for number in range(102):
        shard(tmp_path, 0, number)
    shard(tmp_path, 1, 0)
    first = [f"0 {number}" for number in range(102)]
    for chunks, expected in {"": [*first, "1 0"], "*.01.jsonl": ["1 0"], "web[1].chunk.00.jsonl": first}.items():
        assert [row["sample_id"] for row in read(tmp_path, f"chunks/{chunks}")] == expected


def test_entropies_pack_side_by_side_with_bytes(tmp_path):
    shard(tmp_path, 0, 0), shard(tmp_path, 0, 1)
    packed = read(tmp_path).tokenize("bytes").pack(10, columns=("input_ids", "entropies"))
    assert list(packed) == [{"input_ids": [1, 199, 173, 52, 2, 1, 199, 173, 53, 2], "entropies": [0, 1, 2, 3, 4] * 2}]


@pytest.mark.parametrize(
    ("remove", "message"),
    [
        ("*shard_01*", r"Shard 1 of chunk web\[1\]\.chunk\.00\.jsonl is missing"),
        ("*shard_00*", "Shard 0 of chunk"),
        ("*shard_02.arrow", "Shard 2 of chunk"),
        ("*shard_02.arrow.complete", r"shard_02\.arrow has no \.complete file"),
        ("*", r"chunk\.00\.jsonl has no shards"),
    ],
)
def test_an_unfinished_chunk_is_named(tmp_path, remove, message):
    (folder,) = {shard(tmp_path, 0, number).parent for number in range(3)}
    for path in folder.glob(remove):
        path.unlink()
    with pytest.raises(plait.DataError, match=message):
        read(tmp_path)


def test_no_chunks_is_refused(tmp_path):
    write(tmp_path / "chunks" / "other.jsonl", "")
    with pytest.raises(plait.ConfigError, match="has no chunks"):
        read(tmp_path)


def test_a_replaced_shard_refuses_an_old_state(tmp_path):
    shard(tmp_path, 0, 0)
    state = state_of(read(tmp_path))
    shard(tmp_path, 0, 0, text="à{}")
    with pytest.raises(plait.StateError):
        plait.Loader(read(tmp_path), 8).load_state_dict(state)
