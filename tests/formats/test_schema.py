"""One schema for a source, known before the first batch."""

import pyarrow as pa
import pytest
from support.files import rows, write

import plait

WIDENING = [
    ([None, "a"], pa.string()),
    ([1, 2.5], pa.float64()),
    ([[], [{"a": 1}]], pa.list_(pa.struct({"a": pa.int64()}))),
    ([[None], [None, 2]], pa.list_(pa.int64())),
    ([None, {"a": [1]}], pa.struct({"a": pa.list_(pa.int64())})),
]


@pytest.mark.parametrize(("values", "type"), WIDENING)
@pytest.mark.parametrize("kinds", [("jsonl", "jsonl"), ("parquet", "arrow"), ("json", "parquet"), ("arrow", "jsonl")])
def test_types_widen_across_shards(tmp_path, values, type, kinds):
    for index, (value, kind) in enumerate(zip(values, kinds, strict=True)):
        write(tmp_path / f"{index}.{kind}", [{"x": value}])
    assert plait.read(tmp_path).schema == pa.schema({"x": type})
    assert rows(tmp_path) == [{"x": value} for value in values]


@pytest.mark.parametrize(("values", "type"), WIDENING)
def test_types_widen_far_down_a_file(tmp_path, values, type):
    expected = [{"x": values[0]}] * 2500 + [{"x": values[1]}]
    data = plait.read(write(tmp_path / "a.jsonl", expected))
    assert (data.schema, list(data)) == (pa.schema({"x": type}), expected)


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "arrow"])
def test_columns_and_fields_may_be_added_or_in_another_order(tmp_path, kind):
    write(tmp_path / f"1.{kind}", [{"a": 1, "meta": [{"x": 1, "y": "y"}]}])
    write(tmp_path / f"2.{kind}", [{"b": "b", "meta": [{"z": True, "x": 0.5}], "a": 2}])
    (table,) = plait.Loader(plait.read(tmp_path), 2, format="arrow")
    assert [row["b"] for row in rows(tmp_path)] == [None, "b"]
    assert table.to_pylist() == [
        {"a": 1, "meta": [{"x": 1.0, "y": "y", "z": None}], "b": None},
        {"a": 2, "meta": [{"x": 0.5, "y": None, "z": True}], "b": "b"},
    ]
    assert rows(tmp_path, columns=["b"]) == [{"b": None}, {"b": "b"}]


def test_declared_types_join_without_loss(tmp_path):
    first = {"n": pa.array([2**64 - 1], pa.uint64()), "s": pa.array(["a"]).dictionary_encode()}
    write(tmp_path / "1.arrow", pa.table(first))
    write(tmp_path / "2.arrow", pa.table({"n": pa.array([-1], pa.int8()), "s": pa.array(["b"], pa.large_string())}))
    assert rows(tmp_path) == [{"n": 2**64 - 1, "s": "a"}, {"n": -1, "s": "b"}]


@pytest.mark.parametrize("gap", [1, 2500])
@pytest.mark.parametrize(("first", "second"), [("a", 1), (True, 1), ({"y": 1}, [1]), (2**53 + 1, 0.5), ([1], "a")])
def test_a_clash_names_the_column_and_both_places_only_if_it_is_read(tmp_path, first, second, gap):
    values = [None, first, *[None] * gap, second]
    file = write(tmp_path / "a.jsonl", [{"id": i, "x": x} for i, x in enumerate(values)])
    with pytest.raises(plait.DataError, match=rf"'x' is .*a\.jsonl, line 2 but .*a\.jsonl, line {gap + 3}\."):
        plait.read(file, on_error="skip")
    assert rows(file, columns=["id"]) == [{"id": i} for i in range(len(values))]


def test_a_clash_between_shards_names_both(tmp_path):
    write(tmp_path / "1.parquet", [{"id": 0, "x": "a"}])
    write(tmp_path / "2.jsonl", [{"id": 1}, {"id": 2, "x": 1}])
    with pytest.raises(plait.DataError, match=r"'x' is string in .*1\.parquet but an integer in .*2\.jsonl, line 2"):
        plait.read(tmp_path)
    assert len(rows(tmp_path, columns="id")) == 3


def test_a_declared_integer_is_never_rounded_to_a_float(tmp_path):
    write(tmp_path / "1.parquet", [{"x": 2**53 + 1}])
    write(tmp_path / "2.parquet", [{"x": 0.5}])
    with pytest.raises(plait.DataError, match=r"1\.parquet: column 'x'.* without loss"):
        rows(tmp_path)


def test_an_object_used_as_a_map_is_json_valued(tmp_path):
    counts = [{"id": i, "counts": {f"{i} {j}": j for j in range(100)}} for i in range(300)]
    data = plait.read(write(tmp_path / "a.jsonl", counts))
    assert data.schema.field("counts").type == pa.json_() and list(data) == counts


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet", "feather"])
def test_columns_come_in_the_order_asked_for(tmp_path, kind):
    path = write(tmp_path / f"a.{kind}", [{"a": "x", "b": "y", "text": "z"}])
    assert [list(row.items()) for row in rows(path, columns=["text", "a"])] == [[("text", "z"), ("a", "x")]]
    with pytest.raises(plait.ConfigError, match="Did you mean 'text'"):
        plait.read(path, columns=["txet"])
