import copy
import json
import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch
from checker import check, documents
from hypothesis import given
from hypothesis import strategies as st

import plait
from plait import Pad

FORMATS = ["python", "numpy", "torch", "arrow"]


def in_format(columns, format):
    if format == "arrow":
        return pa.table(columns)
    if format == "python":
        return copy.deepcopy(columns)
    convert = np.array if format == "numpy" else torch.from_numpy
    dtypes = {name: np.array([value for row in rows for value in row] or [0]).dtype for name, rows in columns.items()}
    return {name: [convert(np.array(row, dtypes[name])) for row in rows] for name, rows in columns.items()}


def plain(batch):
    if isinstance(batch, pa.Table):
        return batch.to_pydict()
    return {name: each.tolist() if hasattr(each, "tolist") else each for name, each in batch.items()}


@pytest.mark.parametrize("format", FORMATS)
@given(
    rows=st.lists(st.lists(st.integers(0, 5), max_size=9), min_size=1, max_size=5).filter(any),
    side=st.sampled_from(["left", "right"]),
    options=st.fixed_dictionaries({}, optional={"multiple": st.integers(1, 8)})
    | st.fixed_dictionaries({"length": st.integers(1, 10), "truncate": st.sampled_from(["left", "right"])}),
)
@pytest.mark.slow
def test_every_format_is_padded_and_counted_as_a_plain_loop_would(format, rows, side, options):
    multiple = options.get("multiple", 1)
    width = options.get("length", -(-max(map(len, rows)) // multiple) * multiple)
    kept = [row[-width:] if options.get("truncate") == "left" else row[:width] for row in rows]

    def padded(convert, value):
        pairs = [([convert(each) for each in row], [value] * (width - len(row))) for row in kept]
        return [row + fill if side == "right" else fill + row for row, fill in pairs]

    halves = [[each / 2 for each in row] for row in rows]
    batch = in_format({"input_ids": rows, "labels": rows, "logprobs": halves}, format)
    pad = Pad(3, side=side, **options)
    assert plain(pad(batch)) == {
        "input_ids": padded(int, 3),
        "labels": padded(int, -100),
        "logprobs": padded(lambda each: each / 2, 0.0),
        "attention_mask": padded(lambda _: 1, 0),
    }
    real = sum(map(len, kept))
    assert pad.counts(batch) == (width * len(rows) - real, sum(map(len, rows)) - real)


@pytest.mark.parametrize("format", FORMATS)
def test_a_loader_gives_padded_batches_in_its_own_format(format):
    kinds = {"python": list, "numpy": np.ndarray, "arrow": pa.ChunkedArray}
    kind = kinds.get(format) or torch.Tensor
    others = {"text": ["a", "bc"], "score": [0.5, 1.5], "tags": [["x"], []], "turns": [[{"n": 1}], []]}
    rows = plait.from_rows({"input_ids": [[5], [6, 7, 8]], **others})
    [batch] = plait.Loader(rows, 2, format=format, collate=Pad(0))
    [unpadded] = plait.Loader(rows, 2, format=format)
    assert type(batch["input_ids"]) is type(batch["attention_mask"]) is kind
    assert plain(batch)["input_ids"] == [[5, 0, 0], [6, 7, 8]]
    assert all(repr(batch[name]) == repr(unpadded[name]) for name in ("text", "score") if format != "arrow")
    assert {name: len(plain(batch)[name][1]) for name in ("tags", "turns")} == {"tags": 0, "turns": 0}
    assert format != "arrow" or batch.select(list(others)) == unpadded.select(list(others))


def test_stats_count_the_tokens_padded_and_cut_in_batches_that_were_handed_over():
    with plait.Loader(documents([1, 6]).repeat(), 2, collate=Pad(0, length=4, truncate="right")) as loader:
        for _ in range(5):
            next(iter(loader))
        stats = loader.stats()
    assert (stats["padded"]["tokens"], stats["dropped"]["tokens"]) == (5 * 3, 5 * 2)


def test_batches_of_a_fixed_length_are_the_same_on_any_world_size_and_after_a_resume():
    data = documents([row % 7 for row in range(50)]).shuffle()
    batches = check(data, 24, collate=Pad(0, length=4, truncate="left"))
    assert [{len(row) for row in batch["attention_mask"]} for batch in batches] == [{4}] * 3


def test_a_pad_id_equal_to_eos_hides_no_real_eos():
    batch = Pad(2)({"input_ids": [[7, 2], [7, 8, 2]], "labels": [[7, 2], [7, 8, 2]]})
    assert batch["attention_mask"] == [[1, 1, 0], [1, 1, 1]]
    assert batch["labels"] == [[7, 2, -100], [7, 8, 2]]


def test_masks_and_positions_in_the_batch_are_kept_and_padded_with_zero():
    names = ["attention_mask", "loss_mask", "position_ids", "token_type_ids"]
    batch = Pad(9)({name: [[1], [0, 1]] for name in ["input_ids", *names]})
    assert batch == {"input_ids": [[1, 9], [0, 1]]} | {name: [[1, 0], [0, 1]] for name in names}


def test_labels_and_masks_follow_the_settings_of_their_own_input_ids():
    names = ["chosen_input_ids", "chosen_labels", "chosen_loss_mask", "other_input_ids", "other_labels"]
    pad = Pad(0, side={"chosen_input_ids": "left"}, length={"chosen_input_ids": 3})
    assert {name: rows[0] for name, rows in pad({name: [[1], [1, 1]] for name in names}).items()} == {
        "chosen_input_ids": [0, 0, 1],
        "chosen_labels": [-100, -100, 1],
        "chosen_loss_mask": [0, 0, 1],
        "chosen_attention_mask": [0, 0, 1],
        "other_input_ids": [1, 0],
        "other_labels": [1, -100],
        "other_attention_mask": [1, 0],
    }


def test_hugging_faces_other_masks_are_padded_as_masks_beside_their_tokens():
    names = ["input_ids", "assistant_masks", "special_tokens_mask", "query", "query_mask"]
    batch = Pad(9, side={"input_ids": "left"})({name: [[0], [0, 0]] for name in names})
    assert [batch[name][0] for name in names] == [[9, 0], [0, 0], [1, 0], [0, 9], [0, 0]]
    batch = Pad(9, side={"input_ids": "left"})({name: [[1], [1, 1]] for name in names})
    assert (batch["assistant_masks"][0], batch["query_mask"][0]) == ([0, 1], [1, 0])


def test_each_column_can_have_its_own_value_or_be_left_alone():
    pad = Pad(values={"ids": 7, "rewards": -1.5, "spans": None}, mask=False)
    batch = {"ids": [[1], [2, 3]], "rewards": [[], [1.0]], "spans": [[4], [5, 6]], "labels": [0, 1]}
    assert pad(batch) == batch | {"ids": [[1, 7], [2, 3]], "rewards": [[-1.5], [1.0]]}


def test_labels_of_another_length_are_counted_as_tokens_of_their_own():
    pad = Pad(0, length=3, truncate="right")
    assert pad.counts({"input_ids": [[1], [1, 1, 1]], "labels": [[1] * 5, [1, 1]]}) == (2 + 1, 2)


def test_rectangles_pass_through_unless_they_hold_tokens():
    batch = {"input_ids": np.ones((2, 3), np.int32), "embedding": np.ones((2, 3))}
    padded = Pad(0, multiple=4)(batch)
    assert padded["input_ids"].tolist() == [[1, 1, 1, 0]] * 2
    assert padded["embedding"] is batch["embedding"]


def test_dtypes_are_kept_and_widen_only_where_the_pad_value_does_not_fit():
    dtypes = {"input_ids": "uint16", "labels": "uint16", "entropies": "float16", "flags": "bool"}
    batch = Pad(0)({name: [np.ones(1, dtype), np.ones(2, dtype)] for name, dtype in dtypes.items()})
    assert {name: batch[name].dtype.name for name in dtypes} == dtypes | {"labels": "int64"}
    assert batch["labels"].tolist() == [[1, -100], [1, 1]]


def test_bfloat16_tensors_stay_bfloat16():
    row = torch.tensor([0.1, 3e30], dtype=torch.bfloat16)
    padded = Pad()({"values": [row[:1], row]})["values"]
    assert padded.dtype == torch.bfloat16 and padded.tolist() == [[row[0].item(), 0], row.tolist()]


def test_a_slice_of_a_chunked_table_is_padded_rightly():
    table = pa.concat_tables([pa.table({"ids": [[9, 9, 9], [1]]}), pa.table({"ids": [[2, 3]]})])
    assert Pad(0)(table[1:])["ids"].to_pylist() == [[1, 0], [2, 3]]
    assert Pad(0)(table[1:2])["ids"].to_pylist() == [[1]]


@pytest.mark.parametrize("format", FORMATS)
def test_a_ranks_empty_part_has_the_same_columns(format):
    rows = plait.from_rows({"id": [0], "text": ["a"], "input_ids": [[5, 6]]})
    options = {"world_size": 2, "last": "keep", "format": format, "collate": Pad(0, length=4)}
    batches = [next(iter(plait.Loader(rows, 2, rank=rank, **options))) for rank in range(2)]
    empty, full = sorted(batches, key=lambda batch: len(batch["id"]))
    assert plain(empty) == {name: [] for name in plain(full)}
    if format == "arrow":
        assert empty.schema == full.schema
    elif format != "python":
        assert empty["input_ids"].shape == empty["attention_mask"].shape == (0, 4)
        assert empty["input_ids"].dtype == (torch if format == "torch" else np).int64


def test_the_callers_batch_is_not_modified():
    batch = {"input_ids": [[1], [2, 3]]}
    padded = Pad(0)(batch)
    padded["input_ids"][1][0] = 9
    assert batch == {"input_ids": [[1], [2, 3]]}


def test_pad_is_plain_data():
    pad = Pad(**json.loads('{"pad_id": 0, "side": {"query": "left"}, "values": {"spans": null}}'))
    assert pickle.loads(pickle.dumps(pad)) == pad != Pad(0)


@pytest.mark.parametrize("format", FORMATS)
def test_a_row_over_the_length_is_an_error_unless_truncation_is_asked_for(format):
    with pytest.raises(plait.DataError, match=r"Row 1 .* 3 values in 'input_ids'.* truncate="):
        Pad(0, length=2)(in_format({"input_ids": [[1], [1, 2, 3]]}, format))


@pytest.mark.parametrize("format", ["python", "arrow"])
@pytest.mark.parametrize("rows", [[[1], None], [[1], [2, None]]])
def test_missing_values_are_an_error(format, rows):
    with pytest.raises(plait.DataError, match="'input_ids' has a missing value"):
        Pad(0)(in_format({"input_ids": rows}, format))


@pytest.mark.parametrize(
    ("pad", "batch", "message"),
    [
        (Pad(), {"input_ids": [[1]]}, "needs a pad_id for 'input_ids'"),
        (Pad(0, side={"querry": "left"}), {"query": [[1]]}, "Did you mean 'query'"),
        (Pad(0, length={"text": 4}), {"text": ["a"]}, "not flat lists of numbers"),
        (Pad(values={"ids": 0.5}), {"ids": [[1]]}, "cannot be padded with 0.5"),
        (Pad(0), {"text": ["a"]}, "Tokenize first"),
        (Pad(0), [{"input_ids": [1]}], "dict of columns"),
    ],
)
def test_settings_that_do_not_fit_the_batch_are_refused(pad, batch, message):
    with pytest.raises(plait.ConfigError, match=message):
        pad(batch)


@pytest.mark.parametrize(
    "options",
    [
        {"pad_id": "0"},
        {"values": 0},
        {"values": {"a": "0"}},
        {"side": "center"},
        {"side": None},
        {"side": {"a": "top"}},
        {"length": 0},
        {"multiple": 1.5},
        {"length": 10, "multiple": 8},
        {"length": {"a": 10}, "multiple": 8},
        {"truncate": "right"},
        {"length": 4, "truncate": True},
        {"length": {"a": 4}, "truncate": {"b": "left"}},
        {"mask": "yes"},
    ],
)
def test_wrong_arguments_are_refused_at_once(options):
    with pytest.raises(plait.ConfigError):
        Pad(**options)


@pytest.mark.parametrize("library", [np, torch], ids=["numpy", "torch"])
def test_an_empty_row_or_a_plain_list_leaves_token_ids_whole_numbers(library):
    make = library.asarray
    for first in (make([]), [], [3]):
        batch = Pad(7)({"input_ids": [first, make([1, 2]), first]})
        assert batch["input_ids"].dtype == make([1]).dtype
        assert batch["input_ids"].tolist()[:2] == [[*first, 7, 7][:2], [1, 2]]
        assert batch["attention_mask"].sum() == 2 + 2 * len(first)


def test_no_gradient_is_lost_silently():
    with pytest.raises(plait.ConfigError, match="'logprobs' would be cut off from its gradient"):
        Pad()({"logprobs": [torch.ones(1), torch.ones(2, requires_grad=True)]})


@pytest.mark.parametrize(
    "name", ["rewards", "advantages", "returns", "value_preds", "rm_scores", "weights", "logprobs"]
)
def test_amounts_that_happen_to_be_whole_numbers_get_0_and_no_mask(name):
    padded = plait.Pad(151643)({"reward_input_ids": [[5], [5, 6]], name: [[1], [1, 0, 1]]})
    assert padded == {
        "reward_input_ids": [[5, 151643], [5, 6]],
        name: [[1, 0, 0], [1, 0, 1]],
        "reward_attention_mask": [[1, 0], [1, 1]],
    }


@pytest.mark.parametrize("query", ["query", "query_ids", "query_input_ids", "query_tensors"])
def test_a_column_follows_the_one_that_it_is_named_after(query):
    batch = {"query_logprobs": [[0.1], [0.2, 0.3, 0.4]], query: [[1], [2, 3, 4]], "query_kl": [[], [0.5]]}
    batch |= {"response": [[5], [6, 7]], "response_logprobs": [[0.6], [0.7, 0.8]]}
    padded = plait.Pad(9, side={query: "left"}, length={query: 2}, truncate={query: "left"}, mask=False)(batch)
    assert padded == {
        "query_logprobs": [[0, 0.1], [0.3, 0.4]],
        query: [[9, 1], [3, 4]],
        "query_kl": [[0], [0.5]],  # it has no value for each token, so it takes only the side
        "response": [[5, 9], [6, 7]],
        "response_logprobs": [[0.6, 0], [0.7, 0.8]],
    }


@pytest.mark.parametrize("name", ["audio", "input_values"])
def test_waveforms_get_a_mask(name):
    padded = plait.Pad(0)({name: [np.ones(3, "f4"), np.zeros(1, "f4")], "input_ids": [[1], [2]]})
    assert padded[f"{name}_mask"].tolist() == [[1, 1, 1], [1, 0, 0]]


def test_recordings_of_two_rates_are_not_made_one_array():
    batch = {"audio": [np.ones(3, "f4"), np.ones(9, "f4")], "audio_sample_rate": np.array([16_000, 48_000])}
    with pytest.raises(plait.DataError, match=r"16,000 Hz and at 48,000 .* sample_rate"):
        plait.Pad()(batch)
    assert plait.Pad()({**batch, "audio_sample_rate": [8000, 8000]})["audio"].shape == (2, 9)


def test_the_mask_and_the_settings_go_with_the_axis_that_varies():
    mels = [np.arange(1.0, 7).reshape(2, 3), np.full((2, 1), 7.0)]
    padded = plait.Pad(side={"mel": "left"}, multiple=4)({"mel": mels})
    assert padded["mel"].tolist() == [[[0, 1, 2, 3], [0, 4, 5, 6]], [[0, 0, 0, 7], [0, 0, 0, 7]]]
    assert padded["mel_mask"].tolist() == [[0, 1, 1, 1], [0, 0, 0, 1]]

    pictures = plait.Pad(values={"x": 0})({"x": [np.ones((3, 1, 2)), np.ones((3, 2, 1))]})
    assert pictures["x"][:, 0].tolist() == [[[1, 1], [0, 0]], [[1, 0], [1, 0]]]
    assert pictures["x_mask"].tolist() == [[1, 0], [1, 1]]


def test_where_no_axis_varies_a_length_needs_the_axis_named():
    batch = {"mel": [np.ones((80, 100))]}
    with pytest.raises(plait.ConfigError, match=r"axis=\{'mel': 0\} or -1"):
        plait.Pad(length={"mel": 3000})(batch)
    padded = plait.Pad(length=3000, axis={"mel": -1})(batch)
    assert (padded["mel"].shape, padded["mel_mask"].shape, padded["mel_mask"].sum()) == ((1, 80, 3000), (1, 3000), 100)
    with pytest.raises(plait.ConfigError, match="no axis of 'mel'"):
        plait.Pad(axis={"mel": 2})(batch)


@pytest.mark.parametrize("columns", [["input_ids", "position_ids", "segment_ids"], ["input_ids", "position_ids"]])
@pytest.mark.parametrize("format", ["numpy", "python", "arrow"])
def test_packed_rows_with_boundaries_get_no_mask(format, columns):
    packed = plait.from_rows({"input_ids": [[1, 2], [3]]}).pack(4, method="best_fit").select_columns(columns)
    [batch] = plait.Loader(packed, 1, format=format, collate=plait.Pad(0))
    assert (batch.column_names if format == "arrow" else list(batch)) == columns + ["use_cache"] * (format != "arrow")


def test_rows_with_positions_of_their_own_keep_their_mask():
    padded = plait.Pad(0, side="left")({"input_ids": [[1], [2, 3]], "position_ids": [[0], [0, 1]]})
    assert padded["attention_mask"] == [[0, 1], [1, 1]] and plait.Pad(0)(padded) == padded
