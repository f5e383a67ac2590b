import dataclasses
from collections import OrderedDict, defaultdict, namedtuple
from functools import partial
from types import MappingProxyType

import numpy as np
import pyarrow as pa
import pytest
import tokenizers
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import plait
from plait import microbatches

Pair = namedtuple("Pair", "a b")


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    a: object
    b: object


def ragged(*lengths):
    return {"input_ids": [[row] * length for row, length in enumerate(lengths)]}


@pytest.mark.parametrize(
    "make",
    [
        lambda a, b: {"a": a, "b": b},
        lambda a, b: OrderedDict(a=a, b=b),
        lambda a, b: defaultdict(list, a=a, b=b),
        lambda a, b: MappingProxyType({"a": a, "b": b}),
        lambda a, b: (a, b),
        lambda a, b: [a, b],
        lambda a, b: a,
        lambda a, b: b,
        lambda a, b: {"a": a, "b": tuple(b)},
        lambda a, b: {"deep": Slotted({"pair": Pair(a, None)}, (a, b)), "name": "abcdefgh", "rate": 0.5},
        lambda a, b: {"a": a, "scale": np.array(2.0), "options": {"mode": "train"}},
        Pair,
        Slotted,
    ],
)
def test_eight_rows_by_three_give_three_three_two_of_the_batchs_own_type(make):
    a, b = np.arange(16).reshape(8, 2), list("stuvwxyz")
    batch = make(a, b)
    expected = [make(a[start : start + 3], b[start : start + 3]) for start in (0, 3, 6)]
    assert repr(list(microbatches(batch, 3))) == repr(expected)
    assert repr(batch) == repr(make(a, b))


@pytest.mark.parametrize("make", [pa.table, pa.record_batch])
def test_arrow_batches_are_cut_and_weighed(make):
    table = make({"labels": [[1, -100], [1, 1, 1], [1]], "_valid": [True, True, False]})
    parts = microbatches(table, 1, count=4)
    assert list(parts)[:3] == [table[:1], table[1:2], table[2:]]
    assert parts[3].to_pydict() == {"labels": [[1, -100]], "_valid": [False]}
    assert parts.weights() == [0.25, 0.75, 0, 0]


def test_a_dataclasss_post_init_does_not_run_again():
    @dataclasses.dataclass
    class Scaled:
        rewards: np.ndarray

        def __post_init__(self):
            self.rewards = self.rewards * 10

    assert [part.rewards.tolist() for part in microbatches(Scaled(np.arange(3)), 2)] == [[0, 10], [20]]


def test_a_batch_encoding_keeps_its_type_and_each_rows_offsets():
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({"_": 0, "a": 1, "b": 2}, "_"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="_")
    batch = tokenizer(["a", "a b", "b b a"], padding=True, return_tensors="pt")
    first, second = microbatches(batch, max_tokens=6)
    assert type(second) is transformers.BatchEncoding
    assert (second.input_ids.tolist(), second.tokens(0)) == ([[2, 2, 1]], ["b", "b", "a"])
    assert (len(first.input_ids), len(batch.input_ids), len(batch.encodings)) == (2, 3, 3)


def test_columns_of_unequal_length_are_named():
    with pytest.raises(plait.PlaitError, match=r"'ids' has 4, 'extra\.rewards' has 3"):
        microbatches({"ids": np.zeros(4), "extra": {"rewards": [1, 2, 3]}}, 2)


@given(
    lengths=st.lists(st.integers(0, 10), max_size=12),
    size=st.none() | st.integers(1, 5),
    max_tokens=st.integers(10, 30),
    extra=st.integers(0, 14),
)
@pytest.mark.slow
def test_no_row_is_lost_and_every_limit_holds(lengths, size, max_tokens, extra):
    batch = ragged(*lengths) | {"row": np.arange(len(lengths)), "_valid": np.ones(len(lengths), bool)}
    count = max(len(microbatches(batch, size, max_tokens=max_tokens)) + extra, 1)
    parts = microbatches(batch, size, max_tokens=max_tokens, count=count)
    assert len(parts) == count
    assert [row for part in parts for row in part["row"][part["_valid"]]] == list(range(len(lengths)))
    for part, targets in zip(parts, parts.targets, strict=True):
        assert min(len(lengths), 1) <= len(part["row"]) <= (size or 12)
        assert targets == sum(map(len, part["input_ids"])) * part["_valid"].all() <= max_tokens
    assert sum(parts.weights()) == pytest.approx(min(sum(lengths), 1))


