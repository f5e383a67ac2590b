"""JSON-valued columns, and `format_options`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from checker import check
from support.caches import contents
from support.files import batches, rows, state_of, write

import plait

JSON = pa.json_()
SAMPLE = Path(__file__).parents[1] / "samples" / "cache-v2"
ANSWERS = [{"id": 0, "answer": 12}, {"id": 1, "answer": "12"}, {"id": 2, "answer": [1.0]}, {"id": 3, "answer": None}]


def same(a, b):
    """Unlike ==, it tells 3 from 3.0, True from 1, and one order of keys from another."""
    return json.dumps(a) == json.dumps(b)


@pytest.mark.parametrize("where", ["jsonl", "json", "blocks", "files", "from_rows"])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"when": "noon", "a": None}, {"b": 3, "when": 12}),
        ([{"content": "Hi"}], [{"content": [{"text": "Hi"}]}]),
        ({"on": 0.5}, {"on": True}),
        ({"n": 0.5}, {"n": 2**60}),
        ({"n": 1}, {"n": 10**40}),
        ([1], ["one"]),
    ],
)
def test_a_nested_value_whose_type_differs_makes_its_column_json_valued(first, second, where, tmp_path):
    given = [{"value": first}] * (1500 if where == "blocks" else 1) + [{"value": None}, {"value": second}]
    if where == "from_rows":
        data = plait.from_rows(given)
    elif where == "files":
        data = plait.read([write(tmp_path / "a.jsonl", given[:2]), write(tmp_path / "b.json", given[2:])])
    else:
        data = plait.read(write(tmp_path / ("a.json" if where == "json" else "a.jsonl"), given))
    assert data.schema == pa.schema({"value": JSON})
    assert same(list(data), given) and same(list(data.map(dict).cache(tmp_path / "cache")), given)


def test_parquet_files_and_mixes_join_clashing_structs_as_json(tmp_path):
    given = [{"call": {"when": "noon"}}, {"call": {"when": 12}}]
    paths = [write(tmp_path / f"{index}.parquet", [row]) for index, row in enumerate(given)]
    mixed = plait.mix({path.stem: plait.read(path) for path in paths})
    assert plait.read(paths).schema == mixed.schema == pa.schema({"call": JSON})
    assert rows(paths) == given == sorted(mixed, key=str)


def test_a_functions_results_that_clash_between_shards_are_cached(tmp_path):
    data = plait.from_rows({"id": range(600)}).map(lambda row: {"call": {"b": None, "a": row["id"] < 256 or "late"}})
    assert same(list(data.cache(tmp_path)), list(data))


@pytest.mark.parametrize("where", ["a.jsonl", "a.json", "from_rows"])
def test_python_gets_objects_as_written_and_arrow_gets_one_type(where, tmp_path):
    given = [{"n": 1, "v": {"a": 0.5, "b": "x"}}, {"n": None, "v": {"c": None, "a": 3}}, {"n": 2, "v": None}]
    filled = [{"a": 0.5, "b": "x", "c": None}, {"c": None, "a": 3, "b": None}, None]
    served = [{**row, "v": each} for row, each in zip(given, filled, strict=True)]
    typed = [{"a": 0.5, "b": "x", "c": None}, {"a": 3.0, "b": None, "c": None}, None]
    source = plait.from_rows(given) if where == "from_rows" else plait.read(write(tmp_path / where, given))
    assert source.schema.field("v").type == pa.struct({"a": pa.float64(), "b": pa.string(), "c": pa.null()})
    for data in source, source.map(dict), source.filter(bool), source.cache(tmp_path / "cache"):
        assert same(list(data), served) and data.schema == source.schema
        assert same(next(iter(plait.Loader(data, 3)))["v"], filled)
        tables = list(plait.Loader(data, 1, format="arrow"))
        assert same(pa.concat_tables(tables)["v"].to_pylist(), typed)
        assert same(list(data.filter(pc.field("v", "a") / 2 == 1.5)), served[1:2])
        assert same(list(data.filter(pc.field("v", "b").is_null())), served[1:])


@pytest.mark.parametrize("where", ["a.jsonl", "from_rows"])
def test_a_missing_key_is_none_at_any_depth_but_not_within_a_list(where, tmp_path):
    given = [{"v": {"in": {"a": 1}, "all": [{"a": 1}, {"b": 2}]}}, {"v": {"in": {"b": 2}}}, {"v": {}}]
    source = plait.from_rows(given) if where == "from_rows" else plait.read(write(tmp_path / where, given))
    assert [row["v"] for row in source] == [
        {"in": {"a": 1, "b": None}, "all": [{"a": 1}, {"b": 2}]},
        {"in": {"a": None, "b": 2}, "all": None},
        {"in": None, "all": None},
    ]


def test_numpys_true_in_a_list_of_integers_stays_true():
    assert same(list(plait.from_rows({"a": [[1, 2], [3, np.True_]]})), [{"a": [1, 2]}, {"a": [3, True]}])


def test_structs_keep_their_nulls_through_a_function_and_a_cache(tmp_path):
    given = [{"v": {"a": 1, "b": None}}, {"v": {"a": None, "b": "x"}}]
    assert list(plait.read(write(tmp_path / "a.parquet", given)).map(dict).cache(tmp_path / "cache")) == given


@pytest.mark.parametrize("suffix", ["jsonl", "json"])
def test_a_column_whose_own_type_differs_offers_the_option_that_reads_it(suffix, tmp_path):
    given = [{**row, "größe": row["id"] or "small"} for row in ANSWERS]
    path = write(tmp_path / f"a.{suffix}", given)
    for options in None, {"json": ["größe"]}:
        with pytest.raises(plait.DataError, match=r"'answer' is an integer in .*, line \d+ but a string in") as error:
            plait.read(path, format_options=options)
        offered = json.loads(str(error.value).partition("format_options=")[2].rstrip("."))
        assert same(rows(path, format_options=offered), given)


def test_the_option_is_not_offered_where_it_would_not_help(tmp_path):
    paths = [write(tmp_path / "a.jsonl", ANSWERS[:1]), write(tmp_path / "b.parquet", ANSWERS[1:2])]
    with pytest.raises(plait.DataError, match=r"leave 'answer' out with columns=\.$"):
        plait.read(paths)


def test_json_valued_columns_pass_through_steps_and_batches(tmp_path):
    data = plait.read(write(tmp_path / "a.jsonl", ANSWERS * 24), format_options={"json": ["answer"]})
    wanted = [row["answer"] for row in ANSWERS]
    for format in "python", "numpy":
        assert same(next(iter(plait.Loader(data, 4, format=format)))["answer"], wanted)
    table = next(iter(plait.Loader(data, 4, format="arrow")))
    assert table["answer"].type == JSON and table["answer"].to_pylist() == ["12", '"12"', "[1.0]", None]
    assert same(data.filter(pc.field("answer").is_valid()).head(4), [*ANSWERS[:3], ANSWERS[0]])
    for batch in check(data.shuffle().filter(lambda row: row["id"]), 24, count=2):
        assert same(batch["answer"], [wanted[id] for id in batch["id"]])


def test_a_json_valued_column_that_a_function_has_fixed_can_be_packed(tmp_path):
    data = plait.read(write(tmp_path / "a.jsonl", [{"input_ids": [1, "2"]}, {"input_ids": [3, 4]}]))
    fixed = data.map(lambda row: {"input_ids": list(map(int, row["input_ids"]))})
    assert batches(fixed.pack(4), 1) == batches(fixed.cache(tmp_path / "a").pack(4), 1)
    assert batches(fixed.pack(4), 1) == [{"input_ids": [[1, 2, 3, 4]]}]


def test_text_that_is_not_json_in_arrows_json_type_names_its_row(tmp_path):
    path = write(tmp_path / "a.parquet", pa.table({"v": pa.array(["1", "{cut"], JSON)}))
    for data in plait.read(path), plait.read(path).map(dict):
        with pytest.raises(plait.DataError, match=r"a.parquet, row 2: .*not valid JSON"):
            batches(data, 2)


def test_options_are_part_of_the_fingerprint_and_of_a_saved_catalog(tmp_path):
    path, options = write(tmp_path / "a.jsonl", [{"v": 3}, {"v": 0.5}]), {"json": ["v"]}
    declared = plait.read(path, format_options=options)
    assert state_of(plait.read(path, format_options={})) == state_of(plait.read(path))
    with pytest.raises(plait.StateError):
        plait.Loader(declared, 8).load_state_dict(state_of(plait.read(path)))
    declared.save_catalog(tmp_path / "a.catalog")
    assert same(rows(path, catalog=tmp_path / "a.catalog"), [{"v": 3}, {"v": 0.5}])


def test_a_recipe_gives_options(tmp_path):
    data = plait.read(write(tmp_path / "a.jsonl", ANSWERS), format_options={"json": ["answer"]})
    text = "global_batch_size: 4\nformat: python\nsource: {path: a.jsonl, format_options: {json: [answer]}}"
    with plait.load(write(tmp_path / "recipe.yaml", text)) as loader:
        assert list(loader) == batches(data, 4)


@pytest.mark.parametrize(
    ("suffix", "options", "message"),
    [
        ("jsonl", {"jsn": ["id"]}, "has no option 'jsn'. Did you mean 'json'?"),
        ("json", {"json": ["answr"]}, "there is no column 'answr'. Did you mean 'answer'?"),
        ("jsonl", {"json": True}, "must be one or more different column names"),
        ("jsonl", ["json"], "format_options must be a dict"),
        ("parquet", {"json": ["id"]}, "is read as parquet, which has no option 'json'"),
    ],
)
def test_a_wrong_option_is_refused(suffix, options, message, tmp_path):
    with pytest.raises(plait.ConfigError, match=message):
        plait.read(write(tmp_path / f"a.{suffix}", ANSWERS[:1]), format_options=options)


def sample_pipeline():
    chats = []
    for arguments in {"level": 0.7, "city": "A"}, {"city": "B", "level": 3}, {"city": None}, {}:
        calls = [{"type": "function", "function": {"name": "set", "arguments": arguments}}]
        chats.append([{"role": "user", "content": "Go."}, {"role": "assistant", "content": "", "tool_calls": calls}])
    return plait.from_rows({"id": range(4), "messages": chats})


def test_the_saved_sample_of_format_2_still_opens(tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "sample")
    assert list(sample_pipeline().cache(folder)) == list(sample_pipeline()) and contents(folder) == contents(SAMPLE)


def test_a_caches_file_of_texts_is_checked_and_written_again(tmp_path):
    sample_pipeline().cache(tmp_path)
    whole, texts = contents(tmp_path), tmp_path / "00000-0.written"
    texts.write_bytes(texts.read_bytes().replace(b"0.7", b"0.8"))
    with pytest.raises(plait.DataError, match=r"00000-0.written is damaged"):
        rows(tmp_path)
    texts.unlink()
    with pytest.raises(plait.DataError, match=r"00000-0.written is missing"):
        plait.read(tmp_path)
    with pytest.warns(UserWarning, match="again"):
        sample_pipeline().cache(tmp_path)
    assert contents(tmp_path) == whole


@pytest.mark.parametrize("order", [1, -1])
def test_a_bool_among_floats_is_never_made_a_float(order):
    values = [1.5, True][::order]
    with pytest.raises(plait.DataError, match="row 2: "):
        plait.from_rows({"a": values})
    for lists in [values], [[each] for each in values], [[values]]:
        assert repr([row["a"] for row in plait.from_rows({"a": lists})]) == repr(lists)
    (batch,) = plait.Loader(plait.from_rows({"i": [0, 1]}).map(lambda row: {"a": values[row["i"]]}), 2)
    assert repr(batch["a"]) == repr(values)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "values",
    [
        [np.True_, 2],
        [np.True_, np.float32(2)],
        [np.array(True), np.array(2.5)],
        [np.array([True]), [2]],
        [np.array([1]), np.array([True])],
        [np.array([True]), np.array([2.5])],
        [np.ones((2, 2), bool), np.ones((2, 2))],
        [np.ones((2, 2), bool), np.ones((3, 2))],
    ],
)
def test_numpys_bools_among_numbers_are_kept_or_refused(values, order, tmp_path):
    values = values[::order]
    mapped = plait.from_rows({"i": [0, 1]}).map(lambda row: {"a": values[row["i"]]})
    (batch,) = plait.Loader(mapped, 2)
    assert repr(batch["a"]) == repr(values)
    for refused in lambda: plait.from_rows({"a": values}), lambda: mapped.cache(tmp_path):
        with pytest.raises(plait.DataError, match="row 2: "):
            refused()


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("nest", [lambda x: {"x": x}, lambda x: [{"x": x}], lambda x: {"x": [2.5, x], "y": None}])
def test_a_bool_among_a_field_s_floats_stays_a_bool(tmp_path, nest, order):
    values = [nest(1.5), nest(True)][::order]
    mapped = plait.from_rows({"i": [0, 1]}).map(lambda row: {"a": values[row["i"]]})
    for data in plait.from_rows({"a": values}), mapped.cache(tmp_path):
        assert repr([row["a"] for row in data]) == repr(values)
