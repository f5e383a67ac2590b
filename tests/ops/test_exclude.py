import json
from collections import UserList

import numpy as np
import pytest
from checker import check, column, cursors_of, documents, loaders, numbered, resumed, run, saved

import plait
from plait import ConfigError, DataError, StateError


@pytest.fixture
def shards(tmp_path):
    """Four files of 25 rows, with the ids 0 to 99."""
    for number in range(4):
        (folder := tmp_path / "web" / "ab"[number // 2]).mkdir(parents=True, exist_ok=True)
        rows = (
            {"id": n, "input_ids": [1000 * (n + 1) + i for i in range(n % 9)]}
            for n in range(25 * number, 25 * number + 25)
        )
        (folder / f"{number % 2}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path / "web"


def ids(dataset):
    return [row["id"] for row in dataset]


def some(rows, *numbers):
    return rows.exclude(rows={"from_rows": numbers})


def after(steps, dataset, size=8, **options):
    ranks = loaders(dataset, size, 2, **options)
    return run(ranks, steps), saved(ranks)


def test_files_and_rows_are_named_by_any_path_or_its_end(shards, monkeypatch):
    monkeypatch.chdir(shards)
    data = plait.read(shards).exclude(files=[shards / "a/1.jsonl"], rows={"./b/0.jsonl": [0, 24]})
    data = data.exclude(rows={"web/b/1.jsonl": np.array([3])})
    assert ids(data) == [n for n in range(100) if not 25 <= n <= 50 and n not in (74, 78)]
    assert len(data) == 72 and "exclude(28 rows)" in data.explain() and "indexed, 72 rows" in data.explain()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"files": ["a/2.jsonl"]}, "has no file a/2.jsonl"),
        ({"files": ["1.jsonl"]}, "could be .*a/1.jsonl or .*b/1.jsonl"),
        ({"rows": {"a/1.jsonl": [25]}}, "no row 25 of a/1.jsonl"),
        ({"rows": {"a/1.jsonl": [-1]}}, "0 or more"),
        ({"rows": {"a/1.jsonl": 3}}, "must be a list"),
        ({"rows": [3]}, "must be a dict"),
        ({"files": {"a/1.jsonl": [3]}}, "use rows="),
        ({"files": ["a/0.jsonl", "a/1.jsonl", "b/0.jsonl", "b/1.jsonl"]}, "every row"),
    ],
)
def test_what_names_nothing_or_everything_is_refused(shards, options, message):
    with pytest.raises(ConfigError, match=message):
        plait.read(shards).exclude(**options)


def test_it_stands_straight_after_a_source():
    with pytest.raises(ConfigError, match="straight after the source"):
        some(numbered(9).repeat(), 1)
    with pytest.raises(ConfigError, match="Use filter"):
        some(plait.from_iterable(list), 1)
    assert ids(plait.from_rows(UserList({"id": n} for n in range(3))).exclude(rows={"UserList": [1]})) == [0, 2]


