"""map, filter, and the steps on columns."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from checker import check, column, documents, numbered

import plait


@pytest.fixture
def lines(tmp_path):
    """500 rows, with row n on line n + 2."""
    path = tmp_path / "rows.jsonl"
    path.write_text("\n" + "".join(f'{{"id": {number}, "text": "row {number}"}}\n' for number in range(500)))
    return plait.read(path)


def test_the_dict_returned_is_the_new_row():
    dataset = numbered(60).shuffle().map(lambda row: {"double": 2 * row["id"]})
    assert sorted(column(check(dataset, 24), "double")) == list(range(0, 120, 2))
    assert dataset.schema == pa.schema({"double": pa.int64()})


def test_a_batched_map_gives_the_rows_of_a_plain_one():
    rows = numbered(3000).shuffle().repeat()
    batched = rows.map(lambda batch: {"id": np.array(batch["id"]) + 1}, batched=True)
    assert check(batched, 24) == check(rows.map(lambda row: {"id": row["id"] + 1}), 24, worlds=())
    assert list(numbered(3000).map(dict, batched=True)) == list(numbered(3000))


def test_the_generator_is_keyed_by_seed_epoch_and_row():
    def draw(row, rng):
        return {**row, "draws": [*row.get("draws", []), int(rng.integers(2**62))]}

    def draws(dataset, epoch=0, **options):
        loader = plait.Loader(dataset, 8, format="python", **options)
        loader.set_epoch(epoch)
        batches = list(loader)
        return sorted(zip(column(batches), map(tuple, column(batches, "draws")), strict=True))

    dataset = numbered(24).map(draw, with_rng=True)
    check(dataset.shuffle().repeat(), 24)
    assert draws(dataset) == draws(dataset.shuffle())
    assert len({*draws(dataset), *draws(dataset, seed=1), *draws(dataset, epoch=1)}) == 72
    assert len(set(draws(dataset.repeat(2)))) == 48
    assert all(first != second for _, (first, second) in draws(dataset.map(draw, with_rng=True)))

    def draw_all(batch, rngs):
        return {**batch, "draws": [[int(rng.integers(2**62))] for rng in rngs]}

    assert draws(numbered(24).map(draw_all, batched=True, with_rng=True)) == draws(dataset)


def test_columns_that_pass_through_a_map_keep_their_types():
    table = pa.table(
        {"x": np.float32([0.1, np.nan]), "n": np.int8([1, 2]), "ids": pa.array([[1], []], pa.list_(pa.int32()))}
    )
    assert plait.from_rows(table).map(dict).schema == table.schema
    (batch,) = plait.Loader(plait.from_rows(table).map(lambda row: {"x": row["x"] / 3, "n": row["n"] * 1000}), 2)
    assert (batch["x"].dtype, batch["n"].tolist()) == (np.float64, [1000, 2000])


def test_a_map_after_pack_still_gives_matrices():
    def shift(row):
        return {"input_ids": row["input_ids"][:-1], "labels": row["input_ids"][1:]}

    (batch,) = plait.Loader(documents([10]).pack(5).map(shift), 2)
    assert batch["input_ids"].shape == batch["labels"].shape == (2, 4)


def test_a_map_may_return_any_objects():
    marker = object()
    dataset = numbered(2).map(
        lambda row: {"image": np.ones((2, 3), np.uint8), "any": marker, "meta": {str(row["id"]): 1}}
    )
    (batch,) = plait.Loader(dataset, 2)
    assert (batch["image"].shape, batch["image"].dtype) == ((2, 2, 3), np.uint8)
    assert (batch["any"], batch["meta"]) == ([marker, marker], [{"0": 1}, {"1": 1}])


def test_a_batch_s_types_do_not_depend_on_its_neighbours():
    dataset = numbered(64).map(lambda row: {"x": 0.5 if row["id"] == 40 else row["id"]})
    kinds = [batch["x"].dtype.kind for batch in plait.Loader(dataset, 4)]
    assert kinds == ["i"] * 10 + ["f"] + ["i"] * 5


@pytest.mark.parametrize("test", [lambda row: row["id"] % 3 and "truthy", pc.field("id") / 3 * 3 != pc.field("id")])
@pytest.mark.slow
def test_filter_keeps_the_rows_that_pass(test):
    dataset = numbered(90).filter(test)
    assert column(check(dataset, 24)) == [number for number in range(90) if number % 3]
    check(dataset.shuffle().repeat(), 24)
    loader = plait.Loader(dataset, 7)
    list(loader)
    assert loader.stats()["dropped"]["filtered_rows"] == 30


@pytest.mark.parametrize("error", [ValueError("no good"), StopIteration()])
@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("step", ["map", "batched", "filter"])
def test_a_function_s_error_names_the_file_and_line_and_loses_no_batch(lines, step, prefetch, error):
    def fail(row):
        if 333 in np.atleast_1d(row["id"]):
            raise error
        return row

    dataset = lines.filter(fail) if step == "filter" else lines.map(fail, batched=step == "batched")
    loader = plait.Loader(dataset, 10, prefetch=prefetch)
    batches, rows = iter(loader), []
    for _ in range(2):  # asking again raises again, and does not end quietly
        with pytest.raises(plait.PlaitError, match=r"rows\.jsonl, line 335: \w+\(fail\) failed") as caught:
            for batch in batches:
                rows += batch["id"].tolist()
        assert caught.value.__cause__ is error
    assert rows == list(range(330))
    assert loader.state_dict()["step"] == 33


def test_an_error_that_happens_only_once_is_not_hidden():
    errors = [OSError("once")]

    def flaky(row):
        if row["id"] == 300 and errors:
            raise errors.pop()
        return row

    with pytest.raises(plait.PlaitError, match=r"row 301.*once"):
        list(plait.Loader(numbered(320).map(flaky), 4))


def test_an_error_after_pack_names_where_the_row_starts(lines):
    with pytest.raises(plait.PlaitError, match=r"packed row that starts in .*rows\.jsonl, line 2"):
        list(lines.tokenize("bytes").pack(64).map(lambda row: 1 / 0))


def test_an_expression_s_error_names_the_row(lines):
    with pytest.raises(plait.PlaitError, match=r"line 102: .*divide by zero"):
        list(lines.filter(pc.scalar(1) / (pc.field("id") - 100) == 0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fn": lambda row: None}, "line 2: .* gave NoneType, not a dict"),
        ({"fn": lambda row: {"b" if row["id"] == 7 else "a": 1}}, r"line 9: .* gave the keys \['b'\]"),
        ({"fn": lambda batch: {"id": batch["id"][1:]}, "batched": True}, "use filter"),
        ({"fn": lambda batch: {"id": 1}, "batched": True}, "one int"),
    ],
)
def test_a_map_must_give_one_row_for_each_row(lines, options, message):
    with pytest.raises(plait.DataError, match=message):
        list(lines.map(**options))


@pytest.mark.parametrize(
    "dataset",
    [
        numbered(0).repeat(),
        numbered(9).shuffle().filter(lambda row: False).repeat(),
        numbered(9).shuffle().repeat().filter(lambda row: False),
        documents([0, 0, 1]).take(2).repeat().pack(4),
        documents([9]).repeat().pack(4, method="best_fit", overflow="drop"),
        documents([3]).pack(4).repeat(),
    ],
)
def test_a_repeated_lane_that_gives_nothing_raises_and_never_spins(dataset):
    with pytest.raises(plait.DataError, match=r"no rows|given nothing"):
        next(iter(plait.Loader(dataset, 4)))


@pytest.mark.slow
def test_a_filter_that_keeps_one_row_in_a_thousand_is_not_mistaken_for_that():
    rare = numbered(1000).shuffle().filter(pc.field("id") == 7).repeat()
    assert column(plait.Loader(rare, 16, steps=2)) == [7] * 32


@pytest.mark.slow
def test_a_long_dry_stretch_of_an_iterable_is_not_mistaken_for_that_either():
    rows = plait.from_iterable(lambda: ({"id": number} for number in range(130_000))).repeat()
    assert rows.filter(pc.field("id") > 125_000).head(1) == [{"id": 125_001}]


def test_a_function_may_reuse_its_dict():
    result = {}
    assert column(plait.Loader(numbered(8).map(lambda row: result.update(row) or result), 4)) == list(range(8))


def test_an_expression_tests_each_row_by_its_own_values():
    def row_of(row):
        number = row["id"]
        return {
            "id": number,
            "x": {300: 2.5, 301: None}.get(number, 3),
            "tag": None if number % 50 else "a",
            "any": row,
        }

    rows = numbered(400).map(row_of).map(lambda row: {**row, "any": object()})
    assert [row["id"] for row in rows.filter(pc.field("x") / 2 > 1)] == [300]
    assert len(list(rows.filter(pc.starts_with(pc.field("tag"), "a")))) == 8
    views = plait.from_rows({"text": pa.array(["a", "b"], pa.string_view())})
    assert list(views.filter(pc.field("text") == "b")) == [{"text": "b"}]


def test_empty_documents_from_a_map_do_not_change_the_tokens_type():
    rows = numbered(60).map(lambda row: {"input_ids": np.arange(4, dtype=np.int32) if row["id"] % 7 > 1 else []})
    assert {batch["input_ids"].dtype for batch in plait.Loader(rows.pack(3), 2)} == {np.dtype(np.int32)}


def test_columns_are_selected_and_renamed(lines):
    dataset = lines.rename_columns({"id": "text", "text": "id"}).select_columns(["id"])
    assert check(dataset, 24)[0]["id"][:2] == ["row 0", "row 1"]
    assert dataset.schema.names == ["id"]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda rows: rows.select_columns(["txet"]), "Did you mean 'text'"),
        (lambda rows: rows.select_columns([]), "one or more"),
        (lambda rows: rows.rename_columns({"id": "text"}), "one name"),
        (lambda rows: rows.rename_columns({"absent": "x"}), "needs a column"),
        (lambda rows: rows.tokenize("bytes", column="absent"), r"needs a column 'absent'. .* with column=\."),
        (lambda rows: rows.map("upper"), "function"),
        (lambda rows: rows.map(dict, batched=1), "True or False"),
        (lambda rows: rows.filter("id > 3"), "Arrow expression"),
        (lambda rows: rows.filter(pc.field("idd") > 3), "Did you mean 'id'"),
        (lambda rows: rows.filter(pc.field("text") > 3), "does not fit"),
        (lambda rows: rows.tokenize("bytes", column="id"), "needs text"),
        (lambda rows: rows.shuffle(window=0), "window"),
        (lambda rows: rows.shuffle_buffer(0.5), "size"),
        (lambda rows: rows.repeat(-1), "times"),
        (lambda rows: rows.repeat().repeat(2), "endless"),
        (lambda rows: rows.take(-1), "n must"),
        (lambda rows: rows.map(dict).select_columns("absent").head(1), "needs a column"),
    ],
)
def test_wrong_arguments_are_refused(lines, build, message):
    with pytest.raises(plait.ConfigError, match=message):
        build(lines)


def test_text_that_is_not_utf8_is_named_wherever_it_is_first_needed(tmp_path):
    pq.write_table(pa.table({"text": pa.array([b"a", b"b", b"\xff"]).view(pa.string())}), tmp_path / "a.parquet")
    rows = plait.read(tmp_path)
    readers = [rows, rows.map(dict), rows.map(dict, batched=True), rows.filter(bool), plait.Loader(rows, 2)]
    for reader in readers:
        with pytest.raises(plait.DataError, match=r"a\.parquet, row 3: .*not UTF-8"):
            list(reader)


def test_a_dataset_describes_itself(lines):
    dataset = plait.mix({"web": lines.shuffle().repeat().tokenize("bytes").pack(8)})
    assert all(word in dataset.explain() for word in ("web: 100%", "rows.jsonl", "500 rows", "pack(8)", "streaming"))
    assert dataset.schema == pa.schema({"input_ids": pa.list_(pa.int32(), 8)})
    assert lines.head(2) == [{"id": 0, "text": "row 0"}, {"id": 1, "text": "row 1"}]
    assert (len(lines.repeat(3)), lines.head(0)) == (1500, [])
    for unknown in dataset, lines.filter(bool):
        with pytest.raises(TypeError):
            len(unknown)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_every_batch_before_text_that_is_not_utf8_is_handed_over(tmp_path, prefetch):
    texts = pa.array([b"\xff" if row == 5001 else b"a" for row in range(6000)]).view(pa.string())
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet", row_group_size=700)
    loader = plait.Loader(plait.read(tmp_path), 2, prefetch=prefetch)
    with pytest.raises(plait.DataError, match=r"a\.parquet, row 5,?002: .*not UTF-8"):
        list(loader)
    assert loader.step == 2500


def test_a_bad_document_is_named_after_megabytes_of_text_in_its_batch(tmp_path):
    texts = pa.array([b"\xff" if row == 60 else b"a" * 100_000 for row in range(64)]).view(pa.string())
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet")
    with pytest.raises(plait.DataError, match=r"a\.parquet, row 61: .*not UTF-8"):
        list(plait.Loader(plait.read(tmp_path).tokenize("bytes"), 64))
