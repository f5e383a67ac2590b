import pytest
import torch
import torch.distributed as dist
from support.ranks import on_ranks

import plait
from plait.torch import gather_store

pytestmark = pytest.mark.slow


def store_of(prompts):
    store = plait.RolloutStore(8, group="prompt")
    store.push({"prompt": prompt, "response": torch.arange(1 + prompt)} for prompt in prompts for _ in range(2))
    return store


def prompts_of(store):
    return [rollout["prompt"] for rollout in store]


def gathering():
    rank, pair = dist.get_rank(), dist.new_group([1, 2])
    own = store_of([[0, 1, 2, 3], [], [4, 5]][rank])
    whole = gather_store(own)
    assert (prompts_of(whole), whole.capacity, len(own)) == (sorted([*range(6)] * 2), 24, [8, 0, 4][rank])
    assert torch.equal(whole[-1]["response"], torch.arange(6))

    with pytest.raises(plait.ConfigError, match="rank 1 gave NoneType"):
        gather_store(own.pop(1))
    with pytest.raises(plait.ConfigError, match="rank 0 and rank 1 both"):
        gather_store(store_of([7]))
    assert len(gather_store(store_of([7]), shared_ids="join").pop(1)) == 6
    assert prompts_of(gather_store(store_of([7]), shared_ids="rename").pop(2)) == ["0/7", "0/7", "1/7", "1/7"]
    if rank:
        assert prompts_of(gather_store(store_of([rank]), group=pair)) == [1, 1, 2, 2]
    else:
        with pytest.raises(plait.ConfigError, match="this rank is in"):
            gather_store(own, group=pair)
    return [batch["prompt"].tolist() for batch in plait.Loader(whole.dataset().shuffle(), 6, balance="response")]


def test_ranks_with_unequal_stores_get_equal_steps_and_the_same_errors():
    ranks = on_ranks(3, gathering)
    assert [list(map(len, steps)) for steps in ranks] == [[2, 2]] * 3
    assert sorted(prompt for steps in ranks for step in steps for prompt in step) == sorted([*range(6)] * 2)


def test_without_a_process_group_it_gives_a_copy():
    store = store_of([1])
    assert prompts_of(gather_store(store).clear()) == prompts_of(store) == [1, 1]


def test_the_store_s_field_is_not_taken_for_a_process_group():
    with pytest.raises(plait.ConfigError, match="Leave out 'prompt'"):
        gather_store(store_of([1]), group="prompt")
