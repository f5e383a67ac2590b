"""Mixes, seeks, resumes and numbers at their edges."""

import json
import sys

import numpy as np
import pyarrow.compute as pc
import pytest
from checker import column, loaders, numbered, resumed, run, saved
from support.files import output, start

import plait
from plait import ConfigError, DataError, StateError


@pytest.mark.slow
@pytest.mark.parametrize("repeats_first", [False, True])
def test_a_filter_that_keeps_one_short_run_of_rows_goes_on(repeats_first):
    rows, test = numbered(100_000).shuffle(), pc.field("id") < 500
    data = rows.repeat().filter(test) if repeats_first else rows.filter(test).repeat()
    assert len(run(loaders(data, 16, 1), 600)) == 600


@pytest.mark.parametrize(("measure", "message"), [(True, "no rows. Check its filters"), (False, "has given nothing")])
def test_a_filter_that_keeps_nothing_is_still_an_error(measure, message):
    with pytest.raises(DataError, match=message):
        run(loaders(numbered(50).shuffle().filter(lambda row: False).repeat(), 2, 1, measure=measure), 1)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_finite_mix_that_has_served_its_short_last_batch_ends_when_a_source_is_retired(streaming):
    a, b = (rows.filter(bool) if streaming else rows for rows in (numbered(9), numbered(10, 100)))
    ranks = loaders(plait.mix({"a": a, "b": b}), 8, 1)
    assert [len(batch["id"]) for batch in run(ranks, 3)] == [8, 8, 3]
    end, *next_epoch = run(resumed(saved(ranks), plait.mix({"a": a}), 8, 2), 3, epochs=2)
    assert end is None and column(next_epoch) == list(range(9))


def test_a_paused_repeated_source_of_a_finite_inner_mix_cannot_get_a_weight():
    def pipeline(weight, **more):
        inner = plait.mix({"a": numbered(30), "b": numbered(9, 100).repeat()}, {"a": 1, "b": weight})
        sources = {"inner": inner, "c": numbered(9, 200).repeat(), **more}
        return plait.mix(sources, dict.fromkeys(sources, 1))

    run(ranks := loaders(pipeline(0), 8, 1, lanes=4), 2)
    with pytest.raises(StateError, match="add the repeated source once more to the outer mix"):
        resumed(saved(ranks), pipeline(1), 8, 1)
    assert 100 in column(run(resumed(saved(ranks), pipeline(0, b=numbered(9, 100).repeat()), 8, 1), 3))


def test_a_run_of_many_lanes_that_is_left_with_a_finite_source_gets_advice_that_works():
    sources = {"a": numbered(400).shuffle(), "b": numbered(90, 1000).shuffle().repeat()}
    before = run(ranks := loaders(plait.mix(sources, {"a": 1, "b": 1}), 16, 1), 2)
    with pytest.raises(StateError, match=r"16 lanes.*Keep a repeated source in the mix, with however small a weight"):
        resumed(saved(ranks), plait.mix({"a": sources["a"]}), 16, 1)
    rest = run(resumed(saved(ranks), plait.mix(sources, {"a": 1, "b": 1e-9}), 16, 1, steps=30), 99)
    assert sorted(n for n in column(before + rest) if n < 1000) == list(range(400))


def test_a_late_seek_in_a_long_schedule_gives_what_reading_on_gives():
    random, names = np.random.default_rng(1), [f"s{number}" for number in range(6)]
    weights = plait.Schedule({3000 * n + n % 7: dict(zip(names, random.random(6), strict=True)) for n in range(30)})
    data = plait.mix({name: numbered(10**5).repeat() for name in names}, weights)
    expected = [row["id"] for row in data.head(90_000)]
    (loader,) = loaders(data, 1, 1)
    loader.seek(89_990)
    assert column(run([loader], 10)) == expected[-10:]


@pytest.mark.parametrize("lanes", [3, 96])
def test_the_passes_of_all_lanes_are_counted_exactly_through_changes(lanes):
    data = plait.mix({name: numbered(1000).shuffle().repeat() for name in "abc"})
    (loader,) = loaders(data, 192, 1, lanes=lanes)
    for step in range(1, 9):
        run([loader], step)
        loader.set_weights({"a": step % 3, "b": 0.3, "c": step % 2 / 7})
    assert all(each["passes"] == each["rows"] / 1000 for each in loader.stats()["sources"].values())


def test_a_run_has_at_most_2_to_the_60_rows():
    (loader,) = loaders(numbered(10).shuffle().repeat(), 64, 1)
    for call in loader.seek, loader.skip:
        with pytest.raises(ConfigError, match=r"at most 2\*\*60 rows or tokens"):
            call(2**57)
    loader.seek(2**54)
    assert len(next(iter(loader))["id"]) == 64
    with pytest.raises(ConfigError, match=r"more than 2\*\*60 rows"):
        numbered(10).repeat(10**18)


@pytest.mark.parametrize(("add", "most"), [(lambda rows: rows.map(dict), 250), (lambda rows: rows.filter(bool), 125)])
def test_the_longest_pipeline_runs_and_a_longer_one_is_refused(add, most):
    data = numbered(4)
    for _ in range(most):
        data = add(data)
    assert sorted(column(run(loaders(data.shuffle(), 4, 1), 1))) == [0, 1, 2, 3]
    with pytest.raises(ConfigError, match="250 operations in a row"):
        add(data)