SHAPES = {
    "finite": lambda rows: rows.shuffle(),
    "twice": lambda rows: rows.shuffle().repeat(2),
    "endless": lambda rows: rows.shuffle().repeat(),
    "finite mix": lambda rows: plait.mix({"a": rows, "b": documents([1] * 9, 500)}).shuffle(),
    "finite mix, repeated": lambda rows: plait.mix({"a": rows, "b": documents([1] * 9, 500)}).shuffle().repeat(),
    "mix by batch": lambda rows: plait.mix({"a": rows.repeat(), "b": documents([1], 500).repeat()}, per="batch"),
    "mix, then pack": lambda rows: plait.mix({"a": rows.repeat(), "b": documents([9], 500).repeat()}).pack(5),
    "buffer": lambda rows: rows.shuffle().repeat().shuffle_buffer(32),
    "concat": lambda rows: rows.shuffle().pack(5).repeat(),
    "best fit": lambda rows: rows.shuffle().repeat().pack(9, method="best_fit"),
    "indexed pack": lambda rows: rows.index().shuffle().repeat().pack(5, labels="next", boundaries=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("shape", SHAPES)
def test_what_a_trace_names_never_comes_again_on_any_ranks(shards, shape, steps):
    plain = SHAPES[shape](plait.read(shards))
    before, state = after(steps, plain)
    (loader,) = resumed(state, plain, 8, 1)
    rows = {}
    for _ in range(4):
        next(iter(loader))
        for piece in loader.trace():
            rows.setdefault(piece["file"], []).append(piece["row"])
    rows.pop("from_rows", None)
    data = SHAPES[shape](plait.read(shards).exclude(rows=rows))
    check(data, 8, count=5, worlds=(3,), state=state)

    (loader,) = resumed(state, data, 8, 1, steps=20)
    while loader.step < 20:
        assert not [piece for _ in loader for piece in loader.trace() if piece["row"] in rows.get(piece["file"], ())]
    loader.seek(0)
    assert run([loader], steps) == before


def test_finite_lanes_keep_their_order_and_end_together():
    def by_lane(batches):
        return [[n for batch in batches for n in batch["id"][2 * lane : 2 * lane + 2]] for lane in range(4)]

    plain = by_lane(run(loaders(numbered(80), 8, 1, lanes=4), 10))
    ranks = resumed(after(2, numbered(80), lanes=4)[1], some(numbered(80), 0, *range(26, 34)), 8, 2)
    assert len(ranks[0]) == 9 and cursors_of(ranks[0].state_dict()) == []
    lanes = by_lane(run(ranks, 7))
    assert [lanes[lane] for lane in (0, 2, 3)] == [plain[lane][4:18] for lane in (0, 2, 3)]
    assert lanes[1] == [24, 25, *range(34, 40), 18, 19, 58, 59, 78, 79]


def test_later_epochs_have_one_length_and_a_seek_finds_them():
    (loader,) = resumed(after(2, numbered(40).shuffle())[1], some(numbered(40), *range(16)).shuffle(), 8, 1)
    batches = [batch for batch in run([loader], 99, epochs=9) if batch]
    assert sorted(column(batches[-3:])) == list(range(16, 40))
    loader.seek(0)
    loader.seek(1 + len(batches))
    assert next(iter(loader)) == batches[-1]


@pytest.mark.parametrize("index", [False, True])
def test_a_row_that_ends_the_run_can_be_excluded_and_reaches_no_function(shards, index):
    failing = set()

    def checked(row):
        assert row["id"] not in failing
        return row

    def pipeline(**options):
        rows = plait.read(shards).exclude(**options).map(checked)
        return (rows.index(version=1, path=shards.parent / "index") if index else rows).repeat().pack(4)

    (loader,) = loaders(pipeline(), 2, 1, measure=False)
    failing.add(30)
    with pytest.raises(plait.PlaitError, match=r"a/1\.jsonl, line 6"):
        list(loader)
    tokens = column(run(resumed(saved([loader]), pipeline(rows={"a/1.jsonl": [5]}), 2, 1), 9), "input_ids")
    assert {30, 32} <= (found := set(np.ravel(tokens) // 1000)) and 31 not in found


def test_an_indexed_pack_that_begins_with_an_exclusion_stays_indexed_and_exact(shards):
    data = plait.read(shards).exclude(files="b/0.jsonl", rows={"a/0.jsonl": [8]}).index().shuffle().pack(5, pad_id=0)
    due = [token for row in plait.read(shards) if row["id"] != 8 and row["id"] // 25 != 2 for token in row["input_ids"]]
    assert len(data) == -(-len(due) // 5) and "indexed" in data.explain()
    assert sorted(filter(None, np.ravel(column(check(data, 16, count=9, worlds=(3,)), "input_ids")))) == due


def test_token_files_are_excluded_by_document(tmp_path):
    for number in range(2):
        np.array([number + 1, 0, 7, 7, 0], "uint16").tofile(tmp_path / f"{number}.bin")
    data = plait.read_tokens(tmp_path, dtype="uint16", eos=0).exclude(rows={"0.bin": [1], "1.bin": [0]})
    assert [list(row["input_ids"]) for row in data.pack(5)] == [[1, 0, 7, 7, 0]]


def test_a_cache_leaves_out_excluded_rows_and_is_excluded_from_by_the_user_s_files(shards, tmp_path):
    cached = plait.read(shards).exclude(files="a/0.jsonl").cache(tmp_path / "cache")
    assert ids(cached.exclude(files="b/1.jsonl", rows={"a/1.jsonl": [1]})) == [25, *range(27, 75)]
    with pytest.raises(ConfigError, match="excluded rows then: 25"):
        plait.read(shards).cache(tmp_path / "cache")


def test_a_retired_source_with_excluded_rows_comes_back_where_it_stopped():
    a, b = some(numbered(90), *range(0, 90, 2)).repeat(), numbered(90, 100).repeat()
    before, state = after(3, plait.mix({"a": a, "b": b}))
    run(ranks := resumed(state, plait.mix({"b": b}), 8, 1), 2)
    batches = before + run(resumed(saved(ranks), plait.mix({"a": a, "b": b}), 8, 1), 3)
    assert (served := [n for n in column(batches) if n < 100]) == list(range(1, 2 * len(served), 2))


def test_an_exclusion_cannot_shrink_and_changed_data_points_to_it(shards):
    _, state = after(2, plait.read(shards).exclude(files="a/1.jsonl"))
    with pytest.raises(StateError, match=r"25, of which the first is row 0 of .*a/1\.jsonl"):
        resumed(state, plait.read(shards), 8, 1)
    (shards / "b/1.jsonl").unlink()
    with pytest.raises(StateError, match=r"name them in exclude\(files=\)"):
        resumed(state, plait.read(shards), 8, 1)


@pytest.mark.parametrize(
    "shape",
    [
        lambda rows: rows.group_by_length(),
        lambda rows: rows.pack(5).shuffle_buffer(16),
        lambda rows: plait.mix({"a": rows.index().pack(5)}, {"a": 1}),
    ],
)
def test_what_cannot_exclude_during_an_epoch_says_so_and_can_between_epochs(shards, shape):
    plain, less = shape(plait.read(shards)), shape(plait.read(shards).exclude(files="a/1.jsonl"))
    (loader,) = loaders(less, 8, 1)
    with pytest.raises(StateError, match=r"before the next epoch.*Loader\.skip"):
        loader.load_state_dict(after(2, plain)[1])
    assert loader.step == 0
    loader.load_state_dict(after(99, plain)[1])
    files = {piece["file"] for _ in loader for piece in loader.trace()}
    assert len(files) == 3 and str(shards / "a/1.jsonl") not in files


@pytest.mark.parametrize("packs", [False, True])
def test_a_lane_with_only_excluded_rows_is_an_error(packs):
    def pipeline(rows):
        return rows.index().repeat().pack(2) if packs else rows.repeat()

    _, state = after(1, pipeline(documents([4] * 8)), 2, lanes=2)
    without = pipeline(some(documents([4] * 8), 0, 1, 2, 3))
    with pytest.raises(plait.StateError, match="Every row that lane 0 of 'data' is dealt is excluded"):
        resumed(state, without, 2, 1)
    if not packs:  # an indexed pack deals out only the other rows' tokens
        with pytest.raises(DataError, match="Every row that lane 0 of 'data' is dealt is excluded"):
            run(loaders(without, 2, 1, lanes=2), 1)