def test_a_token_budget_is_filled_and_counts_the_padding_that_is_there():
    def rows(batch, **options):
        return [len(part["input_ids"]) for part in microbatches(batch, max_tokens=20, **options)]

    batch = ragged(6, 4, 1, 5, 5, 10)
    padded = plait.Pad(0)(batch)
    assert rows(batch) == rows(padded, padding=False) == [4, 2]
    assert rows(batch, padding=True) == [3, 2, 1]
    for each in padded, pa.table(padded), {name: torch.tensor(values) for name, values in padded.items()}:
        assert rows(each) == rows(each, padding=True) == [2, 2, 2]


@given(
    ranks=st.lists(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 6)), min_size=1, max_size=12), max_size=3),
    size=st.none() | st.integers(1, 5),
    max_tokens=st.integers(15, 60),
    is_padded=st.booleans(),
)
def test_every_rank_has_as_many_parts_and_each_fits_once_it_is_padded(ranks, size, max_tokens, is_padded):
    pad, names = plait.Pad(0), ("chosen_input_ids", "rejected_input_ids")
    cut = partial(microbatches, size=size, max_tokens=max_tokens, padding=None if is_padded else True)
    batches = []
    for pairs in ranks:
        ids = {name: [np.ones(pair[side], int) for pair in pairs] for side, name in enumerate(names)}
        batch = {**ids, "row": np.arange(len(pairs)), "_valid": np.ones(len(pairs), bool)}
        batches.append(pad(batch) if is_padded else batch)
    for batch in batches:
        parts = cut(batch, count=(count := max(len(cut(each)) for each in batches)))
        assert len(parts) == count
        assert [row for part in parts for row in part["row"][part["_valid"]]] == batch["row"].tolist()
        for part in parts if is_padded else map(pad, parts):
            assert sum(part[name].size for name in names) <= max_tokens and len(part["row"]) <= (size or 12)


def test_a_token_budget_adds_up_several_columns():
    pairs = {"chosen": ragged(3, 3, 3), "rejected": ragged(2, 2, 2)}
    assert microbatches(pairs, max_tokens=10).targets == [10, 5]
    rollouts = {"query": [[1] * 3] * 3, "response": [[1] * 2] * 3}
    parts = microbatches(rollouts, max_tokens=10, tokens=["query", "response"], targets="response")
    assert parts.targets == [4, 2]


def test_a_row_over_the_budget_goes_alone_with_a_warning():
    with pytest.warns(UserWarning, match="longer than max_tokens=10"):
        assert microbatches(ragged(2, 30, 2, 2), max_tokens=10).targets == [2, 30, 4]


def test_ranks_with_unlike_lengths_make_the_same_number_of_microbatches():
    ranks = [ragged(90, 90, 90), ragged(10)]
    count = max(len(microbatches(batch, max_tokens=100)) for batch in ranks)
    long, short = (microbatches(batch, max_tokens=100, count=count) for batch in ranks)
    assert long.weights(total=280, world_size=1) == [90 / 280] * 3
    assert short.weights(total=280, world_size=1) == [10 / 280, 0, 0]
    assert list(short) == [ragged(10)] * 3


def test_a_count_without_a_token_budget_cuts_evenly():
    assert microbatches(np.arange(9), count=4).targets == [2, 2, 2, 3]
    assert microbatches(np.arange(8), 3, count=4).targets == [2, 2, 2, 2]
    assert microbatches(np.arange(2), count=4).targets == [1, 1, 0, 0]
    assert [len(part) for part in microbatches(np.arange(0), count=2)] == [0, 0]


@pytest.mark.parametrize(
    ("batch", "options"),
    [
        ({"labels": np.array([[-100] * 6 + [1] * 2, [0] * 8])}, {}),
        ({"labels": [[-100, 1, 1], [1] * 9]}, {"shift": True}),
        ({"labels": [np.full(2, 156, np.uint8), np.full(8, 156, np.uint8)]}, {}),
        ({"attention_mask": np.tri(8)[[1, 7]]}, {}),
        ({"labels": [1, 1], "loss_mask": [[0, 1, 1], [1] * 8]}, {"targets": "loss_mask"}),
    ],
)
def test_two_and_eight_target_tokens_weigh_a_fifth_and_four_fifths(batch, options):
    assert microbatches(batch, 1, **options).weights() == [0.2, 0.8]


