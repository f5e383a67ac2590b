import json
import tracemalloc
from bisect import bisect_right
from itertools import islice

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.ranks import side_by_side
from torch.utils.data import ConcatDataset, DataLoader

import plait
from plait.torch import SingleDatasetBatchSampler

pytestmark = pytest.mark.slow

GOLDEN = [[4, 8, 9, 2], [16, 17, 18], [11, 15, 12, 14], [6, 1, 5, 0], [10, 13], [3, 7]]
GOLDEN_STATE = {
    "format": 1,
    "order": 1,
    "seed": 7,
    "dataset_sizes": [10, 6, 3],
    "global_batch_size": 4,
    "drop_last": False,
    "epoch": 1,
    "batches": 2,
}


def sampler_of(sizes, batch_size=4, *args, epoch=None, **options):
    sampler = SingleDatasetBatchSampler([range(size) for size in sizes], batch_size, *args, **options)
    if epoch is not None:
        sampler.set_epoch(epoch)
    return sampler


def datasets_in(sampler, batch):
    return {bisect_right(sampler.cumsum_sizes, index) - 1 for index in batch}


def test_the_order_and_the_state_never_change():
    sampler = sampler_of([10, 6, 3], 4, False, seed=7, epoch=1)
    assert list(sampler) == GOLDEN
    assert sampler.state_dict(batches=2) == GOLDEN_STATE
    sampler = sampler_of([10, 6, 3], 4, False, seed=7)
    sampler.load_state_dict(GOLDEN_STATE)
    assert list(sampler) == GOLDEN[2:]


@pytest.mark.parametrize("sizes", [[10, 6], [12], [13], [7, 9], [4, 4, 4], [0, 13, 3]])
def test_drop_last_gives_whole_batches_of_distinct_indices(sizes):
    sampler = sampler_of(sizes)
    assert len(sampler) == len(list(sampler)) == 3
    assert len({index for batch in sampler for index in batch}) == 12


def test_without_drop_last_every_row_comes_once():
    sampler = sampler_of([10, 6, 3], drop_last=False)
    assert len(sampler) == len(list(sampler)) == 6
    assert sorted(index for batch in sampler for index in batch) == list(range(19))
    assert (sampler.batch_size, sampler.dataset_sizes) == (4, [10, 6, 3])
    assert (sampler.cumsum_sizes, sampler.total_size) == ([0, 10, 16, 19], 19)


