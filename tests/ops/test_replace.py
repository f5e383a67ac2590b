"""on_error="replace"."""

import warnings

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from checker import check, column, documents, loaders, numbered, resumed, run, saved

import plait

pytestmark = pytest.mark.filterwarnings("ignore:.*Another row takes its place")

BAD = {3, 7, 40}


def failing(bad=BAD):
    def fail(row):
        if bad.intersection(row["id"] if isinstance(row["id"], list) else [row["id"]]):
            raise ValueError("no good")
        return row

    return fail


def replacing(rows, bad=BAD, **options):
    return rows.map(failing(bad), on_error="replace", **options)


def assert_only_bad_rows_differ(got, plain, bad=BAD):
    assert bad & set(plain) and not bad & set(got)
    assert all(ours == theirs for ours, theirs in zip(got, plain, strict=True) if theirs not in bad)


@pytest.mark.parametrize(
    "rows",
    [
        numbered(50),
        numbered(50).shuffle().repeat(),
        numbered(60).shuffle().filter(lambda row: row["id"] % 3 != 2).repeat().shuffle_buffer(24),
        numbered(60).filter(lambda row: row["id"] % 3 != 2).index().shuffle(),
        plait.mix({"a": numbered(20).repeat(), "b": numbered(30, 20).repeat()}, label="from"),
        replacing(numbered(50), {1, 2, 4}).map(lambda row, rng: {**row, "x": rng.random()}, with_rng=True),
    ],
    ids=["finite", "repeated", "streaming", "index", "mix", "twice"],
)
@pytest.mark.slow
def test_only_failed_rows_change_and_alike_on_any_ranks_and_after_any_resume(rows):
    got = column(check(replacing(rows), 24, count=4))
    assert_only_bad_rows_differ(got, column(run(loaders(rows, 24, 1), 4)))


@pytest.mark.parametrize(
    "how", [{"threads": 3}, {"batched": True}, pytest.param({"processes": 2}, marks=pytest.mark.slow)]
)
def test_how_the_function_is_called_changes_no_stand_in(how):
    assert list(replacing(numbered(50), **how)) == list(replacing(numbered(50)))


@pytest.mark.slow
def test_a_bad_picture_s_whole_row_is_replaced():
    from support.media import flat, number_in

    rows = plait.from_rows({"id": range(50), "image": [b"?" if n in BAD else flat(n) for n in range(50)]}).shuffle()
    for size in None, 2:
        dataset = rows.decode_images("image", size=size, on_error="replace")
        batches = check(dataset, 24, worlds=(3,))
        assert list(map(number_in, column(batches, "image"))) == column(batches)
        assert_only_bad_rows_differ(column(batches), column(plait.Loader(rows, 24)))
    assert {batch["image"].shape for batch in plait.Loader(dataset, 5)} == {(5, 2, 2, 3)}


def test_the_pipeline_stays_indexed():
    dataset = replacing(numbered(50).shuffle())
    assert len(dataset) == 50 and "indexed" in dataset.explain()
    loader = plait.Loader(dataset.repeat(), 50)
    loader.seek(10**6)
    assert not BAD & set(next(iter(loader))["id"])


def test_a_stand_in_differs_with_the_seed_and_the_pass():
    rows = replacing(numbered(50).repeat(10), {3})
    first, second = (column(plait.Loader(rows, 50, seed=seed))[3::50] for seed in (0, 1))
    assert len(set(first)) > 5 and first != second


def test_a_stand_in_comes_from_the_same_source_range_split_and_filter():
    part = (
        numbered(3000).skip(990).take(100).split({"train": 0.5, "val": 0.5})["train"].filter(lambda row: row["id"] % 2)
    )
    allowed = {row["id"] for row in part}
    mixed = plait.mix(
        {"part": part.repeat(), "other": numbered(50, 5000).repeat()}, {"part": 1, "other": 1}, label="from"
    )
    rows = replacing(mixed, bad := {min(allowed), max(allowed)}).head(1500)
    assert [row["from"] for row in rows] == [row["from"] for row in mixed.head(1500)]
    assert {row["id"] for row in rows if row["from"] == "part"} == allowed - bad


@pytest.mark.parametrize("buffer", [1, 8])
def test_a_stand_in_is_never_an_excluded_row(buffer):
    def build(excluded):
        return replacing(numbered(6).exclude(rows={"from_rows": excluded}).repeat(), {3}).shuffle_buffer(buffer)

    ranks = loaders(build([0]), 5, 1)
    assert set(column(run(ranks, 21))) == {1, 2, 4, 5}
    assert set(column(check(build([0, 1, 2]), 5, count=6, worlds=(2,), state=saved(ranks)))) == {4, 5}


def test_a_stand_in_comes_from_the_same_block_unless_that_has_none(tmp_path):
    with pq.ParquetWriter(tmp_path / "a.parquet", pa.schema({"id": pa.int64()})) as writer:
        for ids in range(2), range(2, 2000), range(2000, 4000):
            writer.write_table(pa.table({"id": ids}))
    got = column(plait.Loader(replacing(plait.read(tmp_path), {0, 1, *range(3000, 3008)}), 500))
    assert min(got) > 1 and min(got[3000:3008]) >= 2000


