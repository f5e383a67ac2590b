"""Random chains of changes, resumes and world sizes, over data in which every token is distinct."""

from collections import Counter, defaultdict
from functools import cache

import pytest
from checker import documents, loaders, resumed, run, saved
from hypothesis import given, settings
from hypothesis import strategies as st

import plait

pytestmark = pytest.mark.slow

NAMES, DOCUMENTS, FIRST_LENGTH = ("a", "b"), 90, 4
LENGTHS = [[(row * 7 + shift) % 11 + 30 * (row % 17 == 0) for row in range(DOCUMENTS)] for shift in (0, 3)]


@cache
def source(name):
    number = NAMES.index(name)
    return documents(LENGTHS[number], number * DOCUMENTS)


def document_of(token):
    number, row = divmod(token // 1000 - 1, DOCUMENTS)
    return NAMES[number], row


def kept(row):
    return row["id"] % 5


ENDLESS = {
    "rows": lambda rows, length: rows.shuffle().repeat().map(lambda row: {"input_ids": [1000 * row["id"] + 1000]}),
    "concat": lambda rows, length: rows.shuffle().repeat().pack(length),
    "filter": lambda rows, length: rows.shuffle().filter(kept).repeat().pack(length),
    "buffer": lambda rows, length: rows.repeat().shuffle_buffer(20).pack(length),
    "indexed": lambda rows, length: rows.index().shuffle().repeat().pack(length),
    "indexed filter": lambda rows, length: rows.filter(kept).index().repeat().pack(length),
}
FINITE = {
    "rows": lambda rows, length: rows.shuffle(),
    "indexed rows": lambda rows, length: rows.filter(lambda _: True).index().shuffle(),
    "buffer": lambda rows, length: rows.shuffle_buffer(20),
    "concat": lambda rows, length: rows.shuffle().pack(length, pad_id=0),
    "indexed concat": lambda rows, length: (
        rows.index().shuffle().pack(length, pad_id=0, labels="next", boundaries=True)
    ),
    "best fit": lambda rows, length: rows.shuffle().pack(length, method="best_fit", boundaries=True, labels="next"),
    "buffer, best fit": lambda rows, length: rows.shuffle_buffer(9).pack(length, method="best_fit"),
}


class Job:
    """A run on some ranks, and the recipe that its users would have by now."""

    def __init__(self, shapes, **options):
        self.shapes, self.options = dict(zip(NAMES, shapes, strict=False)), {"seed": 3, **options}
        self.excluded, self.lengths, self.size = {name: set() for name in self.shapes}, {0: FIRST_LENGTH}, 4
        self.ranks = loaders(self.dataset(), self.size, 1, **self.options)
        self.served = []  # each batch, with the rows that were excluded by then

    def dataset(self, weights=None):
        length = plait.Schedule(self.lengths)
        sources = {
            name: shape(source(name).exclude(rows={"from_rows": self.excluded[name]}), length)
            for name, shape in self.shapes.items()
        }
        return plait.mix(sources, weights or {"a": 2, "b": 1}) if len(sources) > 1 else sources["a"]

    def run(self, steps):
        batches = [batch for batch in run(self.ranks, steps) if batch is not None]
        self.served += [(batch, {name: set(rows) for name, rows in self.excluded.items()}) for batch in batches]

    def resume(self, world_size):
        self.ranks = resumed(saved(self.ranks), self.dataset(), self.size, world_size, **self.options)

    def change(self, kind, value, world_size):
        if kind == "run":
            self.run(value)
        elif kind in ("set_weights", "skip"):
            for loader in self.ranks if kind == "skip" or len(self.shapes) > 1 else ():
                getattr(loader, kind)(value)
        else:
            if kind == "exclude":
                self.excluded[NAMES[value[0] % len(self.shapes)]] |= set(value[1])
            elif kind == "length":
                step = self.ranks[0].step
                self.lengths = {at: each for at, each in self.lengths.items() if at < step} | {step: value}
            elif kind == "size":
                self.size = value
            self.resume(world_size)

    def check_seeks(self):
        batches = [batch for batch, _ in self.served]
        self.resume(3)
        for step in sorted({0, len(batches) // 3, len(batches) * 2 // 3}, reverse=True):
            for loader in self.ranks:
                loader.seek(step)
            assert run(self.ranks, len(batches) - step) == batches[step:], f"differs after seek({step})"


def changes(*more):
    rows = st.lists(st.integers(0, DOCUMENTS - 1), max_size=12)
    one = st.one_of(
        st.tuples(st.just("run"), st.integers(1, 5)),
        st.tuples(st.just("resume"), st.none()),
        st.tuples(st.just("size"), st.sampled_from([4, 8, 12])),
        st.tuples(st.just("exclude"), st.tuples(st.integers(0, 1), rows | st.just(range(0, DOCUMENTS, 2)))),
        st.tuples(st.just("set_weights"), st.sampled_from([{"a": 1, "b": 1}, {"a": 0.1, "b": 3}, {"a": 1, "b": 0}])),
        *more,
    )
    return st.lists(st.tuples(one, st.sampled_from([1, 2, 3]), st.integers(0, 3)), min_size=3, max_size=8)


def by_lane(batch, lanes):
    rows = batch["input_ids"]
    width = len(rows) // lanes
    return [(slot // width, token) for slot, row in enumerate(rows) for token in row]


@cache
def undisturbed(kinds, lanes, name):
    """Each lane's tokens of one source, in a run that nothing changes."""
    job, streams = Job([ENDLESS[kind] for kind in kinds], lanes=lanes), defaultdict(list)
    dataset = job.dataset({each: float(each == name) for each in NAMES})
    for batch in run(loaders(dataset, 3000, 1, **job.options), 1):
        for lane, token in by_lane(batch, lanes):
            streams[lane].append(token)
    return streams


PACKED = st.sampled_from([kind for kind in ENDLESS if kind != "rows"])


@settings(max_examples=40)
@given(
    kinds=st.tuples(PACKED) | st.tuples(PACKED, PACKED) | st.just(("rows", "rows")) | st.just(("rows",)),
    lanes=st.sampled_from([1, 2, 4]),
    script=changes(
        st.tuples(st.just("length"), st.sampled_from([3, 4, 9, 16])), st.tuples(st.just("skip"), st.integers(0, 4))
    ),
)
def test_each_lane_goes_on_with_its_next_token_that_is_not_excluded(kinds, lanes, script):
    job, twin = (Job([ENDLESS[kind] for kind in kinds], lanes=lanes) for _ in range(2))
    skipped = set()  # the twin stays on one rank, and serves what the job skips
    for (kind, value), world_size, steps in [(("run", 1), 1, 0), *script, (("run", 2), 1, 0)]:
        if kind == "skip":
            skipped |= set(range(len(twin.served), len(twin.served) + value))
            steps += 1  # a length's step would be another for the twin
        job.change(kind, value, world_size)
        twin.change("run" if kind == "skip" else kind, value, 1)
        job.run(steps)
        twin.run(steps)
    assert job.served == [each for tick, each in enumerate(twin.served) if tick not in skipped]

    streams = {
        (name, lane): iter(undisturbed(kinds, lanes, name)[lane]) for name in job.shapes for lane in range(lanes)
    }
    for batch, excluded in twin.served:
        for lane, token in by_lane(batch, lanes):
            name = document_of(token)[0]
            assert token == next(each for each in streams[name, lane] if document_of(each)[1] not in excluded[name])
    job.check_seeks()


@settings(max_examples=40)
@given(
    kind=st.sampled_from(list(FINITE)),
    count=st.sampled_from([1, 2]),
    script=changes(st.tuples(st.just("length"), st.integers(0, 9))),
)
def test_finite_data_gives_each_token_once_but_those_excluded_before_their_turn(kind, count, script):
    job = Job([FINITE[kind]] * (1 if kind == "indexed concat" else count))  # in a mix, it is refused
    for (change, value), world_size, steps in [(("run", 1), 1, 0), *script]:
        if change == "length":
            value += max(job.lengths.values())
        if job.ranks[0].epoch == 0 and not (change == "set_weights" and 0 in value.values()):
            job.change(change, value, world_size)
            job.run(steps)
    job.run(10_000)

    seen = Counter()
    for batch, excluded in job.served:
        tokens = [token for _, token in by_lane(batch, 1) if token]
        assert not [token for token in tokens if document_of(token)[1] in excluded[document_of(token)[0]]]
        seen.update(tokens)
    assert set(seen.values()) == {1}
    due = {token for name in job.shapes for row in source(name) for token in row["input_ids"]}
    assert all(document_of(token)[1] in job.excluded[document_of(token)[0]] for token in due - set(seen))
    job.check_seeks()
