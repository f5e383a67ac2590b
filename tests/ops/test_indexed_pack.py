"""`pack` after an index. tests/test_reference.py holds its order to the plain statement."""

from collections import Counter
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
from checker import check, column, documents, loaders, run
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import batches, calls, write

import plait
from plait.sources.files import FileSource
from plait.tokenizers.tokenizer import Tokenizer

LENGTHS = [3, 0, 9, 1, 70, 5, 7, 2] * 30
TOKENS = [1000 * (row + 1) + at for row, length in enumerate(LENGTHS) for at in range(length)]


def distinct_tokens(lengths):
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    return pa.table({"input_ids": pa.ListArray.from_arrays(offsets, np.arange(offsets[-1], dtype=np.int32))})


def tokens_of(served):
    return [token for row in column(served, "input_ids") for token in row]


@pytest.mark.parametrize("lanes", [16, 1024])
def test_no_token_comes_twice_until_every_lane_has_had_a_pass(lanes):
    table = distinct_tokens(np.random.default_rng(0).lognormal(4, 1, 28_000).astype(int) + 1)
    total = len(table["input_ids"].chunk(0).values)
    data = plait.from_rows(table).index().shuffle(window=8000).repeat().pack(64)
    steps = total // (1024 * 64)
    loader = plait.Loader(data, 1024, lanes=lanes, steps=3 * steps + 3)
    served = [batch["input_ids"].ravel() for batch in loader]
    assert np.bincount(np.concatenate(served[:steps])).max() == 1
    counts = np.bincount(np.concatenate(served), minlength=total)
    assert (counts.min(), counts.max()) == (3, 4)
    assert loader.stats()["sources"]["data"]["passes"] == pytest.approx(counts.mean())


