import numpy as np
import pyarrow as pa
import pytest

import plait

FORMATS = ["numpy", "python", "arrow", pytest.param("torch", marks=pytest.mark.slow)]
IDS = [[5, 6, 7], [], [8], [9, 10]]
JOINED = {
    "input_ids": [[5, 6, 7, 8, 9, 10]],
    "labels": [[-100, 6, 7, -100, -100, 10]],
    "position_ids": [[0, 1, 2, 0, 0, 1]],
    "cu_seq_lens_q": [0, 3, 4, 6],
    "cu_seq_lens_k": [0, 3, 4, 6],
    "max_length_q": 3,
    "max_length_k": 3,
}


def plain(batch):
    """Python's values, in the shapes that the other formats have."""
    if isinstance(batch, pa.Table):
        [row] = batch.to_pylist()
        return {name: [row[name]] if pa.types.is_fixed_size_list(batch[name].type) else row[name] for name in row}
    return {name: listed(value) for name, value in batch.items() if name != "use_cache"}


def listed(value):
    return [listed(each) for each in value] if isinstance(value, list) else getattr(value, "tolist", lambda: value)()


def flattened(data, size, format, **options):
    return [plain(batch) for batch in plait.Loader(data, size, format=format, collate=plait.Flatten(), **options)]


@pytest.mark.parametrize("format", FORMATS)
def test_per_token_columns_are_joined_and_the_others_pass_through(format):
    others = {"text": list("abcd"), "score": [1.5, 2, 3, 4], "tags": [[1], [2, 3], [], [4]]}
    data = plait.from_rows({"input_ids": IDS, "weights": [[0.5, 1, 2], [], [3], [4, 5]], **others})
    assert flattened(data, 4, format) == [{**JOINED, "weights": [[0.5, 1, 2, 3, 4, 5]], **others}]