def test_a_batch_without_tokens_is_weighed_by_rows_and_one_without_targets_weighs_nothing():
    assert microbatches({"pixels": np.zeros((4, 9))}, 3).weights() == [0.75, 0.25]
    assert microbatches({"labels": np.full((2, 3), -100)}, 1).weights() == [0, 0]


@pytest.mark.parametrize("world_size", [1, 2, 4])
@pytest.mark.parametrize("limit", [{"size": 1}, {"size": 3}, {"max_tokens": 14}])
@pytest.mark.slow
def test_the_accumulated_gradient_equals_the_whole_batchs(world_size, limit):
    torch.manual_seed(0)
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, **shape))
    ids = [torch.randint(20, (length,)).tolist() for length in (12, 2, 7, 3, 9)]
    labels = [[-100] * prompt + row[prompt:] for row, prompt in zip(ids, (0, 0, 5, 3, 1), strict=True)]
    data = plait.from_rows({"input_ids": ids, "labels": labels})

    def batch_of(size, **options):
        [batch] = plait.Loader(data, size, format="torch", collate=plait.Pad(0), **options)
        return batch

    def gradient(weighted):
        model.zero_grad()
        for part, weight in weighted:
            if "_valid" in part:
                part["labels"] = part["labels"].masked_fill(~part.pop("_valid")[:, None], -100)
            (model(**part).loss * weight).backward()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    batches = [batch_of(8, rank=rank, world_size=world_size, last="pad") for rank in range(world_size)]
    count = max(len(microbatches(batch, **limit)) for batch in batches) + 1
    ranks = [microbatches(batch, **limit, count=count, shift=True) for batch in batches]
    total = sum(sum(parts.targets) for parts in ranks)
    gradients = [
        gradient(zip(parts, parts.weights(total=total, world_size=world_size), strict=True)) for parts in ranks
    ]
    assert total == 11 + 1 + 2 + 0 + 8
    torch.testing.assert_close(torch.stack(gradients).mean(0), gradient([(batch_of(5), 1)]), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "size, max_tokens or count"),
        ({"size": 0}, "size"),
        ({"max_tokens": 2.5}, "max_tokens"),
        ({"count": -1}, "count"),
        ({"size": 1, "shift": 1}, "shift"),
        ({"size": 1, "count": 2}, "needs 3 micro-batches"),
        ({"max_tokens": 5}, "pass tokens="),
        ({"size": 1, "targets": "reponse"}, "Did you mean 'response'"),
    ],
)
def test_wrong_arguments_are_refused_at_once(options, message):
    with pytest.raises(plait.ConfigError, match=message):
        microbatches({"response": [[1], [2], [3]]}, **options)


@pytest.mark.parametrize("batch", [None, "text", {"rate": 0.5}])
def test_a_batch_without_columns_is_refused(batch):
    with pytest.raises(plait.ConfigError, match="no column"):
        microbatches(batch, 2)


@pytest.mark.parametrize(("total", "world_size"), [(9, None), (None, 2), (4, 2), (9, 0)])
def test_weights_refuse_a_total_that_cannot_be_right(total, world_size):
    with pytest.raises(plait.ConfigError):
        microbatches(ragged(2, 3), 1).weights(total=total, world_size=world_size)


@pytest.mark.parametrize("column", [["one", "two"], [90, 90], np.array([90, 90]), pa.array([90, 90])])
def test_texts_and_lengths_are_not_counted_as_one_token_each(column):
    with pytest.raises(plait.ConfigError, match="'x' has one value a row"):
        microbatches({"x": column}, max_tokens=100, tokens="x")


def test_shift_is_not_ignored_where_there_are_no_tokens():
    with pytest.raises(plait.ConfigError, match="pass targets="):
        microbatches({"response": [[1, 2], [3]]}, 1, shift=True)


def test_printing_shows_the_parts():
    assert repr(microbatches({"a": [1, 2, 3]}, 2)) == "Microbatches([{'a': [1, 2]}, {'a': [3]}])"