@pytest.mark.parametrize("lanes", [1, 4, 24])
@pytest.mark.parametrize("times", [1, 3])
def test_finite_data_loses_less_than_one_row_in_all(lanes, times):
    data = documents(LENGTHS).index().shuffle(window=50).repeat(times).pack(11)
    rows, rest = divmod(times * len(TOKENS), 11)
    loader = plait.Loader(data, 24, lanes=lanes, format="python")
    assert (len(data), len(loader)) == (rows, -(-rows // 24))
    lost = Counter(TOKENS * times)
    lost.subtract(tokens_of(loader))
    assert min(lost.values()) == 0 and lost.total() == rest == loader.stats()["dropped"]["tokens"] > 0
    assert loader.stats()["sources"]["data"]["passes"] == times


@pytest.mark.parametrize("lanes", [1, 8, 24])
def test_a_pad_id_keeps_the_last_tokens(lanes):
    loader = plait.Loader(documents(LENGTHS).index().shuffle().pack(11, pad_id=0), 24, lanes=lanes, format="python")
    padding = -len(TOKENS) % 11
    assert sorted(tokens_of(loader)) == [0] * padding + TOKENS
    assert (loader.stats()["padded"]["tokens"], loader.stats()["dropped"]["tokens"]) == (padding, 0)


def test_a_source_too_small_for_its_lanes_still_gives_whole_documents():
    data = documents([6, 4, 5]).index().repeat().pack(15)
    (batch,) = batches(data, 24, lanes=24, steps=1)
    assert batch["input_ids"] == [[*range(1000, 1006), *range(2000, 2004), *range(3000, 3005)]] * 24


def test_a_repeated_source_without_tokens_is_an_error():
    assert list(documents([0, 0]).index().pack(4)) == list(documents([3]).take(0).index().pack(4)) == []
    with pytest.raises(plait.DataError, match="has no rows with tokens"):
        documents([0, 0]).index().shuffle().repeat().pack(4).head()


OPTIONS = st.fixed_dictionaries(
    {
        "length": st.integers(1, 12),
        "boundaries": st.booleans(),
        "pad_id": st.sampled_from([None, 7]),
        "overflow": st.sampled_from(["split", "truncate", "drop"]),
        "labels": st.sampled_from([None, "next"]),
        "columns": st.sampled_from([("input_ids",), ("weight", "input_ids")]),
    }
)
lengths = st.lists(st.sampled_from([0, 1, 2, 3, 5, 8, 40]), max_size=40).map(lambda some: [*some, 1, 1, 1])


def weighted(lengths):
    """Documents with a column beside the tokens, of which a filter keeps two in three."""
    data = documents(lengths).filter(lambda row: row["id"] % 3 != 1)
    return data.map(lambda row: {**row, "weight": np.array(row["input_ids"], np.float32) / 2})


@settings(max_examples=60)
@given(lengths, OPTIONS)
def test_in_file_order_on_one_lane_the_rows_and_counts_are_those_of_a_streaming_pack(lengths, options):
    results = []
    for data in weighted(lengths), weighted(lengths).index():
        loader = plait.Loader(data.pack(**options), 4, format="python")
        results.append((list(loader), loader.trace(), *map(loader.stats().get, ("dropped", "padded", "tokens"))))
    assert results[0] == results[1]


@pytest.mark.slow
@settings(max_examples=25)
@given(lengths, OPTIONS, st.sampled_from([1, 2, None]), st.sampled_from([1, 3, 12]))
def test_any_pack_keeps_the_promise(lengths, options, times, lanes):
    data = weighted(lengths).index().shuffle().repeat(times).pack(**options)
    assert "indexed" in data.explain().splitlines()[-1]
    served = check(data, 12, lanes=lanes, count=5, epochs=2, worlds=(2, 5, 12))
    if "weight" in options["columns"]:
        halves = [[token / 2 * (token > 7) for token in row] for row in column(served, "input_ids")]
        assert column(served, "weight") == halves


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("lanes", [1, 4])
def test_next_labels_are_the_tokens_that_follow_in_the_lane(indexed, lanes):
    data = documents(LENGTHS[:24]).index() if indexed else documents(LENGTHS[:24])
    served = check(data.shuffle().repeat().pack(5, labels="next"), 8, lanes=lanes, count=20, worlds=(3,))
    for lane in range(lanes):
        own = [{name: rows[lane * 8 // lanes :][: 8 // lanes] for name, rows in each.items()} for each in served]
        assert tokens_of(own)[1:] == [label for row in column(own, "labels") for label in row][:-1]


@pytest.mark.parametrize("lanes", [1, 8])
def test_finite_data_trains_every_token_but_its_first(lanes):
    data = documents(LENGTHS).index().pack(11, labels="next", pad_id=0)
    labels = [label for row in column(batches(data, 8, lanes=lanes), "labels") for label in row]
    assert sorted(label for label in labels if label != -100) == TOKENS[1:]


@pytest.mark.parametrize("method", ["concat", "best_fit"])
@pytest.mark.parametrize("indexed", [False, True])
def test_with_boundaries_only_the_last_token_of_a_document_and_padding_have_no_label(method, indexed):
    data = documents(LENGTHS).index() if indexed else documents(LENGTHS)
    served = batches(data.shuffle().pack(11, method=method, boundaries=True, labels="next", pad_id=0), 8)
    labels = [label for row in column(served, "labels") for label in row]
    assert labels == [token + 1 if token + 1 in set(TOKENS) else -100 for token in tokens_of(served)]


def test_best_fit_labels_run_on_within_a_row_and_within_a_document():
    rows = list(documents([5, 2, 1]).pack(4, method="best_fit", labels="next", boundaries=False))
    assert [row["labels"] for row in rows] == [[1001, 1002, 1003, 1004], [2000, 2001, 3000, -100]]


@pytest.mark.parametrize(("tokens", "labels"), [("uint16", "int32"), ("uint32", "int64"), ("int64", "int64")])
def test_labels_have_a_type_that_holds_minus_100(tokens, labels):
    data = plait.from_rows({"input_ids": np.array([[65_535, 1, 2]], tokens)}).index().pack(3, labels="next")
    (batch,) = plait.Loader(data, 1)
    assert (batch["input_ids"].dtype, batch["labels"].dtype, batch["labels"].tolist()) == (
        tokens,
        labels,
        [[1, 2, -100]],
    )
    assert data.schema.field("labels").type == pa.list_(pa.from_numpy_dtype(np.dtype(labels)), 3)


def test_labels_that_are_given_are_the_ones_shifted():
    data = plait.from_rows({"input_ids": [[1, 2, 3]], "labels": [[-100, -100, 3]]})
    assert list(data.pack(3, labels="next")) == [{"input_ids": [1, 2, 3], "labels": [-100, 3, -100]}]
    with pytest.raises(plait.ConfigError, match="Did you mean 'next'"):
        data.pack(3, labels="nxt")


def test_only_steps_that_cannot_change_the_lengths_keep_a_pack_indexed():
    data = documents(LENGTHS).index().shuffle()
    renamed = data.rename_columns({"input_ids": "ids"}).select_columns("ids").pack(7, columns="ids")
    assert len(renamed) == len(TOKENS) // 7 and column(check(renamed, 8), "ids") == column(
        check(data.pack(7), 8), "input_ids"
    )
    for streaming in data.map(dict).pack(7), data.filter(bool).pack(7), data.pack(7, method="best_fit"):
        assert "streaming" in streaming.explain().splitlines()[-1]


def test_it_can_be_followed_by_streaming_steps_and_mixed_by_batch():
    a, b = (documents(LENGTHS, start).index().shuffle().repeat().pack(6, labels="next") for start in (0, 500))
    check(a.shuffle_buffer(40), 8)
    check(plait.mix({"a": a, "b": b}, per="batch"), 8)
    check(plait.mix({"a": a, "b": documents(LENGTHS).shuffle().repeat().pack(6, labels="next")}, {"a": 1, "b": 1}), 8)


def test_packed_rows_of_several_types_mix_into_one_array():
    sources = {dtype: np.full((4, 6), size, dtype) for dtype, size in {"uint16": 65_535, "int32": 100_000}.items()}
    packed = {name: plait.from_rows({"input_ids": rows}).index().pack(3) for name, rows in sources.items()}
    (batch,) = plait.Loader(plait.mix(packed), 16)
    assert batch["input_ids"].shape == (16, 3) and np.unique(batch["input_ids"]).tolist() == [65_535, 100_000]


def test_any_one_state_is_whole_and_new_weights_repeat_nothing():
    def mixed(weight):
        sources = {
            name: documents(LENGTHS, 500 * at).index().shuffle().repeat().pack(6) for at, name in enumerate("ab")
        }
        return plait.mix(sources, {"a": 1, "b": weight})

    ranks = loaders(mixed(1), 8, 4)
    before = run(ranks, 20)
    after = check(mixed(3), 16, state=ranks[2].state_dict(), lanes=8, count=10)
    assert set(Counter(tokens_of(before + after)).values()) == {1}


def texts(folder, count=4000):
    sizes = np.random.default_rng(1).lognormal(4, 1, count).astype(int)
    write(folder / "part.parquet", [{"text": f"{row}:" + "x" * size} for row, size in enumerate(sizes)], block=50)
    return plait.read(folder).tokenize("bytes").index()


def test_a_far_seek_decodes_only_the_blocks_of_its_windows(tmp_path, monkeypatch):
    data = texts(tmp_path).shuffle(window=400).repeat().pack(32)
    decoded, loader = calls(monkeypatch, FileSource, "decode"), plait.Loader(data, 8, rank=5, world_size=8, prefetch=0)
    loader.seek(10**12)
    next(iter(loader))
    assert 1 <= len(decoded) <= 2


@pytest.mark.parametrize("times", [1, None])
def test_one_rank_of_8_tokenizes_little_more_than_its_share(tmp_path, monkeypatch, times):
    data = texts(tmp_path).shuffle(window=800).repeat(times).pack(32, labels="next")
    encoded = calls(monkeypatch, Tokenizer, "encode")
    served = batches(data, 16, rank=3, world_size=8, last="keep", steps=700)
    tokenized = sum(len(text) + 2 for _, texts in encoded for text in texts.to_pylist())
    assert len(tokens_of(served)) <= tokenized <= 1.1 * len(tokens_of(served))


def test_a_long_document_is_tokenized_once_for_all_its_rows(monkeypatch):
    data = plait.from_rows({"text": ["x" * 100_000]}).tokenize("bytes").index().pack(8)
    encoded = calls(monkeypatch, Tokenizer, "encode")
    assert len(list(islice(plait.Loader(data, 2, prefetch=0), 5000))) == 5000
    assert len(encoded) == 1
