import datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from checker import check, column, documents, numbered
from support.files import batches

import plait

FRACTIONS = {"train": 0.8, "val": 0.15, "test": 0.05}


def ids(dataset, **options):
    return sorted(column(batches(dataset, **options)))


def test_parts_are_disjoint_complete_and_of_about_their_sizes():
    parts = {name: ids(part) for name, part in numbered(20_000).split(FRACTIONS).items()}
    assert list(parts) == list(FRACTIONS)
    assert sorted(row for part in parts.values() for row in part) == list(range(20_000))
    assert {name: len(part) / 20_000 for name, part in parts.items()} == pytest.approx(FRACTIONS, abs=0.01)


def test_a_row_keeps_its_part_whatever_the_seed_the_order_and_the_steps_before():
    data, odd = numbered(2000), lambda row: row["id"] % 2
    val = [row for row in ids(data.split(FRACTIONS)["val"]) if row % 2]
    backwards = dict(reversed(FRACTIONS.items()))
    assert ids(data.shuffle().filter(odd).split(backwards)["val"], seed=5) == val
    assert ids(data.filter(odd).index().split(FRACTIONS)["val"].index().shuffle(), seed=6) == val


def test_equal_keys_stay_together_whatever_type_holds_them():
    def val(keys):
        return ids(plait.from_rows({"id": range(len(keys)), "key": keys}).split(FRACTIONS, key="key")["val"])

    numbers = [row % 300 - 150 for row in range(900)]
    found = val(numbers)
    assert 60 < len(found) < 240 and found == sorted(
        row % 300 + 300 * k for row in found if row < 300 for k in range(3)
    )
    for same in pa.array(numbers, pa.int16()), list(map(float, numbers)), list(map(Decimal, numbers)):
        assert val(same) == found
    assert [row for row in val([*numbers, None]) if row < 900] == found
    texts = list(map(str, numbers))
    assert val(texts) == val(pa.array(texts).dictionary_encode()) == val([text.encode() for text in texts]) != found
    for kind in (lambda n: [n, 1], lambda n: n + 0.5, lambda n: datetime.date.fromordinal(700_000 + n)):
        found = val(list(map(kind, numbers)))
        assert 60 < len(found) < 240 and len(found) == 3 * len({row % 300 for row in found})


@pytest.mark.parametrize("indexed", [False, True])
def test_a_part_can_be_split_again(indexed):
    train = numbered(10_000).split({"train": 0.5, "val": 0.5})["train"]
    assert 2300 < len(ids((train.index() if indexed else train).split({"a": 0.5, "b": 0.5})["b"])) < 2700


def test_it_keeps_the_promise_and_an_index_makes_it_indexed():
    val = numbered(500).shuffle().split(FRACTIONS, key="id")["val"]
    check(val.repeat(), 8)
    assert sorted(column(check(val.index(), 8, count=20))) == ids(val) and len(val.index()) == len(ids(val))


def test_the_state_knows_the_fractions():
    state = plait.Loader(numbered(50).split({"a": 0.9, "b": 0.1})["a"], 4).state_dict()
    with pytest.raises(plait.StateError, match=r"split\(a of a=0.9, b=0.1\)"):
        plait.Loader(numbered(50).split({"a": 0.8, "b": 0.2})["a"], 4).load_state_dict(state)


@pytest.mark.parametrize(
    ("fractions", "key", "message"),
    [
        ({"val": 0.01}, None, "add up to 0.01"),
        ({}, None, "add up to 0"),
        ([0.5, 0.5], None, "takes a dict"),
        ({"a": 1.5, "b": -0.5}, None, "takes a dict"),
        ({"a": 1}, "di", "Did you mean 'id'|Choose from: 'id'"),
    ],
)
def test_wrong_arguments_are_refused(fractions, key, message):
    with pytest.raises(plait.ConfigError, match=message):
        numbered(5).split(fractions, key=key)


def test_packed_rows_and_keys_without_a_hash_are_refused():
    with pytest.raises(plait.ConfigError, match="before pack"):
        documents([5, 5]).pack(2).split(FRACTIONS)
    with pytest.raises(plait.DataError, match="row 1: cannot split by"):
        plait.from_rows({"key": [{"a": 1}]}).split(FRACTIONS, key="key")["val"].head()


def test_a_recipe_names_its_part(tmp_path):
    (tmp_path / "recipe.yaml").write_text(
        "source: {from_rows: {id: [0, 1, 2, 3, 4, 5, 6, 7]}}\nglobal_batch_size: 8\nformat: python\n"
        "steps: [{split: {fractions: {a: 0.5, b: 0.5}, part: b, key: id}}, index]"
    )
    assert column(plait.load(tmp_path / "recipe.yaml")) == ids(numbered(8).split({"a": 0.5, "b": 0.5}, key="id")["b"])
