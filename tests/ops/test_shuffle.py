from collections import Counter
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from checker import check, column, documents, numbered

import plait


def ids(dataset, batch_size=8, **options):
    return column(plait.Loader(dataset, batch_size, format="python", **options))


def chi_square(counts):
    counts = np.asarray(list(counts), float).ravel()
    return ((counts - counts.mean()) ** 2 / counts.mean()).sum()


def test_without_shuffle_rows_come_in_file_order():
    assert ids(numbered(2500), 64) == list(range(2500))


@pytest.mark.parametrize("window", [1, 64, 1500, None])
def test_each_pass_holds_each_row_once_in_a_new_order(window):
    rows = ids(numbered(3200).shuffle(window=window).repeat(3), 32)
    passes = [rows[start : start + 3200] for start in (0, 3200, 6400)]
    assert all(sorted(each) == list(range(3200)) for each in passes)
    assert len({tuple(each) for each in passes}) == 3


def test_all_orders_of_a_small_source_are_equally_likely():
    rows = ids(numbered(4).shuffle().repeat(24_000), 4000, lanes=1)
    counts = Counter(map(tuple, np.reshape(rows, (-1, 4)).tolist()))
    assert len(counts) == 24
    assert 7 < chi_square(counts.values()) < 50  # the 0.1% tails of 23 degrees of freedom


@pytest.mark.slow
def test_across_seeds_every_row_is_equally_likely_in_every_place():
    counts = np.zeros((8, 8))
    dataset = numbered(8).shuffle()
    for seed in range(400):
        counts[np.arange(8), ids(dataset, seed=seed, prefetch=0)] += 1
    assert 25 < chi_square(counts) < 100


def test_a_windowed_shuffle_keeps_no_trace_of_the_file_order():
    rows = np.array(ids(numbered(200_000).shuffle(window=32_000), 160))
    assert abs(np.corrcoef(rows, np.arange(len(rows)))[0, 1]) < 0.2  # 200 blocks: about 0.07 by chance
    assert np.mean(np.diff(rows) == 1) < 0.002
    assert 0.49 < np.mean(np.diff(rows) > 0) < 0.51


def test_shards_of_one_label_each_are_mixed_in_every_batch(tmp_path):
    for label in range(50):
        pq.write_table(pa.table({"label": [label] * 64}), tmp_path / f"{label}.parquet")
    labels = [len(set(batch["label"])) for batch in plait.Loader(plait.read(tmp_path).shuffle(), 64)]
    assert len(labels) == 50
    assert min(labels) > 25


def test_seeds_and_epochs_never_share_an_order():
    orders = set()
    for seed in range(3):
        loader = plait.Loader(numbered(40).shuffle(), 8, seed=seed, format="python")
        orders.update(tuple(column(loader)) for _ in range(3))
    assert len(orders) == 9


def test_shuffle_reaches_through_row_wise_steps_and_the_nearest_wins():
    def steps(dataset):
        return plait.mix({"a": dataset.map(dict).filter(lambda row: row["id"] % 2).repeat()})

    first = ids(steps(numbered(3000).shuffle(window=100)), steps=20)
    assert ids(steps(numbered(3000)).shuffle(window=100), steps=20) == first
    assert ids(steps(numbered(3000).shuffle(window=100)).shuffle(), steps=20) == first


def test_shuffle_is_refused_where_it_cannot_reach_a_source():
    for dataset in documents([3]).pack(2), plait.from_iterable(list), numbered(5).shuffle_buffer(2):
        with pytest.raises(plait.ConfigError, match="shuffle_buffer"):
            dataset.shuffle()


def test_the_odd_rows_go_round_so_that_no_row_is_favoured():
    assert set(Counter(ids(numbered(3).shuffle().repeat(), 48, lanes=16, steps=10)).values()) == {160}


def test_take_and_skip_choose_a_range_in_file_order():
    dataset = numbered(3000).map(dict).skip(990).take(1020).skip(5)
    assert len(dataset) == 1015
    assert ids(dataset) == list(range(995, 2010))
    assert sorted(column(check(dataset.shuffle(window=64), 240))) == list(range(995, 2010))
    assert list(numbered(5).skip(9)) == list(numbered(5).take(0)) == []
    assert len(numbered(5).take(9)) == 5


def test_take_and_skip_are_refused_after_the_order_has_changed():
    rows = numbered(5)
    for dataset in rows.shuffle(), rows.repeat(), rows.filter(bool), plait.mix({"a": rows}):
        for method in dataset.take, dataset.skip:
            with pytest.raises(plait.ConfigError, match="file order"):
                method(2)


def test_shuffle_buffer_permutes_runs_of_its_size():
    rows = column(check(numbered(100).shuffle_buffer(30), 24))
    runs = [rows[start:stop] for start, stop in pairwise([0, 30, 60, 90, 100])]
    assert [row for run in runs for row in sorted(run)] == list(range(100))
    assert all(run != sorted(run) for run in runs)
    assert len(numbered(100).shuffle_buffer(30)) == 100


@pytest.mark.slow
def test_shuffle_buffer_after_pack_counts_its_size_over_all_lanes():
    packed = documents([5, 9, 2] * 30).shuffle().repeat().pack(4)
    plain = column(plait.Loader(packed, 24, steps=4, format="python"), "input_ids")
    mixed = column(check(packed.shuffle_buffer(96), 24), "input_ids")
    assert mixed[:96] != plain
    assert sorted(mixed[:96]) == sorted(plain)


def test_a_few_rows_from_many_blocks_are_those_that_a_large_batch_has(tmp_path):
    pq.write_table(pa.table({"id": [str(row) for row in range(600)]}), tmp_path / "a.parquet", row_group_size=2)
    dataset = plait.read(tmp_path).shuffle(window=None)
    few = ids(dataset, 3, lanes=1)
    assert few == ids(dataset, 600, lanes=1)
    assert sorted(map(int, few)) == list(range(600))


def test_a_rank_with_two_of_many_lanes_has_its_slots_as_they_cross_passes(tmp_path):
    pq.write_table(pa.table({"id": range(700)}), tmp_path / "a.parquet", row_group_size=3)
    dataset, options = plait.read(tmp_path).shuffle(window=64).repeat(), {"lanes": 64, "steps": 40}
    whole = np.reshape(ids(dataset, 128, **options), (40, 32, 4))
    for rank in 0, 29, 31:
        assert ids(dataset, 128, rank=rank, world_size=32, **options) == whole[:, rank].ravel().tolist()
