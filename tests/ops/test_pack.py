import numpy as np
import pyarrow as pa
import pytest
from checker import check, column, documents, loaders, run
from hypothesis import given, settings
from hypothesis import strategies as st

import plait


def packed(dataset, name="input_ids"):
    """All rows of one epoch, and the loader's statistics."""
    loader = plait.Loader(dataset, 4, format="python")
    return column(loader, name), loader.stats()


def test_concat_joins_documents_and_drops_the_last_partial_row():
    rows, stats = packed(documents([3, 0, 6, 2]).pack(4))
    assert rows == [[1000, 1001, 1002, 3000], [3001, 3002, 3003, 3004]]
    assert (stats["tokens"], stats["dropped"]["tokens"], stats["padded"]["tokens"]) == (8, 3, 0)


def test_concat_pads_the_last_row_when_given_a_pad_id():
    rows, stats = packed(documents([3, 2]).pack(4, pad_id=7))
    assert rows == [[1000, 1001, 1002, 2000], [2001, 7, 7, 7]]
    assert (stats["tokens"], stats["dropped"]["tokens"], stats["padded"]["tokens"]) == (5, 0, 3)


@pytest.mark.parametrize("method", ["concat", "best_fit"])
@pytest.mark.parametrize(("overflow", "kept", "documents_lost"), [("split", 11, 0), ("truncate", 8, 0), ("drop", 0, 1)])
def test_11_tokens_into_rows_of_8(method, overflow, kept, documents_lost):
    rows, stats = packed(documents([11]).pack(8, method=method, overflow=overflow, pad_id=0))
    assert [token for row in rows for token in row if token] == list(range(1000, 1000 + kept))
    assert (stats["dropped"]["tokens"], stats["dropped"]["documents"]) == (11 - kept, documents_lost)


@settings(max_examples=40)
@given(
    st.lists(st.integers(0, 9), max_size=12),
    st.sampled_from([1, 30]),
    st.integers(1, 6),
    st.sampled_from(["concat", "best_fit"]),
    st.sampled_from(["split", "truncate", "drop"]),
    st.sampled_from([None, 0]),
)
@pytest.mark.slow
def test_every_token_is_served_once_or_counted(lengths, copies, length, method, overflow, pad_id):
    dataset = documents(lengths * copies or [0]).pack(length, method=method, overflow=overflow, pad_id=pad_id)
    rows, stats = packed(dataset)
    tokens = [token for row in rows for token in row]
    real = [token for token in tokens if token]
    assert all(len(row) == length for row in rows)
    assert len(real) == len(set(real)) == stats["tokens"] == sum(lengths) * copies - stats["dropped"]["tokens"]
    assert len(tokens) - len(real) == stats["padded"]["tokens"]
    assert column(check(dataset, 48, worlds=(3,), count=5), "input_ids") == rows[:240]


def test_losses_are_counted_once_across_a_resume_and_over_passes():
    dataset = documents([3, 9, 4] * 20).pack(6, method="best_fit", overflow="truncate").repeat(3)
    whole = packed(dataset)[1]
    first, second = (plait.Loader(dataset, 4, steps=steps) for steps in (17, None))
    list(first)
    second.load_state_dict(first.state_dict())
    list(second)
    assert whole["dropped"]["tokens"] == 3 * 20 * 3
    for kind in "dropped", "padded":
        assert first.stats()[kind]["tokens"] + second.stats()[kind]["tokens"] == whole[kind]["tokens"]


@pytest.mark.parametrize("method", ["concat", "best_fit"])
def test_columns_are_packed_side_by_side_with_boundaries(method):
    table = {
        "input_ids": [[1, 2, 3], [4, 5]],
        "labels": [[-100, 2, 3], [-100, 5]],
        "mask": [[True, False, True], [True, True]],
        "entropies": pa.array([np.float16([0.5, 1, 2]), np.float16([3, 4])]),
        "text": ["left", "out"],
    }
    options = {"columns": list(table)[:4], "boundaries": True, "pad_id": 9, "method": method}
    (batch,) = plait.Loader(plait.from_rows(table).pack(7, **options), 1)
    assert {name: values.tolist() for name, values in batch.items()} == {
        "input_ids": [[1, 2, 3, 4, 5, 9, 9]],
        "labels": [[-100, 2, 3, -100, 5, -100, -100]],
        "mask": [[True, False, True, True, True, False, False]],
        "entropies": [[0.5, 1, 2, 3, 4, 0, 0]],
        "position_ids": [[0, 1, 2, 0, 1, 0, 1]],
        "segment_ids": [[1, 1, 1, 2, 2, 0, 0]],
    }
    assert batch["entropies"].dtype == np.float16


