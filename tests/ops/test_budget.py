"""Weights by tokens, and a limit on each source's passes."""

import math

import pytest
from checker import check, documents, run

import plait

LENGTHS = {"web": [50] * 160, "code": [5] * 300, "books": [250] * 2}  # 8,000, 1,500 and 500 tokens
EQUAL = dict.fromkeys(LENGTHS, 1)


def sources(change=lambda data: data.repeat().pack(10)):
    return {name: change(documents(lengths).index().shuffle()) for name, lengths in LENGTHS.items()}


def used(data, budget, key="passes"):
    """Of each source, in a run of about so many tokens."""
    loader = plait.Loader(data, 10, lanes=2, prefetch=0)
    for _ in loader:
        if loader.step % 5 == 0 and loader.stats()["tokens"] >= budget:
            return {name: each[key] for name, each in loader.stats()["sources"].items()}


@pytest.mark.parametrize("weights", ["tokens", None])
def test_packed_sources_go_by_their_tokens(weights):
    data = plait.mix(sources(), weights)
    assert used(data, 10_000) == pytest.approx(dict.fromkeys(LENGTHS, 1), abs=0.05)
    check(data, 8)


def test_a_temperature_flattens_weights_by_tokens():
    shares = used(plait.mix(sources(), "tokens", temperature=2), 1, "asked_share")
    assert shares["web"] / shares["books"] == pytest.approx(4)


def test_the_excess_goes_to_the_others_in_proportion():
    data = plait.mix(sources(), {"web": 3, "code": 1, "books": 4}, budget=10_000, max_passes=4)
    assert used(data, 1, "asked_share") == pytest.approx({"web": 0.6, "code": 0.2, "books": 0.2})


def test_the_excess_can_push_another_source_to_its_limit():
    data = plait.mix(sources(), EQUAL, budget=2e4, max_passes={"web": math.inf, "code": 5, "books": 2})
    assert used(data, 20_000) == pytest.approx({"web": 11_500 / 8000, "code": 5, "books": 2}, abs=0.05)


@pytest.mark.parametrize("by", ["rows", "tokens"])
def test_the_limit_holds_for_documents_of_other_lengths(by):
    data = plait.mix(sources(plait.Dataset.repeat), EQUAL, by=by, budget=60_000, max_passes=8)
    assert used(data, 60_000, "tokens")["books"] == pytest.approx(8 * 500, abs=500)


def test_a_limit_that_is_not_reached_changes_nothing():
    states = [
        plait.Loader(plait.mix(sources(), EQUAL, **options), 8).state_dict()
        for options in ({}, {"budget": 1000, "max_passes": 1})
    ]
    assert states[0] == states[1]


def test_a_budget_that_cannot_be_met_names_the_most_that_can():
    with pytest.raises(plait.ConfigError, match="The most that they can give is 38,000"):
        plait.mix(sources(), {**EQUAL, "books": 0}, budget=1e6, max_passes=4)
    plait.mix(sources(), {**EQUAL, "books": 0}, budget=38_000, max_passes=4)
    with pytest.raises(plait.ConfigError, match="is 20,000"):  # these end by themselves
        plait.mix(sources(lambda data: data.repeat(2).pack(10)), "tokens", budget=1e6, max_passes=4)


def test_an_inner_mix_is_limited_by_the_source_that_it_repeats_most():
    each = sources()
    inner = plait.mix({"code": each["code"], "books": each["books"]}, {"code": 1, "books": 1})
    data = plait.mix({"web": each["web"], "small": inner}, {"web": 1, "small": 1}, budget=10_000, max_passes=2)
    assert used(data, 10_000)["small/books"] == pytest.approx(2, abs=0.05)


def test_tokens_that_overflow_do_not_count():
    data = plait.mix(sources(lambda data: data.repeat().pack(10, method="best_fit", overflow="truncate")), "tokens")
    assert used(data, 1, "asked_share")["books"] == pytest.approx(20 / (1600 + 1500 + 20))


def test_a_cache_has_a_size_in_tokens(tmp_path):
    cached = {
        "documents": documents(LENGTHS["code"]).cache(tmp_path / "a").shuffle().repeat().pack(10),
        "rows": documents(LENGTHS["books"]).pack(10).cache(tmp_path / "b").repeat(),
    }
    assert used(plait.mix(cached, "tokens"), 1, "asked_share") == {"documents": 0.75, "rows": 0.25}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 100}, "together"),
        ({"max_passes": 4}, "together"),
        ({"budget": "1T", "max_passes": 4}, "number of tokens"),
        ({"budget": 100, "max_passes": 0}, "above 0"),
        ({"budget": 100, "max_passes": {"web": 1}}, "none for"),
        ({"budget": 100, "max_passes": {**EQUAL, "wbe": 1}}, "Did you mean 'web'"),
        ({"budget": 100, "max_passes": 4, "weights": plait.Schedule({0: EQUAL, 5: EQUAL})}, "fixed weights"),
        ({"weights": "token"}, "'tokens'"),
    ],
)
def test_wrong_arguments_are_refused(options, message):
    with pytest.raises(plait.ConfigError, match=message):
        plait.mix(sources(), **options)


def test_a_source_of_unknown_size_is_refused():
    for unknown in documents([5]), documents([5]).index().filter(bool), documents([5]).index().map(dict):
        with pytest.raises(plait.ConfigError, match=r"that of 'a' is not known. Call index\(\)"):
            plait.mix({"a": unknown}, "tokens")


def test_a_part_of_a_split_is_told_to_take_an_index():
    part = documents([5] * 9).index().split({"a": 1, "b": 0})["a"]
    with pytest.raises(plait.ConfigError, match=r"Call index\(\) after its last split"):
        plait.mix({"a": part}, "tokens")
    for unsized in part, plait.Loader(part, 1):
        with pytest.raises(TypeError, match=r"index\(\) or cache"):
            len(unsized)
    assert len(plait.mix({"a": part.index()}, "tokens")) == 9


def test_excluded_tokens_do_not_count_towards_a_pass():
    web = documents(LENGTHS["web"]).exclude(rows={"from_rows": range(120)}).index().shuffle().repeat().pack(10)
    data = plait.mix(sources() | {"web": web}, {"web": 9, "code": 1, "books": 0}, budget=10_000, max_passes=3)
    assert used(data, 1, "asked_share")["web"] == pytest.approx(3 * 2000 / 10_000)


def test_weights_that_are_set_later_keep_to_the_limit_as_on_a_resume():
    limits, weights = {"budget": 10_000, "max_passes": 4}, {"web": 3, "code": 1, "books": 4}
    live, again = (
        plait.Loader(plait.mix(sources(), each, **limits), 10, lanes=2, format="python") for each in ("tokens", weights)
    )
    live.seek(3)
    again.load_state_dict(live.state_dict())
    live.set_weights(weights)
    assert run([live], 5) == run([again], 5)
    assert live.stats()["sources"]["books"]["asked_share"] == pytest.approx(0.2)
