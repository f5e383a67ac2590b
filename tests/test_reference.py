"""Random pipelines over random block layouts, against the plain statement of the order."""

from itertools import count, islice

import pyarrow as pa
import pyarrow.parquet as pq
from checker import check, column
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import Reference, size_of

import plait

SCHEMA = pa.schema({"input_ids": pa.list_(pa.int32())})
STEPS = 6


def keeps(row):
    return row[0] % 3 != 1


@st.composite
def sources(draw, least):
    sizes = draw(st.lists(st.sampled_from([0, 1, 2, 5, 13]), min_size=1, max_size=7))
    sizes.append(max(0, least - sum(sizes)))
    first = draw(st.integers(0, 99)) * 300
    numbers = iter(range(first, first + sum(sizes)))
    blocks = [[[number] * (1 + number * 7 % 5) for number in islice(numbers, size)] for size in sizes]
    return "source", blocks, draw(st.sampled_from([None, 1, 8, 30, 1000]))


@st.composite
def finite(draw, least=0, depth=1):
    pipeline = draw(sources(least))
    if depth and draw(st.booleans()):
        pipeline = draw(mixes(finite(least, depth - 1)))
    if draw(st.integers(0, 3)) == 0:
        pipeline = "repeat", pipeline, draw(st.integers(1, 3))
    return pipeline


@st.composite
def endless(draw, depth=1):
    if depth and draw(st.booleans()):
        _, inner, weights = draw(mixes(endless(depth - 1)))
        if draw(st.booleans()):
            inner["finite"], weights["finite"] = draw(finite(depth=0)), 1
        return "mix", inner, weights
    shape = draw(st.integers(0, 3))
    if shape == 0:
        return "repeat", ("filter", draw(sources(40)), keeps), None
    if shape == 1:
        return "filter", ("repeat", draw(sources(40)), None), keeps
    return "repeat", draw(finite(least=1, depth=0)), None


@st.composite
def mixes(draw, inner):
    named = draw(st.dictionaries(st.sampled_from("abcd"), inner, min_size=1, max_size=3))
    return "mix", named, {name: draw(st.sampled_from([1, 2, 0.3, 10])) for name in named}


@st.composite
def finished(draw, inner):
    pipeline = draw(inner)
    if draw(st.integers(0, 3)) == 0:
        pipeline = "filter", pipeline, lambda row: len(row) != 3
    return ("pack", pipeline, draw(st.integers(1, 9))) if draw(st.booleans()) else pipeline


def build(pipeline, folders):
    kind, inner, option = pipeline
    if kind == "source":
        folder = folders.mktemp("source")
        for index, block in enumerate(inner):
            pq.write_table(pa.table({"input_ids": block}, SCHEMA), folder / f"part-{index}.parquet")
        return plait.read(folder) if option is None else plait.read(folder).shuffle(window=option)
    if kind == "mix":
        return plait.mix({name: build(each, folders) for name, each in inner.items()}, option)
    if kind == "indexed_pack":
        return indexed(inner, folders).pack(option)
    if kind == "filter":
        return build(inner, folders).filter(lambda row: option(row["input_ids"]))
    return getattr(build(inner, folders), kind)(option)


def indexed(pipeline, folders):
    kind, inner, times = pipeline
    return build(pipeline, folders).index() if kind == "source" else indexed(inner, folders).repeat(times)


@st.composite
def indexed_packs(draw, times):
    """Every token is distinct. Documents may be empty or longer than a pass of any lane, and sources tiny."""
    lengths = st.sampled_from([0, 0, 1, 2, 3, 5, 8, 90])
    sizes = draw(st.lists(st.lists(lengths, max_size=9), max_size=8))
    sizes.append([draw(st.sampled_from([1, 4]))])
    tokens = count(draw(st.integers(0, 99)) * 10_000)
    blocks = [[list(islice(tokens, length)) for length in block] for block in sizes]
    pipeline = "source", blocks, draw(st.sampled_from([None, 1, 8, 30, 1000]))
    for each in draw(times):
        pipeline = "repeat", pipeline, each
    return "indexed_pack", pipeline, draw(st.integers(1, 9))


