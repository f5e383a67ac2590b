"""The one checker that every op's tests go through."""

import json
import random
import warnings
from itertools import islice

import plait


def loaders(dataset, batch_size, world_size, **options):
    options = {"format": "python", "last": "keep", "prefetch": 0, "uneven": True, **options}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* ranks share .* lanes")
        return [
            plait.Loader(dataset, batch_size, rank=rank, world_size=world_size, **options) for rank in range(world_size)
        ]


def run(ranks, steps, epochs=1):
    """Up to `steps` global batches, with None where an epoch ends."""
    parts = [list(islice(events(loader, epochs), steps)) for loader in ranks]
    assert len({len(part) for part in parts}) == 1, "the ranks made different numbers of steps"
    return [joined(step) for step in zip(*parts, strict=True)]


def events(loader, epochs):
    while loader.epoch < epochs:
        epoch = loader.epoch
        yield from iter(loader)
        yield None
        if loader.epoch == epoch:  # the run reached steps=
            return


def joined(parts):
    if parts[0] is None:
        assert all(part is None for part in parts), "the ranks ended an epoch at different steps"
        return None
    assert all(list(part) == list(parts[0]) for part in parts), "the ranks have different columns"
    return {name: [value for part in parts for value in part[name]] for name in parts[0]}


def saved(ranks):
    """Every rank's state after a JSON round trip, in another order."""
    return json.loads(json.dumps([loader.state_dict() for loader in reversed(ranks)]))


def history_of(state):
    return json.loads(state["setup"])


def cursors_of(state):
    """Those of the lanes that it holds, from the first. An indexed pipeline has none."""
    return json.loads(state["lanes"])[1]


def resumed(state, dataset, batch_size, world_size, **options):
    ranks = loaders(dataset, batch_size, world_size, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This state lacks .* lanes")
        for loader in ranks:
            loader.load_state_dict(state)
    return ranks


def check(dataset, batch_size, *, count=8, epochs=1, worlds=(2, 3, 8, 24), state=None, **options):
    """Holds a pipeline to plait's promise for `count` steps, from the start or from a state. Gives its batches."""
    text = dataset.explain()
    can_stream = "first measures" in text and "once they are measured" not in text  # such a mix would be refused
    if can_stream and state is None and "measure" not in options:
        check(dataset, batch_size, count=min(count, 4), epochs=epochs, worlds=worlds[:1], measure=False, **options)

    def start(world_size, state=state, **more):
        if state is None:
            return loaders(dataset, batch_size, world_size, **options, **more)
        return resumed(state, dataset, batch_size, world_size, **options, **more)

    expected = run(start(1), count, epochs)
    for world_size in worlds:
        assert run(start(world_size), count, epochs) == expected, f"differs on {world_size} ranks"
    for prefetch in (1, 4):
        ranks = start(1, prefetch=prefetch)
        assert run(ranks, count, epochs) == expected, f"differs with prefetch={prefetch}"
        ranks[0].close()

    ranks = start(2, prefetch=1)
    streams = [events(loader, epochs) for loader in ranks]
    for done in range(len(expected)):
        # The state is saved on 2 ranks at every step, and loaded on 1 and 3 in turn. Half of the time it is one rank's.
        states = saved(ranks)
        given = states if done // 2 % 2 == 0 else random.Random(done).choice(states)
        rest = run(start(1 + done % 2 * 2, given), len(expected) - done, epochs)
        assert rest == expected[done:], f"differs after a resume at {done}"
        for stream in streams:
            next(stream)
    for loader in ranks:
        loader.close()

    batches = [batch for batch in expected if batch is not None]
    (loader,) = start(1)
    first = loader.step
    for index in {len(batches) - 1, len(batches) // 2, 0} if batches else ():
        loader.seek(first + index)
        assert next(iter(loader)) == batches[index], f"differs after seek({first + index})"
    return batches


def column(batches, name="id"):
    return [value for batch in batches if batch is not None for value in batch[name]]


def numbered(size, start=0):
    return plait.from_rows({"id": range(start, start + size)})


def documents(lengths, start=0):
    """Token lists in which each token says its document and place: 1000 * (id + 1) + index."""
    ids = [[1000 * (start + row + 1) + index for index in range(n)] for row, n in enumerate(lengths)]
    return plait.from_rows({"id": range(start, start + len(ids)), "input_ids": ids})