@settings(max_examples=30)
@pytest.mark.filterwarnings("ignore:A dataset's last batch")
@given(st.lists(st.integers(0, 40), min_size=1, max_size=12), st.booleans(), st.integers(0, 9), st.integers(0, 2))
def test_the_order_is_that_of_a_mix_by_batch_on_any_ranks_and_after_any_resume(sizes, drop_last, seed, epoch):
    sampler = sampler_of(sizes, 6, drop_last, seed=seed, epoch=epoch)
    batches = list(sampler)
    assert len(batches) == len(sampler) and all(len(datasets_in(sampler, batch)) == 1 for batch in batches)

    names, starts = [str(i).zfill(len(str(len(sizes) - 1))) for i in range(len(sizes))], sampler.cumsum_sizes
    sources = {name: plait.from_rows({"id": torch.arange(*starts[i : i + 2])}) for i, name in enumerate(names)}
    mixed = plait.mix(sources, per="batch").shuffle(window=None)
    loader = plait.Loader(mixed, 6, seed=seed, lanes=1, last="drop" if drop_last else "keep", prefetch=0)
    loader.set_epoch(epoch)
    assert [batch["id"].tolist() for batch in loader] == batches

    for done in {0, len(batches) // 2, len(batches)}:
        assert list(islice(sampler, done)) == batches[:done]
        ranks = [sampler_of(sizes, 6, drop_last, seed=seed, rank=rank, world_size=3) for rank in range(3)]
        for each in ranks:
            each.load_state_dict(json.loads(json.dumps(sampler.state_dict())))
        assert side_by_side(ranks) == batches[done:]


def test_datasets_come_up_in_proportion_all_through_a_long_epoch():
    sampler = sampler_of([9000, 3000], 2)
    picks = [datasets_in(sampler, batch).pop() for batch in sampler]
    assert all(abs(sum(picks[start : start + 100]) - 25) <= 3 for start in range(0, 6000, 100))
    assert sorted(index for batch in sampler for index in batch) == list(range(12_000))


def test_each_seed_and_epoch_has_its_own_order_and_a_fresh_sampler_is_in_epoch_0():
    orders = [list(sampler_of([40, 24], seed=seed, epoch=epoch)) for seed in (0, 1) for epoch in (0, 1)]
    assert len(set(map(str, orders))) == 4
    assert list(sampler_of([40, 24])) == orders[0]


def test_a_generator_gives_the_seed_and_is_left_as_it_was():
    generator = torch.Generator().manual_seed(5)
    torch.rand(3, generator=generator)
    before = generator.get_state()
    assert list(sampler_of([40, 24], 4, True, generator, epoch=2)) == list(sampler_of([40, 24], seed=5, epoch=2))
    assert torch.equal(generator.get_state(), before)


def test_iterators_do_not_disturb_each_other():
    sampler = sampler_of([40, 24])
    whole, first, second = list(sampler), iter(sampler), iter(sampler)
    sampler.set_epoch(1)
    assert list(zip(first, second, strict=True)) == [(batch, batch) for batch in whole]
    assert sampler.state_dict()["batches"] == 0


def test_a_resume_survives_set_epoch_of_the_same_epoch_and_happens_once():
    sampler = sampler_of([40, 24], epoch=3)
    whole = list(sampler)
    sampler.load_state_dict(sampler.state_dict(batches=10))
    sampler.set_epoch(3)
    assert (list(sampler), list(sampler)) == (whole[10:], whole)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_data_loader_resumes_after_the_batches_that_were_trained_on(workers):
    def batches(sampler):
        data = ConcatDataset([range(40), range(40, 64)])
        return (batch.tolist() for batch in DataLoader(data, batch_sampler=sampler, num_workers=workers))

    before, after = sampler_of([40, 24]), sampler_of([40, 24])
    first = list(islice(batches(before), 5))
    after.load_state_dict(before.state_dict(batches=5) if workers else before.state_dict())
    assert first + list(batches(after)) == list(sampler_of([40, 24]))


def test_it_holds_at_most_5_bytes_a_row():
    tracemalloc.start()
    batches = iter(sampler_of([600_000, 400_000]))
    assert len(list(islice(batches, 10))) == 10
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 5_000_000


@pytest.mark.parametrize(
    "wrong",
    [
        *({"global_batch_size": size} for size in (0, -1, 2.0, True)),
        *({"datasets": datasets} for datasets in ([], range(4), [iter([])], {"a": range(4)})),
        {"drop_last": "no"},
        {"generator": 3},
        {"generator": torch.Generator(), "seed": 1},
        {"seed": -1},
        {"rank": 1},
        {"world_size": 3},
    ],
)
def test_wrong_arguments_are_refused(wrong):
    with pytest.raises(plait.ConfigError):
        SingleDatasetBatchSampler(**{"datasets": [range(8)], "global_batch_size": 4, **wrong})


def test_a_rank_that_will_get_an_empty_batch_is_told_at_once():
    with pytest.warns(UserWarning, match="empty list"):
        sampler_of([9], drop_last=False, world_size=2)


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 8},
        {"dataset_sizes": [10, 6, 4]},
        {"global_batch_size": 2},
        {"drop_last": True},
        {"batches": 7},
        {"epoch": "1"},
        {"format": 2},
        {"other": 1},
    ],
)
def test_a_state_of_another_sampler_is_refused_and_changes_nothing(change):
    sampler = sampler_of([10, 6, 3], 4, False, seed=7)
    before = sampler.state_dict()
    with pytest.raises(plait.StateError):
        sampler.load_state_dict({**GOLDEN_STATE, **change})
    assert sampler.state_dict() == before