def agree(pipeline, folders, seed, lanes, worlds):
    """A source that a loader measures by itself gets the order of index(), which the indexed packs here stand for."""
    expected = list(islice(Reference(seed, lanes).batches(pipeline, 24), STEPS))
    batches = check(build(pipeline, folders), 24, seed=seed, lanes=lanes, count=STEPS, worlds=worlds, measure=False)
    assert [batch["input_ids"] for batch in batches] == expected


seeds, worlds = st.integers(0, 3), st.sampled_from([(2,), (3,), (8,), (24,)])


@settings(max_examples=30)
@given(finished(finite()), seeds, worlds)
def test_finite_pipelines_give_the_plain_order(tmp_path_factory, pipeline, seed, worlds):
    agree(pipeline, tmp_path_factory, seed, 1, worlds)


@settings(max_examples=30)
@given(sources(0), st.integers(1, 3), seeds, st.sampled_from([2, 3, 8, 24]), worlds)
def test_a_finite_source_on_many_lanes_gives_the_plain_order(tmp_path_factory, source, times, seed, lanes, worlds):
    agree(("repeat", source, times), tmp_path_factory, seed, lanes, worlds)


@settings(max_examples=40)
@given(endless(), st.sampled_from([None, 1, 7]), seeds, st.sampled_from([1, 2, 3, 8]), worlds)
def test_endless_pipelines_give_the_plain_order(tmp_path_factory, pipeline, length, seed, lanes, worlds):
    agree(("pack", pipeline, length) if length else pipeline, tmp_path_factory, seed, lanes, worlds)


lanes, FINITE, ENDLESS = st.sampled_from([1, 2, 3, 8, 24]), st.sampled_from([(), (2,), (2, 3)]), st.just([None])


@settings(max_examples=40)
@given(indexed_packs(FINITE | ENDLESS), seeds, lanes, worlds)
def test_an_indexed_pack_gives_the_plain_order(tmp_path_factory, pipeline, seed, lanes, worlds):
    agree(pipeline, tmp_path_factory, seed, lanes, worlds)


@settings(max_examples=8)
@given(mixes(indexed_packs(ENDLESS).map(lambda pack: (*pack[:2], 4))), st.booleans(), seeds, lanes, worlds)
def test_a_mix_of_indexed_packs_gives_the_plain_order(tmp_path_factory, pipeline, streaming, seed, lanes, worlds):
    agree(("filter", pipeline, bool) if streaming else pipeline, tmp_path_factory, seed, lanes, worlds)


@settings(max_examples=8)
@given(indexed_packs(FINITE).filter(size_of), seeds, lanes, worlds)
def test_a_repeated_indexed_pack_gives_the_plain_order(tmp_path_factory, pipeline, seed, lanes, worlds):
    agree(("repeat", pipeline, None), tmp_path_factory, seed, lanes, worlds)


def test_a_long_run_in_large_chunks_gives_the_plain_order(tmp_path_factory):
    def source(first, window):
        blocks = [[[first + 50 * block + row] * (1 + row % 4) for row in range(50 - block)] for block in range(30)]
        return "repeat", ("source", blocks, window), None

    inner = {"a": ("pack", source(0, 200), 5), "b": ("pack", ("filter", source(10_000, 5000), keeps), 5)}
    for pipeline in (
        ("mix", inner, {"a": 3, "b": 1}),
        ("mix", {"a": source(0, 64), "b": source(9000, None)}, {"a": 1, "b": 1}),
    ):
        dataset = build(pipeline, tmp_path_factory)
        loader = plait.Loader(dataset, 16, seed=5, lanes=4, steps=600, format="python", measure=False)
        expected = islice(Reference(5, 4).batches(pipeline, 16), 600)
        assert column(loader, "input_ids") == [row for batch in expected for row in batch]
