"""Any one rank's state is enough."""

import warnings

import pytest
from checker import documents, loaders, numbered, resumed, run, saved

import plait

LENGTHS = [3, 9, 1, 20, 5, 7, 2, 4] * 25


def packed(start=0, rows=(), **options):
    return documents(LENGTHS, start).exclude(rows={"from_rows": rows}).shuffle().repeat().pack(6, **options)


def rank_0_after(ranks, steps):
    run(ranks, steps)
    return saved(ranks)[-1]


def loaded(state, data, **options):
    loader = plait.Loader(data, 8, format="python", **options)
    loader.load_state_dict(state)
    return [loader]


@pytest.mark.parametrize("method", ["concat", "best_fit"])
def test_measured_lanes_are_worked_out_in_silence_also_after_an_exclusion(method):
    first = loaders(packed(method=method), 8, 4, lanes=8)
    run(first, 5)
    data = packed(rows=range(0, 200, 3), method=method)
    ranks = resumed(saved(first), data, 8, 4)
    state = rank_0_after(ranks, 40)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert run(loaded(state, data), 30) == run(ranks, 30)


def test_unmeasured_lanes_are_read_up_to_the_step_with_a_warning():
    ranks = loaders(packed(), 8, 4, measure=False)
    state = rank_0_after(ranks, 40)
    with pytest.warns(UserWarning, match="lacks 6 of this rank's lanes.*reads 40 batches.*gather_state"):
        assert run(loaded(state, packed()), 30) == run(ranks, 30)


@pytest.mark.filterwarnings("ignore:This state lacks")
def test_lanes_that_do_not_arrive_where_the_state_says_are_refused():
    def data(modulus):
        return numbered(300).shuffle().repeat().filter(lambda row: row["id"] % modulus)

    state = rank_0_after(loaders(data(3), 8, 4, measure=False), 20)
    loader = plait.Loader(data(5), 8, measure=False)
    before = loader.state_dict()
    with pytest.raises(plait.StateError, match=r"did not lead to the place.*function in the pipeline has changed"):
        loader.load_state_dict(state)
    assert loader.state_dict() == before


@pytest.mark.filterwarnings("ignore:This state lacks")
def test_a_row_that_fails_on_the_way_is_named():
    def data(bad):
        return numbered(300).shuffle().repeat().filter(lambda row: 1 / (row["id"] % 50 != bad))

    state = rank_0_after(loaders(data(-1), 8, 4, measure=False), 50)
    with pytest.raises(plait.StateError, match=r"cannot be worked out.*from_rows, row \d+: filter.*ZeroDivisionError"):
        loaded(state, data(7))


@pytest.mark.parametrize("measure", [True, False])
@pytest.mark.filterwarnings("ignore:This state lacks")
def test_a_retired_streaming_source_is_not_needed_and_comes_back_where_it_stopped(measure):
    def data(*names):
        sources = {"a": packed(), "b": packed(500, method="best_fit")}
        return plait.mix({name: sources[name] for name in names}, dict.fromkeys(names, 1))

    first = loaders(data("a", "b"), 8, 4, lanes=8, measure=measure)
    run(first, 9)
    ranks = resumed(saved(first), data("a"), 8, 4)
    alone = loaded(rank_0_after(ranks, 5), data("a"))
    assert run(alone, 5) == run(ranks, 5)
    assert run(loaded(saved(alone), data("a", "b")), 20) == run(resumed(saved(ranks), data("a", "b"), 8, 2), 20)


def test_a_retired_source_that_decided_the_draws_must_be_put_back():
    def data(weights):
        return plait.mix({name: documents(LENGTHS).shuffle().repeat() for name in weights}, weights, by="tokens")

    first = loaders(data({"a": 1, "b": 1}), 8, 4, measure=False)
    state = rank_0_after(first, 9)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with pytest.raises(
            plait.StateError, match=r"'b', which is no longer in the mix. Put it back with a weight of 0"
        ):
            loaded(state, data({"a": 1}))
        assert run(loaded(state, data({"a": 1, "b": 0})), 5) == run(resumed(saved(first), data({"a": 1}), 8, 2), 5)
