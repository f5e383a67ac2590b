"""One small pipeline of each kind that a framework must cope with. Every row has an `id`."""

import json
from pathlib import Path

import plait

# What the Trainer and the DataModule saved after 3 steps of "endless", and the 2 batches that follow.
STORED = json.loads((Path(__file__).parents[1] / "samples" / "training-v1.json").read_text())


def numbered(size):
    return plait.from_rows({"id": range(size), "input_ids": [[1, 2 + row % 20, 3] for row in range(size)]})


def kept(row):
    return row["id"] % 5 != 0


PIPELINES = {
    "sized": lambda: numbered(24).shuffle(),
    "unsized": lambda: numbered(30).shuffle().filter(kept),
    "endless": lambda: numbered(300).shuffle().repeat().filter(kept),  # each rank has a state of its own
}


def loader_of(kind, **options):
    """Batches of 6; the finite pipelines have 4 in an epoch."""
    return plait.Loader(PIPELINES[kind](), 6, **{"format": "torch", "last": "drop", "collate": plait.Pad(0), **options})


def expected(kind, steps):
    """The ids in each global batch, from a plain loop on one rank."""
    loader, batches = loader_of(kind, rank=0, world_size=1, steps=steps), []
    while loader.step < steps:
        batches += [batch["id"].tolist() for batch in loader]
    return batches


def _skipping(count):
    loader = plait.Loader(numbered(24).shuffle(), 6, format="torch", collate=plait.Pad(0))
    loader.skip(count)
    return loader


def _scheduled(sizes):
    return plait.Loader(numbered(24).shuffle(), plait.Schedule(sizes), format="torch", collate=plait.Pad(0))


# Loaders whose epochs differ in length: 2, 4, 4 batches; 4, 3, 2; and 4, 7, 8.
UNEQUAL = {
    "longer": lambda: _skipping(2),
    "shorter": lambda: _scheduled({0: 6, 6: 12}),
    "ever longer": lambda: _scheduled({0: 6, 5: 3}),
}


class Watched(plait.Loader):
    """The "sized" loader. It notes its loads, and the calls that may measure the data."""

    def __init__(self):
        super().__init__(PIPELINES["sized"](), 6, format="torch", last="drop", collate=plait.Pad(0))
        self.calls = []

    def load_state_dict(self, state):
        self.calls.append("load_state_dict")
        super().load_state_dict(state)

    def seek(self, step):
        self.calls.append("seek")
        super().seek(step)

    def __len__(self):
        self.calls.append("len")
        return super().__len__()

    def __iter__(self):
        self.calls.append("iter")
        return super().__iter__()