@pytest.mark.slow
@pytest.mark.parametrize(("format", "tensors"), [("numpy", "np"), ("torch", "pt")])
@pytest.mark.parametrize("labelled", [False, True])
def test_keys_values_and_types_are_those_of_transformers(format, tensors, labelled):
    from transformers import DataCollatorWithFlattening

    random = np.random.default_rng(0)
    rows = [{"input_ids": random.integers(0, 60_000, size, np.uint16)} for size in random.integers(0, 9, 60)]
    rows = [{**row, "labels": row["input_ids"] // 2} for row in rows] if labelled else rows
    theirs = DataCollatorWithFlattening(return_tensors=tensors, return_flash_attn_kwargs=True)
    batches = list(plait.Loader(plait.from_rows(rows), 6, format=format, collate=plait.Flatten()))
    assert len(batches) == 10
    for step, ours in enumerate(batches):
        wanted = theirs(rows[6 * step : 6 * step + 6])
        assert plain(ours) == plain(wanted) and ours["use_cache"] is False
        for name, value in wanted.items():
            assert (type(ours[name]), getattr(ours[name], "dtype", 0)) == (type(value), getattr(value, "dtype", 0))


@pytest.mark.parametrize("format", FORMATS)
def test_packed_rows_keep_their_documents_and_labels_and_their_padding_has_no_loss(format):
    documents = plait.from_rows({"input_ids": [[1, 2, 3], [4, 5], [6, 7, 8]]})
    [batch] = flattened(documents.pack(5, boundaries=True, pad_id=0), 2, format)
    assert batch["input_ids"] == [[1, 2, 3, 4, 5, 6, 7, 8, 0, 0]]
    assert batch["labels"] == [[-100, 2, 3, -100, 5, -100, 7, 8, -100, -100]]
    assert (batch["cu_seq_lens_q"], batch["max_length_q"]) == ([0, 3, 5, 8, 10], 3)
    assert batch["segment_ids"] == [[1, 1, 1, 2, 2, 1, 1, 1, 0, 0]]
    [batch] = flattened(documents.pack(5, boundaries=True, pad_id=0, labels="next"), 2, format)
    assert batch["labels"] == [[2, 3, -100, 5, -100, 7, 8, -100, -100, -100]]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("packed", [False, True])
def test_the_rows_that_pad_the_last_batch_have_no_loss(format, packed):
    data = plait.from_rows({"input_ids": [[1, 2]] * 4, "labels": [[-100, 2]] * 4})
    data = data.pack(2, columns=["input_ids", "labels"], boundaries=True) if packed else data
    last = flattened(data, 3, format, last="pad")[-1]
    assert (last["labels"], last["_valid"]) == ([[-100, 2, -100, -100, -100, -100]], [True, False, False])


@pytest.mark.parametrize("format", FORMATS)
def test_an_empty_part_and_empty_documents_give_a_row_of_no_tokens(format):
    nothing = {name: 0 if "max" in name else [0] if "cu" in name else [[]] for name in JOINED}
    data = plait.from_rows({"input_ids": [[], [1, 2], [3]], "text": list("abc"), "score": [1, 2, 3]})
    first, last = plait.Loader(data, 2, format=format, collate=plait.Flatten(), rank=0, world_size=2, last="keep")
    assert plain(first) == {**nothing, "text": ["a"], "score": [1]}
    assert plain(last) == {**nothing, "text": [], "score": []}
    assert type(first["input_ids"]) is type(last["input_ids"])


def test_a_padded_batch_loses_its_padding_and_its_mask():
    for side in "left", "right":
        assert plain(plait.Flatten()(plait.Pad(0, side=side)({"input_ids": list(map(np.int32, IDS))}))) == JOINED


def test_the_given_batch_is_not_changed():
    batch = {"input_ids": np.array([[1, 2]]), "labels": np.array([[1, 2]]), "position_ids": [[0, 1]], "_valid": [False]}
    assert plait.Flatten()(batch)["labels"].tolist() == [[-100, -100]]
    assert batch["labels"].tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("batch", "error", "message"),
    [
        ({"text": ["a"]}, plait.ConfigError, "Tokenize first"),
        ([{"input_ids": [1]}], plait.ConfigError, "Flatten takes a dict"),
        ({"input_ids": [[0.5]]}, plait.ConfigError, "list of integers"),
        ({"input_ids": [[1, 2]], "labels": [1]}, plait.ConfigError, "'labels' to be a flat list"),
        ({"input_ids": [[1, 2], [3]], "labels": [[1], [2, 3]]}, plait.DataError, r"'labels'.*\[1, 2\].*\[2, 1\]"),
        ({"input_ids": [[1], None]}, plait.DataError, "missing value, which cannot be joined"),
        (JOINED, plait.ConfigError, "only once"),
    ],
)
def test_what_cannot_be_joined_is_refused(batch, error, message):
    with pytest.raises(error, match=message):
        plait.Flatten()(batch)


def test_a_loader_refuses_the_class_and_packed_rows_without_boundaries():
    data = plait.from_rows({"input_ids": IDS})
    with pytest.raises(plait.ConfigError, match=r"plait\.Flatten\(\)"):
        plait.Loader(data, 2, collate=plait.Flatten)
    with pytest.raises(plait.ConfigError, match="boundaries=True"):
        plait.Loader(data.pack(4), 2, collate=plait.Flatten())


def test_a_recipe_can_flatten(tmp_path):
    (tmp_path / "ids.jsonl").write_text("".join(f'{{"input_ids": {ids}}}\n' for ids in IDS))
    (tmp_path / "recipe.yaml").write_text("global_batch_size: 4\nsource: {path: ids.jsonl}\ncollate: flatten")
    assert list(map(plain, plait.load(tmp_path / "recipe.yaml"))) == [JOINED]


def test_micro_batches_are_cut_before_they_are_flattened():
    parts = plait.microbatches({"input_ids": IDS}, max_tokens=3, shift=True)
    assert [int(np.not_equal(plait.Flatten()(part)["labels"], -100).sum()) for part in parts] == parts.targets == [2, 1]
    with pytest.raises(plait.DataError, match="then flatten each part"):
        plait.microbatches(JOINED, 1)


@pytest.mark.slow
def test_it_goes_to_a_device_also_as_an_empty_part():
    collate = plait.torch.to_device("meta", collate=plait.Flatten())
    data = plait.from_rows({"input_ids": [[2, 3], [1], [4]]})
    batches = list(plait.Loader(data, 2, format="torch", collate=collate, rank=0, world_size=2, last="keep"))
    assert [(tuple(batch["labels"].shape), batch["max_length_q"]) for batch in batches] == [((1, 2), 2), ((1, 0), 0)]
    assert {batch[name].device.type for batch in batches for name in JOINED if "max" not in name} == {"meta"}