HUGE = r"""
import functools, json, pathlib, resource, sys
import plait
from plait.loader.state import StateWriter, read_state
from msgspec.structs import replace

resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
rows = plait.from_rows({"text": ["a", "bc"]})
endless, tokens = rows.repeat(), rows.tokenize("bytes").repeat()


def refused(action, words):
    try:
        action()
    except plait.PlaitError as error:
        assert words in str(error) and len(str(error)) < 1000, (words, str(error)[:1000])
    else:
        raise AssertionError(words)


for n in 10**12, 10**400:
    for data in endless, rows.repeat(10**12), plait.from_iterable(list):
        refused(lambda: plait.Loader(data, n), "16,777,216 at most")
        refused(lambda: data.shuffle_buffer(n), "over 134,217,728 rows")
    refused(lambda: plait.Loader(rows, n, last="pad"), "16,777,216 at most")
    refused(lambda: plait.Loader(endless, plait.Schedule({0: 1, 9: n})), "")
    refused(lambda: plait.Loader(tokens.group_by_length(batches=n), 2), "over 134,217,728 rows")
    for name in "lanes", "prefetch", "world_size":
        refused(lambda: plait.Loader(endless, 2, **{"rank": 0, "world_size": 1, name: n}), f"{name} can be")
    for name in "threads", "processes":
        refused(lambda: rows.map(dict, **{name: n}), f"{name} can be")
    for name in "length", "multiple":
        refused(lambda: plait.Pad(0, **{name: n}), "67,108,864 at most")
    refused(lambda: tokens.pack(n), "67,108,864 tokens at most")
    refused(lambda: rows.decode_images("text", size=n), "16,384 at most")
    refused(lambda: rows.decode_audio("text", sample_rate=n), "sample_rate can be")
refused(lambda: plait.Loader(tokens.pack(8192), 4_000_000), "global_batch_size counts rows")
refused(lambda: plait.mix({"a": rows}, {"a": 10**400}), "finite number")

loader = plait.Loader(endless.shuffle_buffer(4), 2)
next(iter(loader))
good = loader.state_dict()
doubled = functools.reduce(lambda inner, _: [inner, inner], range(100), [])
for state in doubled, {**good, "setup": doubled}, {**good, "format": 1, "cursors": doubled}:
    refused(lambda: loader.load_state_dict(state), "state")
history, cursor = read_state(good).history, read_state(good).lanes[0]
for change in {"lanes": 10**12}, {"skips": [(0, 10**30)]}, {"batch_sizes": [(10**12, 2)]}:
    forged = StateWriter(replace(history, **change)).write(1, 0, 0, 0, [cursor])
    refused(lambda: loader.load_state_dict(forged), "no run")
refused(lambda: loader.load_state_dict(StateWriter(history).write(1, 0, 0, 0, [[10**12] * len(cursor)])), "no run")


def aliased(first, form, levels, width):
    for n in range(levels):
        first = form([f"&a{n} {first}", *[f"*a{n}"] * (width - 1)])
    return first


as_list = lambda items: f"[{', '.join(items)}]"
as_mix = lambda items: "{sources: {%s}}" % ", ".join(f"s{n}: {each}" for n, each in enumerate(items))
compared = functools.reduce(lambda inner, _: f"(0 < {inner} < 1)", range(40), "n")
for text, words in [
    (f"source: a\nsteps: {aliased('shuffle', as_list, 5, 9)}", "too many sources and steps"),
    (f"sources: {{a: {aliased('a', as_mix, 4, 9)}}}", "too many sources and steps"),
    (f"sources: {{a: {aliased('a', as_mix, 2, 9)}}}\nsteps: {as_list(['shuffle'] * 30)}", "too many sources and steps"),
    (f"source: a\nseed: {aliased('x' * 100_000, as_list, 4, 9)}", "4,000,000 characters"),
    (f"source: {aliased('{path: a}', lambda items: '{<<: %s}' % as_list(items), 9, 9)}", "100,000 values"),
    (f"source: a\nsteps: [filter: {compared}]", "5,000 terms"),
    (f"source: a\nsteps: [filter: {'not ' * 10_000}a]", "Cannot read the filter"),
    (f"source: a{'{a,b}' * 40}", "over 1,000,000 paths"),
]:
    (path := pathlib.Path(sys.argv[1])).write_text(f"global_batch_size: 1\n{text}")
    refused(lambda: plait.load(path), words)
print("all refused")
"""


@pytest.mark.slow
def test_small_input_that_asks_for_huge_work_is_refused_within_a_cap_on_memory_and_time(tmp_path):
    assert output(start(HUGE, tmp_path / "r.yaml", OPENBLAS_NUM_THREADS="1")) == "all refused"


def test_a_huge_batch_or_buffer_may_ask_for_all_of_small_data():
    for data in numbered(9), numbered(9).filter(bool).shuffle_buffer(10**12):
        for size in 10**12, sys.maxsize:
            assert [sorted(batch["id"]) for batch in plait.Loader(data, size)] == [list(range(9))]


def test_a_state_may_hold_numpy_s_numbers():
    data = plait.mix({"a": numbered(50).filter(bool).repeat(), "b": numbered(9).repeat()}, {"a": 0.3, "b": 1})
    run(ranks := loaders(data, 8, 1), 2)
    state = json.loads(json.dumps(ranks[0].state_dict()), parse_int=np.int64, parse_float=np.float64)
    assert run(resumed(state, data, 8, 1), 2) == run(ranks, 2)
    with pytest.raises(StateError, match="damaged"):
        resumed({**state, "step": object()}, data, 8, 1)
