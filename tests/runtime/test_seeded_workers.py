"""In worker processes, the global random generators are seeded for each row."""

import random
from itertools import islice

import numpy as np
import pytest

import plait

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error")]

NUMBERS = plait.from_rows({"id": range(12)})


def draw():
    return [random.random(), np.random.rand()]


def values(data, size=4, **options):
    with plait.Loader(data, size, format="python", **options) as loader:
        return [value for batch in loader for value in batch["x"]]


def test_draws_follow_the_seed_the_pass_and_the_row_and_nothing_else():
    def drawn(processes):
        return NUMBERS.repeat(2).map(lambda row: {"x": draw()}, processes=processes)

    before, first = random.getstate(), values(drawn(1))
    assert random.getstate() == before and len(np.unique(first)) == 48
    assert values(drawn(2), rank=1, world_size=2) == [each for at, each in enumerate(first) if at % 4 >= 2]
    assert not np.isin(values(drawn(1), seed=1), first).any()
    with plait.Loader(drawn(1), 4) as stopped, plait.Loader(drawn(1), 4, format="python") as resumed:
        list(islice(stopped, 2))
        resumed.load_state_dict(stopped.state_dict())
        assert [value for batch in resumed for value in batch["x"]] == first[8:]


def test_a_batched_function_draws_what_one_for_rows_draws_and_two_functions_differ():
    def some(id):
        return draw() if id % 5 == 4 else [0.0, 0.0]

    by_row = NUMBERS.map(lambda row: {"x": some(row["id"])}, processes=1)
    batched = NUMBERS.map(lambda rows: {"x": list(map(some, rows.pop("id")))}, batched=True, processes=1)
    assert values(batched) == values(by_row)
    assert len(np.unique(values(by_row.map(lambda row: {"x": row["x"] + draw()}, processes=1))[4])) == 4


def test_a_dataset_that_imports_torch_late_is_seeded_from_its_first_row():
    class Noise:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            import torch

            return {"x": torch.rand(1).item()}

    data = plait.from_rows(Noise(), processes=1)
    with plait.Loader(data, 4, format="python") as loader:
        (first,) = loader
        loader.seek(0)
        assert list(loader) == [first] and len(set(first["x"])) == 4