def test_a_document_that_goes_on_in_the_next_row_starts_a_new_segment():
    rows = documents([6, 2]).pack(4, boundaries=True).head(2)
    assert [row["position_ids"] for row in rows] == [[0, 1, 2, 3], [0, 1, 0, 1]]
    assert [row["segment_ids"] for row in rows] == [[1, 1, 1, 1], [1, 1, 2, 2]]


def test_resumed_after_row_one_document_two_comes_next():
    dataset = documents([6, 6, 6]).pack(8, method="best_fit")
    assert [batch["input_ids"][0][0] for batch in check(dataset, 1)] == [1000, 2000, 3000]


@pytest.mark.parametrize(("longest", "length"), [(40, 2048), (200, 512), (64, 128)])
@pytest.mark.slow
def test_best_fit_keeps_documents_whole_and_fills_98_percent(longest, length):
    lengths = np.random.default_rng(0).integers(1, longest, 600 * length // longest * 2).tolist()
    rows, _ = packed(documents(lengths).pack(length, method="best_fit"))
    assert sum(lengths) / (len(rows) * length) > 0.98
    owners = [owner for row in rows for owner in {token // 1000 for token in row if token}]
    assert sorted(owners) == list(range(1, len(lengths) + 1))


@pytest.mark.parametrize("method", ["concat", "best_fit"])
@pytest.mark.slow
def test_packing_after_a_mix_and_a_map_keeps_the_promise(method):
    sources = {"a": documents([3, 17, 0, 5] * 9), "b": documents([2, 4] * 9, 100)}
    mapped = plait.mix(sources).shuffle().repeat().map(lambda row: {"input_ids": np.array(row["input_ids"], np.int32)})
    check(mapped.pack(6, method=method, boundaries=True), 24, lanes=2, worlds=(3, 8), count=5)


def test_uneven_shards_filtered_and_packed_give_equal_steps(tmp_path):
    for name, count in ("a", 100), ("b", 10):
        (tmp_path / f"{name}.jsonl").write_text("".join(f'{{"text": "{name} {i}"}}\n' for i in range(count)))
    dataset = plait.read(tmp_path).shuffle().filter(lambda row: "7" not in row["text"]).tokenize("bytes").pack(16)
    assert run(loaders(dataset, 4, 2), 100) == run(loaders(dataset, 4, 1), 100)


def test_rows_that_cannot_be_packed_are_named():
    uneven = plait.from_rows({"input_ids": [[1], [2, 3]], "labels": [[1], [2]]})
    with pytest.raises(plait.DataError, match=r"row 2: 'input_ids' has 2 values and 'labels' has 1"):
        list(uneven.pack(2, columns=["input_ids", "labels"]))
    for bad in None, [1, None]:
        with pytest.raises(plait.DataError, match="row 3: 'input_ids' must be a list of numbers"):
            list(plait.from_rows({"input_ids": [[1], [2], bad]}).pack(2))
    with pytest.raises(plait.DataError, match="row 1: 'input_ids' must be a list of numbers"):
        list(uneven.map(lambda row: {"input_ids": "text"}).pack(2))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda rows: rows.pack(0), "length"),
        (lambda rows: rows.pack(4, method="bestfit"), "Did you mean 'best_fit'"),
        (lambda rows: rows.pack(4, overflow="wrap"), "overflow"),
        (lambda rows: rows.pack(4, columns=["id"]), "lists of numbers"),
        (lambda rows: rows.select_columns("id").pack(4), "tokenize first"),
        (lambda rows: rows.pack(4).pack(8), "packed already"),
        (lambda rows: plait.from_rows({"input_ids": np.ones((1, 2), np.uint8)}).pack(4, pad_id=300), "cannot hold"),
    ],
)
def test_wrong_arguments_are_refused_at_once(build, message):
    with pytest.raises(plait.ConfigError, match=message):
        build(documents([3]))


def test_grouping_by_length_wastes_under_10_percent_and_stays_shuffled():
    lengths = np.random.default_rng(0).lognormal(4, 0.8, 6000).clip(1, 999).astype(int).tolist()
    loader = plait.Loader(documents(lengths).shuffle().group_by_length(), 16, collate=plait.Pad(0))
    assert len(loader) == 375
    batches = list(loader)
    widths = [batch["input_ids"].shape[1] for batch in batches]
    assert sorted(column(batches)) == list(range(6000))
    assert 1 - sum(lengths) / (16 * sum(widths)) < 0.1
    assert loader.stats()["padded"]["tokens"] == 16 * sum(widths) - sum(lengths)
    assert 0.4 < np.mean(np.diff(widths) > 0) < 0.6


@pytest.mark.slow
def test_grouping_by_length_keeps_the_promise():
    dataset = documents([1, 9, 4, 2, 7] * 21).shuffle()
    assert sorted(column(check(dataset.group_by_length(batches=3), 24))) == list(range(105))
    check(dataset.repeat().group_by_length(batches=3), 24, lanes=4)
