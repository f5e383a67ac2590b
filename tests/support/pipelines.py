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
