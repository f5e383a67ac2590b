"""A change is carried out or refused at once, and never later."""

import copy
import json
import pickle

import pytest
from checker import check, column, documents, loaders, numbered, resumed, run, saved

import plait


def streaming(*names, weights=None):
    sources = {name: numbered(50, 100 * "abc".index(name)).shuffle().repeat().filter(bool) for name in names}
    return plait.mix(sources, weights or dict.fromkeys(names, 1))


def test_a_source_cannot_be_retired_while_its_rows_are_still_to_be_skipped():
    ranks = loaders(streaming("a", "b"), 8, 1, measure=False)
    run(ranks, 2)
    ranks[0].skip(4)
    with pytest.raises(plait.StateError, match=r'still to be skipped have rows of "b".*weight of 0'):
        resumed(saved(ranks), streaming("a"), 8, 2)
    paused = resumed(saved(ranks), streaming("a", "b", weights={"a": 1, "b": 0}), 8, 2)
    run(paused, 1)
    assert run(resumed(saved(paused), streaming("a"), 8, 2), 20) == run(paused, 20)


def test_a_source_can_be_retired_as_many_steps_later_as_the_refusal_says():
    ranks = loaders(streaming("a", "b").shuffle_buffer(40), 8, 1)
    run(ranks, 6)
    ranks[0].set_weights({"a": 1, "b": 0})
    run(ranks, 1)
    with pytest.raises(plait.StateError, match="weight of 0 for 4 more steps"):
        resumed(saved(ranks), streaming("a").shuffle_buffer(40), 8, 2)
    run(ranks, 4)
    assert run(resumed(saved(ranks), streaming("a").shuffle_buffer(40), 8, 2), 20) == run(ranks, 20)


@pytest.mark.parametrize("arrange", [lambda rows: rows.repeat(), lambda rows: rows.repeat().pack(4)])
def test_an_exclusion_that_empties_a_lane_is_refused_on_every_rank(arrange):
    def data(rows):
        return arrange(documents([4] * 40).exclude(rows={"from_rows": rows}))

    ranks = loaders(data(()), 4, 4, lanes=4)
    run(ranks, 2)
    for loader in loaders(data(range(10, 20)), 4, 4):
        with pytest.raises(plait.StateError, match=r"Every row that lane 1 .* is dealt is excluded"):
            loader.load_state_dict(saved(ranks))
    assert len(run(resumed(saved(ranks), data(range(10, 19)), 4, 4), 30)) == 30


def test_an_exclusion_that_a_skip_carries_into_the_next_epoch_is_refused_at_once():
    def data(rows):
        return documents([4] * 40).exclude(rows={"from_rows": rows}).index().group_by_length()

    ranks = loaders(data(()), 4, 1)
    ranks[0].skip(13)
    with pytest.raises(plait.StateError, match="no rows can be excluded before the next epoch"):
        resumed(saved(ranks), data([3]), 4, 1)


def test_weights_change_under_a_buffer_that_leaves_out_excluded_rows():
    def data(rows=()):
        sources = {"a": numbered(900).exclude(rows={"from_rows": rows}), "b": numbered(900, 1000)}
        return plait.mix({name: each.shuffle().repeat() for name, each in sources.items()}).shuffle_buffer(48)

    first = loaders(data(), 24, 2, lanes=4)
    served = run(first, 3)
    ranks = resumed(saved(first), without := data(range(0, 900, 2)), 24, 2)
    for weights in {"a": 1, "b": 3}, {"a": 0, "b": 1}, {"a": 1, "b": 0}:
        served += run(ranks, 3)
        for loader in ranks:
            loader.set_weights(weights)
    check(without, 24, count=4, worlds=(3, 8), state=saved(ranks))
    served += run(ranks, 6)
    assert len(set(column(served))) == len(column(served))
    assert all(row < 900 and row % 2 for row in column(served[-2:]))
    for loader in ranks:
        loader.seek(0)
    assert run(ranks, len(served)) == served


def write(folder, *numbers):
    folder.mkdir(exist_ok=True)
    for number in numbers:
        lines = (json.dumps({"id": 100 * number + row}) + "\n" for row in range(20))
        (folder / f"{number}.jsonl").write_text("".join(lines))
    return plait.read(folder)


def renamed(old, make_new):
    """The first batches after "old" has been retired and "new" added."""

    def mixed(**sources):
        return plait.mix({"other": numbered(9, -9).repeat(), **{k: v.repeat() for k, v in sources.items()}})

    ranks = loaders(mixed(old=old), 4, 1)
    run(ranks, 2)
    return column(run(resumed(saved(ranks), mixed(new=make_new()), 4, 1), 5))


def test_a_grown_folder_under_a_new_name_is_refused_with_the_shared_files(tmp_path):
    with pytest.raises(plait.StateError, match=r'"new" shares files with .*"old", such as .*1.jsonl, .*3.jsonl'):
        renamed(write(tmp_path / "a", 1, 3), lambda: write(tmp_path / "a", 0, 2))
    only_new = renamed(
        write(tmp_path / "b", 1, 3), lambda: write(tmp_path / "b", 0, 2).exclude(files=["1.jsonl", "3.jsonl"])
    )
    assert {row // 100 for row in only_new} <= {-1, 0, 2}


def part(rows, name):
    return rows.split({"x": 0.5, "y": 0.5})[name]


@pytest.mark.parametrize(
    ("old", "new", "is_refused"),
    [
        (lambda rows: rows.take(20), lambda rows: rows.skip(20), False),
        (lambda rows: rows.take(20), lambda rows: rows.take(30), True),
        (lambda rows: part(rows, "x"), lambda rows: part(rows, "y"), False),
        (lambda rows: part(rows, "x"), lambda rows: part(rows, "x"), True),
        (lambda rows: rows, lambda rows: part(rows, "x"), True),
        (
            lambda rows: rows.filter(lambda row: row["id"] % 2),
            lambda rows: rows.filter(lambda row: ~row["id"] % 2),
            False,
        ),
        (lambda rows: rows.exclude(files=["0.jsonl"]), lambda rows: rows.exclude(files=["1.jsonl"]), False),
    ],
)
def test_only_a_part_that_overlaps_a_retired_one_is_refused(tmp_path, old, new, is_refused):
    rows = write(tmp_path / "a", 0, 1)
    if is_refused:
        with pytest.raises(plait.StateError, match='has the data of the retired source "old"'):
            renamed(old(rows), lambda: new(rows))
    else:
        assert {row for row in renamed(old(rows), lambda: new(rows)) if row >= 0} <= {row["id"] for row in new(rows)}


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_a_loader_is_not_copied(duplicate):
    loader = plait.Loader(numbered(9), 2)
    next(iter(loader))
    with pytest.raises(plait.ConfigError, match=r"cannot be copied or pickled.*state_dict"):
        duplicate(loader)
    assert next(iter(loader))["id"].tolist() == [2, 3]