def test_after_group_by_length_a_stand_in_is_as_long_as_the_row_that_failed(tmp_path):
    table = pa.table({"id": range(400), "input_ids": [[1] * (1 + n * 7 % 40) for n in range(400)]})
    pq.write_table(table, tmp_path / "a.parquet")
    for rows in plait.read(tmp_path).shuffle(), plait.read(tmp_path).filter(lambda row: row["id"] != 9).index():
        grouped = rows.group_by_length(batches=25).map(lambda row: {"id": row["id"], "n": len(row["input_ids"])})
        got, plain = check(replacing(grouped), 200, count=2, worlds=(2,)), run(loaders(grouped, 200, 1), 2)
        assert_only_bad_rows_differ(column(got), column(plain))
        assert column(got, "n") == column(plain, "n")


@pytest.mark.slow
def test_a_bad_recording_in_a_folder_is_replaced_by_the_nearest_in_duration(tmp_path):
    from support.media import recorded, tone

    lengths = [10 + n * 37 % 100 for n in range(100)]
    for n, length in enumerate(lengths):
        (tmp_path / f"{n}.wav").write_bytes(b"?" if n in BAD else recorded(tone(1)[:length]))
    lines = (f"{n}.wav,{n},{length}\n" for n, length in enumerate(lengths))
    (tmp_path / "metadata.csv").write_text("file_name,id,length\n" + "".join(lines))
    grouped = plait.read(tmp_path).group_by_length(column="length")
    got, plain = list(plait.Loader(grouped.decode_audio("audio", on_error="replace"), 4)), plait.Loader(grouped, 4)
    pairs = zip(column(got, "audio"), column(plain, "length"), strict=True)
    assert sorted(abs(len(samples) - length) for samples, length in pairs) == [0] * 97 + [1] * 3


def test_each_replacement_is_counted_traced_and_named_once(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(f'{{"id": {n}}}\n' for n in range(50)))
    loader = plait.Loader(replacing(plait.read(tmp_path).repeat(2)), 10)
    counts = []
    with pytest.warns(UserWarning) as caught:
        for batch in loader:
            assert [each["row"] for each in loader.trace()] == batch["id"].tolist()
            counts.append(loader.stats()["replaced_rows"])
    assert counts == [2, 2, 2, 2, 3, 5, 5, 5, 5, 6]
    assert [str(each.message).partition("a.jsonl, ")[2] for each in caught] == [
        f"line {n + 1}: map(fail) failed: ValueError: no good. Another row takes its place." for n in sorted(BAD)
    ]


def test_replacements_are_counted_through_a_pack_and_a_cache(tmp_path):
    rows = replacing(documents([6] * 50))
    for dataset in rows.pack(4), rows.cache(tmp_path / "kept"):
        list(loader := plait.Loader(dataset, 5))
        assert loader.stats()["replaced_rows"] == 3
    assert list(plait.read(tmp_path / "kept")) == list(rows)


@pytest.mark.parametrize(
    ("bad", "stops"),
    [(range(10), False), (range(11), True), (range(99, 4000, 100), False), (range(0, 4000, 50), True)],
    ids=["ten rows", "eleven rows", "1%", "2%"],
)
def test_it_raises_once_failures_pass_both_one_percent_and_ten_rows(bad, stops):
    loader = plait.Loader(replacing(numbered(4000).repeat(2), set(bad)), 4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if stops:
            with pytest.raises(plait.DataError, match=rf"row {bad[10] + 1}: .*no good.*11 failures.*1% and 10 rows"):
                list(loader)
            assert loader.step == bad[10] // 4
        else:
            assert len(list(loader)) == 2000 and loader.stats()["replaced_rows"] == 2 * len(bad)
    assert 8 <= len(caught) <= 11


def test_a_source_without_a_good_row_is_an_error():
    with pytest.raises(plait.DataError, match=r"row 1: .*no good.*No other row"):
        list(replacing(numbered(2), {0, 1}))


def test_a_run_that_stopped_at_a_bad_row_goes_on_with_replace():
    ranks = loaders(numbered(50).map(failing({40})), 8, 1)
    with pytest.raises(plait.PlaitError, match="row 41"):
        run(ranks, 6)
    dataset = replacing(numbered(50), {40})
    assert run(resumed(saved(ranks), dataset, 8, 2), 2) == run(loaders(dataset, 8, 1), 7)[5:]


def test_faults_of_the_program_are_not_replaced():
    with pytest.raises(plait.DataError, match="not a dict"):
        list(numbered(9).map(lambda row: row if row["id"] else None, on_error="replace"))
    with pytest.raises(plait.PlaitError, match="MemoryError"):
        list(numbered(9).map(lambda row: row if row["id"] else bytearray(2**62), on_error="replace"))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: replacing(documents([9]).pack(3)), r"cannot come after pack"),
        (lambda: replacing(plait.mix({"a": plait.from_iterable(list)}, {"a": 1})), "cannot come after from_iterable"),
        (lambda: replacing(numbered(9)).index(), "index cannot come after .*replace"),
        (lambda: numbered(9).map(dict, on_error="skip"), "on_error cannot be"),
    ],
)
def test_it_is_refused_where_no_row_can_stand_in(build, message):
    with pytest.raises(plait.ConfigError, match=message):
        build()
